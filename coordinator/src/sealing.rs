//! Authenticated encryption for what is kept where others may read it: backups, snapshots, and a shared database.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, MAX_TAG_LEN, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};

use crate::random::fill_random;

/// What sealing adds to the content: the nonce and the tag.
pub const SEAL_BYTES: usize = NONCE_LEN + MAX_TAG_LEN;

pub struct SealingKey(LessSafeKey);

impl SealingKey {
    /// Each purpose gives another key from the same secret.
    pub fn derive(purpose: &str, secret: &[u8]) -> Option<Self> {
        let material = Salt::new(HKDF_SHA256, purpose.as_bytes()).extract(secret);
        let key = UnboundKey::from(material.expand(&[], &CHACHA20_POLY1305).ok()?);
        Some(Self(LessSafeKey::new(key)))
    }

    /// A random nonce, then the content, which opens only under the same label.
    pub fn seal(&self, label: &str, mut content: Vec<u8>) -> Option<Vec<u8>> {
        let mut nonce = [0; NONCE_LEN];
        fill_random(&mut nonce);
        self.0
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                Aad::from(label),
                &mut content,
            )
            .ok()?;
        Some([&nonce[..], &content].concat())
    }

    pub fn open<'a>(&self, label: &str, sealed: &'a mut [u8]) -> Option<&'a [u8]> {
        let (nonce, sealed) = sealed.split_first_chunk_mut()?;
        Some(
            self.0
                .open_in_place(
                    Nonce::assume_unique_for_key(*nonce),
                    Aad::from(label),
                    sealed,
                )
                .ok()?,
        )
    }
}

//! The layout of a snapshot file, which docs/reference/snapshots.md describes.
//!
//! A file has a title line, a preamble, the sealed header, and then each inner file as sealed
//! chunks. The key is this file's alone, a chunk opens only at its own place, and the header has
//! every size. So no chunk can be changed, moved, left out or taken from another snapshot unnoticed.

use std::io;
use std::ops::Range;

use muster_core::model::Snapshot;
use muster_proto::Secret;
use muster_proto::text::transferred;
use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};

use super::content::ContentError;
use crate::random::fill_random;
use crate::sealing::{SEAL_BYTES, SealingKey};
use crate::secrets::Secrets;

const TITLE: &str = "muster snapshot, version ";
const VERSION: u32 = 1;
const SALT_BYTES: usize = 32;
/// The salt, the key's check, the header's length, and the SHA-256 of all that and the title.
const PREAMBLE_BYTES: usize = SALT_BYTES + SEAL_BYTES + 4 + SHA256_OUTPUT_LEN;
const KEY_CHECK_LABEL: &str = "key";
const HEADER_LABEL: &str = "header";

/// The plain text in each chunk but an inner file's last.
pub const CHUNK_BYTES: u64 = 256 << 10;
/// The header of any snapshot ends within this many bytes of its file.
pub const HEAD_BYTES: u64 = 128 << 10;
/// For all inner files together. etcd suggests a database of at most half of this.
pub const MAX_CONTENT_BYTES: u64 = 16 << 30;
/// The same for a sealed file.
pub const MAX_FILE_BYTES: u64 = MAX_CONTENT_BYTES + (4 << 20);

const EXTENSION: &str = ".snapshot";
const MAX_NAME_BYTES: usize = 200;

/// Each message goes on from the name of the file.
#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error("is not a file of `muster snapshot`")]
    Foreign,
    #[error("has format {0}, which is newer than this muster; upgrade muster")]
    Newer(u32),
    #[error(
        "was made with another secrets file; use the present one of the cluster that it is from"
    )]
    OtherSecrets,
    #[error("is cut short{0}; get it again, or use another snapshot")]
    Truncated(String),
    #[error("is damaged {0}; get it again, or use another snapshot")]
    Damaged(String),
    #[error("is of no use: {0}")]
    Content(#[from] ContentError),
    #[error("holds the snapshot {0}; rename it to {0}.snapshot")]
    Misnamed(String),
    #[error("cannot be read: {0}")]
    Read(#[from] io::Error),
}

impl SnapshotError {
    /// Whether the file is of no use to anyone, so that a good copy may take its place.
    pub fn is_damage(&self) -> bool {
        matches!(
            self,
            Self::Truncated(_) | Self::Damaged(_) | Self::Content(_)
        )
    }
}

/// Whether the text can be a snapshot's name, and so part of a path and of an object's key.
pub fn is_valid_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.starts_with('.')
        && name.bytes().all(is_plain)
}

pub fn file_name(name: &str) -> String {
    format!("{name}{EXTENSION}")
}

/// The snapshot that a file of this name should hold.
pub fn name_of_file(file_name: &str) -> Option<&str> {
    file_name
        .strip_suffix(EXTENSION)
        .filter(|name| is_valid_name(name))
}

fn key(token_key: &Secret, salt: &[u8]) -> Option<SealingKey> {
    let purpose = format!("muster snapshot {}", hex::encode(salt));
    SealingKey::derive(&purpose, token_key.expose().as_bytes())
}

/// One sealed chunk of an inner file.
pub struct ChunkPlace {
    /// What it is sealed under.
    pub label: String,
    /// Where it is in the snapshot file.
    pub bytes: Range<u64>,
}

/// All that is needed to find and open the chunks of one snapshot file.
pub struct Layout {
    pub snapshot: Snapshot,
    pub key: SealingKey,
    /// Where the first chunk begins.
    content_start: u64,
}

fn sealed_size(size: u64) -> u64 {
    size + size.div_ceil(CHUNK_BYTES) * SEAL_BYTES as u64
}

impl Layout {
    /// For a new file. Also returns the bytes that come before the first chunk. `None` if those
    /// would be too many.
    pub fn new(snapshot: Snapshot, secrets: &Secrets) -> Option<(Self, Vec<u8>)> {
        let mut salt = [0; SALT_BYTES];
        fill_random(&mut salt);
        let key = key(&secrets.token_key, &salt)?;
        let header = key.seal(HEADER_LABEL, serde_json::to_vec(&snapshot).ok()?)?;

        let mut head = format!("{TITLE}{VERSION}\n").into_bytes();
        head.extend(salt);
        head.extend(key.seal(KEY_CHECK_LABEL, Vec::new())?);
        head.extend(u32::try_from(header.len()).ok()?.to_be_bytes());
        let checksum = digest(&SHA256, &head);
        head.extend(checksum.as_ref());
        head.extend(header);
        let layout = Self {
            snapshot,
            key,
            content_start: head.len() as u64,
        };
        (layout.content_start <= HEAD_BYTES).then_some((layout, head))
    }

    /// `head` is the first [`HEAD_BYTES`] of a file that has `length` bytes.
    pub fn parse(head: &[u8], length: u64, secrets: &Secrets) -> Result<Self, SnapshotError> {
        let cut_short = || SnapshotError::Truncated(String::new());
        let damaged = || SnapshotError::Damaged("in its header".into());
        let title_bytes = check_title(head)?;
        let (opening, rest) = head
            .split_at_checked(title_bytes + PREAMBLE_BYTES)
            .ok_or_else(cut_short)?;
        // This checksum needs no key, so it tells damage from other secrets.
        let (summed, checksum) = opening.split_at(opening.len() - SHA256_OUTPUT_LEN);
        if digest(&SHA256, summed).as_ref() != checksum {
            return Err(damaged());
        }
        let (salt, others) = summed[title_bytes..].split_at(SALT_BYTES);
        let (key_check, header_bytes) = others.split_last_chunk().ok_or_else(damaged)?;
        let key = secrets
            .all_token_keys()
            .filter_map(|token_key| key(token_key, salt))
            .find(|key| key.open(KEY_CHECK_LABEL, &mut key_check.to_vec()).is_some())
            .ok_or(SnapshotError::OtherSecrets)?;

        let header_bytes = u32::from_be_bytes(*header_bytes) as usize;
        let mut header = rest.get(..header_bytes).ok_or_else(cut_short)?.to_vec();
        let json = key.open(HEADER_LABEL, &mut header).ok_or_else(damaged)?;
        let snapshot: Snapshot = serde_json::from_slice(json).map_err(|cause| {
            SnapshotError::Content(ContentError::UnknownHeader(cause.to_string()))
        })?;
        super::content::check_list(&snapshot)?;
        let layout = Self {
            snapshot,
            key,
            content_start: (opening.len() + header_bytes) as u64,
        };
        let expected = layout.length();
        if length < expected {
            let missing = expected - length;
            let detail = if missing < 100_000 {
                format!(" by {missing} bytes")
            } else {
                format!(" at {}", transferred(length, expected))
            };
            return Err(SnapshotError::Truncated(detail));
        }
        if length > expected {
            return Err(SnapshotError::Damaged("by bytes after its end".into()));
        }
        Ok(layout)
    }

    /// Of the whole snapshot file.
    pub fn length(&self) -> u64 {
        let files = self.snapshot.files.values();
        self.content_start + files.map(|file| sealed_size(file.size)).sum::<u64>()
    }

    /// `None` if there is no such inner file, or it has fewer chunks.
    pub fn chunk(&self, name: &str, index: u64) -> Option<ChunkPlace> {
        let files = &self.snapshot.files;
        let size = files.get(name)?.size;
        if index >= size.div_ceil(CHUNK_BYTES) {
            return None;
        }
        let earlier = files.iter().take_while(|(other, _)| *other != name);
        let earlier_bytes: u64 = earlier.map(|(_, file)| sealed_size(file.size)).sum();
        let start = self.content_start + earlier_bytes + sealed_size(index * CHUNK_BYTES);
        let plain_bytes = CHUNK_BYTES.min(size - index * CHUNK_BYTES);
        Some(ChunkPlace {
            label: format!("chunk {index} of {name}"),
            bytes: start..start + sealed_size(plain_bytes),
        })
    }
}

/// Returns the length of the title line.
fn check_title(head: &[u8]) -> Result<usize, SnapshotError> {
    let current = format!("{TITLE}{VERSION}\n");
    if head.starts_with(current.as_bytes()) {
        return Ok(current.len());
    }
    if current.as_bytes().starts_with(head) {
        return Err(SnapshotError::Truncated(String::new()));
    }
    let Some(rest) = head.strip_prefix(TITLE.as_bytes()) else {
        return Err(SnapshotError::Foreign);
    };
    let digits = rest.split(|byte| *byte == b'\n').next().unwrap_or_default();
    match String::from_utf8_lossy(digits).parse() {
        Ok(version) if version > VERSION => Err(SnapshotError::Newer(version)),
        _ => Err(SnapshotError::Damaged("in its first line".into())),
    }
}

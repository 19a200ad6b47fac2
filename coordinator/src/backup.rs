//! A backup: all of the store's records but the secrets file, sealed with a key that comes from that file.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use muster_core::model::Time;
use muster_proto::Secret;
use serde::{Deserialize, Serialize};

use crate::sealing::SealingKey;
use crate::secrets::Secrets;
use crate::store::Record;

const TITLE: &str = "muster backup, version ";
const VERSION: u32 = 1;
const LINE_CHARS: usize = 76;

#[derive(Serialize, Deserialize)]
pub struct Backup {
    pub taken: Time,
    pub records: Vec<Record>,
}

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("this is not a file that `muster backup` wrote")]
    Foreign,
    #[error("the backup has format {0}, which is newer than this muster; upgrade muster")]
    Newer(u32),
    #[error("the backup is damaged or cut short, or is of a cluster with other secrets")]
    Sealed,
}

fn key(token_key: &Secret) -> Option<SealingKey> {
    SealingKey::derive("muster backup", token_key.expose().as_bytes())
}

impl Backup {
    /// A line of heading, then the nonce and the sealed JSON in Base64.
    pub fn seal(&self, secrets: &Secrets) -> Option<String> {
        let sealed = key(&secrets.token_key)?.seal("", serde_json::to_vec(self).ok()?)?;
        let text = BASE64_STANDARD.encode(sealed);
        let lines = text
            .as_bytes()
            .chunks(LINE_CHARS)
            .map(|line| String::from_utf8_lossy(line) + "\n");
        Some(format!("{TITLE}{VERSION}\n{}", String::from_iter(lines)))
    }

    pub fn open(text: &str, secrets: &Secrets) -> Result<Self, BackupError> {
        let (title, body) = muster_proto::text::trimmed(text)
            .split_once('\n')
            .ok_or(BackupError::Foreign)?;
        let version = title
            .trim()
            .strip_prefix(TITLE)
            .and_then(|version| version.parse().ok());
        let version = version.ok_or(BackupError::Foreign)?;
        if version > VERSION {
            return Err(BackupError::Newer(version));
        }
        let open = |token_key| {
            let mut bytes = BASE64_STANDARD
                .decode(String::from_iter(body.split_whitespace()))
                .ok()?;
            serde_json::from_slice(key(token_key)?.open("", &mut bytes)?).ok()
        };
        let opened = secrets.all_token_keys().find_map(open);
        opened.ok_or(BackupError::Sealed)
    }
}

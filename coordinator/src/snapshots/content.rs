//! Checks the files inside a snapshot, piece by piece, as they arrive or are read back.

use muster_core::model::{Snapshot, SnapshotFile};
use muster_proto::digest::Hasher;
use muster_proto::text::excerpt;

use super::format::{MAX_CONTENT_BYTES, is_valid_name};

const MAX_FILES: usize = 256;
const MAX_PATH_BYTES: usize = 200;

/// etcd sends the SHA-256 of its database after the database.
const ETCD_HASH_BYTES: u64 = 32;
/// bbolt's first page has a header of 16 bytes, and then the 64 that describe the database.
const BBOLT_META: std::ops::Range<usize> = 16..80;
const BBOLT_MAGIC: u64 = 0xED0C_DAED;
const BBOLT_VERSION: u64 = 2;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ContentError {
    #[error("{0:?} cannot be the name of a snapshot, or of a file in one")]
    BadName(String),
    #[error("it has more than {MAX_FILES} files, or too long a header")]
    TooManyFiles,
    #[error(
        "it is larger than the limit of {} GiB; compact and defragment etcd",
        MAX_CONTENT_BYTES >> 30
    )]
    TooLarge,
    #[error("it has two files of the same name")]
    Repeated,
    #[error("it has more content than was announced")]
    Surplus,
    #[error("it has no {}", Snapshot::ETCD_FILE)]
    NoDatabase,
    #[error("{0} is not of the size and SHA-256 that were announced for it")]
    Mismatch(String),
    #[error("{} is not a database of etcd", Snapshot::ETCD_FILE)]
    NotBbolt,
    #[error("{} lacks some of its database's pages", Snapshot::ETCD_FILE)]
    PagesMissing,
    #[error(
        "{} does not end with its own SHA-256, so it is cut short or damaged",
        Snapshot::ETCD_FILE
    )]
    EtcdHash,
    #[error("its header is of a newer release ({0}); upgrade muster")]
    UnknownHeader(String),
}

/// Checks what can be known before any content. A restore makes paths of the files' names.
pub fn check_list(snapshot: &Snapshot) -> Result<(), ContentError> {
    let bad_name = |name: &str| ContentError::BadName(excerpt(name, 80));
    if !is_valid_name(&snapshot.name) {
        return Err(bad_name(&snapshot.name));
    }
    if snapshot.files.len() > MAX_FILES {
        return Err(ContentError::TooManyFiles);
    }
    let mut total: u64 = 0;
    for (name, file) in &snapshot.files {
        if name.len() > MAX_PATH_BYTES || !name.split('/').all(is_valid_name) {
            return Err(bad_name(name));
        }
        total = total.saturating_add(file.size);
    }
    if total > MAX_CONTENT_BYTES {
        return Err(ContentError::TooLarge);
    }
    if !snapshot.files.contains_key(Snapshot::ETCD_FILE) {
        return Err(ContentError::NoDatabase);
    }
    Ok(())
}

/// Follows the content of one inner file.
pub struct FileCheck {
    name: String,
    expected: SnapshotFile,
    /// Has seen everything but the tail.
    hasher: Hasher,
    /// The first and the last bytes, which in etcd's file describe the rest.
    head: Vec<u8>,
    tail: Vec<u8>,
    seen: u64,
}

impl FileCheck {
    pub fn new(name: &str, expected: SnapshotFile) -> Self {
        Self {
            name: name.to_owned(),
            expected,
            hasher: Hasher::default(),
            head: Vec::new(),
            tail: Vec::new(),
            seen: 0,
        }
    }

    /// The pieces must add up to no more than the expected size.
    pub fn update(&mut self, piece: &[u8]) {
        let for_head = piece.len().min(BBOLT_META.end - self.head.len());
        self.head.extend(&piece[..for_head]);

        let tail_start = self.expected.size.saturating_sub(ETCD_HASH_BYTES);
        let before_tail = tail_start.saturating_sub(self.seen).min(piece.len() as u64);
        let (body, tail) = piece.split_at(before_tail as usize);
        self.hasher.update(body);
        self.tail.extend(tail);
        self.seen += piece.len() as u64;
    }

    pub fn finish(self) -> Result<(), ContentError> {
        let mut whole = self.hasher.clone();
        whole.update(&self.tail);
        if self.seen != self.expected.size || whole.finish() != self.expected.sha256 {
            return Err(ContentError::Mismatch(self.name));
        }
        if self.name != Snapshot::ETCD_FILE {
            return Ok(());
        }
        let database_bytes = bbolt_size(&self.head).ok_or(ContentError::NotBbolt)?;
        if self.hasher.finish().to_string() != hex::encode(&self.tail) {
            return Err(ContentError::EtcdHash);
        }
        if database_bytes > self.seen - ETCD_HASH_BYTES {
            return Err(ContentError::PagesMissing);
        }
        Ok(())
    }
}

/// How many bytes the database says that it has. `None` unless `head` begins a bbolt file.
fn bbolt_size(head: &[u8]) -> Option<u64> {
    let meta = head.get(BBOLT_META)?;
    // Both architectures that muster runs on are little-endian.
    let number = |start: usize, width: usize| {
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(&meta[start..start + width]);
        u64::from_le_bytes(bytes)
    };
    let magic = number(0, 4);
    let version = number(4, 4);
    let page_size = number(8, 4);
    let pages = number(40, 8);
    let checksum = number(56, 8);
    if magic != BBOLT_MAGIC || version != BBOLT_VERSION || checksum != fnv1a(&meta[..56]) {
        return None;
    }
    pages.checked_mul(page_size)
}

/// The 64-bit FNV-1a hash.
pub(super) fn fnv1a(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3)
    })
}

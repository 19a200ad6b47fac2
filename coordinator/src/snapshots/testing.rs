//! Snapshots for unit tests.

use std::io::Read;

use muster_core::model::{ClusterCa, Epoch, Snapshot, SnapshotFile, SnapshotOccasion, Time};
use muster_core::spec::DistroName;
use muster_proto::Digest;

use super::content::fnv1a;
use super::{SnapshotWriter, WriteError};
use crate::secrets::Secrets;

pub const PAGE_BYTES: usize = 4096;

/// It has no files yet.
pub fn snapshot(name: &str, taken: u64) -> Snapshot {
    Snapshot {
        name: name.to_owned(),
        cluster: "test".parse().unwrap(),
        ca: ClusterCa {
            id: Digest::of("a CA"),
            pem: String::new(),
        },
        epoch: Epoch::FIRST,
        distro: DistroName::Kubeadm,
        version: "v1.34.3".parse().unwrap(),
        endpoint: "api.invalid".parse().unwrap(),
        foundation: Digest::of("a foundation"),
        taken: Time(taken),
        occasion: SnapshotOccasion::Schedule,
        node: "head-0".parse().unwrap(),
        servers: Default::default(),
        files: Default::default(),
    }
}

/// bbolt's first page, pages that each differ from the others, and the SHA-256 of all that.
pub fn database(pages: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter((0..pages * PAGE_BYTES).map(|index| (index % 251) as u8));
    let meta = &mut bytes[16..80];
    meta[..4].copy_from_slice(&0xED0C_DAED_u32.to_le_bytes());
    meta[4..8].copy_from_slice(&2_u32.to_le_bytes());
    meta[8..12].copy_from_slice(&(PAGE_BYTES as u32).to_le_bytes());
    meta[40..48].copy_from_slice(&(pages as u64).to_le_bytes());
    let checksum = fnv1a(&meta[..56]);
    meta[56..].copy_from_slice(&checksum.to_le_bytes());
    with_hash(bytes)
}

pub fn with_hash(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.extend(hex::decode(Digest::of(&bytes).to_string()).unwrap());
    bytes
}

pub fn announce(files: &[(&str, &[u8])]) -> Vec<(String, SnapshotFile)> {
    let announce_one = |(name, content): &(&str, &[u8])| {
        let file = SnapshotFile {
            sha256: Digest::of(content),
            size: content.len() as u64,
        };
        (name.to_string(), file)
    };
    files.iter().map(announce_one).collect()
}

/// The content arrives in pieces whose ends fall anywhere in the chunks.
pub fn write(mut writer: SnapshotWriter, content: &[u8]) -> Result<Vec<u8>, WriteError> {
    let mut file = tempfile::tempfile().unwrap();
    for piece in content.chunks(100_003) {
        writer.append(&file, piece)?;
    }
    assert!(writer.is_complete());
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).unwrap();
    assert_eq!(bytes.len() as u64, writer.length());
    Ok(bytes)
}

pub fn try_sealing(
    snapshot: Snapshot,
    files: &[(&str, &[u8])],
    secrets: &Secrets,
) -> Result<Vec<u8>, WriteError> {
    let writer = SnapshotWriter::new(snapshot, announce(files), secrets)?;
    let contents = Vec::from_iter(files.iter().map(|(_, content)| *content));
    write(writer, &contents.concat())
}

pub fn sealed(snapshot: Snapshot, files: &[(&str, &[u8])], secrets: &Secrets) -> Vec<u8> {
    try_sealing(snapshot, files, secrets).unwrap()
}

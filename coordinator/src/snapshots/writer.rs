//! Checks and seals the files of a new snapshot as they arrive, so that no plain text reaches a disk.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use muster_core::model::{Snapshot, SnapshotFile};

use super::content::{ContentError, FileCheck, check_list};
use super::format::{CHUNK_BYTES, Layout};
use crate::secrets::Secrets;

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error(transparent)]
    Content(#[from] ContentError),
    #[error(transparent)]
    Disk(#[from] io::Error),
}

/// An inner file that has not arrived whole yet.
struct Awaited {
    name: String,
    check: FileCheck,
    missing_bytes: u64,
    next_chunk: u64,
}

/// All its methods that take a file block.
pub struct SnapshotWriter {
    layout: Layout,
    head: Vec<u8>,
    /// In the order in which they arrive.
    awaited: VecDeque<Awaited>,
    /// What has arrived of the next chunk.
    chunk: Vec<u8>,
}

impl SnapshotWriter {
    /// `files` become the snapshot's, and their content must come in this order.
    pub fn new(
        mut snapshot: Snapshot,
        files: Vec<(String, SnapshotFile)>,
        secrets: &Secrets,
    ) -> Result<Self, ContentError> {
        snapshot.files.clear();
        let mut awaited = VecDeque::new();
        for (name, file) in files {
            if snapshot.files.insert(name.clone(), file).is_some() {
                return Err(ContentError::Repeated);
            }
            let check = FileCheck::new(&name, file);
            if file.size == 0 {
                check.finish()?;
                continue;
            }
            awaited.push_back(Awaited {
                name,
                check,
                missing_bytes: file.size,
                next_chunk: 0,
            });
        }
        check_list(&snapshot)?;
        let (layout, head) = Layout::new(snapshot, secrets).ok_or(ContentError::TooManyFiles)?;
        Ok(Self {
            layout,
            head,
            awaited,
            chunk: Vec::new(),
        })
    }

    /// Of the sealed file, once it is whole.
    pub fn length(&self) -> u64 {
        self.layout.length()
    }

    /// Whether every file has arrived, and has passed its checks.
    pub fn is_complete(&self) -> bool {
        self.awaited.is_empty()
    }

    /// Takes the next bytes of the files. After an error the writer is of no more use.
    pub fn append(&mut self, target: &File, mut bytes: &[u8]) -> Result<(), WriteError> {
        while !bytes.is_empty() {
            let awaited = self.awaited.front_mut().ok_or(ContentError::Surplus)?;
            let room = CHUNK_BYTES - self.chunk.len() as u64;
            let taken = room.min(awaited.missing_bytes).min(bytes.len() as u64);
            let (piece, rest) = bytes.split_at(taken as usize);
            bytes = rest;
            awaited.check.update(piece);
            awaited.missing_bytes -= taken;
            self.chunk.extend_from_slice(piece);
            if taken < room && awaited.missing_bytes > 0 {
                continue;
            }

            let plain = std::mem::take(&mut self.chunk);
            write_chunk(&self.layout, target, awaited, plain)?;
            awaited.next_chunk += 1;
            if let Some(whole) = self.awaited.pop_front_if(|file| file.missing_bytes == 0) {
                whole.check.finish()?;
                // The header comes last, so that no part of a snapshot passes for one.
                if self.is_complete() {
                    target.write_all_at(&self.head, 0)?;
                }
            }
        }
        Ok(())
    }
}

fn write_chunk(layout: &Layout, target: &File, of: &Awaited, plain: Vec<u8>) -> io::Result<()> {
    let unsealed = || io::Error::other("a chunk cannot be sealed");
    let place = layout.chunk(&of.name, of.next_chunk).ok_or_else(unsealed)?;
    let sealed = layout.key.seal(&place.label, plain).ok_or_else(unsealed)?;
    target.write_all_at(&sealed, place.bytes.start)
}

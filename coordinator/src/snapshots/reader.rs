//! Reads a snapshot file. Plain text is only ever in memory, one chunk at a time.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use muster_core::model::Snapshot;

use super::content::FileCheck;
use super::format::{CHUNK_BYTES, HEAD_BYTES, Layout, SnapshotError};
use crate::secrets::Secrets;

/// All its methods block.
pub struct SnapshotReader {
    file: File,
    layout: Layout,
}

impl SnapshotReader {
    /// Checks the header and the file's length. Only [`Self::verify`] reads the rest.
    pub fn open(path: &Path, secrets: &Secrets) -> Result<Self, SnapshotError> {
        // Opening a named pipe would wait for a writer.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file").into());
        }
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let mut head = vec![0; metadata.len().min(HEAD_BYTES) as usize];
        file.read_exact_at(&mut head, 0)?;
        let layout = Layout::parse(&head, metadata.len(), secrets)?;
        Ok(Self { file, layout })
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.layout.snapshot
    }

    /// Of the sealed file.
    pub fn length(&self) -> u64 {
        self.layout.length()
    }

    /// Opens every chunk, and checks every inner file.
    pub fn verify(&self) -> Result<(), SnapshotError> {
        for (name, file) in &self.snapshot().files {
            let mut check = FileCheck::new(name, *file);
            for index in 0..file.size.div_ceil(CHUNK_BYTES) {
                check.update(&self.read(name, index * CHUNK_BYTES)?);
            }
            check.finish()?;
        }
        Ok(())
    }

    /// An inner file's content from `offset` to the end of that chunk. It is empty at the file's end.
    pub fn read(&self, name: &str, offset: u64) -> Result<Vec<u8>, SnapshotError> {
        let Some(place) = self.layout.chunk(name, offset / CHUNK_BYTES) else {
            return Ok(Vec::new());
        };
        let start = place.bytes.start;
        let mut sealed = vec![0; (place.bytes.end - start) as usize];
        self.file.read_exact_at(&mut sealed, start)?;
        let plain = self.layout.key.open(&place.label, &mut sealed);
        let plain = plain.ok_or_else(|| SnapshotError::Damaged(format!("after byte {start}")))?;
        let wanted = plain.get((offset % CHUNK_BYTES) as usize..);
        Ok(wanted.unwrap_or_default().to_vec())
    }

    /// The next [`CHUNK_BYTES`] of the file as it is, still sealed. There are fewer at its end.
    pub fn read_sealed(&self, offset: u64) -> Result<Vec<u8>, SnapshotError> {
        let mut bytes = vec![0; self.length().saturating_sub(offset).min(CHUNK_BYTES) as usize];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }
}

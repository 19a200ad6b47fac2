//! A large file on its way in, at either end: kept across cuts, and put in place only once verified.

use std::fs::Permissions;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::bytes::Bytes;
use tokio::fs::{self, File};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::Digest;
use crate::digest::Hasher;

/// Of each message of a transfer.
pub const CHUNK_BYTES: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
pub enum PartialError {
    #[error("cannot write {}: {cause}{}", path.display(), remedy(cause))]
    Disk { path: PathBuf, cause: io::Error },
    #[error("its SHA-256 is {found} and should be {expected}, so it was thrown away")]
    Mismatch { found: Digest, expected: Digest },
}

fn remedy(cause: &io::Error) -> &'static str {
    if is_full(cause) { "; make room on that disk" } else { "" }
}

fn is_full(cause: &io::Error) -> bool {
    [io::ErrorKind::StorageFull, io::ErrorKind::QuotaExceeded].contains(&cause.kind())
}

pub struct Partial {
    path: PathBuf,
    /// Not Tokio's, whose writes would copy each piece first.
    file: Arc<std::fs::File>,
    /// One piece goes to the disk while the next comes in.
    writing: Option<JoinHandle<io::Result<()>>>,
    hasher: Hasher,
    length: u64,
}

/// The hasher after a file's bytes, and their number. A missing file has none.
pub async fn hash_file(path: &Path) -> io::Result<(Hasher, u64)> {
    let path = path.to_owned();
    let hash = move || {
        let (mut hasher, mut length, mut buffer) = (Hasher::default(), 0, vec![0; CHUNK_BYTES]);
        let mut file = match std::fs::File::open(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok((hasher, 0)),
            file => file?,
        };
        while let read @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..read]);
            length += read as u64;
        }
        Ok((hasher, length))
    };
    spawn_blocking(hash).await?
}

impl Partial {
    /// Goes on after whatever `path` holds already.
    pub async fn open(path: PathBuf) -> Result<Self, PartialError> {
        let open = async {
            let file = File::options().append(true).create(true).mode(0o600).open(&path).await?;
            Ok((file.into_std().await.into(), hash_file(&path).await?))
        };
        match open.await {
            Ok((file, (hasher, length))) => Ok(Self { path, file, writing: None, hasher, length }),
            Err(cause) => Err(PartialError::Disk { path, cause }),
        }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn digest(&self) -> Digest {
        self.hasher.clone().finish()
    }

    pub async fn start_over(&mut self) -> Result<(), PartialError> {
        (self.hasher, self.length) = (Hasher::default(), 0);
        let emptied = self.flush().await.and(self.with_file(|file| file.set_len(0)).await);
        self.check(emptied).await
    }

    pub async fn append(&mut self, bytes: Bytes) -> Result<(), PartialError> {
        self.hasher.update(&bytes);
        self.length += bytes.len() as u64;
        let flushed = self.flush().await;
        self.check(flushed).await?;
        let file = self.file.clone();
        self.writing = Some(spawn_blocking(move || (&*file).write_all(&bytes)));
        Ok(())
    }

    async fn with_file<T: Send + 'static>(
        &self,
        act: impl FnOnce(&std::fs::File) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let file = self.file.clone();
        spawn_blocking(move || act(&file)).await?
    }

    async fn flush(&mut self) -> io::Result<()> {
        match self.writing.take() {
            Some(writing) => writing.await?,
            None => Ok(()),
        }
    }

    /// For a transfer that was cut: nothing is still being written when this returns.
    pub async fn keep(mut self) -> Result<(), PartialError> {
        let flushed = self.flush().await;
        self.check(flushed).await
    }

    /// `target` must be on the same disk.
    pub async fn finish(
        mut self,
        expected: Option<Digest>,
        target: &Path,
        mode: u32,
    ) -> Result<(), PartialError> {
        if let Some(expected) = expected.filter(|expected| *expected != self.digest()) {
            let removed = fs::remove_file(&self.path).await;
            self.check(removed).await?;
            return Err(PartialError::Mismatch { found: self.digest(), expected });
        }
        let place = async {
            self.flush().await?;
            // The last write of a transfer that was given up may have landed after this one began.
            if self.with_file(std::fs::File::metadata).await?.len() != self.length {
                fs::remove_file(&self.path).await?;
                return Err(io::Error::other("something else wrote to it, so it was thrown away"));
            }
            self.with_file(move |file| file.set_permissions(Permissions::from_mode(mode))).await?;
            self.with_file(std::fs::File::sync_all).await?;
            fs::rename(&self.path, target).await?;
            File::open(target.parent().unwrap_or(target)).await?.sync_all().await
        };
        let placed = place.await;
        self.check(placed).await
    }

    /// What filled a disk is deleted, since everything else on the machine needs room too.
    async fn check(&self, result: io::Result<()>) -> Result<(), PartialError> {
        if result.as_ref().is_err_and(is_full) {
            let _ = fs::remove_file(&self.path).await;
        }
        result.map_err(|cause| PartialError::Disk { path: self.path.clone(), cause })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_file_with_more_than_was_hashed_is_not_put_in_place() {
        let dir = tempfile::tempdir().unwrap();
        let (path, target) = (dir.path().join("partial"), dir.path().join("target"));
        let mut partial = Partial::open(path.clone()).await.unwrap();
        std::fs::write(&path, "late").unwrap();
        partial.append("whole".into()).await.unwrap();
        let error = partial.finish(Some(Digest::of("whole")), &target, 0o644).await.unwrap_err();
        assert!(error.to_string().contains("thrown away"), "{error}");
        assert!(!path.exists() && !target.exists());
    }
}

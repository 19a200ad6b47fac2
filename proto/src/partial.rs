//! A large file on its way in, at either end: kept across cuts, and put in place only once verified.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::bytes::Bytes;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::Digest;
use crate::digest::Hasher;

/// Of each message of a transfer.
pub const CHUNK_BYTES: usize = 256 << 10;
/// A buffer of this size is cheap to make for each of thousands of small files.
const HASHED_BYTES: usize = 32 << 10;

#[derive(Debug, thiserror::Error)]
pub enum PartialError {
    #[error("cannot write {}: {cause}{}", path.display(), remedy(cause))]
    Disk { path: PathBuf, cause: io::Error },
    #[error("its SHA-256 is {found} and should be {expected}, so it was thrown away")]
    Mismatch { found: Digest, expected: Digest },
}

fn remedy(cause: &io::Error) -> &'static str {
    if is_full(cause) {
        "; make room on that disk"
    } else {
        ""
    }
}

fn is_full(cause: &io::Error) -> bool {
    [io::ErrorKind::StorageFull, io::ErrorKind::QuotaExceeded].contains(&cause.kind())
}

pub struct Partial {
    /// The file is opened, renamed and deleted through this, so that no link leads elsewhere.
    folder: Arc<File>,
    path: PathBuf,
    /// Not Tokio's, whose writes would copy each piece first.
    file: Arc<File>,
    /// One piece goes to the disk while the next comes in.
    writing: Option<JoinHandle<io::Result<()>>>,
    hasher: Hasher,
    length: u64,
}

/// The hasher after a file's bytes, and their number. A missing file has none.
pub async fn hash_file(path: &Path) -> io::Result<(Hasher, u64)> {
    match tokio::fs::File::open(path).await {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok((Hasher::default(), 0)),
        file => hash_open_file(file?.into_std().await).await,
    }
}

/// Hashes the rest of a file that is open, and counts its bytes.
pub async fn hash_open_file(mut file: impl Read + Send + 'static) -> io::Result<(Hasher, u64)> {
    let hash = move || {
        let mut hasher = Hasher::default();
        let mut length = 0;
        let mut buffer = vec![0; HASHED_BYTES];
        while let read @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..read]);
            length += read as u64;
        }
        Ok((hasher, length))
    };
    spawn_blocking(hash).await?
}

fn name_of(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

fn open_folder_of(path: &Path) -> io::Result<File> {
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))
}

/// Opens what an earlier transfer has left. Anything else of that name is replaced with a new file,
/// since another user may have made it a link to a file that must not be written.
fn open_own_file(folder: &File, name: &OsStr) -> io::Result<File> {
    let open = |more_flags| {
        let flags = OFlags::RDWR | OFlags::APPEND | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        rustix::fs::openat(folder, name, flags | more_flags, Mode::RUSR | Mode::WUSR)
            .map(File::from)
    };
    match open(OFlags::empty()) {
        Ok(file) if is_own_file(&file)? => return Ok(file),
        Ok(_) | Err(Errno::LOOP) => rustix::fs::unlinkat(folder, name, AtFlags::empty())?,
        Err(Errno::NOENT) => {}
        Err(cause) => return Err(cause.into()),
    }
    Ok(open(OFlags::CREATE | OFlags::EXCL)?)
}

fn is_own_file(file: &File) -> io::Result<bool> {
    let found = file.metadata()?;
    Ok(found.is_file() && found.nlink() == 1 && found.uid() == rustix::process::geteuid().as_raw())
}

impl Partial {
    /// Goes on after whatever an earlier transfer has left at `path`.
    pub async fn open(path: PathBuf) -> Result<Self, PartialError> {
        Self::resume(open_folder_of(&path), path).await
    }

    /// The same in a folder that is open. Only the last name in `path` is looked up.
    pub async fn open_in(folder: BorrowedFd<'_>, path: PathBuf) -> Result<Self, PartialError> {
        // The caller's handle may be one that cannot be synced.
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let reopened = rustix::fs::openat(folder, ".", flags, Mode::empty());
        Self::resume(reopened.map(File::from).map_err(io::Error::from), path).await
    }

    async fn resume(folder: io::Result<File>, path: PathBuf) -> Result<Self, PartialError> {
        let open = async {
            let folder = folder?;
            let file = open_own_file(&folder, name_of(&path))?;
            let (hasher, length) = hash_open_file(file.try_clone()?).await?;
            let folder = folder.into();
            let file = file.into();
            Ok(Self {
                folder,
                path: path.clone(),
                file,
                writing: None,
                hasher,
                length,
            })
        };
        open.await
            .map_err(|cause| PartialError::Disk { path, cause })
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn digest(&self) -> Digest {
        self.hasher.clone().finish()
    }

    pub async fn start_over(&mut self) -> Result<(), PartialError> {
        self.hasher = Hasher::default();
        self.length = 0;
        let emptied = self
            .flush()
            .await
            .and(self.with_file(|file| file.set_len(0)).await);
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
        act: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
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

    /// Call this just before the file is finished, since another user's file is never resumed.
    pub async fn give_to(&self, user: u32, group: u32) -> Result<(), PartialError> {
        let give = move |file: &File| fchown(file, Some(user), Some(group));
        let given = self.with_file(give).await;
        self.check(given).await
    }

    /// `target` must be on the same disk.
    pub async fn finish(
        self,
        expected: Option<Digest>,
        target: &Path,
        mode: u32,
    ) -> Result<(), PartialError> {
        let folder = open_folder_of(target).map_err(|cause| PartialError::Disk {
            path: target.to_owned(),
            cause,
        })?;
        self.finish_in(expected, folder.into(), name_of(target), mode)
            .await
    }

    /// Gives the file another name in the folder that it is in.
    pub async fn finish_as(
        self,
        expected: Option<Digest>,
        name: &OsStr,
        mode: u32,
    ) -> Result<(), PartialError> {
        let folder = self.folder.clone();
        self.finish_in(expected, folder, name, mode).await
    }

    async fn finish_in(
        mut self,
        expected: Option<Digest>,
        new_folder: Arc<File>,
        new_name: &OsStr,
        mode: u32,
    ) -> Result<(), PartialError> {
        if let Some(expected) = expected.filter(|expected| *expected != self.digest()) {
            let removed = self.remove().await;
            self.check(removed).await?;
            return Err(PartialError::Mismatch {
                found: self.digest(),
                expected,
            });
        }
        let place = async {
            self.flush().await?;
            // The last write of a transfer that was given up may have landed after this one began.
            if self.with_file(File::metadata).await?.len() != self.length {
                self.remove().await?;
                return Err(io::Error::other(
                    "something else wrote to it, so it was thrown away",
                ));
            }
            let folder = self.folder.clone();
            let name = name_of(&self.path).to_owned();
            let new_name = new_name.to_owned();
            self.with_file(move |file| {
                file.set_permissions(Permissions::from_mode(mode))?;
                file.sync_all()?;
                rustix::fs::renameat(&folder, name, &new_folder, new_name)?;
                new_folder.sync_all()
            })
            .await
        };
        let placed = place.await;
        self.check(placed).await
    }

    async fn remove(&self) -> io::Result<()> {
        let folder = self.folder.clone();
        let name = name_of(&self.path).to_owned();
        Ok(spawn_blocking(move || rustix::fs::unlinkat(&folder, name, AtFlags::empty())).await??)
    }

    /// What filled a disk is deleted, since everything else on the machine needs room too.
    async fn check(&self, result: io::Result<()>) -> Result<(), PartialError> {
        if result.as_ref().is_err_and(is_full) {
            let _ = self.remove().await;
        }
        result.map_err(|cause| PartialError::Disk {
            path: self.path.clone(),
            cause,
        })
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
        let error = partial
            .finish(Some(Digest::of("whole")), &target, 0o644)
            .await
            .unwrap_err();
        assert!(error.to_string().contains("thrown away"), "{error}");
        assert!(!path.exists() && !target.exists());
    }
}

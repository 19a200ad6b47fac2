//! Reads a large file that is to be sent away, a piece at a time.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use muster_proto::Digest;
use muster_proto::partial::{self, CHUNK_BYTES};

use super::location::Purpose;
use super::{FileError, Host};

/// A file that stays open, so that it keeps its content even if another takes its name.
pub(crate) struct UploadSource {
    file: Arc<File>,
    path: PathBuf,
    pub sha256: Digest,
    pub size: u64,
}

impl Host {
    /// Reads the file once, for its digest. `None` only if there is no such file.
    pub(crate) async fn upload_source(
        &self,
        path: &str,
    ) -> Result<Option<UploadSource>, FileError> {
        let location = self.locate(path, Purpose::Read)?;
        let unreadable = |cause| FileError::new("read", location.path(), cause);
        let file = match location.open_file() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(unreadable)?,
        };
        if !file.metadata().map_err(unreadable)?.is_file() {
            return Err(unreadable(io::Error::other("it is not a regular file")));
        }
        let copy = file.try_clone().map_err(unreadable)?;
        let (hasher, size) = partial::hash_open_file(copy).await.map_err(unreadable)?;
        Ok(Some(UploadSource {
            file: file.into(),
            path: location.path().to_owned(),
            sha256: hasher.finish(),
            size,
        }))
    }
}

impl UploadSource {
    /// As much from `offset` on as fits one message.
    pub async fn piece(&self, offset: u64) -> Result<Vec<u8>, FileError> {
        let length = self.size.saturating_sub(offset).min(CHUNK_BYTES as u64);
        let file = self.file.clone();
        let read = move || {
            let mut piece = vec![0; length as usize];
            file.read_exact_at(&mut piece, offset)?;
            Ok(piece)
        };
        super::files::blocking(read)
            .await
            .map_err(|cause| FileError::new("read", &self.path, cause))
    }
}

//! A private file that only grows.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::sync::Arc;

use super::files::blocking;
use super::{FileError, Host};

pub(crate) struct AppendOnlyFile {
    file: Arc<File>,
    path: PathBuf,
}

impl Host {
    /// Makes an empty file in a private folder, in place of any that has the name.
    pub(crate) async fn begin_appending(
        &self,
        dir: &str,
        name: &'static str,
    ) -> Result<AppendOnlyFile, FileError> {
        let folder = self.open_private_dir(dir)?;
        let path = folder.path().join(name);
        let create = move || {
            match folder.remove_file(name.as_ref()) {
                Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(cause),
                _ => {}
            }
            let file = folder.create_file(name.as_ref())?;
            folder.sync()?;
            Ok(Arc::new(file))
        };
        match blocking(create).await {
            Ok(file) => Ok(AppendOnlyFile { file, path }),
            Err(cause) => Err(FileError::new("create", &path, cause)),
        }
    }
}

impl AppendOnlyFile {
    /// The bytes are on disk when this returns `Ok`. After an error, a part of them may be.
    pub async fn append(&self, bytes: Vec<u8>) -> Result<(), FileError> {
        let file = self.file.clone();
        let append = move || {
            (&*file).write_all(&bytes)?;
            file.sync_data()
        };
        let appended = blocking(append).await;
        appended.map_err(|cause| FileError::new("write", &self.path, cause))
    }
}

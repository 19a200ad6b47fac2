//! The only way to the machine, and the one place that knows `--root` and the init system.

mod appending;
mod archives;
mod deletion;
mod digests;
mod downloads;
mod files;
mod folders;
mod leftovers;
#[cfg(test)]
mod link_tests;
mod location;
mod open_folder;
mod orphans;
mod process;
mod process_tree;
mod services;
mod uploads;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use appending::AppendOnlyFile;
pub(crate) use downloads::DownloadTarget;
pub use folders::{Owner, Unlisted};
use location::Purpose;
use open_folder::OpenFolder;
pub(crate) use process::DRAIN_TIME;
pub use process::{Output, ProcessError};
pub(crate) use process_tree::ProcessTree;
pub use services::Init;
pub(crate) use uploads::UploadSource;

#[derive(Debug, thiserror::Error)]
#[error("cannot {verb} {}: {cause}", path.display())]
pub struct FileError {
    verb: &'static str,
    path: PathBuf,
    cause: io::Error,
}

impl FileError {
    pub fn new(verb: &'static str, path: &Path, cause: io::Error) -> Self {
        Self {
            verb,
            path: path.to_owned(),
            cause,
        }
    }
}

#[derive(Clone)]
pub struct Host {
    root: Option<Arc<Path>>,
    /// Where commands in progress are noted.
    marks: Option<OpenFolder>,
    digests: digests::KnownDigests,
}

impl Host {
    pub fn new(root: Option<PathBuf>) -> Result<Self, FileError> {
        let prepare = |root: PathBuf| {
            std::fs::create_dir_all(&root)
                .and_then(|()| root.canonicalize())
                .map_err(|cause| FileError::new("use --root", &root, cause))
        };
        Ok(Self {
            root: root.map(prepare).transpose()?.map(Arc::from),
            marks: None,
            digests: Default::default(),
        })
    }

    /// Under `--root`, where nothing may touch the live system.
    pub fn is_sandboxed(&self) -> bool {
        self.root.is_some()
    }

    /// Where one of the machine's paths really is, for a message or for another program. Another
    /// user may have changed that by the time it is used, so change files through the other methods.
    pub fn path(&self, path: impl AsRef<Path>) -> Result<PathBuf, FileError> {
        Ok(self.locate(path, Purpose::Read)?.path().to_owned())
    }
}

#[cfg(test)]
pub mod testing {
    use super::Host;

    pub fn sandbox(files: &[(&str, &str)]) -> (tempfile::TempDir, Host) {
        let dir = tempfile::tempdir().unwrap();
        let host = Host::new(Some(dir.path().to_owned())).unwrap();
        for (path, content) in files {
            put(&host, path, content);
        }
        (dir, host)
    }

    pub fn put(host: &Host, path: &str, content: &str) {
        let path = host.path(path).unwrap();
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    #[test]
    fn neither_links_nor_dots_lead_out_of_the_root() {
        let (_dir, host) = sandbox(&[("/var/keep", "")]);
        let root = host.path("/").unwrap();
        std::os::unix::fs::symlink("/run", root.join("var/run")).unwrap();
        std::os::unix::fs::symlink("loop", root.join("loop")).unwrap();
        assert_eq!(host.path("/var/run/x").unwrap(), root.join("run/x"));
        assert_eq!(
            host.path("/var/../../../etc/x").unwrap(),
            root.join("etc/x")
        );
        assert!(host.path("/loop").is_err());
        assert!(host.path("relative").is_err());
    }
}

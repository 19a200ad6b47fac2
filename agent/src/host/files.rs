//! Reads files, and replaces them so that a power cut leaves the old content or the new.

use std::ffi::OsString;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use super::location::{Location, Purpose};
use super::open_folder::OpenFolder;
use super::{FileError, Host, Owner, leftovers};

/// New content that is on disk beside its target. Dropping it leaves the target alone.
pub struct Staged {
    folder: OpenFolder,
    file: File,
    candidate_path: PathBuf,
    /// `None` once the file has its target's name.
    candidate_name: Option<OsString>,
    target_name: OsString,
}

impl Staged {
    /// This blocks.
    pub(super) fn write(target: &Location, content: &mut dyn Read, mode: u32) -> io::Result<Self> {
        let folder = target.make_parent(0o755)?;
        leftovers::sweep(&folder);
        // The name matches no `*.conf` or `*.yaml` pattern, and the mode is 0600 until it is full.
        let name = OsString::from(format!("{}{:016x}", leftovers::PREFIX, fastrand::u64(..)));
        let mut staged = Self {
            file: folder.create_file(&name)?,
            candidate_path: folder.path().join(&name),
            candidate_name: Some(name),
            target_name: target.name().to_owned(),
            folder,
        };
        io::copy(content, &mut staged.file)?;
        staged.file.set_permissions(Permissions::from_mode(mode))?;
        staged.file.sync_all()?;
        Ok(staged)
    }

    /// Changing the owner clears set-id bits, so the mode is set again.
    pub fn give_to(&self, owner: Owner) -> Result<(), FileError> {
        let give = || {
            let permissions = self.file.metadata()?.permissions();
            fchown(&self.file, Some(owner.user), Some(owner.group))?;
            self.file.set_permissions(permissions)
        };
        give().map_err(|cause| FileError::new("set the owner of", &self.target_path(), cause))
    }

    pub fn path(&self) -> &Path {
        &self.candidate_path
    }

    fn target_path(&self) -> PathBuf {
        self.folder.path().join(&self.target_name)
    }

    pub async fn commit(self) -> Result<(), FileError> {
        let target = self.target_path();
        let replaced = blocking(move || self.replace_target()).await;
        replaced.map_err(|cause| FileError::new("replace", &target, cause))
    }

    fn replace_target(mut self) -> io::Result<()> {
        if let Some(name) = &self.candidate_name {
            self.folder.rename(name, &self.folder, &self.target_name)?;
        }
        self.candidate_name = None;
        self.folder.sync()
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if let Some(name) = &self.candidate_name {
            // If this fails, the next agent that writes to the folder deletes it.
            let _ = self.folder.remove_file(name);
        }
    }
}

impl Host {
    /// `None` only if there is no such file.
    pub(crate) fn read_bytes(&self, path: impl AsRef<Path>) -> Result<Option<Vec<u8>>, FileError> {
        let file = self.locate(path, Purpose::Read)?;
        let mut bytes = Vec::new();
        match file
            .open_file()
            .and_then(|mut opened| opened.read_to_end(&mut bytes))
        {
            Ok(_) => Ok(Some(bytes)),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(FileError::new("read", file.path(), cause)),
        }
    }

    /// `None` only if there is no such file. Bytes that are not UTF-8 are replaced, so the result
    /// must never be written back.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Option<String>, FileError> {
        Ok(self
            .read_bytes(path)?
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// A one-line value from sysfs or procfs; `None` if it is missing, empty or unreadable.
    pub fn read_value(&self, path: impl AsRef<Path>) -> Option<String> {
        self.read(path)
            .ok()
            .flatten()
            .map(|text| text.trim().to_owned())
            .filter(|text| !text.is_empty())
    }

    /// The names in a folder, sorted; none if it cannot be read.
    pub fn list(&self, dir: impl AsRef<Path>) -> Vec<String> {
        let Ok(dir) = self.locate(dir, Purpose::Read) else {
            return Vec::new();
        };
        let names = dir
            .parent()
            .and_then(|parent| parent.subfolder(dir.name())?.names());
        let names = names.unwrap_or_default().into_iter();
        let mut names: Vec<_> = names.filter_map(|name| name.into_string().ok()).collect();
        names.sort();
        names
    }

    pub fn exists(&self, path: &str) -> Result<bool, FileError> {
        let entry = self.locate(path, Purpose::Read)?;
        let found = entry.metadata();
        Ok(found
            .map_err(|cause| FileError::new("look for", entry.path(), cause))?
            .is_some())
    }

    pub fn is_writable(&self, dir: &str) -> Result<bool, FileError> {
        let dir = self.locate(dir, Purpose::Read)?;
        Ok(dir
            .parent()
            .is_ok_and(|parent| parent.is_writable(dir.name())))
    }

    /// Where a file really goes, with its folder made.
    pub fn place_for(&self, path: &str) -> Result<PathBuf, FileError> {
        let file = self.locate(path, Purpose::Write)?;
        file.make_parent(0o755)
            .map_err(|cause| FileError::new("write", file.path(), cause))?;
        Ok(file.path().to_owned())
    }

    pub fn holds(
        &self,
        path: &str,
        content: &[u8],
        mode: u32,
        owner: Option<Owner>,
    ) -> Result<bool, FileError> {
        let Some((file, _)) = self.open_if_like(path, mode, owner)? else {
            return Ok(false);
        };
        // One byte more shows a longer file, however large its owner has made it.
        let mut beginning = file.take(content.len() as u64 + 1);
        let mut bytes = Vec::new();
        Ok(beginning.read_to_end(&mut bytes).is_ok() && bytes == content)
    }

    /// Opens the file if it is a regular one with this mode and owner.
    pub(super) fn open_if_like(
        &self,
        path: &str,
        mode: u32,
        owner: Option<Owner>,
    ) -> Result<Option<(File, Metadata)>, FileError> {
        let Ok(file) = self.locate(path, Purpose::Read)?.open_file() else {
            return Ok(None);
        };
        let Ok(found) = file.metadata() else {
            return Ok(None);
        };
        let fits = found.is_file()
            && found.mode() & 0o7777 == mode
            && owner.is_none_or(|owner| (owner.user, owner.group) == (found.uid(), found.gid()));
        Ok(fits.then_some((file, found)))
    }

    pub fn private_dir(&self, dir: &str) -> Result<PathBuf, FileError> {
        Ok(self.open_private_dir(dir)?.path().to_owned())
    }

    /// A folder that is new gets the mode 0700.
    pub(crate) fn open_private_dir(&self, dir: &str) -> Result<OpenFolder, FileError> {
        let dir = self.locate(dir, Purpose::Write)?;
        dir.make_folder(0o700)
            .map_err(|cause| FileError::new("create", dir.path(), cause))
    }

    pub async fn stage(
        &self,
        path: &str,
        content: Vec<u8>,
        mode: u32,
    ) -> Result<Staged, FileError> {
        off_thread("write", self.locate(path, Purpose::Write)?, move |target| {
            Staged::write(target, &mut &content[..], mode)
        })
        .await
    }

    /// A missing source is no error, and nothing is overwritten.
    pub async fn rename(&self, from: &str, to: &str) -> Result<(), FileError> {
        let to = self.locate(to, Purpose::Write)?;
        off_thread("move", self.locate(from, Purpose::Write)?, move |from| {
            if from.metadata()?.is_none() {
                return Ok(());
            }
            if to.metadata()?.is_some() {
                let words = format!("{} exists", to.path().display());
                return Err(io::Error::new(ErrorKind::AlreadyExists, words));
            }
            let old_folder = from.parent()?;
            let new_folder = to.make_parent(0o700)?;
            match old_folder.rename(from.name(), &new_folder, to.name()) {
                Err(cause) if cause.kind() == ErrorKind::CrossesDevices => {
                    move_to_another_disk(from.path(), to.path())?
                }
                renamed => renamed?,
            }
            old_folder.sync()?;
            new_folder.sync()
        })
        .await
    }
}

/// Data often has a disk of its own. `mv` copies with every attribute before it deletes. It takes
/// paths, which is safe for Kubernetes's own folders, since only root can change those above them.
fn move_to_another_disk(from: &Path, to: &Path) -> io::Result<()> {
    let moved = std::process::Command::new("mv")
        .arg("--")
        .arg(from)
        .arg(to)
        .output()?;
    if moved.status.success() {
        Ok(())
    } else {
        Err(io::Error::other(
            String::from_utf8_lossy(&moved.stderr).trim().to_owned(),
        ))
    }
}

/// Works on a location without blocking the agent, and names the location in an error.
pub(super) async fn off_thread<T: Send + 'static>(
    verb: &'static str,
    location: Location,
    work: impl FnOnce(&Location) -> io::Result<T> + Send + 'static,
) -> Result<T, FileError> {
    let path = location.path().to_owned();
    blocking(move || work(&location))
        .await
        .map_err(|cause| FileError::new(verb, &path, cause))
}

/// A sync can take many seconds on a busy disk, and must not stall the link's keepalive.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

//! Owners, and folders whose contents are laid down as a whole.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};

use super::files::{create_dirs, off_thread};
use super::{FileError, Host};

#[derive(Clone, Copy, PartialEq)]
pub struct Owner {
    pub user: u32,
    pub group: u32,
}

impl Host {
    /// Looks `USER[:GROUP]` up in the machine's own files. `None` leaves a file to the agent's user,
    /// as it must under `--root`, where the agent may not give files away.
    pub fn owner(&self, written: &str) -> Result<Option<Owner>, FileError> {
        if written.is_empty() || self.is_sandboxed() {
            return Ok(None);
        }
        let id = |table: &str, name: &str, column: usize| {
            let rows = self.read(table)?.unwrap_or_default();
            let listed = rows
                .lines()
                .map(|row| row.split(':').collect::<Vec<_>>())
                .find(|row| row[0] == name);
            let found =
                listed.and_then(|row| row.get(column)?.parse().ok()).or_else(|| name.parse().ok());
            found.ok_or_else(|| {
                FileError::new(
                    "find the owner in",
                    table.as_ref(),
                    io::Error::other(format!("there is no {name}; make it in a pre-files hook")),
                )
            })
        };
        let (user, group) =
            written.split_once(':').map_or((written, None), |(user, group)| (user, Some(group)));
        let group =
            group.map_or_else(|| id("/etc/passwd", user, 3), |group| id("/etc/group", group, 2))?;
        Ok(Some(Owner { user: id("/etc/passwd", user, 2)?, group }))
    }

    /// Makes a folder and the subfolders that `files` need. With `exclusive`, all else in it goes.
    pub async fn lay_folder(
        &self,
        path: &str,
        files: &[String],
        owner: Option<Owner>,
        exclusive: bool,
    ) -> Result<(), FileError> {
        let files: BTreeSet<_> = files.iter().map(PathBuf::from).collect();
        let folders: BTreeSet<_> = files
            .iter()
            .flat_map(|file| file.ancestors().skip(1))
            .chain([Path::new("")])
            .map(Path::to_owned)
            .collect();
        if exclusive {
            let (top, folders) = (self.path_unfollowed(path)?, folders.clone());
            let mounts = self.read("/proc/self/mountinfo")?.unwrap_or_default();
            off_thread("empty", top, move |top| {
                // A bind mount has its parent's device number, so only this table tells of it.
                let mut points = mounts
                    .lines()
                    .filter_map(|mount| Some(mount.split(' ').nth(4)?.replace("\\040", " ")));
                if let Some(point) = points
                    .find(|point| Path::new(point) != top && Path::new(point).starts_with(top))
                {
                    return Err(io::Error::other(format!("{point} is a mount point")));
                }
                if top.is_symlink() {
                    return Err(io::Error::other("it is a symbolic link; name the folder itself"));
                }
                if top.is_dir() { prune(top, Path::new(""), &files, &folders) } else { Ok(()) }
            })
            .await?;
        }
        for inside in folders {
            off_thread("create", self.path(Path::new(path).join(inside))?, move |dir| {
                create_dirs(dir, 0o755)?;
                owner.map_or(Ok(()), |owner| lchown(dir, Some(owner.user), Some(owner.group)))
            })
            .await?;
        }
        Ok(())
    }
}

/// Links are removed, never followed.
fn prune(
    top: &Path,
    inside: &Path,
    files: &BTreeSet<PathBuf>,
    folders: &BTreeSet<PathBuf>,
) -> io::Result<()> {
    for entry in top.join(inside).read_dir()? {
        let entry = entry?;
        let (path, metadata) = (inside.join(entry.file_name()), entry.metadata()?);
        if !metadata.is_dir() {
            if !(metadata.is_file() && files.contains(&path)) {
                fs::remove_file(entry.path())?;
            }
        } else {
            prune(top, &path, files, folders)?;
            if !folders.contains(&path) {
                fs::remove_dir(entry.path())?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::host::testing::{put, sandbox};

    #[tokio::test]
    async fn an_exclusive_folder_loses_what_is_not_listed_and_nothing_behind_a_link() {
        let files = ["/srv/a/keep", "/srv/a/stale", "/srv/b/c/stale", "/precious/data"];
        let (_dir, host) = sandbox(&files.map(|path| (path, "")));
        std::os::unix::fs::symlink(
            host.path("/precious").unwrap(),
            host.path("/srv").unwrap().join("link"),
        )
        .unwrap();
        host.lay_folder("/srv", &["a/keep".into(), "new/file".into()], None, true).await.unwrap();
        assert_eq!(files.map(|path| host.exists(path).unwrap()), [true, false, false, true]);
        assert_eq!(host.list("/srv"), ["a", "new"]);

        let root = host.path("/").unwrap();
        std::os::unix::fs::symlink("/precious", root.join("folder")).unwrap();
        std::os::unix::fs::symlink("/precious/data", root.join("file")).unwrap();
        host.lay_folder("/folder", &[], None, true).await.unwrap_err();
        host.remove_file("/file").await.unwrap();
        put(&host, "/proc/self/mountinfo", &format!("1 1 0:1 / {}/srv/a rw\n", root.display()));
        host.lay_folder("/srv", &[], None, true).await.unwrap_err();
        assert_eq!(files.map(|path| host.exists(path).unwrap()), [true, false, false, true]);
    }
}

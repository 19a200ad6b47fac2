//! Reads what a spec refers to: sources from beside it, and secrets from the environment or files.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use muster_core::Reader;
use muster_core::model::{Content, Inputs, Packs, SourceFile};
use muster_core::spec::{SecretSource, Spec};
use muster_proto::{Digest, Secret, digest};

use super::leaks::CredentialFinder;
use crate::text_file;

/// Also ends a loop of symbolic links.
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// This runs where secrets and release files are not to be had, such as on a pull request.
    Checking,
    /// The same, except that it takes the secrets that it can get.
    Comparing,
    Applying,
}

pub fn folder_of(spec: &Path) -> &Path {
    spec.parent().unwrap_or(Path::new(""))
}

/// Reads what one spec refers to, by paths relative to the spec's folder.
pub struct FileReader {
    dir: PathBuf,
    purpose: Purpose,
    credentials: CredentialFinder,
    /// The real paths of the files in source folders, which are all read before any secret is.
    /// A file that is a source by itself was meant to be sent.
    files_in_folders: BTreeSet<PathBuf>,
    bytes: usize,
    files: usize,
    /// The sources that are too large to be sent with the spec.
    pub packs: Packs,
}

impl FileReader {
    pub fn new(spec: &Path, cluster_secrets: &Path, purpose: Purpose) -> Self {
        Self {
            dir: folder_of(spec).to_owned(),
            purpose,
            credentials: CredentialFinder::new(cluster_secrets),
            files_in_folders: BTreeSet::new(),
            bytes: 0,
            files: 0,
            packs: Packs::new(),
        }
    }

    fn check_limits(&self) -> io::Result<()> {
        if self.bytes <= Inputs::MAX_SOURCE_BYTES && self.files <= Inputs::MAX_SOURCE_FILES {
            return Ok(());
        }
        let mebibytes = Inputs::MAX_SOURCE_BYTES >> 20;
        let files = Inputs::MAX_SOURCE_FILES;
        Err(io::Error::other(format!(
            "the sources pass {mebibytes} MiB or {files} files here; put large files in the image \
             or in a package, and give a large add-on a `url` or a chart's `repository`"
        )))
    }

    fn file(&mut self, path: &Path) -> io::Result<SourceFile> {
        let metadata = path.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is neither a file nor a folder"));
        }
        self.bytes = self.bytes.saturating_add(metadata.len() as usize);
        self.files += 1;
        self.check_limits()?;
        let mut bytes = Vec::with_capacity(metadata.len() as usize);
        std::fs::File::open(path)?
            .take(Inputs::MAX_SOURCE_BYTES as u64 + 1)
            .read_to_end(&mut bytes)?;
        // A file may have more than its size says, as those under /proc do.
        self.bytes += bytes.len().saturating_sub(metadata.len() as usize);
        self.check_limits()?;
        if let Some(found) = self.credentials.find_in(&bytes) {
            return Err(io::Error::other(format!(
                "{found}, which no source may carry to a node; move it out, or name it under `secrets` if a template needs it"
            )));
        }
        Ok(SourceFile {
            bytes,
            executable: metadata.permissions().mode() & 0o100 != 0,
            pushed: None,
        })
    }

    fn read_secret(&self, source: &SecretSource) -> Result<Secret, String> {
        let value = match (&source.env, &source.file) {
            (Some(variable), _) => std::env::var(variable)
                .map_err(|_| format!("set the environment variable {variable}"))?,
            (None, file) => {
                let path = self.dir.join(file.as_deref().unwrap_or_default());
                let text = text_file::read(&path).map_err(|cause| unreadable(&path, &cause))?;
                text.trim_end_matches(['\r', '\n']).to_owned()
            }
        };
        if value.is_empty() {
            Err("it is empty; give it a value".into())
        } else {
            Ok(Secret::new(value))
        }
    }

    fn walk(
        &mut self,
        dir: &Path,
        prefix: &str,
        files: &mut BTreeMap<String, SourceFile>,
    ) -> Result<(), String> {
        if prefix.matches('/').count() > MAX_DEPTH {
            return Err(unreadable(
                dir,
                &io::Error::other("its folders are nested too deeply"),
            ));
        }
        for entry in dir.read_dir().map_err(|cause| unreadable(dir, &cause))? {
            let path = entry.map_err(|cause| unreadable(dir, &cause))?.path();
            let name = path
                .file_name()
                .and_then(|name| name.to_str())
                .filter(|name| !name.contains(char::is_control));
            let Some(name) = name else {
                return Err(unreadable(
                    &path,
                    &io::Error::other("its name is not plain UTF-8"),
                ));
            };
            match name {
                ".git" => {}
                name if path.is_dir() => self.walk(&path, &format!("{prefix}{name}/"), files)?,
                name => {
                    let file = self
                        .file(&path)
                        .map_err(|cause| unreadable(&path, &cause))?;
                    files.insert(format!("{prefix}{name}"), file);
                    self.files_in_folders.extend(path.canonicalize());
                }
            }
        }
        Ok(())
    }
}

fn unreadable(path: &Path, cause: &io::Error) -> String {
    format!("cannot take {}: {cause}", path.display())
}

impl Reader for FileReader {
    fn source(&mut self, written: &str) -> Result<Content, String> {
        let path = self.dir.join(written);
        if !path.is_dir() {
            return self
                .file(&path)
                .map(Content::File)
                .map_err(|cause| unreadable(&path, &cause));
        }
        let mut files = BTreeMap::new();
        self.walk(&path, "", &mut files)
            .map(|()| Content::Folder(files))
    }

    fn secret(&mut self, name: &str, source: &SecretSource) -> Result<Secret, String> {
        let path = source
            .file
            .as_ref()
            .and_then(|file| self.dir.join(file).canonicalize().ok());
        if path.is_some_and(|path| self.files_in_folders.contains(&path)) {
            return Err("a source folder has this file too, so nodes and plans would get it as plain text; move it out of that folder".into());
        }
        let stand_in = || Secret::new(format!("stand-in-{}", Digest::of(name).short()));
        match self.purpose {
            Purpose::Checking => Ok(stand_in()),
            Purpose::Comparing => Ok(self.read_secret(source).unwrap_or_else(|_| stand_in())),
            Purpose::Applying => self.read_secret(source),
        }
    }

    fn checksums(&mut self, folder: &str) -> Result<Option<BTreeMap<String, Digest>>, String> {
        let dir = self.dir.join(folder);
        if !dir.exists() && self.purpose != Purpose::Applying {
            return Ok(None);
        }
        let mut listed = BTreeMap::new();
        for entry in dir
            .read_dir()
            .map_err(|cause| unreadable(&dir, &cause))?
            .flatten()
        {
            if entry
                .file_name()
                .to_string_lossy()
                .to_lowercase()
                .contains("sha256sum")
            {
                let text = text_file::read(entry.path())
                    .map_err(|cause| unreadable(&entry.path(), &cause))?;
                for (name, digest) in digest::checksums(&text) {
                    if listed
                        .insert(name.to_owned(), digest)
                        .is_some_and(|other| other != digest)
                    {
                        return Err(format!(
                            "its lists give {name} two checksums; keep one release in a folder"
                        ));
                    }
                }
            }
        }
        Ok(Some(listed))
    }

    fn pack(&mut self, spec: &Spec, inputs: &mut Inputs) {
        self.packs = inputs.split_off_packs(spec);
    }

    fn has_release_file(&self, folder: &str, name: &str) -> bool {
        self.dir.join(folder).join(name).is_file()
    }
}

//! The operator's secrets file, while a command changes it.

use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, bail};

use crate::cli::Usage;
use crate::cli::args::Global;
use crate::secrets::Secrets;
use crate::{private_file, text_file};

pub struct SecretsFile {
    /// With links resolved, so that a link is not replaced by a file.
    path: PathBuf,
    pub secrets: Secrets,
    /// Two commands that each began a rotation would overwrite each other's new keys.
    _folder_lock: File,
}

impl SecretsFile {
    pub fn open(global: &Global) -> anyhow::Result<Self> {
        let given = global.secrets_path();
        if given.exists() && !given.is_file() {
            let path = given.display();
            bail!(Usage(format!(
                "{path} is not a regular file, and a rotation replaces it; save it as one"
            )));
        }
        // This has the errors for a missing file and for a teammate's credential.
        global.read_secrets()?;
        let path = given.canonicalize()?;
        let folder = path.parent().unwrap_or(&path);
        let lock =
            File::open(folder).with_context(|| format!("cannot open {}", folder.display()))?;
        // Some network file systems lock no folder, which is no reason to refuse a rotation.
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            bail!(
                "another muster is using {}; wait until it has ended",
                folder.display()
            );
        }
        Ok(Self {
            secrets: global.read_secrets()?,
            path,
            _folder_lock: lock,
        })
    }

    /// The copy has the same extension, so that a rule which keeps such files out of git covers it.
    pub fn keep_copy(&self) -> anyhow::Result<PathBuf> {
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let short_digest = self.secrets.digest()?.short();
        let mut name = self.path.file_stem().unwrap_or_default().to_owned();
        name.push(format!(".until-{now:.10}-{short_digest}"));
        if let Some(extension) = self.path.extension() {
            name.push(".");
            name.push(extension);
        }
        let copy = self.path.with_file_name(name);
        private_file::replace(&copy, &text_file::read(&self.path)?)
            .with_context(|| format!("cannot write {}", copy.display()))?;
        Ok(copy)
    }

    pub fn replace(&mut self, secrets: Secrets) -> anyhow::Result<()> {
        if secrets != self.secrets {
            private_file::replace(&self.path, secrets.to_text()?.expose()).with_context(|| {
                let path = self.path.display();
                format!("cannot write {path}; mend that, and run the command again")
            })?;
            self.secrets = secrets;
        }
        Ok(())
    }
}

//! Finds the user's kubeconfig files as kubectl does, and replaces one of them atomically.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use muster_core::render::settings;
use serde_json::{Value, json};

use super::entries::{Entries, LISTS};
use crate::text_file;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// The files that kubectl reads, in its order. There is at least one.
pub struct Files(Vec<PathBuf>);

pub struct Merged {
    pub file: PathBuf,
    pub context: String,
    pub is_current: bool,
}

impl Files {
    /// Fails if one of them is no kubeconfig.
    pub fn find() -> anyhow::Result<Self> {
        let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
        let mut paths = Vec::from_iter(std::env::split_paths(&listed));
        paths.retain(|path| !path.as_os_str().is_empty());
        if paths.is_empty() {
            let home = std::env::home_dir()
                .context("there is no home folder; name your kubeconfig in KUBECONFIG")?;
            paths.push(home.join(".kube/config"));
        }
        let files = Self(paths);
        files.read()?;
        Ok(files)
    }

    fn read(&self) -> anyhow::Result<Vec<Value>> {
        let read_one = |path: &PathBuf| {
            read(path).with_context(|| format!("cannot merge into {}", path.display()))
        };
        self.0.iter().map(read_one).collect()
    }

    /// The entries go where their predecessors are. New ones go where kubectl would put them: into
    /// the first file that exists, or else into the last.
    fn choose(&self, entries: &Entries, configs: &[Value]) -> usize {
        let with_predecessor = configs.iter().position(|it| entries.is_named_in(it));
        with_predecessor
            .or_else(|| self.0.iter().position(|path| path.is_file()))
            .unwrap_or(self.0.len() - 1)
    }

    pub fn merge(&self, new: &Value) -> anyhow::Result<Merged> {
        let configs = self.read()?;
        let index = self.choose(&Entries::fitting(new, &configs)?, &configs);
        let file = &self.0[index];
        let _lock = Lock::take(file)?;

        // Another program may have written before the lock was taken.
        let mut configs = self.read()?;
        let entries = Entries::fitting(new, &configs)?;
        let current = configs
            .iter()
            .filter_map(|config| config["current-context"].as_str())
            .find(|name| !name.is_empty())
            .map(str::to_owned);
        let config = &mut configs[index];
        entries.add_to(config);
        if current.is_none() {
            config["current-context"] = entries.context().into();
        }
        replace(file, &settings::yaml(config))
            .with_context(|| format!("cannot write {}", file.display()))?;
        Ok(Merged {
            file: file.clone(),
            context: entries.context().to_owned(),
            is_current: current.is_none_or(|name| name == entries.context()),
        })
    }
}

/// A file that is missing or empty counts as a kubeconfig with no entries.
fn read(path: &Path) -> anyhow::Result<Value> {
    let text = match text_file::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        other => other?,
    };
    // The parser's message is left out, because it can quote a key.
    let Ok(config) = serde_saphyr::from_str::<Value>(&text) else {
        bail!("it is not valid YAML; mend it, or name another file in KUBECONFIG");
    };
    if config.is_null() {
        return Ok(json!({"apiVersion": "v1", "kind": "Config"}));
    }
    let is_list = |value: &Value| value.is_null() || value.is_array();
    ensure!(
        config.is_object()
            && (config["kind"].is_null() || config["kind"] == "Config")
            && LISTS.iter().all(|list| is_list(&config[list.key])),
        "it is not a kubeconfig; name another file in KUBECONFIG"
    );
    Ok(config)
}

fn folder_of(file: &Path) -> &Path {
    match file.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}

/// A symbolic link stays, and its target is replaced. Only the owner can read the new file.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let mut target = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(next) = target.read_link() else { break };
        target = folder_of(&target).join(next);
    }
    let mut new = tempfile::NamedTempFile::new_in(folder_of(&target))?;
    if let Ok(old) = target.metadata() {
        if !old.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        // Under sudo, the file must stay its user's.
        if old.uid() != new.as_file().metadata()?.uid() {
            fchown(new.as_file(), Some(old.uid()), Some(old.gid()))?;
        }
    }
    new.write_all(text.as_bytes())?;
    new.as_file().sync_all()?;
    new.persist(&target)?;
    Ok(())
}

/// The file by which kubectl tells others that it is changing a kubeconfig.
struct Lock(PathBuf);

impl Lock {
    fn take(kubeconfig: &Path) -> anyhow::Result<Self> {
        let mut path = kubeconfig.as_os_str().to_owned();
        path.push(".lock");
        let path = PathBuf::from(path);
        let created = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder_of(&path))
            .and_then(|()| File::create_new(&path));
        match created {
            Ok(_) => Ok(Self(path)),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => bail!(
                "another program is changing {}; try again, or delete {} if none is",
                kubeconfig.display(),
                path.display()
            ),
            Err(error) => bail!("cannot write {}: {error}", kubeconfig.display()),
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // If it stays, the next merge says what to do.
        let _ = std::fs::remove_file(&self.0);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use muster_core::render::kubeconfig::document;

    use super::*;

    const OTHERS: &str = r#"
apiVersion: v1
kind: Config
current-context: home
preferences: {colors: true}
clusters:
- name: home
  cluster: {server: "https://home.example:6443", insecure-skip-tls-verify: true}
users:
- name: me
  user:
    password: "0123"
    exec: {command: login, args: ["no", "1.10", "null", "", 2024-01-31, inf, nan, "a\tb\n"], env: null}
contexts:
- {name: home, context: {cluster: home, user: me}}
"#;

    fn fetched(ca: &str, certificate: &str) -> Value {
        let cluster =
            json!({"server": "https://prod.example:6443", "certificate-authority-data": ca});
        let user = json!({"client-certificate-data": certificate, "client-key-data": "KEY"});
        serde_saphyr::from_str(&document("prod", &cluster, "prod-admin", &user)).unwrap()
    }

    fn files_in(folder: &tempfile::TempDir, names: &[&str]) -> Files {
        Files(names.iter().map(|it| folder.path().join(it)).collect())
    }

    #[test]
    fn a_merge_leaves_other_entries_the_current_context_and_a_link_as_they_are() {
        let folder = tempfile::tempdir().unwrap();
        let real = folder.path().join("real");
        std::fs::write(&real, OTHERS).unwrap();
        symlink("real", folder.path().join("config")).unwrap();
        let before = read(&real).unwrap();

        let files = files_in(&folder, &["missing", "config"]);
        let merged = files.merge(&fetched("CA", "CRT")).unwrap();
        assert_eq!(
            (merged.context.as_str(), merged.is_current),
            ("prod", false)
        );
        assert!(merged.file.is_symlink());
        assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(folder.path().read_dir().unwrap().count(), 2);

        let mut after = read(&real).unwrap();
        for list in LISTS {
            let added = after[list.key].as_array_mut().unwrap().pop().unwrap();
            assert_eq!(added, fetched("CA", "CRT")[list.key][0]);
        }
        assert_eq!(after, before);
        assert_eq!(
            after["users"][0]["user"]["exec"]["args"],
            json!([
                "no",
                "1.10",
                "null",
                "",
                "2024-01-31",
                "inf",
                "nan",
                "a\tb\n"
            ])
        );
    }

    #[test]
    fn a_later_merge_renews_the_credential_where_it_is_and_keeps_the_namespace() {
        let folder = tempfile::tempdir().unwrap();
        let first = files_in(&folder, &["new/prod"]).merge(&fetched("CA", "OLD"));
        let first = first.unwrap();
        assert!(first.is_current);
        let mut config = read(&first.file).unwrap();
        config["contexts"][0]["context"]["namespace"] = json!("training");
        std::fs::write(&first.file, config.to_string()).unwrap();

        std::fs::write(folder.path().join("config"), OTHERS).unwrap();
        let files = files_in(&folder, &["config", "new/prod"]);
        files.merge(&fetched("CA", "NEW")).unwrap();
        config["users"][0]["user"]["client-certificate-data"] = json!("NEW");
        assert_eq!(read(&first.file).unwrap(), config);
        assert_eq!(std::fs::read_to_string(&files.0[0]).unwrap(), OTHERS);
    }

    #[test]
    fn a_name_that_means_something_else_is_not_taken_over() {
        let of_another_cluster = fetched("ANOTHER CA", "THEIRS");
        let with_token = json!({"users": [{"name": "prod-admin", "user": {"token": "t"}}]});
        let with_context = json!({"contexts": [{"name": "prod", "context": {"cluster": "eks"}}]});
        for before in [of_another_cluster, with_token, with_context] {
            let folder = tempfile::tempdir().unwrap();
            let files = files_in(&folder, &["config"]);
            std::fs::write(&files.0[0], before.to_string()).unwrap();
            let first = files.merge(&fetched("CA", "OLD")).unwrap();
            let second = files.merge(&fetched("CA", "NEW")).unwrap();
            assert!(first.context.starts_with("prod-") && first.context == second.context);

            let after = read(&files.0[0]).unwrap();
            for list in LISTS {
                let (_, kept) = after[list.key].as_array().unwrap().split_last().unwrap();
                let earlier = before[list.key].as_array().cloned().unwrap_or_default();
                assert_eq!(kept, earlier);
            }
        }
    }

    #[test]
    fn a_file_that_is_damaged_foreign_or_locked_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let files = files_in(&folder, &["config"]);
        let lock = folder.path().join("config.lock");
        std::fs::write(&lock, "").unwrap();
        for (content, complaint) in [
            ("users: [{token: canary", "not valid YAML"),
            ("kind: Secret", "not a kubeconfig"),
            ("users: canary", "not a kubeconfig"),
            (OTHERS, "another program is changing"),
        ] {
            std::fs::write(&files.0[0], content).unwrap();
            let error = format!("{:#}", files.merge(&fetched("CA", "CRT")).err().unwrap());
            assert!(
                error.contains(complaint) && !error.contains("canary"),
                "{error}"
            );
            assert_eq!(std::fs::read_to_string(&files.0[0]).unwrap(), content);
        }
        assert!(lock.exists());
    }
}

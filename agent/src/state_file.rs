//! The agent's own files: versioned JSON in one private folder.

use std::fs::{File, TryLockError};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::host::{FileError, Host};

pub const STATE_DIR: &str = "/var/lib/muster-agent";
const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(
        "{0} was written by a newer muster-agent and was left as it is; run that release again"
    )]
    Newer(String),
    #[error(
        "{0} is damaged and was left as it is; restore it, or delete it to enrol as a new machine"
    )]
    Damaged(String),
    #[error(
        "{0} is damaged and was left as it is; restore it, or delete it to go on as the same node without its history, which runs its hooks again"
    )]
    DamagedJournal(String),
    #[error(
        "{0} is damaged and was left as it is; restore it, or delete it and give the machine a pool token from the present secrets file"
    )]
    DamagedTrust(String),
    #[error("another muster-agent is using {}; stop it first", .0.display())]
    Locked(std::path::PathBuf),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

/// Held for as long as the returned file is open.
pub fn lock(host: &Host) -> Result<File, StateError> {
    loop {
        if let Some(lock) = try_lock(host, File::try_lock)? {
            return Ok(lock);
        }
        if is_locked(host)? {
            return Err(StateError::Locked(host.private_dir(STATE_DIR)?));
        }
        // Only `muster-agent status` was in the way, for a moment.
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}

/// Asks with a shared lock, which `lock` can tell from another agent's.
pub fn is_locked(host: &Host) -> Result<bool, FileError> {
    Ok(try_lock(host, File::try_lock_shared)?.is_none())
}

fn try_lock(
    host: &Host,
    how: fn(&File) -> Result<(), TryLockError>,
) -> Result<Option<File>, FileError> {
    let dir = host.open_private_dir(STATE_DIR)?;
    let error = |cause| FileError::new("lock", dir.path(), cause);
    let file = dir.reopen().map_err(error)?;
    match how(&file) {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(cause)) => Err(error(cause)),
    }
}

pub fn load<T: DeserializeOwned>(host: &Host, name: &str) -> Result<Option<T>, StateError> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    let path = format!("{STATE_DIR}/{name}");
    let Some(text) = host.read(&path)? else {
        return Ok(None);
    };
    // The parser's message is dropped because it can quote a key.
    match serde_json::from_str::<Header>(&text) {
        Ok(Header { version }) if version > VERSION => Err(StateError::Newer(path)),
        _ => serde_json::from_str::<Versioned<T>>(&text)
            .map(|file| Some(file.content))
            .map_err(|_| StateError::Damaged(path)),
    }
}

pub async fn save(host: &Host, name: &str, content: &impl Serialize) -> Result<(), FileError> {
    let path = format!("{STATE_DIR}/{name}");
    let json = serde_json::to_vec_pretty(&Versioned {
        version: VERSION,
        content,
    })
    .map_err(|cause| FileError::new("encode", path.as_ref(), cause.into()))?;
    host.stage(&path, json, 0o600).await?.commit().await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::testing::sandbox;

    #[test]
    fn asking_whether_an_agent_runs_never_keeps_one_from_starting() {
        let (_dir, host) = sandbox(&[]);
        let asker = try_lock(&host, File::try_lock_shared).unwrap().unwrap();
        assert!(!is_locked(&host).unwrap());
        let _held = std::thread::scope(|scope| {
            let starting = scope.spawn(|| lock(&host));
            std::thread::sleep(std::time::Duration::from_millis(50));
            drop(asker);
            starting.join().unwrap().unwrap()
        });
        assert!(is_locked(&host).unwrap());
        assert!(matches!(lock(&host), Err(StateError::Locked(_))));
    }
}

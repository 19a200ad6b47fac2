//! Tells whether a file has the content that a digest names, and reads it only if it has changed.

use std::collections::HashMap;
use std::fs::Metadata;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use muster_proto::Digest;
use muster_proto::partial;
use muster_proto::v1::{ContentReference, FileStep};

use super::{FileError, Host};

/// File systems round the time of a change, so a younger file could change again unnoticed.
const SETTLED_SECONDS: i64 = 2;

/// Differs after any write, since no program can set the time of an inode's last change.
#[derive(Clone, Copy, PartialEq)]
struct Version {
    device: u64,
    inode: u64,
    changed_seconds: i64,
    changed_nanoseconds: i64,
}

impl Version {
    fn of(file: &Metadata) -> Self {
        Self {
            device: file.dev(),
            inode: file.ino(),
            changed_seconds: file.ctime(),
            changed_nanoseconds: file.ctime_nsec(),
        }
    }

    fn has_settled(&self) -> bool {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        now.as_secs() as i64 - self.changed_seconds >= SETTLED_SECONDS
    }
}

/// The digest that each file had when it was last read, by its path.
#[derive(Clone, Default)]
pub(super) struct KnownDigests(Arc<Mutex<HashMap<String, (Version, Digest)>>>);

impl KnownDigests {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, (Version, Digest)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Host {
    /// Whether the file has its step's mode and owner, and the content that `reference` names.
    pub(crate) async fn holds_referenced(
        &self,
        step: &FileStep,
        reference: &ContentReference,
    ) -> Result<bool, FileError> {
        let opened = self.open_if_like(&step.path, step.mode, self.owner(&step.owner)?)?;
        let Some((file, found)) = opened.filter(|(_, found)| found.len() == reference.size) else {
            return Ok(false);
        };
        let is_wanted = |digest| reference.sha256.parse().ok() == Some(digest);
        let version = Version::of(&found);
        let known = self.digests.lock().get(&step.path).copied();
        if let Some((_, digest)) = known.filter(|(known, _)| *known == version) {
            return Ok(is_wanted(digest));
        }
        let has_settled = version.has_settled();
        // One byte more shows a file that grows meanwhile.
        let content = file.take(reference.size + 1);
        let Ok((hasher, _)) = partial::hash_open_file(content).await else {
            return Ok(false);
        };
        let digest = hasher.finish();
        if has_settled {
            let mut known = self.digests.lock();
            known.insert(step.path.clone(), (version, digest));
        }
        Ok(is_wanted(digest))
    }
}

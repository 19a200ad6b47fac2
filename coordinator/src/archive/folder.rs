//! The folder of snapshot files. A file gets its name only once it is durable and has been read back.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use muster_core::model::Snapshot;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, PosixFadviseAdvice, fallocate, posix_fadvise};
use tempfile::NamedTempFile;

use super::{ArchiveError, lock};
use crate::secrets::Secrets;
use crate::snapshots::{
    ContentError, Found, MAX_FILE_BYTES, SnapshotError, SnapshotReader, file_name, is_lasting,
    name_of_file,
};

const PARTIAL_PREFIX: &str = ".partial-";
const HOLD_EXTENSION: &str = "held";
/// Time for an operator to confirm a restore. From then on the planner protects the snapshot.
const HOLD_LASTS: Duration = Duration::from_secs(24 * 60 * 60);
/// After this long, a file is read again before anything relies on it.
const CHECK_LASTS: Duration = Duration::from_secs(24 * 60 * 60);
/// The store is on the same disk, and the coordinator exits if it cannot write that.
const RESERVE_BYTES: u64 = 128 << 20;

/// Whether retention must leave a snapshot alone for a while.
#[derive(Clone, Copy, PartialEq)]
pub enum Hold {
    No,
    ForRestore,
}

/// A snapshot file that is being written. It is deleted unless it is committed.
pub struct Incoming(NamedTempFile);

impl Incoming {
    pub fn file(&self) -> &File {
        self.0.as_file()
    }
}

/// Differs once a file has been replaced or written to.
#[derive(PartialEq)]
struct FileStamp {
    inode: u64,
    length: u64,
    modified: Option<SystemTime>,
}

impl FileStamp {
    fn of(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            length: metadata.len(),
            modified: metadata.modified().ok(),
        }
    }
}

struct Entry {
    stamp: FileStamp,
    found: Found,
    /// When all of the file was last read, if it has been.
    verified: Option<Instant>,
}

/// Its methods block, but for `found` and `was_verified_recently`.
pub struct Folder {
    dir: PathBuf,
    /// By the snapshots' names. The control loop reads it, so it is never held during I/O.
    entries: Mutex<BTreeMap<String, Entry>>,
    /// Held while names in the folder are listed or changed.
    naming: Mutex<()>,
}

impl Folder {
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        for file in fs::read_dir(&dir)? {
            let file = file?;
            if file
                .file_name()
                .to_string_lossy()
                .starts_with(PARTIAL_PREFIX)
            {
                fs::remove_file(file.path())?;
            }
        }
        Ok(Self {
            dir,
            entries: Mutex::default(),
            naming: Mutex::default(),
        })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.join(file_name(name))
    }

    fn hold_path(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.{HOLD_EXTENSION}"))
    }

    pub fn found(&self) -> BTreeMap<String, Found> {
        lock(&self.entries)
            .iter()
            .map(|(name, entry)| (name.clone(), entry.found.clone()))
            .collect()
    }

    pub fn was_verified_recently(&self, name: &str) -> bool {
        let verified = lock(&self.entries)
            .get(name)
            .and_then(|entry| entry.verified);
        verified.is_some_and(|at| at.elapsed() < CHECK_LASTS)
    }

    /// Reads the header of each file that is new or has changed, and ends holds that have run out.
    pub fn scan(&self, secrets: &Secrets) -> io::Result<()> {
        let _naming = lock(&self.naming);
        let mut present = Vec::new();
        for file in fs::read_dir(&self.dir)? {
            let path = file?.path();
            if path.extension().is_some_and(|end| end == HOLD_EXTENSION) && !is_holding(&path) {
                remove_if_present(&path)?;
            }
            let name = path.file_name().and_then(|name| name.to_str());
            let Some(name) = name.and_then(name_of_file) else {
                continue;
            };
            let Ok(metadata) = fs::metadata(&path) else {
                continue;
            };
            present.push(name.to_owned());
            let stamp = FileStamp::of(&metadata);
            let is_known = lock(&self.entries)
                .get(name)
                .is_some_and(|entry| entry.stamp == stamp && is_lasting(&entry.found));
            if !is_known {
                let opened = self.read_header(name, secrets);
                let found = opened.map(|file| file.snapshot().clone()).map_err(Arc::new);
                self.note(name, stamp, found, None);
            }
        }
        lock(&self.entries).retain(|name, _| present.contains(name));
        Ok(())
    }

    fn note(&self, name: &str, stamp: FileStamp, found: Found, verified: Option<Instant>) {
        let problem = found.as_ref().err().map(ToString::to_string);
        let entry = Entry {
            stamp,
            found,
            verified,
        };
        let earlier = lock(&self.entries).insert(name.to_owned(), entry);
        if let Some(problem) = problem
            && earlier.is_none_or(|earlier| earlier.found.is_ok())
        {
            tracing::warn!("{} {problem}", self.path(name).display());
        }
    }

    fn read_header(&self, name: &str, secrets: &Secrets) -> Result<SnapshotReader, SnapshotError> {
        let file = SnapshotReader::open(&self.path(name), secrets)?;
        if file.snapshot().name != name {
            return Err(SnapshotError::Misnamed(file.snapshot().name.clone()));
        }
        Ok(file)
    }

    fn unusable(&self, name: &str, problem: Arc<SnapshotError>) -> ArchiveError {
        match &*problem {
            SnapshotError::Read(cause) if cause.kind() == ErrorKind::NotFound => {
                ArchiveError::Unknown(name.to_owned())
            }
            _ => ArchiveError::Unusable {
                what: format!("the coordinator's file {}", self.path(name).display()),
                problem,
            },
        }
    }

    pub fn open_file(&self, name: &str, secrets: &Secrets) -> Result<SnapshotReader, ArchiveError> {
        self.read_header(name, secrets)
            .map_err(|problem| self.unusable(name, problem.into()))
    }

    pub fn verify(&self, name: &str, secrets: &Secrets) -> Result<SnapshotReader, ArchiveError> {
        let stamp = || fs::metadata(self.path(name)).map(|file| FileStamp::of(&file));
        let before = stamp();
        let checked = self
            .read_header(name, secrets)
            .and_then(|file| file.verify().map(|()| file))
            .map_err(Arc::new);

        let _naming = lock(&self.naming);
        // The result says nothing of a file that has taken this one's place meanwhile.
        if let (Ok(before), Ok(after)) = (before, stamp())
            && before == after
        {
            match &checked {
                Ok(file) => {
                    let found = Ok(file.snapshot().clone());
                    self.note(name, after, found, Some(Instant::now()));
                }
                Err(problem) => self.note(name, after, Err(problem.clone()), None),
            }
        }
        checked.map_err(|problem| self.unusable(name, problem))
    }

    pub fn begin(&self, length: u64) -> Result<Incoming, ArchiveError> {
        if length > MAX_FILE_BYTES {
            return Err(ContentError::TooLarge.into());
        }
        let disk = nix::sys::statvfs::statvfs(&self.dir).map_err(io::Error::from)?;
        check_room(
            &self.dir,
            length,
            disk.blocks_available() * disk.fragment_size(),
        )?;
        let file = tempfile::Builder::new()
            .prefix(PARTIAL_PREFIX)
            .tempfile_in(&self.dir)?;
        // With its room claimed now, a second transfer sees what is really left.
        let flags = FallocateFlags::FALLOC_FL_KEEP_SIZE;
        match fallocate(file.as_file(), flags, 0, length.max(1) as i64) {
            Ok(()) | Err(Errno::EOPNOTSUPP) => Ok(Incoming(file)),
            Err(cause) => Err(io::Error::from(cause).into()),
        }
    }

    pub fn commit(
        &self,
        Incoming(partial): Incoming,
        what: String,
        hold: Hold,
        secrets: &Secrets,
    ) -> Result<Snapshot, ArchiveError> {
        partial.as_file().sync_all()?;
        // The check should read the disk and not the cache. It is only a hint to the kernel.
        let advice = PosixFadviseAdvice::POSIX_FADV_DONTNEED;
        let _ = posix_fadvise(partial.as_file(), 0, 0, advice);
        let snapshot = SnapshotReader::open(partial.path(), secrets)
            .and_then(|file| file.verify().map(|()| file.snapshot().clone()))
            .map_err(|problem| ArchiveError::Unusable {
                what,
                problem: problem.into(),
            })?;

        let name = &snapshot.name;
        let _naming = lock(&self.naming);
        let may_take_name = match self.read_header(name, secrets) {
            Ok(present) => *present.snapshot() == snapshot || self.is_condemned(name),
            Err(SnapshotError::Read(cause)) => cause.kind() == ErrorKind::NotFound,
            Err(problem) => problem.is_damage(),
        };
        if !may_take_name {
            return Err(ArchiveError::NameTaken(self.path(name)));
        }
        if hold == Hold::ForRestore {
            self.write_hold(name)?;
        }
        let file = partial
            .persist(self.path(name))
            .map_err(|failed| failed.error)?;
        File::open(&self.dir)?.sync_all()?;
        let stamp = FileStamp::of(&file.metadata()?);
        self.note(name, stamp, Ok(snapshot.clone()), Some(Instant::now()));
        Ok(snapshot)
    }

    /// Whether a check has found damage behind a sound header.
    fn is_condemned(&self, name: &str) -> bool {
        let entries = lock(&self.entries);
        let problem = entries
            .get(name)
            .and_then(|entry| entry.found.as_ref().err());
        problem.is_some_and(|problem| problem.is_damage())
    }

    pub fn hold(&self, name: &str) -> io::Result<()> {
        let _naming = lock(&self.naming);
        self.write_hold(name)
    }

    /// A hold is an empty file, so that it outlives a restart. Its time says when it began.
    fn write_hold(&self, name: &str) -> io::Result<()> {
        File::create(self.hold_path(name))?.set_modified(SystemTime::now())
    }

    pub fn is_held(&self, name: &str) -> bool {
        is_holding(&self.hold_path(name))
    }

    pub fn remove_unless_held(&self, name: &str) -> io::Result<()> {
        let _naming = lock(&self.naming);
        if self.is_held(name) {
            return Ok(());
        }
        remove_if_present(&self.path(name))?;
        lock(&self.entries).remove(name);
        tracing::info!("deleted the snapshot {name}, which is beyond `snapshots.keep`");
        Ok(())
    }
}

fn is_holding(marker: &Path) -> bool {
    let began = fs::metadata(marker).and_then(|marker| marker.modified());
    began.is_ok_and(|began| began.elapsed().unwrap_or_default() < HOLD_LASTS)
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

fn check_room(dir: &Path, length: u64, free: u64) -> Result<(), ArchiveError> {
    let needed = length + RESERVE_BYTES;
    if free >= needed {
        return Ok(());
    }
    Err(ArchiveError::NoRoom {
        dir: dir.to_owned(),
        needed_mb: needed.div_ceil(1_000_000),
        free_mb: free / 1_000_000,
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::snapshots::testing::{database, sealed, snapshot};

    fn folder() -> (tempfile::TempDir, Folder, Secrets) {
        let dir = tempfile::tempdir().unwrap();
        let folder = Folder::open(dir.path().to_owned()).unwrap();
        (dir, folder, Secrets::generate().unwrap())
    }

    fn file_of(name: &str, taken: u64, secrets: &Secrets) -> Vec<u8> {
        sealed(snapshot(name, taken), &[("etcd.db", &database(4))], secrets)
    }

    fn put(folder: &Folder, bytes: &[u8], hold: Hold, secrets: &Secrets) -> Result<(), String> {
        let incoming = folder.begin(bytes.len() as u64).unwrap();
        incoming.file().write_all(bytes).unwrap();
        let committed = folder.commit(incoming, "it".into(), hold, secrets);
        committed.map(drop).map_err(|error| error.to_string())
    }

    fn names(dir: &Path) -> Vec<String> {
        let files = dir.read_dir().unwrap();
        let mut names = Vec::from_iter(files.map(|file| file.unwrap().file_name()));
        names.sort();
        Vec::from_iter(names.iter().map(|name| name.display().to_string()))
    }

    #[test]
    fn nothing_is_left_of_a_file_that_fails_its_check_or_is_cut_off_by_a_kill() {
        let (dir, folder, secrets) = folder();
        let mut bytes = file_of("a", 1, &secrets);
        *bytes.last_mut().unwrap() ^= 1;
        let refusal = put(&folder, &bytes, Hold::ForRestore, &secrets).unwrap_err();
        assert!(refusal.contains("is damaged"), "{refusal}");
        assert_eq!(names(dir.path()), [""; 0]);

        std::mem::forget(folder.begin(1000).unwrap());
        assert_eq!(names(dir.path()).len(), 1);
        Folder::open(dir.path().to_owned()).unwrap();
        assert_eq!(names(dir.path()), [""; 0]);
    }

    #[test]
    fn a_name_passes_only_from_a_damaged_file_or_to_the_same_snapshot() {
        let (_dir, folder, secrets) = folder();
        let good = file_of("a", 1, &secrets);
        let others = [
            file_of("a", 2, &secrets),
            file_of("a", 1, &Secrets::generate().unwrap()),
            b"someone's notes".to_vec(),
        ];
        for other in others {
            fs::write(folder.path("a"), &other).unwrap();
            let refusal = put(&folder, &good, Hold::No, &secrets).unwrap_err();
            assert!(refusal.contains("holds something else"), "{refusal}");
            assert_eq!(fs::read(folder.path("a")).unwrap(), other);
        }
        for replaceable in [&good[..good.len() - 1], &file_of("a", 1, &secrets)] {
            fs::write(folder.path("a"), replaceable).unwrap();
            put(&folder, &good, Hold::No, &secrets).unwrap();
            assert_eq!(fs::read(folder.path("a")).unwrap(), good);
        }
    }

    #[test]
    fn a_hold_outlives_a_restart_and_ends_after_a_day() {
        let (dir, folder, secrets) = folder();
        let bytes = file_of("a", 1, &secrets);
        put(&folder, &bytes, Hold::ForRestore, &secrets).unwrap();
        let restarted = Folder::open(dir.path().to_owned()).unwrap();
        restarted.scan(&secrets).unwrap();
        restarted.remove_unless_held("a").unwrap();
        assert_eq!(names(dir.path()), ["a.held", "a.snapshot"]);

        let marker = File::open(restarted.hold_path("a")).unwrap();
        marker.set_modified(SystemTime::now() - HOLD_LASTS).unwrap();
        restarted.scan(&secrets).unwrap();
        restarted.remove_unless_held("a").unwrap();
        assert_eq!(names(dir.path()), [""; 0]);
    }

    #[test]
    fn a_snapshot_never_takes_the_room_that_the_store_needs() {
        let dir = Path::new("/state/snapshots");
        assert!(check_room(dir, 2_000_000_000, 2_200_000_000).is_ok());
        assert_eq!(
            check_room(dir, 2_000_000_000, 2_100_000_000)
                .unwrap_err()
                .to_string(),
            "the snapshot needs 2135 MB in /state/snapshots, counting a reserve for the store, and \
             2100 MB are free; make room on the coordinator's disk, or lower `snapshots.keep`"
        );
    }
}

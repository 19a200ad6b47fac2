//! The coordinator's snapshots: a folder beside the store, and optionally a bucket with copies.
//! No snapshot's content passes through the control loop.

mod copies;
mod folder;
mod retention;
mod settings;
mod upkeep;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use muster_core::model::Snapshot;
use muster_proto::text::excerpt;
use muster_proto::v1::SnapshotList;
use tokio::sync::Notify;

use crate::control::{Control, Stopped};
use crate::secrets::Secrets;
use crate::snapshots::{
    self, BucketError, BucketListing, ContentError, Found, SnapshotError, SnapshotReader,
    off_thread,
};
use folder::Folder;
pub use folder::{Hold, Incoming};
pub use settings::Settings;
pub use upkeep::keep_up;

#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error("there is no snapshot named {0:?}; `muster snapshot list` shows those that there are")]
    Unknown(String),
    /// `what` names one copy of a snapshot.
    #[error("{what} {problem}")]
    Unusable {
        what: String,
        problem: Arc<SnapshotError>,
    },
    #[error("the snapshot is refused: {0}")]
    Refused(#[from] ContentError),
    #[error("{} holds something else under that name; move it away", .0.display())]
    NameTaken(PathBuf),
    #[error(
        "the snapshot needs {needed_mb} MB in {}, counting a reserve for the store, and {free_mb} MB \
         are free; make room on the coordinator's disk, or lower `snapshots.keep`",
        dir.display()
    )]
    NoRoom {
        dir: PathBuf,
        needed_mb: u64,
        free_mb: u64,
    },
    #[error("the coordinator cannot use its folder of snapshots: {0}")]
    Disk(#[from] io::Error),
    #[error("the bucket has accepted a change, and does not show it; check who else writes to it")]
    BucketUnchanged,
    #[error(transparent)]
    Bucket(#[from] BucketError),
}

#[derive(Clone)]
pub struct Archive(Arc<Shared>);

struct Shared {
    folder: Folder,
    /// What the bucket had when it last answered.
    bucket: Mutex<BucketListing>,
    /// Wakes the upkeep when the folder has a new snapshot.
    arrived: Notify,
    /// Held during an upload, so that servers can fill neither the disk nor the memory.
    uploading: tokio::sync::Mutex<()>,
    /// Held during a download, so that several callers cause only one.
    downloading: tokio::sync::Mutex<()>,
}

/// No code that holds one of the archive's locks leaves its data half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn usable(found: BTreeMap<String, Found>) -> impl Iterator<Item = Snapshot> {
    found.into_values().flatten()
}

impl Archive {
    /// Deletes what interrupted transfers have left. Nothing is read before the secrets are known.
    pub fn open(state_dir: &Path) -> io::Result<Self> {
        Ok(Self(Arc::new(Shared {
            folder: Folder::open(state_dir.join("snapshots"))?,
            bucket: Mutex::default(),
            arrived: Notify::new(),
            uploading: tokio::sync::Mutex::default(),
            downloading: tokio::sync::Mutex::default(),
        })))
    }

    async fn in_folder<T: Send + 'static>(
        &self,
        secrets: &Arc<Secrets>,
        work: impl FnOnce(&Folder, &Secrets) -> Result<T, ArchiveError> + Send + 'static,
    ) -> Result<T, ArchiveError> {
        let shared = self.0.clone();
        let secrets = secrets.clone();
        off_thread(move || work(&shared.folder, &secrets)).await
    }

    /// Gives the planner the usable snapshots, wherever they are.
    pub async fn tell_planner(&self, control: &Control) -> Result<(), Stopped> {
        let shared = self.0.clone();
        // The list is made inside the loop, so that an older one cannot overtake a newer.
        control
            .change(move |state| {
                let in_bucket = usable(lock(&shared.bucket).found());
                let everywhere = in_bucket.chain(usable(shared.folder.found()));
                let by_name = BTreeMap::from_iter(everywhere.map(|one| (one.name.clone(), one)));
                let mut snapshots = Vec::from_iter(by_name.into_values());
                snapshots.sort_by_key(|snapshot| snapshot.taken);
                state.with_planner(|planner, _| planner.note_snapshots(snapshots));
            })
            .await
    }

    /// The list as it was when the folder and the bucket were last read.
    pub fn known(&self) -> SnapshotList {
        snapshots::list(&self.0.folder.found(), &lock(&self.0.bucket).found())
    }

    /// Reads the folder and the bucket anew.
    pub async fn list(&self, settings: &Settings) -> Result<SnapshotList, ArchiveError> {
        self.scan(settings).await?;
        let failure = self.list_bucket(settings).await.err();
        Ok(SnapshotList {
            bucket_problem: failure.map(|error| error.to_string()).unwrap_or_default(),
            ..self.known()
        })
    }

    pub async fn scan(&self, settings: &Settings) -> Result<(), ArchiveError> {
        self.in_folder(&settings.secrets, |folder, secrets| {
            Ok(folder.scan(secrets)?)
        })
        .await
    }

    pub async fn wait_for_other_uploads(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.0.uploading.lock().await
    }

    /// Makes room for a snapshot file of this length.
    pub async fn begin(&self, length: u64) -> Result<Incoming, ArchiveError> {
        let shared = self.0.clone();
        off_thread(move || shared.folder.begin(length)).await
    }

    /// Makes the file durable, reads all of it back, and only then gives it its name. `what` is
    /// what an error calls the file.
    pub async fn commit(
        &self,
        incoming: Incoming,
        what: String,
        hold: Hold,
        settings: &Settings,
    ) -> Result<Snapshot, ArchiveError> {
        let commit =
            move |folder: &Folder, secrets: &Secrets| folder.commit(incoming, what, hold, secrets);
        let snapshot = self.in_folder(&settings.secrets, commit).await?;
        self.0.arrived.notify_one();
        Ok(snapshot)
    }

    /// Opens the folder's file, and checks no more than its header and its length.
    pub async fn open_file(
        &self,
        name: &str,
        settings: &Settings,
    ) -> Result<SnapshotReader, ArchiveError> {
        let name = name.to_owned();
        let open = move |folder: &Folder, secrets: &Secrets| folder.open_file(&name, secrets);
        self.in_folder(&settings.secrets, open).await
    }

    /// Opens the folder's file, and reads all of it. One that fails no longer counts as usable.
    pub async fn verify(
        &self,
        name: &str,
        settings: &Settings,
    ) -> Result<SnapshotReader, ArchiveError> {
        let name = name.to_owned();
        let verify = move |folder: &Folder, secrets: &Secrets| folder.verify(&name, secrets);
        self.in_folder(&settings.secrets, verify).await
    }

    /// Like [`Self::verify`], but it trusts a recent check of a file that has not changed since.
    pub async fn open_verified(
        &self,
        name: &str,
        settings: &Settings,
    ) -> Result<SnapshotReader, ArchiveError> {
        if self.0.folder.was_verified_recently(name) {
            self.open_file(name, settings).await
        } else {
            self.verify(name, settings).await
        }
    }

    /// Verifies the whole snapshot now. If the folder has no good copy, it gets the bucket's.
    pub async fn obtain(
        &self,
        name: &str,
        hold: Hold,
        settings: &Settings,
    ) -> Result<SnapshotReader, ArchiveError> {
        if !snapshots::is_valid_name(name) {
            return Err(ArchiveError::Unknown(excerpt(name, 80)));
        }
        let _downloading = self.0.downloading.lock().await;
        if hold == Hold::ForRestore {
            let name = name.to_owned();
            self.in_folder(&settings.secrets, move |folder, _| Ok(folder.hold(&name)?))
                .await?;
        }
        let on_disk = match self.verify(name, settings).await {
            Ok(file) => return Ok(file),
            Err(error) => error,
        };
        match self.download(name, settings).await {
            Err(ArchiveError::Unknown(_)) => Err(on_disk),
            downloaded => downloaded,
        }
    }

    /// Deletes the folder's snapshots that are beyond `keep`, once a newer one has proved to be good.
    pub async fn prune(&self, settings: &Settings) -> Result<(), ArchiveError> {
        let snapshots = Vec::from_iter(usable(self.0.folder.found()));
        for newest in retention::own_newest_first(&snapshots, settings) {
            match self.open_verified(&newest.name, settings).await {
                Ok(_) => break,
                Err(ArchiveError::Unusable { .. } | ArchiveError::Unknown(_)) => {}
                Err(other) => return Err(other),
            }
        }
        // Those that have just failed are no longer among these.
        let still_usable = usable(self.0.folder.found());
        let checked = Vec::from_iter(still_usable.filter(|one| snapshots.contains(one)));
        for name in retention::deletable(&checked, settings) {
            let remove = move |folder: &Folder, _: &Secrets| Ok(folder.remove_unless_held(&name)?);
            self.in_folder(&settings.secrets, remove).await?;
        }
        Ok(())
    }
}

//! Snapshots of etcd: which ones the archive has, and what is waiting for a new one.
//!
//! Nothing here is stored. The archive says what it holds, and the rest follows from the spec and
//! the operations. So a coordinator that restarts at worst takes one snapshot more.

pub(crate) mod needs;
pub(crate) mod saving;

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_proto::{Digest, NodeName};

use super::actions::Action;
use super::{Declined, Planner, Random};
use crate::model::{Epoch, Snapshot, Time};
use needs::{Need, Wait};

/// A cluster's identity and its epoch. A snapshot from before a restore does not protect what has
/// been written since.
type History = (Digest, Epoch);

#[derive(Clone, Default)]
pub(crate) struct Snapshots {
    /// The good snapshots in the archive. It is `None` until the archive has been read.
    archive: Option<Arc<[Snapshot]>>,
    /// Why the last copy to the bucket has failed.
    copy_failure: Option<String>,
    needs: BTreeMap<Need, Wait>,
    /// The cluster's present history, and when this planner first saw it.
    history: Option<(History, Time)>,
    /// The server that was asked last. The next snapshot goes to another.
    last_server: Option<NodeName>,
}

/// What the rules in this folder do to [`Snapshots`].
pub(crate) enum Update {
    /// Begins, changes or, with `None`, ends something's wait for a snapshot.
    SetWait(Need, Option<Wait>),
    NoteHistory(History, Time),
    NoteServer(NodeName),
}

impl Snapshots {
    /// The archive's snapshots of the cluster with this identity, of every epoch.
    pub fn all_of(&self, ca: Digest) -> impl Iterator<Item = &Snapshot> {
        let archive = self.archive.as_deref().unwrap_or_default();
        archive.iter().filter(move |snapshot| snapshot.ca.id == ca)
    }

    pub fn latest_of(&self, ca: Digest) -> Option<&Snapshot> {
        self.all_of(ca).max_by_key(|snapshot| snapshot.taken)
    }

    pub fn copy_failure(&self) -> Option<&str> {
        self.copy_failure.as_deref()
    }

    fn is_archived(&self, snapshot: &Snapshot) -> bool {
        self.all_of(snapshot.ca.id)
            .any(|archived| archived.name == snapshot.name)
    }

    pub fn update(&mut self, update: Update) {
        match update {
            Update::SetWait(need, Some(wait)) => {
                self.needs.insert(need, wait);
            }
            Update::SetWait(need, None) => {
                self.needs.remove(&need);
            }
            Update::NoteHistory(history, since) => self.history = Some((history, since)),
            Update::NoteServer(name) => self.last_server = Some(name),
        }
    }
}

impl From<Update> for Action {
    fn from(update: Update) -> Self {
        Self::UpdateSnapshots(update)
    }
}

impl Planner {
    /// Has a snapshot taken, whether or not the spec has a schedule, and returns its name. A later
    /// decision says under that name how it went.
    pub fn save_snapshot(&mut self, now: Time, random: Random) -> Result<String, Declined> {
        let cx = &self.context;
        saving::choose_server(cx, now).map_err(|why| saving::declined(&why.to_string()))?;
        let name = saving::new_name(cx, now, random);
        let request = Update::SetWait(Need::Request(name.clone()), Some(Wait::new(now)));
        self.execute([request.into()], now);
        Ok(name)
    }

    /// The snapshot that this node has been asked to upload with this ticket. It has no files yet.
    pub fn expected_snapshot(&self, node: &NodeName, ticket: &str) -> Option<Snapshot> {
        let (job, attempt) = saving::under_way(&self.context)?;
        (job.id == ticket && attempt.snapshot.node == *node).then(|| attempt.snapshot.clone())
    }

    /// Takes in the good snapshots that the archive has. Call it after the start, and after each
    /// change. A snapshot counts only if it is noted here before its upload is answered.
    pub fn note_snapshots(&mut self, snapshots: Vec<Snapshot>) {
        self.context.snapshots.archive = Some(snapshots.into());
    }

    /// Takes in how the last copy to the bucket went.
    pub fn note_snapshot_copy(&mut self, result: Result<(), String>) {
        self.context.snapshots.copy_failure = result.err();
    }

    pub(super) fn take_snapshots(&mut self, now: Time, random: Random) {
        self.run(saving::drop_lost_job, now);
        self.run(needs::update, now);
        self.run(|cx, now| saving::start(cx, now, random), now);
    }
}

//! The coordinator's archive of snapshots, and the files that pass between it and the agents.

use std::collections::BTreeMap;

use muster_core::model::{Snapshot, SnapshotFile};
use muster_core::planner::Planner;
use muster_proto::v1::UploadStep;
use muster_proto::{Digest, NodeName};

use crate::machine::Machine;
use crate::work::StepState;

/// A transfer fails if the coordinator has not answered for this long.
const PATIENCE_TICKS: u32 = 60;

/// It outlives the store, as a bucket or an operator's copy does.
#[derive(Default)]
pub struct Archive {
    /// The oldest comes first.
    pub snapshots: Vec<Snapshot>,
    contents: BTreeMap<Digest, String>,
}

/// What an agent asks of the coordinator, beside its stream of reports.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transfer {
    Upload {
        ticket: String,
        /// The content of each file, by its name.
        files: BTreeMap<String, String>,
    },
    Download(Digest),
}

/// A download's content, or why the transfer was refused.
pub type Answer = Result<String, String>;

impl Archive {
    /// Asks the planner whether the node may make this transfer, as the coordinator does.
    pub(crate) fn serve(
        &mut self,
        planner: &mut Planner,
        node: &NodeName,
        transfer: &Transfer,
    ) -> Answer {
        match transfer {
            Transfer::Upload { ticket, files } => {
                let expected = planner.expected_snapshot(node, ticket);
                self.add(expected.ok_or("no such snapshot is expected")?, files);
                planner.note_snapshots(self.snapshots.clone());
                Ok(String::new())
            }
            Transfer::Download(digest) => {
                let snapshot = planner.snapshot_for(node, *digest);
                snapshot.ok_or("this node is not restoring that snapshot")?;
                Ok(self.contents[digest].clone())
            }
        }
    }

    fn add(&mut self, mut snapshot: Snapshot, files: &BTreeMap<String, String>) {
        for (name, content) in files {
            let file = SnapshotFile {
                sha256: Digest::of(content),
                size: content.len() as u64,
            };
            snapshot.files.insert(name.clone(), file);
            self.contents.insert(file.sha256, content.clone());
        }
        self.snapshots.retain(|other| other.name != snapshot.name);
        self.snapshots.push(snapshot);
    }

    pub(crate) fn database_of(&self, snapshot: &Snapshot) -> &str {
        &self.contents[&snapshot.files[Snapshot::ETCD_FILE].sha256]
    }
}

impl Machine {
    pub(crate) fn upload(&mut self, upload: &UploadStep, ticks: u32) -> StepState {
        let mut files = BTreeMap::new();
        for file in &upload.files {
            if let Some(content) = self.disk.get(&file.path) {
                files.insert(file.name.clone(), content.clone());
            } else if !file.optional {
                return StepState::Failed(format!("{} does not exist", file.path));
            }
        }
        let ticket = upload.ticket.clone();
        match self.transfer(Transfer::Upload { ticket, files }, ticks) {
            None => StepState::Busy,
            Some(Ok(_)) => StepState::Done,
            Some(Err(why)) => StepState::Failed(why),
        }
    }

    pub(crate) fn download(&mut self, digest: Digest, path: &str, ticks: u32) -> StepState {
        match self.transfer(Transfer::Download(digest), ticks) {
            None => StepState::Busy,
            Some(Ok(content)) => {
                self.disk.insert(path.to_owned(), content);
                StepState::Done
            }
            Some(Err(why)) => StepState::Failed(why),
        }
    }

    /// Returns `None` while the answer is awaited.
    fn transfer(&mut self, transfer: Transfer, ticks: u32) -> Option<Answer> {
        let earlier = self.agent.transfers.remove(&transfer).flatten();
        if ticks > 0 && earlier.is_some() {
            return earlier;
        }
        if ticks > PATIENCE_TICKS {
            return Some(Err("the coordinator does not answer".into()));
        }
        self.agent.transfers.insert(transfer, None);
        None
    }
}

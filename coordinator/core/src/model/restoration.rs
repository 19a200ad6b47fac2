//! The stored state of a restore from a snapshot, or of a recovery from one surviving member.

use std::collections::BTreeSet;

use muster_proto::{Digest, NodeName};
use serde::{Deserialize, Serialize};

use super::Snapshot;

/// It stays in the store when it has ended, until a later epoch begins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Restoration {
    /// A recovery has none.
    pub snapshot: Option<Box<Snapshot>>,
    pub stage: RestorationStage,
    /// What is added to etcd's revision.
    pub revision_bump: u64,
    /// The keys of the servers whose data an operator has agreed to have set aside.
    pub consented: BTreeSet<Digest>,
    /// The Nodes in the restored data that no running machine stands behind.
    pub stale_nodes: BTreeSet<NodeName>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RestorationStage {
    /// No server that could take the snapshot is prepared yet.
    AwaitingServer,
    /// This server becomes the first member. No other takes over, since that could split the epoch.
    On(NodeName),
    /// The first member works, so the other servers may join it.
    Serving,
}

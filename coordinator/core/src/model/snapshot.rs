//! What a snapshot of the cluster says of itself. It is part of the snapshot's stored format.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::name::ClusterName;
use muster_proto::{Digest, Host, NodeName};
use serde::{Deserialize, Serialize};

use super::{ClusterCa, Epoch, Time};
use crate::spec::{DistroName, Version};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Snapshot {
    /// What commands know it by. It is also fit to be a file's name.
    pub name: String,
    pub cluster: ClusterName,
    pub ca: ClusterCa,
    pub epoch: Epoch,
    pub distro: DistroName,
    /// The newest version that any server ran.
    pub version: Version,
    pub endpoint: Host,
    /// The digest of what can never change: see [`crate::spec::Spec::foundation`].
    pub foundation: Digest,
    /// When the server was asked for it.
    pub taken: Time,
    pub occasion: SnapshotOccasion,
    /// The server that made it.
    pub node: NodeName,
    /// All servers of that time. Their Nodes come back with a restore.
    pub servers: BTreeSet<NodeName>,
    /// By their names, which the distro chooses but for [`Self::ETCD_FILE`]. For kubeadm the others
    /// are paths under /etc/kubernetes, such as `pki/ca.key`, and [`Self::ENCRYPTION_FILE`].
    pub files: BTreeMap<String, SnapshotFile>,
}

impl Snapshot {
    /// etcd's database followed by its SHA-256, as `etcdctl snapshot save` writes it.
    pub const ETCD_FILE: &str = "etcd.db";
    /// The API server's keys for encryption at rest, if it has any.
    pub const ENCRYPTION_FILE: &str = "encryption-config";
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotFile {
    pub sha256: Digest,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SnapshotOccasion {
    Schedule,
    /// An operator asked for it.
    Request,
    Upgrade,
    MemberRemoval,
}

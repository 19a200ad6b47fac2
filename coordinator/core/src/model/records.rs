//! What must survive a restart. These types are the store's format: add fields with defaults only.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use muster_proto::{Digest, Host, NodeName, PoolName};
use serde::{Deserialize, Serialize};

use super::{
    ClusterCa, Credential, Epoch, FabricRecord, FleetAgent, HealthRecord, Inputs, Intent, Location,
    Marks, Provenance, RenewalRecord, Request, Restoration, Revision, RolloutStep, Running,
    SpecHistory, Stamp, Time, TrustRecord,
};
use crate::spec::{Spec, is_default};

/// Everything that the planner starts from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stored {
    pub applied: Option<Applied>,
    pub cluster: ClusterRecord,
    pub nodes: BTreeMap<NodeName, NodeRecord>,
    /// The keys that never get in again.
    pub retired: BTreeMap<Digest, RevokedKey>,
}

impl Stored {
    /// What still holds of a backup, however old it is. The rest may have been overtaken: a grant, a task, a
    /// consent, or a name that has passed to another machine. The nodes themselves say how that stands now.
    pub fn lasting(self) -> Self {
        let ClusterRecord {
            ca,
            backed_up,
            abandoned,
            mut hooks,
            mut absent_keys,
            evictions,
            ..
        } = self.cluster;
        hooks.retain(|_, hook| hook.done);
        let backed_up = ca.map(|ca| ca.id).or(backed_up);
        let places = self.nodes.into_values().map(|node| (node.key, node.pool));
        Arc::make_mut(&mut absent_keys).extend(places);
        let generation = self.applied.as_ref().map(|applied| applied.generation);
        let specs = self.applied.as_ref().map(Applied::history_with_itself);
        let cluster = ClusterRecord {
            backed_up,
            absent_keys,
            abandoned,
            hooks,
            restored_generation: generation.unwrap_or(self.cluster.restored_generation),
            restored_specs: specs.unwrap_or(self.cluster.restored_specs),
            ..ClusterRecord::default()
        };
        let mut retired = self.retired;
        for (name, eviction) in evictions {
            if let Some(removal) = eviction.pending {
                retired.insert(
                    removal.record.key,
                    RevokedKey::new(name, removal.at, removal.kind),
                );
            }
        }
        for entry in retired.values_mut() {
            entry.inherited = true;
        }
        Self {
            cluster,
            retired,
            ..Self::default()
        }
    }

    /// The writes that put the cluster's record and the revoked keys into an empty store.
    pub fn lasting_changes(&self) -> Vec<Change> {
        let retired = self
            .retired
            .iter()
            .map(|(key, retired)| Change::Retired(*key, retired.clone()));
        retired
            .chain([Change::Cluster(self.cluster.clone().into())])
            .collect()
    }
}

/// One write. A decision's changes are committed together, before any agent hears of it.
#[derive(Clone, Debug)]
pub enum Change {
    Applied(Box<Applied>),
    Cluster(Box<ClusterRecord>),
    /// `None` deletes.
    Node(NodeName, Option<Box<NodeRecord>>),
    Retired(Digest, RevokedKey),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub spec: Spec,
    pub generation: u64,
    #[serde(default)]
    pub inputs: Inputs,
    #[serde(default)]
    pub provenance: Provenance,
    /// It is in this record because the first release refuses a store with a new kind of record.
    #[serde(default, skip_serializing_if = "SpecHistory::is_empty")]
    pub history: SpecHistory,
}

impl Applied {
    /// What a planner has until its first `apply`.
    pub(crate) fn placeholder(spec: Spec) -> Self {
        Self {
            spec,
            generation: 0,
            inputs: Inputs::default(),
            provenance: Provenance::default(),
            history: SpecHistory::default(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct ClusterRecord {
    /// Once set, nobody founds again without `cluster refound`.
    pub ca: Option<ClusterCa>,
    /// The CA in a backup. It keeps anyone from founding, until servers have shown what there is now.
    pub backed_up: Option<Digest>,
    /// The pool of each key in a backup, and of each superseded server that lost its place while it
    /// was away. Such a machine needs no further proof that it had a place.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub absent_keys: Arc<BTreeMap<Digest, PoolName>>,
    /// The endpoint in the cluster's certificates. It no longer follows any node's address.
    pub endpoint: Option<Host>,
    /// The cluster was found running, and no server has yet shown that the spec is its own.
    pub adopted: bool,
    /// The node that holds the grant to found, until the cluster is confirmed.
    pub founder: Option<NodeName>,
    /// This store has seen every etcd node blank, so a majority is enough for the next grant.
    pub granted_before: bool,
    /// An operator has run `apply --found`, so one etcd node is enough.
    pub count_waived: bool,
    /// Clusters that `cluster refound` gave up.
    pub abandoned: BTreeSet<Digest>,
    pub worker_credential: Option<Credential>,
    pub server_credential: Option<Credential>,
    /// The job that a server is running for other nodes.
    pub chore: Option<ClusterJob>,
    /// The nodes that are still to be taken out of Kubernetes and etcd.
    pub evictions: BTreeMap<NodeName, Cleanup>,
    /// Which node runs each cluster hook, by the hook's name.
    pub hooks: BTreeMap<String, ClusterHook>,
    /// The digest that each add-on was last applied with, by name.
    pub addons: BTreeMap<String, Digest>,
    pub addon_run: Option<AddonRun>,
    /// An operator has agreed that every node gets the corrections up to this one.
    pub consented_revision: Revision,
    /// The stamp of the last `apply`.
    pub stamp: Option<Stamp>,
    /// The number of the spec in the backup that this store began with. Later specs count on from it.
    pub restored_generation: u64,
    /// The specs of that backup, until the first `apply` makes them its history.
    #[serde(skip_serializing_if = "SpecHistory::is_empty")]
    pub restored_specs: SpecHistory,
    /// A server that can be believed has said which keys were revoked before this store began.
    pub knows_revocations: bool,
    pub adoption: Adoption,
    /// With `ca`, this is the cluster's identity.
    #[serde(skip_serializing_if = "Epoch::is_first")]
    pub epoch: Epoch,
    /// The restore or recovery that began `epoch`, if this store saw it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restoration: Option<Restoration>,
    /// The spec was applied for a restore, so blank servers must not found a new cluster.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub awaits_restore: bool,
    /// What `agent upgrade` has last asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<FleetAgent>,
    #[serde(flatten)]
    pub later_fields: LaterFields,
}

/// What a later release has added to a record. A standby of this release writes it back unchanged.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LaterFields(serde_json::Map<String, serde_json::Value>);

/// How far a new store has come with taking back the nodes of a lost one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Adoption {
    #[default]
    NotBegun,
    /// Nodes are still returning, so no list of a pool's nodes is whole.
    UnderWay,
    Over,
}

/// The task by which a server is applying an add-on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddonRun {
    pub node: NodeName,
    pub id: String,
    pub name: String,
    pub digest: Digest,
}

/// Which node runs a cluster hook. Another takes over only if that one is removed before it is done.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterHook {
    pub key: Digest,
    pub done: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterJob {
    pub node: NodeName,
    pub task: TaskRecord,
}

/// A node that is still to be taken out of the cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cleanup {
    pub pool: PoolName,
    pub address: Option<IpAddr>,
    pub etcd: bool,
    /// Set while an operator can still undo the removal.
    #[serde(default)]
    pub pending: Option<Box<PendingRemoval>>,
}

/// A removal that the cluster could not carry out when it was asked for. The machine is shut out,
/// and its key is revoked only when the cleanup begins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PendingRemoval {
    pub record: NodeRecord,
    pub at: Time,
    pub kind: Revocation,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct NodeRecord {
    pub key: Digest,
    pub pool: PoolName,
    /// An operator let it in, whatever the pool's limits.
    pub approved: bool,
    /// Only a lost store's certificate let it in, and that store may have removed it since.
    pub on_certificate: bool,
    /// It came with a certificate from a store that has been lost.
    #[serde(default)]
    pub returning: bool,
    /// The last address that it had.
    pub address: Option<IpAddr>,
    pub seen: Seen,
    /// The epoch of a server's data, as it last reported that.
    #[serde(default, skip_serializing_if = "Epoch::is_first")]
    pub epoch: Epoch,
    pub task: Option<TaskRecord>,
    pub failure: Option<Failure>,
    /// It has reached its goal once, so its post-ready hooks are due.
    #[serde(default)]
    pub was_ready: bool,
    /// The ids that its cloud or its firmware gives it, as it last reported them.
    #[serde(default)]
    pub machine_ids: Vec<String>,
    /// What its Kubernetes was last started with.
    #[serde(default)]
    pub running: Option<Running>,
    /// An operator has agreed to the disruption that its held changes take.
    #[serde(default)]
    pub may_disrupt: bool,
    /// Its step in a rollout, a removal or a reset.
    #[serde(default)]
    pub turn: Option<RolloutStep>,
    /// An operator has asked for this, and its step has not begun.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Request>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_maintenance: bool,
    /// What muster last gave its Node, and so what it may take away.
    #[serde(default)]
    pub marks: Marks,
    #[serde(default, skip_serializing_if = "RenewalRecord::is_empty")]
    pub renewal: RenewalRecord,
    #[serde(default, skip_serializing_if = "is_default")]
    pub health: HealthRecord,
    #[serde(default, skip_serializing_if = "is_default")]
    pub fabric: FabricRecord,
    #[serde(default, skip_serializing_if = "is_default")]
    pub location: Location,
    #[serde(default, skip_serializing_if = "is_default")]
    pub trust: TrustRecord,
    /// When `node retry` was last run.
    pub retried: Time,
    #[serde(flatten)]
    pub later_fields: LaterFields,
}

/// The last that was known of a node's disk, which still counts while it is away.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Seen {
    Never,
    Outside,
    In(Digest),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskRecord {
    pub id: String,
    pub intent: Intent,
    pub issued: Time,
}

/// A node's last task failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Failure {
    pub in_a_row: u32,
    pub at: Time,
    pub activity: String,
    pub detail: String,
}

/// A key that was removed or replaced, and never gets in again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RevokedKey {
    pub name: NodeName,
    pub at: Time,
    /// It was learnt from a backup or a server's disk. Its name may since have passed to a machine
    /// that has not called yet.
    #[serde(default)]
    pub inherited: bool,
    #[serde(default)]
    pub kind: Revocation,
}

impl RevokedKey {
    pub(crate) fn new(name: NodeName, at: Time, kind: Revocation) -> Self {
        Self {
            name,
            at,
            inherited: false,
            kind,
        }
    }
}

/// Why a key was revoked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Revocation {
    /// An operator named the machine, which may still exist.
    #[default]
    Deliberate,
    /// The machine vanished, was pruned, or lost its place to a successor.
    Routine,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_of_a_later_release_survives_a_rewrite_of_its_record() {
        let cluster: ClusterRecord = serde_json::from_str(r#"{"rotation": 2}"#).unwrap();
        assert_eq!(serde_json::to_value(cluster).unwrap()["rotation"], 2);

        let node = json!({
            "key": Digest::of("key"), "pool": "gpu", "approved": false, "on-certificate": false,
            "seen": "never", "retried": 0, "quarantine": {"why": "a bad link"},
        });
        let record: NodeRecord = serde_json::from_str(&node.to_string()).unwrap();
        assert_eq!(
            serde_json::to_value(record).unwrap()["quarantine"],
            node["quarantine"]
        );
    }
}

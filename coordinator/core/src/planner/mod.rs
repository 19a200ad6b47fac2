//! The planner: events go in, and [`Planner::decide`] says what to store and what to send.
//!
//! Its state is a set of components, each with private fields. A rule reads all of them through a
//! `Context` and returns `Action`s. Only the `Planner` carries those out, by calling the component
//! that owns each fact. `docs/architecture.md` follows one node through this code.

mod actions;
pub(crate) mod addons;
pub(crate) mod admission;
pub(crate) mod agent_upgrade;
pub(crate) mod apply;
pub(crate) mod assignment;
mod balancer;
mod commands;
mod config;
pub(crate) mod context;
pub(crate) mod diagnosis;
mod dispatch;
pub(crate) mod disruption;
mod events;
pub(crate) mod fabric_tests;
pub(crate) mod fleet;
mod floating;
mod formation;
pub(crate) mod hardware;
pub(crate) mod hooks;
pub(crate) mod jobs;
mod local_balancer;
pub(crate) mod membership;
mod notices;
pub(crate) mod observed;
pub(crate) mod operations;
mod records;
mod replanning;
pub(crate) mod restoration;
mod rosters;
mod rotation;
mod snapshot_storage;
pub(crate) mod snapshots;
pub(crate) mod standing;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_proto::v1::Assignment;
use muster_proto::{Digest, NodeName, PoolName, Secret};

pub use admission::{Admission, Application, Issuer, Refusal};
pub(crate) use context::Context;
pub use events::AttachError;
pub use operations::requests::commands::Selection;
pub use restoration::{RestorePreview, RestoreSource};
pub use rotation::{Lag, LaggingNode};
pub use standing::activity::Transition;

use crate::model::{Applied, Change, ClusterRecord, JoinSecrets, PackIndex, Stored, Time};
use crate::render::file_set::FileSet;
use crate::spec::Spec;

/// How often [`Planner::decide`] should be called when nothing happens, for the sake of time-outs.
pub const TICK: Duration = Duration::from_secs(1);

/// A decision takes a few rounds. With this bound, a fault in the planner cannot hang the
/// coordinator: what is left is taken up by the next decision.
const MOST_ROUNDS: usize = 100;

/// Fills a buffer with bytes that are fit for secrets.
pub type Random<'a> = &'a mut dyn FnMut(&mut [u8]);

/// An operator's request that cannot be met, with the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Declined(String);

impl Declined {
    pub(crate) fn abandoned() -> Self {
        Self("the work was given up, since nobody waits for it".to_owned())
    }

    fn unknown_node(name: &NodeName) -> Self {
        Self(format!(
            "there is no node {name}; `muster status` lists them"
        ))
    }
}

/// Something that muster has done of its own accord, for the audit trail.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    /// A cluster with this identity has been founded.
    Founded(Digest),
    /// A cluster with this identity was found running.
    Adopted(Digest),
    /// A pending machine has enrolled in this pool, since an operator has approved it.
    Admitted(NodeName, PoolName),
    DrainBegun(NodeName),
    /// The node's pods have been evicted.
    Drained(NodeName),
    /// The node's drain has ended before all its pods were evicted.
    DrainCalledOff(NodeName),
    /// muster has lifted its cordon from the node's Node.
    Uncordoned(NodeName),
    /// The node's agent is connected again, and its machine has not rebooted.
    Reconnected(NodeName),
    /// The node's agent is connected again after a reboot, whoever has caused that.
    Rebooted(NodeName),
    /// Kubernetes had a Node of this name, and no longer has.
    NodeDeleted(NodeName),
    RestartBegun(NodeName),
    /// The node's certificates are being renewed.
    RenewalBegun(NodeName),
    /// The node reboots for the step of this name.
    RebootBegun(NodeName, String),
    /// A node that has left, or its predecessor, is gone from Kubernetes and etcd.
    Evicted(NodeName),
    /// The node is no longer to be taken out, since a working member has its name.
    EvictionDropped(NodeName),
    /// This server has saved the snapshot of this name.
    SnapshotSaved(NodeName, String),
    /// This server has failed to save a snapshot, for this reason.
    SnapshotFailed(NodeName, String),
    /// This node's etcd member is removed without a snapshot, since none could be saved.
    SnapshotSkipped(NodeName),
    /// This server has brought the cluster back, from a snapshot or from its own data.
    Restored(NodeName),
    /// This server has been stopped, since its data is from before a restore or recovery.
    Superseded(NodeName),
    /// The node has a new hardware fault, which these words describe.
    FaultFound(NodeName, String),
    FaultsCleared(NodeName),
    /// The node stays out of work, since reboots have not ended its faults.
    RepairGivenUp(NodeName),
    /// A test of the node's ports has ended, with this result.
    FabricTested(NodeName, String),
    /// The node runs the agent of this version for good.
    AgentUpgraded(NodeName, String),
    /// The node does not run the new agent, for this reason.
    AgentUpgradeFailed(NodeName, String),
}

/// What the coordinator must do next. Nothing in it may be sent before `changes` are durable.
#[derive(Clone, Default)]
pub struct Decision {
    pub changes: Vec<Change>,
    pub assignments: BTreeMap<NodeName, Assignment>,
    /// For each of those whose plan has a marker, the steps that take the marker's place. Only an
    /// agent that takes changes and references gets such a plan.
    pub files: BTreeMap<NodeName, FileSet>,
    /// The nodes whose streams must be closed, with their keys.
    pub dismissed: Vec<(NodeName, Digest)>,
    /// Answers to [`Planner::fetch_kubeconfig`], by its id.
    pub kubeconfigs: Vec<(String, Result<Secret, Declined>)>,
    /// Answers to [`Planner::save_snapshot`], by the snapshot's name.
    pub snapshots: Vec<(String, Result<(), Declined>)>,
    pub transitions: Vec<Transition>,
    pub notices: Vec<Notice>,
}

impl Decision {
    fn withdraw_assignment(&mut self, name: &NodeName) {
        self.assignments.remove(name);
        self.files.remove(name);
    }
}

#[derive(Clone)]
pub struct Planner {
    context: Context,
    /// What the next call of [`Planner::decide`] returns so far.
    decision: Decision,
    /// The cluster's record as the store has it.
    saved_cluster: ClusterRecord,
    last_tick: Time,
}

impl Planner {
    /// Returns `None` if the store has no spec: until one is applied, there is nothing to decide.
    pub fn restore(mut stored: Stored, secrets: JoinSecrets, now: Time) -> Option<Self> {
        let applied = stored.applied.take()?;
        Some(Self::load(applied, stored, secrets, now))
    }

    /// Makes the planner for the first `apply` that a store sees, which must follow at once.
    pub fn new(spec: Spec, secrets: JoinSecrets, now: Time) -> Self {
        Self::load(Applied::placeholder(spec), Stored::default(), secrets, now)
    }

    /// Gives a planner from [`Planner::new`] what a backup has put into its store.
    pub fn with_restored(self, restored: &Stored) -> Self {
        let config = &self.context.config;
        let stored = Stored {
            cluster: restored.cluster.clone(),
            retired: restored.retired.clone(),
            ..Stored::default()
        };
        Self::load(
            config.applied().clone(),
            stored,
            config.secrets().clone(),
            self.context.started,
        )
    }

    /// Call this after every batch of events, and once a [`TICK`].
    pub fn decide(&mut self, now: Time, random: Random) -> Decision {
        if now.since(self.last_tick) >= TICK {
            self.last_tick = now;
            self.handle_time_outs(now);
            self.tend_fabric_tests(now, random);
            self.tend_hardware(now, random);
            self.tend_agent_upgrade(now);
        }
        self.run(membership::cleanups::drop_overtaken, now);
        self.context.rosters.tidy_cache();
        let mut budget = replanning::Budget::new(&self.context);

        // A job changes the view, as when a joining server becomes a backend, and the view changes
        // assignments. So the phases are repeated until no assignment is out of date.
        for _ in 0..MOST_ROUNDS {
            let mut considered = self.update_assignments(&mut budget, now);
            considered.append(&mut self.context.fleet.take_progressed());

            self.update_view(now);
            self.run(admission::revocations::decide, now);
            self.update_rosters();
            considered.append(&mut self.update_assignments(&mut budget, now));

            self.run(|cx, _| hooks::decide(cx), now);
            considered.append(&mut self.update_assignments(&mut budget, now));

            self.take_snapshots(now, random);
            self.dispatch(considered, now, random);
            self.begin_steps(now, random);
            self.run(|cx, now| addons::decide(cx, now, random), now);

            self.collect_changes();
            if !self.context.fleet.has_stale_assignments() {
                break;
            }
        }
        self.save();
        std::mem::take(&mut self.decision)
    }

    fn handle_time_outs(&mut self, now: Time) {
        self.context.fleet.wake_blocked();
        self.context.operations.wake();
        self.context.admissions.forget_silent_machines(now);
        self.run(jobs::kubeconfig::expire, now);
        self.run(operations::unreachable::remove_vanished, now);
        self.run(membership::stalled::give_up_joins, now);
        self.run(membership::stalled::remove_idle_learner, now);
        self.run(admission::adoption::decide, now);
        self.begin_renewals(now);
        self.plan_examinations(now);
    }

    /// The time of the last tick, which is at most a second ago.
    pub(crate) fn last_decided(&self) -> Time {
        self.last_tick
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// The applied spec, with the earlier ones.
    pub fn applied(&self) -> &Applied {
        self.context.config.applied()
    }

    /// Where the applied spec's pushed files are.
    pub fn packs(&self) -> &Arc<PackIndex> {
        self.context.config.packs()
    }

    /// The spec's release files, and the programs of the fleet's agent.
    pub fn release_files(&self) -> impl Iterator<Item = &Digest> {
        let of_spec = self.context.config.inputs().artifacts.values();
        let fleet_agent = self.context.agent_upgrade.fleet_agent.iter();
        of_spec.chain(fleet_agent.flat_map(|it| it.release.programs.values()))
    }

    /// What the coordinator must keep: those, the applied spec's packs, and the packs that a
    /// rollback may need.
    pub fn artifacts(&self) -> impl Iterator<Item = Digest> {
        let applied = self.applied();
        let packs = applied
            .inputs
            .packs
            .keys()
            .chain(applied.history.kept_packs());
        self.release_files().chain(packs).copied()
    }

    /// The spec's secrets and the join passwords. An agent can mask one only after a plan has held
    /// it, so the coordinator masks these itself.
    pub fn lasting_secrets(&self) -> impl Iterator<Item = &Secret> {
        self.context.config.lasting_secrets()
    }

    /// Whether this key is an enrolled node's.
    pub fn knows(&self, key: Digest) -> bool {
        self.context.fleet.name_of(key).is_some()
    }

    /// Whether the node is connected, with an agent that is too old for this capability.
    pub fn agent_lacks(&self, name: &NodeName, capability: &str) -> bool {
        self.context
            .fleet
            .get(name)
            .is_some_and(|node| node.agent_lacks(capability))
    }

    /// Whether the coordinator has just started, and some agents have had no time to report.
    /// Consent that came now would miss them.
    pub fn awaits_reports(&self, now: Time) -> bool {
        let cx = &self.context;
        let may_report_soon = |node: context::EnrolledNode| {
            let has_come_and_gone = node.last_boot_id.is_some() && !node.is_connected();
            node.facts().is_none() && !has_come_and_gone
        };
        cx.has_just_started(now) && cx.nodes().any(may_report_soon)
    }
}

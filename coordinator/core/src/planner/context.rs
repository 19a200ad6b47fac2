//! All of the planner's components, as its rules and the status read them.

use std::ops::Deref;
use std::time::Duration;

use muster_proto::{Digest, NodeName};

use super::addons::Addons;
use super::admission::Admissions;
use super::agent_upgrade::AgentUpgrade;
use super::config::Config;
use super::diagnosis::Examinations;
use super::fabric_tests::FabricTests;
use super::fleet::{Fleet, Node, REBOOT_PATIENCE};
use super::formation::Formation;
use super::hardware::Hardware;
use super::hooks::ClusterHooks;
use super::jobs::Jobs;
use super::jobs::cluster::ClusterJobs;
use super::membership::cleanups::Cleanups;
use super::membership::credentials::JoinCredentials;
use super::observed::NodeList;
use super::operations::Operations;
use super::operations::renewal::Renewals;
use super::restoration::{self, Restorations};
use super::rosters::PoolRosters;
use super::snapshots::Snapshots;
use super::view::{Survey, View};
use crate::distro::Lifecycle;
use crate::model::{Membership, Time};
use crate::spec::{Pool, Role, Spec};

/// Twice the longest pause between an agent's calls.
const START_UP: Duration = Duration::from_secs(30);

/// A rule gets a shared reference to this, so it can read every component and change none.
#[derive(Clone)]
pub(crate) struct Context {
    pub config: Config,
    pub fleet: Fleet,
    pub admissions: Admissions,
    pub node_list: NodeList,
    pub survey: Survey,
    pub formation: Formation,
    pub credentials: JoinCredentials,
    pub cleanups: Cleanups,
    pub jobs: Jobs,
    pub cluster_jobs: ClusterJobs,
    pub operations: Operations,
    pub renewals: Renewals,
    pub restorations: Restorations,
    pub rosters: PoolRosters,
    pub addons: Addons,
    pub hooks: ClusterHooks,
    pub snapshots: Snapshots,
    pub examinations: Examinations,
    pub hardware: Hardware,
    pub fabric_tests: FabricTests,
    pub agent_upgrade: AgentUpgrade,
    /// When this planner was made.
    pub started: Time,
}

/// An enrolled node, with its name and its pool's part of the spec.
#[derive(Clone, Copy)]
pub(crate) struct EnrolledNode<'a> {
    pub name: &'a NodeName,
    pub pool: &'a Pool,
    pub state: &'a Node,
}

impl Deref for EnrolledNode<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        self.state
    }
}

impl EnrolledNode<'_> {
    /// How long the machine may be away before it is taken to be missing.
    pub fn patience(&self) -> Duration {
        REBOOT_PATIENCE.max(self.pool.rollout.time_limit())
    }

    /// The step for which the machine is away, until that has taken too long.
    pub fn reboot_under_way(&self, now: Time) -> Option<&String> {
        if self.is_connected() || self.has_been_offline(self.patience(), now) {
            return None;
        }
        self.reboots_for.as_ref()
    }
}

impl Context {
    pub fn spec(&self) -> &Spec {
        self.config.spec()
    }

    /// Returns `None` unless muster itself runs this cluster's Kubernetes.
    pub fn lifecycle(&self) -> Option<&'static dyn Lifecycle> {
        self.config.lifecycle()
    }

    pub fn view(&self) -> &View {
        self.survey.view()
    }

    /// The hash of the cluster's CA, once it is founded.
    pub fn identity(&self) -> Option<Digest> {
        self.formation.identity()
    }

    /// Whether nodes that are alive may still be on their way back.
    pub fn has_just_started(&self, now: Time) -> bool {
        now.since(self.started) < START_UP
    }

    /// `apply` refuses to drop a pool that has nodes, so this finds every enrolled node.
    pub fn node(&self, name: &NodeName) -> Option<EnrolledNode<'_>> {
        let (name, state) = self.fleet.get_key_value(name)?;
        let pool = self.spec().pools.get(&state.record.pool)?;
        Some(EnrolledNode { name, pool, state })
    }

    /// This and the lists below are in the order of the nodes' names.
    pub fn nodes(&self) -> impl Iterator<Item = EnrolledNode<'_>> {
        self.fleet.names().filter_map(|name| self.node(name))
    }

    pub fn offline(&self) -> impl Iterator<Item = EnrolledNode<'_>> {
        self.fleet.offline().filter_map(|name| self.node(name))
    }

    /// The servers and the load balancers.
    pub fn infrastructure(&self) -> impl Iterator<Item = EnrolledNode<'_>> {
        self.fleet
            .infrastructure()
            .filter_map(|name| self.node(name))
    }

    pub fn servers(&self) -> impl Iterator<Item = EnrolledNode<'_>> {
        self.infrastructure().filter(|node| node.pool.is_server())
    }

    /// The servers or load balancers that have a role.
    pub fn with_role(&self, role: Role) -> impl Iterator<Item = EnrolledNode<'_>> {
        self.infrastructure()
            .filter(move |node| node.pool.has(role))
    }

    /// The nodes that have a step under way in a rollout, a removal or a reset.
    pub fn disrupted(&self) -> impl Iterator<Item = EnrolledNode<'_>> {
        self.operations
            .nodes_in_steps()
            .filter_map(|name| self.node(name))
    }

    /// The server that lists the Nodes and runs the cluster's jobs.
    pub fn observer(&self) -> Option<EnrolledNode<'_>> {
        self.node(self.view().observer.as_ref()?)
    }

    pub fn is_observer(&self, name: &NodeName) -> bool {
        self.view().observer.as_ref() == Some(name)
    }

    /// Whether the node is connected, and says that it is a member of this cluster.
    pub fn is_member(&self, node: EnrolledNode) -> bool {
        let has_its_ca = |ca| node.membership() == Membership::Member { ca };
        self.identity().is_some_and(has_its_ca) && !restoration::is_superseded(self, node)
    }

    /// Whether the node had this cluster's data when it last reported, however long ago that was.
    pub fn has_cluster_data(&self, node: EnrolledNode) -> bool {
        self.formation.is_own_cluster(node.record.seen) && !restoration::is_superseded(self, node)
    }

    /// Whether Kubernetes or etcd may have an entry for the node.
    pub fn cluster_may_know(&self, node: EnrolledNode) -> bool {
        // In workers-only mode there is no server to ask, so a node's silence must do.
        if !node.pool.is_in_cluster() || self.config.is_workers_only() {
            return false;
        }
        let is_running = self.identity().is_some() && self.lifecycle().is_some();
        is_running || self.has_cluster_data(node)
    }
}

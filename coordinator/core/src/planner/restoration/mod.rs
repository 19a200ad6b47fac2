//! Brings a cluster back, from a snapshot or from one surviving member, in a new epoch.
//!
//! The operator's command begins the epoch, which supersedes every server's data at once. The
//! connected servers stop. One server then becomes the only member, and the others set their data
//! aside and join it as blank servers do. Each server's move follows from its own disk, so any of
//! this can be cut short and go on.

mod beginning;
mod request;
mod servers;
mod superseded;

use muster_proto::{Digest, Host, NodeName};

pub use request::{RestorePreview, RestoreSource};
pub(crate) use servers::next_move;
pub(crate) use superseded::{count_without_place, is_superseded, name_of_returning, on_stopped};

use super::actions::Action;
use super::admission::NAME_GRACE;
use super::context::{Context, EnrolledNode};
use super::membership::cleanups;
use super::observed::health;
use super::standing::readiness;
use super::{Notice, Planner};
use crate::model::{
    Cleanup, ClusterRecord, Intent, Membership, Reason, Restoration, RestorationStage, Seen,
    Snapshot, Time,
};
use crate::spec::Role;

#[derive(Clone, Default)]
pub(crate) struct Restorations {
    /// The one that began the present epoch, if this store saw that.
    last: Option<Restoration>,
}

impl Restorations {
    pub fn load(record: &ClusterRecord) -> Self {
        Self {
            last: record.restoration.clone(),
        }
    }

    pub fn save(&self, record: &mut ClusterRecord) {
        record.restoration.clone_from(&self.last);
    }

    pub fn has_begun_epoch(&self) -> bool {
        self.last.is_some()
    }

    /// The restoration whose first member does not work yet.
    fn under_way(&self) -> Option<&Restoration> {
        let last = self.last.as_ref();
        last.filter(|restoration| restoration.stage != RestorationStage::Serving)
    }

    /// Whether this server is to become the first member, and has not yet.
    pub fn is_first_member(&self, name: &NodeName) -> bool {
        let stage = self.last.as_ref().map(|restoration| &restoration.stage);
        matches!(stage, Some(RestorationStage::On(server)) if server == name)
    }

    /// Whether an operator has agreed that the server with this key has its data set aside.
    fn has_consent(&self, key: Digest) -> bool {
        let last = self.last.as_ref();
        last.is_some_and(|restoration| restoration.consented.contains(&key))
    }

    pub fn replace(&mut self, restoration: Option<Restoration>) {
        self.last = restoration;
    }

    pub fn set_stage(&mut self, stage: RestorationStage) {
        if let Some(restoration) = &mut self.last {
            restoration.stage = stage;
        }
    }
}

impl Planner {
    /// The snapshot from which this node may fetch the file with this digest. Only the server that
    /// is restoring it may, and only while it has that job.
    pub fn snapshot_for(&self, node: &NodeName, file: Digest) -> Option<&Snapshot> {
        let Intent::Restore { snapshot, .. } = self.context.jobs.intent_of_node(node)? else {
            return None;
        };
        let has_file = snapshot.files.values().any(|own| own.sha256 == file);
        has_file.then_some(snapshot)
    }

    /// The name of the snapshot that a restore still needs, and that must not be deleted.
    pub fn snapshot_in_use(&self) -> Option<&str> {
        let restoration = self.context.restorations.under_way()?;
        Some(&restoration.snapshot.as_ref()?.name)
    }
}

/// Nothing else happens in the cluster until its first member works.
pub(crate) fn check_none_under_way(cx: &Context) -> Result<(), Reason> {
    match cx.restorations.last.as_ref().map(|it| &it.stage) {
        None | Some(RestorationStage::Serving) => Ok(()),
        Some(RestorationStage::AwaitingServer) => Err(Reason::NoServerToRestore),
        Some(RestorationStage::On(server)) => Err(Reason::BeingRestoredOn(server.clone())),
    }
}

pub(crate) fn decide(cx: &Context, now: Time) -> Vec<Action> {
    if let Some(actions) = follow_later_epoch(cx) {
        return actions;
    }
    let mut actions = superseded::free_places(cx, now);
    let Some(restoration) = cx.restorations.under_way() else {
        return actions;
    };
    match &restoration.stage {
        RestorationStage::AwaitingServer => actions.extend(choose_server(cx)),
        RestorationStage::On(name) if is_serving(cx, name, now) => {
            actions.extend(finish(cx, restoration, name));
        }
        RestorationStage::On(name)
            if restoration.snapshot.is_some() && is_lost_before_it_began(cx, name, now) =>
        {
            actions.push(Action::SetRestorationStage(
                RestorationStage::AwaitingServer,
            ));
        }
        RestorationStage::On(_) | RestorationStage::Serving => {}
    }
    actions
}

/// A new store learns the epoch from the servers' disks.
fn follow_later_epoch(cx: &Context) -> Option<Vec<Action>> {
    let ca = cx.formation.ca()?;
    // During a task, the stage that was last read may still be that of an earlier cluster.
    let is_believed = |server: &EnrolledNode| {
        server.record.seen == Seen::In(ca.id)
            && cx.jobs.of_node(server.name).is_none()
            && !server.is_running_a_task()
    };
    let on_disks = cx.servers().filter(is_believed);
    let latest = on_disks
        .filter_map(|server| Some(server.observed().epoch?.latest()))
        .max()?;
    if latest <= cx.formation.epoch() {
        return None;
    }
    let mut actions = beginning::end_work_of_epoch(cx);
    actions.push(Action::EnterEpoch(ca.clone(), latest, None));
    Some(actions)
}

/// A blank server is best, since the others keep their data in place until it works.
fn choose_server(cx: &Context) -> Vec<Action> {
    let is_blank = |node: &EnrolledNode| node.membership() == Membership::Blank;
    let is_able = |node: &EnrolledNode| {
        if is_superseded(cx, *node) {
            return node.is_connected() && cx.restorations.has_consent(node.record.key);
        }
        let is_admitted = node.record.approved || !node.record.on_certificate;
        is_blank(node) && is_admitted && readiness::check(cx, *node).is_ok()
    };
    let able = cx.with_role(Role::Etcd).filter(is_able);
    let Some(server) =
        able.min_by_key(|node| [!node.pool.has(Role::ControlPlane), !is_blank(node)])
    else {
        return Vec::new();
    };

    let stage = RestorationStage::On(server.name.clone());
    let mut actions = vec![Action::SetRestorationStage(stage)];
    // Without a load balancer, the endpoint is the address of the cluster's one server.
    if cx.spec().endpoint_role() == Some(Role::ControlPlane)
        && server.pool.has(Role::ControlPlane)
        && let Some(address) = server.record.address
    {
        actions.push(Action::FixEndpoint(Host::Ip(address)));
    }
    actions
}

/// A server that still has its former data has not been given the snapshot, so another may be.
fn is_lost_before_it_began(cx: &Context, name: &NodeName, now: Time) -> bool {
    cx.node(name)
        .is_some_and(|server| server.has_been_offline(NAME_GRACE, now) && is_superseded(cx, server))
}

fn is_serving(cx: &Context, name: &NodeName, now: Time) -> bool {
    cx.node(name).is_some_and(|server| {
        cx.is_member(server)
            && cx.jobs.of_node(name).is_none()
            && health::etcd_is_healthy(cx, server, now)
    })
}

/// Lets the other servers join, once the Nodes of their names are gone.
fn finish(cx: &Context, restoration: &Restoration, server: &NodeName) -> Vec<Action> {
    let mut actions = vec![
        Action::SetRestorationStage(RestorationStage::Serving),
        Action::Announce(Notice::Restored(server.clone())),
        Action::WatchClosely,
    ];
    let Some(cleanup) = cleanups::of_unknown_member(cx) else {
        return actions;
    };
    let cleanup = Cleanup {
        etcd: false,
        ..cleanup
    };
    for name in &restoration.stale_nodes {
        let is_member = cx.node(name).is_some_and(|node| cx.has_cluster_data(node));
        if !is_member && !cx.cleanups.is_scheduled(name) {
            actions.push(Action::ScheduleCleanup(name.clone(), cleanup.clone()));
        }
    }
    actions
}

/// Whether a worker is yet to be told that the cluster is in a new epoch.
pub(crate) fn must_reconnect(cx: &Context, node: EnrolledNode) -> bool {
    let on_disk = node.observed().epoch;
    !node.pool.is_server()
        && !cx.operations.has_step(node.name)
        && on_disk.is_some_and(|disk| disk.of_data() < cx.formation.epoch())
}

/// The connected member with the newest data. Returns `None` while that cannot be told.
fn newest_survivor(cx: &Context) -> Option<EnrolledNode<'_>> {
    let members: Vec<_> = cx
        .with_role(Role::Etcd)
        .filter(|node| cx.is_member(*node))
        .collect();
    if let [only] = members[..] {
        return Some(only);
    }
    // One whose etcd does not answer may have the newest data of all.
    let revision = |node: &EnrolledNode| node.observed().server().etcd_revision;
    if !members.iter().all(|node| revision(node).is_some()) {
        return None;
    }
    members.into_iter().rev().max_by_key(revision)
}

/// Adds to the reason for a lost quorum which server a recovery should begin from.
pub(crate) fn name_survivor(cx: &Context, why: Reason) -> Reason {
    match newest_survivor(cx) {
        Some(survivor) => Reason::NewestSurvivor {
            why: Box::new(why),
            node: survivor.name.clone(),
        },
        None => why,
    }
}

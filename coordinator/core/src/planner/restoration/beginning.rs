//! Begins a new epoch, once an operator has confirmed a restore or a recovery.

use std::collections::BTreeSet;

use muster_proto::NodeName;

use super::request::{Checked, RestoreSource};
use crate::model::{DiskEpoch, Epoch, Restoration, RestorationStage, Time};
use crate::planner::actions::Action;
use crate::planner::context::Context;
use crate::planner::jobs::{self, Owner};
use crate::planner::operations::consent;
use crate::spec::Role;

pub(super) fn begin(cx: &Context, request: Checked, now: Time) -> Vec<Action> {
    let (snapshot, stage, epoch_of_data) = match request.source {
        RestoreSource::Snapshot(snapshot) => (
            Some(snapshot.clone()),
            RestorationStage::AwaitingServer,
            snapshot.epoch,
        ),
        RestoreSource::Survivor(name) => (
            None,
            RestorationStage::On(name.clone()),
            epoch_of_survivor(cx, name),
        ),
    };
    let on_disks = cx.servers().filter_map(|server| server.observed().epoch);
    let in_balancers = cx
        .with_role(Role::LoadBalancer)
        .filter_map(|balancer| Some(balancer.observed().history_of_backends.as_ref()?.epoch));
    let known = on_disks.map(DiskEpoch::latest).chain(in_balancers);
    let epoch = known
        .fold(epoch_of_data.max(cx.formation.epoch()), Epoch::max)
        .next(now);

    let mut actions = end_work_of_epoch(cx);
    for server in &request.absent {
        actions.push(Action::Unenrol(server.name.clone()));
    }
    // The operator has named these, so they need no further approval once they are blank.
    for server in request
        .replaced
        .iter()
        .filter(|it| it.record.on_certificate)
    {
        actions.push(Action::Approve(server.name.clone()));
    }
    let restoration = Restoration {
        stale_nodes: stale_nodes(cx, request.source),
        consented: request.replaced.iter().map(|it| it.record.key).collect(),
        revision_bump: epoch.revision_bump(epoch_of_data),
        snapshot,
        stage,
    };
    actions.push(Action::EnterEpoch(request.ca, epoch, Some(restoration)));
    actions
}

/// Where the disk does not say, the first epoch is assumed. That only makes the revision higher.
fn epoch_of_survivor(cx: &Context, name: &NodeName) -> Epoch {
    match cx.node(name).and_then(|survivor| survivor.observed().epoch) {
        Some(DiskEpoch::In(epoch)) => epoch,
        Some(DiskEpoch::Restoring(_) | DiskEpoch::SupersededBy(_)) | None => Epoch::FIRST,
    }
}

/// The Nodes of the former servers, and of the workers that were removed after the snapshot.
fn stale_nodes(cx: &Context, source: &RestoreSource) -> BTreeSet<NodeName> {
    let had_node = cx
        .servers()
        .filter(|it| cx.formation.is_own_cluster(it.record.seen));
    let mut names: BTreeSet<_> = had_node.map(|server| server.name.clone()).collect();
    if let Some(unfinished) = cx.restorations.under_way() {
        names.extend(unfinished.stale_nodes.iter().cloned());
    }
    if let RestoreSource::Snapshot(snapshot) = source {
        names.extend(snapshot.servers.iter().cloned());
        for (_, revoked) in cx.admissions.revoked_keys() {
            if revoked.at >= snapshot.taken && cx.node(&revoked.name).is_none() {
                names.insert(revoked.name.clone());
            }
        }
    }
    names
}

/// Ends whatever was being done to the cluster. A rollout may be what broke it, so that needs
/// consent again.
pub(super) fn end_work_of_epoch(cx: &Context) -> Vec<Action> {
    let mut actions = vec![Action::WatchClosely];
    for owner in [Owner::Cluster, Owner::Addons, Owner::Snapshot] {
        actions.push(Action::EndJob(owner.clone()));
        actions.push(Action::SetFailure(owner, None));
    }
    for server in cx.servers() {
        actions.push(Action::EndJob(Owner::Node(server.name.clone())));
    }
    actions.extend(cx.fleet.names().map(jobs::node::clear_failure));
    for name in cx.operations.nodes_in_steps() {
        actions.push(Action::SetRolloutStep(name.clone(), None));
    }
    actions.extend(consent::withdraw_all(cx));
    actions
}

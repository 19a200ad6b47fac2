//! Servers whose data is from before the present epoch. They count for nothing, and hold no place.

use muster_proto::{Digest, NodeName, PoolName};

use crate::model::{DiskEpoch, Intent, Membership, Time};
use crate::planner::Notice;
use crate::planner::actions::Action;
use crate::planner::admission::NAME_GRACE;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::membership::cleanups;
use crate::planner::observed::health;

pub(crate) fn is_superseded(cx: &Context, node: EnrolledNode) -> bool {
    if !node.pool.is_server() {
        return false;
    }
    // These jobs are of the present epoch, though the stage that they write may not be read yet.
    if matches!(
        cx.jobs.intent_of_node(node.name),
        Some(Intent::Join { .. } | Intent::Restore { .. } | Intent::Recover { .. })
    ) {
        return false;
    }
    let has_remains_of_restore = matches!(node.membership(), Membership::Joining { ca: None, .. })
        && matches!(
            node.observed().epoch,
            Some(DiskEpoch::Restoring(_) | DiskEpoch::SupersededBy(_))
        );
    let has_data = has_remains_of_restore || cx.formation.is_own_cluster(node.record.seen);
    has_data && (node.record.epoch < cx.formation.epoch() || is_stopped(node))
}

/// Whether a superseded server says that it has stopped its Kubernetes.
pub(super) fn is_stopped(node: EnrolledNode) -> bool {
    matches!(node.observed().epoch, Some(DiskEpoch::SupersededBy(_)))
}

/// Call this when a superseded server has stopped. One that came back late may have registered its
/// Node in the new cluster first.
pub(crate) fn on_stopped(cx: &Context, node: EnrolledNode) -> Vec<Action> {
    let mut actions = vec![Action::Announce(Notice::Superseded(node.name.clone()))];
    if cx.restorations.under_way().is_none() && !cx.cleanups.is_scheduled(node.name) {
        actions.push(Action::ScheduleCleanup(
            node.name.clone(),
            cleanups::of_node(node),
        ));
    }
    actions
}

/// A superseded server that is away loses its place. Its key stays valid, because an agent whose
/// key is revoked cannot be told to stop anything.
pub(super) fn free_places(cx: &Context, now: Time) -> Vec<Action> {
    cx.servers()
        .filter(|node| node.has_been_offline(NAME_GRACE, now) && is_superseded(cx, *node))
        .filter(|node| !cx.restorations.is_first_member(node.name))
        .map(|node| Action::Unenrol(node.name.clone()))
        .collect()
}

/// How many of a pool's nodes are enrolled only so that they can be stopped.
pub(crate) fn count_without_place(cx: &Context, pool: &PoolName) -> u32 {
    let is_without_place = |node: &EnrolledNode| {
        node.record.pool == *pool
            && is_superseded(cx, *node)
            && !cx.restorations.has_consent(node.record.key)
            && !cx.restorations.is_first_member(node.name)
    };
    u32::try_from(cx.servers().filter(is_without_place).count()).unwrap_or_default()
}

/// The name for a machine that returns with an earlier certificate. If a working server has replaced
/// it under its own name, it gets another, because a pending machine cannot be told to stop.
pub(crate) fn name_of_returning(
    cx: &Context,
    pool: &PoolName,
    name: NodeName,
    key: Digest,
    now: Time,
) -> NodeName {
    let is_working_successor = |holder: EnrolledNode| {
        let works = health::etcd_is_healthy(cx, holder, now) || holder.observed().serves_api;
        holder.record.pool == *pool && holder.pool.is_server() && cx.is_member(holder) && works
    };
    if cx.formation.epoch().is_first() || !cx.node(&name).is_some_and(is_working_successor) {
        return name;
    }
    let label = name.as_str().split('.').next().unwrap_or_default();
    let other_name = format!("{label:.50}-old-{:.6}", key.to_string());
    other_name.parse().unwrap_or(name)
}

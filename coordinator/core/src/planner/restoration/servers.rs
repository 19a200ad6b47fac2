//! What the first member of a new epoch, and each superseded server, does next.

use super::superseded::{is_stopped, is_superseded};
use crate::model::{DiskEpoch, Intent, Membership, Reason, Restoration, Time};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::jobs;
use crate::planner::observed::health;
use crate::planner::standing::{Halt, Move, readiness};

/// Returns `None` for a node that goes its usual way.
pub(crate) fn next_move(cx: &Context, node: EnrolledNode, now: Time) -> Option<Result<Move, Halt>> {
    cx.lifecycle()?;
    let intent = if cx.restorations.is_first_member(node.name) {
        let restoration = cx.restorations.under_way()?;
        check_idle(cx, node).and_then(|()| of_first_member(cx, node, restoration))
    } else if is_superseded(cx, node) {
        check_idle(cx, node).and_then(|()| of_superseded(cx, node))
    } else if is_restoring(node) {
        check_idle(cx, node).and(Err(Reason::RestoreCutShort.into()))
    } else {
        return None;
    };
    Some(intent.and_then(|intent| {
        jobs::node::check_retry(cx, node.name, now)?;
        Ok(Move::Run(intent))
    }))
}

/// Whether the server is no member now only because a restore or a recovery has stopped it.
pub(super) fn has_been_member(node: EnrolledNode) -> bool {
    is_restoring(node) || (is_stopped(node) && node.membership() != Membership::Blank)
}

fn is_restoring(node: EnrolledNode) -> bool {
    matches!(node.membership(), Membership::Joining { .. })
        && matches!(node.observed().epoch, Some(DiskEpoch::Restoring(_)))
        && node.pool.is_server()
}

/// A superseded server has no plan, so only its disk and its tasks are waited for.
fn check_idle(cx: &Context, node: EnrolledNode) -> Result<(), Halt> {
    if !node.is_connected() {
        return Err(Reason::Offline(node.name.clone()).into());
    }
    if let Some(halt) = readiness::own_task(cx, node) {
        return Err(halt);
    }
    if is_unread(node) {
        return Err(Reason::Inspecting.into());
    }
    Ok(())
}

fn is_unread(node: EnrolledNode) -> bool {
    node.observed().membership == Ok(Membership::Unknown)
}

fn of_superseded(cx: &Context, node: EnrolledNode) -> Result<Intent, Halt> {
    if !is_stopped(node) {
        return Ok(Intent::Supersede(cx.formation.epoch()));
    }
    if !cx.restorations.has_consent(node.record.key) {
        return Err(Reason::Superseded(node.name.clone()).into());
    }
    // Until the new cluster works, `cluster recover` can still go back to this server's data.
    super::check_none_under_way(cx)?;
    Ok(Intent::SetAside)
}

fn of_first_member(
    cx: &Context,
    node: EnrolledNode,
    restoration: &Restoration,
) -> Result<Intent, Halt> {
    if cx.is_member(node) {
        return Err(health::etcd_down(node).into());
    }
    let epoch = cx.formation.epoch();
    let revision_bump = restoration.revision_bump;
    let Some(snapshot) = &restoration.snapshot else {
        if node.membership() == Membership::Blank {
            return Err(Reason::NoServers.into());
        }
        check_others_have_stopped(cx, node)?;
        return Ok(Intent::Recover {
            epoch,
            revision_bump,
        });
    };

    if is_superseded(cx, node) && !is_stopped(node) {
        return Ok(Intent::Supersede(epoch));
    }
    check_others_have_stopped(cx, node)?;
    if is_superseded(cx, node) {
        return Ok(Intent::SetAside);
    }
    readiness::check(cx, node)?;
    Ok(Intent::Restore {
        epoch,
        snapshot: snapshot.clone(),
        revision_bump,
    })
}

/// A load balancer that is not muster's would send to both clusters. And a join from before could
/// add a member to the new cluster, which would then be stopped as superseded.
fn check_others_have_stopped(cx: &Context, first: EnrolledNode) -> Result<(), Reason> {
    let may_be_running = |other: &EnrolledNode| {
        is_unread(*other)
            || other.is_running_a_task()
            || (is_superseded(cx, *other) && !is_stopped(*other))
    };
    let mut others = cx
        .servers()
        .filter(|other| other.name != first.name && other.is_connected());
    match others.find(may_be_running) {
        Some(other) => Err(Reason::AwaitsStopOf(other.name.clone())),
        None => Ok(()),
    }
}

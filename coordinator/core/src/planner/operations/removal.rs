//! An operator's ways to take a connected node out: `node remove`, which keeps its data, and
//! `node reset`, which does not.

use std::net::IpAddr;
use std::time::Duration;

use muster_proto::NodeName;

use super::steps::{self, Drain};
use super::unreachable::{self, Certainty};
use crate::model::{
    Intent, Membership, Purpose, Reason, Revocation, RevokedKey, RolloutStage, Time,
};
use crate::planner::actions::Action;
use crate::planner::commands::Answer;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::disruption::{self, Disruption};
use crate::planner::membership::{cleanups, etcd, quorum};
use crate::planner::standing::{readiness, workers_only};
use crate::planner::{Declined, Random, floating, jobs, restoration};
use crate::spec::Role;

/// How long etcd's member list may still show a member whose removal was asked for.
const MEMBER_REMOVAL_LAG: Duration = Duration::from_secs(60);

/// A working member is drained and stopped first. Any other node is revoked at once.
pub(crate) fn remove(
    cx: &Context,
    name: &NodeName,
    address: Option<IpAddr>,
    drain: Drain,
    now: Time,
    random: Random,
) -> Result<Answer, Declined> {
    let is_meant = |node: &EnrolledNode| address.is_none() || node.record.address == address;
    let Some(node) = cx.node(name).filter(is_meant) else {
        return remove_unenrolled(cx, name, address, now);
    };
    if !node.is_connected() {
        let certainty = if drain == Drain::Skip {
            Certainty::Gone
        } else {
            Certainty::Unsure
        };
        return unreachable::remove(cx, node, certainty, Revocation::Deliberate, now);
    }
    if address.is_none()
        && cx
            .admissions
            .pending_machines()
            .any(|other| other.name == *name)
    {
        return Err(Declined(format!(
            "{name} is live at {}, and another machine of that name is pending; \
             pick one with --address",
            node.address_text()
        )));
    }

    let is_running = cx.has_cluster_data(node) || cx.jobs.of_node(name).is_some();
    let may_have_keepalived = node.report().is_none() || floating::has_keepalived(node);
    let shares_address = node.pool.has(Role::LoadBalancer)
        && floating::concerns(cx, node)
        && may_have_keepalived
        && !node.is_sandboxed();
    if !is_running && shares_address {
        return remove_balancer(cx, node, drain, now, random);
    }
    if !is_running {
        return Ok(revoke(cx, node, Revocation::Deliberate));
    }
    if cx.lifecycle().is_some() && !node.is_sandboxed() && node.has_joined() {
        return remove_member(cx, node, drain, now, random);
    }
    if node.pool.is_server() {
        return Err(Declined(format!(
            "{name} is a server that muster cannot stop now; \
             wait for it to have joined, or shut it down, then remove it"
        )));
    }
    let message = format!(
        "{name} is revoked, and its kubelet may still run: shut it down, \
         then run `kubectl delete node {name}`. {}",
        aftermath(cx, node)
    );
    Ok(Answer::new(
        message,
        [Action::Revoke(name.clone(), Revocation::Deliberate)],
    ))
}

fn remove_member(
    cx: &Context,
    node: EnrolledNode,
    drain: Drain,
    now: Time,
    random: Random,
) -> Result<Answer, Declined> {
    check_may_leave(cx, node, now)?;
    let actions = if cx.operations.stage_of(node.name) == Some(&RolloutStage::Leaving) {
        Vec::new()
    } else {
        steps::begin(cx, node, Purpose::Remove, drain, now, random)
    };
    let is_drained = drain == Drain::First && !cx.config.is_workers_only();
    let message = format!(
        "{} is being {} and removed; `muster wait` follows that. {}",
        node.name,
        if is_drained {
            "drained, stopped"
        } else {
            "stopped"
        },
        aftermath(cx, node)
    );
    Ok(Answer::new(message, actions))
}

/// For a load balancer that shares the floating address, and is no member of the cluster.
fn remove_balancer(
    cx: &Context,
    node: EnrolledNode,
    drain: Drain,
    now: Time,
    random: Random,
) -> Result<Answer, Declined> {
    check_may_leave(cx, node, now)?;
    if drain == Drain::Skip {
        return Ok(revoke(cx, node, Revocation::Deliberate));
    }
    let message = format!(
        "{} gives up the floating address, and is then removed; `muster wait` follows that",
        node.name
    );
    let actions = if cx.operations.stage_of(node.name) == Some(&RolloutStage::Leaving) {
        Vec::new()
    } else {
        steps::begin(cx, node, Purpose::Remove, drain, now, random)
    };
    Ok(Answer::new(message, actions))
}

fn check_may_leave(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Declined> {
    disruption::check(cx, node, Disruption::Leave, now).map_err(|why| stays(node.name, &why))
}

pub(super) fn stays(name: &NodeName, why: &Reason) -> Declined {
    Declined(format!("{name} stays: {why}"))
}

pub(super) fn revoke(cx: &Context, node: EnrolledNode, kind: Revocation) -> Answer {
    let mut message = format!("{} is removed", node.name);
    if cx.formation.is_founder(node.name) {
        message.push_str(", and another node will be the founder; do not start Kubernetes on it");
    }
    Answer::new(message, cleanups::revoke_and_clean_up(cx, node, kind))
}

/// Tells an operator what a removed machine keeps, and what is left to do.
pub(super) fn aftermath(cx: &Context, node: EnrolledNode) -> String {
    let credentials = match cx.config.distro().lifecycle() {
        Some(distro) => distro.credentials_of(node.pool),
        None => "whatever its plan gave it",
    };
    let has_registered = cx.node_list.last_of(node.name).is_some();
    let holds = if has_registered || node.has_joined() {
        "still holds"
    } else {
        "may hold"
    };
    let mut text = format!("Its disk {holds} {credentials}.");
    if cx.fleet.pool_size(&node.record.pool) <= node.pool.count {
        text.push_str(" Lower its pool's `count` unless another machine takes its place.");
    }
    text
}

/// For a pending machine, a removal that waits, or an etcd member from before the store was lost.
fn remove_unenrolled(
    cx: &Context,
    name: &NodeName,
    address: Option<IpAddr>,
    now: Time,
) -> Result<Answer, Declined> {
    let pending = cx
        .admissions
        .find_pending(name, address)?
        .map(|(key, _)| key);
    if cx.cleanups.removal_meant_by(name, pending).is_some() {
        let message =
            format!("the key of {name} is revoked, so its removal can no longer be undone");
        return Ok(Answer::new(message, [Action::FinishRemoval(name.clone())]));
    }
    if let Some(key) = pending {
        let revoked = RevokedKey::new(name.clone(), now, Revocation::Deliberate);
        let message = format!("the pending machine {name} is refused from now on");
        return Ok(Answer::new(message, [Action::RevokeKey(key, revoked)]));
    }
    let is_in_etcd = etcd::view(cx, now).is_ok_and(|etcd| {
        etcd.members
            .iter()
            .any(|member| quorum::display_name(member) == name.as_str())
    });
    match cleanups::of_unknown_member(cx) {
        Some(cleanup) if is_in_etcd && address.is_none() => {
            let message = format!("{name} is being taken out of etcd");
            Ok(Answer::new(
                message,
                [Action::ScheduleCleanup(name.clone(), cleanup)],
            ))
        }
        _ => Err(Declined::unknown_node(name)),
    }
}

/// Whether an operator has agreed that a working member loses its data.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Confirmation {
    Given,
    Missing,
}

/// Deletes a node's Kubernetes data, after which it joins afresh. A working member leaves first.
pub(crate) fn reset(
    cx: &Context,
    node: EnrolledNode,
    confirmation: Confirmation,
    now: Time,
    random: Random,
) -> Result<Answer, Declined> {
    let name = node.name;
    if cx.lifecycle().is_none() || !node.pool.is_in_cluster() {
        return Err(Declined(format!(
            "muster did not start Kubernetes on {name}, so it has nothing to reset"
        )));
    }
    if node.report().is_none() || readiness::own_task(cx, node).is_some() {
        return Err(Declined(format!(
            "{name} is offline or busy; see `muster status`, and ask again"
        )));
    }
    let may_have_last_copy = restoration::is_superseded(cx, node) && cx.observer().is_none();
    if may_have_last_copy && confirmation == Confirmation::Missing {
        return Err(Declined(format!(
            "the cluster does not work yet, and {name} may have the newest copy of its data; \
             with --yes that is deleted"
        )));
    }
    if !is_needed(cx, node, now) {
        let mut actions = vec![jobs::node::clear_failure(name)];
        actions.extend(jobs::node::start(node, Intent::Reset, now, random));
        let message = format!("the Kubernetes data on {name} is being deleted; it will then join");
        return Ok(Answer::new(message, actions));
    }

    if confirmation == Confirmation::Missing {
        return Err(Declined(format!(
            "{name} is part of this cluster; \
             with --yes it is drained, leaves, loses its data and joins again"
        )));
    }
    check_may_leave(cx, node, now)?;
    let drain = if node.has_joined() {
        Drain::First
    } else {
        Drain::Skip
    };
    let message =
        format!("{name} is leaving the cluster; it then loses its Kubernetes data and joins again");
    Ok(Answer::new(
        message,
        steps::begin(cx, node, Purpose::Reset, drain, now, random),
    ))
}

/// A half-joined node can be spared, unless etcd may count on it.
fn is_needed(cx: &Context, node: EnrolledNode, now: Time) -> bool {
    let has_no_vote = !node.pool.has(Role::Etcd)
        || etcd::view(cx, now).is_ok_and(|etcd| {
            !etcd
                .members
                .iter()
                .any(|member| etcd::peer(node).owns(member) && !member.learner)
        });
    let is_spare = matches!(node.membership(), Membership::Joining { .. }) && has_no_vote;
    let is_in_other_cluster = cx.config.is_workers_only()
        && matches!(workers_only::kubelet(cx, node), Err(Reason::Foreign { .. }));
    cx.has_cluster_data(node) && !is_spare && !is_in_other_cluster
}

/// Calls off the removal or reset of a working member. Returns `None` if none is under way.
pub(crate) fn call_off(
    cx: &Context,
    node: EnrolledNode,
    now: Time,
) -> Option<Result<Answer, Declined>> {
    let name = node.name;
    let step = cx.operations.step_of(name)?;
    let operation = match step.purpose {
        Purpose::Change | Purpose::Renew | Purpose::Requested(_) | Purpose::Quarantine => {
            return None;
        }
        Purpose::Remove => "removal",
        Purpose::Reset => "reset",
    };
    let has_begun_to_leave = match step.stage {
        RolloutStage::Draining(_) => false,
        RolloutStage::Drained => node.pool.has(Role::Etcd) && may_have_left_etcd(cx, node, now),
        RolloutStage::Released
        | RolloutStage::Renewing
        | RolloutStage::Restarting
        | RolloutStage::Settling
        | RolloutStage::Leaving => true,
    };
    if has_begun_to_leave {
        return Some(Err(Declined(format!(
            "the {operation} of {name} has gone too far to be called off; `muster wait` follows it"
        ))));
    }
    let message = format!("the {operation} of {name} is called off");
    Some(Ok(Answer::new(
        message,
        [Action::SetRolloutStep(name.clone(), None)],
    )))
}

fn may_have_left_etcd(cx: &Context, node: EnrolledNode, now: Time) -> bool {
    etcd::view(cx, now).is_ok_and(|etcd| etcd.member_of(etcd::peer(node)).is_none())
        || matches!(cx.jobs.cluster_intent(), Some(Intent::Dismiss { .. }))
        || cx
            .cluster_jobs
            .has_asked_member_removal(MEMBER_REMOVAL_LAG, now)
}

/// Call this when a node has stopped its Kubernetes, or deleted its data.
pub(crate) fn finish(cx: &Context, node: EnrolledNode) -> Vec<Action> {
    let name = node.name;
    match cx
        .operations
        .step_of(name)
        .map(|step| (step.purpose, &step.stage))
    {
        Some((Purpose::Remove, RolloutStage::Leaving)) => {
            cleanups::revoke_and_clean_up(cx, node, Revocation::Deliberate)
        }
        Some((Purpose::Reset, RolloutStage::Leaving)) => {
            let mut actions = vec![Action::SetRolloutStep(name.clone(), None)];
            if !cx.config.is_workers_only() {
                actions.push(Action::ScheduleCleanup(
                    name.clone(),
                    cleanups::of_node(node),
                ));
            }
            actions
        }
        _ => Vec::new(),
    }
}

//! Removes nodes whose agents are not connected. A silent agent is not a dead machine.

use std::time::Duration;

use muster_proto::v1::NodeStatus;

use super::removal;
use crate::model::{Kubelet, Reason, Revocation, Time};
use crate::planner::Declined;
use crate::planner::actions::Action;
use crate::planner::admission::{NAME_GRACE, enrolment};
use crate::planner::commands::Answer;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::disruption::balancers;
use crate::planner::membership::{cleanups, etcd};
use crate::planner::observed::health;
use crate::spec::Role;

/// After an outage of the coordinator, a living agent may take 15 s to call again.
const SHORTEST_ABSENCE: Duration = Duration::from_secs(30);

/// What the operator knows of the machine.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Certainty {
    Gone,
    Unsure,
}

pub(crate) fn remove(
    cx: &Context,
    node: EnrolledNode,
    certainty: Certainty,
    kind: Revocation,
    now: Time,
) -> Result<Answer, Declined> {
    let name = node.name;
    if node.is_connected() {
        return Err(Declined(format!("{name} is connected, and stays")));
    }
    let is_managed = is_managed_member(cx, node);
    let cleanup = cleanups::of_node(node);
    let obstacle = etcd::check_removal(cx, name, &cleanup, now).err();
    match &obstacle {
        Some(why @ Reason::WouldLoseQuorum) => return Err(removal::stays(name, why)),
        Some(
            why @ (Reason::QuorumLost(_)
            | Reason::NoMemberIsHealthy
            | Reason::NewestSurvivor { .. }),
        ) if is_managed && cleanup.etcd => {
            return Err(removal::stays(name, why));
        }
        _ => {}
    }
    if certainty == Certainty::Unsure
        && let Some(doubt) = doubt_of_death(cx, node, obstacle.as_ref(), now)
    {
        return Err(Declined(format!(
            "{name} is not known to be dead ({doubt}); ask again in a minute. \
             If you know that it is gone for good, add --no-drain"
        )));
    }

    let mut answer = match obstacle {
        Some(why) if is_managed && cx.identity().is_some() => {
            let message = format!(
                "{name} is removed, but the cluster cannot take it out yet ({}). \
                 Until it has, `muster node approve {name}` undoes this",
                why.summary()
            );
            Answer::new(message, [Action::DeferRemoval(name.clone(), cleanup, kind)])
        }
        _ => removal::revoke(cx, node, kind),
    };
    if cx.has_cluster_data(node) {
        answer.message = format!("{}. {}", answer.message, removal::aftermath(cx, node));
    }
    Ok(answer)
}

/// Whether the node is in a cluster whose servers muster can ask about it.
fn is_managed_member(cx: &Context, node: EnrolledNode) -> bool {
    cx.lifecycle().is_some() && !cx.config.is_workers_only() && cx.has_cluster_data(node)
}

/// Why the machine may be alive. `obstacle` is why the cluster cannot take it out now.
fn doubt_of_death(
    cx: &Context,
    node: EnrolledNode,
    obstacle: Option<&Reason>,
    now: Time,
) -> Option<String> {
    if cx.operations.is_in_maintenance(node.name) {
        return Some("it is in maintenance".to_owned());
    }
    if node.reboot_under_way(now).is_some() {
        return Some("it is rebooting".to_owned());
    }
    if node.offline_since == cx.started && cx.has_just_started(now) {
        return Some("the coordinator has only just started".to_owned());
    }
    if balancers::may_hold_address(cx, node) {
        return Some("no other load balancer holds the floating address".to_owned());
    }
    if !is_managed_member(cx, node) {
        return None;
    }
    if let Some(obstacle) = obstacle
        && node.pool.has(Role::Etcd)
    {
        return Some(obstacle.to_string());
    }
    let listed = health::listed_nodes(cx, now).ok()?.get(node.name)?;
    (listed.kubelet != Kubelet::Silent)
        .then(|| "Kubernetes still hears from its kubelet".to_owned())
}

/// Removes a dead node for a caller that goes by a status, in which it has `seen` the node. That
/// may be out of date: the first removal frees the name, and a successor takes it at once.
pub(crate) fn prune(
    cx: &Context,
    node: EnrolledNode,
    seen: Option<&NodeStatus>,
    now: Time,
) -> Result<Answer, Declined> {
    let is_another = |seen: &NodeStatus| {
        seen.pool != node.record.pool.as_str() || seen.machine_ids != node.record.machine_ids
    };
    if seen.is_some_and(is_another) {
        return Err(Declined(format!(
            "{} is another machine by now, and stays",
            node.name
        )));
    }
    if node.is_newcomer && !node.has_been_offline(NAME_GRACE, now) {
        return Err(Declined(format!(
            "{} has only just enrolled, and stays",
            node.name
        )));
    }
    remove(cx, node, Certainty::Unsure, Revocation::Routine, now)
}

/// Removes the dead nodes of pools with `remove-after`, whose machines an autoscaler deletes.
pub(crate) fn remove_vanished(cx: &Context, now: Time) -> Vec<Action> {
    let mut actions = Vec::new();
    if cx
        .spec()
        .pools
        .values()
        .all(|pool| pool.remove_after.is_none())
    {
        return actions;
    }
    for node in cx.offline() {
        let Some(span) = node.pool.remove_after else {
            continue;
        };
        let grace = Duration::from_secs(span.seconds.into()).max(SHORTEST_ABSENCE);
        if !cx.operations.is_in_maintenance(node.name) && enrolment::is_dead(cx, node, grace, now) {
            actions.extend(cleanups::revoke_and_clean_up(cx, node, Revocation::Routine));
        }
    }
    actions
}

//! One line of the status for each enrolled node, pending machine and cleanup.

use std::time::Duration;

use muster_proto::NodeName;
use muster_proto::text::printable;
use muster_proto::v1::{self, NodeStatus, Phase};

use crate::model::{Cause, Cleanup, Cordon, HardwareFault, Reason, Time};
use crate::planner::admission::PendingMachine;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::hardware::response;
use crate::planner::membership::cleanups;
use crate::planner::operations::{renewal, rollout, versions};
use crate::planner::standing::{self, activity, condition};
use crate::planner::{fabric_tests, jobs};

/// Reasons quote nodes, which must not be able to swell everyone's status.
const MAX_REASON_CHARS: usize = 2500;
/// A pending machine calls again within a few seconds, and counts as online for this long.
const PENDING_ONLINE: Duration = Duration::from_secs(15);

/// A status with the typed facts behind it, so that nothing has to be read back from its words.
pub(super) struct Row<'a> {
    pub name: &'a NodeName,
    /// A pending machine or a cleanup has none, though an enrolled node may have the same name.
    pub node: Option<EnrolledNode<'a>>,
    pub reason: Option<Reason>,
    pub status: NodeStatus,
}

pub(super) fn shown(reason: &Reason) -> String {
    printable(&reason.to_string())
        .chars()
        .take(MAX_REASON_CHARS)
        .collect()
}

fn described(name: &NodeName, phase: Phase, reason: Option<&Reason>) -> NodeStatus {
    NodeStatus {
        name: name.to_string(),
        phase: phase.into(),
        reason: reason.map(shown).unwrap_or_default(),
        cause: reason.map_or("", Reason::cause).to_owned(),
        summary: reason.map(Reason::summary).unwrap_or_default(),
        ..NodeStatus::default()
    }
}

pub(super) fn of_node<'a>(cx: &Context, node: EnrolledNode<'a>, now: Time) -> Row<'a> {
    let condition = condition::of(cx, node, now);
    let activity = activity::of(cx, node, &condition);
    let since = node
        .activity
        .as_ref()
        .filter(|(noted, _)| *noted == activity);
    let has_request = node.is_connected() && cx.operations.request_of(node.name).is_some();
    let is_queued = has_request
        || is_queued(cx, node, now)
        || renewal::is_awaited(cx, node, now)
        || fabric_tests::standing::is_requested(cx, node);
    let is_in_maintenance = condition.reason.as_ref().map(Reason::kind) == Some(Cause::Maintenance);
    let is_cordoned = node.is_connected()
        && !is_in_maintenance
        && !response::keeps_cordon(cx, node)
        && cx.node_list.cordon_of(node.name) == Cordon::Musters;
    let version = node
        .record
        .running
        .as_ref()
        .map(|running| running.version.to_string());
    let agent_version = node
        .connection
        .as_ref()
        .map(|connection| connection.agent.version.clone());
    let status = NodeStatus {
        pool: node.record.pool.to_string(),
        address: node.address_text(),
        online: node.is_connected(),
        done: (condition.phase == standing::goal(cx, node.pool) || is_in_maintenance) && !is_queued,
        changing: cx.operations.has_step(node.name) || is_queued || is_cordoned,
        version: version.unwrap_or_default(),
        machine_ids: node.record.machine_ids.clone(),
        since_ms: since.map_or(0, |(_, since)| since.0),
        step: activity.step,
        hardware_faults: cx
            .hardware
            .health_of(node.name)
            .faults
            .iter()
            .map(shown_fault)
            .collect(),
        agent_version: agent_version.unwrap_or_default(),
        ..described(node.name, condition.phase, condition.reason.as_ref())
    };
    Row {
        name: node.name,
        node: Some(node),
        reason: condition.reason,
        status,
    }
}

fn shown_fault(fault: &HardwareFault) -> v1::HardwareFault {
    v1::HardwareFault {
        kind: fault.kind.to_string(),
        device: fault.device.clone(),
        text: fault.text.clone(),
    }
}

/// Whether the rollout will come to this node without anyone's help, so that `wait` waits for it.
fn is_queued(cx: &Context, node: EnrolledNode, now: Time) -> bool {
    if node.pool.rollout.paused {
        return false;
    }
    if !node.is_connected() {
        // What is held from it is known only once it is back.
        return cx.operations.has_consent(node.name) && cx.has_just_started(now);
    }
    let is_behind_pause = || match versions::check_may_get_spec(cx, node) {
        Err(Reason::ServerBehind(server)) => {
            cx.node(&server).is_some_and(|it| it.pool.rollout.paused)
        }
        _ => false,
    };
    rollout::awaits_step(cx, node) && !is_behind_pause()
}

/// The machines that wait for a place, and those that are still to be taken out of the cluster.
pub(super) fn of_unenrolled(cx: &Context, now: Time) -> impl Iterator<Item = Row<'_>> {
    let pending = cx
        .admissions
        .pending_machines()
        .map(move |machine| of_pending(machine, now));
    pending.chain(
        cx.cleanups
            .iter()
            .map(move |(name, cleanup)| of_cleanup(cx, name, cleanup, now)),
    )
}

fn of_pending(machine: &PendingMachine, now: Time) -> Row<'_> {
    let status = NodeStatus {
        pool: machine.pool.to_string(),
        address: machine.address.to_string(),
        online: machine.last_call.is_within(PENDING_ONLINE, now),
        machine_ids: machine.machine_ids.clone(),
        since_ms: machine.first_call.0,
        ..described(&machine.name, Phase::Pending, Some(&machine.reason))
    };
    Row {
        name: &machine.name,
        node: None,
        reason: Some(machine.reason.clone()),
        status,
    }
}

fn of_cleanup<'a>(cx: &Context, name: &'a NodeName, cleanup: &Cleanup, now: Time) -> Row<'a> {
    let reason = match cleanups::check(cx, name, cleanup, now) {
        Err(why) if cleanup.pending.is_some() => Reason::RemovalWaits {
            node: name.clone(),
            why: Box::new(why),
        },
        Err(why) => why,
        Ok(_) => jobs::cluster::why_waiting(cx, "removing a dead node", now),
    };
    let status = NodeStatus {
        pool: cleanup.pool.to_string(),
        address: cleanup
            .address
            .map(|address| address.to_string())
            .unwrap_or_default(),
        changing: true,
        ..described(name, Phase::Removing, Some(&reason))
    };
    Row {
        name,
        node: None,
        reason: Some(reason),
        status,
    }
}

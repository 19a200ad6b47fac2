//! Takes a node that has a fault out of work, as far as its pool's `health.on-fault` says, and back.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::{NodeName, PoolName};

use super::{checks, faults, marks, one_off_checks};
use crate::model::{HealthRecord, Operation, Purpose, Reason, Response, RolloutStage, Time};
use crate::planner::actions::Action;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::disruption::{self, Disruption};
use crate::planner::operations::requests;
use crate::planner::operations::steps::{self, Drain};
use crate::planner::standing::readiness;
use crate::planner::{Notice, Planner, Random, fabric_tests, jobs};
use crate::spec::{Health, OnFault};

const MOST_REBOOTS: u32 = 2;
/// A fault that shows only under load passes each retest. So reboots count for this long.
const REBOOT_MEMORY: Duration = Duration::from_secs(24 * 60 * 60);
/// A drain waits this long at most for the Node to get its taint and its condition.
const MARKING_PATIENCE: Duration = Duration::from_secs(30);
/// A node that has come back is watched for at least this long, since most errors come when the
/// driver starts.
const QUIET_TIME: Duration = Duration::from_secs(30);
const REBOOT: Purpose = Purpose::Requested(Operation::Reboot);

/// The pool's settings, if muster is able to act on this node.
pub(super) fn settings<'a>(cx: &Context, node: EnrolledNode<'a>) -> Option<&'a Health> {
    let health = node.pool.health.as_ref()?;
    (requests::can_drain(cx) && node.pool.is_in_cluster()).then_some(health)
}

/// How far muster has gone, or is about to go, with this node.
pub(super) fn extent(cx: &Context, node: EnrolledNode) -> Option<OnFault> {
    cx.hardware.health_of(node.name).response.as_ref()?;
    Some(settings(cx, node)?.on_fault)
}

/// Whether muster's cordon is to stay on the node's Node.
pub(crate) fn keeps_cordon(cx: &Context, node: EnrolledNode) -> bool {
    extent(cx, node) >= Some(OnFault::Drain)
}

pub(crate) fn is_being_repaired(cx: &Context, name: &NodeName) -> bool {
    let response = &cx.hardware.health_of(name).response;
    matches!(
        response,
        Some(Response::Rebooting(_) | Response::Retesting(_))
    )
}

pub(crate) fn has_step_for_fault(cx: &Context, name: &NodeName) -> bool {
    cx.operations.step_of(name).is_some_and(|step| {
        step.purpose == Purpose::Quarantine
            || (step.purpose == REBOOT && is_being_repaired(cx, name))
    })
}

/// Ends the step that a fault has begun, unless the machine is rebooting already.
pub(super) fn call_off_drain(cx: &Context, name: &NodeName) -> Option<Action> {
    (has_step_for_fault(cx, name) && !cx.operations.is_changing(name))
        .then(|| Action::SetRolloutStep(name.clone(), None))
}

/// For `muster node resume`. It has no actions for a node without a fault.
pub(crate) fn resume(cx: &Context, node: EnrolledNode) -> Vec<Action> {
    let record = cx.hardware.health_of(node.name);
    let mut actions = Vec::from_iter(fabric_tests::commands::waive(cx, node));
    if !record.faults.is_empty() {
        let mended = HealthRecord {
            reboots: 0,
            ..record.clone()
        };
        actions.extend(faults::clear(cx, node, mended));
    }
    actions
}

/// On how many of a pool's nodes muster has acted.
#[derive(Default)]
struct Tally {
    marked: u32,
    /// These are counted apart, since `max-out` may have been lowered after the marking.
    drained: u32,
}

impl Planner {
    /// The oldest faults go first. Each counts against the next, so they are decided one by one.
    pub(super) fn respond_to_faults(&mut self, now: Time, random: Random) {
        let cx = &self.context;
        let mut out: BTreeMap<PoolName, Tally> = BTreeMap::new();
        let mut names = Vec::new();
        for (name, record) in cx.hardware.faulty() {
            names.push((record.found, name.clone()));
            if let Some(node) = cx.node(name)
                && let Some(response) = &record.response
            {
                let tally = out.entry(node.record.pool.clone()).or_default();
                tally.marked += 1;
                tally.drained += u32::from(!matches!(response, Response::Marked(_)));
            }
        }
        names.sort();
        for (_, name) in names {
            let cx = &self.context;
            let Some(node) = cx.node(&name) else { continue };
            let out = out.entry(node.record.pool.clone()).or_default();
            let actions = decide(cx, node, out, now, random);
            self.execute(actions, now);
        }
    }
}

fn decide(
    cx: &Context,
    node: EnrolledNode,
    out: &mut Tally,
    now: Time,
    random: Random,
) -> Vec<Action> {
    let Some(health) = settings(cx, node) else {
        return Vec::new();
    };
    if cx.operations.is_in_maintenance(node.name) {
        return Vec::new();
    }
    let record = cx.hardware.health_of(node.name);
    let max_out = health.max_out.of(cx.fleet.pool_size(&node.record.pool));
    match &record.response {
        None if out.marked < max_out && cx.has_cluster_data(node) => {
            out.marked += 1;
            vec![respond(node, record.clone(), Response::Marked(now))]
        }
        Some(Response::Marked(since)) if health.on_fault >= OnFault::Drain => {
            let is_marked = node.record.marks == marks::of(cx, node);
            let is_due = is_marked || !since.is_within(MARKING_PATIENCE, now);
            if !is_due || out.drained >= max_out || check_drain(cx, node, now).is_err() {
                return Vec::new();
            }
            out.drained += 1;
            begin_drain(cx, node, health, now, random)
        }
        Some(Response::Drained) if health.on_fault != OnFault::Drain => start_over(cx, node, now),
        Some(Response::Rebooting(_))
            if health.on_fault != OnFault::Reboot && call_off_drain(cx, node.name).is_some() =>
        {
            start_over(cx, node, now)
        }
        Some(Response::Rebooting(boot_id)) => while_rebooting(cx, node, boot_id, now),
        Some(Response::Retesting(since)) => while_retesting(cx, node, health, *since, now),
        None | Some(Response::Marked(_) | Response::Drained | Response::GivenUp) => Vec::new(),
    }
}

/// For a node whose pool has got another `on-fault`.
fn start_over(cx: &Context, node: EnrolledNode, now: Time) -> Vec<Action> {
    let record = cx.hardware.health_of(node.name).clone();
    let mut actions = Vec::from_iter(call_off_drain(cx, node.name));
    actions.push(respond(node, record, Response::Marked(now)));
    actions
}

fn respond(node: EnrolledNode, record: HealthRecord, response: Response) -> Action {
    let record = HealthRecord {
        response: Some(response),
        ..record
    };
    Action::SetHealth(node.name.clone(), Box::new(record))
}

pub(super) fn check_drain(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Reason> {
    let is_free = cx.is_member(node)
        && !cx.operations.has_step(node.name)
        && readiness::own_task(cx, node).is_none();
    if !is_free {
        return Err(Reason::Queued);
    }
    disruption::check(cx, node, Disruption::Repair, now)
}

fn begin_drain(
    cx: &Context,
    node: EnrolledNode,
    health: &Health,
    now: Time,
    random: Random,
) -> Vec<Action> {
    let mut record = cx.hardware.health_of(node.name).clone();
    if !record.rebooted.is_within(REBOOT_MEMORY, now) {
        record.reboots = 0;
    }
    let mut actions = Vec::new();
    let purpose = if health.on_fault == OnFault::Drain {
        actions.push(respond(node, record, Response::Drained));
        Purpose::Quarantine
    } else if record.reboots < MOST_REBOOTS {
        record.reboots += 1;
        record.rebooted = now;
        let boot_id = node.last_boot_id.clone().unwrap_or_default();
        actions.push(respond(node, record, Response::Rebooting(boot_id)));
        REBOOT
    } else {
        actions.extend(give_up(cx, node));
        Purpose::Quarantine
    };
    actions.extend(steps::begin(cx, node, purpose, Drain::First, now, random));
    actions
}

fn give_up(cx: &Context, node: EnrolledNode) -> [Action; 2] {
    let record = cx.hardware.health_of(node.name).clone();
    [
        respond(node, record, Response::GivenUp),
        Action::Announce(Notice::RepairGivenUp(node.name.clone())),
    ]
}

fn while_rebooting(cx: &Context, node: EnrolledNode, boot_id: &str, now: Time) -> Vec<Action> {
    if let Some(step) = cx.operations.step_of(node.name) {
        // A sick machine that stays away must not halt its cluster's rollouts.
        let has_begun = matches!(
            step.stage,
            RolloutStage::Restarting | RolloutStage::Settling
        );
        let is_lost = step.purpose == REBOOT && has_begun && steps::is_overdue(cx, node, step, now);
        if !is_lost {
            return Vec::new();
        }
        let mut actions = vec![
            Action::SetRolloutStep(node.name.clone(), None),
            jobs::node::clear_failure(node.name),
        ];
        actions.extend(give_up(cx, node));
        return actions;
    }
    if !node.is_connected() {
        return Vec::new();
    }
    // An operator has cancelled the reboot.
    if node.last_boot_id.as_deref() == Some(boot_id) {
        return give_up(cx, node).into();
    }
    let mut record = cx.hardware.health_of(node.name).clone();
    record.passed_checks.clear();
    vec![respond(node, record, Response::Retesting(now))]
}

fn while_retesting(
    cx: &Context,
    node: EnrolledNode,
    health: &Health,
    since: Time,
    now: Time,
) -> Vec<Action> {
    if fabric_tests::is_awaited(cx, node) {
        return Vec::new();
    }
    let record = cx.hardware.health_of(node.name);
    let findings = cx.hardware.findings_of(node.name);
    let findings = findings.filter(|it| node.report().is_some() && !it.is_incomplete);
    let present = findings
        .map(|it| faults::present(cx, node, it, since))
        .unwrap_or_default();
    // A GPU or a port that is gone causes no finding.
    let is_whole = findings.is_some() && !node.is_degraded();
    if present.is_empty() && is_whole && fabric_tests::standing::needs_retest(cx, node, since) {
        return Vec::from_iter(fabric_tests::commands::retest(cx, node, since, now));
    }
    let is_tested = is_whole
        && findings.is_some_and(|it| it.has_driver || !record.had_driver)
        && one_off_checks::outstanding(cx, node, record).is_none();

    let of_checks = health
        .checks
        .iter()
        .map(|it| it.timeout.unwrap_or_default().seconds);
    let limit =
        node.pool.rollout.time_limit() + Duration::from_secs(of_checks.map(u64::from).sum());
    let tested = cx.fabric_tests.record_of(node.name).tried;
    let is_overdue = now.since(since.max(tested).max(cx.started)) >= limit + QUIET_TIME;
    if !present.is_empty() || (is_overdue && !is_tested) {
        let mut record = record.clone();
        for fault in present {
            checks::add_fault(&mut record.faults, fault);
        }
        return vec![respond(node, record, Response::Marked(now))];
    }
    if is_tested && !since.is_within(QUIET_TIME, now) {
        return faults::clear(cx, node, record.clone());
    }
    Vec::new()
}

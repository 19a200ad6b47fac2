//! Keeps a node's stored faults up to date with what is found, and clears them.

use super::checks::{self, Findings, kernel_log};
use super::is_new;
use crate::model::{FaultKind, HardwareFault, HealthRecord, LogPosition, PortVerdict, Time};
use crate::planner::Notice;
use crate::planner::actions::Action;
use crate::planner::context::{Context, EnrolledNode};

/// What is wrong with the node now, by its probes and by the last test of its ports, unless that
/// was before `since`.
pub(super) fn present(
    cx: &Context,
    node: EnrolledNode,
    findings: &Findings,
    since: Time,
) -> Vec<HardwareFault> {
    let mut faults = findings.faults.clone();
    let tested = cx.fabric_tests.record_of(node.name);
    let has_test = node
        .pool
        .infiniband
        .as_ref()
        .is_some_and(|it| it.test.is_some());
    if has_test && !tested.is_waived {
        let recent = tested.ports.iter().filter(|port| port.at >= since);
        for port in recent.filter(|port| port.verdict.condemns()) {
            let fault = HardwareFault {
                kind: FaultKind::Fabric,
                device: port.name.clone(),
                text: port.to_string(),
            };
            checks::add_fault(&mut faults, fault);
        }
    }
    faults
}

/// With `health`, a fault of a node that has been at work stays until it is cleared. Any other lasts
/// for as long as it is found.
pub(super) fn on_findings(
    cx: &Context,
    node: EnrolledNode,
    findings: &Findings,
    now: Time,
) -> Vec<Action> {
    let before = cx.hardware.health_of(node.name);
    let present = present(cx, node, findings, Time::default());
    let mut record = before.clone();
    let remembers = node.pool.health.is_some() && !is_new(cx, node);
    let mut actions = Vec::new();
    if node.pool.health.is_none() {
        actions.extend(super::response::call_off_drain(cx, node.name));
        record.response = None;
    }
    record.faults.retain(|fault| {
        let is_found = checks::has_like(&present, fault);
        let is_kept = remembers && !is_cleared_by_test(cx, node, fault);
        is_found || findings.is_incomplete || is_kept
    });

    for fault in present {
        let text = fault.text.clone();
        if checks::add_fault(&mut record.faults, fault) {
            record.had_driver |= findings.has_driver;
            actions.push(Action::Announce(Notice::FaultFound(
                node.name.clone(),
                text,
            )));
        }
    }
    match (before.faults.is_empty(), record.faults.is_empty()) {
        (true, false) => record.found = now,
        (false, true) => return clear(cx, node, record),
        _ => {}
    }
    if record != *before {
        actions.push(Action::SetHealth(node.name.clone(), Box::new(record)));
    }
    actions
}

/// A port that has passed a test is rid of what an earlier one has found. A retest decides for itself.
fn is_cleared_by_test(cx: &Context, node: EnrolledNode, fault: &HardwareFault) -> bool {
    let mut ports = cx.fabric_tests.record_of(node.name).ports.iter();
    fault.kind == FaultKind::Fabric
        && !super::response::is_being_repaired(cx, node.name)
        && ports.any(|port| port.name == fault.device && port.verdict == PortVerdict::Passed)
}

/// Ends the node's faults, and all that was done about them. What has been logged or counted so far
/// is not found again.
pub(super) fn clear(cx: &Context, node: EnrolledNode, record: HealthRecord) -> Vec<Action> {
    let logged = node
        .probes()
        .found(kernel_log::PROBE)
        .and_then(kernel_log::last_sequence);
    let position = logged.zip(node.last_boot_id.clone());
    let dismissed = position.map(|(sequence, boot_id)| LogPosition { boot_id, sequence });
    let cleared = HealthRecord {
        faults: Vec::new(),
        found: Time::default(),
        response: None,
        had_driver: false,
        clearings: record.clearings.wrapping_add(1),
        dismissed: dismissed.or(record.dismissed),
        ..record
    };
    let mut actions = Vec::from_iter(super::response::call_off_drain(cx, node.name));
    actions.extend([
        Action::SetHealth(node.name.clone(), Box::new(cleared)),
        Action::ForgetCounters(node.name.clone()),
        Action::Announce(Notice::FaultsCleared(node.name.clone())),
    ]);
    actions
}

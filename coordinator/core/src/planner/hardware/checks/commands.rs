//! The pool's own checks. Each is a probe, which a node has either for good or until it has passed once.

use muster_proto::v1::Probe;
use muster_proto::v1::check::Kind;
use muster_proto::v1::probe_value::Outcome;

use super::{Findings, name_since_clearing};
use crate::model::{FaultKind, HealthRecord, Response};
use crate::planner::context::EnrolledNode;
use crate::render::{probe, step};
use crate::spec::HealthCheck;

/// A new node whose check fails runs it again after this pause.
const RETRY_MS: u32 = 60_000;
/// A shell gives these for a program that it cannot find or start.
const CANNOT_START: [&str; 2] = ["126", "127"];

#[derive(Clone, Copy)]
pub(crate) enum Occasion {
    Once,
    Repeated,
}

#[derive(PartialEq)]
pub(crate) enum CheckResult {
    Unknown,
    Passed,
    Failed(String),
    CouldNotRun(String),
}

fn probe_name(name: &str, occasion: Occasion, record: &HealthRecord) -> String {
    match occasion {
        Occasion::Once => format!("check-once:{name}"),
        Occasion::Repeated => name_since_clearing(&format!("check:{name}"), record),
    }
}

/// In a retest, each check has the GPUs to itself.
fn due<'a>(node: EnrolledNode<'a>, record: &HealthRecord) -> Vec<(&'a HealthCheck, Occasion)> {
    let checks = node.pool.health.iter().flat_map(|health| &health.checks);
    let is_at_work = (node.record.was_ready || node.has_joined())
        && !matches!(
            record.response,
            Some(Response::Rebooting(_) | Response::Retesting(_))
        );
    let with_occasion = |check: &'a HealthCheck| {
        if record.running_check.as_ref() == Some(&check.name) {
            Some((check, Occasion::Once))
        } else {
            (is_at_work && check.every.is_some()).then_some((check, Occasion::Repeated))
        }
    };
    checks.filter_map(with_occasion).collect()
}

pub(super) fn probes(node: EnrolledNode, record: &HealthRecord) -> Vec<Probe> {
    let probe = |(check, occasion): (&HealthCheck, Occasion)| {
        let script = include_str!("../../../../scripts/health-check.sh");
        let mut words = vec!["sh", "-c", script, "health-check"];
        words.extend(check.command.iter().map(String::as_str));
        let command = step::argv(&words, check.timeout.unwrap_or_default().seconds);
        let interval_ms = match (occasion, check.every) {
            (Occasion::Repeated, Some(every)) => every.seconds.saturating_mul(1000),
            _ => RETRY_MS,
        };
        probe::new(
            &probe_name(&check.name, occasion, record),
            Kind::Command(command),
            interval_ms,
        )
    };
    due(node, record).into_iter().map(probe).collect()
}

pub(crate) fn result(
    node: EnrolledNode,
    record: &HealthRecord,
    name: &str,
    occasion: Occasion,
) -> CheckResult {
    let Some(value) = node.probes().0.get(&probe_name(name, occasion, record)) else {
        return CheckResult::Unknown;
    };
    let (code, last_lines) = value.text.split_once('\n').unwrap_or_default();
    let last_lines = last_lines.trim();
    match value.outcome() {
        _ if value.timed_out => CheckResult::Failed("has not ended in time".to_owned()),
        Outcome::Skipped => CheckResult::Passed,
        Outcome::Found if value.text.is_empty() => CheckResult::Passed,
        Outcome::Found if CANNOT_START.contains(&code) => {
            CheckResult::CouldNotRun(last_lines.to_owned())
        }
        Outcome::Found => CheckResult::Failed(format!("has ended with {code}: {last_lines}")),
        Outcome::Absent | Outcome::Error => CheckResult::CouldNotRun(value.text.clone()),
    }
}

pub(super) fn judge(node: EnrolledNode, record: &HealthRecord, findings: &mut Findings) {
    for (HealthCheck { name, .. }, occasion) in due(node, record) {
        match result(node, record, name, occasion) {
            CheckResult::Unknown | CheckResult::Passed => {}
            CheckResult::Failed(how) => {
                findings.fault(FaultKind::Check, name, &format!("the check {name} {how}"));
            }
            CheckResult::CouldNotRun(why) => {
                findings.warn(&format!("the check {name} could not run: {why}"));
            }
        }
    }
}

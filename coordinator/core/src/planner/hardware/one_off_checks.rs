//! Runs the pool's checks one after another, on a new node and on one that is being retested.

use super::checks::commands::{self, CheckResult, Occasion};
use super::is_new;
use crate::model::{HealthRecord, Response};
use crate::planner::actions::Action;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::fabric_tests;
use crate::planner::standing::readiness;

/// The first check that the node must still pass, before its join or in its retest.
pub(super) fn outstanding<'a>(
    cx: &Context,
    node: EnrolledNode<'a>,
    record: &HealthRecord,
) -> Option<&'a String> {
    let is_retest = matches!(record.response, Some(Response::Retesting(_)));
    let mut checks = node.pool.health.as_ref()?.checks.iter();
    let check = checks.find(|check| {
        let is_due = is_retest || (check.before_join && is_new(cx, node));
        is_due && !record.passed_checks.contains(&check.name)
    })?;
    Some(&check.name)
}

/// A check may need the whole plan and the driver, and would disturb a test of the ports.
fn may_begin(cx: &Context, node: EnrolledNode, record: &HealthRecord) -> bool {
    let findings = cx.hardware.findings_of(node.name);
    let has_driver = findings.is_some_and(|it| it.has_driver);
    (has_driver || !record.had_driver)
        && readiness::check(cx, node).is_ok()
        && !fabric_tests::is_awaited(cx, node)
}

pub(super) fn decide(cx: &Context) -> Vec<Action> {
    let has_checks = |node: &EnrolledNode| {
        node.has_read_its_disk()
            && node
                .pool
                .health
                .as_ref()
                .is_some_and(|it| !it.checks.is_empty())
    };
    let mut actions = Vec::new();
    for node in cx.nodes().filter(has_checks) {
        let before = cx.hardware.health_of(node.name);
        let mut record = before.clone();
        if let Some(name) = &before.running_check
            && commands::result(node, before, name, Occasion::Once) == CheckResult::Passed
        {
            record.passed_checks.insert(name.clone());
        }
        let next = outstanding(cx, node, &record);
        let may_run = next.is_some()
            && (next == before.running_check.as_ref() || may_begin(cx, node, &record));
        record.running_check = if may_run { next.cloned() } else { None };
        if record != *before {
            actions.push(Action::SetHealth(node.name.clone(), Box::new(record)));
        }
    }
    actions
}

//! What the tests of its ports add to a node's standing.

use muster_proto::v1::Phase;

use super::participants::usable_ports;
use super::settings;
use crate::model::{FabricRecord, Reason, Time, Untested};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::hardware;
use crate::planner::standing::Halt;
use crate::render::fabric;

const MOST_PORTS_NAMED: usize = 3;

/// The rails on which the node has a usable port that no test has let in.
pub(super) fn unproven_rails(cx: &Context, node: EnrolledNode) -> Vec<u32> {
    let results = &cx.fabric_tests.record_of(node.name).ports;
    let mut ports = usable_ports(node);
    ports.retain(|_, port| {
        let name = fabric::name_of(port);
        !results
            .iter()
            .any(|it| it.name == name && it.verdict.lets_node_in())
    });
    ports.into_keys().collect()
}

/// Whether a new node must not take work yet.
pub(super) fn holds(cx: &Context, node: EnrolledNode) -> bool {
    if settings(node.pool).is_none() || !hardware::is_new(cx, node) {
        return false;
    }
    let record = cx.fabric_tests.record_of(node.name);
    let cannot_be_tested = matches!(
        record.untested,
        Some(Untested::NoPartner | Untested::OldAgent | Untested::Sandboxed)
    );
    let is_excused = record.is_waived || (cannot_be_tested && failures(record).is_none());
    !is_excused && (record.ports.is_empty() || !unproven_rails(cx, node).is_empty())
}

/// Whether the node has a test before it, or is in one.
pub(crate) fn is_awaited(cx: &Context, node: EnrolledNode) -> bool {
    is_requested(cx, node) || holds(cx, node) || cx.fabric_tests.run_of(node).is_some()
}

/// Whether a node that has come back from a reboot at this time has yet to show that its ports work.
/// For lack of a partner it need not, unless one of them has failed.
pub(crate) fn needs_retest(cx: &Context, node: EnrolledNode, since: Time) -> bool {
    let record = cx.fabric_tests.record_of(node.name);
    let has_failed = !record.is_waived && failures(record).is_some();
    settings(node.pool).is_some() && (record.tried < since || has_failed)
}

pub(crate) fn is_requested(cx: &Context, node: EnrolledNode) -> bool {
    settings(node.pool).is_some() && cx.fabric_tests.record_of(node.name).request.is_some()
}

/// The ports that have not passed, in words.
fn failures(record: &FabricRecord) -> Option<String> {
    let failed = Vec::from_iter(record.ports.iter().filter(|it| !it.verdict.lets_node_in()));
    let named = failed
        .iter()
        .take(MOST_PORTS_NAMED)
        .map(ToString::to_string);
    let mut text = Vec::from_iter(named).join(", and ");
    if failed.len() > MOST_PORTS_NAMED {
        text += &format!(", and {} more have failed", failed.len() - MOST_PORTS_NAMED);
    }
    (!failed.is_empty()).then_some(text)
}

pub(crate) fn check_before_work(cx: &Context, node: EnrolledNode) -> Result<(), Halt> {
    if !holds(cx, node) {
        return Ok(());
    }
    Err(match failures(cx.fabric_tests.record_of(node.name)) {
        Some(ports) => {
            let node = node.name.clone();
            Reason::FabricUnproven { node, ports }.into()
        }
        None if cx.fabric_tests.run_of(node).is_some() => {
            Halt::new(Phase::Applying, Reason::FabricTestRuns)
        }
        None => Halt::new(Phase::Applying, Reason::FabricTestGathers),
    })
}

/// What is to be said of a node that is at work. A port that is known to be bad is a hardware fault.
pub(crate) fn remark(cx: &Context, node: EnrolledNode) -> Option<Reason> {
    settings(node.pool)?;
    let record = cx.fabric_tests.record_of(node.name);
    if record.request.is_some() {
        return Some(Reason::FabricTestRuns);
    }
    if record.is_waived {
        return None;
    }
    let untested = record
        .untested
        .filter(|_| !unproven_rails(cx, node).is_empty());
    failures(record)
        .map(Reason::FabricDoubtful)
        .or(untested.map(Reason::FabricUntested))
}

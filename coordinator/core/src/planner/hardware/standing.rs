//! What a node's hardware adds to its standing.

use muster_proto::v1::Phase;

use super::{is_new, one_off_checks, response};
use crate::model::{FaultStanding, Reason, Response, Time, describe_faults};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::fabric_tests;
use crate::planner::standing::Halt;
use crate::spec::OnFault;

/// Holds a prepared node that has never been at work until its hardware is proven.
pub(crate) fn check_before_work(cx: &Context, node: EnrolledNode) -> Result<(), Halt> {
    if !node.pool.has_hardware() || !is_new(cx, node) {
        return Ok(());
    }
    fabric_tests::standing::check_before_work(cx, node)?;
    if node.pool.health.is_none() {
        return Ok(());
    }
    let record = cx.hardware.health_of(node.name);
    if !record.faults.is_empty() {
        return Err(reason(cx, node, FaultStanding::KeptFromJoining).into());
    }
    let findings = cx.hardware.findings_of(node.name);
    if findings.is_none_or(|it| it.is_incomplete) {
        return Err(Reason::Inspecting.into());
    }
    match (
        one_off_checks::outstanding(cx, node, record),
        warning(cx, node),
    ) {
        (None, _) => Ok(()),
        (Some(_), Some(warning)) => Err(warning.into()),
        (Some(check), None) => Err(Halt::new(Phase::Applying, Reason::Checking(check.clone()))),
    }
}

/// A node that is kept from new work is not ready, whatever Kubernetes says.
pub(crate) fn check_at_work(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Halt> {
    let extent = response::extent(cx, node);
    if extent < Some(OnFault::Taint) {
        return Ok(());
    }
    let name = node.name.clone();
    let standing = match &cx.hardware.health_of(node.name).response {
        Some(Response::Marked(_)) if extent >= Some(OnFault::Drain) => {
            match response::check_drain(cx, node, now) {
                Ok(()) | Err(Reason::Queued) => FaultStanding::AwaitsDrain,
                Err(why) => FaultStanding::DrainWaits(why.summary()),
            }
        }
        None | Some(Response::Marked(_)) => FaultStanding::Tainted(name),
        Some(Response::Drained) => FaultStanding::Drained(name),
        Some(Response::Rebooting(_) | Response::Retesting(_)) => FaultStanding::Retesting,
        Some(Response::GivenUp) => FaultStanding::GivenUp(name),
    };
    Err(reason(cx, node, standing).into())
}

/// The fault of a node that still takes work.
pub(crate) fn remark(cx: &Context, node: EnrolledNode) -> Option<Reason> {
    let record = cx.hardware.health_of(node.name);
    if record.faults.is_empty() {
        return None;
    }
    let standing = match (response::settings(cx, node), &record.response) {
        (None, _) if node.pool.health.is_some() => FaultStanding::Remembered(node.name.clone()),
        (None, _) => FaultStanding::Reported,
        (Some(_), None) => FaultStanding::OverLimit,
        (Some(_), Some(_)) => FaultStanding::Labelled(node.name.clone()),
    };
    Some(reason(cx, node, standing))
}

pub(crate) fn warning(cx: &Context, node: EnrolledNode) -> Option<Reason> {
    let first = cx.hardware.findings_of(node.name)?.warnings.first()?;
    Some(Reason::Warning(first.clone()))
}

fn reason(cx: &Context, node: EnrolledNode, standing: FaultStanding) -> Reason {
    Reason::HardwareFault {
        faults: describe_faults(&cx.hardware.health_of(node.name).faults),
        standing,
    }
}

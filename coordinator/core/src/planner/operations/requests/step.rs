//! One node's way through a reboot, a restart or a drain that was asked for.
//!
//! The work is done by steps that are in the node's plan only for the stage `Restarting`. The
//! node's journal has them run once, whatever is killed meanwhile.

use muster_proto::v1::progress::State;
use muster_proto::v1::service_step::Verb;
use muster_proto::v1::{CommandStep, Phase, Step};

use crate::distro::services;
use crate::model::{Operation, Purpose, Reason, RolloutStage, RolloutStep, Time};
use crate::planner::assignment::target;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::disruption;
use crate::planner::hardware::response;
use crate::planner::operations::steps::{self, Advance};
use crate::planner::standing::{Halt, Move, readiness};
use crate::render::hooks::REBOOT_EXIT_CODE;
use crate::render::step::{self, StepExt};

/// The name of each of these steps begins with this.
const PREFIX: &str = "requested:";

/// The steps that go before the rest of the node's plan, and the one that goes after it.
#[derive(Default)]
pub(crate) struct RequestedSteps {
    pub first: Vec<Step>,
    pub last: Option<Step>,
}

/// The reboot or restart that the node is to carry out now, with its step.
fn under_way<'a>(cx: &'a Context, node: EnrolledNode) -> Option<(Operation, &'a RolloutStep)> {
    let step = cx.operations.step_of(node.name)?;
    match step.purpose {
        Purpose::Requested(operation) if step.stage == RolloutStage::Restarting => {
            Some((operation, step))
        }
        _ => None,
    }
}

/// What the node is said to reboot for, if it is to reboot now.
pub(crate) fn reboot_cause(cx: &Context, node: EnrolledNode) -> Option<&'static str> {
    match under_way(cx, node)? {
        (Operation::Reboot, _) if response::is_being_repaired(cx, node.name) => {
            Some("a hardware fault")
        }
        (Operation::Reboot, _) => Some("an operator's request"),
        _ => None,
    }
}

pub(crate) fn plan_steps(cx: &Context, node: EnrolledNode) -> RequestedSteps {
    let Some((operation, rollout_step)) = under_way(cx, node) else {
        return RequestedSteps::default();
    };
    let place = target::place(cx, node);
    let work = if operation == Operation::Reboot {
        vec![reboot()]
    } else {
        // A start that has run out of time is tried again, which a restart could not safely be.
        let names = services::names(place);
        let stops = names
            .iter()
            .rev()
            .map(|name| step::service(name, Verb::Stop));
        stops
            .chain(names.iter().map(|name| step::service(name, Verb::Start)))
            .collect()
    };
    let renamed = |step: Step| Step {
        name: format!("{PREFIX}{}", step.name),
        ..step
    };
    let occasion = rollout_step.since.0.to_string();
    let once = |step: Step| renamed(step).on_change_of(&[]).judged_by(&occasion);
    RequestedSteps {
        first: work.into_iter().map(once).collect(),
        last: services::wait_for_kubelet(place).map(renamed),
    }
}

/// An agent reboots for any command that ends with its step's code for that.
fn reboot() -> Step {
    let exit = format!("exit {REBOOT_EXIT_CODE}");
    let command = CommandStep {
        reboot_exit_code: REBOOT_EXIT_CODE,
        ..step::argv(&["sh", "-c", &exit, "reboot"], 60)
    };
    step::run("reboot", command)
}

pub(in crate::planner::operations) fn once_drained(
    cx: &Context,
    node: EnrolledNode,
    step: &RolloutStep,
    operation: Operation,
    now: Time,
) -> Result<Move, Halt> {
    disruption::check_servers_can_spare(cx, node, now)?;
    steps::check_out_of_service(cx, node, step, now)?;
    Ok(Move::Advance(match operation {
        Operation::Drain => Advance::BeginMaintenance,
        Operation::Reboot | Operation::Restart => Advance::To(RolloutStage::Restarting),
    }))
}

pub(in crate::planner::operations) fn while_restarting(
    cx: &Context,
    node: EnrolledNode,
    step: &RolloutStep,
    now: Time,
) -> Result<Move, Halt> {
    if has_finished(cx, node) {
        return Ok(Move::Advance(Advance::To(RolloutStage::Settling)));
    }
    let halt = readiness::check(cx, node)
        .err()
        .unwrap_or_else(|| Reason::Inspecting.into());
    if halt.phase != Phase::Failed && steps::is_overdue(cx, node, step, now) {
        let detail = format!(
            "its pool's `rollout.timeout` has passed, and {}",
            halt.reason
        );
        return Err(Halt::failed(node.name, steps::COMING_BACK, &detail));
    }
    Err(halt)
}

/// Whether the node has run the requested steps. A failure later in its plan is not theirs.
fn has_finished(cx: &Context, node: EnrolledNode) -> bool {
    let (Some(report), Some(planned)) = (node.report(), node.planned()) else {
        return false;
    };
    let current = report
        .plan
        .as_ref()
        .filter(|plan| plan.digest == planned.digest);
    let Some(progress) = current.and_then(|plan| plan.progress.as_ref()) else {
        return false;
    };
    let is_elsewhere = !progress.step.starts_with(PREFIX) && !node.is_at_reboot();
    let has_ended = matches!(progress.state(), State::Done | State::Failed) && is_elsewhere;
    let has_run = |step: &Step| report.journal.get(&step.name) == Some(&step.fingerprint);
    has_ended && node.has_read_its_disk() && plan_steps(cx, node).first.iter().all(has_run)
}

pub(in crate::planner::operations) fn while_settling(
    cx: &Context,
    node: EnrolledNode,
    step: &RolloutStep,
    now: Time,
) -> Result<Move, Halt> {
    if let Some(failure) = cx.jobs.failure_of_node(node.name) {
        return Err(Halt::failed(node.name, &failure.activity, &failure.detail));
    }
    if !node.is_connected() {
        return Err(Reason::Offline(node.name.clone()).into());
    }
    // Nobody relies on a node that is in maintenance, or that has yet to join.
    let has_work = node.has_joined() || !node.pool.is_in_cluster();
    if cx.operations.is_in_maintenance(node.name) || (node.has_read_its_disk() && !has_work) {
        return Ok(Move::Advance(Advance::End));
    }
    steps::while_settling(cx, node, step, now).map(Move::Advance)
}

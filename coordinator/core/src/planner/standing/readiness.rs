//! Whether a node is prepared: connected, idle, through with its whole plan, and fit to join.

use muster_proto::NodeName;
use muster_proto::v1::progress::State;
use muster_proto::v1::{Phase, Progress};

use super::Halt;
use crate::model::{Intent, Reason};
use crate::planner::agent_upgrade;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::fleet::Planned;

/// An agent tries a step again by itself. This many failures, in about 15 s, are not a hiccup.
const STEP_TRIES: u32 = 5;

pub(crate) fn check(cx: &Context, node: EnrolledNode) -> Result<(), Halt> {
    let awaits_plan = cx.fleet.is_deferred(node.name) && node.report().is_some();
    if awaits_plan && own_task(cx, node).is_none() {
        return check_plan(node.name, None);
    }
    check_as_last_planned(cx, node)
}

/// The same for work that need not wait while the node's next plan is being made.
pub(crate) fn check_as_last_planned(cx: &Context, node: EnrolledNode) -> Result<(), Halt> {
    let planned = node
        .planned()
        .ok_or_else(|| Reason::Offline(node.name.clone()))?;
    let report = node.report().ok_or(Reason::Inspecting)?;
    agent_upgrade::check_not_upgrading(cx, node)?;
    if let Some(halt) = own_task(cx, node) {
        return Err(halt);
    }
    if let Some(obstacle) = &planned.obstacle {
        return Err(obstacle.clone().into());
    }
    let current_plan = report
        .plan
        .as_ref()
        .filter(|plan| plan.digest == planned.digest);
    check_machine(
        node.name,
        planned,
        current_plan.and_then(|plan| plan.progress.as_ref()),
    )?;

    let Some(lifecycle) = cx.lifecycle() else {
        return Ok(());
    };
    if !node.pool.is_in_cluster() {
        return Ok(());
    }
    if node.is_sandboxed() {
        return Err(sandboxed(node));
    }
    if node.has_joined()
        || lifecycle
            .is_fit(cx.spec(), node.probes())
            .map_err(Reason::Unfit)?
    {
        Ok(())
    } else {
        Err(Reason::Inspecting.into())
    }
}

/// The task that the node is running for its own sake. Jobs for others do not count.
pub(crate) fn own_task(cx: &Context, node: EnrolledNode) -> Option<Halt> {
    let intent = cx.jobs.intent_of_node(node.name);
    let running = node
        .running_tasks()
        .find(|(id, _)| !cx.jobs.is_for_others(id));
    let (phase, detail) = match running {
        Some((_, progress)) if progress.state() == State::Waiting => {
            (Phase::Waiting, progress.detail.clone())
        }
        Some((_, progress)) => (Phase::Applying, progress.step.clone()),
        None if intent.is_some() => (Phase::Applying, "starting".to_owned()),
        None => return None,
    };
    let activity = intent.map_or("finishing an earlier task", Intent::activity);
    Some(Halt::new(phase, Reason::Task { activity, detail }))
}

/// Whether the node has applied its whole plan, and the checks of its machine have nothing against
/// it. A finding is shown in place of a step that it makes pointless, or whose failure it explains.
fn check_machine(
    name: &NodeName,
    planned: &Planned,
    progress: Option<&Progress>,
) -> Result<(), Halt> {
    let findings = &planned.findings;
    let finding = progress.and_then(|progress| match progress.state() {
        State::Running => findings.during(&progress.step),
        State::Waiting => findings.beside_wait(&progress.step, &progress.detail),
        State::Failed => findings.behind_failure_of(&progress.step),
        State::Done => findings.after_plan(),
    });
    if let Some(finding) = finding {
        return Err(finding.into());
    }
    check_plan(name, progress)?;
    if planned.is_partial || findings.is_incomplete {
        return Err(Reason::Inspecting.into());
    }
    Ok(())
}

/// `progress` is that of the plan last released, if the node has begun it.
fn check_plan(name: &NodeName, progress: Option<&Progress>) -> Result<(), Halt> {
    let Some(progress @ Progress { step, detail, .. }) = progress else {
        return Err(Halt::new(
            Phase::Applying,
            Reason::Step("its plan".to_owned()),
        ));
    };
    match progress.state() {
        State::Done => Ok(()),
        State::Running => Err(Halt::new(Phase::Applying, running_step(progress))),
        State::Waiting => Err(Reason::StepWaits(detail.clone()).into()),
        State::Failed if progress.retrying && progress.failures < STEP_TRIES => {
            let reason = Reason::StepRetried {
                step: step.clone(),
                detail: detail.clone(),
            };
            Err(Halt::new(Phase::Applying, reason))
        }
        State::Failed => Err(Halt::failed(name, step, detail)),
    }
}

pub(crate) fn running_step(Progress { step, detail, .. }: &Progress) -> Reason {
    Reason::Step(if detail.is_empty() {
        step.clone()
    } else {
        format!("{step} ({detail})")
    })
}

pub(super) fn sandboxed(node: EnrolledNode) -> Halt {
    let plan = node.report().and_then(|report| report.plan.as_ref());
    Halt::new(
        Phase::Configured,
        Reason::Sandboxed(plan.map_or(0, |plan| plan.skipped.len())),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_its_agent_tries_again_counts_as_failed_only_after_several_tries() {
        let phase = |retrying, failures| {
            let state = State::Failed.into();
            let progress = Progress {
                state,
                retrying,
                failures,
                ..Progress::default()
            };
            check_plan(&"a".parse().unwrap(), Some(&progress))
                .err()
                .map(|halt| halt.phase)
        };
        assert_eq!(phase(true, STEP_TRIES - 1), Some(Phase::Applying));
        assert_eq!(phase(true, STEP_TRIES), Some(Phase::Failed));
        assert_eq!(phase(false, 1), Some(Phase::Failed));
    }
}

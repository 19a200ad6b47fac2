//! A node's standing as operators see it: a phase, and a reason or a remark.

use muster_proto::v1::Phase;

use super::{Halt, Move, Standing};
use crate::model::{Purpose, Reason, Time};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::disruption::{self, Disruption};
use crate::planner::operations::{renewal, requests, rollout, versions};
use crate::planner::{diagnosis, fabric_tests, hardware, jobs};

pub(crate) struct Condition {
    pub phase: Phase,
    /// Only a ready node with nothing to remark on has none.
    pub reason: Option<Reason>,
}

impl From<Halt> for Condition {
    fn from(Halt { phase, reason }: Halt) -> Self {
        Self {
            phase,
            reason: Some(reason),
        }
    }
}

pub(crate) fn of(cx: &Context, node: EnrolledNode, now: Time) -> Condition {
    of_standing(cx, node, &super::of(cx, node, now), now)
}

pub(crate) fn of_standing(
    cx: &Context,
    node: EnrolledNode,
    standing: &Standing,
    now: Time,
) -> Condition {
    let mut condition = match standing {
        Standing::Ready => Condition {
            phase: Phase::Ready,
            reason: remark(cx, node, now),
        },
        Standing::Halted(Halt {
            reason: Reason::Maintenance(_) | Reason::UndrainedMaintenance(_),
            ..
        }) => return Halt::of_maintenance(cx, node).into(),
        Standing::Halted(Halt {
            phase: Phase::Configured,
            reason,
        }) => {
            let reason = remark(cx, node, now).unwrap_or_else(|| reason.clone());
            Halt::new(Phase::Configured, reason).into()
        }
        Standing::Halted(Halt {
            reason: Reason::Offline(_),
            ..
        }) => absence(cx, node, now).into(),
        Standing::Halted(Halt { phase, reason }) => Halt::new(*phase, reason.clone()).into(),
        Standing::Due(next) => before_move(cx, node, next, now).into(),
    };
    let step = cx.operations.step_of(node.name);
    if step.is_some_and(|step| step.purpose == Purpose::Remove) && condition.phase != Phase::Failed
    {
        condition.phase = Phase::Removing;
    }
    condition.reason = condition
        .reason
        .map(|reason| with_regard_to_maintenance(cx, reason));
    diagnosis::explain(cx, node, condition, now)
}

/// A node that is in maintenance is never called lost, and nobody is told to remove it.
fn with_regard_to_maintenance(cx: &Context, reason: Reason) -> Reason {
    let missed = match &reason {
        Reason::MemberUnhealthy(member) | Reason::CannotSpare(member) => member.parse().ok(),
        _ => None,
    };
    match missed {
        Some(name) if cx.operations.is_in_maintenance(&name) => Reason::OtherInMaintenance(name),
        _ => reason,
    }
}

/// What is shown of a node until the move that is due for it has been made.
fn before_move(cx: &Context, node: EnrolledNode, next: &Move, now: Time) -> Halt {
    let for_observer = |activity| jobs::cluster::why_waiting(cx, activity, now);
    match next {
        Move::Mint(_) => Halt::new(Phase::Waiting, for_observer("making a join token")),
        Move::Label => Halt::new(Phase::Waiting, for_observer("labelling nodes")),
        Move::Uncordon => Halt::new(Phase::Applying, for_observer("uncordoning nodes")),
        Move::LeaveEtcd(_) => Halt::new(Phase::Waiting, for_observer("taking it out of etcd")),
        Move::CleanUp(dead) if dead == node.name => Reason::EvictionOfNamesake.into(),
        Move::CleanUp(dead) => Reason::EvictionOf(dead.clone()).into(),
        Move::Found | Move::FinishRemoval | Move::Run(_) | Move::Advance(_) => {
            Reason::Inspecting.into()
        }
    }
}

/// What is known of a node that is not connected.
pub(crate) fn absence(cx: &Context, node: EnrolledNode, now: Time) -> Halt {
    if let Some(step) = node.reboot_under_way(now) {
        Halt::new(Phase::Applying, Reason::Rebooting(step.clone()))
    } else if cx.operations.is_in_maintenance(node.name) {
        Halt::of_maintenance(cx, node)
    } else if node.offline_since == cx.started && cx.has_just_started(now) {
        Reason::NotBackYet.into()
    } else if node.has_been_offline(node.patience(), now) {
        Reason::LongOffline(node.name.clone()).into()
    } else {
        Reason::Offline(node.name.clone()).into()
    }
}

/// The most pressing thing to say of a node that is at its goal.
fn remark(cx: &Context, node: EnrolledNode, now: Time) -> Option<Reason> {
    let planned = node.planned()?;
    requests::why_waiting(cx, node, now)
        .or_else(|| planned.remark.clone())
        .or_else(|| hardware::standing::remark(cx, node))
        .or_else(|| renewal::warnings::remark(cx, node, now))
        .or_else(|| why_held(cx, node, now))
        .or_else(|| versions::check_known(cx, node).err())
        .or_else(|| fabric_tests::standing::remark(cx, node))
        .or_else(|| hardware::standing::warning(cx, node))
        .or_else(|| planned.findings.warning())
}

fn why_held(cx: &Context, node: EnrolledNode, now: Time) -> Option<Reason> {
    if !node.has_changes() {
        return None;
    }
    if rollout::awaits_step(cx, node) {
        let obstacle = if node.pool.is_infrastructure() {
            disruption::check(cx, node, Disruption::BeginChange, now).err()
        } else {
            cx.operations.pool_wait(&node.record.pool).cloned()
        };
        return Some(obstacle.unwrap_or(Reason::Queued));
    }
    let held = match &node.planned()?.held[..] {
        [] => "its running Kubernetes".to_owned(),
        steps => steps.join(", "),
    };
    Some(if rollout::can_reach(cx, node) {
        Reason::Held(held)
    } else {
        Reason::HeldForGood(held)
    })
}

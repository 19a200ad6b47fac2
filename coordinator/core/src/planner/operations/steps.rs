//! One node's way through its step: drained, taken out of service, changed or stopped, and put back.

use std::time::Duration;

use muster_proto::NodeName;
use muster_proto::v1::progress::State;
use muster_proto::v1::{Phase, Step};

use super::{renewal, requests};
use crate::model::{Cordon, Failure, Intent, Purpose, Reason, RolloutStage, RolloutStep, Time};
use crate::planner::actions::Action;
use crate::planner::assignment::target;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::disruption::{self, Disruption, balancers};
use crate::planner::jobs::{self, JobResult, Owner, new_job_id};
use crate::planner::membership::{cleanups, etcd};
use crate::planner::observed::health;
use crate::planner::snapshots::needs;
use crate::planner::standing::{self, Halt, Move, readiness};
use crate::planner::{Notice, Random, balancer, floating};
use crate::spec::{Pool, Role};

/// A restart can look like a success for a moment, as when a static pod is replaced a little later.
const SETTLING_TIME: Duration = Duration::from_secs(10);
/// A load balancer that is slow to drop a server does not hold it up for longer than this.
const BALANCER_LIMIT: Duration = Duration::from_secs(30);

/// What has failed when a node is not healthy in time.
pub(super) const COMING_BACK: &str = "coming back after its restart";

/// Whether a step begins by evicting the node's pods.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Drain {
    First,
    Skip,
}

/// What is to become of a step.
pub(crate) enum Advance {
    To(RolloutStage),
    /// The drain has failed, and is tried again.
    DrainAgain,
    /// The node has become healthy after its restart.
    StartSettling,
    /// The node is unhealthy again.
    StopSettling,
    Fail(Reason),
    /// The step ends, and the node stays drained.
    BeginMaintenance,
    End,
}

pub(crate) fn begin(
    cx: &Context,
    node: EnrolledNode,
    purpose: Purpose,
    drain: Drain,
    now: Time,
    random: Random,
) -> Vec<Action> {
    let mut actions = vec![jobs::node::clear_failure(node.name)];
    let can_be_drained = node.pool.is_in_cluster() && !cx.config.is_workers_only();
    let stage = if drain == Drain::First && can_be_drained {
        actions.push(Action::Announce(Notice::DrainBegun(node.name.clone())));
        RolloutStage::Draining(new_job_id(random))
    } else {
        RolloutStage::Drained
    };
    let step = RolloutStep {
        purpose,
        stage,
        since: now,
    };
    actions.push(Action::SetRolloutStep(node.name.clone(), Some(step)));
    actions
}

/// What a node that has a step does next, or why it waits.
pub(crate) fn next_move(
    cx: &Context,
    node: EnrolledNode,
    step: &RolloutStep,
    now: Time,
) -> Result<Move, Halt> {
    match &step.stage {
        RolloutStage::Draining(_) | RolloutStage::Drained if is_called_off(cx, node, step) => {
            Ok(Move::Advance(Advance::End))
        }
        RolloutStage::Draining(job_id) => while_draining(cx, node, job_id, now),
        RolloutStage::Drained => once_drained(cx, node, step, now),
        RolloutStage::Settling if step.purpose == Purpose::Renew => {
            renewal::step::next_move(cx, node, step, now)
        }
        RolloutStage::Settling if matches!(step.purpose, Purpose::Requested(_)) => {
            requests::step::while_settling(cx, node, step, now)
        }
        RolloutStage::Restarting => requests::step::while_restarting(cx, node, step, now),
        RolloutStage::Released | RolloutStage::Settling => while_changing(cx, node, step, now),
        RolloutStage::Renewing => renewal::step::next_move(cx, node, step, now),
        RolloutStage::Leaving => while_leaving(cx, node, step, now),
    }
}

/// A change is called off if it has lost its consent, is paused, or has nothing left to do.
fn is_called_off(cx: &Context, node: EnrolledNode, step: &RolloutStep) -> bool {
    let is_wanted = cx.operations.has_consent(node.name) && !node.pool.rollout.paused;
    let is_plan_whole = node
        .planned()
        .is_some_and(|it| it.sent.is_some() && it.obstacle.is_none());
    match step.purpose {
        Purpose::Change => !is_wanted || (is_plan_whole && !node.has_changes()),
        Purpose::Remove
        | Purpose::Reset
        | Purpose::Renew
        | Purpose::Requested(_)
        | Purpose::Quarantine => false,
    }
}

fn while_draining(cx: &Context, node: EnrolledNode, job_id: &str, now: Time) -> Result<Move, Halt> {
    let owner = Owner::Drain(node.name.clone());
    if let Some(failure) = cx.jobs.failure(&owner) {
        if cx.jobs.is_pausing(&owner, now) {
            return Err(Reason::Draining(failure.detail.clone()).into());
        }
        return Ok(Move::Advance(Advance::DrainAgain));
    }
    health::listed_nodes(cx, now)?;
    let mut tasks = cx
        .observer()
        .into_iter()
        .flat_map(|observer| observer.state.running_tasks());
    let waiting = tasks.find(|(id, progress)| *id == job_id && progress.state() == State::Waiting);
    let detail = waiting.map_or("evicting its pods", |(_, progress)| &progress.detail);
    Err(Reason::Draining(detail.to_owned()).into())
}

fn once_drained(
    cx: &Context,
    node: EnrolledNode,
    step: &RolloutStep,
    now: Time,
) -> Result<Move, Halt> {
    match step.purpose {
        Purpose::Change => {
            disruption::check(cx, node, Disruption::ReleaseChanges, now)?;
            check_out_of_service(cx, node, step, now)?;
            Ok(Move::Advance(Advance::To(RolloutStage::Released)))
        }
        Purpose::Remove | Purpose::Reset => {
            check_out_of_service(cx, node, step, now)?;
            leave_etcd(cx, node, now)
        }
        Purpose::Renew => renewal::step::next_move(cx, node, step, now),
        Purpose::Quarantine => Ok(Move::Advance(Advance::End)),
        Purpose::Requested(operation) => {
            requests::step::once_drained(cx, node, step, operation, now)
        }
    }
}

pub(super) fn check_out_of_service(
    cx: &Context,
    node: EnrolledNode,
    step: &RolloutStep,
    now: Time,
) -> Result<(), Halt> {
    if step.since.is_within(BALANCER_LIMIT, now)
        && let Some(balancer) = balancer::still_sending_to(cx, node)
    {
        return Err(Halt::new(
            Phase::Applying,
            Reason::StillBackend(balancer.clone()),
        ));
    }
    Ok(balancers::check_handed_over(cx, node)?)
}

fn leave_etcd(cx: &Context, node: EnrolledNode, now: Time) -> Result<Move, Halt> {
    // A server leaves etcd while it still votes, which two members cannot do without.
    if node.pool.has(Role::Etcd)
        && etcd::view(cx, now)?.member_of(etcd::peer(node)).is_some()
        && let Some(member) = etcd::check_removal(cx, node.name, &cleanups::of_node(node), now)?
    {
        needs::check_member_removal(cx, node.name, now)?;
        return Ok(Move::LeaveEtcd(member));
    }
    Ok(Move::Advance(Advance::To(RolloutStage::Leaving)))
}

fn while_leaving(
    cx: &Context,
    node: EnrolledNode,
    step: &RolloutStep,
    now: Time,
) -> Result<Move, Halt> {
    if !node.is_connected() {
        return Err(Reason::Offline(node.name.clone()).into());
    }
    if let Some(halt) = readiness::own_task(cx, node) {
        return Err(halt);
    }
    // Its plan stops keepalived, which would otherwise take the address once its peers forget it.
    if step.purpose == Purpose::Remove && node.pool.has(Role::LoadBalancer) {
        if node.report().is_none() || floating::has_keepalived(node) {
            readiness::check(cx, node)?;
            return Err(Reason::Inspecting.into());
        }
        if !cx.has_cluster_data(node) {
            return Ok(Move::FinishRemoval);
        }
    }
    jobs::node::check_retry(cx, node.name, now)?;
    Ok(Move::Run(if step.purpose == Purpose::Reset {
        Intent::Reset
    } else {
        Intent::Stop
    }))
}

fn while_changing(
    cx: &Context,
    node: EnrolledNode,
    step: &RolloutStep,
    now: Time,
) -> Result<Move, Halt> {
    readiness::check(cx, node)?;
    // The first failure is final: trying again would only restart the node again.
    if let Some(failure) = cx.jobs.failure_of_node(node.name) {
        return Err(Halt::failed(node.name, &failure.activity, &failure.detail));
    }
    let needs_restart = node.has_changes() && node.has_joined();
    match step.stage {
        RolloutStage::Settling if needs_restart => {
            Ok(Move::Advance(Advance::To(RolloutStage::Released)))
        }
        RolloutStage::Settling => while_settling(cx, node, step, now).map(Move::Advance),
        _ if needs_restart => {
            disruption::check(cx, node, Disruption::Restart, now)?;
            Ok(Move::Run(restart(cx, node)))
        }
        _ => Ok(Move::Advance(Advance::To(RolloutStage::Settling))),
    }
}

fn restart(cx: &Context, node: EnrolledNode) -> Intent {
    let has_version = |server: EnrolledNode| {
        let running = server
            .record
            .running
            .as_ref()
            .map(|running| &running.version);
        running == cx.spec().kubernetes.version.as_ref()
    };
    let leads = !cx.with_role(Role::ControlPlane).any(has_version);
    Intent::Restart {
        from: node.record.running.clone(),
        leads,
    }
}

pub(super) fn while_settling(
    cx: &Context,
    node: EnrolledNode,
    step: &RolloutStep,
    now: Time,
) -> Result<Advance, Halt> {
    let trouble = standing::once_prepared(cx, node, now).err();
    let trouble = trouble.filter(|halt| halt.phase != Phase::Configured);
    match (trouble, cx.operations.healthy_since.get(node.name)) {
        (None, None) => Ok(Advance::StartSettling),
        (None, Some(since)) if now.since(*since) >= settling_time(node.pool) => Ok(Advance::End),
        (None, Some(_)) => Err(Halt::new(Phase::Applying, Reason::Settling)),
        (Some(_), Some(_)) => Ok(Advance::StopSettling),
        (Some(halt), None) => {
            if is_overdue(cx, node, step, now) {
                Ok(Advance::Fail(halt.reason))
            } else {
                Err(halt)
            }
        }
    }
}

/// Whether the node has been at its stage for longer than its pool's `rollout.timeout`.
pub(crate) fn is_overdue(cx: &Context, node: EnrolledNode, step: &RolloutStep, now: Time) -> bool {
    let watched_since = step.since.max(cx.started).max(node.record.retried);
    now.since(watched_since) >= node.pool.rollout.time_limit()
}

fn settling_time(pool: &Pool) -> Duration {
    // Without an API server to wait for, RKE2 is ready before it has replaced its etcd.
    if pool.has(Role::Etcd) && !pool.has(Role::ControlPlane) {
        SETTLING_TIME * 6
    } else {
        SETTLING_TIME
    }
}

pub(crate) fn advance(
    cx: &Context,
    name: &NodeName,
    advance: Advance,
    now: Time,
    random: Random,
) -> Vec<Action> {
    let end = Action::SetRolloutStep(name.clone(), None);
    let move_on = |stage| Vec::from_iter(go_to(cx, name, stage, now));
    vec![match advance {
        Advance::To(stage) => return move_on(stage),
        Advance::DrainAgain => return move_on(RolloutStage::Draining(new_job_id(random))),
        Advance::BeginMaintenance => return vec![Action::BeginMaintenance(name.clone()), end],
        Advance::End => end,
        Advance::StartSettling => Action::SetHealthySince(name.clone(), Some(now)),
        Advance::StopSettling => Action::SetHealthySince(name.clone(), None),
        Advance::Fail(reason) => {
            let activity = COMING_BACK.to_owned();
            let failure = Failure {
                in_a_row: 1,
                at: now,
                activity,
                detail: reason.to_string(),
            };
            Action::SetFailure(Owner::Node(name.clone()), Some(failure))
        }
    }]
}

fn go_to(cx: &Context, name: &NodeName, stage: RolloutStage, now: Time) -> Option<Action> {
    let purpose = cx.operations.step_of(name)?.purpose;
    Some(Action::SetRolloutStep(
        name.clone(),
        Some(RolloutStep {
            purpose,
            stage,
            since: now,
        }),
    ))
}

/// The steps with which a server drains a node. A drain that has failed waits for its next try.
pub(crate) fn drain_steps(
    cx: &Context,
    server: EnrolledNode,
    node: &NodeName,
) -> Option<Vec<Step>> {
    if cx.jobs.failure(&Owner::Drain(node.clone())).is_some() {
        return None;
    }
    // Side by side, the two could leave the Node cordoned without muster's annotation, and that
    // would pass for an operator's cordon for ever.
    if matches!(cx.jobs.cluster_intent(), Some(Intent::Uncordon(nodes)) if nodes.contains(node)) {
        return None;
    }
    let api = cx.lifecycle()?.api(&target::of(cx, server).ok()?);
    let is_musters_cordon = cx.node_list.cordon_of(node) != Cordon::Operators;
    Some(api.drain(node, is_musters_cordon))
}

pub(crate) fn on_drain_result(
    cx: &Context,
    node: &NodeName,
    result: JobResult,
    now: Time,
) -> Vec<Action> {
    let owner = Owner::Drain(node.clone());
    if result.is_ok() {
        return go_to(cx, node, RolloutStage::Drained, now)
            .into_iter()
            .collect();
    }
    // The job keeps its id until the next try, so the same failure can be reported again.
    if cx.jobs.failure(&owner).is_some() {
        return Vec::new();
    }
    let failure = cx.jobs.failure_after(&owner, "draining", result, now);
    vec![Action::SetFailure(owner, failure)]
}

//! One node's way through its renewal: taken out of the load balancers, renewed, and put back.

use std::time::Duration;

use muster_proto::NodeName;
use muster_proto::v1::Phase;

use super::{is_under_way, is_wanted};
use crate::model::{
    CertificateKind, Failure, Intent, PastRenewal, Purpose, Reason, Renewal, RenewalMethod,
    RolloutStage, RolloutStep, Time,
};
use crate::planner::actions::Action;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::disruption::{self, Disruption};
use crate::planner::jobs::{self, Owner, TRIES};
use crate::planner::membership::credentials::Joiner;
use crate::planner::operations::steps::{self, Advance};
use crate::planner::standing::{Halt, Move, readiness};
use crate::spec::Role;

/// The calls that a load balancer had already passed on to a server get this long to end.
const LAST_CALLS: Duration = Duration::from_secs(3);

fn at_stage(name: &NodeName, stage: RolloutStage, now: Time) -> Action {
    let step = RolloutStep {
        purpose: Purpose::Renew,
        stage,
        since: now,
    };
    Action::SetRolloutStep(name.clone(), Some(step))
}

pub(super) fn begin(name: &NodeName, now: Time) -> Action {
    at_stage(name, RolloutStage::Drained, now)
}

/// Ends the step, and withdraws its job if it has one.
pub(super) fn end(name: &NodeName) -> [Action; 3] {
    [
        Action::EndJob(Owner::Node(name.clone())),
        jobs::node::clear_failure(name),
        Action::SetRolloutStep(name.clone(), None),
    ]
}

pub(super) fn first_leaf_end(node: EnrolledNode) -> Option<Time> {
    let certificates = node.observed().certificates.as_ref()?;
    Some(certificates.first_to_end(CertificateKind::Leaf)?.ends)
}

pub(crate) fn next_move(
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
    if step.stage == RolloutStage::Settling {
        return Ok(Move::Advance(
            match steps::while_settling(cx, node, step, now)? {
                // Its certificates are new. If it is down, `disruption` keeps the next node waiting.
                Advance::Fail(_) => Advance::End,
                advance => advance,
            },
        ));
    }

    // What the other servers report after a restart of the coordinator is not all there at once.
    let may_begin =
        is_wanted(cx, node, now) && disruption::check(cx, node, Disruption::Renew, now).is_ok();
    if !may_begin && cx.has_just_started(now) {
        return Err(Reason::Inspecting.into());
    }
    // The node goes back into service, and waits for its turn again.
    if !may_begin {
        return Ok(Move::Advance(Advance::End));
    }
    if step.stage != RolloutStage::Renewing {
        steps::check_out_of_service(cx, node, step, now)?;
        return Ok(Move::Advance(Advance::To(RolloutStage::Renewing)));
    }
    if node.pool.has(Role::ControlPlane) && step.since.is_within(LAST_CALLS, now) {
        let reason = Reason::Task {
            activity: "renewing its certificates",
            detail: "letting the last calls to its API end".to_owned(),
        };
        return Err(Halt::new(Phase::Applying, reason));
    }
    start_job(cx, node, now)
}

fn start_job(cx: &Context, node: EnrolledNode, now: Time) -> Result<Move, Halt> {
    if cx.jobs.is_pausing(&Owner::Node(node.name.clone()), now) {
        jobs::node::check_retry(cx, node.name, now)?;
    }
    let needs_token =
        !node.pool.is_server() && cx.lifecycle().is_some_and(|it| !it.joins_by_password());
    let certificates = node.observed().certificates.as_ref();
    let method = if needs_token {
        match cx.credentials.usable(Joiner::Worker, now) {
            Some(credential) => RenewalMethod::Bootstrap(credential.clone()),
            None => return Ok(Move::Mint(Joiner::Worker)),
        }
    } else if certificates.is_some_and(|it| it.expired(now).is_some()) {
        RenewalMethod::AfterExpiry
    } else {
        RenewalMethod::InTime
    };
    Ok(Move::Run(Intent::Renew(Renewal {
        method,
        replaces: first_leaf_end(node),
    })))
}

/// Call this when a renewal's job has ended. `failure` is the node's after that.
pub(crate) fn on_result(
    cx: &Context,
    name: &NodeName,
    renewal: &Renewal,
    failure: Option<&Failure>,
    now: Time,
) -> Vec<Action> {
    let mut actions = Vec::new();
    if let (Some(_), RenewalMethod::Bootstrap(credential)) = (failure, &renewal.method) {
        actions.push(Action::DiscardCredential(credential.clone()));
    }
    if failure.is_some_and(|failure| failure.in_a_row < TRIES) {
        return actions;
    }
    let past = PastRenewal {
        at: now,
        replaced: renewal.replaces,
        failure: failure.map(|failure| failure.detail.clone()),
    };
    actions.push(Action::NoteRenewal(name.clone(), past));
    // An operator may have begun to remove the node meanwhile.
    if !is_under_way(cx, name) {
        actions.push(jobs::node::clear_failure(name));
    } else if failure.is_some() {
        // A step that stayed would keep the other servers waiting until their certificates expire.
        actions.extend(end(name));
    } else {
        actions.push(at_stage(name, RolloutStage::Settling, now));
    }
    actions
}

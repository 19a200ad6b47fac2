//! A node's own job: founding, joining, restarting, renewing, stopping or resetting.

use muster_proto::NodeName;
use muster_proto::v1::{Phase, Report};

use super::{Job, JobResult, Owner, TRIES, Work, new_job_id};
use crate::distro::api;
use crate::model::{Credential, Intent, Reason, TaskRecord, Time};
use crate::planner::actions::Action;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::operations::{removal, renewal};
use crate::planner::standing::Halt;
use crate::planner::{Notice, Random, restoration};

pub(crate) fn start(node: EnrolledNode, intent: Intent, now: Time, random: Random) -> Vec<Action> {
    let name = node.name;
    let mut actions = vec![Action::WatchClosely];
    match intent {
        Intent::Restart { .. } => {
            actions.push(Action::Announce(Notice::RestartBegun(name.clone())))
        }
        Intent::Renew(_) => actions.push(Action::Announce(Notice::RenewalBegun(name.clone()))),
        // Its kubelet registers a new Node, with the labels and taints that a kubelet may set.
        Intent::Found(_)
        | Intent::Join { resume: false, .. }
        | Intent::Restore { .. }
        | Intent::Reconnect {
            registered: false, ..
        } => {
            actions.push(Action::NoteMarks(name.clone(), api::first_marks(node.pool)));
        }
        _ => {}
    }
    let task = TaskRecord {
        id: new_job_id(random),
        intent,
        issued: now,
    };
    actions.push(Action::StartJob(
        Owner::Node(name.clone()),
        Job::of_intent(name.clone(), task),
    ));
    actions
}

pub(crate) fn clear_failure(name: &NodeName) -> Action {
    Action::SetFailure(Owner::Node(name.clone()), None)
}

/// Fails while the node pauses after a failure, and for good once it has failed too often.
pub(crate) fn check_retry(cx: &Context, name: &NodeName, now: Time) -> Result<(), Halt> {
    let Some(failure) = cx.jobs.failure_of_node(name) else {
        return Ok(());
    };
    if failure.in_a_row >= TRIES {
        return Err(Halt::failed(name, &failure.activity, &failure.detail));
    }
    if cx.jobs.is_pausing(&Owner::Node(name.clone()), now) {
        let reason = Reason::StepRetried {
            step: failure.activity.clone(),
            detail: failure.detail.clone(),
        };
        return Err(Halt::new(Phase::Applying, reason));
    }
    Ok(())
}

/// For the first report of a connection. A job that the node is not running may hold a token that
/// has since expired, or build on files that a power cut took. What is left to do is then decided
/// afresh from its disk.
pub(crate) fn drop_if_stale(
    cx: &Context,
    name: &NodeName,
    report: &Report,
    now: Time,
) -> Option<Action> {
    let job = cx.jobs.of_node(name)?;
    let Work::Intent { intent, issued } = &job.work else {
        return None;
    };
    // A later spec's programs are held from a node with a job, so this would start the old ones
    // and note the new version.
    let is_overtaken = matches!(
        intent,
        Intent::Found(_) | Intent::Join { .. } | Intent::Restore { .. }
    ) && cx
        .config
        .stamp()
        .is_some_and(|stamp| stamp.is_later_than(*issued));
    let is_stale = is_overtaken
        || !issued.is_within(Credential::HANDED_OUT_FOR, now)
        || matches!(
            intent,
            Intent::Join {
                registered: true,
                ..
            }
        );
    (is_stale && !report.tasks.contains_key(&job.id))
        .then(|| Action::EndJob(Owner::Node(name.clone())))
}

pub(super) fn on_result(
    cx: &Context,
    node: EnrolledNode,
    intent: &Intent,
    result: JobResult,
    now: Time,
) -> Vec<Action> {
    let owner = Owner::Node(node.name.clone());
    let failure = cx
        .jobs
        .failure_after(&owner, intent.activity(), result, now);
    let has_succeeded = failure.is_none();
    let mut actions = vec![
        Action::WatchClosely,
        Action::EndJob(owner.clone()),
        Action::SetFailure(owner, failure.clone()),
    ];
    match intent {
        Intent::Found(credential) if has_succeeded => {
            actions.push(Action::KeepCredential(credential.clone()));
        }
        // A late upload by another server may have replaced the keys that it unlocks.
        Intent::Join { credential, .. } if !has_succeeded => {
            actions.push(Action::DiscardCredential(credential.clone()));
        }
        Intent::Renew(job) => {
            actions.extend(renewal::step::on_result(
                cx,
                node.name,
                job,
                failure.as_ref(),
                now,
            ));
        }
        Intent::Stop | Intent::Reset if has_succeeded => actions.extend(removal::finish(cx, node)),
        Intent::Supersede(_) if has_succeeded => actions.extend(restoration::on_stopped(cx, node)),
        _ => {}
    }
    actions
}

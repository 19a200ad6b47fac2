//! The jobs that the observer runs for other nodes, one at a time and the most urgent first. Each
//! can be repeated without harm.

use std::time::Duration;

use muster_proto::NodeName;

use super::{Job, JobResult, Owner, new_job_id};
use crate::model::{Credential, Intent, Reason, TaskRecord, Time};
use crate::planner::actions::Action;
use crate::planner::context::Context;
use crate::planner::hardware::marks;
use crate::planner::membership::cleanups;
use crate::planner::membership::credentials::Joiner;
use crate::planner::{Notice, Random};

pub(super) const RETRY_PAUSE: Duration = Duration::from_secs(3);
/// A job that has not failed for this long is no longer anyone's reason.
const FAILURE_SHOWN: Duration = Duration::from_secs(150);
/// One job labels or uncordons at most this many nodes, so that a join token does not wait long.
const BATCH: usize = 50;

#[derive(Clone, Default)]
pub(crate) struct ClusterJobs {
    /// What to tell of the failure that the table of jobs has for [`Owner::Cluster`].
    explanation: Option<Reason>,
    /// When a live server was last asked to be taken out of etcd, which can take a moment.
    member_removal_asked: Time,
}

/// What the nodes that were just looked at want of the observer.
#[derive(Default)]
pub(crate) struct Requests {
    pub credential: Option<Joiner>,
    /// A live server that is to leave etcd, with the id of its member.
    pub member_removal: Option<(NodeName, u64)>,
    pub uncordon: Vec<NodeName>,
    pub label: Vec<NodeName>,
}

impl ClusterJobs {
    pub fn explain(&mut self, reason: Reason) {
        self.explanation = Some(reason);
    }

    pub fn note_member_removal(&mut self, now: Time) {
        self.member_removal_asked = now;
    }

    pub fn has_asked_member_removal(&self, within: Duration, now: Time) -> bool {
        self.member_removal_asked.is_within(within, now)
    }
}

/// When the last job failed, and why. There is none once a job has succeeded.
fn last_failure(cx: &Context) -> Option<(Time, &Reason)> {
    Some((
        cx.jobs.failure(&Owner::Cluster)?.at,
        cx.cluster_jobs.explanation.as_ref()?,
    ))
}

/// Why a node that wants this activity of the observer is still waiting.
pub(crate) fn why_waiting(cx: &Context, wanted: &'static str, now: Time) -> Reason {
    match last_failure(cx) {
        Some((at, reason)) if at.is_within(FAILURE_SHOWN, now) => reason.clone(),
        _ => Reason::Chore(cx.jobs.cluster_intent().map_or(wanted, Intent::activity)),
    }
}

pub(crate) fn decide(cx: &Context, requests: Requests, now: Time, random: Random) -> Vec<Action> {
    let mut actions = Vec::new();
    let Some(observer) = cx.view().observer.clone() else {
        return actions;
    };
    if let Some(job) = cx.jobs.get(&Owner::Cluster) {
        if job
            .node()
            .is_some_and(|runner| cx.fleet.is_connected(runner))
        {
            return actions;
        }
        actions.push(Action::EndJob(Owner::Cluster));
    }
    if cx.jobs.is_pausing(&Owner::Cluster, now) {
        return actions;
    }
    let Some(intent) = most_urgent(cx, requests, now, random) else {
        return actions;
    };
    if let Intent::Evict { node, .. } = &intent {
        actions.push(Action::FinishRemoval(node.clone()));
    }
    let task = TaskRecord {
        id: new_job_id(random),
        intent,
        issued: now,
    };
    actions.push(Action::StartJob(
        Owner::Cluster,
        Job::of_intent(observer, task),
    ));
    actions
}

fn most_urgent(cx: &Context, requests: Requests, now: Time, random: Random) -> Option<Intent> {
    if let Some(joiner) = requests.credential {
        return Some(Intent::Mint(Credential::new(
            joiner == Joiner::Server,
            now,
            random,
        )));
    }
    // A member that never leaves must not keep the other jobs waiting, so its cleanup goes last.
    let member_stays = matches!(last_failure(cx), Some((_, Reason::MemberStays(_))));
    let cleanup = next_cleanup(cx, now);
    if cleanup.is_some() && !member_stays {
        return cleanup;
    }
    if let Some((node, member)) = requests.member_removal
        && !cx.cluster_jobs.has_asked_member_removal(RETRY_PAUSE, now)
    {
        return Some(Intent::Dismiss { node, member });
    }
    if !requests.uncordon.is_empty() {
        return Some(Intent::Uncordon(
            requests.uncordon.into_iter().take(BATCH).collect(),
        ));
    }
    next_labelling(cx, &requests.label).or(cleanup)
}

fn next_cleanup(cx: &Context, now: Time) -> Option<Intent> {
    cx.cleanups.iter().find_map(|(name, cleanup)| {
        let member = cleanups::check(cx, name, cleanup, now).ok()?;
        Some(Intent::Evict {
            node: name.clone(),
            member,
        })
    })
}

/// Labels the first of these nodes, and with it those that need the very same change.
fn next_labelling(cx: &Context, names: &[NodeName]) -> Option<Intent> {
    let first = cx.node(names.first()?)?;
    let new = marks::of(cx, first);
    let needs_the_same = |name: &&NodeName| {
        cx.node(name).is_some_and(|other| {
            other.record.pool == first.record.pool
                && other.record.marks == first.record.marks
                && marks::of(cx, other) == new
        })
    };
    let nodes = names
        .iter()
        .filter(needs_the_same)
        .take(BATCH)
        .cloned()
        .collect();
    Some(Intent::Label {
        pool: first.record.pool.clone(),
        nodes,
        old: first.record.marks.clone(),
        new,
    })
}

pub(super) fn on_result(
    cx: &Context,
    runner: &NodeName,
    intent: &Intent,
    result: JobResult,
    now: Time,
) -> Vec<Action> {
    let mut actions = vec![
        Action::WatchClosely,
        Action::WakeBlocked,
        Action::EndJob(Owner::Cluster),
    ];
    if matches!(intent, Intent::Dismiss { .. }) {
        actions.push(Action::NoteMemberRemoval);
    }
    let activity = intent.activity();
    let setback = match (result, intent) {
        (Err(detail), _) => Some(Reason::ChoreFailed {
            node: runner.clone(),
            activity,
            detail,
        }),
        // Such a distro takes the member out by itself, a little later. The job is repeated until
        // the member is gone.
        (
            Ok(()),
            Intent::Evict {
                member: Some(id), ..
            },
        ) if cx
            .lifecycle()
            .is_some_and(|distro| distro.joins_by_password()) =>
        {
            Some(Reason::MemberStays(format!("{id:x}")))
        }
        (Ok(()), _) => None,
    };
    if let Some(reason) = setback {
        let failure = cx
            .jobs
            .failure_after(&Owner::Cluster, activity, Err(reason.summary()), now);
        actions.push(Action::SetFailure(Owner::Cluster, failure));
        actions.push(Action::ExplainClusterJob(reason));
        return actions;
    }

    actions.push(Action::SetFailure(Owner::Cluster, None));
    match intent {
        Intent::Mint(credential) => actions.push(Action::KeepCredential(credential.clone())),
        Intent::Label { nodes, new, .. } => {
            actions.extend(
                nodes
                    .iter()
                    .map(|node| Action::NoteMarks(node.clone(), new.clone())),
            );
        }
        Intent::Uncordon(nodes) => {
            let notices = nodes.iter().cloned().map(Notice::Uncordoned);
            actions.extend(notices.map(Action::Announce));
        }
        Intent::Evict { node, .. } => {
            actions.push(Action::FinishCleanup(node.clone()));
            actions.push(Action::Announce(Notice::Evicted(node.clone())));
        }
        _ => {}
    }
    actions
}

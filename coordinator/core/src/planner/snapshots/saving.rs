//! The job in which one server saves a snapshot and uploads it.
//!
//! The job ends by itself when the cluster's identity or epoch changes. To end it sooner, as a
//! restore does, `Action::EndJob(Owner::Snapshot)` is enough: the agent kills the command and deletes
//! its file, the upload is refused, and whatever waited for it gets another try.

use std::time::{Duration, UNIX_EPOCH};

use muster_proto::v1::Step;
use muster_proto::{NodeName, capability};

use super::Update;
use super::needs::{self, Need, Wait};
use crate::model::{Failure, Reason, RolloutStage, Snapshot, Time};
use crate::planner::actions::Action;
use crate::planner::assignment::{stamps, target};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::jobs::{Job, JobResult, Owner, Runner, TRIES, Work, new_job_id};
use crate::planner::observed::health;
use crate::planner::{Declined, Notice, Random};
use crate::spec::{Role, Version};

/// This is enough for the largest database that etcd advises, 8 GB, at 20 Mbit/s.
const TIME_LIMIT: Duration = Duration::from_secs(60 * 60);

/// One try at a snapshot.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attempt {
    /// It has no files, since only the archive learns what they hold.
    pub snapshot: Snapshot,
    /// What was waiting when it began. A need that arises later gets a snapshot of its own.
    needs: Vec<Need>,
}

/// Why no server can be asked for a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum NoServer {
    #[error("there is no cluster whose servers muster runs")]
    NoCluster,
    #[error("no etcd member is connected, healthy and idle")]
    NoneIsHealthy,
    #[error("the servers need a newer muster-agent to send snapshots")]
    AgentsTooOld,
}

pub(super) fn declined(why: &str) -> Declined {
    Declined(format!("no snapshot was saved: {why}"))
}

/// A failure in one line.
pub(crate) fn describe(failure: &Failure) -> String {
    Reason::summary_of_failure(&failure.activity, &failure.detail)
}

pub(crate) fn under_way(cx: &Context) -> Option<(&Job, &Attempt)> {
    let job = cx.jobs.get(&Owner::Snapshot)?;
    match &job.work {
        Work::Snapshot(attempt) => Some((job, attempt)),
        _ => None,
    }
}

/// The healthy members take turns. So a retry goes to another one, and each in time deletes what a
/// power cut has left of its last try.
pub(crate) fn choose_server(cx: &Context, now: Time) -> Result<&NodeName, NoServer> {
    needs::present_history(cx).ok_or(NoServer::NoCluster)?;
    let mut servers: Vec<_> = cx
        .with_role(Role::Etcd)
        .filter(|server| is_available(cx, *server, now))
        .collect();
    if servers.is_empty() {
        return Err(NoServer::NoneIsHealthy);
    }
    servers.retain(|server| !server.agent_lacks(capability::UPLOAD));
    let last = cx.snapshots.last_server.as_ref();
    let next = servers.iter().find(|server| Some(server.name) > last);
    let chosen = next.or(servers.first()).ok_or(NoServer::AgentsTooOld)?;
    Ok(chosen.name)
}

fn is_available(cx: &Context, server: EnrolledNode, now: Time) -> bool {
    let is_about_to_stop = matches!(
        cx.operations.stage_of(server.name),
        Some(RolloutStage::Released | RolloutStage::Leaving)
    );
    cx.is_member(server)
        && health::etcd_is_healthy(cx, server, now)
        && cx.jobs.of_node(server.name).is_none()
        && !is_about_to_stop
        && !stamps::is_ahead_of_store(cx, server)
}

/// Names sort by their time, which is in UTC: `prod-20260102-030405-a1b2`.
pub(super) fn new_name(cx: &Context, now: Time, random: Random) -> String {
    let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(now.0))
        .to_string()
        .replace(['-', ':', 'Z'], "")
        .replace('T', "-");
    let mut suffix = [0; 2];
    random(&mut suffix);
    format!("{}-{time}-{}", cx.spec().name, hex::encode(suffix))
}

pub(super) fn start(cx: &Context, now: Time, random: Random) -> Vec<Action> {
    if under_way(cx).is_some() {
        return Vec::new();
    }
    let needs = due_needs(cx, now);
    if needs.is_empty() {
        return Vec::new();
    }
    let server = match choose_server(cx, now) {
        Ok(server) => server,
        Err(why) => return decline_requests(&needs, why),
    };
    let Some(snapshot) = plan_snapshot(cx, server, &needs, now, random) else {
        return decline_requests(&needs, NoServer::NoCluster);
    };
    let job = Job {
        id: new_job_id(random),
        runner: Runner::Node(server.clone()),
        work: Work::Snapshot(Box::new(Attempt { snapshot, needs })),
    };
    vec![
        Update::NoteServer(server.clone()).into(),
        Action::StartJob(Owner::Snapshot, job),
    ]
}

/// The needs that a snapshot would meet now. There are none while all of them pause after a failure.
fn due_needs(cx: &Context, now: Time) -> Vec<Need> {
    let mut needs: Vec<Need> = Vec::new();
    let mut fewest_failures = u32::MAX;
    for (need, wait) in &cx.snapshots.needs {
        // Each request has a name, and so a snapshot, of its own.
        let is_second_request = matches!(need, Need::Request(_)) && !needs.is_empty();
        if let Wait::Pending { failures, .. } = wait
            && !is_second_request
        {
            needs.push(need.clone());
            fewest_failures = fewest_failures.min(*failures);
        }
    }
    let pause = Owner::Snapshot.retry_pause(fewest_failures);
    let failure = cx.jobs.failure(&Owner::Snapshot);
    if fewest_failures > 0 && failure.is_some_and(|failure| failure.at.is_within(pause, now)) {
        return Vec::new();
    }
    needs
}

/// An operator is told at once. Every other need waits for a server.
fn decline_requests(needs: &[Need], why: NoServer) -> Vec<Action> {
    let mut actions = Vec::new();
    for need in needs {
        if let Need::Request(name) = need {
            actions.extend(answer(name, Err(declined(&why.to_string()))));
        }
    }
    actions
}

fn answer(name: &str, result: Result<(), Declined>) -> [Action; 2] {
    [
        Update::SetWait(Need::Request(name.to_owned()), None).into(),
        Action::AnswerSnapshot(name.to_owned(), result),
    ]
}

fn plan_snapshot(
    cx: &Context,
    server: &NodeName,
    needs: &[Need],
    now: Time,
    random: Random,
) -> Option<Snapshot> {
    let (_, epoch) = needs::present_history(cx)?;
    let first = needs.first()?;
    let name = match first {
        Need::Request(name) => name.clone(),
        _ => new_name(cx, now, random),
    };
    let spec = cx.spec();
    let running = cx.node(server)?.state.record.running.as_ref();
    // A server that has been removed keeps its Node until its cleanup.
    let mut leaving = Vec::new();
    for (name, cleanup) in cx.cleanups.iter() {
        if spec
            .pools
            .get(&cleanup.pool)
            .is_some_and(|it| it.is_server())
        {
            leaving.push(name);
        }
    }
    let servers = cx.servers().map(|server| server.name).chain(leaving);
    Some(Snapshot {
        name,
        cluster: spec.name.clone(),
        ca: cx.formation.ca()?.clone(),
        epoch,
        distro: spec.kubernetes.distro,
        version: newest_version(cx)?.clone(),
        endpoint: cx.view().endpoint.clone()?,
        foundation: running.map_or_else(|| spec.foundation(), |running| running.foundation),
        taken: now,
        occasion: first.occasion(),
        node: server.clone(),
        servers: servers.cloned().collect(),
        files: Default::default(),
    })
}

/// The newest version that may have written to etcd.
fn newest_version(cx: &Context) -> Option<&Version> {
    let of_spec = cx.spec().kubernetes.version.as_ref();
    let versions = cx.servers().filter_map(|server| {
        if cx.operations.is_changing(server.name) {
            return of_spec;
        }
        let running = server.state.record.running.as_ref()?;
        cx.has_cluster_data(server).then_some(&running.version)
    });
    versions.max_by_key(|version| version.order()).or(of_spec)
}

/// An agent that cannot upload gets no such task, which would keep the rest of its assignment from it.
pub(crate) fn steps(cx: &Context, server: EnrolledNode, ticket: &str) -> Option<Vec<Step>> {
    if server.agent_lacks(capability::UPLOAD) {
        return None;
    }
    let target = target::of(cx, server).ok()?;
    Some(cx.lifecycle()?.snapshot(&target, ticket))
}

/// Ends a job from which no snapshot can come any more.
pub(super) fn drop_lost_job(cx: &Context, now: Time) -> Vec<Action> {
    let Some((_, attempt)) = under_way(cx) else {
        return Vec::new();
    };
    let snapshot = &attempt.snapshot;
    if needs::present_history(cx) != Some((snapshot.ca.id, snapshot.epoch)) {
        return vec![Action::EndJob(Owner::Snapshot)];
    }
    let is_reachable = cx
        .node(&snapshot.node)
        .is_some_and(|server| server.is_connected() && !server.agent_lacks(capability::UPLOAD));
    let why = if !is_reachable {
        "its agent has disconnected"
    } else if now.since(snapshot.taken) >= TIME_LIMIT {
        "it has not ended within an hour"
    } else {
        return Vec::new();
    };
    on_result(cx, attempt, Err(why.to_owned()), now)
}

/// Only the archive's word counts. It can have the snapshot although the task's result was lost.
pub(crate) fn on_result(
    cx: &Context,
    attempt: &Attempt,
    result: JobResult,
    now: Time,
) -> Vec<Action> {
    let snapshot = &attempt.snapshot;
    let result = if cx.snapshots.is_archived(snapshot) {
        Ok(())
    } else {
        result.and(Err("it has not reached the coordinator".to_owned()))
    };
    let activity = format!("saving a snapshot on {}", snapshot.node);
    let failure = cx
        .jobs
        .failure_after(&Owner::Snapshot, &activity, result, now);
    let complaint = failure.as_ref().map(describe);

    let mut actions = vec![
        Action::EndJob(Owner::Snapshot),
        Action::SetFailure(Owner::Snapshot, failure),
        Action::WakeBlocked,
    ];
    for need in &attempt.needs {
        let Some(&Wait::Pending { since, failures }) = cx.snapshots.needs.get(need) else {
            continue;
        };
        let failures = failures + 1;
        let set_wait = |wait| Action::from(Update::SetWait(need.clone(), wait));
        match (need, &complaint) {
            (Need::Request(name), None) => actions.extend(answer(name, Ok(()))),
            (Need::Request(name), Some(why)) if failures >= TRIES => {
                actions.extend(answer(name, Err(declined(why))));
            }
            (Need::Schedule, None) => actions.push(set_wait(None)),
            (Need::Upgrade | Need::MemberRemoval(_), None) => {
                actions.push(set_wait(Some(Wait::Over)));
            }
            (_, Some(_)) => actions.push(set_wait(Some(Wait::Pending { since, failures }))),
        }
    }
    let server = snapshot.node.clone();
    actions.push(Action::Announce(match complaint {
        None => Notice::SnapshotSaved(server, snapshot.name.clone()),
        Some(why) => Notice::SnapshotFailed(server, why),
    }));
    actions
}

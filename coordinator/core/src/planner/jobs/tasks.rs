//! Turns each kind of job into a task for an agent, and takes a task's result to the job's owner.

use muster_proto::text::printable;
use muster_proto::v1::{Interruption, Step, Task, TaskState};
use muster_proto::{Digest, Host};

use super::{Job, Owner, Work, cluster, kubeconfig, node};
use crate::distro::UPGRADED;
use crate::model::{Intent, Membership, Running, TaskRecord, Time};
use crate::planner::actions::Action;
use crate::planner::assignment::{RUNNING_FILE, target};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::operations::steps;
use crate::planner::snapshots::saving;
use crate::planner::{addons, fabric_tests};
use crate::render::step;
use crate::spec::DistroName;

/// How much of a node's own words is stored.
const MAX_DETAIL_CHARS: usize = 2000;

/// The node's tasks. `settings` is the digest of the settings that a start of Kubernetes would use.
pub(crate) fn of(cx: &Context, runner: EnrolledNode, settings: Digest) -> Vec<Task> {
    let jobs = cx.jobs.run_by(runner.name, cx.view().observer.as_ref());
    jobs.filter_map(|(owner, job)| task(cx, runner, owner, job, settings))
        .chain(fabric_tests::task(cx, runner))
        .collect()
}

fn task(
    cx: &Context,
    runner: EnrolledNode,
    owner: &Owner,
    job: &Job,
    settings: Digest,
) -> Option<Task> {
    let steps = match (&job.work, owner) {
        (Work::Intent { .. }, _) => steps_of_intent(cx, runner, &job.task_record()?, settings)?,
        (Work::Addon { digest, .. }, _) => addons::steps(cx, runner, &job.id, *digest)?,
        (Work::Drain, Owner::Drain(node)) => steps::drain_steps(cx, runner, node)?,
        (Work::Drain, _) => return None,
        (Work::Snapshot(_), _) => saving::steps(cx, runner, &job.id)?,
        (Work::ReadKubeconfig { request, .. }, _) => {
            kubeconfig::steps(cx, runner, &job.id, request.as_ref())?
        }
    };
    let interruption = match job.intent() {
        Some(intent) => cx.config.distro().lifecycle()?.interruption(intent),
        None if *owner == Owner::Snapshot => Interruption::Abort,
        // Each of the other kinds can be run again from its start.
        None => Interruption::FinishStep,
    };
    Some(Task {
        id: job.id.clone(),
        steps,
        interruption: interruption.into(),
    })
}

/// A task that starts Kubernetes also notes on the node's disk what it is started with.
fn steps_of_intent(
    cx: &Context,
    runner: EnrolledNode,
    task: &TaskRecord,
    settings: Digest,
) -> Option<Vec<Step>> {
    if awaits_settings(runner, task) {
        return None;
    }
    // Stopping a superseded server calls no API, and must not wait for a load balancer to enrol.
    let own_address = Host::Ip(runner.record.address?);
    let target = match task.intent {
        Intent::Supersede(_) => target::with_endpoint(cx, runner, Ok(&own_address)).ok()?,
        _ => target::of(cx, runner).ok()?,
    };
    let mut steps = cx.config.distro().lifecycle()?.task(&target, task);
    let note =
        |running: &Running| step::file(RUNNING_FILE, serde_json::json!(running).to_string(), 0o644);
    let finished = Running {
        settings: Some(settings),
        version: cx.spec().kubernetes.version.clone()?,
        endpoint: target.endpoint.clone(),
        foundation: cx.spec().foundation(),
        local_balancer: cx.spec().endpoint.local,
    };
    match &task.intent {
        // The earlier try's note stays true, so a restart is due if the spec has changed since.
        Intent::Join {
            registered: true, ..
        } if leaves_kubelet_running(cx, runner) => {}
        Intent::Found(_) | Intent::Join { .. } | Intent::Restore { .. } => {
            steps.insert(0, note(&finished))
        }
        Intent::Restart { from, .. } => {
            let begun = Running {
                settings: None,
                ..from.as_ref().unwrap_or(&finished).clone()
            };
            let upgraded = Running {
                version: finished.version.clone(),
                ..begun.clone()
            };
            for placeholder in steps.iter_mut().filter(|step| step.name == UPGRADED) {
                *placeholder = note(&upgraded);
            }
            steps.insert(0, note(&begun));
            steps.push(note(&finished));
        }
        _ => {}
    }
    Some(steps)
}

/// kubeadm does not start a kubelet again whose Node an earlier try at the join has registered.
fn leaves_kubelet_running(cx: &Context, runner: EnrolledNode) -> bool {
    cx.spec().kubernetes.distro == DistroName::Kubeadm && runner.record.running.is_some()
}

/// An agent that has just started has not read its disk, so its settings are not known. A task that
/// it began now would note the wrong ones, and the node would seem to need a restart.
fn awaits_settings(runner: EnrolledNode, task: &TaskRecord) -> bool {
    let notes_settings = matches!(
        task.intent,
        Intent::Found(_) | Intent::Join { .. } | Intent::Restore { .. } | Intent::Restart { .. }
    );
    notes_settings && runner.membership() == Membership::Unknown && !runner.is_running_a_task()
}

/// Nothing follows from a task that is still running, or that is no job of this node's.
pub(crate) fn on_report(
    cx: &Context,
    runner: EnrolledNode,
    id: &str,
    state: &TaskState,
    now: Time,
) -> Vec<Action> {
    let Some(outcome) = state.outcome() else {
        return Vec::new();
    };
    let result = outcome.map_err(|failure| {
        printable(&failure.detail)
            .chars()
            .take(MAX_DETAIL_CHARS)
            .collect()
    });
    let mut jobs = cx.jobs.run_by(runner.name, cx.view().observer.as_ref());
    let Some((owner, job)) = jobs.find(|(_, job)| job.id == id) else {
        return Vec::new();
    };
    match (owner, &job.work) {
        (Owner::Node(_), Work::Intent { intent, .. }) => {
            node::on_result(cx, runner, intent, result.map(drop), now)
        }
        (Owner::Cluster, Work::Intent { intent, .. }) => {
            cluster::on_result(cx, runner.name, intent, result.map(drop), now)
        }
        (Owner::Addons, Work::Addon { name, digest }) => {
            addons::on_result(cx, name, *digest, result.map(drop), now)
        }
        (Owner::Drain(node), _) => steps::on_drain_result(cx, node, result.map(drop), now),
        (Owner::Kubeconfig(_), _) => {
            let file = result.map(|outputs| outputs.last_file().cloned().unwrap_or_default());
            kubeconfig::on_result(cx, runner.name, job, file)
        }
        (Owner::Snapshot, Work::Snapshot(attempt)) => {
            saving::on_result(cx, attempt, result.map(drop), now)
        }
        (Owner::Node(_) | Owner::Cluster | Owner::Addons | Owner::Snapshot, _) => Vec::new(),
    }
}

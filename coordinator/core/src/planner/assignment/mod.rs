//! One node's assignment, as a function of the context: its plan, its probes and its tasks.

pub(super) mod address;
pub(crate) mod corrections;
pub(crate) mod draft;
pub(crate) mod drift;
mod holding;
mod host;
mod inspecting;
mod probes;
pub(super) mod sharing;
pub(super) mod stamps;
pub(crate) mod target;

use std::net::IpAddr;

use muster_proto::v1::{Assignment, Impact, Plan, Step};
use muster_proto::{Digest, NodeName};
use prost::Message;

pub(crate) use holding::is_running;

use super::context::{Context, EnrolledNode};
use super::fleet::Planned;
use super::operations::{requests, versions};
use super::{agent_upgrade, jobs, local_balancer};
use crate::distro::checks::Findings;
use crate::model::{Reason, RolloutStage};
use crate::render::step;

/// The file on each node that holds a [`crate::model::Running`].
pub(super) const RUNNING_FILE: &str = "/var/lib/muster-agent/running.json";
pub(super) const RUNNING_PROBE: &str = "running";

/// Is shown a node's draft on the way to its assignment.
pub(crate) type Inspect<'a> = &'a mut dyn FnMut(&NodeName, &draft::Draft);

/// Returns `None` until the node has reported its facts. `inspect` sees the steps before any is held.
pub(super) fn build(
    cx: &Context,
    node: EnrolledNode,
    address: Result<IpAddr, Reason>,
    inspect: Inspect,
) -> Option<(Assignment, Planned)> {
    let mut draft = draft::make(cx, node, address, corrections::revision_of(cx, node))?;
    inspect(node.name, &draft);
    let journal = &node.report()?.journal;
    let rebooting = match requests::step::reboot_cause(cx, node) {
        Some(cause) => vec![cause.to_owned()],
        None => names_with_impact(&draft.steps, Impact::Reboot),
    };
    let rewritten = drift::rewritten_by_distro(cx.spec(), node.pool, &draft);

    let is_released = cx.jobs.of_node(node.name).is_none()
        && cx.operations.stage_of(node.name) == Some(&RolloutStage::Released)
        && versions::check_may_get_spec(cx, node).is_ok();
    let must_hold = is_running(cx, node) && !is_released;
    let held = if must_hold {
        holding::to_hold(&draft.steps, journal)
    } else {
        Vec::new()
    };
    let of_distro = draft.steps.get(draft.of_distro).unwrap_or_default();
    let settings = holding::released_settings(of_distro, &held, journal);
    let mut decisive = names_with_impact(&draft.steps, Impact::Restart);
    let harmless = of_distro
        .iter()
        .filter(|step| step.impact() < Impact::Restart);
    decisive.extend(harmless.map(|step| step.name.clone()));
    if must_hold {
        holding::hold(&mut draft.steps, &held);
    }

    // A node that someone else has started is taken to run with what it has, until that changes.
    let runs_other_settings = match &node.record.running {
        Some(running) => running.settings != Some(settings),
        None => is_released,
    };
    let needs_restart = runs_other_settings
        && draft.obstacle.is_none()
        && cx.lifecycle().is_some()
        && node.has_joined();

    stamps::add_to(cx, &mut draft.steps);
    let is_copied = |files| sharing::copy_into(&mut draft.steps, files, node);
    let shares_files = draft.files.as_ref().map(is_copied) == Some(false);
    let coordinators: Vec<_> = cx
        .spec()
        .coordinators
        .iter()
        .map(ToString::to_string)
        .collect();
    let plan = seal(draft.steps, node, &coordinators, &draft.findings);
    let digest = plan.digest.clone();
    let tasks = jobs::tasks::of(cx, node, settings);
    let mut assignment = Assignment {
        plan: Some(plan),
        probes: draft.probes,
        tasks,
        coordinators,
    };
    let lacking = agent_upgrade::add_to(cx, node, &mut assignment);
    let planned = Planned {
        digest,
        sent: Some(digest_of(&assignment)),
        obstacle: lacking.map(Reason::AgentTooOld).or(draft.obstacle),
        is_plan_withheld: assignment.plan.is_none(),
        files: draft.files,
        shares_files: shares_files && assignment.plan.is_some(),
        remark: draft.remark,
        is_partial: draft.is_partial,
        findings: draft.findings,
        held,
        decisive,
        rebooting,
        rewritten,
        needs_restart,
        following: local_balancer::following(cx, node),
    };
    Some((assignment, planned))
}

fn names_with_impact(steps: &[Step], least: Impact) -> Vec<String> {
    steps
        .iter()
        .filter(|step| step.impact() >= least)
        .map(|step| step.name.clone())
        .collect()
}

/// Gives a plan its digest. An agent goes through the plan again whenever that changes.
fn seal(
    steps: Vec<Step>,
    node: EnrolledNode,
    coordinators: &[String],
    findings: &Findings,
) -> Plan {
    let mut plan = step::seal(steps, node.record.retried.0);
    if !coordinators.is_empty() {
        // An agent saves them before it looks at the plan, so it is done only once it has them.
        plan.digest = Digest::of(plan.digest + &coordinators.join(",")).short();
    }
    if findings.after_plan().is_some() {
        // When the last such finding goes, the plan counts as new, and the agent at once tries
        // again a step that the finding made fail.
        plan.digest = Digest::of(plan.digest + "held by a check").short();
    }
    plan
}

/// The plan's own digest stands for its steps, which can be large.
fn digest_of(
    Assignment {
        plan,
        probes,
        tasks,
        coordinators,
    }: &Assignment,
) -> Digest {
    let mut bytes: Vec<u8> = plan.iter().flat_map(|plan| plan.digest.bytes()).collect();
    bytes.extend(probes.len().to_le_bytes());
    bytes.extend(tasks.len().to_le_bytes());
    for probe in probes {
        bytes.extend(probe.encode_length_delimited_to_vec());
    }
    for task in tasks {
        bytes.extend(task.encode_length_delimited_to_vec());
    }
    bytes.extend(coordinators.join(",").bytes());
    Digest::of(bytes)
}

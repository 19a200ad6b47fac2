//! Puts together all the steps and probes that a node's pool and the spec ask for, in their order.

use std::net::IpAddr;
use std::ops::Range;

use muster_proto::v1::step::Action;
use muster_proto::v1::{Facts, Probe, Report, Step};

use super::host::{self, Part};
use super::{corrections, inspecting, is_running, probes, target};
use crate::distro::checks::Findings;
use crate::distro::{pod_network, prepare};
use crate::model::{Membership, Reason, Revision, RolloutStage};
use crate::planner::admission::{adoption, revocations};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::operations::requests;
use crate::planner::{
    balancer, diagnosis, fabric_tests, floating, hardware, local_balancer, restoration,
};
use crate::render::file_set::FileSet;
use crate::render::templates::Scope;
use crate::render::{fabric, haproxy, keepalived, step};
use crate::spec::Role;

/// An assignment in the making. A part that cannot be made yet is left out, which leaves what the
/// node has as it is, and the first reason is kept.
#[derive(Default)]
pub(crate) struct Draft {
    pub steps: Vec<Step>,
    /// The steps for `host.files`, if `steps` has the marker that stands for them.
    pub files: Option<FileSet>,
    pub probes: Vec<Probe>,
    pub address: Option<IpAddr>,
    pub obstacle: Option<Reason>,
    pub remark: Option<Reason>,
    /// Where the distro's own steps are.
    pub of_distro: Range<usize>,
    /// More steps follow once these have run.
    pub is_partial: bool,
    pub findings: Findings,
}

impl Draft {
    fn add(&mut self, part: Part) {
        match part {
            Ok(steps) => self.steps.extend(steps),
            Err(reason) => self.obstruct(reason),
        }
    }

    /// Stops at the first part that cannot be made. Returns whether all were added.
    fn add_in_order(&mut self, parts: Vec<Part>) -> bool {
        for part in parts {
            let is_made = part.is_ok();
            self.add(part);
            if !is_made {
                return false;
            }
        }
        true
    }

    fn obstruct(&mut self, reason: Reason) {
        self.obstacle.get_or_insert(reason);
    }
}

/// All that the node would get if nothing were held from it.
pub(crate) fn of_target(cx: &Context, node: EnrolledNode) -> Draft {
    at_revision(cx, node, corrections::revision_of(cx, node))
}

pub(super) fn at_revision(cx: &Context, node: EnrolledNode, revision: Revision) -> Draft {
    let address = node.record.address.ok_or(Reason::NoAddress);
    make(cx, node, address, revision).unwrap_or_default()
}

pub(super) fn make(
    cx: &Context,
    node: EnrolledNode,
    address: Result<IpAddr, Reason>,
    revision: Revision,
) -> Option<Draft> {
    let report = node.report()?;
    let facts = node.facts()?;
    let scope = Scope {
        revision,
        ..target::scope(cx, node, facts, address.clone())
    };
    let mut draft = Draft {
        address: address.clone().ok(),
        obstacle: address.clone().err(),
        ..Draft::default()
    };
    // A step that fails must not keep a node from the reboot that may mend it.
    let requested = requests::step::plan_steps(cx, node);
    draft.steps.extend(requested.first);
    if revision > Revision::FIRST {
        draft.steps.push(corrections::revision_step(revision));
    }
    if node.pool.is_server() {
        draft.probes.push(revocations::probe());
        draft.steps.extend(revocations::step(cx, node));
    }

    let host = host::parts(cx, node, report, &scope);
    // Until its disk is read, nobody knows whether a step would disrupt a running node.
    let host_is_whole = node.membership() != Membership::Unknown
        && draft.add_in_order(host.before_kubernetes)
        && add_preparation(&mut draft, cx, node, &scope, report);
    let host_steps = draft.steps.len();
    let is_prepared = host_is_whole && prepare::is_done(&draft.steps, &report.journal);
    if let Ok(address) = address
        && let Some(inspection) = inspecting::inspect(cx, node, &scope, address, is_prepared)
    {
        draft.probes.extend(inspection.probes);
        draft.findings = inspection.findings;
    }

    add_hardware(&mut draft, cx, node, facts, revision);
    draft.probes.extend(hardware::probes(cx, node));
    draft.probes.extend(fabric_tests::work_probe(cx, node));
    add_balancer(&mut draft, cx, node, &address, revision);
    if node.pool.is_in_cluster() && cx.spec().has_kubernetes() {
        draft.probes.extend(probes::of_cluster(cx, node));
        add_distro(&mut draft, cx, node, &scope, report, address);
    }
    draft.probes.extend(probes::of_own_api(cx, node));
    draft.probes.extend(diagnosis::probes::of(cx, node));

    if !host_is_whole {
        draft.steps.truncate(host_steps);
    } else if draft.obstacle.is_none() {
        draft.add_in_order(host.after_kubernetes);
    }
    draft.steps.extend(requested.last);
    if draft.steps.iter().all(corrections::is_revision_step) {
        draft.steps.clear();
    }
    draft.obstacle = draft
        .obstacle
        .map(|obstacle| adoption::explain(cx, obstacle));
    if revocations::may_have_been_removed(cx, node) {
        draft.steps.clear();
        draft.obstacle = Some(Reason::Unvouched);
    }
    // Its plan would enable the services that must stay stopped.
    if restoration::is_superseded(cx, node) {
        draft.steps.clear();
        draft.obstacle = Some(Reason::Superseded(node.name.clone()));
    }
    if draft.steps.iter().any(FileSet::is_marker) {
        draft.files = host.files;
    }
    step::fingerprint(&mut draft.steps);
    Some(draft)
}

/// Adds the steps of `kubernetes.prepare`. Returns whether the steps that follow may run.
fn add_preparation(
    draft: &mut Draft,
    cx: &Context,
    node: EnrolledNode,
    scope: &Scope,
    report: &Report,
) -> bool {
    let preparation = match prepare::machine(target::place(cx, node), scope, &report.journal) {
        Ok(preparation) => preparation,
        Err(reason) => {
            draft.obstruct(reason);
            return false;
        }
    };
    draft.steps.extend(preparation.steps);
    draft.probes.extend(preparation.probes);
    if let Some(reason) = preparation.obstacle {
        draft.obstruct(reason);
        return false;
    }
    if !is_running(cx, node) {
        draft.is_partial = preparation.is_partial;
        return !preparation.is_partial;
    }
    // A running node works without the rest. It must have that before it restarts, though.
    let is_about_to_restart = cx.operations.stage_of(node.name) == Some(&RolloutStage::Released);
    draft.is_partial = preparation.is_partial && is_about_to_restart;
    true
}

/// A node that falls short does not join. One that has joined is left alone.
fn add_hardware(
    draft: &mut Draft,
    cx: &Context,
    node: EnrolledNode,
    facts: &Facts,
    revision: Revision,
) {
    let hardware = hardware::fitness::inspect(node.pool, facts, revision);
    draft.steps.extend(hardware.steps);
    if let Some(wanted) = &hardware.fabric {
        let may_run =
            |step: &Step| !node.has_joined() || !matches!(step.action, Some(Action::Wait(_)));
        let topology = fabric::topology(wanted, cx.config.inputs());
        draft.add(topology.map(|step| step.into_iter().filter(may_run).collect()));
    }
    match hardware.shortfall {
        Some(shortfall) if node.has_joined() => draft.remark = Some(Reason::Degraded(shortfall)),
        Some(shortfall) => draft.obstruct(Reason::Unfit(shortfall)),
        None => {}
    }
}

/// Adds a load balancer's HAProxy and keepalived, or another node's own balancer.
fn add_balancer(
    draft: &mut Draft,
    cx: &Context,
    node: EnrolledNode,
    address: &Result<IpAddr, Reason>,
    revision: Revision,
) {
    if local_balancer::concerns(cx, node) {
        draft.probes.push(haproxy::probe());
        draft.add(local_balancer::steps(cx, node));
    }
    if !node.pool.has(Role::LoadBalancer) {
        return;
    }
    draft.probes.push(haproxy::probe());
    if floating::concerns(cx, node) {
        draft.probes.extend(keepalived::probes(cx.view().pace));
    }
    // Without an address, the draft has its obstacle already.
    if let Ok(own) = *address {
        draft.add_in_order(vec![
            balancer::steps(cx, node, own, revision),
            floating::steps(cx, node, own),
        ]);
    }
}

fn add_distro(
    draft: &mut Draft,
    cx: &Context,
    node: EnrolledNode,
    scope: &Scope,
    report: &Report,
    address: Result<IpAddr, Reason>,
) {
    let install = match &node.observed().membership {
        Ok(Membership::Unknown) => Err(Reason::Inspecting),
        Err(error) => Err(Reason::Unreadable(error.clone())),
        Ok(_) => cx
            .config
            .distro()
            .install(target::place(cx, node), scope, &report.journal),
    };
    let settings = address.and_then(|_| distro_settings(cx, node, scope.revision));
    let first = draft.steps.len();
    draft.add_in_order(vec![install, settings]);
    draft.of_distro = first..draft.steps.len();
}

fn distro_settings(cx: &Context, node: EnrolledNode, revision: Revision) -> Part {
    let mut target = target::of(cx, node)?;
    target.scope.revision = revision;
    let follows_node_cidrs = if is_running(cx, node) {
        node.journal_has(pod_network::STEP)
    } else {
        cx.view().pods_follow_node_cidrs && revision >= Revision::SECOND
    };
    let mut steps = cx.config.distro().prepare(&target)?;
    steps.extend(pod_network::step(
        &target,
        follows_node_cidrs || cx.spec().kubernetes.prepare,
    ));
    Ok(steps)
}

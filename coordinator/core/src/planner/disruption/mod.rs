//! The one answer to "may this node be disturbed now?". Every operation asks here, so that together
//! they never take more from the cluster than it can spare.

pub(crate) mod balancers;
pub(crate) mod budget;
pub(crate) mod renewal;

use muster_proto::Host;
use muster_proto::v1::Phase;

use super::context::{Context, EnrolledNode};
use super::membership::{cleanups, etcd};
use super::operations::{rollout, versions};
use super::restoration;
use super::snapshots::needs;
use super::standing::{self, Standing};
use crate::model::{Operation, Reason, Time};
use crate::spec::Role;

#[derive(Clone, Copy)]
pub(crate) enum Disruption {
    /// The node is drained for the rollout.
    BeginChange,
    /// The drained node is given the steps that were held from it.
    ReleaseChanges,
    /// The node's Kubernetes is restarted with its new settings.
    Restart,
    /// The programs that use the node's certificates are restarted with new ones. Its pods stay.
    Renew,
    /// The node is drained for what an operator has asked of it.
    Requested(Operation),
    /// The node is drained, and may be rebooted, for a hardware fault.
    Repair,
    /// The node leaves the cluster, for a removal or a reset.
    Leave,
}

pub(crate) fn check(
    cx: &Context,
    node: EnrolledNode,
    disruption: Disruption,
    now: Time,
) -> Result<(), Reason> {
    restoration::check_none_under_way(cx)?;
    // A node whose new agent never came up must still be able to leave.
    if cx.agent_upgrade.is_under_way_on(node.name) && !matches!(disruption, Disruption::Leave) {
        return Err(Reason::AgentUpgrading);
    }
    match disruption {
        Disruption::BeginChange => check_begin(cx, node, now),
        Disruption::ReleaseChanges => check_release(cx, node, now),
        Disruption::Restart => check_restart(cx, node, now),
        Disruption::Renew => renewal::check(cx, node, now),
        Disruption::Requested(operation) => check_request(cx, node, operation, now),
        Disruption::Repair => check_repair(cx, node, now),
        Disruption::Leave => check_leave(cx, node, now),
    }
}

/// Servers and load balancers go one at a time, and then workers within their pool's limit.
fn check_begin(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Reason> {
    if node.pool.rollout.paused {
        return Err(Reason::Paused(node.record.pool.clone()));
    }
    check_nobody_has_failed(cx, now)?;

    let others = || cx.infrastructure().filter(|other| other.name != node.name);
    let goes_first = |other: &EnrolledNode| {
        rollout::awaits_step(cx, *other)
            && !other.pool.rollout.paused
            && rollout::rank(other.pool) < rollout::rank(node.pool)
    };
    let in_step = others().find(|other| cx.operations.has_step(other.name));
    if let Some(ahead) = in_step.or_else(|| others().find(goes_first)) {
        return Err(Reason::AfterTurnOf(ahead.name.clone()));
    }

    versions::check_may_get_spec(cx, node)?;
    if node.pool.is_server() {
        check_no_other_server_in_maintenance(cx, node)?;
        etcd::check_restart(cx, node, now)?;
        needs::check_upgrade(cx, node, now)?;
    }
    balancers::check_change(cx, node)?;
    budget::check(cx, node)
}

/// The limits are a rollout's. A node that is being drained for maintenance may well be one of
/// several that are down, and a failure elsewhere is no reason to keep it at work.
fn check_request(
    cx: &Context,
    node: EnrolledNode,
    operation: Operation,
    now: Time,
) -> Result<(), Reason> {
    if operation != Operation::Drain {
        if node.pool.rollout.paused {
            return Err(Reason::Paused(node.record.pool.clone()));
        }
        check_nobody_has_failed(cx, now)?;
    }
    let mut others = cx.infrastructure().filter(|other| other.name != node.name);
    if let Some(ahead) = others.find(|other| cx.operations.has_step(other.name)) {
        return Err(Reason::AfterTurnOf(ahead.name.clone()));
    }
    check_servers_can_spare(cx, node, now)?;
    balancers::check_change(cx, node)?;
    if operation == Operation::Drain && !node.pool.is_infrastructure() {
        budget::check_steps(cx, node)
    } else {
        budget::check(cx, node)
    }
}

/// The limit for workers is their pool's `health.max-out`, which was applied when they were marked.
fn check_repair(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Reason> {
    if node.pool.rollout.paused {
        return Err(Reason::Paused(node.record.pool.clone()));
    }
    if node.pool.is_infrastructure() {
        check_request(cx, node, Operation::Reboot, now)?;
    }
    Ok(())
}

/// Whether the other servers keep the cluster going without this node. One that is in maintenance
/// may be switched off at any moment, however healthy it is now.
pub(crate) fn check_servers_can_spare(
    cx: &Context,
    node: EnrolledNode,
    now: Time,
) -> Result<(), Reason> {
    if !node.pool.is_server() || !cx.has_cluster_data(node) || cx.lifecycle().is_none() {
        return Ok(());
    }
    check_no_other_server_in_maintenance(cx, node)?;
    etcd::check_restart(cx, node, now)
}

fn check_no_other_server_in_maintenance(cx: &Context, node: EnrolledNode) -> Result<(), Reason> {
    let mut others = cx.servers().filter(|other| other.name != node.name);
    match others.find(|other| cx.operations.is_in_maintenance(other.name)) {
        Some(other) => Err(Reason::OtherInMaintenance(other.name.clone())),
        None => Ok(()),
    }
}

fn check_release(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Reason> {
    check_nobody_has_failed(cx, now)?;
    versions::check_may_get_spec(cx, node)?;
    if node.pool.is_server() {
        etcd::check_restart(cx, node, now)?;
        // A later spec may have turned this step into an upgrade.
        return needs::check_upgrade(cx, node, now);
    }
    // A later spec has put a server ahead, whose restart may yet fail.
    match cx
        .servers()
        .find(|server| cx.operations.is_changing(server.name))
    {
        Some(server) => Err(Reason::AfterTurnOf(server.name.clone())),
        None => Ok(()),
    }
}

fn check_restart(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Reason> {
    versions::check_may_get_spec(cx, node)?;
    // A server whose last restart failed costs nothing more, and this one may be its cure.
    let has_failed_restart = node
        .record
        .running
        .as_ref()
        .is_some_and(|it| it.settings.is_none());
    if node.pool.is_server() && !has_failed_restart {
        etcd::check_restart(cx, node, now)?;
    }
    Ok(())
}

fn check_leave(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Reason> {
    if !node.pool.is_server() {
        return balancers::check_leave(cx, node);
    }
    let others = || cx.servers().filter(|other| other.name != node.name);
    for role in [Role::Etcd, Role::ControlPlane] {
        let has_successor = others().any(|other| other.pool.has(role) && cx.is_member(other));
        if node.pool.has(role) && !has_successor {
            return Err(Reason::LastOfRole(role));
        }
    }
    if node.record.address.map(Host::Ip) == cx.view().endpoint {
        return Err(Reason::IsEndpoint);
    }
    check_no_other_server_in_maintenance(cx, node)?;
    if let Some(busy) = others().find(|other| cx.operations.has_step(other.name)) {
        return Err(Reason::AnotherServerFirst(busy.name.clone()));
    }
    if node.pool.has(Role::Etcd) {
        etcd::check_removal(cx, node.name, &cleanups::of_node(node), now)?;
    }
    Ok(())
}

/// The first failure halts the rollout.
fn check_nobody_has_failed(cx: &Context, now: Time) -> Result<(), Reason> {
    match cx.disrupted().find(|node| has_failed(cx, *node, now)) {
        Some(node) => Err(Reason::RolloutHalted(node.name.clone())),
        None => Ok(()),
    }
}

/// Only a node that has been given its changes, or restarted, can fail by its step.
pub(crate) fn has_failed(cx: &Context, node: EnrolledNode, now: Time) -> bool {
    cx.operations.is_changing(node.name)
        && matches!(standing::of(cx, node, now), Standing::Halted(halt) if halt.phase == Phase::Failed)
}

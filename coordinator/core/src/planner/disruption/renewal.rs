//! Whether a node can be spared while its certificates are renewed.

use std::time::Duration;

use muster_proto::NodeName;

use super::budget::{self, DownNodes};
use crate::model::{CertificateKind, CertificateTrouble, Reason, Time};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::membership::etcd;
use crate::planner::observed::{Check, health};
use crate::planner::standing::readiness;
use crate::render::probe;
use crate::spec::Role;

/// Workers that have lapsed cost their pool nothing. This limit only spares the servers.
const MOST_LAPSED_WORKERS: usize = 50;
/// A worker that is down this soon after its renewal may be down because of it.
const BLAMED_FOR: Duration = Duration::from_secs(24 * 60 * 60);

fn after(other: &NodeName) -> Reason {
    CertificateTrouble::After(other.clone()).into()
}

pub(super) fn check(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Reason> {
    check_cas(cx, now)?;
    check_node(cx, node, now)?;
    match (node.pool.is_server(), has_lapsed(cx, node, now)) {
        // These go together, since none finds a quorum while the others' certificates are expired.
        (true, true) => Ok(()),
        (true, false) => check_server(cx, node, now),
        (false, true) => check_lapsed_worker(cx, node, now),
        (false, false) => check_worker(cx, node, now),
    }
}

/// Nothing that an expired CA has signed is accepted.
pub(crate) fn check_cas(cx: &Context, now: Time) -> Result<(), Reason> {
    let of_server = |server: EnrolledNode| {
        let certificates = server.observed().certificates.as_ref()?;
        certificates.first_to_end(CertificateKind::Ca)
    };
    let members = cx.servers().filter(|server| cx.is_member(*server));
    match members.filter_map(of_server).find(|ca| ca.ends <= now) {
        Some(ca) => Err(CertificateTrouble::CaExpired(ca).into()),
        None => Ok(()),
    }
}

/// What holds up this node and no other.
fn check_node(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Reason> {
    let planned = node.planned().filter(|planned| planned.sent.is_some());
    let planned = planned.ok_or(Reason::Inspecting)?;
    if let Some(obstacle) = &planned.obstacle {
        return Err(obstacle.clone());
    }
    if let Some(halt) = readiness::own_task(cx, node) {
        return Err(halt.reason);
    }
    // A restart would put settings to work that the node has on its disk and does not run with.
    if planned.needs_restart && !has_lapsed(cx, node, now) {
        return Err(Reason::Held("its running Kubernetes".to_owned()));
    }
    Ok(())
}

/// Whether the answer for this node is the same as for any other working node of its pool.
pub(crate) fn waits_like_its_pool(cx: &Context, node: EnrolledNode, now: Time) -> bool {
    !node.pool.is_server() && !has_lapsed(cx, node, now) && check_node(cx, node, now).is_ok()
}

/// Whether the node has stopped working for lack of certificates, so that its renewal costs nothing.
/// A date is not enough for that, since the coordinator's clock may be wrong.
pub(crate) fn has_lapsed(cx: &Context, node: EnrolledNode, now: Time) -> bool {
    let Some(certificates) = &node.observed().certificates else {
        return false;
    };
    let has_expired = certificates.expired(now).is_some();
    if !has_expired && !certificates.has_unfinished_renewal {
        return false;
    }
    if !node.pool.is_server() {
        return budget::is_unready(cx, node.name, now);
    }
    let server = node.observed().server();
    let is_down = if node.pool.has(Role::Etcd) {
        // An etcd that has raised an alarm is unhealthy for another reason, and still serves reads.
        server.has_asked_etcd && !server.etcd_is_healthy && server.etcd_alarm.is_none()
    } else {
        lacks_api(node)
    };
    // etcd keeps the connections that it has, so it can look healthy long after the expiry.
    is_down || (has_expired && is_api_lost(cx, now))
}

fn lacks_api(server: EnrolledNode) -> bool {
    server.probes().0.contains_key(probe::API) && !server.observed().serves_api
}

/// Whether no server has listed the Nodes for a while, and at least one is known to be unable to.
fn is_api_lost(cx: &Context, now: Time) -> bool {
    let cannot_list = |server: EnrolledNode| {
        lacks_api(server) || matches!(server.observed().server().listing, Check::Failed(_))
    };
    !cx.has_just_started(now)
        && cx.node_list.fresh(now).is_none()
        && cx.with_role(Role::ControlPlane).any(cannot_list)
}

fn check_not_paused(node: EnrolledNode) -> Result<(), Reason> {
    if node.pool.rollout.paused {
        return Err(Reason::Paused(node.record.pool.clone()));
    }
    Ok(())
}

fn check_server(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Reason> {
    check_not_paused(node)?;
    let others = || cx.infrastructure().filter(|other| other.name != node.name);
    // A task without a step is a join, or a renewal that a lost store has begun.
    let is_busy = |other: &EnrolledNode| {
        cx.operations.has_step(other.name) || readiness::own_task(cx, *other).is_some()
    };
    if let Some(busy) = others().find(is_busy) {
        return Err(after(busy.name));
    }
    if cx.lifecycle().is_some_and(|it| it.renewal_restarts_etcd()) {
        etcd::check_restart(cx, node, now)?;
    }

    // The last API that serves is taken down only if the cluster has no other.
    let other_apis = || {
        others().filter(|other| other.pool.has(Role::ControlPlane) && cx.has_cluster_data(*other))
    };
    let serves = |server: EnrolledNode| cx.is_member(server) && server.observed().serves_api;
    match other_apis().next() {
        Some(other) if serves(node) && !other_apis().any(serves) => Err(health::api_down(other)),
        _ => Ok(()),
    }
}

/// A worker gets its certificates from the servers.
fn check_api(cx: &Context, now: Time) -> Result<(), Reason> {
    if !cx.config.is_workers_only() {
        health::listed_nodes(cx, now)?;
    }
    Ok(())
}

fn check_lapsed_worker(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Reason> {
    check_api(cx, now)?;
    let in_steps = cx.operations.nodes_in_steps();
    let mut others = in_steps.filter(|other| *other != node.name);
    match others.nth(MOST_LAPSED_WORKERS - 1) {
        Some(other) => Err(after(other)),
        None => Ok(()),
    }
}

/// A renewal evicts no pod, so a dead machine does not count against `max-unavailable`. It would
/// otherwise keep its whole pool waiting until the certificates expire.
fn check_worker(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Reason> {
    check_not_paused(node)?;
    check_api(cx, now)?;
    let pool = &node.record.pool;
    let in_steps = cx.disrupted().filter(|other| other.record.pool == *pool);
    let harmed = cx.renewals.harmed_in(pool).iter();
    let mut others = harmed
        .chain(in_steps.map(|other| other.name))
        .filter(|other| *other != node.name);
    let limit = budget::max_unavailable(cx, pool) as usize;
    match others.nth(limit.saturating_sub(1)) {
        Some(other) => Err(after(other)),
        None => Ok(()),
    }
}

/// The workers that are down, and were renewed not long ago.
pub(crate) fn find_harmed(cx: &Context, now: Time) -> DownNodes {
    let was_renewed = |name: &NodeName| {
        let node = cx.fleet.get(name);
        let last = node.and_then(|node| node.record.renewal.last.as_ref());
        last.is_some_and(|last| last.at.is_within(BLAMED_FOR, now))
    };
    let mut down = budget::find_down_nodes(cx, now);
    for names in down.values_mut() {
        names.retain(was_renewed);
    }
    down
}

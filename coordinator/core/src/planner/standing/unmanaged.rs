//! The standing of a node that muster does not itself take into a cluster: a load balancer, a node
//! without a role, or any node of a spec that starts no Kubernetes.

use muster_proto::Host;
use muster_proto::v1::Phase;

use super::{Halt, goal, readiness};
use crate::model::Reason;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::floating;
use crate::planner::observed::health;
use crate::render::probe;
use crate::spec::Role;

pub(super) fn check(cx: &Context, node: EnrolledNode) -> Result<(), Halt> {
    if node.pool.has(Role::Etcd)
        && let Some(unfounded) = &cx.view().unfounded
    {
        return Err(unfounded.clone().into());
    }
    let is_started = cx.spec().kubernetes.start;
    let configured = |reason| Err(Halt::new(Phase::Configured, reason));
    if !is_started && cx.formation.is_founder(node.name) {
        configured(Reason::StartFirst)
    } else if !is_started && node.pool.is_in_cluster() && cx.spec().has_kubernetes() {
        configured(Reason::NotStarted)
    } else if goal(cx, node.pool) == Phase::Configured {
        configured(Reason::NothingAsked)
    } else if node.is_sandboxed() {
        Err(readiness::sandboxed(node))
    } else {
        Ok(check_balancer(cx, node)?)
    }
}

/// A load balancer is ready when the API answers through it, at the cluster's endpoint.
pub(super) fn check_balancer(cx: &Context, balancer: EnrolledNode) -> Result<(), Reason> {
    if cx.spec().endpoint_role().is_some()
        && let Some(endpoint) = &cx.view().endpoint
        && balancer.record.address.map(Host::Ip).as_ref() != Some(endpoint)
    {
        return Err(Reason::EndpointMoved(endpoint.to_string()));
    }
    health::check_quorum(cx)?;
    if balancer.observed().serves_api {
        floating::check(cx, balancer)
    } else {
        Err(Reason::NoBackend(balancer.probes().complaint(probe::API)))
    }
}

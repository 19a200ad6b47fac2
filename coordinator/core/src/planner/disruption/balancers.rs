//! What load balancers that share a floating address can spare. The last one that serves is never
//! disturbed, and none is disturbed while it holds the address.

use crate::model::Reason;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::floating;
use crate::spec::Role;

/// Whether the cluster may depend on this node for its floating address.
fn may_serve(cx: &Context, node: EnrolledNode) -> bool {
    cx.spec().endpoint.floating.is_some()
        && node.pool.has(Role::LoadBalancer)
        && floating::has_keepalived(node)
        && !floating::is_known_not_to_serve(node)
}

/// A spec with a single load balancer accepts that the API is down while that one restarts.
fn is_meant_to_be_alone(cx: &Context) -> bool {
    cx.spec().expected(Role::LoadBalancer) <= 1 && cx.with_role(Role::LoadBalancer).count() <= 1
}

fn check_another_serves(cx: &Context, node: EnrolledNode) -> Result<(), Reason> {
    let mut serving = cx.view().floating.serving.iter();
    // The view is older than a step that has only just begun.
    if serving.any(|other| other != node.name && !cx.operations.has_step(other)) {
        Ok(())
    } else {
        Err(Reason::LastBalancer)
    }
}

pub(super) fn check_change(cx: &Context, node: EnrolledNode) -> Result<(), Reason> {
    if !may_serve(cx, node) || is_meant_to_be_alone(cx) {
        return Ok(());
    }
    check_another_serves(cx, node)
}

pub(super) fn check_leave(cx: &Context, node: EnrolledNode) -> Result<(), Reason> {
    if !may_serve(cx, node) {
        return Ok(());
    }
    let is_busy =
        |other: &EnrolledNode| other.name != node.name && cx.operations.has_step(other.name);
    if let Some(busy) = cx.with_role(Role::LoadBalancer).find(is_busy) {
        return Err(Reason::AnotherBalancerFirst(busy.name.clone()));
    }
    check_another_serves(cx, node)
}

/// Asked last, before a node that has a rollout step is changed or stopped.
pub(crate) fn check_handed_over(cx: &Context, node: EnrolledNode) -> Result<(), Reason> {
    if !may_serve(cx, node) || is_meant_to_be_alone(cx) {
        return Ok(());
    }
    check_another_serves(cx, node)?;
    let shares_another_address = node
        .observed()
        .sharing
        .present()
        .is_some_and(|it| Some(it.floating) != cx.spec().endpoint.floating);
    let holders = &cx.view().floating.holders;
    let is_elsewhere = !holders.is_empty() && !holders.contains(node.name);
    if is_elsewhere || shares_another_address {
        Ok(())
    } else {
        Err(Reason::HandingOver(node.name.clone()))
    }
}

/// Whether a load balancer that is not connected may be the one that holds the address.
pub(crate) fn may_hold_address(cx: &Context, node: EnrolledNode) -> bool {
    cx.spec().endpoint.floating.is_some()
        && node.pool.has(Role::LoadBalancer)
        && cx.view().floating.holders.is_empty()
}

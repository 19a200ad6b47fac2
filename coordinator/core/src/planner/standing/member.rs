//! The standing of a node that is in the cluster.

use super::{Halt, Move, Standing, unmanaged};
use crate::distro::api;
use crate::model::{Cordon, Intent, Kubelet, Reason, Time};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::observed::health;
use crate::planner::{hardware, jobs, restoration};
use crate::spec::Role;

pub(super) fn standing(cx: &Context, node: EnrolledNode, now: Time) -> Result<Standing, Halt> {
    health::check_quorum(cx)?;
    match health::check_writes_on(cx, node) {
        // Its drain may have evicted a webhook, which cannot return before it is uncordoned.
        Err(Reason::WritesFail { .. }) if cx.node_list.cordon_of(node.name) == Cordon::Musters => {}
        outcome => outcome?,
    }
    if node.pool.has(Role::Etcd) && !health::etcd_is_healthy(cx, node, now) {
        return Err(health::etcd_down(node).into());
    }
    if node.pool.has(Role::ControlPlane) && !node.observed().serves_api {
        return Err(health::api_down(node).into());
    }

    let listed = health::listed_nodes(cx, now)?.get(node.name);
    if restoration::must_reconnect(cx, node) {
        jobs::node::check_retry(cx, node.name, now)?;
        return Ok(Standing::Due(Move::Run(Intent::Reconnect {
            epoch: cx.formation.epoch(),
            registered: listed.is_some(),
        })));
    }
    let listed = listed.ok_or(Reason::NotRegistered)?;
    // During a rollout step only the kubelet's word counts.
    if !cx.operations.has_step(node.name) {
        let marks = hardware::marks::of(cx, node);
        if marks != node.record.marks || !api::still_has(listed, &marks, node.pool) {
            return Ok(Standing::Due(Move::Label));
        }
        if listed.cordon == Cordon::Musters && !hardware::response::keeps_cordon(cx, node) {
            return Ok(Standing::Due(Move::Uncordon));
        }
    }
    check_kubelet(cx, node, &listed.kubelet)?;
    Ok(Standing::Ready)
}

pub(super) fn check_kubelet(
    cx: &Context,
    node: EnrolledNode,
    kubelet: &Kubelet,
) -> Result<(), Reason> {
    match kubelet {
        Kubelet::Ready if node.pool.has(Role::LoadBalancer) => unmanaged::check_balancer(cx, node),
        Kubelet::Ready => Ok(()),
        Kubelet::NotReady(why) if kubelet.lacks_network() && !has_network_plugin(cx) => {
            Err(Reason::NoNetworkPlugin(why.clone()))
        }
        Kubelet::NotReady(why) => Err(Reason::NotReady(why.clone())),
        Kubelet::Silent => Err(Reason::KubeletSilent),
    }
}

/// A Node is Ready only with a network plugin, so one Ready server shows that the cluster has one.
fn has_network_plugin(cx: &Context) -> bool {
    let mut listed = cx
        .infrastructure()
        .filter_map(|node| cx.node_list.last_of(node.name));
    listed.any(|node| node.kubelet == Kubelet::Ready)
}

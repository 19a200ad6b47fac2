//! A pool's `max-unavailable`. Nodes that are down already count against it.

use std::collections::BTreeMap;

use muster_proto::{NodeName, PoolName};

use crate::model::{Kubelet, Reason, Time};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::hardware;
use crate::spec::Role;

/// The nodes that are down outside a rollout step, by pool and in the order of their names.
pub(crate) type DownNodes = BTreeMap<PoolName, Vec<NodeName>>;

pub(crate) fn find_down_nodes(cx: &Context, now: Time) -> DownNodes {
    let mut down = DownNodes::new();
    for node in cx.nodes() {
        // For an etcd pool, etcd's own count of its healthy members decides.
        let counts = !node.pool.rollout.ignore_down && !node.pool.has(Role::Etcd);
        if counts && is_down(cx, node, now) {
            down.entry(node.record.pool.clone())
                .or_default()
                .push(node.name.clone());
        }
    }
    down
}

/// Whether a node that should be at work is not known to be. One that never joined is not missed.
fn is_down(cx: &Context, node: EnrolledNode, now: Time) -> bool {
    if cx.operations.has_step(node.name) {
        return false;
    }
    if cx.operations.is_in_maintenance(node.name) {
        return true;
    }
    if !node.pool.is_in_cluster() {
        return !node.is_connected();
    }
    cx.has_cluster_data(node) && (!node.is_connected() || is_unready(cx, node.name, now))
}

/// Whether Kubernetes has recently said that the node is not Ready, or that it has no such Node.
pub(super) fn is_unready(cx: &Context, name: &NodeName, now: Time) -> bool {
    cx.node_list.fresh(now).is_some_and(|nodes| {
        nodes
            .get(name)
            .is_none_or(|listed| listed.kubelet != Kubelet::Ready)
    })
}

pub(crate) fn is_counted_as_down(cx: &Context, node: EnrolledNode) -> bool {
    cx.operations
        .down_in(&node.record.pool)
        .binary_search(node.name)
        .is_ok()
}

pub(crate) fn max_unavailable(cx: &Context, pool: &PoolName) -> u32 {
    let settings = cx.spec().pools.get(pool);
    settings.map_or(1, |it| {
        it.rollout.max_unavailable.of(cx.fleet.pool_size(pool))
    })
}

/// Whether the pool can do without this node too.
pub(super) fn check(cx: &Context, node: EnrolledNode) -> Result<(), Reason> {
    let pool = &node.record.pool;
    let in_steps = nodes_in_steps(cx, pool);
    let down: Vec<_> = cx
        .operations
        .down_in(pool)
        .iter()
        .filter(|name| !cx.operations.has_step(name))
        .collect();
    check_limit(
        node.name,
        max_unavailable(cx, pool) as usize,
        &in_steps,
        &down,
    )
}

/// The same, but nodes that are down do not count.
pub(super) fn check_steps(cx: &Context, node: EnrolledNode) -> Result<(), Reason> {
    let pool = &node.record.pool;
    let limit = max_unavailable(cx, pool) as usize;
    check_limit(node.name, limit, &nodes_in_steps(cx, pool), &[])
}

fn nodes_in_steps<'a>(cx: &'a Context, pool: &PoolName) -> Vec<&'a NodeName> {
    let of_pool = cx.disrupted().filter(|other| other.record.pool == *pool);
    // `health.max-out` limits the drains for faults, and one that is blocked must not halt a rollout.
    let names = of_pool.map(|other| other.name);
    names
        .filter(|name| !hardware::response::has_step_for_fault(cx, name))
        .collect()
}

fn check_limit(
    node: &NodeName,
    limit: usize,
    in_steps: &[&NodeName],
    down: &[&NodeName],
) -> Result<(), Reason> {
    // A node that is down costs the pool nothing more, and the change may be its cure.
    let down = if down.contains(&node) { &[] } else { down };
    if in_steps.len() + down.len() < limit {
        return Ok(());
    }
    match (in_steps.first(), down.first()) {
        (Some(other), _) => Err(Reason::AfterTurnOf((*other).clone())),
        (None, Some(other)) => Err(Reason::PoolDegraded((*other).clone())),
        (None, None) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_in_steps_and_nodes_that_are_down_share_the_limit_and_a_down_node_may_go_itself() {
        let [up, busy, down] = ["up", "busy", "down"].map(|name| name.parse::<NodeName>().unwrap());
        assert_eq!(check_limit(&up, 3, &[&busy], &[&down]), Ok(()));
        assert_eq!(
            check_limit(&up, 2, &[&busy], &[&down]),
            Err(Reason::AfterTurnOf(busy.clone()))
        );
        assert_eq!(
            check_limit(&up, 1, &[], &[&down]),
            Err(Reason::PoolDegraded(down.clone()))
        );
        assert_eq!(check_limit(&down, 1, &[], &[&down]), Ok(()));
        assert!(check_limit(&down, 1, &[&busy], &[&down]).is_err());
    }
}

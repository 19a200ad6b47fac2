//! The rollout: gives running nodes the changes that were held from them, with an operator's
//! consent and in upstream's order.

use muster_proto::NodeName;

use super::steps::{self, Drain};
use crate::model::{Purpose, Time};
use crate::planner::actions::Action;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::disruption::{self, Disruption, budget};
use crate::planner::standing::readiness;
use crate::planner::{Planner, Random};
use crate::spec::{Pool, Role};

/// Pools take their steps in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    Etcd,
    ControlPlane,
    LoadBalancer,
    Other,
}

pub(crate) fn rank(pool: &Pool) -> Rank {
    if pool.has(Role::Etcd) {
        Rank::Etcd
    } else if pool.has(Role::ControlPlane) {
        Rank::ControlPlane
    } else if pool.has(Role::LoadBalancer) {
        Rank::LoadBalancer
    } else {
        Rank::Other
    }
}

/// Whether muster can give this node what is held from it.
pub(crate) fn can_reach(cx: &Context, node: EnrolledNode) -> bool {
    // In workers-only mode there is no server to run a drain.
    let needs_missing_drain = cx.config.is_workers_only() && node.pool.rollout.drain;
    !node.pool.is_in_cluster()
        || (cx.lifecycle().is_some() && !node.is_sandboxed() && !needs_missing_drain)
}

/// A node that is in maintenance keeps its consent, and waits until it is resumed.
pub(crate) fn awaits_step(cx: &Context, node: EnrolledNode) -> bool {
    node.has_changes()
        && cx.operations.has_consent(node.name)
        && can_reach(cx, node)
        && !cx.operations.is_in_maintenance(node.name)
}

/// Call this whenever a node's plan has been made.
pub(crate) fn on_new_plan(cx: &Context, node: EnrolledNode) -> Vec<Action> {
    if awaits_step(cx, node) {
        return vec![Action::Enqueue(node.name.clone())];
    }
    let is_plan_whole = node
        .planned()
        .is_some_and(|planned| planned.obstacle.is_none());
    if !is_plan_whole {
        return Vec::new();
    }
    let mut actions = vec![Action::Dequeue(node.name.clone())];
    // Consent is for what an operator was shown, not for whatever may come up later.
    if !node.has_changes() && !cx.operations.has_step(node.name) {
        actions.push(Action::WithdrawConsent(node.name.clone()));
    }
    actions
}

impl Planner {
    /// Begins every step that may begin now. Each one counts against the next, so they are decided
    /// and carried out one by one.
    pub(in crate::planner) fn begin_steps(&mut self, now: Time, random: Random) {
        let cx = &mut self.context;
        if !std::mem::take(&mut cx.operations.rollout.is_woken) {
            return;
        }
        let is_idle = cx.operations.rollout.queue.is_empty() && cx.operations.requests.is_empty();
        cx.operations.rollout.down = if is_idle {
            budget::DownNodes::new()
        } else {
            budget::find_down_nodes(cx, now)
        };
        // A request may be the cure of a node that holds up the rollout.
        self.begin_requests(now, random);
        self.begin_changes(now, random);
    }

    fn begin_changes(&mut self, now: Time, random: Random) {
        self.context.operations.rollout.pool_waits.clear();
        for name in waiting_in_order(&self.context) {
            let cx = &self.context;
            let Some(node) = cx.node(&name) else { continue };
            let pool = node.record.pool.clone();
            if cx.operations.pool_wait(&pool).is_some() {
                continue;
            }
            match disruption::check(cx, node, Disruption::BeginChange, now) {
                Ok(()) if readiness::check(cx, node).is_ok() => {
                    let drain = if node.pool.rollout.drain {
                        Drain::First
                    } else {
                        Drain::Skip
                    };
                    let actions = steps::begin(cx, node, Purpose::Change, drain, now, random);
                    self.execute(actions, now);
                }
                // What holds one worker holds the rest of its pool, which may be thousands.
                Err(reason) if !node.pool.is_infrastructure() => {
                    self.context
                        .operations
                        .rollout
                        .pool_waits
                        .insert(pool, reason);
                }
                _ => {}
            }
        }
    }
}

/// Within a rank, nodes that are down go first, since they cost their pool nothing more.
fn waiting_in_order(cx: &Context) -> Vec<NodeName> {
    let queued = cx
        .operations
        .rollout
        .queue
        .iter()
        .filter_map(|name| cx.node(name));
    let mut waiting: Vec<_> = queued
        .filter(|node| !cx.operations.has_step(node.name) && awaits_step(cx, *node))
        .collect();
    waiting.sort_by_key(|node| (rank(node.pool), !budget::is_counted_as_down(cx, *node)));
    waiting.into_iter().map(|node| node.name.clone()).collect()
}

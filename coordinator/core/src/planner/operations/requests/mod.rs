//! Reboots, restarts and drains that an operator has asked for. Each is a rollout step, within the
//! same limits as a change, and gives the node nothing that is held from it.

pub(crate) mod commands;
pub(crate) mod step;

use muster_proto::NodeName;

use super::rollout;
use super::steps::{self, Drain};
use crate::model::{Purpose, Reason, Request, Time};
use crate::planner::actions::Action;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::disruption::{self, Disruption, budget};
use crate::planner::standing::readiness;
use crate::planner::{Planner, Random};

impl Planner {
    pub(super) fn begin_requests(&mut self, now: Time, random: Random) {
        self.context.operations.request_waits.clear();
        for (name, request) in waiting_in_order(&self.context) {
            let cx = &self.context;
            let Some(node) = cx.node(&name) else { continue };
            let pool = node.record.pool.clone();
            if cx.operations.request_waits.contains_key(&pool) {
                continue;
            }
            match disruption::check(cx, node, Disruption::Requested(request.operation), now) {
                Ok(()) => {
                    let actions = begin(cx, node, request, now, random);
                    self.execute(actions, now);
                }
                // What holds one worker holds the rest of its pool, which may be thousands.
                Err(reason) if !node.pool.is_infrastructure() => {
                    self.context.operations.request_waits.insert(pool, reason);
                }
                Err(_) => {}
            }
        }
    }
}

fn begin(
    cx: &Context,
    node: EnrolledNode,
    request: Request,
    now: Time,
    random: Random,
) -> Vec<Action> {
    let drain = if request.evicts_pods && can_drain(cx) && cx.is_member(node) {
        Drain::First
    } else {
        Drain::Skip
    };
    let mut actions = vec![Action::SetRequest(node.name.clone(), None)];
    let purpose = Purpose::Requested(request.operation);
    actions.extend(steps::begin(cx, node, purpose, drain, now, random));
    actions
}

/// Whether muster runs servers that can evict a node's pods.
pub(crate) fn can_drain(cx: &Context) -> bool {
    cx.lifecycle().is_some() && !cx.config.is_workers_only()
}

/// A node need not be healthy, since the request may be its cure. It must only be idle.
fn is_free(cx: &Context, node: EnrolledNode) -> bool {
    node.has_read_its_disk()
        && !cx.operations.has_step(node.name)
        && readiness::own_task(cx, node).is_none()
}

/// Nodes that are down go first, since they cost their pool nothing more.
fn waiting_in_order(cx: &Context) -> Vec<(NodeName, Request)> {
    let requests = cx.operations.requests.iter();
    let mut waiting: Vec<_> = requests
        .filter_map(|(name, request)| Some((cx.node(name)?, *request)))
        .filter(|(node, _)| is_free(cx, *node))
        .collect();
    waiting.sort_by_key(|(node, _)| {
        (
            !budget::is_counted_as_down(cx, *node),
            rollout::rank(node.pool),
        )
    });
    let names = waiting
        .into_iter()
        .map(|(node, request)| (node.name.clone(), request));
    names.collect()
}

/// Why the node's request has not begun, if it has one.
pub(crate) fn why_waiting(cx: &Context, node: EnrolledNode, now: Time) -> Option<Reason> {
    let request = cx.operations.request_of(node.name)?;
    let obstacle = if node.pool.is_infrastructure() {
        disruption::check(cx, node, Disruption::Requested(request.operation), now).err()
    } else {
        cx.operations.request_waits.get(&node.record.pool).cloned()
    };
    Some(obstacle.unwrap_or(Reason::Queued))
}

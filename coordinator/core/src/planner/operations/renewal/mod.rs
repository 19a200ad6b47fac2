//! Renews the certificates of Kubernetes and etcd, node by node, when they are due or an operator
//! asks for it.
//!
//! A renewal is a rollout step without a drain. It never comes to the stage in which a node is
//! given the changes that are held from it, so it needs no consent.

pub(crate) mod commands;
pub(crate) mod step;
mod timing;
pub(crate) mod warnings;

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::{NodeName, PoolName};

use super::rollout;
use crate::model::{CertificateKind, Purpose, Reason, Time};
use crate::planner::Planner;
use crate::planner::actions::Action;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::disruption::budget::DownNodes;
use crate::planner::disruption::{self, Disruption};
use crate::planner::fleet::REBOOT_PATIENCE;
use crate::spec::Renew;
use timing::Timing;

/// While no node waits for a renewal, the fleet's dates are looked at only this often.
const IDLE_PAUSE: Duration = Duration::from_secs(10);

/// None of this is stored. It follows from the nodes' records and reports.
#[derive(Clone, Default)]
pub(crate) struct Renewals {
    /// When it was last found that no node waits for a renewal.
    idle_at: Option<Time>,
    /// Why no further working node of a pool of workers may begin, as last decided.
    pool_waits: BTreeMap<PoolName, Reason>,
    /// The workers that were down after a renewal when that was decided.
    harmed: DownNodes,
}

impl Renewals {
    pub fn wake(&mut self) {
        self.idle_at = None;
    }

    pub fn harmed_in(&self, pool: &PoolName) -> &[NodeName] {
        self.harmed.get(pool).map_or(&[], Vec::as_slice)
    }
}

/// Returns `None` while the node's certificates are not known.
pub(crate) fn timing_of(node: EnrolledNode<'_>, now: Time) -> Option<Timing<'_>> {
    let certificates = node.state.observed().certificates.as_deref()?;
    let last = node.state.record.renewal.last.as_ref();
    Some(Timing::new(certificates, last, now))
}

/// Whether the node is a connected member whose Kubernetes muster runs.
fn can_reach(cx: &Context, node: EnrolledNode) -> bool {
    let is_guest = cx.config.is_workers_only() && node.has_joined();
    cx.lifecycle().is_some() && !node.is_sandboxed() && (cx.is_member(node) || is_guest)
}

/// Whether a renewal would replace anything on the node.
fn has_work(timing: Timing, now: Time) -> bool {
    let certificates = timing.certificates;
    certificates.has_unfinished_renewal
        || certificates.first_to_end(CertificateKind::Leaf).is_some()
        || certificates.expired(now).is_some()
}

/// When muster will renew the node's certificates by itself, if it will.
pub(crate) fn planned_for(cx: &Context, node: EnrolledNode, now: Time) -> Option<Time> {
    if cx.spec().certificates.renew == Renew::Manual || !can_reach(cx, node) {
        return None;
    }
    let timing = timing_of(node, now)?;
    if timing.failure().is_some() {
        return None;
    }
    timing.due()
}

/// Whether the node is to be renewed as soon as the cluster can spare it.
pub(crate) fn is_wanted(cx: &Context, node: EnrolledNode, now: Time) -> bool {
    let Some(timing) = timing_of(node, now) else {
        return false;
    };
    let was_cut_short = timing.certificates.has_unfinished_renewal && timing.failure().is_none();
    let is_requested = node.record.renewal.requested && has_work(timing, now);
    let is_due = planned_for(cx, node, now).is_some_and(|due| due <= now);
    (was_cut_short || is_requested || is_due) && can_reach(cx, node)
}

/// Whether an operator has asked for the node's renewal, so that `muster wait` waits for it.
pub(crate) fn is_awaited(cx: &Context, node: EnrolledNode, now: Time) -> bool {
    node.record.renewal.requested && is_wanted(cx, node, now)
}

fn is_under_way(cx: &Context, name: &NodeName) -> bool {
    let step = cx.operations.step_of(name);
    step.is_some_and(|step| step.purpose == Purpose::Renew)
}

/// A rollout cannot go on without valid certificates. So its step makes way, and begins again later.
fn may_take_step(cx: &Context, node: EnrolledNode, now: Time) -> bool {
    match cx.operations.step_of(node.name) {
        None => true,
        Some(step) => {
            step.purpose == Purpose::Change && disruption::renewal::has_lapsed(cx, node, now)
        }
    }
}

/// Drops the requests that have nothing to renew, and the steps of machines that stay away. The
/// disk of such a machine says whether its renewal must be finished when it is back.
fn drop_pointless(cx: &Context, now: Time) -> Vec<Action> {
    let mut actions = Vec::new();
    for node in cx.nodes() {
        if is_under_way(cx, node.name) {
            if node.has_been_offline(REBOOT_PATIENCE, now) {
                actions.extend(step::end(node.name));
            }
        } else if node.record.renewal.requested
            && timing_of(node, now).is_some_and(|timing| !has_work(timing, now))
        {
            actions.push(Action::WithdrawRenewal(node.name.clone()));
        }
    }
    actions
}

/// Servers come first. Within a rank, the node whose certificates end first does.
fn waiting_in_order(cx: &Context, now: Time) -> Vec<NodeName> {
    let mut waiting: Vec<_> = cx
        .nodes()
        .filter(|node| is_wanted(cx, *node, now) && may_take_step(cx, *node, now))
        .collect();
    waiting.sort_by_cached_key(|node| (rollout::rank(node.pool), step::first_leaf_end(*node)));
    waiting.into_iter().map(|node| node.name.clone()).collect()
}

impl Planner {
    /// Begins every renewal that may begin now. Each one counts against the next, so they are
    /// decided and carried out one by one.
    pub(in crate::planner) fn begin_renewals(&mut self, now: Time) {
        let idle_at = self.context.renewals.idle_at;
        if idle_at.is_some_and(|at| at.is_within(IDLE_PAUSE, now)) {
            return;
        }
        self.run(drop_pointless, now);
        let waiting = waiting_in_order(&self.context, now);
        if waiting.is_empty() {
            self.context.renewals = Renewals {
                idle_at: Some(now),
                ..Renewals::default()
            };
            return;
        }
        self.context.renewals = Renewals {
            harmed: disruption::renewal::find_harmed(&self.context, now),
            ..Renewals::default()
        };
        for name in waiting {
            self.begin_renewal(&name, now);
        }
    }

    fn begin_renewal(&mut self, name: &NodeName, now: Time) {
        let cx = &self.context;
        let Some(node) = cx.node(name) else { return };
        match check(cx, node, now) {
            Ok(()) => self.execute([step::begin(name, now)], now),
            // What holds one worker holds the rest of its pool, which may be thousands.
            Err(reason) if disruption::renewal::waits_like_its_pool(cx, node, now) => {
                let pool = node.record.pool.clone();
                self.context.renewals.pool_waits.insert(pool, reason);
            }
            Err(_) => {}
        }
    }
}

/// Whether the node's renewal may begin now.
fn check(cx: &Context, node: EnrolledNode, now: Time) -> Result<(), Reason> {
    match cx.renewals.pool_waits.get(&node.record.pool) {
        Some(reason) if disruption::renewal::waits_like_its_pool(cx, node, now) => {
            Err(reason.clone())
        }
        _ => disruption::check(cx, node, Disruption::Renew, now),
    }
}

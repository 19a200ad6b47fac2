//! Finds the cause of a node's trouble by tests at both ends of each connection.
//!
//! Every node looks at its own services and disks, and connects to the endpoint. etcd's members
//! connect to one another, and the observer connects to a few kubelets at a time. So a node's cost
//! does not grow with the fleet. A diagnosis changes only what operators read, and no decision.

mod peers;
pub(super) mod probes;
mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use muster_proto::NodeName;

pub(crate) use rules::{explain, failing_pod_log};

use super::Planner;
use super::context::{Context, EnrolledNode};
use super::observed::health;
use super::observed::symptoms::Destination;
use crate::model::{Kubelet, Time};
use crate::spec::Role;

const KUBELET_PORT: u16 = 10250;
/// How often the whole fleet is looked through for nodes that are unwell.
const SURVEY_PAUSE: Duration = Duration::from_secs(2);
/// The observer tests this many kubelets at a time, and the next ones after the pause.
const KUBELETS_AT_ONCE: usize = 64;
const KUBELET_PAUSE: Duration = Duration::from_secs(20);
/// Most jobs end sooner, and need no closer look.
const SLOW_JOB: Duration = Duration::from_secs(5);
/// In an outage of the whole fleet, the other workers' tests keep their slow pace.
const MOST_UNWELL_WORKERS: usize = 200;

/// None of this is stored. It follows from the nodes' reports.
#[derive(Clone, Default)]
pub(crate) struct Examinations {
    /// The nodes that look at their machines more often, and report their clocks.
    unwell: BTreeSet<NodeName>,
    /// How many nodes have reached the endpoint at their last try.
    reaching_endpoint: usize,
    surveyed_at: Option<Time>,
    /// The kubelets that the observer tests now.
    kubelets: BTreeMap<NodeName, SocketAddr>,
    /// The next kubelets are those after this name.
    last_kubelet: Option<NodeName>,
    kubelets_chosen_at: Option<Time>,
}

impl Planner {
    /// Chooses whom to look at more closely, and which kubelets to test.
    pub(super) fn plan_examinations(&mut self, now: Time) {
        let cx = &mut self.context;
        let is_due = |last: Option<Time>, pause| last.is_none_or(|at| !at.is_within(pause, now));
        if cx.lifecycle().is_none() {
            return;
        }
        if is_due(cx.examinations.kubelets_chosen_at, KUBELET_PAUSE) {
            let (kubelets, last) = choose_kubelets(cx, now);
            if kubelets != cx.examinations.kubelets {
                cx.fleet.invalidate_infrastructure();
            }
            cx.examinations.kubelets = kubelets;
            cx.examinations.last_kubelet = last;
            cx.examinations.kubelets_chosen_at = Some(now);
        }
        if is_due(cx.examinations.surveyed_at, SURVEY_PAUSE) {
            let unwell = find_unwell(cx, now);
            for name in unwell.symmetric_difference(&cx.examinations.unwell) {
                cx.fleet.invalidate(name.clone());
            }
            cx.examinations.unwell = unwell;
            cx.examinations.reaching_endpoint = count_reaching_endpoint(cx);
            cx.examinations.surveyed_at = Some(now);
        }
    }
}

fn count_reaching_endpoint(cx: &Context) -> usize {
    let probe = Destination::Endpoint(probes::api_port(cx)).probe_name();
    cx.nodes()
        .filter(|node| node.probes().found(&probe).is_some())
        .count()
}

fn find_unwell(cx: &Context, now: Time) -> BTreeSet<NodeName> {
    let is_unwell = |node: &EnrolledNode| is_unwell(cx, *node, now);
    let workers = cx.nodes().filter(|node| !node.pool.is_infrastructure());
    let workers = workers.filter(is_unwell).take(MOST_UNWELL_WORKERS);
    let unwell = cx.infrastructure().filter(is_unwell).chain(workers);
    unwell.map(|node| node.name.clone()).collect()
}

fn is_unwell(cx: &Context, node: EnrolledNode, now: Time) -> bool {
    if !node.is_connected() || cx.operations.is_in_maintenance(node.name) {
        return false;
    }
    let has_slow_job = cx
        .jobs
        .issued_to(node.name)
        .is_some_and(|at| !at.is_within(SLOW_JOB, now));
    let has_faults = node
        .observed()
        .symptoms
        .as_ref()
        .is_some_and(|it| it.has_faults());
    if has_slow_job || has_faults || cx.jobs.failure_of_node(node.name).is_some() {
        return true;
    }
    if !node.has_joined() {
        return false;
    }
    cx.node_list.is_no_longer_ready(node.name)
        || (node.pool.has(Role::Etcd) && !health::etcd_is_healthy(cx, node, now))
        || (node.pool.has(Role::ControlPlane) && !node.observed().serves_api)
        || is_kubelet_failing(cx, node.name)
}

/// Whether the observer's last try to reach this node's kubelet has failed.
fn is_kubelet_failing(cx: &Context, name: &NodeName) -> bool {
    let Some(address) = cx.examinations.kubelets.get(name) else {
        return false;
    };
    let symptoms = cx
        .observer()
        .and_then(|it| it.state.observed().symptoms.as_deref());
    symptoms.is_some_and(|it| it.has_failed_to_reach(Destination::Node(*address)))
}

/// The next kubelets in turn, and those that have failed. It also returns the last name of the turn.
fn choose_kubelets(cx: &Context, now: Time) -> (BTreeMap<NodeName, SocketAddr>, Option<NodeName>) {
    let Some(listed) = cx.node_list.fresh(now) else {
        return Default::default();
    };
    let kubelet_of = |name: &NodeName| {
        let node = cx.node(name)?;
        let is_at_work = listed.get(name)?.kubelet == Kubelet::Ready && cx.is_member(node);
        let address = SocketAddr::new(node.record.address?, KUBELET_PORT);
        is_at_work.then(|| (name.clone(), address))
    };
    let last = cx.examinations.last_kubelet.as_ref();
    let is_ahead = |name: &&NodeName| last.is_none_or(|last| *name > last);
    let ahead = listed.keys().filter(is_ahead);
    let behind = listed.keys().filter(|name| !is_ahead(name));
    let turn = Vec::from_iter(
        ahead
            .chain(behind)
            .filter_map(kubelet_of)
            .take(KUBELETS_AT_ONCE),
    );
    let last = turn.last().map(|(name, _)| name.clone());

    let failing = cx
        .examinations
        .kubelets
        .keys()
        .filter(|name| is_kubelet_failing(cx, name));
    let failing = failing.filter_map(kubelet_of).take(KUBELETS_AT_ONCE);
    (failing.chain(turn).collect(), last)
}

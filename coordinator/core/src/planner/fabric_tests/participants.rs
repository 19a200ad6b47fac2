//! Decides when a pool's test begins, and which nodes take part in it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_proto::v1::RdmaPort;
use muster_proto::{NodeName, PoolName, capability};

use super::run::{Participant, Run};
use super::tournament::Tournament;
use super::{settings, standing};
use crate::model::{FabricRecord, PortVerdict, TestRequest, Time, Untested};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::hardware;
use crate::planner::standing::readiness;
use crate::render::fabric;

/// New nodes wait this long after the last one for machines that have not called at all.
const WAIT_FOR_ABSENT: Duration = Duration::from_secs(60);
/// They wait this long for those that are still being prepared.
const WAIT_FOR_UNPREPARED: Duration = Duration::from_secs(5 * 60);
/// After this long without a list of the pods, no node that has joined counts as idle.
const WAIT_FOR_WORK: Duration = Duration::from_secs(60);
/// The pause before a node that has failed is tested again. It doubles with each failure.
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const MOST_DOUBLINGS: u32 = 4;
/// With three partners, two can vouch for each other even if the third has gone bad.
const PARTNERS: usize = 3;

/// The Nodes that have work, if the observer has said so.
pub(super) struct Work(Option<BTreeSet<String>>);

impl Work {
    pub fn of(cx: &Context, probe: &str) -> Self {
        let listed = cx.observer().and_then(|it| it.state.probes().found(probe));
        Self(listed.map(|names| names.lines().map(str::to_owned).collect()))
    }

    fn is_known_on(&self, name: &NodeName) -> bool {
        self.0
            .as_ref()
            .is_some_and(|busy| busy.contains(name.as_str()))
    }

    /// A node that muster has handed over without Kubernetes may be doing anything.
    fn is_idle(&self, cx: &Context, node: EnrolledNode) -> bool {
        if node.has_joined() {
            self.0.is_some() && !self.is_known_on(node.name)
        } else {
            hardware::is_new(cx, node)
        }
    }
}

/// How many nodes wait for a pool's test, and since when that many have.
#[derive(Clone)]
pub(super) struct Gathering {
    count: usize,
    since: Time,
}

pub(super) enum Readiness {
    NobodyIsDue,
    Gathering(Gathering),
    Ready(Lineup),
}

pub(super) struct Lineup {
    pub tournament: Tournament,
    /// There are none, or at least two.
    pub participants: BTreeMap<NodeName, Participant>,
    pub left_out: Vec<(NodeName, Untested)>,
}

fn nodes_of<'a>(cx: &'a Context, pool: &'a PoolName) -> impl Iterator<Item = EnrolledNode<'a>> {
    cx.nodes().filter(move |node| node.record.pool == *pool)
}

pub(super) fn has_members(cx: &Context, pool: &PoolName) -> bool {
    nodes_of(cx, pool).any(|node| node.has_joined())
}

pub(super) fn usable_ports<'a>(node: EnrolledNode<'a>) -> BTreeMap<u32, &'a RdmaPort> {
    match (node.pool.fabric(), node.state.facts()) {
        (Some(wanted), Some(facts)) => fabric::usable_ports(&wanted, &facts.rdma_ports),
        _ => BTreeMap::new(),
    }
}

/// Whether the node is able to run a test now, whatever work it has.
fn check_able(cx: &Context, node: EnrolledNode) -> Result<(), Untested> {
    if node.is_sandboxed() {
        return Err(Untested::Sandboxed);
    }
    if node.agent_lacks(capability::KEEPS_OUTPUT) {
        return Err(Untested::OldAgent);
    }
    let is_free = readiness::check_as_last_planned(cx, node).is_ok()
        && !cx.operations.has_step(node.name)
        && cx.hardware.health_of(node.name).running_check.is_none();
    if !is_free || usable_ports(node).is_empty() {
        return Err(Untested::Unavailable);
    }
    Ok(())
}

/// Whether a test is asked for, or it is time for a new node's first or next one. A new node's test
/// waits until the node is prepared.
fn is_due(cx: &Context, node: EnrolledNode, now: Time) -> bool {
    let record = cx.fabric_tests.record_of(node.name);
    if !standing::holds(cx, node) {
        return record.request.is_some();
    }
    if readiness::check_as_last_planned(cx, node).is_err() {
        return false;
    }
    record.request.is_some() || record.failures == 0 || has_paused(record, now)
}

pub(super) fn has_paused(record: &FabricRecord, now: Time) -> bool {
    let pause = FIRST_PAUSE * 2_u32.pow(record.failures.saturating_sub(1).min(MOST_DOUBLINGS));
    !record.tried.is_within(pause, now)
}

pub(super) fn gather(
    cx: &Context,
    pool: &PoolName,
    last: Option<&Gathering>,
    work: &Work,
    now: Time,
) -> Readiness {
    let (subjects, others): (Vec<_>, Vec<_>) =
        nodes_of(cx, pool).partition(|node| is_due(cx, *node, now));
    let Some(first) = subjects.first() else {
        return Readiness::NobodyIsDue;
    };
    let gathering = match last {
        Some(last) if last.count >= subjects.len() => last.clone(),
        _ => Gathering {
            count: subjects.len(),
            since: now,
        },
    };
    let has_waited = |span| !gathering.since.is_within(span, now);

    let is_first_test = |node: &EnrolledNode| {
        standing::holds(cx, *node) && cx.fabric_tests.record_of(node.name).failures == 0
    };
    let is_on_its_way = |node: &EnrolledNode| {
        node.is_newcomer
            || (node.is_connected() && (!node.has_read_its_disk() || is_first_test(node)))
    };
    let are_absent = subjects.len() + others.len() < first.pool.count as usize;
    let awaits_others = subjects.iter().all(is_first_test)
        && ((are_absent && !has_waited(WAIT_FOR_ABSENT))
            || (others.iter().any(is_on_its_way) && !has_waited(WAIT_FOR_UNPREPARED)));
    let awaits_work = work.0.is_none()
        && cx.observer().is_some()
        && has_members(cx, pool)
        && !has_waited(WAIT_FOR_WORK);
    let awaits_reports =
        cx.has_just_started(now) && nodes_of(cx, pool).any(|node| !node.has_read_its_disk());
    if awaits_others || awaits_work || awaits_reports {
        return Readiness::Gathering(gathering);
    }
    Readiness::Ready(line_up(cx, &subjects, &others, work))
}

fn line_up(
    cx: &Context,
    subjects: &[EnrolledNode],
    others: &[EnrolledNode],
    work: &Work,
) -> Lineup {
    let record_of = |node: &EnrolledNode| cx.fabric_tests.record_of(node.name);
    let mut left_out = Vec::new();
    let mut chosen = Vec::new();
    let mut rails = BTreeSet::new();
    for node in subjects {
        let request = record_of(node).request;
        let consent = request.unwrap_or(TestRequest::IfIdle);
        match check_able(cx, *node) {
            Err(why) => left_out.push((node.name.clone(), why)),
            Ok(()) if consent == TestRequest::IfIdle && !work.is_idle(cx, *node) => {
                left_out.push((node.name.clone(), Untested::HasWork));
            }
            Ok(()) if request.is_some() => {
                rails.extend(usable_ports(*node).into_keys());
                chosen.push((*node, true, consent));
            }
            Ok(()) => {
                rails.extend(standing::unproven_rails(cx, *node));
                chosen.push((*node, true, consent));
            }
        }
    }
    if !chosen.is_empty() {
        let has_consent = chosen
            .iter()
            .any(|(_, _, it)| *it == TestRequest::DespiteWork);
        let consent = if has_consent {
            TestRequest::DespiteWork
        } else {
            TestRequest::IfIdle
        };
        let partners = choose_partners(cx, others, work, consent);
        chosen.extend(partners.into_iter().map(|node| (node, false, consent)));
    }
    if let [(only, ..)] = chosen[..] {
        left_out.push((only.name.clone(), Untested::NoPartner));
        chosen.clear();
    }

    let least_gbps = subjects.first().and_then(|it| settings(it.pool)?.min_gbps);
    let mut tournament = Tournament::new(least_gbps.unwrap_or(0).saturating_mul(1000));
    for port in others.iter().flat_map(|node| &record_of(node).ports) {
        if let (PortVerdict::Passed, Some(best)) = (port.verdict, &port.best) {
            tournament.add_earlier_figure(port.rail, best.mbps());
        }
    }
    let participant = |(node, is_subject, consent): (EnrolledNode, bool, TestRequest)| {
        let ports = usable_ports(node)
            .into_iter()
            .filter(|(rail, _)| rails.contains(rail));
        let participant = Participant {
            address: node.record.address?,
            ports: ports.map(|(rail, port)| (rail, port.clone())).collect(),
            is_subject,
            has_work: !work.is_idle(cx, node),
            consent,
        };
        Some((node.name.clone(), participant))
    };
    Lineup {
        tournament,
        participants: chosen.into_iter().filter_map(participant).collect(),
        left_out,
    }
}

/// Idle nodes go before those that have work, and among each kind those that have passed.
fn choose_partners<'a>(
    cx: &Context,
    others: &[EnrolledNode<'a>],
    work: &Work,
    consent: TestRequest,
) -> Vec<EnrolledNode<'a>> {
    let may_help = |node: &EnrolledNode| {
        (consent == TestRequest::DespiteWork || work.is_idle(cx, *node))
            && !cx.operations.is_in_maintenance(node.name)
            && check_able(cx, *node).is_ok()
    };
    let mut partners = Vec::from_iter(others.iter().copied().filter(may_help));
    partners.sort_by_cached_key(|node| {
        (
            !work.is_idle(cx, *node),
            standing::unproven_rails(cx, *node).len(),
        )
    });
    partners.truncate(PARTNERS);
    partners
}

/// The participants that must get no further test.
pub(super) fn leaving(cx: &Context, run: &Run, work: &Work, now: Time) -> Vec<NodeName> {
    let may_stay = |name: &NodeName, participant: &Participant| {
        let Some(node) = cx.node(name) else {
            return false;
        };
        let has_got_work = participant.consent == TestRequest::IfIdle && work.is_known_on(name);
        settings(node.pool).is_some()
            && node.is_connected()
            && !cx.operations.has_step(name)
            && !has_got_work
            && !run.is_overdue(name, now)
    };
    let participants = run.participants.iter();
    let leaving = participants.filter(|(name, it)| run.has(name) && !may_stay(name, it));
    leaving.map(|(name, _)| name.clone()).collect()
}

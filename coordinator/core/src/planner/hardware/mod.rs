//! Watches GPUs and RDMA ports, keeps nodes with faults from work, and says where each node is.
//!
//! `checks` turn probes into findings, `faults` keeps a node's record up to date with those, and
//! `response` goes as far with a fault as the pool's `health` allows.

mod checks;
mod faults;
pub(super) mod fitness;
pub(crate) mod marks;
mod one_off_checks;
pub(crate) mod response;
pub(crate) mod standing;
mod topology;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use muster_proto::NodeName;
use muster_proto::v1::Probe;

use super::context::{Context, EnrolledNode};
use super::{Planner, Random};
use crate::model::{HealthRecord, Location, Membership, Time};
use checks::Findings;
use checks::counters::Counters;
use topology::Discovery;

static NO_RECORD: LazyLock<HealthRecord> = LazyLock::new(HealthRecord::default);

#[derive(Clone, Default)]
pub(crate) struct Hardware {
    health: BTreeMap<NodeName, Arc<HealthRecord>>,
    locations: BTreeMap<NodeName, Arc<Location>>,
    /// These last over a node's connections, and are not stored.
    watches: BTreeMap<NodeName, Arc<Watch>>,
    discovery: Discovery,
}

/// What a node's reports have shown.
#[derive(Clone, Default)]
struct Watch {
    counters: Counters,
    findings: Findings,
    suspected_since: Option<Time>,
}

impl Hardware {
    pub fn health_of(&self, name: &NodeName) -> &HealthRecord {
        self.health.get(name).map_or(&NO_RECORD, |record| record)
    }

    pub fn location_of(&self, name: &NodeName) -> Location {
        let location = self.locations.get(name);
        location.map(|it| (**it).clone()).unwrap_or_default()
    }

    /// The nodes that have a fault, in the order of their names.
    pub fn faulty(&self) -> impl Iterator<Item = (&NodeName, &HealthRecord)> {
        let records = self.health.iter().map(|(name, it)| (name, it.as_ref()));
        records.filter(|(_, record)| !record.faults.is_empty())
    }

    fn findings_of(&self, name: &NodeName) -> Option<&Findings> {
        Some(&self.watches.get(name)?.findings)
    }

    pub fn set_health(&mut self, name: NodeName, record: HealthRecord) {
        if record == *NO_RECORD {
            self.health.remove(&name);
        } else {
            self.health.insert(name, Arc::new(record));
        }
    }

    pub fn set_location(&mut self, name: NodeName, location: Location) {
        if location == Location::default() {
            self.locations.remove(&name);
        } else {
            self.locations.insert(name, Arc::new(location));
        }
    }

    /// The node's error counters count from their next values.
    pub fn forget_counters(&mut self, name: &NodeName) {
        self.watches.remove(name);
    }

    pub fn forget_node(&mut self, name: &NodeName) {
        self.health.remove(name);
        self.locations.remove(name);
        self.watches.remove(name);
        self.discovery.forget_node(name);
    }
}

/// Whether the node has never been at work. Only such a node is held back until it is proven.
pub(crate) fn is_new(cx: &Context, node: EnrolledNode) -> bool {
    // Without Kubernetes, nothing on its disk says whether a node of a lost store is at work.
    let may_be_at_work = node.record.returning && cx.lifecycle().is_none();
    node.membership() == Membership::Blank
        && !node.record.was_ready
        && !may_be_at_work
        && cx.jobs.of_node(node.name).is_none()
}

pub(super) fn probes(cx: &Context, node: EnrolledNode) -> Vec<Probe> {
    if !node.pool.has_hardware() {
        return Vec::new();
    }
    let mut probes = checks::probes(node, cx.hardware.health_of(node.name));
    probes.extend(topology::probe(cx, node));
    probes
}

impl Planner {
    /// Call this when the node has reported.
    pub(super) fn examine_hardware(&mut self, name: &NodeName, now: Time) {
        let cx = &self.context;
        let Some(node) = cx.node(name).filter(|node| node.report().is_some()) else {
            return;
        };
        let record = cx.hardware.health_of(name);
        if !node.pool.has_hardware() && record.faults.is_empty() {
            return;
        }
        let last = cx.hardware.watches.get(name);
        let mut counters = last.map(|it| it.counters.clone()).unwrap_or_default();
        let mut suspected_since = last.and_then(|it| it.suspected_since);
        let mut findings = checks::run(node, record, &mut counters, now);
        findings.weigh_suspicions(&mut suspected_since, now);
        let mut actions = faults::on_findings(cx, node, &findings, now);
        actions.extend(topology::on_nvlink_domain(cx, node, &findings));
        let watch = Arc::new(Watch {
            counters,
            findings,
            suspected_since,
        });
        self.context.hardware.watches.insert(name.clone(), watch);
        self.execute(actions, now);
    }

    /// Call this once a tick.
    pub(super) fn tend_hardware(&mut self, now: Time, random: Random) {
        // What was found in a counter ends with time, and a new spec can end any fault.
        let cx = &self.context;
        let warned = cx.hardware.watches.iter();
        let warned = warned.filter(|(_, watch)| !watch.findings.warnings.is_empty());
        let faulty = cx.hardware.faulty().map(|(name, _)| name);
        let troubled = Vec::from_iter(faulty.chain(warned.map(|(name, _)| name)).cloned());
        for name in troubled {
            self.examine_hardware(&name, now);
        }
        if !self
            .context
            .spec()
            .pools
            .values()
            .any(|pool| pool.has_hardware())
        {
            return;
        }
        self.respond_to_faults(now, random);
        self.run(|cx, _| one_off_checks::decide(cx), now);
        self.discover_topology(now);
    }
}

//! Finds the values of the topology labels. One node at a time maps its InfiniBand fabric for all.

pub(super) mod groups;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_proto::NodeName;
use muster_proto::v1::check::Kind;
use muster_proto::v1::{Probe, RdmaPort};

use super::checks::Findings;
use crate::model::{Location, Time};
use crate::planner::Planner;
use crate::planner::actions::Action;
use crate::planner::context::{Context, EnrolledNode};
use crate::render::{fabric, probe, step};
use crate::spec::Link;
use groups::Map;

const PROBE: &str = "ibnetdiscover";
const DISCOVERY_SECONDS: u32 = 120;
/// Nodes that arrive together are placed by one discovery.
const PAUSE: Duration = Duration::from_secs(10);
/// Cables are sometimes moved.
const REFRESH: Duration = Duration::from_secs(6 * 60 * 60);
/// A node has the program once its journal has this.
const INSTALLATION: &str = "command:fabric-tools";

/// None of this is stored.
#[derive(Clone, Default)]
pub(super) struct Discovery {
    /// The node that maps its fabric now.
    scout: Option<NodeName>,
    /// When that began, or when the last one ended.
    changed: Time,
    /// The nodes that a discovery has looked for since `refreshed`.
    covered: BTreeSet<NodeName>,
    refreshed: Time,
}

impl Discovery {
    pub fn forget_node(&mut self, name: &NodeName) {
        self.covered.remove(name);
    }
}

/// The InfiniBand ports of a node that is to have topology labels.
fn ports<'a>(node: EnrolledNode<'a>) -> Vec<&'a RdmaPort> {
    let wanted = node
        .pool
        .topology_labels
        .as_ref()
        .and_then(|_| node.pool.fabric());
    match (wanted, node.state.facts()) {
        (Some(wanted), Some(facts)) if wanted.link() == Link::Infiniband => {
            fabric::usable_ports(&wanted, &facts.rdma_ports)
                .into_values()
                .collect()
        }
        _ => Vec::new(),
    }
}

fn port_for_discovery<'a>(node: EnrolledNode<'a>) -> Option<&'a RdmaPort> {
    let may_discover = |port: &&RdmaPort| port.details.as_ref().is_some_and(|it| it.may_discover);
    ports(node).into_iter().find(may_discover)
}

/// The answer is large, so the scout has this probe only until it has given one.
pub(super) fn probe(cx: &Context, node: EnrolledNode) -> Option<Probe> {
    if cx.hardware.discovery.scout.as_ref() != Some(node.name) {
        return None;
    }
    let port = port_for_discovery(node)?;
    let script = include_str!("../../../../scripts/ibnetdiscover.sh");
    let words = [
        "sh",
        "-c",
        script,
        PROBE,
        &port.device,
        &port.port.to_string(),
    ];
    let command = Kind::Command(step::argv(&words, DISCOVERY_SECONDS));
    Some(Probe {
        independent_of_tasks: true,
        ..probe::new(PROBE, command, DISCOVERY_SECONDS * 1000)
    })
}

pub(super) fn on_nvlink_domain(
    cx: &Context,
    node: EnrolledNode,
    findings: &Findings,
) -> Option<Action> {
    node.pool.topology_labels.as_ref()?;
    let domain = findings.nvlink_domain.as_ref()?;
    let mut location = cx.hardware.location_of(node.name);
    let before = location.nvlink_domain.replace(domain.clone());
    (before.as_ref() != Some(domain)).then(|| Action::SetLocation(node.name.clone(), location))
}

impl Planner {
    pub(super) fn discover_topology(&mut self, now: Time) {
        let cx = &self.context;
        let discovery = &cx.hardware.discovery;
        let Some(name) = discovery.scout.clone() else {
            if !discovery.changed.is_within(PAUSE, now) {
                self.choose_scout(now);
            }
            return;
        };
        let scout = cx.node(&name).filter(|node| node.is_connected());
        let limit = Duration::from_secs(2 * u64::from(DISCOVERY_SECONDS));
        let is_at_it = scout.is_some_and(|node| !node.probes().0.contains_key(PROBE));
        if is_at_it && discovery.changed.is_within(limit, now) {
            return;
        }
        let output = scout.and_then(|node| node.state.probes().found(PROBE));
        let locations = output
            .map(|it| locate(cx, &Map::parse(it)))
            .unwrap_or_default();

        let cx = &mut self.context;
        let discovery = &mut cx.hardware.discovery;
        discovery.scout = None;
        discovery.changed = now;
        discovery.covered.insert(name.clone());
        discovery.covered.extend(locations.keys().cloned());
        cx.fleet.invalidate(name);
        for (name, location) in locations {
            if location != self.context.hardware.location_of(&name) {
                self.execute([Action::SetLocation(name, location)], now);
            }
        }
    }

    fn choose_scout(&mut self, now: Time) {
        let discovery = &mut self.context.hardware.discovery;
        if !discovery.refreshed.is_within(REFRESH, now) {
            discovery.covered.clear();
            discovery.refreshed = now;
        }
        let cx = &self.context;
        let may_scout = |node: &EnrolledNode| {
            !cx.hardware.discovery.covered.contains(node.name)
                && port_for_discovery(*node).is_some()
                && node.journal_has(INSTALLATION)
        };
        let scout = cx.nodes().find(may_scout).map(|node| node.name.clone());
        let cx = &mut self.context;
        cx.hardware.discovery.changed = now;
        cx.hardware.discovery.scout.clone_from(&scout);
        if let Some(scout) = scout {
            cx.fleet.invalidate(scout);
        }
    }
}

/// The new locations of the nodes that are on this map.
fn locate(cx: &Context, map: &Map) -> BTreeMap<NodeName, Location> {
    let mut leaves = BTreeMap::new();
    for node in cx.nodes() {
        let details = ports(node)
            .into_iter()
            .filter_map(|port| port.details.as_ref());
        let own = map.leaves_of(details.map(|it| it.guid.as_str()));
        if !own.is_empty() {
            leaves.insert(node.name, own);
        }
    }
    let spines = BTreeMap::from_iter(leaves.iter().map(|(name, own)| (*name, map.spines_of(own))));
    let leaf_names = groups::name_groups(&leaves, |name| cx.hardware.location_of(name).leaf);
    let spine_names = groups::name_groups(&spines, |name| cx.hardware.location_of(name).spine);
    let locate = |name: &NodeName| {
        let leaf = leaf_names.get(&name).cloned();
        let location = Location {
            // Kueue leaves out a Node that lacks a level, so a lone switch is its own spine.
            spine: spine_names.get(&name).cloned().or(leaf.clone()),
            leaf,
            ..cx.hardware.location_of(name)
        };
        (name.clone(), location)
    };
    leaves.keys().copied().map(locate).collect()
}

//! The results of the fabric tests, for `muster fabric report` and the page's heat map.

use std::collections::BTreeSet;

use muster_proto::PoolName;
use muster_proto::v1::{self, FabricReport, NodeFabricResult};

use crate::model::{PortResult, PortVerdict, Time};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::{Planner, fabric_tests};
use crate::render::fabric;

impl Planner {
    /// It has every node of this pool, or of all pools, that has `infiniband.test`.
    pub fn fabric_report(&self, pool: Option<&PoolName>, now: Time) -> FabricReport {
        let cx = self.context();
        FabricReport {
            nodes: results(cx, pool),
            testing: cx
                .fabric_tests
                .pools_under_test()
                .map(ToString::to_string)
                .collect(),
            now_ms: now.0,
        }
    }
}

/// In the order of the pools, and then of the nodes.
pub(super) fn results(cx: &Context, pool: Option<&PoolName>) -> Vec<NodeFabricResult> {
    let asked = cx
        .nodes()
        .filter(|node| pool.is_none_or(|pool| node.record.pool == *pool));
    let tested = asked.filter(|node| fabric_tests::settings(node.pool).is_some());
    let mut nodes = Vec::from_iter(tested.map(|node| of_node(cx, node)));
    nodes.sort_by(|one, other| one.pool.cmp(&other.pool));
    // Ports that are not used, such as those for storage, leave gaps among the rails' numbers.
    for pool in nodes.chunk_by_mut(|one, other| one.pool == other.pool) {
        let used = BTreeSet::from_iter(
            pool.iter()
                .flat_map(|node| &node.ports)
                .map(|port| port.rail),
        );
        for port in pool.iter_mut().flat_map(|node| &mut node.ports) {
            port.rail = u32::try_from(used.range(..port.rail).count()).unwrap_or(u32::MAX);
        }
    }
    nodes
}

fn of_node(cx: &Context, node: EnrolledNode) -> NodeFabricResult {
    let record = cx.fabric_tests.record_of(node.name);
    let mut ports = Vec::from_iter(record.ports.iter().map(shown));
    if let (Some(wanted), Some(facts)) = (node.pool.fabric(), node.facts()) {
        for (rail, port) in fabric::usable_ports(&wanted, &facts.rdma_ports) {
            let name = fabric::name_of(port);
            if ports.iter().all(|it| it.name != name) {
                ports.push(v1::PortResult {
                    name,
                    rail,
                    verdict: PortVerdict::Untested.to_string(),
                    ..v1::PortResult::default()
                });
            }
        }
        for port in &mut ports {
            let found = facts
                .rdma_ports
                .iter()
                .find(|it| fabric::name_of(it) == port.name);
            if let Some(details) = found.and_then(|it| it.details.as_ref()) {
                port.guid = plain(&details.guid);
                port.pci_address = plain(&details.pci_address);
            }
        }
    }
    ports.sort_by_key(|port| port.rail);
    let note = match record.untested {
        _ if record.is_waived => "an operator has let it in".to_owned(),
        Some(why) => why.to_string(),
        None => String::new(),
    };
    NodeFabricResult {
        node: node.name.to_string(),
        pool: node.record.pool.to_string(),
        machine_ids: node.record.machine_ids.clone(),
        note,
        ports,
    }
}

fn plain(text: &str) -> String {
    muster_proto::text::excerpt(&muster_proto::text::printable(text), 32)
}

fn shown(result: &PortResult) -> v1::PortResult {
    let gigabits = |mbps: u32| f64::from(mbps) / 1000.0;
    let best = result.best.as_ref();
    v1::PortResult {
        name: result.name.clone(),
        rail: result.rail,
        verdict: result.verdict.to_string(),
        sent_gbps: best.map(|it| gigabits(it.sent_mbps)),
        received_gbps: best.map(|it| gigabits(it.received_mbps)),
        partner: best.map(|it| it.partner.to_string()).unwrap_or_default(),
        rail_median_gbps: gigabits(result.median_mbps),
        mark_gbps: gigabits(result.mark_mbps),
        detail: result.detail.clone(),
        tested_ms: result.at.0,
        ..v1::PortResult::default()
    }
}

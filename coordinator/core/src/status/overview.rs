//! What the load balancers send to, the state of the InfiniBand ports, and one node's details.

use muster_proto::NodeName;
use muster_proto::v1::{Backend, Balancer, NodeFabric, OverviewResponse};

use super::certificates;
use crate::model::{PortVerdict, Time};
use crate::planner::Planner;
use crate::planner::assignment::corrections;
use crate::planner::context::{Context, EnrolledNode};
use crate::render::fabric;
use crate::spec::Role;

const MOST_FABRICS: usize = 256;

impl Planner {
    /// Leaves out the timelines, which the planner does not have.
    pub fn overview(&self) -> OverviewResponse {
        let cx = self.context();
        let mut fabrics: Vec<_> = cx.nodes().filter_map(|node| fabric_of(cx, node)).collect();
        let fabric_count = u32::try_from(fabrics.len()).unwrap_or(u32::MAX);
        // Nodes with faults come first, so that the limit leaves out only sound ones.
        fabrics.sort_by_key(|node| {
            (
                node.lack.is_empty(),
                node.ports.iter().all(|port| port.fault.is_empty()),
            )
        });
        fabrics.truncate(MOST_FABRICS);
        let mut results = super::fabric::results(cx, None);
        let fabric_result_count = u32::try_from(results.len()).unwrap_or(u32::MAX);
        let passed = PortVerdict::Passed.to_string();
        results.sort_by_key(|node| node.ports.iter().all(|port| port.verdict == passed));
        results.truncate(MOST_FABRICS);
        OverviewResponse {
            balancers: cx
                .with_role(Role::LoadBalancer)
                .map(|node| balancer(cx, node))
                .collect(),
            fabrics,
            fabric_count,
            fabric_results: results,
            fabric_result_count,
            ..OverviewResponse::default()
        }
    }

    /// The ports, facts and certificates of one node. It is empty if no such node is enrolled.
    pub fn overview_of(&self, name: &NodeName, now: Time) -> OverviewResponse {
        let cx = self.context();
        let Some(node) = cx.node(name) else {
            return OverviewResponse::default();
        };
        let fabric = fabric_of(cx, node);
        OverviewResponse {
            fabric_count: fabric.is_some().into(),
            fabrics: Vec::from_iter(fabric),
            facts: node.facts().cloned(),
            certificates: certificates::of_node(cx, node, now),
            ..OverviewResponse::default()
        }
    }
}

fn fabric_of(cx: &Context, node: EnrolledNode) -> Option<NodeFabric> {
    let wanted = node.pool.fabric()?;
    let ports = fabric::ports_at(
        corrections::revision_of(cx, node),
        &node.facts()?.rdma_ports,
    );
    Some(NodeFabric {
        node: node.name.to_string(),
        lack: fabric::choose(&wanted, &ports).err().unwrap_or_default(),
        ports: fabric::port_map(&wanted, &ports),
        expected: u32::try_from(fabric::ports_needed(&wanted)).unwrap_or(u32::MAX),
    })
}

fn balancer(cx: &Context, node: EnrolledNode) -> Balancer {
    let mut backends = Vec::new();
    for (name, address) in node.observed().backends.present().into_iter().flatten() {
        let server = cx.fleet.get(name).filter(|server| server.is_connected());
        backends.push(Backend {
            node: name.to_string(),
            address: address.to_string(),
            serving: server.map(|server| server.observed().serves_api),
            not_started: !cx.spec().kubernetes.start,
        });
    }
    Balancer {
        node: node.name.to_string(),
        online: node.is_connected(),
        backends,
    }
}

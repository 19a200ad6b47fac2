//! The tests that a node is given.

use muster_proto::v1::check::Kind;
use muster_proto::v1::{ConnectCheck, Handshake, Probe};
use muster_proto::{Host, capability};

use super::{KUBELET_PORT, peers};
use crate::distro::services;
use crate::model::Intent;
use crate::planner::assignment::target;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::observed::symptoms::{CLOCK_PROBE, Destination, MACHINE_PROBE};
use crate::render::{API_PORT, probe};
use crate::spec::Role;

const MACHINE_INTERVAL_MS: u32 = 30_000;
const CONNECTION_INTERVAL_MS: u32 = 15_000;
/// For a test that has failed, and for a node that is unwell.
const CLOSE_INTERVAL_MS: u32 = 4000;
/// A lost packet is sent again after a second.
const CONNECT_TIMEOUT_MS: u32 = 2500;

pub(crate) fn of(cx: &Context, node: EnrolledNode) -> Vec<Probe> {
    let is_unwell = cx.examinations.unwell.contains(node.name);
    let is_at_work =
        node.has_joined() || (node.pool.has(Role::LoadBalancer) && node.record.was_ready);
    if cx.lifecycle().is_none() || node.is_sandboxed() || !(is_at_work || is_unwell) {
        return Vec::new();
    }

    let machine = services::diagnosis(target::place(cx, node));
    let mut probes = Vec::new();
    if is_unwell {
        probes.push(probe::new(MACHINE_PROBE, machine, CLOSE_INTERVAL_MS));
        probes.push(probe::new(
            CLOCK_PROBE,
            services::clock(),
            CLOSE_INTERVAL_MS,
        ));
    } else {
        probes.push(probe::new(MACHINE_PROBE, machine, MACHINE_INTERVAL_MS));
    }
    if node.pool.is_in_cluster() && !node.agent_lacks(capability::CONNECT) {
        let destinations = destinations(cx, node).into_iter();
        probes.extend(destinations.filter_map(|destination| connection(cx, node, destination)));
    }
    probes
}

/// The port at which a member calls the endpoint.
pub(super) fn api_port(cx: &Context) -> u16 {
    let foreign = cx.spec().kubernetes.join.as_ref();
    foreign.map_or(API_PORT, |url| url.port)
}

pub(super) fn is_joining(cx: &Context, node: EnrolledNode) -> bool {
    matches!(cx.jobs.intent_of_node(node.name), Some(Intent::Join { .. }))
}

/// The ports of the endpoint that the node needs now.
pub(super) fn endpoint_ports(cx: &Context, node: EnrolledNode) -> Vec<u16> {
    if is_joining(cx, node) && !cx.config.is_workers_only() {
        let listeners = cx.config.distro().listeners().iter();
        listeners.map(|listener| listener.port).collect()
    } else {
        vec![api_port(cx)]
    }
}

fn destinations(cx: &Context, node: EnrolledNode) -> Vec<Destination> {
    let mut destinations = Vec::from_iter(
        endpoint_ports(cx, node)
            .into_iter()
            .map(Destination::Endpoint),
    );
    destinations.extend(
        peers::addresses(cx, node)
            .into_iter()
            .map(|(_, address)| Destination::Node(address)),
    );
    if cx.is_observer(node.name) {
        let kubelets = cx.examinations.kubelets.values().copied();
        destinations.extend(kubelets.map(Destination::Node));
    }
    destinations
}

fn connection(cx: &Context, node: EnrolledNode, destination: Destination) -> Option<Probe> {
    let (host, port) = match destination {
        Destination::Endpoint(port) => (cx.view().endpoint.clone()?, port),
        Destination::Node(address) => (Host::Ip(address.ip()), address.port()),
    };
    let symptoms = node.observed().symptoms.as_ref();
    let interval_ms = if symptoms.is_some_and(|it| it.has_failed_to_reach(destination)) {
        CLOSE_INTERVAL_MS
    } else {
        CONNECTION_INTERVAL_MS
    };
    // The API server is the only one of these that logs nothing for a bare connection.
    let handshake = match destination {
        Destination::Endpoint(_) => None,
        Destination::Node(address) if address.port() == KUBELET_PORT => Some(Handshake::default()),
        Destination::Node(_) => Some(services::etcd_peer_handshake(target::place(cx, node))),
    };
    let check = ConnectCheck {
        handshake,
        host: host.to_string(),
        port: port.into(),
        timeout_ms: CONNECT_TIMEOUT_MS,
    };
    Some(probe::new(
        &destination.probe_name(),
        Kind::Connect(check),
        interval_ms,
    ))
}

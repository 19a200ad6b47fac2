//! Which of etcd's members cannot reach one another, and at which end the fault most likely is.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use muster_proto::NodeName;
use muster_proto::v1::ConnectFailure;

use super::probes::is_joining;
use crate::model::{Diagnosis, Time};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::observed::health;
use crate::planner::observed::symptoms::Destination;
use crate::spec::Role;

const CLIENT_PORT: u16 = 2379;
const PEER_PORT: u16 = 2380;

/// One server cannot reach another's etcd.
struct BrokenLink<'a> {
    from: &'a NodeName,
    to: &'a NodeName,
    port: u16,
    failure: ConnectFailure,
}

impl<'a> BrokenLink<'a> {
    fn other_end(&self, name: &NodeName) -> Option<&'a NodeName> {
        if self.from == name {
            Some(self.to)
        } else {
            (self.to == name).then_some(self.from)
        }
    }
}

/// The ports of other servers' etcd that this node needs.
pub(super) fn addresses<'a>(
    cx: &'a Context,
    node: EnrolledNode,
) -> Vec<(EnrolledNode<'a>, SocketAddr)> {
    let mut ports = Vec::new();
    if node.pool.has(Role::Etcd) {
        ports.push(PEER_PORT);
    }
    // A server without etcd keeps its data in the others'. While its API serves, it reaches them.
    let lacks_data = !node.pool.has(Role::Etcd) && !node.observed().serves_api;
    if node.pool.is_server() && (is_joining(cx, node) || lacks_data) {
        ports.push(CLIENT_PORT);
    }
    let mut addresses = Vec::new();
    for port in ports {
        for peer in cx.with_role(Role::Etcd) {
            if let Some(address) = peer.record.address
                && peer.name != node.name
                && cx.has_cluster_data(peer)
            {
                addresses.push((peer, SocketAddr::new(address, port)));
            }
        }
    }
    addresses
}

fn broken_links(cx: &Context, now: Time) -> Vec<BrokenLink<'_>> {
    let mut links = Vec::new();
    for server in cx.servers() {
        let Some(symptoms) = &server.observed().symptoms else {
            continue;
        };
        for (peer, address) in addresses(cx, server) {
            let Some(failed) = symptoms.confirmed_failure(Destination::Node(address), now) else {
                continue;
            };
            // A machine that is off, and an etcd that does not run, have their own reasons.
            let is_up = peer.observed().at > failed.since;
            let may_listen =
                failed.failure != ConnectFailure::Refused || health::etcd_is_healthy(cx, peer, now);
            if is_up && may_listen {
                links.push(BrokenLink {
                    from: server.name,
                    to: peer.name,
                    port: address.port(),
                    failure: failed.failure,
                });
            }
        }
    }
    links
}

/// A broken link is laid at the end that has lost more peers, or at both ends if neither has.
pub(super) fn diagnose(cx: &Context, node: EnrolledNode, now: Time) -> Option<Diagnosis> {
    if !node.pool.is_server() {
        return None;
    }
    let links = broken_links(cx, now);
    let lost_peers = |name: &NodeName| {
        BTreeSet::from_iter(links.iter().filter_map(|link| link.other_end(name))).len()
    };
    let is_own = |link: &&BrokenLink| {
        let other = link.other_end(node.name);
        other.is_some_and(|other| lost_peers(other) <= lost_peers(node.name))
    };
    let (outgoing, incoming): (Vec<_>, Vec<_>) = links
        .iter()
        .filter(is_own)
        .partition(|link| link.from == node.name);

    let first = outgoing.first().or(incoming.first())?;
    let peers_of = |links: &[&BrokenLink]| {
        let alike = links.iter().filter(|link| link.port == first.port);
        alike
            .filter_map(|link| link.other_end(node.name))
            .cloned()
            .collect()
    };
    let BrokenLink { port, failure, .. } = **first;
    Some(if outgoing.is_empty() {
        Diagnosis::UnreachedByPeers {
            peers: peers_of(&incoming),
            port,
            failure,
        }
    } else {
        Diagnosis::PeersUnreachable {
            peers: peers_of(&outgoing),
            port,
            failure,
        }
    })
}

//! Picks a node's address among those that it reports.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use muster_proto::Host;
use muster_proto::v1::Facts;

use crate::model::Reason;
use crate::planner::context::{Context, EnrolledNode};
use crate::spec::{Pool, Role, Spec};

#[derive(Clone, Copy)]
struct Reported {
    address: IpAddr,
    has_default_route: bool,
}

impl Reported {
    fn is_usable(self, ranges: &[IpNet]) -> bool {
        if ranges.is_empty() {
            self.has_default_route
        } else {
            ranges.iter().any(|range| range.contains(&self.address))
        }
    }
}

/// The addresses of the machine's interfaces, and the one from which it reaches the coordinator.
/// The floating address is never among them.
fn reported(spec: &Spec, facts: &Facts) -> Vec<Reported> {
    let mut all = Vec::new();
    for entry in &facts.addresses {
        if let Ok(address) = entry.address.parse() {
            all.push(Reported {
                address,
                has_default_route: entry.default_route,
            });
        }
    }
    if let Ok(address) = facts.link_address.parse::<IpAddr>()
        && (facts.sandboxed || !address.is_loopback())
    {
        all.push(Reported {
            address,
            has_default_route: true,
        });
    }
    all.retain(|it| Some(it.address) != spec.endpoint.floating);
    all
}

pub(crate) fn of(cx: &Context, node: EnrolledNode, facts: &Facts) -> Result<IpAddr, Reason> {
    choose(
        cx.spec(),
        facts,
        inherited(cx, node, facts).or(node.record.address),
        prefers_ipv6(cx.spec(), node.pool),
    )
}

/// keepalived's peers talk in the family of the address that they share.
fn prefers_ipv6(spec: &Spec, pool: &Pool) -> bool {
    match spec.endpoint.floating {
        Some(floating) if pool.has(Role::LoadBalancer) => floating.is_ipv6(),
        _ => {
            let first_range = spec.kubernetes.service_cidrs.first();
            first_range.is_some_and(|range| range.addr().is_ipv6())
        }
    }
}

/// A load balancer that has been given its predecessor's address goes by that one.
fn inherited(cx: &Context, node: EnrolledNode, facts: &Facts) -> Option<IpAddr> {
    let Some(Host::Ip(endpoint)) = cx.formation.endpoint() else {
        return None;
    };
    let is_endpoint = node.pool.has(Role::LoadBalancer) && cx.spec().endpoint_role().is_some();
    (is_endpoint
        && facts
            .addresses
            .iter()
            .any(|own| own.address == endpoint.to_string()))
    .then_some(*endpoint)
}

/// With `node-cidrs`, no other address is ever substituted. An address that is still there is
/// kept, so that a floating one cannot displace it.
fn choose(
    spec: &Spec,
    facts: &Facts,
    previous: Option<IpAddr>,
    ipv6_first: bool,
) -> Result<IpAddr, Reason> {
    if let Ok(given) = facts.given_address.parse() {
        if Some(given) == spec.endpoint.floating {
            return Err(Reason::Unfit(format!(
                "its agent's `--address` is the floating address {given}, and must be one of its own"
            )));
        }
        return Ok(given);
    }
    let all = reported(spec, facts);
    let ranges = &spec.network.node_cidrs;
    let is_previous = |address| previous == Some(address);
    let usable = all
        .iter()
        .filter(|it| it.is_usable(ranges) || (ranges.is_empty() && is_previous(it.address)))
        .map(|it| it.address);
    if let Some(best) = usable.min_by_key(|it| (!is_previous(*it), it.is_ipv6() != ipv6_first)) {
        return Ok(best);
    }
    if ranges.is_empty() || all.is_empty() {
        return Err(Reason::NoAddress);
    }
    let found: BTreeSet<_> = all.iter().map(|it| it.address.to_string()).collect();
    Err(Reason::NoAddressInRange(Vec::from_iter(found).join(", ")))
}

/// One address of each of the cluster's families, in their order. `node-cidrs` bind only their own
/// family.
pub(super) fn for_families(
    spec: &Spec,
    facts: &Facts,
    chosen: IpAddr,
) -> Result<Vec<IpAddr>, Reason> {
    let pick = |ipv6: bool| {
        let mut ranges = spec.network.node_cidrs.clone();
        ranges.retain(|range| range.addr().is_ipv6() == ipv6);
        let usable = reported(spec, facts)
            .into_iter()
            .filter(|it| it.is_usable(&ranges));
        let mut candidates = std::iter::once(chosen).chain(usable.map(|it| it.address));
        let found = candidates.find(|address| address.is_ipv6() == ipv6);
        found.ok_or(Reason::NoAddressOf(if ipv6 { "IPv6" } else { "IPv4" }))
    };
    let picked = spec
        .kubernetes
        .service_cidrs
        .iter()
        .map(|range| pick(range.addr().is_ipv6()))
        .collect();
    match picked {
        // Under --root a machine has no interfaces.
        Err(_) if facts.sandboxed => Ok(vec![chosen]),
        picked => picked,
    }
}

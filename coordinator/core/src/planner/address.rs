//! Picks a node's address among those that it reports.

use std::collections::BTreeSet;
use std::net::IpAddr;

use muster_proto::v1::Facts;

use crate::model::Reason;
use crate::spec::Spec;

/// With `node-cidrs`, no other address is ever substituted. An address that is still there is
/// kept, so that a floating one cannot displace it.
pub fn choose(spec: &Spec, facts: &Facts, previous: Option<IpAddr>) -> Result<IpAddr, Reason> {
    if let Ok(given) = facts.given_address.parse() {
        return Ok(given);
    }
    let own = facts
        .addresses
        .iter()
        .filter_map(|entry| Some((entry.address.parse::<IpAddr>().ok()?, entry.default_route)));
    let link = facts
        .link_address
        .parse::<IpAddr>()
        .ok()
        .filter(|address| facts.sandboxed || !address.is_loopback());
    let all: Vec<_> = own.chain(link.map(|address| (address, true))).collect();
    let ranges = &spec.network.node_cidrs;
    let mut usable: Vec<_> = all
        .iter()
        .filter(|(address, routed)| {
            if ranges.is_empty() {
                *routed || previous == Some(*address)
            } else {
                ranges.iter().any(|range| range.contains(address))
            }
        })
        .map(|(address, _)| *address)
        .collect();
    let ipv6_first =
        spec.kubernetes.service_cidrs.first().is_some_and(|range| range.addr().is_ipv6());
    usable.sort_by_key(|address| (previous != Some(*address), address.is_ipv6() != ipv6_first));
    usable.first().copied().ok_or_else(|| {
        let found: BTreeSet<_> = all.iter().map(|(address, _)| address.to_string()).collect();
        if ranges.is_empty() || found.is_empty() {
            Reason::NoAddress
        } else {
            Reason::NoAddressInRange(Vec::from_iter(found).join(", "))
        }
    })
}

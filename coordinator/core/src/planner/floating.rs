//! `endpoint.floating`: what each load balancer's keepalived is told, and who holds the address.
//!
//! keepalived alone decides where the address is. The planner only reads that from the machines'
//! addresses, so the address moves just as well without a coordinator.

use std::collections::BTreeSet;
use std::net::IpAddr;

use muster_proto::NodeName;
use muster_proto::v1::{Impact, Step};

use super::assignment::is_running;
use super::context::{Context, EnrolledNode};
use super::observed::{Check, FileState};
use crate::model::{Purpose, Reason, RolloutStage};
use crate::render::keepalived::{self, Member, Peers, Sharing};
use crate::render::probe;
use crate::spec::Role;

/// The view's part about the floating address. It is empty if the spec has none.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Floating {
    /// Every load balancer whose address is known.
    balancers: Peers,
    /// The connected load balancers that have the address. There should be just one.
    pub holders: BTreeSet<NodeName>,
    /// Those that could serve at the address, and that no operation is about to disturb.
    pub serving: BTreeSet<NodeName>,
    /// Those that a holder does not send its advertisements to yet.
    unknown_to_holder: BTreeSet<NodeName>,
}

pub(super) fn survey(cx: &Context) -> Floating {
    let mut view = Floating::default();
    let Some(floating) = cx.spec().endpoint.floating else {
        return view;
    };
    for node in cx.with_role(Role::LoadBalancer) {
        if let Some(address) = node.record.address {
            view.balancers.insert(node.name.clone(), address);
        }
        if interface_with(node, floating).is_some() {
            view.holders.insert(node.name.clone());
        }
        let passes_api_on = node.observed().serves_api || !cx.spec().starts_kubernetes();
        if passes_api_on
            && node.observed().keepalived == Check::Passed
            && !cx.operations.is_out_of_service(node.name)
        {
            view.serving.insert(node.name.clone());
        }
    }
    for holder in view.holders.iter().filter_map(|name| cx.node(name)) {
        let Some(sharing) = holder.observed().sharing.present() else {
            continue;
        };
        for (name, address) in &view.balancers {
            if name != holder.name && sharing.peers.get(name) != Some(address) {
                view.unknown_to_holder.insert(name.clone());
            }
        }
    }
    view
}

fn interface_with<'a>(node: EnrolledNode<'a>, address: IpAddr) -> Option<&'a str> {
    let mut entries = node.state.facts()?.addresses.iter();
    let entry = entries.find(|entry| entry.address.parse() == Ok(address))?;
    Some(&entry.interface)
}

/// Whether muster has put keepalived into service on this node, and has not taken it out again.
pub(super) fn has_keepalived(node: EnrolledNode) -> bool {
    node.journal_has(keepalived::CONFIG_STEP)
}

/// Whether this load balancer shares an address, or is to.
pub(super) fn concerns(cx: &Context, balancer: EnrolledNode) -> bool {
    cx.spec().endpoint.floating.is_some() || has_keepalived(balancer)
}

/// Whether the API has been asked for through this load balancer, and has not answered.
pub(super) fn is_known_not_to_serve(balancer: EnrolledNode) -> bool {
    balancer.probes().0.contains_key(probe::API) && !balancer.observed().serves_api
}

/// A load balancer's steps for keepalived. They come after those for HAProxy.
pub(super) fn steps(
    cx: &Context,
    balancer: EnrolledNode,
    address: IpAddr,
) -> Result<Vec<Step>, Reason> {
    let step = cx.operations.step_of(balancer.name);
    let is_leaving = step
        .is_some_and(|step| step.purpose == Purpose::Remove && step.stage == RolloutStage::Leaving);
    match cx.spec().endpoint.floating {
        Some(floating) if !is_leaving => share(cx, balancer, address, floating),
        _ if !has_keepalived(balancer) => Ok(Vec::new()),
        _ => {
            // Clients may still use the address, so a running load balancer gives it up only with
            // consent. Until then the removal of its config is held.
            let may_stop = is_leaving
                || !is_running(cx, balancer)
                || step.is_some_and(|step| step.stage == RolloutStage::Released);
            let mut steps = Vec::new();
            let mut removal = keepalived::remove_config();
            if may_stop {
                steps.extend(keepalived::stop());
            }
            if !is_leaving {
                removal.set_impact(Impact::Restart);
            }
            steps.push(removal);
            Ok(steps)
        }
    }
}

fn share(
    cx: &Context,
    balancer: EnrolledNode,
    address: IpAddr,
    floating: IpAddr,
) -> Result<Vec<Step>, Reason> {
    let member = member(balancer, address, floating)?;
    let present = match &balancer.observed().sharing {
        FileState::Present(sharing) => Some(sharing),
        FileState::Absent | FileState::Damaged => None,
        FileState::Unknown => {
            let error = balancer.probes().first_error(&[keepalived::CURRENT]);
            return Err(error.map_or(Reason::Inspecting, |error| Reason::Unreadable(error.into())));
        }
    };
    let view = &cx.view().floating;
    // It would hear no advertisement, and take the address too.
    if !has_keepalived(balancer)
        && view.unknown_to_holder.contains(balancer.name)
        && let Some(holder) = view.holders.first()
    {
        return Err(Reason::UnknownToHolder(holder.clone()));
    }

    let present_peers = present.map(|it| it.peers.clone()).unwrap_or_default();
    let peers = choose_peers(&member, present_peers, &view.balancers, |name| {
        is_known_to_be_gone(cx, name)
    });
    let config = keepalived::config(&member, &Sharing { floating, peers })
        .map_err(|error| Reason::Unfit(format!("its keepalived config cannot be made: {error}")))?;
    let gives_up_address = present.is_some_and(|it| it.floating != floating);
    let impact = if gives_up_address {
        Impact::Restart
    } else {
        Impact::Reload
    };
    let mut steps = keepalived::steps(&member, config, impact);
    steps.extend(hand_over(cx, balancer));
    Ok(steps)
}

fn member(balancer: EnrolledNode, address: IpAddr, floating: IpAddr) -> Result<Member, Reason> {
    let interface = interface_with(balancer, address);
    if !balancer.is_sandboxed() {
        if address.is_ipv6() != floating.is_ipv6() {
            return Err(Reason::Unfit(format!(
                "its address {address} is not of the same family as the floating address {floating}"
            )));
        }
        if interface.is_none() {
            return Err(Reason::Unfit(format!(
                "none of its interfaces has its address {address}, so the floating address has no place"
            )));
        }
    }
    Ok(Member {
        name: balancer.name,
        address,
        interface,
    })
}

/// A store that was lost knows no load balancers, which is no evidence that they are gone. So each
/// keeps the peers that it has, unless they are known to be gone.
fn choose_peers(
    member: &Member,
    mut present: Peers,
    enrolled: &Peers,
    is_known_to_be_gone: impl Fn(&NodeName) -> bool,
) -> Peers {
    let can_be_peer = |name: &NodeName, address: &mut IpAddr| {
        name != member.name
            && *address != member.address
            && address.is_ipv6() == member.address.is_ipv6()
    };
    present.retain(can_be_peer);

    let mut peers = enrolled.clone();
    for (name, address) in &present {
        let is_address_taken = enrolled.values().any(|other| other == address);
        if !is_address_taken && !is_known_to_be_gone(name) {
            peers.entry(name.clone()).or_insert(*address);
        }
    }
    peers.retain(can_be_peer);
    // Without a peer keepalived changes to multicast, and lets go of the address as it does so. The
    // last peer therefore stays until there is another.
    if peers.is_empty() { present } else { peers }
}

fn is_known_to_be_gone(cx: &Context, name: &NodeName) -> bool {
    if let Some(node) = cx.node(name) {
        return !node.pool.has(Role::LoadBalancer);
    }
    let mut revoked = cx.admissions.revoked_keys().map(|(_, revoked)| revoked);
    are_all_enrolled(cx) || revoked.any(|revoked| revoked.name == *name && !revoked.inherited)
}

fn are_all_enrolled(cx: &Context) -> bool {
    cx.with_role(Role::LoadBalancer).count() >= cx.spec().expected(Role::LoadBalancer) as usize
}

/// The step with which the only holder gives the address to another, before it is disturbed.
fn hand_over(cx: &Context, balancer: EnrolledNode) -> Option<Step> {
    let view = &cx.view().floating;
    let step = cx.operations.step_of(balancer.name)?;
    let is_due = step.stage == RolloutStage::Drained
        && view.holders.iter().eq([balancer.name])
        && !view.serving.is_empty();
    if !is_due {
        return None;
    }
    // If nobody has taken over, it is tried again after `node retry`, or once another has returned.
    let mut occasion = format!("{} {}", step.since.0, balancer.record.retried.0);
    for other in view.serving.iter().filter_map(|name| cx.node(name)) {
        occasion += &format!(" {} {}", other.name, other.offline_since.0);
    }
    Some(keepalived::hand_over(&occasion))
}

/// Whether this load balancer does its part, and the address is on exactly one machine.
pub(super) fn check(cx: &Context, balancer: EnrolledNode) -> Result<(), Reason> {
    let Some(floating) = cx.spec().endpoint.floating else {
        return Ok(());
    };
    match &balancer.observed().keepalived {
        Check::Passed => {}
        Check::Unknown => return Err(Reason::Inspecting),
        Check::Failed(_) => return Err(Reason::KeepalivedStopped(balancer.name.clone())),
    }
    let holders = &cx.view().floating.holders;
    if holders.len() > 1 && holders.contains(balancer.name) {
        let names = Vec::from_iter(holders.iter().map(NodeName::as_str));
        return Err(Reason::SeveralHolders {
            floating,
            holders: names.join(" and "),
        });
    }
    // One that is not connected may hold it, and has a reason of its own.
    let mut balancers = cx.with_role(Role::LoadBalancer);
    if holders.is_empty() && are_all_enrolled(cx) && balancers.all(|it| it.facts().is_some()) {
        return Err(Reason::NoHolder(floating));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peers(balancers: &[(&str, u8)]) -> Peers {
        let peer = |(name, host): &(&str, u8)| (name.parse().unwrap(), [10, 0, 0, *host].into());
        balancers.iter().map(peer).collect()
    }

    fn chosen(present: &[(&str, u8)], enrolled: &[(&str, u8)]) -> Peers {
        let member = Member {
            name: &"own".parse().unwrap(),
            address: [10, 0, 0, 9].into(),
            interface: None,
        };
        choose_peers(&member, peers(present), &peers(enrolled), |name| {
            name.as_str() == "removed"
        })
    }

    #[test]
    fn a_peer_stays_until_it_is_known_to_be_gone_or_another_has_its_address() {
        let present = [("unheard", 1), ("removed", 2), ("moved", 3), ("renamed", 5)];
        assert_eq!(
            chosen(&present, &[("own", 9), ("moved", 4), ("new", 5)]),
            peers(&[("unheard", 1), ("moved", 4), ("new", 5)])
        );
    }

    #[test]
    fn the_last_peer_stays_until_there_is_another() {
        let removed = [("removed", 2)];
        assert_eq!(chosen(&removed, &[("own", 9)]), peers(&removed));
        assert_eq!(chosen(&removed, &[("new", 3)]), peers(&[("new", 3)]));
    }
}

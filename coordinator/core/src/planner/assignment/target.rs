//! What renderers and distros are told of a node.

use std::net::IpAddr;

use muster_proto::Host;
use muster_proto::v1::Facts;

use super::{address, corrections};
use crate::distro::{Place, Target};
use crate::model::Reason;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::view::known_endpoint;
use crate::render::templates::{Scope, Subject};

pub(crate) fn cluster_scope(cx: &Context) -> Scope<'_> {
    Scope::with_cache(
        cx.spec(),
        cx.config.inputs(),
        known_endpoint(cx).cloned(),
        cx.rosters.get(),
        cx.rosters.cache().clone(),
    )
}

pub(super) fn scope<'a>(
    cx: &'a Context,
    node: EnrolledNode<'a>,
    facts: &'a Facts,
    address: Result<IpAddr, Reason>,
) -> Scope<'a> {
    let subject = Subject {
        name: node.name,
        pool: &node.state.record.pool,
        facts,
        address,
    };
    Scope {
        revision: corrections::revision_of(cx, node),
        ..cluster_scope(cx).for_node(subject)
    }
}

pub(crate) fn place<'a>(cx: &'a Context, node: EnrolledNode<'a>) -> Place<'a> {
    Place {
        spec: cx.spec(),
        pool: node.pool,
        name: node.name,
        probes: node.state.probes(),
        sandboxed: node.is_sandboxed(),
        member: node.has_joined(),
    }
}

pub(crate) fn of<'a>(cx: &'a Context, node: EnrolledNode<'a>) -> Result<Target<'a>, Reason> {
    with_endpoint(cx, node, known_endpoint(cx))
}

pub(crate) fn with_endpoint<'a>(
    cx: &'a Context,
    node: EnrolledNode<'a>,
    endpoint: Result<&'a Host, Reason>,
) -> Result<Target<'a>, Reason> {
    let report = node.state.report().ok_or(Reason::Inspecting)?;
    let facts = node.state.facts().ok_or(Reason::Inspecting)?;
    let address = node.record.address.ok_or(Reason::NoAddress)?;
    let scope = scope(cx, node, facts, Ok(address));
    Ok(Target {
        place: place(cx, node),
        journal: &report.journal,
        address,
        addresses: address::for_families(cx.spec(), facts, address)?,
        external_address: scope.external_address()?,
        provider_id: scope.provider_id()?,
        endpoint: endpoint?,
        secrets: cx.config.secrets(),
        ca: cx.formation.ca(),
        epoch: cx.formation.epoch(),
        etcd_peer: cx.view().etcd_peer,
        founder: cx.formation.is_founder(node.name),
        scope,
    })
}

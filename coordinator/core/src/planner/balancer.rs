//! Which servers the load balancers send to. A backend is dropped only on evidence.

use std::cmp::Ordering;
use std::net::IpAddr;

use muster_proto::NodeName;
use muster_proto::v1::Step;

use super::context::{Context, EnrolledNode};
use super::floating;
use super::observed::FileState;
use super::standing::readiness;
use crate::model::{Epoch, Intent, Membership, Purpose, Reason, Revision, RolloutStage, Seen};
use crate::render::haproxy::{self, Backends, History};
use crate::spec::Role;

/// The servers that should be backends now.
pub(super) fn backends(cx: &Context) -> Backends {
    let servers = cx
        .with_role(Role::ControlPlane)
        .filter(|node| is_backend(cx, *node));
    servers
        .filter_map(|node| Some((node.name.clone(), node.record.address?)))
        .collect()
}

/// The members are backends, and so is a server that is founding or joining.
fn is_backend(cx: &Context, server: EnrolledNode) -> bool {
    let is_out_of_service = cx.operations.is_drained_for_maintenance(server.name)
        || settles_apart(cx, server)
        || matches!(
            cx.operations.stage_of(server.name),
            Some(
                RolloutStage::Drained
                    | RolloutStage::Released
                    | RolloutStage::Renewing
                    | RolloutStage::Restarting
                    | RolloutStage::Leaving
            )
        );
    let serves = |other: EnrolledNode| {
        !cx.operations.is_out_of_service(other.name) && cx.has_cluster_data(other)
    };
    if is_out_of_service && cx.with_role(Role::ControlPlane).any(serves) {
        return false;
    }
    // Where muster starts nothing it cannot know who the members will be, so all servers count.
    let is_unmanaged = cx.lifecycle().is_none() || server.is_sandboxed();
    is_unmanaged
        || matches!(
            cx.jobs.intent_of_node(server.name),
            Some(Intent::Join { .. })
        )
        || cx.has_cluster_data(server)
        || cx.formation.is_founder(server.name)
}

/// A new kubelet may replace the static pods moments after its restart has ended, so a server stays
/// out while it settles. It is better than nothing, though, if no other server's API answers.
fn settles_apart(cx: &Context, server: EnrolledNode) -> bool {
    let step = cx.operations.step_of(server.name);
    let is_settling =
        step.is_some_and(|it| it.purpose == Purpose::Change && it.stage == RolloutStage::Settling);
    let answers = |other: EnrolledNode| {
        !cx.operations.is_out_of_service(other.name) && other.observed().serves_api
    };
    is_settling && cx.with_role(Role::ControlPlane).any(answers)
}

/// The backends for the next config of a load balancer, or of a node's own balancer.
pub(super) fn backends_of(cx: &Context, balancer: EnrolledNode) -> Result<Backends, Reason> {
    let present = match &balancer.observed().backends {
        FileState::Present(backends) => backends.clone(),
        FileState::Absent | FileState::Damaged => Backends::new(),
        FileState::Unknown => {
            let error = balancer.probes().first_error(&[haproxy::CURRENT]);
            return Err(error.map_or(Reason::Inspecting, |error| Reason::Unreadable(error.into())));
        }
    };
    let wanted = &cx.view().backends;
    match compare_epoch(cx, balancer) {
        Ordering::Less => Ok(wanted.clone()),
        Ordering::Equal => Ok(merge(present, wanted, |name| {
            is_known_not_to_serve(cx, name)
        })),
        // That restore or recovery never reached a server, and its store has been lost.
        Ordering::Greater if present.iter().all(|backend| has_reported(cx, backend)) => {
            Ok(wanted.clone())
        }
        Ordering::Greater => Err(Reason::BackendsOfLaterEpoch),
    }
}

/// Whether this very machine has said what is on its disk, so that its epoch is known.
fn has_reported(cx: &Context, (name, address): (&NodeName, &IpAddr)) -> bool {
    cx.node(name).is_some_and(|server| {
        server.record.address == Some(*address)
            && server.membership() != Membership::Unknown
            && !server.is_running_a_task()
    })
}

/// How the epoch of a balancer's present backends compares with the cluster's.
fn compare_epoch(cx: &Context, balancer: EnrolledNode) -> Ordering {
    let Some(identity) = cx.identity() else {
        return Ordering::Equal;
    };
    let history = balancer.observed().history_of_backends.as_deref();
    let of_this_cluster = history.filter(|history| history.identity == identity);
    let epoch = of_this_cluster.map_or(Epoch::FIRST, |history| history.epoch);
    epoch.cmp(&cx.formation.epoch())
}

/// What a balancer's next config says its backends are of. A store that knows no cluster yet leaves
/// that as it is.
pub(super) fn history_of(cx: &Context, balancer: EnrolledNode) -> Option<History> {
    let Some(identity) = cx.identity() else {
        return balancer.observed().history_of_backends.as_deref().copied();
    };
    let epoch = cx.formation.epoch();
    (!epoch.is_first()).then_some(History { identity, epoch })
}

/// The steps that give a load balancer its config.
pub(super) fn steps(
    cx: &Context,
    balancer: EnrolledNode,
    address: IpAddr,
    revision: Revision,
) -> Result<Vec<Step>, Reason> {
    let backends = backends_of(cx, balancer)?;
    // `prepare` promises an HAProxy that AppArmor lets start.
    let revision = if cx.spec().kubernetes.prepare {
        revision.max(Revision::SECOND)
    } else {
        revision
    };
    let listeners = cx.config.distro().listeners();
    let health_port = floating::concerns(cx, balancer).then_some(haproxy::HEALTH_PORT);
    haproxy::config_at(
        revision,
        listeners,
        &backends,
        address.is_ipv6(),
        health_port,
    )
    .map(|config| haproxy::steps(haproxy::with_history(config, history_of(cx, balancer))))
    .map_err(|error| Reason::Unfit(format!("its HAProxy config cannot be made: {error}")))
}

/// A store that was lost knows no servers, which is no evidence that they are gone. So a load
/// balancer keeps each backend that it has, unless that is known not to serve.
fn merge(
    mut present: Backends,
    wanted: &Backends,
    is_known_not_to_serve: impl Fn(&NodeName) -> bool,
) -> Backends {
    present.retain(|name, _| !is_known_not_to_serve(name));
    present.extend(wanted.clone());
    present
}

/// Whether enough is known of a server that its absence from the view counts.
fn is_known_not_to_serve(cx: &Context, name: &NodeName) -> bool {
    if let Some(node) = cx.node(name) {
        let has_reported = node.record.seen != Seen::Never && node.record.address.is_some();
        return has_reported || !node.pool.has(Role::ControlPlane);
    }
    // Every server of an epoch that this store has begun is one that it knows.
    if cx.restorations.has_begun_epoch() {
        return true;
    }
    let has_no_node = cx
        .node_list
        .last()
        .is_some_and(|nodes| !nodes.contains_key(name));
    // One that is still joining has no Node yet, so its place must be taken as well.
    let is_replaced =
        cx.with_role(Role::ControlPlane).count() >= cx.spec().expected(Role::ControlPlane) as usize;
    let mut revoked = cx.admissions.revoked_keys().map(|(_, revoked)| revoked);
    (has_no_node && is_replaced)
        || revoked.any(|revoked| revoked.name == *name && (has_no_node || !revoked.inherited))
}

/// A load balancer that may still send to a server which the view has dropped.
pub(super) fn still_sending_to<'a>(cx: &'a Context, server: EnrolledNode) -> Option<&'a NodeName> {
    if !server.pool.has(Role::ControlPlane) || cx.view().backends.contains_key(server.name) {
        return None;
    }
    let lags = |balancer: &EnrolledNode| {
        balancer
            .observed()
            .backends
            .present()
            .is_some_and(|backends| {
                backends.contains_key(server.name) || readiness::check(cx, *balancer).is_err()
            })
    };
    cx.with_role(Role::LoadBalancer)
        .find(lags)
        .map(|balancer| balancer.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backends(servers: &[(&str, u8)]) -> Backends {
        let backend = |(name, host): &(&str, u8)| (name.parse().unwrap(), [10, 0, 0, *host].into());
        servers.iter().map(backend).collect()
    }

    #[test]
    fn a_backend_stays_until_it_is_known_not_to_serve_and_follows_its_new_address() {
        let present = backends(&[("unheard", 1), ("removed", 2), ("moved", 3)]);
        let merged = merge(present, &backends(&[("moved", 4), ("new", 5)]), |name| {
            name.as_str() == "removed"
        });
        assert_eq!(
            merged,
            backends(&[("unheard", 1), ("moved", 4), ("new", 5)])
        );
    }
}

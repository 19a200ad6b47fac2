//! What a node is asked to watch of the cluster.

use muster_proto::Host;
use muster_proto::v1::Probe;

use super::{RUNNING_FILE, RUNNING_PROBE, target};
use crate::distro::{Watch, certificates, checks, revision};
use crate::planner::context::{Context, EnrolledNode};
use crate::render::probe;
use crate::spec::Role;

pub(super) fn of_cluster(cx: &Context, node: EnrolledNode) -> Vec<Probe> {
    let view = cx.view();
    let observer = if cx.is_observer(node.name) {
        node.record.address
    } else {
        None
    };
    let outdated = node.record.running.as_ref().is_some_and(|running| {
        running.settings.is_none()
            || Some(&running.version) != cx.spec().kubernetes.version.as_ref()
    });

    let mut probes = vec![probe::read(RUNNING_PROBE, RUNNING_FILE)];
    probes.extend(checks::cgroup_probe(cx.spec()));
    probes.extend(cx.config.distro().probes(&Watch {
        place: target::place(cx, node),
        membership: node.membership(),
        outdated,
        observer,
        listed: view.observer_has_listed,
        pace: view.pace,
    }));
    probes.extend(certificates::probe(
        cx.config.distro(),
        target::place(cx, node),
        node.observed().certificates.as_deref(),
    ));
    if observer.is_some()
        && view.observer_has_listed
        && let Some(lifecycle) = cx.lifecycle()
        && let Ok(target) = target::of(cx, node)
    {
        probes.push(lifecycle.api(&target).write_probe(node.probes()));
    }
    if node.pool.has(Role::Etcd) && cx.is_member(node) && view.lost_quorum.is_some() {
        probes.push(revision::probe(node.record.address));
    }
    // Nobody may found a cluster at an endpoint where another one answers.
    if node.pool.has(Role::Etcd)
        && view.unfounded.is_some()
        && let Some(endpoint) = &view.endpoint
    {
        probes.push(probe::new(
            probe::ENDPOINT,
            probe::api_at(endpoint),
            view.pace.interval_ms(),
        ));
    }
    probes
}

/// Asks a server or a load balancer whether the API answers at its own address.
pub(super) fn of_own_api(cx: &Context, node: EnrolledNode) -> Option<Probe> {
    let serves_api = node.pool.has(Role::LoadBalancer) || node.pool.has(Role::ControlPlane);
    if !serves_api || !cx.spec().starts_kubernetes() {
        return None;
    }
    let own = Host::Ip(node.record.address?);
    Some(probe::new(
        probe::API,
        probe::api_at(&own),
        cx.view().pace.interval_ms(),
    ))
}

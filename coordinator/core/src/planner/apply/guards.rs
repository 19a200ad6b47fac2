//! Refuses the changes of a spec that cannot be made to the nodes or the cluster that exist.

use muster_proto::Host;

use super::{frozen, servers_differ_from_spec};
use crate::model::{Inputs, Intent};
use crate::planner::Declined;
use crate::planner::context::{Context, EnrolledNode};
use crate::spec::{Kubernetes, Role, Spec};

pub(super) fn check_pools(cx: &Context, new: &Spec) -> Result<(), Declined> {
    for (name, old) in &cx.spec().pools {
        let size = cx.fleet.pool_size(name);
        if size > 0
            && new
                .pools
                .get(name)
                .is_none_or(|pool| pool.roles != old.roles)
        {
            return Err(Declined(format!(
                "pool `{name}` has {size} enrolled, so it must stay, with the same roles; \
                 run `muster node remove` on its nodes first"
            )));
        }
    }
    Ok(())
}

/// keepalived would move a machine's own address to another machine.
pub(super) fn check_floating_is_free(cx: &Context, new: &Spec) -> Result<(), Declined> {
    let Some(floating) = new.endpoint.floating else {
        return Ok(());
    };
    match cx
        .nodes()
        .find(|node| node.record.address == Some(floating))
    {
        Some(node) if cx.spec().endpoint.floating != Some(floating) => Err(Declined(format!(
            "`endpoint.floating` is {floating}, which is the address of {}; choose a free one",
            node.name
        ))),
        _ => Ok(()),
    }
}

/// Anything may change until a cluster exists or is being founded.
pub(super) fn check_cluster(cx: &Context, new: &Spec, inputs: &Inputs) -> Result<(), Declined> {
    if cx.identity().is_some() || cx.nodes().any(|node| cx.has_cluster_data(node)) {
        return check_existing_cluster(cx, new, inputs).map_err(Declined);
    }
    let is_founding =
        |node: EnrolledNode| matches!(cx.jobs.intent_of_node(node.name), Some(Intent::Found(_)));
    if cx.infrastructure().any(is_founding) && check_existing_cluster(cx, new, inputs).is_err() {
        let why = "the cluster is being founded with other settings; \
                   apply this once that has failed, or remove the founder";
        return Err(Declined(why.to_owned()));
    }
    Ok(())
}

fn check_existing_cluster(cx: &Context, new: &Spec, inputs: &Inputs) -> Result<(), String> {
    if let Some(key) = changed_foundation(cx, new, inputs) {
        return Err(format!(
            "`{key}` cannot be changed once the cluster exists; put the earlier value back"
        ));
    }
    check_version(cx, new)?;
    check_floating_in_use(cx, new)?;
    check_endpoint(cx, new)?;
    frozen::check(cx, new)
}

/// These keys are in every node's certificates and network, so new nodes could not join the others.
fn changed_foundation(cx: &Context, new: &Spec, inputs: &Inputs) -> Option<&'static str> {
    let old = cx.spec();
    let same_secret = |name: fn(&Kubernetes) -> &Option<String>| {
        let value = |spec: &Spec, inputs: &Inputs| {
            inputs
                .secrets
                .get(name(&spec.kubernetes).as_ref()?)
                .cloned()
        };
        value(new, inputs) == value(old, cx.config.inputs())
    };
    let is_workers_only = cx.config.is_workers_only();
    let keys = [
        ("name", new.name == old.name),
        (
            "kubernetes.distro",
            new.kubernetes.distro == old.kubernetes.distro,
        ),
        (
            "kubernetes.pod-cidrs",
            new.kubernetes.pod_cidrs == old.kubernetes.pod_cidrs,
        ),
        (
            "kubernetes.service-cidrs",
            new.kubernetes.service_cidrs == old.kubernetes.service_cidrs,
        ),
        (
            "kubernetes.join",
            new.kubernetes.join.is_some() == is_workers_only,
        ),
        (
            "kubernetes.token",
            is_workers_only || same_secret(|it| &it.token),
        ),
        ("kubernetes.agent-token", same_secret(|it| &it.agent_token)),
    ];
    keys.into_iter()
        .find(|(_, is_same)| !is_same)
        .map(|(key, _)| key)
}

/// The step is judged from what the servers run, and from the old spec only if none has said.
fn check_version(cx: &Context, new: &Spec) -> Result<(), String> {
    let old = &cx.spec().kubernetes.version;
    let Some(wanted) = &new.kubernetes.version else {
        return Ok(());
    };
    if cx.lifecycle().is_none() || new.kubernetes.version == *old {
        return Ok(());
    }
    let mut running: Vec<_> = cx
        .nodes()
        .filter(|node| node.pool.is_server() || cx.config.is_workers_only())
        .filter(|node| cx.has_cluster_data(*node))
        .filter_map(|node| Some(&node.state.record.running.as_ref()?.version))
        .collect();
    if running.is_empty() {
        running.extend(old);
    }
    running
        .into_iter()
        .find_map(|version| version.why_not_to(wanted))
        .map_or(Ok(()), Err)
}

/// The load balancers hold one address at a time, so nodes cannot move straight from one to another.
fn check_floating_in_use(cx: &Context, new: &Spec) -> Result<(), String> {
    let Some(old) = cx.spec().endpoint.floating else {
        return Ok(());
    };
    if new.endpoint.floating == Some(old) {
        return Ok(());
    }
    let old = Host::Ip(old);
    let uses_old = |node: EnrolledNode| {
        let running = node.record.running.as_ref();
        running.is_some_and(|running| running.endpoint == old)
    };
    let wanted = new.endpoint.named();
    if cx.nodes().any(uses_old) && wanted.as_ref() != Some(&old) {
        return Err(format!(
            "nodes reach the API at {old}, so it must stay in `endpoint.floating`; first move \
             them to another `endpoint.internal`, such as one load balancer's own address"
        ));
    }
    if new.endpoint.floating.is_some() && new.endpoint.floating.map(Host::Ip) == wanted {
        return Err(
            "the servers would use the new `endpoint.floating` before the load balancers hold it; \
             keep another `endpoint.internal` until this change has been rolled out"
                .to_owned(),
        );
    }
    Ok(())
}

/// During the rollout some nodes use the old endpoint and some the new, so every server's
/// certificate needs both.
fn check_endpoint(cx: &Context, new: &Spec) -> Result<(), String> {
    let old = cx.spec();
    let Some(current) = &cx.view().endpoint else {
        return Ok(());
    };
    let named = new.endpoint.named();
    let wanted = named.as_ref();
    let key = if new.endpoint.internal.is_none() && new.endpoint.floating.is_some() {
        "`endpoint.floating`"
    } else {
        "`endpoint.internal`"
    };
    let is_same = wanted.map_or(new.endpoint_role() == old.endpoint_role(), |host| {
        host == current
    });
    if is_same || cx.config.is_workers_only() {
        return Ok(());
    }
    let servers: Vec<_> = cx
        .with_role(Role::ControlPlane)
        .filter(|node| cx.has_cluster_data(*node))
        .collect();

    // The new spec may undo a change that has not reached all servers.
    let still_uses_wanted = |server: &EnrolledNode| {
        let Some(running) = &server.record.running else {
            return false;
        };
        running.endpoint != *current
            && wanted.map_or(cx.operations.has_step(server.name), |host| {
                *host == running.endpoint
            })
    };
    if servers.iter().any(still_uses_wanted) {
        return Ok(());
    }
    if cx.lifecycle().is_none() {
        return Err(format!(
            "{key} cannot be changed on a cluster that muster does not start; \
             put the earlier value back"
        ));
    }

    let certifies = |spec: &Spec, host: &Host| {
        spec.endpoint.sans.contains(host)
            || spec.endpoint.external.as_ref() == Some(host)
            || spec.endpoint.floating.map(Host::Ip).as_ref() == Some(host)
    };
    // A server's own address is always in its certificate.
    let is_only_servers_address = matches!(servers[..], [only] if only.record.address.map(Host::Ip).as_ref() == Some(current));
    if !is_only_servers_address && !certifies(new, current) {
        return Err(format!(
            "nodes use {current} until they have had their turn; \
             keep it in `endpoint.sans` while {key} changes"
        ));
    }
    let is_certified =
        wanted.is_some_and(|host| certifies(old, host)) && !servers_differ_from_spec(cx);
    if servers.len() > 1 && !is_certified {
        return Err(format!(
            "all servers need the new endpoint in their certificates first; add it to \
             `endpoint.sans`, apply that, and then set {key}"
        ));
    }
    Ok(())
}

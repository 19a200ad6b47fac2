//! The files that a node's RKE2 or k3s reads: what muster generates, with the user's settings over it.

use muster_proto::v1::{Impact, Step, Text};
use muster_proto::{Digest, Host};
use serde_json::{Value, json};

use super::keys::{self, Audience};
use super::observe::{self, FOUNDER, PART_FILE};
use super::{Rancher, token};
use crate::distro::{
    Place, Target, comma_separated, ipv6_node_mask, kubelet_labels, stage, unmarked,
};
use crate::model::{DiskEpoch, Reason};
use crate::render::settings;
use crate::render::step::{self, StepExt};
use crate::spec::{Role, Settings, Spec};

/// The join file comes before the settings: a server that had only those would found a cluster. A
/// node with data does not act on it, so changing it disrupts nothing.
pub fn steps(distro: Rancher, target: &Target) -> Result<Vec<Step>, Reason> {
    let kubernetes = &target.place.spec.kubernetes;
    let mut steps = Vec::new();
    if !kubernetes.start {
        let part = if target.founder { FOUNDER } else { "joiner\n" };
        steps.push(step::file(&distro.etc(PART_FILE), part.to_owned(), 0o644));
    }
    // Labels and taints go through the API. A worker's endpoint is in the join file, and is read at a start.
    let unmarked = unmarked(target.place.pool);
    let filled_in = |target: &Target| {
        target.scope.render_values(
            "`config`",
            node_config(distro, target)
                .as_object()
                .unwrap_or(&Settings::new()),
        )
    };
    let restarting = filled_in(&Target {
        place: Place {
            pool: &unmarked,
            ..target.place
        },
        ..target.clone()
    })?
    .expose();
    steps.extend([
        join_file(distro, target, peer(target)),
        step::file(
            &distro.etc("config.yaml.d/50-muster.yaml"),
            filled_in(target)?,
            0o600,
        )
        .judged_by(&json!([restarting, target.endpoint]).to_string())
        .impact(Impact::Restart),
    ]);
    let registries = step::file(
        &distro.etc("registries.yaml"),
        target
            .scope
            .render_values("`registries`", &kubernetes.registries)?,
        0o600,
    );
    if !kubernetes.registries.is_empty() || target.journal.contains_key(&registries.name) {
        steps.push(registries.impact(Impact::Restart));
    }
    Ok(steps)
}

/// A founder's data is encrypted with the token, and its certificates are made for these settings.
pub fn founding_digest(distro: Rancher, target: &Target) -> Digest {
    Digest::of(format!(
        "{} {}",
        token::passwords(target).0.expose(),
        node_config(distro, target)
    ))
}

fn node_config(distro: Rancher, target: &Target) -> Value {
    let Place {
        spec, pool, name, ..
    } = target.place;
    let mut config = json!({"node-name": name, "node-ip": comma_separated(&target.addresses)});
    let mut kubelet = Vec::from_iter(
        target
            .provider_id
            .iter()
            .map(|id| format!("provider-id={id}")),
    );
    match (spec.kubernetes.cloud_provider, distro) {
        (None, _) => {}
        (Some(_), Rancher::Rke2) => config["cloud-provider-name"] = json!("external"),
        (Some(_), Rancher::K3s) => kubelet.push("cloud-provider=external".to_owned()),
    }
    let optional = [
        ("node-label", json!(kubelet_labels(pool))),
        ("node-taint", json!(pool.taints)),
        ("kubelet-arg", json!(kubelet)),
        ("node-external-ip", json!(target.external_address)),
    ];
    for (key, value) in optional
        .into_iter()
        .filter(|(_, value)| *value != json!([]) && !value.is_null())
    {
        config[key] = value;
    }
    if pool.is_server() {
        add_server_keys(&mut config, target);
    }
    for (level, own) in target.place.configs().enumerate() {
        let is_for_this_node = |key: &str| match keys::audience(distro, key) {
            Some(Audience::All) => true,
            Some(Audience::Servers) => pool.is_server(),
            Some(Audience::Workers) => !pool.is_server(),
            // A k3s worker exits at a key that it does not know, so it gets none from the cluster's
            // `config`, which is level 0.
            None => pool.is_server() || distro == Rancher::Rke2 || level > 0,
        };
        let mut own = own.clone();
        own.retain(|key, value| !value.is_null() && is_for_this_node(key));
        settings::merge(&mut config, &Value::Object(own));
    }
    config
}

fn add_server_keys(config: &mut Value, target: &Target) {
    let Place { spec, pool, .. } = target.place;
    // It would otherwise be the external address.
    config["advertise-address"] = json!(target.addresses.first());
    config["tls-san"] = json!(target.certificate_names());
    config["cluster-cidr"] = json!(comma_separated(&spec.kubernetes.pod_cidrs));
    config["service-cidr"] = json!(comma_separated(&spec.kubernetes.service_cidrs));
    if let Some(mask) = ipv6_node_mask(spec) {
        config["kube-controller-manager-arg"] = json!([format!("node-cidr-mask-size-ipv6={mask}")]);
    }
    let switches = [
        ("disable-etcd", !pool.has(Role::Etcd)),
        ("disable-apiserver", !pool.has(Role::ControlPlane)),
        ("disable-controller-manager", !pool.has(Role::ControlPlane)),
        ("disable-scheduler", !pool.has(Role::ControlPlane)),
        (
            "disable-cloud-controller",
            spec.kubernetes.cloud_provider.is_some(),
        ),
    ];
    for (switch, _) in switches.into_iter().filter(|(_, on)| *on) {
        config[switch] = json!(true);
    }
}

/// Whether some pool has only one of etcd and the control plane. Servers then join by way of an
/// etcd node. The endpoint leads to control-plane nodes, and those
/// without etcd cannot start from it.
pub fn has_split_roles(spec: &Spec) -> bool {
    spec.pools
        .values()
        .any(|pool| pool.has(Role::Etcd) != pool.has(Role::ControlPlane))
}

/// The node by way of which a server starts, where that is not the endpoint.
fn peer(target: &Target) -> Option<Host> {
    let Place {
        spec,
        pool,
        probes,
        member,
        ..
    } = target.place;
    if !pool.is_server() || !has_split_roles(spec) {
        return None;
    }
    // One with etcd's data starts by way of itself, since its peer may be gone by then. After a
    // restore its data is deleted, and it must join the restored member.
    if member && pool.has(Role::Etcd) && !observe::has_lost_etcd_data(probes) {
        return Some(Host::Ip(target.address));
    }
    if matches!(stage::epoch(probes), Some(DiskEpoch::Restoring(_))) {
        return Some(Host::Ip(target.address));
    }
    target.etcd_peer.map(Host::Ip)
}

/// The join file that the plan has for a server that begins an epoch. Its task cannot count on the
/// plan to have written it: with split roles, the file may still name a server that is gone.
pub fn join_file_of_first_member(distro: Rancher, target: &Target) -> Step {
    let is_own_peer = has_split_roles(target.place.spec);
    join_file(
        distro,
        target,
        is_own_peer.then_some(Host::Ip(target.address)),
    )
}

fn join_file(distro: Rancher, target: &Target, peer: Option<Host>) -> Step {
    step::file(
        &distro.etc("config.yaml.d/40-muster-join.yaml"),
        join_config(distro, target, peer),
        0o600,
    )
}

fn join_config(distro: Rancher, target: &Target, peer: Option<Host>) -> Text {
    let Place { spec, pool, .. } = target.place;
    let (for_servers, for_workers) = token::passwords(target);
    let mut config = match (
        &spec.kubernetes.join,
        token::given(target.scope.inputs, spec.kubernetes.token.as_ref()),
    ) {
        (Some(_), Some(given)) => json!({"token": given.expose().trim()}),
        _ if pool.is_server() => {
            json!({"token": token::for_joining(target.ca, "server", &for_servers), "agent-token": for_workers.expose()})
        }
        _ => json!({"token": token::for_joining(target.ca, "node", &for_workers)}),
    };
    let port = spec
        .kubernetes
        .join
        .as_ref()
        .map_or(distro.supervisor_port(), |url| url.port);
    if !target.founder {
        config["server"] = json!(format!(
            "https://{}",
            peer.as_ref().unwrap_or(target.endpoint).with_port(port)
        ));
    } else if distro == Rancher::K3s {
        // Without it a first server uses SQLite, and can take no other.
        config["cluster-init"] = json!(true);
    }
    Text::marking(&settings::yaml(&config), &[&for_servers, &for_workers])
}

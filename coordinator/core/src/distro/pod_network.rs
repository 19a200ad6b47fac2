//! Makes pod traffic follow `network.node-cidrs` in the network plugins that RKE2 and k3s bring.
//!
//! Flannel otherwise tunnels over the interface of the default route, which may be the public one.
//! All nodes must agree on this, so a cluster that was formed without it gets it only with `prepare`.

use std::net::IpAddr;

use muster_proto::v1::step::Action;
use muster_proto::v1::{Impact, RemoveStep, Step};
use serde_json::{Value, json};

use super::{Target, rancher};
use crate::model::{CANAL, is_canal_config};
use crate::render::step::{self, StepExt};
use crate::render::templates::Scope;
use crate::render::{addons, files, settings};
use crate::spec::{DistroName, Spec};

/// A node whose pod traffic follows `node-cidrs` has a step of this name in its journal.
pub(crate) const STEP: &str = "pod-network";

fn runs_canal(spec: &Spec) -> bool {
    let names_canal = |cni: &Value| cni.is_null() || cni.to_string().contains("canal");
    spec.kubernetes.distro == DistroName::Rke2
        && spec.kubernetes.config.get("cni").is_none_or(names_canal)
}

pub(super) fn uses_flannel_vxlan(spec: &Spec) -> bool {
    match spec.kubernetes.distro {
        DistroName::Rke2 => runs_canal(spec),
        DistroName::K3s => spec
            .kubernetes
            .config
            .get("flannel-backend")
            .is_none_or(|backend| backend == "vxlan"),
        _ => spec.addons.iter().any(|addon| addon.name == "flannel"),
    }
}

pub(super) fn interface_of<'a>(scope: &Scope<'a>, address: IpAddr) -> Option<&'a str> {
    let address = address.to_string();
    let entry = scope
        .facts()?
        .addresses
        .iter()
        .find(|entry| entry.address == address)?;
    Some(&entry.interface)
}

/// A chart has only one HelmChartConfig, so muster gives way to the spec's own.
fn configures_canal_itself(scope: &Scope) -> bool {
    let known = scope.cache.has_canal_config();
    *known.get_or_init(|| search_for_canal_config(scope))
}

fn search_for_canal_config(scope: &Scope) -> bool {
    let placements = scope
        .spec
        .layers()
        .flat_map(|layer| layer.host.files.values());
    let placed = placements.filter_map(|placement| files::resolve(placement, scope.inputs).ok());
    let placed = placed
        .flat_map(|resolved| resolved.files(""))
        .map(|(_, body)| body.bytes);
    let applied = scope
        .spec
        .addons
        .iter()
        .flat_map(|it| addons::manifests(it, scope.inputs));
    placed.chain(applied).any(is_canal_config)
}

/// `follows` says whether the cluster is one whose pod traffic follows `node-cidrs`.
pub(crate) fn step(target: &Target, follows: bool) -> Option<Step> {
    let spec = target.place.spec;
    let scope = &target.scope;
    let is_wanted = follows && !spec.network.node_cidrs.is_empty();
    let (path, content) = match spec.kubernetes.distro {
        DistroName::K3s => {
            // It sorts before the file with the spec's `config`, which therefore wins.
            let path = "/etc/rancher/k3s/config.yaml.d/45-muster-flannel.yaml".to_owned();
            let interface = interface_of(scope, target.address);
            // Flannel takes an address of each family from this one interface.
            let has_all = target
                .addresses
                .iter()
                .all(|it| interface_of(scope, *it) == interface);
            // Servers that muster did not set up may use another interface.
            let is_wanted = is_wanted && has_all && spec.kubernetes.join.is_none();
            match interface {
                Some(name) if is_wanted => (path, Some(json!({"flannel-iface": name}))),
                _ => (path, None),
            }
        }
        DistroName::Rke2 if target.place.pool.is_server() => {
            let pattern = spec.node_address_regex();
            let is_wanted = is_wanted
                && runs_canal(spec)
                && !pattern.is_empty()
                && !configures_canal_itself(scope);
            let chart_config = json!({
                "apiVersion": "helm.cattle.io/v1",
                "kind": "HelmChartConfig",
                "metadata": {"name": CANAL, "namespace": "kube-system"},
                "spec": {"valuesContent": json!({"flannel": {"regexIface": pattern}}).to_string()},
            });
            let data = rancher::Rancher::Rke2.data(target.place);
            (
                format!("{data}/server/manifests/muster-canal.yaml"),
                is_wanted.then_some(chart_config),
            )
        }
        _ => return None,
    };
    match content {
        Some(content) => {
            let file = step::file(&path, settings::yaml(&content), 0o600).impact(Impact::Restart);
            Some(Step {
                name: STEP.to_owned(),
                ..file
            })
        }
        None if target.journal.contains_key(STEP) => Some(step::named(
            STEP.to_owned(),
            Action::Remove(RemoveStep { path }),
        )),
        None => None,
    }
}

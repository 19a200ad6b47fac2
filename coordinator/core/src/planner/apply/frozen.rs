//! The settings of RKE2 and k3s that a running cluster cannot change, or only at a risk.

use std::collections::BTreeSet;

use muster_proto::NodeName;
use serde_json::Value;

use crate::model::Snapshot;
use crate::planner::Context;
use crate::spec::{DistroName, Pool, Settings, Spec};

/// A running cluster's nodes and pods disagree on these until all have been restarted.
const UNSETTLING: [&str; 3] = ["flannel-backend", "cluster-dns", "cluster-domain"];
const ENCRYPTION: &str = "secrets-encryption";

/// A node's own value, or else its pool's, or else the cluster's.
fn setting<'a>(
    spec: &'a Spec,
    pool: Option<&'a Pool>,
    node: Option<&NodeName>,
    key: &str,
) -> Option<&'a Value> {
    let of_node = node
        .and_then(|name| spec.nodes.get(name))
        .map(|node| &node.config);
    let layers: [Option<&Settings>; 3] = [
        of_node,
        pool.map(|pool| &pool.config),
        Some(&spec.kubernetes.config),
    ];
    layers
        .into_iter()
        .flatten()
        .find_map(|config| config.get(key))
}

/// The servers must agree on these, so the first server pool speaks for all.
fn server_setting<'a>(spec: &'a Spec, key: &str) -> Option<&'a Value> {
    setting(
        spec,
        spec.pools.values().find(|pool| pool.is_server()),
        None,
        key,
    )
}

/// The words of a value that may be a list, or text with commas.
fn words(value: Option<&Value>) -> BTreeSet<String> {
    match value {
        None | Some(Value::Null) => BTreeSet::new(),
        Some(Value::Array(items)) => items.iter().flat_map(|item| words(Some(item))).collect(),
        Some(Value::String(text)) => text.split(',').map(|word| word.trim().to_owned()).collect(),
        Some(other) => BTreeSet::from([other.to_string()]),
    }
}

/// RKE2's network plugin. Multus only adds to one, and may come and go.
fn network_plugin(spec: &Spec) -> String {
    let mut plugins = words(server_setting(spec, "cni"));
    plugins.remove("multus");
    plugins.pop_first().unwrap_or_else(|| "canal".to_owned())
}

/// RKE2 always encrypts.
fn k3s_encrypts(spec: &Spec) -> bool {
    spec.kubernetes.distro == DistroName::K3s
        && words(server_setting(spec, ENCRYPTION)).contains("true")
}

/// `Err` follows the words "the snapshot NAME".
pub(crate) fn check_snapshot(spec: &Spec, snapshot: &Snapshot) -> Result<(), String> {
    let is_encrypted = snapshot.files.contains_key(Snapshot::ENCRYPTION_FILE);
    if spec.kubernetes.distro == DistroName::K3s && is_encrypted && !k3s_encrypts(spec) {
        return Err(format!(
            "has encrypted Secrets, which the servers could not read; set `{ENCRYPTION}` in the spec's `config`"
        ));
    }
    Ok(())
}

fn data_dir(spec: &Spec, pool: Option<&Pool>, node: &NodeName) -> String {
    match setting(spec, pool, Some(node), "data-dir").and_then(Value::as_str) {
        Some(dir) => dir.trim_end_matches('/').to_owned(),
        None => format!("/var/lib/rancher/{}", spec.kubernetes.distro),
    }
}

fn runs_rancher(cx: &Context) -> bool {
    matches!(
        cx.spec().kubernetes.distro,
        DistroName::Rke2 | DistroName::K3s
    )
}

/// Refuses the changes that a cluster which exists cannot take.
pub(super) fn check(cx: &Context, new: &Spec) -> Result<(), String> {
    if !runs_rancher(cx) {
        return Ok(());
    }
    let old = cx.spec();
    let plugin = network_plugin(old);
    let has_rke2_servers =
        old.kubernetes.distro == DistroName::Rke2 && !cx.config.is_workers_only();
    if has_rke2_servers && plugin != "none" && plugin != network_plugin(new) {
        return Err(format!(
            "`cni` cannot be changed once the cluster exists, since the first server to restart would delete {plugin} from every node; put the earlier value back"
        ));
    }
    if k3s_encrypts(old) && !k3s_encrypts(new) {
        return Err(format!(
            "`{ENCRYPTION}` cannot be turned off, since the cluster's Secrets could no longer be read; put the earlier value back"
        ));
    }
    for node in cx.nodes().filter(|node| cx.has_cluster_data(*node)) {
        let present = data_dir(old, Some(node.pool), node.name);
        if present != data_dir(new, new.pools.get(&node.record.pool), node.name) {
            return Err(format!(
                "`data-dir` cannot be changed for {}, whose data would stay in {present}; keep that value under `nodes` for each node that has joined, or give new machines a pool of their own",
                node.name
            ));
        }
    }
    Ok(())
}

pub(super) fn risks(cx: &Context, new: &Spec) -> Vec<String> {
    if !runs_rancher(cx) || cx.identity().is_none() {
        return Vec::new();
    }
    let old = cx.spec();
    let mut risks = Vec::new();
    if !k3s_encrypts(old) && k3s_encrypts(new) {
        risks.push(format!(
            "`{ENCRYPTION}` is turned on in a running cluster. Unless k3s has been prepared for that, each server makes a key of its own, and cannot read the others' Secrets."
        ));
    }
    for key in UNSETTLING {
        if words(server_setting(old, key)) != words(server_setting(new, key)) {
            risks.push(format!(
                "`{key}` changes in a running cluster. Nodes and pods disagree on it until every one has been restarted."
            ));
        }
    }
    risks
}

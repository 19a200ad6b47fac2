//! Finds the entries of `host.files` that a node cannot have, because something else is at the path.

use std::path::Path;

use muster_proto::PoolName;

use super::layout::Layout;
use super::templates::Scope;
use super::{haproxy, keepalived, system};
use crate::spec::{DistroName, Pool, Role, why_reserved};

/// The files that muster writes for this node, each with what it is for.
fn written_by_muster(scope: &Scope, pool: &Pool) -> Vec<(String, &'static str)> {
    let kubernetes = &scope.spec.kubernetes;
    let hosts = || scope.layers.iter().map(|layer| layer.host);
    let is_rancher =
        [DistroName::Rke2, DistroName::K3s].contains(&kubernetes.distro) && pool.is_in_cluster();
    let of_rancher = |file: &str| format!("/etc/rancher/{}/{file}", kubernetes.distro);
    let candidates = [
        (
            haproxy::CONFIG_FILE.to_owned(),
            "a load balancer",
            pool.has(Role::LoadBalancer),
        ),
        (
            haproxy::CONFIG_FILE.to_owned(),
            "`endpoint.local`",
            scope.spec.endpoint.local && pool.is_in_cluster() && !pool.has(Role::LoadBalancer),
        ),
        (
            keepalived::CONFIG_FILE.to_owned(),
            "`endpoint.floating`",
            scope.spec.endpoint.floating.is_some() && pool.has(Role::LoadBalancer),
        ),
        (
            "/etc/nccl.conf".to_owned(),
            "`infiniband`",
            pool.infiniband.is_some(),
        ),
        (
            "/etc/hosts".to_owned(),
            "`hosts`",
            hosts().any(|host| !host.hosts.is_empty()),
        ),
        (
            system::SYSCTL_FILE.to_owned(),
            "`sysctls`",
            hosts().any(|host| !host.sysctls.is_empty()),
        ),
        (
            system::MODULES_FILE.to_owned(),
            "`modules`",
            hosts().any(|host| !host.modules.is_empty()),
        ),
        (
            of_rancher("config.yaml.d/40-muster-join.yaml"),
            "the join",
            is_rancher,
        ),
        (
            of_rancher("config.yaml.d/50-muster.yaml"),
            "`config`",
            is_rancher,
        ),
        (
            of_rancher("registries.yaml"),
            "`registries`",
            is_rancher && !kubernetes.registries.is_empty(),
        ),
    ];
    let written = candidates
        .into_iter()
        .filter(|(_, _, is_written)| *is_written);
    written.map(|(path, purpose, _)| (path, purpose)).collect()
}

/// The files that muster itself writes on the node too.
pub fn with_muster(scope: &Scope, pool: &PoolName, layout: &Layout) -> Vec<String> {
    let mut faults = Vec::new();
    let own = scope
        .spec
        .pools
        .get(pool)
        .map(|pool| written_by_muster(scope, pool));
    for (path, purpose) in own.unwrap_or_default() {
        if layout.has(&path) {
            faults.push(format!(
                "{path} is written for {purpose} too; take it out of `files`"
            ));
        }
    }
    faults
}

/// The files whose paths are reserved, or lie inside another file.
pub fn of_paths(layout: &Layout) -> Vec<String> {
    let mut faults = Vec::new();
    for path in layout.new_paths() {
        if let Some(why) = why_reserved(path) {
            faults.push(format!("{path} is not free: {why}"));
        }
        let mut folders = Path::new(path).ancestors().skip(1).filter_map(Path::to_str);
        if let Some(file) = folders.find(|folder| layout.has(folder)) {
            faults.push(format!(
                "{path} lies inside {file}, which is a file; rename one of them"
            ));
        }
    }
    faults
}

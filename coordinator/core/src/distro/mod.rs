//! Kubernetes distributions, behind traits. The planner never asks which one it has.

mod bare;
mod kubeadm;
mod rancher;

use std::collections::BTreeMap;
use std::net::IpAddr;

use muster_proto::v1::{Probe, Step};
use muster_proto::{Digest, Host, NodeName};

use crate::model::{ClusterCa, EtcdMember, JoinSecrets, KubeNode, Membership, Probes, TaskRecord};
use crate::render::addons::Rendered;
use crate::render::haproxy::Listener;
use crate::render::probe::Pace;
use crate::spec::{DistroName, Pool, Problem, Settings, Spec};

/// Every distro uses these names, so that the planner can quote a probe's complaint.
pub const CA_PROBE: &str = "cluster-ca";
pub const ETCD_PROBE: &str = "etcd";
pub const NODES_PROBE: &str = "nodes";

/// A node whose address and endpoint are known.
pub struct Target<'a> {
    pub spec: &'a Spec,
    pub pool: &'a Pool,
    pub name: &'a NodeName,
    pub address: IpAddr,
    pub endpoint: &'a Host,
    pub secrets: &'a JoinSecrets,
    pub ca: Option<&'a ClusterCa>,
    /// The founder, or a member of its etcd.
    pub etcd_peer: Option<IpAddr>,
    /// It holds the grant to found.
    pub founder: bool,
}

/// What a node is asked to watch.
pub struct Watch<'a> {
    pub spec: &'a Spec,
    pub pool: &'a Pool,
    pub membership: Membership,
    /// The address of the one server that lists the cluster's nodes, if it is this one.
    pub observer: Option<IpAddr>,
    pub pace: Pace,
}

pub trait Distro: Sync {
    fn check(&self, spec: &Spec) -> Vec<Problem>;
    /// What a load balancer passes on to the servers.
    fn listeners(&self) -> &'static [Listener];
    /// A node's steps, whatever stage it is at. They hold no short-lived credential.
    fn prepare(&self, target: &Target) -> Vec<Step>;
    fn probes(&self, watch: &Watch) -> Vec<Probe>;
    /// `Err` says which probe failed.
    fn membership(&self, probes: Probes) -> Result<Membership, String>;
    /// Whether this node's etcd is a voter with a quorum behind it.
    fn etcd_is_healthy(&self, probes: Probes) -> bool;
    /// Where a server keeps it.
    fn admin_kubeconfig(&self) -> Option<String>;
    /// Whether `prepare` tells the founder apart, so that one is needed even if muster starts nothing.
    fn founds_by_config(&self) -> bool {
        false
    }
    /// `None` for a distro that muster only configures.
    fn lifecycle(&self) -> Option<&dyn Lifecycle>;
}

/// Founding, joining and watching a running cluster.
pub trait Lifecycle {
    /// Kernel settings, which go before the user's own.
    fn prerequisites(&self) -> Vec<Step>;
    /// Why this machine cannot found or join; `Ok(false)` while that is not known.
    fn is_fit(&self, spec: &Spec, probes: Probes) -> Result<bool, String>;
    /// A founding that was begun under another digest cannot be resumed.
    fn founding_digest(&self, target: &Target) -> Digest;
    fn task(&self, target: &Target, task: &TaskRecord) -> Vec<Step>;
    /// Applies the manifests and waits for the conditions, as the task `id`.
    fn addon(&self, target: &Target, id: &str, addon: &Rendered) -> Vec<Step>;
    fn etcd_members(&self, probes: Probes) -> Option<Vec<EtcdMember>>;
    fn nodes(&self, probes: Probes) -> Option<BTreeMap<NodeName, KubeNode>>;
}

pub fn of(spec: &Spec) -> &'static dyn Distro {
    match spec.kubernetes.distro {
        DistroName::Kubeadm => &kubeadm::Kubeadm,
        DistroName::Rke2 => &rancher::RKE2,
        DistroName::K3s => &rancher::K3S,
        DistroName::None => &bare::Bare,
    }
}

impl Target<'_> {
    /// Every name by which the API may be reached, beyond those that the distro adds.
    fn certificate_names(&self) -> Vec<String> {
        let mut names: Vec<String> = Vec::new();
        for host in std::iter::once(self.endpoint)
            .chain(&self.spec.endpoint.external)
            .chain(&self.spec.endpoint.sans)
        {
            if !names.contains(&host.to_string()) {
                names.push(host.to_string());
            }
        }
        names
    }
}

/// `key=value` for the pool's labels that a kubelet may set, or for those that it may not.
fn labels(pool: &Pool, by_kubelet: bool) -> Vec<String> {
    let chosen = pool.labels.iter().filter(|(key, _)| key.kubelet_may_set() == by_kubelet);
    chosen.map(|(key, value)| format!("{key}={value}")).collect()
}

/// Stands for the labels that must be set through the API; `None` if there are none.
pub fn api_labels_digest(pool: &Pool) -> Option<String> {
    Some(labels(pool, false))
        .filter(|labels| !labels.is_empty())
        .map(|labels| Digest::of(labels.join(",")).short())
}

fn comma_separated(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

/// Each `config` in the spec: its path, its pool unless it is the cluster's, and its settings.
fn config_layers(spec: &Spec) -> impl Iterator<Item = (Vec<&str>, Option<&Pool>, &Settings)> {
    let pools = spec
        .pools
        .iter()
        .map(|(name, pool)| (vec!["pools", name.as_str(), "config"], Some(pool), &pool.config));
    std::iter::once((vec!["kubernetes", "config"], None, &spec.kubernetes.config)).chain(pools)
}

/// The CA's hash, where the file's content is known. A file cut short by a crash has none.
fn ca_in(text: Option<&str>) -> Option<Digest> {
    text.and_then(ClusterCa::parse).map(|ca| ca.id)
}

//! Kubernetes distributions, behind traits. The planner never asks which one it has.

pub mod addon;
pub mod api;
mod bare;
pub(crate) mod certificates;
pub(crate) mod checks;
mod kubeadm;
pub(crate) mod pod_network;
pub(crate) mod prepare;
pub mod prerequisites;
mod rancher;
pub(crate) mod revision;
pub(crate) mod scratch;
pub(crate) mod services;
pub(crate) mod stage;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use muster_proto::v1::step::Action;
use muster_proto::v1::{HttpRequest, Interruption, KeepStep, LogOptions, Probe, Step, check::Kind};
use muster_proto::{Digest, Host, NodeName};

use crate::model::{
    ClusterCa, Epoch, EtcdMember, Inputs, Intent, JoinSecrets, KubeNode, Kubelet, Membership,
    Probes, Reason, Snapshot, TaskRecord,
};
use crate::render::artifacts::Architecture;
use crate::render::haproxy::Listener;
use crate::render::probe::Pace;
use crate::render::step::{self, StepExt};
use crate::render::templates::Scope;
use crate::spec::{DistroName, Pool, Problem, Settings, Spec};
use api::Api;
pub use certificates::CertificateFile;
use rancher::Rancher;
pub use services::Programs;

/// Every distro uses these names, so that the planner can quote a probe's complaint.
pub const CA_PROBE: &str = "cluster-ca";
pub const ETCD_PROBE: &str = "etcd";
const ETCD_HEALTH_PROBE: &str = "etcd-health";
pub const NODES_PROBE: &str = "nodes";

/// The name of the step in a restart after which the node has the new version, whatever else fails.
pub const UPGRADED: &str = "upgraded";

/// A connected node, with its pool, the spec and its latest probe values.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub spec: &'a Spec,
    pub pool: &'a Pool,
    pub name: &'a NodeName,
    pub probes: Probes<'a>,
    /// Its agent runs under `--root`.
    pub sandboxed: bool,
    /// It has joined the cluster.
    pub member: bool,
}

/// A node whose address and endpoint are known.
#[derive(Clone)]
pub struct Target<'a> {
    pub place: Place<'a>,
    pub scope: Scope<'a>,
    pub journal: &'a BTreeMap<String, String>,
    pub address: IpAddr,
    /// The node's address in each of the cluster's address families, in their order.
    pub addresses: Vec<IpAddr>,
    pub external_address: Option<IpAddr>,
    pub provider_id: Option<String>,
    pub endpoint: &'a Host,
    pub secrets: &'a JoinSecrets,
    pub ca: Option<&'a ClusterCa>,
    pub epoch: Epoch,
    /// The address of the founder, or of another member of etcd.
    pub etcd_peer: Option<IpAddr>,
    /// This node has been chosen to found the cluster.
    pub founder: bool,
}

/// What decides which probes a node is given.
pub struct Watch<'a> {
    pub place: Place<'a>,
    pub membership: Membership,
    /// It may have programs of another version than the spec's.
    pub outdated: bool,
    /// This node's address, if it is the observer: the one server that lists the Nodes.
    pub observer: Option<IpAddr>,
    /// Whether the observer's list of Nodes has arrived, so that only changes are of interest.
    pub listed: bool,
    pub pace: Pace,
}

pub trait Distro: Sync {
    fn check(&self, spec: &Spec) -> Vec<Problem>;
    /// Finds the problems that show only once the spec's secrets and files are read.
    fn check_inputs(&self, _: &Spec, _: &Inputs) -> Vec<Problem> {
        Vec::new()
    }
    /// The names of the release files that a node needs.
    fn artifacts(&self, _: &Spec, _: Architecture) -> Vec<String> {
        Vec::new()
    }
    /// The names of the release files that nodes get only if the spec's folder has them.
    fn optional_artifacts(&self, _: &Spec, _: Architecture) -> Vec<String> {
        Vec::new()
    }
    /// The ports that a load balancer passes on to the servers.
    fn listeners(&self) -> &'static [Listener];
    /// The steps that need nothing of any other node, so that all nodes take them at once.
    fn install(
        &self,
        place: Place,
        scope: &Scope,
        journal: &BTreeMap<String, String>,
    ) -> Result<Vec<Step>, Reason>;
    /// The steps that need the node's address and the endpoint. They are the same before and after
    /// the node has joined, and hold no short-lived credential.
    fn prepare(&self, target: &Target) -> Result<Vec<Step>, Reason>;
    fn probes(&self, watch: &Watch) -> Vec<Probe>;
    /// What the node's disk says of its cluster. `Err` says why that cannot be told.
    fn membership(&self, probes: Probes) -> Result<Membership, String>;
    /// Whether this node's etcd is a voter with a quorum behind it.
    fn etcd_is_healthy(&self, probes: Probes) -> bool;
    /// The services whose logs tell why a node of this pool is not ready.
    fn services(&self, _: &Pool) -> Vec<&'static str> {
        Vec::new()
    }
    /// What runs on a node that is in the cluster.
    fn programs(&self, _: Place) -> Programs {
        Programs::default()
    }
    /// How the logs of those services are best read.
    fn log_options(&self, _: Place) -> Option<LogOptions> {
        None
    }
    /// The folder under which a member keeps its certificates, if it has any.
    fn certificate_folder(&self, _: Place) -> Option<String> {
        None
    }
    /// The files whose certificates are watched on a member of this pool.
    fn certificate_files(&self, _: &Pool) -> &'static [CertificateFile] {
        &[]
    }
    /// The path of the admin's kubeconfig on a server.
    fn admin_kubeconfig(&self) -> Option<String>;
    /// Whether `prepare` tells the founder apart, so that one is needed even if muster starts nothing.
    fn founds_by_config(&self) -> bool {
        false
    }
    /// `None` for a distro that muster cannot start.
    fn lifecycle(&self) -> Option<&dyn Lifecycle>;
}

/// Founding, joining and watching a running cluster.
pub trait Lifecycle {
    /// Whether nodes join with a long-lived password. They then need no token from the API, and
    /// servers can join before there is an API.
    fn joins_by_password(&self) -> bool;
    /// Whether [`Self::etcd_members`] is etcd's own word on who votes, even during a join.
    fn sees_promotions(&self) -> bool {
        false
    }
    /// Whether this machine can found or join. `Err` says why not, and `Ok(false)` means that it is
    /// not known yet.
    fn is_fit(&self, spec: &Spec, probes: Probes) -> Result<bool, String>;
    /// `Err` says why a member cannot begin its upgrade.
    fn can_upgrade(&self, _: &Spec, _: Probes) -> Result<(), Reason> {
        Ok(())
    }
    /// Whether a server's etcd is down for a moment while its certificates are renewed.
    fn renewal_restarts_etcd(&self) -> bool {
        true
    }
    /// What a node of this pool can still do after it is removed, for an operator to read.
    fn credentials_of(&self, pool: &Pool) -> &'static str;
    /// A digest of the settings that a founding fixes. One that was begun under another digest
    /// cannot be resumed.
    fn founding_digest(&self, target: &Target) -> Digest;
    fn task(&self, target: &Target, task: &TaskRecord) -> Vec<Step>;
    /// What the task for this intent does when it is withdrawn, or when its agent is stopped.
    fn interruption(&self, _: &Intent) -> Interruption {
        Interruption::Unspecified
    }
    /// The steps with which a healthy etcd member saves a snapshot, and uploads it with this ticket.
    /// They may be killed at any time, and must leave no file behind however they end.
    fn snapshot(&self, target: &Target, ticket: &str) -> Vec<Step>;
    /// `Err` says why servers with these secrets could not use the snapshot. It follows the words
    /// "the snapshot NAME".
    fn can_restore(
        &self,
        _: &Spec,
        _: &Inputs,
        _: &JoinSecrets,
        _: &Snapshot,
    ) -> Result<(), String> {
        Ok(())
    }
    /// How a control-plane node reaches the API as an admin.
    fn api(&self, target: &Target) -> Api;
    fn etcd_members(&self, probes: Probes) -> Option<Vec<EtcdMember>>;
    /// The observer's list of Nodes, or `None` if there is none or it cannot be read.
    fn nodes(&self, probes: Probes) -> Option<BTreeMap<NodeName, KubeNode>>;
    /// In workers-only mode, what the cluster says of this worker's kubelet.
    fn as_guest(&self, _: &Target) -> Result<Kubelet, Reason> {
        Err(Reason::NotRegistered)
    }
}

pub fn of(spec: &Spec) -> &'static dyn Distro {
    match spec.kubernetes.distro {
        DistroName::Kubeadm => &kubeadm::Kubeadm,
        DistroName::Rke2 => &Rancher::Rke2,
        DistroName::K3s => &Rancher::K3s,
        DistroName::None => &bare::Bare,
    }
}

impl<'a> Place<'a> {
    /// The cluster's `config`, the pool's and the node's.
    fn configs(self) -> impl DoubleEndedIterator<Item = &'a Settings> {
        [&self.spec.kubernetes.config, &self.pool.config]
            .into_iter()
            .chain(self.spec.nodes.get(self.name).map(|node| &node.config))
    }
}

impl Target<'_> {
    /// Every name by which the API may be reached, beyond those that the distro adds.
    fn certificate_names(&self) -> Vec<String> {
        let mut names: Vec<String> = Vec::new();
        let floating = self.place.spec.endpoint.floating.map(Host::Ip);
        for host in std::iter::once(self.endpoint)
            .chain(&self.place.spec.endpoint.external)
            .chain(&self.place.spec.endpoint.sans)
            .chain(&floating)
        {
            if !names.contains(&host.to_string()) {
                names.push(host.to_string());
            }
        }
        names
    }
}

/// Those of the pool's labels that a kubelet may set, as `key=value`.
fn kubelet_labels(pool: &Pool) -> Vec<String> {
    let chosen = pool.labels.iter().filter(|(key, _)| key.kubelet_may_set());
    chosen
        .map(|(key, value)| format!("{key}={value}"))
        .collect()
}

/// The pool without its labels and taints, whose changes restart nothing.
fn unmarked(pool: &Pool) -> Pool {
    Pool {
        labels: BTreeMap::new(),
        taints: Vec::new(),
        ..pool.clone()
    }
}

/// The size of each node's IPv6 range: the usual /64 where Kubernetes allows that of the cluster's.
fn ipv6_node_mask(spec: &Spec) -> Option<u8> {
    let cluster = spec
        .kubernetes
        .pod_cidrs
        .iter()
        .find(|range| range.addr().is_ipv6())?
        .prefix_len();
    Some(64.clamp(cluster + 8, cluster + 16).min(124))
}

/// The path of a task's temporary file, on a tmpfs.
fn scratch_path(task: &str, name: &str) -> String {
    format!("/run/muster-agent/{task}-{name}")
}

/// The folder to which a task moves the data of a node's former cluster.
fn aside_dir(task: &str) -> String {
    format!("/var/lib/muster-set-aside/{task}")
}

fn delete_aside(task: &str) -> Step {
    step::command(
        "delete-data",
        &["rm", "-rf", "--", &aside_dir(task)],
        api::CALL_SECONDS,
    )
}

/// Asks the kubelet itself, because its Node stays Ready for most of a minute after it has died.
fn kubelet_is_healthy(service: &str, loopback: &Host, seconds: u32) -> Step {
    let health = HttpRequest {
        url: format!("http://{}/healthz", loopback.with_port(10248)),
        timeout_ms: 2000,
        ..HttpRequest::default()
    };
    step::wait(
        "kubelet",
        Kind::Http(health),
        "waiting for the kubelet to be healthy".into(),
        seconds,
    )
    .of_service(service)
}

/// The loopback address in the family of `like`. Without one, it is that of IPv4.
fn loopback(like: Option<IpAddr>) -> Host {
    match like {
        Some(IpAddr::V6(_)) => Host::Ip(Ipv6Addr::LOCALHOST.into()),
        Some(IpAddr::V4(_)) | None => Host::Ip(Ipv4Addr::LOCALHOST.into()),
    }
}

/// The step that the planner replaces with a note that the node has the new version.
fn point_of_no_return() -> Step {
    step::named(UPGRADED.to_owned(), Action::Keep(KeepStep {}))
}

fn peer_address(urls: &[String]) -> Option<IpAddr> {
    urls.iter().find_map(|url| {
        Some(
            url.strip_prefix("https://")?
                .parse::<SocketAddr>()
                .ok()?
                .ip(),
        )
    })
}

fn comma_separated(items: &[impl ToString]) -> String {
    items
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(",")
}

/// The part of the spec that a `config` belongs to.
#[derive(Clone, Copy)]
enum Level<'a> {
    Cluster,
    Pool(&'a Pool),
    Node,
}

/// Each `config` in the spec, with the keys that lead to it.
fn config_layers(spec: &Spec) -> impl Iterator<Item = (Vec<&str>, Level<'_>, &Settings)> {
    let pools = spec.pools.iter().map(|(name, pool)| {
        (
            vec!["pools", name.as_str(), "config"],
            Level::Pool(pool),
            &pool.config,
        )
    });
    let nodes = spec.nodes.iter().map(|(name, node)| {
        (
            vec!["nodes", name.as_str(), "config"],
            Level::Node,
            &node.config,
        )
    });
    std::iter::once((
        vec!["kubernetes", "config"],
        Level::Cluster,
        &spec.kubernetes.config,
    ))
    .chain(pools)
    .chain(nodes)
}

/// Refuses the keys that only RKE2 and k3s have a use for.
fn refuse_rancher_keys(spec: &Spec) -> impl Iterator<Item = Problem> {
    let kubernetes = &spec.kubernetes;
    let keys = [
        (["kubernetes", "join"], kubernetes.join.is_some()),
        (["kubernetes", "token"], kubernetes.token.is_some()),
        (
            ["kubernetes", "agent-token"],
            kubernetes.agent_token.is_some(),
        ),
        (
            ["kubernetes", "registries"],
            !kubernetes.registries.is_empty(),
        ),
        (
            ["kubernetes", "start-timeout"],
            kubernetes.start_timeout.is_some(),
        ),
        (["artifacts", "images"], spec.artifacts.images.is_some()),
    ];
    keys.into_iter()
        .filter(|(_, used)| *used)
        .map(|(path, _)| Problem::error(&path, "this is for RKE2 and k3s; take it out"))
}

/// The alarm that etcd gives as the reason for its bad health, if it gives one.
pub(crate) fn etcd_alarm(probes: Probes) -> Option<Reason> {
    let health: serde_json::Value = serde_json::from_str(probes.found(ETCD_HEALTH_PROBE)?).ok()?;
    match health["reason"].as_str()? {
        "ALARM NOSPACE" => Some(Reason::EtcdOutOfSpace),
        "ALARM CORRUPT" => Some(Reason::EtcdCorrupt),
        _ => None,
    }
}

/// The CA's hash, where the file's content is known. A file cut short by a crash has none.
fn ca_in(text: Option<&str>) -> Option<Digest> {
    text.and_then(ClusterCa::parse).map(|ca| ca.id)
}

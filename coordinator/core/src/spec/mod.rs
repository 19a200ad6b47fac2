//! The cluster spec: its types, how it is read, and what makes it valid.

mod addons;
mod address_regex;
mod artifacts;
mod certificates;
mod de;
mod endpoint;
mod fabric;
mod health;
mod helm_values;
mod host;
mod layers;
mod packages;
mod problem;
mod replace;
mod rollout;
mod scratch;
mod snapshots;
mod source;
mod topology_labels;
mod tree;
mod validate;
mod validate_host;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use muster_proto::name::ClusterName;
use muster_proto::{CoordinatorAddress, Digest, Host, NodeName, PoolName};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use addons::{Addon, Chart, Condition};
pub use artifacts::Artifacts;
pub use certificates::{Certificates, Renew};
pub use de::suggest;
pub use fabric::{FabricTest, Infiniband, Link, NetnsMode, PartitionKey, Topology};
pub use health::{Health, HealthCheck, OnFault};
pub use host::{Hook, HostSetup, Mode, NodeSetup, Placement, SecretSource, Span, Stage, When};
pub use layers::Layer;
pub use packages::{PackageManager, Repository};
pub use problem::{Problem, Problems};
pub use rollout::{Rollout, Share};
pub use scratch::{Scratch, ScratchProgram};
pub use snapshots::{Bucket, Snapshots};
pub use source::{Override, Source};
pub use topology_labels::TopologyLabels;
pub use validate::validate;
pub(crate) use validate_host::why_reserved;
pub use values::{JoinUrl, LabelKey, LabelValue, Taint, Url, Version};

pub const FORMAT_VERSION: u32 = 1;

/// A distro's own settings, passed through.
pub type Settings = serde_json::Map<String, serde_json::Value>;

/// A muster cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Spec {
    /// The format of this file: 1.
    pub version: u32,
    /// The cluster's name, also in kubeconfigs.
    #[schemars(with = "String")]
    pub name: ClusterName,
    /// Which Kubernetes the machines run, and how they get it.
    pub kubernetes: Kubernetes,
    #[serde(default)]
    pub endpoint: Endpoint,
    /// The nodes' addresses and their proxy.
    #[serde(default)]
    pub network: Network,
    /// The `HOST[:PORT]` of each coordinator, for agents to use in place of those in their user-data.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Vec<String>")]
    pub coordinators: Vec<CoordinatorAddress>,
    /// Groups of like machines, by name.
    #[schemars(with = "BTreeMap<String, Pool>")]
    pub pools: BTreeMap<PoolName, Pool>,
    /// Values for templates, which see them as `vars`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub vars: Settings,
    /// Files, packages and settings for every machine.
    #[serde(default, skip_serializing_if = "is_default")]
    pub host: HostSetup,
    /// Scripts that every machine runs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hooks: Vec<Hook>,
    /// Where `apply` reads each secret from, by the name that templates know it by.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<String, SecretSource>,
    /// Manifests and charts for the cluster, applied in order.
    #[serde(default, skip_serializing_if = "is_default")]
    pub addons: Vec<Addon>,
    /// Where release files come from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub artifacts: Artifacts,
    /// The renewal of the certificates of Kubernetes and etcd.
    #[serde(default, skip_serializing_if = "is_default")]
    pub certificates: Certificates,
    /// Has snapshots of etcd taken on a schedule, and before each upgrade or removal of a member.
    #[serde(default, skip_serializing_if = "is_default")]
    pub snapshots: Option<Snapshots>,
    /// False turns `muster exec` off. Default: `true`.
    #[serde(default = "yes", skip_serializing_if = "is_yes")]
    pub exec: bool,
    /// Additions for single nodes, by name.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "BTreeMap<String, NodeSetup>")]
    pub nodes: BTreeMap<NodeName, NodeSetup>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Kubernetes {
    /// The Kubernetes distribution. With `none`, muster only sets the machines up.
    pub distro: DistroName,
    /// An exact release, such as v1.34.3 or v1.35.7+rke2r1. Required unless `distro` is `none`.
    #[schemars(with = "Option<String>")]
    pub version: Option<Version>,
    /// How the distro gets onto a machine. Default: `tar`.
    pub install: Option<Install>,
    /// Installs and sets up whatever a stock image lacks. Without it, muster only checks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prepare: bool,
    /// False configures the machines and starts no Kubernetes.
    #[serde(default = "yes")]
    pub start: bool,
    /// The pods' addresses: one range, or one of each address family.
    #[serde(default = "default_pod_cidrs")]
    #[schemars(with = "Vec<String>")]
    pub pod_cidrs: Vec<IpNet>,
    /// The Services' addresses, in the same families and order as `pod-cidrs`.
    #[serde(default = "default_service_cidrs")]
    #[schemars(with = "Vec<String>")]
    pub service_cidrs: Vec<IpNet>,
    /// How long RKE2 or k3s may take to come up on a node. Default: 15m.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub start_timeout: Option<Span>,
    /// Makes the pools workers of an RKE2 or k3s cluster that was built elsewhere.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub join: Option<JoinUrl>,
    /// The name of a secret: RKE2's or k3s's server token, or the token for `join`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub token: Option<String>,
    /// The name of a secret: the token for workers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub agent_token: Option<String>,
    /// RKE2's or k3s's registries.yaml. Its values are templates.
    #[serde(default, skip_serializing_if = "is_default")]
    pub registries: Settings,
    /// What initialises new Nodes. Default: the kubelet itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cloud_provider: Option<CloudProvider>,
    /// A template for each Node's provider id.
    #[serde(default, skip_serializing_if = "is_default")]
    pub provider_id: Option<String>,
    /// The distro's own settings, merged over those that muster generates.
    #[serde(default)]
    pub config: Settings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum DistroName {
    Rke2,
    K3s,
    Kubeadm,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CloudProvider {
    /// A cloud controller among the add-ons initialises the nodes.
    External,
}

/// How the distro gets onto a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Install {
    /// muster fetches upstream's release files and checks their checksums.
    Tar,
    /// muster installs upstream's packages. For RKE2 only.
    Rpm,
    /// muster downloads nothing, and waits until the machine has the programs.
    Preinstalled,
}

/// Where the Kubernetes API is reached. Hosts only: the port is always 6443.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Endpoint {
    /// Where nodes reach the API. Default: `floating`, else the load-balancer node, else the only server.
    #[schemars(with = "Option<String>")]
    pub internal: Option<Host>,
    /// The host in `muster kubeconfig`. Default: the internal endpoint.
    #[schemars(with = "Option<String>")]
    pub external: Option<Host>,
    /// Further names and addresses for the API's certificate.
    #[schemars(with = "Vec<String>")]
    pub sans: Vec<Host>,
    /// A free address that the load balancers share through keepalived. One of them holds it at a time.
    #[serde(
        skip_serializing_if = "is_default",
        deserialize_with = "endpoint::read_floating"
    )]
    #[schemars(with = "Option<String>")]
    pub floating: Option<IpAddr>,
    /// Each kubeadm node's kubelet reaches the servers through an HAProxy on the node itself.
    #[serde(skip_serializing_if = "is_default")]
    pub local: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Network {
    /// Picks each node's address among its interfaces. Default: that of the default route.
    #[schemars(with = "Vec<String>")]
    pub node_cidrs: Vec<IpNet>,
    /// An HTTP proxy for downloads, packages, hooks, charts and the container runtime.
    #[serde(skip_serializing_if = "is_default")]
    pub proxy: Option<Proxy>,
}

/// An HTTP proxy for downloads, packages, hooks, charts and the container runtime.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Proxy {
    /// A template for the proxy's URL.
    pub http: Option<String>,
    /// A template for the URL of the proxy for HTTPS. Default: `http`.
    pub https: Option<String>,
    /// Names and ranges that bypass it, beyond the cluster's own.
    pub no_proxy: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Pool {
    /// What the pool's machines do. A server cannot also be a load balancer.
    #[serde(default)]
    pub roles: BTreeSet<Role>,
    /// How many nodes `muster wait` waits for.
    #[serde(default = "one")]
    pub count: u32,
    /// How many nodes are admitted. Default: `count` for servers and load balancers, else no limit.
    pub max: Option<u32>,
    #[serde(default)]
    pub approval: Approval,
    /// Ranges that machines may call from. Others stay pending. Default: anywhere.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    pub allow_from: Vec<IpNet>,
    /// Tokens made with a lower `--generation` are refused.
    #[serde(default = "one")]
    pub token_generation: u32,
    /// Labels for the pool's Kubernetes Nodes.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, String>")]
    pub labels: BTreeMap<LabelKey, LabelValue>,
    /// Taints for the pool's Nodes, each as KEY=VALUE:EFFECT or KEY:EFFECT.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    pub taints: Vec<Taint>,
    /// A node that has been gone for this long is removed. Default: never.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub remove_after: Option<Span>,
    /// What a machine is called, unless its user-data names it. Default: `short`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub names: Naming,
    /// A template for each node's public address.
    #[serde(default, skip_serializing_if = "is_default")]
    pub external_address: Option<String>,
    /// How disruptive changes go through the pool.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rollout: Rollout,
    /// A node with fewer NVIDIA or AMD GPUs waits and does not join.
    pub gpus: Option<u32>,
    /// The InfiniBand, RoCE or EFA ports that each machine must have.
    pub infiniband: Option<Infiniband>,
    /// Has muster act on hardware faults. Without it, they are only reported.
    #[serde(default, skip_serializing_if = "is_default")]
    pub health: Option<Health>,
    /// Makes a RAID 0 of local NVMe disks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scratch: Option<Scratch>,
    /// Labels the Nodes with their places in the InfiniBand tree and their NVLink domains.
    #[serde(default, skip_serializing_if = "is_default")]
    pub topology_labels: Option<TopologyLabels>,
    /// Values for templates, merged over the cluster's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub vars: Settings,
    /// Files, packages and settings for the pool's machines.
    #[serde(default, skip_serializing_if = "is_default")]
    pub host: HostSetup,
    /// Scripts that the pool's machines run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hooks: Vec<Hook>,
    /// The distro's own settings, merged over `kubernetes.config`.
    #[serde(default)]
    pub config: Settings,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    LoadBalancer,
    ControlPlane,
    Etcd,
    Worker,
}

/// Whether a machine with a valid token also needs `muster node approve`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Approval {
    #[default]
    Automatic,
    Manual,
}

/// What a machine is called, unless its user-data names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Naming {
    /// Its hostname up to the first dot.
    #[default]
    Short,
    /// Its hostname with its domain.
    Fqdn,
}

/// A key that is not used is not sent, so that an older coordinator takes the spec.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn yes() -> bool {
    true
}

fn is_yes(value: &bool) -> bool {
    *value
}

fn one() -> u32 {
    1
}

fn default_pod_cidrs() -> Vec<IpNet> {
    vec![IpNet::new_assert([10, 42, 0, 0].into(), 16)]
}

fn default_service_cidrs() -> Vec<IpNet> {
    vec![IpNet::new_assert([10, 43, 0, 0].into(), 16)]
}

impl Spec {
    pub fn json_schema() -> serde_json::Value {
        schemars::schema_for!(Spec).to_value()
    }

    pub fn pools_with(&self, role: Role) -> impl Iterator<Item = (&PoolName, &Pool)> {
        self.pools.iter().filter(move |(_, pool)| pool.has(role))
    }

    /// How many nodes with this role the spec expects.
    pub fn expected(&self, role: Role) -> u32 {
        self.pools_with(role)
            .fold(0, |sum, (_, pool)| sum.saturating_add(pool.count))
    }

    /// How many nodes with this role are admitted without an operator's approval.
    pub fn admitted(&self, role: Role) -> u32 {
        self.pools_with(role).fold(0, |sum, (_, pool)| {
            sum.saturating_add(pool.limit().unwrap_or(u32::MAX))
        })
    }

    /// The role whose one node is the internal endpoint, unless the spec names the endpoint.
    pub fn endpoint_role(&self) -> Option<Role> {
        let role = if self.admitted(Role::LoadBalancer) > 0 {
            Role::LoadBalancer
        } else {
            Role::ControlPlane
        };
        (self.endpoint.named().is_none() && self.kubernetes.join.is_none()).then_some(role)
    }

    pub fn has_kubernetes(&self) -> bool {
        self.kubernetes.distro != DistroName::None
    }

    /// Stands for what is in every node's certificates and network.
    pub fn foundation(&self) -> Digest {
        let Kubernetes {
            distro,
            pod_cidrs,
            service_cidrs,
            ..
        } = &self.kubernetes;
        Digest::of(serde_json::json!([self.name, distro, pod_cidrs, service_cidrs]).to_string())
    }

    pub fn has_charts(&self) -> bool {
        self.addons.iter().any(|addon| addon.chart.is_some())
    }

    pub fn starts_kubernetes(&self) -> bool {
        self.has_kubernetes() && self.kubernetes.start
    }
}

impl Pool {
    pub fn has(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    pub fn is_server(&self) -> bool {
        self.has(Role::ControlPlane) || self.has(Role::Etcd)
    }

    /// Whether its machines become Kubernetes nodes.
    pub fn is_in_cluster(&self) -> bool {
        self.is_server() || self.has(Role::Worker)
    }

    /// Whether cluster-level decisions depend on its machines.
    pub fn is_infrastructure(&self) -> bool {
        self.is_server() || self.has(Role::LoadBalancer)
    }

    pub fn limit(&self) -> Option<u32> {
        self.max.or(self.is_infrastructure().then_some(self.count))
    }
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl std::fmt::Display for DistroName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

//! RKE2 and k3s, which share their supervisor, tokens and config format.
//!
//! A server whose config lacks `server:` founds a cluster whenever it starts without data. So only
//! the grant's holder has such a config, and its service is not enabled until it is confirmed.

mod certificates;
mod check;
mod config;
mod host;
mod images;
mod install;
mod keys;
mod leftovers;
mod observe;
mod pitfalls;
mod registries;
mod restore;
mod snapshot;
mod taints;
mod tasks;
mod token;

use std::collections::BTreeMap;

use muster_proto::v1::{Handshake, Interruption, LogOptions, Probe, Step};
use muster_proto::{Digest, NodeName};

use super::api::{self, Api};
use super::{
    CertificateFile, Distro, Lifecycle, NODES_PROBE, Place, Programs, Target, Watch, services,
};
use crate::model::{
    EtcdMember, Inputs, Intent, JoinSecrets, KubeNode, Kubelet, Membership, Probes, Reason,
    Snapshot, TaskRecord,
};
use crate::render::API_PORT;
use crate::render::artifacts::Architecture;
use crate::render::haproxy::{self, Listener};
use crate::spec::{Pool, Problem, Spec};

pub(super) use taints::why_no_network_plugin;

const RKE2_SUPERVISOR_PORT: u16 = 9345;

#[derive(Clone, Copy, PartialEq)]
pub enum Rancher {
    Rke2,
    K3s,
}

impl Rancher {
    fn name(self) -> &'static str {
        match self {
            Self::Rke2 => "rke2",
            Self::K3s => "k3s",
        }
    }

    fn supervisor_port(self) -> u16 {
        match self {
            Self::Rke2 => RKE2_SUPERVISOR_PORT,
            Self::K3s => API_PORT,
        }
    }

    fn service(self, pool: &Pool) -> &'static str {
        match (self, pool.is_server()) {
            (Self::Rke2, true) => "rke2-server",
            (Self::Rke2, false) => "rke2-agent",
            (Self::K3s, true) => "k3s",
            (Self::K3s, false) => "k3s-agent",
        }
    }

    fn etc(self, file: &str) -> String {
        format!("/etc/rancher/{}/{file}", self.name())
    }

    pub(super) fn data(self, place: Place) -> String {
        let own = place
            .configs()
            .rev()
            .find_map(|config| config.get("data-dir")?.as_str());
        own.map_or_else(
            || format!("/var/lib/rancher/{}", self.name()),
            |dir| dir.trim_end_matches('/').to_owned(),
        )
    }

    fn kubeconfig(self) -> String {
        self.etc(&format!("{}.yaml", self.name()))
    }

    /// A worker has only its kubelet's credentials.
    fn api_of(self, place: Place, server: Option<std::net::IpAddr>) -> Api {
        let data = self.data(place);
        let kubectl = match self {
            Self::Rke2 => vec![format!("{data}/bin/kubectl")],
            Self::K3s => vec![install::program(self, place), "kubectl".to_owned()],
        };
        Api {
            kubectl,
            kubeconfig: if server.is_some() {
                self.kubeconfig()
            } else {
                format!("{data}/agent/kubelet.kubeconfig")
            },
            server,
        }
    }
}

impl Distro for Rancher {
    fn check(&self, spec: &Spec) -> Vec<Problem> {
        check::check(*self, spec)
    }

    fn check_inputs(&self, spec: &Spec, inputs: &Inputs) -> Vec<Problem> {
        let mut problems = token::check(spec, inputs);
        problems.extend(images::check(*self, spec, inputs));
        problems
    }

    fn artifacts(&self, spec: &Spec, architecture: Architecture) -> Vec<String> {
        install::artifacts(*self, spec, architecture)
    }

    fn optional_artifacts(&self, spec: &Spec, architecture: Architecture) -> Vec<String> {
        let patterns = images::optional(*self, spec);
        patterns
            .iter()
            .map(|pattern| architecture.fill_in(pattern))
            .collect()
    }

    fn log_options(&self, place: Place) -> Option<LogOptions> {
        Some(observe::log_options(*self, place))
    }

    fn services(&self, pool: &Pool) -> Vec<&'static str> {
        vec![self.service(pool)]
    }

    fn programs(&self, place: Place) -> Programs {
        let data = self.data(place);
        let first_range = place.spec.kubernetes.service_cidrs.first();
        let mut programs = Programs {
            services: vec![self.service(place.pool)],
            etcd_peer: Handshake {
                ca_file: format!("{data}/server/tls/etcd/peer-ca.crt"),
                certificate_file: format!("{data}/server/tls/etcd/peer-server-client.crt"),
                key_file: format!("{data}/server/tls/etcd/peer-server-client.key"),
            },
            containerd_folder: Some(format!("{data}/agent/containerd")),
            folders: vec![data, "/var/lib/kubelet".to_owned()],
            is_on_ipv6: first_range.is_some_and(|range| range.addr().is_ipv6()),
            ..Programs::default()
        };
        // k3s has the control plane and the kubelet in its one process.
        if *self == Self::Rke2 {
            programs.static_pods = services::control_plane_pods(place);
            programs.kubelet_log = observe::log_options(*self, place).files.pop();
        }
        programs
    }

    fn listeners(&self) -> &'static [Listener] {
        match self {
            Self::Rke2 => &[
                haproxy::API,
                Listener {
                    name: "rke2-supervisor",
                    port: RKE2_SUPERVISOR_PORT,
                    health: "/ping",
                },
            ],
            Self::K3s => &[haproxy::API],
        }
    }

    /// Installing needs neither an address nor the endpoint, so it is not held up by them.
    fn install(
        &self,
        place: Place,
        scope: &crate::render::templates::Scope,
        journal: &BTreeMap<String, String>,
    ) -> Result<Vec<Step>, Reason> {
        install::steps(*self, place, scope, journal)
    }

    fn prepare(&self, target: &Target) -> Result<Vec<Step>, Reason> {
        config::steps(*self, target)
    }

    fn probes(&self, watch: &Watch) -> Vec<Probe> {
        observe::probes(*self, watch)
    }

    fn membership(&self, probes: Probes) -> Result<Membership, String> {
        observe::membership(probes)
    }

    fn etcd_is_healthy(&self, probes: Probes) -> bool {
        observe::etcd_is_healthy(probes)
    }

    fn certificate_folder(&self, place: Place) -> Option<String> {
        Some(self.data(place))
    }

    fn certificate_files(&self, pool: &Pool) -> &'static [CertificateFile] {
        certificates::files(pool)
    }

    fn admin_kubeconfig(&self) -> Option<String> {
        Some(self.kubeconfig())
    }

    fn founds_by_config(&self) -> bool {
        true
    }

    fn lifecycle(&self) -> Option<&dyn Lifecycle> {
        Some(self)
    }
}

impl Lifecycle for Rancher {
    fn joins_by_password(&self) -> bool {
        true
    }

    /// The plan has checked the program's version.
    fn is_fit(&self, _: &Spec, _: Probes) -> Result<bool, String> {
        Ok(true)
    }

    fn credentials_of(&self, pool: &Pool) -> &'static str {
        if pool.is_server() {
            "the server token, the keys of the cluster's CAs and an admin kubeconfig, so wipe it before anyone else gets it"
        } else {
            "the workers' token, with which it could join again, and its kubelet's client certificate"
        }
    }

    fn founding_digest(&self, target: &Target) -> Digest {
        config::founding_digest(*self, target)
    }

    fn task(&self, target: &Target, task: &TaskRecord) -> Vec<Step> {
        tasks::steps(*self, target, task)
    }

    fn interruption(&self, intent: &Intent) -> Interruption {
        tasks::interruption(intent)
    }

    fn snapshot(&self, target: &Target, ticket: &str) -> Vec<Step> {
        snapshot::steps(*self, target, ticket)
    }

    fn can_restore(
        &self,
        spec: &Spec,
        inputs: &Inputs,
        secrets: &JoinSecrets,
        snapshot: &Snapshot,
    ) -> Result<(), String> {
        snapshot::check_token(snapshot, &token::server_password(spec, inputs, secrets))?;
        snapshot::check_agent_token(snapshot, &token::agent_password(spec, inputs, secrets))
    }

    fn api(&self, target: &Target) -> Api {
        self.api_of(target.place, Some(target.address))
    }

    fn etcd_members(&self, probes: Probes) -> Option<Vec<EtcdMember>> {
        observe::etcd_members(probes)
    }

    fn nodes(&self, probes: Probes) -> Option<BTreeMap<NodeName, KubeNode>> {
        api::parse_nodes(probes.found(NODES_PROBE)?).ok()
    }

    fn as_guest(&self, target: &Target) -> Result<Kubelet, Reason> {
        observe::kubelet_in_joined_cluster(target)
    }
}

//! kubeadm with stacked etcd.

mod certificates;
mod check;
mod config;
mod needs;
mod observe;
mod programs;
mod restart;
mod restore;
mod snapshot;
mod tasks;

use std::collections::BTreeMap;

use muster_proto::v1::service_step::Verb;
use muster_proto::v1::{Handshake, Impact, Interruption, Probe, Step};
use muster_proto::{Digest, NodeName};

use super::api::{self, Api};
use super::{
    CertificateFile, Distro, Lifecycle, NODES_PROBE, Place, Programs, Target, Watch, services,
    unmarked,
};
use crate::model::{EtcdMember, Intent, KubeNode, Membership, Probes, Reason, TaskRecord};
use crate::render::haproxy::{self, Listener};
use crate::render::step::{self, StepExt};
use crate::render::templates::Scope;
use crate::render::{runtime, settings, system};
use crate::spec::{Pool, Problem, Spec};

use observe::Precision;

pub(super) use needs::{
    CgroupDriver, Kubelet, Runtime, SandboxImage, containerd_major, is_cut_off_from_upstream,
    runtime,
};
pub(super) use programs::missing_programs;

pub(super) const PREFLIGHT_STEP: &str = "command:kubeadm-preflight";

/// The node's settings without any credential. Nothing acts on this file by itself.
const SETTINGS_FILE: &str = "/etc/kubernetes/muster/kubeadm.yaml";
const PATCH_DIR: &str = "/etc/kubernetes/muster/patches";
/// How far founding or joining has come. It lives with the cluster's data, not the agent's.
const STAGE_FILE: &str = "/etc/kubernetes/muster/stage";
const CA_FILE: &str = "/etc/kubernetes/pki/ca.crt";
const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const ADMIN_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";
const ETCD_DATA: &str = "/var/lib/etcd/member";
/// This is enough to pull the control plane's images over a slow line.
const PULL_SECONDS: u32 = 30 * 60;

fn api_of(server: std::net::IpAddr) -> Api {
    Api {
        kubectl: vec!["kubectl".into()],
        kubeconfig: ADMIN_KUBECONFIG.into(),
        server: Some(server),
    }
}

pub struct Kubeadm;

impl Distro for Kubeadm {
    fn check(&self, spec: &Spec) -> Vec<Problem> {
        check::check(spec)
    }

    fn services(&self, _: &Pool) -> Vec<&'static str> {
        vec!["kubelet", "containerd"]
    }

    fn programs(&self, place: Place) -> Programs {
        let (services, images) = match needs::runtime(place) {
            Runtime::Containerd => (vec!["containerd", "kubelet"], Some("/var/lib/containerd")),
            Runtime::Crio => (vec!["crio", "kubelet"], Some("/var/lib/containers")),
            Runtime::Other => (vec!["kubelet"], None),
        };
        let folders = ["/var/lib/kubelet", "/var/lib/etcd"]
            .into_iter()
            .chain(images);
        let runs_containerd = needs::runtime(place) == Runtime::Containerd;
        Programs {
            services,
            containerd_folder: images.filter(|_| runs_containerd).map(str::to_owned),
            folders: folders.map(str::to_owned).collect(),
            static_pods: services::control_plane_pods(place),
            etcd_peer: Handshake {
                ca_file: "/etc/kubernetes/pki/etcd/ca.crt".into(),
                certificate_file: "/etc/kubernetes/pki/etcd/peer.crt".into(),
                key_file: "/etc/kubernetes/pki/etcd/peer.key".into(),
            },
            ..Programs::default()
        }
    }

    fn listeners(&self) -> &'static [Listener] {
        &[haproxy::API]
    }

    fn install(
        &self,
        place: Place,
        scope: &Scope,
        journal: &BTreeMap<String, String>,
    ) -> Result<Vec<Step>, Reason> {
        let service = if needs::runtime(place) == Runtime::Crio {
            "crio"
        } else {
            "containerd"
        };
        let mut steps = runtime::steps(scope, service, place.pool.infiniband.is_some(), journal)?;
        if !steps.is_empty() {
            let rescan = step::rescan()
                .on_change_of(&Vec::from_iter(&steps))
                .impact(Impact::Restart);
            let restart = step::service(service, Verb::TryRestart)
                .on_change_of(&Vec::from_iter(&steps))
                .impact(Impact::Restart);
            steps.extend([rescan, restart]);
        }
        // kubeadm's preflight needs the runtime.
        steps.extend(system::service_early(scope, service));
        steps.extend(programs::steps(place, scope)?);
        Ok(steps)
    }

    fn prepare(&self, target: &Target) -> Result<Vec<Step>, Reason> {
        let server = target.place.pool.is_server();
        let documents = |target: &Target| {
            if server {
                config::init_documents(target, &serde_json::Value::Null)
            } else {
                vec![config::join(target)]
            }
        };
        // Labels and taints go through the API, and a worker's file names neither version nor endpoint.
        let unmarked = unmarked(target.place.pool);
        let settings = documents(&Target {
            place: Place {
                pool: &unmarked,
                ..target.place
            },
            ..target.clone()
        });
        let judged = serde_json::json!([
            settings,
            target.place.spec.kubernetes.version,
            target.endpoint
        ]);
        // kubeadm has no setting for this. The comment makes it a change of the node's settings.
        let comment = restart::local_balancer_url(target)
            .map(|url| format!("# The kubelet reaches the servers through {url}.\n"))
            .unwrap_or_default();
        let content = format!("{comment}{}", settings::documents(&documents(target)));
        let file = step::file(SETTINGS_FILE, content, 0o600)
            .judged_by(&format!("{comment}{judged}"))
            .impact(Impact::Restart);
        let patch = format!("{PATCH_DIR}/kubeletconfiguration+merge.yaml");
        let patch = step::file(
            &patch,
            settings::yaml(&config::kubelet_patch(target)),
            0o600,
        )
        .impact(Impact::Restart);
        // All servers check themselves and pull their images at once, before they join one by one.
        let preflight = step::command(
            "kubeadm-preflight",
            &[
                "kubeadm",
                "init",
                "phase",
                "preflight",
                "--config",
                SETTINGS_FILE,
            ],
            PULL_SECONDS,
        )
        .on_change_of(&[&file])
        .unless_exists(CA_FILE);

        let mut steps = vec![file, patch];
        if target.place.spec.kubernetes.start {
            let wait_for = if programs::may_download(target.place.spec) {
                step::wait_for_preparable
            } else {
                step::wait_for_program
            };
            steps.extend(["kubeadm", "kubelet"].map(wait_for));
            steps.push(step::service("kubelet", Verb::Enable));
            if server {
                steps.extend([wait_for("kubectl"), preflight]);
            }
        }
        Ok(steps)
    }

    fn probes(&self, watch: &Watch) -> Vec<Probe> {
        observe::probes(watch)
    }

    fn membership(&self, probes: Probes) -> Result<Membership, String> {
        observe::membership(probes)
    }

    /// The list is read through the quorum, and a learner refuses to give it.
    fn etcd_is_healthy(&self, probes: Probes) -> bool {
        observe::etcd_members(probes).is_some()
    }

    fn certificate_folder(&self, _: Place) -> Option<String> {
        Some(certificates::FOLDER.to_owned())
    }

    fn certificate_files(&self, pool: &Pool) -> &'static [CertificateFile] {
        certificates::files(pool)
    }

    fn admin_kubeconfig(&self) -> Option<String> {
        Some(ADMIN_KUBECONFIG.to_owned())
    }

    fn lifecycle(&self) -> Option<&dyn Lifecycle> {
        Some(self)
    }
}

impl Lifecycle for Kubeadm {
    fn joins_by_password(&self) -> bool {
        false
    }

    fn sees_promotions(&self) -> bool {
        true
    }

    fn is_fit(&self, spec: &Spec, probes: Probes) -> Result<bool, String> {
        observe::is_fit(spec, probes)
    }

    fn can_upgrade(&self, spec: &Spec, probes: Probes) -> Result<(), Reason> {
        match observe::has_programs(spec, probes, Precision::Patch) {
            Some(false) if !programs::may_download(spec) => {
                let why = "its kubeadm is not of the spec's version, and `install: preinstalled` \
                           forbids a download";
                Err(Reason::Unfit(why.into()))
            }
            Some(_) => Ok(()),
            None => Err(Reason::Inspecting),
        }
    }

    /// etcd reads its certificates anew for each connection.
    fn renewal_restarts_etcd(&self) -> bool {
        false
    }

    fn credentials_of(&self, pool: &Pool) -> &'static str {
        if pool.is_server() {
            "the keys of the cluster's CAs and service accounts, an admin kubeconfig, and a copy of etcd's data"
        } else {
            "its kubelet's client certificate, which is good for up to a year and cannot be revoked"
        }
    }

    fn founding_digest(&self, target: &Target) -> Digest {
        config::founding_digest(target)
    }

    fn task(&self, target: &Target, task: &TaskRecord) -> Vec<Step> {
        tasks::steps(target, task)
    }

    fn interruption(&self, intent: &Intent) -> Interruption {
        tasks::interruption(intent)
    }

    fn snapshot(&self, target: &Target, ticket: &str) -> Vec<Step> {
        snapshot::steps(target, ticket)
    }

    fn api(&self, target: &Target) -> Api {
        api_of(target.address)
    }

    fn etcd_members(&self, probes: Probes) -> Option<Vec<EtcdMember>> {
        observe::etcd_members(probes)
    }

    fn nodes(&self, probes: Probes) -> Option<BTreeMap<NodeName, KubeNode>> {
        api::parse_nodes(probes.found(NODES_PROBE)?).ok()
    }
}

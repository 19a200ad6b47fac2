//! kubeadm with stacked etcd, on an image that already has it and a container runtime.

mod check;
mod config;
mod observe;
mod prerequisites;
mod tasks;

use std::collections::BTreeMap;

use muster_proto::v1::service_step::Verb;
use muster_proto::v1::{Impact, Probe, Step};
use muster_proto::{Digest, NodeName};

use super::{Distro, Lifecycle, Target, Watch};
use crate::model::{EtcdMember, KubeNode, Membership, Probes, TaskRecord};
use crate::render::addons::Rendered;
use crate::render::haproxy::{self, Listener};
use crate::render::settings;
use crate::render::step::{self, StepExt};
use crate::spec::{Problem, Spec};

/// The node's settings without any credential. Nothing acts on this file by itself.
const SETTINGS_FILE: &str = "/etc/kubernetes/muster/kubeadm.yaml";
const PATCH_DIR: &str = "/etc/kubernetes/muster/patches";
/// How far founding or joining has come. It lives with the cluster's data, not the agent's.
const STAGE_FILE: &str = "/etc/kubernetes/muster/stage";
const CA_FILE: &str = "/etc/kubernetes/pki/ca.crt";
const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const ADMIN_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";
const ETCD_DATA: &str = "/var/lib/etcd/member";
/// Records which labels were set through the API.
const LABELS_ANNOTATION: &str = "muster/labels";
/// Enough to pull the control plane's images over a slow line.
const PULL_SECONDS: u32 = 30 * 60;

/// The words in [`STAGE_FILE`].
mod stage {
    pub const FOUNDING: &str = "founding";
    pub const FOUNDED: &str = "founded";
    pub const JOINING: &str = "joining";
    pub const MEMBER: &str = "member";
}

pub struct Kubeadm;

impl Distro for Kubeadm {
    fn check(&self, spec: &Spec) -> Vec<Problem> {
        check::check(spec)
    }

    fn listeners(&self) -> &'static [Listener] {
        &[haproxy::API]
    }

    fn prepare(&self, target: &Target) -> Vec<Step> {
        let server = target.pool.is_server();
        let documents = if server {
            config::init_documents(target, &serde_json::Value::Null)
        } else {
            vec![config::join(target)]
        };
        let file = step::file(SETTINGS_FILE, settings::documents(&documents), 0o600)
            .impact(Impact::Restart);
        let patch = format!("{PATCH_DIR}/kubeletconfiguration+merge.yaml");
        let patch = step::file(&patch, settings::yaml(&config::kubelet_patch(target)), 0o600)
            .impact(Impact::Restart);
        // All servers check themselves and pull their images at once, before any takes its turn.
        let preflight = step::command(
            "kubeadm-preflight",
            &["kubeadm", "init", "phase", "preflight", "--config", SETTINGS_FILE],
            PULL_SECONDS,
        )
        .on_change_of(&[&file])
        .unless_exists(CA_FILE);

        let mut steps = vec![file, patch];
        if target.spec.kubernetes.start {
            steps.extend(["kubeadm", "kubelet"].map(step::wait_for_program));
            steps.push(step::service("kubelet", Verb::Enable));
            if server {
                steps.extend([step::wait_for_program("kubectl"), preflight]);
            }
        }
        steps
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

    fn admin_kubeconfig(&self) -> Option<String> {
        Some(ADMIN_KUBECONFIG.to_owned())
    }

    fn lifecycle(&self) -> Option<&dyn Lifecycle> {
        Some(self)
    }
}

impl Lifecycle for Kubeadm {
    fn prerequisites(&self) -> Vec<Step> {
        prerequisites::steps().into()
    }

    fn is_fit(&self, spec: &Spec, probes: Probes) -> Result<bool, String> {
        observe::is_fit(spec, probes)
    }

    fn founding_digest(&self, target: &Target) -> Digest {
        config::founding_digest(target)
    }

    fn task(&self, target: &Target, task: &TaskRecord) -> Vec<Step> {
        tasks::steps(target, task)
    }

    fn addon(&self, target: &Target, id: &str, addon: &Rendered) -> Vec<Step> {
        tasks::addon(target, id, addon)
    }

    fn etcd_members(&self, probes: Probes) -> Option<Vec<EtcdMember>> {
        observe::etcd_members(probes)
    }

    fn nodes(&self, probes: Probes) -> Option<BTreeMap<NodeName, KubeNode>> {
        observe::nodes(probes)
    }
}

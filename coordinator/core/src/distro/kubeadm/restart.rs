//! Brings a member to the spec's version, settings and endpoint, in the order of kubeadm's manual.

use muster_proto::v1::Step;
use muster_proto::v1::service_step::Verb;
use serde_json::{Value, json};

use super::{ADMIN_KUBECONFIG, config, programs};
use crate::distro::{Target, api, kubelet_is_healthy, loopback, point_of_no_return, scratch_path};
use crate::model::Running;
use crate::render::step::{self, StepExt};
use crate::render::{API_PORT, local_balancer, settings};
use crate::spec::{Role, Version};

/// This is enough to pull the new images, and for kubeadm's own limit on each static pod.
const UPGRADE_SECONDS: u32 = 45 * 60;
const KUBELET_SECONDS: u32 = 5 * 60;
/// It is on the same file system as the certificates in use, so that a new one is moved whole.
const NEW_CERTIFICATE_DIR: &str = "/etc/kubernetes/pki/.muster-new";
/// With fewer members, no API answers while one of them restarts.
const FEWEST_TO_SPARE_ONE: u32 = 3;

/// A key of a ConfigMap whose value is a kubeconfig with the endpoint.
pub struct PublishedKubeconfig {
    namespace: &'static str,
    name: &'static str,
    key: &'static str,
}

/// This one tells joining nodes the endpoint.
pub const CLUSTER_INFO: PublishedKubeconfig = PublishedKubeconfig {
    namespace: "kube-public",
    name: "cluster-info",
    key: "kubeconfig",
};
pub const KUBE_PROXY: PublishedKubeconfig = PublishedKubeconfig {
    namespace: "kube-system",
    name: "kube-proxy",
    key: "kubeconfig.conf",
};

/// Which server upgrades the cluster's own objects.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// No server has the spec's version yet, so this one runs `kubeadm upgrade apply`.
    First,
    Later,
}

/// Every step can be repeated. `from` is what the node was last started with, if that is known.
pub fn steps(target: &Target, id: &str, from: Option<&Running>, order: Order) -> Vec<Step> {
    let spec = target.place.spec;
    let is_server = target.place.pool.is_server();
    let older_version = from
        .map(|from| &from.version)
        .filter(|version| Some(*version) != spec.kubernetes.version.as_ref());
    let failed_before = from.is_some_and(|from| from.settings.is_none());
    let has_new_endpoint = from.is_some_and(|from| from.endpoint != *target.endpoint);

    let documents = config::restart_documents(target);
    let node_config = scratch_path(id, "node.yaml");
    let upgrade_config = scratch_path(id, "upgrade.yaml");
    let mut steps = vec![
        config_file(&node_config, &documents),
        config_file(&upgrade_config, &[config::upgrade(target)]),
    ];
    if let Some(older_version) = older_version
        && is_server
        && !failed_before
        && spec.expected(Role::Etcd) >= FEWEST_TO_SPARE_ONE
    {
        steps.push(detour_kubelet(target, older_version));
    }
    steps.push(programs::put_in_place(spec, &["kubeadm"]));
    if is_server {
        steps.extend(renew_api_certificate(id, &documents));
    }
    // Static pods change only under a kubelet that works.
    if is_server && failed_before && older_version.is_none() {
        steps.extend(restart_kubelet(&node_config));
    }
    if failed_before || has_new_endpoint {
        steps.push(point_kubeconfigs_at_endpoint(target));
        if is_server {
            steps.push(announce_endpoint(target, &[CLUSTER_INFO, KUBE_PROXY]));
        }
    }
    if let Some(older_version) = older_version
        && is_server
        && order == Order::First
    {
        // The upgrade goes by the cluster's copy of the config, which may have a flag that the new
        // version lacks. So that copy first gets the new settings, under the old version.
        let before = scratch_path(id, "before.yaml");
        let documents =
            config::with_cluster_setting(&documents, "kubernetesVersion", json!(older_version));
        steps.extend([
            config_file(&before, &documents),
            upload_config("kubeadm", &before),
            // kubeadm's first check gives a pod 15 s to run, which one image pull can use up.
            kubeadm(
                "kubeadm-upgrade-apply",
                &["upgrade", "apply"],
                &upgrade_config,
            )
            .retried(2),
            point_of_no_return(),
        ]);
    }
    if is_server {
        steps.push(upload_config("all", &node_config));
    }
    // On a server, this makes the static pods anew from the cluster's config, and puts the old ones
    // back if they fail.
    if is_server || older_version.is_some() {
        steps.push(kubeadm(
            "kubeadm-upgrade-node",
            &["upgrade", "node"],
            &upgrade_config,
        ));
        steps.push(point_of_no_return());
    }
    // This comes after the upgrade, which may have changed the server in the kubelet's kubeconfig.
    if spec.endpoint.local || from.is_some_and(|from| from.local_balancer) {
        steps.push(point_kubeconfigs_at_endpoint(target));
    }
    steps.push(programs::put_in_place(spec, &["kubelet", "kubectl"]));
    steps.extend(restart_kubelet(&node_config));
    steps.push(kubelet_is_healthy(
        "kubelet",
        &loopback(None),
        KUBELET_SECONDS,
    ));
    steps
}

/// A config for kubeadm that is deleted when its task ends.
pub fn config_file(path: &str, documents: &[Value]) -> Step {
    step::file(path, settings::documents(documents), 0o600).transient()
}

fn kubeadm(name: &str, words: &[&str], config: &str) -> Step {
    step::command(
        name,
        &[&["kubeadm"], words, &["--config", config]].concat(),
        UPGRADE_SECONDS,
    )
}

fn upload_config(part: &str, config: &str) -> Step {
    let words = [
        "init",
        "phase",
        "upload-config",
        part,
        "--kubeconfig",
        ADMIN_KUBECONFIG,
    ];
    kubeadm("upload-config", &words, config)
}

fn restart_kubelet(config: &str) -> [Step; 2] {
    let start = kubeadm("kubelet-start", &["init", "phase", "kubelet-start"], config);
    [step::service("kubelet", Verb::Stop), start]
}

/// `kubeadm certs renew` would keep the old certificate's names, so a new one is made beside it.
fn renew_api_certificate(id: &str, documents: &[Value]) -> [Step; 2] {
    let path = scratch_path(id, "certificate.yaml");
    let documents =
        config::with_cluster_setting(documents, "certificatesDir", json!(NEW_CERTIFICATE_DIR));
    let script = include_str!("../../../scripts/kubeadm-certificate.sh");
    let arguments = [path.as_str(), NEW_CERTIFICATE_DIR];
    let renew = step::script("api-certificate", script, &arguments, api::CALL_SECONDS);
    [config_file(&path, &documents), renew]
}

fn endpoint_url(target: &Target) -> String {
    format!("https://{}", target.endpoint.with_port(API_PORT))
}

/// Lets the kubelet use the other servers while its own one's static pods are replaced.
fn detour_kubelet(target: &Target, running: &Version) -> Step {
    let script = include_str!("../../../scripts/kubeadm-kubelet-detour.sh");
    let arguments = [
        &*endpoint_url(target),
        &config::own_api(target),
        &running.to_string(),
    ];
    step::script("kubelet-detour", script, &arguments, KUBELET_SECONDS)
}

fn point_kubeconfigs_at_endpoint(target: &Target) -> Step {
    let script = include_str!("../../../scripts/kubeadm-endpoint.sh");
    let (endpoint, own_api) = (endpoint_url(target), config::own_api(target));
    let local = local_balancer_url(target);
    let mut arguments = vec![endpoint.as_str(), own_api.as_str()];
    arguments.extend(local.as_deref());
    step::script("endpoint", script, &arguments, api::CALL_SECONDS)
}

/// `None` without `endpoint.local`.
pub fn local_balancer_url(target: &Target) -> Option<String> {
    let place = target.place;
    let is_wanted = place.spec.endpoint.local;
    is_wanted.then(|| local_balancer::url(place.pool))
}

/// Under `endpoint.local`, moves a kubelet whose kubeconfig was just made from the endpoint to the
/// node's own balancer.
pub fn move_kubelet_to_local_balancer(target: &Target) -> Vec<Step> {
    if !target.place.spec.endpoint.local {
        return Vec::new();
    }
    vec![
        point_kubeconfigs_at_endpoint(target),
        step::service("kubelet", Verb::TryRestart),
    ]
}

/// Puts the endpoint into kubeconfigs that the cluster hands out.
pub fn announce_endpoint(target: &Target, kubeconfigs: &[PublishedKubeconfig]) -> Step {
    let url = endpoint_url(target);
    let mut arguments = vec![url.as_str()];
    for kubeconfig in kubeconfigs {
        arguments.extend([kubeconfig.namespace, kubeconfig.name, kubeconfig.key]);
    }
    let script = include_str!("../../../scripts/kubeadm-announce.sh");
    step::script("announce-endpoint", script, &arguments, KUBELET_SECONDS).retried(2)
}

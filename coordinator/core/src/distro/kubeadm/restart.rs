//! Brings a member to the spec's version, settings and endpoint, in the order of kubeadm's manual.

use muster_proto::v1::Step;
use muster_proto::v1::service_step::Verb;

use super::{ADMIN_KUBECONFIG, config, programs};
use crate::distro::{Target, api, kubelet_is_healthy, point_of_no_return, scratch_path};
use crate::model::Running;
use crate::render::step::{self, StepExt};
use crate::render::{API_PORT, settings};

/// Enough to pull the new images, and for kubeadm's own limit on each static pod.
const UPGRADE_SECONDS: u32 = 45 * 60;
const KUBELET_SECONDS: u32 = 5 * 60;

/// The ConfigMap that tells joining nodes the endpoint.
pub const CLUSTER_INFO: &str = "kube-public/cluster-info";
const KUBE_PROXY: &str = "kube-system/kube-proxy";

/// Kubernetes signs one of the objects that this replaces, and may get there first.
pub fn announce_endpoint(target: &Target, maps: &[&str]) -> Step {
    let url = format!("https://{}", target.endpoint.with_port(API_PORT));
    let script = include_str!("../../../scripts/kubeadm-announce.sh");
    let arguments = [&[url.as_str()], maps].concat();
    step::script("announce-endpoint", script, &arguments, KUBELET_SECONDS).retried(2)
}

/// Every step can be repeated. `leads` says that no server has the spec's version yet.
pub fn steps(target: &Target, id: &str, from: Option<&Running>, leads: bool) -> Vec<Step> {
    let (spec, server) = (target.place.spec, target.place.pool.is_server());
    let (own, upgrade) = (scratch_path(id, "node.yaml"), scratch_path(id, "upgrade.yaml"));
    let kubeadm = |name: &str, words: &[&str], config: &str| {
        step::command(name, &[&["kubeadm"], words, &["--config", config]].concat(), UPGRADE_SECONDS)
    };
    let upload = |what, config| {
        kubeadm(
            "upload-config",
            &["init", "phase", "upload-config", what, "--kubeconfig", ADMIN_KUBECONFIG],
            config,
        )
    };
    let documents = config::restart_documents(target);
    let start_kubelet = [
        step::service("kubelet", Verb::Stop),
        kubeadm("kubelet-start", &["init", "phase", "kubelet-start"], &own),
    ];
    let older = from
        .map(|from| &from.version)
        .filter(|version| Some(*version) != spec.kubernetes.version.as_ref());
    let failed_before = from.is_some_and(|from| from.settings.is_none());

    let mut steps = vec![
        step::file(&own, settings::documents(&documents), 0o600).transient(),
        step::file(&upgrade, settings::yaml(&config::upgrade(target)), 0o600).transient(),
        programs::put_in_place(spec, &["kubeadm"]),
    ];
    if server {
        steps.push(step::script(
            "api-certificate",
            include_str!("../../../scripts/kubeadm-certificate.sh"),
            &[&own],
            api::CALL_SECONDS,
        ));
    }
    // Static pods change only under a kubelet that works.
    if server && failed_before && older.is_none() {
        steps.extend(start_kubelet.clone());
    }
    if failed_before || from.is_some_and(|from| from.endpoint != *target.endpoint) {
        let url = format!("https://{}", target.endpoint.with_port(API_PORT));
        steps.push(step::script(
            "endpoint",
            include_str!("../../../scripts/kubeadm-endpoint.sh"),
            &[&url, &config::own_api(target)],
            api::CALL_SECONDS,
        ));
        steps.extend(server.then(|| announce_endpoint(target, &[CLUSTER_INFO, KUBE_PROXY])));
    }
    let before = scratch_path(id, "before.yaml");
    if let Some(older) = older.filter(|_| server && leads) {
        // The upgrade goes by the cluster's copy of the config, which may have a flag that the new version lacks.
        let mut documents = documents.clone();
        documents[1]["kubernetesVersion"] = serde_json::json!(older);
        steps.extend([
            step::file(&before, settings::documents(&documents), 0o600).transient(),
            upload("kubeadm", &before),
            // Its first check gives a pod 15 s to run, which one image pull can use up.
            kubeadm("kubeadm-upgrade-apply", &["upgrade", "apply"], &upgrade).retried(2),
            point_of_no_return(),
        ]);
    }
    steps.extend(server.then(|| upload("all", &own)));
    // On a server this makes the static pods anew from that config, and puts the old ones back if they fail.
    if server || older.is_some() {
        steps.extend([
            kubeadm("kubeadm-upgrade-node", &["upgrade", "node"], &upgrade),
            point_of_no_return(),
        ]);
    }
    steps.push(programs::put_in_place(spec, &["kubelet", "kubectl"]));
    steps.extend(start_kubelet.into_iter().chain([kubelet_is_healthy(
        "kubelet",
        false,
        KUBELET_SECONDS,
    )]));
    steps
}

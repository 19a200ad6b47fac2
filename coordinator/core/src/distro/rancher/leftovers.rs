//! Ends the pods that outlive the service, and moves a cluster's data out of the way.

use muster_proto::v1::Step;

use super::{Rancher, install, keys};
use crate::distro::{Place, aside_dir};
use crate::render::step::{self, StepExt};

const DISK_SECONDS: u32 = 15 * 60;

/// The addresses that pods were given, and the CPUs and memory that the kubelet reserved for them.
const STATE_OF_PODS: [&str; 4] = [
    "/var/lib/cni/networks",
    "/var/lib/cni/results",
    "/var/lib/kubelet/cpu_manager_state",
    "/var/lib/kubelet/memory_manager_state",
];
/// What RKE2's own network plugins write. A kubelet that finds one of these reports a network that
/// is not there. Other files in that folder may be the image's.
const RKE2_PLUGIN_CONFIGS: [&str; 7] = [
    "/etc/cni/net.d/00-multus.conf",
    "/etc/cni/net.d/05-cilium.conflist",
    "/etc/cni/net.d/10-calico.conflist",
    "/etc/cni/net.d/10-canal.conflist",
    "/etc/cni/net.d/10-flannel.conflist",
    "/etc/cni/net.d/calico-kubeconfig",
    "/etc/cni/net.d/multus.d",
];

/// `docker`, or the endpoint of a container runtime that the distro did not bring.
fn external_runtime(distro: Rancher, place: Place<'_>) -> Option<&str> {
    let setting = |key: &str| {
        place
            .configs()
            .rev()
            .find_map(|config| config.get(key).filter(|it| !it.is_null()))
    };
    let is_on = |value: &serde_json::Value| {
        value.as_bool() == Some(true) || ["true", "yes", "on"].iter().any(|word| value == word)
    };
    if distro == Rancher::K3s && setting("docker").is_some_and(is_on) {
        return Some("docker");
    }
    keys::words(setting("container-runtime-endpoint")?)
        .pop()
        .filter(|it| !it.is_empty())
}

/// The service must have been stopped, or its kubelet would start them again.
pub fn stop_pods(distro: Rancher, place: Place) -> Vec<Step> {
    let program = install::program(distro, place);
    let data = distro.data(place);
    let mut steps = Vec::new();
    if let Some(runtime) = external_runtime(distro, place) {
        let crictl_of_rke2 = format!("{data}/bin/crictl");
        let arguments = match distro {
            Rancher::Rke2 => vec![runtime, &crictl_of_rke2],
            Rancher::K3s => vec![runtime, &program, "crictl"],
        };
        let script = include_str!("../../../scripts/rancher-stop-external-pods.sh");
        steps.push(step::script(
            "stop-external-pods",
            script,
            &arguments,
            DISK_SECONDS,
        ));
    }
    let script = include_str!("../../../scripts/rancher-stop-pods.sh");
    steps.push(step::script(
        "stop-pods",
        script,
        &[&program, &data],
        DISK_SECONDS,
    ));
    steps
}

/// The pods must have been stopped.
pub fn set_aside(distro: Rancher, place: Place, task: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    // RKE2's own script for ending pods has cleared the interfaces and rules.
    if distro == Rancher::K3s {
        let script = include_str!("../../../scripts/k3s-clear-network.sh");
        steps.push(step::script("clear-network", script, &[], DISK_SECONDS));
    }
    steps.push(move_data(distro, place, task).once());
    steps
}

/// The same for a task that may run again under its id, and whose node has had no pod network.
pub fn set_aside_repeatably(distro: Rancher, place: Place, task: &str) -> [Step; 2] {
    let make_way = r#"[ ! -e "$1" ] || mv "$1" "$(mktemp -d "$1-XXXXXX")/""#;
    [
        step::script("make-way", make_way, &[&aside_dir(task)], DISK_SECONDS),
        move_data(distro, place, task),
    ]
}

fn move_data(distro: Rancher, place: Place, task: &str) -> Step {
    let data = distro.data(place);
    let aside = aside_dir(task);
    let mut arguments = vec![data.as_str(), aside.as_str()];
    arguments.extend(STATE_OF_PODS);
    let plugins = keys::words_of(&place.spec.kubernetes.config, "cni");
    if distro == Rancher::Rke2 && !plugins.contains(&"none") {
        arguments.extend(RKE2_PLUGIN_CONFIGS);
    }
    let script = include_str!("../../../scripts/rancher-set-aside.sh");
    step::script("set-aside", script, &arguments, DISK_SECONDS)
}

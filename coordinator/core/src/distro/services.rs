//! The services that make a machine a node: which they are, how they are looked at, and how they are
//! restarted.

use muster_proto::v1::check::Kind;
use muster_proto::v1::{CommandStep, Handshake, Step};

use super::{Place, kubelet_is_healthy, loopback};
use crate::render::step;
use crate::spec::Role;

const DIAGNOSIS_SECONDS: u32 = 20;

/// What a distro runs on one node.
#[derive(Default)]
pub struct Programs {
    /// In the order in which they start. The last one runs the kubelet.
    pub(super) services: Vec<&'static str>,
    /// The folders in which they keep their data.
    pub(super) folders: Vec<String>,
    /// Where containerd keeps its images and containers, if that is the runtime.
    pub(super) containerd_folder: Option<String>,
    pub(super) static_pods: Vec<&'static str>,
    /// The kubelet's log file, if it does not write to its service's log.
    pub(super) kubelet_log: Option<String>,
    /// The files with which etcd greets its peers.
    pub(super) etcd_peer: Handshake,
    /// Whether the kubelet's health is served on IPv6's loopback address.
    pub(super) is_on_ipv6: bool,
}

/// The names of a control plane's static pods on a node of this place's pool.
pub(super) fn control_plane_pods(place: Place) -> Vec<&'static str> {
    let mut pods = Vec::new();
    if place.pool.has(Role::Etcd) {
        pods.push("etcd");
    }
    if place.pool.has(Role::ControlPlane) {
        pods.extend([
            "kube-apiserver",
            "kube-controller-manager",
            "kube-scheduler",
        ]);
    }
    pods
}

pub(super) fn programs_of(place: Place) -> Programs {
    let mut programs = if place.pool.is_in_cluster() {
        super::of(place.spec).programs(place)
    } else {
        Programs::default()
    };
    if place.pool.has(Role::LoadBalancer) {
        programs.services.insert(0, "haproxy");
    }
    programs
}

/// The services that `muster node restart` restarts, in the order in which they start.
pub(crate) fn names(place: Place) -> Vec<&'static str> {
    programs_of(place).services
}

pub(crate) fn etcd_peer_handshake(place: Place) -> Handshake {
    programs_of(place).etcd_peer
}

fn examined(place: Place) -> Programs {
    let mut programs = programs_of(place);
    if place.spec.endpoint.local && place.member && !place.pool.has(Role::LoadBalancer) {
        programs.services.insert(0, "haproxy");
    }
    programs
        .folders
        .extend(["/var/log", "/etc"].map(str::to_owned));
    programs
}

/// Whether [`diagnosis`] looks at a service, a folder or a static pod of this name.
pub(crate) fn is_examined(place: Place, subject: &str) -> bool {
    let programs = examined(place);
    programs.services.contains(&subject)
        || (subject == "kubelet" && programs.kubelet_log.is_some())
        || programs.static_pods.contains(&subject)
        || programs.folders.iter().any(|folder| folder == subject)
}

/// Prints what is wrong with the node's services, disks and static pods.
pub(crate) fn diagnosis(place: Place) -> Kind {
    let programs = examined(place);
    let script = include_str!("../../scripts/diagnose.sh");
    let mut argv = ["sh", "-c", script, "diagnose"].map(str::to_owned).to_vec();
    argv.extend([
        programs.services.join(" "),
        programs.folders.join(" "),
        programs.static_pods.join(" "),
        programs.kubelet_log.unwrap_or_default(),
    ]);
    Kind::Command(CommandStep {
        argv,
        timeout_seconds: DIAGNOSIS_SECONDS,
        ..CommandStep::default()
    })
}

/// Prints the machine's time, in seconds since 1970.
pub(crate) fn clock() -> Kind {
    Kind::Command(step::argv(&["date", "+%s"], DIAGNOSIS_SECONDS))
}

/// Waits with no time limit until a member's kubelet says that it is healthy.
pub(crate) fn wait_for_kubelet(place: Place) -> Option<Step> {
    if !place.member {
        return None;
    }
    let programs = programs_of(place);
    let family = programs
        .is_on_ipv6
        .then_some(std::net::Ipv6Addr::LOCALHOST.into());
    Some(kubelet_is_healthy(
        programs.services.last()?,
        &loopback(family),
        0,
    ))
}

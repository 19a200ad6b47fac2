//! Checks of the machine itself: its address, cgroups, swap, sysctls, mounts and SELinux.

use std::net::IpAddr;

use muster_proto::v1::Probe;

use super::{Finding, Inspection, Severity, probe_name, rancher, value_of};
use crate::distro::{Place, kubeadm};
use crate::model::Reason;
use crate::render::probe;
use crate::spec::{DistroName, Role, Spec, Version};

const SUBJECT: &str = "machine";
const CGROUP_V1_PROBE: &str = "cgroup-v1";
/// Only cgroup v1 has this file, also in the hybrid layout.
const CGROUP_V1_FILE: &str = "/sys/fs/cgroup/memory/memory.limit_in_bytes";
/// The first release whose kubelet refuses cgroup v1.
const CGROUP_V2_SINCE: (u32, u32) = (1, 35);

/// Failure is likely, and not certain. It holds a node only while the ranges can still be changed,
/// which is until the cluster exists.
pub(super) fn address_in_cluster_range(
    place: Place,
    address: IpAddr,
    cluster_exists: bool,
) -> Option<Finding> {
    let kubernetes = &place.spec.kubernetes;
    // A cluster that was built elsewhere has ranges of its own.
    if kubernetes.join.is_some() {
        return None;
    }
    let pods = kubernetes
        .pod_cidrs
        .iter()
        .map(|range| ("pod-cidrs", range));
    let services = kubernetes
        .service_cidrs
        .iter()
        .map(|range| ("service-cidrs", range));
    let (key, range) = pods
        .chain(services)
        .find(|(_, range)| range.contains(&address))?;
    let (severity, remedy) = if cluster_exists {
        (Severity::Warning, "give the machine an address outside it")
    } else {
        (
            Severity::Holds,
            "choose another range before the cluster is founded, or another address",
        )
    };
    let text = format!("its address {address} is inside `kubernetes.{key}`, {range}; {remedy}");
    Some(Finding::new(severity, text))
}

fn is_past_cgroup_v1(version: &Version) -> bool {
    (version.major, version.minor) >= CGROUP_V2_SINCE
}

fn needs_cgroup_v2(spec: &Spec) -> bool {
    spec.kubernetes
        .version
        .as_ref()
        .is_some_and(is_past_cgroup_v1)
}

/// Members get this probe too, so that none is drained for an upgrade that cannot work.
pub(crate) fn cgroup_probe(spec: &Spec) -> Option<Probe> {
    needs_cgroup_v2(spec).then(|| probe::exists(CGROUP_V1_PROBE, CGROUP_V1_FILE))
}

/// Why the spec's kubelet would not start on this machine's cgroups.
fn refuses_cgroup_v1(place: Place) -> Option<String> {
    let fails = if place.spec.kubernetes.distro == DistroName::Kubeadm {
        kubeadm::Kubelet::of(place).fails_on_cgroup_v1
    } else {
        let mut arguments = place
            .configs()
            .filter_map(|config| config.get("kubelet-arg"));
        !arguments.any(|list| list.to_string().contains("fail-cgroupv1=false"))
    };
    if !fails || !needs_cgroup_v2(place.spec) || place.probes.found(CGROUP_V1_PROBE).is_none() {
        return None;
    }
    Some(
        "it uses cgroup v1, on which Kubernetes 1.35 and later do not start; boot it with \
         systemd.unified_cgroup_hierarchy=1, or under OpenRC with rc_cgroup_mode=unified"
            .to_owned(),
    )
}

pub(super) fn awaits_cgroup_probe(place: Place) -> bool {
    needs_cgroup_v2(place.spec) && !place.probes.0.contains_key(CGROUP_V1_PROBE)
}

pub(crate) fn cgroups_allow_upgrade(place: Place, running: &Version) -> Result<(), Reason> {
    if is_past_cgroup_v1(running) {
        return Ok(());
    }
    if awaits_cgroup_probe(place) {
        return Err(Reason::Inspecting);
    }
    refuses_cgroup_v1(place).map_or(Ok(()), |why| Err(Reason::Unfit(why)))
}

pub(super) fn cgroup_v1(place: Place) -> Option<Finding> {
    let output = place.probes.found(&probe_name(SUBJECT)).unwrap_or_default();
    let is_certain = value_of(output, "kubelet-allows-cgroup-v1").is_none();
    let severity = if is_certain {
        Severity::Holds
    } else {
        Severity::Warning
    };
    refuses_cgroup_v1(place).map(|text| Finding::new(severity, text))
}

pub(super) fn check(it: &mut Inspection) {
    let place = it.place;
    let runs_kubeadm = it.runs_kubeadm();
    let runs_openrc = it.scope.runs_openrc();
    let script = include_str!("../../../scripts/check-machine.sh");
    let distro = place.spec.kubernetes.distro.to_string();
    it.ask(SUBJECT, script, &[&distro], |output| {
        let mut findings = rancher::in_machine(place, output);
        if runs_kubeadm {
            findings.extend(swap(place, output));
            findings.extend(missing_programs(output));
            findings.extend(forwarding(place, output));
        }
        if place.pool.is_in_cluster() && runs_openrc && value_of(output, "root") == Some("private") {
            findings.push(Finding::warning(
                "/ is not a shared mount, which Calico, Cilium and CSI drivers need; \
                 set `kubernetes.prepare: true`, or run `mount --make-rshared /` at each boot",
            ));
        }
        if place.pool.is_in_cluster() && value_of(output, "br_netfilter").is_some() {
            findings.push(Finding::warning(
                "its kernel has not loaded br_netfilter, which most network plugins need; install \
                 the package with that module, such as kernel-modules-extra, and load it",
            ));
        }
        let runs_haproxy =
            place.pool.has(Role::LoadBalancer) || (runs_kubeadm && place.spec.endpoint.local);
        if runs_haproxy && value_of(output, "selinux") == Some("confines") {
            // Only a warning, since the ports may have been given a type that HAProxy may use.
            let text = "SELinux keeps HAProxy from the cluster's ports; \
                        set `kubernetes.prepare: true`, or run `setsebool -P haproxy_connect_any on`";
            findings.push(Finding { explains: &[":haproxy"], ..Finding::warning(text) });
        }
        findings
    });
}

fn swap(place: Place, output: &str) -> Option<Finding> {
    let device = value_of(output, "swap")?;
    if !kubeadm::Kubelet::of(place).fails_on_swap {
        return None;
    }
    let remedy = if place.spec.kubernetes.prepare {
        "find what has turned it on again, and run `swapoff -a`"
    } else {
        "set `kubernetes.prepare: true`, turn it off for good, or set the kubelet's `failSwapOn: false`"
    };
    let text = format!("swap is on ({device}), and the kubelet refuses to start with it; {remedy}");
    let is_certain = value_of(output, "kubelet-allows-swap").is_none();
    Some(Finding::new(
        if is_certain {
            Severity::HoldsAfterPlan
        } else {
            Severity::Warning
        },
        text,
    ))
}

fn missing_programs(output: &str) -> Option<Finding> {
    let programs = value_of(output, "missing")?.trim().replace(' ', ", ");
    Some(Finding::warning(format!(
        "it lacks {programs}, which kubeadm or the network plugin needs; \
         set `kubernetes.prepare: true`, or install that"
    )))
}

fn forwarding(place: Place, output: &str) -> Option<Finding> {
    let file = value_of(output, "forwarding-off-in")?;
    if place.spec.kubernetes.prepare {
        return None;
    }
    Some(Finding::warning(format!(
        "{file} turns net.ipv4.ip_forward off at the next boot, which cuts its pods off; \
         set `kubernetes.prepare: true`, or take that line out"
    )))
}

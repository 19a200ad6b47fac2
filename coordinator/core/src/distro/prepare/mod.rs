//! `kubernetes.prepare`: installs and sets up what a stock image lacks.
//!
//! Each step that could disturb a node runs once for its inputs, and is held from a running node
//! like any other disruptive change.

mod balancers;
mod boot;
mod containerd;
mod containerd_config;
mod packages;

use std::collections::BTreeMap;

use muster_proto::v1::service_step::Verb;
use muster_proto::v1::{Impact, Probe, Step};

use super::Place;
use super::kubeadm::{self, Runtime};
use crate::model::Reason;
use crate::render::fingerprint;
use crate::render::step::{self, StepExt};
use crate::render::templates::Scope;
use crate::spec::{DistroName, Role};

pub(crate) use containerd_config::CNI_FOLDER;
pub(crate) use packages::kernel_tools;

const SCRIPT_SECONDS: u32 = 10 * 60;

#[derive(Default)]
pub(crate) struct Preparation {
    pub steps: Vec<Step>,
    pub probes: Vec<Probe>,
    /// More steps follow once these have run and the probes have answered.
    pub is_partial: bool,
    /// Why the further steps cannot be made from the probes' answers.
    pub obstacle: Option<Reason>,
}

/// Makes a step run once for these inputs, and only with consent on a running node.
fn once_for(inputs: &str, step: Step) -> Step {
    step.on_change_of(&[])
        .judged_by(inputs)
        .impact(Impact::Restart)
}

/// Named apart from the steps that the distro and `host.services` have for the same service.
fn service(name: &str, verb: Verb) -> Step {
    let step = step::service(name, verb);
    Step {
        name: format!("prepare-{}", step.name),
        ..step
    }
}

fn runs_kubeadm(place: Place) -> bool {
    place.spec.kubernetes.distro == DistroName::Kubeadm && place.pool.is_in_cluster()
}

fn runs_containerd(place: Place) -> bool {
    runs_kubeadm(place) && kubeadm::runtime(place) == Runtime::Containerd
}

pub(crate) fn machine(
    place: Place,
    scope: &Scope,
    journal: &BTreeMap<String, String>,
) -> Result<Preparation, Reason> {
    let mut preparation = Preparation::default();
    if !place.spec.kubernetes.prepare {
        return Ok(preparation);
    }
    let steps = &mut preparation.steps;
    steps.extend(packages::steps(place, scope)?);
    if place.pool.has(Role::LoadBalancer) {
        let script = include_str!("../../../scripts/haproxy-selinux.sh");
        steps.push(once_for(
            "",
            step::script("haproxy-selinux", script, &[], SCRIPT_SECONDS),
        ));
    }
    steps.extend(balancers::steps(place, scope)?);
    steps.extend(boot::steps(place, scope)?);
    if runs_kubeadm(place) {
        steps.extend(kubeadm::missing_programs(place, scope)?);
        steps.push(kubelet_service(scope));
    }
    if runs_containerd(place) {
        containerd::add_to(&mut preparation, place, scope, journal);
    }
    Ok(preparation)
}

/// Whether a node has run each of these steps that is `prepare`'s and could disturb it.
pub(crate) fn is_done(steps: &[Step], journal: &BTreeMap<String, String>) -> bool {
    let mut own = steps
        .iter()
        .filter(|it| it.impact() == Impact::Restart && !it.fingerprint.is_empty());
    own.all(|step| fingerprint::is_done(step, journal))
}

/// An image's own service stays, if it is one that reads kubeadm's flags.
fn kubelet_service(scope: &Scope) -> Step {
    let (init, definition) = if scope.runs_openrc() {
        ("openrc", include_str!("../../../templates/kubelet.openrc"))
    } else {
        (
            "systemd",
            include_str!("../../../templates/kubelet.service"),
        )
    };
    let script = include_str!("../../../scripts/kubelet-service.sh");
    once_for(
        init,
        step::script(
            "kubelet-service",
            script,
            &[init, definition],
            SCRIPT_SECONDS,
        ),
    )
}

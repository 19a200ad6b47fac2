//! The steps for a pool's `scratch`: a script, and a service that runs it at each boot before
//! Kubernetes starts. Neither needs the agent or the coordinator.

use std::collections::BTreeMap;

use muster_proto::v1::service_step::Verb;
use muster_proto::v1::{CommandStep, Impact, Step};

use super::Place;
use super::services::{self, Programs};
use crate::model::Reason;
use crate::render::hooks::REBOOT_EXIT_CODE;
use crate::render::step::{self, StepExt};
use crate::render::templates::Scope;
use crate::render::{files, packages};
use crate::spec::{Scratch, ScratchProgram};

const SERVICE: &str = "muster-scratch";
const SCRIPT: &str = "/usr/local/sbin/muster-scratch";
const SETTINGS: &str = "/etc/default/muster-scratch";
const KUBELET_FOLDER: &str = "/var/lib/kubelet";
/// Copying an image's preloaded containers can take this long.
const SCRIPT_SECONDS: u32 = 30 * 60;

pub(crate) fn steps(place: Place, scope: &Scope) -> Result<Vec<Step>, Reason> {
    let Some(scratch) = &place.pool.scratch else {
        return Ok(Vec::new());
    };
    let programs = services::programs_of(place);
    let settings = settings(scratch, &programs)?;
    // A running node gets each of these only with consent, and all of them together.
    let once = |step: Step, impact| step.on_change_of(&[]).judged_by(&settings).impact(impact);

    let tools = ["mdadm mdadm", "e2fsprogs mkfs.ext4"];
    let mut steps = packages::install(scope, "scratch-tools", &BTreeMap::new(), &tools)?;
    let script = include_str!("../../scripts/scratch.sh");
    steps.push(files::placed(SCRIPT, script.to_owned(), 0o755));
    steps.push(files::placed(SETTINGS, settings.clone(), 0o644).impact(Impact::Restart));
    // No service depends on the array until that has been made.
    steps.push(once(run("scratch-array", "array"), Impact::Restart));

    let dependents: &[&str] = if scratch.programs.is_empty() {
        &[]
    } else {
        &programs.services
    };
    let definitions = service_files(scope, dependents).into_iter();
    steps.extend(definitions.map(|file| file.impact(Impact::Restart)));
    let rescan = Step {
        name: "scratch-rescan".to_owned(),
        ..step::rescan()
    };
    steps.push(once(rescan, Impact::Restart));
    steps.push(once(step::service(SERVICE, Verb::Enable), Impact::Restart));
    if !scratch.programs.is_empty() {
        steps.push(once(run("scratch-attach", "attach"), Impact::Reboot));
    }
    Ok(steps)
}

/// A join writes the kubelet's identity to the array, and this step moves it to the root disk.
pub(crate) fn after_join(place: Place, journal: &BTreeMap<String, String>) -> Option<Step> {
    let has_kubelet = place
        .pool
        .scratch
        .as_ref()?
        .programs
        .contains(&ScratchProgram::Kubelet);
    let is_attached = journal.contains_key("command:scratch-attach");
    (has_kubelet && is_attached && place.member).then(|| run("scratch-identity", "identity"))
}

fn run(name: &str, mode: &str) -> Step {
    let command = CommandStep {
        reboot_exit_code: if mode == "attach" {
            REBOOT_EXIT_CODE
        } else {
            0
        },
        ..step::argv(&["sh", SCRIPT, mode], SCRIPT_SECONDS)
    };
    step::run(name, command)
}

/// The script's variables, for a shell to read.
fn settings(scratch: &Scratch, programs: &Programs) -> Result<String, Reason> {
    let containerd = if scratch.programs.contains(&ScratchProgram::Containerd) {
        programs
            .containerd_folder
            .as_deref()
            .ok_or_else(|| Reason::Template {
                what: "its scratch array".to_owned(),
                fault: "`scratch.for` has containerd, which is not the pool's runtime".to_owned(),
            })?
    } else {
        ""
    };
    let has_kubelet = scratch.programs.contains(&ScratchProgram::Kubelet);
    let in_order_of_stopping = Vec::from_iter(programs.services.iter().rev().copied());
    let variables = [
        ("model", scratch.model.trim()),
        ("mount", &scratch.mount),
        ("containerd", containerd),
        ("kubelet", if has_kubelet { KUBELET_FOLDER } else { "" }),
        ("services", &in_order_of_stopping.join(" ")),
    ];
    let line =
        |(name, value): &(&str, &str)| format!("{name}='{}'\n", value.replace('\'', r"'\''"));
    Ok(variables.iter().map(line).collect())
}

/// Without the array, `dependents` must not start: they would take up old data from the root disk.
fn service_files(scope: &Scope, dependents: &[&str]) -> Vec<Step> {
    if scope.runs_openrc() {
        let definition = include_str!("../../templates/muster-scratch.openrc").to_owned();
        return vec![files::placed(
            &format!("/etc/init.d/{SERVICE}"),
            definition,
            0o755,
        )];
    }
    let definition = include_str!("../../templates/muster-scratch.service").to_owned();
    let path = format!("/etc/systemd/system/{SERVICE}.service");
    let mut steps = vec![files::placed(&path, definition, 0o644)];
    for service in dependents {
        steps.push(files::placed(
            &format!("/etc/systemd/system/{service}.service.d/{SERVICE}.conf"),
            format!("[Unit]\nRequires={SERVICE}.service\nAfter={SERVICE}.service\n"),
            0o644,
        ));
    }
    steps
}

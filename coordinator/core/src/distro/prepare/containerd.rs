//! Configures and starts containerd.
//!
//! Its config can be read only once the packages are installed, so a node gets these steps in a
//! second plan. They run once for each set of settings. What others change afterwards, such as
//! NVIDIA's operator, is left alone.

use std::collections::BTreeMap;

use muster_proto::Secret;
use muster_proto::v1::check::Kind;
use muster_proto::v1::service_step::Verb;
use muster_proto::v1::{Probe, Step, Text};

use super::containerd_config::{Config, Settings};
use super::{Preparation, once_for, service};
use crate::distro::{Place, kubeadm};
use crate::model::{Probes, Reason};
use crate::render::fingerprint;
use crate::render::layout::Layout;
use crate::render::probe::{self, Pace};
use crate::render::step::{self, StepExt};
use crate::render::templates::Scope;

const SERVICE: &str = "containerd";
const CONFIG_FILE: &str = "/etc/containerd/config.toml";
const CONFIG_PROBE: &str = "containerd-config";
const IMPORTS_PROBE: &str = "containerd-imports";
const VERSION_PROBE: &str = "containerd-version";

pub(super) fn add_to(
    preparation: &mut Preparation,
    place: Place,
    scope: &Scope,
    journal: &BTreeMap<String, String>,
) {
    let settings = Settings {
        driver: Some(kubeadm::Kubelet::of(place).cgroup_driver_under(scope)),
        sandbox_image: kubeadm::SandboxImage::of(place.spec),
    };
    // The image's tag is no input, so that a later release can correct it.
    let minor = place
        .spec
        .kubernetes
        .version
        .as_ref()
        .map(|version| version.minor);
    let inputs = serde_json::json!([settings.driver, settings.sandbox_image.repository, minor]);
    let inputs = inputs.to_string();
    let restart = once_for(&inputs, service(SERVICE, Verb::TryRestart));

    // A config that the spec places is its author's, and is only checked.
    let is_placed = Layout::of(scope).has(CONFIG_FILE);
    if !is_placed && !fingerprint::is_done(&restart, journal) {
        // A probe that was assigned earlier could still tell of the time before the packages.
        let is_installed = place.sandboxed
            || preparation
                .steps
                .last()
                .is_none_or(|last| fingerprint::is_done(last, journal));
        let edits = if is_installed {
            edits(place, settings, &mut preparation.probes)
        } else {
            Ok(None)
        };
        match edits {
            Ok(Some(edits)) => {
                preparation
                    .steps
                    .extend(edits.into_iter().map(|edit| once_for(&inputs, edit)));
            }
            Ok(None) => {
                preparation.is_partial = true;
                return;
            }
            Err(reason) => {
                preparation.is_partial = true;
                preparation.obstacle = Some(reason);
                return;
            }
        }
    }
    preparation
        .steps
        .extend([Verb::Enable, Verb::Start].map(|verb| service(SERVICE, verb)));
    // The checks begin once these are in the journal. A kubelet asks for the driver only as it starts.
    preparation.steps.extend([
        restart,
        once_for(&inputs, service("kubelet", Verb::TryRestart)),
    ]);
}

fn command_probe(name: &str, argv: &[&str]) -> Probe {
    probe::new(
        name,
        Kind::Command(step::argv(argv, 60)),
        Pace::Idle.interval_ms(),
    )
}

/// `None` until the probe has answered. One that is skipped under `--root` has found nothing.
fn answer<'a>(probes: Probes<'a>, name: &str) -> Result<Option<&'a str>, Reason> {
    if let Some(error) = probes.first_error(&[name]) {
        return Err(Reason::Unreadable(error.to_owned()));
    }
    Ok(probes.0.get(name).map(|value| value.text.as_str()))
}

/// The files to write, or `None` while the probes that this adds have not answered.
fn edits(
    place: Place,
    mut settings: Settings,
    probes: &mut Vec<Probe>,
) -> Result<Option<Vec<Step>>, Reason> {
    probes.push(probe::read(CONFIG_PROBE, CONFIG_FILE));
    probes.push(command_probe(VERSION_PROBE, &["containerd", "--version"]));
    let text = answer(place.probes, CONFIG_PROBE)?;
    let version = answer(place.probes, VERSION_PROBE)?;
    let (Some(text), Some(version)) = (text, version) else {
        return Ok(None);
    };
    let mut main = Config::parse(CONFIG_FILE, text)?;
    let major = kubeadm::containerd_major(version);
    // Such a member's kubelet has taken the runtime's driver, and its pods could not outlast a change.
    if place.member && major >= 2 && kubeadm::Kubelet::of(place).cgroup_driver.is_none() {
        settings.driver = None;
    }

    let mut steps = Vec::new();
    let patterns = main.imports();
    if !patterns.is_empty() {
        let script = include_str!("../../../scripts/containerd-imports.sh");
        let mut argv = vec!["sh", "-c", script, IMPORTS_PROBE];
        argv.extend(patterns.iter().map(String::as_str));
        probes.push(command_probe(IMPORTS_PROBE, &argv));
        let Some(listing) = answer(place.probes, IMPORTS_PROBE)? else {
            return Ok(None);
        };
        let mut fields = listing.split('\0');
        while let (Some(path), Some(text)) = (fields.next(), fields.next()) {
            let mut import = Config::parse(path, text)?;
            import.edit_import(&settings);
            if path != CONFIG_FILE && import.to_string() != text {
                steps.push(private_file(path, &import));
            }
        }
    }

    main.edit_main(&settings, major);
    if main.to_string() != text {
        let file = private_file(CONFIG_FILE, &main);
        let check = r#"containerd --config "$0" config dump >/dev/null"#;
        steps.push(if place.sandboxed {
            file
        } else {
            file.validated_by(&["sh", "-c", check])
        });
    }
    Ok(Some(steps))
}

/// An image's config may hold a registry's password, so all of it counts as a secret.
fn private_file(path: &str, config: &Config) -> Step {
    let text = config.to_string();
    step::file(path, Text::marking(&text, &[&Secret::new(&text)]), 0o600)
}

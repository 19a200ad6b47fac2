//! The probe and the steps by which an agent is replaced. Agents of the first release run them all.

use muster_proto::Digest;
use muster_proto::v1::check::Kind;
use muster_proto::v1::step::Action;
use muster_proto::v1::{FetchStep, Probe, Step};
use semver::Version;

use super::{probe, step};
use crate::model::Time;

pub(crate) const PROBE: &str = "agent-program";
/// The answer changes only with a task or a restart of the agent, and each has it asked again.
const PROBE_INTERVAL_MS: u32 = 60 * 60 * 1000;
const FOLDER: &str = "/opt/muster-agent";
const LAUNCHER: &str = "/etc/muster-agent/launch";
const SCRIPT_SECONDS: u32 = 60;

/// What the probe says.
pub(crate) struct Launched<'a> {
    pub running: Digest,
    /// An upgrade has brought that program. Otherwise it is the image's or a package's.
    pub is_from_upgrade: bool,
    /// The upgrade whose program starts next.
    pub installed: Option<Time>,
    /// The launcher puts the earlier program back unless this one is confirmed.
    pub is_on_trial: bool,
    /// The last upgrade that was rolled back, and why it was.
    pub rolled_back: Option<(Time, &'a str)>,
}

impl<'a> Launched<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let value = |key: &str| {
            let mut pairs = text.lines().filter_map(|line| line.split_once(' '));
            Some(pairs.find(|(name, _)| *name == key)?.1)
        };
        let upgrade_in = |file| Some(Time(value(file)?.split_once(' ')?.1.parse().ok()?));
        let why = value("why").unwrap_or("the new agent has not been confirmed");
        Some(Self {
            running: value("running")?.parse().ok()?,
            is_on_trial: value("trial").is_some(),
            is_from_upgrade: value("origin").is_some(),
            installed: upgrade_in("next"),
            rolled_back: upgrade_in("failed").map(|upgrade| (upgrade, why)),
        })
    }
}

pub(crate) fn probe() -> Probe {
    let script = include_str!("../../scripts/agent-program.sh");
    let command = step::argv(&["sh", "-c", script, PROBE], SCRIPT_SECONDS);
    probe::new(PROBE, Kind::Command(command), PROBE_INTERVAL_MS)
}

pub(crate) fn install(program: Digest, version: &Version, upgrade: Time) -> Vec<Step> {
    let path = format!("{FOLDER}/{program}/muster-agent");
    let fetch = FetchStep {
        path: path.clone(),
        mode: 0o755,
        name: format!("muster-agent {version}"),
        sha256: program.to_string(),
        ..FetchStep::default()
    };
    let launcher = include_str!("../../scripts/agent-launch.sh");
    let script = include_str!("../../scripts/agent-install.sh");
    let arguments = [
        program.to_string(),
        version.to_string(),
        upgrade.0.to_string(),
    ];
    let arguments = arguments.each_ref().map(String::as_str);
    vec![
        step::named(format!("fetch:{path}"), Action::Fetch(fetch)),
        step::file(LAUNCHER, launcher.to_owned(), 0o644),
        step::script("agent-install", script, &arguments, SCRIPT_SECONDS),
    ]
}

pub(crate) fn confirm(program: Digest, after_seconds: u32) -> Vec<Step> {
    let script = include_str!("../../scripts/agent-confirm.sh");
    let arguments = [program.to_string(), after_seconds.to_string()];
    let arguments = arguments.each_ref().map(String::as_str);
    vec![step::script(
        "agent-confirm",
        script,
        &arguments,
        SCRIPT_SECONDS,
    )]
}

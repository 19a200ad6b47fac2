//! A load balancer's HAProxy config, and the steps that put it into service.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use muster_proto::v1::service_step::Verb;
use muster_proto::v1::step::Action;
use muster_proto::v1::{FolderStep, Impact, Probe, Step};
use muster_proto::{Digest, NodeName};
use serde_json::json;

use super::probe;
use super::step::{self, StepExt};
use crate::model::{Epoch, Revision};

pub(super) const CONFIG_FILE: &str = "/etc/haproxy/haproxy.cfg";
const TEMPLATE: &str = include_str!("../../templates/haproxy.cfg");
/// AppArmor's profile on SUSE allows HAProxy a socket only here. Every package makes this folder.
const SOCKET_FOLDER: &str = "/var/lib/haproxy";
/// In the journal of a load balancer that has been put into service.
pub const RELOAD: &str = "reload:haproxy";
/// The config that the load balancer has now.
pub const CURRENT: &str = "haproxy-config";
/// Where on loopback keepalived asks whether HAProxy is healthy.
pub(crate) const HEALTH_PORT: u16 = 6445;

/// A port that the load balancer passes on to servers.
pub struct Listener {
    pub name: &'static str,
    pub port: u16,
    /// Asked over HTTPS, without credentials.
    pub health: &'static str,
}

pub const API: Listener = Listener {
    name: "kubernetes-api",
    port: super::API_PORT,
    health: "/readyz",
};

pub type Backends = BTreeMap<NodeName, IpAddr>;

/// The cluster and the epoch that a config's backends are of. The config has it in a comment, so
/// that a store which was lost can tell whether the balancer or the servers that it hears are behind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct History {
    pub identity: Digest,
    pub epoch: Epoch,
}

impl History {
    const PREFIX: &str = "# The cluster and the epoch of these servers:";

    /// The config of a cluster in its first epoch has none.
    pub fn of_config(config: &str) -> Option<Self> {
        let mut lines = config.lines();
        let words = lines.find_map(|line| line.strip_prefix(Self::PREFIX))?;
        let (identity, epoch) = words.trim().split_once(' ')?;
        Some(Self {
            identity: identity.parse().ok()?,
            epoch: epoch.parse().ok()?,
        })
    }
}

pub(crate) fn with_history(config: String, history: Option<History>) -> String {
    match history {
        Some(History { identity, epoch }) => {
            format!("{config}\n{} {identity} {epoch}\n", History::PREFIX)
        }
        None => config,
    }
}

pub fn config(
    listeners: &[Listener],
    backends: &Backends,
    ipv6: bool,
) -> Result<String, minijinja::Error> {
    config_at(Revision::LATEST, listeners, backends, ipv6, None)
}

pub(crate) fn config_at(
    revision: Revision,
    listeners: &[Listener],
    backends: &Backends,
    ipv6: bool,
    health_port: Option<u16>,
) -> Result<String, minijinja::Error> {
    let socket = if revision >= Revision::SECOND {
        format!("{SOCKET_FOLDER}/stats")
    } else {
        "/run/haproxy-muster.sock".to_owned()
    };
    let servers = |port| {
        backends
            .iter()
            .map(move |(name, ip)| json!({"name": name, "address": SocketAddr::new(*ip, port)}))
    };
    let listeners = listeners
        .iter()
        .map(|Listener { name, port, health }| json!({"name": name, "port": port, "health": health, "servers": servers(*port).collect::<Vec<_>>()}));
    let listeners = Vec::from_iter(listeners);
    let values = json!({
        "ipv6": ipv6,
        "socket": socket,
        "drops_sessions": revision >= Revision::SECOND,
        "listeners": listeners,
        "health_port": health_port,
    });
    super::template(TEMPLATE, &values)
}

/// The backends in a config that muster wrote; none in any other.
pub fn backends_in(config: &str) -> Backends {
    let backend = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["server", name, address] => {
            Some((name.parse().ok()?, address.parse::<SocketAddr>().ok()?.ip()))
        }
        _ => None,
    };
    if config.starts_with("# Written by muster") {
        config.lines().filter_map(backend).collect()
    } else {
        Backends::new()
    }
}

pub fn probe() -> Probe {
    probe::read(CURRENT, CONFIG_FILE)
}

pub fn steps(config: String) -> Vec<Step> {
    // An HAProxy that was built from source lacks it.
    let folder = FolderStep {
        path: SOCKET_FOLDER.to_owned(),
        ..FolderStep::default()
    };
    let folder = config
        .contains(SOCKET_FOLDER)
        .then(|| step::named(format!("folder:{SOCKET_FOLDER}"), Action::Folder(folder)));
    let mut steps = vec![step::wait_for_preparable("haproxy")];
    steps.extend(folder);
    steps.extend(put_into_service(config_file(config)));
    steps
}

pub(super) fn config_file(config: String) -> Step {
    step::file(CONFIG_FILE, config, 0o644)
        .validated_by(&["haproxy", "-c", "-f"])
        .impact(Impact::Reload)
}

pub(super) fn put_into_service(config_file: Step) -> [Step; 4] {
    let reload = step::service("haproxy", Verb::Reload)
        .on_change_of(&[&config_file])
        .impact(Impact::Reload);
    [
        config_file,
        reload,
        step::service("haproxy", Verb::Enable),
        step::service("haproxy", Verb::Start),
    ]
}

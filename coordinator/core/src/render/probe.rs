//! Builds probes, and names those that do not depend on the distro.

use muster_proto::Host;
use muster_proto::v1::{Check, HttpRequest, Probe, check::Kind};

use super::API_PORT;

/// On a would-be founder: does any API answer at the endpoint already?
pub const ENDPOINT: &str = "endpoint";
/// On a server or load balancer: does the API answer at this node's own address?
pub const API: &str = "api";

/// How closely the cluster is watched.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Pace {
    /// Something is forming, and every pause would be added to it.
    #[default]
    Eager,
    Idle,
}

impl Pace {
    pub fn interval_ms(self) -> u32 {
        match self {
            Self::Eager => 500,
            Self::Idle => 5000,
        }
    }
}

pub fn new(name: &str, kind: Kind, interval_ms: u32) -> Probe {
    Probe {
        name: name.to_owned(),
        check: Some(Check { kind: Some(kind) }),
        interval_ms,
        heartbeat: false,
        cue: None,
        independent_of_tasks: false,
    }
}

/// These can be slow-paced, because the agent samples every probe again when a task ends.
pub fn read(name: &str, path: &str) -> Probe {
    new(name, Kind::Read(path.to_owned()), Pace::Idle.interval_ms())
}

pub fn exists(name: &str, path: &str) -> Probe {
    new(
        name,
        Kind::Exists(path.to_owned()),
        Pace::Idle.interval_ms(),
    )
}

/// Unverified, so that it also finds a cluster whose CA is not known.
pub fn api_at(host: &Host) -> Kind {
    Kind::Http(HttpRequest {
        url: format!("https://{}/readyz", host.with_port(API_PORT)),
        timeout_ms: 2000,
        ..HttpRequest::default()
    })
}

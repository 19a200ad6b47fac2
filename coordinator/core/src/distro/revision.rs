//! Asks an etcd member how far its data has come. Its metrics answer even without a quorum.

use std::net::IpAddr;

use muster_proto::v1::{HttpRequest, Probe, check::Kind};

use super::loopback;
use crate::model::Probes;
use crate::render::probe::{self, Pace};

const PROBE: &str = "etcd-revision";
const METRIC: &str = "etcd_debugging_mvcc_current_revision ";
/// All three distros serve etcd's metrics on loopback at this port.
const METRICS_PORT: u16 = 2381;

/// `address` is the server's own, whose family the listener has.
pub fn probe(address: Option<IpAddr>) -> Probe {
    let request = HttpRequest {
        url: format!(
            "http://{}/metrics",
            loopback(address).with_port(METRICS_PORT)
        ),
        timeout_ms: 5000,
        line_prefix: METRIC.to_owned(),
        ..HttpRequest::default()
    };
    probe::new(PROBE, Kind::Http(request), Pace::Idle.interval_ms())
}

pub fn parse(probes: Probes) -> Option<u64> {
    let mut lines = probes.found(PROBE)?.lines();
    let value = lines.find_map(|line| line.strip_prefix(METRIC))?;
    // Prometheus writes a large number with an exponent, and exactly up to 2^53.
    let revision: f64 = value.trim().parse().ok()?;
    Some(revision as u64)
}

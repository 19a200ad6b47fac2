//! The error counters of RDMA ports. Sound ports have totals above zero, so only increases count.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::v1::{Facts, RdmaPort};

use super::{Files, Findings, Numbers};
use crate::model::{FaultKind, Time};
use crate::render::fabric;
use crate::spec::{Infiniband, Link};

/// Each value is a question to the adapter's firmware.
const INTERVAL_MS: u32 = 20_000;
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(60 * 60);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Copy, PartialEq)]
enum Severity {
    Fault,
    Warning,
}

/// A counter may rise by `allowed` within `window`.
#[derive(Clone, Copy)]
struct Limit {
    allowed: u64,
    window: Duration,
    severity: Severity,
    /// What it counts.
    what: &'static str,
}

const fn limit(what: &'static str, allowed: u64, window: Duration, severity: Severity) -> Limit {
    Limit {
        allowed,
        window,
        severity,
        what,
    }
}

/// A switch that restarts takes each of its links down once, which says nothing against the nodes.
const FLAPS: Limit = limit("losses of its link", 2, DAY, Severity::Fault);

/// All but the first are the defaults of NVIDIA's NVSentinel.
const OF_INFINIBAND: [(&str, Limit); 7] = [
    ("counters/link_downed", FLAPS),
    (
        "counters/excessive_buffer_overrun_errors",
        limit("buffer overruns", 0, HOUR, Severity::Fault),
    ),
    (
        "counters/local_link_integrity_errors",
        limit("link integrity errors", 0, HOUR, Severity::Fault),
    ),
    (
        "counters/symbol_error",
        limit("symbol errors", 120, HOUR, Severity::Fault),
    ),
    (
        "counters/link_error_recovery",
        limit("recoveries of its link", 5, MINUTE, Severity::Warning),
    ),
    (
        "counters/port_rcv_errors",
        limit("damaged packets", 600, MINUTE, Severity::Warning),
    ),
    (
        "counters/port_xmit_discards",
        limit("discarded packets", 6000, MINUTE, Severity::Warning),
    ),
];
/// Congestion and other machines can cause what these two count, so they are only warnings.
const OF_ROCE: [(&str, Limit); 2] = [
    (
        "hw_counters/local_ack_timeout_err",
        limit(
            "acknowledgements that did not come",
            60,
            MINUTE,
            Severity::Warning,
        ),
    ),
    (
        "hw_counters/roce_slow_restart",
        limit("slow restarts", 600, MINUTE, Severity::Warning),
    ),
];
const OF_EFA: [(&str, Limit); 2] = [
    (
        "hw_counters/rx_drops",
        limit("dropped packets", 600, MINUTE, Severity::Warning),
    ),
    (
        "hw_counters/impaired_remote_conn_events",
        limit("impaired connections", 60, MINUTE, Severity::Warning),
    ),
];

pub(crate) struct Counter {
    port: String,
    path: String,
    limit: Limit,
}

pub(super) fn watched(wanted: Option<&Infiniband>, facts: &Facts) -> Vec<Counter> {
    let Some(wanted) = wanted else {
        return Vec::new();
    };
    let ports = fabric::watched_ports(wanted, &facts.rdma_ports).into_iter();
    ports
        .flat_map(|port| of_port(wanted.link(), port))
        .collect()
}

fn of_port(link: Link, port: &RdmaPort) -> Vec<Counter> {
    let counter = |path: String, limit: Limit| Counter {
        port: fabric::name_of(port),
        path,
        limit,
    };
    let files: &[_] = match link {
        Link::Infiniband => &OF_INFINIBAND,
        Link::Roce => &OF_ROCE,
        Link::Efa => &OF_EFA,
    };
    let folder = format!("/sys/class/infiniband/{}/ports/{}", port.device, port.port);
    let files = files.iter();
    let mut counters =
        Vec::from_iter(files.map(|(file, limit)| counter(format!("{folder}/{file}"), *limit)));
    if let Some(roce) = port.details.as_ref().and_then(|it| it.roce.as_ref()) {
        let path = format!("/sys/class/net/{}/carrier_down_count", roce.interface);
        counters.push(counter(path, FLAPS));
    }
    counters
}

pub(super) fn files(counters: &[Counter]) -> Files {
    Files {
        purpose: "port-errors",
        paths: counters.iter().map(|it| it.path.clone()).collect(),
        interval_ms: INTERVAL_MS,
    }
}

/// How one node's counters have risen since it booted, as far as this coordinator has seen.
#[derive(Clone, Default)]
pub(crate) struct Counters {
    boot_id: String,
    by_path: BTreeMap<String, Rise>,
}

#[derive(Clone)]
struct Rise {
    last_value: u64,
    /// By how much it has risen since `began`, which is when it first did.
    total: u64,
    began: Time,
}

impl Counters {
    pub(super) fn judge(
        &mut self,
        boot_id: &str,
        counters: &[Counter],
        numbers: &Numbers,
        now: Time,
        findings: &mut Findings,
    ) {
        if self.boot_id != boot_id {
            boot_id.clone_into(&mut self.boot_id);
            self.by_path.clear();
        }
        // A RoCE port that is down has no interface to its name, so what is known of one is kept.
        if self.by_path.len() > 2 * counters.len() + OF_INFINIBAND.len() {
            self.by_path.retain(|path, _| numbers.contains_key(path));
        }
        for Counter { port, path, limit } in counters {
            let Some(value) = numbers.get(path).map(|value| *value as u64) else {
                continue;
            };
            let rise = self.by_path.entry(path.clone()).or_insert(Rise {
                last_value: value,
                total: 0,
                began: now,
            });
            if rise.total == 0 || !rise.began.is_within(limit.window, now) {
                rise.total = 0;
                rise.began = now;
            }
            // A counter that has fallen was reset.
            let increase = value.saturating_sub(rise.last_value);
            rise.total = rise.total.saturating_add(increase);
            rise.last_value = value;
            if rise.total <= limit.allowed {
                continue;
            }
            let window = humantime::format_duration(limit.window);
            let text = format!(
                "{port} has had {} {} within {window}",
                rise.total, limit.what
            );
            match limit.severity {
                Severity::Fault => findings.fault(FaultKind::PortErrors, port, &text),
                Severity::Warning => findings.warn(&text),
            }
        }
    }
}

/// The faults after the last of these samples of one counter. Each has a boot, a minute and a value.
#[cfg(test)]
pub(super) fn faults_after(file: &str, samples: &[(&str, u64, u64)]) -> Vec<String> {
    let port = RdmaPort {
        device: "mlx5_6".into(),
        port: 1,
        ..RdmaPort::default()
    };
    let path = format!("/sys/class/infiniband/mlx5_6/ports/1/counters/{file}");
    let watched = of_port(Link::Infiniband, &port);
    let mut counters = Counters::default();
    let mut findings = Findings::default();
    for (boot, minute, value) in samples {
        findings = Findings::default();
        let numbers = Numbers::from([(path.clone(), *value as f64)]);
        counters.judge(
            boot,
            &watched,
            &numbers,
            Time(minute * 60_000),
            &mut findings,
        );
    }
    findings.faults.into_iter().map(|it| it.text).collect()
}

#[cfg(test)]
mod tests {
    use super::faults_after;

    #[test]
    fn only_an_increase_within_one_boot_and_one_window_counts() {
        let overruns = |samples| faults_after("excessive_buffer_overrun_errors", samples);
        assert!(overruns(&[("a", 0, 15), ("a", 1, 15)]).is_empty());
        assert!(overruns(&[("a", 0, 15), ("a", 1, 0)]).is_empty());
        assert!(overruns(&[("a", 0, 0), ("b", 1, 15)]).is_empty());
        assert_eq!(
            overruns(&[("a", 0, 15), ("a", 1, 17)]),
            ["mlx5_6/1 has had 2 buffer overruns within 1h"]
        );

        let symbols = |samples| faults_after("symbol_error", samples).len();
        assert_eq!(symbols(&[("a", 0, 0), ("a", 59, 100), ("a", 61, 200)]), 1);
        assert_eq!(symbols(&[("a", 0, 0), ("a", 1, 100), ("a", 62, 200)]), 0);
    }

    #[test]
    fn a_link_that_goes_down_twice_does_not_flap_yet() {
        let flaps =
            |times: u64| faults_after("link_downed", &[("a", 0, 1), ("a", 9, 1 + times)]).len();
        assert_eq!([2, 3].map(flaps), [0, 1]);
    }
}

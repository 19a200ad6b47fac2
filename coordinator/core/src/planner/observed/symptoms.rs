//! The tests of a node that fail, each with the time since when it has.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use muster_proto::text::printable;
use muster_proto::v1::ConnectFailure;
use muster_proto::v1::probe_value::Outcome;

use crate::model::{Probes, Time};

pub(crate) const MACHINE_PROBE: &str = "diagnosis";
pub(crate) const CLOCK_PROBE: &str = "clock";
const CONNECT_PREFIX: &str = "connect:";
const ENDPOINT_PREFIX: &str = "endpoint:";

/// A test that fails is repeated within this time. Until then it may be a passing state, such as a
/// service that is being restarted.
const CONFIRMED_AFTER: Duration = Duration::from_secs(8);
/// Reports are the node's own word, so what is kept of them is bounded.
const MOST_CONNECTIONS: usize = 200;
const MOST_FAULTS: usize = 10;
const MOST_LINE_BYTES: usize = 4000;

/// Where a node tries to connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Destination {
    /// This port of the cluster's endpoint.
    Endpoint(u16),
    Node(SocketAddr),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FaultKind {
    DiskFull,
    ServiceStopped,
    ServiceExits,
    PodDoesNotStart,
}

/// One line of the diagnosis script. All its text is the node's own word.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub kind: FaultKind,
    /// A folder, a service or a pod.
    pub subject: String,
    /// It may hold secrets.
    pub detail: String,
    /// A pod's log file, if it has one.
    pub log: String,
    since: Time,
}

#[derive(Clone, Copy)]
pub(crate) struct FailedConnection {
    pub failure: ConnectFailure,
    pub since: Time,
}

#[derive(Clone, Default)]
pub(crate) struct Symptoms {
    connections: BTreeMap<Destination, FailedConnection>,
    faults: Vec<Fault>,
}

impl Destination {
    pub fn probe_name(self) -> String {
        match self {
            Self::Endpoint(port) => format!("{CONNECT_PREFIX}{ENDPOINT_PREFIX}{port}"),
            Self::Node(address) => format!("{CONNECT_PREFIX}{address}"),
        }
    }

    fn of_probe(name: &str) -> Option<Self> {
        let name = name.strip_prefix(CONNECT_PREFIX)?;
        match name.strip_prefix(ENDPOINT_PREFIX) {
            Some(port) => port.parse().ok().map(Self::Endpoint),
            None => name.parse().ok().map(Self::Node),
        }
    }
}

impl Fault {
    fn parse(line: &str, now: Time) -> Option<Self> {
        let [kind, subject, detail, log] = Vec::from_iter(line.split('\t'))[..] else {
            return None;
        };
        let kind = match kind {
            "full" => FaultKind::DiskFull,
            "stopped" => FaultKind::ServiceStopped,
            "exiting" => FaultKind::ServiceExits,
            "pod" => FaultKind::PodDoesNotStart,
            _ => return None,
        };
        // Cutting a long line could cut a secret in two, which would then not be masked.
        let whole = |text: &str| {
            if text.len() <= MOST_LINE_BYTES {
                text.to_owned()
            } else {
                String::new()
            }
        };
        Some(Self {
            kind,
            subject: printable(&whole(subject)),
            detail: whole(detail),
            log: whole(log),
            since: now,
        })
    }
}

impl Symptoms {
    /// Returns `None` if no test fails. `last` are the symptoms in the report before.
    pub fn parse(probes: Probes, last: Option<&Self>, now: Time) -> Option<Self> {
        let mut symptoms = Self::default();
        let failed = probes
            .0
            .iter()
            .filter(|(_, value)| value.outcome() == Outcome::Absent);
        let failed = failed.filter_map(|(name, value)| Some((Destination::of_probe(name)?, value)));
        for (destination, value) in failed.take(MOST_CONNECTIONS) {
            let earlier = last.and_then(|last| last.connections.get(&destination));
            let connection = FailedConnection {
                failure: value.connect_failure(),
                since: earlier.map_or(now, |earlier| earlier.since),
            };
            symptoms.connections.insert(destination, connection);
        }

        let lines = probes.found(MACHINE_PROBE).unwrap_or_default().lines();
        for mut fault in lines
            .filter_map(|line| Fault::parse(line, now))
            .take(MOST_FAULTS)
        {
            let mut earlier = last.iter().flat_map(|last| &last.faults);
            if let Some(same) =
                earlier.find(|it| it.kind == fault.kind && it.subject == fault.subject)
            {
                fault.since = same.since;
            }
            symptoms.faults.push(fault);
        }
        (!symptoms.connections.is_empty() || symptoms.has_faults()).then_some(symptoms)
    }

    /// Whether the last try has failed, which may not be confirmed yet.
    pub fn has_failed_to_reach(&self, destination: Destination) -> bool {
        self.connections.contains_key(&destination)
    }

    pub fn has_faults(&self) -> bool {
        !self.faults.is_empty()
    }

    pub fn confirmed_failure(
        &self,
        destination: Destination,
        now: Time,
    ) -> Option<FailedConnection> {
        let connection = self.connections.get(&destination)?;
        (now.since(connection.since) >= CONFIRMED_AFTER).then_some(*connection)
    }

    pub fn confirmed_faults(&self, now: Time) -> impl Iterator<Item = &Fault> {
        let faults = self.faults.iter();
        faults.filter(move |fault| now.since(fault.since) >= CONFIRMED_AFTER)
    }
}

/// By how many seconds a clock that has just been read is ahead of the coordinator's.
pub(super) fn clock_offset(probes: Probes, now: Time) -> Option<i64> {
    let seconds: i64 = probes.found(CLOCK_PROBE)?.trim().parse().ok()?;
    seconds.checked_sub(i64::try_from(now.0 / 1000).ok()?)
}

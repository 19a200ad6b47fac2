//! What reports say, parsed once into types. What a report does not say is unknown, never absent.

pub(crate) mod health;
mod node_list;
pub(crate) mod symptoms;

use std::sync::Arc;

use muster_proto::v1::probe_value::Outcome;

pub(crate) use node_list::NodeList;

use super::admission::revocations::{self, RevokedList};
use super::assignment::RUNNING_PROBE;
use crate::distro::{
    self, CA_PROBE, Distro, ETCD_PROBE, Lifecycle, NODES_PROBE, api, certificates,
};
use crate::model::{
    ClusterCa, DiskEpoch, EtcdMember, Membership, NodeCertificates, Observation, Probes, Reason,
    Running, Time,
};
use crate::render::haproxy::{self, Backends, History};
use crate::render::keepalived::{self, Sharing};
use crate::render::probe;
use crate::spec::Pool;
use symptoms::Symptoms;

/// One node's latest report, in the planner's terms.
#[derive(Clone)]
pub(crate) struct Observed {
    /// `Err` says which probe failed.
    pub membership: Result<Membership, String>,
    /// What the node's stage file says. It outlasts the node's data.
    pub epoch: Option<DiskEpoch>,
    /// The note of what the node's Kubernetes was last started with.
    pub running: FileState<Box<Running>>,
    /// Whether an API server answers at the node's own address.
    pub serves_api: bool,
    /// The backends in the present config of a load balancer, or of a node's own balancer.
    pub backends: FileState<Backends>,
    /// What that config says its backends are of.
    pub history_of_backends: Option<Box<History>>,
    /// The certificates of Kubernetes and etcd that a member has, once they are known.
    pub certificates: Option<Arc<NodeCertificates>>,
    /// A load balancer's present config for keepalived.
    pub sharing: FileState<Box<Sharing>>,
    /// Whether a load balancer's keepalived runs.
    pub keepalived: Check,
    /// `None` while none of its tests fails.
    pub symptoms: Option<Arc<Symptoms>>,
    /// By how many seconds its clock is ahead of the coordinator's. Only an unwell node is asked.
    pub clock_offset: Option<i64>,
    /// When this report came.
    pub at: Time,
    /// Only a server's reports have this. Roles come from the pool, so a worker's word on etcd or
    /// on other nodes is never read.
    server: Option<Arc<OfServer>>,
}

/// What a node has found of one of its files.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum FileState<T> {
    Unknown,
    Absent,
    /// The file is there, and cannot be understood.
    Damaged,
    Present(T),
}

/// The outcome of a check that a node repeats.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Check {
    Unknown,
    Passed,
    Failed(String),
}

#[derive(Clone)]
pub(crate) struct OfServer {
    pub ca: Option<ClusterCa>,
    /// Whether the server has asked its etcd for the members at all.
    pub has_asked_etcd: bool,
    pub etcd_members: Observation<Vec<EtcdMember>>,
    /// Whether its etcd said that it is a voter with a quorum behind it.
    pub etcd_is_healthy: bool,
    pub etcd_alarm: Option<Reason>,
    /// How far its etcd's data has come. That is asked only while there is no quorum.
    pub etcd_revision: Option<u64>,
    /// The observer's listing of the Nodes.
    pub listing: Check,
    /// The observer's write through the API.
    pub write: Check,
    /// Whether an API answers at the cluster's endpoint. A would-be founder asks that.
    pub endpoint_answers: Option<bool>,
    pub revoked: FileState<Arc<RevokedList>>,
}

static UNKNOWN_SERVER: OfServer = OfServer {
    ca: None,
    has_asked_etcd: false,
    etcd_members: Observation::UNKNOWN,
    etcd_is_healthy: false,
    etcd_alarm: None,
    etcd_revision: None,
    listing: Check::Unknown,
    write: Check::Unknown,
    endpoint_answers: None,
    revoked: FileState::Unknown,
};

/// Parses the probe values of one node.
pub(crate) struct Parser<'a> {
    pub distro: &'a dyn Distro,
    pub lifecycle: Option<&'a dyn Lifecycle>,
    pub pool: &'a Pool,
    /// The values of the report before, and what was made of them.
    pub last_probes: Probes<'a>,
    pub last: &'a Observed,
}

impl Default for Observed {
    fn default() -> Self {
        Self::UNKNOWN
    }
}

impl Observed {
    pub const UNKNOWN: Self = Self {
        membership: Ok(Membership::Unknown),
        epoch: None,
        running: FileState::Unknown,
        serves_api: false,
        backends: FileState::Unknown,
        history_of_backends: None,
        certificates: None,
        sharing: FileState::Unknown,
        keepalived: Check::Unknown,
        symptoms: None,
        clock_offset: None,
        at: Time(0),
        server: None,
    };

    pub fn server(&self) -> &OfServer {
        self.server.as_deref().unwrap_or(&UNKNOWN_SERVER)
    }
}

impl<T> FileState<T> {
    fn parse(probes: Probes, name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Self {
        match probes.known(name) {
            None => Self::Unknown,
            Some(None) => Self::Absent,
            Some(Some(text)) => parse(text).map_or(Self::Damaged, Self::Present),
        }
    }

    pub fn present(&self) -> Option<&T> {
        match self {
            Self::Present(content) => Some(content),
            Self::Unknown | Self::Absent | Self::Damaged => None,
        }
    }
}

impl Parser<'_> {
    pub fn parse(&self, probes: Probes, now: Time) -> Observed {
        let membership = if self.pool.is_in_cluster() {
            self.distro.membership(probes)
        } else {
            Ok(Membership::Blank)
        };
        let certificates = if self.is_new(probes, certificates::PROBE) {
            certificates::parse(self.distro.certificate_files(self.pool), probes).map(Arc::new)
        } else {
            self.last.certificates.clone()
        };
        Observed {
            membership,
            epoch: distro::stage::epoch(probes),
            running: FileState::parse(probes, RUNNING_PROBE, |text| {
                serde_json::from_str(text).ok()
            }),
            serves_api: probes.is_serving(probe::API),
            backends: FileState::parse(probes, haproxy::CURRENT, |text| {
                Some(haproxy::backends_in(text))
            }),
            history_of_backends: probes
                .known(haproxy::CURRENT)
                .flatten()
                .and_then(History::of_config)
                .map(Box::new),
            sharing: FileState::parse(probes, keepalived::CURRENT, |text| {
                keepalived::sharing_in(text).map(Box::new)
            }),
            keepalived: match probes.found(keepalived::STOPPED) {
                Some("") => Check::Passed,
                Some(output) => Check::Failed(output.to_owned()),
                None => Check::Unknown,
            },
            certificates,
            symptoms: Symptoms::parse(probes, self.last.symptoms.as_deref(), now).map(Arc::new),
            clock_offset: if self.is_new(probes, symptoms::CLOCK_PROBE) {
                symptoms::clock_offset(probes, now)
            } else {
                self.last.clock_offset
            },
            at: now,
            server: self
                .pool
                .is_server()
                .then(|| Arc::new(self.parse_server(probes, now))),
        }
    }

    /// Whether this is another sample than in the report before.
    pub fn is_new(&self, probes: Probes, name: &str) -> bool {
        probes.0.get(name) != self.last_probes.0.get(name)
    }

    fn parse_server(&self, probes: Probes, now: Time) -> OfServer {
        let last = self.last.server();
        // A list keeps the time of its first arrival, so that it grows stale.
        let etcd_members = match self.lifecycle {
            Some(lifecycle) if self.is_new(probes, ETCD_PROBE) => lifecycle
                .etcd_members(probes)
                .map_or(Observation::UNKNOWN, |members| {
                    Observation::new(members, now)
                }),
            _ => last.etcd_members.clone(),
        };
        let revoked = if self.is_new(probes, revocations::PROBE) {
            let parse = |text: &str| Some(Arc::new(RevokedList::parse(text)));
            FileState::parse(probes, revocations::PROBE, parse)
        } else {
            last.revoked.clone()
        };
        let outcome = |name: &str| {
            probes
                .0
                .get(name)
                .map(|value| (value.outcome(), &value.text))
        };
        OfServer {
            ca: probes.found(CA_PROBE).and_then(ClusterCa::parse),
            has_asked_etcd: probes.0.contains_key(ETCD_PROBE),
            etcd_members,
            etcd_is_healthy: self.distro.etcd_is_healthy(probes),
            etcd_alarm: distro::etcd_alarm(probes),
            etcd_revision: distro::revision::parse(probes),
            listing: match outcome(NODES_PROBE) {
                Some((Outcome::Found, _)) => Check::Passed,
                Some((Outcome::Error, error)) => Check::Failed(error.clone()),
                Some((Outcome::Absent | Outcome::Skipped, _)) | None => Check::Unknown,
            },
            write: match outcome(api::WRITE_PROBE) {
                Some((Outcome::Error, error)) if !api::is_denial(error) => {
                    Check::Failed(error.clone())
                }
                Some(_) => Check::Passed,
                None => Check::Unknown,
            },
            endpoint_answers: match outcome(probe::ENDPOINT) {
                Some((Outcome::Found, _)) => Some(true),
                Some((Outcome::Absent | Outcome::Skipped, _)) => Some(false),
                Some((Outcome::Error, _)) | None => None,
            },
            revoked,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use muster_proto::v1::ProbeValue;

    use super::*;

    const MEMBERS: &str = r#"{"members": [{"ID": "1", "name": "head", "peerURLs": []}]}"#;

    fn values(values: &[(&str, Outcome, &str)]) -> BTreeMap<String, ProbeValue> {
        let value = |(name, outcome, text): &(&str, Outcome, &str)| {
            let text = (*text).to_owned();
            let value = ProbeValue {
                outcome: (*outcome).into(),
                text,
                ..ProbeValue::default()
            };
            ((*name).to_owned(), value)
        };
        values.iter().map(value).collect()
    }

    /// Parses one report after another, a second apart, and returns what the last one says.
    fn parse(pool: &str, reports: &[&BTreeMap<String, ProbeValue>]) -> Observed {
        let text = "version: 1\nname: test\nkubernetes: {distro: kubeadm, version: v1.34.3}\n\
                    pools: {heads: {roles: [control-plane, etcd]}, workers: {roles: [worker]}}";
        let spec = crate::check("spec", text, &[]).unwrap().spec;
        let distro = distro::of(&spec);
        let mut last = Observed::UNKNOWN;
        let mut last_probes = &BTreeMap::new();
        for (second, probes) in (0..).zip(reports) {
            let parser = Parser {
                distro,
                lifecycle: distro.lifecycle(),
                pool: &spec.pools[&pool.parse().unwrap()],
                last_probes: Probes(last_probes),
                last: &last,
            };
            last = parser.parse(Probes(probes), Time(1000 * second));
            last_probes = probes;
        }
        last
    }

    #[test]
    fn a_workers_word_on_etcd_is_not_read() {
        let report = values(&[(ETCD_PROBE, Outcome::Found, MEMBERS)]);
        assert!(
            parse("heads", &[&report])
                .server()
                .etcd_members
                .last()
                .is_some()
        );
        assert!(
            parse("workers", &[&report])
                .server()
                .etcd_members
                .last()
                .is_none()
        );
    }

    #[test]
    fn a_list_that_is_only_repeated_does_not_get_younger() {
        let report = values(&[(ETCD_PROBE, Outcome::Found, MEMBERS)]);
        let observed = parse("heads", &[&report, &report, &report]);
        assert_eq!(observed.server().etcd_members.at(), Some(Time(0)));
    }

    #[test]
    fn a_file_that_is_unread_absent_or_damaged_is_told_apart() {
        for (outcome, expected) in [
            (Outcome::Error, FileState::Unknown),
            (Outcome::Absent, FileState::Absent),
            (Outcome::Found, FileState::Damaged),
        ] {
            let report = values(&[(RUNNING_PROBE, outcome, "{")]);
            assert_eq!(parse("workers", &[&report]).running, expected);
        }
    }
}

//! The certificates of Kubernetes and etcd: how they are issued, used and renewed, and what stops
//! working when they expire. All of a server's leaf certificates are modelled as one.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use muster_core::model::{Purpose, Stored, Time};
use muster_proto::NodeName;

use crate::cluster::World;
use crate::command::CertificateCommand;
use crate::invariants::{self, RECENTLY};
use crate::machine::{Machine, Role};
use crate::work::StepState;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Every issuer sets a certificate's beginning back.
const BACKDATING_MS: u64 = 5 * 60 * 1000;
/// RKE2 and k3s replace a server's certificates at a start only this close to their end.
const RENEWAL_WINDOW: Duration = DAY.saturating_mul(120);
/// How long kubeadm's API server is down for its restart.
const RESTART_TICKS: u32 = 6;
const RENEWAL_MARKER: &str = "/var/lib/muster-agent/renewal";

static KEY: LazyLock<rcgen::KeyPair> = LazyLock::new(|| rcgen::KeyPair::generate().unwrap());

/// How the cluster's certificates are issued.
pub struct Issuer {
    pub lifetime: Duration,
    pub ca_lifetime: Duration,
    /// Without it, kubeadm succeeds and renews nothing.
    pub has_ca_key: bool,
    pub(crate) now: Time,
    ca: Option<Issued>,
    /// When the store last had a renewal under way on each node.
    renewing_at: BTreeMap<NodeName, Time>,
}

#[derive(Clone)]
struct Issued {
    at: Time,
    ends: Time,
    /// In Base64, as the probe prints it.
    encoded: String,
}

/// What one machine has.
#[derive(Default)]
pub(crate) struct Certificates {
    /// Those on a server's disk.
    leaves: Option<Issued>,
    /// The end of those that its programs were started with.
    loaded_until: Option<Time>,
    kubelet: Option<Issued>,
    /// `certificate rotate` has asked for new leaves at the next start.
    is_rotated: bool,
    /// The token with which the kubelet asks for a certificate if its own has expired.
    bootstrap_token: Option<String>,
    /// When the leaves that were last replaced ended.
    replaced_until: Option<Time>,
}

impl Default for Issuer {
    fn default() -> Self {
        Self {
            lifetime: DAY * 365,
            ca_lifetime: DAY * 3650,
            has_ca_key: true,
            now: Time::default(),
            ca: None,
            renewing_at: BTreeMap::new(),
        }
    }
}

impl Issuer {
    pub(crate) fn set_time(&mut self, now: Time, store: &Stored) {
        self.now = now;
        for (name, record) in &store.nodes {
            if record.turn.as_ref().map(|step| step.purpose) == Some(Purpose::Renew) {
                self.renewing_at.insert(name.clone(), now);
            }
        }
    }

    /// Whether a load balancer may have been told to drop this node for a renewal.
    pub(crate) fn is_renewing(&self, name: &NodeName) -> bool {
        let at = self.renewing_at.get(name);
        at.is_some_and(|at| self.now.since(*at) < RECENTLY)
    }

    fn issue(&self, lifetime: Duration) -> Issued {
        let date = |ms: u64| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(ms / 1000);
        let ends = Time((self.now + lifetime).0 / 1000 * 1000);
        let mut parameters = rcgen::CertificateParams::default();
        parameters.not_before = date(self.now.0 - BACKDATING_MS);
        parameters.not_after = date(ends.0);
        let pem = parameters.self_signed(&*KEY).unwrap().pem();
        Issued {
            at: self.now,
            ends,
            encoded: pem.lines().filter(|it| !it.starts_with('-')).collect(),
        }
    }
}

impl Certificates {
    /// The machine's programs start again, and read what is on its disk.
    pub fn load(&mut self) {
        self.loaded_until = self.leaves.as_ref().map(|leaves| leaves.ends);
    }

    fn replace_leaves(&mut self, new: Issued) {
        self.replaced_until = self.leaves.replace(new).map(|old| old.ends);
    }
}

impl Machine {
    pub fn is_marked_as_renewing(&self) -> bool {
        let marker = self.disk.get(RENEWAL_MARKER);
        marker.is_some_and(|text| !text.is_empty())
    }

    /// When the first of the certificates that its programs use ends.
    pub fn certificates_end(&self) -> Option<Time> {
        let kubelet = self.certificates.kubelet.as_ref().map(|it| it.ends);
        kubelet
            .into_iter()
            .chain(self.certificates.loaded_until)
            .min()
    }

    /// kubeadm's kubelet keeps its certificate itself. That of RKE2 or k3s is given one.
    fn has_self_renewing_kubelet(&self) -> bool {
        self.layout.kubelet.ends_with("kubelet.conf")
    }
}

impl World {
    pub(crate) fn uses_valid_leaves(&self, machine: &Machine) -> bool {
        let until = machine.certificates.loaded_until;
        until.is_none_or(|until| self.issuer.now < until)
    }

    pub(crate) fn has_valid_kubelet(&self, machine: &Machine) -> bool {
        let kubelet = machine.certificates.kubelet.as_ref();
        kubelet.is_none_or(|kubelet| self.issuer.now < kubelet.ends)
    }

    /// Whether this server's certificates are being replaced after their end. It has served nobody
    /// since then, so its restart costs nothing.
    pub(crate) fn is_revival(&self, machine: &Machine) -> bool {
        let certificates = &machine.certificates;
        let mut ends = certificates
            .replaced_until
            .iter()
            .chain(&certificates.loaded_until);
        machine.is_marked_as_renewing() && ends.any(|until| *until <= self.issuer.now)
    }

    pub(crate) fn issue_for_kubelet(&mut self, index: usize) {
        self.machines[index].certificates.kubelet = Some(self.issuer.issue(self.issuer.lifetime));
    }

    /// One tick of a machine that is on. It gets its first certificates with its cluster's CA.
    pub(crate) fn tend_certificates(&mut self, index: usize) {
        let issuer = &mut self.issuer;
        let machine = &mut self.machines[index];
        if machine.ca().is_none() {
            machine.certificates = Certificates::default();
            return;
        }
        if issuer.ca.is_none() {
            issuer.ca = Some(issuer.issue(issuer.ca_lifetime));
        }
        if machine.role == Role::Server && machine.certificates.leaves.is_none() {
            machine.certificates.leaves = Some(issuer.issue(issuer.lifetime));
            machine.certificates.load();
        }
        if machine.has_self_renewing_kubelet() && self.gets_kubelet_certificate(index) {
            self.issue_for_kubelet(index);
        }
    }

    /// Whether kubeadm's kubelet asks the API for a certificate now, and is given one.
    fn gets_kubelet_certificate(&self, index: usize) -> bool {
        let machine = &self.machines[index];
        let now = self.issuer.now;
        let Some(present) = &machine.certificates.kubelet else {
            return machine.has_kubelet_credentials();
        };
        let Some(history) = self.reached_by_kubelet_of(machine) else {
            return false;
        };
        if now < present.ends {
            return now.since(present.at) > present.ends.since(present.at) * 7 / 10;
        }
        let token = machine.certificates.bootstrap_token.as_ref();
        let expiry = token.and_then(|token| self.clusters[history].tokens.get(token));
        expiry.is_some_and(|expiry| now < *expiry)
    }

    /// Whether a server of RKE2 or k3s that starts now makes new certificates.
    pub(crate) fn renews_leaves_at_start(&self, index: usize) -> bool {
        let certificates = &self.machines[index].certificates;
        certificates.leaves.as_ref().is_some_and(|leaves| {
            certificates.is_rotated || leaves.ends.since(self.issuer.now) < RENEWAL_WINDOW
        })
    }

    pub(crate) fn start_with_new_leaves(&mut self, index: usize) {
        let certificates = &mut self.machines[index].certificates;
        certificates.is_rotated = false;
        certificates.replace_leaves(self.issuer.issue(self.issuer.lifetime));
        certificates.load();
    }

    pub(crate) fn list_certificates(
        &self,
        machine: &Machine,
        marker: &str,
        files: &[String],
    ) -> String {
        assert_eq!(marker, RENEWAL_MARKER);
        let mut lines = String::new();
        if machine.is_marked_as_renewing() {
            lines += "unfinished\n";
        }
        for file in files {
            let issued = match file.rsplit('/').next().unwrap() {
                _ if machine.layout.ca.ends_with(file) => &self.issuer.ca,
                "apiserver.crt" | "serving-kube-apiserver.crt" => &machine.certificates.leaves,
                "kubelet-client-current.pem" | "client-kubelet.crt" => {
                    &machine.certificates.kubelet
                }
                _ => &None,
            };
            if let Some(issued) = issued {
                lines += &format!("{file} {}\n", issued.encoded);
            }
        }
        lines
    }

    pub(crate) fn run_certificate_command(
        &mut self,
        index: usize,
        command: &CertificateCommand,
        ticks: u32,
    ) -> StepState {
        let issuer = &self.issuer;
        let machine = &mut self.machines[index];
        match command {
            CertificateCommand::List { .. } => panic!("the certificates are listed by a probe"),
            CertificateCommand::Renew if issuer.has_ca_key => {
                machine
                    .certificates
                    .replace_leaves(issuer.issue(issuer.lifetime));
            }
            CertificateCommand::Renew => {}
            CertificateCommand::Rotate => machine.certificates.is_rotated = true,
            CertificateCommand::SignForKubelet => self.issue_for_kubelet(index),
            CertificateCommand::Bootstrap { token_file } => {
                machine.certificates.bootstrap_token = machine.disk.get(token_file).cloned();
            }
            // etcd goes on running, and so keeps its vote.
            CertificateCommand::RestartControlPlane if ticks < RESTART_TICKS => {
                invariants::check_api_restart(self, index);
                self.machines[index].restarts_api = true;
                return StepState::Busy;
            }
            CertificateCommand::RestartControlPlane => {
                machine.restarts_api = false;
                machine.certificates.load();
            }
        }
        StepState::Done
    }
}

//! What a simulated worker says of itself.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;

use muster_proto::v1::check::Kind;
use muster_proto::v1::probe_value::Outcome;
use muster_proto::v1::{Facts, FileStep, InterfaceAddress, OperatingSystem, Probe, ProbeValue};

const KUBERNETES: &str = "v1.34.3";

pub struct Machine {
    pub name: String,
    pub address: Ipv4Addr,
    /// Only the files that tasks have written, since probes read those.
    files: HashMap<String, String>,
}

impl Machine {
    pub fn new(number: usize) -> Self {
        let first = u32::from(Ipv4Addr::new(10, 79, 0, 1));
        Self {
            name: format!("worker-{number}"),
            address: (first + number as u32).into(),
            files: HashMap::new(),
        }
    }

    pub fn facts(&self) -> Facts {
        Facts {
            hostname: self.name.clone(),
            architecture: "x86_64".to_owned(),
            addresses: vec![InterfaceAddress {
                interface: "eth0".to_owned(),
                address: self.address.to_string(),
                default_route: true,
            }],
            os: Some(OperatingSystem {
                id: "debian".to_owned(),
                version: "12".to_owned(),
                like: Vec::new(),
                init: "systemd".to_owned(),
            }),
            ..Facts::default()
        }
    }

    /// `kubeadm join` would keep the cluster's CA, and make the kubelet's kubeconfig.
    pub fn write(&mut self, file: &FileStep) {
        let content = file.content.clone().unwrap_or_default().expose();
        if file.path.ends_with("ca.crt") {
            self.files
                .insert("/etc/kubernetes/pki/ca.crt".into(), content);
            self.files
                .insert("/etc/kubernetes/kubelet.conf".into(), String::new());
        } else if !file.transient {
            self.files.insert(file.path.clone(), content);
        }
    }

    pub fn answer(&self, probes: &[Probe]) -> BTreeMap<String, ProbeValue> {
        let answer = |probe: &Probe| (probe.name.clone(), self.sample(probe));
        probes.iter().map(answer).collect()
    }

    fn sample(&self, probe: &Probe) -> ProbeValue {
        let kind = probe.check.as_ref().unwrap().kind.as_ref().unwrap();
        let text = match kind {
            Kind::Read(path) | Kind::Exists(path) => self.files.get(path).cloned(),
            _ if probe.name == "kubeadm-version" => Some(KUBERNETES.to_owned()),
            _ => Some(String::new()),
        };
        let outcome = if text.is_some() {
            Outcome::Found
        } else {
            Outcome::Absent
        };
        ProbeValue {
            outcome: outcome.into(),
            text: text.unwrap_or_default(),
            http_status: if matches!(kind, Kind::Http(_)) {
                200
            } else {
                0
            },
            ..ProbeValue::default()
        }
    }
}

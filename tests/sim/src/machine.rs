//! A machine: its disk, what runs on it, and what can happen to it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use muster_core::render::haproxy::Backends;
use muster_proto::v1::{Facts, InterfaceAddress, Progress, Report};
use muster_proto::{Digest, NodeName, PoolName};

use crate::agent::Agent;
use crate::balancers::Keepalived;
use crate::certificates::Certificates;
use crate::distro::Layout;
use crate::hardware::Hardware;
use crate::kubeadm::KubeletService;
use crate::launcher::Launcher;
use crate::rancher::Service;
use crate::rotation::MachineTrust;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    LoadBalancer,
    /// It runs both etcd and the control plane.
    Server,
    Worker,
}

impl Role {
    pub fn of(pool: &PoolName) -> Self {
        match pool.as_str() {
            "lb" => Self::LoadBalancer,
            "heads" => Self::Server,
            _ => Self::Worker,
        }
    }
}

/// What a kubelet is started with.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KubeletSettings {
    pub version: String,
    /// A kubelet with a negative number is never healthy.
    pub max_pods: Option<i64>,
}

pub struct Machine {
    pub name: NodeName,
    /// The name that the coordinator has given it.
    pub(crate) enrolled_as: NodeName,
    pub pool: PoolName,
    pub(crate) role: Role,
    pub(crate) layout: Layout,
    pub address: IpAddr,
    pub key: Digest,
    pub on: bool,
    /// From the coordinator only. The cluster's own network is whole.
    pub cut_off: bool,
    /// Its agent has a certificate from the coordinator.
    pub certified: bool,
    pub boots: u32,
    /// A capability that its agent is too old for.
    pub lacks: Option<&'static str>,
    /// It lies: its reports have the facts, probes and tasks of the machine at this index.
    pub(crate) mimics: Option<usize>,
    pub facts: Facts,
    pub hardware: Hardware,
    /// Makes every command with this word in it fail.
    pub broken: Option<&'static str>,
    /// Tests of connections to and from these ports get no answer. Nothing else is affected.
    pub dropped_ports: Vec<u16>,
    /// What the diagnosis script prints.
    pub faults: String,
    /// By how many seconds its clock is ahead.
    pub clock_offset: u64,
    /// The content of each file, by its path.
    pub disk: BTreeMap<String, String>,
    /// How often HAProxy was reloaded.
    pub reloads: u32,
    /// Those that its HAProxy runs with.
    pub backends: Backends,
    pub keepalived: Keepalived,
    pub kubelet_uses_own_balancer: bool,
    /// How many of its plans' disruptive commands it has run.
    pub disruptions: u32,
    /// How often its Kubernetes data was deleted.
    pub(crate) resets: u32,
    /// kubeadm has its static pods down for a moment.
    pub(crate) restarting: bool,
    /// That of a kubeadm node.
    pub(crate) kubelet_service: KubeletService,
    /// The cluster in which its kubelet has found or made its Node since it started.
    pub(crate) registered_in: Option<String>,
    /// Its API server is down for a moment, and its etcd is not.
    pub(crate) restarts_api: bool,
    /// That of RKE2 or k3s.
    pub(crate) service: Service,
    /// What its kubelet was last started with.
    pub kubelet: KubeletSettings,
    pub(crate) certificates: Certificates,
    /// The fingerprint of each step of a plan that it has done, by the step's name.
    pub(crate) journal: BTreeMap<String, String>,
    /// The tasks that may run only once, with their result if they ended.
    pub(crate) started: BTreeMap<String, Option<Progress>>,
    pub agent: Agent,
    pub launcher: Launcher,
    pub(crate) trust: MachineTrust,
}

impl Machine {
    pub(crate) fn new(
        name: NodeName,
        pool: PoolName,
        layout: Layout,
        address: IpAddr,
        key: Digest,
    ) -> Self {
        let addresses = vec![InterfaceAddress {
            interface: "eth0".into(),
            address: address.to_string(),
            default_route: true,
        }];
        Self {
            enrolled_as: name.clone(),
            name,
            role: Role::of(&pool),
            pool,
            layout,
            address,
            key,
            on: false,
            cut_off: false,
            certified: false,
            boots: 0,
            lacks: None,
            mimics: None,
            facts: Facts {
                addresses,
                architecture: "x86_64".into(),
                ..Facts::default()
            },
            hardware: Hardware::default(),
            broken: None,
            dropped_ports: Vec::new(),
            faults: String::new(),
            clock_offset: 0,
            disk: BTreeMap::new(),
            reloads: 0,
            backends: Backends::new(),
            keepalived: Keepalived::default(),
            kubelet_uses_own_balancer: false,
            disruptions: 0,
            resets: 0,
            restarting: false,
            kubelet_service: KubeletService::default(),
            registered_in: None,
            restarts_api: false,
            service: Service::default(),
            kubelet: KubeletSettings::default(),
            certificates: Certificates::default(),
            journal: BTreeMap::new(),
            started: BTreeMap::new(),
            agent: Agent::default(),
            launcher: Launcher::default(),
            trust: MachineTrust::default(),
        }
    }

    pub fn crash_agent(&mut self) {
        self.agent = Agent::default();
        self.launcher.launch();
        self.restarting = false;
        self.restarts_api = false;
    }

    pub fn cut_power(&mut self) {
        self.crash_agent();
        self.service.lose_power();
        self.stop_kubelet_by_power_cut();
        self.registered_in = None;
        self.certificates.load();
        self.keepalived_loses_power();
        self.hardware.kernel_log = self.hardware.logged_at_boot.clone();
        self.on = false;
        self.boots += 1;
    }

    /// Destroyed, and made again blank with the same name and user-data.
    pub fn rebuild(&mut self) {
        let key = Digest::of(self.key.to_string());
        let layout = self.layout.clone();
        *self = Self::new(
            self.name.clone(),
            self.pool.clone(),
            layout,
            self.address,
            key,
        );
        self.on = true;
    }

    /// Whether its journal has a step whose name begins like this.
    pub fn has_done(&self, step: &str) -> bool {
        self.journal.keys().any(|name| name.starts_with(step))
    }

    /// The certificate of the cluster whose data it has.
    pub(crate) fn ca(&self) -> Option<&str> {
        self.disk.get(&self.layout.ca).map(String::as_str)
    }

    pub(crate) fn set_ca(&mut self, ca: &str) {
        self.disk.insert(self.layout.ca.clone(), ca.to_owned());
        if self.role == Role::Server {
            for path in &self.layout.keys {
                self.disk.insert(path.clone(), format!("{path} of {ca}"));
            }
        }
    }

    /// The etcd member whose data it has.
    pub(crate) fn member_id(&self) -> Option<u64> {
        self.disk
            .get(&self.layout.etcd)
            .map(|id| id.parse().unwrap())
    }

    pub(crate) fn set_member_id(&mut self, id: u64) {
        self.disk.insert(self.layout.etcd.clone(), id.to_string());
    }

    pub(crate) fn has_kubelet_credentials(&self) -> bool {
        self.disk.contains_key(&self.layout.kubelet)
    }

    pub(crate) fn give_kubelet_credentials(&mut self) {
        self.disk.insert(self.layout.kubelet.clone(), String::new());
    }

    pub(crate) fn has_valid_kubelet_settings(&self) -> bool {
        self.kubelet.max_pods.is_none_or(|pods| pods >= 0)
    }

    /// Whether its disk says that it has joined, or that its founding was confirmed.
    pub(crate) fn is_marked_as_member(&self) -> bool {
        self.words_of_stage().next() == Some("member")
    }

    /// Whether its disk says that muster has stopped it, since its data is from an earlier epoch.
    pub fn is_marked_as_superseded(&self) -> bool {
        self.words_of_stage().next() == Some("superseded")
    }

    pub(crate) fn epoch_of_stage(&self) -> u64 {
        let epoch = self.words_of_stage().nth(1);
        epoch.and_then(|word| word.parse().ok()).unwrap_or(0)
    }

    fn words_of_stage(&self) -> impl Iterator<Item = &str> {
        let stage = self.disk.get(&self.layout.stage);
        stage.map_or("", String::as_str).split_whitespace()
    }

    pub(crate) fn is_confirmed_server(&self) -> bool {
        self.member_id().is_some() && self.is_marked_as_member()
    }

    /// Moves a file, or everything in a folder.
    pub(crate) fn move_files(&mut self, from: &str, to: &str) {
        let moved = Vec::from_iter(self.disk.extract_if(.., |path, _| path.starts_with(from)));
        for (path, content) in moved {
            self.disk.insert(path.replacen(from, to, 1), content);
        }
    }

    pub fn delete_folder(&mut self, folder: &str) {
        self.disk.retain(|path, _| !path.starts_with(folder));
    }

    pub(crate) fn report(&self) -> Report {
        Report {
            facts: Some(self.facts.clone()),
            plan: self.agent.plan.clone(),
            journal: self.journal.clone(),
            probes: self.agent.probes.clone(),
            tasks: self.agent.tasks.clone(),
        }
    }

    /// The same as comparing with [`Self::report`], without the cost of making one.
    pub(crate) fn would_report(&self, report: &Report) -> bool {
        report.probes == self.agent.probes
            && report.tasks == self.agent.tasks
            && report.plan == self.agent.plan
            && report.journal == self.journal
            && report.facts.as_ref() == Some(&self.facts)
    }
}

//! A fleet on which every step succeeds at once, for any distro. It shows what the planner asks of
//! machines, where the simulator shows how it copes with faults.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_core::Checked;
use muster_core::model::{JoinSecrets, Time};
use muster_core::planner::{Admission, Application, Decision, Planner};
use muster_core::spec::{Role, Spec};
use muster_proto::token::Claims;
use muster_proto::v1::check::Kind;
use muster_proto::v1::probe_value::Outcome;
use muster_proto::v1::progress::State;
use muster_proto::v1::step::Action;
use muster_proto::v1::{
    Assignment, Facts, Hello, InterfaceAddress, NodeStatus, OperatingSystem, Phase, PlanResponse,
    PlanState, Probe, ProbeValue, Progress, RdmaPort, Report, Rule, Step, TaskState,
};
use muster_proto::{Digest, NodeName, Secret, capability};
use serde::{Deserialize, Serialize};
use serde_json::json;

const STEP: Duration = Duration::from_millis(500);
const CA: &str = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
/// The steps of a task after which a machine has its cluster's data.
const STARTS: [&str; 4] = [
    "command:kubeadm-init",
    "command:kubeadm-join",
    "restart:rke2-",
    "restart:k3s",
];

/// What a machine is, and what it keeps when its agent stops.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Machine {
    pub pool: String,
    /// The first is on eth0, which has the default route, and a second is on eth1.
    pub addresses: Vec<String>,
    /// ID, VERSION_ID and any ID_LIKE of os-release.
    pub os: Vec<String>,
    pub init: String,
    /// It has as many InfiniBand ports.
    pub gpus: u32,
    pub journal: BTreeMap<String, String>,
    pub files: BTreeMap<String, String>,
    /// What probes find, by their names, in place of the usual answers.
    #[serde(skip)]
    pub answers: BTreeMap<String, Result<String, String>>,
    /// The name of a step that fails, or of a wait that does not end.
    #[serde(skip)]
    pub failing: Option<String>,
    /// The steps that changed a file, or ran because they were due, and those of tasks.
    #[serde(skip)]
    pub acted: Vec<Step>,
    #[serde(skip)]
    pub assignment: Assignment,
    #[serde(skip)]
    pub finished_tasks: BTreeSet<String>,
    #[serde(skip)]
    pub labels_digest: String,
    /// The files that its agent finds changed.
    #[serde(skip)]
    pub drifted: Vec<String>,
    /// The capabilities that its agent lacks.
    #[serde(skip)]
    pub lacks: Vec<&'static str>,
}

impl Machine {
    pub fn debian(pool: &str, address: &str) -> Self {
        Self {
            pool: pool.to_owned(),
            addresses: vec![address.to_owned()],
            os: vec!["debian".to_owned(), "12".to_owned()],
            init: "systemd".to_owned(),
            ..Self::default()
        }
    }

    pub fn acted_names(&self) -> Vec<&str> {
        self.acted.iter().map(|step| step.name.as_str()).collect()
    }

    fn facts(&self) -> Facts {
        let address = |(index, address): (usize, &String)| InterfaceAddress {
            interface: format!("eth{index}"),
            address: address.clone(),
            default_route: index == 0,
        };
        let port = |index| RdmaPort {
            device: format!("mlx5_{index}"),
            port: 1,
            link_layer: "InfiniBand".to_owned(),
            state: "ACTIVE".to_owned(),
            physical_state: "LinkUp".to_owned(),
            rate_mbps: 400_000,
            switch_management: false,
            virtual_function: false,
            partition_keys: vec![0x7fff, 0x8012],
            details: None,
        };
        Facts {
            architecture: "x86_64".to_owned(),
            addresses: self.addresses.iter().enumerate().map(address).collect(),
            os: Some(OperatingSystem {
                id: self.os[0].clone(),
                version: self.os[1].clone(),
                like: self.os[2..].to_vec(),
                init: self.init.clone(),
            }),
            gpus: self.gpus,
            rdma_ports: (0..self.gpus).map(port).collect(),
            ..Facts::default()
        }
    }

    fn has_cluster_data(&self) -> bool {
        self.files.values().any(|content| content == CA)
    }

    /// Returns whether that changed the machine.
    fn write(&mut self, step: &Step) -> bool {
        let Some(Action::File(file)) = &step.action else {
            return false;
        };
        let content = file
            .content
            .as_ref()
            .map(|text| text.expose())
            .unwrap_or_default();
        !file.transient && self.files.insert(file.path.clone(), content.clone()) != Some(content)
    }

    fn apply_plan(&mut self) -> Option<PlanState> {
        let plan = self.assignment.plan.clone()?;
        let mut progress = done();
        for step in &plan.steps {
            let is_due = match step.rule() {
                Rule::Ensure => true,
                Rule::Once => !self.journal.contains_key(&step.name),
                _ => self.journal.get(&step.name) != Some(&step.fingerprint),
            };
            if let Some(Action::Wait(wait)) = &step.action
                && self.failing.as_ref() == Some(&step.name)
            {
                progress.set_state(State::Waiting);
                progress.step = step.name.clone();
                progress.detail = wait.reason.clone();
                break;
            }
            let is_passed_over = matches!(step.action, Some(Action::Keep(_) | Action::Wait(_)))
                || self.files.contains_key(&step.unless_exists);
            if !is_due || is_passed_over {
                continue;
            }
            if self.failing.as_ref() == Some(&step.name) {
                progress.set_state(State::Failed);
                progress.step = step.name.clone();
                progress.detail = "exit status 1".to_owned();
                break;
            }
            if let Some(Action::Remove(remove)) = &step.action {
                self.files.remove(&remove.path);
                self.journal.remove(&step.name);
                self.acted.push(step.clone());
                continue;
            }
            if self.write(step) || step.rule() != Rule::Ensure {
                self.acted.push(step.clone());
            }
            self.journal
                .insert(step.name.clone(), step.fingerprint.clone());
        }
        Some(PlanState {
            digest: plan.digest,
            progress: Some(progress),
            drifted: self.drifted.clone(),
            ..PlanState::default()
        })
    }

    /// Returns the arguments of the commands that it ran.
    fn run_tasks(&mut self) -> Vec<Vec<String>> {
        let mut commands = Vec::new();
        for task in self.assignment.tasks.clone() {
            if !self.finished_tasks.insert(task.id) {
                continue;
            }
            for step in task.steps {
                self.write(&step);
                if STARTS.iter().any(|start| step.name.starts_with(start)) {
                    let ca = self
                        .assignment
                        .probes
                        .iter()
                        .find(|it| it.name == "cluster-ca");
                    let Kind::Read(path) = kind_of(ca.unwrap()) else {
                        panic!("{ca:?}")
                    };
                    self.files.insert(path.clone(), CA.to_owned());
                }
                if let Some(Action::Command(command)) = &step.action {
                    commands.push(command.argv.clone());
                }
                self.acted.push(step);
            }
        }
        commands
    }
}

fn done() -> Progress {
    Progress {
        state: State::Done.into(),
        ..Progress::default()
    }
}

fn kind_of(probe: &Probe) -> &Kind {
    probe.check.as_ref().unwrap().kind.as_ref().unwrap()
}

fn parse(text: &str) -> Spec {
    muster_core::check("spec", text, &[])
        .unwrap_or_else(|problems| panic!("{problems}"))
        .spec
}

pub struct Fleet {
    pub machines: BTreeMap<NodeName, Machine>,
    pub planner: Planner,
    spec: Spec,
    now: Time,
    rng: fastrand::Rng,
}

impl Fleet {
    /// A coordinator with a new store, which has been given this spec.
    pub fn new(spec: &str) -> Self {
        let now = Time(1_800_000_000_000);
        let secrets = JoinSecrets {
            server_token: Secret::new("server-password"),
            agent_token: Secret::new("agent-password"),
        };
        let mut fleet = Self {
            machines: BTreeMap::new(),
            planner: Planner::new(parse(spec), secrets, now),
            spec: parse(spec),
            now,
            rng: fastrand::Rng::with_seed(1),
        };
        fleet.apply(spec);
        fleet
    }

    pub fn apply(&mut self, spec: &str) {
        self.spec = parse(spec);
        self.planner
            .apply(self.spec.clone(), Default::default(), false, self.now)
            .unwrap();
    }

    pub fn plan(&self, spec: &str) -> PlanResponse {
        self.planner
            .preview(parse(spec), Default::default(), self.now)
            .unwrap()
    }

    pub fn boot(&mut self, name: &str, machine: Machine) {
        let key = Digest::of(name);
        let name: NodeName = name.parse().unwrap();
        let pool = machine.pool.parse().unwrap();
        let claims = Claims {
            pool,
            generation: 1,
            expires: None,
            node: None,
            ca: Digest::of("ca"),
        };
        let application = Application {
            key,
            name: name.clone(),
            full_name: None,
            source: [10, 9, 0, 1].into(),
            address: None,
            machine_ids: Vec::new(),
            token: Ok(claims),
            previous: None,
        };
        let admission = self.planner.enrol(application, self.now).unwrap();
        assert!(
            matches!(admission, Admission::Admitted { .. }),
            "{admission:?}"
        );
        let capabilities = capability::SUPPORTED
            .iter()
            .filter(|name| !machine.lacks.contains(name))
            .map(ToString::to_string)
            .collect();
        self.planner
            .attach(
                key,
                Hello {
                    capabilities,
                    ..Hello::default()
                },
            )
            .unwrap();
        self.machines.insert(name, machine);
    }

    pub fn machine(&mut self, name: &str) -> &mut Machine {
        self.machines.get_mut(&name.parse().unwrap()).unwrap()
    }

    pub fn node(&self, name: &str) -> NodeStatus {
        self.planner
            .status(self.now)
            .nodes
            .into_iter()
            .find(|node| node.name == name)
            .unwrap()
    }

    #[track_caller]
    pub fn expect(&self, name: &str, phase: Phase, words: &str) {
        let node = self.node(name);
        assert!(
            node.phase() == phase && node.reason.contains(words),
            "{node:#?}"
        );
    }

    /// Every node is ready, and has no remark.
    #[track_caller]
    pub fn expect_ready(&self) {
        for node in self.planner.status(self.now).nodes {
            assert!(
                node.phase() == Phase::Ready && node.reason.is_empty(),
                "{node:#?}"
            );
        }
    }

    /// Long enough for a small cluster to form, or to be rolled through.
    pub fn settle(&mut self) {
        for _ in 0..200 {
            self.advance();
        }
    }

    /// Each machine reports once, and the planner decides once.
    pub fn advance(&mut self) -> Decision {
        self.now = self.now + STEP;
        for name in Vec::from_iter(self.machines.keys().cloned()) {
            let report = self.work(&name);
            self.planner.report(&name, report, self.now);
        }
        let decision = self
            .planner
            .decide(self.now, &mut |bytes| self.rng.fill(bytes));
        for (name, assignment) in decision.assignments.clone() {
            self.machine(name.as_str()).assignment = assignment;
        }
        decision
    }

    pub fn apply_checked(&mut self, checked: Checked) {
        self.spec = checked.spec.clone();
        self.planner
            .apply(checked.spec, checked.inputs, false, self.now)
            .unwrap();
    }

    pub fn count(&self, phase: Phase) -> usize {
        let nodes = self.planner.status(self.now).nodes;
        nodes.iter().filter(|node| node.phase() == phase).count()
    }

    fn work(&mut self, name: &NodeName) -> Report {
        let machine = self.machine(name.as_str());
        let plan = machine.apply_plan();
        for argv in machine.run_tasks() {
            let Some(digest) = argv
                .iter()
                .find_map(|word| word.strip_prefix("muster/labels="))
            else {
                continue;
            };
            for (name, machine) in &mut self.machines {
                if argv.contains(&name.to_string()) {
                    machine.labels_digest = digest.to_owned();
                }
            }
        }
        let machine = &self.machines[name];
        let Assignment { probes, tasks, .. } = &machine.assignment;
        let finished = TaskState {
            progress: Some(done()),
            output: None,
            result: None,
        };
        Report {
            facts: Some(machine.facts()),
            plan,
            journal: machine.journal.clone(),
            probes: probes
                .iter()
                .map(|it| (it.name.clone(), self.sample(machine, it)))
                .collect(),
            tasks: tasks
                .iter()
                .map(|task| (task.id.clone(), finished.clone()))
                .collect(),
        }
    }

    fn members(&self) -> impl Iterator<Item = (&NodeName, &Machine)> {
        self.machines
            .iter()
            .filter(|(_, machine)| machine.has_cluster_data())
    }

    fn etcd_members(&self) -> String {
        let is_kubeadm = self.spec.kubernetes.distro.to_string() == "kubeadm";
        let servers = self
            .members()
            .filter(|(_, machine)| self.spec.pools[&machine.pool.parse().unwrap()].has(Role::Etcd));
        let member = |(id, (name, machine)): (usize, (&NodeName, &Machine))| {
            let urls = [format!(
                "https://{}:2380",
                machine.addresses.last().unwrap()
            )];
            if is_kubeadm {
                json!({"ID": id.to_string(), "name": name, "peerURLs": urls})
            } else {
                json!({"ID": id, "name": format!("{name}-1234"), "peerURLs": urls})
            }
        };
        json!({"members": Vec::from_iter(servers.enumerate().map(member))}).to_string()
    }

    fn sample(&self, machine: &Machine, probe: &Probe) -> ProbeValue {
        let is_formed = self.members().next().is_some();
        let row = |(name, member): (&NodeName, &Machine)| {
            format!("{name}\t\t{}\tTrue\t\n", member.labels_digest)
        };
        let answer = match (
            machine.answers.get(&probe.name),
            kind_of(probe),
            &*probe.name,
        ) {
            (Some(given), ..) => given.clone().map(Some),
            (_, Kind::Read(path) | Kind::Exists(path), _) => Ok(machine.files.get(path).cloned()),
            (_, Kind::Program(_) | Kind::Writable(_) | Kind::Connect(_), _) => {
                Ok(Some(String::new()))
            }
            (_, Kind::Values(_) | Kind::KernelLog(_), _) => Ok(Some(String::new())),
            (_, Kind::Http(_), "etcd") => {
                Ok(machine.has_cluster_data().then(|| self.etcd_members()))
            }
            (_, Kind::Http(_), _) => Ok(is_formed.then(String::new)),
            (_, _, "nodes") => Ok(Some(self.members().map(row).collect())),
            (_, _, "kubeadm-version") => Ok(self
                .spec
                .kubernetes
                .version
                .as_ref()
                .map(ToString::to_string)),
            (_, Kind::Command(_), _) => Ok(Some(String::new())),
        };
        let (outcome, text) = match answer {
            Ok(Some(text)) => (Outcome::Found, text),
            Ok(None) => (Outcome::Absent, String::new()),
            Err(why) => (Outcome::Error, why),
        };
        let is_answered = outcome == Outcome::Found && matches!(kind_of(probe), Kind::Http(_));
        ProbeValue {
            outcome: outcome.into(),
            text,
            http_status: if is_answered { 200 } else { 0 },
            sample: if probe.heartbeat { self.now.0 } else { 0 },
            ..ProbeValue::default()
        }
    }
}

//! Joins the planner and its store to the simulated machines, by connections that lag and break.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use muster_core::model::{Change, JoinSecrets, Stamp, Stored, Time};
use muster_core::planner::{
    Admission, Application, AttachError, Declined, Issuer, Notice, Planner,
};
use muster_core::spec::Spec;
use muster_proto::token::Claims;
use muster_proto::trust::Bundle;
use muster_proto::v1::{Assignment, Hello, NodeStatus, Phase, Report, Status};
use muster_proto::{Digest, NodeName, Secret, capability};

use crate::archive::Archive;
use crate::cluster::World;
use crate::invariants::one_history::{self, Lapses};
use crate::machine::Machine;
use crate::rotation::Keys;
use crate::{disk, freshness, invariants};

/// The length of one tick.
pub const STEP: Duration = Duration::from_millis(500);
/// How long either end takes a silent connection for alive.
const KEEPALIVE: Duration = Duration::from_secs(30);
/// Making assignments afresh is slow, so it is done after only one in this many decisions. The
/// number is prime, so that it falls in step with nothing that the planner does at intervals.
const DECISIONS_BETWEEN_COMPARISONS: u32 = 47;

/// A new machine's, with a good token for its pool.
pub fn application(key: Digest, name: NodeName, pool: muster_proto::PoolName) -> Application {
    Application {
        key,
        name,
        full_name: None,
        source: [10, 9, 0, 1].into(),
        address: None,
        machine_ids: Vec::new(),
        token: Ok(Claims {
            pool,
            generation: 1,
            expires: None,
            node: None,
            ca: Digest::of("ca"),
        }),
        previous: None,
    }
}

pub fn join_secrets() -> JoinSecrets {
    JoinSecrets {
        server_token: Secret::new("server-password"),
        agent_token: Secret::new("agent-password"),
    }
}

/// A connection, with what is in flight on it. Whatever is in flight when it breaks is lost.
struct Wire {
    key: Digest,
    up: VecDeque<Report>,
    down: VecDeque<Assignment>,
    bundle_down: Option<Bundle>,
    bundle_up: Option<Bundle>,
    last_sent: Option<Report>,
    last_heard: Time,
    /// The last one that the planner sent.
    last_assignment: Option<Assignment>,
    /// The agent lacks a capability, so the planner may withhold assignments from it.
    is_old: bool,
    /// The machine has crashed or gone, and the coordinator has not noticed yet.
    orphaned: bool,
}

pub struct Sim {
    pub rng: fastrand::Rng,
    pub now: Time,
    pub spec: Spec,
    pub world: World,
    pub planner: Option<Planner>,
    /// What has been committed to the disk.
    pub store: Stored,
    disk: disk::Disk,
    pub archive: Archive,
    /// How each snapshot that an operator has asked for has ended, by its name.
    pub snapshot_answers: BTreeMap<String, Result<(), Declined>>,
    lapses: Lapses,
    /// How far the coordinator's clock is ahead, in milliseconds. It takes a jump only when it starts.
    pub skew: i64,
    /// The chance that a message waits for another step, and that it comes twice.
    pub lag: f64,
    /// Everything that was sent to each node.
    pub sent: Vec<(NodeName, Assignment)>,
    /// What the planner has announced.
    pub notices: Vec<Notice>,
    /// Without these, every handshake succeeds.
    pub keys: Option<Keys>,
    wires: BTreeMap<NodeName, Wire>,
    decisions: u32,
    /// The stamp of a store that has gone back in time. Until an `apply` has replaced it, the
    /// planner may withhold assignments.
    outdated_stamp: Option<Option<Stamp>>,
}

impl Sim {
    /// The machines that the spec expects, all off, and a coordinator that has the spec.
    pub fn new(seed: u64, spec: Spec) -> Self {
        let mut world = World::new(spec.kubernetes.distro);
        for (pool, settings) in &spec.pools {
            for index in 0..settings.count {
                world.add(&format!("{pool}-{index}"), pool.as_str());
            }
        }
        let mut sim = Self {
            rng: fastrand::Rng::with_seed(seed),
            now: Time(1_800_000_000_000),
            spec,
            world,
            planner: None,
            store: Stored::default(),
            disk: disk::Disk::blank(),
            archive: Archive::default(),
            snapshot_answers: BTreeMap::new(),
            lapses: Lapses::default(),
            skew: 0,
            lag: 0.0,
            sent: Vec::new(),
            notices: Vec::new(),
            keys: None,
            wires: BTreeMap::new(),
            decisions: 0,
            outdated_stamp: None,
        };
        sim.start_coordinator();
        sim
    }

    pub fn formed(spec: Spec) -> Self {
        let mut sim = Self::new(0, spec);
        sim.boot_all();
        sim.run_until_ready();
        sim
    }

    pub fn boot_all(&mut self) {
        self.world
            .machines
            .iter_mut()
            .for_each(|machine| machine.on = true);
    }

    pub fn machine(&mut self, name: &str) -> &mut Machine {
        self.world
            .machines
            .iter_mut()
            .find(|machine| machine.name.as_str() == name)
            .unwrap()
    }

    pub fn stop_coordinator(&mut self) {
        self.planner = None;
        self.wires.clear();
        self.lapses = Lapses::default();
    }

    /// From its store; an empty one is followed by the operator's `apply`.
    pub fn start_coordinator(&mut self) {
        self.start_coordinator_with(|_| {});
    }

    /// `prepare` is called on a new planner, before that `apply`.
    fn start_coordinator_with(&mut self, prepare: impl FnOnce(&mut Planner)) {
        self.stop_coordinator();
        let stored = self.disk.reopen();
        assert_eq!(stored, self.store, "the store gave back something else");
        self.planner = Planner::restore(stored, join_secrets(), self.clock());
        if self.planner.is_none() {
            let planner = Planner::new(self.spec.clone(), join_secrets(), self.clock());
            prepare(self.planner.insert(planner.with_restored(&self.store)));
            self.apply().unwrap();
        }
        let planner = self.planner.as_mut().unwrap();
        planner.note_snapshots(self.archive.snapshots.clone());
    }

    pub fn lose_store(&mut self) {
        self.restore(Stored::default());
    }

    /// The store is lost, and `cluster restore` applies the spec to a new one.
    pub fn lose_store_before_restore(&mut self) {
        self.replace_store(Stored::default());
        self.start_coordinator_with(Planner::await_restore);
    }

    /// Into a new store.
    pub fn restore(&mut self, backup: Stored) {
        self.replace_store(backup);
        self.start_coordinator();
    }

    fn replace_store(&mut self, backup: Stored) {
        self.store = backup.lasting();
        self.disk = disk::Disk::blank();
        self.disk.commit(&self.store.lasting_changes());
        self.world.store_was_lost();
    }

    /// The store is as it was earlier, as after a failover to a database that lagged.
    pub fn take_store_back(&mut self, earlier: Stored) {
        let mut changes = earlier.lasting_changes();
        changes.extend(
            earlier
                .applied
                .clone()
                .map(|applied| Change::Applied(applied.into())),
        );
        for (name, record) in earlier.nodes.clone() {
            changes.push(Change::Node(name, Some(record.into())));
        }
        self.disk = disk::Disk::blank();
        self.disk.commit(&changes);
        self.outdated_stamp = Some(earlier.cluster.stamp);
        self.store = earlier;
        self.start_coordinator();
    }

    /// The time as the coordinator has it.
    pub(crate) fn clock(&self) -> Time {
        Time(self.now.0.saturating_add_signed(self.skew))
    }

    /// An operator's call, which is answered only once it is decided and stored.
    pub fn operate<T>(&mut self, act: impl FnOnce(&mut Planner, Spec, Time) -> T) -> T {
        let now = self.clock();
        let result = act(self.planner.as_mut().unwrap(), self.spec.clone(), now);
        self.decide();
        result
    }

    pub fn status(&self) -> Status {
        self.planner.as_ref().unwrap().status(self.clock())
    }

    #[track_caller]
    pub fn expect(&self, name: &str, phase: Phase, words: &str) {
        let nodes = self.status().nodes;
        let wanted = |node: &NodeStatus| {
            node.name == name && node.phase() == phase && node.reason.contains(words)
        };
        assert!(
            nodes.iter().any(wanted),
            "no {name} {phase} with {words:?} in\n{}",
            self.describe()
        );
    }

    pub(crate) fn describe(&self) -> String {
        let mut lines = Vec::new();
        for node in self.status().nodes {
            lines.push(format!("{} {}: {}", node.name, node.phase(), node.reason));
        }
        for cluster in self.world.clusters.values() {
            for member in &cluster.members {
                let epoch = cluster.epoch;
                lines.push(format!(
                    "etcd of epoch {epoch}: {} learner={}",
                    member.name, member.learner
                ));
            }
        }
        lines.push(format!("cordoned: {:?}", self.world.cordoned()));
        lines.join("\n")
    }

    pub fn run_for(&mut self, seconds: u64) {
        (0..seconds * 2).for_each(|_| self.step());
    }

    #[track_caller]
    pub fn run_until(&mut self, limit_seconds: u64, done: impl Fn(&Self) -> bool) {
        for _ in 0..limit_seconds * 2 {
            self.step();
            if done(self) {
                return;
            }
        }
        panic!(
            "still not so after {limit_seconds} s: \n{}",
            self.describe()
        );
    }

    #[track_caller]
    pub fn run_until_ready(&mut self) {
        self.run_until(1200, Self::is_ready);
    }

    /// Both muster and the model say that the cluster is complete.
    pub fn is_ready(&self) -> bool {
        self.world.is_whole() && self.status().cluster.unwrap().phase() == Phase::Ready
    }

    pub fn step(&mut self) {
        self.now = self.now + STEP;
        self.world.issuer.set_time(self.now, &self.store);
        for index in 0..self.world.machines.len() {
            self.world.run(index, self.now, &mut self.rng);
        }
        self.world.settle(self.now);
        if self.planner.is_none() {
            return;
        }
        let mut order: Vec<_> = (0..self.world.machines.len()).collect();
        self.rng.shuffle(&mut order);
        for index in order {
            self.exchange(index);
            // Events reach the planner singly or in batches.
            if self.rng.u8(..4) == 0 {
                self.decide();
            }
        }
        let silent: Vec<_> = self
            .wires
            .extract_if(.., |_, wire| self.now.since(wire.last_heard) > KEEPALIVE)
            .collect();
        let now = self.clock();
        silent
            .iter()
            .for_each(|(name, _)| self.planner.as_mut().unwrap().detach(name, now));
        self.decide();
        self.check_state();
    }

    fn check_state(&mut self) {
        let status = self.status();
        invariants::check_status(&status, &self.world, self.now);
        self.check_that_only_named_nodes_are_locked_out();

        let is_connected = |machine: &&Machine| {
            let wire = self.wires.get(&machine.enrolled_as);
            wire.is_some_and(|it| {
                it.key == machine.key && !it.orphaned && it.last_heard == self.now
            })
        };
        let connected = Vec::from_iter(self.world.machines.iter().filter(is_connected));
        one_history::check_status(&status, &self.world, &connected);
        self.lapses
            .check(&self.world, &self.store.cluster, &connected, self.now);
    }

    fn serve_transfers(&mut self, index: usize) {
        let planner = self.planner.as_mut().unwrap();
        let machine = &mut self.world.machines[index];
        let archived = self.archive.snapshots.len();
        for (transfer, answer) in &mut machine.agent.transfers {
            answer
                .get_or_insert_with(|| self.archive.serve(planner, &machine.enrolled_as, transfer));
        }
        for snapshot in &self.archive.snapshots[archived..] {
            let saved = self.world.saved_in(self.archive.database_of(snapshot));
            one_history::check_snapshot(snapshot, saved.expect("a snapshot has no database"));
        }
    }

    fn exchange(&mut self, index: usize) {
        let machine = &self.world.machines[index];
        let wire = self.wires.get_mut(&machine.enrolled_as);
        match wire.filter(|wire| wire.key == machine.key && !wire.orphaned) {
            Some(wire) if !machine.on || !machine.agent.connected => wire.orphaned = true,
            _ if !machine.on || machine.cut_off || machine.launcher.is_mute() => {}
            Some(wire) => {
                wire.last_heard = self.now;
                self.send_reports(index);
                self.deliver_assignments(index);
                self.exchange_bundles(index);
                self.serve_transfers(index);
            }
            None if self.rng.f64() < self.lag => {}
            None => self.connect(index),
        }
    }

    fn send_reports(&mut self, index: usize) {
        let now = self.clock();
        let planner = self.planner.as_mut().unwrap();
        let machine = &self.world.machines[index];
        let wire = self.wires.get_mut(&machine.enrolled_as).unwrap();
        let news = match machine.mimics {
            Some(other) => {
                let plan = machine.agent.plan.clone();
                let lie = Report {
                    plan,
                    ..self.world.machines[other].report()
                };
                (wire.last_sent.as_ref() != Some(&lie)).then_some(lie)
            }
            None if wire
                .last_sent
                .as_ref()
                .is_some_and(|last| machine.would_report(last)) =>
            {
                None
            }
            None => Some(machine.report()),
        };
        if let Some(report) = news {
            wire.last_sent = Some(report.clone());
            wire.up.push_back(report);
        }
        // Lag is bounded, as it is on a connection whose keepalives get through.
        while wire.up.len() > 2 || self.rng.f64() >= self.lag {
            let Some(report) = wire.up.pop_front() else {
                break;
            };
            if self.lag > 0.0 && self.rng.f64() < self.lag {
                planner.report(&machine.enrolled_as, report.clone(), now);
            }
            planner.report(&machine.enrolled_as, report, now);
        }
    }

    fn deliver_assignments(&mut self, index: usize) {
        let machine = &mut self.world.machines[index];
        let wire = self.wires.get_mut(&machine.enrolled_as).unwrap();
        while self.rng.f64() >= self.lag {
            let Some(assignment) = wire.down.pop_front() else {
                break;
            };
            if self.lag > 0.0 && self.rng.f64() < self.lag {
                machine.assign(assignment.clone());
            }
            machine.assign(assignment);
        }
    }

    fn bundle_for_nodes(&self) -> Option<Bundle> {
        let rotated = self.keys.as_ref().filter(|keys| keys.secrets.is_rotated());
        rotated.map(|keys| keys.bundle.clone())
    }

    pub(crate) fn send_bundles(&mut self) {
        let bundle = self.bundle_for_nodes();
        for wire in self.wires.values_mut() {
            wire.bundle_down.clone_from(&bundle);
        }
    }

    /// The agent's answer takes a step at least, so that a crash can lose it.
    fn exchange_bundles(&mut self, index: usize) {
        let machine = &mut self.world.machines[index];
        let wire = self.wires.get_mut(&machine.enrolled_as).unwrap();
        if let Some(stored) = wire.bundle_up.take_if(|_| self.rng.f64() >= self.lag) {
            let planner = self.planner.as_mut().unwrap();
            planner.note_stored_bundle(&machine.enrolled_as, &stored);
        }
        if let Some(sent) = wire.bundle_down.take_if(|_| self.rng.f64() >= self.lag) {
            self.keys.as_ref().unwrap().certify(machine);
            if machine.keeps_bundles() {
                machine.store_bundle(sent.clone());
                wire.bundle_up = Some(sent);
            }
        }
    }

    pub(crate) fn close_connections(&mut self) {
        let now = self.clock();
        for name in std::mem::take(&mut self.wires).keys() {
            self.planner.as_mut().unwrap().detach(name, now);
        }
    }

    fn connect(&mut self, index: usize) {
        if self.is_locked_out(&self.world.machines[index]) {
            return;
        }
        let bundle = self.bundle_for_nodes();
        let now = self.clock();
        let planner = self.planner.as_mut().unwrap();
        let machine = &mut self.world.machines[index];
        let capabilities = capability::SUPPORTED
            .iter()
            .filter(|name| Some(**name) != machine.agent_lacks())
            .map(ToString::to_string)
            .collect();
        let hello = Hello {
            name: machine.name.to_string(),
            capabilities,
            boot_id: machine.boots.to_string(),
            ..Hello::default()
        };
        match planner.attach(machine.key, hello) {
            Ok(name) => {
                machine.agent.connected = true;
                machine.certified = true;
                machine.enrolled_as = name.clone();
                if let Some(keys) = &self.keys {
                    keys.certify(machine);
                    if bundle.is_some() {
                        planner.note_handshake(&name, keys.handshake(machine).unwrap());
                    }
                }
                let wire = Wire {
                    key: machine.key,
                    up: VecDeque::new(),
                    down: VecDeque::new(),
                    bundle_down: bundle,
                    bundle_up: None,
                    last_sent: None,
                    last_heard: self.now,
                    last_assignment: None,
                    is_old: machine.agent_lacks().is_some(),
                    orphaned: false,
                };
                self.wires.insert(name, wire);
            }
            Err(AttachError::Unknown) => {
                let mut application = Application {
                    source: machine.address,
                    previous: machine
                        .certified
                        .then(|| (machine.pool.clone(), machine.enrolled_as.clone())),
                    ..application(machine.key, machine.name.clone(), machine.pool.clone())
                };
                let issuer = match &self.keys {
                    Some(keys) => keys.verify(machine, &mut application),
                    None => Issuer::Trusted,
                };
                // The answer may be lost, and the machine then has no certificate.
                machine.certified |= matches!(
                    planner.enrol_with(application, issuer, now),
                    Ok(Admission::Admitted { .. })
                ) && self.rng.bool();
                self.decide();
            }
            Err(AttachError::Refused(_) | AttachError::Twin) => {}
        }
    }

    /// Commits, and then publishes.
    fn decide(&mut self) {
        let now = self.clock();
        let decision = self
            .planner
            .as_mut()
            .unwrap()
            .decide(now, &mut |bytes| self.rng.fill(bytes));
        self.disk.commit(&decision.changes);
        for change in &decision.changes {
            match change {
                Change::Applied(applied) => self.store.applied = Some((**applied).clone()),
                Change::Cluster(cluster) => {
                    invariants::check_cluster_record(
                        &self.store.cluster,
                        cluster,
                        &Vec::from_iter(self.wires.keys()),
                        &mut self.world,
                    );
                    self.store.cluster = (**cluster).clone();
                }
                Change::Node(name, Some(node)) => {
                    self.store.nodes.insert(name.clone(), (**node).clone());
                }
                Change::Node(name, None) => {
                    self.store.nodes.remove(name);
                }
                Change::Retired(key, retired) => {
                    self.store.retired.insert(*key, retired.clone());
                }
            }
        }
        self.notices.extend(decision.notices);
        self.snapshot_answers.extend(decision.snapshots);
        for (name, key) in decision.dismissed {
            self.wires
                .retain(|wired, wire| (wired, wire.key) != (&name, key));
        }
        for (name, assignment) in decision.assignments {
            invariants::check_assignment(&name, &assignment, &self.store);
            self.sent.push((name.clone(), assignment.clone()));
            let wire = self.wires.get_mut(&name);
            let wire = wire.expect("an assignment for a node that is not connected");
            wire.last_assignment = Some(assignment.clone());
            wire.down.push_back(assignment);
        }
        self.decisions += 1;
        if self.decisions.is_multiple_of(DECISIONS_BETWEEN_COMPARISONS) {
            self.compare_with_fresh_assignments();
        }
    }

    fn compare_with_fresh_assignments(&self) {
        if self.outdated_stamp == Some(self.store.cluster.stamp) {
            return;
        }
        let planner = self.planner.as_ref().unwrap();
        for (name, wire) in self.wires.iter().filter(|(_, wire)| !wire.is_old) {
            // There is none until the node has reported.
            if let Some(fresh) = planner.assignment_for(name) {
                freshness::check(name, wire.last_assignment.as_ref(), &fresh);
            }
        }
    }
}

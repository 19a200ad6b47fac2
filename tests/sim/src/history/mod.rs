//! A random history: a cluster meets a run of faults, and must then come to be what its spec says.
//! The seed decides everything, the distro included.

mod departure;
mod disasters;
mod injection;
mod recovery;
mod rotations;

use std::panic::{AssertUnwindSafe, catch_unwind};

use muster_core::model::{Stored, Time};
use muster_core::spec::{DistroName, Snapshots, Spec};

use crate::fault::Fault;
pub use crate::fault::Severity;
use crate::invariants::RECENTLY;
use crate::sim::Sim;
use crate::specs::{spec_for, standard_spec_for};
use departure::Departure;
use disasters::Disasters;

/// Consecutive seeds go through these.
const DISTROS: [DistroName; 4] = [
    DistroName::Kubeadm,
    DistroName::Rke2,
    DistroName::Kubeadm,
    DistroName::K3s,
];
const WITHOUT_BALANCER: &str =
    "pools: {heads: {roles: [control-plane, etcd]}, workers: {roles: [worker], count: 2}}";

struct History {
    sim: Sim,
    severity: Severity,
    began: Time,
    /// One line for each thing that has happened.
    log: Vec<String>,
    backup: Stored,
    /// When a server last lost its power or its disk.
    last_outage: Option<Time>,
    /// What the spec asks of every kubelet.
    max_pods: Option<i64>,
    /// The spec has had a change that restarts nodes.
    needs_consent: bool,
    /// The operator takes out one node at a time.
    departure: Option<Departure>,
    disasters: Disasters,
}

/// `Err` is an account of the history, with its faults by name and what went wrong.
pub fn run(seed: u64, severity: Severity) -> Result<(), String> {
    let mut history = History::new(seed, severity);
    let Err(panic) = catch_unwind(AssertUnwindSafe(|| history.play())) else {
        return Ok(());
    };
    let message = match panic.downcast_ref::<String>() {
        Some(message) => message.as_str(),
        None => panic.downcast_ref::<&str>().copied().unwrap_or_default(),
    };
    history.note(&format!("FAILED: {message}"));
    let distro = history.sim.spec.kubernetes.distro;
    let machines = Vec::from_iter(history.sim.world.machines.iter().map(|it| it.name.as_str()));
    Err(format!(
        "seed {seed}: {distro} on {}\n{}",
        machines.join(", "),
        history.log.join("\n")
    ))
}

fn draw_spec(distro: DistroName, rng: &mut fastrand::Rng) -> Spec {
    match rng.u8(..6) {
        0 => spec_for(distro, WITHOUT_BALANCER),
        1 => standard_spec_for(distro, 5, 1),
        _ => standard_spec_for(distro, 3, 2),
    }
}

impl History {
    fn new(seed: u64, severity: Severity) -> Self {
        let distro = DISTROS[seed as usize % DISTROS.len()];
        let mut spec = draw_spec(distro, &mut fastrand::Rng::with_seed(seed));
        if severity == Severity::Disastrous {
            spec.snapshots = Some(Snapshots::default());
        }
        let sim = Sim::new(seed, spec);
        Self {
            began: sim.now,
            sim,
            severity,
            log: Vec::new(),
            backup: Stored::default(),
            last_outage: None,
            max_pods: None,
            needs_consent: false,
            departure: None,
            disasters: Disasters::default(),
        }
    }

    fn note(&mut self, event: &str) {
        let seconds = self.sim.now.since(self.began).as_secs_f32();
        self.log.push(format!("{seconds:7.1} s  {event}"));
    }

    fn step(&mut self) {
        let now = self.sim.now;
        self.sim.world.has_unseen_outage = self
            .last_outage
            .is_some_and(|outage| now.since(outage) < RECENTLY);
        self.sim.step();
    }

    /// Lets fewer than `limit` ticks pass.
    fn pause(&mut self, limit: u32) {
        for _ in 0..self.sim.rng.u32(..limit) {
            self.step();
        }
    }

    fn play(&mut self) {
        self.sim.lag = self.sim.rng.f64() * 0.5;
        if self.severity == Severity::Rotating {
            self.sim.make_keys();
            for index in 0..self.sim.world.machines.len() {
                self.draw_image(index);
            }
        }
        // Most ordinary histories disturb the formation. The rest have a cluster from the start.
        if self.severity == Severity::Disastrous {
            self.sim.boot_all();
            self.sim.run_until_ready();
            self.sim.save_snapshot().unwrap();
            self.note("the cluster has formed, and has a snapshot");
        } else if self.sim.rng.u8(..3) == 0 {
            self.sim.boot_all();
            self.sim.run_until_ready();
            self.note("the cluster has formed");
        } else {
            for machine in &mut self.sim.world.machines {
                machine.on = self.sim.rng.u8(..8) > 0;
            }
        }
        for _ in 0..self.sim.rng.usize(1..30) {
            // Mostly within one step of a task, sometimes past a grace period.
            let longest_pause = if self.sim.rng.u8(..8) == 0 { 260 } else { 14 };
            self.pause(longest_pause);
            let fault = Fault::draw(self.severity, &mut self.sim.rng);
            self.inject(fault);
        }
        self.recover();
    }
}

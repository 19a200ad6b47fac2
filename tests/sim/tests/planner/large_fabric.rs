//! The fabric test on a thousand nodes of eight ports. The full simulator checks too much after each
//! event for that size, so these machines only apply their plans at once and run `ib_write_bw`.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use muster_core::model::{Inputs, Time};
use muster_core::planner::Planner;
use muster_core::spec::Spec;
use muster_proto::v1::progress::State;
use muster_proto::v1::step::Action;
use muster_proto::v1::{
    Assignment, Facts, Hello, InterfaceAddress, PlanState, Progress, Report, Task, TaskState,
};
use muster_proto::{Digest, NodeName, capability};

use crate::sim::{self, hardware};

const NODES: u32 = 1000;
const RAILS: usize = 8;
const SPEC: &str = "version: 1\nname: sim\nkubernetes: {distro: none}\n\
                    pools: {gpu: {count: 1000, infiniband: {ports: 8, test: {}}}}";
const SOUND_GBPS: f64 = 380.0;
const STEP: Duration = Duration::from_secs(5);
/// For so many steps after its death, a node still seems connected.
const STEPS_UNTIL_MISSED: u32 = 6;

struct Machine {
    name: NodeName,
    gbps: [f64; RAILS],
    report: Report,
    dies_at_step: Option<u32>,
}

struct Fleet {
    rng: fastrand::Rng,
    planner: Planner,
    machines: BTreeMap<IpAddr, Machine>,
    addresses: BTreeMap<NodeName, IpAddr>,
    now: Time,
    steps: u32,
}

fn done() -> Option<Progress> {
    Some(Progress {
        state: State::Done.into(),
        ..Progress::default()
    })
}

impl Fleet {
    /// Up to 5% of the ports have half their speed or less. In most fleets, up to 3% of the nodes die.
    fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let now = Time(1_800_000_000_000);
        let spec: Spec = muster_core::check("sim", SPEC, &[]).unwrap().spec;
        let mut planner = Planner::new(spec.clone(), sim::join_secrets(), now);
        planner.apply(spec, Inputs::default(), false, now).unwrap();
        let bad_share = 0.05 / (1 + seed % 3) as f64;
        let dying_share = 0.01 * (3 - seed % 4) as f64;

        let mut machines = BTreeMap::new();
        for number in 0..NODES {
            let name: NodeName = format!("gpu-{number:04}").parse().unwrap();
            let address = IpAddr::from(Ipv4Addr::from_bits(0x0a00_0001 + number));
            let key = Digest::of(name.as_str());
            let application = sim::application(key, name.clone(), "gpu".parse().unwrap());
            planner.enrol(application, now).unwrap();
            let hello = Hello {
                capabilities: capability::SUPPORTED
                    .iter()
                    .map(ToString::to_string)
                    .collect(),
                ..Hello::default()
            };
            planner.attach(key, hello).unwrap();
            let facts = Facts {
                addresses: vec![InterfaceAddress {
                    interface: "eth0".into(),
                    address: address.to_string(),
                    default_route: true,
                }],
                os: Some(hardware::debian()),
                rdma_ports: (0..RAILS)
                    .map(|rail| hardware::port(number.into(), rail))
                    .collect(),
                ..Facts::default()
            };
            let report = Report {
                facts: Some(facts),
                ..Report::default()
            };
            planner.report(&name, report.clone(), now);
            let speed = |_| match rng.f64() < bad_share {
                true => SOUND_GBPS * f64::from(rng.u8(0..=5)) / 10.0,
                false => SOUND_GBPS,
            };
            let machine = Machine {
                name,
                gbps: std::array::from_fn(speed),
                report,
                dies_at_step: (rng.f64() < dying_share).then(|| rng.u32(7..22)),
            };
            machines.insert(address, machine);
        }
        let addresses = machines
            .iter()
            .map(|(address, it)| (it.name.clone(), *address))
            .collect();
        Self {
            rng,
            planner,
            machines,
            addresses,
            now,
            steps: 0,
        }
    }

    fn is_dead(&self, machine: &Machine) -> bool {
        machine.dies_at_step.is_some_and(|step| step <= self.steps)
    }

    fn step(&mut self) {
        self.now = self.now + STEP;
        self.steps += 1;
        let decision = self
            .planner
            .decide(self.now, &mut |bytes| self.rng.fill(bytes));
        let mut assignments = decision.assignments;
        while self.planner.has_deferred_nodes() {
            let random = &mut |bytes: &mut [u8]| self.rng.fill(bytes);
            assignments.extend(self.planner.decide(self.now, random).assignments);
        }
        for (name, assignment) in assignments {
            self.carry_out(self.addresses[&name], assignment);
        }
        for machine in self.machines.values() {
            if machine
                .dies_at_step
                .is_some_and(|step| step + STEPS_UNTIL_MISSED == self.steps)
            {
                self.planner.detach(&machine.name, self.now);
            }
        }
    }

    fn carry_out(&mut self, address: IpAddr, assignment: Assignment) {
        if self.is_dead(&self.machines[&address]) {
            return;
        }
        let tasks = assignment.tasks.iter();
        let tasks = tasks
            .map(|task| (task.id.clone(), self.run(address, task)))
            .collect();
        let machine = self.machines.get_mut(&address).unwrap();
        machine.report.tasks = tasks;
        machine.report.plan = assignment.plan.map(|plan| PlanState {
            digest: plan.digest,
            progress: done(),
            ..PlanState::default()
        });
        self.planner
            .report(&machine.name, machine.report.clone(), self.now);
    }

    /// Each figure varies by 5% either way. To a dead partner, no traffic gets through.
    fn run(&mut self, address: IpAddr, task: &Task) -> TaskState {
        let send = task
            .steps
            .iter()
            .find(|step| step.name.ends_with("-send"))
            .unwrap();
        let Some(Action::Command(command)) = &send.action else {
            panic!("{send:?} is no command");
        };
        let rail: usize = command.argv[4].trim_start_matches("mlx5_").parse().unwrap();
        let peer = &self.machines[&command.argv[5].parse().unwrap()];
        let limit = if self.is_dead(peer) {
            0.0
        } else {
            peer.gbps[rail]
        };
        let gbps = self.machines[&address].gbps[rail].min(limit) * (0.95 + 0.1 * self.rng.f64());
        let output = hardware::perftest_output(Some(gbps));
        TaskState {
            progress: done(),
            output: None,
            result: Some(hardware::result_with_output(&send.name, output)),
        }
    }

    fn is_testing(&self) -> bool {
        // A pool that does not exist leaves the report without its costly rows.
        let none = "none".parse().unwrap();
        !self
            .planner
            .fabric_report(Some(&none), self.now)
            .testing
            .is_empty()
    }
}

fn check_seed(seed: u64) {
    let mut fleet = Fleet::new(seed);
    while !fleet.is_testing() {
        fleet.step();
        assert!(fleet.steps < 20, "seed {seed}: no test has begun");
    }
    while fleet.is_testing() {
        fleet.step();
        assert!(fleet.steps < 200, "seed {seed}: the test has not ended");
    }

    let report = fleet.planner.fabric_report(None, fleet.now);
    let status = fleet.planner.status(fleet.now);
    let mut found = 0;
    for (node, row) in report.nodes.iter().zip(&status.nodes) {
        let machine = &fleet.machines[&fleet.addresses[&node.node.parse().unwrap()]];
        let is_alive = machine.dies_at_step.is_none();
        assert!(!is_alive || node.ports.len() == RAILS);
        for port in &node.ports {
            let rail: usize = port.name[5..6].parse().unwrap();
            let is_bad = machine.gbps[rail] < SOUND_GBPS;
            let is_condemned = ["slow", "no-traffic"].contains(&port.verdict.as_str());
            let is_right = match (is_bad, is_alive) {
                (true, true) => is_condemned && !row.done,
                (true, false) => port.verdict != "passed",
                (false, true) => port.verdict == "passed",
                (false, false) => !is_condemned,
            };
            assert!(
                is_right,
                "seed {seed}: {} {port:?} can carry {} Gb/s",
                node.node, machine.gbps[rail]
            );
            found += u32::from(is_condemned);
        }
        let is_sound = machine.gbps == [SOUND_GBPS; RAILS];
        assert!(!is_alive || row.done == is_sound, "seed {seed}: {row:?}");
    }
    assert!(found > 50);
    let died = fleet
        .machines
        .values()
        .filter(|it| fleet.is_dead(it))
        .count();
    println!(
        "seed {seed}: {found} bad ports were found in {} steps, and {died} nodes died",
        fleet.steps
    );
}

/// `MUSTER_FABRIC_SEEDS` says how many seeds are run.
#[test]
fn among_8000_ports_every_bad_one_is_found_and_no_good_one_is_condemned() {
    let seeds = std::env::var("MUSTER_FABRIC_SEEDS").map_or(2, |count| count.parse().unwrap());
    (0..seeds).for_each(check_seed);
}

//! Ports are tested before their nodes join, and on request.

use muster_core::model::TestRequest;
use muster_core::planner::Selection;
use muster_proto::capability;
use muster_proto::v1::Phase;

use super::name;
use crate::sim::{self, Sim};

const RAILS: usize = 2;

/// A load balancer, a server and these many workers, which are all off. `more` has further keys of their pool.
pub(super) fn gpu_cluster(workers: usize, more: &str) -> Sim {
    let pools = format!(
        "pools:\n  lb: {{roles: [load-balancer]}}\n  heads: {{roles: [control-plane, etcd]}}\n  gpu: {{roles: [worker], count: {workers}, {more}}}"
    );
    let mut sim = Sim::new(1, sim::spec(&pools));
    for number in 0..workers {
        sim.machine(&format!("gpu-{number}"))
            .plug_in(number as u64, RAILS);
    }
    sim
}

fn tested_cluster(workers: usize) -> Sim {
    gpu_cluster(workers, "infiniband: {ports: 2, test: {}}")
}

pub(super) fn says(sim: &Sim, node: &str, words: &str) -> bool {
    let mut nodes = sim.status().nodes.into_iter();
    nodes.any(|it| it.name == node && it.reason.contains(words))
}

fn has_joined(sim: &Sim, node: &str) -> bool {
    sim.store
        .nodes
        .get(&name(node))
        .is_some_and(|it| it.running.is_some())
}

fn verdicts(sim: &Sim, node: &str) -> Vec<String> {
    let report = sim.planner.as_ref().unwrap().fabric_report(None, sim.now);
    let node = report.nodes.into_iter().find(|it| it.node == node).unwrap();
    node.ports.into_iter().map(|port| port.verdict).collect()
}

pub(super) fn test(sim: &mut Sim, node: &str, request: TestRequest) {
    let selection = Selection::Nodes([name(node)].into());
    sim.operate(|planner, _, now| planner.test_fabric(Some(&selection), request, now))
        .unwrap();
    assert!(!sim.is_ready(), "`wait` must wait for the test");
    sim.run_until(600, |sim| {
        sim.store.nodes[&name(node)].fabric.request.is_none()
    });
}

fn add_late_node(sim: &mut Sim, gbps: u32) {
    let machine = sim.world.add("gpu-9", "gpu");
    machine.plug_in(9, RAILS);
    machine.hardware.gbps[0] = gbps;
    machine.on = true;
}

#[test]
fn a_node_with_a_slow_port_is_held_across_a_restart_and_joins_once_it_is_mended() {
    let mut sim = tested_cluster(4);
    sim.machine("gpu-2").hardware.gbps[1] = 190;
    sim.boot_all();
    sim.run_until(60, |sim| says(sim, "gpu-0", "being tested"));
    sim.start_coordinator();
    sim.run_until(400, |sim| {
        ["gpu-0", "gpu-1", "gpu-3"]
            .iter()
            .all(|it| has_joined(sim, it))
    });
    sim.start_coordinator();
    sim.run_for(300);
    sim.expect(
        "gpu-2",
        Phase::Waiting,
        "mlx5_1/1 is slow (190 Gb/s, where 273 Gb/s is needed",
    );
    assert_eq!(verdicts(&sim, "gpu-2"), ["passed", "slow"]);
    assert_eq!(verdicts(&sim, "gpu-3"), ["passed", "passed"]);
    assert!(!has_joined(&sim, "gpu-2"));

    sim.machine("gpu-2").hardware.gbps[1] = 390;
    sim.run_until_ready();
    assert!(sim.status().problems.is_empty());
}

#[test]
fn a_held_node_is_not_let_in_for_lack_of_partners_but_only_by_an_operator() {
    let mut sim = tested_cluster(4);
    sim.machine("gpu-0").hardware.gbps[0] = 0;
    sim.boot_all();
    sim.run_until(400, |sim| says(sim, "gpu-0", "carries no RDMA traffic"));
    for node in ["gpu-1", "gpu-2", "gpu-3"] {
        sim.machine(node).hardware.has_work = true;
    }
    let sent = sim.machine("gpu-1").hardware.tests_sent;
    sim.run_for(600);
    assert!(!has_joined(&sim, "gpu-0"));
    assert_eq!(sim.machine("gpu-1").hardware.tests_sent, sent);

    sim.resume(&Selection::Nodes([name("gpu-0")].into()))
        .unwrap();
    sim.run_until_ready();
    assert_eq!(verdicts(&sim, "gpu-0"), ["no-traffic", "passed"]);
}

#[test]
fn a_dead_rail_is_blamed_on_the_fabric_and_is_no_fault_of_a_node() {
    let mut sim = tested_cluster(4);
    for number in 0..4 {
        sim.machine(&format!("gpu-{number}")).hardware.gbps[1] = 0;
    }
    sim.boot_all();
    sim.run_until(400, |sim| says(sim, "gpu-0", "the fault is the fabric's"));
    assert!(
        sim.status()
            .nodes
            .iter()
            .all(|it| it.hardware_faults.is_empty())
    );
}

#[test]
fn a_late_node_is_tested_against_idle_nodes_or_is_shown_as_untested() {
    let mut sim = tested_cluster(4);
    sim.boot_all();
    sim.run_until_ready();
    sim.machine("gpu-0").hardware.has_work = true;
    let sent = sim.machine("gpu-0").hardware.tests_sent;
    add_late_node(&mut sim, 100);
    sim.run_until(400, |sim| says(sim, "gpu-9", "mlx5_0/1 is slow"));
    assert_eq!(sim.machine("gpu-0").hardware.tests_sent, sent);

    let mut sim = tested_cluster(2);
    sim.boot_all();
    sim.run_until_ready();
    for node in ["gpu-0", "gpu-1"] {
        sim.machine(node).hardware.has_work = true;
    }
    add_late_node(&mut sim, 390);
    sim.run_until(400, |sim| {
        says(
            sim,
            "gpu-9",
            "untested, since no other node of its pool was idle",
        )
    });
    sim.expect("gpu-9", Phase::Ready, "untested");
    assert_eq!(verdicts(&sim, "gpu-9"), ["untested", "untested"]);
}

#[test]
fn an_old_agent_joins_untested() {
    let mut sim = tested_cluster(3);
    sim.machine("gpu-0").lacks = Some(capability::KEEPS_OUTPUT);
    sim.boot_all();
    sim.run_until_ready();
    sim.expect("gpu-0", Phase::Ready, "its agent is too old for the test");
    assert_eq!(verdicts(&sim, "gpu-1"), ["passed", "passed"]);
}

#[test]
fn a_node_that_has_work_is_tested_only_with_consent_and_a_test_clears_its_fault() {
    let mut sim = gpu_cluster(
        4,
        "infiniband: {ports: 2, test: {}}, health: {on-fault: taint}",
    );
    sim.boot_all();
    sim.run_until_ready();
    let machine = sim.machine("gpu-1");
    machine.hardware.has_work = true;
    machine.hardware.gbps[0] = 150;
    let sent = machine.hardware.tests_sent;
    test(&mut sim, "gpu-1", TestRequest::IfIdle);
    assert_eq!(sim.machine("gpu-1").hardware.tests_sent, sent);

    test(&mut sim, "gpu-1", TestRequest::DespiteWork);
    sim.run_for(20);
    sim.expect(
        "gpu-1",
        Phase::Ready,
        "since the node's work shares the link",
    );

    sim.machine("gpu-1").hardware.has_work = false;
    test(&mut sim, "gpu-1", TestRequest::IfIdle);
    sim.run_for(20);
    sim.expect("gpu-1", Phase::Waiting, "mlx5_0/1 is slow");
    assert_eq!(sim.store.nodes[&name("gpu-1")].marks.taints.len(), 1);

    sim.machine("gpu-1").hardware.gbps[0] = 390;
    test(&mut sim, "gpu-1", TestRequest::DespiteWork);
    sim.run_until_ready();
    assert!(sim.store.nodes[&name("gpu-1")].marks.taints.is_empty());
}

#[test]
fn one_discovery_labels_all_nodes_with_their_switches() {
    let mut map = String::from("Switch 9 \"S-0000000000000a00\"\n[1] \"S-0000000000000f00\"[1]\n");
    for (machine, leaf) in [(0, "a"), (1, "a"), (2, "b")] {
        for rail in 0..RAILS {
            map += &format!(
                "Ca 1 \"H-{machine:014x}{rail:02x}\"\n[1](0) \"S-0000000000000{leaf}0{rail}\"[1]\n"
            );
        }
    }
    let mut sim = gpu_cluster(
        3,
        "infiniband: {ports: 2}, topology-labels: {leaf: example.com/rack}",
    );
    sim.machine("gpu-1").hardware.fabric_map = map;
    sim.boot_all();
    sim.run_for(200);
    let labels = |node| {
        let labels = sim.store.nodes[&name(node)].marks.labels.iter();
        Vec::from_iter(labels.filter(|it| !it.contains("hardware")).cloned())
    };
    assert_eq!(
        labels("gpu-0"),
        [
            "example.com/rack=0000000000000a00",
            "muster/spine=0000000000000f00"
        ]
    );
    assert_eq!(labels("gpu-1"), labels("gpu-0"));
    assert_eq!(labels("gpu-2")[0], "example.com/rack=0000000000000b00");
}

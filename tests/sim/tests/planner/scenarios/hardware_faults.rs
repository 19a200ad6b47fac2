//! A node with a hardware fault is kept from work, as far as its pool's `health` says.

use muster_core::model::{HardwareCondition, Marks, Operation, TestRequest};
use muster_core::planner::{Notice, Selection};
use muster_proto::capability;
use muster_proto::v1::Phase;

use super::fabric::{gpu_cluster, says, test};
use super::{apply, name};
use crate::sim::Sim;

const XID: &str = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.";
const SICK: &str = "gpu-1";

fn formed(workers: usize, keys: &str) -> Sim {
    let mut sim = gpu_cluster(workers, keys);
    sim.boot_all();
    sim.run_until_ready();
    sim
}

fn with_health(workers: usize, health: &str) -> Sim {
    formed(
        workers,
        &format!("infiniband: {{ports: 2}}, health: {health}"),
    )
}

fn log_xid(sim: &mut Sim, node: &str) {
    sim.machine(node).hardware.kernel_log.push(XID.to_owned());
}

fn marks<'a>(sim: &'a Sim, node: &str) -> &'a Marks {
    &sim.store.nodes[&name(node)].marks
}

/// Whether the node is labelled, tainted and cordoned.
fn treatment(sim: &Sim, node: &str) -> [bool; 3] {
    [
        marks(sim, node).labels.contains("muster/hardware=degraded"),
        !marks(sim, node).taints.is_empty(),
        sim.world.cordoned().contains(&node),
    ]
}

fn resume(sim: &mut Sim, node: &str) {
    sim.resume(&Selection::Nodes([name(node)].into())).unwrap();
}

fn set_health(sim: &mut Sim, json: &str) {
    let health = serde_json::from_str(json).unwrap();
    apply(sim, |spec| {
        spec.pools.get_mut(&"gpu".parse().unwrap()).unwrap().health = health
    })
    .unwrap();
}

fn is_cleared(sim: &Sim) -> bool {
    sim.notices.contains(&Notice::FaultsCleared(name(SICK)))
}

#[test]
fn without_health_a_fault_is_only_reported_and_ends_with_the_boot() {
    let mut sim = formed(2, "infiniband: {ports: 2}");
    assert_eq!(marks(&sim, SICK).condition, None);
    log_xid(&mut sim, SICK);
    sim.run_for(60);
    sim.expect(SICK, Phase::Ready, "the GPU at 0000:3b:00.0 has had Xid 79");
    let verdict = sim.status().cluster.unwrap();
    assert!(verdict.phase() == Phase::Ready && verdict.reason.contains("0000:3b:00.0"));
    assert_eq!(treatment(&sim, SICK), [false; 3]);
    assert!(matches!(
        marks(&sim, SICK).condition,
        Some(HardwareCondition::Faulty { .. })
    ));

    sim.machine(SICK).cut_power();
    sim.boot_all();
    sim.run_for(90);
    assert!(sim.status().problems.is_empty());
    assert_eq!(marks(&sim, SICK).condition, None);
}

#[test]
fn each_setting_goes_only_so_far_and_lasts_through_restarts_until_a_resume() {
    for (on_fault, expected) in [
        ("label", [true, false, false]),
        ("taint", [true, true, false]),
        ("drain", [true, true, true]),
    ] {
        let mut sim = with_health(2, &format!("{{on-fault: {on_fault}}}"));
        log_xid(&mut sim, SICK);
        sim.run_for(60);
        assert_eq!(treatment(&sim, SICK), expected, "{on_fault}");
        assert_eq!(sim.machine(SICK).boots, 0);

        sim.start_coordinator();
        sim.machine(SICK).cut_power();
        sim.boot_all();
        sim.run_for(120);
        assert_eq!(treatment(&sim, SICK), expected, "{on_fault}");
        assert!(says(&sim, SICK, "Xid 79") && says(&sim, SICK, "muster node resume gpu-1"));

        log_xid(&mut sim, SICK);
        sim.run_for(10);
        resume(&mut sim, SICK);
        sim.start_coordinator();
        sim.run_for(90);
        assert_eq!(treatment(&sim, SICK), [false; 3], "{on_fault}");
        assert_eq!(
            marks(&sim, SICK).condition,
            Some(HardwareCondition::Healthy)
        );

        log_xid(&mut sim, SICK);
        sim.run_for(60);
        assert_eq!(treatment(&sim, SICK), expected, "{on_fault}");
    }
}

#[test]
fn a_fatal_xid_leads_through_drain_reboot_and_retest_whenever_the_coordinator_restarts() {
    for restart_after in (0..100).step_by(7) {
        let mut sim = formed(
            4,
            "infiniband: {ports: 2, test: {}}, health: {on-fault: reboot}",
        );
        let sent = sim.machine(SICK).hardware.tests_sent;
        log_xid(&mut sim, SICK);
        sim.run_for(restart_after);
        sim.start_coordinator();
        let has_rebooted = |sim: &Sim| sim.world.machines.iter().any(|it| it.boots > 0);
        sim.run_until(600, |sim| {
            assert!(is_cleared(sim) || !has_rebooted(sim) || sim.world.cordoned() == [SICK]);
            is_cleared(sim)
        });
        assert_eq!(sim.machine(SICK).boots, 1);
        assert!(sim.machine(SICK).hardware.tests_sent > sent);
        sim.run_for(40);
        assert!(sim.is_ready() && treatment(&sim, SICK) == [false; 3]);
    }
}

#[test]
fn muster_gives_up_after_two_reboots_whether_the_fault_stays_or_returns() {
    let mut sim = with_health(2, "{on-fault: reboot}");
    sim.machine(SICK).hardware.logged_at_boot = vec![XID.to_owned()];
    log_xid(&mut sim, SICK);
    sim.run_for(900);
    sim.expect(SICK, Phase::Waiting, "given up rebooting it");
    assert_eq!(
        (sim.machine(SICK).boots, treatment(&sim, SICK)),
        (2, [true; 3])
    );

    let mut sim = with_health(2, "{on-fault: reboot}");
    for _ in 0..3 {
        log_xid(&mut sim, SICK);
        sim.run_for(300);
    }
    sim.expect(SICK, Phase::Waiting, "given up rebooting it");
    assert_eq!(
        (sim.machine(SICK).boots, treatment(&sim, SICK)),
        (2, [true; 3])
    );
}

#[test]
fn a_machine_that_does_not_return_from_its_reboot_halts_no_rollout() {
    let mut sim = with_health(2, "{on-fault: reboot}");
    log_xid(&mut sim, SICK);
    sim.run_until(120, |sim| sim.world.machines.iter().any(|it| it.boots > 0));
    sim.machine(SICK).on = false;
    sim.run_for(700);
    assert!(sim.notices.contains(&Notice::RepairGivenUp(name(SICK))));
    assert_eq!(sim.store.nodes[&name(SICK)].turn, None);
}

#[test]
fn a_storm_stops_at_max_out_and_the_next_node_follows_when_one_is_resumed() {
    let mut sim = with_health(6, "{on-fault: drain, max-out: 2}");
    let all = Vec::from_iter((0..6).map(|number| format!("gpu-{number}")));
    all.iter().for_each(|node| log_xid(&mut sim, node));
    sim.run_for(60);
    sim.start_coordinator();
    sim.run_for(120);
    let out = |sim: &Sim| {
        Vec::from_iter(
            all.iter()
                .filter(|it| treatment(sim, it) != [false; 3])
                .cloned(),
        )
    };
    let first = out(&sim);
    assert_eq!(first.len(), 2);
    assert_eq!(
        all.iter()
            .filter(|it| says(&sim, it, "`health.max-out` is reached"))
            .count(),
        4
    );

    resume(&mut sim, &first[0]);
    sim.run_for(60);
    assert!(out(&sim).len() == 2 && !out(&sim).contains(&first[0]));
}

#[test]
fn a_drain_for_a_fault_forces_nothing_and_a_resume_calls_it_off() {
    let mut sim = with_health(2, "{on-fault: reboot}");
    sim.world.budget_on = Some(name(SICK));
    log_xid(&mut sim, SICK);
    sim.run_for(900);
    assert!(says(&sim, SICK, "disruption budget"));
    resume(&mut sim, SICK);
    sim.run_for(60);
    assert_eq!(
        (sim.machine(SICK).boots, treatment(&sim, SICK)),
        (0, [false; 3])
    );
}

#[test]
fn a_pools_check_holds_a_new_node_and_fails_a_retest() {
    let check = "{name: diag, command: [dcgmi, diag], before-join: true}";
    let mut sim = gpu_cluster(
        2,
        &format!("health: {{on-fault: reboot, checks: [{check}]}}"),
    );
    sim.machine(SICK).hardware.check_output = "226\nGPU 3: Fail\n".to_owned();
    sim.boot_all();
    sim.run_for(200);
    sim.expect(
        SICK,
        Phase::Waiting,
        "the check diag has ended with 226: GPU 3: Fail; it does not join",
    );
    sim.machine(SICK).hardware.check_output.clear();
    sim.run_until_ready();

    sim.machine(SICK).hardware.check_output = "205\nisolate\n".to_owned();
    sim.run_for(200);
    assert!(
        sim.is_ready(),
        "a check without `every` is not run on a node at work"
    );
    log_xid(&mut sim, SICK);
    sim.run_for(600);
    sim.expect(
        SICK,
        Phase::Waiting,
        "the check diag has ended with 205: isolate; muster has given up",
    );
}

#[test]
fn what_an_old_agent_cannot_watch_is_unknown_and_holds_nothing() {
    let mut sim = gpu_cluster(2, "infiniband: {ports: 2}, health: {on-fault: reboot}");
    sim.machine(SICK).lacks = Some(capability::KERNEL_LOG);
    sim.boot_all();
    sim.run_until_ready();
    sim.expect(SICK, Phase::Ready, "so those are unknown");
}

#[test]
fn a_node_that_comes_back_without_a_port_fails_its_retest() {
    let mut sim = with_health(2, "{on-fault: reboot}");
    log_xid(&mut sim, SICK);
    sim.machine(SICK).facts.rdma_ports.pop();
    sim.run_for(2000);
    assert!(!is_cleared(&sim) && says(&sim, SICK, "given up rebooting it"));
}

#[test]
fn a_slow_port_is_not_rebooted_again_until_a_partner_is_idle_for_its_retest() {
    let mut sim = formed(
        4,
        "infiniband: {ports: 2, test: {}}, health: {on-fault: reboot}",
    );
    sim.machine(SICK).hardware.gbps[0] = 150;
    test(&mut sim, SICK, TestRequest::IfIdle);
    for node in ["gpu-0", "gpu-2", "gpu-3"] {
        sim.machine(node).hardware.has_work = true;
    }
    sim.machine(SICK).hardware.gbps[0] = 390;
    sim.run_for(1000);
    assert_eq!(
        (sim.machine(SICK).boots, treatment(&sim, SICK)),
        (1, [true; 3])
    );
    sim.machine("gpu-0").hardware.has_work = false;
    sim.run_until(1200, is_cleared);
}

#[test]
fn a_max_out_that_is_lowered_holds_for_nodes_that_are_marked_already() {
    let mut sim = with_health(3, "{on-fault: label, max-out: 3}");
    for node in ["gpu-0", "gpu-1", "gpu-2"] {
        log_xid(&mut sim, node);
    }
    sim.run_for(60);
    set_health(&mut sim, r#"{"on-fault": "drain", "max-out": "1"}"#);
    sim.run_for(120);
    assert_eq!(sim.world.cordoned().len(), 1);
}

#[test]
fn a_reboot_is_called_off_when_the_spec_no_longer_allows_it() {
    for health in [r#"{"on-fault": "taint"}"#, "null"] {
        let mut sim = with_health(2, "{on-fault: reboot}");
        sim.world.budget_on = Some(name(SICK));
        log_xid(&mut sim, SICK);
        sim.run_for(60);
        set_health(&mut sim, health);
        sim.run_for(10);
        sim.world.budget_on = None;
        sim.run_for(120);
        assert_eq!(sim.machine(SICK).boots, 0, "{health}");
        assert_eq!(sim.world.cordoned(), [""; 0], "{health}");
    }
}

#[test]
fn a_drain_for_a_fault_that_is_blocked_holds_no_other_node_up() {
    let mut sim = with_health(2, "{on-fault: drain}");
    sim.world.budget_on = Some(name(SICK));
    log_xid(&mut sim, SICK);
    sim.run_for(60);
    let other = Selection::Nodes([name("gpu-0")].into());
    sim.request(Operation::Reboot, &other).unwrap();
    sim.run_for(200);
    assert_eq!(sim.machine("gpu-0").boots, 1);
}

#[test]
fn a_checks_last_failure_does_not_undo_a_resume() {
    let check = "{name: diag, command: [dcgmi, diag], every: 1h}";
    let mut sim = with_health(2, &format!("{{on-fault: taint, checks: [{check}]}}"));
    sim.machine(SICK).hardware.check_output = "226\nGPU 3: Fail\n".to_owned();
    sim.run_until(3700, |sim| treatment(sim, SICK)[1]);
    sim.machine(SICK).hardware.check_output.clear();
    resume(&mut sim, SICK);
    sim.run_for(60);
    assert_eq!(treatment(&sim, SICK), [false; 3]);
}

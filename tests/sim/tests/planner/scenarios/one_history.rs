//! The servers from before a restore or a recovery come back, and kills cut each of the two short.

use std::collections::BTreeSet;

use muster_core::model::NodeRecord;
use muster_core::planner::RestoreSource;
use muster_core::spec::DistroName;
use muster_proto::v1::Phase;

use super::restoring::{
    cut_power, expect_back, start_blank_servers, survivor, with_snapshot, write,
};
use super::{DISTROS, HEADS};
use crate::sim::Sim;

const LOST: [&str; 2] = ["heads-0", "heads-1"];
const PRESENT: [&str; 3] = ["heads-2", "heads-a", "heads-b"];
const VALUES: [&str; 3] = ["before", "after", "recovered"];

/// Two of three servers are off, and the third has been made the cluster with two new ones.
fn recovered(distro: DistroName) -> Sim {
    let (mut sim, _) = with_snapshot(distro);
    cut_power(&mut sim, &LOST);
    sim.run_for(40);
    sim.bring_back(&survivor("heads-2")).unwrap();
    start_blank_servers(&mut sim, &PRESENT[1..]);
    sim.run_until_ready();
    write(&mut sim, "recovered");
    sim
}

/// The two have a quorum of their own, for as long as nobody can tell them to stop.
fn bring_lost_servers_back_unheard(sim: &mut Sim) {
    for node in LOST {
        sim.machine(node).on = true;
    }
    set_cut_off(sim, &LOST, true);
    sim.run_for(20);
    assert_eq!(sim.world.serving_histories(), 2);
}

fn set_cut_off(sim: &mut Sim, nodes: &[&str], is_cut_off: bool) {
    for node in nodes {
        sim.machine(node).cut_off = is_cut_off;
    }
}

#[track_caller]
fn expect_stopped_for_good(sim: &mut Sim) {
    sim.run_for(30);
    expect_back(sim, &VALUES, &PRESENT);
    for node in LOST {
        sim.expect(node, Phase::Waiting, "take it out of any other");
        sim.machine(node).cut_power();
        sim.machine(node).on = true;
    }
    set_cut_off(sim, &LOST, true);
    sim.run_for(30);
    assert_eq!(sim.world.serving_histories(), 1);
}

#[test]
fn the_two_lost_servers_return_with_a_quorum_and_are_stopped_and_in_no_balancer() {
    for distro in DISTROS {
        let mut sim = recovered(distro);
        bring_lost_servers_back_unheard(&mut sim);
        set_cut_off(&mut sim, &LOST, false);
        expect_stopped_for_good(&mut sim);
    }
}

#[test]
fn a_new_store_that_hears_the_lost_servers_first_puts_them_in_no_balancer() {
    for distro in DISTROS {
        let mut sim = recovered(distro);
        bring_lost_servers_back_unheard(&mut sim);
        set_cut_off(&mut sim, &PRESENT, true);
        set_cut_off(&mut sim, &LOST, false);
        sim.lose_store();
        sim.run_for(90);
        assert_eq!(sim.world.read().values, VALUES, "{distro}");
        sim.expect("lb-0", Phase::Waiting, "a later restore or recovery");

        set_cut_off(&mut sim, &PRESENT, false);
        expect_stopped_for_good(&mut sim);
    }
}

#[test]
fn a_balancer_that_has_missed_the_recovery_drops_the_lost_servers_also_under_a_new_store() {
    let (mut sim, _) = with_snapshot(DistroName::Kubeadm);
    cut_power(&mut sim, &LOST);
    set_cut_off(&mut sim, &["lb-0"], true);
    sim.run_for(40);
    sim.bring_back(&survivor("heads-2")).unwrap();
    sim.run_for(60);
    sim.lose_store();
    set_cut_off(&mut sim, &["lb-0"], false);
    sim.run_for(30);
    assert_eq!(sim.world.backends.len(), 1);
}

#[test]
fn lost_servers_whose_names_have_passed_to_others_are_stopped_all_the_same() {
    for distro in DISTROS {
        let (mut sim, _) = with_snapshot(distro);
        cut_power(&mut sim, &LOST);
        sim.run_for(40);
        sim.bring_back(&survivor("heads-2")).unwrap();
        start_blank_servers(&mut sim, &LOST);
        sim.run_until_ready();
        write(&mut sim, "recovered");

        bring_lost_servers_back_unheard(&mut sim);
        set_cut_off(&mut sim, &LOST, false);
        sim.run_for(30);
        expect_back(&mut sim, &VALUES, &HEADS);
    }
}

#[derive(Clone, Copy, Debug)]
enum Kill {
    Coordinator,
    Agent,
    Power,
}

/// Kills at each step of each server's tasks, the first time that the step is seen. Between two
/// kills the task starts again, so that it is also run over whatever each of its steps leaves.
fn kill_at_every_step(sim: &mut Sim, source: &RestoreSource, kill: Kill) {
    sim.world.takes_single_steps = true;
    sim.bring_back(source).unwrap();
    let mut seen = BTreeSet::new();
    for _ in 0..20_000 {
        sim.step();
        if sim.is_ready() && !seen.is_empty() {
            assert!(
                seen.iter()
                    .any(|step: &String| step.contains("restore-etcd")),
                "{seen:?}"
            );
            return;
        }
        retry_failed_servers(sim);
        for index in 0..sim.world.machines.len() {
            let machine = &mut sim.world.machines[index];
            let Some(step) = machine.running_steps().find(|step| !seen.contains(step)) else {
                continue;
            };
            seen.insert(step);
            match kill {
                Kill::Coordinator => sim.start_coordinator(),
                Kill::Agent => machine.crash_agent(),
                Kill::Power => {
                    machine.cut_power();
                    machine.on = true;
                }
            }
        }
    }
    sim.run_until(0, Sim::is_ready);
}

/// A task that may run only once counts as failed when it is killed, and three of those stop a node.
fn retry_failed_servers(sim: &mut Sim) {
    let has_been_killed = |record: &NodeRecord| {
        let failure = record.failure.as_ref();
        failure.is_some_and(|failure| failure.detail == "the agent stopped")
    };
    let failed = sim
        .store
        .nodes
        .iter()
        .find(|(_, record)| has_been_killed(record));
    if let Some(name) = failed.map(|(name, _)| name.clone()) {
        sim.operate(|planner, _, now| planner.retry(&name, now))
            .unwrap();
    }
}

#[test]
fn a_restore_survives_a_kill_at_every_step() {
    for distro in DISTROS {
        for kill in [Kill::Coordinator, Kill::Agent, Kill::Power] {
            eprintln!("{distro}, {kill:?}");
            let (mut sim, snapshot) = with_snapshot(distro);
            kill_at_every_step(&mut sim, &snapshot, kill);
            expect_back(&mut sim, &["before"], &HEADS);
        }
    }
}

#[test]
fn a_recovery_survives_a_kill_at_every_step() {
    for distro in DISTROS {
        for kill in [Kill::Coordinator, Kill::Agent, Kill::Power] {
            eprintln!("{distro}, {kill:?}");
            let (mut sim, _) = with_snapshot(distro);
            cut_power(&mut sim, &LOST);
            sim.run_for(40);
            start_blank_servers(&mut sim, &PRESENT[1..]);
            kill_at_every_step(&mut sim, &survivor("heads-2"), kill);
            expect_back(&mut sim, &["before", "after"], &PRESENT);
        }
    }
}

#[test]
fn a_balancer_serves_again_after_a_recovery_that_reached_no_server_is_lost_with_the_store() {
    let (mut sim, _) = with_snapshot(DistroName::Kubeadm);
    cut_power(&mut sim, &LOST);
    sim.run_for(40);
    sim.bring_back(&survivor("heads-2")).unwrap();
    cut_power(&mut sim, &["heads-2"]);
    sim.run_for(40);
    sim.lose_store();
    for head in HEADS {
        sim.machine(head).on = true;
    }
    expect_back(&mut sim, &VALUES[..2], &HEADS);
}

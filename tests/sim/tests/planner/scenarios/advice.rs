//! What muster suggests in an outage, and the removals that an operator makes in one.

use muster_proto::Digest;
use muster_proto::v1::Phase;

use super::{HEADS, approve, disks, formed, name, remove_by_force};
use crate::sim::Sim;

fn voters(sim: &Sim) -> Vec<u64> {
    let members = sim
        .world
        .clusters
        .values()
        .flat_map(|cluster| &cluster.members);
    members.map(|member| member.id).collect()
}

/// All servers are off, and an operator has taken them for lost.
fn with_every_server_removed() -> Sim {
    let mut sim = formed();
    for head in HEADS {
        sim.machine(head).cut_power();
    }
    sim.run_for(60);
    for head in HEADS {
        assert!(
            remove_by_force(&mut sim, head)
                .unwrap()
                .contains("undoes this")
        );
    }
    sim
}

#[test]
fn a_lost_quorum_is_named_and_no_server_can_be_removed_to_mend_it() {
    let mut sim = formed();
    sim.run_for(30);
    let before = voters(&sim);
    sim.machine("heads-1").cut_power();
    sim.machine("heads-2").cut_power();
    sim.run_for(40);
    for node in ["lb-0", "heads-0", "workers-0"] {
        sim.expect(
            node,
            Phase::Waiting,
            "lost its quorum, and heads-1, heads-2 are not connected",
        );
    }
    assert!(
        remove_by_force(&mut sim, "heads-1")
            .unwrap_err()
            .contains("cannot restore a quorum")
    );
    sim.boot_all();
    sim.run_until_ready();
    assert_eq!(voters(&sim), before);
}

#[test]
fn whichever_machines_are_off_and_for_however_long_following_the_advice_costs_nothing() {
    let outages: [&[&str]; 5] = [
        &["workers-0"],
        &["lb-0"],
        &["heads-0"],
        &["heads-1", "heads-2"],
        &HEADS,
    ];
    for (outage, loses_store) in outages.iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut sim = formed();
        let before = (voters(&sim), disks(&sim));
        for machine in *outage {
            sim.machine(machine).cut_power();
        }
        if loses_store {
            sim.lose_store();
        }
        for seconds in [10, 40, 100, 900] {
            sim.run_for(seconds);
            sim.follow_advice();
        }
        sim.boot_all();
        sim.run_until_ready();
        assert_eq!((voters(&sim), disks(&sim)), before, "after {outage:?}");
    }
}

#[test]
fn a_removal_that_has_not_happened_shuts_the_machine_out_and_can_be_undone() {
    let mut sim = with_every_server_removed();
    sim.start_coordinator();
    sim.boot_all();
    sim.sent.clear();
    sim.run_for(60);
    sim.expect(
        "heads-1",
        Phase::Pending,
        "`muster node approve heads-1` undoes the removal",
    );
    assert!(sim.sent.iter().all(|(to, _)| !HEADS.contains(&to.as_str())));

    let before = voters(&sim);
    sim.follow_advice();
    sim.run_until_ready();
    assert_eq!((voters(&sim), sim.store.retired.len()), (before, 0));
}

#[test]
fn a_removed_server_that_has_come_back_is_not_taken_out_while_the_others_are_let_back_in() {
    let mut sim = with_every_server_removed();
    let before = voters(&sim);
    sim.boot_all();
    for head in HEADS {
        sim.run_for(120);
        approve(&mut sim, head).unwrap();
    }
    sim.run_until_ready();
    assert_eq!((voters(&sim), sim.store.retired.len()), (before, 0));
}

#[test]
fn a_removal_is_final_once_it_is_repeated_carried_out_or_restored_from_a_backup() {
    let mut sim = with_every_server_removed();
    assert!(
        remove_by_force(&mut sim, "heads-0")
            .unwrap()
            .contains("can no longer be undone")
    );
    assert!(approve(&mut sim, "heads-0").is_err());
    assert_eq!(
        (
            sim.store.retired.len(),
            sim.store.clone().lasting().retired.len()
        ),
        (1, 3)
    );

    let mut sim = formed();
    for machine in HEADS.into_iter().chain(["workers-0"]) {
        sim.machine(machine).cut_power();
    }
    sim.run_for(60);
    remove_by_force(&mut sim, "workers-0").unwrap();
    sim.expect("workers-0", Phase::Removing, "can still undo it");
    for head in HEADS {
        sim.machine(head).on = true;
    }
    sim.run_for(60);
    assert_eq!(
        (sim.store.retired.len(), sim.store.cluster.evictions.len()),
        (1, 0)
    );
}

#[test]
fn an_old_removal_does_not_land_on_a_server_that_enrols_anew_with_the_clusters_data() {
    for seed in 0..8 {
        let mut sim = with_every_server_removed();
        (sim.rng, sim.lag) = (fastrand::Rng::with_seed(seed), 0.4);
        let before = voters(&sim);
        for head in HEADS {
            let machine = sim.machine(head);
            machine.key = Digest::of(format!("a new key for {head}"));
            machine.certified = false;
        }
        sim.boot_all();
        sim.run_until_ready();
        assert_eq!(voters(&sim), before);
    }
}

#[test]
fn after_etcd_is_restored_by_hand_on_one_server_blank_ones_join_it() {
    let mut sim = with_every_server_removed();
    let data = sim.machine("heads-0").disk.clone();
    sim.machine("heads-0").rebuild();
    sim.run_for(30);
    sim.machine("heads-0").disk = data;
    for cluster in sim.world.clusters.values_mut() {
        cluster
            .members
            .retain(|member| member.name == name("heads-0"));
    }
    sim.run_for(10);
    sim.machine("heads-1").rebuild();
    sim.machine("heads-2").rebuild();
    sim.run_until_ready();
    assert_eq!(voters(&sim).len(), 3);
}

#[test]
fn a_removal_or_reset_that_is_still_draining_can_be_called_off() {
    let mut sim = formed();
    let before = disks(&sim);
    for (node, resets) in [
        ("workers-0", false),
        ("heads-1", false),
        ("workers-1", true),
    ] {
        sim.world.budget_on = Some(name(node));
        sim.operate(|planner, _, now| {
            let random = &mut |bytes: &mut [u8]| bytes.fill(node.as_bytes()[6]);
            if resets {
                planner.reset(&name(node), true, now, random)
            } else {
                planner.remove(&name(node), None, true, now, random)
            }
        })
        .unwrap();
        sim.run_for(20);
        assert_eq!(sim.world.cordoned(), [node]);
        assert!(approve(&mut sim, node).unwrap().contains("is called off"));
        sim.run_until_ready();
        assert_eq!(sim.world.cordoned(), [""; 0]);
    }
    assert_eq!(disks(&sim), before);
}

#[test]
fn a_node_that_reboots_on_musters_word_is_no_problem_until_that_has_taken_too_long() {
    let mut sim = formed();
    sim.machine("workers-0").announce_reboot();
    sim.run_for(2);
    sim.machine("workers-0").cut_power();
    sim.run_for(300);
    sim.expect("workers-0", Phase::Applying, "rebooting for");
    assert_eq!(sim.status().problems, []);
    sim.run_for(700);
    sim.expect(
        "workers-0",
        Phase::Waiting,
        "not been connected for over 15 minutes",
    );
}

//! When snapshots are taken, and what waits for them.

use muster_core::model::SnapshotOccasion::{self, MemberRemoval, Request, Schedule, Upgrade};
use muster_core::planner::Notice;
use muster_core::spec::{DistroName, Snapshots};
use muster_proto::capability;
use muster_proto::v1::{Phase, SnapshotStatus};

use super::{
    DISTROS, HEADS, apply, formed, max_pods, name, remove_by_force, restarted, roll_out, version,
};
use crate::sim::{self, Sim};

/// A cluster that has had its first snapshot.
fn with_schedule(distro: DistroName, every: &str) -> Sim {
    let mut spec = sim::standard_spec_for(distro, 3, 1);
    spec.snapshots = Some(Snapshots {
        every: every.parse().unwrap(),
        ..Snapshots::default()
    });
    let mut sim = Sim::formed(spec);
    sim.run_until(90, |sim| sim.archive.snapshots.len() == 1);
    sim.run_for(2);
    sim
}

fn occasions(sim: &Sim) -> Vec<SnapshotOccasion> {
    let snapshots = sim.archive.snapshots.iter();
    snapshots.map(|snapshot| snapshot.occasion).collect()
}

fn shown(sim: &Sim) -> SnapshotStatus {
    sim.status().cluster.unwrap().snapshots.unwrap()
}

fn break_snapshots(sim: &mut Sim, word: Option<&'static str>) {
    for head in HEADS {
        sim.machine(head).broken = word;
    }
}

fn voters(sim: &Sim) -> usize {
    sim.world.clusters.values().next().unwrap().members.len()
}

fn files_left_behind(sim: &Sim) -> Vec<&String> {
    let paths = sim.world.machines.iter().flat_map(|it| it.disk.keys());
    paths.filter(|path| path.contains("snapshot")).collect()
}

#[test]
fn the_members_take_turns_on_the_schedule_which_outlasts_the_coordinator_and_its_store() {
    for distro in DISTROS {
        let mut sim = with_schedule(distro, "3m");
        sim.run_for(370);
        let servers = Vec::from_iter(sim.archive.snapshots.iter().map(|it| it.node.as_str()));
        assert_eq!(servers, HEADS, "{distro}");
        assert_eq!(files_left_behind(&sim), [""; 0]);

        sim.lose_store();
        sim.run_for(150);
        let last = &sim.archive.snapshots[2];
        let status = shown(&sim);
        assert_eq!(
            (status.count, &status.last, status.last_ms),
            (3, &last.name, last.taken.0)
        );
        sim.run_for(30);
        assert_eq!(occasions(&sim), [Schedule; 4]);
    }
}

#[test]
fn a_clock_that_is_set_back_costs_one_snapshot_and_no_more() {
    let mut sim = with_schedule(DistroName::Kubeadm, "6h");
    sim.skew = -86_400_000;
    sim.start_coordinator();
    sim.run_for(200);
    assert_eq!(occasions(&sim), [Schedule; 2]);
}

#[test]
fn without_a_schedule_there_is_none_until_one_is_asked_for_and_each_request_gets_its_own() {
    let mut unfounded = Sim::new(0, sim::standard_spec(3, 1));
    let declined = unfounded.request_snapshot().unwrap_err().to_string();
    assert!(declined.contains("there is no cluster"), "{declined}");

    let mut sim = formed();
    sim.run_for(120);
    assert_eq!(shown(&sim), SnapshotStatus::default());
    let other = sim.request_snapshot().unwrap();
    let snapshot = sim.save_snapshot().unwrap();
    sim.run_for(20);
    assert!(sim.snapshot_answers[&other].is_ok());
    assert_eq!(occasions(&sim), [Request; 2]);
    assert_eq!(snapshot.servers, HEADS.map(name).into());
    assert_eq!(snapshot.files.len(), 9);
}

#[test]
fn only_the_server_that_was_asked_may_upload_and_only_while_it_has_the_job() {
    let mut sim = formed();
    sim.request_snapshot().unwrap();
    let (server, assignment) = sim.sent.last().unwrap().clone();
    let ticket = &assignment.tasks[0].id;
    let is_expected = |sim: &Sim, node: &str, ticket: &str| {
        let planner = sim.planner.as_ref().unwrap();
        planner.expected_snapshot(&name(node), ticket).is_some()
    };
    assert!(is_expected(&sim, server.as_str(), ticket));
    assert!(
        !is_expected(&sim, "workers-0", ticket) && !is_expected(&sim, server.as_str(), "other")
    );
    sim.run_for(20);
    assert!(!is_expected(&sim, server.as_str(), ticket));
}

#[test]
fn a_snapshot_is_tried_again_on_another_member_and_a_request_fails_after_three_tries() {
    let mut sim = formed();
    sim.machine("heads-0").broken = Some("save-etcd");
    assert_eq!(sim.save_snapshot().unwrap().node, name("heads-1"));

    let interrupted = sim.request_snapshot().unwrap();
    sim.run_until(10, |sim| {
        sim.world
            .machines
            .iter()
            .any(|it| it.is_running("command:save-etcd"))
    });
    sim.machine("heads-2").cut_off = true;
    sim.run_for(70);
    assert!(sim.snapshot_answers[&interrupted].is_ok());
    assert_eq!((shown(&sim).count, shown(&sim).failure.as_str()), (2, ""));

    break_snapshots(&mut sim, Some("save-etcd"));
    let declined = sim.save_snapshot().unwrap_err().to_string();
    assert!(declined.contains("it is broken"), "{declined}");
    assert!(shown(&sim).failure.contains("it is broken"));
    assert_eq!(files_left_behind(&sim), [""; 0]);
}

#[test]
fn an_upgrade_waits_for_one_snapshot_and_another_change_for_none() {
    let mut sim = with_schedule(DistroName::Kubeadm, "6h");
    break_snapshots(&mut sim, Some("save-etcd"));
    roll_out(&mut sim, max_pods(42));
    sim.run_until_ready();
    sim.world.restarted.clear();

    roll_out(&mut sim, version("v1.35.1"));
    sim.run_for(120);
    sim.expect("heads-0", Phase::Ready, "the upgrade waits for a snapshot");
    assert_eq!((restarted(&sim), sim.world.cordoned()), (vec![], vec![]));

    break_snapshots(&mut sim, None);
    sim.run_until_ready();
    assert_eq!(occasions(&sim), [Schedule, Upgrade]);
    assert_eq!(sim.archive.snapshots[1].version.to_string(), "v1.34.3");
    assert_eq!(restarted(&sim).len(), 4);

    // The way out that the reason names.
    break_snapshots(&mut sim, Some("save-etcd"));
    roll_out(&mut sim, version("v1.36.0"));
    sim.run_for(60);
    assert_eq!(restarted(&sim).len(), 4);
    roll_out(&mut sim, |spec| spec.snapshots = None);
    sim.run_until_ready();
    assert_eq!(restarted(&sim).len(), 8);
}

#[test]
fn a_member_leaves_etcd_only_after_a_snapshot_whether_it_is_alive_or_dead() {
    for distro in DISTROS {
        for is_dead in [false, true] {
            let mut sim = with_schedule(distro, "6h");
            if is_dead {
                sim.machine("heads-2").cut_power();
                sim.run_for(90);
            }
            sim.world.removed.push(name("heads-2"));
            remove_by_force(&mut sim, "heads-2").unwrap();
            sim.run_until(120, |sim| voters(sim) == 2);
            assert_eq!(occasions(&sim), [Schedule, MemberRemoval], "{distro}");
            assert!(sim.archive.snapshots[1].servers.contains(&name("heads-2")));
            sim.run_for(60);
            assert_eq!(sim.archive.snapshots.len(), 2);
        }
    }
}

#[test]
fn a_dead_member_is_removed_without_a_snapshot_once_three_have_failed() {
    let mut sim = with_schedule(DistroName::Kubeadm, "6h");
    break_snapshots(&mut sim, Some("save-etcd"));
    sim.machine("heads-2").cut_power();
    sim.run_for(90);
    remove_by_force(&mut sim, "heads-2").unwrap();
    sim.run_for(15);
    sim.expect("heads-2", Phase::Removing, "it is broken");
    assert_eq!(voters(&sim), 3);
    sim.run_until(60, |sim| voters(sim) == 2);
    assert!(
        sim.notices
            .contains(&Notice::SnapshotSkipped(name("heads-2")))
    );
}

#[test]
fn servers_whose_agents_cannot_upload_get_all_else_and_the_status_says_why_there_is_no_snapshot() {
    let mut sim = Sim::new(0, sim::standard_spec(3, 1));
    for machine in &mut sim.world.machines {
        machine.lacks = Some(capability::UPLOAD);
    }
    apply(&mut sim, |spec| spec.snapshots = Some(Snapshots::default())).unwrap();
    sim.boot_all();
    sim.run_for(120);
    roll_out(&mut sim, max_pods(42));
    sim.run_until_ready();
    assert!(shown(&sim).failure.contains("need a newer muster-agent"));
    assert_eq!(occasions(&sim), []);

    sim.machine("heads-1").lacks = None;
    sim.machine("heads-1").crash_agent();
    sim.run_for(60);
    assert_eq!((shown(&sim).count, shown(&sim).failure.as_str()), (1, ""));
}

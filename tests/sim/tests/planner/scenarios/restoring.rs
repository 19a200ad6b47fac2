//! `cluster restore` and `cluster recover`, for each distro.

use muster_core::model::Snapshot;
use muster_core::planner::RestoreSource;
use muster_core::spec::{DistroName, Snapshots};
use muster_proto::v1::Phase;

use super::{DISTROS, HEADS, apply, disks, name, version};
use crate::sim::{self, Machine, Sim};

const NEW_HEADS: [&str; 3] = ["heads-a", "heads-b", "heads-c"];

/// A cluster that has taken one write before its snapshot, and one after.
pub(super) fn with_snapshot(distro: DistroName) -> (Sim, RestoreSource) {
    let mut sim = Sim::formed(sim::standard_spec_for(distro, 3, 1));
    write(&mut sim, "before");
    let snapshot = sim.save_snapshot().unwrap();
    write(&mut sim, "after");
    (sim, RestoreSource::Snapshot(Box::new(snapshot)))
}

pub(super) fn write(sim: &mut Sim, value: &str) {
    sim.world.write(value);
    sim.run_for(1);
}

pub(super) fn survivor(node: &str) -> RestoreSource {
    RestoreSource::Survivor(name(node))
}

pub(super) fn cut_power(sim: &mut Sim, nodes: &[&str]) {
    for node in nodes {
        sim.machine(node).cut_power();
    }
}

pub(super) fn start_blank_servers(sim: &mut Sim, nodes: &[&str]) {
    for node in nodes {
        sim.world.add(node, "heads").on = true;
    }
}

/// The cluster is ready with these values and these servers, and there is no other.
#[track_caller]
pub(super) fn expect_back(sim: &mut Sim, values: &[&str], servers: &[&str]) {
    sim.run_until_ready();
    let distro = sim.spec.kubernetes.distro;
    assert_eq!(sim.world.read().values, values, "{distro}");
    assert_eq!(sim.world.serving_histories(), 1, "{distro}");
    let backends = Vec::from_iter(sim.world.backends.keys().map(|it| it.as_str()));
    assert_eq!(backends, servers, "{distro}");
    for node in sim.status().nodes {
        let needs_restart = node.reason.contains("its running Kubernetes is held");
        assert!(!needs_restart, "{distro}: {}", node.name);
    }
}

fn has_data_set_aside(machine: &Machine) -> bool {
    let mut paths = machine.disk.keys();
    paths.any(|path| path.starts_with("/var/lib/muster-set-aside/") && path.contains("etcd"))
}

#[test]
fn a_restore_onto_the_same_servers_keeps_their_data_aside_and_leaves_the_workers_alone() {
    for distro in DISTROS {
        let (mut sim, snapshot) = with_snapshot(distro);
        let revision = sim.world.read().revision;
        let told = sim.bring_back(&snapshot).unwrap();
        assert!(
            told.contains("is lost") && told.contains("heads-0, heads-1, heads-2"),
            "{told}"
        );
        sim.run_until(300, |sim| sim.world.serving_histories() == 0);
        sim.run_until(300, |sim| sim.world.serving_histories() == 1);
        expect_back(&mut sim, &["before"], &HEADS);

        assert!(sim.world.read().revision > revision + 1_000_000, "{distro}");
        assert!(
            HEADS
                .iter()
                .all(|head| has_data_set_aside(sim.machine(head))),
            "{distro}"
        );
        assert!(!has_data_set_aside(sim.machine("workers-0")));
        // The service of RKE2 or k3s is restarted for new watches, which leaves its pods running.
        let reconnected = (distro != DistroName::Kubeadm).then(|| name("workers-0"));
        assert_eq!(sim.world.restarted, Vec::from_iter(reconnected));
    }
}

#[test]
fn a_restore_onto_blank_servers_of_other_names_needs_no_store_and_is_followed_by_a_snapshot() {
    for distro in DISTROS {
        let (mut sim, snapshot) = with_snapshot(distro);
        cut_power(&mut sim, &HEADS);
        sim.spec.snapshots = Some(Snapshots::default());
        sim.lose_store_before_restore();
        start_blank_servers(&mut sim, &NEW_HEADS);
        sim.run_for(60);
        assert_eq!(sim.world.clusters.len(), 1, "a cluster was founded");

        sim.bring_back(&snapshot).unwrap();
        expect_back(&mut sim, &["before"], &NEW_HEADS);
        sim.run_until(90, |sim| sim.archive.snapshots.len() == 2);
        assert!(sim.archive.snapshots[1].epoch > sim.archive.snapshots[0].epoch);
        let restored = sim.world.clusters.values().last().unwrap();
        let nodes = Vec::from_iter(restored.nodes.keys().map(|it| it.as_str()));
        assert_eq!(
            nodes,
            ["heads-a", "heads-b", "heads-c", "workers-0"],
            "{distro}"
        );
    }
}

#[test]
fn a_restore_onto_blank_servers_of_the_same_names_brings_back_a_worker_that_the_snapshot_lacks() {
    for distro in DISTROS {
        let (mut sim, snapshot) = with_snapshot(distro);
        apply(&mut sim, |spec| super::workers(spec).count = 2).unwrap();
        sim.world.add("workers-1", "workers").on = true;
        // This one has another node password than the snapshot knows.
        sim.machine("workers-0").rebuild();
        sim.run_for(40);
        sim.run_until_ready();
        for head in HEADS {
            sim.machine(head).rebuild();
        }
        sim.run_for(40);
        sim.bring_back(&snapshot).unwrap();
        expect_back(&mut sim, &["before"], &HEADS);
        assert!(!has_data_set_aside(sim.machine("workers-1")));
    }
}

#[test]
fn a_recovery_from_one_of_three_loses_no_write_and_replacements_join() {
    for distro in DISTROS {
        let (mut sim, _) = with_snapshot(distro);
        cut_power(&mut sim, &HEADS[..2]);
        start_blank_servers(&mut sim, &NEW_HEADS[..2]);
        sim.run_for(60);
        sim.expect(
            "heads-2",
            Phase::Waiting,
            "`muster cluster recover --from heads-2`",
        );
        sim.bring_back(&survivor("heads-2")).unwrap();
        expect_back(
            &mut sim,
            &["before", "after"],
            &["heads-2", "heads-a", "heads-b"],
        );
        assert!(has_data_set_aside(sim.machine("heads-2")), "{distro}");
    }
}

#[test]
fn the_status_names_the_survivor_with_the_newest_data_and_a_recovery_from_another_warns() {
    for distro in DISTROS {
        let mut sim = Sim::formed(sim::standard_spec_for(distro, 5, 1));
        cut_power(&mut sim, &["heads-0"]);
        write(&mut sim, "missed by heads-0");
        cut_power(&mut sim, &["heads-1", "heads-2", "heads-3"]);
        sim.machine("heads-0").on = true;
        sim.run_for(90);
        sim.expect("heads-0", Phase::Waiting, "heads-4 has the newest data");

        let told = sim.bring_back(&survivor("heads-0")).unwrap();
        assert!(told.contains("heads-4 has newer data"), "{told}");
        // The operator thinks better of it, before that data has been set aside.
        sim.run_until(60, |sim| {
            sim.world
                .machines
                .iter()
                .any(Machine::is_marked_as_superseded)
        });
        sim.bring_back(&survivor("heads-4")).unwrap();
        for lost in ["heads-1", "heads-2", "heads-3"] {
            sim.machine(lost).rebuild();
        }
        let all = ["heads-0", "heads-1", "heads-2", "heads-3", "heads-4"];
        expect_back(&mut sim, &["missed by heads-0"], &all);
    }
}

#[test]
fn a_second_restore_takes_over_when_the_first_ones_server_dies_and_that_is_stopped_on_its_return() {
    for distro in DISTROS {
        let (mut sim, snapshot) = with_snapshot(distro);
        cut_power(&mut sim, &HEADS);
        sim.run_for(40);
        sim.bring_back(&snapshot).unwrap();
        start_blank_servers(&mut sim, &["heads-first"]);
        sim.run_until(120, |sim| sim.world.serving_histories() == 1);
        cut_power(&mut sim, &["heads-first"]);
        start_blank_servers(&mut sim, &NEW_HEADS[..2]);
        sim.run_for(120);
        start_blank_servers(&mut sim, &NEW_HEADS[2..]);
        sim.expect(
            "heads-a",
            Phase::Waiting,
            "being brought back on heads-first",
        );
        assert_eq!(sim.world.serving_histories(), 0);

        sim.bring_back(&snapshot).unwrap();
        expect_back(&mut sim, &["before"], &NEW_HEADS);
        write(&mut sim, "second");
        sim.machine("heads-first").on = true;
        sim.run_for(60);
        expect_back(&mut sim, &["before", "second"], &NEW_HEADS);
    }
}

#[test]
fn what_is_refused_touches_nothing() {
    let (mut sim, source) = with_snapshot(DistroName::Kubeadm);
    let RestoreSource::Snapshot(good) = &source else {
        unreachable!()
    };
    let changed = |change: &dyn Fn(&mut Snapshot)| {
        let mut snapshot = good.clone();
        change(&mut snapshot);
        RestoreSource::Snapshot(snapshot)
    };
    let mut namesake = Sim::new(7, sim.spec.clone());
    namesake.boot_all();
    namesake.run_until_ready();
    let of_namesake = RestoreSource::Snapshot(Box::new(namesake.save_snapshot().unwrap()));
    let made_by = |release: &str| changed(&|it| it.version = release.parse().unwrap());

    sim.run_for(10);
    let before = (disks(&sim), sim.store.clone());
    for (source, why) in [
        (of_namesake.clone(), "is of another cluster"),
        (
            changed(&|it| it.distro = DistroName::K3s),
            "is of the k3s cluster",
        ),
        (changed(&|it| it.foundation = it.ca.id), "other CIDRs"),
        (made_by("v1.35.0"), "cannot use it"),
        (made_by("v1.32.0"), "cannot use it"),
        (survivor("heads-0"), "has a quorum"),
        (survivor("workers-0"), "runs no etcd"),
        (survivor("heads-9"), "there is no node"),
    ] {
        let declined = sim.bring_back(&source).unwrap_err().to_string();
        assert!(declined.contains(why), "{declined}");
    }
    let unconfirmed =
        sim.operate(|planner, _, now| planner.restore_cluster(&source, good.ca.id, now));
    assert!(unconfirmed.is_err());
    sim.run_for(30);
    assert_eq!((disks(&sim), sim.store.clone()), before);

    // A new store knows no cluster, and the worker's disk does.
    cut_power(&mut sim, &HEADS);
    sim.lose_store_before_restore();
    let declined = sim.bring_back(&of_namesake).unwrap_err().to_string();
    assert!(declined.contains("is of another cluster"), "{declined}");
}

#[test]
fn the_snapshot_from_before_an_upgrade_is_restored_under_the_new_version() {
    let (mut sim, snapshot) = with_snapshot(DistroName::Kubeadm);
    super::roll_out(&mut sim, version("v1.35.1"));
    sim.run_until(300, |sim| sim.world.restarted.len() == 2);
    let told = sim.bring_back(&snapshot).unwrap();
    assert!(told.contains("is called off"), "{told}");
    sim.run_until(300, |sim| sim.world.serving_histories() == 0);
    expect_back(&mut sim, &["before"], &HEADS);
    sim.expect(
        "workers-0",
        Phase::Ready,
        "`muster apply --yes` rolls it out",
    );
    assert_eq!(sim.world.cordoned(), [""; 0]);
}

#[test]
fn another_server_restores_if_the_chosen_one_is_lost_before_it_has_begun() {
    let (mut sim, snapshot) = with_snapshot(DistroName::Kubeadm);
    sim.machine("heads-0").rebuild();
    sim.bring_back(&snapshot).unwrap();
    sim.run_until(300, |sim| sim.world.serving_histories() == 0);
    expect_back(&mut sim, &["before"], &HEADS);
}

#[test]
fn a_new_store_refuses_a_snapshot_of_other_passwords_or_encryption_and_takes_a_corrected_spec() {
    let (mut sim, source) = with_snapshot(DistroName::K3s);
    let RestoreSource::Snapshot(good) = &source else {
        panic!("it is a snapshot");
    };
    cut_power(&mut sim, &HEADS);
    let right_spec = sim.spec.clone();
    sim.spec.kubernetes.pod_cidrs = vec!["10.99.0.0/16".parse().unwrap()];
    sim.lose_store_before_restore();
    sim.run_for(30);
    let declined = sim.bring_back(&source).unwrap_err().to_string();
    assert!(declined.contains("other CIDRs"), "{declined}");
    apply(&mut sim, |spec| *spec = right_spec).unwrap();

    for (file, why) in [
        ("token", "another server token"),
        ("agent-token.sha256", "another token for workers"),
        (Snapshot::ENCRYPTION_FILE, "has encrypted Secrets"),
    ] {
        let mut other = good.clone();
        other
            .files
            .insert(file.to_owned(), good.files[Snapshot::ETCD_FILE]);
        let declined = sim.bring_back(&RestoreSource::Snapshot(other)).unwrap_err();
        assert!(declined.to_string().contains(why), "{declined}");
    }
    sim.bring_back(&source).unwrap();
}

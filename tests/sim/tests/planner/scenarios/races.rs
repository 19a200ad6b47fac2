//! Two things that are each harmless, and that happen at the same moment.

use std::collections::BTreeMap;

use muster_core::model::{Intent, Seen};
use muster_core::spec::DistroName;
use muster_proto::v1::{Assignment, Phase};

use super::{apply, max_pods, name, roll_out, version};
use crate::sim::{self, Sim};

#[test]
fn a_founding_that_outlasts_an_upgrade_starts_the_new_version() {
    let mut sim = Sim::new(1, sim::standard_spec_for(DistroName::Rke2, 1, 1));
    sim.boot_all();
    sim.run_until(60, |sim| {
        sim.store.nodes.values().any(|node| node.task.is_some())
    });
    sim.machine("heads-0").cut_power();
    apply(&mut sim, version(sim::versions(DistroName::Rke2)[1])).unwrap();
    sim.run_for(40);
    sim.boot_all();
    sim.run_until_ready();
    assert!(sim.status().nodes.iter().all(|node| node.reason.is_empty()));
}

#[test]
fn a_node_is_not_drained_while_it_is_being_uncordoned() {
    let mut sim = Sim::formed(sim::standard_spec(1, 0));
    sim.world.budget_on = Some(name("heads-0"));
    roll_out(&mut sim, max_pods(42));
    sim.run_for(30);
    apply(&mut sim, max_pods(43)).unwrap();
    sim.run_until(30, |sim| {
        let job = sim.store.cluster.chore.as_ref();
        job.is_some_and(|job| matches!(job.task.intent, Intent::Uncordon(_)))
    });
    sim.world.budget_on = None;
    sim.operate(|planner, _, _| planner.allow_disruption());
    sim.run_until_ready();

    let has_step = |assignment: &Assignment, name: &str| {
        assignment
            .tasks
            .iter()
            .flat_map(|task| &task.steps)
            .any(|step| step.name == name)
    };
    let mut uncordoning = sim
        .sent
        .iter()
        .filter(|(_, sent)| has_step(sent, "command:uncordon"));
    assert!(uncordoning.clone().count() >= 2);
    assert!(!uncordoning.any(|(_, sent)| has_step(sent, "wait:drain")));
    assert_eq!(sim.world.cordoned(), [""; 0]);
}

#[test]
fn a_server_whose_service_goes_on_joining_is_not_taken_for_blank_by_a_new_store() {
    for distro in [DistroName::Rke2, DistroName::K3s] {
        let mut sim = Sim::new(1, sim::standard_spec_for(distro, 3, 0));
        sim.boot_all();
        let joining = |sim: &Sim| {
            let mut machines = sim.world.machines.iter();
            let has_stage =
                |disk: &BTreeMap<_, String>| disk.values().any(|content| content == "joining\n");
            machines
                .find(|it| has_stage(&it.disk))
                .map(|it| it.name.clone())
        };
        sim.run_until(300, |sim| joining(sim).is_some());
        let server = joining(&sim).unwrap();
        sim.lose_store();
        for _ in 0..240 {
            sim.step();
            let record = sim.store.nodes.get(&server);
            assert!(record.is_none_or(|record| record.seen != Seen::Outside));
            assert!(sim.store.cluster.evictions.is_empty());
        }
        sim.run_until_ready();
    }
}

#[test]
fn a_kubelet_that_a_resumed_join_leaves_running_still_gets_the_upgrade() {
    let new = sim::versions(DistroName::Kubeadm)[1];
    let mut sim = Sim::new(1, sim::standard_spec(3, 0));
    sim.boot_all();
    let joining = |sim: &Sim| {
        let mut servers = sim.store.nodes.iter();
        let joiner = servers.find(|(name, record)| {
            let intent = record.task.as_ref().map(|task| &task.intent);
            let mut machines = sim.world.machines.iter();
            let has_kubelet =
                machines.any(|it| it.name == **name && !it.kubelet.version.is_empty());
            matches!(intent, Some(Intent::Join { .. })) && has_kubelet
        });
        joiner.map(|(name, _)| name.to_string())
    };
    sim.run_until(300, |sim| joining(sim).is_some());
    let server = joining(&sim).unwrap();
    sim.run_for(3);
    sim.machine(&server).cut_power();
    roll_out(&mut sim, version(new));
    sim.run_for(20);
    sim.boot_all();
    sim.run_for(600);
    sim.expect(&server, Phase::Ready, "is held");
    roll_out(&mut sim, |_| {});
    sim.run_until_ready();
    assert_eq!(sim.machine(&server).kubelet.version, new);
}

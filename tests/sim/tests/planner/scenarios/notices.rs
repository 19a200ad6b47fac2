//! What the audit trail is told of drains, and of Nodes that go.

use muster_core::planner::Notice;

use super::*;

#[test]
fn a_drain_has_a_notice_when_it_begins_and_another_however_it_ends() {
    let worker = || name("workers-0");
    let mut sim = Sim::formed(sim::standard_spec(1, 1));
    sim.notices.clear();
    sim.world.budget_on = Some(worker());
    roll_out(&mut sim, |spec| {
        let settings = json!({"maxPods": 50});
        workers(spec)
            .config
            .insert("KubeletConfiguration".into(), settings);
    });
    sim.run_for(30);
    apply(&mut sim, |spec| workers(spec).rollout.paused = true).unwrap();
    sim.run_until_ready();
    let called_off = [
        Notice::DrainBegun,
        Notice::DrainCalledOff,
        Notice::Uncordoned,
    ];
    assert_eq!(sim.notices, called_off.map(|notice| notice(worker())));

    sim.notices.clear();
    sim.world.budget_on = None;
    roll_out(&mut sim, |spec| workers(spec).rollout.paused = false);
    sim.run_until_ready();
    let finished = [
        Notice::DrainBegun,
        Notice::Drained,
        Notice::RestartBegun,
        Notice::Uncordoned,
    ];
    assert_eq!(sim.notices, finished.map(|notice| notice(worker())));
}

#[test]
fn a_node_that_someone_else_deletes_has_one_notice() {
    let worker = name("workers-0");
    let mut sim = Sim::formed(sim::standard_spec(1, 1));
    sim.machine("workers-0").cut_power();
    sim.notices.clear();
    for cluster in sim.world.clusters.values_mut() {
        cluster.nodes.remove(&worker);
    }
    sim.run_for(40);
    assert_eq!(sim.notices, [Notice::NodeDeleted(worker)]);
}

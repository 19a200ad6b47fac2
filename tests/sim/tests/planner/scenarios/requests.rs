//! `node reboot`, `restart`, `drain` and `resume`, and `rollout cancel`.

use muster_core::model::{Operation, Request};
use muster_core::planner::Selection;
use muster_proto::v1::Phase;

use super::{DISTROS, apply, formed, name, workers};
use crate::sim::{self, Sim};

fn node(text: &str) -> Selection {
    Selection::Nodes([name(text)].into())
}

fn pool(text: &str) -> Selection {
    Selection::Pool(text.parse().unwrap())
}

fn boots(sim: &Sim) -> Vec<u32> {
    sim.world
        .machines
        .iter()
        .map(|machine| machine.boots)
        .collect()
}

fn in_steps(sim: &Sim) -> usize {
    sim.store
        .nodes
        .values()
        .filter(|node| node.turn.is_some())
        .count()
}

#[test]
fn every_node_is_drained_and_rebooted_once_one_at_a_time_and_a_held_change_stays_held() {
    for distro in DISTROS {
        let mut sim = Sim::formed(sim::standard_spec_for(distro, 3, 2));
        apply(&mut sim, |spec| sim::set_max_pods(spec, 50)).unwrap();
        sim.run_for(5);
        sim.request(Operation::Reboot, &pool("heads")).unwrap();
        sim.request(Operation::Reboot, &pool("workers")).unwrap();
        let mut before = boots(&sim);
        for _ in 0..1200 {
            sim.step();
            assert!(in_steps(&sim) <= 1, "{distro}");
            for (machine, before) in sim.world.machines.iter().zip(&before) {
                let is_drained = sim.world.cordoned().contains(&machine.name.as_str());
                assert!(machine.boots == *before || is_drained, "{}", machine.name);
            }
            before = boots(&sim);
            if sim.is_ready() {
                break;
            }
        }
        assert_eq!(boots(&sim), [1, 1, 1, 0, 1, 1], "{distro}");
        assert_eq!(sim.world.cordoned(), [""; 0]);
        sim.expect("workers-0", Phase::Ready, "is held");
    }
}

#[test]
fn a_reboot_happens_once_whenever_the_coordinator_or_the_agent_is_killed() {
    let mut sim = formed();
    for ticks in 0..12 {
        sim.request(Operation::Reboot, &node("workers-0")).unwrap();
        (0..ticks).for_each(|_| sim.step());
        sim.start_coordinator();
        sim.machine("workers-0").crash_agent();
        sim.run_for(2);
        sim.run_until_ready();
        assert_eq!(sim.machine("workers-0").boots, ticks + 1);
    }
}

#[test]
fn a_server_waits_for_its_reboot_while_another_is_down_and_a_cancel_ends_the_wait() {
    let mut sim = formed();
    sim.machine("heads-2").cut_power();
    sim.run_for(90);
    let refusal = sim
        .request(Operation::Reboot, &node("heads-2"))
        .unwrap_err();
    assert!(
        refusal.to_string().contains("is not connected"),
        "{refusal}"
    );
    sim.request(Operation::Reboot, &node("heads-0")).unwrap();
    sim.run_for(60);
    sim.expect("heads-0", Phase::Ready, "etcd cannot spare it");
    assert_eq!(sim.status().rollout.unwrap().pools[0].queued, 1);

    sim.operate(|planner, _, now| planner.cancel_rollout(now));
    sim.machine("heads-2").on = true;
    sim.run_until_ready();
    assert_eq!(sim.machine("heads-0").boots, 0);
    assert_eq!(sim.status().rollout, None);
}

#[test]
fn a_cancelled_rollout_finishes_its_node_and_holds_the_change_from_the_others() {
    let mut sim = formed();
    super::roll_out(&mut sim, |spec| sim::set_max_pods(spec, 50));
    sim.run_until(120, |sim| sim.world.restarted.len() == 1);
    let said = sim.operate(|planner, _, now| planner.cancel_rollout(now));
    assert!(
        said.contains("cancelled for 4 nodes") && said.contains("too far"),
        "{said}"
    );
    sim.run_until_ready();
    assert_eq!(sim.world.restarted.len(), 1);
    let pools = sim.status().rollout.unwrap().pools;
    assert_eq!(Vec::from_iter(pools.iter().map(|pool| pool.held)), [2, 2]);
}

#[test]
fn a_node_that_stays_away_fails_after_its_pools_timeout_and_stops_the_others() {
    let mut sim = formed();
    apply(&mut sim, |spec| {
        workers(spec).rollout.timeout = "20m".parse().ok()
    })
    .unwrap();
    sim.request(Operation::Reboot, &pool("workers")).unwrap();
    sim.run_until(60, |sim| boots(sim).contains(&1));
    sim.machine("workers-0").on = false;
    sim.run_for(19 * 60);
    sim.expect("workers-0", Phase::Waiting, "check that the machine is up");
    assert!(!format!("{:?}", sim.status()).contains("node remove"));
    sim.run_for(2 * 60);
    sim.expect("workers-0", Phase::Failed, "`rollout.timeout` has passed");
    sim.expect(
        "workers-1",
        Phase::Ready,
        "the rollout stopped at workers-0",
    );

    sim.machine("workers-0").on = true;
    sim.run_until_ready();
    assert_eq!(sim.machine("workers-1").boots, 1);
}

#[test]
fn a_restart_starts_a_servers_services_again_and_reboots_nothing() {
    for distro in DISTROS {
        let mut sim = Sim::formed(sim::standard_spec_for(distro, 3, 2));
        sim.request(Operation::Restart, &node("heads-1")).unwrap();
        sim.run_for(2);
        sim.run_until_ready();
        assert_eq!(boots(&sim), [0; 6]);
        let mut steps = sim.machine("heads-1").steps_done();
        assert!(
            steps.any(|step| step.starts_with("requested:start:")),
            "{distro}"
        );
    }
}

#[test]
fn a_node_in_maintenance_is_switched_off_with_no_alarm_and_is_not_removed() {
    let mut sim = formed();
    apply(&mut sim, |spec| {
        workers(spec).remove_after = "5m".parse().ok()
    })
    .unwrap();
    for machine in ["workers-0", "heads-0"] {
        sim.request(Operation::Drain, &node(machine)).unwrap();
    }
    assert_ne!(sim.status().cluster.unwrap().phase(), Phase::Ready);
    sim.run_until_ready();
    assert_eq!(sim.world.cordoned(), ["heads-0", "workers-0"]);
    assert!(!sim.world.backends.contains_key(&name("heads-0")));

    // Both are still on, and yet nothing may count on them.
    sim.request(Operation::Reboot, &node("heads-1")).unwrap();
    sim.request(Operation::Reboot, &node("workers-1")).unwrap();
    sim.run_for(30);
    sim.expect("heads-1", Phase::Ready, "heads-0 is in maintenance");
    sim.expect("workers-1", Phase::Ready, "workers-0 is down");
    sim.operate(|planner, _, now| planner.cancel_rollout(now));

    sim.machine("workers-0").cut_power();
    sim.machine("heads-0").cut_power();
    sim.start_coordinator();
    sim.run_for(20 * 60);
    assert_eq!(sim.status().problems, []);
    assert_eq!(sim.status().cluster.unwrap().phase(), Phase::Ready);
    sim.expect("workers-0", Phase::Configured, "it is in maintenance");

    sim.machine("workers-0").on = true;
    sim.machine("heads-0").on = true;
    sim.run_for(60);
    assert_eq!(sim.world.cordoned(), ["heads-0", "workers-0"]);
    sim.resume(&pool("workers")).unwrap();
    sim.resume(&pool("heads")).unwrap();
    sim.run_until(60, |sim| sim.is_ready() && sim.world.cordoned().is_empty());
    assert_eq!(sim.world.backends.len(), 3);
}

#[test]
fn a_node_in_maintenance_is_left_out_of_a_rollout_and_of_its_pools_reboot_until_it_is_resumed() {
    let mut sim = formed();
    apply(&mut sim, |spec| workers(spec).rollout.ignore_down = true).unwrap();
    sim.request(Operation::Drain, &node("workers-0")).unwrap();
    sim.run_until_ready();
    super::roll_out(&mut sim, |spec| sim::set_max_pods(spec, 50));
    sim.request(Operation::Reboot, &pool("workers")).unwrap();
    sim.run_until_ready();
    assert!(!sim.world.restarted.contains(&name("workers-0")));
    assert_eq!(boots(&sim), [0, 0, 0, 0, 0, 1]);

    sim.resume(&node("workers-0")).unwrap();
    sim.run_until(120, |sim| sim.world.restarted.contains(&name("workers-0")));
}

#[test]
fn one_silent_server_may_be_in_maintenance_and_is_drained_when_it_returns_also_after_a_cancel() {
    let mut sim = formed();
    sim.machine("heads-1").cut_off = true;
    sim.machine("heads-2").cut_off = true;
    sim.run_for(40);
    sim.request(Operation::Drain, &node("heads-1")).unwrap();
    sim.expect("heads-1", Phase::Configured, "muster has not drained it");
    let refusal = sim.request(Operation::Drain, &node("heads-2")).unwrap_err();
    assert!(
        refusal.to_string().contains("can spare one server"),
        "{refusal}"
    );

    sim.operate(|planner, _, now| planner.cancel_rollout(now));
    sim.machine("heads-1").cut_off = false;
    sim.machine("heads-2").cut_off = false;
    sim.run_for(60);
    assert_eq!(sim.world.cordoned(), ["heads-1"]);
    sim.expect("heads-1", Phase::Configured, "may be switched off");
}

#[test]
fn a_reboot_whose_drain_is_blocked_goes_on_when_it_is_asked_for_again_without_one() {
    let mut sim = formed();
    sim.world.budget_on = Some(name("workers-0"));
    sim.request(Operation::Reboot, &node("workers-0")).unwrap();
    sim.run_for(30);
    sim.expect("workers-0", Phase::Waiting, "disruption budget");
    let request = Request {
        operation: Operation::Reboot,
        evicts_pods: false,
    };
    sim.operate(|planner, _, now| planner.request(&node("workers-0"), request, now))
        .unwrap();
    sim.run_until_ready();
    assert_eq!(sim.machine("workers-0").boots, 1);
}

//! `muster agent upgrade`.

use std::collections::BTreeSet;

use muster_core::model::{AgentRelease, Operation};
use muster_core::planner::{Declined, Selection};
use muster_proto::Digest;
use muster_proto::v1::{AgentUpgradeStatus, Phase};

use super::{DISTROS, HEADS, apply, booted, formed, name};
use crate::sim::{self, Sim};

fn program() -> Digest {
    Digest::of("a new agent")
}

fn request(sim: &mut Sim, version: &str, skipped: &[&str]) -> Result<String, Declined> {
    let release = AgentRelease {
        version: version.parse().unwrap(),
        programs: [("x86_64".to_owned(), program())].into(),
    };
    let skipped = skipped.iter().map(|node| name(node)).collect();
    sim.operate(|planner, _, now| planner.upgrade_agents(release, skipped, now))
}

fn upgrade(sim: &mut Sim) {
    request(sim, env!("CARGO_PKG_VERSION"), &[]).unwrap();
}

fn progress(sim: &Sim) -> AgentUpgradeStatus {
    sim.status().agent_upgrade.unwrap()
}

fn have_had_a_trial(sim: &Sim) -> Vec<&str> {
    let tried = sim
        .world
        .machines
        .iter()
        .filter(|it| it.launcher.trials > 0);
    tried.map(|it| it.name.as_str()).collect()
}

fn all_have_it(sim: &Sim) -> bool {
    let mut machines = sim.world.machines.iter();
    machines.all(|it| it.launcher.current == Some(program()))
}

#[test]
fn one_worker_goes_first_then_waves_and_servers_one_by_one_and_nothing_is_disturbed() {
    for distro in DISTROS {
        let mut sim = Sim::formed(sim::standard_spec_for(distro, 3, 12));
        let disturbances = |sim: &Sim| {
            let machines = sim.world.machines.iter();
            Vec::from_iter(machines.map(|it| (it.boots, it.disruptions, it.reloads)))
        };
        let before = disturbances(&sim);
        upgrade(&mut sim);
        let mut waves: Vec<BTreeSet<String>> = Vec::new();
        for _ in 0..1000 {
            sim.step();
            assert_eq!(sim.world.cordoned(), [""; 0]);
            let wave = BTreeSet::from_iter(progress(&sim).upgrading);
            if !waves.last().is_some_and(|last| wave.is_subset(last)) && !wave.is_empty() {
                waves.push(wave);
            }
        }
        let sizes = Vec::from_iter(waves.iter().map(BTreeSet::len));
        assert_eq!(sizes, [1, 2, 6, 4, 1, 1, 1], "{distro}: {waves:?}");
        assert!(waves[0].contains("workers-0"));
        assert!(all_have_it(&sim) && sim.is_ready());
        assert_eq!(progress(&sim).current, 16);
        assert_eq!(disturbances(&sim), before, "{distro}");
    }
}

#[test]
fn a_first_node_that_fails_halts_the_rest_whenever_the_coordinator_restarts() {
    for restart_after in [0, 1, 2, 3, 5, 60, 95] {
        let mut sim = formed();
        sim.machine("workers-0").launcher.new_agent_is_mute = true;
        upgrade(&mut sim);
        sim.run_until(10, |sim| !progress(sim).upgrading.is_empty());
        sim.run_for(restart_after);
        sim.start_coordinator();
        sim.run_for(400);
        assert_eq!(progress(&sim).failed_node, "workers-0");
        assert_eq!(have_had_a_trial(&sim), ["workers-0"]);
        assert_eq!(sim.machine("workers-0").launcher.trials, 1);
        assert!(sim.is_ready());

        request(&mut sim, env!("CARGO_PKG_VERSION"), &["workers-0"]).unwrap();
        sim.run_for(200);
        assert_eq!((progress(&sim).current, progress(&sim).kept.len()), (5, 1));
        sim.machine("workers-0").launcher.new_agent_is_mute = false;
        upgrade(&mut sim);
        sim.run_until(60, all_have_it);
    }
}

#[test]
fn a_node_that_never_returns_and_an_installation_that_fails_each_halt_the_upgrade() {
    let mut sim = formed();
    upgrade(&mut sim);
    sim.run_until(20, |sim| !have_had_a_trial(sim).is_empty());
    sim.machine("workers-0").cut_power();
    sim.run_for(1300);
    assert!(progress(&sim).failure.contains("within 20 minutes"));
    assert_eq!(have_had_a_trial(&sim), ["workers-0"]);

    let mut sim = formed();
    sim.machine("workers-0").broken = Some("agent-install");
    upgrade(&mut sim);
    sim.run_for(100);
    assert!(progress(&sim).failure.contains("it is broken"));
    assert!(have_had_a_trial(&sim).is_empty() && sim.is_ready());
}

#[test]
fn a_machine_from_an_old_image_is_upgraded_before_its_plan_even_if_it_could_not_run_that() {
    let mut sim = formed();
    upgrade(&mut sim);
    sim.run_until(300, all_have_it);
    sim.start_coordinator();
    for (node, lacks) in [("workers-8", None), ("workers-9", Some("step.service"))] {
        let machine = sim.world.add(node, "workers");
        machine.lacks = lacks;
        machine.on = true;
    }
    sim.run_until(200, |sim| {
        for machine in &sim.world.machines {
            assert!(machine.launcher.current.is_some() || machine.steps_done().next().is_none());
        }
        all_have_it(sim)
    });
    sim.run_for(100);
    sim.expect("workers-9", Phase::Ready, "");
}

#[test]
fn a_member_that_is_too_old_for_its_plan_is_upgraded() {
    let mut sim = formed();
    sim.machine("heads-1").lacks = Some("step.service");
    sim.machine("heads-1").crash_agent();
    sim.run_for(30);
    sim.expect("heads-1", Phase::Failed, "run `muster agent upgrade`");
    upgrade(&mut sim);
    sim.run_until(300, all_have_it);
    sim.run_until_ready();
}

#[test]
fn a_failed_upgrade_keeps_no_new_machine_from_joining() {
    let mut sim = booted(3, 2);
    for machine in &mut sim.world.machines {
        machine.launcher.new_agent_is_mute = true;
    }
    upgrade(&mut sim);
    sim.run_for(120);
    sim.run_until_ready();
    assert_eq!(have_had_a_trial(&sim).len(), 1);
}

#[test]
fn an_upgrade_goes_around_a_rollout_and_reboots_and_catches_up_with_a_node_that_was_off() {
    for delay in (0..60).step_by(9) {
        let mut sim = formed();
        apply(&mut sim, |spec| sim::set_max_pods(spec, 50)).unwrap();
        let heads = Selection::Nodes(HEADS.map(name).into());
        sim.request(Operation::Reboot, &heads).unwrap();
        sim.machine("workers-1").cut_power();
        sim.run_for(delay);
        upgrade(&mut sim);
        sim.run_for(600);
        let progress = progress(&sim);
        assert_eq!((progress.current, progress.failure.as_str()), (5, ""));
        assert_eq!(progress.offline, ["workers-1"]);
        assert_eq!(HEADS.map(|node| sim.machine(node).boots), [1; 3]);
        sim.boot_all();
        sim.run_until(100, all_have_it);
    }
}

#[test]
fn an_agent_that_is_newer_than_the_coordinator_is_refused_and_a_cancel_rolls_a_trial_back() {
    let mut sim = formed();
    let refusal = request(&mut sim, "999.0.0", &[]).unwrap_err();
    assert!(
        refusal
            .to_string()
            .contains("upgrade the coordinator first")
    );

    upgrade(&mut sim);
    sim.run_until(20, |sim| !have_had_a_trial(sim).is_empty());
    sim.operate(|planner, _, now| planner.cancel_agent_upgrade(now));
    sim.run_for(200);
    let launcher = &sim.machine("workers-0").launcher;
    assert!(launcher.current.is_none() && !launcher.is_on_trial());
    assert!(have_had_a_trial(&sim).len() == 1 && sim.is_ready());
}

#[test]
fn an_agent_that_connects_and_is_of_no_use_reaches_only_the_first_node() {
    let mut sim = formed();
    for machine in &mut sim.world.machines {
        machine.launcher.new_agent_runs_nothing = true;
    }
    upgrade(&mut sim);
    sim.run_for(200);
    assert_eq!(progress(&sim).failed_node, "workers-0");
    assert_eq!(have_had_a_trial(&sim), ["workers-0"]);
}

#[test]
fn an_agent_that_fails_at_a_plan_which_was_applied_is_not_confirmed() {
    let mut sim = formed();
    sim.machine("workers-0").launcher.new_agent_fails_its_plan = true;
    upgrade(&mut sim);
    sim.run_for(200);
    assert_eq!(progress(&sim).failed_node, "workers-0");
    assert_eq!(have_had_a_trial(&sim), ["workers-0"]);
}

#[test]
fn an_agent_that_is_given_up_after_its_confirmation_halts_the_waves() {
    let mut sim = formed();
    upgrade(&mut sim);
    sim.run_until(60, |sim| progress(sim).current == 1);
    let id = sim.store.cluster.agent.as_ref().unwrap().requested.0;
    sim.machine("workers-0").launcher.give_up_current(id);
    sim.machine("workers-0").crash_agent();
    sim.run_for(300);
    assert_eq!(
        (progress(&sim).failed_node.as_str(), progress(&sim).current),
        ("workers-0", 0)
    );
}

#[test]
fn neither_a_download_that_is_cut_off_nor_a_new_machine_that_vanishes_halts_the_upgrade() {
    let mut sim = formed();
    sim.machine("workers-0").launcher.failing_downloads = 3;
    upgrade(&mut sim);
    sim.run_until(300, all_have_it);
    sim.world.add("workers-9", "workers").on = true;
    sim.run_until(60, |sim| have_had_a_trial(sim).contains(&"workers-9"));
    sim.machine("workers-9").cut_power();
    sim.run_for(1300);
    assert!(progress(&sim).failure.is_empty() && progress(&sim).upgrading.is_empty());
}

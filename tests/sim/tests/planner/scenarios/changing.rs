//! Plans, rollouts, upgrades and removals.

use muster_core::spec::{Share, Spec};
use muster_proto::v1::{Phase, PlanResponse};
use serde_json::json;

use super::{apply, formed, max_pods, name, preview, restarted, roll_out, version, workers};
use crate::sim::{self, Sim};

const EVERY_NODE: [&str; 5] = ["heads-0", "heads-1", "heads-2", "workers-0", "workers-1"];

#[test]
fn a_plan_groups_like_nodes_and_says_who_is_then_restarted_in_which_order() {
    let mut sim = formed();
    let plan = preview(&sim, max_pods(42));
    let groups = Vec::from_iter(plan.groups.iter().map(|group| {
        (
            group.nodes.join(" "),
            group.effect.as_str(),
            group.disruptive,
        )
    }));
    let effect = "drain and restart, 1 at a time";
    assert_eq!(
        groups,
        [
            ("heads-0 heads-1 heads-2".into(), effect, true),
            ("workers-0 workers-1".into(), effect, true)
        ]
    );
    assert!(
        plan.groups[1].changes[0].diff.contains("+maxPods: 42"),
        "{plan:?}"
    );
    assert!(preview(&sim, |_| {}).groups.is_empty());

    roll_out(&mut sim, max_pods(42));
    assert!(
        preview(&sim, |_| {})
            .groups
            .iter()
            .all(|group| !group.disruptive)
    );
    sim.run_until_ready();
    // Among the servers, the first to have taken the new plan goes first.
    let mut order = restarted(&sim);
    order[..3].sort_unstable();
    assert_eq!((order, sim.world.cordoned()), (EVERY_NODE.to_vec(), vec![]));

    // That consent is spent.
    apply(&mut sim, max_pods(43)).unwrap();
    sim.run_for(120);
    sim.expect("heads-0", Phase::Ready, "`muster apply --yes` rolls it out");
    assert_eq!(restarted(&sim).len(), 5);
}

#[test]
fn a_server_settles_outside_the_load_balancer_unless_no_other_answers() {
    let mut sim = formed();
    roll_out(&mut sim, max_pods(50));
    sim.run_until(300, |sim| {
        let nodes = sim.status().nodes;
        nodes
            .iter()
            .any(|it| it.reason.contains("is watched for a moment"))
    });
    sim.run_for(3);
    sim.expect("heads-0", Phase::Applying, "is watched for a moment");
    assert!(!sim.world.backends.contains_key(&name("heads-0")));

    for other in ["heads-1", "heads-2"] {
        sim.machine(other).cut_power();
    }
    sim.run_for(120);
    assert!(sim.world.backends.contains_key(&name("heads-0")));
}

#[test]
fn the_first_failure_halts_a_rollout_and_the_earlier_spec_undoes_it() {
    let mut sim = formed();
    roll_out(&mut sim, max_pods(-1));
    sim.run_for(900);
    let first = restarted(&sim)[0].to_owned();
    assert!(first.starts_with("heads"), "{first}");
    sim.expect(
        &first,
        Phase::Failed,
        "restarting with its new settings failed",
    );
    sim.expect(
        "workers-1",
        Phase::Ready,
        &format!("the rollout stopped at {first}"),
    );
    assert_eq!(sim.status().cluster.unwrap().phase(), Phase::Failed);
    roll_out(&mut sim, |spec| spec.kubernetes.config.clear());
    sim.run_until_ready();
    // The undoing starts its kubelet twice: so that static pods can change, and when they have.
    assert_eq!(
        (restarted(&sim), sim.world.cordoned()),
        (vec![first.as_str(); 3], vec![])
    );
}

#[test]
fn workers_go_within_their_limit_a_blocked_drain_forces_nothing_and_a_pause_calls_it_off() {
    let mut sim = Sim::formed(sim::standard_spec(1, 6));
    sim.world.budget_on = Some(name("workers-1"));
    roll_out(&mut sim, |spec| {
        workers(spec)
            .config
            .insert("KubeletConfiguration".into(), json!({"maxPods": 42}));
        workers(spec).rollout.max_unavailable = Share::Percent(40);
    });
    let mut most = 0;
    for _ in 0..1200 {
        sim.step();
        most = most.max(
            sim.store
                .nodes
                .values()
                .filter(|node| node.turn.is_some())
                .count(),
        );
    }
    sim.expect(
        "workers-1",
        Phase::Waiting,
        "would violate the pod's disruption budget",
    );
    assert_eq!(
        (most, restarted(&sim).len(), sim.world.cordoned()),
        (2, 5, vec!["workers-1"])
    );

    apply(&mut sim, |spec| workers(spec).rollout.paused = true).unwrap();
    sim.run_until_ready();
    sim.expect("workers-1", Phase::Ready, "is paused");
    assert_eq!(sim.world.cordoned(), [""; 0]);
    sim.world.budget_on = None;
    apply(&mut sim, |spec| workers(spec).rollout.paused = false).unwrap();
    sim.run_until_ready();
    assert_eq!(restarted(&sim).len(), 6);
}

#[test]
fn an_upgrade_waits_for_a_lost_server_and_a_new_worker_waits_for_the_upgrade() {
    let mut sim = formed();
    for (refused, why) in [
        ("v1.36.0", "would skip a minor version"),
        ("v1.34.2", "cannot be downgraded"),
    ] {
        assert!(apply(&mut sim, version(refused)).unwrap_err().contains(why));
    }
    sim.machine("heads-2").cut_power();
    sim.run_for(60);
    roll_out(&mut sim, version("v1.35.1"));
    sim.world.add("workers-late", "workers").on = true;
    sim.run_for(120);
    sim.expect(
        "heads-0",
        Phase::Ready,
        "etcd cannot spare it while heads-2",
    );
    sim.expect(
        "workers-late",
        Phase::Waiting,
        "does not run the spec's version",
    );
    sim.machine("heads-2").on = true;
    // It was away when consent was given.
    sim.run_for(600);
    sim.expect("heads-2", Phase::Ready, "is held");
    roll_out(&mut sim, |_| {});
    sim.run_until_ready();
    assert_eq!(restarted(&sim), EVERY_NODE);
    assert!(
        sim.status()
            .nodes
            .iter()
            .all(|node| node.version == "v1.35.1" || node.pool == "lb")
    );
    assert!(
        apply(&mut sim, version("v1.34.3"))
            .unwrap_err()
            .contains("cannot be downgraded")
    );
}

#[test]
fn a_rollout_ends_with_every_node_changed_whenever_agents_the_coordinator_or_its_store_are_lost() {
    for seed in 0..12 {
        let mut sim = formed();
        (sim.rng, sim.lag) = (fastrand::Rng::with_seed(seed), 0.2);
        roll_out(&mut sim, version("v1.35.1"));
        for _ in 0..8 {
            let (seconds, node) = (sim.rng.u64(1..20), EVERY_NODE[sim.rng.usize(..5)]);
            sim.run_for(seconds);
            match sim.rng.u8(..4) {
                0 => sim.start_coordinator(),
                1 => sim.lose_store(),
                _ => sim.machine(node).crash_agent(),
            }
        }
        sim.run_for(60);
        roll_out(&mut sim, |_| {});
        sim.run_until_ready();
        let behind = sim.status().nodes.into_iter().filter(|node| {
            node.pool != "lb" && (node.version != "v1.35.1" || !node.reason.is_empty())
        });
        assert_eq!(
            (seed, Vec::from_iter(behind), sim.world.cordoned()),
            (seed, vec![], vec![])
        );
    }
}

#[test]
fn a_worker_that_is_being_drained_does_not_overtake_the_servers_of_a_later_upgrade() {
    let mut sim = formed();
    sim.world.budget_on = Some(name("workers-0"));
    roll_out(&mut sim, |spec| {
        drop(
            workers(spec)
                .config
                .insert("KubeletConfiguration".into(), json!({"maxPods": 42})),
        )
    });
    sim.run_for(30);
    sim.world.restarted.clear();
    roll_out(&mut sim, version("v1.35.1"));
    sim.world.budget_on = None;
    sim.run_until(600, |sim| restarted(sim).contains(&"workers-0"));
    assert_eq!(
        sim.store
            .nodes
            .values()
            .filter(|node| node.turn.is_some())
            .count(),
        1
    );
    sim.run_until_ready();
    let mut order = restarted(&sim);
    order[..3].sort_unstable();
    assert_eq!(
        order, EVERY_NODE,
        "the servers, in any order, and then the workers"
    );
}

#[test]
fn a_new_store_rolls_no_other_network_into_the_cluster_and_a_silent_agent_is_not_a_dead_node() {
    let mut sim = formed();
    sim.spec.kubernetes.pod_cidrs = vec!["10.9.0.0/16".parse().unwrap()];
    sim.lose_store();
    sim.run_for(30);
    roll_out(&mut sim, |_| {});
    sim.machine("workers-0").cut_off = true;
    sim.run_for(120);
    sim.expect(
        "heads-0",
        Phase::Ready,
        "CIDRs are not those of its cluster",
    );
    assert_eq!(restarted(&sim), [""; 0]);
    let refusal = sim
        .operate(|planner, _, now| planner.prune(&name("workers-0"), None, now))
        .unwrap_err();
    assert!(refusal.to_string().contains("still hears from its kubelet"));
}

#[test]
fn labels_and_taints_restart_nothing_and_only_an_evicting_taint_needs_consent() {
    let mut sim = formed();
    let taint = |effect: &'static str| {
        move |spec: &mut Spec| workers(spec).taints = vec![format!("a=b:{effect}").parse().unwrap()]
    };
    let disruptive = |plan: PlanResponse| {
        Vec::from_iter(
            plan.groups
                .iter()
                .map(|group| (group.effect.clone(), group.disruptive)),
        )
    };
    assert_eq!(
        disruptive(preview(&sim, taint("NoExecute"))),
        [(String::new(), true)]
    );
    assert_eq!(
        disruptive(preview(&sim, taint("NoSchedule"))),
        [(String::new(), false)]
    );
    roll_out(&mut sim, taint("NoSchedule"));
    sim.run_until_ready();
    assert_eq!(
        (
            sim.store.nodes[&name("workers-0")].marks.taints.len(),
            restarted(&sim).len()
        ),
        (1, 0)
    );
}

#[test]
fn servers_leave_one_at_a_time_down_to_the_last_and_never_at_the_cost_of_quorum() {
    let mut sim = formed();
    let remove = |sim: &mut Sim, node| {
        let mut rng = sim.rng.fork();
        sim.operate(|planner, _, now| {
            planner.remove(&name(node), None, true, now, &mut |bytes| rng.fill(bytes))
        })
        .map_err(|why| why.to_string())
    };
    sim.machine("heads-2").cut_power();
    sim.run_for(60);
    assert!(remove(&mut sim, "heads-0").unwrap_err().contains("quorum"));
    sim.machine("heads-2").on = true;
    sim.run_until_ready();
    for node in ["heads-0", "heads-1", "workers-0"] {
        sim.world.removed.push(name(node));
        assert!(
            remove(&mut sim, node)
                .unwrap()
                .contains("Its disk still holds")
        );
        sim.expect(node, Phase::Removing, "being drained");
        sim.run_until(120, |sim| {
            sim.status().nodes.iter().all(|left| left.name != node)
        });
    }
    assert!(
        remove(&mut sim, "heads-2")
            .unwrap_err()
            .contains("the last working")
    );
    let cluster = sim.world.clusters.values().next().unwrap();
    assert_eq!(
        (
            cluster.members.len(),
            cluster.nodes.len(),
            sim.world.backends.len()
        ),
        (1, 2, 1)
    );
}

#[test]
fn a_learner_whose_machine_has_gone_is_given_up_so_that_the_next_server_can_join() {
    let mut sim = super::booted(3, 0);
    let learner = |sim: &Sim| {
        sim.world
            .clusters
            .values()
            .flat_map(|cluster| &cluster.members)
            .find(|member| member.learner)
            .map(|member| member.name.clone())
    };
    sim.run_until(120, |sim| learner(sim).is_some());
    let stuck = learner(&sim).unwrap();
    sim.machine(stuck.as_str()).cut_power();
    sim.run_for(300);
    let other = if stuck.as_str() == "heads-1" {
        "heads-2"
    } else {
        "heads-1"
    };
    sim.expect(other, Phase::Waiting, &format!("it is the turn of {stuck}"));
    sim.run_for(400);
    sim.expect(other, Phase::Ready, "");
}

#[test]
fn a_spec_that_was_compared_with_an_older_one_does_not_overwrite_a_newer() {
    let mut sim = formed();
    let (mine, compared_with) = (sim.spec.clone(), preview(&sim, |_| {}).generation);
    apply(&mut sim, max_pods(42)).unwrap();
    let planner = sim.planner.as_ref().unwrap();
    assert!(
        planner
            .expect_generation(compared_with, &mine, &Default::default())
            .is_err()
    );
    assert!(
        planner
            .expect_generation(compared_with, &sim.spec, &Default::default())
            .is_ok()
    );
}

#[test]
fn consent_does_not_reach_a_node_that_was_away() {
    let mut sim = formed();
    sim.machine("workers-1").cut_off = true;
    sim.run_until(120, |sim| {
        sim.status().nodes.iter().any(|node| !node.online)
    });
    roll_out(&mut sim, max_pods(42));
    sim.machine("workers-1").cut_off = false;
    sim.run_for(900);
    assert_eq!(restarted(&sim).len(), 4);
    sim.expect("workers-1", Phase::Ready, "is held");
}

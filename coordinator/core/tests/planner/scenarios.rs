//! One situation each, in the simulator.

use muster_proto::v1::Phase;

use crate::sim::{self, Machine, Sim};

const CA: &str = "/etc/kubernetes/pki/ca.crt";

fn booted(heads: usize, workers: usize) -> Sim {
    let mut sim = Sim::new(1, sim::standard_spec(heads, workers));
    sim.boot_all();
    sim
}

fn formed() -> Sim {
    Sim::formed(sim::standard_spec(3, 2))
}

fn name(text: &str) -> muster_proto::NodeName {
    text.parse().unwrap()
}

fn disks(sim: &Sim) -> Vec<impl PartialEq + std::fmt::Debug + use<>> {
    sim.world.machines.iter().map(|machine| (machine.disk.clone(), machine.reloads)).collect()
}

fn apply(sim: &mut Sim, change: impl FnOnce(&mut muster_core::spec::Spec)) -> Result<(), String> {
    change(&mut sim.spec);
    sim.operate(|planner, spec, now| planner.apply(spec, Default::default(), false, now))
        .map(drop)
        .map_err(|declined| declined.to_string())
}

#[test]
fn five_servers_that_boot_together_make_one_cluster_and_workers_join_side_by_side() {
    let mut sim = booted(5, 4);
    let joining = |sim: &Sim, pool: &str| {
        sim.world
            .machines
            .iter()
            .filter(|it| it.pool.as_str() == pool && it.is_running("command:kubeadm-join"))
            .count()
    };
    sim.run_until(60, |sim| joining(sim, "workers") > 1);
    sim.run_until_ready();
    assert_eq!(sim.world.clusters.len(), 1);
}

#[test]
fn formation_does_not_wait_for_any_node_to_be_ready() {
    let mut sim = booted(3, 2);
    sim.world.no_network_plugin = true;
    sim.run_until(120, |sim| sim.world.is_whole());
    sim.run_for(5);
    sim.expect("workers-1", Phase::Waiting, "needs a network plugin");
    sim.world.no_network_plugin = false;
    sim.run_until_ready();
}

#[test]
fn nothing_is_founded_until_every_etcd_node_is_there_or_an_operator_says_so() {
    let mut sim = booted(3, 1);
    sim.machine("heads-2").on = false;
    sim.run_for(300);
    assert!(sim.world.clusters.is_empty());
    sim.expect("workers-0", Phase::Waiting, "needs 3 etcd nodes connected and blank, and has 2");
    sim.operate(|planner, spec, now| planner.apply(spec, Default::default(), true, now)).unwrap();
    sim.run_for(60);
    sim.expect("workers-0", Phase::Ready, "");
}

#[test]
fn blank_servers_found_nothing_while_a_cluster_answers_at_the_endpoint() {
    let mut sim = formed();
    sim.world
        .machines
        .iter_mut()
        .filter(|it| it.pool.as_str() != "lb")
        .for_each(|it| it.cut_off = true);
    sim.lose_store();
    ["heads-a", "heads-b", "heads-c"]
        .iter()
        .for_each(|name| sim.world.add(name, "heads").on = true);
    sim.run_for(300);
    sim.expect("heads-a", Phase::Waiting, "already answers at");
    assert_eq!(sim.world.clusters.len(), 1);
}

#[test]
fn a_worker_in_a_cluster_keeps_blank_servers_from_founding_until_refound() {
    let mut sim = formed();
    sim.world
        .machines
        .iter_mut()
        .filter(|it| it.pool.as_str() == "heads")
        .for_each(Machine::rebuild);
    sim.lose_store();
    sim.run_for(300);
    sim.expect("heads-0", Phase::Waiting, "workers-0 belongs to an existing cluster");

    sim.operate(|planner, _, _| planner.refound()).unwrap();
    sim.run_for(120);
    sim.expect("heads-2", Phase::Ready, "");
    sim.expect("workers-0", Phase::Waiting, "muster node reset workers-0");
    assert!(sim.operate(|planner, _, _| planner.refound()).is_err());
    assert!(
        sim.operate(
            |planner, _, now| planner.reset(&name("heads-0"), now, &mut |bytes| bytes.fill(0))
        )
        .is_err()
    );
    for (worker, id) in [("workers-0", 1), ("workers-1", 2)] {
        sim.operate(|planner, _, now| {
            planner.reset(&name(worker), now, &mut |bytes| bytes.fill(id))
        })
        .unwrap();
    }
    sim.run_until_ready();
}

#[test]
fn when_every_server_is_lost_nothing_is_founded_and_status_says_what_to_do() {
    let mut sim = formed();
    sim.world
        .machines
        .iter_mut()
        .filter(|it| it.pool.as_str() == "heads")
        .for_each(Machine::rebuild);
    sim.run_for(1000);
    assert_eq!(sim.world.clusters.len(), 1);
    sim.expect("workers-0", Phase::Waiting, "muster cluster refound");
}

#[test]
fn a_silent_founder_is_replaced_and_its_data_set_aside_when_it_returns() {
    let mut sim = booted(3, 0);
    sim.run_until(30, |sim| sim.world.machines[0].disk.contains_key("/var/lib/etcd/member"));
    sim.machine("heads-0").cut_off = true;
    let stray = sim.machine("heads-0").disk[CA].clone();
    sim.run_for(45);
    sim.expect("heads-1", Phase::Waiting, "the founder heads-0 has gone silent");
    sim.run_for(120);
    sim.expect("heads-2", Phase::Ready, "");
    sim.machine("heads-0").cut_off = false;
    sim.run_until_ready();
    let disk = &sim.machine("heads-0").disk;
    assert_ne!(disk[CA], stray);
    assert!(
        disk.iter()
            .any(|(path, content)| path.starts_with("/var/lib/muster-set-aside/")
                && *content == stray)
    );
}

#[test]
fn a_rebuilt_coordinator_changes_nothing_whoever_reconnects_first() {
    for first in 0..6 {
        let mut sim = formed();
        let before = disks(&sim);
        sim.world
            .machines
            .iter_mut()
            .enumerate()
            .for_each(|(index, it)| it.cut_off = index != first);
        sim.lose_store();
        sim.run_for(20);
        sim.machine("lb-0").cut_off = false;
        sim.run_for(20);
        sim.world.machines.iter_mut().for_each(|it| it.cut_off = false);
        sim.run_until_ready();
        assert_eq!(disks(&sim), before, "with machine {first} first");
    }
}

#[test]
fn machines_that_come_a_day_later_get_fresh_credentials_and_a_worker_causes_no_reload() {
    let mut sim = formed();
    sim.stop_coordinator();
    sim.now = sim.now + std::time::Duration::from_secs(25 * 60 * 60);
    sim.start_coordinator();
    let reloads = sim.machine("lb-0").reloads;
    sim.world.add("workers-late", "workers").on = true;
    sim.run_for(30);
    sim.expect("workers-late", Phase::Ready, "");
    assert_eq!(sim.machine("lb-0").reloads, reloads);

    sim.world.add("heads-late", "heads").on = true;
    sim.run_for(5);
    sim.expect("heads-late", Phase::Pending, "full at 3");
    sim.operate(|planner, _, now| planner.approve(&name("heads-late"), None, now)).unwrap();
    sim.run_until_ready();
}

#[test]
fn a_wiped_first_server_joins_like_any_other_with_or_without_the_store() {
    for lose_store in [false, true] {
        let mut sim = formed();
        let ca = sim.machine("heads-0").disk[CA].clone();
        sim.machine("heads-0").rebuild();
        if lose_store {
            sim.lose_store()
        } else {
            sim.start_coordinator()
        }
        sim.run_until_ready();
        assert_eq!((&sim.machine("heads-0").disk[CA].clone(), sim.world.clusters.len()), (&ca, 1));
    }
}

#[test]
fn a_new_name_takes_a_dead_servers_place_and_address_after_its_member_has_left() {
    for lose_store in [false, true] {
        let mut sim = formed();
        let dead = sim.machine("heads-1");
        dead.rebuild();
        dead.name = name("heads-new");
        if lose_store {
            sim.lose_store();
        }
        sim.run_until_ready();
        assert!(
            sim.world.backends.contains_key(&name("heads-new"))
                && !sim.world.backends.contains_key(&name("heads-1"))
        );
    }
}

#[test]
fn a_node_whose_agent_alone_is_silent_keeps_its_name_and_place() {
    let mut sim = formed();
    sim.machine("heads-1").cut_off = true;
    sim.world.add("heads-1", "heads").on = true;
    sim.world.add("heads-spare", "heads").on = true;
    sim.run_for(1000);
    sim.expect("heads-1", Phase::Pending, "silent machine");
    sim.expect("heads-spare", Phase::Pending, "full at 3");
}

#[test]
fn a_member_is_not_taken_out_when_that_would_cost_the_quorum() {
    let mut sim = formed();
    sim.machine("heads-1").cut_power();
    sim.machine("heads-2").cut_off = true;
    sim.run_for(40);
    assert!(sim.operate(|planner, _, now| planner.remove(&name("heads-0"), None, now)).is_err());
    sim.world.removed.push(name("heads-2"));
    sim.operate(|planner, _, now| planner.remove(&name("heads-2"), None, now)).unwrap();
    sim.run_for(60);
    sim.expect("heads-2", Phase::Removing, "would cost etcd its quorum");
}

#[test]
fn a_join_that_keeps_failing_fails_the_cluster_holds_up_no_other_server_and_can_be_retried() {
    let mut sim = booted(3, 0);
    sim.machine("heads-1").broken = Some("join");
    sim.run_for(120);
    sim.expect(
        "heads-1",
        Phase::Failed,
        "it is broken; mend the cause, then run `muster node retry heads-1`",
    );
    sim.expect("heads-2", Phase::Ready, "");
    assert_eq!(sim.status().cluster.unwrap().phase(), Phase::Failed);
    sim.machine("heads-1").broken = None;
    sim.operate(|planner, _, now| planner.retry(&name("heads-1"), now)).unwrap();
    sim.run_until_ready();
}

#[test]
fn a_token_that_cannot_be_made_is_the_waiting_nodes_reason() {
    let mut sim = formed();
    sim.lose_store();
    sim.world.machines.iter_mut().for_each(|it| it.broken = Some("token"));
    sim.world.add("workers-late", "workers").on = true;
    sim.run_for(30);
    sim.expect("workers-late", Phase::Waiting, "it is broken");
}

#[test]
fn an_agent_that_is_too_old_is_told_so_and_gets_no_part_of_the_plan() {
    let mut sim = booted(1, 1);
    sim.machine("workers-0").lacks = Some("step.service");
    sim.run_for(60);
    sim.expect("workers-0", Phase::Failed, "too old for step.service");
    assert!(sim.machine("workers-0").disk.is_empty());
}

#[test]
fn a_disruptive_change_is_held_from_running_nodes_and_reaches_new_ones() {
    let mut sim = formed();
    let before = disks(&sim);
    let settings = serde_json::json!({"KubeletConfiguration": {"maxPods": 42}});
    apply(&mut sim, |spec| spec.kubernetes.config = settings.as_object().unwrap().clone()).unwrap();
    sim.run_until_ready();
    sim.expect("workers-0", Phase::Ready, "is held");
    assert_eq!(disks(&sim), before);
    sim.world.add("workers-new", "workers").on = true;
    sim.run_until_ready();
    assert!(
        sim.machine("workers-new").disk.values().any(|content| content.contains("maxPods: 42"))
    );

    let refusal =
        apply(&mut sim, |spec| spec.kubernetes.pod_cidrs = vec!["10.9.0.0/16".parse().unwrap()])
            .unwrap_err();
    assert!(refusal.contains("`kubernetes.pod-cidrs` cannot be changed"), "{refusal}");
    let refusal = apply(&mut sim, |spec| spec.pools.retain(|pool, _| pool.as_str() != "workers"))
        .unwrap_err();
    assert!(refusal.contains("pool `workers` has 3 enrolled"), "{refusal}");
}

#[test]
fn a_rebuilt_coordinator_that_was_given_the_wrong_spec_takes_the_right_one() {
    let mut sim = formed();
    let (right, before) = (sim.spec.clone(), disks(&sim));
    sim.spec.kubernetes.version = Some("v1.34.1".parse().unwrap());
    sim.lose_store();
    sim.run_until_ready();
    sim.expect("heads-0", Phase::Ready, "is held");
    apply(&mut sim, |spec| *spec = right).unwrap();
    sim.run_until_ready();
    assert_eq!(disks(&sim), before);
    assert!(sim.status().nodes.iter().all(|node| node.reason.is_empty()));
}

#[test]
fn a_node_waits_for_its_private_interface_and_never_uses_the_public_one() {
    let mut sim = Sim::new(
        1,
        sim::spec(
            "network: {node-cidrs: [10.0.0.0/24]}\npools: {heads: {roles: [control-plane, etcd]}}",
        ),
    );
    sim.boot_all();
    let public = muster_proto::v1::InterfaceAddress {
        interface: "public".into(),
        address: "198.51.100.7".into(),
        default_route: true,
    };
    let mut private = std::mem::replace(&mut sim.machine("heads-0").facts.addresses[0], public);
    sim.run_for(30);
    sim.expect(
        "heads-0",
        Phase::Waiting,
        "no address in `network.node-cidrs` (it has 198.51.100.7)",
    );
    private.default_route = false;
    sim.machine("heads-0").facts.addresses.push(private);
    sim.run_until_ready();
    assert!(!format!("{:?}", sim.sent).contains("198.51.100.7"));
}

#[test]
fn a_workers_report_can_neither_make_a_cluster_nor_speak_for_other_nodes() {
    let mut sim = booted(1, 1);
    sim.machine("heads-0").on = false;
    let pem = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    sim.machine("workers-0").disk.insert(CA.into(), pem.into());
    sim.run_for(5);
    for (probe, text) in [
        ("etcd", r#"{"members": [{"ID": "1", "name": "workers-0"}]}"#),
        ("nodes", "workers-0\t\tTrue\t\n"),
    ] {
        let found = muster_proto::v1::ProbeValue {
            outcome: 1,
            text: text.into(),
            http_status: 200,
            sample: 1,
        };
        sim.machine("workers-0").agent.probes.insert(probe.into(), found);
    }
    sim.run_for(5);
    assert_eq!(sim.status().cluster.unwrap().identity, "");
    sim.expect("workers-0", Phase::Waiting, "");
}

#[test]
fn a_settled_cluster_causes_no_writes_and_no_messages() {
    let mut sim = formed();
    sim.run_for(150);
    let (store, sent) = (sim.store.clone(), sim.sent.len());
    sim.run_for(600);
    assert_eq!((&sim.store, sim.sent.len()), (&store, sent));
}

#[test]
fn a_founding_that_failed_starts_afresh_when_its_settings_have_changed() {
    let mut sim = booted(1, 0);
    sim.run_until(30, |sim| sim.world.machines[0].disk.contains_key(CA));
    let first = sim.machine("heads-0").disk[CA].clone();
    sim.machine("heads-0").broken = Some("--skip-token-print");
    sim.run_for(60);
    sim.expect("heads-0", Phase::Failed, "founding the cluster failed");
    sim.machine("heads-0").broken = None;
    apply(&mut sim, |spec| spec.kubernetes.service_cidrs = vec!["10.9.0.0/16".parse().unwrap()])
        .unwrap();
    sim.run_until_ready();
    assert_ne!(sim.machine("heads-0").disk[CA], first);
}

#[test]
fn an_adopted_cluster_is_guarded_like_any_other_once_its_spec_is_known_to_be_right() {
    let mut sim = formed();
    sim.lose_store();
    sim.run_until_ready();
    apply(&mut sim, |spec| spec.endpoint.sans.push("new.example.com".parse().unwrap())).unwrap();
    sim.run_until_ready();
    sim.expect("heads-0", Phase::Ready, "is held");
    assert!(
        apply(&mut sim, |spec| spec.kubernetes.version = Some("v1.35.0".parse().unwrap())).is_err()
    );
}

#[test]
fn a_join_whose_kubelet_lost_its_credentials_in_a_power_cut_sets_it_up_again() {
    let mut sim = booted(1, 1);
    sim.machine("workers-0").broken = Some("sync");
    sim.run_until(120, |sim| {
        sim.store.nodes.get(&name("workers-0")).is_some_and(|it| it.failure.is_some())
    });
    let worker = sim.machine("workers-0");
    worker.cut_power();
    (worker.on, worker.broken) = (true, None);
    worker.disk.remove("/etc/kubernetes/kubelet.conf").unwrap();
    sim.run_for(200);
    sim.expect("workers-0", Phase::Ready, "");
}

#[test]
fn a_node_that_a_finalizer_keeps_is_named_and_not_deleted_without_pause() {
    let mut sim = formed();
    sim.world.finalizers = true;
    sim.machine("workers-0").rebuild();
    sim.run_for(300);
    let deletions = sim
        .sent
        .iter()
        .flat_map(|(_, it)| &it.tasks)
        .filter(|task| task.steps[0].name == "command:delete-node");
    assert!((1..6).contains(
        &deletions.map(|task| &task.id).collect::<std::collections::BTreeSet<_>>().len()
    ));
    sim.run_until(10, |sim| {
        sim.status().nodes.iter().any(|node| node.reason.contains("finalizers"))
    });
    sim.world.finalizers = false;
    sim.run_until_ready();
}

#[test]
fn after_a_lost_store_a_certificate_alone_keeps_a_members_place_and_buys_no_join() {
    let mut sim = booted(1, 2);
    sim.machine("workers-1").lacks = Some("step.file");
    sim.run_for(60);
    sim.spec.pools.values_mut().for_each(|pool| pool.token_generation = 2);
    sim.machine("workers-1").lacks = None;
    sim.lose_store();
    sim.run_for(60);
    sim.expect("workers-0", Phase::Ready, "");
    sim.expect("workers-1", Phase::Pending, "would not be admitted anew");
    sim.operate(|planner, _, now| planner.approve(&name("workers-1"), None, now)).unwrap();
    sim.run_until_ready();
}

#[test]
fn a_new_load_balancer_at_another_address_is_ready_once_it_also_has_the_old_one() {
    let mut sim = formed();
    let balancer = sim.machine("lb-0");
    balancer.rebuild();
    let old = balancer.facts.addresses[0].clone();
    balancer.facts.addresses[0].address = "10.0.0.99".into();
    sim.run_for(120);
    sim.expect("lb-0", Phase::Waiting, "give this machine that address");
    sim.machine("lb-0").facts.addresses.push(old);
    sim.run_until_ready();
}

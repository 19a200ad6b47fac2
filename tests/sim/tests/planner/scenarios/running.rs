//! Joins, failures and changes in a cluster that exists.

use muster_proto::v1::Phase;

use super::{CA, apply, booted, disks, formed, name};
use crate::sim::{self, Sim};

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
    sim.operate(|planner, _, now| planner.approve(&name("heads-late"), None, now))
        .unwrap();
    sim.run_until_ready();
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
    sim.operate(|planner, _, now| planner.retry(&name("heads-1"), now))
        .unwrap();
    sim.run_until_ready();
}

#[test]
fn a_token_that_cannot_be_made_is_the_waiting_nodes_reason() {
    let mut sim = formed();
    sim.lose_store();
    sim.world
        .machines
        .iter_mut()
        .for_each(|it| it.broken = Some("token"));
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
    apply(&mut sim, |spec| {
        spec.kubernetes.config = settings.as_object().unwrap().clone()
    })
    .unwrap();
    sim.run_until_ready();
    sim.expect("workers-0", Phase::Ready, "is held");
    assert_eq!(disks(&sim), before);
    sim.world.add("workers-new", "workers").on = true;
    sim.run_until_ready();
    assert!(
        sim.machine("workers-new")
            .disk
            .values()
            .any(|content| content.contains("maxPods: 42"))
    );

    let refusal = apply(&mut sim, |spec| {
        spec.kubernetes.pod_cidrs = vec!["10.9.0.0/16".parse().unwrap()]
    })
    .unwrap_err();
    assert!(
        refusal.contains("`kubernetes.pod-cidrs` cannot be changed"),
        "{refusal}"
    );
    let refusal = apply(&mut sim, |spec| {
        spec.pools.retain(|pool, _| pool.as_str() != "workers")
    })
    .unwrap_err();
    assert!(
        refusal.contains("pool `workers` has 3 enrolled"),
        "{refusal}"
    );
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
        ("nodes", "workers-0\t\t\tTrue\t\n"),
    ] {
        let found = muster_proto::v1::ProbeValue {
            outcome: 1,
            text: text.into(),
            http_status: 200,
            sample: 1,
            ..Default::default()
        };
        sim.machine("workers-0")
            .agent
            .probes
            .insert(probe.into(), found);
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
fn a_network_plugin_is_applied_before_any_node_is_ready_also_when_its_server_dies() {
    let mut sim = booted(3, 1);
    sim.world.no_network_plugin = true;
    sim.run_until(120, |sim| sim.world.is_whole());
    sim.world
        .machines
        .iter_mut()
        .for_each(|it| it.broken = Some("apply"));
    let addon = serde_json::json!([{"name": "cni", "manifest": "{}"}]);
    apply(&mut sim, |spec| {
        spec.addons = serde_json::from_value(addon).unwrap()
    })
    .unwrap();
    sim.run_for(60);
    let cluster = sim.status().cluster.unwrap();
    assert!(
        cluster.phase() == Phase::Failed && cluster.reason.contains("the add-on cni failed"),
        "{cluster:?}"
    );
    sim.run_until(120, |sim| sim.store.cluster.addon_run.is_some());
    let applying = sim.store.cluster.addon_run.clone().unwrap().node;
    sim.machine(applying.as_str()).cut_power();
    sim.world
        .machines
        .iter_mut()
        .for_each(|it| it.broken = None);
    sim.run_for(120);
    sim.expect("workers-0", Phase::Ready, "");
}

#[test]
fn a_hundred_workers_join_without_one_reload_of_haproxy() {
    let mut sim = formed();
    let reloads = sim.machine("lb-0").reloads;
    (0..100).for_each(|index| {
        sim.world
            .add(&format!("workers-late-{index}"), "workers")
            .on = true
    });
    sim.run_until(120, |sim| {
        sim.status().nodes.iter().filter(|node| node.done).count() == 106
    });
    assert_eq!(sim.machine("lb-0").reloads, reloads);
}

#[test]
fn only_so_many_pending_machines_are_remembered() {
    let mut sim = formed();
    for index in 0..10_050 {
        let (name, key) = (
            name(&format!("x-{index}")),
            muster_proto::Digest::of(index.to_string()),
        );
        let application = sim::application(key, name, "heads".parse().unwrap());
        sim.planner
            .as_mut()
            .unwrap()
            .enrol(application, sim.now)
            .unwrap();
    }
    assert_eq!(
        sim.status()
            .nodes
            .iter()
            .filter(|node| node.phase() == Phase::Pending)
            .count(),
        10_000
    );
}

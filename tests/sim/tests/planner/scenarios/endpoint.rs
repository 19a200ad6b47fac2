//! The floating address of several load balancers, and the nodes' own balancers.

use std::net::IpAddr;

use muster_proto::v1::Phase;
use muster_proto::v1::service_step::Verb;

use super::*;

const FLOATING: &str = "10.0.0.200";

fn floating_spec(balancers: usize) -> Spec {
    sim::spec(&format!(
        "endpoint: {{floating: {FLOATING}}}\npools:\n  \
         lb: {{roles: [load-balancer], count: {balancers}}}\n  heads: {{roles: [control-plane, etcd]}}"
    ))
}

fn balancers(spec: &mut Spec) -> &mut Pool {
    spec.pools.get_mut(&"lb".parse().unwrap()).unwrap()
}

fn add_reboot(spec: &mut Spec) {
    let hook = json!({"name": "kernel", "at": "pre-install", "script": "true", "reboot": true});
    balancers(spec).hooks = vec![serde_json::from_value(hook).unwrap()];
}

fn holder(sim: &Sim) -> String {
    let [only] = sim.world.holders()[..] else {
        panic!("the holders are {:?}", sim.world.holders())
    };
    only.to_owned()
}

fn other_than(balancer: &str) -> &'static str {
    if balancer == "lb-0" { "lb-1" } else { "lb-0" }
}

fn keepalived_starts(sim: &Sim) -> Vec<u32> {
    let machines = sim.world.machines.iter();
    machines.map(|machine| machine.keepalived.starts).collect()
}

fn peers(sim: &mut Sim, balancer: &str) -> Vec<IpAddr> {
    let config = sim.machine(balancer).keepalived.config.as_ref();
    config.unwrap().peers.clone()
}

fn remove(sim: &mut Sim, node: &str) -> Result<String, String> {
    let mut rng = sim.rng.fork();
    let mut random = |bytes: &mut [u8]| rng.fill(bytes);
    sim.operate(|planner, _, now| planner.remove(&name(node), None, true, now, &mut random))
        .map_err(|declined| declined.to_string())
}

#[test]
fn the_floating_address_is_the_endpoint_and_no_nodes_own_and_does_not_move_back() {
    let mut sim = Sim::formed(floating_spec(2));
    let first = holder(&sim);
    let cluster = sim.status().cluster.unwrap();
    assert_eq!(cluster.endpoint, format!("{FLOATING}:6443"));
    assert_eq!(cluster.floating_holders, [first.as_str()]);

    sim.machine(&first).cut_power();
    sim.run_for(40);
    let second = other_than(&first);
    assert_eq!(sim.status().cluster.unwrap().floating_holders, [second]);
    sim.expect(second, Phase::Ready, "");
    sim.machine(&first).on = true;
    sim.run_until_ready();
    sim.run_for(10);
    assert_eq!(holder(&sim), second);

    // A new store has no earlier address to keep, and the floating one comes first in the facts.
    sim.lose_store();
    sim.run_until_ready();
    assert!(sim.status().nodes.iter().all(|it| it.address != FLOATING));
}

#[test]
fn a_new_load_balancer_starts_keepalived_only_once_the_holder_has_it_as_a_peer() {
    let mut sim = Sim::formed(floating_spec(2));
    let (first, starts) = (holder(&sim), keepalived_starts(&sim));
    sim.machine(&first).cut_off = true;
    apply(&mut sim, |spec| balancers(spec).count = 3).unwrap();
    // Its name gives it the highest priority.
    sim.world.add("a-new-one", "lb").on = true;
    sim.run_for(20);
    sim.expect("a-new-one", Phase::Waiting, "to take it as a peer");

    sim.machine(&first).cut_off = false;
    sim.run_until_ready();
    sim.run_for(10);
    assert_eq!(holder(&sim), first);
    assert_eq!(keepalived_starts(&sim), [starts, vec![1]].concat());
}

#[test]
fn a_lost_store_leaves_the_peers_as_they_are_while_one_of_them_is_away() {
    let mut sim = Sim::formed(floating_spec(3));
    let (before, starts) = (disks(&sim), keepalived_starts(&sim));
    sim.machine("lb-2").cut_off = true;
    sim.lose_store();
    sim.run_for(120);
    assert_eq!(peers(&mut sim, "lb-0").len(), 2);
    sim.machine("lb-2").cut_off = false;
    sim.run_until_ready();
    assert_eq!((disks(&sim), keepalived_starts(&sim)), (before, starts));
}

#[test]
fn status_says_when_nobody_holds_the_address_and_when_several_do() {
    let mut sim = Sim::formed(floating_spec(2));
    let deaf = other_than(&holder(&sim));
    sim.machine(deaf).keepalived.is_deaf = true;
    sim.machine(other_than(deaf)).keepalived.is_deaf = true;
    sim.run_for(5);
    sim.expect(
        deaf,
        Phase::Waiting,
        "lb-0 and lb-1 each say that they hold",
    );

    for balancer in ["lb-0", "lb-1"] {
        sim.machine(balancer).keepalived.is_deaf = false;
        sim.machine(balancer).control_keepalived(Verb::TryRestart);
    }
    sim.run_for(2);
    sim.expect("lb-0", Phase::Waiting, "no load balancer holds");
    sim.run_until_ready();

    sim.machine("lb-1").control_keepalived(Verb::Stop);
    sim.run_for(10);
    sim.expect("lb-1", Phase::Waiting, "its keepalived is not running");
    assert_eq!(sim.follow_advice(), ["muster node retry lb-1"]);
    sim.run_until_ready();
}

#[test]
fn in_a_rollout_each_load_balancer_is_disturbed_only_while_another_holds_the_address() {
    for lag in [0.0, 0.4] {
        let mut sim = Sim::formed(floating_spec(3));
        sim.lag = lag;
        roll_out(&mut sim, add_reboot);
        let mut disturbed = Vec::new();
        for _ in 0..600 {
            sim.step();
            let has_run_hook = |machine: &&sim::Machine| {
                machine.has_done("hook:") && !disturbed.contains(&machine.name)
            };
            let Some(machine) = sim.world.machines.iter().find(has_run_hook) else {
                continue;
            };
            let balancer = machine.name.clone();
            assert_ne!(holder(&sim), balancer.as_str());
            disturbed.push(balancer);
        }
        assert_eq!(disturbed.len(), 3);
        sim.run_until_ready();
    }
}

#[test]
fn the_last_load_balancer_that_serves_is_neither_changed_nor_removed() {
    let mut sim = Sim::formed(floating_spec(2));
    let last = holder(&sim);
    sim.machine(other_than(&last)).cut_power();
    // The pool's own limit is not what holds it.
    roll_out(&mut sim, |spec| {
        add_reboot(spec);
        balancers(spec).rollout.ignore_down = true;
    });
    sim.run_for(120);
    let words = "no other load balancer is known to serve";
    sim.expect(&last, Phase::Waiting, words);
    assert!(!sim.machine(&last).has_done("hook:"));
    assert!(remove(&mut sim, &last).unwrap_err().contains(words));
    assert_eq!(holder(&sim), last);

    sim.machine(other_than(&last)).on = true;
    sim.run_until(300, |sim| {
        let mut machines = sim.world.machines.iter();
        machines.any(|it| it.name.as_str() == last && it.has_done("hook:"))
    });
}

#[test]
fn a_holder_that_is_removed_hands_over_and_stops_keepalived_before_its_peers_forget_it() {
    let mut sim = Sim::formed(floating_spec(3));
    let leaving = holder(&sim);
    remove(&mut sim, &leaving).unwrap();
    let staying = other_than(&leaving);
    assert!(
        remove(&mut sim, staying)
            .unwrap_err()
            .contains("one at a time")
    );
    apply(&mut sim, |spec| balancers(spec).count = 2).unwrap();
    for _ in 0..60 {
        sim.step();
        assert!(sim.world.holders().len() <= 1);
    }
    assert!(!sim.store.nodes.contains_key(&name(&leaving)));
    assert_eq!(sim.machine(&leaving).keepalived.config, None);
    assert_eq!(peers(&mut sim, staying).len(), 1);
    sim.run_until_ready();
}

#[test]
fn a_running_cluster_moves_to_a_floating_address_and_gives_it_up_only_when_no_node_uses_it() {
    let mut sim = Sim::formed(sim::standard_spec(1, 1));
    let own = sim.machine("lb-0").address;
    let taken = apply(&mut sim, |spec| spec.endpoint.floating = Some(own));
    assert!(taken.unwrap_err().contains("is the address of lb-0"));
    let own = muster_proto::Host::Ip(own);

    roll_out(&mut sim, |spec| {
        spec.endpoint.floating = FLOATING.parse().ok();
        spec.endpoint.sans = vec![own.clone()];
    });
    sim.run_until_ready();
    assert_eq!(restarted(&sim), ["heads-0", "workers-0"]);
    assert_eq!(holder(&sim), "lb-0");

    let in_use = apply(&mut sim, |spec| {
        spec.endpoint.floating = None;
        spec.endpoint.internal = Some(own.clone());
    });
    assert!(
        in_use
            .unwrap_err()
            .contains("must stay in `endpoint.floating`")
    );
    roll_out(&mut sim, |spec| {
        spec.endpoint.floating = FLOATING.parse().ok()
    });
    sim.run_until_ready();

    apply(&mut sim, |spec| spec.endpoint.floating = None).unwrap();
    sim.run_for(30);
    sim.expect("lb-0", Phase::Ready, "is held");
    assert_eq!(holder(&sim), "lb-0");
    roll_out(&mut sim, |_| {});
    sim.run_until_ready();
    assert_eq!(sim.machine("lb-0").keepalived.config, None);
}

fn formed_with_local_balancers() -> Sim {
    let mut spec = sim::standard_spec(3, 1);
    spec.endpoint.local = true;
    Sim::formed(spec)
}

fn backends_of_worker(sim: &mut Sim) -> Vec<String> {
    let backends = sim.machine("workers-0").backends.keys();
    backends.map(ToString::to_string).collect()
}

#[test]
fn a_kubelet_moves_to_its_own_balancer_and_back_only_with_consent() {
    let mut sim = Sim::formed(sim::standard_spec(1, 1));
    for is_local in [true, false] {
        apply(&mut sim, |spec| spec.endpoint.local = is_local).unwrap();
        sim.run_for(30);
        sim.expect("workers-0", Phase::Ready, "is held");
        assert_eq!(
            sim.machine("workers-0").kubelet_uses_own_balancer,
            !is_local
        );
        assert_eq!(backends_of_worker(&mut sim), ["heads-0"]);

        roll_out(&mut sim, |_| {});
        sim.run_until_ready();
        assert_eq!(sim.machine("workers-0").kubelet_uses_own_balancer, is_local);
    }
    assert_eq!(backends_of_worker(&mut sim), [""; 0]);
}

#[test]
fn with_its_own_balancer_a_worker_stays_ready_without_the_load_balancer() {
    for (mut sim, phase) in [
        (formed_with_local_balancers(), Phase::Ready),
        (formed(), Phase::Waiting),
    ] {
        sim.machine("lb-0").cut_power();
        sim.run_for(120);
        sim.expect("workers-0", phase, "");
    }
}

#[test]
fn a_workers_backends_survive_a_lost_store_and_follow_a_removal() {
    let mut sim = formed_with_local_balancers();
    let reloads = sim.machine("workers-0").reloads;
    sim.machine("heads-2").cut_off = true;
    sim.lose_store();
    sim.run_for(120);
    assert_eq!(sim.machine("workers-0").reloads, reloads);
    sim.machine("heads-2").cut_off = false;
    sim.run_until_ready();

    sim.world.removed.push(name("heads-2"));
    remove(&mut sim, "heads-2").unwrap();
    sim.run_for(120);
    assert_eq!(backends_of_worker(&mut sim), ["heads-0", "heads-1"]);
}

#[test]
fn a_workers_backends_follow_a_servers_new_address_while_there_is_no_api() {
    let mut sim = formed_with_local_balancers();
    sim.machine("heads-1").cut_power();
    sim.machine("heads-2").cut_power();
    sim.run_for(60);
    let moved: IpAddr = "10.0.0.99".parse().unwrap();
    sim.machine("heads-0").facts.addresses[0].address = moved.to_string();
    sim.run_for(10);
    assert_eq!(sim.machine("workers-0").backends[&name("heads-0")], moved);
}

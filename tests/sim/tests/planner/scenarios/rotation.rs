//! Who is named before a CA is dropped, and what an earlier certificate is worth to a new store.

use std::collections::BTreeSet;

use muster::secrets::Stage;
use muster_core::model::Reason;
use muster_core::planner::{Admission, Application, Issuer};
use muster_core::spec::{Approval, Pool};
use muster_proto::v1::Phase;
use muster_proto::{Digest, capability};

use super::{disks, formed, name};
use crate::sim::{self, Sim};

fn with_keys() -> Sim {
    let mut sim = formed();
    sim.make_keys();
    sim
}

fn index_of(sim: &Sim, machine: &str) -> usize {
    let mut machines = sim.world.machines.iter();
    machines.position(|it| it.name == name(machine)).unwrap()
}

fn locked_out(sim: &Sim) -> BTreeSet<muster_proto::NodeName> {
    let machines = sim.world.machines.iter();
    let locked_out = machines.filter(|machine| sim.is_locked_out(machine));
    locked_out.map(|machine| machine.name.clone()).collect()
}

fn give_old_agent(sim: &mut Sim, machine: &str) {
    sim.machine(machine).lacks = Some(capability::TRUST);
    sim.machine(machine).crash_agent();
}

#[test]
fn exactly_the_nodes_that_never_stored_the_new_ca_are_named_and_new_user_data_lets_them_in() {
    let mut sim = with_keys();
    let before = disks(&sim);
    give_old_agent(&mut sim, "lb-0");
    sim.machine("workers-0").cut_off = true;
    sim.run_for(40);
    sim.advance_rotation();
    sim.run_for(5);
    sim.machine("workers-1").cut_off = true;
    sim.advance_rotation();
    sim.start_coordinator();
    sim.run_for(40);

    let named = sim.advance_rotation();
    assert_eq!(named, [name("lb-0"), name("workers-0")].into());
    assert_eq!(locked_out(&sim), named);
    for machine in ["lb-0", "workers-0"] {
        sim.give_user_data(index_of(&sim, machine), Stage::UseNew);
    }
    sim.machine("workers-0").cut_off = false;
    sim.machine("workers-1").cut_off = false;
    sim.run_until_ready();
    assert_eq!(disks(&sim), before);
}

#[test]
fn an_undo_names_an_old_agent_with_new_user_data_and_not_a_node_that_was_away_throughout() {
    let mut sim = with_keys();
    sim.machine("workers-0").cut_off = true;
    sim.run_for(40);
    sim.advance_rotation();
    sim.advance_rotation();
    sim.give_user_data(index_of(&sim, "workers-1"), Stage::UseNew);
    give_old_agent(&mut sim, "workers-1");
    sim.run_for(40);
    sim.reverse_rotation();
    assert_eq!(sim.reverse_rotation(), [name("workers-1")].into());
    assert_eq!(locked_out(&sim), [name("workers-1")].into());
}

fn pool<'a>(sim: &'a mut Sim, name: &str) -> &'a mut Pool {
    sim.spec.pools.get_mut(&name.parse().unwrap()).unwrap()
}

/// A machine with a key that no store has listed asks for a worker's place.
fn ask_with_certificate(sim: &mut Sim, node: &str, issuer: Issuer) -> Admission {
    let pool = "workers".parse::<muster_proto::PoolName>().unwrap();
    let application = Application {
        previous: Some((pool.clone(), name(node))),
        token: Err("it has none".to_owned()),
        ..sim::application(Digest::of("unlisted"), name(node), pool)
    };
    let admission = sim.operate(|planner, _, now| planner.enrol_with(application, issuer, now));
    admission.unwrap()
}

#[test]
fn after_a_lost_store_only_a_node_of_the_cluster_gets_past_its_pools_rules() {
    let rules: [fn(&mut Pool); 3] = [
        |pool| pool.approval = Approval::Manual,
        |pool| pool.allow_from = vec!["192.0.2.0/24".parse().unwrap()],
        |pool| {
            pool.count = 1;
            pool.max = Some(1);
        },
    ];
    for rule in rules {
        let mut sim = formed();
        rule(pool(&mut sim, "workers"));
        sim.lose_store();
        sim.run_for(60);
        sim.expect("workers-0", Phase::Ready, "");
        sim.expect("workers-1", Phase::Ready, "");
        let admission = ask_with_certificate(&mut sim, "long-gone", Issuer::Trusted);
        assert!(matches!(admission, Admission::Pending(_)), "{admission:?}");
    }
}

#[test]
fn servers_that_need_approval_come_back_with_a_backup_or_after_one_is_approved() {
    for has_backup in [true, false] {
        let mut sim = formed();
        pool(&mut sim, "heads").approval = Approval::Manual;
        if has_backup {
            sim.restore(sim.store.clone());
            sim.start_coordinator();
        } else {
            sim.lose_store();
            sim.run_for(30);
            sim.expect("heads-1", Phase::Pending, "needs approval");
            sim.operate(|planner, _, now| planner.approve(&name("heads-1"), None, now))
                .unwrap();
        }
        sim.run_until_ready();
        sim.run_for(40);
        assert!(sim.store.cluster.absent_keys.is_empty());
    }
}

#[test]
fn a_certificate_of_the_outgoing_ca_does_not_take_the_name_of_a_node() {
    let mut sim = formed();
    sim.machine("workers-1").cut_off = true;
    sim.lose_store();
    sim.run_for(60);
    assert_eq!(
        ask_with_certificate(&mut sim, "workers-1", Issuer::Outgoing),
        Admission::Pending(Reason::OutgoingCertificate(name("workers-1")))
    );
    let admission = ask_with_certificate(&mut sim, "workers-1", Issuer::Trusted);
    assert!(matches!(admission, Admission::Admitted { .. }));
}

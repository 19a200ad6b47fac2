//! Tests on the nodes fail, and the status names the cause at the end where it lies.

use muster_proto::v1::Phase;

use super::{formed, name};
use crate::sim::{self, Sim};

/// The nodes that have a problem, each with its sentence.
fn problems(sim: &Sim) -> Vec<String> {
    let problems = sim.status().problems.into_iter();
    problems.map(|problem| problem.summary).collect()
}

/// Within a minute this is the only problem, and it goes away once the machine is mended.
#[track_caller]
fn expect_only(sim: &mut Sim, node: &str, sentence: &str) {
    sim.run_until(60, |sim| problems(sim) == [format!("{node}: {sentence}")]);
    sim.machine(node).dropped_ports.clear();
    sim.machine(node).faults.clear();
    sim.run_until(20, |sim| problems(sim).is_empty());
}

#[test]
fn a_dropped_port_is_laid_at_the_machine_that_drops_it() {
    let mut sim = formed();
    sim.machine("workers-0").dropped_ports = vec![6443];
    expect_only(
        &mut sim,
        "workers-0",
        "it cannot reach 10.0.0.4:6443 (there is no answer), though 4 other nodes can; check its firewall and routes",
    );

    sim.machine("heads-2").dropped_ports = vec![2380];
    expect_only(
        &mut sim,
        "heads-2",
        "it cannot reach etcd on heads-0 and heads-1 at port 2380 (there is no answer); check the firewalls at both ends",
    );

    sim.machine("workers-1").dropped_ports = vec![10250];
    sim.run_until(60, |sim| !problems(sim).is_empty());
    sim.expect(
        "workers-1",
        Phase::Ready,
        "cannot reach its kubelet at port 10250",
    );
}

#[test]
fn a_machine_that_is_off_is_not_taken_for_a_firewall_and_its_clients_wait_for_it() {
    let mut sim = formed();
    sim.machine("heads-2").cut_power();
    sim.machine("workers-1").cut_power();
    for _ in 0..60 {
        sim.run_for(1);
        assert!(
            !problems(&sim).concat().contains("firewall"),
            "{:?}",
            problems(&sim)
        );
    }

    sim.machine("lb-0").cut_power();
    let chain = "workers-0 waits for the endpoint, which waits for lb-0, which is waiting: its agent is not connected";
    sim.run_until(60, |sim| {
        problems(sim).iter().any(|it| it.starts_with(chain))
    });
}

#[test]
fn a_fault_of_the_machine_is_named_once_it_has_lasted_and_before_what_it_causes() {
    let mut sim = formed();
    sim.machine("workers-0").faults = "stopped\tcontainerd\t\t\n".into();
    sim.run_for(3);
    sim.machine("workers-0").faults.clear();
    for _ in 0..40 {
        sim.run_for(1);
        assert_eq!(problems(&sim), [""; 0]);
    }

    sim.machine("workers-0").faults =
        "exiting\tkubelet\tno space\t\nfull\t/var/lib/kubelet\t\t\n".into();
    let full = "it has no space left for /var/lib/kubelet; delete files there, or grow that disk";
    expect_only(&mut sim, "workers-0", full);

    let log = "/var/log/pods/kube-system_kube-scheduler/0.log";
    sim.machine("heads-1").faults =
        format!("pod\tkube-scheduler\tCrashLoopBackOff: unknown flag\t{log}\n");
    sim.run_until(60, |sim| !problems(sim).is_empty());
    sim.run_for(1);
    sim.expect(
        "heads-1",
        Phase::Ready,
        "its kube-scheduler pod does not start (CrashLoopBackOff: unknown flag)",
    );
    let options = sim
        .planner
        .as_ref()
        .unwrap()
        .log_options_of(&name("heads-1"));
    assert_eq!(options.unwrap().files, [log]);

    sim.machine("heads-1").clock_offset = 3600;
    sim.run_for(10);
    sim.expect(
        "heads-1",
        Phase::Ready,
        "its clock is 1h ahead of the coordinator's",
    );
}

#[test]
fn a_node_cannot_put_its_own_words_into_a_command_or_a_secret_into_the_status() {
    let mut sim = formed();
    sim.machine("workers-0").faults = "stopped\tkubelet; rm -rf /\t\t\n".into();
    sim.run_for(60);
    assert_eq!(sim.advice(), [""; 0]);

    let password = sim::join_secrets().agent_token;
    sim.machine("workers-0").faults =
        format!("exiting\tkubelet\tbad token {}\t\n", password.expose());
    expect_only(
        &mut sim,
        "workers-0",
        "its kubelet keeps exiting (bad token <secret>); mend that, and start it",
    );
}

#[test]
fn a_join_that_cannot_finish_is_a_problem_within_30_seconds() {
    let mut sim = formed();
    super::apply(&mut sim, |spec| super::workers(spec).count = 3).unwrap();
    let worker = sim.world.add("workers-2", "workers");
    worker.faults = "exiting\tkubelet\tunknown flag: --container-runtime\t\n".into();
    worker.on = true;
    sim.run_until(30, |sim| problems(sim).concat().contains("unknown flag"));
    sim.expect(
        "workers-2",
        Phase::Applying,
        "joining the cluster cannot finish: its kubelet keeps exiting",
    );
}

#[test]
fn no_node_has_more_tests_in_a_larger_fleet_and_every_kubelet_has_its_turn() {
    let most_probes = |sim: &Sim| {
        sim.world
            .machines
            .iter()
            .map(|it| it.agent.probes.len())
            .max()
    };
    let [mut small, mut large] =
        [65, 90].map(|workers| Sim::formed(sim::standard_spec(1, workers)));
    small.run_for(21);
    large.run_for(21);
    assert_eq!(most_probes(&large), most_probes(&small));

    large.machine("workers-9").dropped_ports = vec![10250];
    large.run_until(80, |sim| problems(sim).concat().contains("port 10250"));
}

#[test]
fn an_agent_that_cannot_test_connections_still_works_and_is_diagnosed_by_its_machine() {
    let mut sim = Sim::new(1, sim::standard_spec(3, 2));
    sim.machine("workers-0").lacks = Some(muster_proto::capability::CONNECT);
    sim.boot_all();
    sim.run_until_ready();
    sim.machine("workers-0").faults = "stopped\tcontainerd\t\t\n".into();
    expect_only(
        &mut sim,
        "workers-0",
        "its containerd has stopped; start it",
    );
}

#[test]
fn a_node_that_has_lost_its_data_is_said_to_have_and_joins_again() {
    let mut sim = formed();
    sim.machine("workers-0")
        .delete_folder("/etc/kubernetes/pki/");
    sim.machine("workers-0")
        .disk
        .remove("/etc/kubernetes/kubelet.conf");
    sim.run_for(15);
    sim.expect(
        "workers-0",
        Phase::Waiting,
        "its Kubernetes data has vanished",
    );
    sim.run_until_ready();
}

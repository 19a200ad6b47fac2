//! Restores and recoveries of RKE2 and k3s, on the stand-in.

use muster_tests::lab::{LIMIT, Lab, Machine};
use muster_tests::release::Release;
use muster_tests::{example, until};
use serde_json::{Value, json};

use crate::disasters::Cluster;
use crate::{HEADS, LB, WORKERS, expect, machine};

/// A machine's own etcdutl, for which the one in the lab's etcd image will do.
const ETCDUTL: &str = "#!/bin/sh
for program in /var/lib/lab/layers/*/usr/local/bin/etcdutl; do exec \"$program\" \"$@\"; done
";

/// A spec with Secrets encrypted at rest, for machines without a registry. Pods run on workers only.
/// The distro's own snapshots are compressed and go to S3, which muster's must not.
fn spec_of(lab: &Lab, distro: &'static str) -> Value {
    lab.bake("/etc/standin-airgap", "");
    let config =
        json!({"secrets-encryption": true, "etcd-snapshot-compress": true, "etcd-s3": true});
    let taint = "node-role.kubernetes.io/control-plane:NoSchedule";
    let mut spec = json!({
        "version": 1,
        "name": "lab",
        "kubernetes": {"config": config},
        "pools": {
            "lb": {"roles": ["load-balancer"], "count": 1},
            "heads": {"roles": ["control-plane", "etcd"], "count": 3, "taints": [taint]},
            "workers": {"roles": ["worker"]},
        },
    });
    Release::stand_in(lab, distro, 1).push(&mut spec);
    spec
}

#[test]
fn rke2_with_etcdutl_is_restored_after_all_servers_and_the_coordinator_are_lost() {
    let lab = Lab::start();
    lab.bake("/usr/local/bin/etcdutl", ETCDUTL);
    let cluster = Cluster::form(&lab, spec_of(&lab, "rke2"));
    cluster.is_restored_onto_blank_machines();
    cluster.is_restored_onto_its_own_servers();
}

#[test]
fn k3s_is_restored_after_all_servers_and_the_coordinator_are_lost() {
    let lab = Lab::start();
    Cluster::form(&lab, spec_of(&lab, "k3s")).is_restored_onto_blank_machines();
}

#[test]
fn rke2_with_etcdutl_is_recovered_from_one_server_and_the_others_return() {
    let lab = Lab::start();
    lab.bake("/usr/local/bin/etcdutl", ETCDUTL);
    let cluster = Cluster::form(&lab, spec_of(&lab, "rke2"));
    cluster.is_recovered_from_one_server();
    cluster.is_not_harmed_by_servers_that_return();
}

#[test]
fn k3s_is_recovered_from_one_server_and_the_others_return() {
    let lab = Lab::start();
    let cluster = Cluster::form(&lab, spec_of(&lab, "k3s"));
    cluster.is_recovered_from_one_server();
    cluster.is_not_harmed_by_servers_that_return();
}

/// The restored server has no API, and loses power half-way. The worker has changed its password
/// since the snapshot, as a machine does that is rebuilt under its name.
#[test]
fn split_rke2_roles_are_restored_through_a_power_cut() {
    const DATA: &str = "/srv/rke2";
    const ETCD: Machine = machine("etcd-0", "etcd", "10.77.0.25");
    let (head, worker) = (HEADS[0], WORKERS[0]);
    let lab = Lab::start();
    let mut spec = spec_of(&lab, "rke2");
    spec["kubernetes"]["config"]["data-dir"] = json!(DATA);
    spec["pools"]["heads"] = json!({"roles": ["control-plane"], "count": 1});
    spec["pools"]["etcd"] = json!({"roles": ["etcd"], "count": 1});
    lab.boot(&[LB, ETCD, head, worker], "cloud-config");
    example::apply(&lab, &spec);
    lab.wait();

    let write = |name| lab.kubectl(&["create", "secret", "generic", name]).ok();
    write("before");
    let saved = lab.muster(&["snapshot", "save", "-o", "json"]).ok();
    let saved: Value = serde_json::from_str(&saved).unwrap();
    write("after");
    let left = lab.on(ETCD, &format!("ls -A {DATA}/muster-snapshot"));
    assert_eq!(left.ok(), "");
    lab.on(worker, "rm /etc/rancher/node/password").ok();

    let name = saved["name"].as_str().unwrap();
    lab.muster(&["cluster", "restore", "--yes", name]).ok();
    let freeze = format!(
        "timeout 200 sh -c 'until [ -e {DATA}/server/db/reset-flag ]; do sleep 0.05; done' \
         && pkill -STOP -x muster-agent && ! ls {DATA}/server/db/muster-reset-*"
    );
    if let Err(failure) = lab.on(ETCD, &freeze).result() {
        panic!("{failure}\n{}", lab.muster(&["status"]).stdout);
    }
    lab.power("power-cut", ETCD);
    lab.power("power-on", ETCD);

    lab.node(worker, "waiting", "Node password rejected");
    let password = format!("{}.node-password.rke2", worker.name);
    let forget = ["delete", "secret", "--namespace=kube-system", &password];
    until(LIMIT, || lab.kubectl(&forget).result());
    lab.wait();
    expect::ready_nodes(&lab, &[ETCD, head, worker]);
    let secrets = lab.kubectl(&["get", "secrets", "--output=name"]).ok();
    assert_eq!(secrets, "secret/before\n");
}

#[test]
fn a_k3s_server_under_openrc_is_restored_in_place() {
    let (head, worker) = (HEADS[0].with_openrc(), WORKERS[0].with_openrc());
    let lab = Lab::start();
    let mut spec = spec_of(&lab, "k3s");
    spec["pools"]["heads"]["count"] = json!(1);
    lab.boot(&[LB, head, worker], "cloud-config");
    example::apply(&lab, &spec);
    lab.wait();
    expect::a_pod_runs(&lab, "steady");
    let processes_of_pods = || lab.on(worker, "pgrep -fx 'sleep 3600'").ok();
    let pods = processes_of_pods();

    let saved = lab.muster(&["snapshot", "save", "-o", "json"]).ok();
    let saved: Value = serde_json::from_str(&saved).unwrap();
    lab.kubectl(&["create", "secret", "generic", "after"]).ok();
    let name = saved["name"].as_str().unwrap();
    lab.muster(&["cluster", "restore", "--yes", name]).ok();
    lab.wait();
    assert_eq!(lab.kubectl(&["get", "secrets", "--output=name"]).ok(), "");
    assert_eq!(processes_of_pods(), pods);
    expect::a_pod_runs(&lab, "after-restore");
}

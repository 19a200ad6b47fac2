//! Four machines with Soft-RoCE run the real `ib_write_bw`. They have no Kubernetes.

use muster_tests::lab::{COORDINATOR, Machine};
use muster_tests::{example, find_node, until};
use serde_json::{Value, json};

use crate::LIMIT;
use crate::cluster::{Cluster, RDMA_UNIT};

const fn node(name: &'static str, address: &'static str) -> Machine {
    Machine {
        name,
        pool: "gpu",
        address,
        init: "debian-12",
    }
}

const NODES: [Machine; 4] = [
    node("gpu-0", "10.77.0.30"),
    node("gpu-1", "10.77.0.31"),
    node("gpu-2", "10.77.0.32"),
    node("gpu-3", "10.77.0.33"),
];
/// Every link is held to this, so that no figure depends on how busy the host is.
const SOUND_RATE: &str = "12mbit";
const THROTTLED_RATE: &str = "4mbit";
/// RoCE v2 travels in UDP datagrams to this port.
const DROP_RDMA: &str = "iptables --wait -I INPUT -p udp --dport 4791 -j DROP";

fn limit(rate: &str) -> String {
    format!("tc qdisc replace dev eth0 root tbf rate {rate} burst 32kb limit 1mb")
}

/// Each node's verdict, in the order of their names.
fn verdicts(cluster: &Cluster) -> Vec<Value> {
    println!("{}", cluster.lab.muster(&["fabric", "report"]).ok());
    let report = cluster.lab.muster(&["fabric", "report", "-o", "json"]).ok();
    let report: Value = serde_json::from_str(&report).unwrap();
    let nodes = report["nodes"].as_array().unwrap().iter();
    nodes
        .map(|node| node["ports"][0]["verdict"].clone())
        .collect()
}

fn comes_to(cluster: &Cluster, machine: Machine, phase: &str, words: &str) {
    let node = until(LIMIT, || {
        find_node(&cluster.lab.status()?, machine.name, phase, words)
    });
    println!("{}: {}", machine.name, node["reason"]);
}

#[test]
fn a_throttled_port_and_one_that_drops_rdma_are_named_and_held_until_they_are_mended() {
    let cluster = Cluster::new();
    let lab = &cluster.lab;
    let coordinator = Machine {
        name: "coordinator",
        pool: "",
        address: COORDINATOR,
        init: "systemd",
    };
    lab.boot_with(coordinator, &lab.muster(&["user-data", "--serve"]).ok());
    // The hook holds each machine until its link is as the test wants it.
    let script = "systemctl enable --now rxe; until [ -e /run/cabled ]; do sleep 1; done";
    let spec = json!({"version": 1, "name": "fabric", "kubernetes": {"distro": "none"}, "pools": {"gpu": {
        "count": NODES.len(),
        "infiniband": {"link": "roce", "test": {}},
        "host": {
            "modules": ["rdma_rxe"],
            "packages": ["iptables"],
            "files": {"/etc/systemd/system/rxe.service": {"content": RDMA_UNIT}},
        },
        "hooks": [{"name": "rxe", "at": "pre-install", "script": script}],
    }}});
    lab.write("cluster.yaml", spec.to_string());
    example::apply(lab, &spec);
    let boot = |machines: &[Machine]| {
        for machine in machines {
            lab.write(&format!("lab/{}.cores", machine.name), "1");
        }
        lab.boot(machines, "cloud-config");
    };
    let cable = |machine: Machine, script: &str| {
        cluster.await_success(machine, "test -e /sys/class/infiniband/rxe0");
        cluster.ask(machine, &format!("{script} && touch /run/cabled"));
    };
    let test_again = |machine: Machine| {
        lab.muster(&["fabric", "test", machine.name, "--yes"]).ok();
        comes_to(&cluster, machine, "configured", "nothing more is asked");
        assert_eq!(verdicts(&cluster), ["passed"; 4]);
    };

    let throttled = NODES[2];
    boot(&NODES);
    for machine in NODES {
        let is_throttled = machine.name == throttled.name;
        cable(
            machine,
            &limit(if is_throttled {
                THROTTLED_RATE
            } else {
                SOUND_RATE
            }),
        );
    }
    comes_to(&cluster, throttled, "waiting", "rxe0/1 is slow");
    assert_eq!(verdicts(&cluster), ["passed", "passed", "slow", "passed"]);
    cluster.ask(
        throttled,
        "grep -x NCCL_IB_ROCE_VERSION_NUM=2 /etc/nccl.conf",
    );
    cluster.ask(throttled, &limit(SOUND_RATE));
    test_again(throttled);

    // A new machine takes the place of the first. Its partners are at work, so its test is asked for.
    let dropping = NODES[0];
    lab.power("destroy", dropping);
    lab.muster(&["node", "remove", dropping.name]).ok();
    boot(&[dropping]);
    cluster.await_success(dropping, "test -e /sys/class/infiniband/rxe0");
    cluster.ask(dropping, &format!("{} && {DROP_RDMA}", limit(SOUND_RATE)));
    lab.muster(&["fabric", "test", dropping.name, "--yes"]).ok();
    cable(dropping, "true");
    comes_to(
        &cluster,
        dropping,
        "waiting",
        "rxe0/1 carries no RDMA traffic",
    );
    assert_eq!(
        verdicts(&cluster),
        ["no-traffic", "passed", "passed", "passed"]
    );
    cluster.ask(dropping, &DROP_RDMA.replace(" -I ", " -D "));
    test_again(dropping);
}

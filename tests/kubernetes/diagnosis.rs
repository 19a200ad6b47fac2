//! A real cluster is broken in one way after another, and `explain` must name the true cause.

use muster_tests::lab::{LIMIT, Lab};
use muster_tests::{example, until};
use serde_json::json;

use crate::{HEADS, LB, WORKERS, expect};

#[track_caller]
fn explains(lab: &Lab, node: &str, causes: &[&str]) {
    let said = until(LIMIT, || {
        let said = lab.muster(&["explain", node]).result()?;
        if causes.iter().all(|cause| said.contains(cause)) {
            Ok(said)
        } else {
            Err(said)
        }
    });
    println!("{}\n{said}", lab.muster(&["status"]).ok());
}

#[test]
fn explain_follows_a_failed_hook_a_taken_port_a_crashing_kubelet_and_a_dead_server_to_the_root() {
    let (lab, head, worker) = (Lab::start(), HEADS[0], WORKERS[0]);
    let mut spec = example::of_the_lab(&lab);
    let script = "echo 'mounting with {{ secrets.password }}'; test -e /dev/scratch || { echo 'cannot find /dev/scratch' >&2; exit 3; }";
    lab.write("password", "hunter2-of-the-lab");
    spec["secrets"] = json!({"password": {"file": "password"}});
    spec["pools"]["heads"] = json!({"roles": ["control-plane", "etcd"], "hooks": [{"name": "scratch", "at": "pre-install", "template": true, "script": script}]});
    spec["pools"]["workers"]["count"] = json!(1);
    lab.boot(&[LB, head, worker], "cloud-config");
    example::apply(&lab, &spec);
    explains(
        &lab,
        worker.name,
        &[
            "worker-0 waits for the API, which waits for head-0, where hook:scratch failed",
            "exit status: 3: cannot find /dev/scratch",
            "mounting with <secret>",
            "muster node retry head-0",
        ],
    );
    lab.muster(&["wait"]).fails(1, "cannot find /dev/scratch");

    lab.on(head, "touch /dev/scratch; systemd-run --unit=squatter python3 -m http.server 10259; until ss -ltn | grep -q 10259; do sleep 0.1; done").ok();
    lab.muster(&["node", "retry", head.name]).ok();
    explains(
        &lab,
        LB.name,
        &[
            "lb waits for the API, which waits for head-0, where command:kubeadm-preflight failed",
            "Port 10259 is in use",
        ],
    );
    lab.on(head, "systemctl stop squatter").ok();
    lab.muster(&["node", "retry", head.name]).ok();
    lab.wait();
    assert!(
        lab.muster(&["logs", head.name])
            .ok()
            .contains("control-plane has initialized successfully")
    );
    assert!(
        lab.muster(&["events"])
            .ok()
            .contains("kubeconfig owner from 10.77.0.1")
    );
    expect::never_shown(&lab, &[head], "hunter2-of-the-lab");

    lab.on(
        worker,
        "echo 'maxPods: many' >>/var/lib/kubelet/config.yaml; systemctl restart kubelet",
    )
    .ok();
    lab.on(LB, "systemctl stop haproxy").ok();
    explains(
        &lab,
        LB.name,
        &[
            "its haproxy has stopped",
            "muster exec lb -- systemctl start haproxy",
            "Log of haproxy on lb",
        ],
    );
    lab.on(LB, "systemctl start haproxy").ok();
    explains(
        &lab,
        worker.name,
        &[
            "its kubelet keeps exiting",
            "Log of kubelet on worker-0",
            "maxPods",
        ],
    );

    lab.power("power-cut", head);
    explains(
        &lab,
        worker.name,
        &[
            "which waits for head-0, which is waiting: its agent is not connected",
            "Last output of head-0",
        ],
    );
}

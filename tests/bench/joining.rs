//! One more worker joins a running cluster: by its agent, and by `kubeadm join` with a token at hand.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Instant;

use muster_tests::lab::{COORDINATOR, Lab, Machine};
use serde_json::{Value, json};

use crate::figures::{Samples, Target, alone, beside};
use crate::formation::{await_boot, hold_agents};
use crate::interleave;

const HEAD: Machine = Machine {
    name: "head",
    pool: "heads",
    address: COORDINATOR,
    init: "systemd",
};
const POOLS: &str =
    "pools={heads: {roles: [control-plane, etcd]}, workers: {roles: [worker], count: 0}}";
const START_AGENT: &str = "touch /run/go && systemctl start muster-agent";

fn worker(number: usize) -> Machine {
    Machine {
        name: format!("worker-{number}").leak(),
        pool: "workers",
        address: format!("10.77.0.{}", 30 + number).leak(),
        init: "systemd",
    }
}

/// The seconds from the start of the script until the machine's Node is Ready.
fn time_join(lab: &Lab, machine: Machine, script: &str) -> f64 {
    await_boot(lab, &[machine]);
    let template = r#"--output=go-template={{.metadata.name}} {{range .status.conditions}}{{if eq .type "Ready"}}{{.status}}{{end}}{{end}}{{"\n"}}"#;
    let mut watch = lab.kubectl_command();
    watch.args(["get", "nodes", "--watch", "--request-timeout=5m", template]);
    let mut watch = watch.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    lines.next();

    let started = Instant::now();
    let seconds = std::thread::scope(|scope| {
        scope.spawn(|| lab.on(machine, script).ok());
        let ready = format!("{} True", machine.name);
        assert!(lines.any(|line| line.unwrap() == ready));
        started.elapsed().as_secs_f64()
    });
    watch.kill().unwrap();
    watch.wait().unwrap();
    // Machines that stayed would slow the later rounds.
    lab.power("destroy", machine);
    seconds
}

/// Discovery by file does not wait for the cluster to sign its cluster-info.
fn by_hand(lab: &Lab) -> String {
    let spec = std::fs::read_to_string(lab.file("cluster.yaml")).unwrap();
    let spec: Value = serde_saphyr::from_str(&spec).unwrap();
    let token = lab.on(HEAD, "kubeadm token create").ok();
    let ca = lab.on(HEAD, "base64 -w0 /etc/kubernetes/pki/ca.crt").ok();
    let server = format!("https://{COORDINATOR}:6443");
    let discovery = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority-data": ca}}],
        "users": [{"name": "join", "user": {"token": token.trim()}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "join"}}],
        "current-context": "lab",
    });
    let join = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "JoinConfiguration",
        "nodeRegistration": spec["kubernetes"]["config"]["nodeRegistration"],
        "discovery": {"file": {"kubeConfigPath": "/run/discovery.yaml"}, "tlsBootstrapToken": token.trim()},
    });
    format!(
        "echo '{discovery}' >/run/discovery.yaml && echo '{join}' >/run/join.yaml && \
         sysctl net.ipv4.ip_forward=1 && kubeadm join --config /run/join.yaml"
    )
}

pub fn measure() {
    let lab = Lab::start();
    hold_agents(&lab);
    lab.boot(&[HEAD], "cloud-config");
    await_boot(&lab, &[HEAD]);
    lab.on(HEAD, START_AGENT).ok();
    lab.muster(&["apply", "--set", POOLS]).ok();
    lab.wait();

    let script = by_hand(&lab);
    let [own, baseline] = std::array::from_fn(|_| Samples::default());
    let mut even = (0..).step_by(2).map(worker);
    let mut odd = (1..).step_by(2).map(worker);
    interleave([
        &mut || {
            let machine = even.next().unwrap();
            lab.boot(&[machine], "cloud-config");
            own.add(time_join(&lab, machine, START_AGENT));
        },
        &mut || {
            let machine = odd.next().unwrap();
            lab.boot_with(machine, "#cloud-config\n{}\n");
            baseline.add(time_join(&lab, machine, &script));
        },
    ]);
    beside(
        "One more worker is Ready, against `kubeadm join`",
        " s",
        &own,
        &baseline,
        Target::None,
    );
    alone(
        "The time that muster adds",
        " s",
        &own.less(&baseline),
        None,
        Target::AtMost(0.5),
    );
}

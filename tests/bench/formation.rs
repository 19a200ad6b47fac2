//! The lab's cluster, made by muster, by a script that wastes no time, and over SSH.
//! Each starts from machines that have booted, and ends when all have joined and are Ready.

use std::process::Command;
use std::time::Instant;

use muster_tests::lab::{COORDINATOR, LIMIT, Lab, Machine};
use muster_tests::programs::{Ran, repository};
use muster_tests::until;
use serde_json::{Value, json};

use crate::figures::{Samples, Target, beside};
use crate::{interleave, tool};

const fn machine(name: &'static str, pool: &'static str, address: &'static str) -> Machine {
    Machine {
        name,
        pool,
        address,
        init: "systemd",
    }
}

pub const MACHINES: [Machine; 6] = [
    machine("lb", "lb", COORDINATOR),
    machine("head-0", "heads", "10.77.0.20"),
    machine("head-1", "heads", "10.77.0.21"),
    machine("head-2", "heads", "10.77.0.22"),
    machine("worker-0", "workers", "10.77.0.30"),
    machine("worker-1", "workers", "10.77.0.31"),
];
const SSHD: &str = "useradd --system sshd && mkdir -p /run/sshd && chmod 600 /opt/ssh/key && \
    systemd-run -E LD_LIBRARY_PATH=/opt/ssh/lib /opt/ssh/sshd -D -f /dev/null -h /opt/ssh/key -o AuthorizedKeysFile=/opt/ssh/key.pub -o StrictModes=no";

fn on_all(lab: &Lab, script: &str) {
    on_each(lab, &MACHINES, script);
}

pub fn on_each(lab: &Lab, machines: &[Machine], script: &str) {
    std::thread::scope(|scope| {
        for &machine in machines {
            scope.spawn(move || until(LIMIT, || lab.on(machine, script).result()));
        }
    });
}

pub fn await_boot(lab: &Lab, machines: &[Machine]) {
    on_each(
        lab,
        machines,
        "cloud-init status --wait && systemctl is-active containerd",
    );
}

/// No machine's agent starts before it has the file /run/go.
pub fn hold_agents(lab: &Lab) {
    lab.bake(
        "/etc/systemd/system/muster-agent.service.d/later.conf",
        "[Unit]\nConditionPathExists=/run/go\n",
    );
}

fn by_muster() -> f64 {
    let lab = Lab::start();
    hold_agents(&lab);
    lab.boot(&MACHINES, "cloud-config");
    await_boot(&lab, &MACHINES);
    lab.muster(&[
        "apply",
        "--set",
        "pools.workers={roles: [worker], count: 2}",
    ])
    .ok();
    let started = Instant::now();
    on_all(&lab, "touch /run/go && systemctl start muster-agent");
    lab.muster(&["wait", "--timeout", "5m"]).ok();
    started.elapsed().as_secs_f64()
}

/// kubeadm's documents for each node, with the settings of the lab's spec.
fn write_configs(lab: &Lab) {
    let spec: Value =
        serde_saphyr::from_str(&std::fs::read_to_string(lab.file("cluster.yaml")).unwrap())
            .unwrap();
    let (kubernetes, random) = (&spec["kubernetes"], |bytes| {
        hex::encode(Vec::from_iter((0..bytes).map(|_| fastrand::u8(..))))
    });
    let (token, key) = (format!("{}.{}", random(3), random(8)), random(32));
    let document = |kind: &str, mut own: Value| {
        let version = if kind == "KubeletConfiguration" {
            "kubelet.config.k8s.io/v1beta1"
        } else {
            "kubeadm.k8s.io/v1beta4"
        };
        (own["apiVersion"], own["kind"]) = (json!(version), json!(kind));
        own.as_object_mut().unwrap().extend(
            kubernetes["config"][kind]
                .as_object()
                .cloned()
                .unwrap_or_default(),
        );
        format!("---\n{}", serde_saphyr::to_string(&own).unwrap())
    };
    let registration = &kubernetes["config"]["nodeRegistration"];
    let cluster = json!({
        "kubernetesVersion": kubernetes["version"],
        "controlPlaneEndpoint": format!("{COORDINATOR}:6443"),
        "networking": {"podSubnet": kubernetes["pod-cidrs"][0]},
    });
    let init = [
        document(
            "InitConfiguration",
            json!({"nodeRegistration": registration, "bootstrapTokens": [{"token": token}], "certificateKey": key}),
        ),
        document("ClusterConfiguration", cluster),
        document("KubeletConfiguration", json!({})),
    ];
    let discovery =
        json!({"file": {"kubeConfigPath": "/run/discovery.yaml"}, "tlsBootstrapToken": token});
    let mut join = json!({"nodeRegistration": registration, "discovery": discovery});
    lab.write("init.yaml", init.concat());
    lab.write("worker.yaml", document("JoinConfiguration", join.clone()));
    join["controlPlane"] = json!({"certificateKey": key});
    lab.write("server.yaml", document("JoinConfiguration", join));
    lab.write("token", token);
}

fn bake_sshd(lab: &Lab) {
    let script = r#"mkdir -p lab/baked/opt/ssh/lib && "$0/usr/bin/ssh-keygen" -q -t ed25519 -N '' -f key &&
        cp key key.pub "$0/usr/sbin/sshd" lab/baked/opt/ssh && cp "$0"/usr/lib/*/libwrap.so.0 "$0"/usr/lib/*/libnsl.so.2 lab/baked/opt/ssh/lib"#;
    Ran::of(
        Command::new("sh")
            .args(["-c", script])
            .arg(tool("debian"))
            .current_dir(lab.file("")),
    )
    .ok();
}

fn by_script(way: &str) -> f64 {
    let lab = Lab::start();
    write_configs(&lab);
    bake_sshd(&lab);
    std::thread::scope(|scope| {
        MACHINES.iter().for_each(|machine| {
            drop(scope.spawn(|| lab.boot_with(*machine, "#cloud-config\n{}\n")))
        })
    });
    await_boot(&lab, &MACHINES);
    if way == "ssh" {
        on_all(&lab, SSHD);
        on_all(&lab, "ss -ltn | grep -q ':22 '");
    }
    let started = Instant::now();
    Ran::of(
        lab.operator(&repository().join("tests/bench/formation"))
            .arg(way),
    )
    .ok();
    started.elapsed().as_secs_f64()
}

pub fn measure() {
    let [own, script, ssh] = std::array::from_fn(|_| Samples::default());
    interleave([
        &mut || own.add(by_muster()),
        &mut || script.add(by_script("direct")),
        &mut || ssh.add(by_script("ssh")),
    ]);
    beside(
        "Three servers and two workers are Ready, against a script",
        " s",
        &own,
        &script,
        Target::AtMost(0.9),
    );
    beside(
        "The same, against provisioners over SSH",
        " s",
        &own,
        &ssh,
        Target::Under(1.0),
    );
}

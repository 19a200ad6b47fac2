//! What the stages share: a lab with its mirrors, and the starter spec adapted to it.

use muster_tests::example;
use muster_tests::lab::{Lab, Machine};
use muster_tests::programs::{Background, repository};
use muster_tests::until;
use serde_json::{Value, json};

use crate::{LIMIT, emulation};

/// In the lab's registry.
pub const BUSYBOX: &str = "registry.k8s.io/busybox:lab";

/// Gives a machine a real RDMA device, which the kernel runs in software over Ethernet.
pub const RDMA_UNIT: &str = "\
[Unit]
Description=An RDMA device on eth0
After=systemd-modules-load.service systemd-networkd.service

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=rdma link add rxe0 type rxe netdev eth0

[Install]
WantedBy=multi-user.target
";

pub struct Cluster {
    _mirrors: Background,
    pub lab: Lab,
    /// What `muster init` wrote, with the lab's pools, mirror and network add-on.
    pub spec: Value,
}

impl Cluster {
    pub fn new() -> Self {
        let lab = Lab::start();
        let mirrors = Background::start(&mut lab.command("mirrors"), lab.file("mirrors.log"));
        mirrors.says("the mirrors are ready");

        // The lab's own spec is for machines that share a kernel. Without it, `init` writes the starter.
        std::fs::remove_file(lab.file("cluster.yaml")).unwrap();
        lab.muster(&["init"]).ok();
        let mut spec = example::of_the_lab(&lab);
        let network = std::fs::read_to_string(repository().join("tests/lab/vm/network.yaml"));
        spec["addons"] =
            json!([{"name": "network", "manifest": network.unwrap(), "template": true}]);
        spec["artifacts"]["mirror"] = json!("http://10.77.0.1/kubernetes");
        spec["pools"] = pools();
        emulation::allow_for(&mut spec);
        Self {
            _mirrors: mirrors,
            lab,
            spec,
        }
    }

    /// Runs a script on the machine, and returns its output without the final line break.
    #[track_caller]
    pub fn ask(&self, machine: Machine, script: &str) -> String {
        self.lab.on(machine, script).ok().trim_end().to_owned()
    }

    /// Waits for a script to succeed on the machine.
    pub fn await_success(&self, machine: Machine, script: &str) {
        // Each connection starts a service in the machine, so most of the waiting happens there.
        let patient = format!("for try in $(seq 30); do {script} && exit; sleep 2; done; false");
        until(LIMIT, || self.lab.on(machine, &patient).result());
    }

    /// With `MUSTER_LAB_PAUSE` set, keeps a failed lab up for a look, until a file is deleted.
    pub fn pause_if_asked(&self) {
        if std::env::var_os("MUSTER_LAB_PAUSE").is_none() {
            return;
        }
        let mark = self.lab.file("paused");
        self.lab.write("paused", "");
        println!("The lab is in {}.", self.lab.file("lab").display());
        println!("Delete {} to end it.", mark.display());
        while mark.exists() {
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
    }
}

fn pools() -> Value {
    json!({
        "lb": {"roles": ["load-balancer"]},
        "heads": {
            "roles": ["control-plane", "etcd", "worker"],
            "host": {"grow": ["/"], "modules": ["dummy"]},
        },
        "workers": {
            "roles": ["worker"],
            "infiniband": {"devices": ["rxe0"]},
            "host": {
                "grow": ["/"],
                "modules": ["dummy", "rdma_rxe"],
                "files": {"/etc/systemd/system/rxe.service": {"content": RDMA_UNIT}},
            },
            "hooks": [{"name": "rxe", "at": "pre-install", "script": "systemctl enable --now rxe"}],
        },
    })
}

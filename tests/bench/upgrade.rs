//! The lab's cluster goes to the next minor version: by muster, and by the commands of kubeadm's manual.

use std::time::{Duration, Instant};

use muster_tests::lab::{Lab, Machine};
use muster_tests::web::Web;
use muster_tests::{calls, example, release};
use serde_json::{Value, json};

use crate::figures::{Samples, Target, alone, beside};
use crate::formation::{MACHINES, await_boot, on_each};
use crate::interleave;

const LIMIT: Duration = Duration::from_secs(1800);
/// The script has the new programs at hand, though muster must fetch them.
const KEEP_PROGRAMS: &str = r#"mkdir /opt/next && for name in kubeadm kubelet kubectl; do cp "$(command -v $name)" /opt/next; done"#;

#[derive(Default)]
struct Costs {
    seconds: Samples,
    failed_calls: Samples,
}

impl Costs {
    /// muster forms the cluster for both. `upgrade` gets the spec with the next version.
    fn measure(&self, upgrade: fn(&Lab, &Value)) {
        let lab = Lab::start();
        let web = Web::start(&lab);
        let mut spec = example::of_the_lab(&lab);
        let next = release::go_back_one_version(&lab, &web, &mut spec);
        lab.boot(&MACHINES, "cloud-config");
        await_boot(&lab, &MACHINES);
        on_each(&lab, nodes(), KEEP_PROGRAMS);
        example::apply(&lab, &spec);
        lab.wait();

        spec["kubernetes"]["version"] = json!(next);
        let failed = calls::count_failed(&lab, "an upgrade", || {
            let started = Instant::now();
            upgrade(&lab, &spec);
            self.seconds.add(started.elapsed().as_secs_f64());
        });
        self.failed_calls.add(failed as f64);
        let versions = "--output=jsonpath={.items[*].status.nodeInfo.kubeletVersion}";
        assert_eq!(
            lab.kubectl(&["get", "nodes", versions]).ok(),
            [&*next; 5].join(" ")
        );
    }
}

/// The servers, and then the workers.
fn nodes() -> &'static [Machine] {
    &MACHINES[1..]
}

fn by_muster(lab: &Lab, spec: &Value) {
    example::run(lab, spec, &["apply", "--yes"]).ok();
    lab.muster(&["wait", "--timeout", &format!("{}s", LIMIT.as_secs())])
        .ok();
}

fn install(name: &str) -> String {
    format!(r#"mv /opt/next/{name} "$(readlink -f "$(command -v {name})")""#)
}

/// One node at a time, as muster goes. It does not sleep, and takes no server out of the load balancer.
fn by_script(lab: &Lab, spec: &Value) {
    on_each(lab, &MACHINES, "systemctl stop muster-agent");
    let version = spec["kubernetes"]["version"].as_str().unwrap();
    let common = json!({
        "imagePullPolicy": "Never",
        "ignorePreflightErrors": ["SystemVerification", "CoreDNSUnsupportedPlugins", "CoreDNSMigration"],
        "patches": {"directory": "/etc/kubernetes/muster/patches"},
    });
    let mut config = json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "UpgradeConfiguration", "apply": common, "node": common});
    config["apply"]["kubernetesVersion"] = json!(version);
    config["apply"]["forceUpgrade"] = json!(true);

    for (index, &node) in nodes().iter().enumerate() {
        lab.kubectl(&[
            "drain",
            node.name,
            "--ignore-daemonsets",
            "--delete-emptydir-data",
        ])
        .ok();
        let verb = if index == 0 { "apply" } else { "node" };
        let commands = [
            format!("echo '{config}' >/run/upgrade.yaml"),
            install("kubeadm"),
            format!("kubeadm upgrade {verb} --config /run/upgrade.yaml"),
            install("kubelet"),
            install("kubectl"),
            "systemctl restart kubelet".to_owned(),
        ];
        lab.on(node, &commands.join(" && ")).ok();
        let has_version = format!("--for=jsonpath={{.status.nodeInfo.kubeletVersion}}={version}");
        for condition in [&*has_version, "--for=condition=Ready"] {
            lab.kubectl(&["wait", "node", node.name, condition, "--timeout=5m"])
                .ok();
        }
        lab.kubectl(&["uncordon", node.name]).ok();
    }
}

pub fn measure() {
    let [own, script] = std::array::from_fn(|_| Costs::default());
    interleave([&mut || own.measure(by_muster), &mut || {
        script.measure(by_script)
    }]);
    let what = "A kubeadm upgrade of three servers and two workers, against a script";
    beside(
        what,
        " s",
        &own.seconds,
        &script.seconds,
        Target::AtMost(1.05),
    );
    alone(
        "The same: failed API calls",
        "",
        &own.failed_calls,
        Some(&script.failed_calls),
        Target::AtMost(0.0),
    );
}

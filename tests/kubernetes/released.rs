//! The released programs form a cluster, and this build takes it over without disturbing it.

use std::path::PathBuf;
use std::process::Command;

use muster_tests::lab::{COORDINATOR_NAME, LIMIT, Lab, Machine};
use muster_tests::programs::{self, Ran};
use muster_tests::release::{self, Release};
use muster_tests::web::Web;
use muster_tests::{example, until};
use serde_json::{Value, json};

use crate::{HEADS, LB, WORKERS, expect};

const PROGRAMS: [&str; 2] = ["muster", "muster-agent"];
const FIRST_MACHINES: [Machine; 3] = [LB, HEADS[0], WORKERS[0]];

/// Puts the released programs into the image and the operator's folder, and this build's into `/opt/new`.
pub fn bake_both_releases(lab: &Lab) {
    let folder = PathBuf::from(std::env::var_os("MUSTER_RELEASED_DIR").expect(
        "MUSTER_RELEASED_DIR must name a folder with the last release's muster and muster-agent, plain or as .xz",
    ));
    let install =
        r#"if [ -e "$0" ]; then cat "$0"; else xz --decompress --stdout "$0.xz"; fi >"$1""#;
    for program in PROGRAMS {
        let baked = lab.file(&format!("lab/baked/usr/local/bin/{program}"));
        Ran::of(
            Command::new("sh")
                .args(["-c", install])
                .arg(folder.join(program))
                .arg(&baked),
        )
        .ok();
        let new = lab.file(&format!("lab/baked/opt/new/{program}"));
        Ran::of(
            Command::new("install")
                .arg("-D")
                .arg(programs::path(program))
                .arg(new),
        )
        .ok();
    }
}

pub fn released_muster(lab: &Lab, args: &[&str]) -> String {
    Ran::of(
        lab.operator(&lab.file("lab/baked/usr/local/bin/muster"))
            .args(args),
    )
    .ok()
}

/// Changes if anything on the machine is restarted or reloaded, a hook runs again, or a file that
/// muster rendered is written.
pub fn signs_of_life(lab: &Lab, machine: Machine) -> String {
    let survey = r#"
        pgrep -x 'kubelet|containerd|etcd|kube-apiserver|haproxy'
        cat /var/log/hooks
        grep -oE '"(file|place):[^"]*' /var/lib/muster-agent/journal.json | cut -d: -f2 | sort -u |
            xargs stat -c '%n %i %y' /var/log/hooks $(ls /var/lib/muster-agent/running.json 2>/dev/null)"#;
    lab.on(machine, survey).ok()
}

pub fn upgrade(lab: &Lab, machine: Machine, program: &str, service: &str) {
    let replace =
        format!("install /opt/new/{program} /usr/local/bin && systemctl restart {service}");
    lab.on(machine, &replace).ok();
}

/// Every node is ready again with nothing held from it, and nothing is due.
fn expect_calm(lab: &Lab, spec: &Value, machines: &[Machine]) {
    lab.wait();
    for machine in machines {
        assert_eq!(lab.node(*machine, "ready", "")["reason"], "");
    }
    let plan: Value =
        serde_json::from_str(&example::run(lab, spec, &["plan", "-o", "json"]).ok()).unwrap();
    assert_eq!(plan["groups"], json!([]), "{plan:#}");
    assert_eq!(plan["changed"], false);
}

fn is_taken_over_undisturbed(lab: &Lab, mut spec: Value) {
    spec["pools"]["heads"]["count"] = json!(1);
    spec["pools"]["workers"]["count"] = json!(1);
    spec["host"] = json!({"fresh-machine-id": true, "grow": ["/"], "packages": ["curl"], "files": {"/etc/kept": {"content": "kept"}}});
    spec["hooks"] = json!([{"name": "note", "at": "pre-install", "reboot": true, "when": "changed", "script": "date >>/var/log/hooks"}]);
    lab.write("spec.json", spec.to_string());
    bake_both_releases(lab);
    let boot = |machine: Machine| {
        let place: &[&str] = if machine.name == LB.name {
            &["--serve"]
        } else {
            &["--coordinator", COORDINATOR_NAME]
        };
        lab.boot_with(
            machine,
            &released_muster(lab, &[&["user-data", machine.pool], place].concat()),
        );
    };
    FIRST_MACHINES.into_iter().for_each(boot);
    released_muster(lab, &["apply", "spec.json"]);
    released_muster(lab, &["wait", "--timeout", "300s"]);
    // A reload leaves HAProxy's old processes until their connections end, which would look like a change.
    lab.on(LB, "systemctl restart haproxy").ok();
    let signs = || FIRST_MACHINES.map(|machine| signs_of_life(lab, machine));
    let before = signs();

    upgrade(lab, LB, "muster", "muster-coordinator");
    expect_calm(lab, &spec, &FIRST_MACHINES);
    example::apply(lab, &spec);
    boot(WORKERS[1]);
    lab.node(WORKERS[1], "ready", "");
    lab.on(
        WORKERS[1],
        "! cmp -s /opt/new/muster-agent /usr/local/bin/muster-agent",
    )
    .ok();
    assert_eq!(signs(), before);

    let machines = [&FIRST_MACHINES[..], &[WORKERS[1]]].concat();
    let late = signs_of_life(lab, WORKERS[1]);
    upgrade(lab, LB, "muster-agent", "muster-agent");
    until(LIMIT, || {
        lab.on(LB, "muster-agent status | grep 'the plan is applied'")
            .result()
    });
    release::agent_folder(&lab.file("dist"), &programs::path("muster-agent"));
    let upgraded = lab.muster(&["agent", "upgrade", "dist"]).ok();
    assert!(upgraded.contains("on 4 of 4 nodes"), "{upgraded}");
    expect_calm(lab, &spec, &machines);
    assert_eq!(signs(), before);
    assert_eq!(signs_of_life(lab, WORKERS[1]), late);

    let plan = example::run(lab, &spec, &["plan"]).ok();
    assert!(plan.contains("corrects /etc/haproxy/haproxy.cfg"), "{plan}");
    example::run(lab, &spec, &["apply", "--yes"]).ok();
    until(LIMIT, || {
        lab.on(LB, "test -S /var/lib/haproxy/stats").result()
    });
    expect_calm(lab, &spec, &machines);
    assert_eq!(signs()[1..], before[1..]);
    expect::ready_nodes(lab, &machines[1..]);
}

#[test]
fn a_released_kubeadm_cluster_is_taken_over_undisturbed() {
    let lab = Lab::start();
    is_taken_over_undisturbed(&lab, example::of_the_lab(&lab));
}

#[test]
fn a_released_rke2_cluster_is_taken_over_undisturbed() {
    let lab = Lab::start();
    let web = Web::start(&lab);
    let mut spec = example::of_the_lab(&lab);
    spec["kubernetes"] = json!({"config": {}});
    spec["pools"]["workers"] = json!({"roles": ["worker"]});
    Release::stand_in(&lab, "rke2", 1).mirror(&web, &mut spec);
    is_taken_over_undisturbed(&lab, spec);
}

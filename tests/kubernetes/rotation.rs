//! A cluster that the released programs have formed gets new keys, with no new machine.

use std::time::Instant;

use muster_tests::calls;
use muster_tests::lab::{COORDINATOR_NAME, LIMIT, Lab, Machine};
use muster_tests::{example, programs, release, until};
use serde_json::{Value, json};

use crate::released::{bake_both_releases, released_muster, signs_of_life, upgrade};
use crate::{HEADS, LB, WORKERS, expect, machine};

const WITH_OLD: Machine = machine("with-old", "workers", "10.77.0.32");
const WITH_NEW: Machine = machine("with-new", "workers", "10.77.0.33");
const IMPOSTOR: Machine = machine("impostor", "workers", "10.77.0.34");

fn user_data_arguments(machine: Machine) -> Vec<&'static str> {
    let place: &[&str] = if machine.name == LB.name {
        &["--serve"]
    } else {
        &["--coordinator", COORDINATOR_NAME]
    };
    // The shell form writes its token and its identity again at each boot.
    [&["user-data", machine.pool, "--format", "shell"], place].concat()
}

fn agent_says(lab: &Lab, machine: Machine, words: &str) {
    let script = format!("journalctl -u muster-agent | grep -F '{words}'");
    until(LIMIT, || lab.on(machine, &script).result());
}

#[test]
fn a_released_cluster_gets_a_new_ca_while_machines_of_the_released_image_enrol() {
    let lab = &Lab::start();
    bake_both_releases(lab);
    let mut spec = example::of_the_lab(lab);
    spec["pools"]["heads"]["count"] = json!(1);
    spec["hooks"] =
        json!([{"name": "note", "at": "pre-install", "script": "date >>/var/log/hooks"}]);
    lab.write("spec.json", spec.to_string());
    let old_user_data = released_muster(lab, &user_data_arguments(WITH_OLD));
    let old_serve = released_muster(lab, &["user-data", "--serve", "--format", "shell"]);
    for machine in [LB, HEADS[0], WORKERS[0], WORKERS[1]] {
        let user_data = released_muster(lab, &user_data_arguments(machine));
        lab.boot_with(machine, &user_data);
    }
    released_muster(lab, &["apply", "spec.json"]);
    released_muster(lab, &["wait", "--timeout", "300s"]);
    released_muster(lab, &["operator", "add", "ada", "--role", "admin"]);
    std::fs::copy(lab.file("muster.secrets"), lab.file("old.secrets")).unwrap();
    lab.on(LB, "systemctl restart haproxy").ok();
    upgrade(lab, LB, "muster", "muster-coordinator");
    release::agent_folder(&lab.file("dist"), &programs::path("muster-agent"));
    lab.muster(&["agent", "upgrade", "dist"]).ok();
    // So the machines that come midway keep their released agents.
    lab.muster(&["agent", "cancel"]).ok();
    lab.wait();
    expect::a_pod_runs(lab, "job");

    let signs = || [LB, HEADS[0], WORKERS[0]].map(|machine| signs_of_life(lab, machine));
    let before = signs();
    let timed = |args: &[&str]| {
        let started = Instant::now();
        let said = lab.muster(args).ok();
        println!("{args:?} took {:.1?}:\n{said}", started.elapsed());
        said
    };
    let failed = calls::count_failed(lab, "a rotation of the CA", || {
        lab.power("power-cut", WORKERS[1]);
        lab.node(WORKERS[1], "waiting", "not connected");
        let said = timed(&["rotate", "ca", "--until", "trust-both"]);
        assert!(said.contains(&format!("{} is offline", WORKERS[1].name)));
        lab.on(LB, "systemctl kill --signal KILL muster-coordinator")
            .ok();
        until(LIMIT, || lab.status());
        timed(&["rotate", "ca"]);

        lab.boot_with(WITH_OLD, &old_user_data);
        lab.boot_with(WITH_NEW, &lab.muster(&user_data_arguments(WITH_NEW)).ok());
        for late in [WITH_OLD, WITH_NEW] {
            lab.node(late, "ready", "");
            lab.on(late, "test ! -e /opt/muster-agent").ok();
        }
        let refused = lab.muster(&["rotate", "finish", "--yes"]);
        println!("{}", refused.stderr);
        refused.fails(
            1,
            &format!("{} has an agent that is too old", WITH_OLD.name),
        );
        refused.fails(1, &format!("{} is offline", WORKERS[1].name));
        let (warnings, locked_out) = refused.stderr.split_once("would be locked out:").unwrap();
        assert!(warnings.contains(WITH_NEW.name) && !locked_out.contains(WITH_NEW.name));

        lab.power("power-on", WORKERS[1]);
        lab.node(WORKERS[1], "ready", "");
        lab.muster(&["agent", "upgrade", "dist", "--skip", WITH_NEW.name])
            .ok();
        timed(&["rotate", "finish", "--yes"]);
        lab.wait();

        // Each of these has its old user-data run again.
        lab.power("power-cut", WITH_OLD);
        lab.power("power-on", WITH_OLD);
        lab.on(LB, "systemctl restart muster-coordinator").ok();
        lab.wait();
    });
    assert_eq!(failed, 0);
    assert_eq!(signs(), before);
    let status: Value = lab.status().unwrap();
    let nodes = status["nodes"].as_array().unwrap();
    assert!(nodes.len() == 6 && nodes.iter().all(|node| node["online"] == true));

    for file in ["old.secrets", "ada.operator"] {
        lab.muster(&["--secrets", file, "status"])
            .fails(1, "has a different CA");
    }
    // This machine has the old token, and runs a coordinator with the old identity.
    lab.boot_with(IMPOSTOR, &(old_user_data + &old_serve));
    agent_says(lab, IMPOSTOR, "has a different CA");
    until(LIMIT, || {
        let as_thief = [
            "--secrets",
            "old.secrets",
            "--coordinator",
            IMPOSTOR.address,
        ];
        lab.muster(&[&as_thief[..], &["status"]].concat()).result()
    });
    lab.muster(&["--coordinator", IMPOSTOR.address, "apply", "spec.json"])
        .fails(1, "has a different CA");
    let redirect = format!(
        "echo 'coordinator: {}' >/etc/muster/agent.yaml && systemctl restart muster-agent",
        IMPOSTOR.address
    );
    lab.on(WORKERS[0], &redirect).ok();
    let refusal = format!("{}:7443 has a different CA", IMPOSTOR.address);
    agent_says(lab, WORKERS[0], &refusal);
}

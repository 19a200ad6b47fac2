//! Agents of the first release are upgraded, and bad ones are rolled back, under systemd and OpenRC.

use std::process::Command;
use std::time::Instant;

use muster_proto::Digest;
use muster_tests::calls;
use muster_tests::lab::{COORDINATOR_NAME, LIMIT, Lab, Machine};
use muster_tests::programs::{self, Ran, repository};
use muster_tests::{example, release, until};
use serde_json::{Value, json};

use crate::released::{bake_both_releases, released_muster, signs_of_life, upgrade};
use crate::{HEADS, LB, WORKERS, expect, machine};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Returns the folder's name.
fn bad_agent<'a>(lab: &Lab, kind: &'a str) -> &'a str {
    let program = lab.file("bad-agent");
    let mut compiler = Command::new("cc");
    compiler.args([
        "-static",
        &format!("-D{kind}"),
        &format!("-DVERSION=\"{VERSION}\""),
    ]);
    compiler.arg(repository().join("tests/kubernetes/bad-agent.c"));
    Ran::of(compiler.arg("-o").arg(&program)).ok();
    release::agent_folder(&lab.file(kind), &program);
    kind
}

/// The checksum of the program that runs as the machine's agent.
fn running_agent(lab: &Lab, machine: Machine) -> Result<String, String> {
    let script = "sha256sum </proc/$(pgrep -ox muster-agent)/exe";
    Ok(lab.on(machine, script).result()?[..64].to_owned())
}

fn failure(lab: &Lab) -> Result<String, String> {
    let status = lab.muster(&["agent", "status", "-o", "json"]).result()?;
    let upgrade: Value = serde_json::from_str(&status).unwrap();
    match upgrade["failure"].as_str().unwrap() {
        "" => Err(status),
        words => Ok(format!(
            "{}: {words}",
            upgrade["failed_node"].as_str().unwrap()
        )),
    }
}

fn is_upgraded_after_three_rollbacks(first: Machine) {
    let lab = &Lab::start();
    bake_both_releases(lab);
    let mut spec = example::of_the_lab(lab);
    spec["pools"]["heads"]["count"] = json!(1);
    spec["hooks"] =
        json!([{"name": "note", "at": "pre-install", "script": "date >>/var/log/hooks"}]);
    lab.write("spec.json", spec.to_string());
    let boot = |machine: Machine| {
        let place: &[&str] = if machine.name == LB.name {
            &["--serve"]
        } else {
            &["--coordinator", COORDINATOR_NAME]
        };
        let arguments = [&["user-data", machine.pool], place].concat();
        lab.boot_with(machine, &released_muster(lab, &arguments));
    };
    let machines = [LB, HEADS[0], first, WORKERS[1]];
    let others = [LB, HEADS[0], WORKERS[1]];
    machines.into_iter().for_each(boot);
    released_muster(lab, &["apply", "spec.json"]);
    released_muster(lab, &["wait", "--timeout", "300s"]);
    lab.on(LB, "systemctl restart haproxy").ok();
    upgrade(lab, LB, "muster", "muster-coordinator");
    lab.wait();
    let old = running_agent(lab, first).unwrap();
    let is_rolled_back = |words: &str| {
        let failure = until(LIMIT, || failure(lab));
        assert!(
            failure.starts_with(first.name) && failure.contains(words),
            "{failure}"
        );
        assert_eq!(running_agent(lab, first).unwrap(), old);
        for other in others {
            lab.on(other, "test ! -e /opt/muster-agent").ok();
        }
        lab.wait();
    };

    lab.muster(&["agent", "upgrade", "--no-wait", bad_agent(lab, "MUTE")])
        .ok();
    until(LIMIT, || {
        lab.on(first, "test -e /opt/muster-agent/trial").result()
    });
    lab.power("power-cut", first);
    lab.power("power-on", first);
    is_rolled_back("has stopped before the upgrade was confirmed");

    expect::a_pod_runs(lab, "job");
    let signs = || machines.map(|machine| signs_of_life(lab, machine));
    let before = signs();
    let new = Digest::of(std::fs::read(programs::path("muster-agent")).unwrap()).to_string();
    release::agent_folder(&lab.file("dist"), &programs::path("muster-agent"));
    let failed = calls::count_failed(lab, "two rollbacks and an upgrade", || {
        for (kind, words) in [("CRASH", "has stopped"), ("MUTE", "within 90 s")] {
            let started = Instant::now();
            lab.muster(&["agent", "upgrade", bad_agent(lab, kind)])
                .fails(1, "the upgrade has halted");
            println!("{kind} is rolled back after {:.0?}", started.elapsed());
            is_rolled_back(words);
        }
        let started = Instant::now();
        let said = lab.muster(&["agent", "upgrade", "dist"]).ok();
        println!("{said}after {:.0?}", started.elapsed());
    });
    assert_eq!(failed, 0);
    for machine in machines {
        assert_eq!(running_agent(lab, machine).unwrap(), new);
        lab.on(
            machine,
            &format!("sha256sum /usr/local/bin/muster-agent | grep {old}"),
        )
        .ok();
    }
    assert_eq!(signs(), before);

    // A second upgrade goes back to the first one's agent, and that lasts through a power cut.
    lab.muster(&["agent", "upgrade", "CRASH"])
        .fails(1, "the upgrade has halted");
    assert_eq!(running_agent(lab, first).unwrap(), new);
    lab.muster(&["agent", "upgrade", "dist"]).ok();
    lab.power("power-cut", first);
    lab.power("power-on", first);
    assert_eq!(until(LIMIT, || running_agent(lab, first)), new);

    let late = Machine {
        init: first.init,
        ..machine("late", "workers", "10.77.0.32")
    };
    boot(late);
    lab.node(late, "ready", "");
    assert_eq!(running_agent(lab, late).unwrap(), new);
    lab.on(late, "test /var/log/hooks -nt /opt/muster-agent/current")
        .ok();
    println!("{}", lab.muster(&["events", "--node", late.name]).ok());
}

#[test]
fn released_agents_are_upgraded_after_three_rollbacks_under_systemd() {
    is_upgraded_after_three_rollbacks(WORKERS[0]);
}

#[test]
fn released_agents_are_upgraded_after_three_rollbacks_under_openrc() {
    is_upgraded_after_three_rollbacks(WORKERS[0].with_openrc());
}

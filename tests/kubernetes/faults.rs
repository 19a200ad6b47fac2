//! Killed programs, power cuts, a silent partition and full disks.

use muster_tests::lab::{COORDINATOR, LIMIT, Lab, Machine};
use muster_tests::{example, until};
use serde_json::json;

use crate::{HEADS, LB, WORKERS, expect, machine};

/// Kills the agent, and all that it runs, the first time that it names each step. Task ids are left out of the names.
const KILLER: &str = r#"#!/bin/bash
declare -A met
journalctl --follow --lines=all --unit=muster-agent --output=cat | while read -r line; do
    [[ $line =~ running\ (.*) ]] || continue
    step=$(sed -E 's/[0-9a-f]{16}//' <<<"${BASH_REMATCH[1]}")
    [[ -z ${met[$step]} ]] || continue
    met[$step]=1
    systemctl kill --signal=KILL muster-agent && echo "$step" >>/var/log/killed
done
"#;

#[test]
fn one_cluster_forms_under_kills_at_every_step_and_outlives_power_cuts_and_a_silent_partition() {
    let (lab, worker) = (Lab::start(), WORKERS[0]);
    let nodes = [HEADS[0], HEADS[1], HEADS[2], worker];
    let all = [&nodes[..], &[LB]].concat();
    lab.bake("/usr/local/bin/killer", KILLER);
    lab.boot(&all, "cloud-config");
    all.iter().for_each(|machine| {
        drop(
            lab.on(*machine, "systemd-run --unit=killer /usr/local/bin/killer")
                .ok(),
        )
    });
    lab.muster(&["apply", "--set", "pools.workers.count=1"])
        .ok();

    let (mut rng, mut kills, mut retries) = (fastrand::Rng::with_seed(8), 0, 0);
    until(LIMIT * 3, || {
        let waited = lab.muster(&["wait", "--timeout", &format!("{}ms", rng.u32(500..9000))]);
        let status = if waited.code == Some(0) {
            return Ok(());
        } else {
            lab.status()?
        };
        // A task that was cut short three times in a row is the one thing left to an operator.
        for node in status["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|node| node["phase"] == "failed")
        {
            let reason = node["reason"].as_str().unwrap();
            assert!(
                reason.contains("the agent stopped") || reason.contains("SIGKILL"),
                "{reason}"
            );
            retries += usize::from(
                lab.muster(&["node", "retry", node["name"].as_str().unwrap()])
                    .result()
                    .is_ok(),
            );
        }
        kills += usize::from(
            lab.on(LB, "systemctl kill --signal=KILL muster-coordinator")
                .result()
                .is_ok(),
        );
        Err(waited.stdout)
    });
    let killed = String::from_iter(all.iter().map(|machine| {
        lab.on(*machine, "systemctl stop killer; cat /var/log/killed")
            .ok()
    }));
    println!(
        "agents killed {} times, the coordinator {kills} times; `node retry` {retries} times",
        killed.lines().count()
    );
    assert!(
        kills > 3 && killed.contains("kubeadm-init") && killed.matches("kubeadm-join").count() >= 3,
        "{killed}"
    );
    lab.wait();
    let ca = expect::one_cluster(&lab, &nodes);
    expect::etcd_voters(&lab, &HEADS);

    // Neither end is told: packets just vanish, and the cluster's own do not.
    let rule = |verb| {
        lab.on(
            worker,
            &format!("ip rule {verb} ipproto tcp dport 7443 blackhole"),
        )
        .ok()
    };
    let kubelet = lab.on(worker, "pgrep -x kubelet").ok();
    rule("add");
    lab.node(worker, "waiting", "its agent is not connected");
    rule("del");
    lab.node(worker, "ready", "");
    assert_eq!(lab.on(worker, "pgrep -x kubelet").ok(), kubelet);

    for machines in [&all[..1], &all] {
        machines
            .iter()
            .for_each(|machine| lab.power("power-cut", *machine));
        machines
            .iter()
            .for_each(|machine| lab.power("power-on", *machine));
        machines.iter().for_each(|machine| {
            drop(until(LIMIT, || {
                lab.on(*machine, "muster-agent status | grep 'the plan is applied'")
                    .result()
            }))
        });
        lab.wait();
    }
    assert_eq!(expect::one_cluster(&lab, &nodes), ca);
    expect::etcd_voters(&lab, &HEADS);
    expect::ready_nodes(&lab, &nodes);
}

const SERVER: Machine = machine("server", "admin", COORDINATOR);
const NODE: Machine = machine("node", "nodes", "10.77.0.20");

/// Moves a folder to a small disk of its own. Until that is filled, it has room for the store, whose
/// write-ahead log gets the earlier specs again with each `apply`.
fn shrink(lab: &Lab, machine: Machine, folder: &str, service: &str) {
    let moved = format!(
        "mkdir -p {folder} && cp -a {folder} /run/kept && mount -t tmpfs -o size=8m,mode=700 small {folder} && cp -a /run/kept/. {folder} && rm -r /run/kept"
    );
    lab.on(
        machine,
        &format!("systemctl stop {service} && {moved} && systemctl start {service}"),
    )
    .ok();
}

fn fill(lab: &Lab, machine: Machine, folder: &str) {
    lab.on(machine, &format!("cat /dev/zero >{folder}/filler"))
        .fails(1, "No space left");
}

#[test]
fn a_full_disk_on_either_side_is_named_loses_nothing_and_a_reboot_that_does_not_help_is_not_repeated()
 {
    let lab = Lab::start();
    lab.write("lab/auto-reboot", "");
    lab.boot(&[SERVER, NODE], "cloud-config");
    let spec = |words: &str| {
        let hook = json!({"name": "note", "at": "pre-start", "when": "changed", "script": format!("echo {words} >>/var/log/ran")});
        let files = json!({"/srv/small/file": {"content": words.repeat(20_000)}});
        json!({"version": 1, "name": "lab", "kubernetes": {"distro": "none"}, "pools": {"admin": {}, "nodes": {"host": {"files": files}, "hooks": [hook]}}})
    };
    let arrives = |words: &str| {
        lab.node(NODE, "configured", "");
        until(LIMIT, || {
            lab.on(
                NODE,
                &format!("grep -q {words} /srv/small/file && grep {words} /var/log/ran"),
            )
            .result()
        });
    };
    example::apply(&lab, &spec("first"));
    arrives("first");

    for (folder, words) in [("/srv/small", "second"), ("/var/lib/muster-agent", "third")] {
        shrink(&lab, NODE, folder, "muster-agent");
        lab.node(NODE, "configured", "");
        let ran = lab.on(NODE, "cat /var/log/ran").ok();
        fill(&lab, NODE, folder);
        example::apply(&lab, &spec(words));
        lab.node(NODE, "failed", "No space left on device");
        assert_eq!(lab.on(NODE, "cat /var/log/ran").ok(), ran);
        assert!(
            lab.on(NODE, "wc -c </srv/small/file")
                .ok()
                .trim()
                .parse::<u32>()
                .unwrap()
                >= 100_000
        );
        lab.on(NODE, &format!("rm {folder}/filler")).ok();
        arrives(words);
    }

    let state = "/var/lib/private/muster";
    shrink(&lab, SERVER, state, "muster-coordinator");
    lab.node(NODE, "configured", "");
    fill(&lab, SERVER, state);
    // More than the room that the coordinator may make as it exits, by folding in its history's log.
    let mut large = spec("fourth");
    large["pools"]["admin"]["host"] =
        json!({"files": {"/srv/large": {"content": "x".repeat(450_000)}}});
    assert_ne!(
        example::run(&lab, &large, &["apply", "--timeout", "3s"]).code,
        Some(0)
    );
    assert!(
        lab.journal(SERVER.name, &["-u", "muster-coordinator"])
            .contains("disk is full")
    );
    lab.on(NODE, "grep -q third /srv/small/file").ok();
    lab.on(SERVER, &format!("rm {state}/filler")).ok();
    example::apply(&lab, &large);
    arrives("fourth");
    assert_eq!(
        lab.on(NODE, "cat /var/log/ran").ok(),
        "first\nsecond\nthird\nfourth\n"
    );

    let (mut hopeless, other) = (spec("fourth"), machine("other", "late", "10.77.0.21"));
    hopeless["pools"]["late"] = json!({"hooks": [
        {"name": "set", "at": "pre-files", "reboot": true, "script": "echo asked >>/var/log/ran; test -e /run/setting || exit 194"},
        {"name": "use", "at": "pre-start", "script": "cat /run/setting"},
    ]});
    example::apply(&lab, &hopeless);
    lab.boot(&[other], "cloud-config");
    lab.node(other, "failed", "/run/setting: No such file");
    assert_eq!(lab.on(other, "cat /var/log/ran").ok(), "asked\n");
}

//! Hooks, owners, kernel settings and services, on machines where they really take effect.

use muster_tests::lab::{COORDINATOR, LIMIT, Lab, Machine};
use muster_tests::programs::{self, Ran};
use muster_tests::{find_node, until};

use crate::machine;

const ADMIN: Machine = machine("admin", "admin", COORDINATOR);
const MINIONS: [Machine; 2] = [
    machine("minion-0", "minions", "10.77.0.20"),
    machine("minion-1", "minions", "10.77.0.21"),
];

const SPEC: &str = r#"
version: 1
name: lab
kubernetes: {distro: none}
secrets: {password: {env: PASSWORD}}
host:
  hosts:
    dashboard: "{{ '127.0.0.1' if node.pool == 'admin' else pools.admin[0].address }}"
  sysctls: {net.ipv4.tcp_keepalive_time: 321}
  files:
    /srv/app: {source: scripts, owner: "app:daemon", mode: 0640}
    /srv/large: {source: large, owner: "app:daemon", mode: 0640}
    /etc/systemd/system/app.service:
      content: "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n"
  services: [app]
hooks:
  - {name: last, at: post-ready, script: "echo post-ready >>/var/log/hooks"}
  - {name: autorun, at: pre-start, source: scripts}
  - {name: user, at: pre-files, script: "test ! -e /srv/app; useradd app; echo pre-files >>/var/log/hooks"}
pools:
  admin:
    max: 1
    hooks:
      - {name: orchestrate, after: [minions], script: "echo orchestrate >>/var/log/hooks"}
  minions:
    count: 2
nodes:
  minion-0:
    hooks:
      - {name: kernel, at: pre-install, reboot: true, script: "echo reboot >>/var/log/hooks; exit 194"}
  minion-1:
    hooks:
      - name: login
        at: pre-install
        template: true
        retries: 1
        script: "echo login >>/var/log/hooks; echo using {{ secrets.password }}; test -e /etc/mended"
"#;

fn apply(lab: &Lab, sets: &[&str]) {
    let sets = sets.iter().flat_map(|set| ["--set", set]);
    Ran::of(
        lab.operator(&programs::path("muster"))
            .arg("apply")
            .args(sets)
            .env("PASSWORD", "hunter2hunter2"),
    )
    .ok();
}

fn wait(lab: &Lab) -> Ran {
    lab.muster(&["wait", "--timeout", "200s"])
}

fn hooks_run(lab: &Lab, machine: Machine) -> String {
    lab.on(machine, "xargs </var/log/hooks")
        .ok()
        .trim()
        .to_owned()
}

#[test]
fn hooks_run_in_order_across_a_reboot_and_the_cluster_hook_runs_once_after_the_last_node() {
    let lab = Lab::start();
    std::fs::write(lab.file("cluster.yaml"), SPEC).unwrap();
    std::fs::create_dir(lab.file("scripts")).unwrap();
    lab.write("large", "a large source\n".repeat(200_000));
    std::fs::write(
        lab.file("scripts/20-second"),
        "systemctl is-active app; echo second >>/var/log/hooks\n",
    )
    .unwrap();
    std::fs::write(
        lab.file("scripts/10-first"),
        "\u{feff}#!/usr/bin/env bash\r\n[[ 1 ]] && echo first >>/var/log/hooks\r\n",
    )
    .unwrap();
    lab.boot(&[ADMIN, MINIONS[0], MINIONS[1]], "cloud-config");
    apply(&lab, &[]);

    let failed = wait(&lab);
    failed.fails(
        1,
        "minion-1: hook:login failed: /bin/sh ended with exit status: 1: using <secret>",
    );
    until(LIMIT, || {
        find_node(
            &lab.status()?,
            ADMIN.name,
            "waiting",
            "the cluster hook orchestrate runs when",
        )
    });

    // A lab machine that reboots stays off until it is powered on.
    until(LIMIT, || {
        lab.journal(MINIONS[0].name, &[])
            .contains("running reboot")
            .then_some(())
            .ok_or("no reboot".to_owned())
    });
    until(LIMIT, || lab.try_power("power-on", MINIONS[0]).result());
    until(LIMIT, || {
        find_node(&lab.status()?, MINIONS[0].name, "configured", "")
    });
    assert_eq!(
        hooks_run(&lab, MINIONS[0]),
        "pre-files reboot first second post-ready"
    );
    assert_eq!(hooks_run(&lab, ADMIN), "pre-files first second post-ready");

    lab.on(ADMIN, "systemctl restart muster-coordinator").ok();
    lab.on(MINIONS[1], "touch /etc/mended").ok();
    until(LIMIT, || {
        find_node(
            &lab.status()?,
            MINIONS[1].name,
            "failed",
            "muster node retry minion-1",
        )
    });
    lab.muster(&["node", "retry", MINIONS[1].name]).ok();
    wait(&lab).ok();
    assert_eq!(
        hooks_run(&lab, MINIONS[1]),
        "pre-files login login login first second post-ready"
    );

    lab.on(ADMIN, "systemctl stop muster-coordinator && rm /var/lib/muster/muster.db* && systemctl start muster-coordinator").ok();
    apply(&lab, &[]);
    wait(&lab).ok();
    assert_eq!(
        hooks_run(&lab, ADMIN),
        "pre-files first second post-ready orchestrate"
    );

    let look = "getent ahostsv4 dashboard | head -1 | cut -d' ' -f1; sysctl -n net.ipv4.tcp_keepalive_time; stat -c '%U:%G %a' /srv/app /srv/app/10-first /srv/large; systemctl is-enabled app";
    assert_eq!(
        lab.on(MINIONS[0], look).ok(),
        format!(
            "{}\n321\napp:daemon 755\napp:daemon 640\napp:daemon 640\nenabled\n",
            ADMIN.address
        )
    );
    assert!(
        [ADMIN, MINIONS[1]]
            .iter()
            .all(|machine| !lab.journal(machine.name, &[]).contains("hunter2"))
    );

    // The folder's owner must not be able to turn root's next write against another file.
    lab.on(MINIONS[0], "ln -sf /etc/shadow /srv/app/10-first && chown -h app /srv/app/10-first && systemctl restart muster-agent").ok();
    until(LIMIT, || {
        find_node(
            &lab.status()?,
            MINIONS[0].name,
            "failed",
            "a symbolic link that another user owns",
        )
    });
    lab.on(MINIONS[0], "grep ^root: /etc/shadow").ok();
}

#[test]
fn hooks_surround_kubernetes_and_one_that_may_reboot_is_held_from_a_running_node() {
    const SOLO: Machine = machine("solo", "all", COORDINATOR);
    let lab = Lab::start();
    lab.boot(&[SOLO], "cloud-config");
    let pools = "pools={all: {roles: [control-plane, etcd, worker]}}";
    let hooks = |version: &str, more: &str| {
        format!(
            "hooks=[{{name: before, at: pre-start, script: 'test ! -e /etc/kubernetes/pki; echo before >>/var/log/hooks'}}, \
             {{name: after, at: post-ready, when: changed, script: 'kubectl --kubeconfig /etc/kubernetes/admin.conf get nodes | grep -w Ready; \
             echo {version} >>/var/log/hooks'}}, {more}]"
        )
    };
    apply(&lab, &[pools, &hooks("one", "")]);
    lab.wait();
    assert_eq!(hooks_run(&lab, SOLO), "before one");
    let risky = hooks(
        "two",
        "{name: risky, at: pre-install, reboot: true, script: 'echo risky >>/var/log/hooks'}",
    );
    let change = ["apply", "--set", pools, "--set", &risky];
    lab.muster(&change).fails(2, "drain and reboot");
    lab.muster(
        &[
            &change[..],
            &["--yes", "--set", "pools.all.rollout.paused=true"],
        ]
        .concat(),
    )
    .ok();
    lab.wait();
    assert_eq!(hooks_run(&lab, SOLO), "before one two");
    find_node(&lab.status().unwrap(), SOLO.name, "ready", "is paused").unwrap();
    lab.muster(&[&change[..], &["--yes"]].concat()).ok();
    lab.wait();
    assert_eq!(hooks_run(&lab, SOLO), "before one two risky");
}

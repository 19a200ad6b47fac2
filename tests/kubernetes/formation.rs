//! Clusters form, whatever order their machines boot in.

use std::sync::atomic::{AtomicBool, Ordering};

use muster_tests::lab::{COORDINATOR, LIMIT, Lab, Machine};
use muster_tests::programs::Background;
use muster_tests::{find_node, until};

use crate::{HEADS, LB, WORKERS, everything, expect, machine, nodes, page, recovery};

fn expect_the_full_cluster(lab: &Lab) {
    assert!(
        std::fs::read_to_string(lab.file("kubeconfig"))
            .unwrap()
            .contains(&format!("https://{}:6443", LB.address))
    );
    expect::ready_nodes(lab, &nodes());
    expect::etcd_voters(lab, &HEADS);
    expect::backends(lab, LB, &HEADS);
    expect::one_cluster(lab, &nodes());
    expect::a_pod_runs(lab, "hello");
}

/// A watch that fails, or whose rows are not the list's, would only cost time and so go unnoticed.
fn expect_a_watch_of_the_nodes(lab: &Lab) {
    let again = "xargs -0 timeout 2 </proc/$(pgrep -f '^[^ ]*kubectl .* --watch ')/cmdline";
    until(LIMIT, || {
        let rows: String = HEADS
            .iter()
            .map(|head| lab.on(*head, again).stdout)
            .collect();
        let seen = |node: &Machine| {
            rows.lines().any(|row| {
                let mut words = row.split_whitespace();
                words.next() == Some(node.name) && words.any(|word| word == r#""True""#)
            })
        };
        if nodes().iter().all(seen) {
            Ok(())
        } else {
            Err(rows)
        }
    });
}

#[test]
fn six_machines_that_boot_together_form_one_cluster() {
    let lab = Lab::start();
    lab.boot(&everything(), "cloud-config");
    // This cluster skips no phase of kubeadm, and so runs kube-proxy and CoreDNS.
    let spec = std::fs::read_to_string(lab.file("cluster.yaml")).unwrap();
    lab.write(
        "cluster.yaml",
        spec.replace("[addon/kube-proxy, addon/coredns]", "[]"),
    );
    let apply = ["apply", "--set", "endpoint.sans=[k8s.example.com]"];
    lab.muster(&apply).ok();
    lab.wait();
    expect_a_watch_of_the_nodes(&lab);
    expect_the_full_cluster(&lab);
    expect::a_personal_kubeconfig_works(&lab);
    expect::a_service_answers_across_nodes(&lab, "localhost/busybox:lab", WORKERS[0], WORKERS[1]);
    lab.kubectl(&[
        "--tls-server-name",
        "k8s.example.com",
        "get",
        "--raw",
        "/readyz",
    ])
    .ok();

    let worker = expect::get(&lab, &["node", WORKERS[0].name]);
    assert_eq!(
        worker["status"]["capacity"]["pods"], "42",
        "the pool's kubelet setting"
    );
    assert_eq!(worker["metadata"]["labels"]["example.com/tier"], "batch");
    assert_eq!(
        worker["metadata"]["labels"]["node-role.kubernetes.io/worker"],
        ""
    );
    assert_eq!(worker["spec"]["taints"][0]["key"], "example.com/slow");
    let head = expect::get(&lab, &["node", HEADS[1].name]);
    assert_eq!(head["status"]["capacity"]["pods"], "110");
    assert_eq!(
        head["spec"]["taints"][0]["key"],
        "node-role.kubernetes.io/control-plane"
    );

    let template = "-o=go-template={{range .items}}{{index .data \"token-secret\" | base64decode}} {{index .data \"expiration\" | base64decode}}\n{{end}}";
    let tokens = lab
        .kubectl(&[
            "-n",
            "kube-system",
            "get",
            "secrets",
            "--field-selector=type=bootstrap.kubernetes.io/token",
            template,
        ])
        .ok();
    assert!(tokens.lines().count() >= 1);
    for machine in everything() {
        let pool_token = lab.on(machine, "cat /etc/muster/token").ok();
        let said = lab.journal(machine.name, &[]) + &lab.muster(&["logs", machine.name]).ok() + &lab.on(machine, "cat /var/log/cloud-init*.log /run/muster-agent/* /var/lib/muster-agent/journal.json").stdout;
        let secrets = tokens
            .lines()
            .map(|line| line.split_once(' ').expect("every token expires").0)
            .chain([pool_token.trim()]);
        secrets.for_each(|secret| {
            assert!(
                !said.contains(secret),
                "a token was left or logged on {}",
                machine.name
            )
        });
    }
    lab.kubectl(&["-n", "kube-system", "get", "lease", "muster-write-check"])
        .ok();
    lab.on(LB, "cloud-init schema --system").ok();
    page::the_page_shows_the_cluster_and_all_of_a_server(&lab);
    recovery::the_store_is_lost_and_nothing_is_restarted(&lab, &apply);
}

#[test]
fn the_cluster_forms_when_the_coordinator_boots_last() {
    let lab = Lab::start();
    lab.boot(&nodes(), "shell");
    for node in nodes() {
        lab.on(node, "cloud-init status --wait").ok();
        until(LIMIT, || {
            lab.on(
                node,
                "muster-agent status | grep 'cannot connect to coordinator.lab:7443'",
            )
            .result()
        });
    }
    std::thread::scope(|scope| {
        scope.spawn(|| lab.muster(&["apply"]).ok());
        lab.boot(&[LB], "shell");
    });
    lab.wait();
    expect_the_full_cluster(&lab);
}

#[test]
fn a_single_server_runs_the_coordinator_too_and_comes_back_after_a_power_cut() {
    const SOLO: Machine = machine("solo", "all", COORDINATOR);
    let lab = Lab::start();
    lab.boot(&[SOLO], "cloud-config");
    let pools = "pools={all: {roles: [control-plane, etcd, worker]}}";
    lab.muster(&["apply", "--set", pools]).ok();
    lab.wait();
    expect::ready_nodes(&lab, &[SOLO]);
    expect::etcd_voters(&lab, &[SOLO]);
    expect::a_pod_runs(&lab, "hello");
    assert_eq!(
        lab.on(SOLO, "systemctl is-active haproxy").stdout,
        "inactive\n"
    );

    let ca = expect::one_cluster(&lab, &[SOLO]);
    lab.power("power-cut", SOLO);
    lab.power("power-on", SOLO);
    lab.wait();
    assert_eq!(expect::one_cluster(&lab, &[SOLO]), ca);

    // A name that is not in the certificate: the change waits, and the kubeconfig still works.
    let renamed = [
        "apply",
        "--set",
        pools,
        "--set",
        "endpoint.external=10.77.0.99",
    ];
    lab.muster(&renamed)
        .fails(2, "The API is down while each etcd node restarts");
    lab.muster(
        &[
            &renamed[..],
            &["--yes", "--set", "pools.all.rollout.paused=true"],
        ]
        .concat(),
    )
    .ok();
    until(LIMIT, || {
        find_node(&lab.status()?, SOLO.name, "ready", "is paused")
    });
    lab.on(SOLO, "ip address add 10.77.0.99/24 dev eth0").ok();
    lab.wait();
    expect::ready_nodes(&lab, &[SOLO]);
    lab.muster(&[
        "apply",
        "--set",
        pools,
        "--set",
        "kubernetes.version=v1.33.4",
    ])
    .fails(2, "cannot be downgraded");
}

#[test]
fn haproxy_follows_the_servers_drops_no_connection_and_takes_no_invalid_config() {
    let lab = Lab::start();
    lab.boot(&[LB, HEADS[0]], "cloud-config");
    lab.muster(&[
        "apply",
        "--set",
        "pools.heads.count=1",
        "--set",
        "pools.workers.count=0",
    ])
    .ok();
    lab.wait();
    let watch = Background::start(
        lab.kubectl_command()
            .args(["get", "namespaces", "--watch"])
            .stdout(std::fs::File::create(lab.file("watched")).unwrap()),
        lab.file("watch.log"),
    );
    let watched = |words: &str| {
        until(LIMIT, || {
            std::fs::read_to_string(lab.file("watched"))
                .unwrap()
                .contains(words)
                .then_some(())
                .ok_or_else(|| watch.log())
        })
    };
    watched("kube-system");

    // A worker's join is no reason to reload.
    let reloads = expect::haproxy_reloads(&lab, LB);
    lab.boot(&[WORKERS[0]], "cloud-config");
    until(LIMIT, || {
        find_node(&lab.status()?, WORKERS[0].name, "ready", "")
    });
    assert_eq!(expect::haproxy_reloads(&lab, LB), reloads);

    let done = AtomicBool::new(false);
    let (calls, failures) = std::thread::scope(|scope| {
        let caller = scope.spawn(|| {
            let calls = std::iter::repeat_with(|| {
                lab.on(
                    WORKERS[0],
                    &format!(
                        "curl -sSk -m 20 https://{}:6443/version && sleep 0.1",
                        LB.address
                    ),
                )
                .result()
            });
            let calls: Vec<_> = calls
                .take(3000)
                .take_while(|_| !done.load(Ordering::Relaxed))
                .collect();
            (
                calls.len(),
                calls
                    .into_iter()
                    .filter_map(Result::err)
                    .collect::<Vec<_>>(),
            )
        });
        lab.boot(&HEADS[1..], "cloud-config");
        lab.muster(&["apply", "--set", "pools.workers.count=1"])
            .ok();
        lab.wait();
        done.store(true, Ordering::Relaxed);
        caller.join().unwrap()
    });
    println!(
        "{calls} calls through HAProxy while two servers joined; {} failed",
        failures.len()
    );
    assert!(calls > 0 && failures.is_empty(), "{failures:?}");
    expect::backends(&lab, LB, &HEADS);
    expect::etcd_voters(&lab, &HEADS);
    assert_eq!(expect::haproxy_reloads(&lab, LB), reloads + 2);
    lab.kubectl(&["create", "namespace", "still-watching"]).ok();
    watched("still-watching");

    // Without its group, `haproxy -c` refuses muster's config, and the one that is there must stay.
    lab.on(LB, "sed -i s/^haproxy:/gone:/ /etc/group && echo '# kept' >>/etc/haproxy/haproxy.cfg && systemctl restart muster-agent").ok();
    let refused = until(LIMIT, || {
        find_node(&lab.status()?, LB.name, "failed", "the old file kept")
    });
    assert!(
        refused["reason"]
            .as_str()
            .unwrap()
            .contains("cannot find group id"),
        "{refused}"
    );
    lab.on(LB, "grep '# kept' /etc/haproxy/haproxy.cfg").ok();
    assert_eq!(expect::haproxy_reloads(&lab, LB), reloads + 2);
    lab.kubectl(&["get", "nodes"]).ok();
}

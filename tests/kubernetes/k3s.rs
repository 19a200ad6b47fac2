//! k3s: behind a proxy and under OpenRC, with a founder that fails or dies, and joined by another spec's workers.

use muster_tests::example::{self, SECRET};
use muster_tests::lab::{LIMIT, Lab, Machine};
use muster_tests::release::Release;
use muster_tests::web::Web;
use muster_tests::{find_node, until};
use serde_json::{Value, json};

use crate::{HEADS, LB, WORKERS, expect, machine};

const GUEST: Machine = machine("guest", "gpu", "10.77.0.40");

fn three_heads() -> Value {
    let pools = json!({"lb": {"roles": ["load-balancer"]}, "heads": {"roles": ["control-plane", "etcd"], "count": 3}});
    json!({"version": 1, "name": "lab", "kubernetes": {"config": {}}, "pools": pools})
}

#[test]
fn k3s_forms_on_two_families_behind_a_proxy_and_takes_another_specs_workers() {
    let lab = Lab::start();
    let (web, release) = (Web::start(&lab), Release::of(&lab, "k3s"));
    let (heads, worker) = (
        [HEADS[0].with_openrc(), HEADS[1], HEADS[2]],
        WORKERS[0].with_openrc(),
    );
    let mut spec = three_heads();
    release.mirror(&web, &mut spec);
    let mut guests = json!({"version": 1, "name": "guests", "kubernetes": spec["kubernetes"], "artifacts": spec["artifacts"], "pools": {"gpu": {"roles": ["worker"]}}});
    // Only the proxy knows this name: asked for a whole URL, the web server takes it for a path.
    std::fs::create_dir(web.dir.join("http:")).unwrap();
    std::os::unix::fs::symlink(&web.dir, web.dir.join("http:/mirror.invalid")).unwrap();
    spec["artifacts"]["mirror"] = json!("http://mirror.invalid");
    spec["secrets"] = json!({"password": {"env": "PASSWORD"}});
    spec["network"] = json!({"node-cidrs": ["10.77.0.0/24"], "proxy": {"http": "http://user:{{ secrets.password }}@10.77.0.1:8000"}});
    spec["pools"]["workers"] =
        json!({"roles": ["worker"], "labels": {"node-role.kubernetes.io/worker": ""}});
    let own = json!({
        "pod-cidrs": ["10.42.0.0/16", "fd00:42::/56"],
        "service-cidrs": ["10.43.0.0/16", "fd00:43::/112"],
        "config": {"disable": ["traefik"], "write-kubeconfig-group": "root"},
        "registries": {"configs": {"registry.example.com": {"auth": {"username": "0123", "password": "{{ secrets.password }}"}}}},
    });
    muster_core::render::settings::merge(&mut spec["kubernetes"], &own);
    let nodes = [&heads[..], &[worker]].concat();
    lab.boot(&[&nodes[..], &[LB]].concat(), "cloud-config");
    example::apply(&lab, &spec);
    lab.wait();
    expect::ready_nodes(&lab, &nodes);
    expect::orderly_joins(&lab, "k3s", &heads, &nodes);
    expect::a_personal_kubeconfig_works(&lab);
    expect::never_shown(&lab, &nodes, SECRET);
    let addresses = expect::get(&lab, &["node", worker.name])["status"]["addresses"].to_string();
    assert!(
        addresses.contains("\"10.77.0.30\"") && addresses.contains("\"fd77::30\""),
        "{addresses}"
    );
    assert_eq!(lab.on(worker, &format!("stat -c %a /etc/rancher/k3s/registries.yaml; grep -c {SECRET} /etc/rancher/k3s/registries.yaml")).ok(), "600\n1\n");
    for machine in [heads[1], worker]
        .into_iter()
        .filter(|_| release.is_stand_in())
    {
        let proxy = &serde_json::from_str::<Value>(
            &lab.on(machine, "cat /run/standin/environment.json").ok(),
        )
        .unwrap()["proxy"];
        assert_eq!(
            proxy["HTTPS_PROXY"],
            format!("http://user:{SECRET}@10.77.0.1:8000")
        );
        for entry in [
            "10.77.0.0/24",
            "10.42.0.0/16",
            "fd00:43::/112",
            "coordinator.lab",
            ".svc",
        ] {
            assert!(
                proxy["NO_PROXY"]
                    .as_str()
                    .unwrap()
                    .split(',')
                    .any(|found| found == entry),
                "{entry}: {proxy}"
            );
        }
    }

    // Another operator, with a coordinator of their own, has been given the URL and the workers' token.
    let other = |words: &[&str]| {
        lab.muster(
            &[
                &["--secrets", "other.secrets", "--coordinator", GUEST.address],
                words,
            ]
            .concat(),
        )
    };
    other(&["init"]).ok();
    lab.boot_with(GUEST, &other(&["user-data", "gpu", "--serve"]).ok());
    lab.write(
        "token",
        lab.on(heads[0], "cat /var/lib/rancher/k3s/server/agent-token")
            .ok(),
    );
    guests["secrets"] = json!({"theirs": {"file": "token"}});
    let own = json!({"join": format!("https://{}:6443", LB.address), "token": "theirs", "pod-cidrs": own["pod-cidrs"], "service-cidrs": own["service-cidrs"]});
    muster_core::render::settings::merge(&mut guests["kubernetes"], &own);
    lab.write("guests.json", guests.to_string());
    other(&["apply", "guests.json"]).ok();
    other(&["wait", "--timeout", "200s"]).ok();
    expect::ready_nodes(&lab, &[&[GUEST], &nodes[..]].concat());
}

#[test]
fn a_founder_that_cannot_start_says_why_and_one_that_dies_brings_no_second_cluster() {
    let lab = Lab::start();
    let mut spec = three_heads();
    Release::stand_in(&lab, "k3s", 1).push(&mut spec);
    spec["kubernetes"]["registries"] =
        json!({"mirrors": {"docker.io": {"endpiont": ["https://example.com"]}}});
    lab.boot(&[&HEADS[..], &[LB]].concat(), "cloud-config");
    example::apply(&lab, &spec);
    let founder = until(LIMIT, || {
        let status = lab.status()?;
        let founder = HEADS
            .into_iter()
            .find(|head| status["cluster"]["founder"] == head.name)
            .ok_or("no founder")?;
        find_node(
            &status,
            founder.name,
            "applying",
            "the service k3s keeps exiting",
        )
        .map(|node| (founder, node))
    });
    assert!(
        founder.1["reason"].as_str().unwrap().contains("endpiont"),
        "{}",
        founder.1
    );

    // It founds with nobody to tell, and then loses its power.
    let founder = founder.0;
    lab.on(founder, "pkill -STOP -x muster-agent; rm /etc/rancher/k3s/registries.yaml; until k3s kubectl get nodes; do sleep 0.5; done").ok();
    let lost_ca = lab
        .on(founder, "cat /var/lib/rancher/k3s/server/tls/server-ca.crt")
        .ok();
    lab.power("power-cut", founder);
    spec["kubernetes"]["registries"] = json!({});
    example::run(&lab, &spec, &["apply", "--yes"]).ok();
    HEADS
        .into_iter()
        .filter(|head| head.name != founder.name)
        .for_each(|head| drop(lab.node(head, "ready", "")));
    lab.power("power-on", founder);
    lab.wait();
    expect::orderly_joins(&lab, "k3s", &HEADS, &HEADS);
    assert_eq!(lab.on(founder, "cat /var/lib/muster-set-aside/*/server/tls/server-ca.crt; ls /var/lib/rancher/k3s/agent/images").ok(), format!("{lost_ca}k3s-airgap-images-amd64.tar.zst\n"));
}

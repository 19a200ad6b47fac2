//! What a working cluster looks like, asked of Kubernetes and etcd and not of muster.

use std::collections::BTreeSet;

use muster_tests::lab::{LIMIT, Lab, Machine};
use muster_tests::until;
use serde_json::{Value, json};

pub fn get(lab: &Lab, what: &[&str]) -> Value {
    serde_json::from_str(&lab.kubectl(&[&["get", "-o", "json"], what].concat()).ok()).unwrap()
}

/// At once: `muster wait` has just said so.
pub fn ready_nodes(lab: &Lab, machines: &[Machine]) {
    let table = lab.kubectl(&["get", "nodes", "--no-headers"]).ok();
    println!("{table}");
    let found: Vec<Vec<_>> = table
        .lines()
        .map(|row| row.split_whitespace().take(2).collect())
        .collect();
    assert_eq!(
        found,
        machines
            .iter()
            .map(|machine| vec![machine.name, "Ready"])
            .collect::<Vec<_>>()
    );
}

pub fn etcd_voters(lab: &Lab, servers: &[Machine]) {
    let pki = "/etc/kubernetes/pki/etcd";
    let list = format!(
        "etcdctl --cacert {pki}/ca.crt --cert {pki}/peer.crt --key {pki}/peer.key --endpoints https://127.0.0.1:2379 member list"
    );
    let table = lab.on(servers[0], &list).ok();
    println!("{table}");
    let mut found: Vec<_> = table
        .lines()
        .map(|row| row.split(", ").collect::<Vec<_>>())
        .map(|row| (row[2], row[1], row[5]))
        .collect();
    found.sort_unstable();
    assert_eq!(
        found,
        servers
            .iter()
            .map(|server| (server.name, "started", "false"))
            .collect::<Vec<_>>(),
        "name, state, learner"
    );
}

/// RKE2's or k3s's etcd has just these voters, and each joined alone and with a secure token.
pub fn orderly_joins(lab: &Lab, distro: &str, etcd: &[Machine], all: &[Machine]) {
    let port = if distro == "rke2" { 9345 } else { 6443 };
    let ask = format!(
        "curl -fsSk https://127.0.0.1:{port}/db/info || curl -fsSk 'https://[::1]:{port}/db/info'"
    );
    let list: Value = serde_json::from_str(&lab.on(etcd[0], &ask).ok()).unwrap();
    let members = list["members"].as_array().unwrap().iter();
    let mut found: Vec<_> = members
        .map(|member| {
            (
                member["name"].as_str().unwrap().rsplit_once('-').unwrap().0,
                member["isLearner"] == true,
            )
        })
        .collect();
    found.sort_unstable();
    assert_eq!(
        found,
        etcd.iter()
            .map(|server| (server.name, false))
            .collect::<Vec<_>>()
    );
    let mut authorities = BTreeSet::new();
    for machine in all {
        authorities.insert(
            lab.on(
                *machine,
                &format!("cat /var/lib/rancher/{distro}/agent/server-ca.crt"),
            )
            .ok(),
        );
        let log =
            lab.journal(machine.name, &[]) + &lab.on(*machine, "cat /var/log/k3s*.log").stdout;
        for fault in [
            "standin: short token",
            "standin: second learner refused",
            "Unknown flag",
        ] {
            assert!(!log.contains(fault), "{}: {fault}", machine.name);
        }
    }
    assert_eq!(authorities.len(), 1);
}

/// The values that Helm was given for one of the stand-in charts.
pub fn chart_values(lab: &Lab, namespace: &str, release: &str) -> Value {
    serde_json::from_str(
        get(lab, &["-n", namespace, "configmap", release])["data"]["values"]
            .as_str()
            .unwrap(),
    )
    .unwrap()
}

/// No log of any of these machines holds the secret, and nor does the status.
pub fn never_shown(lab: &Lab, machines: &[Machine], secret: &str) {
    assert!(!lab.status().unwrap().to_string().contains(secret));
    for machine in machines {
        let said = lab.journal(machine.name, &[])
            + &lab.muster(&["logs", machine.name]).ok()
            + &lab.muster(&["explain", machine.name]).ok()
            + &lab
                .on(
                    *machine,
                    "cat /var/log/cloud-init*.log /var/lib/muster-agent/journal.json",
                )
                .stdout;
        assert!(!said.contains(secret), "it was logged on {}", machine.name);
    }
}

pub fn a_pod_runs(lab: &Lab, name: &str) {
    let container = json!({"name": name, "image": "localhost/busybox:lab", "imagePullPolicy": "Never", "command": ["sh", "-c", "echo hello; exec sleep 3600"]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"containers": [container]}});
    std::fs::write(lab.file("pod.json"), pod.to_string()).unwrap();
    // A new cluster takes a moment to make the default service account.
    until(LIMIT, || lab.kubectl(&["apply", "-f", "pod.json"]).result());
    until(LIMIT, || {
        lab.kubectl(&["logs", name])
            .result()
            .and_then(|log| if log == "hello\n" { Ok(()) } else { Err(log) })
    });
    println!("{}", lab.kubectl(&["get", "pod", name, "-o", "wide"]).ok());
}

/// A pod on `client` reaches, by its DNS name, a Service whose only pod is on `server`. That takes
/// kube-proxy, CoreDNS and routes between the nodes. `image` must have busybox. A second call asks
/// again from the same pods.
pub fn a_service_answers_across_nodes(lab: &Lab, image: &str, client: Machine, server: Machine) {
    assert_ne!(client.name, server.name);
    let pod = |name: &str, node: Machine, script: &str| {
        let container = json!({"name": name, "image": image, "command": ["sh", "-c", script]});
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": {"app": name}},
            "spec": {"nodeName": node.name, "containers": [container]},
        })
    };
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "web"},
        "spec": {"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]},
    });
    let items = [
        pod(
            "web",
            server,
            "hostname >/tmp/index.html; exec httpd -f -p 8080 -h /tmp",
        ),
        pod("caller", client, "exec sleep 86400"),
        service,
    ];
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
    lab.write("service.json", list.to_string());
    until(LIMIT, || {
        lab.kubectl(&["apply", "-f", "service.json"]).result()
    });

    let call = "timeout 10 wget -qO- http://web.default.svc.cluster.local";
    let answer = until(LIMIT, || {
        lab.kubectl(&["exec", "caller", "--", "sh", "-c", call])
            .result()
            .map_err(|failure| {
                failure
                    + &lab
                        .kubectl(&["get", "pods", "--all-namespaces", "-o", "wide"])
                        .stdout
            })
    });
    assert_eq!(answer, "web\n");
    println!(
        "{}",
        lab.kubectl(&["get", "pods", "web", "caller", "-o", "wide"])
            .ok()
    );
}

/// Every one of these machines has the same Kubernetes CA, whose hash is returned.
pub fn one_cluster(lab: &Lab, machines: &[Machine]) -> String {
    let mut hashes: Vec<_> = machines
        .iter()
        .map(|machine| {
            lab.on(*machine, "sha256sum </etc/kubernetes/pki/ca.crt")
                .ok()
        })
        .collect();
    hashes.dedup();
    assert_eq!(hashes.len(), 1, "{hashes:?}");
    hashes.remove(0)
}

pub fn backends(lab: &Lab, balancer: Machine, servers: &[Machine]) {
    let lines = lab
        .on(balancer, "grep '^ *server ' /etc/haproxy/haproxy.cfg")
        .ok();
    let expected: String = servers
        .iter()
        .map(|server| format!("    server {} {}:6443\n", server.name, server.address))
        .collect();
    assert_eq!(
        lines,
        expected.repeat(2),
        "once among the ready, and once among the living"
    );
}

pub fn haproxy_reloads(lab: &Lab, balancer: Machine) -> usize {
    lab.journal(balancer.name, &["-u", "haproxy", "-o", "cat"])
        .lines()
        .filter(|line| line.starts_with("Reloaded"))
        .count()
}

/// The cluster signs a short-lived credential, which joins the admin's in the operator's kubeconfig.
pub fn a_personal_kubeconfig_works(lab: &Lab) {
    let words =
        "kubeconfig --user ada --group dev --group ops --group oncall --ttl 1h --merge -o json";
    let merged = lab.muster(&Vec::from_iter(words.split(' '))).ok();
    let merged: Value = serde_json::from_str(&merged).unwrap();
    let context = merged["context"].as_str().unwrap();
    let as_ada = |words: &[&str]| lab.kubectl(&[&["--context", context], words].concat());

    let review = as_ada(&["auth", "whoami", "-o", "json"]).ok();
    let review: Value = serde_json::from_str(&review).unwrap();
    let user = &review["status"]["userInfo"];
    assert_eq!(user["username"], "ada");
    let groups = user["groups"].as_array().unwrap().iter();
    assert_eq!(
        BTreeSet::from_iter(groups.filter_map(Value::as_str)),
        ["dev", "oncall", "ops", "system:authenticated"].into()
    );
    as_ada(&["get", "nodes"]).fails(1, "Forbidden");

    let end = humantime::parse_rfc3339(merged["expires"].as_str().unwrap()).unwrap();
    let left = end.duration_since(std::time::SystemTime::now()).unwrap();
    assert!((50 * 60..=60 * 60).contains(&left.as_secs()), "{left:?}");
    // The admin's context is still the current one, and the request is gone.
    let requests = lab.kubectl(&["get", "csr", "-o", "name"]).ok();
    assert!(!requests.contains("/muster-"), "{requests}");
}

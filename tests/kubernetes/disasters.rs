//! A cluster loses most or all of its servers, and one command brings it back.

use std::time::{Duration, Instant};

use muster_tests::lab::{COORDINATOR, COORDINATOR_NAME, LIMIT, Lab, Machine};
use muster_tests::{example, until};
use serde_json::{Value, json};

use crate::{HEADS, WORKERS, expect, machine};

const COORDINATORS_MACHINE: Machine = machine("coordinator", "", COORDINATOR);
const BALANCER: Machine = machine("lb", "lb", "10.77.0.11");
/// Blank machines, with other names and addresses than any server that the cluster has had.
const SPARES: [Machine; 4] = [
    machine("spare-0", "heads", "10.77.0.40"),
    machine("spare-1", "heads", "10.77.0.41"),
    machine("spare-2", "heads", "10.77.0.42"),
    machine("spare-3", "heads", "10.77.0.43"),
];
const WORKER: Machine = WORKERS[0];

/// Three servers behind a load balancer, a worker with a pod, and a coordinator of its own.
pub struct Cluster<'a> {
    lab: &'a Lab,
    spec: Value,
    distro: String,
    /// From `apply` to the end of `wait`, on machines that had booted.
    formation: Duration,
}

impl<'a> Cluster<'a> {
    /// `spec` has the pools of the lab's own.
    pub fn form(lab: &'a Lab, mut spec: Value) -> Self {
        spec["pools"]["workers"]["count"] = json!(1);
        spec["pools"]["workers"]["max"] = json!(2);
        boot_coordinator(lab);
        lab.boot(&[&[BALANCER, WORKER], &HEADS[..]].concat(), "cloud-config");
        let started = Instant::now();
        example::apply(lab, &spec);
        lab.wait_for(LIMIT * 2);
        let cluster = Self {
            lab,
            distro: spec["kubernetes"]["distro"].as_str().unwrap().to_owned(),
            spec,
            formation: started.elapsed(),
        };
        expect::a_pod_runs(lab, "steady");
        cluster
    }

    /// All servers and the coordinator are destroyed, and blank machines get a snapshot.
    pub fn is_restored_onto_blank_machines(&self) {
        let lab = self.lab;
        self.write("before");
        let name = self.save_snapshot();
        lab.muster(&["snapshot", "get", &name, "cluster.snapshot"])
            .ok();
        self.write("after");
        let late_worker = WORKERS[1];
        lab.boot(&[late_worker], "cloud-config");
        lab.node(late_worker, "ready", "");
        let pods = self.processes_of_pods();
        let revision = self.revision();

        for lost in [&HEADS[..], &[COORDINATORS_MACHINE]].concat() {
            lab.power("destroy", lost);
        }
        let servers = &SPARES[..3];
        boot_coordinator(lab);
        lab.boot(servers, "cloud-config");
        let started = Instant::now();
        let restore = ["cluster", "restore", "--yes", "cluster.snapshot"];
        let ran = example::run(lab, &self.spec, &restore);
        println!("{}", ran.stderr);
        ran.ok();
        lab.wait_for(LIMIT * 2);
        self.report("restore onto blank machines", started);

        assert!(self.has("before") && !self.has("after"));
        if self.bumps_revision() {
            assert!(self.revision() > revision);
            self.expect_watch_to_start_afresh(revision);
        }
        lab.node(late_worker, "ready", "");
        self.expect_servers(servers, &WORKERS);
        assert_eq!(self.processes_of_pods(), pods);
        expect::a_pod_runs(lab, "after-restore");
    }

    /// The cluster that works goes back to the same snapshot, while its programs are killed.
    pub fn is_restored_onto_its_own_servers(&self) {
        let lab = self.lab;
        let servers = &SPARES[..3];
        self.write("mistake");
        let revision = self.revision();
        let restore = ["cluster", "restore", "cluster.snapshot"];
        lab.muster(&restore).fails(2, "add --yes");
        assert!(self.has("mistake"));

        let started = Instant::now();
        lab.muster(&[&restore[..], &["--yes"]].concat()).ok();
        lab.node(servers[0], "applying", "restoring the cluster");
        lab.on(
            COORDINATORS_MACHINE,
            "systemctl kill --signal=KILL muster-coordinator",
        )
        .ok();
        until(LIMIT, || {
            lab.on(servers[0], "pgrep -x 'etcd|etcdutl'").result()
        });
        lab.on(servers[0], "systemctl kill --signal=KILL muster-agent")
            .ok();
        lab.wait_for(LIMIT * 2);
        self.report("restore onto its own servers, with kills", started);

        assert!(self.has("before") && !self.has("mistake"));
        assert!(self.revision() > revision);
        self.expect_servers(servers, &WORKERS);
        for server in servers {
            self.expect_data_set_aside(*server);
        }
    }

    /// Two of three servers are destroyed, and two blank machines take their places.
    pub fn is_recovered_from_one_server(&self) {
        let survivor = HEADS[2];
        let pods = self.processes_of_pods();
        self.write("last-write");
        for lost in &HEADS[..2] {
            self.lab.power("destroy", *lost);
        }
        self.lab.boot(&SPARES[..2], "cloud-config");
        self.recover_from(survivor);

        assert!(self.has("last-write"));
        self.expect_servers(&[survivor, SPARES[0], SPARES[1]], &[WORKER]);
        self.expect_data_set_aside(survivor);
        assert_eq!(self.processes_of_pods(), pods);
    }

    /// After that, two servers lose power and are replaced, one of them under its own name. They
    /// come back together, and so with a quorum of their own.
    pub fn is_not_harmed_by_servers_that_return(&self) {
        let lab = self.lab;
        let survivor = SPARES[0];
        let lost = [HEADS[2], SPARES[1]];
        let namesake = Machine {
            name: lost[0].name,
            ..SPARES[3]
        };
        for server in lost {
            lab.power("power-cut", server);
        }
        lab.boot(&[SPARES[2]], "cloud-config");
        let user_data = [
            "user-data",
            "heads",
            "--name",
            namesake.name,
            "--coordinator",
            COORDINATOR_NAME,
        ];
        lab.boot_with(SPARES[3], &lab.muster(&user_data).ok());
        self.recover_from(survivor);
        self.write("second-history");

        for server in lost {
            lab.power("power-on", server);
        }
        let mut calls = 0;
        until(LIMIT, || {
            calls += 1;
            assert!(self.has("second-history"), "call {calls} failed");
            let status = lab.status()?;
            let nodes = status["nodes"].as_array().unwrap().iter();
            match nodes.filter(|node| node["cause"] == "superseded").count() {
                2 => Ok(()),
                _ => Err(status.to_string()),
            }
        });
        println!(
            "{}: none of {calls} calls failed while two servers returned",
            self.distro
        );
        println!("{}", lab.muster(&["status"]).ok());
        for server in lost {
            let running = lab.on(server, "pgrep -lx 'etcd|kube-apiserver|kubelet'");
            assert_eq!(running.stdout, "", "on {}", server.name);
        }
        lab.wait();
        let servers = [namesake, survivor, SPARES[2]];
        self.expect_backends(&servers);
        expect::ready_nodes(self.lab, &[&servers[..], &[WORKER]].concat());
        assert_eq!(self.voters(survivor), servers.map(|server| server.name));
    }

    fn recover_from(&self, survivor: Machine) {
        let command = format!("muster cluster recover --from {}", survivor.name);
        self.lab.node(survivor, "waiting", &command);
        let started = Instant::now();
        let ran = self
            .lab
            .muster(&["cluster", "recover", "--yes", "--from", survivor.name]);
        println!("{}", ran.stderr);
        assert!(!ran.stderr.contains("has not said which revision"));
        ran.ok();
        self.lab.wait_for(LIMIT * 2);
        self.report("recovery", started);
    }

    fn save_snapshot(&self) -> String {
        let saved = self.lab.muster(&["snapshot", "save", "-o", "json"]).ok();
        let saved: Value = serde_json::from_str(&saved).unwrap();
        saved["name"].as_str().unwrap().to_owned()
    }

    fn write(&self, name: &str) {
        let create = [
            "create",
            "secret",
            "generic",
            name,
            "--from-literal=key=value",
        ];
        self.lab.kubectl(&create).ok();
    }

    fn has(&self, name: &str) -> bool {
        let get = [
            "--request-timeout=10s",
            "get",
            "secret",
            name,
            "--ignore-not-found",
        ];
        self.lab.kubectl(&get).ok().contains(name)
    }

    /// RKE2 and k3s need an etcdutl on the machines for that.
    fn bumps_revision(&self) -> bool {
        self.distro == "kubeadm" || self.lab.on(WORKER, "command -v etcdutl").result().is_ok()
    }

    fn revision(&self) -> u64 {
        let list = self
            .lab
            .kubectl(&["get", "--raw", "/api/v1/namespaces/default/secrets"])
            .ok();
        let list: Value = serde_json::from_str(&list).unwrap();
        list["metadata"]["resourceVersion"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap()
    }

    /// A client that watches from a revision of before is told to list again.
    fn expect_watch_to_start_afresh(&self, revision: u64) {
        let watch = format!("/api/v1/secrets?watch=1&timeoutSeconds=5&resourceVersion={revision}");
        let answer = self.lab.kubectl(&["get", "--raw", &watch]).ok();
        assert!(answer.contains("too old resource version"), "{answer}");
    }

    /// The pod `steady` runs one `sleep`, whose id would change with a restart.
    fn processes_of_pods(&self) -> String {
        self.lab.on(WORKER, "pgrep -fx 'sleep 3600'").ok()
    }

    fn expect_servers(&self, servers: &[Machine], workers: &[Machine]) {
        let names: Vec<_> = servers.iter().map(|server| server.name).collect();
        assert_eq!(self.voters(servers[0]), names);
        self.expect_backends(servers);
        expect::ready_nodes(self.lab, &[servers, workers].concat());
        let status = self.lab.muster(&["status"]).ok();
        assert!(!status.contains("is held"), "{status}");
    }

    fn expect_backends(&self, servers: &[Machine]) {
        let config = self.lab.on(BALANCER, "cat /etc/haproxy/haproxy.cfg").ok();
        let lines = config
            .lines()
            .filter_map(|line| line.trim().strip_prefix("server "));
        let mut found: Vec<_> = lines.map(|line| line.split(':').next().unwrap()).collect();
        found.sort_unstable();
        found.dedup();
        let wanted = servers
            .iter()
            .map(|it| format!("{} {}", it.name, it.address));
        assert_eq!(found, wanted.collect::<Vec<_>>());
    }

    fn voters(&self, server: Machine) -> Vec<String> {
        let pki = match self.distro.as_str() {
            "kubeadm" => "/etc/kubernetes/pki/etcd".to_owned(),
            distro => format!("/var/lib/rancher/{distro}/server/tls/etcd"),
        };
        let (ca, client) = match self.distro.as_str() {
            "kubeadm" => ("ca", "peer"),
            _ => ("server-ca", "client"),
        };
        let list = format!(
            "etcdctl --cacert {pki}/{ca}.crt --cert {pki}/{client}.crt --key {pki}/{client}.key \
             --endpoints https://127.0.0.1:2379 member list -w json"
        );
        let list: Value = serde_json::from_str(&self.lab.on(server, &list).ok()).unwrap();
        let mut names = Vec::new();
        for member in list["members"].as_array().unwrap() {
            assert_ne!(member["isLearner"], true, "{member}");
            // RKE2 and k3s add a random suffix to the node's name.
            let words: Vec<_> = member["name"]
                .as_str()
                .unwrap()
                .split('-')
                .take(2)
                .collect();
            names.push(words.join("-"));
        }
        names.sort();
        names
    }

    fn expect_data_set_aside(&self, server: Machine) {
        let find = "find /var/lib/muster-set-aside /var/lib/rancher -path '*/wal/*.wal' ! -path '*/rancher/*/db/etcd/*'";
        assert_ne!(self.lab.on(server, find).stdout, "", "on {}", server.name);
    }

    fn report(&self, what: &str, started: Instant) {
        let taken = started.elapsed();
        println!(
            "{}, {what}: {taken:.0?}, which is {:.2} times the formation's {:.0?}",
            self.distro,
            taken.div_duration_f64(self.formation),
            self.formation
        );
    }
}

fn boot_coordinator(lab: &Lab) {
    lab.boot_with(
        COORDINATORS_MACHINE,
        &lab.muster(&["user-data", "--serve"]).ok(),
    );
}

/// The lab's spec, with Secrets encrypted at rest.
fn kubeadm_spec(lab: &Lab) -> Value {
    const FILE: &str = "/etc/kubernetes/encryption/config.json";
    let key = json!({"name": "one", "secret": "MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY="});
    let encryption = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [{"secretbox": {"keys": [key]}}]}],
    });
    let mut spec = example::of_the_lab(lab);
    spec["pools"]["heads"]["host"]["files"][FILE] = json!({"content": encryption.to_string()});
    spec["kubernetes"]["config"]["ClusterConfiguration"]["apiServer"] = json!({
        "extraArgs": [{"name": "encryption-provider-config", "value": FILE}],
        "extraVolumes": [{"name": "encryption", "hostPath": FILE, "mountPath": FILE}],
    });
    spec
}

#[test]
fn kubeadm_is_restored_after_all_servers_and_the_coordinator_are_lost() {
    let lab = Lab::start();
    let cluster = Cluster::form(&lab, kubeadm_spec(&lab));
    cluster.is_restored_onto_blank_machines();
    cluster.is_restored_onto_its_own_servers();
}

#[test]
fn kubeadm_is_recovered_from_one_server_and_the_others_return() {
    let lab = Lab::start();
    let cluster = Cluster::form(&lab, kubeadm_spec(&lab));
    cluster.is_recovered_from_one_server();
    cluster.is_not_harmed_by_servers_that_return();
}

//! A cluster's life after its first day, while a client keeps calling the API through HAProxy: on real
//! kubeadm, and the same on the stand-ins for RKE2 and k3s.

use muster_tests::calls;
use muster_tests::lab::{LIMIT, Lab, Machine};
use muster_tests::release::{self, Release};
use muster_tests::web::Web;
use muster_tests::{example, until};
use serde_json::{Value, json};

use crate::{HEADS, LB, WORKERS, expect};

const WORKER: Machine = WORKERS[0];
const NODES: [Machine; 4] = [HEADS[0], HEADS[1], HEADS[2], WORKER];

#[derive(Debug, PartialEq)]
enum Event {
    UnchangedSpec,
    BadConfig,
    Upgrade,
    FounderLost,
}

const WHOLE_LIFE: [Event; 4] = [
    Event::UnchangedSpec,
    Event::BadConfig,
    Event::Upgrade,
    Event::FounderLost,
];

struct Cluster<'a> {
    lab: &'a Lab,
    spec: Value,
    distro: &'static str,
    /// What it is upgraded to.
    next: String,
    /// For `kubernetes.config`: something that keeps the kubelet from starting.
    bad_config: Value,
}

impl Cluster<'_> {
    fn roll_out(&self, spec: &Value) {
        example::run(self.lab, spec, &["apply", "--yes"]).ok();
    }

    fn wait(&self) {
        self.lab.wait_for(LIMIT * 3);
    }

    /// Changes when a kubelet, an API server or etcd is restarted.
    fn processes(&self, machines: &[Machine]) -> Vec<String> {
        machines
            .iter()
            .map(|machine| {
                self.lab
                    .on(*machine, "pgrep -x 'kubelet|kube-apiserver|etcd'")
                    .stdout
            })
            .collect()
    }

    fn has_three_voters(&self) {
        if self.distro == "kubeadm" {
            expect::etcd_voters(self.lab, &HEADS)
        } else {
            expect::orderly_joins(self.lab, self.distro, &HEADS, &NODES)
        }
    }

    fn an_unchanged_spec_restarts_nothing(&self) {
        let before = self.processes(&NODES);
        assert!(
            example::run(self.lab, &self.spec, &["plan"])
                .ok()
                .ends_with("Nothing is restarted.\n")
        );
        self.roll_out(&self.spec);
        self.wait();
        assert_eq!(self.processes(&NODES), before);
    }

    fn a_bad_config_stops_at_the_first_node_and_is_undone(&self) {
        let (mut bad, others) = (self.spec.clone(), self.processes(&NODES[1..]));
        muster_core::render::settings::merge(&mut bad["kubernetes"]["config"], &self.bad_config);
        example::run(self.lab, &bad, &["apply"]).fails(2, "It disrupts 4 running nodes");
        self.roll_out(&bad);
        self.lab
            .muster(&["wait", "--timeout", "300s"])
            .fails(1, "head-0: restarting with its new settings failed");
        self.lab
            .node(WORKER, "ready", "the rollout stopped at head-0");
        self.roll_out(&self.spec);
        self.wait();
        expect::ready_nodes(self.lab, &NODES);
        assert_eq!(self.processes(&NODES[1..]), others);
    }

    fn an_upgrade_waits_at_a_disruption_budget(&mut self) {
        let lab = self.lab;
        let container = json!({"name": "job", "image": "localhost/busybox:lab", "imagePullPolicy": "Never", "command": ["sleep", "3600"]});
        let pod = json!({"metadata": {"labels": {"app": "job"}}, "spec": {"nodeSelector": {"kubernetes.io/hostname": WORKER.name}, "terminationGracePeriodSeconds": 1, "containers": [container]}});
        let job = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "job"}, "spec": {"selector": {"matchLabels": {"app": "job"}}, "template": pod}});
        lab.write("job.json", job.to_string());
        lab.kubectl(&["apply", "-f", "job.json"]).ok();
        lab.kubectl(&[
            "create",
            "poddisruptionbudget",
            "job",
            "--selector=app=job",
            "--min-available=1",
        ])
        .ok();
        lab.kubectl(&["rollout", "status", "deployment/job", "--timeout=200s"])
            .ok();
        let state = || {
            (
                lab.kubectl(&["get", "pods", "-o", "name"]).ok(),
                self.processes(&[WORKER]),
            )
        };
        let before = state();

        let mut upgraded = self.spec.clone();
        upgraded["kubernetes"]["version"] = json!(self.next);
        println!("{}", example::run(lab, &upgraded, &["plan"]).ok());
        self.roll_out(&upgraded);
        let blocked = until(LIMIT * 3, || {
            let status = lab.status()?;
            assert_ne!(
                status["cluster"]["phase"], "failed",
                "{}",
                status["cluster"]["reason"]
            );
            muster_tests::find_node(
                &status,
                WORKER.name,
                "waiting",
                "would violate the pod's disruption budget",
            )
        });
        println!("{}", blocked["reason"]);
        assert!(
            blocked["reason"]
                .as_str()
                .unwrap()
                .contains(before.0.trim().trim_start_matches("pod/"))
        );
        assert_eq!(state(), before);
        lab.kubectl(&["delete", "poddisruptionbudget", "job"]).ok();
        self.wait();

        expect::ready_nodes(lab, &NODES);
        let nodes = expect::get(lab, &["nodes"]);
        let versions = nodes["items"].as_array().unwrap().iter().map(|node| {
            node["status"]["nodeInfo"]["kubeletVersion"]
                .as_str()
                .unwrap()
        });
        versions.for_each(|version| assert!(version.starts_with(&self.next), "{version}"));
        for head in HEADS {
            let said = lab
                .kubectl(&[
                    "--server",
                    &format!("https://{}:6443", head.address),
                    "get",
                    "--raw",
                    "/version",
                ])
                .ok();
            assert!(said.contains("\"v1.34.3"), "{said}");
        }
        example::run(lab, &self.spec, &["apply", "--yes"]).fails(2, "cannot be downgraded");
        self.spec = upgraded;
    }

    fn the_founder_is_rebuilt_blank(&self, founder: Machine) {
        let identity = || self.lab.status().unwrap()["cluster"]["identity"].clone();
        let before = identity();
        self.lab.power("destroy", founder);
        self.lab.boot(&[founder], "cloud-config");
        self.lab.node(founder, "pending", "the name belongs to");
        let id = self
            .lab
            .on(founder, "cat /var/lib/cloud/data/instance-id")
            .ok();
        self.lab
            .muster(&[
                "wait",
                "--timeout",
                "400s",
                "--machine",
                &format!("{}={}", founder.name, id.trim()),
            ])
            .ok();
        self.wait();
        assert_eq!(identity(), before);
        self.has_three_voters();
        expect::ready_nodes(self.lab, &NODES);
    }

    /// Returns the founder.
    fn form(&self) -> Machine {
        let lab = self.lab;
        lab.boot(&[&NODES[..], &[LB]].concat(), "cloud-config");
        example::apply(lab, &self.spec);
        let founder = until(LIMIT, || {
            lab.status().and_then(|status| {
                HEADS
                    .into_iter()
                    .find(|head| status["cluster"]["founder"] == head.name)
                    .ok_or(status.to_string())
            })
        });
        self.wait();
        founder
    }

    fn live(mut self, events: &[Event]) {
        let founder = self.form();
        let mut failed_in_planned_changes = 0;
        for event in events {
            let what = format!("{}, {event:?}", self.distro);
            let failed = calls::count_failed(self.lab, &what, || match event {
                Event::UnchangedSpec => self.an_unchanged_spec_restarts_nothing(),
                Event::BadConfig => self.a_bad_config_stops_at_the_first_node_and_is_undone(),
                Event::Upgrade => self.an_upgrade_waits_at_a_disruption_budget(),
                Event::FounderLost => self.the_founder_is_rebuilt_blank(founder),
            });
            if *event != Event::FounderLost {
                failed_in_planned_changes += failed;
            }
        }
        // A call can be in flight when etcd changes its leader.
        assert!(
            failed_in_planned_changes <= 3,
            "{failed_in_planned_changes} calls failed in planned changes"
        );
    }
}

#[derive(PartialEq)]
enum StaticPods {
    AsKubeadmMakesThem,
    QuickToRestart,
}

/// A server's upgrade takes three minutes, and nearly all of that is spent in these waits.
fn shorten_restarts(spec: &mut Value) {
    for program in [
        "etcd",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
    ] {
        let probe = json!({"initialDelaySeconds": 0, "periodSeconds": 1, "failureThreshold": 240});
        let container = json!({"name": program, "startupProbe": probe});
        let patch =
            json!({"spec": {"terminationGracePeriodSeconds": 5, "containers": [container]}});
        let path = format!("/etc/kubernetes/muster/patches/{program}+strategic.json");
        spec["pools"]["heads"]["host"]["files"][path] = json!({"content": patch.to_string()});
    }
    // A kubelet that asks its own server's API is slow to start the etcd that this API needs.
    spec["kubernetes"]["config"]["ClusterConfiguration"]["featureGates"] =
        json!({"ControlPlaneKubeletLocalMode": false});
}

fn live_on_kubeadm(events: &[Event], static_pods: StaticPods) {
    let lab = Lab::start();
    let web = Web::start(&lab);
    let mut spec = example::of_the_lab(&lab);
    spec["pools"]["workers"]["count"] = json!(1);
    let next = release::go_back_one_version(&lab, &web, &mut spec);
    if static_pods == StaticPods::QuickToRestart {
        shorten_restarts(&mut spec);
    }
    // The kubelet's unit pauses 10 s after each exit.
    lab.bake(
        "/etc/systemd/system/kubelet.service.d/quick.conf",
        "[Service]\nRestartSec=2\n",
    );
    let bad_config =
        json!({"nodeRegistration": {"kubeletExtraArgs": [{"name": "no-such-flag", "value": "1"}]}});
    Cluster {
        lab: &lab,
        spec,
        distro: "kubeadm",
        next,
        bad_config,
    }
    .live(events);
}

#[test]
fn a_kubeadm_cluster_is_upgraded_while_it_serves() {
    live_on_kubeadm(
        &[Event::UnchangedSpec, Event::Upgrade],
        StaticPods::QuickToRestart,
    );
}

#[test]
fn a_kubeadm_cluster_is_misconfigured_mended_upgraded_and_loses_its_founder() {
    live_on_kubeadm(&WHOLE_LIFE, StaticPods::AsKubeadmMakesThem);
}

fn live_on_the_stand_in(distro: &'static str) {
    let lab = Lab::start();
    let web = Web::start(&lab);
    let mut spec = example::of_the_lab(&lab);
    spec["kubernetes"] = json!({"config": {}, "start-timeout": "2m"});
    spec["pools"]["workers"] = json!({"roles": ["worker"]});
    let next = Release::stand_in(&lab, distro, 2);
    next.mirror(&web, &mut spec);
    Release::stand_in(&lab, distro, 1).mirror(&web, &mut spec);
    Cluster {
        lab: &lab,
        spec,
        distro,
        next: next.version,
        bad_config: json!({"node-external-ip": "not an address"}),
    }
    .live(&WHOLE_LIFE);
}

#[test]
fn an_rke2_cluster_is_upgraded_misconfigured_mended_and_loses_its_founder() {
    live_on_the_stand_in("rke2");
}

#[test]
fn a_k3s_cluster_is_upgraded_misconfigured_mended_and_loses_its_founder() {
    live_on_the_stand_in("k3s");
}

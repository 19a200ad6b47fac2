//! One cluster meets sixteen faults. muster must name each cause within a minute, and its own
//! commands must be enough to mend it. A shell on a machine is used only to break things.

use std::time::{Duration, Instant};

use muster_tests::lab::{COORDINATOR, COORDINATOR_NAME, LIMIT, Lab, Machine};
use muster_tests::{example, until};
use serde_json::{Value, json};

use crate::operations::{etcdctl, raise_nospace_alarm};
use crate::{HEADS, WORKERS, expect, machine};

const TARGET: Duration = Duration::from_secs(60);
const TARGET_FOR_JOINS: Duration = Duration::from_secs(30);
const ENDPOINT: &str = "api.lab";
const BALANCER: Machine = machine("lb", "lb", "10.77.0.11");
const WORKER: Machine = WORKERS[0];

struct Cluster {
    lab: Lab,
    spec: Value,
}

impl Cluster {
    fn form() -> Self {
        let lab = Lab::start();
        lab.name(ENDPOINT, BALANCER.address);
        lab.write("lab/auto-reboot", "");
        let mut spec = example::of_the_lab(&lab);
        spec["endpoint"] = json!({"internal": ENDPOINT, "external": BALANCER.address});
        spec["pools"]["workers"]["max"] = json!(WORKERS.len());
        let user_data = lab.muster(&["user-data", "--serve"]);
        lab.boot_with(machine("coordinator", "", COORDINATOR), &user_data.ok());
        lab.boot(
            &[&[BALANCER], &HEADS[..], &WORKERS].concat(),
            "cloud-config",
        );
        example::apply(&lab, &spec);
        lab.wait();
        Self { lab, spec }
    }

    /// Breaks a machine, and returns the command that `explain` suggests once it has named the cause.
    #[track_caller]
    fn breaks(&self, machine: Machine, script: &str, cause: &str) -> String {
        self.lab.on(machine, script).ok();
        self.is_named(machine, TARGET, cause)
    }

    #[track_caller]
    fn is_named(&self, machine: Machine, target: Duration, cause: &str) -> String {
        let started = Instant::now();
        let (sentence, command) = until(target, || {
            let status = self.lab.status()?;
            let mut problems = status["problems"].as_array().unwrap().iter();
            let named = problems.find(|problem| {
                let summary = problem["summary"].as_str().unwrap();
                problem["nodes"]
                    .as_array()
                    .unwrap()
                    .contains(&json!(machine.name))
                    && summary.contains(cause)
            });
            let named = named.ok_or_else(|| self.lab.muster(&["explain", machine.name]).stdout)?;
            Ok((
                named["summary"].to_string(),
                named["command"].as_str().unwrap().to_owned(),
            ))
        });
        println!(
            "named after {:.0?}: {sentence}\n  {command}",
            started.elapsed()
        );
        command
    }

    /// Runs a suggested command as a shell would, and returns what it prints.
    #[track_caller]
    fn follows(&self, command: &str, more: &[&str]) -> String {
        let words = shlex::split(command).unwrap();
        assert_eq!(words[0], "muster");
        let words = words[1..]
            .iter()
            .map(String::as_str)
            .chain(more.iter().copied());
        self.lab.muster(&Vec::from_iter(words)).ok()
    }

    #[track_caller]
    fn exec(&self, machine: Machine, script: &str) {
        self.lab
            .muster(&["exec", machine.name, "--", "sh", "-c", script])
            .ok();
    }

    #[track_caller]
    fn is_mended(&self) {
        until(LIMIT, || {
            let status = self.lab.status()?;
            let is_well = status["problems"] == json!([]) && status["cluster"]["phase"] == "ready";
            is_well
                .then_some(())
                .ok_or_else(|| status["problems"].to_string())
        });
    }

    /// Drops packets on a machine until muster has named that, and has shown the rule.
    #[track_caller]
    fn drops(&self, machine: Machine, rules: &[String], cause: &str) {
        let edit = |verb: &str| {
            Vec::from_iter(
                rules
                    .iter()
                    .map(|rule| format!("iptables {verb} {rule} -j DROP")),
            )
            .join(" && ")
        };
        let command = self.breaks(machine, &edit("-I"), cause);
        assert!(self.follows(&command, &[]).contains("-j DROP"));
        self.exec(machine, &edit("-D"));
        self.is_mended();
    }

    fn faults_of_a_worker(&self) {
        let command = self.breaks(
            WORKER,
            "systemctl stop containerd",
            "its containerd has stopped",
        );
        self.follows(&command, &[]);
        self.is_mended();

        self.lab.kubectl(&["delete", "node", WORKER.name]).ok();
        let command = self.is_named(WORKER, TARGET, "no Node of this name");
        self.follows(&command, &["--yes"]);
        self.is_mended();

        let unresolved =
            format!("cp /etc/hosts /run/hosts && grep -v {ENDPOINT} /run/hosts >/etc/hosts");
        let command = self.breaks(
            WORKER,
            &unresolved,
            "cannot resolve the endpoint's name api.lab, though 4 other nodes can",
        );
        assert!(self.follows(&command, &[]).contains(COORDINATOR_NAME));
        self.exec(WORKER, "cat /run/hosts >/etc/hosts");
        self.is_mended();

        let command = self.breaks(
            WORKER,
            "mv /etc/cni/net.d/*.conflist /run",
            "no usable CNI config any more",
        );
        assert!(!self.follows(&command, &[]).contains("conflist"));
        self.exec(WORKER, "mv /run/*.conflist /etc/cni/net.d");
        self.is_mended();

        let command = self.breaks(
            WORKER,
            "kubeadm reset --force",
            "its Kubernetes data has vanished",
        );
        self.follows(&command, &[]);
        self.is_mended();
    }

    fn faults_of_the_network(&self) {
        let to_api = ["OUTPUT -p tcp --dport 6443".to_owned()];
        self.drops(
            WORKER,
            &to_api,
            "cannot reach api.lab:6443 (there is no answer), though 4 other nodes can",
        );
        let to_kubelet = ["INPUT -p tcp --dport 10250".to_owned()];
        self.drops(
            WORKER,
            &to_kubelet,
            "cannot reach its kubelet at port 10250",
        );

        let to_peers = ["INPUT", "OUTPUT"].map(|chain| format!("{chain} -p tcp --dport 2380"));
        self.drops(
            HEADS[2],
            &to_peers,
            "cannot reach etcd on head-0 and head-1 at port 2380",
        );
        let peer = HEADS[2].address;
        let to_one_peer = [format!("INPUT -s {peer}"), format!("OUTPUT -d {peer}")]
            .map(|rule| rule + " -p tcp --dport 2380");
        self.drops(
            HEADS[1],
            &to_one_peer,
            "cannot reach etcd on head-2 at port 2380",
        );
    }

    fn faults_of_the_cluster(&self) {
        raise_nospace_alarm(&self.lab);
        self.is_named(HEADS[0], TARGET, "NOSPACE alarm");
        self.exec(
            HEADS[0],
            &format!("{0} defrag && {0} alarm disarm", etcdctl()),
        );
        self.is_mended();

        let config = "/etc/haproxy/haproxy.cfg";
        for damage in [
            format!("sed -i '/server head-[01]/d' {config} && systemctl reload haproxy"),
            format!("rm {config}"),
        ] {
            let command = self.breaks(BALANCER, &damage, "haproxy.cfg was changed on the node");
            self.follows(&command, &[]);
            self.is_mended();
        }

        self.lab.power("power-cut", BALANCER);
        self.is_named(WORKER, TARGET, "waits for the endpoint, which waits for lb, which is waiting: its agent is not connected");
        self.lab.power("power-on", BALANCER);
        self.is_mended();

        for lost in &HEADS[1..] {
            self.lab.power("power-cut", *lost);
        }
        self.is_named(HEADS[0], TARGET, "etcd has lost its quorum, and head-1, head-2 are not connected; bring most of its members back");
        for lost in &HEADS[1..] {
            self.lab.power("power-on", *lost);
        }
        self.is_mended();
    }

    /// Boots a machine that its full pool holds back, breaks it, and then makes room for it.
    #[track_caller]
    fn joins_broken(&mut self, machine: Machine, script: &str, cause: &str) {
        self.lab.boot(&[machine], "cloud-config");
        self.lab.node(machine, "pending", "its pool is full");
        self.lab.on(machine, script).ok();
        let pool = &mut self.spec["pools"][machine.pool];
        let count = json!(pool["count"].as_u64().unwrap() + 1);
        pool["max"] = count.clone();
        pool["count"] = count;
        example::apply(&self.lab, &self.spec);
        until(LIMIT, || {
            let said = self.lab.muster(&["explain", machine.name]).result()?;
            (said.contains("joining the cluster") || said.contains(cause))
                .then_some(())
                .ok_or(said)
        });
        self.is_named(machine, TARGET_FOR_JOINS, cause);
    }

    fn faults_of_joins(&mut self) {
        let full = machine("worker-2", "workers", "10.77.0.32");
        let fill = "mount -t tmpfs -o size=64m small /var/lib/kubelet && ! cat /dev/zero >/var/lib/kubelet/filler";
        self.joins_broken(full, fill, "no space left");
        self.exec(full, "rm /var/lib/kubelet/filler");
        self.lab.muster(&["node", "retry", full.name]).ok();
        self.is_mended();

        let flagged = machine("worker-3", "workers", "10.77.0.33");
        let flag = "echo KUBELET_EXTRA_ARGS=--container-runtime=remote >/etc/default/kubelet";
        self.joins_broken(flagged, flag, "unknown flag: --container-runtime");
        self.exec(flagged, "rm /etc/default/kubelet");
        self.is_mended();

        let server = machine("head-3", "heads", "10.77.0.23");
        let images = "ctr --namespace k8s.io images";
        let image = "registry.k8s.io/kube-apiserver:v1.34.3";
        let hide = format!(
            "until {images} tag {image} registry.lab/kept:1; do sleep 1; done && {images} rm {image}"
        );
        self.joins_broken(server, &hide, &format!("pull and unpack image {image}"));
        let restore = format!("{images} tag registry.lab/kept:1 {image}");
        self.exec(server, &restore);
        self.is_mended();
    }
}

#[test]
fn sixteen_faults_are_named_within_a_minute_and_mended_with_musters_commands() {
    let mut cluster = Cluster::form();
    cluster.faults_of_a_worker();
    cluster.faults_of_the_network();
    cluster.faults_of_the_cluster();
    cluster.faults_of_joins();
}

#[test]
fn nodes_are_rebooted_restarted_and_maintained_and_a_crashing_pod_shows_its_log() {
    let cluster = Cluster::form();
    let lab = &cluster.lab;
    let boot_of = |machine| lab.on(machine, "cat /proc/sys/kernel/random/boot_id").ok();
    let all = crate::nodes();

    let before = WORKERS.map(boot_of);
    let reboot = ["node", "reboot", "--pool", "workers"];
    lab.muster(&reboot).fails(2, "add --yes");
    lab.muster(&[&reboot[..], &["--yes"]].concat()).ok();
    println!("{}", lab.muster(&["rollout", "status"]).ok());
    lab.wait();
    assert!(
        WORKERS
            .map(boot_of)
            .iter()
            .all(|boot| !before.contains(boot))
    );
    expect::ready_nodes(lab, &all);

    let kubelet_of = |machine| lab.on(machine, "pgrep -x kubelet").ok();
    let before = kubelet_of(HEADS[1]);
    lab.muster(&["node", "restart", "--yes", HEADS[1].name, BALANCER.name])
        .ok();
    lab.wait();
    assert_ne!(kubelet_of(HEADS[1]), before);

    let maintained = [HEADS[0], WORKER];
    let names = maintained.map(|machine| machine.name);
    lab.muster(&[&["node", "drain"], &names[..]].concat()).ok();
    lab.wait();
    expect::backends(lab, BALANCER, &HEADS[1..]);
    for machine in maintained {
        assert_eq!(
            expect::get(lab, &["node", machine.name])["spec"]["unschedulable"],
            true
        );
        lab.power("power-cut", machine);
    }
    until(LIMIT, || {
        let status = lab.status()?;
        // The others may elect a leader meanwhile.
        let problems = status["problems"].to_string();
        assert!(
            names.iter().all(|name| !problems.contains(name)),
            "{problems}"
        );
        let nodes = status["nodes"].as_array().unwrap().iter();
        let off = nodes.filter(|node| node["online"] == false && node["cause"] == "maintenance");
        (off.count() == 2)
            .then_some(())
            .ok_or_else(|| status.to_string())
    });
    cluster.is_mended();
    for machine in maintained {
        lab.power("power-on", machine);
    }
    lab.muster(&[&["node", "resume"], &names[..]].concat()).ok();
    cluster.is_mended();
    expect::ready_nodes(lab, &all);
    assert_eq!(
        expect::get(lab, &["node", WORKER.name])["spec"]["unschedulable"],
        Value::Null
    );

    let manifest = "/etc/kubernetes/manifests/kube-scheduler.yaml";
    let misspell = format!(
        "sed 's/--leader-elect=/--leader-select=/' {manifest} >/run/edited && cat /run/edited >{manifest}"
    );
    cluster.breaks(
        HEADS[2],
        &misspell,
        "kube-scheduler pod does not start (CrashLoopBackOff: Error: unknown flag: --leader-select",
    );
    let said = lab.muster(&["explain", HEADS[2].name]).ok();
    assert!(
        said.contains("Log of /var/log/pods/kube-system_kube-scheduler"),
        "{said}"
    );
}

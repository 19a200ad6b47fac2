//! Simulated workers with a realistic spec join a real API server, and then one byte changes.

use std::time::{Duration, Instant};

use muster_tests::lab::{LIMIT, Lab, Machine};
use muster_tests::programs::{self, Background};
use muster_tests::until;
use serde_json::{Value, json};

use crate::figures::{Samples, Target, alone, beside};
use crate::simulated::{PROXY_PORT, RANGE, Workers};
use crate::usage::{cpu, cpu_at_rest};
use crate::{interleave, setting};

/// The operator's own machine.
const COORDINATOR: &str = "10.77.0.1";
const HEAD: Machine = Machine {
    name: "head",
    pool: "heads",
    address: "10.77.0.20",
    init: "systemd",
};
/// The coordinator's address space. A fault must not take the whole machine's memory.
const MEMORY_CAP: &str = "--as=8000000000";
const FILES: usize = 200;
const TEMPLATES: usize = 20;
const CHANGING_FILE: &str = "tree/0";

#[derive(Clone, Copy, PartialEq)]
enum Files {
    Realistic,
    WithHostfile,
    /// Only the file that changes.
    One,
}

/// Half of the templates read the node.
fn host_files(which: Files) -> Value {
    if which == Files::One {
        return json!({"/srv/tree/0": {"source": CHANGING_FILE}});
    }
    let mut files = json!({"/srv/tree": {"source": "tree"}, "/opt/large": {"source": "large"}});
    for number in 0..TEMPLATES {
        let line = if number % 2 == 0 {
            "node = {{ node.name }} at {{ node.address }}"
        } else {
            "api = {{ cluster.endpoint }} of {{ cluster.name }}"
        };
        let content = format!(
            "# Number {number}\n{line}\n{{% for _ in range(5) %}}setting = 1\n{{% endfor %}}"
        );
        files[format!("/etc/app/{number}.conf")] = json!({"template": true, "content": content});
    }
    if which == Files::WithHostfile {
        let content =
            "{% for node in pools.workers %}{{ node.address }} {{ node.name }}\n{% endfor %}";
        files["/etc/hostfile"] = json!({"template": true, "content": content});
    }
    files
}

fn small_file(number: usize, first_byte: char) -> String {
    format!("{first_byte}{}", format!("{number:9}\n").repeat(200))
}

/// A real server, a coordinator on the operator's machine, and workers that have not started yet.
struct Cluster {
    workers: Workers,
    coordinator: Background,
    _proxy: Background,
    lab: Lab,
    /// The `apply` commands since the workers' spec was first given.
    applies: usize,
}

fn muster(lab: &Lab, args: &[&str]) -> String {
    lab.muster(&[args, &["--coordinator", COORDINATOR]].concat())
        .ok()
}

fn write_spec(lab: &Lab, size: usize, files: Files) {
    let text = std::fs::read_to_string(lab.file("cluster.yaml")).unwrap();
    let mut spec: Value = serde_saphyr::from_str(&text).unwrap();
    spec["network"]["node-cidrs"] = json!(["10.77.0.0/24", RANGE]);
    spec["pools"] = json!({
        "heads": {"roles": ["control-plane", "etcd"]},
        "workers": {"roles": ["worker"], "count": size, "host": {"files": host_files(files)}},
    });
    lab.write("cluster.yaml", spec.to_string());
}

impl Cluster {
    fn new(size: usize, files: Files) -> Self {
        let lab = Lab::start();
        for number in 0..FILES - 1 {
            lab.write(&format!("tree/{number}"), small_file(number, 'a'));
        }
        lab.write(
            "large",
            Vec::from_iter((0..2_000_000).map(|_| fastrand::u8(..))),
        );
        write_spec(&lab, 0, Files::One);
        let mut serve = lab.operator("prlimit".as_ref());
        serve.arg(MEMORY_CAP).arg(programs::path("muster"));
        serve.args(["serve", "--state", "state", "--listen", "0.0.0.0:7443"]);
        let coordinator = Background::start(&mut serve, lab.file("coordinator.log"));
        coordinator.says("listening on");
        muster(&lab, &["apply"]);
        lab.boot_with(HEAD, &muster(&lab, &["user-data", HEAD.pool]));
        muster(&lab, &["wait", "--timeout", "5m"]);
        lab.write("kubeconfig", muster(&lab, &["kubeconfig"]));

        // No kubelet renews the workers' leases, so a controller would soon mark them as lost.
        let script = format!(
            "ip route add {RANGE} via {COORDINATOR} && cd /etc/kubernetes/manifests && rm kube-controller-manager.yaml kube-scheduler.yaml"
        );
        lab.on(HEAD, &script).ok();
        let mut proxy = lab.kubectl_command();
        proxy.args(["proxy", &format!("--port={PROXY_PORT}")]);
        let proxy = Background::start(
            proxy.stdout(std::process::Stdio::null()),
            lab.file("proxy.log"),
        );
        let through_proxy = format!("--server=http://127.0.0.1:{PROXY_PORT}");
        until(LIMIT, || {
            lab.kubectl(&[&through_proxy, "get", "nodes"]).result()
        });

        write_spec(&lab, size, files);
        muster(&lab, &["apply"]);
        Self {
            workers: Workers::new(&lab, size),
            coordinator,
            _proxy: proxy,
            lab,
            applies: 1,
        }
    }

    fn join(&mut self, costs: &JoinCosts) {
        let (before, started) = (cpu(&self.coordinator), Instant::now());
        self.workers.join();
        muster(&self.lab, &["wait", "--timeout", "5m"]);
        costs.seconds.add(started.elapsed().as_secs_f64());
        costs.cpu.add(cpu_at_rest(&self.coordinator) - before);
        costs
            .memory
            .add(self.coordinator.peak_memory_kib() as f64 / 1024.0);
    }

    /// Returns the megabytes that the workers have received so far.
    fn apply(&mut self) -> f64 {
        muster(&self.lab, &["apply"]);
        self.applies += 1;
        self.workers.await_plans(self.applies)
    }

    fn change_one_byte(&mut self) {
        let byte = char::from(b'a' + self.applies as u8);
        self.lab.write(CHANGING_FILE, small_file(0, byte));
    }

    fn measure_change(&mut self, costs: &ChangeCosts) {
        let received = self.workers.await_plans(self.applies);
        let before = cpu_at_rest(&self.coordinator);
        self.change_one_byte();
        costs.sent.add(self.apply() - received);
        costs.cpu.add(cpu_at_rest(&self.coordinator) - before);
    }

    fn time(lab: &Lab, command: &str) -> f64 {
        let started = Instant::now();
        muster(lab, &[command]);
        started.elapsed().as_secs_f64()
    }

    /// Times `status` and `plan` on a quiet fleet. Then runs each over and over from the start of
    /// an `apply` until its change has reached the workers, and takes its slowest run.
    fn measure_answers(&mut self, answers: &Answers) {
        self.change_one_byte();
        answers.status.add(Self::time(&self.lab, "status"));
        answers.plan.add(Self::time(&self.lab, "plan"));

        for (command, slowest) in [
            ("status", &answers.busy_status),
            ("plan", &answers.busy_plan),
        ] {
            self.change_one_byte();
            self.applies += 1;
            std::thread::scope(|scope| {
                let change = scope.spawn(|| {
                    muster(&self.lab, &["apply"]);
                    self.workers.await_plans(self.applies);
                });
                let mut longest = Self::time(&self.lab, command);
                while !change.is_finished() {
                    std::thread::sleep(Duration::from_millis(100));
                    longest = longest.max(Self::time(&self.lab, command));
                }
                slowest.add(longest);
            });
        }
    }
}

#[derive(Default)]
struct JoinCosts {
    cpu: Samples,
    seconds: Samples,
    memory: Samples,
}

#[derive(Default)]
struct ChangeCosts {
    cpu: Samples,
    sent: Samples,
}

#[derive(Default)]
struct Answers {
    status: Samples,
    plan: Samples,
    busy_status: Samples,
    busy_plan: Samples,
}

pub fn measure() {
    let size = setting("MUSTER_WORKERS", 5000);
    let [whole, tenth, hostfile] = std::array::from_fn(|_| JoinCosts::default());
    let [among_many, by_itself] = std::array::from_fn(|_| ChangeCosts::default());
    let answers = Answers::default();
    interleave([
        &mut || Cluster::new(size / 10, Files::Realistic).join(&tenth),
        &mut || {
            let mut cluster = Cluster::new(size, Files::Realistic);
            cluster.join(&whole);
            cluster.measure_change(&among_many);
            cluster.measure_answers(&answers);
        },
        &mut || {
            let mut cluster = Cluster::new(size, Files::One);
            cluster.join(&JoinCosts::default());
            cluster.measure_change(&by_itself);
        },
        &mut || Cluster::new(size, Files::WithHostfile).join(&hostfile),
    ]);

    let what = format!("{size} workers turn Ready, against {}: CPU", size / 10);
    beside(&what, " s", &whole.cpu, &tenth.cpu, Target::AtMost(12.0));
    alone(
        "The same: peak memory",
        " MiB",
        &whole.memory,
        Some(&tenth.memory),
        Target::Under(1024.0),
    );
    beside(
        "The same: time",
        " s",
        &whole.seconds,
        &tenth.seconds,
        Target::None,
    );
    beside(
        "With a hostfile, against without: CPU",
        " s",
        &hostfile.cpu,
        &whole.cpu,
        Target::AtMost(1.5),
    );
    alone(
        "The same: peak memory",
        " MiB",
        &hostfile.memory,
        None,
        Target::Under(1024.0),
    );
    let what = "One byte changes, against a spec of that file alone: CPU";
    beside(
        what,
        " s",
        &among_many.cpu,
        &by_itself.cpu,
        Target::AtMost(1.5),
    );
    beside(
        "The same: bytes sent",
        " MB",
        &among_many.sent,
        &by_itself.sent,
        Target::AtMost(1.5),
    );
    for (what, samples, limit) in [
        ("`muster status`", &answers.status, 0.5),
        ("The slowest during that change", &answers.busy_status, 0.5),
        ("`muster plan`", &answers.plan, 3.0),
        ("The slowest during that change", &answers.busy_plan, 3.0),
    ] {
        alone(what, " s", samples, None, Target::Under(limit));
    }
}

//! Scripts whose whole transcripts are kept: what an operator is told, what is stored, and what the
//! planner announces. A change that only moves code leaves every one of them as it is.

use std::collections::BTreeMap;
use std::fmt::Write;

use muster_core::model::Time;
use muster_core::planner::{Declined, Planner, Random};
use muster_core::spec::{Approval, DistroName, Share, Spec};
use muster_proto::NodeName;
use serde_json::{Value, json};

use super::{max_pods, name, preview, version, workers};
use crate::sim::{self, Sim, Writes};

struct Script {
    sim: Sim,
    began: Time,
    /// The last line that was written about each subject.
    lines: BTreeMap<String, String>,
    transcript: String,
}

impl Script {
    fn new(spec: Spec) -> Self {
        let mut sim = Sim::new(1, spec);
        sim.world.is_steady = true;
        Self {
            began: sim.now,
            sim,
            lines: BTreeMap::new(),
            transcript: String::new(),
        }
    }

    /// The transcript begins when the cluster is ready and quiet.
    fn formed(heads: usize, workers: usize) -> Self {
        Self::formed_from(sim::standard_spec(heads, workers))
    }

    fn formed_from(spec: Spec) -> Self {
        let mut script = Self::new(spec);
        script.sim.boot_all();
        script.run(200);
        script.transcript.clear();
        script
    }

    fn write(&mut self, line: &str) {
        let seconds = self.sim.now.since(self.began).as_secs_f32();
        writeln!(self.transcript, "{seconds:7.1} {line}").unwrap();
    }

    /// Everything that an operator or a later coordinator can see, by subject.
    fn state(&self) -> BTreeMap<String, String> {
        let status = self.sim.status();
        let cluster = status.cluster.unwrap();
        let mut state = BTreeMap::new();
        state.insert(
            "cluster".to_owned(),
            format!("{}: {}", cluster.phase(), cluster.reason),
        );
        for node in status.nodes {
            let flags = [(node.done, " done"), (node.changing, " changing")];
            let flags = String::from_iter(flags.iter().filter(|it| it.0).map(|it| it.1));
            let line = format!("{}{flags} [{}] {}", node.phase(), node.cause, node.reason);
            let subject = state.entry(format!("node {}", node.name)).or_default();
            *subject = format!("{subject} {line}").trim().to_owned();
        }
        let store = &self.sim.store;
        let mut record = json!(store.cluster);
        record["ca"] = record["ca"]["id"].take();
        // A restored backup's specs are long, and no decision reads them.
        record.as_object_mut().unwrap().remove("restored-specs");
        flatten("stored cluster", &record, &mut state);
        for (name, record) in &store.nodes {
            flatten(&format!("stored {name}"), &json!(record), &mut state);
        }
        for revoked in store.retired.values() {
            state.insert(
                format!("stored revocation of {}", revoked.name),
                json!(revoked).to_string(),
            );
        }
        state
    }

    fn note_changes(&mut self) {
        for notice in std::mem::take(&mut self.sim.notices) {
            self.write(&format!("notice {notice:?}"));
        }
        let state = self.state();
        let before = std::mem::replace(&mut self.lines, state.clone());
        for subject in before
            .keys()
            .filter(|subject| !state.contains_key(*subject))
        {
            self.write(&format!("{subject} is gone"));
        }
        for (subject, line) in state {
            if before.get(&subject) != Some(&line) {
                self.write(format!("{subject}: {line}").trim_end());
            }
        }
    }

    fn run(&mut self, seconds: u64) {
        for _ in 0..seconds * 2 {
            self.sim.step();
            self.note_changes();
        }
    }

    /// Does something to the world, lets time pass, and shows what muster makes of it then.
    fn then(&mut self, what: &str, seconds: u64, act: impl FnOnce(&mut Sim)) {
        self.write(&format!("== {what}"));
        act(&mut self.sim);
        self.run(seconds);
        self.diagnose();
    }

    fn command(
        &mut self,
        what: &str,
        seconds: u64,
        call: impl FnOnce(&mut Planner, Time, Random) -> Result<String, Declined>,
    ) {
        let mut rng = self.sim.rng.fork();
        let answer = self
            .sim
            .operate(|planner, _, now| call(planner, now, &mut |bytes| rng.fill(bytes)));
        let answer = answer.unwrap_or_else(|declined| format!("declined: {declined}"));
        self.then(&format!("muster {what} -> {answer}"), seconds, |_| {});
    }

    fn remove(&mut self, node: &str, seconds: u64) {
        self.sim.world.removed.push(name(node));
        self.command(
            &format!("node remove {node}"),
            seconds,
            |planner, now, random| planner.remove(&name(node), None, true, now, random),
        );
    }

    fn remove_by_force(&mut self, node: &str, seconds: u64) {
        self.sim.world.removed.push(name(node));
        self.command(
            &format!("node remove --no-drain {node}"),
            seconds,
            |planner, now, random| planner.remove(&name(node), None, false, now, random),
        );
    }

    fn reset(&mut self, node: &str, seconds: u64) {
        self.sim.world.removed.push(name(node));
        self.command(
            &format!("node reset --yes {node}"),
            seconds,
            |planner, now, random| planner.reset(&name(node), true, now, random),
        );
    }

    fn approve(&mut self, node: &str, seconds: u64) {
        self.command(
            &format!("node approve {node}"),
            seconds,
            |planner, now, _| planner.approve(&name(node), None, now),
        );
    }

    /// Shows the plan, and applies it with consent.
    fn apply(&mut self, seconds: u64, change: impl FnOnce(&mut Spec)) {
        change(&mut self.sim.spec);
        let plan = preview(&self.sim, |_| {});
        for group in plan.groups {
            let steps = Vec::from_iter(group.changes.iter().map(|it| it.step.as_str()));
            self.write(&format!(
                "plan {:?}: {steps:?}, {}, disruptive: {}",
                group.nodes, group.effect, group.disruptive
            ));
        }
        for note in plan.notes.iter().chain(&plan.risks) {
            self.write(&format!("plan: {note}"));
        }
        let spec = self.sim.spec.clone();
        self.command("apply --yes", seconds, |planner, now, _| {
            let applied = planner.apply(spec, Default::default(), false, now)?;
            planner.allow_disruption();
            Ok(format!(
                "spec {}, changing {:?}",
                applied.generation, applied.changed_keys
            ))
        });
    }

    fn diagnose(&mut self) {
        let status = self.sim.status();
        for it in status.problems {
            self.write(&format!(
                "problem {:?} [{}] {} | {}",
                it.nodes, it.cause, it.summary, it.command
            ));
        }
        for node in status.nodes.iter().filter(|node| !node.done) {
            let node: NodeName = node.name.parse().unwrap();
            let it = self
                .sim
                .planner
                .as_ref()
                .unwrap()
                .explain(&node, self.sim.now)
                .unwrap();
            self.write(&format!(
                "explain {} | {} | {}",
                it.chain.join(", "),
                it.root,
                it.command
            ));
        }
    }

    fn expect(self, name: &str) {
        insta::assert_snapshot!(name, self.transcript);
    }
}

/// One subject for each field of a record that is set. Fingerprints of settings are left out.
fn flatten(subject: &str, record: &Value, state: &mut BTreeMap<String, String>) {
    for (field, value) in record.as_object().unwrap() {
        let mut value = value.clone();
        if let Some(running) = value.as_object_mut().filter(|_| field == "running") {
            running.retain(|key, value| key == "version" || value.is_null());
        }
        if ![json!(null), json!(false), json!([]), json!({}), json!(0)].contains(&value) {
            state.insert(format!("{subject} {field}"), value.to_string());
        }
    }
}

fn cut_power(machines: &'static [&'static str]) -> impl Fn(&mut Sim) {
    move |sim| {
        machines
            .iter()
            .for_each(|machine| sim.machine(machine).cut_power())
    }
}

const HEADS: &[&str] = &["heads-0", "heads-1", "heads-2"];

#[test]
fn a_cluster_forms_as_its_machines_arrive() {
    let mut script = Script::new(sim::standard_spec(3, 2));
    script.sim.world.no_network_plugin = true;
    for machine in ["workers-0", "heads-1", "lb-0", "heads-0"] {
        script.then(&format!("{machine} boots"), 5, |sim| {
            sim.machine(machine).on = true
        });
    }
    script.then("the rest boot", 60, Sim::boot_all);
    script.then("a network plugin arrives", 20, |sim| {
        sim.world.no_network_plugin = false
    });
    script.command("kubeconfig", 5, |planner, now, random| {
        planner.fetch_kubeconfig(now, random)
    });
    script.expect("formation");
}

#[test]
fn a_founder_dies_and_a_join_fails() {
    let mut script = Script::new(sim::standard_spec(3, 1));
    script.sim.machine("workers-0").broken = Some("join");
    script.sim.boot_all();
    while script.sim.store.cluster.founder.is_none() {
        script.run(1);
    }
    script.run(1);
    let founder = script.sim.store.cluster.founder.clone().unwrap();
    script.then("the founder dies", 150, |sim| {
        sim.machine(founder.as_str()).cut_power()
    });
    script.then("it comes back", 60, Sim::boot_all);
    script.sim.machine("workers-0").broken = None;
    script.command("node retry workers-0", 30, |planner, now, _| {
        planner.retry(&name("workers-0"), now)
    });
    script.expect("failed_founding");
}

#[test]
fn machines_are_held_approved_refused_and_replaced() {
    let mut script = Script::formed(3, 2);
    script.then("a third worker calls", 10, |sim| {
        sim.world.add("extra", "workers").on = true
    });
    script.approve("extra", 30);
    script.apply(5, |spec| workers(spec).approval = Approval::Manual);
    script.then("a stranger calls", 10, |sim| {
        sim.world.add("stranger", "workers").on = true
    });
    script.remove("stranger", 10);
    script.then("heads-1 is rebuilt", 250, |sim| {
        sim.machine("heads-1").rebuild()
    });
    script.then("workers-0 is rebuilt", 200, |sim| {
        sim.machine("workers-0").rebuild()
    });
    script.approve("workers-0", 100);
    script.expect("admission");
}

#[test]
fn an_upgrade_outlives_a_coordinator_and_its_store() {
    let mut script = Script::formed(3, 2);
    script.apply(10, version("v1.35.1"));
    script.then("the coordinator restarts", 25, Sim::start_coordinator);
    script.then("the store is lost", 40, Sim::lose_store);
    script.apply(200, |_| {});
    script.expect("upgrade");
}

#[test]
fn a_rollout_fails_and_is_undone() {
    let mut script = Script::formed(3, 1);
    script.apply(700, max_pods(-1));
    script.apply(100, |spec| spec.kubernetes.config.clear());
    script.expect("failed_rollout");
}

#[test]
fn a_rollout_meets_a_budget_a_dead_worker_and_a_pause() {
    let mut script = Script::formed(1, 4);
    script.sim.world.budget_on = Some(name("workers-1"));
    script.then("workers-3 dies", 100, cut_power(&["workers-3"]));
    script.apply(20, |spec| {
        workers(spec)
            .config
            .insert("KubeletConfiguration".into(), json!({"maxPods": 42}));
    });
    script.apply(60, |spec| {
        workers(spec).rollout.max_unavailable = Share::Percent(75)
    });
    script.apply(20, |spec| workers(spec).rollout.paused = true);
    script.sim.world.budget_on = None;
    script.apply(60, |spec| workers(spec).rollout.paused = false);
    script.apply(20, |spec| {
        workers(spec).taints = vec!["a=b:NoExecute".parse().unwrap()]
    });
    script.expect("limits");
}

#[test]
fn members_are_removed_and_reset() {
    let mut script = Script::formed(3, 2);
    script.sim.world.budget_on = Some(name("workers-1"));
    script.remove("workers-1", 10);
    script.approve("workers-1", 10);
    script.sim.world.budget_on = None;
    script.remove("workers-0", 30);
    script.remove("heads-0", 1);
    script.remove("heads-1", 40);
    script.reset("workers-1", 120);
    script.expect("removal");
}

#[test]
fn servers_are_lost_removed_and_let_back_in() {
    let mut script = Script::formed(3, 1);
    script.then("two servers die", 100, cut_power(&["heads-1", "heads-2"]));
    script.remove_by_force("heads-1", 5);
    script.then("the third dies", 1000, cut_power(&["heads-0"]));
    for head in HEADS {
        script.remove_by_force(head, 1);
    }
    script.then("they come back", 30, Sim::boot_all);
    for head in HEADS {
        script.approve(head, 30);
    }
    script.expect("outage");
}

#[test]
fn a_cluster_is_given_up_and_founded_again() {
    let mut script = Script::formed(3, 1);
    script.then("every server dies", 100, cut_power(HEADS));
    script.command("cluster refound", 5, |planner, _, _| planner.refound());
    script.then("they are rebuilt", 200, |sim| {
        HEADS.iter().for_each(|head| sim.machine(head).rebuild());
    });
    script.reset("workers-0", 60);
    script.expect("refounding");
}

#[test]
fn a_store_is_restored_and_goes_back_in_time() {
    let mut script = Script::formed(3, 2);
    script.then("workers-1 dies", 120, cut_power(&["workers-1"]));
    script.command("node prune", 10, |planner, now, _| {
        planner.prune(&name("workers-1"), None, now)
    });
    let backup = script.sim.store.clone();
    script.then("a backup is restored", 60, |sim| sim.restore(backup));
    let earlier = script.sim.store.clone();
    script.apply(10, |spec| workers(spec).count = 1);
    script.then("the store goes back", 20, |sim| {
        sim.take_store_back(earlier)
    });
    script.apply(20, |_| {});
    script.expect("store");
}

#[test]
fn writes_fail_and_files_drift() {
    let mut script = Script::formed(3, 1);
    script.then("etcd is full", 30, |sim| {
        sim.world.writes = Writes::LackSpace
    });
    script.then("writes fail", 30, |sim| sim.world.writes = Writes::Fail);
    script.then("writes succeed", 30, |sim| {
        sim.world.writes = Writes::Succeed
    });
    script.then("a file is deleted", 30, |sim| {
        sim.machine("workers-0")
            .disk
            .retain(|path, _| !path.starts_with("/etc/sysctl.d/"));
    });
    script.apply(20, |_| {});
    script.then("the load balancer dies", 100, cut_power(&["lb-0"]));
    script.expect("health");
}

#[test]
fn an_add_on_fails_and_a_cluster_hook_waits() {
    let mut script = Script::new(sim::spec(
        "addons: [{name: cni, manifest: '{}'}]\n\
         pools:\n  heads:\n    roles: [control-plane, etcd]\n    \
         hooks: [{name: seed, after: [workers], script: 'true'}]\n  workers: {roles: [worker]}",
    ));
    script.sim.world.no_network_plugin = true;
    script.sim.machine("heads-0").broken = Some("apply");
    script.then("the server boots", 60, |sim| {
        sim.machine("heads-0").on = true
    });
    script.then("the add-on is mended", 70, |sim| {
        sim.machine("heads-0").broken = None
    });
    script.then("the worker boots", 40, Sim::boot_all);
    script.expect("addons");
}

const RANCHERS: [DistroName; 2] = [DistroName::Rke2, DistroName::K3s];

#[test]
fn rke2_and_k3s_form_though_a_founder_and_a_joining_server_lose_power() {
    for distro in RANCHERS {
        let mut script = Script::new(sim::standard_spec_for(distro, 3, 1));
        script.then("the machines boot", 0, Sim::boot_all);
        while script.sim.world.clusters.is_empty() {
            script.run(1);
        }
        let founder = script.sim.store.cluster.founder.clone().unwrap();
        script.then("the founder dies", 10, |sim| {
            sim.machine(founder.as_str()).cut_power()
        });
        script.then("it comes back", 0, Sim::boot_all);
        let second_member = |sim: &Sim| {
            let mut members = sim
                .world
                .clusters
                .values()
                .flat_map(|cluster| &cluster.members);
            members.nth(1).map(|member| member.name.clone())
        };
        while second_member(&script.sim).is_none() {
            script.run(1);
        }
        let joiner = second_member(&script.sim).unwrap();
        script.then("a joining server dies", 20, |sim| {
            sim.machine(joiner.as_str()).cut_power()
        });
        script.then("it comes back", 60, Sim::boot_all);
        assert!(script.sim.world.is_whole());
        script.expect(&format!("{distro}_formation"));
    }
}

#[test]
fn an_upgrade_of_rke2_or_k3s_outlives_a_coordinator() {
    for distro in RANCHERS {
        let mut script = Script::formed_from(sim::standard_spec_for(distro, 3, 1));
        script.apply(10, version(sim::versions(distro)[1]));
        script.then("the coordinator restarts", 150, Sim::start_coordinator);
        assert_eq!(script.sim.world.restarted.len(), 4);
        script.expect(&format!("{distro}_upgrade"));
    }
}

#[test]
fn members_of_rke2_and_k3s_are_removed_down_to_one_server_and_replaced() {
    for distro in RANCHERS {
        let mut script = Script::formed_from(sim::standard_spec_for(distro, 3, 2));
        script.remove("workers-0", 30);
        script.remove("heads-0", 40);
        script.remove("heads-1", 40);
        script.then("they are rebuilt", 60, |sim| {
            for machine in ["workers-0", "heads-0", "heads-1"] {
                sim.machine(machine).rebuild();
            }
        });
        script.then("heads-2 is rebuilt", 250, |sim| {
            sim.machine("heads-2").rebuild()
        });
        assert!(script.sim.world.is_whole());
        script.expect(&format!("{distro}_removal"));
    }
}

#[test]
fn members_of_rke2_and_k3s_are_reset() {
    for distro in RANCHERS {
        let mut script = Script::formed_from(sim::standard_spec_for(distro, 3, 1));
        script.reset("workers-0", 60);
        script.reset("heads-1", 90);
        assert!(script.sim.world.is_whole());
        script.expect(&format!("{distro}_reset"));
    }
}

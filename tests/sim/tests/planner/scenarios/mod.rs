//! One situation each, in the simulator.

mod admission;
mod advice;
mod agent_upgrade;
mod certificates;
mod changing;
mod consent;
mod damage;
mod diagnosis;
mod endpoint;
mod fabric;
mod founding;
mod golden;
mod hardware_faults;
mod health;
mod notices;
mod one_history;
mod races;
mod recovery;
mod requests;
mod restoring;
mod rotation;
mod running;
mod saving;

use crate::sim::{self, Sim};
use muster_core::planner::Planner;
use muster_core::spec::{DistroName, Pool, Spec};
use muster_proto::v1::PlanResponse;
use serde_json::json;

const CA: &str = "/etc/kubernetes/pki/ca.crt";
const HEADS: [&str; 3] = ["heads-0", "heads-1", "heads-2"];
const DISTROS: [DistroName; 3] = [DistroName::Kubeadm, DistroName::Rke2, DistroName::K3s];

fn booted(heads: usize, workers: usize) -> Sim {
    let mut sim = Sim::new(1, sim::standard_spec(heads, workers));
    sim.boot_all();
    sim
}

fn formed() -> Sim {
    Sim::formed(sim::standard_spec(3, 2))
}

fn name(text: &str) -> muster_proto::NodeName {
    text.parse().unwrap()
}

fn disks(sim: &Sim) -> Vec<impl PartialEq + std::fmt::Debug + use<>> {
    sim.world
        .machines
        .iter()
        .map(|machine| {
            (
                Vec::from_iter(
                    machine
                        .disk
                        .clone()
                        .into_iter()
                        .filter(|(path, _)| !path.starts_with("/var/cache/")),
                ),
                machine.reloads,
            )
        })
        .collect()
}

/// `apply` goes by the brief preview, which must miss nothing that the whole one would ask about.
fn expect_same_need_of_consent(sim: &Sim) {
    let Some(planner) = &sim.planner else { return };
    let [brief, whole] = [Planner::preview_if_disruptive, Planner::preview].map(|preview| {
        let plan = preview(planner, sim.spec.clone(), Default::default(), sim.now).ok();
        plan.filter(|plan| plan.groups.iter().any(|group| group.disruptive))
    });
    assert_eq!(brief, whole);
}

fn apply(sim: &mut Sim, change: impl FnOnce(&mut Spec)) -> Result<(), String> {
    change(&mut sim.spec);
    expect_same_need_of_consent(sim);
    sim.operate(|planner, spec, now| planner.apply(spec, Default::default(), false, now))
        .map(drop)
        .map_err(|declined| declined.to_string())
}

fn max_pods(pods: i32) -> impl Fn(&mut Spec) {
    move |spec| {
        drop(
            spec.kubernetes
                .config
                .insert("KubeletConfiguration".into(), json!({"maxPods": pods})),
        )
    }
}

fn version(text: &str) -> impl Fn(&mut Spec) {
    move |spec| spec.kubernetes.version = Some(text.parse().unwrap())
}

fn workers(spec: &mut Spec) -> &mut Pool {
    spec.pools.get_mut(&"workers".parse().unwrap()).unwrap()
}

fn roll_out(sim: &mut Sim, change: impl FnOnce(&mut Spec)) {
    apply(sim, change).unwrap();
    sim.operate(|planner, _, _| planner.allow_disruption());
}

fn preview(sim: &Sim, change: impl FnOnce(&mut Spec)) -> PlanResponse {
    let mut spec = sim.spec.clone();
    change(&mut spec);
    sim.planner
        .as_ref()
        .unwrap()
        .preview(spec, Default::default(), sim.now)
        .unwrap()
}

fn restarted(sim: &Sim) -> Vec<&str> {
    sim.world
        .restarted
        .iter()
        .map(|node| node.as_str())
        .collect()
}

/// `muster node remove`, with `--no-drain`.
fn remove_by_force(sim: &mut Sim, node: &str) -> Result<String, String> {
    let mut rng = sim.rng.fork();
    let mut random = |bytes: &mut [u8]| rng.fill(bytes);
    sim.operate(|planner, _, now| planner.remove(&name(node), None, false, now, &mut random))
        .map_err(|declined| declined.to_string())
}

fn approve(sim: &mut Sim, node: &str) -> Result<String, String> {
    sim.operate(|planner, _, now| planner.approve(&name(node), None, now))
        .map_err(|declined| declined.to_string())
}

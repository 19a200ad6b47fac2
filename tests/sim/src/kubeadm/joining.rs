//! `kubeadm init` and `kubeadm join`, and the credentials that lead from one to the other. Each
//! `path` is that of the command's config file.

use std::time::Duration;

use muster_core::model::Time;
use serde_json::Value;

use super::restarts::start_kubelet;
use super::{read_config, write_manifests};
use crate::cluster::{Cluster, Member, World};
use crate::invariants;
use crate::kubernetes::NO_ANSWER;
use crate::machine::Machine;
use crate::work::{StepState, Tick};

/// kubeadm gives up after four minutes.
const PATIENCE_TICKS: u32 = 480;
/// A server's join goes on after its promotion, until its API and kubelet are up.
const SERVER_JOIN_TICKS: u32 = 12;
const ADMIN_KUBECONFIG: &str = "clusters: [{cluster: {certificate-authority-data: CA}}]\n\
                                users: [{user: {client-certificate-data: C, client-key-data: K}}]";

pub fn register(world: &mut World, index: usize, path: &str, now: Time) -> StepState {
    let machine = &world.machines[index];
    let Some(history) = world.reached_by(machine).map(str::to_owned) else {
        return StepState::Failed(NO_ANSWER.into());
    };
    let config = read_config(machine, path);
    let cluster = world.cluster_mut(&history);
    let token = &config["bootstrapTokens"][0];
    let seconds = token["ttl"]
        .as_str()
        .unwrap()
        .trim_end_matches('s')
        .parse()
        .unwrap();
    let expiry = now + Duration::from_secs(seconds);
    cluster
        .tokens
        .insert(token["token"].as_str().unwrap().to_owned(), expiry);
    if let Some(key) = config["certificateKey"].as_str() {
        cluster.certificate_key = Some(key.to_owned());
    }
    StepState::Done
}

/// A founder gets its CA, and so these, only from `kubeadm init` in this model.
pub fn make_kubeconfigs(machine: &mut Machine) -> StepState {
    if machine.ca().is_some() {
        machine
            .disk
            .insert("/etc/kubernetes/admin.conf".into(), ADMIN_KUBECONFIG.into());
        machine.give_kubelet_credentials();
    }
    StepState::Done
}

pub fn init(world: &mut World, index: usize, path: &str, tick: Tick) -> StepState {
    match tick.count {
        0 => {
            world.begin_cluster(index, tick.rng);
            let machine = &mut world.machines[index];
            make_kubeconfigs(machine);
            write_manifests(machine);
            start_kubelet(machine);
        }
        2 if world.machines[index].member_id().is_none() => world.begin_etcd(index, tick.rng),
        6.. if world.reached_by(&world.machines[index]).is_some()
            || tick.count > PATIENCE_TICKS =>
        {
            return register(world, index, path, tick.now);
        }
        _ => {}
    }
    StepState::Busy
}

/// Each tick does the first phase that is still to be done.
pub fn join(world: &mut World, index: usize, path: &str, tick: Tick) -> StepState {
    let machine = &world.machines[index];
    // kubeadm waits for minutes for a kubelet that does not work.
    if !machine.faults.is_empty() {
        return StepState::Busy;
    }
    let config = read_config(machine, path);
    let discovery = config["discovery"]["file"]["kubeConfigPath"]
        .as_str()
        .unwrap();
    let ca = machine.disk[&discovery.replace("discovery.yaml", "ca.crt")].clone();
    let Some(history) = world.at_endpoint_with(&ca).map(str::to_owned) else {
        if tick.count > PATIENCE_TICKS {
            return StepState::Failed(NO_ANSWER.into());
        }
        return StepState::Busy;
    };
    if tick.count == 0
        && let Err(refusal) = preflight(world, index, &history, &config, tick.now)
    {
        return StepState::Failed(refusal.into());
    }
    let starts_kubelet = !skips(&config, "kubelet-start");
    if starts_kubelet {
        start_kubelet(&mut world.machines[index]);
    }
    let machine = &world.machines[index];
    if machine.ca().is_none() {
        invariants::check_settling(world, &ca);
        world.machines[index].set_ca(&ca);
        StepState::Busy
    } else if starts_kubelet && !machine.has_kubelet_credentials() {
        invariants::check_skew(world, index);
        world.machines[index].give_kubelet_credentials();
        StepState::Busy
    } else if config.get("controlPlane").is_some() {
        join_etcd(world, index, &history, tick)
    } else {
        StepState::Done
    }
}

fn join_etcd(world: &mut World, index: usize, history: &str, tick: Tick) -> StepState {
    let machine = &world.machines[index];
    let members = &world.clusters[history].members;
    let Some(own) = members
        .iter()
        .position(|member| member.address == machine.address)
    else {
        invariants::check_etcd_join(world, history, &machine.name);
        // A member may have died since the planner looked, which no planner can know.
        if !members.iter().all(|member| world.is_alive(history, member)) {
            return StepState::Failed("unhealthy cluster".into());
        }
        let learner = Member::new_learner(machine, tick.rng);
        world.cluster_mut(history).members.push(learner);
        return StepState::Busy;
    };
    let Member { id, learner, .. } = members[own];
    if machine.member_id().is_none() {
        let name = &machine.name;
        assert!(
            learner,
            "invariant 5: {name} joined before its dead predecessor had left"
        );
        world.machines[index].set_member_id(id);
        write_manifests(&mut world.machines[index]);
    } else if learner {
        world.cluster_mut(history).members[own].learner = false;
    } else if tick.count >= SERVER_JOIN_TICKS {
        return StepState::Done;
    }
    StepState::Busy
}

fn skips(config: &Value, phase: &str) -> bool {
    config["skipPhases"]
        .as_array()
        .unwrap()
        .iter()
        .any(|skipped| skipped == phase)
}

/// `Err` is kubeadm's refusal to begin a join.
fn preflight(
    world: &World,
    index: usize,
    history: &str,
    config: &Value,
    now: Time,
) -> Result<(), &'static str> {
    let machine = &world.machines[index];
    let cluster = &world.clusters[history];
    check_credentials(cluster, config, now)?;
    let is_heard = cluster
        .nodes
        .get(&machine.name)
        .is_some_and(|node| node.is_heard);
    if !skips(config, "kubelet-start") && is_heard && !world.no_network_plugin {
        return Err("a Node with this name is Ready already");
    }
    if !skips(config, "preflight") && machine.ca().is_some() {
        return Err("ca.crt exists already");
    }
    Ok(())
}

fn check_credentials(cluster: &Cluster, config: &Value, now: Time) -> Result<(), &'static str> {
    let token = config["discovery"]["tlsBootstrapToken"].as_str().unwrap();
    if cluster.tokens.get(token).is_none_or(|expiry| *expiry < now) {
        return Err("the token is unknown or has expired");
    }
    let Some(server) = config.get("controlPlane") else {
        return Ok(());
    };
    let key = server["certificateKey"].as_str();
    if key.is_none() || key != cluster.certificate_key.as_deref() {
        return Err("the certificate key is wrong");
    }
    Ok(())
}

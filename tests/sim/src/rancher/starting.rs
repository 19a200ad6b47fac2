//! What RKE2 or k3s does between its start and being ready. It goes on from whatever an earlier
//! start has left on the disk: it founds, joins by password, or resumes.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use muster_proto::{Digest, NodeName};

use super::service::{self, StartedBy};
use super::{Rancher, reached_by};
use crate::cluster::{Member, World};
use crate::invariants;
use crate::machine::Role;

/// It is outside the data folder, so it outlives a reset.
const NODE_PASSWORD: &str = "/etc/rancher/node/password";

/// What a cluster asks of those who join it.
#[derive(Clone, Default)]
pub struct Passwords {
    pub(super) of_servers: String,
    of_workers: String,
    /// The first machine to use a name sets its password, and no other can use that name.
    pub of_nodes: BTreeMap<NodeName, String>,
}

pub enum Start {
    /// It has taken a step, or waits for something.
    GoesOn,
    /// RKE2 has stopped the static pods of another release.
    ReplacesPods,
    IsReady,
    Exits,
}

pub fn take_step(
    distro: Rancher,
    world: &mut World,
    index: usize,
    rng: &mut fastrand::Rng,
) -> Start {
    let machine = &world.machines[index];
    match (
        machine.role,
        machine.member_id(),
        machine.service.config.server,
    ) {
        (Role::Server, Some(_), _) => resume_server(distro, world, index, rng),
        (Role::Server, None, Some(server)) => join_server(world, index, server, rng),
        (Role::Server, None, None) => found(distro, world, index, rng),
        (_, _, Some(server)) => join_worker(world, index, server, rng),
        (_, _, None) => Start::Exits,
    }
}

fn found(distro: Rancher, world: &mut World, index: usize, rng: &mut fastrand::Rng) -> Start {
    let machine = &world.machines[index];
    let config = machine.service.config.clone();
    assert!(
        !machine.service.is_enabled,
        "invariant 2: {} founds a cluster with a service that also starts at boot",
        machine.name
    );
    assert!(
        distro == Rancher::Rke2 || config.cluster_init,
        "k3s was founded on SQLite"
    );
    if machine.ca().is_none() {
        let passwords = &mut world.begin_cluster(index, rng).passwords;
        passwords.of_servers = config.token.password;
        passwords.of_workers = config.agent_token;
    } else {
        world.begin_etcd(index, rng);
    }
    Start::GoesOn
}

/// Whether a cluster answers at this address, and it and the machine accept each other. The
/// machine then has that cluster's CA, and knows its servers.
fn log_in(world: &mut World, index: usize, server: SocketAddr) -> bool {
    let servers = world.behind(server.ip());
    let mut supervisors = servers
        .into_iter()
        .filter(|server| server.service.is_running());
    let Some(history) = supervisors.find_map(|server| world.served_by(server)) else {
        return false;
    };
    let machine = &world.machines[index];
    let token = &machine.service.config.token;
    assert!(
        token.ca_hash.is_some(),
        "{} would trust any server",
        machine.name
    );
    let ca = &world.clusters[history].ca;
    let passwords = &world.clusters[history].passwords;
    let password = if machine.role == Role::Server {
        &passwords.of_servers
    } else {
        &passwords.of_workers
    };
    if token.ca_hash != Some(Digest::of(ca)) || token.password != *password {
        return false;
    }
    if machine.ca().is_some_and(|own| own != ca) {
        return false;
    }
    let history = history.to_owned();
    if machine.ca().is_none() {
        let ca = ca.clone();
        invariants::check_settling(world, &ca);
        world.machines[index].set_ca(&ca);
    }
    world.machines[index].service.known_cluster = Some(history);
    true
}

fn join_worker(
    world: &mut World,
    index: usize,
    server: SocketAddr,
    rng: &mut fastrand::Rng,
) -> Start {
    // A worker never exits. It asks again until it is let in.
    if world.machines[index].has_kubelet_credentials() || log_in(world, index, server) {
        return start_kubelet(world, index, rng);
    }
    Start::GoesOn
}

fn join_server(
    world: &mut World,
    index: usize,
    server: SocketAddr,
    rng: &mut fastrand::Rng,
) -> Start {
    let had_ca = world.machines[index].ca().is_some();
    if !log_in(world, index, server) {
        return Start::Exits;
    }
    if !had_ca {
        return Start::GoesOn;
    }
    let machine = &world.machines[index];
    let history = machine.service.known_cluster.clone().unwrap();
    let members = &world.clusters[&history].members;
    let own = members
        .iter()
        .find(|member| member.address == machine.address);
    if let Some(&Member {
        id, learner: true, ..
    }) = own
    {
        world.machines[index].set_member_id(id);
        return Start::GoesOn;
    }
    // The planner answers only for the moment at which muster starts the service.
    if machine.service.started_by == StartedBy::Muster {
        invariants::check_etcd_join(world, &history, &machine.name);
    }
    if own.is_some() {
        return Start::Exits;
    }
    // etcd takes one learner at a time, and only while all its members are healthy.
    if members
        .iter()
        .all(|member| !member.learner && world.is_alive(&history, member))
    {
        let learner = Member::new_learner(machine, rng);
        world.cluster_mut(&history).members.push(learner);
    } else {
        world.machines[index].service.started_by = StartedBy::Systemd;
    }
    Start::GoesOn
}

fn resume_server(
    distro: Rancher,
    world: &mut World,
    index: usize,
    rng: &mut fastrand::Rng,
) -> Start {
    let machine = &world.machines[index];
    let Some(&Member { id, learner, .. }) = world.member_of(machine) else {
        // k3s throws the data of a removed member away, and joins again at its next start.
        if distro == Rancher::K3s {
            let machine = &mut world.machines[index];
            machine.disk.remove(&machine.layout.etcd);
        }
        return Start::Exits;
    };
    let service = &machine.service;
    if !service.runs_control_plane {
        let service = &mut world.machines[index].service;
        service.runs_control_plane = true;
        service.is_interrupted = false;
        service
            .api_version
            .clone_from(&service.config.kubelet.version);
        return Start::GoesOn;
    }
    if service.api_version != service.config.kubelet.version {
        service::stop_control_plane(world, index);
        return Start::ReplacesPods;
    }
    if !learner {
        return start_kubelet(world, index, rng);
    }
    let history = world.history_of(machine).unwrap().to_owned();
    if world.has_quorum(&history) {
        for member in world
            .cluster_mut(&history)
            .members
            .iter_mut()
            .filter(|it| it.id == id)
        {
            member.learner = false;
        }
    }
    Start::GoesOn
}

fn start_kubelet(world: &mut World, index: usize, rng: &mut fastrand::Rng) -> Start {
    let Some(history) = reached_by(world, &world.machines[index]).map(str::to_owned) else {
        return Start::GoesOn;
    };
    let machine = &mut world.machines[index];
    let new_password = || rng.u64(..).to_string();
    let own = machine
        .disk
        .entry(NODE_PASSWORD.into())
        .or_insert_with(new_password)
        .clone();
    let known = &mut world.clusters.get_mut(&history).unwrap().passwords.of_nodes;
    if *known
        .entry(machine.name.clone())
        .or_insert_with(|| own.clone())
        != own
    {
        return Start::GoesOn;
    }
    machine.give_kubelet_credentials();
    machine.kubelet = machine.service.config.kubelet.clone();
    world.issue_for_kubelet(index);
    invariants::check_skew(world, index);
    Start::IsReady
}

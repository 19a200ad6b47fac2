//! What is really so: the machines, the load balancer, and the etcd of every cluster that was ever
//! begun.

use std::collections::BTreeMap;
use std::net::IpAddr;

use muster_core::model::Time;
use muster_core::render::haproxy::{self, Backends};
use muster_core::spec::DistroName;
use muster_proto::{Digest, NodeName};

use crate::certificates::Issuer;
use crate::distro::{self, DistroModel};
use crate::etcd::Data;
use crate::invariants;
use crate::kubernetes::KubeNode;
use crate::machine::{Machine, Role};
use crate::rancher::Passwords;
use crate::work::StepState;

/// What becomes of a write while etcd has its quorum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writes {
    Succeed,
    /// etcd has raised its NOSPACE alarm.
    LackSpace,
    /// They fail, and etcd has no complaint.
    Fail,
    /// A webhook that guards Leases is away for as long as a Node is cordoned.
    NeedWebhook,
}

pub struct World {
    pub(crate) distro: &'static dyn DistroModel,
    /// No step of a task dawdles, so a history does not depend on how many steps a task has.
    pub is_steady: bool,
    /// A task takes at most one step in a tick, so a scenario sees it between any two.
    pub takes_single_steps: bool,
    pub writes: Writes,
    /// When some cluster last could have taken a write.
    pub(crate) last_writable: Time,
    /// A server has lost its power so lately that no planner can know of it.
    pub(crate) has_unseen_outage: bool,
    pub issuer: Issuer,
    pub machines: Vec<Machine>,
    /// Each history of etcd, by its id. A founding's has the CA's certificate as its id.
    pub clusters: BTreeMap<String, Cluster>,
    /// What each snapshot that was ever saved holds.
    pub(crate) saved: Vec<Cluster>,
    /// The highest epoch that any store has had.
    pub(crate) latest_epoch: u64,
    /// The config that a load balancer's HAProxy was last reloaded with.
    pub backends: Backends,
    /// Without a network plugin no Node is ever Ready.
    pub no_network_plugin: bool,
    /// They keep a deleted Node in place.
    pub finalizers: bool,
    /// The node whose pods a disruption budget protects.
    pub budget_on: Option<NodeName>,
    /// The members whose kubelets muster has restarted, in order.
    pub restarted: Vec<NodeName>,
    /// The nodes that an operator has removed or reset. An operator's word is evidence.
    pub removed: Vec<NodeName>,
    /// Whether the present store has granted a founding.
    pub(crate) granted: bool,
    /// The cluster that was joined, or that a disk was told is the one.
    pub(crate) settled: Option<String>,
}

#[derive(Clone, Default)]
pub struct Cluster {
    pub(crate) ca: String,
    /// That of the restore or recovery which began it, or 0.
    pub(crate) epoch: u64,
    pub(crate) data: Data,
    /// How far each member has come, by its id. One that has been removed keeps its entry.
    pub(crate) applied: BTreeMap<u64, Data>,
    /// When it last had a quorum.
    pub(crate) last_served: Option<Time>,
    pub members: Vec<Member>,
    pub nodes: BTreeMap<NodeName, KubeNode>,
    /// kubeadm's bootstrap tokens, with their expiry.
    pub(crate) tokens: BTreeMap<String, Time>,
    /// The key with which kubeadm last uploaded the cluster's certificates.
    pub(crate) certificate_key: Option<String>,
    /// Those of RKE2 or k3s.
    pub(crate) passwords: Passwords,
}

/// A member of etcd.
#[derive(Clone)]
pub struct Member {
    pub id: u64,
    pub name: NodeName,
    pub address: IpAddr,
    pub learner: bool,
}

impl Member {
    pub(crate) fn new_learner(machine: &Machine, rng: &mut fastrand::Rng) -> Self {
        let name = machine.name.clone();
        Self {
            id: rng.u64(..),
            name,
            address: machine.address,
            learner: true,
        }
    }

    pub(crate) fn peer_url(&self) -> String {
        format!("https://{}:2380", self.address)
    }
}

impl World {
    pub(crate) fn new(distro: DistroName) -> Self {
        Self {
            distro: distro::model_of(distro),
            is_steady: false,
            takes_single_steps: false,
            writes: Writes::Succeed,
            last_writable: Time::default(),
            has_unseen_outage: false,
            issuer: Issuer::default(),
            machines: Vec::new(),
            clusters: BTreeMap::new(),
            saved: Vec::new(),
            latest_epoch: 0,
            backends: Backends::default(),
            no_network_plugin: false,
            finalizers: false,
            budget_on: None,
            restarted: Vec::new(),
            removed: Vec::new(),
            granted: false,
            settled: None,
        }
    }

    /// Adds a blank machine that is off.
    pub fn add(&mut self, name: &str, pool: &str) -> &mut Machine {
        let address = IpAddr::from([10, 0, 0, 1 + u8::try_from(self.machines.len()).unwrap()]);
        let pool = pool.parse().unwrap();
        let layout = self.distro.layout(Role::of(&pool));
        let key = Digest::of(address.to_string());
        self.machines.push_mut(Machine::new(
            name.parse().unwrap(),
            pool,
            layout,
            address,
            key,
        ))
    }

    pub(crate) fn store_was_lost(&mut self) {
        self.granted = false;
    }

    pub(crate) fn cluster_mut(&mut self, history: &str) -> &mut Cluster {
        self.clusters.get_mut(history).unwrap()
    }

    /// Gives a founder a new CA, unless it has one from an earlier try.
    pub(crate) fn begin_cluster(&mut self, index: usize, rng: &mut fastrand::Rng) -> &mut Cluster {
        let machine = &mut self.machines[index];
        if machine.ca().is_none() {
            let body = rng.u64(..);
            machine.set_ca(&format!(
                "-----BEGIN CERTIFICATE-----\n{body:016x}\n-----END CERTIFICATE-----\n"
            ));
        }
        let ca = machine.ca().unwrap().to_owned();
        self.clusters.entry(ca.clone()).or_insert_with(|| Cluster {
            ca,
            ..Cluster::default()
        })
    }

    /// Makes a founder the only member of its cluster's etcd.
    pub(crate) fn begin_etcd(&mut self, index: usize, rng: &mut fastrand::Rng) {
        let machine = &mut self.machines[index];
        let member = Member {
            learner: false,
            ..Member::new_learner(machine, rng)
        };
        machine.set_member_id(member.id);
        self.clusters
            .get_mut(machine.ca().unwrap())
            .unwrap()
            .members = vec![member];
    }

    /// The member whose data this machine has, unless that has been removed from etcd.
    pub(crate) fn member_of(&self, machine: &Machine) -> Option<&Member> {
        let id = machine.member_id()?;
        self.clusters[self.history_of(machine)?]
            .members
            .iter()
            .find(|member| member.id == id)
    }

    pub(crate) fn runs_control_plane(&self, machine: &Machine) -> bool {
        machine.on
            && machine.role == Role::Server
            && self.distro.runs_control_plane(machine)
            && self.uses_valid_leaves(machine)
    }

    /// Whether etcd runs on the machine that holds this member's data.
    pub(crate) fn is_alive(&self, history: &str, member: &Member) -> bool {
        self.machines.iter().any(|machine| {
            machine.address == member.address
                && self.runs_control_plane(machine)
                && machine.ca() == Some(&self.clusters[history].ca)
                && machine.member_id() == Some(member.id)
        })
    }

    pub(crate) fn has_quorum(&self, history: &str) -> bool {
        let members = &self.clusters[history].members;
        let voters = || members.iter().filter(|member| !member.learner);
        voters()
            .filter(|member| self.is_alive(history, member))
            .count()
            > voters().count() / 2
    }

    /// The id of the cluster whose API this machine serves.
    pub(crate) fn served_by(&self, machine: &Machine) -> Option<&str> {
        if !self.runs_control_plane(machine) || self.member_of(machine)?.learner {
            return None;
        }
        self.history_of(machine)
            .filter(|history| self.has_quorum(history))
    }

    /// The machines that are on and get the traffic to an address, directly or through the load
    /// balancer.
    pub(crate) fn behind(&self, address: IpAddr) -> Vec<&Machine> {
        let at = |address: IpAddr| {
            self.machines.iter().find(|it| {
                it.on && (it.address == address || it.floating_address() == Some(address))
            })
        };
        match at(address) {
            Some(machine) if machine.role == Role::LoadBalancer => {
                self.backends.values().copied().filter_map(at).collect()
            }
            other => Vec::from_iter(other),
        }
    }

    /// The cluster that answers at an address.
    pub(crate) fn answering_at(&self, address: IpAddr) -> Option<&str> {
        self.behind(address)
            .into_iter()
            .filter(|machine| !machine.restarts_api)
            .find_map(|machine| self.served_by(machine))
    }

    /// The cluster that answers at the floating address, else at the load balancer, or else at the only server.
    pub(crate) fn at_endpoint(&self) -> Option<&str> {
        let holder = self
            .machines
            .iter()
            .find(|it| it.floating_address().is_some());
        if let Some(holder) = holder {
            return self.answering_through(holder);
        }
        let balancer = self
            .machines
            .iter()
            .find(|machine| machine.role == Role::LoadBalancer);
        self.answering_at(balancer.unwrap_or(&self.machines[0]).address)
    }

    /// Whether the load balancer may send a call to a server that cannot answer it.
    pub fn may_fail_a_call(&self) -> bool {
        let fails = |address: &IpAddr| self.answering_at(*address).is_none();
        self.backends.is_empty() || self.backends.values().any(fails)
    }

    /// The cluster that answers at the endpoint, if it has this CA. It can be of any epoch.
    pub(crate) fn at_endpoint_with(&self, certificate: &str) -> Option<&str> {
        self.at_endpoint()
            .filter(|history| self.clusters[*history].ca == certificate)
    }

    /// The cluster that answers at the endpoint, if this machine trusts it.
    pub(crate) fn reached_by(&self, machine: &Machine) -> Option<&str> {
        self.at_endpoint_with(machine.ca()?)
    }

    /// Like `reached_by`, for kubeadm's kubelet, which may go through the machine's own balancer.
    pub(crate) fn reached_by_kubelet_of(&self, machine: &Machine) -> Option<&str> {
        if !machine.kubelet_uses_own_balancer {
            return self.reached_by(machine);
        }
        self.answering_through(machine)
            .filter(|history| Some(self.clusters[*history].ca.as_str()) == machine.ca())
    }

    pub(crate) fn reload_haproxy(&mut self, index: usize) {
        let backends = haproxy::backends_in(&self.machines[index].disk["/etc/haproxy/haproxy.cfg"]);
        let is_balancer = self.machines[index].role == Role::LoadBalancer;
        let old = if is_balancer {
            &self.backends
        } else {
            &self.machines[index].backends
        };
        invariants::check_backends(self, old, &backends);
        invariants::one_history::check_backends(self, &backends);
        self.machines[index].reloads += 1;
        self.machines[index].backends = backends.clone();
        if is_balancer {
            self.backends = backends;
        }
    }

    /// A request to the etcd of this machine.
    pub(crate) fn remove_member_through(&mut self, index: usize, id: u64) -> StepState {
        let Some(history) = self.served_by(&self.machines[index]).map(str::to_owned) else {
            return StepState::Failed("no quorum".into());
        };
        if self.clusters[&history]
            .members
            .iter()
            .all(|member| member.id != id)
        {
            return StepState::Failed("no such member".into());
        }
        self.remove_member(&history, id);
        StepState::Done
    }

    /// It does nothing for a member that has gone already.
    pub(crate) fn remove_member(&mut self, history: &str, id: u64) {
        if let Some(leaving) = self.clusters[history]
            .members
            .iter()
            .find(|member| member.id == id)
        {
            invariants::check_member_removal(self, history, leaving);
        }
        self.cluster_mut(history)
            .members
            .retain(|member| member.id != id);
    }

    /// Every machine that is on is in the one cluster, whose etcd has exactly those servers as voters.
    /// A server that has been stopped as superseded is in none.
    pub fn is_whole(&self) -> bool {
        let Some(history) = self.at_endpoint() else {
            return false;
        };
        let nodes = || {
            self.machines.iter().filter(|it| {
                it.on && it.role != Role::LoadBalancer && !it.is_marked_as_superseded()
            })
        };
        let cluster = &self.clusters[history];
        let members = &cluster.members;
        let has_joined = |machine: &Machine| {
            machine.ca() == Some(&cluster.ca)
                && machine.is_marked_as_member()
                && machine.epoch_of_stage() == cluster.epoch
        };
        nodes().all(has_joined)
            && members.len()
                == nodes()
                    .filter(|machine| machine.role == Role::Server)
                    .count()
            && members
                .iter()
                .all(|member| !member.learner && self.is_alive(history, member))
    }
}

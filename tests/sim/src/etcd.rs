//! What etcd holds, its snapshots, and the histories that restores and recoveries begin.
//!
//! A restore keeps the CA, and makes a new etcd. So several [`Cluster`]s can have one CA and take
//! writes side by side, which is the split that muster must prevent.

use muster_core::model::Time;

use crate::cluster::{Cluster, Member, World};
use crate::invariants::one_history;
use crate::machine::Machine;
use crate::work::StepState;

/// How long it takes to save a snapshot, or to make etcd's data from one.
pub const COPY_TICKS: u32 = 3;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Data {
    /// It rises with each tick in which there is a quorum, as Kubernetes renews its Leases.
    pub revision: u64,
    /// What scenarios have written, in order.
    pub values: Vec<String>,
}

impl World {
    /// The id of the cluster whose etcd data this machine has, even if its member was removed.
    pub(crate) fn history_of(&self, machine: &Machine) -> Option<&str> {
        let id = machine.member_id()?;
        let has_had_member = |cluster: &Cluster| {
            cluster.applied.contains_key(&id) || cluster.members.iter().any(|it| it.id == id)
        };
        let (history, _) = self.clusters.iter().find(|(_, it)| has_had_member(it))?;
        Some(history)
    }

    /// The epoch of the etcd data that this machine has.
    pub(crate) fn epoch_of(&self, machine: &Machine) -> Option<u64> {
        Some(self.clusters[self.history_of(machine)?].epoch)
    }

    /// Whether an operator has had this machine's etcd data replaced.
    pub(crate) fn is_superseded(&self, machine: &Machine) -> bool {
        self.epoch_of(machine)
            .is_some_and(|epoch| epoch < self.latest_epoch)
    }

    /// Each cluster that has a quorum takes a write, and its live members apply all that they lack.
    pub(crate) fn replicate(&mut self, now: Time) {
        let serving = Vec::from_iter(
            self.clusters
                .keys()
                .filter(|id| self.has_quorum(id))
                .cloned(),
        );
        for id in serving {
            one_history::check_serving(self, &id);
            let members = self.clusters[&id].members.iter();
            let alive = Vec::from_iter(members.filter(|it| self.is_alive(&id, it)).map(|it| it.id));
            let cluster = self.cluster_mut(&id);
            cluster.last_served = Some(now);
            cluster.data.revision += 1;
            for member in alive {
                cluster.applied.insert(member, cluster.data.clone());
            }
        }
    }

    /// A client writes through the endpoint. The members apply that in the next tick.
    pub fn write(&mut self, value: &str) {
        let id = self.at_endpoint().expect("no API answers").to_owned();
        self.cluster_mut(&id).data.values.push(value.to_owned());
    }

    /// What a client reads through the endpoint.
    pub fn read(&self) -> &Data {
        &self.clusters[self.at_endpoint().expect("no API answers")].data
    }

    /// How many clusters take writes now, wherever their clients are.
    pub fn serving_histories(&self) -> usize {
        let ids = self.clusters.keys();
        ids.filter(|id| self.has_quorum(id)).count()
    }

    /// What this machine's member has applied.
    pub(crate) fn applied_by(&self, machine: &Machine) -> Option<&Data> {
        let cluster = &self.clusters[self.history_of(machine)?];
        cluster.applied.get(&machine.member_id()?)
    }

    /// A copy of the cluster as a file has it. The file is a snapshot, or etcd's own database.
    pub(crate) fn read_database(&self, index: usize, path: &str) -> Option<Cluster> {
        let machine = &self.machines[index];
        if path.starts_with(&machine.layout.etcd) {
            return Some(Cluster {
                data: self.applied_by(machine)?.clone(),
                ..self.clusters[self.history_of(machine)?].clone()
            });
        }
        self.saved_in(machine.disk.get(path)?).cloned()
    }

    /// What a snapshot with this content holds.
    pub(crate) fn saved_in(&self, content: &str) -> Option<&Cluster> {
        let position: usize = content.strip_prefix("snapshot ")?.parse().ok()?;
        self.saved.get(position)
    }

    pub(crate) fn write_snapshot(&mut self, index: usize, path: &str, copy: Cluster) {
        let content = format!("snapshot {}", self.saved.len());
        self.saved.push(copy);
        self.machines[index].disk.insert(path.to_owned(), content);
    }

    /// A running member gives its own data, with or without a quorum.
    pub(crate) fn save_etcd(&mut self, index: usize, path: &str, ticks: u32) -> StepState {
        let machine = &self.machines[index];
        if !self.runs_control_plane(machine) {
            return StepState::Failed("etcd does not run".into());
        }
        if ticks < COPY_TICKS {
            return StepState::Busy;
        }
        let Some(copy) = self.read_database(index, &machine.layout.etcd) else {
            return StepState::Failed("etcd has no data".into());
        };
        self.write_snapshot(index, path, copy);
        StepState::Done
    }

    /// Makes this machine the one member of a new etcd with the data of `copy`.
    pub(crate) fn begin_history(&mut self, index: usize, copy: Cluster, rng: &mut fastrand::Rng) {
        let machine = &mut self.machines[index];
        assert_eq!(
            machine.ca(),
            Some(copy.ca.as_str()),
            "{} restores etcd without the keys of its cluster",
            machine.name
        );
        let member = Member {
            learner: false,
            ..Member::new_learner(machine, rng)
        };
        machine.set_member_id(member.id);
        let id = format!("restored as {:x}", member.id);
        let cluster = Cluster {
            epoch: machine.epoch_of_stage(),
            applied: [(member.id, copy.data.clone())].into(),
            members: vec![member],
            last_served: None,
            ..copy
        };
        self.clusters.insert(id, cluster);
    }
}

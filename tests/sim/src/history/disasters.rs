//! The loss of a quorum or of all servers, and an operator who brings the cluster back.

use muster_core::model::RestorationStage;
use muster_core::planner::RestoreSource;
use muster_proto::NodeName;

use super::History;
use crate::machine::Role;

/// An operator notices a disaster within this many ticks.
const LONGEST_REACTION: u32 = 120;
/// An operator runs the command again after finding the cluster down at this many visits.
const VISITS_BEFORE_REPEAT: u32 = 6;

#[derive(Default)]
pub struct Disasters {
    has_struck: bool,
    /// The last command was declined, or has since lost its store or a machine. Only then may the
    /// cluster need another.
    may_need_repeat: bool,
    visits_without_cluster: u32,
}

impl Disasters {
    pub fn note_loss(&mut self) {
        self.may_need_repeat |= self.has_struck;
    }
}

impl History {
    fn servers(&self) -> Vec<usize> {
        let machines = self.sim.world.machines.iter().enumerate();
        let servers = machines.filter(|(_, machine)| machine.role == Role::Server);
        servers.map(|(index, _)| index).collect()
    }

    pub(super) fn save_snapshot(&mut self) {
        if let Err(declined) = self.sim.request_snapshot() {
            self.note(&format!("  declined: {declined}"));
        }
    }

    /// From any snapshot, whether or not the cluster works.
    pub(super) fn restore_cluster(&mut self) {
        let snapshot = self.sim.rng.choice(&self.sim.archive.snapshots).unwrap();
        self.bring_back(&RestoreSource::Snapshot(Box::new(snapshot.clone())));
    }

    /// Blank machines take their names. Half of the time the coordinator is lost with them.
    pub(super) fn destroy_servers(&mut self) {
        for index in self.servers() {
            self.rebuild(index);
        }
        if self.sim.rng.bool() {
            self.note("  and the store");
            self.sim.lose_store_before_restore();
        }
        self.pause(LONGEST_REACTION);
        self.restore_cluster();
    }

    /// The other servers keep their disks, and may come back at any time.
    pub(super) fn lose_quorum(&mut self, survivor: usize) {
        for index in self.servers() {
            if index != survivor {
                self.sim.world.machines[index].cut_power();
                self.note_outage(index);
            }
        }
        self.pause(LONGEST_REACTION);
        let name = self.sim.world.machines[survivor].name.clone();
        let has_database = self.sim.world.machines[survivor].member_id().is_some();
        self.bring_back(&RestoreSource::Survivor(name));
        // A server whose restore was cut short may have nothing to recover.
        self.disasters.may_need_repeat |= !has_database;
    }

    fn bring_back(&mut self, source: &RestoreSource) {
        while self.sim.awaits_servers() {
            self.step();
        }
        self.disasters.has_struck = true;
        match self.sim.bring_back(source) {
            Ok(_) => {
                self.disasters.may_need_repeat = false;
                self.note(&format!("  in epoch {}", self.sim.store.cluster.epoch));
            }
            Err(declined) => {
                self.disasters.may_need_repeat = true;
                self.note(&format!("  declined: {declined}"));
            }
        }
    }

    /// What an operator does at each visit, once the faults have stopped.
    pub(super) fn follow_up_disaster(&mut self) {
        if !self.disasters.has_struck {
            return;
        }
        let mut nodes = self.sim.status().nodes.into_iter();
        let is_asked_to_repeat = nodes.any(|node| node.reason.contains("run that command again"));
        if self.sim.world.at_endpoint().is_some() && !is_asked_to_repeat {
            self.disasters.visits_without_cluster = 0;
            self.reset_superseded_servers();
            return;
        }
        self.disasters.visits_without_cluster += 1;
        if (self.disasters.may_need_repeat || self.has_lost_first_member())
            && self.disasters.visits_without_cluster >= VISITS_BEFORE_REPEAT
        {
            self.note("the operator restores the cluster again");
            self.restore_cluster();
        }
    }

    /// A machine that was destroyed just before the command still seemed connected, and was chosen.
    fn has_lost_first_member(&self) -> bool {
        let restoration = self.sim.store.cluster.restoration.as_ref();
        let Some(RestorationStage::On(name)) = restoration.map(|it| &it.stage) else {
            return false;
        };
        let key = self.sim.store.nodes.get(name).map(|record| record.key);
        let mut machines = self.sim.world.machines.iter();
        machines.all(|machine| Some(machine.key) != key)
    }

    /// They then join as blank servers do, though some need an approval.
    fn reset_superseded_servers(&mut self) {
        for node in self.sim.status().nodes {
            let name: NodeName = node.name.parse().unwrap();
            let mut rng = self.sim.rng.fork();
            let mut random = |bytes: &mut [u8]| rng.fill(bytes);
            let answer = match node.cause.as_str() {
                "superseded" => self
                    .sim
                    .operate(|planner, _, now| planner.reset(&name, false, now, &mut random)),
                "admission" => self
                    .sim
                    .operate(|planner, _, now| planner.approve(&name, None, now)),
                _ => continue,
            };
            self.note(&format!(
                "  {}",
                answer.unwrap_or_else(|declined| declined.to_string())
            ));
        }
    }

    /// No other history takes writes, and the present one has a snapshot.
    pub(super) fn has_survived(&self) -> bool {
        let epoch = self.sim.store.cluster.epoch;
        let mut snapshots = self.sim.archive.snapshots.iter();
        self.sim.world.serving_histories() == 1 && snapshots.any(|it| it.epoch == epoch)
    }
}

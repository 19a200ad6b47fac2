//! The part of a history in which the operator rotates the CA.

use muster::secrets::Stage;
use muster_proto::capability;

use super::History;
use crate::fault::Fault;

impl History {
    /// A new machine comes from an image of any age, with any user-data that is still valid.
    pub(super) fn draw_image(&mut self, index: usize) {
        if self.sim.keys.is_none() {
            return;
        }
        let is_old = self.sim.rng.u8(..4) == 0;
        self.sim.world.machines[index].lacks = is_old.then_some(capability::TRUST);
        let stage = self.sim.rng.choice([Stage::TrustBoth, Stage::UseNew]);
        self.sim.give_user_data(index, stage.unwrap());
    }

    /// The operator goes on whoever is named.
    pub(super) fn rotate(&mut self, fault: Fault) {
        let named = if fault == Fault::AdvanceRotation {
            self.sim.advance_rotation()
        } else {
            self.sim.reverse_rotation()
        };
        let stage = self.sim.keys.as_ref().unwrap().secrets.rotation();
        self.note(&format!("  to {stage:?}, naming {named:?}"));
    }

    pub(super) fn replace_agent(&mut self, index: usize) {
        let machine = &mut self.sim.world.machines[index];
        machine.lacks = None;
        machine.crash_agent();
    }

    pub(super) fn let_back_in(&mut self, index: usize) {
        if self.sim.is_locked_out(&self.sim.world.machines[index]) {
            self.sim.give_user_data(index, Stage::UseNew);
        }
    }

    /// After a lost store, a node that came back with a dropped token needs this before it joins.
    pub(super) fn approve_as_advised(&mut self) {
        let is_approval = |command: &String| command.starts_with("muster node approve");
        if self.sim.keys.is_some() && self.sim.advice().iter().any(is_approval) {
            self.inject(Fault::FollowAdvice);
        }
    }

    /// A blank machine needs a valid token too, if the store has been lost.
    pub(super) fn renew_all_user_data(&mut self) {
        if self.sim.keys.is_some() {
            for index in 0..self.sim.world.machines.len() {
                self.sim.give_user_data(index, Stage::UseNew);
            }
        }
    }
}

//! The stored operations that disrupt running nodes: the rollout, renewals, removals, resets, and
//! the reboots, restarts and drains that operators ask for.
//!
//! An operation takes each of its nodes through a [`RolloutStep`], which `steps` advances. It asks
//! `disruption` before a step begins and before each stage that costs the cluster something. The
//! rollout spans all nodes that have an operator's consent. A removal or a reset has one node.

pub(super) mod consent;
pub(crate) mod removal;
pub(crate) mod renewal;
pub(crate) mod requests;
pub(crate) mod rollout;
pub(super) mod steps;
pub(super) mod unreachable;
pub(crate) mod versions;

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::{NodeName, PoolName};

use super::disruption::budget::DownNodes;
use crate::model::{Operation, Purpose, Reason, Request, RolloutStage, RolloutStep, Time};

#[derive(Clone, Default)]
pub(crate) struct Operations {
    /// The steps that are under way. A node is in one operation at a time.
    steps: BTreeMap<NodeName, RolloutStep>,
    /// Since when each node that has been restarted is healthy.
    healthy_since: BTreeMap<NodeName, Time>,
    rollout: Rollout,
    /// What operators have asked for, until its step begins.
    requests: BTreeMap<NodeName, Request>,
    /// Why no further worker of a pool may begin what was asked of it, as last decided.
    request_waits: BTreeMap<PoolName, Reason>,
    maintenance: BTreeSet<NodeName>,
    /// The nodes whose step, consent, request or maintenance has changed. All are part of a node's record.
    changed: BTreeSet<NodeName>,
}

#[derive(Clone, Default)]
struct Rollout {
    /// The nodes for which an operator has agreed to what their held changes take. Only this is
    /// stored; the rest follows from it and from the nodes' reports.
    consented: BTreeSet<NodeName>,
    /// The nodes that may be waiting for their step.
    queue: BTreeSet<NodeName>,
    /// Why no further worker of a pool may begin its step, as last decided.
    pool_waits: BTreeMap<PoolName, Reason>,
    /// The nodes that were down outside a step when that was decided.
    down: DownNodes,
    /// Set when another step may have become possible.
    is_woken: bool,
}

impl Operations {
    pub fn load_node(&mut self, name: &NodeName, step: Option<RolloutStep>, has_consent: bool) {
        if let Some(step) = step {
            self.steps.insert(name.clone(), step);
        }
        if has_consent {
            self.rollout.consented.insert(name.clone());
        }
    }

    pub fn load_requests(
        &mut self,
        name: &NodeName,
        request: Option<Request>,
        in_maintenance: bool,
    ) {
        if let Some(request) = request {
            self.requests.insert(name.clone(), request);
        }
        if in_maintenance {
            self.maintenance.insert(name.clone());
        }
    }

    pub fn request_of(&self, name: &NodeName) -> Option<Request> {
        self.requests.get(name).copied()
    }

    pub fn is_in_maintenance(&self, name: &NodeName) -> bool {
        self.maintenance.contains(name)
    }

    /// Whether a drain for maintenance is asked for or under way. A node that was away when its
    /// maintenance began still has that before it.
    pub fn awaits_drain(&self, name: &NodeName) -> bool {
        let for_drain = Purpose::Requested(Operation::Drain);
        self.request_of(name)
            .is_some_and(|it| it.operation == Operation::Drain)
            || self
                .step_of(name)
                .is_some_and(|step| step.purpose == for_drain)
    }

    pub fn is_drained_for_maintenance(&self, name: &NodeName) -> bool {
        self.is_in_maintenance(name) && !self.awaits_drain(name)
    }

    /// Whether the node is in a step or in maintenance, so that the cluster must not count on it.
    pub fn is_out_of_service(&self, name: &NodeName) -> bool {
        self.has_step(name) || self.is_in_maintenance(name)
    }

    pub fn set_request(&mut self, name: NodeName, request: Option<Request>) {
        match request {
            Some(request) => self.requests.insert(name.clone(), request),
            None => self.requests.remove(&name),
        };
        self.changed.insert(name);
        self.wake();
    }

    pub fn begin_maintenance(&mut self, name: NodeName) {
        self.maintenance.insert(name.clone());
        self.changed.insert(name);
    }

    pub fn end_maintenance(&mut self, name: NodeName) {
        self.maintenance.remove(&name);
        self.changed.insert(name);
        self.wake();
    }

    pub fn step_of(&self, name: &NodeName) -> Option<&RolloutStep> {
        self.steps.get(name)
    }

    pub fn stage_of(&self, name: &NodeName) -> Option<&RolloutStage> {
        self.step_of(name).map(|step| &step.stage)
    }

    pub fn has_step(&self, name: &NodeName) -> bool {
        self.steps.contains_key(name)
    }

    /// Whether the node has been given its changes or restarted, and has not yet shown that it works.
    pub fn is_changing(&self, name: &NodeName) -> bool {
        matches!(
            self.stage_of(name),
            Some(RolloutStage::Released | RolloutStage::Restarting | RolloutStage::Settling)
        )
    }

    pub fn nodes_in_steps(&self) -> impl Iterator<Item = &NodeName> {
        self.steps.keys()
    }

    pub fn has_consent(&self, name: &NodeName) -> bool {
        self.rollout.consented.contains(name)
    }

    pub fn pool_wait(&self, pool: &PoolName) -> Option<&Reason> {
        self.rollout.pool_waits.get(pool)
    }

    pub fn down_in(&self, pool: &PoolName) -> &[NodeName] {
        self.rollout.down.get(pool).map_or(&[], Vec::as_slice)
    }

    pub fn set_step(&mut self, name: &NodeName, step: Option<RolloutStep>) {
        if self.step_of(name) != step.as_ref() {
            self.changed.insert(name.clone());
        }
        match step {
            Some(step) => self.steps.insert(name.clone(), step),
            None => self.steps.remove(name),
        };
        self.healthy_since.remove(name);
        self.wake();
    }

    pub fn set_healthy_since(&mut self, name: NodeName, since: Option<Time>) {
        match since {
            Some(since) => self.healthy_since.insert(name, since),
            None => self.healthy_since.remove(&name),
        };
    }

    pub fn give_consent(&mut self, name: NodeName) {
        if self.rollout.consented.insert(name.clone()) {
            self.changed.insert(name);
        }
    }

    pub fn withdraw_consent(&mut self, name: NodeName) {
        if self.rollout.consented.remove(&name) {
            self.changed.insert(name);
        }
    }

    pub fn enqueue(&mut self, name: NodeName) {
        self.rollout.is_woken |= self.rollout.queue.insert(name);
    }

    pub fn dequeue(&mut self, name: &NodeName) {
        self.rollout.is_woken |= self.rollout.queue.remove(name);
    }

    pub fn wake(&mut self) {
        self.rollout.is_woken = true;
    }

    /// A later machine of this name must not inherit the node's consent, request or maintenance.
    pub fn forget_node(&mut self, name: &NodeName) {
        self.rollout.consented.remove(name);
        self.rollout.queue.remove(name);
        self.requests.remove(name);
        self.maintenance.remove(name);
    }

    pub fn take_changed(&mut self) -> BTreeSet<NodeName> {
        std::mem::take(&mut self.changed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consent_is_saved_once_and_does_not_pass_to_a_successor() {
        let name: NodeName = "worker".parse().unwrap();
        let mut operations = Operations::default();
        operations.give_consent(name.clone());
        assert_eq!(operations.take_changed().len(), 1);
        operations.give_consent(name.clone());
        assert!(operations.take_changed().is_empty());
        operations.forget_node(&name);
        assert!(!operations.has_consent(&name));
    }

    #[test]
    fn a_node_that_is_restarted_again_must_settle_again() {
        let name: NodeName = "worker".parse().unwrap();
        let step = |stage| {
            Some(RolloutStep {
                purpose: Purpose::Change,
                stage,
                since: Time(0),
            })
        };
        let mut operations = Operations::default();
        operations.load_node(&name, step(RolloutStage::Settling), true);
        operations.set_healthy_since(name.clone(), Some(Time(0)));
        operations.set_step(&name, step(RolloutStage::Released));
        assert!(operations.healthy_since.is_empty() && operations.is_changing(&name));
        assert!(operations.rollout.is_woken);
    }
}

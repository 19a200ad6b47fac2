//! The nodes that have left, and are still to be taken out of Kubernetes and etcd. A cleanup goes
//! by a name, so it must never reach a later machine that has that name.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::{Digest, NodeName, PoolName};

use super::etcd;
use crate::model::{
    Cleanup, ClusterRecord, Intent, Membership, PendingRemoval, Reason, Revocation, Seen, Time,
};
use crate::planner::Notice;
use crate::planner::actions::Action;
use crate::planner::admission::NAME_GRACE;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::jobs::Owner;
use crate::planner::snapshots::needs;
use crate::spec::Role;

#[derive(Clone, Default)]
pub(crate) struct Cleanups {
    scheduled: BTreeMap<NodeName, Cleanup>,
    /// The last one that succeeded, and when. A finalizer can keep its Node in place.
    last_finished: Option<(NodeName, Time)>,
    /// The id of the etcd learner that nothing is seen to be working on, and since when.
    idle_learner: Option<(u64, Time)>,
}

impl Cleanups {
    pub fn load(record: &ClusterRecord) -> Self {
        Self {
            scheduled: record.evictions.clone(),
            ..Self::default()
        }
    }

    pub fn save(&self, record: &mut ClusterRecord) {
        record.evictions.clone_from(&self.scheduled);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&NodeName, &Cleanup)> {
        self.scheduled.iter()
    }

    pub fn is_scheduled(&self, name: &NodeName) -> bool {
        self.scheduled.contains_key(name)
    }

    pub fn has_just_finished(&self, name: &NodeName, now: Time) -> bool {
        let last = self.last_finished.as_ref();
        last.is_some_and(|(last, at)| last == name && at.is_within(NAME_GRACE, now))
    }

    /// The removal that can still be undone, if an operator who gives this name means it. They
    /// mean another machine if one with another key is `pending` under the name.
    pub fn removal_meant_by(
        &self,
        name: &NodeName,
        pending: Option<Digest>,
    ) -> Option<&PendingRemoval> {
        let removal = self.scheduled.get(name)?.pending.as_deref()?;
        pending
            .is_none_or(|key| key == removal.record.key)
            .then_some(removal)
    }

    /// The pool and name that this key had, if its removal can still be undone.
    pub fn place_before_removal(&self, key: Digest) -> Option<(PoolName, NodeName)> {
        self.scheduled.iter().find_map(|(name, cleanup)| {
            let is_its_own = cleanup.pending.as_ref()?.record.key == key;
            is_its_own.then(|| (cleanup.pool.clone(), name.clone()))
        })
    }

    pub fn schedule(&mut self, name: NodeName, cleanup: Cleanup) {
        self.scheduled.insert(name, cleanup);
    }

    pub fn cancel(&mut self, name: &NodeName) {
        self.scheduled.remove(name);
    }

    pub fn finish(&mut self, name: NodeName, now: Time) {
        self.scheduled.remove(&name);
        self.last_finished = Some((name, now));
    }

    /// After this the removal can no longer be undone. The cleanup stays.
    pub fn take_pending_removal(&mut self, name: &NodeName) -> Option<Box<PendingRemoval>> {
        self.scheduled.get_mut(name)?.pending.take()
    }

    pub fn learner_idle_for(&self, id: u64, now: Time) -> Duration {
        match self.idle_learner {
            Some((idle, since)) if idle == id => now.since(since),
            _ => Duration::ZERO,
        }
    }

    pub fn watch_learner(&mut self, id: Option<u64>, now: Time) {
        if self.idle_learner.map(|(idle, _)| idle) != id {
            self.idle_learner = id.map(|id| (id, now));
        }
    }
}

pub(crate) fn of_node(node: EnrolledNode) -> Cleanup {
    Cleanup {
        pool: node.record.pool.clone(),
        address: node.record.address,
        etcd: node.pool.has(Role::Etcd),
        pending: None,
    }
}

/// The cleanup of an etcd member that no enrolled node accounts for.
pub(crate) fn of_unknown_member(cx: &Context) -> Option<Cleanup> {
    let (pool, _) = cx.spec().pools_with(Role::Etcd).next()?;
    Some(Cleanup {
        pool: pool.clone(),
        address: None,
        etcd: true,
        pending: None,
    })
}

/// Ends a node's key for good, and has it taken out of the cluster.
pub(crate) fn revoke_and_clean_up(
    cx: &Context,
    node: EnrolledNode,
    kind: Revocation,
) -> Vec<Action> {
    let mut actions = Vec::new();
    if cx.lifecycle().is_some() && cx.cluster_may_know(node) {
        actions.push(Action::ScheduleCleanup(node.name.clone(), of_node(node)));
    }
    actions.push(Action::Revoke(node.name.clone(), kind));
    actions
}

/// A machine that comes with the cluster's data owns the Node and the etcd member of its name.
pub(crate) fn drop_overtaken(cx: &Context, _now: Time) -> Vec<Action> {
    let mut actions = Vec::new();
    for (name, _) in cx.cleanups.iter() {
        if !cx.node(name).is_some_and(|node| cx.is_member(node)) {
            continue;
        }
        actions.push(Action::CancelCleanup(name.clone()));
        if matches!(cx.jobs.cluster_intent(), Some(Intent::Evict { node, .. }) if node == name) {
            actions.push(Action::EndJob(Owner::Cluster));
        }
        actions.push(Action::WakeBlocked);
        actions.push(Action::Announce(Notice::EvictionDropped(name.clone())));
    }
    actions
}

/// Whether a cleanup may begin now. `Ok` holds the etcd member to remove, if there is one.
pub(crate) fn check(
    cx: &Context,
    name: &NodeName,
    cleanup: &Cleanup,
    now: Time,
) -> Result<Option<u64>, Reason> {
    let member = etcd::check_removal(cx, name, cleanup, now)?;
    if cx
        .node(name)
        .is_some_and(|successor| disk_is_unknown(successor, now))
    {
        return Err(Reason::Inspecting.behind(name));
    }
    let removal = cleanup.pending.as_ref();
    if removal.is_some_and(|removal| cx.admissions.is_pending(removal.record.key)) {
        return Err(Reason::RemovedMachineIsBack(name.clone()));
    }
    if member.is_some() {
        needs::check_member_removal(cx, name, now)?;
    }
    Ok(member)
}

/// Whether the machine that has the name now is yet to say what is on its disk.
fn disk_is_unknown(successor: EnrolledNode, now: Time) -> bool {
    if successor.is_connected() {
        successor.membership() == Membership::Unknown
    } else {
        successor.record.seen == Seen::Never && !successor.has_been_offline(NAME_GRACE, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removal_can_be_undone_only_for_its_own_machine_and_only_until_it_is_taken() {
        let name: NodeName = "old".parse().unwrap();
        let key = Digest::of("old key");
        let record = serde_json::json!({
            "key": key, "pool": "heads", "approved": false, "on-certificate": false,
            "seen": "never", "retried": 0,
        });
        let cleanup = serde_json::json!({
            "pool": "heads", "etcd": true,
            "pending": {"record": record, "at": 0, "kind": "deliberate"},
        });
        let mut cleanups = Cleanups::default();
        cleanups.schedule(
            name.clone(),
            serde_json::from_str(&cleanup.to_string()).unwrap(),
        );
        assert!(cleanups.removal_meant_by(&name, Some(key)).is_some());
        assert!(
            cleanups
                .removal_meant_by(&name, Some(Digest::of("new key")))
                .is_none()
        );

        cleanups.take_pending_removal(&name).unwrap();
        assert!(cleanups.place_before_removal(key).is_none() && cleanups.is_scheduled(&name));
    }

    #[test]
    fn a_learner_is_idle_from_when_that_same_learner_was_first_seen_so() {
        let mut cleanups = Cleanups::default();
        for (id, at) in [(1, 0), (2, 1000), (2, 2000)] {
            cleanups.watch_learner(Some(id), Time(at));
        }
        assert_eq!(
            cleanups.learner_idle_for(2, Time(5000)),
            Duration::from_secs(4)
        );
        assert_eq!(cleanups.learner_idle_for(1, Time(5000)), Duration::ZERO);
    }
}

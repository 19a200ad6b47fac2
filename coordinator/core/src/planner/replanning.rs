//! Makes the assignments that are out of date, and sends those that have changed.

use std::collections::BTreeSet;

use muster_proto::NodeName;
use muster_proto::v1::Assignment;

use super::context::{Context, EnrolledNode};
use super::operations::rollout;
use super::{Planner, assignment};
use crate::model::{Reason, Time};

impl Planner {
    /// Tells the fleet which nodes the jobs and the operations have changed.
    pub(super) fn collect_changes(&mut self) {
        let cx = &mut self.context;
        let of_jobs = cx.jobs.take_changes();
        for name in of_jobs
            .owners
            .into_iter()
            .chain(cx.operations.take_changed())
        {
            cx.fleet.note_change_of_record(name);
        }
        for name in of_jobs
            .runners
            .into_iter()
            .chain(cx.fabric_tests.take_changed())
        {
            cx.fleet.invalidate(name);
        }
        if of_jobs.drains
            && let Some(observer) = cx.view().observer.clone()
        {
            cx.fleet.invalidate(observer);
        }
    }

    /// Returns the nodes that were looked at.
    pub(super) fn update_assignments(&mut self, now: Time) -> BTreeSet<NodeName> {
        self.update_assignments_of(|_| true, now)
    }

    /// The same for some of the nodes. The others are forgotten, so only a preview leaves any out.
    pub(crate) fn update_assignments_of(
        &mut self,
        is_wanted: impl Fn(&NodeName) -> bool,
        now: Time,
    ) -> BTreeSet<NodeName> {
        self.collect_changes();
        let mut names = self.context.fleet.take_stale();
        names.retain(is_wanted);
        for name in &names {
            self.update_assignment(name, now);
        }
        names
    }

    fn update_assignment(&mut self, name: &NodeName, now: Time) -> Option<()> {
        let cx = &mut self.context;
        let node = cx.node(name)?;
        let address = assignment::address::of(cx, node, node.facts()?);
        if let Ok(address) = address
            && node.record.address != Some(address)
        {
            let pool = node.record.pool.clone();
            cx.fleet.set_address(name, address);
            cx.rosters.note_new_address(&pool);
        }

        let node = cx.node(name)?;
        let (assignment, mut planned) = assignment::build(cx, node, address)?;
        let last_sent = node.planned()?.sent;
        if let Some(reason) = why_withheld(cx, node, &assignment) {
            planned.obstacle = Some(reason);
            planned.sent = last_sent;
        }
        if planned.sent != last_sent {
            self.decision.assignments.insert(name.clone(), assignment);
        }
        cx.fleet.set_planned(name, planned);

        let actions = rollout::on_new_plan(cx, cx.node(name)?);
        self.execute(actions, now);
        Some(())
    }

    /// The assignment that a connected node would get if it were made now. [`Self::decide`] makes
    /// one only when something that it depends on has changed, and must give the same.
    pub fn assignment_for(&self, name: &NodeName) -> Option<Assignment> {
        let cx = &self.context;
        let node = cx.node(name)?;
        let address = assignment::address::of(cx, node, node.facts()?);
        assignment::build(cx, node, address).map(|(assignment, _)| assignment)
    }
}

/// Why the node keeps the assignment that it has, and is not sent this one.
fn why_withheld(cx: &Context, node: EnrolledNode, assignment: &Assignment) -> Option<Reason> {
    if assignment::stamps::is_ahead_of_store(cx, node) {
        return Some(Reason::StoreBehind);
    }
    let lacks = &node.connection.as_ref()?.agent.lacks;
    if lacks.is_empty() {
        return None;
    }
    assignment
        .needs()
        .into_iter()
        .find(|need| lacks.contains(need))
        .map(Reason::AgentTooOld)
}

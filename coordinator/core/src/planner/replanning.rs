//! Makes the assignments that are out of date, and sends those that have changed.

use std::collections::BTreeSet;

use muster_proto::NodeName;
use muster_proto::v1::Assignment;

use super::assignment::Inspect;
use super::context::{Context, EnrolledNode};
use super::operations::rollout;
use super::{Planner, assignment};
use crate::model::{Reason, Time};

/// What one decision may spend on making assignments, so that the coordinator soon answers again.
pub(super) struct Budget {
    nodes_left: usize,
    /// The templates' work when the decision began.
    earlier_work: u64,
}

impl Budget {
    const NODES: usize = 250;
    /// A template's instructions. These take about as long as those nodes do.
    const WORK: u64 = 2_000_000;

    pub fn new(cx: &Context) -> Self {
        Self {
            nodes_left: Self::NODES,
            earlier_work: cx.rosters.cache().work(),
        }
    }

    /// There is always room for one node.
    fn has_room(&self, cx: &Context) -> bool {
        let work = cx.rosters.cache().work() - self.earlier_work;
        self.nodes_left == Self::NODES || (self.nodes_left > 0 && work < Self::WORK)
    }

    fn spend(&mut self) {
        self.nodes_left = self.nodes_left.saturating_sub(1);
    }
}

/// The rules for servers, load balancers and disruptions go by plans, which must then be current.
fn cannot_wait(cx: &Context, name: &NodeName) -> bool {
    cx.operations.has_step(name) || cx.node(name).is_none_or(|it| it.pool.is_infrastructure())
}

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

    /// Returns the nodes that were looked at. Those that the budget has no room for are deferred.
    pub(super) fn update_assignments(
        &mut self,
        budget: &mut Budget,
        now: Time,
    ) -> BTreeSet<NodeName> {
        self.collect_changes();
        let mut planned = BTreeSet::new();
        for name in self.context.fleet.take_stale() {
            let cx = &mut self.context;
            let has_its_turn = !cx.fleet.has_deferred() && budget.has_room(cx);
            if has_its_turn || cannot_wait(cx, &name) {
                cx.fleet.end_deferral(&name);
                self.update_assignment(&name, &mut |_, _| (), now);
                budget.spend();
                planned.insert(name);
            } else {
                cx.fleet.defer(name);
            }
        }
        while budget.has_room(&self.context)
            && let Some(name) = self.context.fleet.next_deferred()
        {
            self.update_assignment(&name, &mut |_, _| (), now);
            budget.spend();
            planned.insert(name);
        }
        planned
    }

    /// Whether some nodes still wait for their plans. Call [`Self::decide`] again soon if so.
    pub fn has_deferred_nodes(&self) -> bool {
        self.context.fleet.has_deferred()
    }

    /// Plans these nodes and forgets the others, so it is only for a preview.
    pub(crate) fn update_assignments_of(
        &mut self,
        is_wanted: impl Fn(&NodeName) -> bool,
        inspect: Inspect,
        now: Time,
    ) {
        self.collect_changes();
        let mut names = self.context.fleet.take_stale();
        names.extend(std::iter::from_fn(|| self.context.fleet.next_deferred()));
        for name in names.iter().filter(|name| is_wanted(name)) {
            self.update_assignment(name, inspect, now);
            // Nobody sends it, and a whole fleet's would take a lot of memory.
            self.decision.withdraw_assignment(name);
        }
    }

    fn update_assignment(&mut self, name: &NodeName, inspect: Inspect, now: Time) -> Option<()> {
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
        let (assignment, mut planned) = assignment::build(cx, node, address, inspect)?;
        let last_sent = node.planned()?.sent;
        let shared = planned.files.clone().filter(|_| planned.shares_files);
        let size = assignment::sharing::check_size(&assignment, shared.as_ref(), node);
        if let Some(reason) = why_withheld(cx, node, &assignment).or(size.err()) {
            planned.obstacle = Some(reason);
            planned.sent = last_sent;
        }
        if planned.sent != last_sent {
            self.decision.assignments.insert(name.clone(), assignment);
            match shared {
                Some(files) => self.decision.files.insert(name.clone(), files),
                None => self.decision.files.remove(name),
            };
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
        assignment::build(cx, node, address, &mut |_, _| ()).map(|(assignment, _)| assignment)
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

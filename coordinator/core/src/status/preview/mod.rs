//! What a spec would do: a copy of the planner is given it, and each node's plans are compared.

mod changes;
mod files;
mod notes;

use std::collections::HashMap;

use muster_proto::changes::ItemId;
use muster_proto::v1::{ChangeGroup, Impact, PlanResponse};
use muster_proto::{NodeName, PoolName};

use crate::distro::api;
use crate::model::{Inputs, Time};
use crate::planner::apply::risks;
use crate::planner::assignment::draft::Draft;
use crate::planner::assignment::is_running;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::operations::rollout;
use crate::planner::{Declined, Planner};
use crate::spec::Spec;

/// Which nodes are compared.
#[derive(Clone, Copy, PartialEq)]
enum Breadth {
    All,
    /// Only those that the spec could disrupt.
    AtRisk,
}

impl Planner {
    pub fn preview(&self, spec: Spec, inputs: Inputs, now: Time) -> Result<PlanResponse, Declined> {
        self.preview_until(spec, inputs, now, &|| false)
    }

    /// The same, except that it gives up once nobody waits for it.
    pub fn preview_until(
        &self,
        spec: Spec,
        inputs: Inputs,
        now: Time,
        is_abandoned: &dyn Fn() -> bool,
    ) -> Result<PlanResponse, Declined> {
        self.compare(spec, inputs, now, Breadth::All, is_abandoned)
    }

    /// The same if the spec needs consent, and otherwise without groups or notes. It then renders
    /// each running node's plan once, and not every node's twice.
    pub fn preview_if_disruptive(
        &self,
        spec: Spec,
        inputs: Inputs,
        now: Time,
    ) -> Result<PlanResponse, Declined> {
        self.preview_if_disruptive_until(spec, inputs, now, &|| false)
    }

    /// The same, except that it gives up once nobody waits for it.
    pub fn preview_if_disruptive_until(
        &self,
        spec: Spec,
        inputs: Inputs,
        now: Time,
        is_abandoned: &dyn Fn() -> bool,
    ) -> Result<PlanResponse, Declined> {
        let brief = self.compare(
            spec.clone(),
            inputs.clone(),
            now,
            Breadth::AtRisk,
            is_abandoned,
        )?;
        if !brief.risks.is_empty() || brief.groups.iter().any(|group| group.disruptive) {
            return self.preview_until(spec, inputs, now, is_abandoned);
        }
        Ok(PlanResponse {
            groups: Vec::new(),
            ..brief
        })
    }

    fn compare(
        &self,
        spec: Spec,
        inputs: Inputs,
        now: Time,
        breadth: Breadth,
        is_abandoned: &dyn Fn() -> bool,
    ) -> Result<PlanResponse, Declined> {
        let before = self.context();
        let risks = risks::of(before, &spec);
        let mut copy = self.clone();
        let applied = copy.apply(spec, inputs, false, now)?;
        let is_compared = |name: &NodeName| {
            breadth == Breadth::All || before.node(name).is_some_and(|it| is_running(before, it))
        };
        let mut steps = changes::StepComparisons::new(before);
        // Most nodes are not at risk, so their drafts are not compared unless all are.
        let mut inspect = |name: &NodeName, draft: &Draft| {
            if breadth == Breadth::All {
                steps.note(name, draft);
            }
        };
        let is_wanted = |name: &NodeName| is_compared(name) && !is_abandoned();
        copy.update_assignments_of(is_wanted, &mut inspect, now);
        let after = copy.context();

        let mut groups = group_alike(before, after, steps, breadth, is_abandoned);
        if is_abandoned() {
            return Err(Declined::abandoned());
        }
        groups.extend(awaiting_endpoint(before, after));
        let mut notes = Vec::new();
        if breadth == Breadth::All {
            notes.extend(notes::api_outages(after, &groups));
            notes.extend(notes::addons(after));
            if applied.changed {
                notes.extend(notes::absent_nodes(after));
            }
            notes.extend(notes::stalled_rollouts(after, &groups, now));
            notes.extend(notes::corrections(after));
            notes.extend(notes::unknown_drift(before));
        }
        Ok(PlanResponse {
            generation: before.config.generation(),
            changed: applied.changed,
            changed_keys: applied.changed_keys,
            groups,
            notes,
            risks,
            warnings: Vec::new(),
        })
    }
}

/// One group for the nodes of a pool that get the same changes, in the order of the rollout.
fn group_alike(
    before: &Context,
    after: &Context,
    mut steps: changes::StepComparisons,
    breadth: Breadth,
    is_abandoned: &dyn Fn() -> bool,
) -> Vec<ChangeGroup> {
    let relabelled = relabelled_pools(before, after);
    let is_at_risk = |node: &EnrolledNode| {
        node.has_changes()
            || after.operations.has_step(node.name)
            || relabelled.contains(&&node.record.pool)
    };
    let mut nodes: Vec<_> = after
        .nodes()
        .filter(|node| node.facts().is_some() && (breadth == Breadth::All || is_at_risk(node)))
        .collect();
    nodes.sort_by_key(|node| rollout::rank(node.pool));

    let mut groups: Vec<ChangeGroup> = Vec::new();
    let mut positions = HashMap::new();
    for node in nodes.into_iter().take_while(|_| !is_abandoned()) {
        let own = changes::of_node(before, after, node, steps.take(after, node));
        if own.changes.is_empty() {
            continue;
        }
        let changes = Vec::from_iter(own.changes.iter().map(ItemId::of));
        let likeness = (own.pool.clone(), own.effect.clone(), changes);
        let position = *positions.entry(likeness).or_insert(groups.len());
        match groups.get_mut(position) {
            Some(alike) => {
                alike.nodes.extend(own.nodes);
                alike.disruptive |= own.disruptive;
            }
            None => groups.push(own),
        }
    }
    groups
}

/// The pools whose labels or taints change.
fn relabelled_pools<'a>(before: &Context, after: &'a Context) -> Vec<&'a PoolName> {
    let mut pools = Vec::new();
    for (name, new) in &after.spec().pools {
        let old = before.spec().pools.get(name);
        if old.is_none_or(|old| api::marks(old, false) != api::marks(new, false)) {
            pools.push(name);
        }
    }
    pools
}

/// Nothing can be rendered for an endpoint whose machine has not enrolled, and yet every node will
/// have to restart.
fn awaiting_endpoint(before: &Context, after: &Context) -> Vec<ChangeGroup> {
    let mut groups = Vec::new();
    let loses_endpoint = before.view().endpoint.is_some() && after.view().endpoint.is_none();
    if !loses_endpoint || before.identity().is_none() {
        return groups;
    }
    let change = changes::described(
        "the endpoint",
        "changes once its machine has enrolled",
        Impact::Restart,
    );
    for (name, _) in after
        .spec()
        .pools
        .iter()
        .filter(|(_, pool)| pool.is_in_cluster())
    {
        let members: Vec<_> = after
            .nodes()
            .filter(|node| node.record.pool == *name)
            .collect();
        let Some(first) = members.first() else {
            continue;
        };
        groups.push(ChangeGroup {
            pool: name.to_string(),
            nodes: members.iter().map(|node| node.name.to_string()).collect(),
            changes: vec![change.clone()],
            effect: changes::effect(after, *first, &[]),
            disruptive: true,
        });
    }
    groups
}

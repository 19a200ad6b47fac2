//! An operator's consent to disruption. It covers what one spec does to the nodes that were shown.

use std::collections::BTreeMap;

use muster_proto::NodeName;
use muster_proto::v1::Impact;

use crate::planner::actions::Action;
use crate::planner::assignment::draft;
use crate::planner::context::{Context, EnrolledNode};

/// For each node that has consent, the names and fingerprints of the steps that could disrupt it.
pub(crate) struct Consented(BTreeMap<NodeName, Vec<(String, String)>>);

pub(crate) fn give<'a>(cx: &Context, shown: impl Iterator<Item = &'a NodeName>) -> Vec<Action> {
    // No plan could show what this spec does to a node that is away.
    let has_reported = |name: &&NodeName| cx.fleet.get(name).is_some_and(|it| it.facts().is_some());
    shown
        .filter(has_reported)
        .cloned()
        .map(Action::GiveConsent)
        .collect()
}

pub(crate) fn withdraw_all(cx: &Context) -> Vec<Action> {
    cx.operations
        .rollout
        .consented
        .iter()
        .cloned()
        .map(Action::WithdrawConsent)
        .collect()
}

impl Consented {
    /// Call this before the spec changes, and [`Self::withdraw_outdated`] after.
    pub fn of(cx: &Context) -> Self {
        let nodes = cx
            .operations
            .rollout
            .consented
            .iter()
            .filter_map(|name| cx.node(name));
        Self(
            nodes
                .map(|node| (node.name.clone(), disruptive_steps(cx, node)))
                .collect(),
        )
    }

    /// Consent lasts into a later spec only where that is seen to disrupt in just the same way.
    pub fn withdraw_outdated(self, cx: &Context) -> Vec<Action> {
        let mut actions = Vec::new();
        for (name, before) in self.0 {
            let still_holds = cx
                .node(&name)
                .is_some_and(|node| node.facts().is_some() && disruptive_steps(cx, node) == before);
            if !still_holds {
                actions.push(Action::WithdrawConsent(name));
            }
        }
        actions
    }
}

fn disruptive_steps(cx: &Context, node: EnrolledNode) -> Vec<(String, String)> {
    let steps = draft::of_target(cx, node).steps.into_iter();
    let disruptive = steps.filter(|step| step.impact() >= Impact::Restart);
    disruptive
        .map(|step| (step.name, step.fingerprint))
        .collect()
}

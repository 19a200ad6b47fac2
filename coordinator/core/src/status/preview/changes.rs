//! What a spec would change on one node, and what that would cost.

use std::collections::HashMap;

use muster_proto::NodeName;
use muster_proto::v1::{ChangeGroup, Impact, StepChange};

use super::files::FileChanges;
use crate::distro::api;
use crate::planner::assignment::draft::{self, Draft};
use crate::planner::assignment::drift;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::disruption::budget;
use crate::planner::operations::rollout;
use crate::render::diff;

const STILL_DUE: &str = "is still due";

pub(super) fn described(step: &str, verb: &str, impact: Impact) -> StepChange {
    StepChange {
        step: step.to_owned(),
        verb: verb.to_owned(),
        impact: impact.into(),
        diff: String::new(),
    }
}

/// How one node's steps differ between two specs.
pub(super) struct StepComparison {
    changes: Vec<StepChange>,
    /// The name and the impact of each new step that could be held.
    disruptive: Vec<(String, Impact)>,
}

/// Compares drafts as the planner makes them, so that they need be neither kept nor made again.
pub(super) struct StepComparisons<'a> {
    before: &'a Context,
    files: FileChanges,
    noted: HashMap<NodeName, StepComparison>,
}

impl<'a> StepComparisons<'a> {
    pub fn new(before: &'a Context) -> Self {
        Self {
            before,
            files: FileChanges::default(),
            noted: HashMap::new(),
        }
    }

    fn compare(&mut self, name: &NodeName, new: &Draft) -> StepComparison {
        let node = self.before.node(name);
        let old = node.map(|node| draft::of_target(self.before, node));
        let address = new.address.map(|address| address.to_string());
        let particulars = [
            (address.unwrap_or_default(), "<address>"),
            (name.to_string(), "<name>"),
        ];
        let disruptive = new.steps.iter().filter(|it| it.impact() >= Impact::Restart);
        StepComparison {
            changes: self
                .files
                .between(&old.unwrap_or_default(), new, &particulars),
            disruptive: disruptive
                .map(|it| (it.name.clone(), it.impact()))
                .collect(),
        }
    }

    pub fn note(&mut self, name: &NodeName, new: &Draft) {
        let comparison = self.compare(name, new);
        self.noted.insert(name.clone(), comparison);
    }

    /// The servers' and balancers' plans depend on one another, so theirs are made once more now
    /// that all are known.
    pub fn take(&mut self, after: &Context, node: EnrolledNode) -> StepComparison {
        let noted = self.noted.remove(node.name);
        let noted = noted.filter(|_| !node.pool.is_infrastructure());
        noted.unwrap_or_else(|| self.compare(node.name, &draft::of_target(after, node)))
    }
}

/// `node` is as it stands `after` the spec is applied.
pub(super) fn of_node(
    before: &Context,
    after: &Context,
    node: EnrolledNode,
    steps: StepComparison,
) -> ChangeGroup {
    let old_node = before.node(node.name);
    let mut changes = steps.changes;

    let held = node
        .planned()
        .map(|planned| planned.held.as_slice())
        .unwrap_or_default();
    let has_new_disruption = changes.iter().any(|change| held.contains(&change.step));
    for change in &mut changes {
        // The node is not running yet, or has this already, or only its labels differ.
        if change.impact() >= Impact::Restart && !held.contains(&change.step) {
            change.set_impact(Impact::None);
        }
    }
    for (step, impact) in &steps.disruptive {
        if held.contains(step) && changes.iter().all(|change| change.step != *step) {
            changes.push(described(step, STILL_DUE, *impact));
        }
    }

    let has_step = after.operations.has_step(node.name);
    let restarts = node.has_changes() || (node.has_joined() && has_step && !changes.is_empty());
    if restarts {
        if changes.is_empty() {
            changes.push(described("restart", STILL_DUE, Impact::Restart));
        }
        if let Some(upgrade) = upgrade(after, node) {
            changes.insert(0, upgrade);
        }
    }

    let old_marks = old_node
        .map(|old| api::marks(old.pool, false))
        .unwrap_or_default();
    let new_marks = api::marks(node.pool, false);
    let muster_labels_it =
        node.has_joined() && after.lifecycle().is_some() && !after.config.is_workers_only();
    let mut evicts_pods = false;
    if muster_labels_it && old_marks != new_marks {
        let mut added = new_marks.taints.difference(&old_marks.taints);
        evicts_pods = added.any(|taint| taint.ends_with(":NoExecute"));
        changes.push(diff::of_marks(&old_marks, &new_marks, evicts_pods));
    }

    for path in drift::paths(node) {
        let verb = "was changed on the node, and is put back as the spec has it";
        changes.push(described(&path, verb, Impact::None));
    }

    let is_another_spec = after.config.generation() != before.config.generation();
    let lacks_consent = has_new_disruption
        || !after.operations.has_consent(node.name)
        || (has_step && is_another_spec);
    ChangeGroup {
        pool: node.record.pool.to_string(),
        nodes: vec![node.name.to_string()],
        effect: if restarts {
            effect(after, node, &changes)
        } else {
            String::new()
        },
        disruptive: evicts_pods || (restarts && rollout::can_reach(after, node) && lacks_consent),
        changes,
    }
}

fn upgrade(cx: &Context, node: EnrolledNode) -> Option<StepChange> {
    let from = &node.record.running.as_ref()?.version;
    let to = cx.spec().kubernetes.version.as_ref()?;
    (from != to).then(|| {
        described(
            "Kubernetes",
            &format!("goes from {from} to {to}"),
            Impact::Restart,
        )
    })
}

/// How the rollout would go about a node that must restart.
pub(super) fn effect(cx: &Context, node: EnrolledNode, changes: &[StepChange]) -> String {
    if !rollout::can_reach(cx, node) {
        return "held, since muster cannot drain or restart these".to_owned();
    }
    let drains = node.pool.is_in_cluster() && node.pool.rollout.drain;
    let reboots = changes
        .iter()
        .any(|change| change.impact() == Impact::Reboot);
    let at_once = if node.pool.is_infrastructure() {
        1
    } else {
        budget::max_unavailable(cx, &node.record.pool)
    };
    format!(
        "{}{}, {at_once} at a time{}",
        if drains { "drain and " } else { "" },
        if reboots { "reboot" } else { "restart" },
        if node.pool.rollout.paused {
            ", once the pool is no longer paused"
        } else {
            ""
        }
    )
}

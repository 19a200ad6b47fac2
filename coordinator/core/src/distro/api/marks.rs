//! The labels and taints that a pool's Nodes should have, and how two sets of them differ.

use std::collections::BTreeSet;

use muster_proto::Digest;
use serde_json::json;

use crate::distro::kubelet_labels;
use crate::model::{HardwareCondition, KubeNode, Marks};
use crate::spec::Pool;

/// The Nodes of a pool that expects GPUs or InfiniBand have this label, as `ok` or `degraded`.
const HARDWARE_LABEL: &str = "muster/hardware";
/// Keeps new pods from a node that has a hardware fault.
pub(crate) const HARDWARE_TAINT: &str = "muster/hardware=degraded:NoSchedule";
const CONDITION: &str = "HardwareFault";

/// The labels and taints that a kubelet sets when it registers its Node.
pub fn first_marks(pool: &Pool) -> Marks {
    Marks {
        labels: kubelet_labels(pool).into_iter().collect(),
        taints: pool.taints.iter().map(ToString::to_string).collect(),
        condition: None,
    }
}

/// All of them, with those that only an admin may set. `degraded` is about the node's hardware.
pub fn marks(pool: &Pool, degraded: bool) -> Marks {
    let mut marks = first_marks(pool);
    marks.labels.extend(
        pool.labels
            .iter()
            .map(|(key, value)| format!("{key}={value}")),
    );
    if pool.gpus.is_some() || pool.infiniband.is_some() || pool.health.is_some() {
        let health = if degraded { "degraded" } else { "ok" };
        marks.labels.insert(format!("{HARDWARE_LABEL}={health}"));
    }
    marks
}

/// Whether a Node still has the marks that muster gave it. A Node that was deleted comes back with
/// only those that its kubelet sets.
pub fn still_has(node: &KubeNode, marks: &Marks, pool: &Pool) -> bool {
    node.labelled == digest(marks) || (node.labelled.is_empty() && *marks == first_marks(pool))
}

pub(super) fn digest(marks: &Marks) -> String {
    let all = Vec::from_iter(marks.labels.iter().chain(&marks.taints).map(String::as_str));
    let mut text = all.join(",");
    if let Some(condition) = &marks.condition {
        text += &condition_patch(Some(condition));
    }
    Digest::of(text).short()
}

/// The strategic merge patch that gives a Node's status this condition, or takes it away.
pub(super) fn condition_patch(condition: Option<&HardwareCondition>) -> String {
    let entry = match condition {
        None => json!({"type": CONDITION, "$patch": "delete"}),
        Some(HardwareCondition::Healthy) => json!({
            "type": CONDITION,
            "status": "False",
            "reason": "NoFaultFound",
            "message": "muster has found no hardware fault",
            "lastTransitionTime": null,
        }),
        Some(HardwareCondition::Faulty { message, since }) => json!({
            "type": CONDITION,
            "status": "True",
            "reason": "FaultFound",
            "message": message,
            "lastTransitionTime": since.in_utc().to_string(),
        }),
    };
    json!({"status": {"conditions": [entry]}}).to_string()
}

/// The taints to take off. A store that was lost may have left the one for a fault, so that goes
/// when a Node is first found healthy.
pub(super) fn removed_taints(old: &Marks, new: &Marks) -> Vec<String> {
    let mut old_taints = old.taints.clone();
    if old.condition.is_none() && new.condition == Some(HardwareCondition::Healthy) {
        old_taints.insert(HARDWARE_TAINT.to_owned());
    }
    removed(&old_taints, &new.taints)
}

/// The labels or taints that `old` has and `new` lacks, each without its value.
pub(super) fn removed(old: &BTreeSet<String>, new: &BTreeSet<String>) -> Vec<String> {
    let kept = BTreeSet::from_iter(new.iter().map(|mark| without_value(mark)));
    old.iter()
        .map(|mark| without_value(mark))
        .filter(|mark| !kept.contains(mark))
        .collect()
}

/// Gives KEY for a label, and KEY:EFFECT for a taint.
fn without_value(mark: &str) -> String {
    let (pair, effect) = mark.split_at(mark.find(':').unwrap_or(mark.len()));
    let key = pair.split_once('=').map_or(pair, |(key, _)| key);
    format!("{key}{effect}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_value_removes_nothing_and_a_new_effect_removes_the_old_taint() {
        let set = |marks: &[&str]| marks.iter().map(ToString::to_string).collect();
        let old = set(&[
            "gone=1",
            "kept=1",
            "moved=1:NoSchedule",
            "same=1:NoSchedule",
        ]);
        let new = set(&["kept=2", "moved=1:NoExecute", "same:NoSchedule"]);
        assert_eq!(removed(&old, &new), ["gone", "moved:NoSchedule"]);
    }
}

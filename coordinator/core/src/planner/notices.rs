//! The notices that follow from a change of state, whichever operation has caused it.

use std::collections::BTreeMap;

use muster_proto::NodeName;

use super::Notice;
use super::fleet::Node;
use super::observed::NodeList;
use crate::model::{KubeNode, RolloutStage};

/// How a drain has ended, if this change of a rollout step's stage ends one.
pub(super) fn of_stage(
    name: &NodeName,
    before: Option<&RolloutStage>,
    after: Option<&RolloutStage>,
) -> Option<Notice> {
    match (before?, after) {
        (RolloutStage::Draining(_), Some(RolloutStage::Draining(_))) => None,
        (RolloutStage::Draining(_), Some(RolloutStage::Drained)) => {
            Some(Notice::Drained(name.clone()))
        }
        (RolloutStage::Draining(_), _) => Some(Notice::DrainCalledOff(name.clone())),
        _ => None,
    }
}

/// A node's first connection to this coordinator has no notice. So a restart of the coordinator
/// does not cost an event for each node.
pub(super) fn of_connection(name: &NodeName, node: &Node, boot_id: &str) -> Option<Notice> {
    if node.last_boot_id.as_deref()? == boot_id {
        Some(Notice::Reconnected(name.clone()))
    } else {
        Some(Notice::Rebooted(name.clone()))
    }
}

/// The Nodes that are gone since the last list, whoever has deleted them.
pub(super) fn of_node_list(last: &NodeList, new: &BTreeMap<NodeName, KubeNode>) -> Vec<Notice> {
    let listed = last.last().into_iter().flat_map(BTreeMap::keys);
    listed
        .filter(|name| !new.contains_key(*name))
        .map(|name| Notice::NodeDeleted(name.clone()))
        .collect()
}

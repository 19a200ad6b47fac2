//! All labels, taints and conditions that a node's Node should have now.

use super::response;
use crate::distro::api;
use crate::model::{HardwareCondition, Location, Marks, describe_faults};
use crate::planner::context::{Context, EnrolledNode};
use crate::spec::OnFault;

pub(crate) fn of(cx: &Context, node: EnrolledNode) -> Marks {
    let extent = response::extent(cx, node);
    let mut marks = api::marks(node.pool, node.is_degraded() || extent.is_some());
    if extent >= Some(OnFault::Taint) {
        marks.taints.insert(api::HARDWARE_TAINT.to_owned());
    }

    let record = cx.hardware.health_of(node.name);
    if !record.faults.is_empty() {
        marks.condition = Some(HardwareCondition::Faulty {
            message: describe_faults(&record.faults),
            since: record.found,
        });
    } else if node.pool.health.is_some() {
        marks.condition = Some(HardwareCondition::Healthy);
    }

    if let Some(labels) = &node.pool.topology_labels {
        let Location {
            spine,
            leaf,
            nvlink_domain,
        } = cx.hardware.location_of(node.name);
        for (key, value) in labels.keys().into_iter().zip([spine, leaf, nvlink_domain]) {
            marks
                .labels
                .extend(value.map(|value| format!("{key}={value}")));
        }
    }
    marks
}

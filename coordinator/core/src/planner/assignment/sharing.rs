//! Decides whether a plan holds the steps for `host.files` itself, or shares them with other plans.

use muster_proto::capability;
use muster_proto::changes::MAX_MESSAGE_BYTES;
use muster_proto::v1::{Assignment, Step};
use prost::Message;

use crate::model::Reason;
use crate::planner::context::EnrolledNode;
use crate::render::file_set::{FileSet, SharedStep};

/// Fewer files with fewer bytes cost next to nothing to copy, and to hash for each node.
const FEW_STEPS: usize = 16;
const FEW_BYTES: usize = 2 << 10;
/// Leaves room in a message for some content, and for the list of what is kept.
const MAX_ASSIGNMENT_BYTES: usize = MAX_MESSAGE_BYTES - (256 << 10);

fn takes_references(node: EnrolledNode) -> bool {
    !node.agent_lacks(capability::CHANGES) && !node.agent_lacks(capability::REFERENCE)
}

/// What the files add to the node's assignment.
fn bytes_of(files: &FileSet, node: EnrolledNode) -> usize {
    let totals = files.totals();
    if takes_references(node) {
        totals.brief_bytes
    } else {
        totals.brief_bytes + totals.content_bytes
    }
}

/// Puts the files' steps in place of their marker, unless they are to be shared. Returns whether
/// it has done so.
pub(super) fn copy_into(steps: &mut Vec<Step>, files: &FileSet, node: EnrolledNode) -> bool {
    let totals = files.totals();
    let is_small = totals.steps < FEW_STEPS
        && totals.brief_bytes + totals.content_bytes < FEW_BYTES
        && !totals.has_pushed_file;
    let copy: fn(&SharedStep) -> Vec<Step> = if is_small {
        |step| vec![step.whole()]
    } else if takes_references(node) || bytes_of(files, node) > MAX_ASSIGNMENT_BYTES {
        // `check_size` holds back a plan that the agent cannot take.
        return false;
    } else {
        SharedStep::whole_or_fetched
    };
    if let Some(marker) = steps.iter().position(FileSet::is_marker) {
        steps.splice(marker..=marker, files.steps().flat_map(|step| copy(step)));
    }
    true
}

/// Fails if the assignment is more than the node's agent can receive.
pub(in crate::planner) fn check_size(
    assignment: &Assignment,
    shared: Option<&FileSet>,
    node: EnrolledNode,
) -> Result<(), Reason> {
    let bytes = assignment.encoded_len() + shared.map_or(0, |files| bytes_of(files, node));
    if bytes <= MAX_ASSIGNMENT_BYTES {
        return Ok(());
    }
    Err(Reason::PlanTooLarge {
        mebibytes: bytes.div_ceil(1 << 20),
        remedy: if takes_references(node) {
            "hooks, add-ons and templates with secrets count in full, so make those smaller"
        } else {
            "its agent is too old to fetch files by their hashes; run `muster agent upgrade`"
        },
    })
}

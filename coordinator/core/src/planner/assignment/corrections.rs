//! Keeps a new release's corrections of rendered files from the nodes that an earlier release set
//! up, until an operator consents.
//!
//! A node's journal says which [`Revision`] it has, so this also holds after the loss of the store.

use muster_proto::v1::step::Action;
use muster_proto::v1::{FolderStep, Step};

use super::draft;
use crate::model::Revision;
use crate::planner::context::{Context, EnrolledNode};
use crate::render::step;

const REVISION_STEP: &str = "revision";
const AGENT_STATE: &str = "/var/lib/muster-agent";

/// A step whose fingerprint leaves a note in the node's journal. It changes nothing else, since the
/// folder that it asks for is always there.
pub(super) fn journal_note(name: &str, note: String) -> Step {
    let folder = FolderStep {
        path: AGENT_STATE.to_owned(),
        ..FolderStep::default()
    };
    let step = step::named(name.to_owned(), Action::Folder(folder));
    Step {
        fingerprint: note,
        ..step
    }
}

/// It comes first in a plan, so a journal that has other steps and lacks this one is from the first
/// release.
pub(super) fn revision_step(revision: Revision) -> Step {
    journal_note(REVISION_STEP, revision.0.to_string())
}

/// A plan with nothing else has no use for it.
pub(super) fn is_revision_step(step: &Step) -> bool {
    step.name == REVISION_STEP
}

pub(crate) fn revision_of(cx: &Context, node: EnrolledNode) -> Revision {
    let journal = node.report().map(|report| &report.journal);
    let Some(journal) = journal.filter(|journal| !journal.is_empty()) else {
        return Revision::LATEST;
    };
    let noted = journal
        .get(REVISION_STEP)
        .and_then(|number| number.parse().ok());
    noted
        .map_or(Revision::FIRST, Revision)
        .max(cx.config.consented_revision())
}

/// The files that the node would get anew with the latest revision.
pub(crate) fn uncorrected_files(cx: &Context, node: EnrolledNode) -> Vec<String> {
    if revision_of(cx, node) >= Revision::LATEST {
        return Vec::new();
    }
    let present = draft::of_target(cx, node).steps;
    let corrected = |step: Step| {
        let before = present.iter().find(|before| before.name == step.name)?;
        let Some(Action::File(file)) = &step.action else {
            return None;
        };
        (*before != step).then(|| file.path.clone())
    };
    draft::at_revision(cx, node, Revision::LATEST)
        .steps
        .into_iter()
        .filter_map(corrected)
        .collect()
}

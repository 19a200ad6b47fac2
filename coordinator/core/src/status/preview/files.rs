//! Compares two plans, and the files that they share with other plans only once.

use std::collections::HashMap;

use muster_proto::changes::ItemId;
use muster_proto::v1::{Step, StepChange};

use crate::planner::assignment::draft::Draft;
use crate::render::diff;
use crate::render::file_set::{FileSet, SharedStep};

/// The node's name and address, each with what is to stand for it.
type Particulars<'a> = &'a [(String, &'a str)];

/// The changes of the files that are the same on every node, by the old step and the new.
#[derive(Default)]
pub(super) struct FileChanges(HashMap<(Option<ItemId>, ItemId), Vec<StepChange>>);

impl FileChanges {
    /// The changes are in the order of the new plan.
    pub fn between(&mut self, old: &Draft, new: &Draft, own: Particulars) -> Vec<StepChange> {
        let marker = new.steps.iter().position(FileSet::is_marker);
        let (Some(marker), Some(files)) = (marker, &new.files) else {
            return diff::between(&old.steps, &new.steps, own);
        };
        let mut changes = diff::between(&old.steps, &new.steps[..marker], own);
        if !old.steps.contains(&new.steps[marker]) {
            changes.extend(self.of_files(old.files.as_ref(), files, own));
        }
        changes.extend(diff::between(&old.steps, &new.steps[marker + 1..], own));
        changes
    }

    fn of_files(
        &mut self,
        old: Option<&FileSet>,
        new: &FileSet,
        own: Particulars,
    ) -> Vec<StepChange> {
        // Both sets are in the same order: the folders by name, and then the files by name.
        let mut old_steps = old.into_iter().flat_map(FileSet::steps).peekable();
        let mut changes = Vec::new();
        for step in new.steps() {
            if old_steps.next_if(|old| old.id() == step.id()).is_some() {
                continue;
            }
            let name = &step.brief().name;
            while old_steps.next_if(|old| old.brief().name < *name).is_some() {}
            match old_steps.next_if(|old| old.brief().name == *name) {
                Some(old) if old.writes_the_same_as(step) => {}
                old => changes.extend(self.of_step(old.map(AsRef::as_ref), step, own)),
            }
        }
        changes
    }

    fn of_step(
        &mut self,
        old: Option<&SharedStep>,
        new: &SharedStep,
        own: Particulars,
    ) -> Vec<StepChange> {
        let compare = |own| {
            let old: Option<Step> = old.map(SharedStep::whole);
            diff::between(old.as_slice(), &[new.whole()], own)
        };
        if new.is_of_node || old.is_some_and(|old| old.is_of_node) {
            return compare(own);
        }
        let key = (old.map(SharedStep::id), new.id());
        self.0.entry(key).or_insert_with(|| compare(&[])).clone()
    }
}

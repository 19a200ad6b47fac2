//! Turns a node's assignments into the messages of one stream.

use muster_core::render::file_set::{FileSet, SharedStep};
use muster_proto::changes::{ItemId, ListChange};
use muster_proto::v1::{Assignment, AssignmentChange, ListPart, Step};

/// One message carries this much of the files' content, which spares the agent as many calls. Each
/// node gets a copy of it, and thousands may be on their way at once.
const CONTENT_BYTES: usize = 8 << 10;

/// What the agent has been sent on this stream.
#[derive(Default)]
pub(super) struct Sent {
    steps: Vec<ItemId>,
    probes: Vec<ItemId>,
    tasks: Vec<ItemId>,
}

enum PlanItem<'a> {
    Own(Box<Step>),
    Shared(&'a SharedStep),
}

/// Notes the new list as sent. Returns how it is made from the old one, and the items that are new.
fn replace<T>(
    sent: &mut Vec<ItemId>,
    items: Vec<T>,
    id: fn(&T) -> ItemId,
) -> (Vec<ListPart>, Vec<T>) {
    let ids = Vec::from_iter(items.iter().map(id));
    let ListChange { parts, added } = ListChange::between(sent, &ids);
    *sent = ids;
    let mut added = added.into_iter().peekable();
    let numbered = items.into_iter().enumerate();
    let new = numbered.filter(|(index, _)| added.next_if_eq(index).is_some());
    (parts, new.map(|(_, item)| item).collect())
}

impl Sent {
    /// `files` take the place of the plan's marker.
    pub fn change_to(&mut self, mut new: Assignment, files: Option<&FileSet>) -> AssignmentChange {
        let mut items = Vec::new();
        for step in new.plan.iter_mut().flat_map(|plan| plan.steps.drain(..)) {
            match files {
                Some(files) if FileSet::is_marker(&step) => {
                    items.extend(files.steps().map(|step| PlanItem::Shared(step)));
                }
                _ => items.push(PlanItem::Own(step.into())),
            }
        }
        let (steps, added_steps) = replace(&mut self.steps, items, |item| match item {
            PlanItem::Own(step) => ItemId::of(step.as_ref()),
            PlanItem::Shared(step) => step.id(),
        });
        let (probes, added_probes) = replace(&mut self.probes, new.probes, ItemId::of);
        let (tasks, added_tasks) = replace(&mut self.tasks, new.tasks, ItemId::of);

        let mut room = CONTENT_BYTES;
        let step_of = |item| match item {
            PlanItem::Own(step) => *step,
            PlanItem::Shared(step) if step.content_bytes() > room => step.brief().clone(),
            PlanItem::Shared(step) => {
                room -= step.content_bytes();
                step.whole()
            }
        };
        if let Some(plan) = &mut new.plan {
            plan.steps = added_steps.into_iter().map(step_of).collect();
        }
        let added = Assignment {
            probes: added_probes,
            tasks: added_tasks,
            ..new
        };
        AssignmentChange {
            added: Some(added),
            steps,
            probes,
            tasks,
        }
    }
}

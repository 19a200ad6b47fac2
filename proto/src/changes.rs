//! Tells an assignment as a change to the one before it, and puts it together again.

use std::collections::HashMap;

use prost::Message;

use crate::Digest;
use crate::v1::{Assignment, AssignmentChange, ListPart};

/// Room for the status of a large fleet, or its list of nodes. It also bounds a whole assignment.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// How many contents one fetch may ask for beside its first.
pub const MAX_MORE_CONTENTS: usize = 100;

/// Stands for a step, a probe or a task. Two that have the same id ask for the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ItemId([u8; 16]);

impl ItemId {
    pub fn of(item: &impl Message) -> Self {
        let mut id = [0; 16];
        id.copy_from_slice(&Digest::of(item.encode_to_vec()).as_bytes()[..16]);
        Self(id)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// How one list becomes another.
pub struct ListChange {
    pub parts: Vec<ListPart>,
    /// The positions in the new list of the items that the old one lacks, in rising order.
    pub added: Vec<usize>,
}

impl ListChange {
    pub fn between(old: &[ItemId], new: &[ItemId]) -> Self {
        let mut parts: Vec<ListPart> = Vec::new();
        let mut added = Vec::new();
        let mut positions: Option<HashMap<ItemId, usize>> = None;
        let mut expected = 0;
        for (index, id) in new.iter().enumerate() {
            let found = if old.get(expected) == Some(id) {
                Some(expected)
            } else {
                let positions =
                    positions.get_or_insert_with(|| old.iter().copied().zip(0..).collect());
                positions.get(id).copied()
            };
            match (found, parts.last_mut()) {
                (Some(position), Some(last)) if position == expected && last.added == 0 => {
                    last.kept += 1;
                }
                (Some(position), _) => parts.push(ListPart {
                    start: position as u32,
                    kept: 1,
                    added: 0,
                }),
                (None, Some(last)) => last.added += 1,
                (None, None) => parts.push(ListPart {
                    start: 0,
                    kept: 0,
                    added: 1,
                }),
            }
            match found {
                Some(position) => expected = position + 1,
                None => added.push(index),
            }
        }
        Self { parts, added }
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("a change does not fit the assignment before it")]
pub struct UnfitChange;

fn rebuild<T: Clone>(old: &[T], parts: &[ListPart], added: Vec<T>) -> Result<Vec<T>, UnfitChange> {
    let mut added = added.into_iter();
    let mut list = Vec::new();
    for part in parts {
        let from_start = old.get(part.start as usize..).ok_or(UnfitChange)?;
        list.extend_from_slice(from_start.get(..part.kept as usize).ok_or(UnfitChange)?);
        for _ in 0..part.added {
            list.push(added.next().ok_or(UnfitChange)?);
        }
    }
    match added.next() {
        Some(_) => Err(UnfitChange),
        None => Ok(list),
    }
}

impl AssignmentChange {
    /// The whole assignment that this change makes of the one before it.
    pub fn apply_to(self, old: &Assignment) -> Result<Assignment, UnfitChange> {
        let mut new = self.added.ok_or(UnfitChange)?;
        if let Some(plan) = &mut new.plan {
            let old_steps = old.plan.as_ref().map_or(&[][..], |plan| &plan.steps);
            plan.steps = rebuild(old_steps, &self.steps, std::mem::take(&mut plan.steps))?;
        }
        new.probes = rebuild(&old.probes, &self.probes, new.probes)?;
        new.tasks = rebuild(&old.tasks, &self.tasks, new.tasks)?;
        Ok(new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(items: &[u32]) -> Vec<ItemId> {
        items.iter().map(ItemId::of).collect()
    }

    #[test]
    fn any_list_is_rebuilt_from_any_other_and_only_new_items_are_added() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let [old, new] =
                [(); 2].map(|()| Vec::from_iter((0..rng.usize(..12)).map(|_| rng.u32(..10))));
            let change = ListChange::between(&ids(&old), &ids(&new));
            let added = Vec::from_iter(change.added.iter().map(|index| new[*index]));
            assert!(added.iter().all(|item| !old.contains(item)));
            assert_eq!(rebuild(&old, &change.parts, added), Ok(new));
        }
    }

    #[test]
    fn one_changed_item_of_many_takes_two_parts() {
        let old = Vec::from_iter(0..1000);
        let mut new = old.clone();
        new[400] = 5000;
        let change = ListChange::between(&ids(&old), &ids(&new));
        assert_eq!((change.parts.len(), change.added), (2, vec![400]));
    }

    #[test]
    fn a_change_that_does_not_fit_is_refused() {
        for (start, kept, added) in [(1, 2, 1), (3, 0, 1), (0, 1, 2), (0, 1, 0)] {
            let part = ListPart { start, kept, added };
            assert_eq!(rebuild(&[1, 2], &[part], vec![3]), Err(UnfitChange));
        }
    }
}

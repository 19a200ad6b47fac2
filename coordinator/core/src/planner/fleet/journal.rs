//! Keeps the entries for a pool's files out of each node's journal.
//!
//! They are most of a journal, and are the same on thousands of nodes. The planner asks only
//! whether such an entry exists, and never for its fingerprint. So a node that has all of them
//! points to the pool's one list of their names instead.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::render::layout::StepNames;

type Journal = BTreeMap<String, String>;

/// The entries of a node's journal that its report no longer holds.
#[derive(Clone, Default)]
pub(crate) struct SharedEntries(Option<Arc<StepNames>>);

impl SharedEntries {
    /// In their order.
    pub fn names(&self) -> &[String] {
        self.0.as_deref().map_or(&[], StepNames::sorted)
    }

    pub fn has(&self, step: &str) -> bool {
        let found = self.names().binary_search_by(|it| it.as_str().cmp(step));
        found.is_ok()
    }

    pub fn are(&self, names: &StepNames) -> bool {
        self.0.as_deref() == Some(names)
    }

    /// Takes these entries out of the journal, if it has all of them.
    pub fn take_from(&mut self, journal: &mut Journal, names: &Arc<StepNames>) {
        self.put_back(journal);
        let wanted = names.sorted();
        // An empty journal would pass for that of a new machine.
        if journal.len() > wanted.len() && wanted.iter().all(|name| journal.contains_key(name)) {
            for name in wanted {
                journal.remove(name);
            }
            self.0 = Some(names.clone());
        }
    }

    pub fn put_back(&mut self, journal: &mut Journal) {
        let entry = |name: &String| (name.clone(), String::new());
        journal.extend(self.names().iter().map(entry));
        self.0 = None;
    }
}

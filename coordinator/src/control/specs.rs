//! Looks up the applied spec and the earlier ones.

use muster_core::model::{Applied, Inputs, Provenance, RecalledSpec, SpecHistory};
use muster_proto::v1::{SpecEntry, SpecList};

use super::{NO_SPEC, State};

/// Why a spec cannot be had.
#[derive(Debug, thiserror::Error)]
pub enum NoSuchSpec {
    #[error("{NO_SPEC}")]
    NoneApplied,
    #[error(
        "the coordinator does not have spec {0}; `muster spec history` lists those that it keeps"
    )]
    NotKept(u64),
}

impl From<NoSuchSpec> for tonic::Status {
    fn from(error: NoSuchSpec) -> Self {
        Self::not_found(error.to_string())
    }
}

impl State {
    fn applied(&self) -> Option<&Applied> {
        Some(self.planner()?.applied())
    }

    /// Between `restore` and the next `apply`, these are the backup's specs.
    fn spec_history(&self) -> &SpecHistory {
        match self.applied() {
            Some(applied) => &applied.history,
            None => &self.restored.cluster.restored_specs,
        }
    }

    pub fn list_specs(&self) -> SpecList {
        let entry = |(generation, provenance): (u64, &Provenance)| SpecEntry {
            generation,
            current: false,
            applied_by: provenance.by.clone(),
            applied_ms: provenance.at.0,
            changed_keys: provenance.changed_keys.clone(),
            set_keys: provenance.set_keys.clone(),
            rollback_to: provenance.rollback_to,
        };
        let mut specs = Vec::from_iter(self.spec_history().entries().map(entry));
        specs.extend(self.applied().map(|applied| SpecEntry {
            current: true,
            ..entry((applied.generation, &applied.provenance))
        }));
        SpecList { specs }
    }

    /// Without a number, this is the applied spec.
    pub fn recall_spec(&self, generation: Option<u64>) -> Result<RecalledSpec, NoSuchSpec> {
        let applied = self.applied();
        let Some(generation) = generation else {
            return applied.map(Applied::recall).ok_or(NoSuchSpec::NoneApplied);
        };
        let history = self.spec_history();
        let recalled = match applied {
            Some(applied) if applied.generation == generation => Some(applied.recall()),
            Some(applied) => history.recall(generation, &applied.inputs),
            None => history.recall(generation, &Inputs::default()),
        };
        recalled.ok_or(NoSuchSpec::NotKept(generation))
    }
}

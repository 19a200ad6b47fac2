//! Takes a rotation of keys from stage to stage, and says who has followed it.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_core::planner::{Lag, Planner};
use muster_proto::NodeName;
use muster_proto::v1::{LaggingNode, Rotation, RotationPool, RotationSummary, TeammateCredentials};

use super::{Keys, NO_SPEC, State};
use crate::pki::PkiError;
use crate::secrets::{Stage, Subject};

#[derive(Debug, thiserror::Error)]
pub enum RotationError {
    #[error("{NO_SPEC}")]
    NoSpec,
    #[error(
        "the coordinator's secrets are not one stage from these, so another copy of the secrets file has been rotated; get that copy"
    )]
    OtherSecrets,
    #[error(
        "nothing was dropped, since that would also lock out {0}; `muster rotate status` says why"
    )]
    LocksOut(String),
    #[error(transparent)]
    Key(#[from] PkiError),
}

impl State {
    /// Returns the text for the audit trail. The new keys count once they have been committed.
    pub fn rotate(
        &mut self,
        next: Arc<Keys>,
        lock_out: &BTreeSet<NodeName>,
    ) -> Result<String, RotationError> {
        let own = self.latest_keys().ok_or(RotationError::NoSpec)?;
        let planner = self.planner().ok_or(RotationError::NoSpec)?;
        if !own.secrets.may_become(&next.secrets)? {
            return Err(RotationError::OtherSecrets);
        }
        let locked_out = locked_out_by(planner, &own, &next);
        if !locked_out.is_subset(lock_out) {
            return Err(RotationError::LocksOut(list(
                locked_out.difference(lock_out),
            )));
        }

        let mut text = describe(&own, &next);
        if !locked_out.is_empty() {
            text += &format!(", and locked out {}", list(locked_out.iter()));
        }
        if own.secrets.rotation().is_none() && next.secrets.rotation().is_some() {
            self.with_planner(|planner, _| planner.note_sole_ca(own.old_ca));
        }
        if own.secrets != next.secrets {
            self.replace_keys(next);
        }
        Ok(text)
    }

    /// Without `secrets_sha256`.
    pub fn rotation(&self, keys: &Keys) -> Option<Rotation> {
        let planner = self.planner()?;
        let pool = |(name, missing): (&muster_proto::PoolName, u32)| RotationPool {
            name: name.to_string(),
            missing,
        };
        let operators = self.watch_operators();
        let operators = operators.borrow();
        let teammates = operators
            .iter()
            .map(|(name, teammate)| TeammateCredentials {
                name: name.to_string(),
                role: teammate.role.to_string(),
                has_old: teammate.has_credential_of(keys.old_ca, keys.first_ca),
                has_new: teammate.has_credential_of(keys.new_ca, keys.first_ca),
            });
        let mut rotation = Rotation {
            lagging: lagging(planner, keys),
            pending: planner
                .pending_machines()
                .map(NodeName::to_string)
                .collect(),
            pools: planner.missing_by_pool().map(pool).collect(),
            teammates: teammates.collect(),
            ..Rotation::default()
        };
        if let Some((subject, stage)) = keys.secrets.rotation() {
            rotation.subject = subject.name().to_owned();
            rotation.stage = stage.name().to_owned();
        }
        Some(rotation)
    }

    pub(super) fn rotation_summary(&self) -> Option<RotationSummary> {
        let keys = self.latest_keys()?;
        let (subject, stage) = keys.secrets.rotation()?;
        let lagging = lagging(self.planner()?, &keys).len();
        Some(RotationSummary {
            subject: subject.name().to_owned(),
            stage: stage.name().to_owned(),
            lagging: u32::try_from(lagging).unwrap_or(u32::MAX),
        })
    }
}

/// The nodes that might not reach the coordinator once it has only the next keys.
fn locked_out_by(planner: &Planner, own: &Keys, next: &Keys) -> BTreeSet<NodeName> {
    if own.bundle.cas.is_subset(&next.bundle.cas) {
        return BTreeSet::new();
    }
    planner.locked_out_by_keeping(&own.bundle, next.new_ca)
}

fn lagging(planner: &Planner, keys: &Keys) -> Vec<LaggingNode> {
    // A node needs no token once it has enrolled.
    let concerns_nodes = match keys.secrets.rotation() {
        Some((subject, _)) => subject != Subject::Tokens,
        None => keys.identities.are_rotated(),
    };
    if !concerns_nodes {
        return Vec::new();
    }
    let describe = |node: muster_core::planner::LaggingNode| LaggingNode {
        name: node.name.to_string(),
        cause: match node.lag {
            Lag::Offline => "offline",
            Lag::AgentTooOld => "too-old",
            Lag::AgentUpgrading => "upgrading",
            Lag::NotYet => "not-yet",
        }
        .to_owned(),
        accepts_old: node.accepts(keys.old_ca),
        accepts_new: node.accepts(keys.new_ca),
    };
    planner.lagging_behind(&keys.bundle).map(describe).collect()
}

fn describe(own: &Keys, next: &Keys) -> String {
    match (own.secrets.rotation(), next.secrets.rotation()) {
        (_, Some((subject, stage))) => format!(
            "took `rotate {}` to the stage {}",
            subject.name(),
            stage.name()
        ),
        (Some((subject, Stage::UseNew)), None) => format!("finished `rotate {}`", subject.name()),
        (Some((subject, Stage::TrustBoth)), None) => format!("undid `rotate {}`", subject.name()),
        (None, None) => "repeated the end of a rotation".to_owned(),
    }
}

fn list<'a>(names: impl Iterator<Item = &'a NodeName>) -> String {
    Vec::from_iter(names.map(NodeName::as_str)).join(", ")
}

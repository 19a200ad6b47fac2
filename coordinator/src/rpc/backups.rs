//! Takes a backup, and restores one into an empty store.

use std::sync::Arc;

use muster_core::Checked;
use muster_core::model::{Provenance, Stored, Time};
use muster_proto::v1::{BackupFile, Outcome, RestoreRequest};
use tonic::Status;

use super::access::Access;
use super::{NO_SPEC, invalid};
use crate::backup::Backup;
use crate::control::{ApplyOptions, Control, Keys};
use crate::history::Kind;
use crate::operators::Operators;
use crate::store;

const NOT_EMPTY: &str = "this coordinator has a spec already, and a backup only goes into an empty \
    store; start it with a new --state folder";

pub async fn take(control: &Control, access: &Access) -> Result<BackupFile, Status> {
    let keys = control
        .keys
        .borrow()
        .clone()
        .ok_or_else(|| Status::failed_precondition(NO_SPEC))?;
    let records = control
        .export()
        .await?
        .map_err(|error| Status::data_loss(error.to_string()))?;
    let backup = Backup {
        taken: control.clock.now(),
        records,
    };
    if store::decode(&backup.records).is_ok_and(|(_, stored)| stored.applied.is_none()) {
        return Err(Status::failed_precondition(NO_SPEC));
    }
    let text = backup
        .seal(&keys.secrets)
        .ok_or_else(|| Status::internal("the backup cannot be sealed"))?;
    control
        .audit(access.author(), Kind::Backup, None, "took a backup")
        .await;
    Ok(BackupFile { text })
}

pub async fn restore(
    control: &Control,
    access: &Access,
    keys: Arc<Keys>,
    request: RestoreRequest,
) -> Result<Outcome, Status> {
    let backup = Backup::open(&request.backup, &keys.secrets).map_err(invalid)?;
    let (trust, stored) = store::decode(&backup.records).map_err(|record| {
        invalid(format_args!(
            "the backup's {record} record is of a newer muster; upgrade the coordinator"
        ))
    })?;
    let applied = stored
        .applied
        .clone()
        .ok_or_else(|| invalid("the backup has no spec"))?;
    let operators = trust.operators.unwrap_or_default();
    let message = describe(
        backup.taken,
        applied.generation,
        &stored,
        &operators,
        &request,
    );

    let options = ApplyOptions {
        provenance: Provenance {
            by: access.name(),
            set_keys: applied.provenance.set_keys.clone(),
            rollback_to: Some(applied.generation),
            ..Provenance::default()
        },
        ..ApplyOptions::default()
    };

    let restored = control.act(access.action(Kind::Backup, None), move |state| {
        if !state.restore(keys.clone(), stored, request.operators.then_some(operators)) {
            return Err(Status::failed_precondition(NOT_EMPTY));
        }
        if request.apply {
            let checked = Checked {
                spec: applied.spec,
                inputs: applied.inputs,
                warnings: Default::default(),
            };
            state.apply(checked, keys, options).map_err(invalid)?;
        }
        Ok((
            Outcome {
                message: message.clone(),
            },
            message,
        ))
    });
    restored.await
}

/// Says what a restore does, for the operator and for the audit trail.
fn describe(
    taken: Time,
    generation: u64,
    stored: &Stored,
    operators: &Operators,
    request: &RestoreRequest,
) -> String {
    let taken = humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + taken.since(Time(0)));
    let mut text = format!(
        "restored the backup of {taken}, which had spec {generation}, {} nodes and {} revoked keys",
        stored.nodes.len(),
        stored.retired.len()
    );
    if !operators.is_empty() {
        let names = Vec::from_iter(operators.keys().map(ToString::to_string)).join(", ");
        text += &if request.operators {
            format!("; these teammates are let in again: {names}")
        } else {
            format!(
                "; its teammates ({names}) are not let in, since they may have been revoked since"
            )
        };
    }
    text += if request.apply {
        "; its spec is applied, and what would disrupt a node is held"
    } else {
        "; no node is touched until `muster apply`"
    };
    text
}

//! `cluster restore` and `cluster recover`: first a preview, and then the confirmed request.

use muster_core::planner::{Planner, RestoreSource};
use muster_proto::Digest;
use muster_proto::v1::restore_cluster_request::Source;
use muster_proto::v1::{RestoreClusterRequest, RestoreClusterResponse};
use tonic::Status;

use super::access::Access;
use super::{NO_SPEC, invalid, snapshots};
use crate::archive::Archive;
use crate::control::{Control, State};
use crate::history::Kind;

pub async fn restore_cluster(
    control: &Control,
    archive: &Archive,
    access: &Access,
    request: RestoreClusterRequest,
) -> Result<RestoreClusterResponse, Status> {
    let Some(source) = request.source else {
        let of_spec = |state: &State| RestoreClusterResponse {
            needs_spec: state.planner().is_none(),
            replaceable_spec: state
                .planner()
                .and_then(Planner::spec_for_restore)
                .unwrap_or(0),
            ..RestoreClusterResponse::default()
        };
        return Ok(control.read(of_spec).await?);
    };
    // This comes first, since the caller repeats its call until the servers have reported, and
    // verifying a snapshot takes a while.
    control.read(|state| planner_of(state).map(drop)).await??;
    let source = match source {
        Source::Snapshot(name) => {
            let snapshot = snapshots::for_restore(control, archive, &name).await?;
            RestoreSource::Snapshot(Box::new(snapshot))
        }
        Source::Survivor(name) => RestoreSource::Survivor(name.parse().map_err(invalid)?),
    };
    if request.confirmation.is_empty() {
        return preview(control, source).await;
    }
    let confirmed = request.confirmation.parse().map_err(invalid)?;
    begin(control, access, source, confirmed).await
}

fn planner_of(state: &State) -> Result<&Planner, Status> {
    let planner = state
        .planner()
        .ok_or_else(|| Status::failed_precondition(NO_SPEC))?;
    if planner.awaits_servers(state.now()) {
        return Err(Status::unavailable(
            "it is waiting for the servers to say what is on their disks",
        ));
    }
    Ok(planner)
}

async fn preview(
    control: &Control,
    source: RestoreSource,
) -> Result<RestoreClusterResponse, Status> {
    let previewed = control.read(move |state| {
        planner_of(state)?
            .preview_restore(&source, state.now())
            .map_err(|declined| Status::failed_precondition(declined.to_string()))
    });
    let preview = previewed.await??;
    Ok(RestoreClusterResponse {
        consequences: preview.consequences,
        confirmation: preview.confirmation.to_string(),
        ..RestoreClusterResponse::default()
    })
}

async fn begin(
    control: &Control,
    access: &Access,
    source: RestoreSource,
    confirmed: Digest,
) -> Result<RestoreClusterResponse, Status> {
    let action = access.action(Kind::ClusterRestore, None);
    let begun = control.act(action, move |state| {
        let message = state
            .with_planner(|planner, now| planner.restore_cluster(&source, confirmed, now))
            .ok_or_else(|| Status::failed_precondition(NO_SPEC))?
            .map_err(|declined| Status::failed_precondition(declined.to_string()))?;
        // The lost servers' places are free now.
        state.wake_pending_machines();
        let response = RestoreClusterResponse {
            message: message.clone(),
            ..RestoreClusterResponse::default()
        };
        Ok((response, message))
    });
    begun.await
}

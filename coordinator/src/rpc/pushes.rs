//! Release files and packs on their way in from an operator. None passes through the control loop.

use std::collections::BTreeSet;

use muster_proto::partial::PartialError;
use muster_proto::v1::{OfferResponse, PushRequest};
use tonic::{Status, Streaming};

use super::transfer::{STALL_LIMIT, digest, unreadable};
use crate::artifacts::Artifacts;
use crate::control::Control;

fn unwritten(error: PartialError) -> Status {
    Status::failed_precondition(match error {
        PartialError::Disk { .. } => format!("the coordinator {error}"),
        PartialError::Mismatch { .. } => format!("{error}; download it again"),
    })
}

pub async fn offer(
    control: &Control,
    artifacts: &Artifacts,
    offered: &[String],
) -> Result<OfferResponse, Status> {
    let offered: BTreeSet<_> = offered
        .iter()
        .map(|text| digest(text))
        .collect::<Result<_, _>>()?;
    let applied = control
        .read(|state| {
            BTreeSet::from_iter(
                state
                    .planner()
                    .into_iter()
                    .flat_map(|planner| planner.artifacts()),
            )
        })
        .await?;
    artifacts
        .keep_only(&(&offered | &applied))
        .await
        .map_err(unreadable)?;
    let mut response = OfferResponse::default();
    for digest in offered {
        artifacts
            .discard_if_damaged(digest)
            .await
            .map_err(unreadable)?;
        if let Some(bytes_present) = artifacts.missing(digest).await {
            response.missing.insert(digest.to_string(), bytes_present);
        }
    }
    Ok(response)
}

pub async fn receive(
    artifacts: &Artifacts,
    mut messages: Streaming<PushRequest>,
) -> Result<(), Status> {
    let first = messages
        .message()
        .await?
        .ok_or_else(|| Status::invalid_argument("no file was named"))?;
    let mut incoming = artifacts
        .receive(digest(&first.sha256)?)
        .await
        .map_err(unwritten)?;
    if first.offset == 0 {
        incoming.partial.start_over().await.map_err(unwritten)?;
    } else if first.offset != incoming.partial.length() {
        return Err(Status::unavailable(
            "another push of this file came between",
        ));
    }
    let size = first.size;
    let mut next = Some(first);
    while let Some(PushRequest { data, .. }) = next {
        incoming.partial.append(data).await.map_err(unwritten)?;
        if incoming.partial.length() >= size {
            return incoming.finish().await.map_err(unwritten);
        }
        next = match tokio::time::timeout(STALL_LIMIT, messages.message()).await {
            Ok(Ok(message)) => message,
            Ok(Err(_)) | Err(_) => None,
        };
    }
    incoming.partial.keep().await.map_err(unwritten)?;
    Err(Status::unavailable("the file ended early"))
}

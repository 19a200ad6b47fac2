//! Writes a file whose step names its content by a digest.

use muster_proto::Digest;
use muster_proto::partial::PartialError;
use muster_proto::v1::{ContentReference, FetchRequest, FetchStep, FileStep};

use super::{FetchError, put_in_place, receive};
use crate::host::Host;
use crate::link::Route;
use crate::steps::{StepError, StepObserver, replace_file};
use crate::transcript::StepLog;

/// A file below this size comes over the link's own connection, and is held in memory.
pub const SMALL_FILE_BYTES: u64 = 256 << 10;

pub async fn write_referenced(
    host: &Host,
    route: &Route,
    file: &FileStep,
    reference: &ContentReference,
    observer: &mut impl StepObserver,
    log: &StepLog,
) -> Result<(), StepError> {
    let owner = host.owner(&file.owner)?;
    if host.holds_referenced(file, reference).await? {
        return Ok(());
    }
    let expected: Digest = reference.sha256.parse().map_err(|_| StepError::Unknown)?;
    if reference.size < SMALL_FILE_BYTES {
        let content = fetch_small(route, &file.path, expected)
            .await
            .map_err(FetchError::into_step_error)?;
        return replace_file(host, file, content, observer, log).await;
    }

    let step = FetchStep {
        path: file.path.clone(),
        mode: file.mode,
        name: file.path.clone(),
        sha256: reference.sha256.clone(),
        ..FetchStep::default()
    };
    let target = host.download_target(&file.path)?;
    let partial = receive(route, &step, Some(expected), &target, observer).await?;
    if let Some(owner) = owner {
        let given = partial.give_to(owner.user, owner.group).await;
        given.map_err(FetchError::from)?;
    }
    host.make_way_for_file(&file.path).await?;
    put_in_place(partial, &step, Some(expected), &target, observer).await?;
    log.write("written");
    Ok(())
}

async fn fetch_small(route: &Route, path: &str, expected: Digest) -> Result<Vec<u8>, FetchError> {
    let stopped = |status| FetchError::of_status(&status, path);
    let mut client = route
        .over_link()
        .ok_or_else(|| FetchError::Coordinator("the agent is not connected".into()))?;
    let request = FetchRequest {
        sha256: expected.to_string(),
        offset: 0,
    };
    let mut chunks = client.fetch(request).await.map_err(stopped)?.into_inner();
    let mut content = Vec::new();
    while (content.len() as u64) < SMALL_FILE_BYTES
        && let Some(chunk) = chunks.message().await.map_err(stopped)?
    {
        content.extend_from_slice(&chunk.data);
    }
    let found = Digest::of(&content);
    if found == expected {
        Ok(content)
    } else {
        Err(PartialError::Mismatch { found, expected }.into())
    }
}

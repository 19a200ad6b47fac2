//! Writes a file whose step names its content by a digest.

use std::collections::HashMap;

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
        let content = fetch_small(route, &file.path, reference, observer)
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

/// Small contents that have been fetched for the next steps of a plan, by their SHA-256.
pub type FetchedAhead = HashMap<String, Vec<u8>>;

/// Also fetches what the next steps will probably need, since a call costs more than a small file.
async fn fetch_small(
    route: &Route,
    path: &str,
    reference: &ContentReference,
    observer: &mut impl StepObserver,
) -> Result<Vec<u8>, FetchError> {
    let ahead = observer.fetched_ahead();
    if let Some(content) = ahead.and_then(|ahead| ahead.get(&reference.sha256)) {
        return Ok(content.clone());
    }
    let mut more = Vec::new();
    let mut size = reference.size;
    for upcoming in observer.upcoming_references().await {
        if upcoming.size < SMALL_FILE_BYTES - size {
            size += upcoming.size;
            more.push(upcoming);
        }
    }

    let stopped = |status| FetchError::of_status(&status, path);
    let mut client = route
        .over_link()
        .ok_or_else(|| FetchError::Coordinator("the agent is not connected".into()))?;
    let request = FetchRequest {
        sha256: reference.sha256.clone(),
        offset: 0,
        more_sha256: more.iter().map(|it| it.sha256.clone()).collect(),
    };
    let mut chunks = client.fetch(request).await.map_err(stopped)?.into_inner();
    let mut received = Vec::new();
    while received.len() as u64 <= size
        && let Some(chunk) = chunks.message().await.map_err(stopped)?
    {
        received.extend_from_slice(&chunk.data);
    }

    let mut rest = &received[..];
    let content = take_verified(&mut rest, reference)?;
    if let Some(ahead) = observer.fetched_ahead() {
        ahead.clear();
        for reference in more {
            // One that is damaged is fetched again by its own step, which can then say so.
            if let Ok(content) = take_verified(&mut rest, &reference) {
                ahead.insert(reference.sha256, content);
            }
        }
    }
    Ok(content)
}

fn take_verified(rest: &mut &[u8], reference: &ContentReference) -> Result<Vec<u8>, FetchError> {
    let ended_early = || FetchError::Coordinator("it ended early".into());
    let content = rest.split_off(..reference.size as usize);
    let content = content.ok_or_else(ended_early)?;
    let found = Digest::of(content);
    match reference.sha256.parse() {
        Ok(expected) if found == expected => Ok(content.to_vec()),
        Ok(expected) => Err(PartialError::Mismatch { found, expected }.into()),
        Err(bad) => Err(FetchError::Coordinator(bad.to_string())),
    }
}

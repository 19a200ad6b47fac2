//! A snapshot on its way in from the server that made it, and out to a server that is restoring.

use std::time::Duration;

use muster_core::model::SnapshotFile;
use muster_proto::v1::{Chunk, FetchRequest, UploadRequest, UploadedFile};
use muster_proto::{Digest, NodeName};
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tonic::{Status, Streaming};

use super::invalid;
use super::snapshots::settings;
use super::transfer::{Chunks, STALL_LIMIT};
use crate::archive::{Archive, ArchiveError, Hold};
use crate::artifacts::Transfer;
use crate::control::Control;
use crate::snapshots::{SnapshotWriter, WriteError};

/// An agent has read its files before it calls, so its first message follows at once.
const OPENING_LIMIT: Duration = Duration::from_secs(30);

/// The next message of a stream that must not end yet.
pub async fn next<T>(messages: &mut Streaming<T>, limit: Duration) -> Result<T, Status> {
    let message = tokio::time::timeout(limit, messages.message()).await;
    let message = message.map_err(|_| Status::unavailable("the transfer has stalled"))?;
    message?.ok_or_else(|| Status::unavailable("the transfer ended early"))
}

fn parse_file(file: UploadedFile) -> Result<(String, SnapshotFile), Status> {
    let described = SnapshotFile {
        sha256: file.sha256.parse().map_err(invalid)?,
        size: file.size,
    };
    Ok((file.name, described))
}

/// `key` is the digest of the caller's key, since a name can pass to another machine.
pub async fn receive(
    control: &Control,
    archive: &Archive,
    node: NodeName,
    key: Digest,
    mut messages: Streaming<UploadRequest>,
) -> Result<(), Status> {
    let opening = next(&mut messages, OPENING_LIMIT).await?;
    let ticket = opening.ticket;
    let expected = control
        .read(move |state| {
            let planner = state.planner().filter(|planner| planner.knows(key))?;
            planner.expected_snapshot(&node, &ticket)
        })
        .await?
        .ok_or_else(|| {
            Status::permission_denied("no upload with this ticket is expected from this node")
        })?;
    let files = opening.files.into_iter().map(parse_file);
    let files = files.collect::<Result<_, _>>()?;
    let settings = settings(control).await?;

    let _uploading = archive.wait_for_other_uploads().await;
    // A task runs again if its first result was lost.
    if let Ok(stored) = archive.open_verified(&expected.name, &settings).await
        && stored.snapshot().ca == expected.ca
    {
        return Ok(archive.tell_planner(control).await?);
    }
    let mut writer =
        SnapshotWriter::new(expected, files, &settings.secrets).map_err(ArchiveError::from)?;
    let incoming = archive.begin(writer.length()).await?;
    while !writer.is_complete() {
        let data = next(&mut messages, STALL_LIMIT).await?.data;
        block_in_place(|| writer.append(incoming.file(), &data)).map_err(|error| match error {
            WriteError::Content(problem) => ArchiveError::Refused(problem),
            WriteError::Disk(cause) => ArchiveError::Disk(cause),
        })?;
    }
    let what = "the snapshot, as read back from the coordinator's disk,".to_owned();
    archive.commit(incoming, what, Hold::No, &settings).await?;
    Ok(archive.tell_planner(control).await?)
}

/// One file of a snapshot, which a node may fetch.
pub struct Granted {
    snapshot: String,
    digest: Digest,
}

/// `None` unless the node is restoring from a snapshot that has the requested file.
pub async fn grant(
    control: &Control,
    node: NodeName,
    request: &FetchRequest,
) -> Result<Option<Granted>, Status> {
    let digest = request.sha256.parse().map_err(invalid)?;
    let granted = control.read(move |state| {
        let snapshot = state.planner()?.snapshot_for(&node, digest)?.name.clone();
        Some(Granted { snapshot, digest })
    });
    Ok(granted.await?)
}

/// Sends the file in plain text, from `offset` on.
pub async fn send(
    control: &Control,
    archive: &Archive,
    granted: Granted,
    offset: u64,
    transfer: Transfer,
) -> Result<Chunks, Status> {
    let settings = settings(control).await?;
    let file = match archive.open_verified(&granted.snapshot, &settings).await {
        Ok(file) => file,
        // This coordinator may have taken over in the middle of the restore.
        Err(_) => archive
            .obtain(&granted.snapshot, Hold::ForRestore, &settings)
            .await
            // An agent would take NOT_FOUND for a release file that nobody has pushed.
            .map_err(|error| Status::failed_precondition(error.to_string()))?,
    };
    let mut inner_files = file.snapshot().files.iter();
    let (name, size) = inner_files
        .find(|(_, inner)| inner.sha256 == granted.digest)
        .map(|(name, inner)| (name.clone(), inner.size))
        .ok_or_else(|| {
            Status::failed_precondition(format!(
                "the snapshot {} has been replaced since the restore began",
                granted.snapshot
            ))
        })?;

    let archive = archive.clone();
    let (sender, chunks) = mpsc::channel(1);
    tokio::spawn(async move {
        let _transfer = transfer;
        let mut offset = offset;
        loop {
            let data = match block_in_place(|| file.read(&name, offset)) {
                Ok(data) => data,
                Err(problem) => {
                    // This marks the file as damaged, so that the next try gets the bucket's copy.
                    let _ = archive.verify(&granted.snapshot, &settings).await;
                    let words = format!("the snapshot {} {problem}", granted.snapshot);
                    let failure = Err(Status::data_loss(words));
                    let _ = sender.send_timeout(failure, STALL_LIMIT).await;
                    return;
                }
            };
            offset += data.len() as u64;
            let chunk = Chunk {
                size,
                data: data.into(),
            };
            if sender.send_timeout(Ok(chunk), STALL_LIMIT).await.is_err() || offset >= size {
                return;
            }
        }
    });
    Ok(chunks.into())
}

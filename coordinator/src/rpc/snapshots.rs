//! The calls of `muster snapshot`, and what a restore asks of the archive.

use std::io::Write;

use muster_core::model::Snapshot;
use muster_proto::v1::{Chunk, SaveSnapshotResponse, SnapshotEntry, SnapshotList};
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tonic::{Status, Streaming};

use super::NO_SPEC;
use super::access::Access;
use super::snapshot_transfer::next;
use super::transfer::{Chunks, STALL_LIMIT};
use crate::archive::{Archive, ArchiveError, Hold, Settings};
use crate::control::{Control, Stopped};
use crate::history::Kind;
use crate::snapshots::describe;

impl From<ArchiveError> for Status {
    fn from(error: ArchiveError) -> Self {
        match error {
            ArchiveError::Unknown(_) => Self::not_found(error.to_string()),
            _ => Self::failed_precondition(error.to_string()),
        }
    }
}

pub async fn settings(control: &Control) -> Result<Settings, Status> {
    Settings::read(control)
        .await?
        .ok_or_else(|| Status::failed_precondition(NO_SPEC))
}

/// The same, for a call that `--from-bucket` can replace.
async fn settings_for_reading(control: &Control) -> Result<Settings, Status> {
    Settings::read(control).await?.ok_or_else(|| {
        Status::failed_precondition(format!("{NO_SPEC}, or add --from-bucket to do without it"))
    })
}

/// Returns once the snapshot is on the coordinator's disk. It goes on if the caller hangs up.
pub async fn save(
    control: &Control,
    archive: &Archive,
    access: &Access,
) -> Result<SaveSnapshotResponse, Status> {
    let refused = |declined| Status::failed_precondition(format!("{declined}"));
    let asked = control.act(access.action(Kind::SnapshotCommand, None), move |state| {
        let (name, answer) = state
            .save_snapshot()
            .ok_or_else(|| Status::failed_precondition(NO_SPEC))?
            .map_err(refused)?;
        let text = format!("asked for the snapshot {name}");
        Ok(((name, answer), text))
    });
    let (name, answer) = asked.await?;
    answer.await.map_err(|_| Stopped)?.map_err(refused)?;
    let mut known = archive.known().snapshots.into_iter();
    let snapshot = known.find(|entry| entry.name == name).ok_or_else(|| {
        Status::failed_precondition(format!(
            "the server has finished, but the coordinator does not have {name}; run this again"
        ))
    })?;
    Ok(SaveSnapshotResponse {
        snapshot: Some(snapshot),
        has_bucket: settings(control).await?.has_bucket(),
    })
}

pub async fn list(control: &Control, archive: &Archive) -> Result<SnapshotList, Status> {
    let list = archive.list(&settings_for_reading(control).await?).await?;
    archive.tell_planner(control).await?;
    Ok(list)
}

/// Verifies the snapshot, and sends its file as it is.
pub async fn get(
    control: &Control,
    archive: &Archive,
    access: Access,
    name: &str,
) -> Result<Chunks, Status> {
    let settings = settings_for_reading(control).await?;
    let obtained = archive.obtain(name, Hold::No, &settings).await;
    archive.tell_planner(control).await?;
    let file = obtained?;
    let text = format!("fetched the snapshot {name}");
    control
        .audit(access.author(), Kind::SnapshotCommand, None, &text)
        .await;

    let (sender, chunks) = mpsc::channel(1);
    tokio::spawn(async move {
        let size = file.length();
        let mut offset = 0;
        while offset < size {
            let chunk = access.check().and_then(|()| {
                let data = block_in_place(|| file.read_sealed(offset))
                    .map_err(|problem| Status::data_loss(format!("the snapshot {problem}")))?;
                offset += data.len() as u64;
                let data = data.into();
                Ok(Chunk { size, data })
            });
            let has_failed = chunk.is_err();
            if sender.send_timeout(chunk, STALL_LIMIT).await.is_err() || has_failed {
                return;
            }
        }
    });
    Ok(chunks.into())
}

/// Takes a snapshot's file from an operator, and holds it for a restore.
pub async fn push(
    control: &Control,
    archive: &Archive,
    access: &Access,
    mut chunks: Streaming<Chunk>,
) -> Result<SnapshotEntry, Status> {
    let settings = settings(control).await?;
    let Chunk { size, mut data } = next(&mut chunks, STALL_LIMIT).await?;
    let incoming = archive.begin(size).await?;
    let mut missing = size;
    loop {
        access.check()?;
        missing = missing
            .checked_sub(data.len() as u64)
            .ok_or_else(|| Status::invalid_argument("the file has grown while it was sent"))?;
        block_in_place(|| incoming.file().write_all(&data)).map_err(ArchiveError::from)?;
        if missing == 0 {
            break;
        }
        data = next(&mut chunks, STALL_LIMIT).await?.data;
    }
    let what = "the file".to_owned();
    let snapshot = archive
        .commit(incoming, what, Hold::ForRestore, &settings)
        .await?;
    archive.tell_planner(control).await?;
    let text = format!("pushed the snapshot {}", snapshot.name);
    control
        .audit(access.author(), Kind::SnapshotCommand, None, &text)
        .await;
    Ok(SnapshotEntry {
        on_disk: true,
        ..describe(&snapshot)
    })
}

/// Verifies the whole snapshot, and has retention spare it for a day. If the disk has no good copy,
/// it gets the bucket's first.
pub async fn for_restore(
    control: &Control,
    archive: &Archive,
    name: &str,
) -> Result<Snapshot, Status> {
    let settings = settings(control).await?;
    let obtained = archive.obtain(name, Hold::ForRestore, &settings).await;
    archive.tell_planner(control).await?;
    Ok(obtained?.snapshot().clone())
}

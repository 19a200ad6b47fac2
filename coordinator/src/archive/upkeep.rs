//! The archive's work in the background: telling the planner what there is, retention, and the
//! copies in the bucket. Each round starts from what it finds, so it catches up after any outage.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use super::{Archive, ArchiveError, Settings, usable};
use crate::control::{Control, Stopped};

/// The folder is read this often, for files that someone has added, deleted or changed.
const FOLDER_PAUSE: Duration = Duration::from_secs(60);
/// Requests to a bucket cost money, so it is asked this seldom while nothing happens.
const BUCKET_PAUSE: Duration = Duration::from_secs(15 * 60);
/// The pause after a failure of the bucket doubles from the first of these to the second.
const FIRST_RETRY_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(60);

/// Runs until the control loop ends. A slow bucket never holds up the folder.
pub async fn keep_up(archive: Archive, control: Control) {
    let (news, bucket_news) = watch::channel(());
    tokio::select! {
        _ = tend_folder(&archive, &control, news) => {}
        _ = tend_bucket(&archive, &control, bucket_news) => {}
    }
}

/// Sends `news` when the bucket may have something to do.
async fn tend_folder(
    archive: &Archive,
    control: &Control,
    news: watch::Sender<()>,
) -> Result<Infallible, Stopped> {
    // Each `apply` sends the keys again.
    let mut applies = control.keys.clone();
    let mut last_seen = None;
    loop {
        applies.mark_unchanged();
        if let Some(settings) = Settings::read(control).await? {
            let scanned = archive.scan(&settings).await;
            // The first check of a large file takes a while, and the planner should not wait for it.
            archive.tell_planner(control).await?;
            if let Err(error) = scanned.and(archive.prune(&settings).await) {
                tracing::warn!("{error}");
            }
            archive.tell_planner(control).await?;

            let names = Vec::from_iter(usable(archive.0.folder.found()).map(|one| one.name));
            let seen = Some((names, settings.bucket, settings.ca, settings.keep));
            if seen != last_seen {
                last_seen = seen;
                news.send_replace(());
            }
        }
        tokio::select! {
            () = archive.0.arrived.notified() => {}
            () = sleep(FOLDER_PAUSE) => {}
            changed = applies.changed() => changed.map_err(|_| Stopped)?,
        }
    }
}

async fn tend_bucket(
    archive: &Archive,
    control: &Control,
    mut news: watch::Receiver<()>,
) -> Result<Infallible, Stopped> {
    let mut pause = BUCKET_PAUSE;
    let mut retry_pause = FIRST_RETRY_PAUSE;
    let mut last_failure = None;
    loop {
        tokio::select! {
            changed = news.changed() => changed.map_err(|_| Stopped)?,
            () = sleep(pause) => {}
        }
        let outcome = update_bucket(archive, control).await?;
        let failure = outcome.err().map(|error| error.to_string());
        if let Some(failure) = &failure {
            if last_failure.as_ref() != Some(failure) {
                tracing::warn!("{failure}");
            }
            pause = retry_pause;
            retry_pause = LONGEST_RETRY_PAUSE.min(retry_pause * 2);
        } else {
            pause = BUCKET_PAUSE;
            retry_pause = FIRST_RETRY_PAUSE;
        }
        last_failure.clone_from(&failure);
        let outcome = failure.map_or(Ok(()), Err);
        control
            .tell(move |state| {
                state.with_planner(|planner, _| planner.note_snapshot_copy(outcome));
            })
            .await?;
    }
}

/// Changes the bucket a step at a time, and lists it after each, until nothing is left to do.
async fn update_bucket(
    archive: &Archive,
    control: &Control,
) -> Result<Result<(), ArchiveError>, Stopped> {
    let mut before_last_step = None;
    while let Some(settings) = Settings::read(control).await? {
        let listed = archive.list_bucket(&settings).await;
        archive.tell_planner(control).await?;
        let (bucket, found) = match listed {
            Ok(Some(listed)) => listed,
            Ok(None) => break,
            Err(error) => return Ok(Err(error)),
        };
        // Without this, a bucket that drops what it is given would be sent it without end.
        let copies = Some(Vec::from_iter(usable(found.clone())));
        if copies == before_last_step {
            return Ok(Err(ArchiveError::BucketUnchanged));
        }
        before_last_step = copies;
        match archive.advance_bucket(&bucket, &found, &settings).await {
            Ok(true) => {}
            ended => return Ok(ended.map(drop)),
        }
    }
    Ok(Ok(()))
}

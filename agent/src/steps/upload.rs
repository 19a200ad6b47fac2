//! Sends files to the coordinator, in constant memory and on a connection of their own.

use std::time::Duration;

use muster_proto::text::{printable, transferred};
use muster_proto::v1::progress::State;
use muster_proto::v1::{UploadRequest, UploadStep, UploadedFile};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

use super::{StepError, StepObserver};
use crate::host::{FileError, Host, UploadSource};
use crate::link::Route;

const PROGRESS_PAUSE: Duration = Duration::from_secs(1);

pub async fn upload(
    host: &Host,
    route: &Route,
    step: &UploadStep,
    observer: &mut impl StepObserver,
) -> Result<(), StepError> {
    let mut opening = UploadRequest {
        ticket: step.ticket.clone(),
        ..UploadRequest::default()
    };
    let mut sources = Vec::new();
    for file in &step.files {
        match host.upload_source(&file.path).await? {
            Some(source) => {
                opening.files.push(UploadedFile {
                    name: file.name.clone(),
                    size: source.size,
                    sha256: source.sha256.to_string(),
                });
                sources.push(source);
            }
            None if file.optional => {}
            None => return Err(StepError::Missing(file.path.clone())),
        }
    }

    let mut client = route
        .dial()
        .await
        .map_err(|error| StepError::Upload(error.to_string()))?;
    let (sender, pieces) = mpsc::channel(1);
    let messages = tokio_stream::once(opening).chain(ReceiverStream::new(pieces));
    tokio::select! {
        // Once everything is sent, the result is the call's.
        Err(unreadable) = send_content(&sources, sender, observer) => Err(unreadable.into()),
        answer = client.upload(messages) => match answer {
            Ok(_) => Ok(()),
            Err(status) => Err(StepError::Upload(printable(status.message()))),
        },
    }
}

/// Stops early, with no error, if the call has ended.
async fn send_content(
    sources: &[UploadSource],
    sender: mpsc::Sender<UploadRequest>,
    observer: &mut impl StepObserver,
) -> Result<(), FileError> {
    let total = sources.iter().map(|source| source.size).sum();
    let mut sent = 0;
    let mut last_reported = Instant::now();
    for source in sources {
        let mut offset = 0;
        while offset < source.size {
            let piece = source.piece(offset).await?;
            offset += piece.len() as u64;
            sent += piece.len() as u64;
            let message = UploadRequest {
                data: piece.into(),
                ..UploadRequest::default()
            };
            if sender.send(message).await.is_err() {
                return Ok(());
            }
            if last_reported.elapsed() >= PROGRESS_PAUSE {
                last_reported = Instant::now();
                observer.report_progress(State::Running, &transferred(sent, total));
            }
        }
    }
    Ok(())
}

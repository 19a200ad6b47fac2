//! Brings a large file from the coordinator or the web, in constant memory.

mod referenced;
mod web;

use std::time::Duration;

use muster_proto::Digest;
use muster_proto::partial::{Partial, PartialError};
use muster_proto::text::transferred;
use muster_proto::v1::progress::State;
use muster_proto::v1::{Chunk, FetchRequest, FetchStep};
use tokio::time::Instant;
use tonic::codegen::Bytes;

pub use referenced::{FetchedAhead, SMALL_FILE_BYTES, write_referenced};
pub use web::leaves_machine;

use super::{StepError, StepObserver};
use crate::host::{DownloadTarget, Host};
use crate::link::Route;

const PROGRESS_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error(transparent)]
    Partial(#[from] PartialError),
    #[error("cannot download {url}: {cause:#}")]
    Web { url: String, cause: anyhow::Error },
    #[error("{url} lists no checksum for {name}; check the version and the architecture")]
    Unlisted { url: String, name: String },
    #[error("the transfer from the coordinator stopped: {0}")]
    Coordinator(String),
    #[error("the coordinator does not have {0} yet; `muster apply` pushes it")]
    NotPushed(String),
}

impl FetchError {
    fn of_status(status: &tonic::Status, name: &str) -> Self {
        match status.code() {
            tonic::Code::NotFound => Self::NotPushed(name.to_owned()),
            _ => Self::Coordinator(status.message().to_owned()),
        }
    }

    /// The step waits for a coordinator that is away or lacks the file, and fails for anything else.
    fn into_step_error(self) -> StepError {
        match self {
            Self::NotPushed(_) | Self::Coordinator(_) => StepError::Busy(self.to_string()),
            _ => self.into(),
        }
    }
}

/// A transfer in progress.
struct Transfer<'a, W> {
    partial: Partial,
    observer: &'a mut W,
    last_reported: Instant,
}

impl<W: StepObserver> Transfer<'_, W> {
    async fn take(&mut self, bytes: Bytes, size: u64) -> Result<(), PartialError> {
        self.partial.append(bytes).await?;
        if self.last_reported.elapsed() >= PROGRESS_PAUSE {
            self.last_reported = Instant::now();
            let length = self.partial.length();
            self.observer
                .report_progress(State::Running, &transferred(length, size.max(length)));
        }
        Ok(())
    }
}

pub async fn fetch(
    host: &Host,
    route: &Route,
    step: &FetchStep,
    observer: &mut impl StepObserver,
) -> Result<(), StepError> {
    let expected = match step.sha256.parse() {
        Ok(digest) => Some(digest),
        Err(_) if step.checksums_url.is_empty() => None,
        Err(_) => Some(web::checksum(step).await?),
    };
    let target = host.download_target(&step.path)?;
    let present = target.digest().await?;
    if present.is_some() && present == expected {
        return Ok(());
    }
    let partial = receive(route, step, expected, &target, observer).await?;
    put_in_place(partial, step, expected, &target, observer).await
}

/// Returns the whole file, which is beside its target and has yet to be verified.
async fn receive(
    route: &Route,
    step: &FetchStep,
    expected: Option<Digest>,
    target: &DownloadTarget,
    observer: &mut impl StepObserver,
) -> Result<Partial, StepError> {
    let partial = target
        .open_partial(expected)
        .await
        .map_err(FetchError::from)?;
    let mut transfer = Transfer {
        partial,
        observer,
        last_reported: Instant::now(),
    };
    while Some(transfer.partial.digest()) != expected {
        let before = transfer.partial.length();
        let ended = if step.url.is_empty() {
            from_coordinator(route, step, &mut transfer).await
        } else {
            web::download(step, &mut transfer).await
        };
        match ended {
            Ok(()) => break,
            // A cut is no failure while each try gets further.
            Err(FetchError::Web { .. } | FetchError::Coordinator(_))
                if expected.is_some() && transfer.partial.length() > before => {}
            Err(error) => {
                transfer.partial.keep().await.map_err(FetchError::from)?;
                return Err(error.into_step_error());
            }
        }
    }
    Ok(transfer.partial)
}

async fn put_in_place(
    partial: Partial,
    step: &FetchStep,
    expected: Option<Digest>,
    target: &DownloadTarget,
    observer: &mut impl StepObserver,
) -> Result<(), StepError> {
    let created = if target.exists() {
        None
    } else {
        Some(step.path.as_str())
    };
    observer.before_change(created).await?;
    partial
        .finish_as(expected, target.name(), step.mode)
        .await
        .map_err(FetchError::from)?;
    Ok(())
}

async fn from_coordinator(
    route: &Route,
    step: &FetchStep,
    transfer: &mut Transfer<'_, impl StepObserver>,
) -> Result<(), FetchError> {
    let stopped = |status| FetchError::of_status(&status, &step.name);
    let mut client = route
        .dial()
        .await
        .map_err(|error| FetchError::Coordinator(error.to_string()))?;
    let request = FetchRequest {
        sha256: step.sha256.clone(),
        offset: transfer.partial.length(),
        more_sha256: Vec::new(),
    };
    let mut chunks = client.fetch(request).await.map_err(stopped)?.into_inner();
    while let Some(Chunk { size, data }) = chunks.message().await.map_err(stopped)? {
        transfer.take(data, size).await?;
        if transfer.partial.length() >= size {
            return Ok(());
        }
    }
    Err(FetchError::Coordinator("it ended early".into()))
}

//! Why a step is not done, in words that are safe to report.

use muster_proto::Secret;
use muster_proto::task::Cause;
use muster_proto::v1::Text;

use super::fetch::FetchError;
use crate::host::{FileError, ProcessError};
use crate::probes::http;

/// How much of a failed command's output goes into a report.
const TAIL_LINES: usize = 12;
const TAIL_LINE_CHARS: usize = 400;

#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Process(#[from] ProcessError),
    #[error("the new content was refused and the old file kept: {0}")]
    Invalid(ProcessError),
    #[error(transparent)]
    Http(#[from] http::HttpError),
    #[error("{url} answered {status}")]
    HttpStatus {
        url: String,
        status: u16,
        body: String,
    },
    #[error("{0} does not exist")]
    Missing(String),
    #[error(transparent)]
    Fetch(#[from] FetchError),
    #[error("the upload to the coordinator failed: {0}")]
    Upload(String),
    #[error("{0}")]
    Busy(String),
    #[error("gave up after {seconds} s: {reason}")]
    WaitedOut {
        seconds: u32,
        reason: String,
        log: String,
    },
    #[error("the service {service} keeps exiting")]
    Crashing { service: String, log: String },
    #[error("the coordinator no longer wants it")]
    Withdrawn,
    #[error("this agent is too old for it; put a newer muster-agent in the image")]
    Unknown,
}

impl StepError {
    pub fn cause(&self) -> Cause {
        match self {
            Self::Process(ProcessError::Failed { status, .. }) => {
                status.code().map_or(Cause::Other, Cause::Exited)
            }
            Self::Process(ProcessError::TimedOut { .. }) | Self::WaitedOut { .. } => {
                Cause::TimedOut
            }
            Self::Withdrawn => Cause::Withdrawn,
            _ => Cause::Other,
        }
    }

    /// The message and the last lines of output, with the given secrets masked.
    pub fn describe(&self, secrets: &[&Secret]) -> String {
        let mask = |text: &str| Text::marking(text, secrets).masked();
        let streams = match self {
            Self::Process(error) | Self::Invalid(error) => error
                .output()
                .map_or(Vec::new(), |output| vec![&output.stdout, &output.stderr]),
            Self::WaitedOut { log, .. }
            | Self::Crashing { log, .. }
            | Self::HttpStatus { body: log, .. } => vec![log],
            _ => Vec::new(),
        };
        // Masked before it is cut, so that no half of a secret gets through.
        let streams = streams.into_iter().map(|stream| mask(stream));
        let said = streams.collect::<Vec<_>>().join("\n");
        let lines: Vec<_> = said
            .lines()
            .filter(|line| !line.trim().is_empty())
            .collect();
        let tail = lines[lines.len().saturating_sub(TAIL_LINES)..].iter();
        let tail = tail.map(|line| line.chars().take(TAIL_LINE_CHARS).collect::<String>());
        std::iter::once(mask(&self.to_string()))
            .chain(tail)
            .collect::<Vec<_>>()
            .join("\n")
    }
}

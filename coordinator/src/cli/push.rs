//! Pushes the release files that the coordinator lacks, going on where an earlier push stopped.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use muster_core::model::Packs;
use muster_proto::Digest;
use muster_proto::text::transferred;
use muster_proto::v1::{OfferRequest, PushRequest};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::progress::{Progress, announcing_delay};
use crate::client::{Client, ClientError};
use crate::file_chunks::FileChunks;

const PROGRESS_PAUSE: Duration = Duration::from_secs(2);
const BUSY: &str = "the coordinator is checking its release files, or taking another operator's";

/// The words in which an error says how things stand, and how to go on.
pub struct Situation {
    pub so_far: &'static str,
    pub remedy: &'static str,
}

pub const AFTER_APPLY: Situation = Situation {
    so_far: "the spec is applied",
    remedy: "apply it again",
};

pub const BEFORE_APPLY: Situation = Situation {
    so_far: "the spec is not applied",
    remedy: "apply it again",
};

/// A spec's large sources, in a private folder that is deleted when this is dropped.
pub struct PackFolder {
    /// `None` if there are no packs.
    folder: Option<tempfile::TempDir>,
    files: BTreeMap<String, Digest>,
}

impl PackFolder {
    pub fn write(packs: Packs) -> anyhow::Result<Self> {
        const NO_ROOM: &str =
            "the large sources cannot be packed; set TMPDIR to a folder with room";
        let mut files = BTreeMap::new();
        if packs.is_empty() {
            return Ok(Self {
                folder: None,
                files,
            });
        }
        let folder = tempfile::Builder::new()
            .prefix("muster-sources-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()
            .context(NO_ROOM)?;
        let count = packs.len();
        for (index, (digest, bytes)) in packs.into_iter().enumerate() {
            let name = format!("{:03}-of-{count}", index + 1);
            std::fs::write(folder.path().join(&name), bytes).context(NO_ROOM)?;
            files.insert(name, digest);
        }
        Ok(Self {
            folder: Some(folder),
            files,
        })
    }

    pub async fn push(
        &self,
        client: &Client,
        situation: Situation,
        patience: Duration,
        progress: &mut Progress,
    ) -> anyhow::Result<()> {
        let Some(folder) = &self.folder else {
            return Ok(());
        };
        push(
            client,
            folder.path(),
            &self.files,
            situation,
            patience,
            progress,
        )
        .await
    }
}

/// `patience` is for a coordinator that is away or busy; a transfer may take as long as it needs.
pub async fn push(
    client: &Client,
    folder: &Path,
    files: &BTreeMap<String, Digest>,
    Situation { so_far, remedy }: Situation,
    patience: Duration,
    progress: &mut Progress,
) -> anyhow::Result<()> {
    let mut advanced_at = Instant::now();
    let mut last_missing = None;
    loop {
        let offer = OfferRequest {
            sha256: files.values().map(ToString::to_string).collect(),
        };
        let offered = async {
            Ok::<_, ClientError>(
                client
                    .connect()
                    .await?
                    .offer(offer)
                    .await?
                    .into_inner()
                    .missing,
            )
        };
        let offered = announcing_delay(offered, || progress.say(format!("waiting: {BUSY}")));
        let Ok(answer) = tokio::time::timeout(patience, offered).await else {
            bail!("{so_far}, but {BUSY}; {remedy} to push any that are missing");
        };
        let error = match answer {
            Ok(missing) => {
                let next = files.iter().find_map(|(name, digest)| {
                    Some((name, *digest, *missing.get(&digest.to_string())?))
                });
                let Some((name, digest, offset)) = next else {
                    return Ok(());
                };
                if last_missing.as_ref() != Some(&missing) {
                    last_missing = Some(missing);
                    advanced_at = Instant::now();
                }
                let path = folder.join(name);
                let what = || {
                    format!(
                        "{so_far}, and the nodes need {}, which cannot be pushed",
                        path.display()
                    )
                };
                match push_file(client, &path, digest, offset, progress)
                    .await
                    .with_context(what)?
                {
                    Ok(()) => continue,
                    Err(error) if error.is_transient() => error,
                    Err(error) => return Err(anyhow::Error::new(error).context(what())),
                }
            }
            // One that is too old to take files has none to delete either.
            Err(ClientError::Refused(_)) if files.is_empty() => return Ok(()),
            Err(error) => error,
        };
        if advanced_at.elapsed() > patience {
            bail!("{so_far}, and the release files are not all pushed: {error}; {remedy} to go on");
        }
        progress.wait_if_transient(error).await?;
    }
}

/// The outer error is this machine's, and the inner one the coordinator's.
async fn push_file(
    client: &Client,
    path: &Path,
    digest: Digest,
    offset: u64,
    progress: &mut Progress,
) -> std::io::Result<Result<(), ClientError>> {
    let mut chunks = FileChunks::open(path, offset).await?;
    let (sender, messages) = mpsc::channel(1);
    let feed = async {
        let size = chunks.size;
        let mut sent = offset;
        let mut reported_at: Option<Instant> = None;
        loop {
            if reported_at.is_none_or(|at| at.elapsed() >= PROGRESS_PAUSE) {
                reported_at = Some(Instant::now());
                progress.say(format!(
                    "pushing {}: {}",
                    path.display(),
                    transferred(sent, size)
                ));
            }
            let data = chunks.next().await?;
            let length = data.len() as u64;
            let message = PushRequest {
                sha256: digest.to_string(),
                offset: sent,
                size,
                data,
            };
            sent += length;
            let call_has_ended = sender.send(message).await.is_err();
            if call_has_ended || length == 0 || sent >= size {
                // This ends the stream. The result is then the call's.
                drop(sender);
                return std::future::pending().await;
            }
        }
    };
    let call = async {
        client
            .connect()
            .await?
            .push(ReceiverStream::new(messages))
            .await?;
        Ok(())
    };
    tokio::select! {
        unreadable = feed => unreadable,
        pushed = call => Ok(pushed),
    }
}

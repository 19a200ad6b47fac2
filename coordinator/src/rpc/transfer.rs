//! Release files and the spec's files on their way out to nodes. None passes through the control loop.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use muster_core::model::PackedFile;
use muster_proto::Digest;
use muster_proto::changes::MAX_MORE_CONTENTS;
use muster_proto::v1::{Chunk, FetchRequest};
use prost::bytes::Bytes;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::artifacts::{Artifacts, Transfer};
use crate::file_chunks::FileChunks;

/// A peer that takes or sends nothing for this long loses its transfer. It can resume later.
pub const STALL_LIMIT: Duration = Duration::from_secs(60);

/// A file up to this size is one message, and does not wait for other transfers to end.
const UNQUEUED_BYTES: u64 = 16 << 10;
/// Each message is copied for its stream, and thousands of nodes may ask at once.
const MEMORY_CHUNK_BYTES: usize = 32 << 10;

pub const NOT_PUSHED: &str = "no operator has pushed this file";

pub type Chunks = ReceiverStream<Result<Chunk, Status>>;

pub fn digest(text: &str) -> Result<Digest, Status> {
    text.parse()
        .map_err(|bad| Status::invalid_argument(format!("{bad}")))
}

pub fn unreadable(cause: std::io::Error) -> Status {
    match cause.kind() {
        std::io::ErrorKind::NotFound => Status::not_found(NOT_PUSHED),
        _ => Status::failed_precondition(format!(
            "the coordinator cannot use its folder of release files: {cause}"
        )),
    }
}

/// What a caller has asked for.
pub enum Origin {
    ReleaseFile(Digest),
    /// Files of the spec, one after the other.
    Contents(VecDeque<Content>),
}

pub enum Content {
    InMemory(Bytes),
    Packed(PackedFile),
}

impl Origin {
    pub fn release_file(request: &FetchRequest) -> Result<Self, Status> {
        if !request.more_sha256.is_empty() {
            return Err(Status::not_found(NOT_PUSHED));
        }
        digest(&request.sha256).map(Self::ReleaseFile)
    }
}

pub fn check_count(request: &FetchRequest) -> Result<(), Status> {
    if request.more_sha256.len() > MAX_MORE_CONTENTS {
        return Err(Status::invalid_argument(
            "too many files are asked for at once",
        ));
    }
    Ok(())
}

impl Content {
    fn size(&self) -> u64 {
        match self {
            Self::InMemory(bytes) => bytes.len() as u64,
            Self::Packed(packed) => packed.size,
        }
    }

    async fn open(self, artifacts: &Artifacts, offset: u64) -> io::Result<Open> {
        Ok(match self {
            Self::InMemory(bytes) => Open::Memory(bytes.slice(bytes.len().min(offset as usize)..)),
            Self::Packed(packed) => {
                let part = packed.offset..packed.offset.saturating_add(packed.size);
                Open::File(FileChunks::open_part(&artifacts.path(packed.pack), part, offset).await?)
            }
        })
    }
}

enum Open {
    File(FileChunks),
    /// The bytes that are left.
    Memory(Bytes),
}

impl Open {
    async fn next(&mut self) -> io::Result<Bytes> {
        match self {
            Self::File(file) => file.next().await,
            Self::Memory(left) => Ok(left.split_to(left.len().min(MEMORY_CHUNK_BYTES))),
        }
    }
}

struct Reader {
    artifacts: Artifacts,
    current: Open,
    later: VecDeque<Content>,
    /// Of all the files together.
    size: u64,
}

impl Reader {
    async fn open(artifacts: Artifacts, origin: Origin, offset: u64) -> io::Result<Self> {
        let (current, later, size) = match origin {
            Origin::ReleaseFile(digest) => {
                let file = FileChunks::open(&artifacts.path(digest), offset).await?;
                let size = file.size;
                (Open::File(file), VecDeque::new(), size)
            }
            Origin::Contents(mut contents) => {
                let size = contents.iter().map(Content::size).sum();
                let first = contents.pop_front().ok_or(io::ErrorKind::NotFound)?;
                (first.open(&artifacts, offset).await?, contents, size)
            }
        };
        Ok(Self {
            artifacts,
            current,
            later,
            size,
        })
    }

    /// Returns an empty chunk at the end of the last file.
    async fn next(&mut self) -> Result<Chunk, Status> {
        let mut data = self.next_piece().await.map_err(unreadable)?;
        if !self.later.is_empty() && data.len() < MEMORY_CHUNK_BYTES {
            // Small files share a message.
            let mut gathered = Vec::from(data);
            while gathered.len() < MEMORY_CHUNK_BYTES {
                let piece = self.next_piece().await.map_err(unreadable)?;
                if piece.is_empty() {
                    break;
                }
                gathered.extend_from_slice(&piece);
            }
            data = gathered.into();
        }
        Ok(Chunk {
            size: self.size,
            data,
        })
    }

    async fn next_piece(&mut self) -> io::Result<Bytes> {
        loop {
            let piece = self.current.next().await?;
            if !piece.is_empty() {
                return Ok(piece);
            }
            let Some(next) = self.later.pop_front() else {
                return Ok(piece);
            };
            self.current = next.open(&self.artifacts, 0).await?;
        }
    }
}

pub async fn send(
    artifacts: Artifacts,
    transfer: Transfer,
    origin: Origin,
    offset: u64,
) -> Result<Chunks, Status> {
    let mut reader = Reader::open(artifacts.clone(), origin, offset)
        .await
        .map_err(unreadable)?;
    let (sender, chunks) = mpsc::channel(1);
    if reader.size <= UNQUEUED_BYTES {
        // The channel is new, and has room.
        let _ = sender.try_send(reader.next().await);
        return Ok(chunks.into());
    }
    tokio::spawn(async move {
        let _transfer = transfer;
        let _permit = tokio::select! {
            permit = artifacts.acquire_reader() => permit,
            () = sender.closed() => return,
        };
        loop {
            let chunk = reader.next().await;
            let last = !chunk.as_ref().is_ok_and(|chunk| !chunk.data.is_empty());
            if sender.send_timeout(chunk, STALL_LIMIT).await.is_err() || last {
                return;
            }
        }
    });
    Ok(chunks.into())
}

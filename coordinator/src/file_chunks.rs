//! Reads a release file in chunks that each fit one gRPC message.

use std::io::{self, Read, Seek};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use muster_proto::partial::CHUNK_BYTES;
use prost::bytes::Bytes;

pub struct FileChunks {
    file: Arc<std::fs::File>,
    /// The size of the whole file, or of the part that is read, in bytes.
    pub size: u64,
    left: u64,
}

impl FileChunks {
    /// The first chunk begins at `offset`.
    pub async fn open(path: &Path, offset: u64) -> io::Result<Self> {
        Self::open_part(path, 0..u64::MAX, offset).await
    }

    /// The same for a part of the file, from whose start `offset` counts.
    pub async fn open_part(path: &Path, part: Range<u64>, offset: u64) -> io::Result<Self> {
        let path = path.to_owned();
        let open = move || {
            let mut file = std::fs::File::open(path)?;
            let size = file
                .metadata()?
                .len()
                .min(part.end)
                .saturating_sub(part.start);
            let offset = offset.min(size);
            file.seek(io::SeekFrom::Start(part.start + offset))?;
            Ok(Self {
                file: file.into(),
                size,
                left: size - offset,
            })
        };
        tokio::task::spawn_blocking(open).await?
    }

    /// Returns an empty chunk at the end.
    pub async fn next(&mut self) -> io::Result<Bytes> {
        let file = self.file.clone();
        let wanted = self.left.min(CHUNK_BYTES as u64);
        // Tokio's own file would read into a buffer of its own, and copy that.
        let read = move || {
            let mut data = Vec::with_capacity(wanted as usize);
            (&*file).take(wanted).read_to_end(&mut data)?;
            io::Result::Ok(Bytes::from(data))
        };
        let data = tokio::task::spawn_blocking(read).await??;
        self.left -= data.len() as u64;
        Ok(data)
    }
}

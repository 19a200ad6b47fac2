//! Reads a release file in chunks that each fit one gRPC message.

use std::collections::VecDeque;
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
    /// The chunks that have been handed out, oldest first. The allocator gives free pages back at
    /// once, so a new buffer for each chunk would cost a page fault for each of its pages.
    handed_out: VecDeque<Bytes>,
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
                handed_out: VecDeque::new(),
            })
        };
        tokio::task::spawn_blocking(open).await?
    }

    /// Returns an empty chunk at the end.
    pub async fn next(&mut self) -> io::Result<Bytes> {
        let file = self.file.clone();
        let wanted = self.left.min(CHUNK_BYTES as u64);
        let mut data = self.empty_buffer();
        // Tokio's own file would read into a buffer of its own, and copy that.
        let read = move || {
            data.reserve_exact(wanted as usize);
            (&*file).take(wanted).read_to_end(&mut data)?;
            io::Result::Ok(Bytes::from(data))
        };
        let data = tokio::task::spawn_blocking(read).await??;
        self.left -= data.len() as u64;
        self.handed_out.push_back(data.clone());
        Ok(data)
    }

    /// Takes the buffer of the oldest chunk if nobody else holds that any more, or else a new one.
    fn empty_buffer(&mut self) -> Vec<u8> {
        let unused = self.handed_out.pop_front_if(|chunk| chunk.is_unique());
        let mut buffer = unused.map(Vec::from).unwrap_or_default();
        buffer.clear();
        buffer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_buffer_is_used_again_only_after_its_chunk_is_dropped() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let parts = [vec![1; CHUNK_BYTES], vec![2; CHUNK_BYTES], vec![3; 10]];
        std::fs::write(&file, parts.concat()).unwrap();
        let mut chunks = FileChunks::open(file.path(), 0).await.unwrap();

        let first = chunks.next().await.unwrap();
        let second = chunks.next().await.unwrap();
        assert!(first == parts[0]);
        let first_buffer = first.as_ptr();
        drop(first);

        let third = chunks.next().await.unwrap();
        assert_eq!(third.as_ptr(), first_buffer);
        assert_eq!(third, parts[2]);
        assert!(second == parts[1]);
        assert!(chunks.next().await.unwrap().is_empty());
    }
}

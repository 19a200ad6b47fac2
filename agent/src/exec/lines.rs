//! Turns one stream of a command into whole lines of text, masked and bounded.

use muster_proto::exec::OutputLimit;
use muster_proto::text::with_their_lines;
use muster_proto::v1::Text;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::transcript::Transcript;

/// As much as a pipe holds.
const READ_BYTES: usize = 64 << 10;

pub struct Lines<'a, F> {
    transcript: &'a Transcript,
    limit: OutputLimit,
    /// What has been read since the last line break.
    unfinished: Vec<u8>,
    pass_on: F,
}

impl<'a, F: FnMut(&str)> Lines<'a, F> {
    pub fn new(transcript: &'a Transcript, limit: usize, pass_on: F) -> Self {
        Self {
            transcript,
            limit: OutputLimit::new(limit),
            unfinished: Vec::new(),
            pass_on,
        }
    }

    /// Reads on beyond the limit, so that the command is never held up by a full pipe.
    pub async fn read(&mut self, stream: Option<impl AsyncRead + Unpin>) {
        let Some(mut stream) = stream else { return };
        let mut buffer = vec![0; READ_BYTES];
        while let Ok(count @ 1..) = stream.read(&mut buffer).await {
            let mut bytes = &buffer[..count];
            if self.limit.left() > 0
                && let Some(last_break) = bytes.iter().rposition(|byte| *byte == b'\n')
            {
                self.unfinished.extend(&bytes[..=last_break]);
                self.flush();
                bytes = &bytes[last_break + 1..];
            }
            self.unfinished.extend(bytes);
            if self.unfinished.len() > self.limit.left() {
                self.limit.discard(self.unfinished.len());
                self.unfinished.clear();
            }
        }
    }

    /// Passes on a last line that has no line break, and returns how many bytes were dropped.
    pub fn finish(mut self) -> u64 {
        self.flush();
        self.limit.dropped()
    }

    fn flush(&mut self) {
        // A task may have brought new secrets since the command began.
        let secrets = with_their_lines(self.transcript.secrets());
        let text = String::from_utf8_lossy(&self.unfinished);
        let masked = Text::marking(&text, &Vec::from_iter(&secrets)).masked();
        (self.pass_on)(self.limit.admit(&masked));
        self.unfinished.clear();
    }
}

//! The one way into a bundle. It masks everything, and bounds the total size.

use std::sync::atomic::{AtomicUsize, Ordering};

use muster_proto::text::printable_line;
use muster_proto::v1::bundle_part::Kind;
use muster_proto::v1::{BundleFile, BundlePart};
use serde::Serialize;
use serde_json::Value;

use crate::rpc::masking::Masker;
use crate::rpc::views::Sender;

/// Before compression.
const MAX_BYTES: usize = 256 << 20;

pub struct Writer {
    masker: Masker,
    parts: Sender<BundlePart>,
    bytes_left: AtomicUsize,
    /// How many files did not fit.
    left_out: AtomicUsize,
}

impl Writer {
    pub fn new(masker: Masker, parts: Sender<BundlePart>) -> Self {
        Self {
            masker,
            parts,
            bytes_left: AtomicUsize::new(MAX_BYTES),
            left_out: AtomicUsize::new(0),
        }
    }

    pub async fn json(&self, path: &str, content: &(impl Serialize + Sync)) {
        match serde_json::to_value(content) {
            Ok(mut value) => {
                self.clean_strings(&mut value);
                self.file(path, format!("{value:#}\n")).await;
            }
            Err(cause) => self.missing(&format!("{path}: {cause}")).await,
        }
    }

    pub async fn lines(&self, path: &str, lines: &[String]) {
        let content = lines.iter().map(|line| self.clean(line) + "\n").collect();
        self.file(path, content).await;
    }

    /// Says what the bundle lacks, and why.
    pub async fn missing(&self, text: &str) {
        self.send(Kind::Missing(self.clean(text))).await;
    }

    pub async fn finish(&self) {
        let count = self.left_out.load(Ordering::Relaxed);
        if count > 0 {
            let limit = MAX_BYTES >> 20;
            let text = format!("{count} more files: a bundle holds at most {limit} MiB");
            self.missing(&text).await;
        }
    }

    /// Strings are masked before they are encoded, since JSON may spell a secret differently.
    fn clean_strings(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.clean(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.clean_strings(item)),
            Value::Object(map) => map.values_mut().for_each(|item| self.clean_strings(item)),
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    fn clean(&self, text: &str) -> String {
        printable_line(&self.masker.mask_for_strangers(text))
    }

    async fn file(&self, path: &str, content: String) {
        let take_room = |left: usize| left.checked_sub(content.len());
        let room = self
            .bytes_left
            .try_update(Ordering::Relaxed, Ordering::Relaxed, take_room);
        if room.is_err() {
            self.left_out.fetch_add(1, Ordering::Relaxed);
            return;
        }
        let path = path.to_owned();
        self.send(Kind::File(BundleFile { path, content })).await;
    }

    async fn send(&self, kind: Kind) {
        // If the operator has hung up, the whole call is about to be dropped.
        let _ = self.parts.send(Ok(BundlePart { kind: Some(kind) })).await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn files_that_do_not_fit_are_left_out_and_counted() {
        let (parts, mut sent) = mpsc::channel(10);
        let writer = Writer {
            bytes_left: AtomicUsize::new(10),
            ..Writer::new(Masker::default(), parts)
        };
        for path in ["a", "b", "c"] {
            writer.lines(path, &["12345".to_owned()]).await;
        }
        writer.finish().await;
        let mut next = || sent.try_recv().unwrap().unwrap().kind.unwrap();
        assert!(matches!(next(), Kind::File(file) if file.path == "a"));
        assert!(matches!(next(), Kind::Missing(text) if text.starts_with("2 more files")));
    }
}

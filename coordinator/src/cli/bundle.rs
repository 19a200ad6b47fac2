//! `muster bundle`: packs the files that the coordinator sends into one archive.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, anyhow, bail};
use flate2::Compression;
use flate2::write::GzEncoder;
use muster_proto::text::printable_line;
use muster_proto::v1::bundle_part::Kind;
use muster_proto::v1::{BundlePart, BundleRequest};
use serde_json::json;
use tempfile::NamedTempFile;
use tonic::Streaming;

use super::args::Global;
use super::screen::counted;
use crate::client::ClientError;

const FOLDER: &str = "muster-bundle";
const MISSING_FILE: &str = "missing.txt";
/// How many lines of that file are also printed.
const PRINTED_MISSING: usize = 10;

pub async fn bundle(global: &Global, file: &Path) -> anyhow::Result<()> {
    let path = file.display();
    let taken = || anyhow!("{path} exists and is never overwritten; name another file");
    let unwritable = || format!("cannot write {path}");
    if file.symlink_metadata().is_ok() {
        return Err(taken());
    }
    let mut coordinator = global.viewer()?.connect_with_notice().await?;
    let parts = coordinator.bundle(BundleRequest {}).await;
    let parts = parts.map_err(|status| ClientError::of_new_call(status, "bundle"))?;

    let mut archive = Archive::beside(file).with_context(unwritable)?;
    let cut = tokio::select! {
        received = archive.receive(parts.into_inner()) => received.with_context(unwritable)?,
        _ = tokio::signal::ctrl_c() => bail!("interrupted; {path} was not written"),
    };
    if let Some(cause) = &cut {
        archive.missing.insert(0, format!("the rest: {cause}"));
    }
    let missing = archive.missing.clone();
    let files = archive.files;
    let written = archive.finish().with_context(unwritable)?;
    match written.persist_noclobber(file) {
        Ok(_) => {}
        Err(failed) if failed.error.kind() == ErrorKind::AlreadyExists => return Err(taken()),
        Err(failed) => return Err(failed.error).with_context(unwritable),
    }

    let mut text = format!("Wrote {path}, with {}.\n", counted(files, "file"));
    if !missing.is_empty() {
        text += "It lacks:\n";
    }
    for line in missing.iter().take(PRINTED_MISSING) {
        text += &format!("  {line}\n");
    }
    if missing.len() > PRINTED_MISSING {
        let more = missing.len() - PRINTED_MISSING;
        text += &format!("  and {more} more, which its {MISSING_FILE} lists\n");
    }
    global.answer(
        &json!({"file": file, "files": files, "missing": missing}),
        &text,
    )?;
    match cut {
        Some(cause) => bail!("{path} is incomplete: {cause}"),
        None => Ok(()),
    }
}

/// An archive in a temporary file, which only its owner can read.
struct Archive {
    tar: tar::Builder<GzEncoder<NamedTempFile>>,
    files: usize,
    missing: Vec<String>,
}

impl Archive {
    fn beside(file: &Path) -> io::Result<Self> {
        let temporary = NamedTempFile::new_in(file.parent().unwrap_or(Path::new(".")))?;
        Ok(Self {
            tar: tar::Builder::new(GzEncoder::new(temporary, Compression::default())),
            files: 0,
            missing: Vec::new(),
        })
    }

    /// Returns the cause if the stream was cut. What has come until then is still worth having.
    async fn receive(
        &mut self,
        mut parts: Streaming<BundlePart>,
    ) -> io::Result<Option<ClientError>> {
        loop {
            let part = match parts.message().await {
                Ok(Some(part)) => part,
                Ok(None) => return Ok(None),
                Err(status) => return Ok(Some(status.into())),
            };
            match part.kind {
                Some(Kind::File(file)) => {
                    self.append(&file.path, &file.content)?;
                    self.files += 1;
                }
                Some(Kind::Missing(text)) => self.missing.push(printable_line(&text)),
                None => {}
            }
        }
    }

    /// The tar builder refuses a path that leads out of the folder.
    fn append(&mut self, path: &str, content: &str) -> io::Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(now.as_secs());
        let path = format!("{FOLDER}/{path}");
        self.tar.append_data(&mut header, path, content.as_bytes())
    }

    fn finish(mut self) -> io::Result<NamedTempFile> {
        if !self.missing.is_empty() {
            let text = self.missing.join("\n") + "\n";
            self.append(MISSING_FILE, &text)?;
        }
        let file = self.tar.into_inner()?.finish()?;
        file.as_file().sync_all()?;
        Ok(file)
    }
}

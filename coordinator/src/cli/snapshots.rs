//! `muster snapshot`, and the snapshot files that a restore may start from.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use console::Term;
use muster_core::Reader;
use muster_core::model::{Inputs, SecretValue, Snapshot};
use muster_proto::v1::{
    Chunk, GetSnapshotRequest, ListSnapshotsRequest, SaveSnapshotRequest, SnapshotEntry,
    SnapshotList,
};
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::args::{Global, SnapshotCommand, SnapshotSource, SpecArgs};
use super::inputs::{FileReader, Purpose};
use super::progress::announcing_delay;
use super::screen::{Screen, plain, timestamp};
use super::{Usage, offline};
use crate::client::{Client, ClientError, Holder};
use crate::file_chunks::FileChunks;
use crate::secrets::Secrets;
use crate::snapshots::{
    self, Bucket, BucketAccess, BucketListing, SnapshotError, SnapshotReader, off_thread,
};

pub async fn snapshot(global: &Global, command: SnapshotCommand) -> anyhow::Result<()> {
    match command {
        SnapshotCommand::Save => save(global).await,
        SnapshotCommand::List(source) => list(global, source).await,
        SnapshotCommand::Get { name, file, source } => get(global, &name, &file, source).await,
    }
}

async fn save(global: &Global) -> anyhow::Result<()> {
    let mut coordinator = global.client()?.connect_with_notice().await?;
    let saving = coordinator.save_snapshot(SaveSnapshotRequest {});
    let announce = || tell!("waiting for a server to make the snapshot and upload it");
    let saved = announcing_delay(saving, announce).await;
    let saved = saved.map_err(ClientError::from)?.into_inner();
    let entry = saved.snapshot.unwrap_or_default();
    let mut text = format!(
        "Saved {} ({}) from {}.",
        entry.name,
        size(entry.size),
        entry.node
    );
    if saved.has_bucket && !entry.in_bucket {
        text += " The bucket's copy follows; `muster snapshot list` shows it.";
    }
    global.answer(&entry, &text)
}

async fn list(global: &Global, source: SnapshotSource) -> anyhow::Result<()> {
    let list = if source.from_bucket {
        let secrets = global.read_secrets()?;
        let bucket = open_bucket(global, source)?;
        let listing = bucket.list(&secrets, &BucketListing::default()).await?;
        snapshots::list(&BTreeMap::new(), &listing.found())
    } else {
        let mut coordinator = global.viewer()?.connect_with_notice().await?;
        let answer = coordinator
            .list_snapshots(ListSnapshotsRequest::default())
            .await;
        answer.map_err(ClientError::from)?.into_inner()
    };
    global.answer(&list, &show(&list, Screen::of(&Term::stdout())))
}

fn show(list: &SnapshotList, mut screen: Screen) -> String {
    let row = |entry: &SnapshotEntry| {
        let places = match (entry.on_disk, entry.in_bucket) {
            (true, true) => "disk, bucket",
            (true, false) => "disk",
            (false, _) => "bucket",
        };
        vec![
            plain(&entry.name),
            plain(timestamp(entry.taken_ms)),
            plain(size(entry.size)),
            plain(&entry.version),
            plain(&entry.occasion),
            plain(String::from_iter(entry.ca.chars().take(8))),
            plain(places),
        ]
    };
    if list.snapshots.is_empty() {
        screen.paragraph(0, plain("There is no usable snapshot."));
    } else {
        let headings = [
            "SNAPSHOT", "TAKEN", "SIZE", "VERSION", "OCCASION", "CA", "WHERE",
        ];
        screen.table(&headings, list.snapshots.iter().map(row));
    }
    for file in &list.unusable {
        let words = format!("Unusable: {} ({}): {}", file.name, file.place, file.problem);
        screen.paragraph(0, plain(words));
    }
    if !list.bucket_problem.is_empty() {
        let words = format!("The list may be out of date: {}", list.bucket_problem);
        screen.paragraph(0, plain(words));
    }
    screen.finish()
}

fn size(bytes: u64) -> String {
    let (unit, name) = match bytes {
        1_000_000_000.. => (1e9, "GB"),
        1_000_000.. => (1e6, "MB"),
        _ => (1e3, "kB"),
    };
    format!("{:.1} {name}", bytes as f64 / unit)
}

/// Reads the bucket's two keys, and needs none of the spec's other secrets.
fn open_bucket(global: &Global, source: SnapshotSource) -> anyhow::Result<Bucket> {
    let args = SpecArgs {
        spec: source.spec.unwrap_or_else(|| offline::SPEC_FILE.into()),
        overrides: source.overrides,
    };
    let spec = offline::read_spec(global, &args, Purpose::Checking)?.spec;
    let mut reader = FileReader::new(&args.spec, &global.secrets_path(), Purpose::Applying);
    let mut inputs = Inputs::default();
    for bucket in spec.snapshots.iter().flat_map(|snapshots| &snapshots.s3) {
        for (name, place) in &spec.secrets {
            if [&bucket.access_key, &bucket.secret_key].contains(&name) {
                let value = reader
                    .secret(name, place)
                    .map_err(|why| Usage(format!("cannot read the secret {name}: {why}")))?;
                inputs.secrets.insert(name.clone(), SecretValue(value));
            }
        }
    }
    let access = BucketAccess::of(&spec, &inputs).ok_or_else(|| {
        let spec = args.spec.display();
        Usage(format!("{spec} names no bucket under `snapshots.s3`"))
    })?;
    Ok(Bucket::open(&access)?)
}

async fn get(
    global: &Global,
    name: &str,
    file: &Path,
    source: SnapshotSource,
) -> anyhow::Result<()> {
    let path = file.display();
    let taken = || anyhow!("{path} exists and is never overwritten; name another file");
    if file == Path::new("-") {
        return Err(Usage("a snapshot is verified once it is written; name a file".into()).into());
    }
    if file.symlink_metadata().is_ok() {
        return Err(taken());
    }
    let unwritable = |cause: std::io::Error| anyhow!("cannot write {path}: {}", cause.kind());
    let mut partial =
        NamedTempFile::new_in(file.parent().unwrap_or(Path::new("."))).map_err(unwritable)?;

    let receive = async {
        if source.from_bucket {
            get_from_bucket(global, name, source, &mut partial).await
        } else {
            get_from_coordinator(global, name, &mut partial).await
        }
    };
    // Returning deletes the partial file, which may be large.
    let secrets = tokio::select! {
        secrets = receive => secrets?,
        _ = tokio::signal::ctrl_c() => bail!("interrupted; {path} was not written"),
    };
    partial.as_file().sync_all().map_err(unwritable)?;
    if let Some(secrets) = secrets {
        let checked = read_whole(partial.path(), &secrets).await;
        checked.map_err(|problem| anyhow!("the snapshot {name} {problem}"))?;
    }
    match partial.persist_noclobber(file) {
        Ok(_) => {}
        Err(failed) if failed.error.kind() == ErrorKind::AlreadyExists => return Err(taken()),
        Err(failed) => return Err(unwritable(failed.error)),
    }
    global.answer(
        &json!({"name": name, "file": file}),
        &format!("Wrote {path}. Only this cluster's secrets file opens it."),
    )
}

async fn get_from_bucket(
    global: &Global,
    name: &str,
    source: SnapshotSource,
    target: &mut NamedTempFile,
) -> anyhow::Result<Option<Secrets>> {
    let secrets = global.read_secrets()?;
    let bucket = open_bucket(global, source)?;
    let listing = bucket.list(&secrets, &BucketListing::default()).await?;
    match listing.found().get(name) {
        Some(Ok(_)) => {}
        Some(Err(problem)) => bail!("the bucket's copy of {name} {problem}"),
        None => bail!(
            "the bucket has no snapshot named {name:?}; `muster snapshot list --from-bucket` shows those that it has"
        ),
    }
    let size = bucket.size(name).await?;
    bucket.download(name, size, target).await?;
    Ok(Some(secrets))
}

/// Returns the secrets, unless the caller is a teammate. The coordinator has verified the file too.
async fn get_from_coordinator(
    global: &Global,
    name: &str,
    target: &mut NamedTempFile,
) -> anyhow::Result<Option<Secrets>> {
    let client = global.viewer()?;
    let mut coordinator = client.connect_with_notice().await?;
    let request = GetSnapshotRequest {
        name: name.to_owned(),
    };
    let announce = || tell!("waiting for the coordinator to verify {name}");
    let answer = announcing_delay(coordinator.get_snapshot(request), announce).await;
    let mut chunks = answer.map_err(ClientError::from)?.into_inner();
    let mut received = 0;
    loop {
        let chunk = chunks.message().await.map_err(ClientError::from)?;
        let Chunk { size, data } = chunk.ok_or_else(ClientError::stream_ended)?;
        target
            .write_all(&data)
            .context("cannot write the snapshot's file")?;
        received += data.len() as u64;
        if received >= size {
            break;
        }
    }
    Ok(match client.holder {
        Holder::Owner(secrets) => Some(*secrets),
        Holder::Teammate(_) => None,
    })
}

async fn read_whole(path: &Path, secrets: &Secrets) -> Result<Snapshot, SnapshotError> {
    let file = SnapshotReader::open(path, secrets)?;
    off_thread(move || file.verify().map(|()| file.snapshot().clone())).await
}

/// Reads and checks all of a snapshot's file.
pub async fn verify_file(path: &Path, secrets: &Secrets) -> anyhow::Result<Snapshot> {
    let checked = read_whole(path, secrets).await;
    checked.map_err(|problem| anyhow!("{} {problem}", path.display()))
}

/// Gives a snapshot's file to the coordinator, which verifies it and holds it for a restore.
/// Returns the snapshot's name.
pub async fn push_file(client: &Client, path: &Path) -> anyhow::Result<String> {
    let unreadable = || format!("cannot read {}", path.display());
    let mut file = FileChunks::open(path, 0).await.with_context(unreadable)?;
    let mut coordinator = client.connect_with_notice().await?;
    let (sender, chunks) = mpsc::channel(1);
    let feed = async move {
        let size = file.size;
        let mut sent = 0;
        loop {
            let data = file.next().await?;
            sent += data.len() as u64;
            ensure!(sent >= size || !data.is_empty(), "it has become shorter");
            if sender.send(Chunk { size, data }).await.is_err() || sent >= size {
                return Ok(());
            }
        }
    };
    tokio::select! {
        // Once everything is sent, the result is the call's.
        Err(cause) = feed => Err(cause.context(unreadable())),
        answer = coordinator.push_snapshot(ReceiverStream::new(chunks)) => {
            let entry = answer
                .map_err(ClientError::from)
                .with_context(|| format!("cannot push {}", path.display()))?;
            Ok(entry.into_inner().name)
        }
    }
}

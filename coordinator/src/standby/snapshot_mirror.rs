//! Copies the active coordinator's snapshots, so that the loss of its disk does not lose them.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use muster_core::model::Time;
use muster_proto::dial::Channel;
use muster_proto::v1::operator_client::OperatorClient;
use muster_proto::v1::{GetSnapshotRequest, ListSnapshotsRequest};
use muster_proto::{Identity, dial, tls};
use tokio::sync::watch;
use tokio::task::block_in_place;

use crate::archive::{Archive, Hold, Settings};
use crate::lease::Inactive;
use crate::store::postgres::Postgres;

const PAUSE: Duration = Duration::from_secs(5);
/// The pause doubles up to this while copies fail, since each try has the active one read a file.
const LONGEST_PAUSE: Duration = Duration::from_secs(10 * 60);

pub async fn keep_in_sync(
    database: &Arc<Postgres>,
    archive: &Archive,
    mut inactive: watch::Receiver<Inactive>,
) {
    // Kept so that an error which repeats is logged only once.
    let mut logged_error = None;
    let mut pause = PAUSE;
    while inactive
        .wait_for(|reason| matches!(reason, Inactive::Standby { .. }))
        .await
        .is_ok()
    {
        let copied = copy_all(database, archive).await;
        let error = copied.err().map(|error| format!("{error:#}"));
        if let Some(error) = &error
            && logged_error.as_ref() != Some(error)
        {
            tracing::warn!("this standby may lack snapshots: {error}");
        }
        pause = match error {
            Some(_) => LONGEST_PAUSE.min(pause * 2),
            None => PAUSE,
        };
        logged_error = error;
        tokio::time::sleep(pause).await;
    }
}

async fn copy_all(database: &Arc<Postgres>, archive: &Archive) -> anyhow::Result<()> {
    // Errors of the database are not logged here, since the election logs them.
    let loaded = async { database.connect().await?.spec_secrets_and_cluster().await };
    let Ok((trust, stored)) = loaded.await else {
        return Ok(());
    };
    let Some((secrets, applied)) = trust.secrets.zip(stored.applied) else {
        return Ok(());
    };
    let spec = &applied.spec;
    if spec.snapshots.is_none() {
        return Ok(());
    }
    ensure!(
        !spec.coordinators.is_empty(),
        "it does not know where the active coordinator is; list the addresses under `coordinators` in the spec"
    );
    let authority = secrets.authority()?;
    let credential = authority.credential(&Identity::Owner)?;
    let tls = tls::client_config_for(&secrets.bundle()?, Some(credential))?;
    let mut active = OperatorClient::new(dial::dial(&spec.coordinators, &tls).await?.channel);
    let request = ListSnapshotsRequest { as_last_read: true };
    let theirs = active.list_snapshots(request).await.map_err(words)?;

    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let ca = stored.cluster.ca.map(|ca| ca.id);
    let mut settings = Settings::new(secrets, spec, &applied.inputs, ca, Time(0) + since_1970);
    archive.scan(&settings).await?;
    let own = archive.known().snapshots;
    let mut outcome = Ok(());
    for entry in theirs.into_inner().snapshots.into_iter().rev() {
        if !entry.on_disk {
            continue;
        }
        let name = entry.name;
        if !own.iter().any(|own| own.on_disk && own.name == name) {
            let copied = copy(&mut active, archive, &name, &settings).await;
            outcome = outcome.and(copied.with_context(|| name.clone()));
        }
        // The active coordinator knows which of them a restore needs.
        settings.spared.insert(name);
    }
    // This also runs after a failure, since that may have been a lack of room.
    archive.prune(&settings).await?;
    outcome
}

async fn copy(
    active: &mut OperatorClient<Channel>,
    archive: &Archive,
    name: &str,
    settings: &Settings,
) -> anyhow::Result<()> {
    let request = GetSnapshotRequest {
        name: name.to_owned(),
    };
    let mut chunks = active
        .get_snapshot(request)
        .await
        .map_err(words)?
        .into_inner();
    let first = chunks.message().await.map_err(words)?;
    let size = first.as_ref().map_or(0, |chunk| chunk.size);
    let incoming = archive.begin(size).await?;
    let mut next = first;
    while let Some(chunk) = next {
        block_in_place(|| incoming.file().write_all(&chunk.data))?;
        next = chunks.message().await.map_err(words)?;
    }
    let what = "the copy".to_owned();
    archive.commit(incoming, what, Hold::No, settings).await?;
    tracing::info!("copied the snapshot {name} from the active coordinator");
    Ok(())
}

fn words(status: tonic::Status) -> anyhow::Error {
    anyhow::anyhow!("{}", status.message())
}

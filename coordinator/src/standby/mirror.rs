//! Copies the spec's release files from the active coordinator. They are too large for the database.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use muster_proto::v1::FetchRequest;
use muster_proto::v1::agent_client::AgentClient;
use muster_proto::{CoordinatorAddress, Digest, Identity, dial, tls};
use tokio::sync::watch;

use crate::artifacts::Artifacts;
use crate::lease::Inactive;
use crate::secrets::Secrets;
use crate::store::postgres::{Postgres, Session};

const PAUSE: Duration = Duration::from_secs(2);

/// While this coordinator is a standby, copies the files of each new spec.
pub async fn keep_in_sync(
    database: &Arc<Postgres>,
    artifacts: &Artifacts,
    mut inactive: watch::Receiver<Inactive>,
) {
    let mut mirror = Mirror {
        artifacts,
        copied: None,
        logged_error: None,
    };
    while inactive
        .wait_for(|reason| matches!(reason, Inactive::Standby { .. }))
        .await
        .is_ok()
    {
        // Errors of the database are not logged here, since the election logs them.
        if let Ok(session) = database.connect().await {
            while let Ok(wanted) = Wanted::read(&session).await {
                mirror.update(&session, wanted).await;
                tokio::time::sleep(PAUSE).await;
            }
        }
        tokio::time::sleep(PAUSE).await;
    }
}

/// What decides which files a coordinator needs.
#[derive(PartialEq)]
struct Wanted {
    spec_mark: Option<Vec<u8>>,
    /// The fleet's agents, by names for people.
    agents: BTreeMap<String, Digest>,
}

impl Wanted {
    async fn read(session: &Session) -> anyhow::Result<Self> {
        let fleet_agent = session.cluster().await?.agent;
        let programs = fleet_agent.into_iter().flat_map(|it| it.release.programs);
        let named = |(architecture, digest)| (format!("muster-agent for {architecture}"), digest);
        Ok(Self {
            spec_mark: session.spec_mark().await?,
            agents: programs.map(named).collect(),
        })
    }
}

struct Mirror<'a> {
    artifacts: &'a Artifacts,
    /// All files of this are here.
    copied: Option<Wanted>,
    /// Kept so that an error which repeats is logged only once.
    logged_error: Option<String>,
}

impl Mirror<'_> {
    async fn update(&mut self, session: &Session, wanted: Wanted) {
        if self.copied.as_ref() == Some(&wanted) {
            return;
        }
        match copy_all(session, self.artifacts, &wanted).await {
            Ok(()) => {
                self.copied = Some(wanted);
                self.logged_error = None;
            }
            Err(error) => {
                let error = format!("{error:#}");
                if self.logged_error.as_ref() != Some(&error) {
                    tracing::warn!("this standby lacks release files: {error}");
                    self.logged_error = Some(error);
                }
            }
        }
    }
}

async fn copy_all(session: &Session, artifacts: &Artifacts, wanted: &Wanted) -> anyhow::Result<()> {
    let (trust, stored) = session.spec_and_secrets().await?;
    let Some((secrets, applied)) = trust.secrets.zip(stored.applied) else {
        return Ok(());
    };
    let pack = "a pack of the spec's large sources".to_owned();
    let mut files = Vec::from_iter(applied.inputs.artifacts.iter().chain(&wanted.agents));
    files.extend(applied.inputs.packs.keys().map(|digest| (&pack, digest)));
    let digests = BTreeSet::from_iter(files.iter().map(|(_, digest)| **digest));
    artifacts.keep_only(&digests).await?;
    for (name, digest) in files {
        if artifacts.missing(*digest).await.is_some() {
            let addresses = &applied.spec.coordinators;
            ensure!(
                !addresses.is_empty(),
                "it does not know where the active coordinator is; list the addresses under `coordinators` in the spec"
            );
            copy(&secrets, addresses, artifacts, *digest)
                .await
                .with_context(|| name.clone())?;
            tracing::info!("copied {name} from the active coordinator");
        }
    }
    Ok(())
}

async fn copy(
    secrets: &Secrets,
    from: &[CoordinatorAddress],
    artifacts: &Artifacts,
    digest: Digest,
) -> anyhow::Result<()> {
    let credential = secrets.authority()?.credential(&Identity::Owner)?;
    let tls = tls::client_config_for(&secrets.bundle()?, Some(credential))?;
    let mut active = AgentClient::new(dial::dial(from, &tls).await?.channel);
    let mut incoming = artifacts.receive(digest).await?;
    let request = FetchRequest {
        sha256: digest.to_string(),
        offset: incoming.partial.length(),
        more_sha256: Vec::new(),
    };
    let mut chunks = active
        .fetch(request)
        .await
        .map_err(|status| anyhow::anyhow!("{}", status.message()))?
        .into_inner();
    while let Ok(Some(chunk)) = chunks.message().await {
        incoming.partial.append(chunk.data).await?;
        if incoming.partial.length() >= chunk.size {
            return Ok(incoming.finish().await?);
        }
    }
    incoming.partial.keep().await?;
    bail!("the transfer was cut")
}

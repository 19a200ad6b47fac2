//! Copies the spec's release files from the active coordinator. They are too large for the database.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use muster_proto::v1::FetchRequest;
use muster_proto::v1::agent_client::AgentClient;
use muster_proto::{CoordinatorAddress, Digest, Identity, dial, tls};
use tokio::sync::watch;

use super::Idle;
use crate::artifacts::Artifacts;
use crate::pki::Authority;
use crate::store::postgres::{Postgres, Session};

const PAUSE: Duration = Duration::from_secs(2);

pub async fn keep_up(
    database: &Arc<Postgres>,
    artifacts: &Artifacts,
    mut idle: watch::Receiver<Idle>,
) {
    let (mut copied, mut complaint) = (None, String::new());
    while idle.wait_for(|idle| matches!(idle, Idle::Behind(_))).await.is_ok() {
        // The election tells of a database that is away.
        if let Ok(session) = database.connect().await {
            while let Ok(spec) = session.spec_mark().await {
                if spec != copied {
                    match copy_all(&session, artifacts).await.map_err(|error| format!("{error:#}"))
                    {
                        Ok(()) => (copied, complaint) = (spec, String::new()),
                        Err(error) if error == complaint => {}
                        Err(error) => {
                            tracing::warn!("this standby lacks release files: {error}");
                            complaint = error;
                        }
                    }
                }
                tokio::time::sleep(PAUSE).await;
            }
        }
        tokio::time::sleep(PAUSE).await;
    }
}

async fn copy_all(session: &Session, artifacts: &Artifacts) -> anyhow::Result<()> {
    let (trust, stored) = session.spec_and_secrets().await?;
    let Some((secrets, applied)) = trust.secrets.zip(stored.applied) else { return Ok(()) };
    artifacts.keep_only(&BTreeSet::from_iter(applied.inputs.artifacts.values().copied())).await?;
    for (name, digest) in &applied.inputs.artifacts {
        if artifacts.missing(*digest).await.is_some() {
            let addresses = &applied.spec.coordinators;
            ensure!(
                !addresses.is_empty(),
                "it does not know where the active coordinator is; list the addresses under `coordinators` in the spec"
            );
            copy(&secrets.authority()?, addresses, artifacts, *digest)
                .await
                .with_context(|| name.clone())?;
            tracing::info!("copied {name} from the active coordinator");
        }
    }
    Ok(())
}

async fn copy(
    authority: &Authority,
    from: &[CoordinatorAddress],
    artifacts: &Artifacts,
    digest: Digest,
) -> anyhow::Result<()> {
    let tls =
        tls::client_config(authority.fingerprint(), Some(authority.credential(&Identity::Owner)?))?;
    let mut active = AgentClient::new(dial::dial(from, &tls).await?.channel);
    let mut incoming = artifacts.receive(digest).await?;
    let request = FetchRequest { sha256: digest.to_string(), offset: incoming.partial.length() };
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

//! The commands that call the coordinator.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use muster_core::Checked;
use muster_proto::Secret;
use muster_proto::text::printable;
use muster_proto::v1::node_request::Verb;
use muster_proto::v1::{
    ApplyRequest, ApplyResponse, KubeconfigRequest, NodeRequest, Outcome, Phase, RefoundRequest,
    Status, WatchRequest,
};

use super::args::{ApplyArgs, Global, NodeArgs, NodeCommand};
use super::{offline, table};
use crate::client::{Client, ClientError};
use crate::secrets::Secrets;

/// Short, since a coordinator that has just booted does nothing until it has its spec.
const REDIAL_PAUSE: Duration = Duration::from_millis(250);

/// Says on standard error what a command is waiting for, whenever that changes.
pub struct Progress {
    started: Instant,
    last: String,
}

impl Progress {
    pub fn new() -> Self {
        Self { started: Instant::now(), last: String::new() }
    }

    fn say(&mut self, line: String) {
        if line != self.last {
            eprintln!("[{:>5.1}s] {line}", self.started.elapsed().as_secs_f64());
            self.last = line;
        }
    }

    /// Passes on an error that waiting will not mend.
    async fn outlast(&mut self, error: ClientError) -> Result<(), ClientError> {
        if !error.is_transient() {
            return Err(error);
        }
        self.say(format!("waiting for the coordinator: {error}"));
        tokio::time::sleep(REDIAL_PAUSE).await;
        Ok(())
    }
}

/// Applying is safe to repeat, so a lost answer is simply asked for again.
pub async fn send_spec(
    client: &Client,
    checked: &Checked,
    secrets: &Secrets,
    found: bool,
    progress: &mut Progress,
) -> anyhow::Result<ApplyResponse> {
    let request = ApplyRequest {
        spec: serde_json::to_string(&checked.spec)?,
        inputs: Some(Secret::new(serde_json::to_string(&checked.inputs)?)),
        secrets: Some(secrets.to_text()?),
        found,
    };
    loop {
        match async { Ok(client.connect().await?.apply(request.clone()).await?) }.await {
            Ok(response) => return Ok(response.into_inner()),
            Err(error) => progress.outlast(error).await?,
        }
    }
}

pub async fn apply(global: &Global, args: ApplyArgs) -> anyhow::Result<()> {
    let checked = offline::read_spec(global, &args.source, true)?;
    let secrets = global.read_secrets()?;
    let (client, mut progress) = (global.client(&secrets)?, Progress::new());
    let Ok(applied) = tokio::time::timeout(
        args.timeout,
        send_spec(&client, &checked, &secrets, args.found, &mut progress),
    )
    .await
    else {
        bail!("timed out after {}: {}", humantime::format_duration(args.timeout), progress.last);
    };
    let applied = applied?;
    let keys = printable(&applied.changed_keys.join(", "));
    let keys = if keys.is_empty() { keys } else { format!(" It changes {keys}.") };
    let verb = if applied.changed { "is applied" } else { "was applied already" };
    global.answer(
        &applied,
        &format!(
            "Spec {} of {} {verb}.{keys} `muster wait` follows the nodes.",
            applied.generation, checked.spec.name
        ),
    )
}

pub async fn status(global: &Global) -> anyhow::Result<()> {
    let mut coordinator = global.client(&global.read_secrets()?)?.connect().await?;
    let first = async { coordinator.watch(WatchRequest {}).await?.into_inner().message().await };
    let status =
        first.await.map_err(ClientError::from)?.context("the coordinator sent no status")?;
    global.answer(&status, &table::render(&status))
}

/// Keeps `latest` up to date, across restarts of the coordinator, until the cluster has a verdict.
pub async fn follow(
    client: &Client,
    latest: &mut Option<Status>,
    mut progress: Option<&mut Progress>,
) -> Result<(), ClientError> {
    loop {
        let watched = async {
            let mut statuses = client.connect().await?.watch(WatchRequest {}).await?.into_inner();
            while let Some(status) = statuses.message().await? {
                let status = latest.insert(status);
                if status.cluster.as_ref().is_some_and(|cluster| cluster.phase() != Phase::Waiting)
                {
                    return Ok(());
                }
                progress.iter_mut().for_each(|progress| progress.say(table::progress(status)));
            }
            Err(ClientError::Lost("it ended the stream".into()))
        };
        match (watched.await, &mut progress) {
            (Err(error), Some(progress)) => progress.outlast(error).await?,
            (ended, _) => return ended,
        }
    }
}

pub async fn wait(global: &Global, timeout: Duration) -> anyhow::Result<()> {
    let client = global.client(&global.read_secrets()?)?;
    let (mut latest, mut progress) = (None, Progress::new());
    let followed =
        tokio::time::timeout(timeout, follow(&client, &mut latest, Some(&mut progress))).await;
    if let Some(status) = &latest {
        global.answer(status, &table::render(status))?;
    }
    let Ok(followed) = followed else {
        bail!("timed out after {}: {}", humantime::format_duration(timeout), progress.last)
    };
    followed?;
    match latest.and_then(|status| status.cluster) {
        Some(cluster) if matches!(cluster.phase(), Phase::Ready | Phase::Configured) => Ok(()),
        cluster => bail!("{}", printable(&cluster.unwrap_or_default().reason)),
    }
}

pub async fn kubeconfig(global: &Global) -> anyhow::Result<()> {
    let mut coordinator = global.client(&global.read_secrets()?)?.connect().await?;
    let answer = coordinator.kubeconfig(KubeconfigRequest {}).await.map_err(ClientError::from)?;
    let kubeconfig = answer.into_inner().kubeconfig.unwrap_or_default();
    let parsed: serde_json::Value = serde_saphyr::from_str(kubeconfig.expose())
        .ok()
        .context("the coordinator's answer is not YAML")?;
    global.answer(&parsed, kubeconfig.expose())
}

pub async fn node(global: &Global, command: NodeCommand) -> anyhow::Result<()> {
    let (verb, NodeArgs { name, address }) = match command {
        NodeCommand::Approve(node) => (Verb::Approve, node),
        NodeCommand::Remove(node) => (Verb::Remove, node),
        NodeCommand::Retry { name } => (Verb::Retry, NodeArgs { name, address: None }),
        NodeCommand::Reset { name } => (Verb::Reset, NodeArgs { name, address: None }),
    };
    let request = NodeRequest {
        verb: verb.into(),
        name: name.to_string(),
        address: address.map(|ip| ip.to_string()).unwrap_or_default(),
    };
    tell(
        global,
        global.client(&global.read_secrets()?)?.connect().await?.act_on_node(request).await,
    )
}

pub async fn refound(global: &Global) -> anyhow::Result<()> {
    tell(
        global,
        global.client(&global.read_secrets()?)?.connect().await?.refound(RefoundRequest {}).await,
    )
}

fn tell(
    global: &Global,
    answer: Result<tonic::Response<Outcome>, tonic::Status>,
) -> anyhow::Result<()> {
    let outcome = answer.map_err(ClientError::from)?.into_inner();
    global.answer(&outcome, &printable(&outcome.message))
}

//! `muster wait`: follows the status, across restarts of the coordinator, until there is a verdict.

use std::time::{Duration, Instant};

use anyhow::bail;
use console::Term;
use muster_proto::dial::{Channel, KEEPALIVE_INTERVAL, KEEPALIVE_TIMEOUT};
use muster_proto::text::printable;
use muster_proto::v1::node_request::Verb;
use muster_proto::v1::operator_client::OperatorClient;
use muster_proto::v1::{NodeRequest, NodeStatus, Phase, Status, WatchRequest};

use super::args::{Global, WaitArgs};
use super::progress::Progress;
use super::screen::status::tally;
use super::screen::{Screen, explanation};
use super::status::{explanation_of, only_pool};
use crate::client::{Client, ClientError};

/// Kubernetes takes up to a minute to miss a kubelet.
const KUBELET_PATIENCE: Duration = Duration::from_secs(120);
const DIAGNOSIS_LIMIT: Duration = Duration::from_secs(5);

/// What is awaited, and what has been seen so far.
#[derive(Default)]
pub struct Waiter {
    pub request: WatchRequest,
    pub latest: Option<Status>,
    /// When `--prune` began, or `None` without that flag.
    pruning_since: Option<Instant>,
}

impl Waiter {
    pub async fn until_verdict(
        &mut self,
        client: &Client,
        progress: &mut Progress,
    ) -> Result<(), ClientError> {
        while let Err(error) = self.watch(client, progress).await {
            progress.wait_if_transient(error).await?;
        }
        Ok(())
    }

    async fn watch(&mut self, client: &Client, progress: &mut Progress) -> Result<(), ClientError> {
        let mut coordinator = client.connect().await?;
        let mut statuses = coordinator.watch(self.request.clone()).await?.into_inner();
        loop {
            // Pruning ends by the clock too, when no status comes.
            if let Ok(next) =
                tokio::time::timeout(muster_core::planner::TICK, statuses.message()).await
            {
                self.latest = Some(next?.ok_or_else(ClientError::stream_ended)?);
            }
            let Some(status) = &self.latest else { continue };
            if self.pruning_since.is_some() {
                prune(&mut coordinator, status, progress).await;
            }
            let phase = status
                .cluster
                .as_ref()
                .map_or(Phase::Waiting, |cluster| cluster.phase());
            let line = match (phase, self.node_to_prune(status)) {
                (Phase::Waiting, _) => in_one_line(status, &self.request.pool),
                (Phase::Failed, _) | (_, None) => return Ok(()),
                (_, Some(node)) if node.phase() == Phase::Removing => {
                    printable(&format!("{}: {}", node.name, node.reason))
                }
                (_, Some(node)) => printable(&format!(
                    "{} is not on the list; waiting to see whether it is dead",
                    node.name
                )),
            };
            progress.say(line);
        }
    }

    /// A node that `--prune` still waits for: it is being removed, or may yet turn out to be dead.
    fn node_to_prune<'a>(&self, status: &'a Status) -> Option<&'a NodeStatus> {
        let waited = self.pruning_since?.elapsed();
        // A machine that has just been destroyed still looks connected for a while.
        let connection_patience = KEEPALIVE_INTERVAL + KEEPALIVE_TIMEOUT * 4 / 3;
        let may_be_dead = |node: &NodeStatus| {
            let patience = if node.online {
                connection_patience
            } else {
                KUBELET_PATIENCE
            };
            waited < patience
        };
        status
            .nodes
            .iter()
            .find(|node| node.phase() == Phase::Removing || (node.unlisted && may_be_dead(node)))
    }
}

/// Asks the coordinator to remove each offline node that is none of the awaited machines.
async fn prune(coordinator: &mut OperatorClient<Channel>, status: &Status, progress: &Progress) {
    for node in status
        .nodes
        .iter()
        .filter(|node| node.unlisted && !node.online)
    {
        let request = NodeRequest {
            verb: Verb::Remove.into(),
            name: node.name.clone(),
            only_if_offline: true,
            seen: Some(node.clone()),
            ..NodeRequest::default()
        };
        // A refusal means that the node is not known to be dead yet, has gone, or has a successor.
        if let Ok(outcome) = coordinator.act_on_node(request).await {
            progress.note(&printable(&outcome.into_inner().message));
        }
    }
}

fn in_one_line(status: &Status, pool: &str) -> String {
    let reason = printable(
        status
            .cluster
            .as_ref()
            .map_or("", |cluster| &cluster.reason),
    );
    let (done, expected) = tally(&Vec::from_iter(
        status
            .pools
            .iter()
            .filter(|it| pool.is_empty() || it.name == pool)
            .cloned(),
    ));
    if status.pools.is_empty() {
        reason
    } else {
        format!("{done}/{expected} done; {reason}")
    }
}

/// Explains the node that matters most, if the coordinator still answers. Returns the gist.
async fn diagnose(client: &Client, status: &Status) -> Option<String> {
    let named = Some(&status.cluster.as_ref()?.node).filter(|name| !name.is_empty());
    let name = named.or_else(|| status.problems.first()?.nodes.first())?;
    let explained = tokio::time::timeout(DIAGNOSIS_LIMIT, explanation_of(client, name))
        .await
        .ok()?
        .ok()?;
    tell!(
        "\n{}",
        explanation::render(Screen::of(&Term::stderr()), &explained)
    );
    // Otherwise the verdict's own words are the only ones with the output.
    (named.is_some() && !explained.output.is_empty()).then(|| explained.chain.join(", "))
}

pub async fn wait(global: &Global, args: WaitArgs) -> anyhow::Result<()> {
    let client = if args.prune {
        global.client()?
    } else {
        global.viewer()?
    };
    let request = WatchRequest {
        machines: args.machine,
        pool: args.pool.map(|pool| pool.to_string()).unwrap_or_default(),
        ..WatchRequest::default()
    };
    let mut waiter = Waiter {
        request,
        latest: None,
        pruning_since: args.prune.then(Instant::now),
    };
    let mut progress = Progress::new();
    let followed =
        tokio::time::timeout(args.timeout, waiter.until_verdict(&client, &mut progress)).await;
    progress.clear();
    let mut gist = None;
    if let Some(status) = &waiter.latest {
        let pool = &waiter.request.pool;
        let shown = only_pool(status.clone(), pool)?;
        global.answer(&shown, &global.status_text(&shown, pool))?;
        if status
            .cluster
            .as_ref()
            .is_some_and(|cluster| matches!(cluster.phase(), Phase::Waiting | Phase::Failed))
        {
            gist = diagnose(&client, status).await;
        }
    }
    let Ok(followed) = followed else {
        bail!(
            "timed out after {}: {}",
            humantime::format_duration(args.timeout),
            progress.last()
        )
    };
    followed?;
    let status = waiter.latest.unwrap_or_default();
    for node in status
        .nodes
        .iter()
        .filter(|node| args.prune && node.unlisted)
    {
        tell!(
            "{}",
            printable(&format!(
                "warning: {0} is not on the list, and is not known to be dead, so it stays; `muster node remove {0}` takes it out",
                node.name
            ))
        );
    }
    match status.cluster {
        Some(cluster) if matches!(cluster.phase(), Phase::Ready | Phase::Configured) => Ok(()),
        cluster => bail!(
            "{}",
            printable(&gist.unwrap_or(cluster.unwrap_or_default().reason))
        ),
    }
}

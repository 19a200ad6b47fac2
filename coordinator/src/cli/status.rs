//! `muster status` and `muster explain`.

use std::convert::Infallible;
use std::time::Instant;

use anyhow::Context;
use console::Term;
use muster_core::planner::TICK;
use muster_proto::NodeName;
use muster_proto::v1::{ExplainRequest, Explanation, Status, WatchRequest};

use super::args::{Global, Output, StatusArgs};
use super::progress::Progress;
use super::screen::status::{self, Extent};
use super::screen::{Screen, explanation};
use super::{Usage, print};
use crate::client::{Client, ClientError};

/// A redraw moves the cursor home and erases as it goes. Clearing the screen first would flicker.
const HOME: &str = "\x1b[H";
const ERASE_LINE: &str = "\x1b[K";
const ERASE_BELOW: &str = "\x1b[J";

impl Global {
    pub fn status_text(&self, status: &Status, pool: &str) -> String {
        let extent = if self.output == Output::Wide {
            Extent::Everything
        } else {
            Extent::OneScreen
        };
        let mut status = status.clone();
        if let Some(cluster) = status
            .cluster
            .as_mut()
            .filter(|cluster| !pool.is_empty() && !cluster.name.is_empty())
        {
            cluster.name = format!("pool {pool} of {}", cluster.name);
        }
        status::render(Screen::of(&Term::stdout()), &status, extent)
    }
}

pub async fn status(global: &Global, args: StatusArgs) -> anyhow::Result<()> {
    let client = global.viewer()?;
    let request = WatchRequest {
        pool: args.pool.map(|pool| pool.to_string()).unwrap_or_default(),
        ..WatchRequest::default()
    };
    if args.watch {
        let mut progress = Progress::plain();
        loop {
            let Err(error) = watch(global, &client, &request).await;
            progress.wait_if_transient(error.downcast()?).await?;
        }
    }
    let status = only_pool(fetch(&client, request.clone()).await?, &request.pool)?;
    global.answer(&status, &global.status_text(&status, &request.pool))
}

pub async fn fetch(client: &Client, request: WatchRequest) -> anyhow::Result<Status> {
    let mut coordinator = client.connect_with_notice().await?;
    let first = async {
        coordinator
            .watch(request)
            .await?
            .into_inner()
            .message()
            .await
    };
    let status = first.await.map_err(ClientError::from)?;
    status.context("the coordinator sent no status")
}

pub fn only_pool(mut status: Status, pool: &str) -> Result<Status, Usage> {
    if pool.is_empty() || status.pools.is_empty() {
        return Ok(status);
    }
    let known = Vec::from_iter(status.pools.iter().map(|pool| pool.name.as_str())).join(", ");
    status.pools.retain(|other| other.name == pool);
    status.nodes.retain(|node| node.pool == pool);
    // Refusals have no pool, and matter only to one that is short.
    if status
        .problems
        .iter()
        .all(|problem| problem.cause != "never-called")
    {
        status.refused.clear();
    }
    if status.pools.is_empty() {
        Err(Usage(format!(
            "the spec has no pool {pool}; it has {known}"
        )))
    } else {
        Ok(status)
    }
}

/// Redraws a terminal at each tick. A pipe gets each new status, at most once a tick.
async fn watch(
    global: &Global,
    client: &Client,
    request: &WatchRequest,
) -> anyhow::Result<Infallible> {
    let mut coordinator = client.connect_with_notice().await?;
    let answer = coordinator
        .watch(request.clone())
        .await
        .map_err(ClientError::from)?;
    let mut statuses = answer.into_inner();
    let redraws = Term::stdout().is_term() && global.output != Output::Json;
    let mut ticks = tokio::time::interval(TICK);
    let mut latest = None;
    let mut is_unshown = false;
    loop {
        let is_first = latest.is_none();
        tokio::select! {
            next = statuses.message() => {
                let next = next.map_err(ClientError::from)?.ok_or_else(ClientError::stream_ended)?;
                latest = Some((only_pool(next, &request.pool)?, Instant::now()));
                is_unshown = true;
                if !is_first {
                    continue;
                }
            }
            _ = ticks.tick() => {}
        }
        let Some((status, received_at)) = &latest else {
            continue;
        };
        if !is_unshown && !redraws {
            continue;
        }
        is_unshown = false;
        // The ages on the screen go on growing while no status comes.
        let now_ms = status.now_ms + received_at.elapsed().as_secs() * 1000;
        let status = Status {
            now_ms,
            ..status.clone()
        };
        let text = match global.output {
            Output::Json => serde_json::to_string(&status)? + "\n",
            _ if redraws => redraw(&global.status_text(&status, &request.pool)),
            _ => global.status_text(&status, &request.pool) + "\n",
        };
        print(&text)?;
    }
}

/// Returns what makes the terminal show `text` in place of its present content.
fn redraw(text: &str) -> String {
    let mut output = HOME.to_owned();
    for line in Screen::of(&Term::stdout()).crop(text) {
        output += &format!("{ERASE_LINE}{line}\n");
    }
    output + ERASE_BELOW
}

pub async fn explanation_of(client: &Client, name: &str) -> Result<Explanation, ClientError> {
    Ok(client
        .connect_with_notice()
        .await?
        .explain(ExplainRequest {
            name: name.to_owned(),
        })
        .await?
        .into_inner())
}

pub async fn explain(global: &Global, name: NodeName) -> anyhow::Result<()> {
    let explained = explanation_of(&global.viewer()?, name.as_str()).await?;
    global.answer(
        &explained,
        &explanation::render(Screen::of(&Term::stdout()), &explained),
    )
}

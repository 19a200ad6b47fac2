//! `muster agent`: upgrades of the nodes' agents.

mod folders;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::{Args, Subcommand};
use console::Term;
use muster_proto::NodeName;
use muster_proto::text::printable;
use muster_proto::v1::{
    AgentUpgradeStatus, CancelAgentUpgradeRequest, UpgradeAgentsRequest, WatchRequest,
};

use super::args::Global;
use super::operating::print_outcome;
use super::progress::Progress;
use super::push::{self, Situation};
use super::screen::{Screen, agents};
use super::status;
use crate::client::{Client, ClientError};

const BEFORE_UPGRADE: Situation = Situation {
    so_far: "no upgrade has begun",
    remedy: "run the command again",
};

#[derive(Subcommand)]
pub enum AgentCommand {
    /// Give every node the agent in a folder: first one node, and then waves
    Upgrade(UpgradeArgs),
    /// Show which nodes have the fleet's agent
    Status,
    /// Upgrade no further node, nor machines that come later
    Cancel,
}

#[derive(Args)]
pub struct UpgradeArgs {
    /// A folder with muster-agent and SHA256SUMS; give one for each architecture
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,
    /// These nodes keep their agents
    #[arg(long, value_name = "NODE", value_delimiter = ',', value_parser = NodeName::ignoring_case)]
    skip: Vec<NodeName>,
    /// Return once the upgrade has begun
    #[arg(long)]
    no_wait: bool,
    /// How long to wait before giving up; the upgrade itself goes on
    #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

pub async fn agent(global: &Global, command: AgentCommand) -> anyhow::Result<()> {
    match command {
        AgentCommand::Upgrade(args) => upgrade(global, args).await,
        AgentCommand::Status => {
            let status = status::fetch(&global.viewer()?, WatchRequest::default()).await?;
            show(global, &status.agent_upgrade.unwrap_or_default())
        }
        AgentCommand::Cancel => {
            let mut coordinator = global.client()?.connect_with_notice().await?;
            let answer = coordinator.cancel_agent_upgrade(CancelAgentUpgradeRequest {});
            print_outcome(global, "agent cancel", answer.await)
        }
    }
}

fn show(global: &Global, upgrade: &AgentUpgradeStatus) -> anyhow::Result<()> {
    global.answer(
        upgrade,
        &agents::render(Screen::of(&Term::stdout()), upgrade),
    )
}

async fn upgrade(global: &Global, args: UpgradeArgs) -> anyhow::Result<()> {
    let programs = folders::read(&args.folders)?;
    let client = global.client()?;
    // A coordinator that cannot be reached is reported at once, and not after the time-out.
    let mut coordinator = client.connect_with_notice().await?;
    let mut progress = Progress::new();
    let mut request = UpgradeAgentsRequest {
        skipped: args.skip.iter().map(ToString::to_string).collect(),
        ..UpgradeAgentsRequest::default()
    };
    let mut files = std::collections::BTreeMap::new();
    for program in programs {
        request.version = program.version.to_string();
        let architecture = program.architecture.to_owned();
        request
            .programs
            .insert(architecture, program.digest.to_string());
        files.insert(program.path.display().to_string(), program.digest);
    }
    let here = PathBuf::new();
    push::push(
        &client,
        &here,
        &files,
        BEFORE_UPGRADE,
        args.timeout,
        &mut progress,
    )
    .await?;
    let answer = coordinator.upgrade_agents(request).await;
    if args.no_wait || answer.is_err() {
        progress.clear();
        return print_outcome(global, "agent upgrade", answer);
    }

    let followed = tokio::time::timeout(args.timeout, follow(&client, &mut progress)).await;
    progress.clear();
    let upgrade = followed
        .context("the upgrade has not ended in time, and goes on; `muster agent status` shows it")??
        .context("the upgrade has been cancelled")?;
    show(global, &upgrade)?;
    if !upgrade.failed_node.is_empty() {
        bail!(
            "the upgrade has halted at {}",
            printable(&upgrade.failed_node)
        );
    }
    Ok(())
}

/// Waits, across restarts of the coordinator, until no node is being upgraded and none will be.
async fn follow(
    client: &Client,
    progress: &mut Progress,
) -> Result<Option<AgentUpgradeStatus>, ClientError> {
    loop {
        match watch(client, progress).await {
            Ok(upgrade) => return Ok(upgrade),
            Err(error) => progress.wait_if_transient(error).await?,
        }
    }
}

async fn watch(
    client: &Client,
    progress: &mut Progress,
) -> Result<Option<AgentUpgradeStatus>, ClientError> {
    let mut coordinator = client.connect().await?;
    let mut statuses = coordinator
        .watch(WatchRequest::default())
        .await?
        .into_inner();
    while let Some(status) = statuses.message().await? {
        let Some(upgrade) = status.agent_upgrade else {
            return Ok(None);
        };
        let is_halted = !upgrade.failed_node.is_empty();
        if upgrade.upgrading.is_empty() && (upgrade.waiting.is_empty() || is_halted) {
            return Ok(Some(upgrade));
        }
        progress.say(printable(&agents::summary(&upgrade)));
    }
    Err(ClientError::stream_ended())
}

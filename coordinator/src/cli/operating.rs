//! `muster node reboot`, `restart`, `drain` and `resume`, and `muster rollout`.

use clap::{Args, Subcommand};
use console::Term;
use muster_proto::v1::operate_nodes_request::Operation;
use muster_proto::v1::{CancelRolloutRequest, OperateNodesRequest, Outcome, WatchRequest};
use muster_proto::{NodeName, PoolName};

use super::args::Global;
use super::screen::{Screen, rollout};
use super::{confirm, remote, status};
use crate::client::ClientError;

#[derive(Subcommand)]
pub enum OperatingCommand {
    /// Drain and reboot nodes, in turn and within their pools' rollout limits
    Reboot(DisruptionArgs),
    /// Drain nodes and restart their Kubernetes services, in turn and within the same limits
    Restart(DisruptionArgs),
    /// Drain nodes and put them into maintenance, so that they may be switched off
    Drain(NodesArgs),
    /// End the maintenance of nodes, and clear their hardware faults
    Resume(NodesArgs),
}

#[derive(Args)]
pub struct NodesArgs {
    /// The nodes' names
    #[arg(value_name = "NODE", value_parser = NodeName::ignoring_case, required_unless_present = "pool")]
    nodes: Vec<NodeName>,
    /// All nodes of this pool
    #[arg(long, conflicts_with = "nodes")]
    pool: Option<PoolName>,
}

#[derive(Args)]
pub struct DisruptionArgs {
    #[command(flatten)]
    nodes: NodesArgs,
    /// Evict no pods first
    #[arg(long)]
    no_drain: bool,
    /// Consent to the disruption
    #[arg(long)]
    yes: bool,
}

#[derive(Subcommand)]
pub enum RolloutCommand {
    /// Show which nodes are being changed, which wait, and which have a change that is held
    Status,
    /// Withdraw all consent and all requested reboots, restarts and drains that have not begun
    Cancel,
}

impl NodesArgs {
    fn request(self, operation: Operation) -> OperateNodesRequest {
        OperateNodesRequest {
            operation: operation.into(),
            nodes: self.nodes.iter().map(ToString::to_string).collect(),
            pool: self.pool.map(|pool| pool.to_string()).unwrap_or_default(),
            no_drain: false,
        }
    }
}

impl DisruptionArgs {
    /// Asks for consent. `verb` says what is done to the nodes.
    fn request(self, operation: Operation, verb: &str) -> anyhow::Result<OperateNodesRequest> {
        if !self.yes {
            let subject = match &self.nodes.pool {
                Some(pool) => format!("every node of pool {pool}"),
                None => Vec::from_iter(self.nodes.nodes.iter().map(NodeName::as_str)).join(", "),
            };
            let what = format!("this {verb} {subject}");
            confirm(&what, &format!("This {verb} {subject}. Go ahead?"))?;
        }
        Ok(OperateNodesRequest {
            no_drain: self.no_drain,
            ..self.nodes.request(operation)
        })
    }
}

pub async fn operate(global: &Global, command: OperatingCommand) -> anyhow::Result<()> {
    let command_name = match command {
        OperatingCommand::Reboot(_) => "node reboot",
        OperatingCommand::Restart(_) => "node restart",
        OperatingCommand::Drain(_) => "node drain",
        OperatingCommand::Resume(_) => "node resume",
    };
    let request = match command {
        OperatingCommand::Reboot(args) => args.request(Operation::Reboot, "reboots")?,
        OperatingCommand::Restart(args) => {
            args.request(Operation::Restart, "restarts the services of")?
        }
        OperatingCommand::Drain(args) => args.request(Operation::Drain),
        OperatingCommand::Resume(args) => args.request(Operation::Resume),
    };
    let mut coordinator = global.client()?.connect_with_notice().await?;
    print_outcome(
        global,
        command_name,
        coordinator.operate_nodes(request).await,
    )
}

pub async fn rollout(global: &Global, command: RolloutCommand) -> anyhow::Result<()> {
    match command {
        RolloutCommand::Status => {
            let status = status::fetch(&global.viewer()?, WatchRequest::default()).await?;
            let text = rollout::render(Screen::of(&Term::stdout()), &status);
            global.answer(&status.rollout.unwrap_or_default(), &text)
        }
        RolloutCommand::Cancel => {
            let mut coordinator = global.client()?.connect_with_notice().await?;
            print_outcome(
                global,
                "rollout cancel",
                coordinator.cancel_rollout(CancelRolloutRequest {}).await,
            )
        }
    }
}

pub(super) fn print_outcome(
    global: &Global,
    command: &str,
    answer: Result<tonic::Response<Outcome>, tonic::Status>,
) -> anyhow::Result<()> {
    let answer = answer.map_err(|status| ClientError::of_new_call(status, command))?;
    remote::print_outcome(global, Ok(answer))
}

//! `muster fabric`: tests of RDMA ports against each other.

use clap::Subcommand;
use console::Term;
use muster_proto::v1::{CancelFabricTestsRequest, FabricReportRequest, TestFabricRequest};
use muster_proto::{NodeName, PoolName};

use super::args::Global;
use super::operating::print_outcome;
use super::screen::{Screen, fabric};
use crate::client::ClientError;

#[derive(Subcommand)]
pub enum FabricCommand {
    /// Test nodes' ports in pairs, with ib_write_bw
    Test {
        /// The nodes' names [default: all nodes of pools with `infiniband.test`]
        #[arg(value_name = "NODE", value_parser = NodeName::ignoring_case)]
        nodes: Vec<NodeName>,
        /// All nodes of this pool
        #[arg(long, conflicts_with = "nodes")]
        pool: Option<PoolName>,
        /// Consent to tests on nodes that have work, also as partners
        #[arg(long)]
        yes: bool,
    },
    /// Show each port's figures and verdict
    Report {
        /// Only this pool
        #[arg(long)]
        pool: Option<PoolName>,
    },
    /// Stop all tests
    Cancel,
}

pub async fn fabric(global: &Global, command: FabricCommand) -> anyhow::Result<()> {
    let as_text = |pool: Option<PoolName>| pool.map(|it| it.to_string()).unwrap_or_default();
    match command {
        FabricCommand::Test { nodes, pool, yes } => {
            let request = TestFabricRequest {
                nodes: nodes.iter().map(ToString::to_string).collect(),
                pool: as_text(pool),
                disturb_work: yes,
            };
            let mut coordinator = global.client()?.connect_with_notice().await?;
            print_outcome(
                global,
                "fabric test",
                coordinator.test_fabric(request).await,
            )
        }
        FabricCommand::Cancel => {
            let mut coordinator = global.client()?.connect_with_notice().await?;
            let answer = coordinator.cancel_fabric_tests(CancelFabricTestsRequest {});
            print_outcome(global, "fabric cancel", answer.await)
        }
        FabricCommand::Report { pool } => {
            let request = FabricReportRequest {
                pool: as_text(pool),
            };
            let mut coordinator = global.viewer()?.connect_with_notice().await?;
            let answer = coordinator.report_fabric(request).await;
            let answer =
                answer.map_err(|status| ClientError::of_new_call(status, "fabric report"))?;
            let report = answer.into_inner();
            global.answer(
                &report,
                &fabric::render(Screen::of(&Term::stdout()), &report),
            )
        }
    }
}

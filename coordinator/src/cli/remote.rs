//! The commands that ask the coordinator for one act.

use muster_proto::text::printable;
use muster_proto::v1::node_request::Verb;
use muster_proto::v1::{NodeRequest, Outcome, RefoundRequest};

use super::args::{Global, MembershipCommand, NodeArgs};
use crate::client::ClientError;

pub async fn node(global: &Global, command: MembershipCommand) -> anyhow::Result<()> {
    let no_drain = matches!(command, MembershipCommand::Remove { no_drain: true, .. });
    let confirmed = matches!(command, MembershipCommand::Reset { yes: true, .. });
    let (verb, NodeArgs { name, address }) = match command {
        MembershipCommand::Approve(node) => (Verb::Approve, node),
        MembershipCommand::Remove { node, .. } => (Verb::Remove, node),
        MembershipCommand::Retry { name } => (
            Verb::Retry,
            NodeArgs {
                name,
                address: None,
            },
        ),
        MembershipCommand::Reset { name, .. } => (
            Verb::Reset,
            NodeArgs {
                name,
                address: None,
            },
        ),
    };
    let request = NodeRequest {
        verb: verb.into(),
        name: name.to_string(),
        address: address.map(|ip| ip.to_string()).unwrap_or_default(),
        no_drain,
        confirmed,
        ..NodeRequest::default()
    };
    print_outcome(
        global,
        global
            .client()?
            .connect_with_notice()
            .await?
            .act_on_node(request)
            .await,
    )
}

pub async fn refound(global: &Global) -> anyhow::Result<()> {
    print_outcome(
        global,
        global
            .client()?
            .connect_with_notice()
            .await?
            .refound(RefoundRequest {})
            .await,
    )
}

pub fn print_outcome(
    global: &Global,
    answer: Result<tonic::Response<Outcome>, tonic::Status>,
) -> anyhow::Result<()> {
    let outcome = answer.map_err(ClientError::from)?.into_inner();
    global.answer(&outcome, &printable(&outcome.message))
}

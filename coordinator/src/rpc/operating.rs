//! Reads a request to reboot, restart, drain or resume nodes.

use muster_core::model::{Operation, Request, Time};
use muster_core::planner::{Declined, Planner, Selection};
use muster_proto::NodeName;
use muster_proto::v1::{OperateNodesRequest, operate_nodes_request};
use tonic::Status;

use super::invalid;

pub struct Command {
    selection: Selection,
    /// `None` ends the nodes' maintenance.
    request: Option<Request>,
}

pub fn parse_selection(nodes: &[String], pool: &str) -> Result<Selection, Status> {
    match (nodes, pool) {
        (names, "") => {
            let names = names.iter().map(|name| name.parse().map_err(invalid));
            Ok(Selection::Nodes(names.collect::<Result<_, _>>()?))
        }
        ([], pool) => Ok(Selection::Pool(pool.parse().map_err(invalid)?)),
        _ => Err(invalid("name either nodes or a pool")),
    }
}

impl Command {
    pub fn parse(message: OperateNodesRequest) -> Result<Self, Status> {
        use operate_nodes_request::Operation as Asked;
        let operation = match message.operation() {
            Asked::Reboot => Some(Operation::Reboot),
            Asked::Restart => Some(Operation::Restart),
            Asked::Drain => Some(Operation::Drain),
            Asked::Resume => None,
            Asked::Unspecified => {
                return Err(Status::unimplemented(
                    "this coordinator does not know that action; upgrade it",
                ));
            }
        };
        let selection = parse_selection(&message.nodes, &message.pool)?;
        let request = operation.map(|operation| Request {
            operation,
            evicts_pods: !message.no_drain,
        });
        Ok(Self { selection, request })
    }

    /// The node that the event is about, if the command names just one.
    pub fn only_node(&self) -> Option<&NodeName> {
        match &self.selection {
            Selection::Nodes(names) if names.len() == 1 => names.first(),
            Selection::Nodes(_) | Selection::Pool(_) => None,
        }
    }

    pub fn carry_out(&self, planner: &mut Planner, now: Time) -> Result<String, Declined> {
        match self.request {
            Some(request) => planner.request(&self.selection, request, now),
            None => planner.resume(&self.selection, now),
        }
    }
}

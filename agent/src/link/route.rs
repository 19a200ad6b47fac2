//! How to reach the coordinator as this node, for work that needs a connection of its own.

use std::sync::Arc;

use muster_proto::CoordinatorAddress;
use muster_proto::dial::{self, Channel, DialError};
use muster_proto::v1::agent_client::AgentClient;
use rustls::ClientConfig;
use tokio::sync::watch;

type Way = (Vec<CoordinatorAddress>, Arc<ClientConfig>);

#[derive(Clone, Default)]
pub struct Route(watch::Sender<Option<Way>>);

impl Route {
    pub(super) fn set(&self, addresses: Vec<CoordinatorAddress>, tls: Arc<ClientConfig>) {
        self.0.send_replace(Some((addresses, tls)));
    }

    /// Not the link's connection, so that a transfer never stands in the way of a plan or a report.
    pub async fn dial(&self) -> Result<AgentClient<Channel>, DialError> {
        let (addresses, tls) = self.0.borrow().clone().ok_or(DialError::NoAddress)?;
        Ok(AgentClient::new(dial::dial(&addresses, &tls).await?.channel))
    }
}

//! How to reach the coordinator as this node, for calls beside the link's stream.

use std::sync::Arc;

use muster_proto::CoordinatorAddress;
use muster_proto::dial::{self, Channel, DialError};
use muster_proto::v1::agent_client::AgentClient;
use rustls::ClientConfig;
use tokio::sync::watch;

#[derive(Clone)]
struct Destination {
    addresses: Vec<CoordinatorAddress>,
    tls: Arc<ClientConfig>,
}

#[derive(Clone, Default)]
pub struct Route {
    destination: watch::Sender<Option<Destination>>,
    /// The link's own connection, while it has one.
    link: watch::Sender<Option<Channel>>,
}

/// The route has the link's connection for as long as this lives.
pub(super) struct Lent(Route);

impl Drop for Lent {
    fn drop(&mut self) {
        self.0.link.send_replace(None);
    }
}

impl Route {
    pub(super) fn set(&self, addresses: Vec<CoordinatorAddress>, tls: Arc<ClientConfig>) {
        self.destination
            .send_replace(Some(Destination { addresses, tls }));
    }

    pub(super) fn lend(&self, channel: Channel) -> Lent {
        self.link.send_replace(Some(channel));
        Lent(self.clone())
    }

    /// For a call that is too small to be worth a handshake. `None` while the link is down.
    pub fn over_link(&self) -> Option<AgentClient<Channel>> {
        self.link.borrow().clone().map(AgentClient::new)
    }

    /// Opens a new connection, so that a transfer never delays a plan or a report on the link's.
    pub async fn dial(&self) -> Result<AgentClient<Channel>, DialError> {
        let destination = self.destination.borrow().clone();
        let Destination { addresses, tls } = destination.ok_or(DialError::NoAddress)?;
        Ok(AgentClient::new(
            dial::dial(&addresses, &tls).await?.channel,
        ))
    }
}

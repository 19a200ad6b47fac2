//! The page's one connection to the coordinator, the latest status from it, and how old that is.
//!
//! All tabs share it. They ask with short requests, since a browser has only six connections for
//! an address, and a stream for each tab would use them up.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use muster_core::planner::TICK;
use muster_proto::dial::Channel;
use muster_proto::v1::operator_client::OperatorClient;
use muster_proto::v1::{Status, WatchRequest};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::client::{Client, ClientError};

/// After this long without a heartbeat, the connection is made anew. That also keeps the page
/// current with a coordinator that is too old to send heartbeats.
const SILENCE_LIMIT: Duration = Duration::from_secs(4);
/// The status of a large fleet may take this long over a slow link.
const FIRST_STATUS_LIMIT: Duration = Duration::from_secs(60);

/// Why the coordinator gives no answer, in words for the page.
pub struct Unavailable(pub String);

impl<E: Into<ClientError>> From<E> for Unavailable {
    fn from(error: E) -> Self {
        Self(error.into().to_string())
    }
}

#[derive(Default)]
pub struct Feed(watch::Sender<Latest>);

#[derive(Clone, Default)]
pub struct Latest {
    pub status: Option<Arc<Status>>,
    /// This rises with each new status, so that a tab is not sent the one that it has.
    pub serial: u64,
    pub confirmation: Option<Confirmation>,
    /// Why the last try to reach the coordinator has failed. It is empty once one has succeeded.
    pub trouble: String,
    coordinator: Option<OperatorClient<Channel>>,
}

/// The last time that the coordinator said that the status was true.
#[derive(Clone, Copy)]
pub struct Confirmation {
    /// By the coordinator's clock.
    pub now_ms: u64,
    instant: Instant,
    wall_time: SystemTime,
}

impl Confirmation {
    /// The monotonic clock stands still while a laptop sleeps, and the wall clock can be set back.
    /// So the one that gives the greater age counts.
    pub fn age(&self) -> Duration {
        let by_wall_clock = self.wall_time.elapsed().unwrap_or_default();
        self.instant.elapsed().max(by_wall_clock)
    }
}

impl Feed {
    pub fn latest(&self) -> Latest {
        self.0.borrow().clone()
    }

    /// The connection, if it works. One that is being made is given a moment.
    pub async fn coordinator(&self) -> Result<OperatorClient<Channel>, Unavailable> {
        let mut changes = self.0.subscribe();
        let is_settled =
            |latest: &Latest| latest.coordinator.is_some() || !latest.trouble.is_empty();
        let _ = timeout(TICK, changes.wait_for(is_settled)).await;
        let Latest {
            coordinator,
            trouble,
            ..
        } = self.latest();
        coordinator.ok_or_else(|| {
            if trouble.is_empty() {
                silent().into()
            } else {
                Unavailable(trouble)
            }
        })
    }

    pub async fn follow(&self, client: &Client) -> Infallible {
        loop {
            let ended = self.follow_until_silent(client).await;
            self.0.send_modify(|latest| latest.coordinator = None);
            if let Err(error) = ended {
                self.0
                    .send_modify(|latest| latest.trouble = error.to_string());
                tokio::time::sleep(TICK).await;
            }
        }
    }

    async fn follow_until_silent(&self, client: &Client) -> Result<(), ClientError> {
        let mut coordinator = client.connect().await?;
        let request = WatchRequest {
            heartbeats: true,
            ..WatchRequest::default()
        };
        let opening = async {
            let mut statuses = coordinator.watch(request).await?.into_inner();
            let first = statuses.message().await?;
            Ok::<_, ClientError>((statuses, first))
        };
        let (mut statuses, mut next) = timeout(FIRST_STATUS_LIMIT, opening)
            .await
            .map_err(|_| silent())??;
        loop {
            self.take(next.ok_or_else(ClientError::stream_ended)?, &coordinator);
            match timeout(SILENCE_LIMIT, statuses.message()).await {
                Ok(message) => next = message?,
                Err(_) => return Ok(()),
            }
        }
    }

    fn take(&self, status: Status, coordinator: &OperatorClient<Channel>) {
        self.0.send_modify(|latest| {
            latest.confirmation = Some(Confirmation {
                now_ms: status.now_ms,
                instant: Instant::now(),
                wall_time: SystemTime::now(),
            });
            latest.trouble.clear();
            latest.coordinator = Some(coordinator.clone());
            let is_heartbeat = status.cluster.is_none();
            if !is_heartbeat {
                latest.status = Some(Arc::new(status));
                latest.serial += 1;
            }
        });
    }
}

fn silent() -> ClientError {
    ClientError::Lost("it does not answer".into())
}

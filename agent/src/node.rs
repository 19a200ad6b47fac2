//! One node: its link to the coordinator, and the executor that follows what comes over it.

use muster_proto::v1::{Assignment, Report};
use tokio::sync::watch;

use crate::board::Board;
use crate::config::Overrides;
use crate::executor::{self, Work};
use crate::facts;
use crate::host::Host;
use crate::identity::NodeKey;
use crate::journal::Journal;
use crate::link::{Addresses, Link, Route};
use crate::status::LinkState;
use crate::transcript::Transcript;

/// It takes no lock and handles no signal; `muster-agent run` does that around it.
pub struct Node {
    pub(crate) board: Board,
    pub(crate) work: Work,
    link: Link,
    journal: Journal,
    assigned: watch::Receiver<Option<Assignment>>,
}

impl Node {
    pub async fn open(host: Host, overrides: Overrides) -> anyhow::Result<Self> {
        let key = NodeKey::load(&host).await?;
        let board = Board::new(facts::gather(&host));
        let journal = Journal::open(&host, &board, key.id())?;
        let (assignments, assigned) = watch::channel(None);
        let link = Link {
            transcript: Transcript::default(),
            addresses: Addresses::load(&host)?,
            host,
            overrides,
            key,
            board: board.clone(),
            assignments,
            route: Route::default(),
            state: watch::Sender::new(LinkState::Down("starting".into())),
        };
        Ok(Self { board, work: Work::default(), link, journal, assigned })
    }

    pub fn link_state(&self) -> watch::Receiver<LinkState> {
        self.link.state.subscribe()
    }

    pub fn reports(&self) -> watch::Receiver<Report> {
        self.board.watch()
    }

    /// Never ends.
    pub async fn run(self) {
        let Self { board, work, link, journal, assigned } = self;
        let (host, route, transcript) =
            (link.host.clone(), link.route.clone(), link.transcript.clone());
        tokio::select! {
            () = link.run() => {}
            () = executor::run(host, board, journal, route, work, transcript, assigned) => {}
        }
    }
}

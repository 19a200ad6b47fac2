//! One node: its link to the coordinator, and the executor that follows what comes over it.

use muster_proto::v1::{Assignment, Report};
use tokio::sync::watch;

use crate::config::Overrides;
use crate::executor::{self, StopGate};
use crate::facts;
use crate::host::Host;
use crate::identity::NodeKey;
use crate::journal::Journal;
use crate::link::{Addresses, Link, Route, StoredTrust};
use crate::report::SharedReport;
use crate::status::LinkState;
use crate::transcript::Transcript;

/// It takes no lock and handles no signal; `muster-agent run` does that around it.
pub struct Node {
    pub(crate) report: SharedReport,
    pub(crate) stop_gate: StopGate,
    link: Link,
    journal: Journal,
    assigned: watch::Receiver<Option<Assignment>>,
}

impl Node {
    pub async fn open(host: Host, overrides: Overrides) -> anyhow::Result<Self> {
        let key = NodeKey::load(&host).await?;
        let report = SharedReport::new(facts::gather(&host));
        let journal = Journal::open(&host, &report, key.id())?;
        let (assignments, assigned) = watch::channel(None);
        let link = Link {
            transcript: Transcript::default(),
            addresses: Addresses::load(&host)?,
            trust: StoredTrust::load(&host)?,
            host,
            overrides,
            key,
            report: report.clone(),
            assignments,
            route: Route::default(),
            state: watch::Sender::new(LinkState::Down("starting".into())),
        };
        Ok(Self {
            report,
            stop_gate: StopGate::default(),
            link,
            journal,
            assigned,
        })
    }

    pub fn link_state(&self) -> watch::Receiver<LinkState> {
        self.link.state.subscribe()
    }

    pub fn reports(&self) -> watch::Receiver<Report> {
        self.report.watch()
    }

    /// Never ends.
    pub async fn run(self) {
        let Self {
            report,
            stop_gate,
            link,
            journal,
            assigned,
        } = self;
        let host = link.host.clone();
        let route = link.route.clone();
        let transcript = link.transcript.clone();
        tokio::select! {
            () = link.run() => {}
            () = executor::run(host, report, journal, route, stop_gate, transcript, assigned) => {}
        }
    }
}

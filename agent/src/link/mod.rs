//! Keeps one stream open to the coordinator: enrols when it must, sends reports, takes assignments.

mod addresses;
mod error;
mod logs;
mod redial;
mod route;
mod trust;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use muster_proto::dial::{self, Connection, MAX_MESSAGE_BYTES};
use muster_proto::tls::{self, ClientCredential};
use muster_proto::trust::Bundle;
use muster_proto::v1::agent_client::AgentClient;
use muster_proto::v1::{
    AgentMessage, Assignment, EnrolRequest, Hello, Instance, TrustBundle, agent_message,
    coordinator_message, enrol_response,
};
use muster_proto::{CoordinatorAddress, Digest, NodeName, PoolToken, capability};
use rustls::ClientConfig;
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tokio_stream::{Stream, StreamExt};

use crate::config::{Config, Overrides};
use crate::exec::Commands;
use crate::facts;
use crate::host::Host;
use crate::identity::{Enrolment, NodeKey};
use crate::report::{Feed, SharedReport};
use crate::status::LinkState;
use crate::transcript::Transcript;
pub use addresses::Addresses;
use error::LinkError;
use redial::Redial;
pub use route::Route;
pub use trust::StoredTrust;

pub struct Link {
    pub host: Host,
    pub overrides: Overrides,
    pub key: NodeKey,
    pub addresses: Addresses,
    pub trust: StoredTrust,
    pub report: SharedReport,
    pub transcript: Transcript,
    pub assignments: watch::Sender<Option<Assignment>>,
    pub route: Route,
    pub state: watch::Sender<LinkState>,
}

/// What the next attempt to connect needs to know of the earlier ones.
#[derive(Default)]
struct History {
    pauses: Redial,
    /// The certificate was shown and got no assignment. It may have expired, which TLS reports
    /// only as a broken connection; enrolling again is always safe.
    doubt_certificate: bool,
    warned_of_keys: Vec<String>,
}

impl Link {
    /// Never ends. The config is read anew for each attempt, so mending it needs no restart.
    pub async fn run(mut self) {
        let mut history = History::default();
        let mut was_forgotten = false;
        loop {
            let Err(error) = self.attempt(&mut history).await;
            if matches!(error, LinkError::Removed(_) | LinkError::PerhapsRemoved(_)) {
                self.assignments.send_replace(None);
            }
            if let LinkError::Removed(words) = &error
                && let Err(unsaved) = self.key.note_removal(&self.host, words).await
            {
                tracing::warn!("{unsaved}");
            }
            self.state.send_replace(LinkState::Down(error.to_string()));

            // A forgotten node enrols again at once, but doing so twice in a row would be a loop.
            let is_forgotten = matches!(error, LinkError::Forgotten);
            let retries_at_once = is_forgotten && !was_forgotten;
            was_forgotten = is_forgotten;
            if error.is_refusal() {
                tokio::time::sleep(history.pauses.pause_after_refusal()).await;
            } else if !retries_at_once {
                tokio::time::sleep(history.pauses.pause_after_failure()).await;
            }
        }
    }

    async fn attempt(&mut self, history: &mut History) -> Result<Infallible, LinkError> {
        if let Some(words) = self.key.removal() {
            return Err(LinkError::Removed(words.clone()));
        }
        let config = Config::load(&self.host, &self.overrides)?;
        if config.unknown_keys != history.warned_of_keys {
            tracing::warn!(
                "ignoring unknown keys in /etc/muster/agent.yaml: {:?}",
                config.unknown_keys
            );
            history.warned_of_keys.clone_from(&config.unknown_keys);
        }
        // A machine that has enrolled needs no token.
        let (ca, token) = match (config.read_token(), self.key.enrolment()) {
            (Ok(token), _) => (token.unverified_claims().ca, Some(token)),
            (Err(_), Some(enrolment)) => (enrolment.ca, None),
            (Err(error), None) => return Err(error.into()),
        };
        let enrolment = match self.enrolment_under(ca) {
            Some(known) if !history.doubt_certificate => known,
            _ => self.enrol(&config, ca, token).await?,
        };
        let tls = self.update_route(&config, &enrolment)?;
        let connection = self.dial(&config, ca, &tls).await?;
        history.doubt_certificate = true;
        self.attach(&config, connection, enrolment, history).await
    }

    /// The node's enrolment, unless that is in another cluster than the one of this CA.
    fn enrolment_under(&self, ca: Digest) -> Option<Enrolment> {
        let known = self.key.enrolment()?.clone();
        let is_same_cluster = self.trust.for_ca(ca).knows(known.ca);
        is_same_cluster.then_some(Enrolment { ca, ..known })
    }

    async fn dial(
        &mut self,
        config: &Config,
        ca: Digest,
        tls: &Arc<ClientConfig>,
    ) -> Result<Connection, LinkError> {
        Ok(dial::dial(&self.addresses.for_config(&config.coordinator, ca), tls).await?)
    }

    fn update_route(
        &mut self,
        config: &Config,
        enrolment: &Enrolment,
    ) -> Result<Arc<ClientConfig>, LinkError> {
        let trust = self.trust.for_ca(enrolment.ca);
        let tls = tls_config(&trust, Some(self.key.credential(enrolment)))?;
        self.route.set(
            self.addresses.for_config(&config.coordinator, enrolment.ca),
            tls.clone(),
        );
        Ok(tls)
    }

    async fn enrol(
        &mut self,
        config: &Config,
        ca: Digest,
        token: Option<PoolToken>,
    ) -> Result<Enrolment, LinkError> {
        let previous = self.enrolment_under(ca);
        let previous = previous.as_ref();
        let name = match (previous, &config.name) {
            (Some(known), _) => known.name.clone(),
            (None, Some(name)) => name.to_string(),
            (None, None) => name_from(&facts::hostname(&self.host))?.to_string(),
        };
        // The handshake has proved the CA before the token goes anywhere.
        let tls = tls_config(&self.trust.for_ca(ca), None)?;
        let connection = self.dial(config, ca, &tls).await?;
        let mut request = EnrolRequest {
            token: token.map(|token| token.to_secret()),
            name,
            certificate_request: self
                .key
                .certificate_request()
                .map_err(|cause| LinkError::Key(cause.to_string()))?,
            previous_certificate: previous
                .map(|known| known.certificate.clone())
                .unwrap_or_default(),
            address: config
                .address
                .unwrap_or(connection.local_address)
                .to_string(),
            machine_ids: self.machine_ids(),
            ..EnrolRequest::default()
        };
        let mut client = AgentClient::new(connection.channel);
        let is_named = previous.is_some() || config.name.is_some();
        loop {
            request.full_name = if is_named {
                request.name.clone()
            } else {
                facts::fqdn(&self.host).unwrap_or_default()
            };
            match client.enrol(request.clone()).await?.into_inner().outcome {
                Some(enrol_response::Outcome::Admitted(issued)) => {
                    return Ok(self.key.accept(&self.host, ca, issued).await?);
                }
                Some(enrol_response::Outcome::Pending(reason)) => {
                    self.state
                        .send_replace(LinkState::Down(format!("pending: {reason}")));
                    request.patient = true;
                }
                None => {
                    return Err(LinkError::Lost(
                        "its answer is unknown to this agent".into(),
                    ));
                }
            }
        }
    }

    fn machine_ids(&self) -> Vec<String> {
        let reports = self.report.watch();
        let report = reports.borrow();
        let instance = report
            .facts
            .as_ref()
            .and_then(|facts| facts.instance.as_ref());
        instance.map(Instance::ids).unwrap_or_default()
    }

    async fn attach(
        &mut self,
        config: &Config,
        connection: Connection,
        mut enrolment: Enrolment,
        history: &mut History,
    ) -> Result<Infallible, LinkError> {
        self.report.update(|report| {
            let facts = report.facts.get_or_insert_default();
            facts.given_address = config
                .address
                .map(|address| address.to_string())
                .unwrap_or_default();
            facts.coordinators = config
                .coordinator
                .iter()
                .map(|address| address.host.to_string())
                .collect();
            facts.link_address = connection.local_address.to_string();
        });
        let hello = agent_message::Kind::Hello(Hello {
            name: enrolment.name.clone(),
            agent_version: env!("CARGO_PKG_VERSION").to_owned(),
            capabilities: capability::SUPPORTED
                .iter()
                .map(ToString::to_string)
                .collect(),
            boot_id: facts::boot_id(&self.host),
        });
        let takes_changes = Arc::new(AtomicBool::new(false));
        let reports = reports(self.report.feed(), takes_changes.clone());
        let (mut logs, logged) = logs::Logs::start(self.host.clone(), self.transcript.clone());
        let (mut commands, progress) = Commands::new(self.host.clone(), self.transcript.clone());
        let stored_bundle = watch::Sender::new(TrustBundle::default());
        let bundles =
            WatchStream::from_changes(stored_bundle.subscribe()).map(agent_message::Kind::Trust);
        let outgoing = tokio_stream::once(hello)
            .chain(reports.merge(logged).merge(progress).merge(bundles))
            .map(|kind| AgentMessage { kind: Some(kind) });
        let _lent = self.route.lend(connection.channel.clone());
        let mut client =
            AgentClient::new(connection.channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let mut incoming = client.attach(outgoing).await?.into_inner();

        if let Some(wish) = config
            .name
            .as_ref()
            .filter(|wish| wish.as_str() != enrolment.name)
        {
            tracing::warn!(
                "ignoring the name {wish}: this machine enrolled as {}, and stays that",
                enrolment.name
            );
        }
        history.doubt_certificate = false;
        history.pauses.connected();
        self.state
            .send_replace(LinkState::Up(enrolment.name.clone()));
        let mut last_assignment = Assignment::default();
        while let Some(message) = incoming.message().await? {
            match message.kind {
                Some(coordinator_message::Kind::Assignment(assignment)) => {
                    self.accept_assignment(assignment, &connection.address)
                        .await;
                }
                Some(coordinator_message::Kind::AssignmentChange(change)) => {
                    takes_changes.store(true, Ordering::Relaxed);
                    last_assignment = change
                        .apply_to(&last_assignment)
                        .map_err(|unfit| LinkError::Lost(unfit.to_string()))?;
                    self.accept_assignment(last_assignment.clone(), &connection.address)
                        .await;
                }
                Some(coordinator_message::Kind::Renewal(issued)) => {
                    enrolment = self.key.accept(&self.host, enrolment.ca, issued).await?;
                    self.update_route(config, &enrolment)?;
                }
                Some(coordinator_message::Kind::Trust(sent)) => {
                    let is_stored = self.store_trust(enrolment.ca, &sent).await;
                    if is_stored {
                        self.update_route(config, &enrolment)?;
                        stored_bundle.send_replace(sent);
                    }
                }
                Some(coordinator_message::Kind::ServiceLogs(request)) => logs.answer(request),
                Some(coordinator_message::Kind::Exec(orders)) => commands.follow(orders),
                None => {}
            }
        }
        Err(LinkError::Lost("the coordinator closed it".into()))
    }

    /// Returns whether the bundle is on disk. A node whose disk is full stays connected, so that an
    /// operator can mend it, and the coordinator names it as one that has not followed.
    async fn store_trust(&mut self, ca: Digest, sent: &TrustBundle) -> bool {
        let Some(bundle) = Bundle::from_message(sent) else {
            tracing::error!("ignoring a trust bundle that cannot be read");
            return false;
        };
        let stored = self.trust.follow(&self.host, ca, bundle).await;
        if let Err(error) = &stored {
            tracing::error!("cannot follow the rotation of keys: {error}");
        }
        stored.is_ok()
    }

    /// The coordinator checks capabilities too; this makes sure that nothing is ever half applied.
    async fn accept_assignment(&mut self, assignment: Assignment, from: &CoordinatorAddress) {
        self.addresses
            .learn(&self.host, &assignment.coordinators, from)
            .await;
        let needs = assignment.needs();
        if let Some(need) = needs
            .iter()
            .find(|need| !capability::SUPPORTED.contains(need))
        {
            tracing::error!("ignoring an assignment: this agent is too old for {need}");
            return;
        }
        self.assignments.send_replace(Some(assignment));
    }
}

/// The first report is whole. Later ones are changes, once the coordinator has shown that it takes them.
fn reports(feed: Feed, takes_changes: Arc<AtomicBool>) -> impl Stream<Item = agent_message::Kind> {
    let next = move |number: u64| {
        let mut feed = feed.clone();
        let takes_changes = takes_changes.clone();
        Box::pin(async move {
            feed.until_due().await;
            if number > 0 && takes_changes.load(Ordering::Relaxed) {
                feed.take_change()
            } else {
                feed.take_whole()
            }
        })
    };
    tokio_stream::iter(0..).then(next)
}

fn tls_config(
    trust: &Bundle,
    credential: Option<ClientCredential>,
) -> Result<Arc<ClientConfig>, LinkError> {
    tls::client_config_for(trust, credential).map_err(|cause| LinkError::Key(cause.to_string()))
}

/// "localhost" is what a machine is called before its cloud has named it.
fn name_from(hostname: &str) -> Result<NodeName, LinkError> {
    let short = hostname
        .split('.')
        .next()
        .unwrap_or_default()
        .to_ascii_lowercase();
    match short.parse() {
        Ok(name) if short != "localhost" => Ok(name),
        _ => Err(LinkError::NoName(hostname.to_owned())),
    }
}

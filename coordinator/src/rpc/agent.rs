//! A node's stream: reports in, assignments and renewed certificates out.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use muster_core::planner::AttachError;
use muster_proto::dial::MAX_MESSAGE_BYTES;
use muster_proto::refusal::{self, Kind};
use muster_proto::v1::agent_server::Agent;
use muster_proto::v1::{
    AgentMessage, EnrolRequest, EnrolResponse, FetchRequest, Hello, UploadRequest, UploadResponse,
    agent_message, coordinator_message,
};
use muster_proto::{Digest, Identity, NodeName, PoolName, capability};
use prost::Message;
use tokio::sync::oneshot;
use tonic::{Request, Response, Status, Streaming};

use super::anonymous::AnonymousLimiter;
use super::contents::Outboxes;
use super::enrol;
use super::listener::Caller;
use super::outbox_body;
use super::snapshot_transfer;
use super::throttle::Throttle;
use super::transfer;
use crate::archive::Archive;
use crate::artifacts::Artifacts;
use crate::control::{Control, ExecChannel, LinkEnd, LinkId, Outbox, State};
use crate::keyring::Keyring;
use crate::pki::Peer;

const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// The shortest pause between two messages of output. An agent pauses for twice as long.
const OUTPUT_PAUSE: Duration = Duration::from_millis(50);
/// Output that comes faster is dropped once it is this far ahead of that pace.
const OUTPUT_BURST: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct AgentService {
    pub control: Control,
    pub artifacts: Artifacts,
    pub archive: Archive,
    pub outboxes: Outboxes,
    pub anonymous: AnonymousLimiter,
    pub keyring: Keyring,
    pub certificate_lifetime: Duration,
}

#[tonic::async_trait]
impl Agent for AgentService {
    type AttachStream = outbox_body::Placeholder;
    type FetchStream = transfer::Chunks;

    async fn fetch(
        &self,
        request: Request<FetchRequest>,
    ) -> Result<Response<Self::FetchStream>, Status> {
        let peer = Caller::of(&request)?.certified()?;
        let key = peer.key.id();
        let identity = peer.identity.clone();
        let request = request.into_inner();
        transfer::check_count(&request)?;
        let packs = self.control.packs.borrow().clone();
        let of_own_plan = self.outboxes.find(key, &request, &packs);
        // A standby calls as the owner, since it has the CA's key.
        let mut may_read_folder = matches!(identity, Identity::Owner);
        if of_own_plan.is_none() && !may_read_folder {
            let digest = transfer::digest(&request.sha256);
            let look = move |state: &State| is_release_file(state, key, digest);
            may_read_folder = self.control.read(look).await??;
        }
        let transfer = self.artifacts.begin_transfer(key).ok_or_else(|| {
            Status::resource_exhausted(
                "this node has too many transfers; one of them must end first",
            )
        })?;
        if of_own_plan.is_none()
            && let Identity::Node { name, .. } = identity
            && let Some(granted) = snapshot_transfer::grant(&self.control, name, &request).await?
        {
            let offset = request.offset;
            return snapshot_transfer::send(
                &self.control,
                &self.archive,
                granted,
                offset,
                transfer,
            )
            .await
            .map(Response::new);
        }
        let origin = match of_own_plan {
            Some(origin) => origin,
            None if may_read_folder => transfer::Origin::release_file(&request)?,
            None => return Err(Status::not_found(transfer::NOT_PUSHED)),
        };
        transfer::send(self.artifacts.clone(), transfer, origin, request.offset)
            .await
            .map(Response::new)
    }

    async fn upload(
        &self,
        request: Request<Streaming<UploadRequest>>,
    ) -> Result<Response<UploadResponse>, Status> {
        let peer = Caller::of(&request)?.certified()?;
        let key = peer.key.id();
        let Identity::Node { name, .. } = peer.identity.clone() else {
            return Err(Status::permission_denied(
                "only a node uploads, and this is an operator's certificate",
            ));
        };
        snapshot_transfer::receive(
            &self.control,
            &self.archive,
            name,
            key,
            request.into_inner(),
        )
        .await?;
        Ok(Response::new(UploadResponse {}))
    }

    async fn enrol(
        &self,
        request: Request<EnrolRequest>,
    ) -> Result<Response<EnrolResponse>, Status> {
        let source = Caller::of(&request)?.address;
        let outcome = self.admit(request.into_inner(), source).await?;
        Ok(Response::new(EnrolResponse {
            outcome: Some(outcome),
        }))
    }

    async fn attach(
        &self,
        request: Request<Streaming<AgentMessage>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let caller = Caller::of(&request)?.clone();
        let peer = caller.certified()?.clone();
        let Identity::Node { pool, name } = peer.identity.clone() else {
            let why = "only a node has a plan, and this is an operator's certificate";
            return Err(refusal::status(Kind::Denied, why));
        };
        let mut incoming = request.into_inner();
        let hello = read_hello(&mut incoming).await?;
        if hello.name != name.as_str() {
            let why =
                format!("this certificate is that of node {name}, and gets no other node's plan");
            return Err(refusal::status(Kind::Denied, why));
        }

        let takes_changes = hello
            .capabilities
            .iter()
            .any(|it| it == capability::CHANGES);
        let outbox = if takes_changes {
            Outbox::of_changes()
        } else {
            Outbox::default()
        };
        let stream = NodeStream {
            service: self.clone(),
            caller,
            peer,
            pool,
            name,
            outbox: outbox.clone(),
            exec: ExecChannel::new(outbox.clone()),
        };
        let (answer, answered) = oneshot::channel();
        // The stream has a task of its own, so that a caller who hangs up now is still detached.
        tokio::spawn(async move {
            match stream.attach(hello).await {
                Ok((link, end)) => {
                    let _ = answer.send(Ok(()));
                    stream.run(link, &mut incoming, end).await;
                }
                Err(status) => {
                    let _ = answer.send(Err(status));
                }
            }
        });
        answered
            .await
            .map_err(|_| Status::internal("the stream ended early"))??;
        Ok(outbox_body::respond_with(outbox))
    }
}

/// Any enrolled node may have a release file. The same folder holds packs, with the files of any pool.
fn is_release_file(
    state: &State,
    key: Digest,
    file: Result<Digest, Status>,
) -> Result<bool, Status> {
    let planner = state.planner().filter(|planner| planner.knows(key));
    let planner = planner
        .ok_or_else(|| Status::permission_denied("only an enrolled node gets release files"))?;
    let file = file?;
    Ok(planner.release_files().any(|known| *known == file))
}

async fn read_hello(incoming: &mut Streaming<AgentMessage>) -> Result<Hello, Status> {
    let first = tokio::time::timeout(HELLO_TIMEOUT, incoming.message())
        .await
        .unwrap_or(Ok(None))?;
    match first.and_then(|message| message.kind) {
        Some(agent_message::Kind::Hello(hello)) => Ok(hello),
        _ => Err(refusal::status(
            Kind::Malformed,
            "the stream must begin with a Hello",
        )),
    }
}

fn status_of(error: &AttachError) -> Status {
    match error {
        AttachError::Unknown => refusal::status(Kind::UnknownNode, error.to_string()),
        AttachError::Refused(refused) => enrol::status_of(refused),
        AttachError::Twin => refusal::status(Kind::KeyInUse, error.to_string()),
    }
}

struct NodeStream {
    service: AgentService,
    caller: Caller,
    peer: Arc<Peer>,
    pool: PoolName,
    name: NodeName,
    outbox: Outbox,
    exec: ExecChannel,
}

impl NodeStream {
    async fn attach(&self, hello: Hello) -> Result<(LinkId, LinkEnd), Status> {
        let address = self.caller.address;
        let shown_ca = self.caller.shown_ca;
        let key = self.peer.key.id();
        let outbox = self.outbox.clone();
        let exec = self.exec.clone();
        let control = &self.service.control;
        let attached = control
            .change(move |state| state.attach(key, address, shown_ca, hello, outbox, exec))
            .await?;
        attached.map_err(|error| status_of(&error))
    }

    async fn run(&self, link: LinkId, incoming: &mut Streaming<AgentMessage>, end: LinkEnd) {
        let key = self.peer.key.id();
        self.service.outboxes.insert(key, self.outbox.clone());
        tokio::select! {
            () = self.take_reports(&link, incoming) => {}
            // The control loop has dropped the link, even if the node no longer reads.
            _ = end => {}
            () = self.renew() => {}
        }
        self.service.outboxes.remove(key, &self.outbox);
        self.exec.close();
        let _ = self
            .service
            .control
            .tell(move |state| state.detach(&link))
            .await;
        self.outbox.close(None);
    }

    async fn take_reports(&self, link: &LinkId, incoming: &mut Streaming<AgentMessage>) {
        let mut output_due = Instant::now();
        let mut throttle = Throttle::new();
        let mut journal_bytes = 0;
        while let Ok(Some(message)) = incoming.message().await {
            throttle.admit(message.encoded_len()).await;
            let control = &self.service.control;
            let link = link.clone();
            let taken = match message.kind {
                Some(agent_message::Kind::Report(report)) => {
                    control.tell(move |state| state.report(&link, report)).await
                }
                Some(agent_message::Kind::ReportChange(change)) => {
                    let entries = change.report.iter().flat_map(|report| &report.journal);
                    let sizes = entries.map(|(step, fingerprint)| step.len() + fingerprint.len());
                    journal_bytes += sizes.sum::<usize>();
                    // Changes could make a journal grow without end. A new stream begins with a
                    // whole report, which a message's size bounds.
                    if journal_bytes > MAX_MESSAGE_BYTES {
                        return;
                    }
                    control
                        .tell(move |state| state.report_change(&link, change))
                        .await
                }
                Some(agent_message::Kind::ServiceLogs(answer)) => {
                    control
                        .tell(move |state| state.take_service_logs(&link, &answer.logs))
                        .await
                }
                Some(agent_message::Kind::Trust(bundle)) => {
                    control
                        .tell(move |state| state.note_stored_bundle(&link, &bundle))
                        .await
                }
                Some(agent_message::Kind::Output(output)) => {
                    output_due = output_due.max(Instant::now());
                    if output_due < Instant::now() + OUTPUT_BURST {
                        output_due += OUTPUT_PAUSE;
                        control
                            .history
                            .output(&self.name, control.clock.now(), output);
                    }
                    continue;
                }
                Some(agent_message::Kind::Exec(progress)) => {
                    self.exec.receive(progress);
                    continue;
                }
                Some(agent_message::Kind::Hello(_)) | None => continue,
            };
            if taken.is_err() {
                return;
            }
        }
    }

    /// Sends a new certificate at each half-life, and whenever another CA has become the active one.
    async fn renew(&self) {
        let half_life = self.service.certificate_lifetime / 2;
        let mut pause = (self.peer.expires - half_life)
            .duration_since(SystemTime::now())
            .unwrap_or_default();
        let mut issuer = self.caller.issuer;
        let mut identities = self.service.keyring.watch();
        loop {
            tokio::select! {
                () = tokio::time::sleep(pause) => {}
                _ = identities.wait_for(|now| Some(now.active.ca) != issuer) => {}
            }
            pause = half_life;
            let Some(keys) = self.service.control.keys.borrow().clone() else {
                return;
            };
            issuer = Some(keys.identities.active.ca);
            let Ok(renewed) =
                self.service
                    .certify(&keys, &self.peer.key, self.pool.clone(), self.name.clone())
            else {
                return;
            };
            self.outbox.put(coordinator_message::Kind::Renewal(renewed));
        }
    }
}

//! One simulated worker's calls to the coordinator.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use muster_proto::changes::MAX_MORE_CONTENTS;
use muster_proto::dial::{self, Channel};
use muster_proto::tls::{self, ClientCredential};
use muster_proto::v1::agent_client::AgentClient;
use muster_proto::v1::agent_message::Kind as Outgoing;
use muster_proto::v1::coordinator_message::Kind as Incoming;
use muster_proto::v1::progress::State;
use muster_proto::v1::step::Action;
use muster_proto::v1::{
    AgentMessage, Assignment, ContentReference, EnrolRequest, FetchRequest, Hello, PlanState,
    Progress, Report, ReportChange, Step, TaskState, enrol_response,
};
use muster_proto::{CoordinatorAddress, PoolToken, capability};
use prost::Message;
use rustls::ClientConfig;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::machine::Machine;
use super::{SOURCES, Totals, api};

/// From this size on, a real agent fetches a file over a connection of its own.
const LARGE_BYTES: u64 = 256 << 10;
/// The step that notes the last `apply`.
const STAMP_STEP: &str = "applied";
/// Real machines would each make their own handshakes. These share the coordinator's processors,
/// and would run into its time limit.
static HANDSHAKES: Semaphore = Semaphore::const_new(200);

struct Route {
    addresses: [CoordinatorAddress; 1],
    tls: Arc<ClientConfig>,
}

impl Route {
    async fn dial(&self) -> AgentClient<Channel> {
        let _handshake = HANDSHAKES.acquire().await.unwrap();
        loop {
            match dial::dial(&self.addresses, &self.tls).await {
                Ok(connection) => return AgentClient::new(connection.channel),
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    }
}

async fn enrol(number: usize, name: &str, token: PoolToken) -> Route {
    let ca = token.unverified_claims().ca;
    let anonymous = Route {
        addresses: [format!("127.1.{}.1", number % SOURCES).parse().unwrap()],
        tls: tls::client_config(ca, None).unwrap(),
    };
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
    let signing_request = rcgen::CertificateParams::default().serialize_request(&key);
    let request = EnrolRequest {
        token: Some(token.to_secret()),
        name: name.to_owned(),
        certificate_request: signing_request.unwrap().der().to_vec(),
        ..EnrolRequest::default()
    };
    loop {
        let answer = anonymous.dial().await.enrol(request.clone()).await;
        if let Ok(Some(enrol_response::Outcome::Admitted(issued))) =
            answer.map(|it| it.into_inner().outcome)
        {
            let credential = ClientCredential {
                certificate: issued.certificate.into(),
                key: key.into(),
            };
            return Route {
                tls: tls::client_config(ca, Some(credential)).unwrap(),
                ..anonymous
            };
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn progress(state: State, step: &str) -> Option<Progress> {
    Some(Progress {
        state: state.into(),
        step: step.to_owned(),
        ..Progress::default()
    })
}

fn size_of(references: &[&ContentReference]) -> u64 {
    references.iter().map(|it| it.size).sum()
}

struct Worker {
    machine: Machine,
    route: Route,
    link: AgentClient<Channel>,
    outgoing: mpsc::UnboundedSender<AgentMessage>,
    totals: Arc<Totals>,
    journal: HashMap<String, String>,
    /// Its journal has only what the coordinator has not been told.
    report: Report,
    removed: Vec<String>,
    last_sent: Report,
    finished_tasks: HashSet<String>,
}

pub(super) async fn run(number: usize, token: PoolToken, totals: Arc<Totals>) {
    let machine = Machine::new(number);
    let route = enrol(number, &machine.name, token).await;
    let (outgoing, messages) = mpsc::unbounded_channel();
    let mut worker = Worker {
        link: route.dial().await,
        report: Report {
            facts: Some(machine.facts()),
            ..Report::default()
        },
        machine,
        route,
        outgoing,
        totals,
        journal: HashMap::new(),
        removed: Vec::new(),
        last_sent: Report::default(),
        finished_tasks: HashSet::new(),
    };
    worker.send(Outgoing::Hello(Hello {
        name: worker.machine.name.clone(),
        agent_version: env!("CARGO_PKG_VERSION").to_owned(),
        capabilities: Vec::from_iter(capability::SUPPORTED.iter().map(ToString::to_string)),
        boot_id: "first".to_owned(),
    }));
    worker.send(Outgoing::Report(worker.report.clone()));
    let attached = worker.link.attach(UnboundedReceiverStream::new(messages));
    let mut incoming = attached.await.unwrap().into_inner();
    let mut assignment = Assignment::default();
    while let Ok(Some(message)) = incoming.message().await {
        worker.count(&message);
        if let Some(Incoming::AssignmentChange(change)) = message.kind {
            assignment = change.apply_to(&assignment).unwrap();
            worker.follow(&assignment).await;
        }
    }
}

impl Worker {
    fn send(&self, message: Outgoing) {
        let _ = self.outgoing.send(AgentMessage {
            kind: Some(message),
        });
    }

    fn count(&self, message: &impl Message) {
        let bytes = message.encoded_len() as u64;
        self.totals
            .received_bytes
            .fetch_add(bytes, Ordering::Relaxed);
    }

    fn report_any_change(&mut self) {
        if self.report == self.last_sent && self.removed.is_empty() {
            return;
        }
        let change = ReportChange {
            report: Some(self.report.clone()),
            removed: std::mem::take(&mut self.removed),
        };
        self.send(Outgoing::ReportChange(change));
        self.report.journal = BTreeMap::new();
        self.last_sent = self.report.clone();
    }

    async fn follow(&mut self, assignment: &Assignment) {
        self.report.probes = self.machine.answer(&assignment.probes);
        let is_assigned = |id: &String| assignment.tasks.iter().any(|task| task.id == *id);
        self.report.tasks.retain(|id, _| is_assigned(id));
        if let Some(plan) = &assignment.plan
            && self
                .report
                .plan
                .as_ref()
                .is_none_or(|it| it.digest != plan.digest)
        {
            let stamp = self.journal.get(STAMP_STEP).cloned();
            self.fetch_changed_files(&plan.steps).await;
            for step in &plan.steps {
                self.take_step(&plan.digest, step);
            }
            self.set_plan_state(&plan.digest, State::Done, "");
            self.report_any_change();
            if self.journal.get(STAMP_STEP) != stamp.as_ref() {
                self.totals.applied.fetch_add(1, Ordering::Relaxed);
            }
        }
        for task in &assignment.tasks {
            if self.finished_tasks.insert(task.id.clone()) {
                self.run_task(&task.id, &task.steps).await;
                self.report.probes = self.machine.answer(&assignment.probes);
            }
        }
        self.report_any_change();
    }

    fn set_plan_state(&mut self, digest: &str, state: State, step: &str) {
        self.report.plan = Some(PlanState {
            digest: digest.to_owned(),
            progress: progress(state, step),
            ..PlanState::default()
        });
    }

    fn take_step(&mut self, plan: &str, step: &Step) {
        match &step.action {
            Some(Action::Keep(_) | Action::Wait(_)) => return,
            Some(Action::Remove(_)) => {
                self.journal.remove(&step.name);
                return self.removed.push(step.name.clone());
            }
            _ if self.journal.get(&step.name) == Some(&step.fingerprint) => return,
            Some(Action::Command(_) | Action::Service(_)) => {
                self.set_plan_state(plan, State::Running, &step.name);
                self.report_any_change();
            }
            _ => {}
        }
        let (name, fingerprint) = (step.name.clone(), step.fingerprint.clone());
        self.journal.insert(name.clone(), fingerprint.clone());
        self.report.journal.insert(name, fingerprint);
    }

    /// Small files share a call, as those of a real agent do.
    async fn fetch_changed_files(&self, steps: &[Step]) {
        let mut batch: Vec<&ContentReference> = Vec::new();
        for step in steps {
            let Some(Action::File(file)) = &step.action else {
                continue;
            };
            let has_changed = self.journal.get(&step.name) != Some(&step.fingerprint);
            let Some(reference) = file.reference.as_ref().filter(|_| has_changed) else {
                continue;
            };
            if batch.len() > MAX_MORE_CONTENTS || size_of(&batch) + reference.size >= LARGE_BYTES {
                self.fetch(&std::mem::take(&mut batch)).await;
            }
            batch.push(reference);
        }
        self.fetch(&batch).await;
    }

    async fn fetch(&self, references: &[&ContentReference]) {
        let [first, more @ ..] = references else {
            return;
        };
        let request = FetchRequest {
            sha256: first.sha256.clone(),
            offset: 0,
            more_sha256: more.iter().map(|it| it.sha256.clone()).collect(),
        };
        let mut client = if first.size >= LARGE_BYTES {
            self.route.dial().await
        } else {
            self.link.clone()
        };
        let mut chunks = client.fetch(request).await.unwrap().into_inner();
        let mut size = 0;
        while let Some(chunk) = chunks.message().await.unwrap() {
            self.count(&chunk);
            size += chunk.data.len() as u64;
        }
        assert_eq!(size, size_of(references));
    }

    fn set_task_state(&mut self, id: &str, state: State, step: &str) {
        let state = TaskState {
            progress: progress(state, step),
            ..TaskState::default()
        };
        self.report.tasks.insert(id.to_owned(), state);
    }

    async fn run_task(&mut self, id: &str, steps: &[Step]) {
        for step in steps {
            if let Some(Action::File(file)) = &step.action {
                self.machine.write(file);
            }
            if step.name == "command:kubeadm-join" {
                self.set_task_state(id, State::Running, &step.name);
                self.report_any_change();
                api::create_ready_node(&self.machine.name, self.machine.address).await;
                self.totals.joined.fetch_add(1, Ordering::Relaxed);
            }
        }
        self.set_task_state(id, State::Done, "");
    }
}

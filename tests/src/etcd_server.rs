//! A server of a one-node kubeadm cluster on loopback, for tests of snapshots and kubeconfigs.
//!
//! Its agent is real, and runs under `--root`, where no command runs and no etcd answers. So it
//! calls a relay, which stands in for those: it has the founding write keys, answers the probes of a
//! healthy server, signs certificates, and points each upload at a database that the test has made.
//! Everything else, uploads and fetches too, passes between the agent and the coordinator unchanged.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use muster::secrets::Secrets;
use muster_core::model::Snapshot;
use muster_core::render::step;
use muster_proto::dial::{self, Channel};
use muster_proto::digest::Hasher;
use muster_proto::tls::{self, ClientCredential};
use muster_proto::v1::agent_client::AgentClient;
use muster_proto::v1::agent_server::{Agent, AgentServer};
use muster_proto::v1::probe_value::Outcome;
use muster_proto::v1::step::Action;
use muster_proto::v1::{
    AgentMessage, Assignment, Chunk, CoordinatorMessage, EnrolRequest, EnrolResponse, FetchRequest,
    Report, UploadRequest, UploadResponse, agent_message, coordinator_message,
};
use muster_proto::{CoordinatorAddress, Digest};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status, Streaming};

use crate::loopback::{LIMIT, Site};
use crate::programs::Background;
use crate::until;

pub const SPEC: &str = "version: 1\nname: test\nkubernetes: {distro: kubeadm, version: v1.34.3}\n\
                        pools: {heads: {roles: [control-plane, etcd, worker]}}\n";
pub const NAME: &str = "head-0";
/// In each of the cluster's private keys.
pub const KEY_WORDS: &str = "words-of-a-private-key";
/// On every page of a database but the first.
pub const DATA_WORDS: &str = "words-of-a-kubernetes-secret";
pub const PAGE_BYTES: usize = 4096;
const ADDRESS: &str = "127.0.0.20";
const DATABASE: &str = "/etcd.db";

pub struct EtcdServer {
    pub agent: Background,
    relay: Arc<Relay>,
    runtime: Runtime,
}

impl EtcdServer {
    /// Founds a cluster with a CA of its own, and returns when a snapshot can be asked for. `root`
    /// is the machine's folder in the site.
    pub fn found(site: &Site, root: &str) -> Self {
        let server = Self::boot(site, root);
        write_database(&server.database(), 8);
        site.node(NAME, "ready", "");
        server
    }

    pub fn boot(site: &Site, root: &str) -> Self {
        let secrets = Secrets::read(&site.path("muster.secrets")).unwrap();
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let cluster_ca = rcgen::CertificateParams::default().self_signed(&key);
        let addresses = site.address.split(',');
        let relay = Arc::new(Relay {
            coordinators: addresses.map(|text| text.parse().unwrap()).collect(),
            coordinator_ca: secrets.authority().unwrap().fingerprint(),
            root: site.path(root),
            cluster_ca: cluster_ca.unwrap().pem(),
        });
        let runtime = Runtime::new().unwrap();
        let address = runtime.block_on(listen(relay.clone(), &secrets));

        site.write(&format!("{root}/etc/muster/token"), &site.token("heads"));
        let mut agent = site.command("muster-agent");
        agent.args(["run", "--root", root, "--name", NAME]);
        agent.args(["--address", ADDRESS, "--coordinator", &address]);
        Self {
            agent: Background::start(&mut agent, site.path(format!("{root}.log"))),
            relay,
            runtime,
        }
    }

    /// What the server uploads as etcd's snapshot.
    pub fn database(&self) -> PathBuf {
        self.relay.root.join(&DATABASE[1..])
    }

    /// Calls the coordinator as this node.
    pub fn call<T>(&self, call: impl AsyncFnOnce(AgentClient<Channel>) -> T) -> T {
        self.runtime
            .block_on(async { call(self.relay.dial_as_node().await.unwrap()).await })
    }
}

/// Takes a snapshot, and returns its name.
#[track_caller]
pub fn save(site: &Site) -> String {
    // After a restart of the coordinator, the server must first report again.
    site.node(NAME, "ready", "");
    let saved = site.muster(&["snapshot", "save", "-o", "json"]).ok();
    let saved: Value = serde_json::from_str(&saved).unwrap();
    saved["name"].as_str().unwrap().to_owned()
}

/// Waits until the command lists just these snapshots, oldest first, with `place` set.
#[track_caller]
pub fn lists(site: &Site, args: &[&str], place: &str, names: &[&String]) {
    until(LIMIT, || {
        let list = site.muster(&[&["snapshot", "list", "-o", "json"], args].concat());
        let list: Value = serde_json::from_str(&list.result()?).unwrap();
        let entries = list["snapshots"].as_array().unwrap().iter();
        let there = entries.filter(|entry| entry[place] == true);
        let listed = Vec::from_iter(there.map(|entry| entry["name"].as_str().unwrap()));
        if listed == names {
            Ok(())
        } else {
            Err(format!("not {names:?} {place}: {list:#}"))
        }
    });
}

/// Writes the outside of what `etcdctl snapshot save` writes: bbolt's first page, further pages, and
/// the SHA-256 of them all.
pub fn write_database(path: &Path, pages: usize) {
    let mut meta = [0xED0C_DAED_u32, 2, PAGE_BYTES as u32, 0]
        .map(u32::to_le_bytes)
        .concat();
    meta.extend([3, 0, 2, pages as u64, 1].map(u64::to_le_bytes).concat());
    let fnv1a = meta.iter().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3)
    });
    meta.extend(fnv1a.to_le_bytes());

    let mut file = BufWriter::new(std::fs::File::create(path).unwrap());
    let mut hasher = Hasher::default();
    let mut page = vec![0; PAGE_BYTES];
    fastrand::fill(&mut page);
    for index in 0..pages {
        page[..8].copy_from_slice(&(index as u64).to_le_bytes());
        let content = if index == 0 {
            &meta
        } else {
            DATA_WORDS.as_bytes()
        };
        page[16..16 + content.len()].copy_from_slice(content);
        hasher.update(&page);
        file.write_all(&page).unwrap();
    }
    let hash = hex::decode(hasher.finish().to_string()).unwrap();
    file.write_all(&hash).unwrap();
    file.flush().unwrap();
}

/// Returns the relay's address.
async fn listen(relay: Arc<Relay>, secrets: &Secrets) -> String {
    let tls = secrets.server_identity().unwrap().tls_config().unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(tls);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (ready, accepted) = tokio::sync::mpsc::channel(1);
    tokio::spawn(async move {
        while let Ok((tcp, _)) = listener.accept().await {
            tcp.set_nodelay(true).unwrap();
            if let Ok(connection) = acceptor.accept(tcp).await {
                let _ = ready.send(std::io::Result::Ok(connection)).await;
            }
        }
    });
    let service = AgentServer::from_arc(relay);
    tokio::spawn(
        tonic::transport::Server::builder()
            .serve_with_incoming(service, ReceiverStream::new(accepted)),
    );
    address
}

#[derive(Clone)]
struct Relay {
    coordinators: Vec<CoordinatorAddress>,
    coordinator_ca: Digest,
    root: PathBuf,
    /// The certificate that the founding leaves.
    cluster_ca: String,
}

impl Relay {
    async fn dial(
        &self,
        credential: Option<ClientCredential>,
    ) -> Result<AgentClient<Channel>, Status> {
        let tls = tls::client_config(self.coordinator_ca, credential).unwrap();
        match dial::dial(&self.coordinators, &tls).await {
            Ok(connection) => Ok(AgentClient::new(connection.channel)),
            Err(error) => Err(Status::unavailable(error.to_string())),
        }
    }

    async fn dial_as_node(&self) -> Result<AgentClient<Channel>, Status> {
        let identity = std::fs::read(self.root.join("var/lib/muster-agent/identity.json"));
        let identity: Value = serde_json::from_slice(&identity.unwrap()).unwrap();
        let key = rcgen::KeyPair::from_pem(identity["key"].as_str().unwrap()).unwrap();
        let certificate = hex::decode(identity["enrolment"]["certificate"].as_str().unwrap());
        self.dial(Some(ClientCredential {
            certificate: certificate.unwrap().into(),
            key: key.into(),
        }))
        .await
    }

    fn stand_in_for_commands(&self, assignment: &mut Assignment) {
        for task in &mut assignment.tasks {
            let is_init = |step: &muster_proto::v1::Step| step.name == "command:kubeadm-init";
            if let Some(index) = task.steps.iter().position(is_init) {
                let file = |name: &str, content: String| {
                    step::file(&format!("/etc/kubernetes/pki/{name}"), content, 0o600)
                };
                let keys = [
                    "ca.key",
                    "etcd/ca.key",
                    "front-proxy-ca.key",
                    "sa.key",
                    "sa.pub",
                ]
                .map(|name| file(name, format!("{KEY_WORDS} in {name}")));
                let certificates = ["ca.crt", "etcd/ca.crt", "front-proxy-ca.crt"]
                    .map(|name| file(name, self.cluster_ca.clone()));
                task.steps
                    .splice(index..index, keys.into_iter().chain(certificates));
            }
            if let [manifest, _, sign, read] = &mut task.steps[..]
                && sign.name == "command:sign-certificate"
                && let (Some(Action::File(manifest)), Some(Action::Read(read))) =
                    (&manifest.action, &read.action)
            {
                let signed = self.sign(&manifest.content.as_ref().unwrap().expose());
                *sign = step::file(&read.path, signed, 0o600);
            }
            for step in &mut task.steps {
                if let Some(Action::Upload(upload)) = &mut step.action {
                    let mut files = upload.files.iter_mut();
                    let database = files.find(|file| file.name == Snapshot::ETCD_FILE);
                    database.unwrap().path = DATABASE.to_owned();
                }
            }
        }
    }

    /// What the script leaves for the manifest of a CertificateSigningRequest.
    fn sign(&self, manifest: &str) -> String {
        let manifest: Value = serde_json::from_str(manifest).unwrap();
        let request = BASE64_STANDARD.decode(manifest["spec"]["request"].as_str().unwrap());
        let request = String::from_utf8(request.unwrap()).unwrap();
        let request = rcgen::CertificateSigningRequestParams::from_pem(&request).unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        let issuer = rcgen::Issuer::new(rcgen::CertificateParams::default(), key);
        let certificate = request.signed_by(&issuer).unwrap().pem();
        [&self.cluster_ca, &certificate]
            .map(|pem| BASE64_STANDARD.encode(pem))
            .join("\n")
    }

    fn stand_in_for_probes(&self, report: &mut Report) {
        let is_founded = self.root.join("etc/kubernetes/pki/ca.crt").exists();
        // The coordinator would otherwise know that nothing can be started.
        if let Some(facts) = &mut report.facts {
            facts.sandboxed = false;
        }
        for plan in report.plan.iter_mut() {
            plan.skipped.clear();
        }
        for (name, value) in &mut report.probes {
            if value.outcome() != Outcome::Skipped {
                continue;
            }
            let is_request = ["api", "endpoint", "etcd", "etcd-health"].contains(&name.as_str());
            if is_request && !is_founded {
                value.set_outcome(Outcome::Absent);
                continue;
            }
            value.set_outcome(Outcome::Found);
            value.http_status = if is_request { 200 } else { 0 };
            value.text = match name.as_str() {
                "etcd" => {
                    let peer = format!("https://{ADDRESS}:2380");
                    json!({"members": [{"ID": "1", "name": NAME, "peerURLs": [peer]}]}).to_string()
                }
                "kubeadm-version" => "v1.34.3".to_owned(),
                "nodes" => format!("{NAME}\t\t\tTrue\t\n"),
                _ => String::new(),
            };
        }
    }
}

#[tonic::async_trait]
impl Agent for Relay {
    type AttachStream = Pin<Box<dyn Stream<Item = Result<CoordinatorMessage, Status>> + Send>>;
    type FetchStream = Streaming<Chunk>;

    async fn enrol(
        &self,
        request: Request<EnrolRequest>,
    ) -> Result<Response<EnrolResponse>, Status> {
        self.dial(None).await?.enrol(request.into_inner()).await
    }

    async fn attach(
        &self,
        request: Request<Streaming<AgentMessage>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let relay = self.clone();
        let from_agent = request.into_inner().map_while(move |message| {
            let mut message = message.ok()?;
            match &mut message.kind {
                // The relay edits assignments and reports, so they must be whole.
                Some(agent_message::Kind::Hello(hello)) => {
                    hello
                        .capabilities
                        .retain(|it| it != muster_proto::capability::CHANGES);
                }
                Some(agent_message::Kind::Report(report)) => relay.stand_in_for_probes(report),
                _ => {}
            }
            Some(message)
        });
        let answer = self.dial_as_node().await?.attach(from_agent).await?;
        let relay = self.clone();
        let to_agent = answer.into_inner().map(move |message| {
            let mut message = message?;
            if let Some(coordinator_message::Kind::Assignment(assignment)) = &mut message.kind {
                relay.stand_in_for_commands(assignment);
                // The agent must go on calling the relay.
                assignment.coordinators.clear();
            }
            Ok(message)
        });
        Ok(Response::new(Box::pin(to_agent)))
    }

    async fn fetch(
        &self,
        request: Request<FetchRequest>,
    ) -> Result<Response<Self::FetchStream>, Status> {
        self.dial_as_node().await?.fetch(request.into_inner()).await
    }

    async fn upload(
        &self,
        request: Request<Streaming<UploadRequest>>,
    ) -> Result<Response<UploadResponse>, Status> {
        let messages = request.into_inner().map_while(Result::ok);
        self.dial_as_node().await?.upload(messages).await
    }
}

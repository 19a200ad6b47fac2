//! Steps and checks, parsed into what they ask of a machine.

use std::net::SocketAddr;

use muster_core::model::Time;
use muster_proto::v1::check::Kind;
use muster_proto::v1::service_step::Verb;
use muster_proto::v1::step::Action;
use muster_proto::v1::{Check, Step, UploadStep, WaitStep};
use muster_proto::{Digest, NodeName};

use crate::command::{Command, Kubectl};

pub enum Work {
    Write {
        path: String,
        content: String,
    },
    Move {
        from: String,
        to: String,
    },
    Read(String),
    Fetch {
        url: String,
        path: String,
    },
    /// One file of a snapshot, from the coordinator.
    Download {
        digest: Digest,
        path: String,
    },
    DownloadAgent,
    Upload(UploadStep),
    /// RKE2's archive, of which only the program is modelled.
    Unpack {
        archive: String,
        program: String,
    },
    /// Deletes a file, and takes its step out of the journal.
    Remove(String),
    ReloadHaproxy,
    StopHaproxy,
    Keepalived(Verb),
    /// On the distro's own service.
    Service(Verb),
    Run(Command),
    /// A call to the local etcd.
    RemoveMember(u64),
    Drain(NodeName),
    Wait(Query, Box<WaitStep>),
    Nothing,
}

/// What a probe or a wait asks.
pub enum Query {
    Exists(String),
    Read(String),
    /// Every simulated machine has the programs that it needs, and can write where it must.
    AlwaysFound,
    Run(Command),
    Http(Request),
    Connect(SocketAddr),
    KernelLog,
}

#[derive(Clone, Copy)]
pub enum Request {
    EtcdHealth,
    EtcdMembers,
    EtcdMetrics,
    KubeletHealth,
    /// An API server's `/readyz`, without credentials.
    Api(SocketAddr),
    /// A call to the API with the kubelet's certificate.
    AsKubelet,
    /// The `/ping` of an RKE2 or k3s supervisor.
    Ping(SocketAddr),
}

/// Where a step stands after one tick of work.
pub enum StepState {
    Done,
    Busy,
    Waiting(String),
    Failed(String),
}

/// One tick of work on one step.
pub struct Tick<'a> {
    /// How many ticks the step has had before.
    pub count: u32,
    pub now: Time,
    pub rng: &'a mut fastrand::Rng,
}

impl Work {
    pub fn parse(step: &Step) -> Self {
        match step.action.clone().unwrap() {
            Action::File(file) => Self::Write {
                path: file.path,
                content: file.content.unwrap().expose(),
            },
            Action::Move(rename) => Self::Move {
                from: rename.from,
                to: rename.to,
            },
            Action::Read(read) => Self::Read(read.path),
            Action::Fetch(fetch) if fetch.path.ends_with("/muster-agent") => Self::DownloadAgent,
            Action::Fetch(fetch) if fetch.url.is_empty() => Self::Download {
                digest: fetch.sha256.parse().unwrap(),
                path: fetch.path,
            },
            Action::Fetch(fetch) => Self::Fetch {
                url: fetch.url,
                path: fetch.path,
            },
            Action::Unpack(unpack) => {
                let inside = if unpack.folder == "bin" {
                    "rke2"
                } else {
                    "bin/rke2"
                };
                let program = format!("{}/{inside}", unpack.into);
                Self::Unpack {
                    archive: unpack.archive,
                    program,
                }
            }
            Action::Service(service) => match (service.name.as_str(), service.verb()) {
                ("haproxy", Verb::Reload) => Self::ReloadHaproxy,
                ("haproxy", Verb::Stop) => Self::StopHaproxy,
                ("keepalived", verb) => Self::Keepalived(verb),
                ("kubelet" | "rke2-server" | "rke2-agent" | "k3s" | "k3s-agent", verb) => {
                    Self::Service(verb)
                }
                _ => Self::Nothing,
            },
            Action::Command(command) => Self::Run(Command::parse(&command.argv)),
            Action::Http(request) => {
                assert!(
                    request.url.ends_with("/member/remove"),
                    "unknown call: {}",
                    request.url
                );
                let body: serde_json::Value = serde_json::from_str(&request.body).unwrap();
                Self::RemoveMember(body["ID"].as_str().unwrap().parse().unwrap())
            }
            Action::Wait(wait) => match Query::parse(wait.check.as_ref().unwrap()) {
                Query::Run(Command::Kubectl(_, Kubectl::Drain(node))) => Self::Drain(node),
                query => Self::Wait(query, Box::new(wait)),
            },
            Action::Folder(_) | Action::Keep(_) => Self::Nothing,
            Action::Upload(upload) => Self::Upload(upload),
            Action::Remove(remove) => Self::Remove(remove.path),
        }
    }
}

impl Query {
    pub fn parse(check: &Check) -> Self {
        match check.kind.as_ref().unwrap() {
            Kind::Exists(path) => Self::Exists(path.clone()),
            Kind::Read(path) => Self::Read(path.clone()),
            Kind::Program(_) | Kind::Writable(_) | Kind::Values(_) => Self::AlwaysFound,
            Kind::KernelLog(_) => Self::KernelLog,
            Kind::Command(command) => Self::Run(Command::parse(&command.argv)),
            Kind::Http(request) => Self::Http(Request::parse(&request.url)),
            Kind::Connect(check) => match check.host.parse() {
                Ok(address) => {
                    Self::Connect(SocketAddr::new(address, check.port.try_into().unwrap()))
                }
                // Names are not modelled.
                Err(_) => Self::AlwaysFound,
            },
        }
    }
}

impl Request {
    fn parse(url: &str) -> Self {
        let (_scheme, rest) = url.split_once("://").unwrap();
        let (authority, path) = rest.split_once('/').unwrap();
        match path.split('?').next().unwrap() {
            "health" => Self::EtcdHealth,
            "v3/cluster/member/list" | "db/info" => Self::EtcdMembers,
            "metrics" => Self::EtcdMetrics,
            "healthz" => Self::KubeletHealth,
            "readyz" => Self::Api(authority.parse().unwrap()),
            "api" => Self::AsKubelet,
            "ping" => Self::Ping(authority.parse().unwrap()),
            _ => panic!("the simulator does not know {url}"),
        }
    }
}

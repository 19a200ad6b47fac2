//! The gRPC services. Every call first settles who the caller is, by certificate and never by address.

mod abandonable;
mod access;
mod agent;
mod agent_release;
mod anonymous;
mod backups;
mod bundle;
mod ca_choice;
mod contents;
mod enrol;
mod exec;
mod health;
mod http2;
mod kubeconfigs;
mod listener;
mod masking;
mod operating;
mod operator;
mod outbox_body;
mod pushes;
mod restoring;
mod rotation;
mod silence;
mod snapshot_transfer;
mod snapshots;
mod specs;
mod standby;
mod teammates;
mod throttle;
mod transfer;
mod views;

use std::time::Duration;

use muster_proto::dial::MAX_MESSAGE_BYTES;
use muster_proto::v1::agent_server::AgentServer;
use muster_proto::v1::operator_server::OperatorServer;
use tokio::task::JoinSet;
use tonic::Status;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic_health::ServingStatus;

use crate::archive::Archive;
use crate::artifacts::Artifacts;
use crate::control::{Control, NO_SPEC, Stopped};
use crate::keyring::Keyring;
use crate::lease::Fence;
use crate::operators::Role;
use access::Access;
pub use standby::stand_by;

/// Room for the backup of a large and old fleet.
const MAX_OPERATOR_MESSAGE_BYTES: usize = 64 << 20;

pub async fn serve(
    listener: tokio::net::TcpListener,
    keyring: Keyring,
    control: Control,
    artifacts: Artifacts,
    archive: Archive,
    certificate_lifetime: Duration,
    fence: Option<Fence>,
) -> anyhow::Result<()> {
    let mut acceptor = listener::Acceptor::new(keyring.clone());
    acceptor.control = Some(control.clone());
    acceptor.fence = fence;
    let agents = agent::AgentService {
        anonymous: acceptor.anonymous.clone(),
        control: control.clone(),
        artifacts: artifacts.clone(),
        archive: archive.clone(),
        outboxes: contents::Outboxes::default(),
        keyring,
        certificate_lifetime,
    };
    // The health service needs no certificate, so that load balancers can ask it.
    let (reporter, health_service) = tonic_health::server::health_reporter();
    health::report(&reporter, ServingStatus::Serving).await;
    let mut health_task = JoinSet::new();
    health_task.spawn(health::follow(reporter, control.heartbeat.clone()));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(muster_proto::v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let checker = control.clone();
    let operators_only =
        move |request| Access::of(&checker, &request, Role::Viewer).map(|_| request);
    let routes = Routes::new(AgentServer::new(agents).max_decoding_message_size(MAX_MESSAGE_BYTES))
        // Each call checks its own role. This refuses anyone else before a message is read.
        .add_service(InterceptedService::new(
            OperatorServer::new(operator::OperatorService {
                control,
                artifacts,
                archive,
            })
            .max_decoding_message_size(MAX_OPERATOR_MESSAGE_BYTES),
            operators_only.clone(),
        ))
        .add_service(health_service)
        .add_service(InterceptedService::new(
            reflection().build_v1()?,
            operators_only.clone(),
        ))
        .add_service(InterceptedService::new(
            reflection().build_v1alpha()?,
            operators_only,
        ))
        .prepare();
    acceptor
        .run(listener, move |connection| {
            http2::answer(connection, routes.clone())
        })
        .await
}

fn invalid(error: impl std::fmt::Display) -> Status {
    Status::invalid_argument(error.to_string())
}

impl From<Stopped> for Status {
    fn from(stopped: Stopped) -> Self {
        Self::unavailable(stopped.to_string())
    }
}

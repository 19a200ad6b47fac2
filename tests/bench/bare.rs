//! The fleet's baseline: a tonic server that signs each request, holds each stream, and sends one
//! file to all. It checks no token, keeps nothing, and decides nothing.

use std::sync::Arc;

use muster::pki::{Authority, NODE_CERTIFICATE_LIFETIME, PublicKey};
use muster::secrets::Secrets;
use muster_proto::Identity;
use muster_proto::v1::agent_server::{Agent, AgentServer};
use muster_proto::v1::{
    AgentMessage, Assignment, Chunk, CoordinatorMessage, EnrolRequest, EnrolResponse, FetchRequest,
    NodeCertificate, UploadRequest, UploadResponse, coordinator_message, enrol_response,
};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::{ReceiverStream, WatchStream};
use tonic::{Request, Response, Status, Streaming};

use crate::fleet::{PORT, plan};

pub const ROLE: &str = "bare-server";

struct Bare {
    authority: Authority,
    message: watch::Receiver<Result<CoordinatorMessage, Status>>,
}

#[tonic::async_trait]
impl Agent for Bare {
    type AttachStream = WatchStream<Result<CoordinatorMessage, Status>>;
    type FetchStream = ReceiverStream<Result<Chunk, Status>>;

    async fn upload(
        &self,
        _: Request<Streaming<UploadRequest>>,
    ) -> Result<Response<UploadResponse>, Status> {
        Err(Status::unimplemented("the baseline takes no files"))
    }

    async fn enrol(
        &self,
        request: Request<EnrolRequest>,
    ) -> Result<Response<EnrolResponse>, Status> {
        let EnrolRequest {
            name,
            certificate_request,
            ..
        } = request.into_inner();
        let key = PublicKey::proven_by(&certificate_request)
            .unwrap()
            .for_signing()
            .unwrap();
        let identity = Identity::Node {
            pool: "nodes".parse().unwrap(),
            name: name.parse().unwrap(),
        };
        let certificate = self
            .authority
            .issue(&key, &identity, NODE_CERTIFICATE_LIFETIME)
            .unwrap()
            .to_vec();
        let outcome = Some(enrol_response::Outcome::Admitted(NodeCertificate {
            name,
            certificate,
        }));
        Ok(Response::new(EnrolResponse { outcome }))
    }

    async fn attach(
        &self,
        request: Request<Streaming<AgentMessage>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let mut incoming = request.into_inner();
        tokio::spawn(async move { while let Ok(Some(_)) = incoming.message().await {} });
        Ok(Response::new(WatchStream::new(self.message.clone())))
    }

    async fn fetch(&self, _: Request<FetchRequest>) -> Result<Response<Self::FetchStream>, Status> {
        Err(Status::not_found("it has no files"))
    }
}

fn message(edition: u8) -> CoordinatorMessage {
    let assignment = Assignment {
        plan: Some(plan(edition)),
        ..Assignment::default()
    };
    CoordinatorMessage {
        kind: Some(coordinator_message::Kind::Assignment(assignment)),
    }
}

/// SIGUSR1 changes the file.
pub fn serve() {
    let secrets = Secrets::read("muster.secrets".as_ref()).unwrap();
    let tls: Arc<_> = secrets.server_identity().unwrap().tls_config().unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([0; 4], PORT).into()).unwrap();
        let (listener, mut change) = (
            socket.listen(4096).unwrap(),
            signal(SignalKind::user_defined1()).unwrap(),
        );
        eprintln!("listening");
        let ((ready, accepted), (messages, first)) =
            (mpsc::channel(64), watch::channel(Ok(message(0))));
        tokio::spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                tcp.set_nodelay(true).unwrap();
                let (handshake, ready) = (
                    tokio_rustls::TlsAcceptor::from(tls.clone()).accept(tcp),
                    ready.clone(),
                );
                tokio::spawn(async move {
                    ready
                        .send(std::io::Result::Ok(handshake.await.ok()?))
                        .await
                        .ok()
                });
            }
        });
        tokio::spawn(async move {
            while change.recv().await.is_some() {
                drop(messages.send_replace(Ok(message(1))));
            }
        });
        let service = AgentServer::new(Bare {
            authority: secrets.authority().unwrap(),
            message: first,
        });
        tonic::transport::Server::builder()
            .serve_with_incoming(service, ReceiverStream::new(accepted))
            .await
            .unwrap();
    });
}

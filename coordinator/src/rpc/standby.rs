//! All that a coordinator answers while it is not the active one: that it is not, and why.

use std::time::Duration;

use muster_proto::tls::STANDBY_PROTOCOL;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tonic::service::Routes;
use tonic_health::ServingStatus;

use super::listener::{Acceptor, Connection};
use super::{health, http2};
use crate::keyring::Keyring;
use crate::lease::Inactive;

const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn stand_by(
    listener: tokio::net::TcpListener,
    keyring: Keyring,
    inactive: watch::Receiver<Inactive>,
) -> anyhow::Result<()> {
    let mut acceptor = Acceptor::new(keyring);
    // muster's own clients offer this protocol, and so learn in the handshake to try another address.
    acceptor.preferred_protocol = Some(STANDBY_PROTOCOL);
    let routes = routes(inactive.clone()).await;
    let answer = move |connection: Connection| {
        let routes = routes.clone();
        let reason = inactive.borrow().clone();
        async move {
            if connection.protocol() == Some(STANDBY_PROTOCOL) {
                let _ = tokio::time::timeout(WRITE_TIMEOUT, send_reason(connection, reason)).await;
            } else {
                http2::answer(connection, routes).await;
            }
        }
    };
    acceptor.run(listener, answer).await
}

/// For other gRPC clients: the health service says "not serving", and every other call is refused.
async fn routes(inactive: watch::Receiver<Inactive>) -> Routes {
    let (reporter, health_service) = tonic_health::server::health_reporter();
    health::report(&reporter, ServingStatus::NotServing).await;
    let refuse = move || {
        let message = format!(
            "this coordinator is not active: {}",
            inactive.borrow().summary()
        );
        std::future::ready(tonic::Status::unavailable(message).into_http::<axum::body::Body>())
    };
    let router = Routes::new(health_service)
        .into_axum_router()
        .fallback(refuse);
    Routes::from(router).prepare()
}

async fn send_reason(mut connection: Connection, reason: Inactive) -> std::io::Result<()> {
    let text = if connection.is_certified() {
        reason.details()
    } else {
        reason.summary().to_owned()
    };
    connection.write_all(text.as_bytes()).await?;
    connection.shutdown().await
}

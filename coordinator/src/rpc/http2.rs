//! Answers the calls of one connection. tonic's own server would, but it takes no other timer.

use hyper::body::Incoming;
use hyper::server::conn::http2::Builder;
use hyper_util::rt::{TokioExecutor, TokioIo};
use muster_proto::dial::KEEPALIVE_INTERVAL;
use tonic::service::Routes;
use tower::ServiceExt;

use super::listener::Connection;
use super::outbox_body;
use super::silence::PING_TIMEOUT;

/// An agent has one stream and a command a few, so this only bounds what an anonymous caller can open.
const STREAMS_PER_CONNECTION: u32 = 16;

pub async fn answer(connection: Connection, routes: Routes) {
    let caller = connection.caller.clone();
    let address = caller.address;
    let service = hyper::service::service_fn(move |mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(caller.clone());
        let response = routes.clone().oneshot(request);
        async { response.await.map(outbox_body::complete) }
    });
    let answering = Builder::new(TokioExecutor::new())
        .timer(connection.silence.clone())
        .keep_alive_interval(KEEPALIVE_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .serve_connection(TokioIo::new(connection), service);
    if let Err(error) = answering.await {
        tracing::debug!("the connection of {address} has ended: {error}");
    }
}

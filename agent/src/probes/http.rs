//! One HTTP or HTTPS request, with credentials from files on the node.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::{Method, Request, Uri};
use hyper_util::rt::TokioIo;
use muster_proto::v1::HttpRequest;
use muster_proto::{dial, tls};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::host::Host;

const MAX_BODY_BYTES: usize = 1 << 20;

pub struct Answer {
    pub status: u16,
    pub body: String,
}

#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    /// Nothing is known about the server.
    #[error("cannot make the request: {0:#}")]
    Unsent(anyhow::Error),
    #[error("no answer from {url}: {cause:#}")]
    Unanswered { url: String, cause: anyhow::Error },
}

pub async fn send(host: &Host, request: &HttpRequest) -> Result<Answer, HttpError> {
    let uri: Uri = request.url.parse().map_err(|bad| HttpError::Unsent(anyhow::Error::new(bad)))?;
    let secure = uri.scheme_str() == Some("https");
    let tls = secure.then(|| tls_config(host, request)).transpose().map_err(HttpError::Unsent)?;
    let limit = Duration::from_millis(request.timeout_ms.into());
    let answered = tokio::time::timeout(limit, connect_and_ask(&uri, tls, &request.body)).await;
    answered
        .unwrap_or_else(|_| Err(anyhow::anyhow!("timed out")))
        .map_err(|cause| HttpError::Unanswered { url: request.url.clone(), cause })
}

fn tls_config(host: &Host, request: &HttpRequest) -> anyhow::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?;
    if request.ca_file.is_empty() {
        return Ok(builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(tls::Trust::Anyone))
            .with_no_client_auth());
    }
    let pem = |path: &str| host.read(path)?.with_context(|| format!("{path} does not exist"));
    let certificates = |path: &str| {
        let all: Result<Vec<_>, _> =
            CertificateDer::pem_slice_iter(pem(path)?.as_bytes()).collect();
        all.with_context(|| format!("{path} is not PEM"))
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(&request.ca_file)?);
    let builder = builder.with_root_certificates(roots);
    if request.certificate_file.is_empty() {
        return Ok(builder.with_no_client_auth());
    }
    let key = PrivateKeyDer::from_pem_slice(pem(&request.key_file)?.as_bytes()).ok();
    let key = key.with_context(|| format!("{} holds no private key", request.key_file))?;
    Ok(builder.with_client_auth_cert(certificates(&request.certificate_file)?, key)?)
}

async fn connect_and_ask(
    uri: &Uri,
    tls: Option<ClientConfig>,
    body: &str,
) -> anyhow::Result<Answer> {
    let name = uri.host().context("the URL has no host")?;
    let port = uri.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 });
    let tcp = TcpStream::connect(&dial::resolve(&format!("{name}:{port}")).await?[..]).await?;
    tcp.set_nodelay(true)?;
    let request = Request::builder()
        .method(if body.is_empty() { Method::GET } else { Method::POST })
        .uri(uri.path_and_query().map_or("/", |path| path.as_str()))
        .header(hyper::header::HOST, format!("{name}:{port}"))
        .body(Full::from(body.to_owned()))?;
    let Some(tls) = tls else { return ask(tcp, request).await };
    let name = ServerName::try_from(name.trim_matches(['[', ']']).to_owned())?;
    ask(tokio_rustls::TlsConnector::from(Arc::new(tls)).connect(name, tcp).await?, request).await
}

async fn ask(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Full<Bytes>>,
) -> anyhow::Result<Answer> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let exchange = async move {
        let response = sender.send_request(request).await?;
        let status = response.status().as_u16();
        let body = Limited::new(response.into_body(), MAX_BODY_BYTES)
            .collect()
            .await
            .map_err(anyhow::Error::from_boxed)?;
        Ok(Answer { status, body: String::from_utf8_lossy(&body.to_bytes()).into_owned() })
    };
    // The connection ends once the sender is dropped, and its errors surface in the exchange.
    tokio::join!(exchange, connection).0
}

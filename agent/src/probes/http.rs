//! One HTTP or HTTPS request, with credentials from files on the node.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use muster_proto::v1::HttpRequest;
use muster_proto::{dial, tls};
use reqwest::{Client, Url, redirect};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use crate::host::Host;

const MAX_BODY_BYTES: usize = 1 << 20;

pub struct Answer {
    pub status: u16,
    pub body: String,
}

impl Answer {
    fn with_lines_that_begin(self, prefix: &str) -> Self {
        let lines = self.body.split_inclusive('\n');
        Self {
            body: lines.filter(|line| line.starts_with(prefix)).collect(),
            status: self.status,
        }
    }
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
    let url = Url::parse(&request.url).map_err(|bad| HttpError::Unsent(bad.into()))?;
    let client = client(host, request).map_err(HttpError::Unsent)?;
    let limit = Duration::from_millis(request.timeout_ms.into());
    let cause = match tokio::time::timeout(limit, ask(&client, url, &request.body)).await {
        Ok(Ok(answer)) => return Ok(answer.with_lines_that_begin(&request.line_prefix)),
        // The outer errors only name the library's layers.
        Ok(Err(error)) => anyhow::anyhow!("{}", error.root_cause()),
        Err(_) => anyhow::anyhow!("timed out"),
    };
    Err(HttpError::Unanswered {
        url: request.url.clone(),
        cause,
    })
}

/// The client talks to the named server alone: it uses no proxy and follows no redirect.
fn client(host: &Host, request: &HttpRequest) -> anyhow::Result<Client> {
    dial::prepare_resolver();
    let builder = Client::builder()
        .tls_backend_preconfigured(tls_config(host, request)?)
        .no_proxy()
        .redirect(redirect::Policy::none());
    Ok(builder.build()?)
}

pub(super) fn tls_config(host: &Host, request: &HttpRequest) -> anyhow::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?;
    if request.ca_file.is_empty() {
        return Ok(builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(tls::Trust::Anyone))
            .with_no_client_auth());
    }
    let pem = |path: &str| {
        host.read(path)?
            .with_context(|| format!("{path} does not exist"))
    };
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

async fn ask(client: &Client, url: Url, body: &str) -> anyhow::Result<Answer> {
    let request = if body.is_empty() {
        client.get(url)
    } else {
        client.post(url).body(body.to_owned())
    };
    let mut response = request.send().await?;
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        bytes.extend_from_slice(&chunk);
        anyhow::ensure!(
            bytes.len() <= MAX_BODY_BYTES,
            "the answer is too large to report"
        );
    }
    let body = String::from_utf8_lossy(&bytes).into_owned();
    Ok(Answer {
        status: response.status().as_u16(),
        body,
    })
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;
    use crate::host::testing::sandbox;

    fn request_to(listener: &TcpListener, body: &str) -> HttpRequest {
        let url = format!("http://{}/path", listener.local_addr().unwrap());
        HttpRequest {
            url,
            body: body.to_owned(),
            timeout_ms: 30_000,
            ..HttpRequest::default()
        }
    }

    #[tokio::test]
    async fn a_body_is_posted_and_a_redirect_is_an_answer() {
        let (_dir, host) = sandbox(&[]);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let request = request_to(&listener, "question");
        let serve = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            let mut received = Vec::new();
            while !received.ends_with(b"question") {
                assert_ne!(stream.read_buf(&mut received).await.unwrap(), 0);
            }
            let answer = "HTTP/1.1 302 Found\r\nlocation: /other\r\ncontent-length: 5\r\n\r\nmoved";
            stream.write_all(answer.as_bytes()).await.unwrap();
            received
        };
        let (answer, received) = tokio::join!(send(&host, &request), serve);
        assert!(received.starts_with(b"POST /path HTTP/1.1\r\n"));
        let answer = answer.unwrap();
        assert_eq!(answer.status, 302);
        assert_eq!(answer.body, "moved");
    }

    #[test]
    fn a_prefix_picks_lines_and_without_one_the_body_is_whole() {
        let pick = |prefix| {
            let body = "# help\nsize 1\r\nrevision 2".to_owned();
            Answer { status: 200, body }
                .with_lines_that_begin(prefix)
                .body
        };
        assert_eq!(pick("revision "), "revision 2");
        assert_eq!(pick(""), "# help\nsize 1\r\nrevision 2");
    }

    #[tokio::test]
    async fn silence_is_no_answer_and_a_missing_ca_says_nothing_of_the_server() {
        let (_dir, host) = sandbox(&[]);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let request = HttpRequest {
            timeout_ms: 50,
            ..request_to(&listener, "")
        };
        let error = send(&host, &request).await.err().unwrap();
        assert_eq!(
            error.to_string(),
            format!("no answer from {}: timed out", request.url)
        );

        let url = request.url.replace("http:", "https:");
        let request = HttpRequest {
            url,
            ca_file: "/ca.crt".into(),
            ..request
        };
        assert!(matches!(
            send(&host, &request).await,
            Err(HttpError::Unsent(_))
        ));
    }
}

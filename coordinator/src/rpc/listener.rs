//! Accepts TLS connections, and works out once for each who is on the other end.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use muster_proto::{Digest, tls};
use rustls::{AlertDescription, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;
use tonic::{Request, Status};

use super::anonymous::{AnonymousLimiter, Permit, Quota};
use super::ca_choice::CaChoice;
use super::silence::Silence;
use crate::control::Control;
use crate::keyring::Keyring;
use crate::lease::Fence;
use crate::pki::{Identities, Peer, Served};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// `accept` fails when file descriptors run out, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Caller {
    pub address: IpAddr,
    peer: Option<Arc<Peer>>,
    /// The CA of the certificate that the caller was shown, and has accepted.
    pub shown_ca: Digest,
    /// The CA of the caller's own certificate.
    pub issuer: Option<Digest>,
}

impl Caller {
    /// Whether a rotation has dropped a CA that this connection rests on.
    fn is_outdated(&self, identities: &Identities) -> bool {
        let mut cas = self.issuer.into_iter().chain([self.shown_ca]);
        cas.any(|ca| identities.under(ca).is_none())
    }

    pub fn of<T>(request: &Request<T>) -> Result<&Self, Status> {
        request
            .extensions()
            .get()
            .ok_or_else(|| Status::internal("the connection has no caller"))
    }

    pub fn certified(&self) -> Result<&Arc<Peer>, Status> {
        let refusal = "this call needs a client certificate from this cluster's CA; enrol first, or use the secrets file";
        self.peer
            .as_ref()
            .ok_or_else(|| Status::unauthenticated(refusal))
    }
}

/// A connection whose TLS handshake is done.
pub struct Connection {
    stream: TlsStream<TcpStream>,
    pub caller: Caller,
    pub silence: Silence,
    /// `None` if the caller has shown a certificate.
    quota: Option<Box<Quota>>,
    fence: Option<Fence>,
}

impl Connection {
    pub fn protocol(&self) -> Option<&[u8]> {
        self.stream.get_ref().1.alpn_protocol()
    }

    pub fn is_certified(&self) -> bool {
        self.caller.peer.is_some()
    }
}

/// Holds what all connections of one port share.
pub struct Acceptor {
    keyring: Keyring,
    ca_choice: CaChoice,
    /// If set, a client that offers this protocol gets it instead of HTTP/2.
    pub preferred_protocol: Option<&'static [u8]>,
    /// The start of every connection's [`Silence`].
    started: tokio::time::Instant,
    /// Limits the connections that have finished their handshake without a certificate.
    pub anonymous: AnonymousLimiter,
    /// If set, it is told of machines that break off the handshake.
    pub control: Option<Control>,
    /// If set, nothing is sent once it has closed.
    pub fence: Option<Fence>,
}

impl Acceptor {
    pub fn new(keyring: Keyring) -> Self {
        Self {
            keyring,
            ca_choice: CaChoice::default(),
            preferred_protocol: None,
            started: tokio::time::Instant::now(),
            anonymous: AnonymousLimiter::default(),
            control: None,
            fence: None,
        }
    }

    /// Accepts connections until the future is dropped. Each has a task of its own from its
    /// handshake on, so a slow client holds up nobody.
    pub async fn run<F: Future<Output = ()> + Send>(
        self,
        listener: TcpListener,
        answer: impl Fn(Connection) -> F + Send + Sync + 'static,
    ) -> anyhow::Result<()> {
        let shared = Arc::new((self, answer));
        // Handshakes are counted apart, so that machines that wait for `apply` cannot keep the
        // operator out.
        let handshakes = AnonymousLimiter::default();
        let accepting = async move {
            loop {
                let (tcp, address) = next_connection(&listener).await;
                let Some(permit) = handshakes.acquire(address) else {
                    continue;
                };
                let shared = shared.clone();
                tokio::spawn(async move {
                    let (acceptor, answer) = &*shared;
                    // Both futures are boxed, or the task would keep the handshake's size for as
                    // long as the connection lasts.
                    let answering = Box::pin(acceptor.handshake(tcp, address, permit))
                        .await
                        .map(|connection| {
                            (connection.caller.clone(), Box::pin(answer(connection)))
                        });
                    match answering {
                        Ok((caller, answering)) => {
                            let mut identities = acceptor.keyring.watch();
                            tokio::select! {
                                biased;
                                _ = identities.wait_for(|now| caller.is_outdated(now)) => {}
                                () = answering => {}
                            }
                        }
                        Err(error) => acceptor.note_failure(address, &error).await,
                    }
                });
            }
        };
        // In a task, it goes on while the control loop waits for the disk.
        let mut task = tokio::task::JoinSet::new();
        task.spawn(accepting);
        task.join_next().await.transpose()?;
        Ok(())
    }

    async fn handshake(
        &self,
        tcp: TcpStream,
        address: IpAddr,
        _handshake_permit: Permit,
    ) -> io::Result<Connection> {
        tcp.set_nodelay(true)?;
        let accepted = tokio::time::timeout(HANDSHAKE_TIMEOUT, self.accept_tls(tcp, address));
        let (stream, identities, shown_ca) = accepted.await??;
        let (_, session) = stream.get_ref();
        let certificate = session.peer_certificates().and_then(|chain| chain.first());
        let peer = certificate.and_then(|certificate| Peer::from_certificate(certificate));
        let issuer = certificate.map(|certificate| identities.issuer_of(certificate));
        let mut quota = None;
        if peer.is_none() {
            let Some(permit) = self.anonymous.acquire(address) else {
                return Err(io::Error::other("there are too many without a certificate"));
            };
            quota = Some(Box::new(Quota::new(permit)));
        }
        Ok(Connection {
            stream,
            quota,
            caller: Caller {
                address,
                peer: peer.map(Arc::new),
                shown_ca,
                issuer,
            },
            silence: Silence::counted_from(self.started),
            fence: self.fence.clone(),
        })
    }

    /// Also returns the identities that the handshake went by, and the CA that the client was shown.
    async fn accept_tls(
        &self,
        tcp: TcpStream,
        address: IpAddr,
    ) -> io::Result<(TlsStream<TcpStream>, Arc<Identities>, Digest)> {
        let begun = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), tcp).await?;
        let protocols = begun.client_hello().alpn().into_iter().flatten();
        let named = Vec::from_iter(protocols.filter_map(tls::ca_of_protocol));
        let identities = self.keyring.current();
        let shown = self.ca_choice.choose(&identities, address, &named);
        let ca = shown.ca;
        let accepted = begun.into_stream(self.tls_config(shown)).await;
        if named.is_empty() {
            match accepted.as_ref().map_err(alert_of) {
                Ok(_) => self.ca_choice.note_acceptance(address),
                Err(Some(AlertDescription::UnknownCA)) => {
                    if self.ca_choice.note_rejection(&identities, address, ca) {
                        return Err(io::Error::other("it will be shown the other CA"));
                    }
                }
                Err(_) => {}
            }
        }
        Ok((accepted?, identities, ca))
    }

    fn tls_config(&self, identity: &Served) -> Arc<ServerConfig> {
        let mut config = identity.tls.clone();
        if let Some(protocol) = self.preferred_protocol {
            let protocols = &mut Arc::make_mut(&mut config).alpn_protocols;
            protocols.insert(0, protocol.to_vec());
        }
        config
    }

    async fn note_failure(&self, address: IpAddr, error: &io::Error) {
        if let Some(control) = &self.control
            && let Some(reason) = explain_alert(error)
        {
            let _ = control
                .tell(move |state| state.refuse(address, None, reason))
                .await;
        } else {
            // Port scans and health checks end up here.
            tracing::debug!("no TLS with {address}: {error}");
        }
    }
}

async fn next_connection(listener: &TcpListener) -> (TcpStream, IpAddr) {
    loop {
        match listener.accept().await {
            Ok((tcp, from)) => return (tcp, from.ip().to_canonical()),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// The TLS alert with which a client has broken off the handshake.
fn alert_of(error: &io::Error) -> Option<AlertDescription> {
    match error.get_ref()?.downcast_ref()? {
        rustls::Error::AlertReceived(alert) => Some(*alert),
        _ => None,
    }
}

/// Says why a machine broke off the handshake, if its TLS alert is one that an operator can mend.
fn explain_alert(error: &io::Error) -> Option<&'static str> {
    match alert_of(error)? {
        AlertDescription::UnknownCA => Some(
            "it expects another CA, so its token or secrets file is of another cluster or from before a rotation; make its user-data from this cluster's present secrets",
        ),
        AlertDescription::CertificateExpired => Some(
            "by its clock the coordinator's certificate is not valid; set that machine's clock",
        ),
        _ => None,
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // Keepalives see to it that even an idle connection is read, or else closed.
        if self.quota.as_ref().is_some_and(|quota| quota.is_used_up()) {
            return Poll::Ready(Err(io::Error::other(
                "a caller without a certificate has had its share",
            )));
        }
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        let received = buffer.filled().len() - before;
        if received > 0 {
            self.silence.end();
        }
        if let Some(quota) = &mut self.quota {
            quota.spend(received);
        }
        read
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(buffer)])
    }

    /// Otherwise a frame's header and its payload would each take a TLS record and a system call.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // What was queued before a pause must not go out after it.
        if self.fence.as_ref().is_some_and(|fence| !fence.is_open()) {
            return Poll::Ready(Err(io::Error::other(
                "this coordinator's lease has run out",
            )));
        }
        Pin::new(&mut self.stream).poll_write_vectored(context, buffers)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

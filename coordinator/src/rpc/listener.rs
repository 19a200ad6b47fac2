//! Accepts TLS connections, and works out once for each who is on the other end.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rustls::AlertDescription;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tonic::{Request, Status};

use super::silence::Silence;
use super::strangers::{BYTES_OF_A_CONNECTION, LIFE_OF_A_CONNECTION, Seat, Strangers};
use crate::control::Control;
use crate::pki::Peer;
use crate::standby::Fence;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// `accept` fails when file descriptors run out, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Caller {
    pub address: IpAddr,
    peer: Option<Arc<Peer>>,
}

impl Caller {
    pub fn of<T>(request: &Request<T>) -> Result<&Self, Status> {
        request.extensions().get().ok_or_else(|| Status::internal("the connection has no caller"))
    }

    pub fn certified(&self) -> Result<&Arc<Peer>, Status> {
        let refusal = "this call needs a client certificate from this cluster's CA; enrol first, or use the secrets file";
        self.peer.as_ref().ok_or_else(|| Status::unauthenticated(refusal))
    }
}

pub struct Accepted {
    stream: TlsStream<TcpStream>,
    pub caller: Caller,
    pub silence: Silence,
    /// `None` once it has shown a certificate.
    allowance: Option<Box<Allowance>>,
    fence: Option<Fence>,
}

impl Accepted {
    pub fn protocol(&self) -> Option<&[u8]> {
        self.stream.get_ref().1.alpn_protocol()
    }

    pub fn is_certified(&self) -> bool {
        self.caller.peer.is_some()
    }
}

/// What all connections share.
#[derive(Default)]
pub struct Doorway {
    /// It is told of machines that break off the handshake.
    pub control: Option<Control>,
    pub strangers: Strangers,
    pub fence: Option<Fence>,
}

struct Allowance {
    _seat: Seat,
    bytes: usize,
    until: Instant,
}

/// Each connection has a task of its own from its handshake on, so a slow client holds up nobody.
/// Never ends; once this is dropped, no more are accepted.
pub async fn accept<F: Future<Output = ()> + Send>(
    listener: TcpListener,
    tls: Arc<rustls::ServerConfig>,
    doorway: Doorway,
    answer: impl Fn(Accepted) -> F + Send + Sync + 'static,
) -> anyhow::Result<()> {
    let shared = Arc::new((TlsAcceptor::from(tls), doorway, answer));
    // Counted apart, so that machines that wait for `apply` cannot keep the operator out.
    let (handshakes, start) = (Strangers::default(), tokio::time::Instant::now());
    let accepting = async move {
        loop {
            let (tcp, address) = match listener.accept().await {
                Ok((tcp, from)) => (tcp, from.ip().to_canonical()),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let Some(seat) = handshakes.seat(address) else { continue };
            let shared = shared.clone();
            tokio::spawn(async move {
                let (acceptor, doorway, answer) = &*shared;
                // Boxed, or the task would keep its size for as long as the connection lasts.
                let answering = Box::pin(handshake(acceptor, tcp, address, doorway, start))
                    .await
                    .map(|accepted| Box::pin(answer(accepted)));
                drop(seat);
                match answering {
                    Ok(answering) => answering.await,
                    Err(error) => note_failure(doorway, address, &error).await,
                }
            });
        }
    };
    // In a task, so that it goes on while the control loop waits for the disk.
    tokio::task::JoinSet::from_iter([accepting]).join_next().await.transpose()?;
    Ok(())
}

async fn note_failure(doorway: &Doorway, address: IpAddr, error: &io::Error) {
    match doorway.control.as_ref().zip(objection(error)) {
        Some((control, why)) => {
            drop(control.tell(move |state| state.refuse(address, None, why)).await)
        }
        // Port scans and health checks end up here.
        None => tracing::debug!("no TLS with {address}: {error}"),
    }
}

async fn handshake(
    acceptor: &TlsAcceptor,
    tcp: TcpStream,
    address: IpAddr,
    Doorway { strangers, fence, .. }: &Doorway,
    start: tokio::time::Instant,
) -> io::Result<Accepted> {
    tcp.set_nodelay(true)?;
    let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(tcp)).await??;
    let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let peer =
        certificate.and_then(|certificate| Peer::from_certificate(certificate)).map(Arc::new);
    let allow = || {
        let seat = strangers
            .seat(address)
            .ok_or_else(|| io::Error::other("there are too many without a certificate"))?;
        io::Result::Ok(Box::new(Allowance {
            _seat: seat,
            bytes: BYTES_OF_A_CONNECTION,
            until: Instant::now() + LIFE_OF_A_CONNECTION,
        }))
    };
    Ok(Accepted {
        stream,
        allowance: peer.is_none().then(allow).transpose()?,
        caller: Caller { address, peer },
        silence: Silence::counted_from(start),
        fence: fence.clone(),
    })
}

/// What a machine that broke off the handshake has against the coordinator.
fn objection(error: &io::Error) -> Option<&'static str> {
    match error.get_ref()?.downcast_ref()? {
        rustls::Error::AlertReceived(AlertDescription::UnknownCA) => Some(
            "it expects another CA, so its token or secrets file is of another cluster; make its user-data from this cluster's secrets",
        ),
        rustls::Error::AlertReceived(AlertDescription::CertificateExpired) => Some(
            "by its clock the coordinator's certificate is not valid; set that machine's clock",
        ),
        _ => None,
    }
}

impl AsyncRead for Accepted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // Keepalives see to it that even an idle connection is read, or else closed.
        if self
            .allowance
            .as_ref()
            .is_some_and(|left| left.bytes == 0 || left.until < Instant::now())
        {
            return Poll::Ready(Err(io::Error::other(
                "a caller without a certificate has had its share",
            )));
        }
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        if buffer.filled().len() > before {
            self.silence.end();
        }
        if let Some(left) = &mut self.allowance {
            left.bytes = left.bytes.saturating_sub(buffer.filled().len() - before);
        }
        read
    }
}

impl AsyncWrite for Accepted {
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
            return Poll::Ready(Err(io::Error::other("this coordinator's lease has run out")));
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

//! Opens a gRPC channel to the coordinator, and says exactly which part failed when it cannot.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use std::{future, io};

use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tonic::transport::{Channel, Endpoint};

use crate::CoordinatorAddress;
use crate::identity::COORDINATOR_NAME;

/// Short, because a machine that has not booted yet drops packets, and TCP's own retries back off
/// far enough to delay the first contact.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Long, because a coordinator may have a whole fleet's handshakes queued.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// Together these bound how long either end takes a silent peer for alive.
pub const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
pub const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(15);
/// Room for the status of a large fleet, or its list of nodes.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("cannot resolve {address}: {cause}; check the name and this machine's DNS")]
    Dns { address: CoordinatorAddress, cause: io::Error },
    #[error(
        "cannot connect to {address}: {cause}; check that the coordinator runs and that its port is open"
    )]
    Connect { address: CoordinatorAddress, cause: io::Error },
    #[error(
        "the server at {address} has a different CA from the one in this token or secrets file; \
         check the address, and that both come from the same `muster init`"
    )]
    WrongCa { address: CoordinatorAddress },
    #[error(
        "the certificate of {address} is not valid at the time that this machine's clock shows; set the clock"
    )]
    Clock { address: CoordinatorAddress },
    #[error("TLS with {address} failed: {cause}; check that a muster coordinator listens there")]
    Tls { address: CoordinatorAddress, cause: io::Error },
    #[error("no coordinator address is set")]
    NoAddress,
}

impl DialError {
    /// Whether the same call may succeed once the coordinator's machine is up.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Dns { .. } | Self::Connect { .. } | Self::Tls { .. })
    }
}

/// One connection. It is not re-established: when it breaks, dial again.
pub struct Connection {
    pub channel: Channel,
    pub local_address: IpAddr,
}

/// Tries each address in turn, resolving names afresh.
pub async fn dial(
    addresses: &[CoordinatorAddress],
    tls: &Arc<ClientConfig>,
) -> Result<Connection, DialError> {
    let mut worst = DialError::NoAddress;
    for address in addresses {
        match dial_one(address, tls).await {
            Ok(connection) => return Ok(connection),
            Err(error) if worst.is_transient() || matches!(worst, DialError::NoAddress) => {
                worst = error
            }
            Err(_) => {}
        }
    }
    Err(worst)
}

async fn dial_one(
    address: &CoordinatorAddress,
    tls: &Arc<ClientConfig>,
) -> Result<Connection, DialError> {
    let connect_error = |cause| DialError::Connect { address: address.clone(), cause };
    let resolved = resolve(&address.to_string())
        .await
        .map_err(|cause| DialError::Dns { address: address.clone(), cause })?;
    let tcp = connect(&resolved).await.map_err(connect_error)?;
    let local_address = tcp.local_addr().map_err(connect_error)?.ip();

    let handshake = async {
        let name = ServerName::try_from(COORDINATOR_NAME).map_err(io::Error::other)?;
        let mut stream =
            Some(tokio_rustls::TlsConnector::from(Arc::clone(tls)).connect(name, tcp).await?);
        let hand_over = tower::service_fn(move |_| {
            future::ready(
                stream
                    .take()
                    .map(TokioIo::new)
                    .ok_or_else(|| io::Error::other("the connection was lost")),
            )
        });
        Endpoint::from_static("http://coordinator.muster.invalid")
            .http2_keep_alive_interval(KEEPALIVE_INTERVAL)
            .keep_alive_timeout(KEEPALIVE_TIMEOUT)
            .connect_with_connector(hand_over)
            .await
            .map_err(io::Error::other)
    };
    let channel =
        timeout(HANDSHAKE_TIMEOUT, handshake).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    Ok(Connection {
        channel: channel.map_err(|cause| handshake_error(address.clone(), cause))?,
        local_address,
    })
}

/// Looks up `host:port`.
pub async fn resolve(authority: &str) -> io::Result<Vec<SocketAddr>> {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_builtin_resolvers();
    Ok(tokio::net::lookup_host(authority).await?.collect())
}

/// A static glibc would load the machine's NSS modules, which belong to another glibc and can
/// crash the process. The hosts file and DNS are built in.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
#[allow(unsafe_code, reason = "glibc offers this only as a C function")]
fn use_builtin_resolvers() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    static ONCE: std::sync::Once = std::sync::Once::new();
    // SAFETY: both arguments are static C strings, and `Once` keeps lookups out until it returns.
    ONCE.call_once(|| unsafe {
        __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr());
    });
}

async fn connect(candidates: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut last = io::Error::other("the name has no address");
    for candidate in candidates {
        match timeout(CONNECT_TIMEOUT, TcpStream::connect(candidate)).await {
            Ok(Ok(tcp)) => return tcp.set_nodelay(true).map(|()| tcp),
            Ok(Err(error)) => last = error,
            Err(_) => last = io::Error::new(io::ErrorKind::TimedOut, "no answer"),
        }
    }
    Err(last)
}

fn handshake_error(address: CoordinatorAddress, cause: io::Error) -> DialError {
    use CertificateError as Bad;
    match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(Bad::UnknownIssuer)) => {
            DialError::WrongCa { address }
        }
        Some(rustls::Error::InvalidCertificate(
            Bad::NotValidYet
            | Bad::NotValidYetContext { .. }
            | Bad::Expired
            | Bad::ExpiredContext { .. },
        )) => DialError::Clock { address },
        _ => DialError::Tls { address, cause },
    }
}

//! Opens a gRPC channel to the coordinator, and says exactly which part failed when it cannot.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::pki_types::ServerName;
use rustls::{CertificateError, ClientConfig};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::CoordinatorAddress;
pub use crate::channel::Channel;
use crate::identity::COORDINATOR_NAME;
use crate::text::printable;
use crate::tls::STANDBY_PROTOCOL;

/// Short, because a machine that has not booted yet drops packets, and TCP's own retries back off
/// far enough to delay the first contact.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Long, because a coordinator may have a whole fleet's handshakes queued.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long one address has to itself. A paused coordinator accepts connections and then says nothing.
const HEAD_START: Duration = Duration::from_millis(500);
/// How soon a standby is asked again while another address is silent, since it may have taken over.
const STANDBY_PAUSE: Duration = Duration::from_secs(2);
const STANDBY_WORDS_BYTES: u64 = 1000;
/// Together these bound how long either end takes a silent peer for alive.
pub const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
pub const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(15);
pub use crate::changes::MAX_MESSAGE_BYTES;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("cannot resolve {address}: {cause}; check the name and this machine's DNS")]
    Dns {
        address: CoordinatorAddress,
        cause: io::Error,
    },
    #[error(
        "cannot connect to {address}: {cause}; check that the coordinator runs and that its port is open"
    )]
    Connect {
        address: CoordinatorAddress,
        cause: io::Error,
    },
    #[error(
        "the server at {address} has a different CA from the one in this token or secrets file; \
         check the address, and that both come from the same `muster init` and neither is from before a `muster rotate ca`"
    )]
    WrongCa { address: CoordinatorAddress },
    #[error(
        "the server at {address} has a key that `muster rotate` has replaced; \
         if it is your coordinator, give it the present output of `muster identity`"
    )]
    FormerKey { address: CoordinatorAddress },
    #[error(
        "the certificate of {address} is not valid at the time that this machine's clock shows; set the clock"
    )]
    Clock { address: CoordinatorAddress },
    #[error("TLS with {address} failed: {cause}; check that a muster coordinator listens there")]
    Tls {
        address: CoordinatorAddress,
        cause: io::Error,
    },
    #[error("the coordinator at {address} is not active: {words}")]
    Standby {
        address: CoordinatorAddress,
        words: String,
    },
    #[error("no coordinator address is set")]
    NoAddress,
}

impl DialError {
    /// Whether the same call may succeed once the coordinator's machine is up.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Dns { .. } | Self::Connect { .. } | Self::Tls { .. } | Self::Standby { .. }
        )
    }

    /// Of several addresses' errors, the one that says most is shown.
    fn weight(&self) -> u8 {
        match self {
            Self::NoAddress => 0,
            Self::Dns { .. } | Self::Connect { .. } | Self::Tls { .. } => 1,
            Self::WrongCa { .. } | Self::FormerKey { .. } | Self::Clock { .. } => 2,
            Self::Standby { .. } => 3,
        }
    }
}

/// One connection. It is not re-established: when it breaks, dial again.
pub struct Connection {
    pub channel: Channel,
    pub local_address: IpAddr,
    /// The one that answered.
    pub address: CoordinatorAddress,
}

/// Reaches the active coordinator at any of these addresses, resolving names afresh.
pub async fn dial(
    addresses: &[CoordinatorAddress],
    tls: &Arc<ClientConfig>,
) -> Result<Connection, DialError> {
    first_of(addresses.to_vec(), |address| {
        dial_name(address, tls.clone())
    })
    .await
}

/// Begins each attempt when the one before has failed, or has had its head start.
async fn first_of<T: Clone + Send + 'static, F>(
    targets: Vec<T>,
    attempt: impl Fn(T) -> F,
) -> Result<Connection, DialError>
where
    F: Future<Output = Result<Connection, DialError>> + Send + 'static,
{
    let mut waiting = targets.into_iter();
    let mut standbys = Vec::new();
    let mut running = JoinSet::new();
    let mut worst = DialError::NoAddress;
    loop {
        if let Some(target) = waiting.next() {
            let dialling = attempt(target.clone());
            running.spawn(async move { dialling.await.map_err(|error| (target, error)) });
        }
        tokio::select! {
            ended = running.join_next() => match ended {
                None => return Err(worst),
                Some(Ok(Ok(connection))) => return Ok(connection),
                Some(Ok(Err((target, error)))) => {
                    if matches!(error, DialError::Standby { .. }) {
                        standbys.push(target);
                    }
                    worst = std::cmp::max_by_key(worst, error, DialError::weight);
                }
                Some(Err(_)) => {}
            },
            () = sleep(HEAD_START), if waiting.len() > 0 => {}
            () = sleep(STANDBY_PAUSE), if !standbys.is_empty() => waiting = std::mem::take(&mut standbys).into_iter(),
        }
    }
}

async fn dial_name(
    address: CoordinatorAddress,
    tls: Arc<ClientConfig>,
) -> Result<Connection, DialError> {
    let resolved = resolve(&address.to_string())
        .await
        .map_err(|cause| DialError::Dns {
            address: address.clone(),
            cause,
        })?;
    first_of(resolved, |socket| {
        dial_one(address.clone(), socket, tls.clone())
    })
    .await
}

async fn dial_one(
    address: CoordinatorAddress,
    socket: SocketAddr,
    tls: Arc<ClientConfig>,
) -> Result<Connection, DialError> {
    let connect_error = |cause| DialError::Connect {
        address: address.clone(),
        cause,
    };
    let began = Instant::now();
    let tcp = connect(socket).await.map_err(connect_error)?;
    let round_trip = began.elapsed();
    let local_address = tcp.local_addr().map_err(connect_error)?.ip();

    let handshake = async {
        let name = ServerName::try_from(COORDINATOR_NAME).map_err(io::Error::other)?;
        let stream = tokio_rustls::TlsConnector::from(tls)
            .connect(name, tcp)
            .await?;
        if stream.get_ref().1.alpn_protocol() == Some(STANDBY_PROTOCOL) {
            let mut words = Vec::new();
            stream
                .take(STANDBY_WORDS_BYTES)
                .read_to_end(&mut words)
                .await?;
            return Ok(Err(printable(&String::from_utf8_lossy(&words))));
        }
        Channel::over(stream, round_trip)
            .await
            .map(Ok)
            .map_err(io::Error::other)
    };
    match timeout(HANDSHAKE_TIMEOUT, handshake)
        .await
        .unwrap_or_else(|elapsed| Err(elapsed.into()))
    {
        Ok(Ok(channel)) => Ok(Connection {
            channel,
            local_address,
            address,
        }),
        Ok(Err(words)) => Err(DialError::Standby { address, words }),
        Err(cause) => Err(handshake_error(address, cause)),
    }
}

/// Looks up `host:port`.
pub async fn resolve(authority: &str) -> io::Result<Vec<SocketAddr>> {
    prepare_resolver();
    Ok(tokio::net::lookup_host(authority).await?.collect())
}

/// Call this before a library looks up a name.
pub fn prepare_resolver() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_builtin_resolvers();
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

async fn connect(socket: SocketAddr) -> io::Result<TcpStream> {
    let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect(socket)).await;
    let tcp = connected.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "no answer"))??;
    tcp.set_nodelay(true).map(|()| tcp)
}

fn handshake_error(address: CoordinatorAddress, cause: io::Error) -> DialError {
    use CertificateError as Bad;
    match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(Bad::UnknownIssuer)) => {
            DialError::WrongCa { address }
        }
        Some(rustls::Error::InvalidCertificate(Bad::Revoked)) => DialError::FormerKey { address },
        Some(rustls::Error::InvalidCertificate(
            Bad::NotValidYet
            | Bad::NotValidYetContext { .. }
            | Bad::Expired
            | Bad::ExpiredContext { .. },
        )) => DialError::Clock { address },
        _ => DialError::Tls { address, cause },
    }
}

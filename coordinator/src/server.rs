//! The ports, TLS settings and folders that a coordinator has whether or not it is the active one.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use muster_core::model::Stored;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;

use crate::archive::{self, Archive};
use crate::artifacts::Artifacts;
use crate::control::{Control, Keys, State};
use crate::history::History;
use crate::keyring::Keyring;
use crate::lease::Fence;
use crate::pki::NODE_CERTIFICATE_LIFETIME;
use crate::secrets::Secrets;
use crate::store::{StoreError, Trust};
use crate::{metrics, rpc};

/// A fleet reconnects all at once. The kernel caps this at `net.core.somaxconn`.
const BACKLOG: u32 = 4096;

pub struct Server {
    // These belong to no runtime, so the ports stay open when a standby becomes active.
    rpc_socket: std::net::TcpListener,
    metrics_socket: Option<std::net::TcpListener>,
    pub keyring: Keyring,
    /// The secrets that the coordinator was started with. Those in the store come first.
    initial_secrets: Option<Secrets>,
    state_dir: PathBuf,
    history: History,
    pub artifacts: Artifacts,
    pub archive: Archive,
    /// How long the certificates that nodes get are valid.
    pub certificate_lifetime: Duration,
}

/// The server's sockets, registered with one Tokio runtime.
pub struct Listeners {
    pub rpc: TcpListener,
    pub metrics: Option<TcpListener>,
}

impl Server {
    pub fn open(
        address: SocketAddr,
        state_dir: &Path,
        keyring: Keyring,
        initial_secrets: Option<Secrets>,
    ) -> anyhow::Result<Self> {
        let rpc_socket = listen(address)
            .with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
        Ok(Self {
            rpc_socket,
            metrics_socket: None,
            keyring,
            initial_secrets,
            state_dir: state_dir.to_owned(),
            history: History::open(state_dir),
            artifacts: Artifacts::open(state_dir)
                .with_context(|| format!("cannot use {}", state_dir.display()))?,
            archive: Archive::open(state_dir)
                .with_context(|| format!("cannot use {}", state_dir.display()))?,
            certificate_lifetime: NODE_CERTIFICATE_LIFETIME,
        })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.rpc_socket.local_addr()
    }

    /// Returns the address, with the port that was chosen for 0.
    pub fn listen_for_metrics(&mut self, address: SocketAddr) -> anyhow::Result<SocketAddr> {
        let socket = listen(address).with_context(|| {
            format!("cannot listen on {address}; choose another with --metrics")
        })?;
        let bound = socket.local_addr()?;
        self.metrics_socket = Some(socket);
        Ok(bound)
    }

    /// Makes the control loop's state from a store's content, unless that is of another cluster.
    pub fn load_state(&self, trust: Trust, stored: Stored) -> anyhow::Result<State> {
        let secrets = trust.secrets.or_else(|| self.initial_secrets.clone());
        let keys = secrets.map(Keys::new).transpose()?;
        if let Some(keys) = &keys {
            let own = self.keyring.current();
            ensure!(
                own.iter().any(|identity| keys.identities.knows(identity)),
                "the store in {} belongs to a cluster with other secrets, or is from before a rotation of these; use its secrets, or another --state folder",
                self.state_dir.display()
            );
            self.keyring.set(keys.identities.clone());
        }
        Ok(State::new(
            keys,
            self.keyring.clone(),
            trust.operators.unwrap_or_default(),
            stored,
            self.history.clone(),
        ))
    }

    /// Registers copies of the sockets with the runtime that this is called in.
    pub fn listeners(&self) -> io::Result<Listeners> {
        let register = |socket: &std::net::TcpListener| TcpListener::from_std(socket.try_clone()?);
        Ok(Listeners {
            rpc: register(&self.rpc_socket)?,
            metrics: self.metrics_socket.as_ref().map(register).transpose()?,
        })
    }

    /// Runs the control loop and answers calls as the active coordinator, until either fails.
    pub async fn serve(
        &self,
        control: Control,
        control_loop: impl Future<Output = Result<(), StoreError>>,
        fence: Option<Fence>,
    ) -> anyhow::Result<()> {
        let listeners = self.listeners()?;
        // The metrics get a task of their own, so that `/health` answers while the loop is stuck.
        let mut metrics_task = JoinSet::new();
        if let Some(listener) = listeners.metrics {
            metrics_task.spawn(metrics::serve(listener, control.clone()));
        }
        let mut archive_task = JoinSet::new();
        archive_task.spawn(archive::keep_up(self.archive.clone(), control.clone()));
        let calls = rpc::serve(
            listeners.rpc,
            self.keyring.clone(),
            control,
            self.artifacts.clone(),
            self.archive.clone(),
            self.certificate_lifetime,
            fence,
        );
        tokio::select! {
            Some(ended) = metrics_task.join_next() => Ok(ended??),
            ended = control_loop => Ok(ended?),
            ended = calls => ended,
        }
    }
}

/// `[::]` means every address, also on a machine without IPv6.
fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        let socket = match TcpSocket::new_v6() {
            Err(_) if address.ip().is_unspecified() => {
                return listen((Ipv4Addr::UNSPECIFIED, address.port()).into());
            }
            socket => socket?,
        };
        setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
        socket
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?.into_std()
}

#[cfg(test)]
mod tests {
    use muster_proto::dial::{self, Channel};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tonic_health::pb::HealthCheckRequest;
    use tonic_health::pb::health_check_response::ServingStatus;
    use tonic_health::pb::health_client::HealthClient;

    use super::*;
    use crate::control::Heartbeat;
    use crate::store::{Backend, Store};

    async fn get_health(address: SocketAddr) -> String {
        let mut stream = tokio::net::TcpStream::connect(address).await.unwrap();
        stream
            .write_all(b"GET /health HTTP/1.0\r\n\r\n")
            .await
            .unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        answer
    }

    /// Waits until gRPC's health service gives this status, and `/health` these words.
    async fn both_say(channel: &Channel, metrics: SocketAddr, status: ServingStatus, words: &str) {
        let mut health = HealthClient::new(channel.clone());
        let agreeing = async {
            loop {
                let checked = health.check(HealthCheckRequest::default()).await.unwrap();
                if checked.get_ref().status() == status && get_health(metrics).await.contains(words)
                {
                    return;
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), agreeing)
            .await
            .expect(words);
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn both_health_checks_fail_for_as_long_as_the_control_loop_is_stuck() {
        let dir = tempfile::tempdir().unwrap();
        let secrets = Secrets::generate().unwrap();
        let ca = secrets.authority().unwrap().fingerprint();
        let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let store = Store::open(dir.path()).unwrap();
        let keyring = Keyring::in_memory(secrets.identities().unwrap());
        let mut server = Server::open(any_port, dir.path(), keyring, Some(secrets)).unwrap();
        let address = server.address().unwrap().to_string().parse().unwrap();
        let metrics = server.listen_for_metrics(any_port).unwrap();
        let (trust, stored) = store.load().unwrap();
        let state = server.load_state(trust, stored).unwrap();
        let heartbeat = Heartbeat::new(Duration::from_secs(2));
        let (control, control_loop) = Control::new(state, Backend::Own(store), heartbeat);

        // As in `muster serve`, the loop runs on the thread that blocks on the runtime.
        let serving = server.serve(control.clone(), control_loop, None);
        let checking = tokio::spawn(async move {
            let tls = muster_proto::tls::client_config(ca, None).unwrap();
            let channel = dial::dial(&[address], &tls).await.unwrap().channel;
            both_say(&channel, metrics, ServingStatus::Serving, "200 OK").await;
            let (release, released) = std::sync::mpsc::channel::<()>();
            control
                .tell(move |_| released.recv().unwrap_or_default())
                .await
                .unwrap();
            both_say(
                &channel,
                metrics,
                ServingStatus::NotServing,
                "loop is stuck",
            )
            .await;
            assert!(get_health(metrics).await.contains("503"));
            drop(release);
            both_say(&channel, metrics, ServingStatus::Serving, "200 OK").await;
        });
        tokio::select! {
            ended = serving => panic!("the coordinator ended: {ended:?}"),
            checked = checking => checked.unwrap(),
        }
    }
}

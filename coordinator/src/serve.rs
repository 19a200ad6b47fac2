//! Puts a coordinator together and runs it.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::ensure;

use crate::control::{Control, Heartbeat, STUCK_AFTER, State};
use crate::keyring::Keyring;
use crate::pki::{Identities, NODE_CERTIFICATE_LIFETIME, ServerIdentity};
use crate::secrets::Secrets;
use crate::server::Server;
use crate::standby;
use crate::store::postgres::Postgres;
use crate::store::{self, Backend, DatabaseSettings, Store};

/// What a coordinator starts with.
pub enum Credentials {
    /// Only the TLS identity. The first `apply` delivers the secrets.
    Identity(ServerIdentity),
    Secrets(Secrets),
}

impl Credentials {
    fn split(self) -> anyhow::Result<(Identities, Option<Secrets>)> {
        Ok(match self {
            Self::Identity(identity) => (Identities::only(identity)?, None),
            Self::Secrets(secrets) => (secrets.identities()?, Some(secrets)),
        })
    }
}

/// A coordinator that has opened its port, and answers once it is run.
pub struct Coordinator {
    server: Server,
    store_mode: StoreMode,
    /// How long the certificates that nodes get are valid. They are renewed after half that time.
    pub certificate_lifetime: Duration,
}

enum StoreMode {
    /// The store is an SQLite file, and this coordinator is always active.
    Own {
        state: Box<State>,
        store: Box<Store>,
    },
    /// The store is in PostgreSQL, and whichever coordinator holds the lease is active.
    Shared {
        database: Box<Postgres>,
        state_dir_lock: std::fs::File,
    },
}

impl Coordinator {
    /// Opens a coordinator whose store is in `state_dir`. It must be opened, and run, in a
    /// multi-threaded Tokio runtime.
    pub fn open(
        address: SocketAddr,
        state_dir: &Path,
        credentials: Credentials,
    ) -> anyhow::Result<Self> {
        let store = Store::open(state_dir)?;
        let (identities, secrets) = credentials.split()?;
        let keyring = Keyring::in_memory(identities);
        let server = Server::open(address, state_dir, keyring, secrets)?;
        let (trust, stored) = store.load()?;
        let state = server.load_state(trust, stored)?;
        Ok(Self {
            server,
            store_mode: StoreMode::Own {
                state: Box::new(state),
                store: Box::new(store),
            },
            certificate_lifetime: NODE_CERTIFICATE_LIFETIME,
        })
    }

    /// Opens a coordinator that shares its store with others. The database need not be reachable yet.
    pub fn open_shared(
        address: SocketAddr,
        state_dir: &Path,
        credentials: Credentials,
        settings: DatabaseSettings,
    ) -> anyhow::Result<Self> {
        let state_dir_lock = store::claim_folder(state_dir)?;
        let (identities, secrets) = credentials.split()?;
        // If the database's URL were ever lost, that store would become active beside the others.
        ensure!(
            !state_dir.join("muster.db").exists(),
            "{} has a store of its own; take a `muster backup` of that without the database, and then move muster.db* away",
            state_dir.display()
        );
        let keyring = Keyring::in_folder(identities, state_dir)?;
        let database = Postgres {
            settings,
            keyring: keyring.clone(),
        };
        Ok(Self {
            server: Server::open(address, state_dir, keyring, secrets)?,
            store_mode: StoreMode::Shared {
                database: Box::new(database),
                state_dir_lock,
            },
            certificate_lifetime: NODE_CERTIFICATE_LIFETIME,
        })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.server.address()
    }

    /// Opens a port for metrics. Returns its address, with the port that was chosen for 0.
    pub fn serve_metrics(&mut self, address: SocketAddr) -> anyhow::Result<SocketAddr> {
        self.server.listen_for_metrics(address)
    }

    /// Returns only on an error. Every decision is durable before it is published, so the future
    /// may be dropped at any time.
    pub async fn run(self) -> anyhow::Result<()> {
        self.run_until(std::future::pending()).await
    }

    /// Runs until `stop` completes, and then frees the lease so that a standby can take over at once.
    pub async fn run_until(self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let mut server = self.server;
        server.certificate_lifetime = self.certificate_lifetime;
        match self.store_mode {
            StoreMode::Own { state, store } => {
                let (control, control_loop) =
                    Control::new(*state, Backend::Own(*store), Heartbeat::new(STUCK_AFTER));
                tokio::select! {
                    ended = server.serve(control, control_loop, None) => ended,
                    () = stop => Ok(()),
                }
            }
            StoreMode::Shared {
                database,
                state_dir_lock: _held,
            } => standby::run(server, *database, stop).await,
        }
    }
}

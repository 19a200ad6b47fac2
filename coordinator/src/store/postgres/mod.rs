//! The records in a PostgreSQL that several coordinators share, each sealed, beside the lease that
//! says whose they are.
//!
//! Every call is one statement, so a coordinator that is paused holds no lock.

mod rotation;
mod settings;
mod term;

use std::sync::Arc;
use std::time::Duration;

use muster_core::model::Stored;
use muster_proto::{dial, text};
use tokio::task::JoinSet;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{APPLIED, CLUSTER, Fault, Record, SECRETS, StoreError, Trust, decode};
use crate::keyring::Keyring;
use crate::pki::Identities;
pub use settings::{Password, Settings};
pub use term::Term;

const FIRST_VERSION: i32 = 1;
/// The version from the first rotation of keys on, which earlier releases cannot follow.
const ROTATED_VERSION: i32 = 2;
/// The lock is for coordinators that start together; its number spells "muster".
const SCHEMA: &str = "
    SELECT pg_advisory_xact_lock(120351215609202);
    CREATE TABLE IF NOT EXISTS muster_lease (one boolean PRIMARY KEY DEFAULT true CHECK (one),
        version integer NOT NULL, cluster text NOT NULL, term bigint NOT NULL,
        ticket bigint NOT NULL, beat bigint NOT NULL, holder text NOT NULL);
    CREATE TABLE IF NOT EXISTS muster_records (kind text, key text, body bytea NOT NULL, PRIMARY KEY (kind, key));";
const CALL_LIMIT: Duration = Duration::from_secs(10);

pub struct Postgres {
    pub settings: Settings,
    /// The records are sealed with a key that comes from the active identity.
    pub keyring: Keyring,
}

/// The holder counts `beat` up while it lives. Nobody's clock is compared with another's.
#[derive(Clone, PartialEq)]
pub struct Lease {
    term: i64,
    pub ticket: i64,
    beat: i64,
    /// The holder's name, for display. It is empty if the lease is free.
    pub holder: String,
}

/// One connection to the database, which is closed when this is dropped.
pub struct Session {
    database: Arc<Postgres>,
    client: Client,
    _driver: JoinSet<Result<(), tokio_postgres::Error>>,
}

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Away(text::printable(&match error.as_db_error() {
            // Its detail can quote a row.
            Some(refusal) => refusal.message().to_owned(),
            None => format!("{:#}", anyhow::Error::new(error)),
        }))
    }
}

async fn with_timeout<T>(
    call: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T, Fault> {
    let silent = || {
        Fault::Away(format!(
            "it has not answered for {} s",
            CALL_LIMIT.as_secs()
        ))
    };
    Ok(tokio::time::timeout(CALL_LIMIT, call)
        .await
        .map_err(|_| silent())??)
}

impl Postgres {
    /// Makes the tables if there are none, and refuses those of another cluster or a later release.
    pub async fn connect(self: &Arc<Self>) -> Result<Session, StoreError> {
        let connect = async {
            dial::prepare_resolver();
            let (config, tls) = self
                .settings
                .read()
                .map_err(|error| Fault::Away(format!("{error:#}")))?;
            let (client, connection) =
                with_timeout(config.connect(MakeRustlsConnect::new(tls))).await?;
            let session = Session {
                database: self.clone(),
                client,
                _driver: JoinSet::from_iter([connection]),
            };
            session.prepare().await?;
            Ok(session)
        };
        connect.await.map_err(|fault| self.error(fault))
    }

    fn error(&self, fault: Fault) -> StoreError {
        StoreError {
            place: self.settings.place(),
            fault,
        }
    }
}

impl Session {
    /// Unnamed statements also work through a pooler.
    async fn query(
        &self,
        statement: &str,
        values: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<Row>, Fault> {
        with_timeout(self.client.query_typed(statement, values)).await
    }

    async fn prepare(&self) -> Result<(), Fault> {
        // Asked first, so that a role that may not create tables can use those that are there.
        if self
            .query("SELECT WHERE to_regclass('muster_lease') IS NOT NULL", &[])
            .await?
            .is_empty()
        {
            with_timeout(self.client.batch_execute(SCHEMA)).await?;
        }
        if self
            .query("SELECT FROM muster_lease", &[])
            .await?
            .is_empty()
        {
            let first = "INSERT INTO muster_lease SELECT true, $1, $2, 0, 0, 0, ''
                WHERE NOT EXISTS (SELECT FROM muster_records) ON CONFLICT DO NOTHING";
            let ca = self.database.keyring.current().active.ca;
            self.query(
                first,
                &[(&FIRST_VERSION, Type::INT4), (&ca.to_string(), Type::TEXT)],
            )
            .await?;
        }
        // Reading the lease checks its version and its cluster.
        self.read_lease().await?;
        Ok(())
    }

    async fn read_lease(&self) -> Result<Lease, Fault> {
        let rows = self.query("SELECT * FROM muster_lease", &[]).await?;
        let row = rows
            .first()
            .ok_or_else(|| Fault::Record("lease".to_owned()))?;
        let version: i32 = row.try_get("version")?;
        if version > ROTATED_VERSION {
            return Err(Fault::Newer(version.unsigned_abs()));
        }
        let cluster: &str = row.try_get("cluster")?;
        let own = self.database.keyring.current();
        if version == ROTATED_VERSION {
            self.follow_rotation(&own, cluster).await?;
        } else if own.iter().all(|it| it.ca.to_string() != cluster) {
            return Err(Fault::Foreign);
        }
        Ok(Lease {
            term: row.try_get("term")?,
            ticket: row.try_get("ticket")?,
            beat: row.try_get("beat")?,
            holder: text::printable(row.try_get("holder")?),
        })
    }

    pub async fn lease(&self) -> Result<Lease, StoreError> {
        self.read_lease()
            .await
            .map_err(|fault| self.database.error(fault))
    }

    async fn rows(&self, condition: &str) -> Result<Vec<Row>, Fault> {
        let statement = format!("SELECT kind, key, body FROM muster_records WHERE {condition}");
        self.query(&statement, &[]).await
    }

    async fn records(&self, condition: &str) -> Result<Vec<Record>, Fault> {
        let rows = self.rows(condition).await?;
        let identities = self.database.keyring.current();
        rows.iter().map(|row| open(row, &identities)).collect()
    }

    /// Changes whenever the spec is written, since a sealed record begins with its nonce.
    pub async fn spec_mark(&self) -> Result<Option<Vec<u8>>, StoreError> {
        let statement =
            format!("SELECT substring(body FOR 12) FROM muster_records WHERE kind = '{APPLIED}'");
        let rows = self
            .query(&statement, &[])
            .await
            .map_err(|fault| self.database.error(fault))?;
        Ok(rows.first().and_then(|row| row.try_get(0).ok()))
    }

    pub async fn spec_and_secrets(&self) -> Result<(Trust, Stored), StoreError> {
        self.load(&format!("kind IN ('{APPLIED}', '{SECRETS}')"))
            .await
    }

    pub async fn cluster(&self) -> Result<muster_core::model::ClusterRecord, StoreError> {
        let (_, stored) = self.load(&format!("kind = '{CLUSTER}'")).await?;
        Ok(stored.cluster)
    }

    /// The spec and the secrets, with the cluster's record.
    pub async fn spec_secrets_and_cluster(&self) -> Result<(Trust, Stored), StoreError> {
        self.load(&format!("kind IN ('{APPLIED}', '{SECRETS}', '{CLUSTER}')"))
            .await
    }

    async fn load(&self, condition: &str) -> Result<(Trust, Stored), StoreError> {
        self.records(condition)
            .await
            .and_then(|records| decode(&records).map_err(Fault::Record))
            .map_err(|fault| self.database.error(fault))
    }
}

fn open(row: &Row, identities: &Identities) -> Result<Record, Fault> {
    let kind: String = row.try_get(0)?;
    let key: String = row.try_get(1)?;
    let sealed: &[u8] = row.try_get(2)?;
    let label = label(&kind, &key);
    let body = identities.iter().find_map(|identity| {
        let mut sealed = sealed.to_vec();
        let body = identity.database_key.open(&label, &mut sealed)?;
        String::from_utf8(body.to_vec()).ok()
    });
    let body = body.ok_or_else(|| Fault::Record(text::printable(label.trim())))?;
    Ok(Record {
        kind,
        key,
        body: Some(body),
    })
}

/// Sealed with a record, so that it cannot be passed off as another.
fn label(kind: &str, key: &str) -> String {
    format!("{kind} {key}")
}

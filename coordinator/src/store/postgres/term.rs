//! One coordinator's time as the active one. The database refuses whatever carries another term's ticket.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_core::model::{Change, Stored};
use tokio_postgres::types::{ToSql, Type};

use super::rotation::{COPY_OF_SECRETS, fingerprints};
use super::{Fault, Lease, ROTATED_VERSION, Record, SECRETS, Session, StoreError, Trust, label};
use crate::pki::{Identities, Served};
use crate::random::fill_random;
use crate::secrets::Secrets;
use crate::store::{encode, record};

/// Takes the lease. This does not wait for the row's lock, since a server goes on waiting after its client has given up.
const BEGIN: &str = "
    UPDATE muster_lease SET ticket = $1, term = term + 1, holder = $4
    WHERE one = (SELECT one FROM muster_lease WHERE ticket = $2 AND beat = $3 FOR UPDATE NOWAIT) RETURNING true";
/// The update of the lease's row puts a commit wholly before a takeover, or else voids it. A
/// decision must be durable even in a database that is set not to wait for its disk.
const COMMIT: &str = "
    WITH held AS (UPDATE muster_lease SET beat = beat + 1, version = coalesce($5, version), cluster = coalesce($6, cluster)
        WHERE ticket = $1 RETURNING true),
    changes AS (SELECT * FROM unnest($2, $3, $4) AS change (kind, key, body) WHERE EXISTS (SELECT FROM held)),
    deleted AS (DELETE FROM muster_records AS record USING changes
        WHERE changes.body IS NULL AND (record.kind, record.key) = (changes.kind, changes.key)),
    written AS (INSERT INTO muster_records SELECT * FROM changes WHERE body IS NOT NULL
        ON CONFLICT (kind, key) DO UPDATE SET body = excluded.body)
    SELECT CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END FROM held";
const RESIGN: &str = "
    UPDATE muster_lease SET ticket = 0, beat = beat + 1, holder = '' WHERE ticket = $1 RETURNING true";

/// A term ends with its connection. Otherwise a commit whose answer was lost could land after a
/// later one.
#[derive(Clone)]
pub struct Term {
    session: Arc<Session>,
    /// Counts the terms, for the log.
    pub number: i64,
    /// Identifies the term. It is random, since numbers repeat in a database that was emptied or set back.
    pub ticket: i64,
}

impl Term {
    /// Fails if the lease is no longer as it was seen.
    pub async fn begin(session: Session, seen: &Lease, holder: &str) -> Result<Self, StoreError> {
        let mut ticket = [0; 8];
        fill_random(&mut ticket);
        let term = Self {
            session: session.into(),
            number: seen.term + 1,
            ticket: i64::from_le_bytes(ticket),
        };
        term.fenced(
            BEGIN,
            &[
                (&seen.ticket, Type::INT8),
                (&seen.beat, Type::INT8),
                (&holder, Type::TEXT),
            ],
        )
        .await?;
        Ok(term)
    }

    /// For a statement that takes the ticket first, and gives a row only if the lease is this term's.
    async fn fenced(
        &self,
        statement: &str,
        more: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<(), StoreError> {
        let values = [&[(&self.ticket as _, Type::INT8)], more].concat();
        let rows = self
            .session
            .query(statement, &values)
            .await
            .map_err(|fault| self.error(fault))?;
        if rows.is_empty() {
            Err(self.error(Fault::Superseded))
        } else {
            Ok(())
        }
    }

    fn error(&self, fault: Fault) -> StoreError {
        self.session.database.error(fault)
    }

    pub async fn renew(&self) -> Result<(), StoreError> {
        self.fenced(
            "UPDATE muster_lease SET beat = beat + 1 WHERE ticket = $1 RETURNING true",
            &[],
        )
        .await
    }

    pub async fn confirm(&self) -> Result<(), StoreError> {
        self.fenced("SELECT FROM muster_lease WHERE ticket = $1", &[])
            .await
    }

    /// Lets a standby take over at once. If this fails, that only takes longer.
    pub async fn resign(&self) {
        let _ = self.fenced(RESIGN, &[]).await;
    }

    pub async fn load(&self) -> Result<(Trust, Stored), StoreError> {
        self.session.load("true").await
    }

    pub async fn export(&self) -> Result<Vec<Record>, StoreError> {
        self.session
            .records(&format!("kind <> '{SECRETS}'"))
            .await
            .map_err(|fault| self.error(fault))
    }

    pub async fn commit(&self, trust: &Trust, changes: &[Change]) -> Result<(), StoreError> {
        let sealed = self.seal(trust, changes).await;
        let Writes { rows, identities } = sealed.map_err(|fault| self.error(fault))?;
        let (names, bodies): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        let (kinds, keys): (Vec<_>, Vec<_>) = names.into_iter().unzip();
        let version = identities.as_ref().map(|_| ROTATED_VERSION);
        self.fenced(
            COMMIT,
            &[
                (&kinds, Type::TEXT_ARRAY),
                (&keys, Type::TEXT_ARRAY),
                (&bodies, Type::BYTEA_ARRAY),
                (&version, Type::INT4),
                (&identities, Type::TEXT),
            ],
        )
        .await
    }

    async fn seal(&self, trust: &Trust, changes: &[Change]) -> Result<Writes, Fault> {
        let mut writes = Writes::default();
        let mut identities = self.session.database.keyring.current();
        if let Some(secrets) = trust.secrets.as_ref().filter(|it| it.is_rotated()) {
            let next = secrets.identities();
            let next = next.map_err(|_| Fault::Record(SECRETS.to_owned()))?;
            if next.active.fingerprint != identities.active.fingerprint {
                writes.add(self.session.records("true").await?, &next.active)?;
            }
            writes.add_identities(secrets, &next)?;
            identities = next.into();
        }
        writes.add(encode(trust, changes)?, &identities.active)?;
        Ok(writes)
    }
}

/// What one commit writes.
#[derive(Default)]
struct Writes {
    /// The sealed bodies, by kind and key. `None` deletes.
    rows: BTreeMap<(String, String), Option<Vec<u8>>>,
    /// What the lease is to name from now on.
    identities: Option<String>,
}

impl Writes {
    /// A record replaces one of the same kind and key that was added earlier.
    fn add(&mut self, records: Vec<Record>, identity: &Served) -> Result<(), Fault> {
        for Record { kind, key, body } in records {
            let seal = |body: String| {
                let sealed = identity.database_key.seal(&label(&kind, &key), body.into());
                sealed.ok_or_else(|| Fault::Record(kind.clone()))
            };
            let sealed = body.map(seal).transpose()?;
            self.rows.insert((kind, key), sealed);
        }
        Ok(())
    }

    fn add_identities(&mut self, secrets: &Secrets, identities: &Identities) -> Result<(), Fault> {
        self.identities = Some(fingerprints(identities));
        let other = identities.other.as_ref();
        let copy = record(SECRETS, COPY_OF_SECRETS, other.map(|_| secrets))?;
        self.add(vec![copy], other.unwrap_or(&identities.active))
    }
}

//! The store only loads and commits. It keeps JSON records by kind and key.

mod backend;
pub(crate) mod postgres;
mod sqlite;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use muster_core::model::{Change, Stored};
use serde::{Deserialize, Serialize};

use crate::operators::Operators;
use crate::secrets::Secrets;
pub(crate) use backend::Backend;
pub use postgres::{Password, Settings as DatabaseSettings};

const SECRETS: &str = "secrets";
const OPERATORS: &str = "operators";
const APPLIED: &str = "applied";
const CLUSTER: &str = "cluster";
const NODE: &str = "node";
const RETIRED: &str = "retired";

#[derive(Debug, thiserror::Error)]
#[error("the store in {place}: {fault}")]
pub struct StoreError {
    place: String,
    fault: Fault,
}

impl StoreError {
    /// Whether a shared store may work at the next try.
    pub fn may_pass(&self) -> bool {
        matches!(self.fault, Fault::Away(_) | Fault::Superseded)
    }

    pub(crate) fn is_takeover(&self) -> bool {
        matches!(self.fault, Fault::Superseded)
    }
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("{0}; name a writable folder with --state")]
    Folder(#[from] std::io::Error),
    #[error("another coordinator is using it; stop that one first")]
    Locked,
    #[error(
        "its schema version {0} is newer than this muster, and it was left as it is; upgrade muster"
    )]
    Newer(u32),
    #[error(
        "{0}; make room on the disk if it is full; if the file is damaged, move the folder away and run `muster apply` to adopt the cluster again"
    )]
    Database(#[from] rusqlite::Error),
    #[error(
        "the {0} record is damaged, and was left as it is; start with an empty store and run `muster apply` to adopt the cluster again"
    )]
    Record(String),
    #[error(
        "muster.db is empty or missing, though muster.db-wal has records, and both were left as they are; put muster.db back, or move the folder away and run `muster apply` to adopt the cluster again"
    )]
    Emptied,
    #[error("it belongs to a cluster with other secrets; use those, or another database")]
    Foreign,
    #[error(
        "it belongs to a cluster with other secrets, or a rotation has dropped this coordinator's identity; give it the present output of `muster identity`"
    )]
    Rotated,
    #[error("{0}")]
    Away(String),
    #[error("another coordinator has taken it over")]
    Superseded,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    kind: String,
    key: String,
    /// `None` deletes.
    body: Option<String>,
}

/// What is stored beside the planner's records. In a commit, `None` leaves a part as it is.
#[derive(Default)]
pub struct Trust {
    pub secrets: Option<Secrets>,
    pub operators: Option<Operators>,
}

/// The store of a coordinator that has no standby.
pub struct Store {
    place: String,
    database: sqlite::Database,
}

/// Keeps a second coordinator out of the folder for as long as the file is open.
pub fn claim_folder(dir: &Path) -> Result<File, StoreError> {
    sqlite::lock(dir).map_err(|fault| StoreError {
        place: dir.display().to_string(),
        fault,
    })
}

impl Store {
    pub fn open(dir: &Path) -> Result<Self, StoreError> {
        let place = dir.display().to_string();
        match sqlite::Database::open(dir) {
            Ok(database) => Ok(Self { place, database }),
            Err(fault) => Err(StoreError { place, fault }),
        }
    }

    pub fn load(&self) -> Result<(Trust, Stored), StoreError> {
        let records = self.database.load().map_err(|fault| self.error(fault))?;
        decode(&records).map_err(|record| self.error(Fault::Record(record)))
    }

    /// Every record but the secrets file, as of the last commit.
    pub fn export(&self) -> Result<Vec<Record>, StoreError> {
        let records = self.database.load().map_err(|fault| self.error(fault))?;
        Ok(records
            .into_iter()
            .filter(|record| record.kind != SECRETS)
            .collect())
    }

    /// Writes all the changes or none. They are on disk when this returns.
    pub fn commit(&mut self, trust: &Trust, changes: &[Change]) -> Result<(), StoreError> {
        encode(trust, changes)
            .and_then(|records| self.database.commit(&records))
            .map_err(|fault| self.error(fault))
    }

    fn error(&self, fault: Fault) -> StoreError {
        StoreError {
            place: self.place.clone(),
            fault,
        }
    }
}

/// Turns changes into records. If several change one record, only the last is kept.
fn encode(trust: &Trust, changes: &[Change]) -> Result<Vec<Record>, Fault> {
    let changes = changes.iter().map(|change| match change {
        Change::Applied(applied) => record(APPLIED, "", Some(applied)),
        Change::Cluster(cluster) => record(CLUSTER, "", Some(cluster)),
        Change::Node(name, node) => record(NODE, name, node.as_ref()),
        Change::Retired(key, retired) => record(RETIRED, key, Some(retired)),
    });
    let secrets = trust
        .secrets
        .iter()
        .map(|secrets| record(SECRETS, "", Some(secrets)));
    let operators = trust
        .operators
        .iter()
        .map(|operators| record(OPERATORS, "", Some(operators)));
    let mut latest = BTreeMap::new();
    for record in secrets.chain(operators).chain(changes) {
        let record = record?;
        latest.insert((record.kind.clone(), record.key.clone()), record);
    }
    Ok(latest.into_values().collect())
}

/// `Err` names the record that cannot be read. The parser's message is left out, because it can
/// quote a secret.
pub fn decode(records: &[Record]) -> Result<(Trust, Stored), String> {
    let mut trust = Trust::default();
    let mut stored = Stored::default();
    for record in records {
        if decode_into(record, &mut trust, &mut stored).is_none() {
            return Err(format!("{} {}", record.kind, record.key).trim().to_owned());
        }
    }
    Ok((trust, stored))
}

/// Returns `None` for a record that is damaged, or of an unknown kind.
fn decode_into(record: &Record, trust: &mut Trust, stored: &mut Stored) -> Option<()> {
    let body = record.body.as_deref().unwrap_or_default();
    match record.kind.as_str() {
        SECRETS => trust.secrets = Some(Secrets::parse(body).ok()?),
        OPERATORS => trust.operators = Some(serde_json::from_str(body).ok()?),
        APPLIED => stored.applied = Some(serde_json::from_str(body).ok()?),
        CLUSTER => stored.cluster = serde_json::from_str(body).ok()?,
        NODE => {
            stored
                .nodes
                .insert(record.key.parse().ok()?, serde_json::from_str(body).ok()?);
        }
        RETIRED => {
            stored
                .retired
                .insert(record.key.parse().ok()?, serde_json::from_str(body).ok()?);
        }
        _ => return None,
    }
    Some(())
}

fn record(kind: &str, key: impl ToString, body: Option<&impl Serialize>) -> Result<Record, Fault> {
    let body = body
        .map(serde_json::to_string)
        .transpose()
        .map_err(|_| Fault::Record(kind.to_owned()))?;
    Ok(Record {
        kind: kind.to_owned(),
        key: key.to_string(),
        body,
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_store_is_private_and_has_one_user_at_a_time() {
        let dir = tempfile::tempdir().unwrap();
        let secrets = Secrets::generate().unwrap();
        let mut store = Store::open(dir.path()).unwrap();
        store
            .commit(
                &Trust {
                    secrets: Some(secrets.clone()),
                    operators: None,
                },
                &[],
            )
            .unwrap();
        assert!(matches!(
            Store::open(dir.path()).err().unwrap().fault,
            Fault::Locked
        ));
        for file in dir.path().read_dir().unwrap() {
            assert_eq!(
                file.unwrap().metadata().unwrap().permissions().mode() & 0o777,
                0o600
            );
        }
        drop(store);
        assert_eq!(
            Store::open(dir.path()).unwrap().load().unwrap().0.secrets,
            Some(secrets)
        );
    }

    #[test]
    fn a_changed_record_is_refused_unless_an_earlier_release_has_written_it() {
        let load_after = |statement: &str| {
            let dir = tempfile::tempdir().unwrap();
            let cluster = [Change::Cluster(Box::default())];
            Store::open(dir.path())
                .unwrap()
                .commit(&Trust::default(), &cluster)
                .unwrap();
            let file = dir.path().join("muster.db");
            rusqlite::Connection::open(file)
                .unwrap()
                .execute(statement, [])
                .unwrap();
            let loaded = Store::open(dir.path()).unwrap().load();
            loaded.map(drop).map_err(|error| error.to_string())
        };
        for damage in [
            "UPDATE records SET body = '{}'",
            "UPDATE records SET key = 'x'",
        ] {
            assert!(
                load_after(damage)
                    .unwrap_err()
                    .contains("the cluster record is damaged")
            );
        }
        load_after("REPLACE INTO records VALUES ('cluster', '', '{}')").unwrap();
        load_after("DELETE FROM records WHERE kind = 'cluster'").unwrap();
    }

    #[test]
    fn a_newer_or_foreign_file_is_refused_untouched() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("muster.db");
        rusqlite::Connection::open(&file)
            .unwrap()
            .pragma_update(None, "user_version", 99)
            .unwrap();
        for (content, complaint) in [
            (std::fs::read(&file).unwrap(), "version 99 is newer"),
            (vec![b'x'; 4096], "not a database"),
        ] {
            std::fs::write(&file, &content).unwrap();
            let error = Store::open(dir.path()).err().unwrap().to_string();
            assert!(error.contains(complaint), "{error}");
            assert_eq!(std::fs::read(&file).unwrap(), content);
        }
    }
}

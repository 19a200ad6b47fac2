//! `muster.secrets`: the CA, the token key and the cluster's join secrets. It never goes into user-data.

mod rotation;

use std::path::Path;

use muster_core::model::JoinSecrets;
use muster_proto::{Digest, Secret, secret};
use serde::{Deserialize, Serialize};

use crate::pki::{self, Authority, Identities, KeyAndCertificate, PkiError, ServerIdentity};
use rotation::{Former, KeySet, Rotation};
pub use rotation::{Stage, Subject};

const FIRST_VERSION: u32 = 1;
/// Only a file whose keys have been rotated has this version. An earlier release would drop the
/// keys that open older backups and snapshots, so it must refuse that file.
const ROTATED_VERSION: u32 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Secrets {
    version: u32,
    ca: KeyAndCertificate,
    /// Made once, so that `user-data --serve` always gives the same bytes.
    coordinator: KeyAndCertificate,
    #[serde(with = "secret::exposed")]
    pub token_key: Secret,
    pub join: JoinSecrets,
    /// The keys above are the active ones, which sign and seal whatever is new.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rotation: Option<Box<Rotation>>,
    #[serde(default, skip_serializing_if = "Former::is_empty")]
    former: Former,
}

/// These messages never quote the file.
#[derive(Debug, thiserror::Error)]
pub enum SecretsError {
    #[error(
        "does not exist; name the cluster's with --secrets or MUSTER_SECRETS, or for a new cluster run `muster init`"
    )]
    Missing,
    #[error("is not UTF-8; save it with that encoding")]
    Encoding,
    #[error("cannot be read: {0}")]
    Read(std::io::Error),
    #[error("has format {0}, which is newer than this muster; upgrade muster")]
    Newer(u32),
    #[error("is damaged at line {0}, or is not a secrets file; restore it from your copy")]
    Damaged(usize),
}

fn password() -> Secret {
    let mut bytes = [0; 32];
    pki::fill_random(&mut bytes);
    // Hexadecimal can be mistaken neither for RKE2's "K10" form nor for a bootstrap token.
    Secret::new(hex::encode(bytes))
}

fn identity_pem(coordinator: &KeyAndCertificate, ca: &KeyAndCertificate) -> Secret {
    let key = coordinator.key.expose();
    Secret::new([key, &coordinator.certificate, &ca.certificate].concat())
}

impl Secrets {
    pub fn generate() -> Result<Self, PkiError> {
        let (ca, coordinator) = pki::generate()?;
        let join = JoinSecrets {
            server_token: password(),
            agent_token: password(),
        };
        Ok(Self {
            version: FIRST_VERSION,
            ca,
            coordinator,
            token_key: password(),
            join,
            rotation: None,
            former: Former::default(),
        })
    }

    pub fn read(path: &Path) -> Result<Self, SecretsError> {
        match crate::text_file::read(path) {
            Ok(text) => Self::parse(&text),
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {
                Err(SecretsError::Missing)
            }
            Err(cause) if cause.kind() == std::io::ErrorKind::InvalidData => {
                Err(SecretsError::Encoding)
            }
            Err(cause) => Err(SecretsError::Read(cause)),
        }
    }

    pub fn parse(text: &str) -> Result<Self, SecretsError> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let text = muster_proto::text::trimmed(text);
        let damaged = |error: serde_json::Error| SecretsError::Damaged(error.line());
        match serde_json::from_str(text).map_err(damaged)? {
            Header { version } if version > ROTATED_VERSION => Err(SecretsError::Newer(version)),
            _ => serde_json::from_str(text).map_err(damaged),
        }
    }

    pub fn to_text(&self) -> serde_json::Result<Secret> {
        serde_json::to_string_pretty(self).map(|json| Secret::new(json + "\n"))
    }

    /// Tells two files apart, however they were saved.
    pub(crate) fn digest(&self) -> serde_json::Result<Digest> {
        Ok(Digest::of(self.to_text()?.expose()))
    }

    /// The same for the active keys alone. A copy of the file from another stage of a rotation
    /// has one of the coordinator's [`Self::accepted_digests`].
    pub(crate) fn active_digest(&self) -> serde_json::Result<Digest> {
        self.with_only(self.active()).digest()
    }

    pub(crate) fn accepted_digests(&self) -> serde_json::Result<Vec<Digest>> {
        let sets = std::iter::once(self.active()).chain(self.other().cloned());
        sets.map(|keys| self.with_only(keys).digest()).collect()
    }

    /// A file that has these keys, and has never been rotated.
    fn with_only(&self, keys: KeySet) -> Self {
        Self {
            version: FIRST_VERSION,
            ca: keys.ca,
            coordinator: keys.coordinator,
            token_key: keys.token_key,
            join: self.join.clone(),
            rotation: None,
            former: Former::default(),
        }
    }

    /// Text by which each secret is known in any file that holds it. For a key that is its first
    /// line, which stays the same however the key is indented or escaped.
    pub(crate) fn traces(&self) -> Vec<Secret> {
        let keys = self.private_keys();
        let lines = keys.filter_map(|key| key.expose().lines().nth(1));
        let traces = lines.chain(self.passwords().map(Secret::expose));
        traces
            .filter(|trace| !trace.is_empty())
            .map(Secret::new)
            .collect()
    }

    /// Everything in the file that is secret.
    pub(crate) fn private_parts(&self) -> impl Iterator<Item = &Secret> {
        self.private_keys().chain(self.passwords())
    }

    fn private_keys(&self) -> impl Iterator<Item = &Secret> {
        let other = self.other().into_iter();
        let other = other.flat_map(|keys| [&keys.ca.key, &keys.coordinator.key]);
        [&self.ca.key, &self.coordinator.key]
            .into_iter()
            .chain(other)
    }

    fn passwords(&self) -> impl Iterator<Item = &Secret> {
        self.all_token_keys()
            .chain([&self.join.server_token, &self.join.agent_token])
    }

    /// The keys whose pool tokens are valid.
    pub fn accepted_token_keys(&self) -> impl Iterator<Item = &Secret> {
        std::iter::once(&self.token_key).chain(self.other().map(|keys| &keys.token_key))
    }

    /// Each key that a backup or a snapshot of this cluster may have been sealed with.
    pub(crate) fn all_token_keys(&self) -> impl Iterator<Item = &Secret> {
        self.accepted_token_keys().chain(self.former.token_keys())
    }

    pub fn authority(&self) -> Result<Authority, PkiError> {
        Authority::new(&self.ca)
    }

    /// The active CA, and after it the other one of a rotation.
    pub(crate) fn authorities(&self) -> Result<Vec<Authority>, PkiError> {
        let other = self.other().map(|keys| &keys.ca);
        let cas = std::iter::once(&self.ca).chain(other.filter(|ca| **ca != self.ca));
        cas.map(Authority::new).collect()
    }

    /// What `--serve` carries: the coordinator's key, its certificate, and the CA's certificate.
    pub fn server_identity_pem(&self) -> Secret {
        identity_pem(&self.coordinator, &self.ca)
    }

    pub fn server_identity(&self) -> Result<ServerIdentity, PkiError> {
        ServerIdentity::parse(&self.server_identity_pem())
    }

    pub(crate) fn identities(&self) -> Result<Identities, PkiError> {
        let parse =
            |keys: &KeySet| ServerIdentity::parse(&identity_pem(&keys.coordinator, &keys.ca));
        let other = self
            .other()
            .filter(|keys| keys.coordinator != self.coordinator);
        Identities::new(
            self.server_identity()?,
            other.map(parse).transpose()?,
            self.old_ca()?,
            self.bundle()?.former_certificates,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_went_through_windows_is_the_same_and_a_damaged_one_is_not_quoted() {
        let secrets = Secrets::generate().unwrap();
        let text = secrets.to_text().unwrap().expose().to_owned();
        assert_eq!(
            Secrets::parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap(),
            secrets
        );

        let key = secrets.token_key.expose();
        let error =
            Secrets::parse(&text.replace("\"version\": 1", &format!("\"version\": \"{key}\"")))
                .unwrap_err();
        assert!(matches!(error, SecretsError::Damaged(2)), "{error}");
        assert!(matches!(
            Secrets::parse(&text.replace("\"version\": 1", "\"version\": 3")),
            Err(SecretsError::Newer(3))
        ));
        assert!(!format!("{secrets:?}").contains(key));
    }
}

//! `muster.secrets`: the CA, the token key and the cluster's join secrets. It never goes into user-data.

use std::path::Path;

use muster_core::model::JoinSecrets;
use muster_proto::{Digest, Secret, secret};
use serde::{Deserialize, Serialize};

use crate::pki::{self, Authority, KeyAndCertificate, PkiError, ServerIdentity};

const VERSION: u32 = 1;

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

impl Secrets {
    pub fn generate() -> Result<Self, PkiError> {
        let password = || {
            let mut bytes = [0; 32];
            pki::fill_random(&mut bytes);
            // Hexadecimal can be mistaken neither for RKE2's "K10" form nor for a bootstrap token.
            Secret::new(hex::encode(bytes))
        };
        let (ca, coordinator) = pki::generate()?;
        let join = JoinSecrets {
            server_token: password(),
            agent_token: password(),
        };
        Ok(Self {
            version: VERSION,
            ca,
            coordinator,
            token_key: password(),
            join,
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
            Header { version } if version > VERSION => Err(SecretsError::Newer(version)),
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

    /// Text by which each secret is known in any file that holds it. For a key that is its first
    /// line, which stays the same however the key is indented or escaped.
    pub(crate) fn traces(&self) -> Vec<Secret> {
        let keys = [&self.ca.key, &self.coordinator.key];
        let lines = keys
            .into_iter()
            .filter_map(|key| key.expose().lines().nth(1));
        let passwords = [
            &self.token_key,
            &self.join.server_token,
            &self.join.agent_token,
        ];
        let traces = lines.chain(passwords.map(Secret::expose));
        traces
            .filter(|trace| !trace.is_empty())
            .map(Secret::new)
            .collect()
    }

    /// Everything in the file that is secret.
    pub(crate) fn private_parts(&self) -> impl Iterator<Item = &Secret> {
        [
            &self.ca.key,
            &self.coordinator.key,
            &self.token_key,
            &self.join.server_token,
            &self.join.agent_token,
        ]
        .into_iter()
    }

    pub fn authority(&self) -> Result<Authority, PkiError> {
        Authority::new(&self.ca)
    }

    /// What `--serve` carries: the coordinator's key, its certificate, and the CA's certificate.
    pub fn server_identity_pem(&self) -> Secret {
        Secret::new(
            [
                self.coordinator.key.expose(),
                &self.coordinator.certificate,
                &self.ca.certificate,
            ]
            .concat(),
        )
    }

    pub fn server_identity(&self) -> Result<ServerIdentity, PkiError> {
        ServerIdentity::parse(&self.server_identity_pem())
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
            Secrets::parse(&text.replace("\"version\": 1", "\"version\": 2")),
            Err(SecretsError::Newer(2))
        ));
        assert!(!format!("{secrets:?}").contains(key));
    }
}

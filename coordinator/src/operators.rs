//! The teammates who may call the coordinator, and what each may do.

use std::collections::BTreeMap;

use muster_core::model::Time;
use muster_proto::{Digest, OperatorName};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// Sees status, logs and events; sees no secret and changes nothing
    Viewer,
    /// May do all that needs no secrets file; tokens, user-data and rotations need that
    Admin,
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Viewer => "viewer",
            Self::Admin => "admin",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Teammate {
    /// A certificate counts only with this key, so a name that is used again revives no old one.
    pub key: Digest,
    pub role: Role,
    pub added_by: String,
    pub added: Time,
    /// The CA of the key's certificate. Without one, it is the cluster's first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<Digest>,
    /// The credential that this one has replaced during a rotation. It works as long as its CA does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaced: Option<ReplacedCredential>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplacedCredential {
    pub key: Digest,
    pub ca: Digest,
}

impl Teammate {
    pub(crate) fn has_key(&self, key: Digest) -> bool {
        self.key == key || self.replaced.is_some_and(|it| it.key == key)
    }

    pub(crate) fn has_credential_of(&self, ca: Digest, first_ca: Digest) -> bool {
        self.ca.unwrap_or(first_ca) == ca || self.replaced.is_some_and(|it| it.ca == ca)
    }
}

/// A list of who may, not of who may not: a new store lets nobody in who was revoked under the old.
pub type Operators = BTreeMap<OperatorName, Teammate>;

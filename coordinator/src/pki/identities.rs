//! The coordinator's TLS identities: one, or two while its key or its CA is being rotated.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_proto::{Digest, Secret};
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;

use super::{PkiError, ServerIdentity, has_signed};
use crate::sealing::SealingKey;

/// An identity, ready for use.
pub struct Served {
    pub pem: Secret,
    /// The SHA-256 of the coordinator's certificate.
    pub fingerprint: Digest,
    /// The same of its CA's.
    pub ca: Digest,
    ca_certificate: CertificateDer<'static>,
    /// It accepts the clients of both identities' CAs.
    pub tls: Arc<ServerConfig>,
    pub database_key: SealingKey,
}

pub struct Identities {
    pub active: Served,
    pub other: Option<Served>,
    /// The CA from before the rotation, which is what an agent of the first release most likely
    /// expects.
    pub old_ca: Digest,
    /// The fingerprints of the identities that these have replaced.
    pub former: BTreeSet<Digest>,
}

impl Identities {
    pub fn only(identity: ServerIdentity) -> Result<Self, PkiError> {
        let ca = identity.ca();
        Self::new(identity, None, ca, BTreeSet::new())
    }

    pub fn new(
        active: ServerIdentity,
        other: Option<ServerIdentity>,
        old_ca: Digest,
        former: BTreeSet<Digest>,
    ) -> Result<Self, PkiError> {
        let mut cas = vec![active.ca.clone()];
        cas.extend(other.iter().map(|other| other.ca.clone()));
        cas.dedup();
        let serve = |identity: ServerIdentity| {
            Ok::<_, PkiError>(Served {
                fingerprint: identity.fingerprint(),
                ca: identity.ca(),
                tls: identity.tls_config_accepting(&cas)?,
                database_key: identity.database_key()?,
                ca_certificate: identity.ca,
                pem: identity.pem,
            })
        };
        Ok(Self {
            active: serve(active)?,
            other: other.map(serve).transpose()?,
            old_ca,
            former,
        })
    }

    /// The active one comes first.
    pub fn iter(&self) -> impl Iterator<Item = &Served> {
        std::iter::once(&self.active).chain(&self.other)
    }

    pub fn under(&self, ca: Digest) -> Option<&Served> {
        self.iter().find(|identity| identity.ca == ca)
    }

    /// The CA that is not this one, if there are two.
    pub fn other_ca_than(&self, ca: Digest) -> Option<Digest> {
        self.iter().map(|it| it.ca).find(|other| *other != ca)
    }

    /// The CA of a client's certificate, which a handshake with one of these has verified.
    pub fn issuer_of(&self, certificate: &[u8]) -> Digest {
        match &self.other {
            Some(other) if has_signed(&other.ca_certificate, certificate) => other.ca,
            _ => self.active.ca,
        }
    }

    /// Whether a rotation has ever brought the cluster a second identity.
    pub fn are_rotated(&self) -> bool {
        self.other.is_some() || !self.former.is_empty()
    }

    /// Whether this identity is one of these, or has been replaced by them.
    pub fn knows(&self, identity: &Served) -> bool {
        self.former.contains(&identity.fingerprint)
            || self.iter().any(|it| it.fingerprint == identity.fingerprint)
    }
}

//! The secrets, ready for use.

use std::sync::Arc;

use muster_core::planner::Issuer;
use muster_proto::Digest;
use muster_proto::trust::Bundle;

use crate::pki::{Authority, Identities, Peer, PkiError};
use crate::secrets::Secrets;

pub struct Keys {
    pub secrets: Secrets,
    /// The CA that signs.
    pub authority: Authority,
    /// That one, and the other CA of a rotation.
    accepted: Vec<Authority>,
    pub identities: Arc<Identities>,
    pub bundle: Bundle,
    /// [`Secrets`] describes these three.
    pub first_ca: Digest,
    pub old_ca: Digest,
    pub new_ca: Digest,
}

impl Keys {
    pub fn new(secrets: Secrets) -> Result<Self, PkiError> {
        Ok(Self {
            authority: secrets.authority()?,
            accepted: secrets.authorities()?,
            identities: secrets.identities()?.into(),
            bundle: secrets.bundle()?,
            first_ca: secrets.first_ca()?,
            old_ca: secrets.old_ca()?,
            new_ca: secrets.new_ca()?,
            secrets,
        })
    }

    /// Whom an accepted CA once issued the certificate to, whether or not it has expired.
    pub fn recognise(&self, certificate: &[u8]) -> Option<(Peer, Issuer)> {
        self.accepted.iter().find_map(|authority| {
            let issuer = if authority.fingerprint() == self.new_ca {
                Issuer::Trusted
            } else {
                Issuer::Outgoing
            };
            Some((authority.recognise(certificate)?, issuer))
        })
    }
}

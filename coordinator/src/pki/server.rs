//! The coordinator's side of TLS.

use std::sync::Arc;

use muster_proto::{Digest, Secret, tls};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};

use super::PkiError;
use crate::sealing::SealingKey;

/// Enough to serve TLS and check clients, and not enough to sign anything.
pub struct ServerIdentity {
    pub(super) pem: Secret,
    key: PrivateKeyDer<'static>,
    certificate: CertificateDer<'static>,
    pub(super) ca: CertificateDer<'static>,
}

impl ServerIdentity {
    pub fn parse(pem: &Secret) -> Result<Self, PkiError> {
        let bytes = pem.expose().as_bytes();
        let mut certificates = CertificateDer::pem_slice_iter(bytes).flatten();
        match (
            PrivateKeyDer::from_pem_slice(bytes),
            certificates.next(),
            certificates.next(),
        ) {
            (Ok(key), Some(certificate), Some(ca)) => Ok(Self {
                pem: pem.clone(),
                key,
                certificate,
                ca,
            }),
            _ => Err(PkiError::Malformed(
                "it must hold a key and two certificates, as `muster user-data --serve` writes them",
            )),
        }
    }

    pub fn ca(&self) -> Digest {
        Digest::of(&self.ca)
    }

    /// The SHA-256 of its own certificate.
    pub(super) fn fingerprint(&self) -> Digest {
        Digest::of(&self.certificate)
    }

    /// Every coordinator of the cluster can make it, and the database cannot.
    pub(super) fn database_key(&self) -> Result<SealingKey, PkiError> {
        SealingKey::derive("muster database", self.key.secret_der()).ok_or(PkiError::Malformed(
            "no key can be derived from the coordinator's",
        ))
    }

    pub fn tls_config(self) -> Result<Arc<ServerConfig>, PkiError> {
        self.tls_config_accepting(std::slice::from_ref(&self.ca))
    }

    /// A client certificate is optional here, since enrolment has none; every other call demands one.
    pub(super) fn tls_config_accepting(
        &self,
        cas: &[CertificateDer<'static>],
    ) -> Result<Arc<ServerConfig>, PkiError> {
        let mut roots = RootCertStore::empty();
        for ca in cas {
            roots.add(ca.clone())?;
        }
        let chain = vec![self.certificate.clone(), self.ca.clone()];
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), tls::provider())
            .allow_unauthenticated()
            .build()
            .map_err(|_| PkiError::Malformed("the CA's certificate cannot verify clients"))?;
        // The CA goes along, because agents know it only by its fingerprint.
        let mut config = ServerConfig::builder_with_provider(tls::provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(clients)
            .with_single_cert(chain, self.key.clone_key())?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        // Connections last for days, so resumption would only cost memory.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config.into())
    }
}

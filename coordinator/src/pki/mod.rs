//! muster's own CA. Every key is Ed25519: small enough for user-data, and cheap for a fleet's handshakes.

pub(crate) mod kubernetes;
mod peer;
mod server;

use std::time::{Duration, SystemTime};

use muster_proto::identity::COORDINATOR_NAME;
use muster_proto::tls::ClientCredential;
use muster_proto::{Digest, Identity, Secret, secret};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SanType, SerialNumber,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};

pub use crate::random::fill_random;
pub use peer::{Peer, PublicKey};
pub use server::ServerIdentity;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// For clocks that are slow, or set to the wrong time zone.
const BACKDATING: Duration = DAY;
/// User-data must work for as long as the cluster lives.
const CA_LIFETIME: Duration = DAY.saturating_mul(50 * 365);
pub const NODE_CERTIFICATE_LIFETIME: Duration = DAY.saturating_mul(7);
/// A teammate's certificate counts only while the store lists its key, so it need not expire.
pub const OPERATOR_CERTIFICATE_LIFETIME: Duration = CA_LIFETIME;

#[derive(Debug, thiserror::Error)]
pub enum PkiError {
    #[error("cannot make or use a key or certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error("{0}")]
    Malformed(&'static str),
}

/// Both in PEM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyAndCertificate {
    pub certificate: String,
    #[serde(with = "secret::exposed")]
    pub key: Secret,
}

pub(crate) fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ED25519)
}

fn params(common_name: &str, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    let now = SystemTime::now();
    params.not_before = (now - BACKDATING).into();
    params.not_after = (now + lifetime).into();
    let mut serial = [0; 12];
    fill_random(&mut serial);
    params.serial_number = Some(SerialNumber::from_slice(&serial));
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params
}

/// A new CA, and the coordinator's identity under it.
pub fn generate() -> Result<(KeyAndCertificate, KeyAndCertificate), PkiError> {
    let pair = |certificate: rcgen::Certificate, key: &KeyPair| KeyAndCertificate {
        certificate: certificate.pem(),
        key: Secret::new(key.serialize_pem()),
    };
    let ca_key = new_key()?;
    let server_key = new_key()?;
    let mut ca = params("muster CA", CA_LIFETIME);
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let mut server = params("muster coordinator", CA_LIFETIME);
    server.subject_alt_names = vec![SanType::DnsName(COORDINATOR_NAME.try_into()?)];
    server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let server = server.signed_by(&server_key, &Issuer::from_params(&ca, &ca_key))?;
    Ok((
        pair(ca.self_signed(&ca_key)?, &ca_key),
        pair(server, &server_key),
    ))
}

pub struct Authority {
    certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    pub(crate) fn new(ca: &KeyAndCertificate) -> Result<Self, PkiError> {
        let certificate = CertificateDer::from_pem_slice(ca.certificate.as_bytes())
            .map_err(|_| PkiError::Malformed("the CA's certificate is not PEM"))?;
        Ok(Self {
            issuer: Issuer::from_ca_cert_der(&certificate, KeyPair::from_pem(ca.key.expose())?)?,
            certificate,
        })
    }

    pub fn certificate(&self) -> &CertificateDer<'static> {
        &self.certificate
    }

    pub fn fingerprint(&self) -> Digest {
        Digest::of(&self.certificate)
    }

    /// A client certificate. Nothing in it comes from a request but the key.
    pub fn issue(
        &self,
        key: &impl PublicKeyData,
        identity: &Identity,
        lifetime: Duration,
    ) -> Result<CertificateDer<'static>, PkiError> {
        let mut params = params("muster client", lifetime);
        params.subject_alt_names = vec![SanType::URI(identity.to_string().try_into()?)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Ok(params.signed_by(key, &self.issuer)?.der().clone())
    }

    /// A new key with a certificate, both of which live in memory only.
    pub fn credential(&self, identity: &Identity) -> Result<ClientCredential, PkiError> {
        let key = new_key()?;
        Ok(ClientCredential {
            certificate: self.issue(&key, identity, DAY)?,
            key: PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
        })
    }

    /// Whom this CA once issued `certificate` to, whether or not it has expired.
    pub fn recognise(&self, certificate: &[u8]) -> Option<Peer> {
        let (_, ca) = x509_parser::parse_x509_certificate(&self.certificate).ok()?;
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
        parsed.verify_signature(Some(ca.public_key())).ok()?;
        Peer::from_certificate(certificate)
    }
}

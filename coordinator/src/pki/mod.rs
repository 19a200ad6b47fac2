//! muster's own CA. Every key is Ed25519: small enough for user-data, and cheap for a fleet's handshakes.

mod identities;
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
pub(crate) use identities::{Identities, Served};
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

impl KeyAndCertificate {
    fn new(certificate: &rcgen::Certificate, key: &KeyPair) -> Self {
        Self {
            certificate: certificate.pem(),
            key: Secret::new(key.serialize_pem()),
        }
    }

    /// The SHA-256 of the certificate's DER.
    pub(crate) fn fingerprint(&self) -> Result<Digest, PkiError> {
        self.certificate_der().map(Digest::of)
    }

    fn certificate_der(&self) -> Result<CertificateDer<'static>, PkiError> {
        CertificateDer::from_pem_slice(self.certificate.as_bytes())
            .map_err(|_| PkiError::Malformed("a certificate in the secrets file is not PEM"))
    }
}

/// A new CA, and the coordinator's identity under it.
pub fn generate() -> Result<(KeyAndCertificate, KeyAndCertificate), PkiError> {
    let key = new_key()?;
    // A cluster has two CAs during a rotation, and tools tell them apart by name.
    let name = format!("muster CA {}", Digest::of(key.public_key_raw()).short());
    let mut params = params(&name, CA_LIFETIME);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = KeyAndCertificate::new(&params.self_signed(&key)?, &key);
    let coordinator = Authority::new(&ca)?.new_coordinator()?;
    Ok((ca, coordinator))
}

pub struct Authority {
    certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    pub(crate) fn new(ca: &KeyAndCertificate) -> Result<Self, PkiError> {
        let certificate = ca.certificate_der()?;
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

    /// A new key for the coordinator, with its certificate.
    pub(crate) fn new_coordinator(&self) -> Result<KeyAndCertificate, PkiError> {
        let key = new_key()?;
        let mut params = params("muster coordinator", CA_LIFETIME);
        params.subject_alt_names = vec![SanType::DnsName(COORDINATOR_NAME.try_into()?)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = params.signed_by(&key, &self.issuer)?;
        Ok(KeyAndCertificate::new(&certificate, &key))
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
        if !has_signed(&self.certificate, certificate) {
            return None;
        }
        Peer::from_certificate(certificate)
    }
}

/// Both are certificates in DER.
fn has_signed(ca: &[u8], certificate: &[u8]) -> bool {
    let parsed = x509_parser::parse_x509_certificate;
    match (parsed(ca), parsed(certificate)) {
        (Ok((_, ca)), Ok((_, certificate))) => {
            certificate.verify_signature(Some(ca.public_key())).is_ok()
        }
        _ => false,
    }
}

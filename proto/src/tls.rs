//! TLS settings for reaching the coordinator, which is known only by its CA's fingerprint.

use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use crate::Digest;
use crate::trust::Bundle;

/// A coordinator that is not the active one chooses this in place of HTTP/2, says why in one line,
/// and closes. So a client with several addresses finds the right one without a call.
pub const STANDBY_PROTOCOL: &[u8] = b"muster-standby";

/// A client offers this, with a fingerprint after it, for each CA that it accepts. No server ever
/// chooses it. It tells a coordinator that has two CAs which certificate to show.
const CA_PROTOCOL: &str = "muster-ca-";

/// The CA that one of a client's protocols names.
pub fn ca_of_protocol(protocol: &[u8]) -> Option<Digest> {
    let fingerprint = str::from_utf8(protocol).ok()?.strip_prefix(CA_PROTOCOL)?;
    fingerprint.parse().ok()
}

/// The key exchanges are named here because the library's first choice, P-384, costs several
/// times as much per handshake.
pub fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "deprecated for lacking post-quantum groups; it keeps the static agent small"
    )]
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let kx_groups = vec![ring::kx_group::X25519, ring::kx_group::SECP256R1];
        Arc::new(CryptoProvider {
            kx_groups,
            ..ring::default_provider()
        })
    });
    Arc::clone(&PROVIDER)
}

/// A client's certificate and key.
pub struct ClientCredential {
    pub certificate: CertificateDer<'static>,
    pub key: PrivateKeyDer<'static>,
}

pub fn client_config(
    ca: Digest,
    credential: Option<ClientCredential>,
) -> Result<Arc<ClientConfig>, Error> {
    client_config_for(&Bundle::of_ca(ca), credential)
}

pub fn client_config_for(
    trust: &Bundle,
    credential: Option<ClientCredential>,
) -> Result<Arc<ClientConfig>, Error> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Trust::Bundle(trust.clone())));
    let mut config = match credential {
        Some(ClientCredential { certificate, key }) => {
            builder.with_client_auth_cert(vec![certificate], key)?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec(), STANDBY_PROTOCOL.to_vec()];
    for ca in &trust.cas {
        let protocol = format!("{CA_PROTOCOL}{ca}");
        config.alpn_protocols.push(protocol.into_bytes());
    }
    Ok(Arc::new(config))
}

/// Whom a client accepts as the server.
#[derive(Debug)]
pub enum Trust {
    /// The server sends its CA along, and that CA must have this fingerprint.
    PinnedCa(Digest),
    /// The same for any of the bundle's CAs, unless the certificate is a former one.
    Bundle(Bundle),
    /// One of these CAs must have signed its certificate, which may be for any name.
    SignedBy(RootCertStore),
    /// The server is not verified, so whoever is on the path can pose as it.
    Anyone,
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verify_signed_by = |roots: &RootCertStore, chain: &[CertificateDer<'_>]| {
            let algorithms = provider().signature_verification_algorithms.all;
            let certificate = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&certificate, roots, chain, now, algorithms)
        };
        let verify_pinned = |trust: &Bundle| {
            let ca = chain
                .iter()
                .find(|ca| trust.cas.contains(&Digest::of(ca)))
                .ok_or(CertificateError::UnknownIssuer)?;
            if trust.former_certificates.contains(&Digest::of(certificate)) {
                return Err(CertificateError::Revoked.into());
            }
            let mut roots = RootCertStore::empty();
            roots.add(ca.clone())?;
            verify_signed_by(&roots, &[])?;
            verify_server_name(&ParsedCertificate::try_from(certificate)?, name)
        };
        match self {
            Self::PinnedCa(ca) => verify_pinned(&Bundle::of_ca(*ca))?,
            Self::Bundle(trust) => verify_pinned(trust)?,
            Self::SignedBy(roots) => verify_signed_by(roots, chain)?,
            Self::Anyone => {}
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(
            message,
            certificate,
            signature,
            &provider().signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &provider().signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider()
            .signature_verification_algorithms
            .supported_schemes()
    }
}

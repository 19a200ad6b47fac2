//! The certificates of Kubernetes and etcd on a node, and what is stored of their renewal.

use muster_proto::NodeName;
use serde::{Deserialize, Serialize};

use super::{Credential, Reason, Time};

/// Tells who renews a certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CertificateKind {
    /// A certificate authority. muster cannot renew one.
    Ca,
    /// A renewal replaces it.
    Leaf,
    /// Its kubelet renews it, and needs help only once it has expired.
    SelfRenewing,
}

impl CertificateKind {
    pub const ALL: [Self; 3] = [Self::Ca, Self::Leaf, Self::SelfRenewing];

    /// Scripts and alerts rely on these words.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ca => "ca",
            Self::Leaf => "leaf",
            Self::SelfRenewing => "self-renewing",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Certificate {
    /// The file that holds it.
    pub name: &'static str,
    pub kind: CertificateKind,
    /// Issuers set this back, by anything from five minutes to the age of their CA.
    pub begins: Time,
    pub ends: Time,
}

/// What a member has on its disk.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct NodeCertificates {
    pub list: Vec<Certificate>,
    /// A renewal has begun and not ended, so programs may still run with older certificates.
    pub has_unfinished_renewal: bool,
}

impl NodeCertificates {
    pub fn first_to_end(&self, kind: CertificateKind) -> Option<Certificate> {
        let of_kind = self.list.iter().filter(|it| it.kind == kind);
        of_kind.min_by_key(|it| it.ends).copied()
    }

    /// A certificate that has expired. A CA comes before any other, since no renewal mends it.
    pub fn expired(&self, now: Time) -> Option<Certificate> {
        CertificateKind::ALL
            .into_iter()
            .filter_map(|kind| self.first_to_end(kind))
            .find(|it| it.ends <= now)
    }
}

/// The job that renews one node's certificates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Renewal {
    pub method: RenewalMethod,
    /// When the first of the node's leaf certificates ended before this job.
    pub replaces: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RenewalMethod {
    /// The node's certificates are all still valid.
    InTime,
    /// One has expired, so the node's kubelet may not be running.
    AfterExpiry,
    /// The node can sign nothing, so its kubelet asks the API for a certificate with this token.
    Bootstrap(Credential),
}

/// A node's part in renewals, as the store has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct RenewalRecord {
    /// An operator has asked for a renewal, which has not ended yet.
    pub requested: bool,
    pub last: Option<PastRenewal>,
}

impl RenewalRecord {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct PastRenewal {
    /// When it ended.
    pub at: Time,
    /// See [`Renewal::replaces`].
    pub replaced: Option<Time>,
    /// Why it was given up, if it was.
    pub failure: Option<String>,
}

/// What an operator is told of a node's certificates.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CertificateTrouble {
    #[error(
        "its certificate {} ends at {}; run `muster certs renew`, or set `certificates.renew: automatic`",
        .0.name, .0.ends.in_utc()
    )]
    Ends(Certificate),
    #[error("its certificate {} expired at {}; run `muster certs renew`", .0.name, .0.ends.in_utc())]
    Expired(Certificate),
    #[error(
        "the CA {} ends at {}, and muster cannot renew a CA; move to a new cluster before then",
        .0.name, .0.ends.in_utc()
    )]
    CaEnds(Certificate),
    #[error(
        "the CA {} expired at {}, so no renewal can help; if that date is still to come, set the coordinator's clock",
        .0.name, .0.ends.in_utc()
    )]
    CaExpired(Certificate),
    #[error(
        "its kubelet has not renewed its own certificate, which ends at {}; look at the kubelet's log and at `kubectl get csr`",
        .0.ends.in_utc()
    )]
    KubeletIsLate(Certificate),
    #[error(
        "after a renewal its certificate {} still ends at {}, so muster does not try again by itself; \
         check the clocks, and that the node has its CA's key",
        .0.name, .0.ends.in_utc()
    )]
    NotExtended(Certificate),
    #[error(
        "the renewal of its certificates was given up: {detail}; mend the cause, then run `muster certs renew {node}`"
    )]
    GivenUp { node: NodeName, detail: String },
    #[error("the renewal of its certificates is about to begin")]
    Queued,
    #[error("the renewal of its certificates waits for its turn, after {0}")]
    After(NodeName),
    #[error("the renewal of its certificates waits: {}", .0.summary())]
    Waits(Box<Reason>),
}

impl CertificateTrouble {
    pub(super) fn command(&self) -> Option<String> {
        match self {
            Self::Ends(_) | Self::Expired(_) => Some("muster certs renew".to_owned()),
            Self::GivenUp { node, .. } => Some(format!(
                "muster certs renew {node}  # once the cause is mended"
            )),
            Self::CaEnds(_)
            | Self::CaExpired(_)
            | Self::KubeletIsLate(_)
            | Self::NotExtended(_)
            | Self::Queued
            | Self::After(_)
            | Self::Waits(_) => None,
        }
    }
}

impl From<CertificateTrouble> for Reason {
    fn from(trouble: CertificateTrouble) -> Self {
        Self::Certificates(trouble)
    }
}

//! Whom a client accepts as the coordinator, before, during and after a rotation of keys.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Digest, v1};

/// [`v1::TrustBundle`] describes the fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Bundle {
    pub cas: BTreeSet<Digest>,
    pub former_cas: BTreeSet<Digest>,
    pub former_certificates: BTreeSet<Digest>,
}

impl Bundle {
    /// All that a pool token or a teammate's credential says.
    pub fn of_ca(ca: Digest) -> Self {
        Self {
            cas: [ca].into(),
            former_cas: BTreeSet::new(),
            former_certificates: BTreeSet::new(),
        }
    }

    /// What a node goes by, if its token names `ca`. An old startup script writes the old token
    /// again at each boot, and that must not undo a rotation. A token with an unknown CA wins,
    /// since that is how a node that has missed a rotation gets back in.
    pub fn choose(stored: Option<&Self>, ca: Digest) -> Self {
        match stored {
            Some(stored) if stored.knows(ca) => stored.clone(),
            _ => Self::of_ca(ca),
        }
    }

    /// Whether the CA is this cluster's, or has been.
    pub fn knows(&self, ca: Digest) -> bool {
        self.cas.contains(&ca) || self.former_cas.contains(&ca)
    }

    /// What a node stores when the coordinator sends a bundle. It forgets no CA, since the
    /// coordinator's secrets file may be older than the node's token.
    pub fn followed_by(&self, mut sent: Self) -> Self {
        let known = self.cas.union(&self.former_cas);
        let dropped = known.filter(|ca| !sent.cas.contains(ca));
        sent.former_cas.extend(dropped);
        sent
    }

    pub fn digest(&self) -> Digest {
        Digest::of(prost::Message::encode_to_vec(&self.to_message()))
    }

    pub fn to_message(&self) -> v1::TrustBundle {
        let texts = |digests: &BTreeSet<Digest>| digests.iter().map(Digest::to_string).collect();
        v1::TrustBundle {
            cas: texts(&self.cas),
            former_cas: texts(&self.former_cas),
            former_certificates: texts(&self.former_certificates),
        }
    }

    /// Returns `None` if an entry is no digest, or if no coordinator could be accepted.
    pub fn from_message(message: &v1::TrustBundle) -> Option<Self> {
        let digests = |texts: &[String]| -> Option<BTreeSet<Digest>> {
            texts.iter().map(|text| text.parse().ok()).collect()
        };
        let bundle = Self {
            cas: digests(&message.cas)?,
            former_cas: digests(&message.former_cas)?,
            former_certificates: digests(&message.former_certificates)?,
        };
        (!bundle.cas.is_empty()).then_some(bundle)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_token_changes_nothing_and_an_unknown_one_wins() {
        let [old, new, other] = ["old", "new", "other"].map(Digest::of);
        let stored = Bundle::of_ca(old).followed_by(Bundle::of_ca(new));
        assert_eq!(Bundle::choose(Some(&stored), old).cas, [new].into());
        assert_eq!(Bundle::choose(Some(&stored), new), stored);
        assert_eq!(Bundle::choose(Some(&stored), other), Bundle::of_ca(other));
    }

    #[test]
    fn a_bundle_that_would_lock_the_node_out_is_not_read() {
        let bundle = Bundle::of_ca(Digest::of("ca"));
        let mut message = bundle.to_message();
        assert_eq!(Bundle::from_message(&message), Some(bundle));
        for cas in [Vec::new(), vec!["junk".to_owned()]] {
            message.cas = cas;
            assert_eq!(Bundle::from_message(&message), None);
        }
    }
}

//! What is known of whom a node accepts as its coordinator.

use std::collections::BTreeSet;

use muster_proto::Digest;
use serde::{Deserialize, Serialize};

/// It is empty until the cluster's first rotation of keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct TrustRecord {
    /// The node is known to accept each of these.
    pub cas: BTreeSet<Digest>,
    /// The digest of the last trust bundle that its agent has stored.
    pub bundle: Option<Digest>,
}

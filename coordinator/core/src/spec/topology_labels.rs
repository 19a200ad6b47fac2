//! The labels that say where in the network a Node is.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::LabelKey;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct TopologyLabels {
    /// The key for the InfiniBand switches above a node's leaves. Default: `muster/spine`.
    #[schemars(with = "Option<String>")]
    pub spine: Option<LabelKey>,
    /// The key for the InfiniBand switches that a node is plugged into. Default: `muster/leaf`.
    #[schemars(with = "Option<String>")]
    pub leaf: Option<LabelKey>,
    /// The key for an NVLink domain that spans machines. Default: `muster/nvlink-domain`.
    #[schemars(with = "Option<String>")]
    pub nvlink: Option<LabelKey>,
}

impl TopologyLabels {
    /// The keys for the spine, the leaf and the NVLink domain.
    pub(crate) fn keys(&self) -> [String; 3] {
        [
            (&self.spine, "muster/spine"),
            (&self.leaf, "muster/leaf"),
            (&self.nvlink, "muster/nvlink-domain"),
        ]
        .map(|(own, usual)| own.as_ref().map_or(usual.to_owned(), ToString::to_string))
    }

    pub(super) fn has_distinct_keys(&self) -> bool {
        let [spine, leaf, nvlink] = self.keys();
        spine != leaf && leaf != nvlink && nvlink != spine
    }
}

//! Who sees to it that the certificates of Kubernetes and etcd are renewed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Certificates {
    /// With `automatic`, muster renews them well before they end. With `manual`, it warns from 90 days before.
    pub renew: Renew,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Renew {
    Automatic,
    #[default]
    Manual,
}

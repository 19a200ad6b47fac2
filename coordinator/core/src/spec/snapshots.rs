//! When snapshots of etcd are taken, and where they are kept.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Span, Url};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Snapshots {
    /// The time between two snapshots. Default: 6h.
    #[schemars(with = "String")]
    pub every: Span,
    /// How many snapshots are kept. The oldest go first.
    pub keep: u32,
    /// A bucket that gets a copy of each snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub s3: Option<Bucket>,
}

impl Default for Snapshots {
    fn default() -> Self {
        Self {
            every: Span {
                seconds: 6 * 60 * 60,
            },
            keep: 28,
            s3: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Bucket {
    /// The S3 service, such as `https://s3.eu-west-1.amazonaws.com`.
    #[schemars(with = "String")]
    pub url: Url,
    /// The bucket's name. It must exist.
    pub bucket: String,
    /// The name of a secret: the access key's id.
    pub access_key: String,
    /// The name of a secret: the secret access key.
    pub secret_key: String,
}

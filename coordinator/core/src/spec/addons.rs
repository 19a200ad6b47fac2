//! Add-ons: manifests that go into the cluster in order, each behind its readiness conditions.

use muster_proto::name::is_dns_label;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Problem, Span, Spec};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Addon {
    pub name: String,
    /// The YAML itself.
    pub manifest: Option<String>,
    /// A file beside the spec, or a folder whose manifests are applied in name order.
    pub source: Option<String>,
    #[serde(default)]
    pub template: bool,
    /// What must hold before the next add-on is applied.
    #[serde(default)]
    pub ready: Vec<Condition>,
    /// For each condition.
    #[serde(default)]
    #[schemars(with = "String")]
    pub timeout: Span,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Condition {
    /// Such as deployment/cert-manager.
    pub resource: String,
    pub namespace: Option<String>,
    /// As `kubectl wait --for` takes it, such as condition=Available.
    #[serde(rename = "for")]
    pub awaited: String,
}

pub fn validate(spec: &Spec, problems: &mut Vec<Problem>) {
    for (index, addon) in spec.addons.iter().enumerate() {
        let is_known = |condition: &Condition| {
            condition.awaited == "create"
                || ["condition=", "jsonpath="]
                    .iter()
                    .any(|form| condition.awaited.starts_with(form))
        };
        let fault = if !is_dns_label(&addon.name)
            || spec.addons[..index].iter().any(|earlier| earlier.name == addon.name)
        {
            "each add-on needs a `name` of its own, of lower-case letters, digits and '-'"
        } else if addon.manifest.is_some() == addon.source.is_some() {
            "give either `manifest` or `source`"
        } else if addon.ready.iter().any(|condition| {
            !condition.resource.contains('/') || condition.resource.starts_with('-')
        }) {
            "write a condition's `resource` as KIND/NAME"
        } else if !addon.ready.iter().all(is_known) {
            "write a condition's `for` as condition=NAME, jsonpath={PATH}=VALUE or create"
        } else {
            continue;
        };
        problems.push(Problem::error(&["addons", &index.to_string()], fault));
    }
}

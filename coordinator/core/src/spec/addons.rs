//! Add-ons: manifests and Helm charts that go into the cluster in order, each behind its readiness conditions.

use muster_proto::Digest;
use muster_proto::name::is_dns_label;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::validate_host::is_word;
use super::{Problem, Settings, Span, Spec, Url, is_default};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Addon {
    /// A DNS label that no other add-on has.
    pub name: String,
    /// The YAML itself.
    pub manifest: Option<String>,
    /// A file beside the spec, or a folder whose manifests are applied in name order.
    pub source: Option<String>,
    /// A manifest that a server downloads.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub url: Option<Url>,
    /// The checksum of the manifest at `url`.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub sha256: Option<Digest>,
    /// A Helm chart. Its release has the add-on's name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub chart: Option<Chart>,
    /// Fills in the manifests, or a chart's files of values and the text among its `values`.
    #[serde(default)]
    pub template: bool,
    /// What must hold before the next add-on is applied.
    #[serde(default)]
    pub ready: Vec<Condition>,
    /// The time limit for a chart's installation, and for each condition.
    #[serde(default)]
    #[schemars(with = "String")]
    pub timeout: Span,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Chart {
    /// An https:// or oci:// address.
    pub repository: Option<String>,
    /// The chart's name in the repository. Default: the add-on's name.
    pub name: Option<String>,
    /// An exact version.
    pub version: Option<String>,
    /// A packaged chart or its folder, beside the spec, in place of a `repository`.
    pub source: Option<String>,
    /// The release's namespace, which is made if it is missing. Default: `default`.
    pub namespace: Option<String>,
    /// The chart's values.
    pub values: Settings,
    /// Files of values beside the spec. A later one wins over an earlier one, and `values` over all.
    #[serde(skip_serializing_if = "is_default")]
    pub values_files: Vec<String>,
}

impl Chart {
    fn fault(&self) -> Option<&'static str> {
        let is_address = |text: &String| {
            text.replacen("oci://", "https://", 1)
                .parse::<Url>()
                .is_ok()
        };
        let is_exact = |version: &String| {
            version
                .trim_start_matches('v')
                .starts_with(|c: char| c.is_ascii_digit())
                && version.matches('.').count() >= 2
                && is_word(version, ".-+_")
                && !version.ends_with(".x")
        };
        if self.repository.is_some() == self.source.is_some() {
            Some("give the chart either a `repository` or a `source`")
        } else if !self.repository.iter().all(is_address) {
            Some(
                "write the chart's `repository` as an https://, http:// or oci:// address, without a password",
            )
        } else if self.repository.is_some() && !self.version.as_ref().is_some_and(is_exact) {
            Some("give the chart's exact `version`, such as 1.2.3")
        } else if self.source.is_some() && (self.version.is_some() || self.name.is_some()) {
            Some("a chart from a `source` has its own `name` and `version`; take those out")
        } else if !self.name.iter().all(|name| is_word(name, "._-"))
            || !self.namespace.iter().all(|name| is_dns_label(name))
        {
            Some("the chart's `name` and `namespace` take lower-case letters, digits and '-'")
        } else {
            None
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Condition {
    /// The object to wait for, such as deployment/cert-manager.
    pub resource: String,
    /// The object's namespace, if it has one.
    pub namespace: Option<String>,
    /// As `kubectl wait --for` takes it, such as condition=Available.
    #[serde(rename = "for")]
    pub awaited: String,
}

pub fn validate(spec: &Spec, problems: &mut Vec<Problem>) {
    if !spec.addons.is_empty() && (!spec.has_kubernetes() || spec.kubernetes.join.is_some()) {
        problems.push(Problem::error(
            &["addons"],
            "add-ons need a cluster whose servers are in this spec; take them out",
        ));
    }
    for (index, addon) in spec.addons.iter().enumerate() {
        if let Some(fault) = addon.fault(&spec.addons[..index]) {
            problems.push(Problem::error(&["addons", &index.to_string()], fault));
        }
    }
}

impl Addon {
    /// The first thing that is wrong with this add-on. `earlier` has those before it in the spec.
    fn fault(&self, earlier: &[Self]) -> Option<&'static str> {
        let is_name_taken = earlier.iter().any(|other| other.name == self.name);
        let contents = [
            self.manifest.is_some(),
            self.source.is_some(),
            self.url.is_some(),
            self.chart.is_some(),
        ];
        let fault = if !is_dns_label(&self.name) || is_name_taken {
            "each add-on needs a `name` of its own, of lower-case letters, digits and '-'"
        } else if contents.iter().filter(|is_given| **is_given).count() != 1 {
            "give one of `manifest`, `source`, `url` and `chart`"
        } else if self.url.is_some() != self.sha256.is_some() {
            "`url` and `sha256` go together; `curl -fsSL URL | sha256sum` prints the latter"
        } else if self.url.is_some() && self.template {
            "a download cannot be a template; keep the file beside the spec, as a `source`"
        } else if let Some(fault) = self.chart.as_ref().and_then(Chart::fault) {
            fault
        } else if !self.ready.iter().all(Condition::has_valid_resource) {
            "write a condition's `resource` as KIND/NAME"
        } else if !self.ready.iter().all(Condition::has_known_form) {
            "write a condition's `for` as condition=NAME, jsonpath={PATH}=VALUE or create"
        } else {
            return None;
        };
        Some(fault)
    }
}

impl Condition {
    fn has_valid_resource(&self) -> bool {
        self.resource.contains('/') && !self.resource.starts_with('-')
    }

    fn has_known_form(&self) -> bool {
        self.awaited == "create"
            || self.awaited.starts_with("condition=")
            || self.awaited.starts_with("jsonpath=")
    }
}

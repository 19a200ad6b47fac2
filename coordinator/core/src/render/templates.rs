//! Users' templates: what they can refer to, and how their secrets stay marked.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use muster_proto::v1::{Facts, Text};
use muster_proto::{Host, NodeName, PoolName};
use serde_json::{Value, json};

use super::settings;
use crate::model::{Inputs, Reason};
use crate::spec::{Layer, Spec};

/// The nodes of each pool that templates refer to, once it has its `count` and all have addresses.
pub type Rosters = BTreeMap<PoolName, Vec<(NodeName, IpAddr)>>;

/// What templates can see: the cluster, and one node unless they are an add-on's.
pub struct Scope<'a> {
    pub spec: &'a Spec,
    pub inputs: &'a Inputs,
    pub layers: Vec<Layer<'a>>,
    pub node: Option<Subject<'a>>,
    pub endpoint: Result<Host, Reason>,
    pub rosters: &'a Rosters,
}

pub struct Subject<'a> {
    pub name: &'a NodeName,
    pub pool: &'a PoolName,
    pub facts: &'a Facts,
    pub address: Result<IpAddr, Reason>,
}

/// The dotted names that a template looks up; none if it does not parse.
fn names_in(template: &str) -> BTreeSet<String> {
    let parsed = minijinja::Environment::new()
        .template_from_str(template)
        .map(|parsed| parsed.undeclared_variables(true));
    parsed.unwrap_or_default().into_iter().collect()
}

/// Whether `wanted` is looked up, or something that holds it, such as `pools["a-b"]` does.
fn uses(names: &BTreeSet<String>, wanted: &str) -> bool {
    let within = |inner: &str, outer: &str| {
        inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    names.iter().any(|name| within(name, wanted) || within(wanted, name))
}

/// Also where it changes one beyond recognition.
pub fn uses_secrets(template: &str) -> bool {
    uses(&names_in(template), "secrets")
}

pub fn pools_used<'a>(
    spec: &'a Spec,
    template: &str,
) -> impl Iterator<Item = &'a PoolName> + use<'a> {
    let names = names_in(template);
    spec.pools.keys().filter(move |pool| uses(&names, &format!("pools.{pool}")))
}

impl<'a> Scope<'a> {
    pub fn of_cluster(
        spec: &'a Spec,
        inputs: &'a Inputs,
        endpoint: Result<Host, Reason>,
        rosters: &'a Rosters,
    ) -> Self {
        Self {
            spec,
            inputs,
            layers: spec.layers().take(1).collect(),
            node: None,
            endpoint,
            rosters,
        }
    }

    pub fn for_node(self, node: Subject<'a>) -> Self {
        Self { layers: self.spec.layers_of(node.pool, node.name), node: Some(node), ..self }
    }

    /// Waits for what the template needs, so that nothing is ever written from half the facts.
    /// `what` names the template in reasons.
    pub fn render(&self, what: &str, template: &str) -> Result<Text, Reason> {
        let names = names_in(template);
        if let Some(pool) =
            pools_used(self.spec, template).find(|pool| !self.rosters.contains_key(pool))
        {
            return Err(Reason::PoolIncomplete { what: what.to_owned(), pool: pool.clone() });
        }
        let address = self
            .node
            .as_ref()
            .filter(|_| uses(&names, "node.address"))
            .map(|node| node.address.clone())
            .transpose()?;
        let wants_endpoint = self.spec.has_kubernetes()
            && ["cluster.endpoint", "cluster.external_endpoint"]
                .iter()
                .any(|name| uses(&names, name));
        let endpoint = if wants_endpoint {
            Some(self.endpoint.clone()?)
        } else {
            self.spec.endpoint.internal.clone()
        };

        let secrets: Vec<_> = self.inputs.secrets.values().map(|value| &value.0).collect();
        let rendered =
            super::template(template, &self.values(address, endpoint)).map_err(|error| {
                let line = error.line().and_then(|number| {
                    Some(format!(
                        " in line {number}, `{}`",
                        template.lines().nth(number - 1)?.trim()
                    ))
                });
                let detail = error.detail().map(|detail| format!(" ({detail})"));
                let fault = format!(
                    "{}{}{}",
                    error.kind(),
                    detail.unwrap_or_default(),
                    line.unwrap_or_default()
                );
                Reason::Template {
                    what: what.to_owned(),
                    fault: Text::marking(&fault, &secrets).masked(),
                }
            })?;
        // A secret that merely occurs in a text without secrets, such as "admin", is not one there.
        Ok(Text::marking(&rendered, if uses(&names, "secrets") { &secrets } else { &[] }))
    }

    fn values(&self, address: Option<IpAddr>, endpoint: Option<Host>) -> Value {
        let mut vars = json!({});
        self.layers.iter().for_each(|layer| settings::overlay(&mut vars, &json!(layer.vars)));
        let roster = |nodes: &Vec<(NodeName, IpAddr)>| {
            nodes
                .iter()
                .map(|(name, address)| json!({"name": name, "address": address}))
                .collect::<Vec<_>>()
        };
        let kubernetes = &self.spec.kubernetes;
        let mut cluster = json!({"name": self.spec.name, "pod_cidrs": kubernetes.pod_cidrs, "service_cidrs": kubernetes.service_cidrs});
        // Left undefined, and so an error, where there is none.
        for (key, host) in [
            ("external_endpoint", self.spec.endpoint.external.as_ref().or(endpoint.as_ref())),
            ("endpoint", endpoint.as_ref()),
        ] {
            host.iter().for_each(|host| cluster[key] = json!(host));
        }
        let mut values = json!({
            "vars": vars,
            "secrets": self.inputs.secrets,
            "cluster": cluster,
            "pools": self.rosters.iter().map(|(pool, nodes)| (pool, roster(nodes))).collect::<BTreeMap<_, _>>(),
        });
        if let Some(Subject { name, pool, facts, .. }) = &self.node {
            values["node"] = json!({
                "name": name,
                "pool": pool,
                "roles": self.spec.pools.get(pool).map(|pool| &pool.roles),
                "address": address,
                "hostname": facts.hostname,
                "architecture": facts.architecture,
                "gpus": facts.gpus,
            });
        }
        values
    }
}

//! Users' templates: what they can refer to, and how their secrets stay marked.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use muster_proto::v1::{Facts, Instance, OperatingSystem, Text};
use muster_proto::{Host, NodeName, PoolName, Secret};
use serde_json::{Value, json};

use super::{derived, nesting, settings};
use crate::model::{Inputs, Reason, Revision};
use crate::spec::{Layer, Settings, Spec};

/// The nodes of each pool that templates refer to, once it has its `count` and all have addresses.
pub type Rosters = BTreeMap<PoolName, Vec<(NodeName, IpAddr)>>;

/// What templates can see: the cluster, and one node unless they are an add-on's.
#[derive(Clone)]
pub struct Scope<'a> {
    pub spec: &'a Spec,
    pub inputs: &'a Inputs,
    pub layers: Vec<Layer<'a>>,
    pub node: Option<Subject<'a>>,
    pub endpoint: Result<Host, Reason>,
    pub rosters: &'a Rosters,
    /// Which of muster's own corrections the node has.
    pub revision: Revision,
}

#[derive(Clone)]
pub struct Subject<'a> {
    pub name: &'a NodeName,
    pub pool: &'a PoolName,
    pub facts: &'a Facts,
    pub address: Result<IpAddr, Reason>,
}

/// Left undefined where the machine does not know them, so that `is defined` and `default` work.
const OPTIONAL_FACTS: [&str; 12] = [
    "fqdn",
    "public_address",
    "os",
    "os_version",
    "cloud",
    "instance_id",
    "region",
    "zone",
    "dmi_vendor",
    "dmi_product",
    "dmi_serial",
    "dmi_uuid",
];

/// The `floating` address comes and goes, and is no fact of the machine.
fn optional_facts(facts: &Facts, floating: Option<IpAddr>) -> [String; 12] {
    let is_public = |address: &IpAddr| match address {
        IpAddr::V4(v4) => !v4.is_private() && !matches!(v4.octets(), [100, 64..128, ..]),
        IpAddr::V6(v6) => !v6.is_unique_local(),
    };
    let addresses = facts
        .addresses
        .iter()
        .filter_map(|entry| entry.address.parse().ok());
    let public = addresses
        .filter(|address| is_public(address) && Some(*address) != floating)
        .min_by_key(IpAddr::is_ipv6)
        .map(|address| address.to_string());
    let OperatingSystem {
        id: os, version, ..
    } = facts.os.clone().unwrap_or_default();
    let Instance {
        cloud,
        id,
        region,
        zone,
        dmi_vendor,
        dmi_product,
        dmi_serial,
        dmi_uuid,
    } = facts.instance.clone().unwrap_or_default();
    [
        facts.fqdn.clone(),
        public.unwrap_or_default(),
        os,
        version,
        cloud,
        id,
        region,
        zone,
        dmi_vendor,
        dmi_product,
        dmi_serial,
        dmi_uuid,
    ]
}

/// The dotted names that a template looks up; none if it does not parse.
fn names_in(template: &str) -> BTreeSet<String> {
    let parsed = nesting::with_room_for(template, || {
        Ok(minijinja::Environment::new()
            .template_from_str(template)?
            .undeclared_variables(true))
    });
    parsed.unwrap_or_default().into_iter().collect()
}

/// Whether `wanted` is looked up, or something that holds it, such as `pools["a-b"]` does.
fn uses(names: &BTreeSet<String>, wanted: &str) -> bool {
    let within = |inner: &str, outer: &str| {
        inner
            .strip_prefix(outer)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    names
        .iter()
        .any(|name| within(name, wanted) || within(wanted, name))
}

/// Every text among the values.
pub fn texts(value: &mut Value) -> Vec<&mut String> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter_mut().flat_map(texts).collect(),
        Value::Object(map) => map.values_mut().flat_map(texts).collect(),
        _ => Vec::new(),
    }
}

/// Whether the template looks up a secret, even if its output no longer shows that secret.
pub fn uses_secrets(template: &str) -> bool {
    uses(&names_in(template), "secrets")
}

pub fn pools_used<'a>(
    spec: &'a Spec,
    template: &str,
) -> impl Iterator<Item = &'a PoolName> + use<'a> {
    let names = names_in(template);
    spec.pools
        .keys()
        .filter(move |pool| uses(&names, &format!("pools.{pool}")))
}

/// Says what went wrong and in which line. `with_decoys` is the result of filling in the template
/// with decoys in place of the secrets, if it may use any.
fn describe_error(
    template: &str,
    error: &minijinja::Error,
    with_decoys: Option<&Result<String, minijinja::Error>>,
) -> String {
    let mut text = error.kind().to_string();
    // A detail may quote a value, so it is shown only if it does not depend on a secret.
    let is_detail_public = match with_decoys {
        None => true,
        Some(Ok(_)) => false,
        Some(Err(other)) => other.detail() == error.detail(),
    };
    if is_detail_public && let Some(detail) = error.detail() {
        text += &format!(" ({detail})");
    }
    if let Some(number) = error.line()
        && let Some(line) = template.lines().nth(number - 1)
    {
        text += &format!(" in line {number}, `{}`", line.trim());
    }
    text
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
            revision: Revision::LATEST,
        }
    }

    pub fn facts(&self) -> Option<&'a Facts> {
        self.node.as_ref().map(|node| node.facts)
    }

    pub fn runs_openrc(&self) -> bool {
        self.facts()
            .and_then(|facts| facts.os.as_ref())
            .is_some_and(|os| os.init == "openrc")
    }

    pub fn provider_id(&self) -> Result<Option<String>, Reason> {
        let id = self
            .spec
            .kubernetes
            .provider_id
            .as_ref()
            .map(|id| self.render_word("`provider-id`", id))
            .transpose()?;
        Ok(id.map(|id| id.expose()).filter(|id| !id.is_empty()))
    }

    pub fn for_node(self, node: Subject<'a>) -> Self {
        Self {
            layers: self.spec.layers_of(node.pool, node.name),
            node: Some(node),
            ..self
        }
    }

    /// Waits for what the template needs, so that nothing is ever written from half the facts.
    /// `what` names the template in reasons.
    pub fn render(&self, what: &str, template: &str) -> Result<Text, Reason> {
        let names = names_in(template);
        let external = if names.contains("node.external_address") {
            self.external_address()?
        } else {
            None
        };
        self.fill_in(what, template, &names, external)
    }

    /// Fills in each text among the values, and returns them as YAML.
    pub fn render_values(&self, what: &str, values: &Settings) -> Result<Text, Reason> {
        let mut values = Value::Object(values.clone());
        let mut secrets = Vec::new();
        let mut derived = Vec::new();
        for text in texts(&mut values)
            .into_iter()
            .filter(|text| text.contains('{'))
        {
            let rendered = self.render(what, text)?;
            *text = rendered.expose();
            secrets.extend(rendered.secrets().cloned());
            derived.extend(rendered.derived);
        }
        let mut yaml = settings::yaml(&values);
        // A secret that YAML's quoting has changed cannot be found, so the whole text is marked. Each
        // secret's lines are also added as comments, so that the agent can mask them in Helm's output.
        if secrets.iter().any(|secret| !yaml.contains(secret.expose())) {
            let breaks = |c: char| c.is_control() || ('\u{2028}'..='\u{2029}').contains(&c);
            let pieces = secrets
                .iter()
                .flat_map(|secret| secret.expose().split(breaks))
                .map(str::trim);
            let pieces = Vec::from_iter(pieces.filter(|piece| piece.len() >= 4).map(Secret::new));
            secrets = [&pieces[..], &[Secret::new(&yaml)]].concat();
            yaml.extend(pieces.iter().map(|piece| format!("# {}\n", piece.expose())));
        }
        if derived
            .iter()
            .any(|stretch| !yaml.contains(stretch.expose()))
        {
            derived.push(Secret::new(&yaml));
        }
        Ok(Text {
            derived,
            ..Text::marking(&yaml, &Vec::from_iter(&secrets))
        })
    }

    /// The node's own entry wins over its pool's. An empty result means that it has none.
    pub fn external_address(&self) -> Result<Option<IpAddr>, Reason> {
        const WHAT: &str = "`external-address`";
        let template = self.node.as_ref().and_then(|node| {
            let own = self
                .spec
                .nodes
                .get(node.name)
                .and_then(|own| own.external_address.as_ref());
            own.or(self.spec.pools.get(node.pool)?.external_address.as_ref())
        });
        let Some(template) = template else {
            return Ok(None);
        };
        let written = self.fill_in(WHAT, template, &names_in(template), None)?;
        let address = Some(written.expose())
            .filter(|text| !text.trim().is_empty())
            .map(|text| text.trim().parse());
        address.transpose().map_err(|_| Reason::Template {
            what: WHAT.to_owned(),
            fault: format!("{:?} is not an IP address", written.masked()),
        })
    }

    /// For a text that becomes one argument or one field: it must be a single word.
    pub fn render_word(&self, what: &str, template: &str) -> Result<Text, Reason> {
        let word = self.render(what, template.trim())?;
        if word
            .expose()
            .bytes()
            .all(|b| b.is_ascii_graphic() && !b"'\"\\".contains(&b))
        {
            Ok(word)
        } else {
            Err(Reason::Template { what: what.to_owned(), fault: "it must be ASCII, without spaces, quotes or backslashes; in a URL, percent-encode those".to_owned() })
        }
    }

    fn fill_in(
        &self,
        what: &str,
        template: &str,
        names: &BTreeSet<String>,
        external: Option<IpAddr>,
    ) -> Result<Text, Reason> {
        if let Some(pool) =
            pools_used(self.spec, template).find(|pool| !self.rosters.contains_key(pool))
        {
            return Err(Reason::PoolIncomplete {
                what: what.to_owned(),
                pool: pool.clone(),
            });
        }
        let address = match &self.node {
            Some(node) if uses(names, "node.address") => Some(node.address.clone()?),
            _ => None,
        };
        let wants_endpoint = self.spec.has_kubernetes()
            && ["cluster.endpoint", "cluster.external_endpoint"]
                .iter()
                .any(|name| uses(names, name));
        let endpoint = if wants_endpoint {
            Some(self.endpoint.clone()?)
        } else {
            self.spec.endpoint.named()
        };

        let secrets: Vec<_> = self.inputs.secrets.values().map(|value| &value.0).collect();
        let mut values = self.values(address, external, endpoint);
        // A template that does not name the secrets could still print them with `debug()`.
        let may_use_secrets = !secrets.is_empty() && template.contains("secrets");
        let mut with_decoys = None;
        if may_use_secrets {
            let names = self.inputs.secrets.keys();
            values["secrets"] = names.map(|name| (name.as_str(), derived::DECOY)).collect();
            with_decoys = Some(super::template(template, &values));
            values["secrets"] = json!(self.inputs.secrets);
        }
        let rendered = super::template(template, &values).map_err(|error| {
            let is_unknown = |name: &&String| {
                name.strip_prefix("node.").is_some_and(|fact| {
                    OPTIONAL_FACTS.contains(&fact) && values["node"][fact].is_null()
                })
            };
            if self.node.is_some()
                && let Some(fact) = names.iter().find(is_unknown)
            {
                return Reason::NoFact {
                    what: what.to_owned(),
                    fact: fact.clone(),
                };
            }
            let fault = describe_error(template, &error, with_decoys.as_ref());
            Reason::Template {
                what: what.to_owned(),
                fault: Text::marking(&fault, &secrets).masked(),
            }
        })?;
        // A secret that merely occurs in a text without secrets, such as "admin", is not one there.
        let mut text = Text::marking(
            &rendered,
            if uses(names, "secrets") {
                &secrets
            } else {
                &[]
            },
        );
        if let Some(with_decoys) = with_decoys {
            // If the decoys make the template fail, only its own words are known to be public.
            text.derived = derived::stretches(&text, with_decoys.as_deref().unwrap_or(template));
        }
        Ok(text)
    }

    fn values(
        &self,
        address: Option<IpAddr>,
        external: Option<IpAddr>,
        endpoint: Option<Host>,
    ) -> Value {
        let mut vars = json!({});
        for layer in &self.layers {
            settings::overlay(&mut vars, &json!(layer.vars));
        }
        let roster = |nodes: &Vec<(NodeName, IpAddr)>| {
            nodes
                .iter()
                .map(|(name, address)| json!({"name": name, "address": address}))
                .collect::<Vec<_>>()
        };
        let kubernetes = &self.spec.kubernetes;
        let mut cluster = json!({"name": self.spec.name, "pod_cidrs": kubernetes.pod_cidrs, "service_cidrs": kubernetes.service_cidrs});
        cluster["node_address_regex"] = json!(self.spec.node_address_regex());
        // An endpoint that is not known is left undefined, so that using it is an error.
        if let Some(host) = self.spec.endpoint.external.as_ref().or(endpoint.as_ref()) {
            cluster["external_endpoint"] = json!(host);
        }
        if let Some(host) = &endpoint {
            cluster["endpoint"] = json!(host);
        }
        let mut values = json!({
            "vars": vars,
            "secrets": {},
            "cluster": cluster,
            "pools": self.rosters.iter().map(|(pool, nodes)| (pool, roster(nodes))).collect::<BTreeMap<_, _>>(),
        });
        if let Some(Subject {
            name, pool, facts, ..
        }) = &self.node
        {
            values["node"] = json!({
                "name": name,
                "pool": pool,
                "roles": self.spec.pools.get(pool).map(|pool| &pool.roles),
                "address": address,
                "hostname": facts.hostname,
                "architecture": facts.architecture,
                "gpus": facts.gpus,
            });
            let optional = OPTIONAL_FACTS
                .into_iter()
                .zip(optional_facts(facts, self.spec.endpoint.floating));
            for (name, value) in optional
                .chain(external.map(|address| ("external_address", address.to_string())))
                .filter(|(_, value)| !value.is_empty())
            {
                values["node"][name] = json!(value);
            }
        }
        values
    }
}

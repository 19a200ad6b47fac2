//! Users' templates: what they can refer to, and how their secrets stay marked.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use muster_proto::v1::{Facts, Text};
use muster_proto::{Host, NodeName, PoolName, Secret};
use serde_json::{Value, json};

use super::cache::{Generations, RenderCache};
use super::parsed::{Names, Template};
use super::variables::{OPTIONAL_FACTS, Variables};
use super::{derived, settings};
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
    /// It must be one that serves this spec and these rosters.
    pub cache: RenderCache,
}

#[derive(Clone)]
pub struct Subject<'a> {
    pub name: &'a NodeName,
    pub pool: &'a PoolName,
    pub facts: &'a Facts,
    pub address: Result<IpAddr, Reason>,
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
    Names::of(template).uses("secrets")
}

pub fn pools_used<'a>(
    spec: &'a Spec,
    template: &str,
) -> impl Iterator<Item = &'a PoolName> + use<'a> {
    Names::of(template).pools(spec).into_iter()
}

/// A template that has been filled in.
pub(super) struct Filled {
    pub text: Text,
    /// The text may differ from node to node.
    pub has_read_node: bool,
}

/// Where the results of a template are kept, and what is made of its text before that.
pub(super) struct Keeping<'a, T> {
    pub results: &'a Generations<T>,
    /// Stands for all that `make` adds to the text.
    pub purpose: &'a [u8],
    pub make: &'a dyn Fn(Filled) -> T,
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
        Self::with_cache(spec, inputs, endpoint, rosters, RenderCache::default())
    }

    pub(crate) fn with_cache(
        spec: &'a Spec,
        inputs: &'a Inputs,
        endpoint: Result<Host, Reason>,
        rosters: &'a Rosters,
        cache: RenderCache,
    ) -> Self {
        Self {
            spec,
            inputs,
            layers: spec.layers().take(1).collect(),
            node: None,
            endpoint,
            rosters,
            revision: Revision::LATEST,
            cache,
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
        let template = self.parse(template);
        self.fill_in_text(what, &template, self.external_address_for(&template)?)
    }

    pub(super) fn parse(&self, template: &str) -> Arc<Template> {
        let parse = || Arc::new(Template::parse(self.spec, template));
        self.cache.of_spec.templates.get_or_make(template, parse)
    }

    /// `None` for a template that does not use it.
    pub(super) fn external_address_for(
        &self,
        template: &Template,
    ) -> Result<Option<IpAddr>, Reason> {
        if template.names.contains("node.external_address") {
            self.external_address()
        } else {
            Ok(None)
        }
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
        let written = self.fill_in_text(WHAT, &self.parse(template), None)?;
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

    fn fill_in_text(
        &self,
        what: &str,
        template: &Template,
        external_address: Option<IpAddr>,
    ) -> Result<Text, Reason> {
        let keeping = Keeping {
            results: &self.cache.results.texts,
            purpose: &[],
            make: &|filled| filled.text,
        };
        let text = self.fill_in(what, template, external_address, keeping)?;
        Ok(Text::clone(&text))
    }

    /// Runs the template only if no result is kept for what it reads.
    pub(super) fn fill_in<T>(
        &self,
        what: &str,
        template: &Template,
        external_address: Option<IpAddr>,
        keeping: Keeping<T>,
    ) -> Result<Arc<T>, Reason> {
        let variables = self.variables(what, template, external_address)?;
        let shared_key = variables.digest_without_node(keeping.purpose);
        let own_key = || variables.digest_with_node(shared_key);
        let results = keeping.results;
        let kept = results.get(shared_key).or_else(|| results.get(own_key()));
        let outcome = kept.unwrap_or_else(|| {
            let (text, has_read_node) = self.run(&variables);
            let bytes = text.as_ref().map_or(0, prost::Message::encoded_len);
            let make = |text| {
                Arc::new((keeping.make)(Filled {
                    text,
                    has_read_node,
                }))
            };
            let outcome = text.map(make).map_err(Arc::from);
            let key = if has_read_node { own_key() } else { shared_key };
            results.insert(key, outcome.clone(), bytes);
            outcome
        });
        outcome.map_err(|fault| self.explain(what, &variables, &fault))
    }

    /// Fails if the template needs something that is not known yet.
    pub(super) fn variables<'b>(
        &'b self,
        what: &str,
        template: &'b Template,
        external_address: Option<IpAddr>,
    ) -> Result<Variables<'b>, Reason> {
        let mut pools = template.awaited_pools.iter();
        if let Some(pool) = pools.find(|pool| !self.rosters.contains_key(pool)) {
            return Err(Reason::PoolIncomplete {
                what: what.to_owned(),
                pool: pool.clone(),
            });
        }
        let names = &template.names;
        let address = match &self.node {
            Some(node) if names.uses("node.address") => Some(node.address.clone()?),
            _ => None,
        };
        let wants_endpoint = self.spec.has_kubernetes()
            && (names.uses("cluster.endpoint") || names.uses("cluster.external_endpoint"));
        let endpoint = if wants_endpoint {
            Some(self.endpoint.clone()?)
        } else {
            self.spec.endpoint.named()
        };
        Ok(Variables {
            scope: self,
            template,
            address,
            external_address,
            endpoint,
            optional_facts: OnceLock::new(),
        })
    }

    fn secrets(&self) -> Vec<&Secret> {
        self.inputs.secrets.values().map(|value| &value.0).collect()
    }

    /// Returns the text or the fault, and whether the template has looked at the node.
    fn run(&self, variables: &Variables) -> (Result<Text, String>, bool) {
        let template = variables.template;
        let mut has_read_node = false;
        let mut run_with = |secrets: Value| -> Result<_, &minijinja::Error> {
            let root = variables.root(&secrets);
            let run = template.run(minijinja::Value::from_dyn_object(root.clone()))?;
            has_read_node |= root.has_read_node();
            let bytes = run.text.as_ref().map_or(0, String::len) as u64;
            let work = &self.cache.results.work;
            work.fetch_add(run.fuel + bytes / 8, Ordering::Relaxed);
            Ok(run.text)
        };
        let runs = if template.names_secrets && !self.inputs.secrets.is_empty() {
            let names = self.inputs.secrets.keys();
            let decoys = names.map(|name| (name.as_str(), derived::DECOY)).collect();
            run_with(decoys).and_then(|with_decoys| {
                Ok((run_with(json!(self.inputs.secrets))?, Some(with_decoys)))
            })
        } else {
            run_with(json!({})).map(|rendered| (rendered, None))
        };
        let describe = |error: &minijinja::Error, with_decoys| {
            Err(describe_error(&template.source, error, with_decoys))
        };
        let text = match &runs {
            Err(syntax_error) => describe(syntax_error, None),
            Ok((Err(error), with_decoys)) => describe(error, with_decoys.as_ref()),
            Ok((Ok(rendered), with_decoys)) => {
                Ok(self.mark(template, rendered, with_decoys.as_ref()))
            }
        };
        (text, has_read_node)
    }

    fn mark(
        &self,
        template: &Template,
        rendered: &str,
        with_decoys: Option<&Result<String, minijinja::Error>>,
    ) -> Text {
        // A secret that merely occurs in a text without secrets, such as "admin", is not one there.
        let mut text = if template.names.uses("secrets") {
            Text::marking(rendered, &self.secrets())
        } else {
            Text::marking(rendered, &[])
        };
        if let Some(with_decoys) = with_decoys {
            // If the decoys make the template fail, only its own words are known to be public.
            let public = with_decoys.as_deref().unwrap_or(&template.source);
            text.derived = derived::stretches(&text, public);
        }
        text
    }

    /// The reason for a template's fault, which may be a fact that the machine does not know.
    fn explain(&self, what: &str, variables: &Variables, fault: &str) -> Reason {
        let is_unknown = |name: &&String| {
            name.strip_prefix("node.").is_some_and(|fact| {
                OPTIONAL_FACTS.contains(&fact) && variables.of_node(fact).is_none()
            })
        };
        if self.node.is_some()
            && let Some(fact) = variables.template.names.iter().find(is_unknown)
        {
            return Reason::NoFact {
                what: what.to_owned(),
                fact: fact.clone(),
            };
        }
        Reason::Template {
            what: what.to_owned(),
            fault: Text::marking(fault, &self.secrets()).masked(),
        }
    }
}

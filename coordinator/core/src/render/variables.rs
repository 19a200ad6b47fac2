//! The values that a template is given, and the digests that stand for them.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use minijinja::Value;
use minijinja::value::{Enumerator, Object, Serde};
use muster_proto::digest::Hasher;
use muster_proto::v1::{Facts, Instance, OperatingSystem};
use muster_proto::{Digest, Host};
use prost::Message;
use serde_json::{Value as Json, json};

use super::cache::Table;
use super::parsed::Template;
use super::settings;
use super::templates::{Rosters, Scope, Subject};
use crate::model::Inputs;
use crate::spec::{Layer, Settings, Spec};

const ENDPOINT_KEYS: [&str; 2] = ["endpoint", "external_endpoint"];
const NODE_KEYS: [&str; 8] = [
    "name",
    "pool",
    "roles",
    "address",
    "hostname",
    "architecture",
    "gpus",
    "external_address",
];

/// Left undefined where the machine does not know them, so that `is defined` and `default` work.
pub(super) const OPTIONAL_FACTS: [&str; 12] = [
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

/// What is worked out once for a spec.
pub(super) struct SpecValues {
    /// The digest of each of the `vars`, for the cluster's layer and then by a pool's or a node's name.
    cluster_vars: VarDigests,
    pool_vars: HashMap<String, VarDigests>,
    node_vars: HashMap<String, VarDigests>,
    /// Each of the `vars` with its layers merged, by a digest of those.
    merged_vars: Table<Digest, Value>,
    /// All of `cluster` but the endpoint.
    cluster: Settings,
    secrets: Digest,
}

type VarDigests = BTreeMap<String, Digest>;

impl SpecValues {
    fn new(spec: &Spec, inputs: &Inputs) -> Self {
        let digests = |vars: &Settings| -> VarDigests {
            let digest =
                |(key, value): (&String, &Json)| (key.clone(), Digest::of(value.to_string()));
            vars.iter().map(digest).collect()
        };
        let pools = spec.pools.iter();
        let nodes = spec.nodes.iter();
        let cluster = [
            ("name", json!(spec.name)),
            ("pod_cidrs", json!(spec.kubernetes.pod_cidrs)),
            ("service_cidrs", json!(spec.kubernetes.service_cidrs)),
            ("node_address_regex", json!(spec.node_address_regex())),
        ];
        Self {
            cluster_vars: digests(&spec.vars),
            pool_vars: HashMap::from_iter(
                pools.map(|(name, it)| (name.to_string(), digests(&it.vars))),
            ),
            node_vars: HashMap::from_iter(
                nodes.map(|(name, it)| (name.to_string(), digests(&it.vars))),
            ),
            merged_vars: Table::default(),
            cluster: Settings::from_iter(cluster.map(|(key, value)| (key.to_owned(), value))),
            secrets: Digest::of(json!(inputs.secrets).to_string()),
        }
    }

    fn digests_of(&self, layer: &Layer) -> Option<&VarDigests> {
        match layer.path[..] {
            ["pools", name] => self.pool_vars.get(name),
            ["nodes", name] => self.node_vars.get(name),
            _ => Some(&self.cluster_vars),
        }
    }

    /// Stands for a variable's value in these layers. `None` if they do not set it.
    fn digest_of_var(&self, layers: &[Layer], key: &str) -> Option<Digest> {
        let set = layers.iter().filter_map(|it| self.digests_of(it)?.get(key));
        set.copied()
            .reduce(|wider, over| Digest::of([*wider.as_bytes(), *over.as_bytes()].as_flattened()))
    }
}

/// Each whole pool's nodes, with a digest of them, by the pool's name.
pub(super) struct RosterValues(BTreeMap<String, (Digest, Value)>);

impl RosterValues {
    fn new(rosters: &Rosters) -> Self {
        let mut values = BTreeMap::new();
        for (pool, nodes) in rosters {
            let entries = nodes.iter();
            let list = Json::from_iter(
                entries.map(|(name, address)| json!({"name": name, "address": address})),
            );
            let digest = Digest::of(list.to_string());
            values.insert(pool.to_string(), (digest, Value::from(Serde(&list))));
        }
        Self(values)
    }
}

/// The variables of one run. It notes whether the run has looked at the node.
#[derive(Debug)]
pub(super) struct Root {
    variables: BTreeMap<&'static str, Value>,
    has_read_node: AtomicBool,
}

impl Root {
    pub fn has_read_node(&self) -> bool {
        self.has_read_node.load(Ordering::Relaxed)
    }
}

impl Object for Root {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let key = key.as_str()?;
        if key == "node" {
            self.has_read_node.store(true, Ordering::Relaxed);
        }
        self.variables.get(key).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        // Whether there is a node at all is something to know of it.
        self.has_read_node.store(true, Ordering::Relaxed);
        Enumerator::Values(self.variables.keys().copied().map(Value::from).collect())
    }
}

/// Stands for all that any template could read of the node.
pub(super) fn digest_of_node(
    shared: Digest,
    node: &Subject,
    external_address: Option<IpAddr>,
) -> Digest {
    let Subject {
        name,
        pool,
        facts,
        address,
    } = node;
    let of_spec = json!([name, pool, address.as_ref().ok(), external_address]);
    let mut hasher = Hasher::default();
    hasher.update(shared.as_bytes());
    hasher.update(of_spec.to_string().as_bytes());
    hasher.update(&facts.encode_to_vec());
    hasher.finish()
}

/// What one template may read in one scope.
pub(super) struct Variables<'a> {
    pub scope: &'a Scope<'a>,
    pub template: &'a Template,
    pub address: Option<IpAddr>,
    pub external_address: Option<IpAddr>,
    pub endpoint: Option<Host>,
    pub optional_facts: OnceLock<[String; 12]>,
}

/// Adds a key with its value. The lengths keep one from passing for a part of the other.
fn hash_pair(bytes: &mut Vec<u8>, key: &str, value: &[u8]) {
    for part in [key.as_bytes(), value] {
        bytes.extend((part.len() as u32).to_le_bytes());
        bytes.extend(part);
    }
}

impl<'a> Variables<'a> {
    fn of_spec(&self) -> &'a SpecValues {
        let Scope {
            spec,
            inputs,
            cache,
            ..
        } = self.scope;
        cache
            .of_spec
            .values
            .get_or_init(|| SpecValues::new(spec, inputs))
    }

    fn vars(&self) -> impl Iterator<Item = (&'a str, Digest)> {
        let layers = &self.scope.layers;
        let all = || {
            layers
                .iter()
                .flat_map(|it| it.vars.keys())
                .map(String::as_str)
        };
        let of_spec = self.of_spec();
        let keys = self.template.vars.among(all).into_iter();
        keys.filter_map(move |key| Some((key, of_spec.digest_of_var(layers, key)?)))
    }

    fn var(&self, key: &str, digest: Digest) -> Value {
        self.of_spec().merged_vars.get_or_make(&digest, || {
            let mut merged = Json::Null;
            for value in self.scope.layers.iter().filter_map(|it| it.vars.get(key)) {
                settings::overlay(&mut merged, value);
            }
            Value::from(Serde(&merged))
        })
    }

    fn pools(&self) -> impl Iterator<Item = (&'a str, &'a (Digest, Value))> {
        let Scope { rosters, cache, .. } = self.scope;
        let RosterValues(values) = cache
            .of_rosters
            .values
            .get_or_init(|| RosterValues::new(rosters));
        let keys = self
            .template
            .pools
            .among(|| values.keys().map(String::as_str));
        keys.into_iter()
            .filter_map(|key| Some((key, values.get(key)?)))
    }

    /// An endpoint that is not known is left undefined, so that using it is an error.
    fn cluster(&self) -> impl Iterator<Item = (&'a str, Json)> {
        let fixed = &self.of_spec().cluster;
        let all = || fixed.keys().map(String::as_str).chain(ENDPOINT_KEYS);
        let external = self.scope.spec.endpoint.external.as_ref();
        let value = move |key| match key {
            "endpoint" => Some(json!(self.endpoint.as_ref()?)),
            "external_endpoint" => Some(json!(external.or(self.endpoint.as_ref())?)),
            _ => fixed.get(key).cloned(),
        };
        let keys = self.template.cluster.among(all).into_iter();
        keys.filter_map(move |key| Some((key, value(key)?)))
    }

    /// `None` for what the node does not have.
    pub fn of_node(&self, key: &str) -> Option<Json> {
        let spec = self.scope.spec;
        let node = self.scope.node.as_ref()?;
        Some(match key {
            "name" => json!(node.name),
            "pool" => json!(node.pool),
            "roles" => json!(spec.pools.get(node.pool).map(|pool| &pool.roles)),
            "address" => json!(self.address),
            "hostname" => json!(node.facts.hostname),
            "architecture" => json!(node.facts.architecture),
            "gpus" => json!(node.facts.gpus),
            "external_address" => json!(self.external_address?),
            _ => {
                let index = OPTIONAL_FACTS.iter().position(|fact| *fact == key)?;
                let gather = || optional_facts(node.facts, spec.endpoint.floating);
                let fact = &self.optional_facts.get_or_init(gather)[index];
                if fact.is_empty() {
                    return None;
                }
                json!(fact)
            }
        })
    }

    fn node(&self) -> impl Iterator<Item = (&'a str, Json)> {
        let keys = self
            .template
            .node
            .among(|| NODE_KEYS.into_iter().chain(OPTIONAL_FACTS));
        keys.into_iter()
            .filter_map(|key| Some((key, self.of_node(key)?)))
    }

    /// Stands for the template, for `purpose`, and for all that the template may read but the node.
    pub fn digest_without_node(&self, purpose: &[u8]) -> Digest {
        let mut bytes = Vec::with_capacity(256);
        hash_pair(&mut bytes, "template", self.template.digest.as_bytes());
        hash_pair(&mut bytes, "purpose", purpose);
        if self.template.names_secrets {
            hash_pair(&mut bytes, "secrets", self.of_spec().secrets.as_bytes());
        }
        for (key, digest) in self.vars() {
            bytes.push(b'v');
            hash_pair(&mut bytes, key, digest.as_bytes());
        }
        for (key, (digest, _)) in self.pools() {
            bytes.push(b'p');
            hash_pair(&mut bytes, key, digest.as_bytes());
        }
        for (key, value) in self.cluster() {
            bytes.push(b'c');
            hash_pair(&mut bytes, key, value.to_string().as_bytes());
        }
        Digest::of(bytes)
    }

    /// Adds what the template may read of the node to that digest.
    pub fn digest_with_node(&self, without_node: Digest) -> Digest {
        let mut bytes = vec![u8::from(self.scope.node.is_some())];
        for (key, value) in self.node() {
            hash_pair(&mut bytes, key, value.to_string().as_bytes());
        }
        let mut hasher = Hasher::default();
        hasher.update(without_node.as_bytes());
        hasher.update(&bytes);
        hasher.finish()
    }

    pub fn root(&self, secrets: &Json) -> Arc<Root> {
        let of_json = |(key, value): (&'a str, Json)| (key, Value::from(Serde(value)));
        let map = |entries: BTreeMap<&str, Value>| Value::from(entries);
        let vars = self
            .vars()
            .map(|(key, digest)| (key, self.var(key, digest)));
        let pools = self.pools().map(|(key, (_, nodes))| (key, nodes.clone()));
        let mut variables = BTreeMap::from([
            ("vars", map(vars.collect())),
            ("secrets", Value::from(Serde(secrets))),
            ("cluster", map(self.cluster().map(of_json).collect())),
            ("pools", map(pools.collect())),
        ]);
        if self.scope.node.is_some() {
            variables.insert("node", map(self.node().map(of_json).collect()));
        }
        Arc::new(Root {
            variables,
            has_read_node: AtomicBool::new(false),
        })
    }
}

//! Names a cluster, a user and a context so that they can join a user's own, and adds them.

use anyhow::{Context, bail};
use muster_proto::Digest;
use serde_json::{Value, json};

const CA: &str = "certificate-authority-data";

/// One of a kubeconfig's three lists.
#[derive(Clone, Copy)]
pub struct List {
    pub key: &'static str,
    /// The key under which an entry has all but its name.
    body: &'static str,
}

const CLUSTERS: List = List {
    key: "clusters",
    body: "cluster",
};
const USERS: List = List {
    key: "users",
    body: "user",
};
const CONTEXTS: List = List {
    key: "contexts",
    body: "context",
};
pub const LISTS: [List; 3] = [CLUSTERS, USERS, CONTEXTS];

impl List {
    fn entries(self, config: &Value) -> impl Iterator<Item = &Value> {
        config[self.key].as_array().into_iter().flatten()
    }

    /// As for kubectl, the first file that has the name counts.
    fn find<'a>(self, configs: &'a [Value], name: &str) -> Option<&'a Value> {
        let mut entries = configs.iter().flat_map(|config| self.entries(config));
        let entry = entries.find(|entry| entry["name"] == name)?;
        Some(&entry[self.body])
    }
}

#[derive(Clone)]
struct Entry {
    name: String,
    body: Value,
}

/// What muster adds to a kubeconfig.
#[derive(Clone)]
pub struct Entries {
    cluster: Entry,
    user: Entry,
    context: Entry,
}

impl Entries {
    /// Takes the entries of `new`, under names that nothing unrelated has in `configs`. They
    /// inherit what the user has added to their predecessors, such as a proxy or a namespace.
    pub fn fitting(new: &Value, configs: &[Value]) -> anyhow::Result<Self> {
        let plain = Self::named(new, "").context("the coordinator's answer is no kubeconfig")?;
        let suffix = format!(
            "-{}",
            Digest::of(plain.cluster.body[CA].to_string()).short()
        );
        let suffixed = Self::named(new, &suffix).filter(|it| it.fits(configs));
        let mut entries = match suffixed {
            // A cluster keeps the names that it was given, even once the plain ones are free.
            Some(suffixed) if configs.iter().any(|it| suffixed.is_named_in(it)) => suffixed,
            _ if plain.fits(configs) => plain,
            Some(suffixed) => suffixed,
            None => bail!(
                "your kubeconfig uses the names {0} and {0}{suffix} for something else; rename \
                 one of those entries, or leave out --merge",
                plain.context.name
            ),
        };
        entries.cluster.inherit(CLUSTERS, configs);
        entries.user.inherit(USERS, configs);
        entries.context.inherit(CONTEXTS, configs);
        Ok(entries)
    }

    fn named(new: &Value, suffix: &str) -> Option<Self> {
        let first = |list: List| {
            let entry = list.entries(new).next()?;
            Some(Entry {
                name: format!("{}{suffix}", entry["name"].as_str()?),
                body: entry[list.body].clone(),
            })
        };
        let cluster = first(CLUSTERS)?;
        let user = first(USERS)?;
        let context = Entry {
            body: json!({"cluster": cluster.name, "user": user.name}),
            ..first(CONTEXTS)?
        };
        Some(Self {
            cluster,
            user,
            context,
        })
    }

    /// Whether each name is free, or is that of an earlier entry for the same cluster and user.
    fn fits(&self, configs: &[Value]) -> bool {
        let cluster = CLUSTERS.find(configs, &self.cluster.name);
        let is_cluster_ours = cluster.is_none_or(|old| old[CA] == self.cluster.body[CA]);

        let is_context_ours = CONTEXTS
            .find(configs, &self.context.name)
            .is_none_or(|old| old["cluster"] == self.cluster.name && old["user"] == self.user.name);

        let mut contexts = configs.iter().flat_map(|config| CONTEXTS.entries(config));
        let is_user_used_elsewhere = contexts.any(|entry| {
            let context = &entry[CONTEXTS.body];
            let other = CLUSTERS.find(configs, context["cluster"].as_str().unwrap_or_default());
            context["user"] == self.user.name
                && other.is_some_and(|other| other[CA] != self.cluster.body[CA])
        });
        let is_user_ours = USERS
            .find(configs, &self.user.name)
            .is_none_or(|old| cluster.is_some() && old["client-certificate-data"].is_string());

        is_cluster_ours && is_context_ours && is_user_ours && !is_user_used_elsewhere
    }

    pub fn context(&self) -> &str {
        &self.context.name
    }

    fn with_lists(&self) -> [(List, &Entry); 3] {
        [
            (CLUSTERS, &self.cluster),
            (USERS, &self.user),
            (CONTEXTS, &self.context),
        ]
    }

    /// Whether this file has an entry of one of these names.
    pub fn is_named_in(&self, config: &Value) -> bool {
        self.with_lists()
            .iter()
            .any(|(list, entry)| list.entries(config).any(|old| old["name"] == entry.name))
    }

    /// `config` must be a map.
    pub fn add_to(&self, config: &mut Value) {
        for (list, Entry { name, body }) in self.with_lists() {
            let mut entries = Vec::from_iter(list.entries(config).cloned());
            match entries.iter_mut().find(|old| old["name"] == *name) {
                Some(old) => old[list.body] = body.clone(),
                None => entries.push(json!({"name": name, list.body: body})),
            }
            config[list.key] = entries.into();
        }
    }
}

impl Entry {
    fn inherit(&mut self, list: List, configs: &[Value]) {
        let old = list.find(configs, &self.name).and_then(Value::as_object);
        if let (Some(old), Some(new)) = (old, self.body.as_object_mut()) {
            for (key, value) in old {
                new.entry(key).or_insert_with(|| value.clone());
            }
        }
    }
}

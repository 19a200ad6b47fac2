//! The three places that can say what is done on a machine: the cluster, its pool, and its own entry.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::{NodeName, PoolName};

use super::{Hook, HostSetup, NodeSetup, Pool, Settings, Spec};

#[derive(Clone)]
pub struct Layer<'a> {
    /// The keys that lead to it in the spec.
    pub path: Vec<&'a str>,
    pub vars: &'a Settings,
    pub host: &'a HostSetup,
    pub hooks: &'a [Hook],
}

impl<'a> Layer<'a> {
    fn of_pool((name, pool): (&'a PoolName, &'a Pool)) -> Self {
        Self {
            path: vec!["pools", name.as_str()],
            vars: &pool.vars,
            host: &pool.host,
            hooks: &pool.hooks,
        }
    }

    fn of_node((name, node): (&'a NodeName, &'a NodeSetup)) -> Self {
        Self {
            path: vec!["nodes", name.as_str()],
            vars: &node.vars,
            host: &node.host,
            hooks: &node.hooks,
        }
    }
}

impl Spec {
    /// Every layer of the spec: the cluster's, then the pools', then the nodes'.
    pub fn layers(&self) -> impl Iterator<Item = Layer<'_>> {
        let cluster = Layer {
            path: Vec::new(),
            vars: &self.vars,
            host: &self.host,
            hooks: &self.hooks,
        };
        let pools = self.pools.iter().map(Layer::of_pool);
        let nodes = self.nodes.iter().map(Layer::of_node);
        std::iter::once(cluster).chain(pools).chain(nodes)
    }

    /// The layers that apply to one node, the most particular last.
    pub fn layers_of(&self, pool: &PoolName, node: &NodeName) -> Vec<Layer<'_>> {
        let mut layers = Vec::from_iter(self.layers().take(1));
        layers.extend(self.pools.get_key_value(pool).map(Layer::of_pool));
        layers.extend(self.nodes.get_key_value(node).map(Layer::of_node));
        layers
    }

    /// The sources that muster only passes on, and never has to read.
    pub(crate) fn verbatim_sources(&self) -> BTreeSet<&str> {
        let mut passed_on: Vec<&String> = Vec::new();
        for layer in self.layers() {
            let placements = layer.host.files.values().filter(|it| !it.template);
            passed_on.extend(placements.flat_map(|placement| &placement.source));
        }
        for addon in &self.addons {
            passed_on.extend(addon.source.iter().filter(|_| !addon.template));
            passed_on.extend(addon.chart.iter().flat_map(|chart| &chart.source));
        }
        // A source may be used in several places.
        let mut other_uses: BTreeMap<&str, usize> = BTreeMap::new();
        for (_, written) in self.sources() {
            *other_uses.entry(written).or_default() += 1;
        }
        for written in passed_on {
            other_uses.entry(written).and_modify(|uses| *uses -= 1);
        }
        other_uses.retain(|_, uses| *uses == 0);
        other_uses.into_keys().collect()
    }

    /// Every `source`, as it is written, with the keys that lead to it.
    pub fn sources(&self) -> Vec<(Vec<String>, &str)> {
        let mut sources = Vec::new();
        for layer in self.layers() {
            let at = |keys: &[&str]| owned(&[&layer.path[..], keys].concat());
            for (path, placement) in &layer.host.files {
                for source in &placement.source {
                    sources.push((at(&["host", "files", path, "source"]), source.as_str()));
                }
            }
            for (name, repository) in &layer.host.repositories {
                if let Some(source) = repository.key_source() {
                    sources.push((at(&["host", "repositories", name, "key"]), source));
                }
            }
            for (index, hook) in layer.hooks.iter().enumerate() {
                if let Some(source) = &hook.source {
                    sources.push((at(&["hooks", &index.to_string(), "source"]), source));
                }
            }
        }
        for (index, addon) in self.addons.iter().enumerate() {
            let chart_source = addon.chart.as_ref().and_then(|chart| chart.source.as_ref());
            for source in addon.source.iter().chain(chart_source) {
                sources.push((owned(&["addons", &index.to_string(), "source"]), source));
            }
            for source in addon.chart.iter().flat_map(|chart| &chart.values_files) {
                let keys = ["addons", &index.to_string(), "chart", "values-files"];
                sources.push((owned(&keys), source));
            }
        }
        for (name, pool) in &self.pools {
            if let Some(infiniband) = &pool.infiniband
                && let Some(topology) = &infiniband.topology
                && let Some(source) = &topology.source
            {
                sources.push((
                    owned(&["pools", name.as_str(), "infiniband", "topology"]),
                    source,
                ));
            }
        }
        sources
    }
}

fn owned(keys: &[&str]) -> Vec<String> {
    keys.iter().map(ToString::to_string).collect()
}

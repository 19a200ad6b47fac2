//! All enrolled nodes. They are found by hash, since each event looks its node up many times, and
//! listed by name, so that every decision can be repeated.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use muster_proto::NodeName;

use super::node::Node;

#[derive(Clone, Default)]
pub struct Fleet {
    /// A preview's copy of the planner shares each node until it changes it.
    nodes: HashMap<NodeName, Arc<Node>>,
    names: BTreeSet<NodeName>,
}

impl Fleet {
    pub fn get(&self, name: &NodeName) -> Option<&Node> {
        self.nodes.get(name).map(Arc::as_ref)
    }

    pub fn get_key_value(&self, name: &NodeName) -> Option<(&NodeName, &Node)> {
        self.nodes.get_key_value(name).map(|(name, node)| (name, node.as_ref()))
    }

    pub fn get_mut(&mut self, name: &NodeName) -> Option<&mut Node> {
        self.nodes.get_mut(name).map(Arc::make_mut)
    }

    pub fn keys(&self) -> impl Iterator<Item = &NodeName> {
        self.names.iter()
    }

    pub fn insert(&mut self, name: NodeName, node: Node) {
        self.names.insert(name.clone());
        self.nodes.insert(name, node.into());
    }

    pub fn remove(&mut self, name: &NodeName) {
        self.names.remove(name);
        self.nodes.remove(name);
    }
}

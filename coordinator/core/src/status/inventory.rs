//! Which nodes there are and what they say of themselves, for calls that need no decision.

use muster_proto::v1::Facts;
use muster_proto::{NodeName, PoolName};

use crate::planner::Planner;

impl Planner {
    /// Whether the spec allows `muster exec`.
    pub fn allows_exec(&self) -> bool {
        self.context().spec().exec
    }

    pub fn has_pool(&self, pool: &PoolName) -> bool {
        self.context().spec().pools.contains_key(pool)
    }

    /// Every enrolled node, with its pool.
    pub fn enrolled(&self) -> impl Iterator<Item = (&NodeName, &PoolName)> {
        let nodes = self.context().nodes();
        nodes.map(|node| (node.name, &node.state.record.pool))
    }

    /// Returns `None` unless the node has reported on its present connection.
    pub fn facts_of(&self, name: &NodeName) -> Option<&Facts> {
        self.context().fleet.get(name)?.facts()
    }
}

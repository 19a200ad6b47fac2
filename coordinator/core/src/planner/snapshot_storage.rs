//! What the coordinator's archive of snapshots asks the planner.

use muster_proto::Digest;

use super::Planner;
use crate::model::Inputs;
use crate::spec::Spec;

impl Planner {
    /// The spec in force, with its sources and secrets.
    pub fn applied_spec(&self) -> (&Spec, &Inputs) {
        (self.context.config.spec(), self.context.config.inputs())
    }

    /// The hash of the cluster's CA, once there is a cluster.
    pub fn cluster_identity(&self) -> Option<Digest> {
        self.context.formation.identity()
    }
}

//! What operators see of the state: the planner's answers, and what only the coordinator knows.

use muster_proto::NodeName;
use muster_proto::v1::{ClusterStatus, Explanation, Phase, Status, WatchRequest};

use super::{NO_SPEC, State};

impl State {
    /// The status has no timestamp, so that two can be compared.
    pub fn status(&self, request: &WatchRequest) -> Status {
        let mut status = match self.planner() {
            Some(planner) => planner.status_of(request, self.now()),
            None => self.status_without_spec(),
        };
        status.rotation = self.rotation_summary();
        status.refused = self.refusals.shown(self.now());
        // A machine that is missing from a pool may well be the one that is refused.
        let lacks_machines = status
            .problems
            .iter()
            .any(|problem| problem.cause == "never-called");
        if lacks_machines
            && let Some(refused) = status.refused.first()
            && let Some(cluster) = &mut status.cluster
            && cluster.phase() == Phase::Waiting
        {
            cluster.reason += &format!(
                ". A machine at {} was refused: {}",
                refused.address, refused.reason
            );
        }
        status
    }

    fn status_without_spec(&self) -> Status {
        Status {
            cluster: Some(ClusterStatus {
                reason: NO_SPEC.to_owned(),
                ..ClusterStatus::default()
            }),
            nodes: self.early.shown(self.now()).collect(),
            ..Status::default()
        }
    }

    /// Returns `None` if no node, pending machine or refused machine has this name.
    pub fn explain(&self, name: &NodeName) -> Option<Explanation> {
        let mut refused = self.refusals.shown(self.now());
        refused.retain(|machine| machine.name == name.as_str());
        let explanation = match self.planner() {
            Some(planner) => planner.explain(name, self.now()),
            None => self.explain_without_spec(name),
        };
        if explanation.is_none() && refused.is_empty() {
            return None;
        }
        Some(Explanation {
            refused,
            now_ms: self.now().0,
            ..explanation.unwrap_or_default()
        })
    }

    fn explain_without_spec(&self, name: &NodeName) -> Option<Explanation> {
        let node = self
            .early
            .shown(self.now())
            .find(|node| node.name == name.as_str())?;
        Some(Explanation {
            node: Some(node),
            chain: vec![format!("{name}: {NO_SPEC}")],
            command: "muster apply".to_owned(),
            ..Explanation::default()
        })
    }

    pub fn refused_calls(&self) -> u64 {
        self.refusals.total
    }
}

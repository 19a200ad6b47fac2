//! The end of a history: the faults stop, and the cluster must come to be what its spec says.

use std::collections::BTreeSet;

use muster_core::planner::Selection;
use muster_proto::NodeName;
use muster_proto::v1::Phase;

use super::{History, Severity};
use crate::cluster::Writes;
use crate::machine::{KubeletSettings, Role};

/// The operator looks at the cluster every 20 s, and gives up after 30 minutes.
const TICKS_BETWEEN_VISITS: u32 = 40;
const MOST_VISITS: u32 = 90;

impl History {
    pub(super) fn recover(&mut self) {
        self.note("the faults stop");
        for machine in &mut self.sim.world.machines {
            machine.on = true;
            machine.cut_off = false;
            machine.mimics = None;
            machine.broken = None;
        }
        self.sim.world.writes = Writes::Succeed;
        self.renew_all_user_data();
        if self.sim.planner.is_none() {
            self.sim.start_coordinator();
        }
        // This puts back the files that were deleted.
        self.sim.apply().unwrap();

        let enrolled = Selection::Nodes(self.sim.store.nodes.keys().cloned().collect());
        let _nobody_is_enrolled = self.sim.resume(&enrolled);

        let mut retried = BTreeSet::new();
        for _ in 0..MOST_VISITS {
            for _ in 0..TICKS_BETWEEN_VISITS {
                self.step();
                if self.has_recovered() {
                    return;
                }
            }
            if self.needs_consent {
                self.sim.consent();
            }
            self.follow_up_departure();
            self.follow_up_disaster();
            self.approve_as_advised();
            self.retry_failed_nodes(&mut retried);
        }
        let outdated = self.outdated_kubelets();
        panic!(
            "the cluster has not recovered\n{}\noutdated: {outdated:?}",
            self.sim.describe()
        );
    }

    /// Interruptions can make a node `failed`, which is left to an operator. Once must be enough.
    fn retry_failed_nodes(&mut self, retried: &mut BTreeSet<NodeName>) {
        for node in self.sim.status().nodes {
            let name: NodeName = node.name.parse().unwrap();
            if node.phase() == Phase::Failed && retried.insert(name.clone()) {
                self.note(&format!("  {name} is retried: {}", node.reason));
                self.sim
                    .operate(|planner, _, now| planner.retry(&name, now))
                    .unwrap();
            }
        }
    }

    fn has_recovered(&self) -> bool {
        self.departure.is_none()
            && self.sim.world.cordoned().is_empty()
            && self.outdated_kubelets().is_empty()
            && self.sim.is_ready()
            && (self.severity != Severity::Disastrous || self.has_survived())
    }

    /// Those that do not run with the spec's version and settings.
    fn outdated_kubelets(&self) -> Vec<(&str, &KubeletSettings)> {
        let version = self
            .sim
            .spec
            .kubernetes
            .version
            .as_ref()
            .unwrap()
            .to_string();
        let wanted = KubeletSettings {
            version,
            max_pods: self.max_pods,
        };
        let nodes = self
            .sim
            .world
            .machines
            .iter()
            .filter(|it| it.role != Role::LoadBalancer);
        let outdated = nodes.filter(|machine| machine.kubelet != wanted);
        outdated
            .map(|machine| (machine.name.as_str(), &machine.kubelet))
            .collect()
    }
}

//! The Kubernetes API, which is the same for every distro: Nodes, and what kubectl does to them.

use std::time::Duration;

use muster_core::model::Time;
use muster_proto::NodeName;

use crate::cluster::{Cluster, World, Writes};
use crate::command::{Annotation, Credentials, Kubectl};
use crate::work::StepState;

/// Kubernetes's own `node-monitor-grace-period`.
const NODE_GRACE: Duration = Duration::from_secs(50);
pub const NO_ANSWER: &str = "the API does not answer";

#[derive(Clone, Default)]
pub struct KubeNode {
    /// When its kubelet last reported.
    heard: Time,
    /// Whether that was within the grace period.
    pub(crate) is_heard: bool,
    pub(crate) last_ready: Time,
    /// The digest in muster's annotation for labels.
    labelled: String,
    pub(crate) is_unschedulable: bool,
    /// It has the annotation that says that muster has cordoned it.
    is_claimed: bool,
    /// The etcd member that last voted on its machine, which RKE2 and k3s note in an annotation.
    pub(crate) member: Option<u64>,
}

impl World {
    /// Kubelets register and report, and Kubernetes notices those that have stopped.
    pub(crate) fn settle(&mut self, now: Time) {
        self.replicate(now);
        if self.takes_writes() && self.serving_histories() > 0 {
            self.last_writable = now;
        }
        for index in 0..self.machines.len() {
            if self.machines[index].on {
                self.hear_from_kubelet(index, now);
            }
        }
        for node in self
            .clusters
            .values_mut()
            .flat_map(|cluster| cluster.nodes.values_mut())
        {
            node.is_heard = now.since(node.heard) < NODE_GRACE;
            if node.is_heard && !self.no_network_plugin {
                node.last_ready = now;
            }
        }
    }

    fn hear_from_kubelet(&mut self, index: usize, now: Time) {
        let Some(history) = self
            .distro
            .kubelet_reports_to(self, index)
            .map(str::to_owned)
        else {
            return;
        };
        let voter = self
            .member_of(&self.machines[index])
            .filter(|it| !it.learner)
            .map(|it| it.id);
        let machine = &mut self.machines[index];
        let nodes = &mut self.clusters.get_mut(&history).unwrap().nodes;
        // A kubelet registers its Node only after its start, so not in a cluster that is restored
        // under it.
        let registered_in = machine.registered_in.get_or_insert_with(|| history.clone());
        if *registered_in != history && !nodes.contains_key(&machine.name) {
            return;
        }
        let node = nodes.entry(machine.name.clone()).or_default();
        node.heard = now;
        node.member = voter.or(node.member);
    }

    fn takes_writes(&self) -> bool {
        matches!(self.writes, Writes::Succeed | Writes::NeedWebhook)
    }

    /// The Nodes that are unschedulable, or that still have muster's annotation for that.
    pub fn cordoned(&self) -> Vec<&str> {
        let is_left_behind = |cluster: &Cluster| {
            let mut others = self.clusters.values();
            others.any(|other| other.ca == cluster.ca && other.last_served > cluster.last_served)
        };
        let present = self.clusters.values().filter(|it| !is_left_behind(it));
        let nodes = present.flat_map(|cluster| &cluster.nodes);
        let cordoned = nodes.filter(|(_, node)| node.is_unschedulable || node.is_claimed);
        cordoned.map(|(name, _)| name.as_str()).collect()
    }

    /// The output of a kubectl command that a check runs, or `None` if it fails.
    pub(crate) fn ask_api(
        &self,
        index: usize,
        credentials: Credentials,
        request: &Kubectl,
    ) -> Option<String> {
        let machine = &self.machines[index];
        let history = match credentials {
            Credentials::Admin => self.served_by(machine)?,
            Credentials::Kubelet => self.distro.kubelet_reports_to(self, index)?,
        };
        let nodes = &self.clusters[history].nodes;
        match request {
            Kubectl::Read => Some(String::new()),
            Kubectl::ListNodes => Some(
                nodes
                    .iter()
                    .map(|(name, node)| self.row(name, node))
                    .collect(),
            ),
            Kubectl::ListNodesWithWork => Some(self.nodes_with_work()),
            Kubectl::GetNode(name) => nodes.get(name).map(|node| self.row(name, node)),
            Kubectl::RenewLease => {
                let lacks_webhook =
                    self.writes == Writes::NeedWebhook && !self.cordoned().is_empty();
                (self.takes_writes() && !lacks_webhook).then(String::new)
            }
            _ => panic!("a check must not change the cluster"),
        }
    }

    /// What muster's template for kubectl makes of a Node.
    fn row(&self, name: &NodeName, node: &KubeNode) -> String {
        let unschedulable = if node.is_unschedulable { "U" } else { "" };
        let claimed = if node.is_claimed { "M" } else { "" };
        let labelled = &node.labelled;
        let ready = match (node.is_heard, self.no_network_plugin) {
            (false, _) => "Unknown",
            (true, true) => "False",
            (true, false) => "True",
        };
        format!(
            "{name}\t{unschedulable}{claimed}\t\"{labelled}\"\t\"{ready}\"\t\"NetworkPluginNotReady\"\n"
        )
    }

    /// Runs a kubectl command that is a step, against the API of this server.
    pub(crate) fn write_to_api(&mut self, index: usize, request: &Kubectl) -> StepState {
        let history = match self.served_by(&self.machines[index]) {
            Some(history) if self.takes_writes() => history.to_owned(),
            _ => return StepState::Failed(NO_ANSWER.into()),
        };
        match request {
            Kubectl::DeleteNode(_) if self.finalizers => {}
            Kubectl::DeleteNode(name) => {
                self.distro.finalize_node(self, &history, name);
                self.cluster_mut(&history).nodes.remove(name);
            }
            Kubectl::DeleteNodePassword(name) => {
                self.cluster_mut(&history).passwords.of_nodes.remove(name);
            }
            Kubectl::DeleteAllNodePasswords => {
                self.cluster_mut(&history).passwords.of_nodes.clear()
            }
            Kubectl::ApplyManifest => self.no_network_plugin = false,
            Kubectl::Uncordon(names) => {
                for name in names {
                    if let Some(node) = self.cluster_mut(&history).nodes.get_mut(name) {
                        node.is_unschedulable = false;
                    }
                }
            }
            Kubectl::Annotate(names, annotation) => {
                for name in names {
                    self.annotate(&history, name, annotation);
                }
            }
            Kubectl::Write => {}
            _ => panic!("the simulator knows this kubectl command only as a check"),
        }
        StepState::Done
    }

    fn annotate(&mut self, history: &str, name: &NodeName, annotation: &Annotation) {
        let Some(node) = self.cluster_mut(history).nodes.get_mut(name) else {
            return;
        };
        match annotation {
            Annotation::Labels(digest) => node.labelled.clone_from(digest),
            Annotation::ClaimCordon => node.is_claimed = true,
            Annotation::ReleaseCordon => node.is_claimed = false,
            Annotation::RemoveMember(word) => {
                self.distro
                    .request_member_removal(self, history, name, word);
            }
        }
    }

    pub(crate) fn drain(&mut self, index: usize, name: &NodeName) -> StepState {
        let Some(history) = self.served_by(&self.machines[index]).map(str::to_owned) else {
            return StepState::Waiting(NO_ANSWER.into());
        };
        // A Node that is not there has nothing to drain.
        let Some(node) = self.cluster_mut(&history).nodes.get_mut(name) else {
            return StepState::Done;
        };
        node.is_unschedulable = true;
        if self.budget_on.as_ref() == Some(name) {
            let refusal = "Cannot evict pod as it would violate the pod's disruption budget";
            return StepState::Waiting(refusal.into());
        }
        StepState::Done
    }
}

//! The Nodes of Kubernetes, as the observer last listed them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_proto::NodeName;

use crate::model::{Cordon, KubeNode, Kubelet, Observation, Time};

#[derive(Clone, Default)]
pub(crate) struct NodeList {
    list: Observation<BTreeMap<NodeName, KubeNode>>,
    /// Since when Kubernetes has been seen not to hear from each kubelet.
    silent_since: BTreeMap<NodeName, Time>,
    /// The Nodes that an earlier list had as Ready, and the last one has not.
    no_longer_ready: BTreeSet<NodeName>,
}

impl NodeList {
    /// Returns `None` if there is no list, or it is stale.
    pub fn fresh(&self, now: Time) -> Option<&BTreeMap<NodeName, KubeNode>> {
        self.list.fresh(now)
    }

    /// The last list, however old it is.
    pub fn last(&self) -> Option<&BTreeMap<NodeName, KubeNode>> {
        self.list.last()
    }

    pub fn listed_at(&self) -> Option<Time> {
        self.list.at()
    }

    /// The Node of this name in the last list.
    pub fn last_of(&self, name: &NodeName) -> Option<&KubeNode> {
        self.last()?.get(name)
    }

    /// A new Node is not Ready either, until its network plugin runs. This tells the two apart.
    pub fn is_no_longer_ready(&self, name: &NodeName) -> bool {
        self.no_longer_ready.contains(name)
    }

    pub fn cordon_of(&self, name: &NodeName) -> Cordon {
        self.last_of(name).map_or(Cordon::None, |node| node.cordon)
    }

    /// Whether Kubernetes, asked recently, has no such Node or has not heard from it for `grace`.
    pub fn has_lost(&self, name: &NodeName, grace: Duration, now: Time) -> bool {
        let is_silent = self
            .silent_since
            .get(name)
            .is_some_and(|since| now.since(*since) >= grace);
        self.fresh(now)
            .is_some_and(|nodes| is_silent || !nodes.contains_key(name))
    }

    /// Takes a new list. If it differs from the last, returns the Nodes that are new or changed.
    pub fn update(
        &mut self,
        nodes: BTreeMap<NodeName, KubeNode>,
        now: Time,
    ) -> Option<Vec<NodeName>> {
        let silent = nodes
            .iter()
            .filter(|(_, node)| node.kubelet == Kubelet::Silent);
        self.silent_since = silent
            .map(|(name, _)| {
                (
                    name.clone(),
                    self.silent_since.get(name).copied().unwrap_or(now),
                )
            })
            .collect();

        let was_ready = |name: &NodeName| {
            self.is_no_longer_ready(name)
                || self
                    .last_of(name)
                    .is_some_and(|it| it.kubelet == Kubelet::Ready)
        };
        let unready = nodes
            .iter()
            .filter(|(_, node)| node.kubelet != Kubelet::Ready);
        self.no_longer_ready = unready
            .map(|(name, _)| name)
            .filter(|name| was_ready(name))
            .cloned()
            .collect();

        let before = self.fresh(now);
        let changed = (before != Some(&nodes)).then(|| {
            let changed = nodes
                .iter()
                .filter(|(name, node)| before.and_then(|before| before.get(*name)) != Some(*node));
            changed.map(|(name, _)| name.clone()).collect()
        });
        self.list = Observation::new(nodes, now);
        changed
    }

    pub fn forget(&mut self) {
        self.list = Observation::UNKNOWN;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(60);

    fn list(kubelet: Kubelet) -> BTreeMap<NodeName, KubeNode> {
        let node = KubeNode {
            kubelet,
            labelled: String::new(),
            cordon: Cordon::None,
        };
        [("a".parse().unwrap(), node)].into()
    }

    #[test]
    fn a_node_is_lost_after_an_unbroken_silence_and_never_by_a_stale_list() {
        let name = "a".parse().unwrap();
        let mut nodes = NodeList::default();
        assert!(!nodes.has_lost(&name, GRACE, Time(0)));

        nodes.update(list(Kubelet::Silent), Time(0));
        nodes.update(list(Kubelet::Ready), Time(30_000));
        nodes.update(list(Kubelet::Silent), Time(60_000));
        assert!(!nodes.has_lost(&name, GRACE, Time(60_000)));
        assert!(nodes.has_lost(&"absent".parse().unwrap(), GRACE, Time(60_000)));

        nodes.update(list(Kubelet::Silent), Time(120_000));
        assert!(nodes.has_lost(&name, GRACE, Time(120_000)));
        assert!(!nodes.has_lost(&name, GRACE, Time(200_000)));
    }

    #[test]
    fn the_same_list_again_is_no_news() {
        let mut nodes = NodeList::default();
        assert_eq!(
            nodes.update(list(Kubelet::Ready), Time(0)).unwrap().len(),
            1
        );
        assert_eq!(nodes.update(list(Kubelet::Ready), Time(1000)), None);
    }
}

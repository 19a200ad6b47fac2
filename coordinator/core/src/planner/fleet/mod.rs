//! All enrolled nodes, their connections, and the lists of those that need attention.
//!
//! The indexes are kept here so that no event costs time in proportion to the fleet. This is also
//! the only code that marks a node for a new assignment.

mod connection;
mod journal;
mod node;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;

use muster_proto::v1::{Hello, Report};
use muster_proto::{Digest, NodeName, PoolName};

use connection::Change;
pub(crate) use connection::{Connection, Planned};
pub(crate) use node::{Enrolment, Node, REBOOT_PATIENCE, running_tasks};

use super::local_balancer::Following;
use super::observed::Observed;
use super::standing::activity::Activity;
use crate::model::Time;
use crate::spec::{Pool, Spec};

#[derive(Clone, Default)]
pub(crate) struct Fleet {
    /// Nodes are found by hash, since each event looks its node up many times. A preview's copy of
    /// the planner shares each node until it changes it.
    nodes: HashMap<NodeName, Arc<Node>>,
    /// Nodes are listed by name, so that every decision can be repeated.
    names: BTreeSet<NodeName>,
    names_by_key: HashMap<Digest, NodeName>,
    offline: BTreeSet<NodeName>,
    infrastructure: BTreeSet<NodeName>,
    /// The nodes whose own balancer depends on all that a load balancer depends on.
    following_servers: BTreeSet<NodeName>,
    pool_sizes: BTreeMap<PoolName, u32>,

    /// The nodes whose assignment must be made again.
    stale: BTreeSet<NodeName>,
    /// The stale nodes that an earlier decision had no time for.
    deferred: HashSet<NodeName>,
    /// The order that they came in. It may also have nodes that have been planned since.
    deferred_order: VecDeque<NodeName>,
    /// The nodes that have only come further in their plan.
    progressed: BTreeSet<NodeName>,
    /// The nodes that wait for the cluster or the clock, and so can go on without news of their own.
    blocked: BTreeSet<NodeName>,
    /// Set when the cluster has changed or time has passed, so that those are looked at again.
    blocked_are_due: bool,
    /// The nodes whose record the store does not have yet.
    unsaved: BTreeSet<NodeName>,
}

impl Fleet {
    pub fn get(&self, name: &NodeName) -> Option<&Node> {
        self.nodes.get(name).map(Arc::as_ref)
    }

    pub fn get_key_value(&self, name: &NodeName) -> Option<(&NodeName, &Node)> {
        self.nodes
            .get_key_value(name)
            .map(|(name, node)| (name, node.as_ref()))
    }

    fn get_mut(&mut self, name: &NodeName) -> Option<&mut Node> {
        self.nodes.get_mut(name).map(Arc::make_mut)
    }

    fn connection_mut(&mut self, name: &NodeName) -> Option<&mut Connection> {
        self.get_mut(name)?.connection.as_mut()
    }

    pub fn name_of(&self, key: Digest) -> Option<&NodeName> {
        self.names_by_key.get(&key)
    }

    pub fn is_connected(&self, name: &NodeName) -> bool {
        self.get(name).is_some_and(Node::is_connected)
    }

    pub fn names(&self) -> impl Iterator<Item = &NodeName> {
        self.names.iter()
    }

    pub fn offline(&self) -> impl Iterator<Item = &NodeName> {
        self.offline.iter()
    }

    pub fn infrastructure(&self) -> impl Iterator<Item = &NodeName> {
        self.infrastructure.iter()
    }

    pub fn pool_size(&self, pool: &PoolName) -> u32 {
        self.pool_sizes.get(pool).copied().unwrap_or(0)
    }

    /// Adds a node that is not connected.
    pub fn insert(&mut self, name: NodeName, node: Node, spec: &Spec) {
        let pool = &node.record.pool;
        *self.pool_sizes.entry(pool.clone()).or_default() += 1;
        if spec.pools.get(pool).is_some_and(Pool::is_infrastructure) {
            self.infrastructure.insert(name.clone());
            self.invalidate_peers(&name);
        }
        self.names_by_key.insert(node.record.key, name.clone());
        self.offline.insert(name.clone());
        self.names.insert(name.clone());
        self.nodes.insert(name, Arc::new(node));
    }

    pub fn remove(&mut self, name: &NodeName) {
        let Some(node) = self.nodes.remove(name) else {
            return;
        };
        self.pool_sizes
            .entry(node.record.pool.clone())
            .and_modify(|size| *size -= 1);
        self.invalidate_peers(name);
        self.infrastructure.remove(name);
        self.following_servers.remove(name);
        self.names_by_key.remove(&node.record.key);
        self.offline.remove(name);
        self.names.remove(name);
        self.unsaved.insert(name.clone());
    }

    /// Changes a node's record. If anything differs, it is saved and the node is planned again.
    pub fn edit(&mut self, name: &NodeName, change: impl FnOnce(&mut Enrolment)) {
        let Some(before) = self.get(name).map(|node| &node.record) else {
            return;
        };
        let mut record = before.clone();
        change(&mut record);
        if record == *before {
            return;
        }
        if let Some(node) = self.get_mut(name) {
            node.record = record;
        }
        self.mark_unsaved(name.clone());
        self.invalidate(name.clone());
        self.invalidate_peers(name);
    }

    /// A load balancer's config depends on the servers' records, also where the view is the same.
    fn invalidate_peers(&mut self, name: &NodeName) {
        if self.infrastructure.contains(name) {
            self.stale.extend(
                self.infrastructure
                    .union(&self.following_servers)
                    .filter(|peer| *peer != name)
                    .cloned(),
            );
        }
    }

    /// The address is chosen while an assignment is made, so this does not ask for another.
    pub fn set_address(&mut self, name: &NodeName, address: IpAddr) {
        let Some(node) = self.get_mut(name) else {
            return;
        };
        node.record.address = Some(address);
        self.invalidate_peers(name);
        self.mark_unsaved(name.clone());
    }

    /// A new connection replaces the node's old one, with all that was known by it.
    pub fn connect(&mut self, name: &NodeName, hello: Hello) {
        let Some(node) = self.get_mut(name) else {
            return;
        };
        node.is_newcomer = false;
        node.last_boot_id = Some(hello.boot_id.clone());
        node.connection = Some(Connection::new(hello));
        self.offline.remove(name);
    }

    pub fn disconnect(&mut self, name: &NodeName, now: Time) {
        let Some(node) = self.get_mut(name) else {
            return;
        };
        node.reboots_for = node.announced_reboot();
        node.connection = None;
        node.offline_since = now;
        self.offline.insert(name.clone());
    }

    /// Keeps a report with what it says, and notes what the node needs because of it. The report's
    /// journal is added to the last one's, and the `removed` steps leave that.
    pub fn set_report(
        &mut self,
        name: &NodeName,
        report: Report,
        removed: &[String],
        observed: Observed,
    ) {
        let Some(connection) = self.connection_mut(name) else {
            return;
        };
        connection.observed = observed;
        match connection.take_report(report, removed) {
            Change::OfAssignment => self.stale.insert(name.clone()),
            Change::OfProgress => self.progressed.insert(name.clone()),
            Change::None => false,
        };
    }

    pub fn set_planned(&mut self, name: &NodeName, planned: Planned) {
        if planned.following == Following::Servers {
            self.following_servers.insert(name.clone());
        } else {
            self.following_servers.remove(name);
        }
        if let Some(connection) = self.connection_mut(name) {
            connection.set_planned(planned);
        }
    }

    pub fn set_activity(&mut self, name: &NodeName, activity: Activity, since: Time) {
        if let Some(node) = self.get_mut(name) {
            node.activity = Some((activity, since));
        }
    }

    /// Has the node's assignment made again.
    pub fn invalidate(&mut self, name: NodeName) {
        self.stale.insert(name);
    }

    pub fn invalidate_all(&mut self) {
        self.stale.extend(self.names.iter().cloned());
    }

    pub fn invalidate_infrastructure(&mut self) {
        let affected = self.infrastructure.union(&self.following_servers);
        self.stale.extend(affected.cloned());
    }

    pub fn invalidate_where(&mut self, is_affected: impl Fn(&Node) -> bool) {
        let affected = self.nodes.iter().filter(|(_, node)| is_affected(node));
        self.stale.extend(affected.map(|(name, _)| name.clone()));
    }

    pub fn has_stale_assignments(&self) -> bool {
        !self.stale.is_empty()
    }

    pub fn take_stale(&mut self) -> BTreeSet<NodeName> {
        std::mem::take(&mut self.stale)
    }

    pub fn defer(&mut self, name: NodeName) {
        if self.deferred.insert(name.clone()) {
            self.deferred_order.push_back(name);
        }
    }

    pub fn end_deferral(&mut self, name: &NodeName) {
        self.deferred.remove(name);
    }

    /// Whether what was last planned for the node may be out of date.
    pub fn is_deferred(&self, name: &NodeName) -> bool {
        self.deferred.contains(name)
    }

    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Takes the node that has waited longest.
    pub fn next_deferred(&mut self) -> Option<NodeName> {
        while let Some(name) = self.deferred_order.pop_front() {
            if self.deferred.remove(&name) {
                return Some(name);
            }
        }
        None
    }

    pub fn take_progressed(&mut self) -> BTreeSet<NodeName> {
        std::mem::take(&mut self.progressed)
    }

    pub fn block(&mut self, name: NodeName) {
        self.blocked.insert(name);
    }

    pub fn wake_blocked(&mut self) {
        self.blocked_are_due = true;
    }

    /// Returns the blocked nodes if they have been woken, and otherwise none.
    pub fn take_woken(&mut self) -> BTreeSet<NodeName> {
        if std::mem::take(&mut self.blocked_are_due) {
            std::mem::take(&mut self.blocked)
        } else {
            BTreeSet::new()
        }
    }

    pub fn mark_unsaved(&mut self, name: NodeName) {
        self.unsaved.insert(name);
    }

    /// Another component has changed its part of the node's record.
    pub fn note_change_of_record(&mut self, name: NodeName) {
        self.mark_unsaved(name.clone());
        self.invalidate(name);
    }

    pub fn take_unsaved(&mut self) -> BTreeSet<NodeName> {
        std::mem::take(&mut self.unsaved)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fleet_of_one_server() -> (Fleet, NodeName) {
        let text = "version: 1\nname: test\nkubernetes: {distro: kubeadm, version: v1.34.3}\n\
                    pools: {heads: {roles: [control-plane, etcd]}}";
        let spec = crate::check("spec", text, &[]).unwrap().spec;
        let name: NodeName = "head".parse().unwrap();
        let enrolment = Enrolment::new(Digest::of("key"), "heads".parse().unwrap());
        let mut fleet = Fleet::default();
        fleet.insert(name.clone(), Node::new(enrolment, Time(0)), &spec);
        (fleet, name)
    }

    #[test]
    fn a_removed_node_is_in_no_index_and_is_deleted_from_the_store() {
        let (mut fleet, name) = fleet_of_one_server();
        assert_eq!(fleet.infrastructure().count(), 1);
        fleet.remove(&name);
        assert_eq!(
            fleet
                .names()
                .chain(fleet.offline())
                .chain(fleet.infrastructure())
                .count(),
            0
        );
        assert_eq!(fleet.name_of(Digest::of("key")), None);
        assert_eq!(fleet.pool_size(&"heads".parse().unwrap()), 0);
        assert_eq!(fleet.take_unsaved(), [name].into());
    }

    #[test]
    fn only_an_edit_that_changes_the_record_is_saved_and_planned() {
        let (mut fleet, name) = fleet_of_one_server();
        fleet.edit(&name, |record| record.approved = false);
        assert!(!fleet.has_stale_assignments() && fleet.take_unsaved().is_empty());
        fleet.edit(&name, |record| record.approved = true);
        assert!(fleet.take_stale().contains(&name) && fleet.take_unsaved().contains(&name));
    }

    #[test]
    fn what_a_node_has_reported_goes_with_its_connection() {
        let (mut fleet, name) = fleet_of_one_server();
        fleet.connect(&name, Hello::default());
        fleet.set_report(&name, Report::default(), &[], Observed::default());
        assert_eq!(fleet.take_stale().len(), 1);
        fleet.set_report(&name, Report::default(), &[], Observed::default());
        assert!(!fleet.has_stale_assignments());

        fleet.connect(&name, Hello::default());
        assert!(fleet.get(&name).unwrap().report().is_none());
    }

    #[test]
    fn blocked_nodes_are_looked_at_only_after_a_wake_up() {
        let (mut fleet, name) = fleet_of_one_server();
        fleet.block(name.clone());
        assert!(fleet.take_woken().is_empty());
        fleet.wake_blocked();
        assert_eq!(fleet.take_woken(), [name].into());
    }
}

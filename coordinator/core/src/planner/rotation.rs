//! Which nodes have followed a rotation of muster's own keys. The keys and the stage are in the
//! secrets file, which the planner never sees.

use std::collections::BTreeSet;

use muster_proto::trust::Bundle;
use muster_proto::{Digest, NodeName, PoolName, capability};

use super::Planner;
use super::context::{Context, EnrolledNode};
use crate::model::TrustRecord;

/// Why a node has not followed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lag {
    Offline,
    /// Its agent keeps no bundle, and accepts only the CA in its token.
    AgentTooOld,
    /// Its agent may still be rolled back to one that is too old.
    AgentUpgrading,
    /// It is connected, and has not said that the bundle is on its disk.
    NotYet,
}

pub struct LaggingNode<'a> {
    pub name: &'a NodeName,
    pub lag: Lag,
    trust: &'a TrustRecord,
}

impl LaggingNode<'_> {
    /// Whether it is sure to reach a coordinator that has only this CA.
    pub fn accepts(&self, ca: Digest) -> bool {
        let has_choice = self.trust.cas.len() > 1;
        let may_lose_it = self.lag == Lag::AgentUpgrading && has_choice;
        self.trust.cas.contains(&ca) && !may_lose_it
    }
}

impl Planner {
    /// Call this when a rotation begins. Until then there was one CA, which every node accepted.
    pub fn note_sole_ca(&mut self, ca: Digest) {
        let unknown = self.context.nodes();
        let unknown = unknown.filter(|node| node.record.trust.cas.is_empty());
        for name in Vec::from_iter(unknown.map(|node| node.name.clone())) {
            self.set_trust(&name, only(ca));
        }
    }

    /// The node has just connected, and was shown a certificate of this CA.
    pub fn note_handshake(&mut self, name: &NodeName, ca: Digest) {
        let Some(node) = self.context.fleet.get(name) else {
            return;
        };
        if node.agent_lacks(capability::TRUST) || !node.record.trust.cas.contains(&ca) {
            self.set_trust(name, only(ca));
        }
    }

    /// The node's agent says that this bundle is on its disk.
    pub fn note_stored_bundle(&mut self, name: &NodeName, bundle: &Bundle) {
        let trust = TrustRecord {
            cas: bundle.cas.clone(),
            bundle: Some(bundle.digest()),
        };
        self.set_trust(name, trust);
    }

    fn set_trust(&mut self, name: &NodeName, trust: TrustRecord) {
        self.context.fleet.edit(name, |record| record.trust = trust);
    }

    /// The nodes that are not known to go by this bundle.
    pub fn lagging_behind(&self, bundle: &Bundle) -> impl Iterator<Item = LaggingNode<'_>> {
        let cx = &self.context;
        let digest = bundle.digest();
        cx.nodes().filter_map(move |node| {
            Some(LaggingNode {
                name: node.name,
                lag: lag_of(cx, node, digest)?,
                trust: &cx.fleet.get(node.name)?.record.trust,
            })
        })
    }

    /// The nodes that might not reach a coordinator which, of the bundle's CAs, keeps only this one.
    pub fn locked_out_by_keeping(&self, bundle: &Bundle, kept: Digest) -> BTreeSet<NodeName> {
        let lagging = self.lagging_behind(bundle);
        let locked_out = lagging.filter(|node| !node.accepts(kept));
        locked_out.map(|node| node.name.clone()).collect()
    }

    /// The machines that have called, and have no place yet.
    pub fn pending_machines(&self) -> impl Iterator<Item = &NodeName> {
        let machines = self.context.admissions.pending_machines();
        machines.map(|machine| &machine.name)
    }

    /// Each pool, with how many of its `count` have not enrolled. After a lost store, those may
    /// be nodes that are switched off.
    pub fn missing_by_pool(&self) -> impl Iterator<Item = (&PoolName, u32)> {
        let cx = &self.context;
        let pools = cx.spec().pools.iter();
        pools.map(|(name, pool)| (name, pool.count.saturating_sub(cx.fleet.pool_size(name))))
    }
}

fn only(ca: Digest) -> TrustRecord {
    TrustRecord {
        cas: [ca].into(),
        bundle: None,
    }
}

fn lag_of(cx: &Context, node: EnrolledNode, bundle: Digest) -> Option<Lag> {
    let fleet_agent = cx.agent_upgrade.fleet_agent.as_ref();
    if fleet_agent.is_some_and(|it| it.under_way.contains_key(node.name)) {
        Some(Lag::AgentUpgrading)
    } else if node.record.trust.bundle == Some(bundle) {
        None
    } else if !node.is_connected() {
        Some(Lag::Offline)
    } else if node.agent_lacks(capability::TRUST) {
        Some(Lag::AgentTooOld)
    } else {
        Some(Lag::NotYet)
    }
}

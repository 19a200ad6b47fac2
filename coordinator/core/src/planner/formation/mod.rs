//! Whether there is a cluster, and who may found one. There is only ever one.

pub(super) mod founding;
mod rules;

use std::collections::BTreeSet;

use muster_proto::{Digest, Host, NodeName};

use crate::model::{ClusterCa, ClusterRecord, Epoch, Seen};

#[derive(Clone, Debug, Default, PartialEq)]
enum Stage {
    #[default]
    Unfounded,
    /// This node may found the cluster. Nobody joins before that is confirmed.
    Granted(NodeName),
    /// Nobody founds again without `cluster refound`.
    Founded {
        ca: ClusterCa,
        /// The cluster was found running, and no server has yet shown that the spec is its own.
        is_adopted: bool,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Formation {
    stage: Stage,
    /// The CA in a backup. It keeps anyone from founding, until servers have shown what there is.
    backed_up: Option<Digest>,
    /// The endpoint in the cluster's certificates. It no longer follows any node's address.
    endpoint: Option<Host>,
    /// This store has seen every etcd node blank, so a majority is enough for the next grant.
    granted_before: bool,
    /// An operator has run `apply --found`, so one etcd node is enough.
    count_waived: bool,
    /// The clusters that `cluster refound` gave up.
    abandoned: BTreeSet<Digest>,
    /// With the CA, this is the cluster's identity.
    epoch: Epoch,
    /// The spec was applied for a restore, which is yet to begin.
    awaits_restore: bool,
}

impl Formation {
    pub fn load(record: &ClusterRecord) -> Self {
        let stage = match (record.ca.clone(), record.founder.clone()) {
            (Some(ca), _) => Stage::Founded {
                ca,
                is_adopted: record.adopted,
            },
            (None, Some(founder)) => Stage::Granted(founder),
            (None, None) => Stage::Unfounded,
        };
        Self {
            stage,
            backed_up: record.backed_up,
            endpoint: record.endpoint.clone(),
            granted_before: record.granted_before,
            count_waived: record.count_waived,
            abandoned: record.abandoned.clone(),
            epoch: record.epoch,
            awaits_restore: record.awaits_restore,
        }
    }

    pub fn save(&self, record: &mut ClusterRecord) {
        record.ca = self.ca().cloned();
        record.adopted = self.is_adopted();
        record.founder = self.founder().cloned();
        record.backed_up = self.backed_up;
        record.endpoint.clone_from(&self.endpoint);
        record.granted_before = self.granted_before;
        record.count_waived = self.count_waived;
        record.abandoned.clone_from(&self.abandoned);
        record.epoch = self.epoch;
        record.awaits_restore = self.awaits_restore;
    }

    pub fn ca(&self) -> Option<&ClusterCa> {
        match &self.stage {
            Stage::Founded { ca, .. } => Some(ca),
            Stage::Unfounded | Stage::Granted(_) => None,
        }
    }

    pub fn identity(&self) -> Option<Digest> {
        self.ca().map(|ca| ca.id)
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// The node that holds the grant. There is none once the cluster is confirmed.
    pub fn founder(&self) -> Option<&NodeName> {
        match &self.stage {
            Stage::Granted(founder) => Some(founder),
            Stage::Unfounded | Stage::Founded { .. } => None,
        }
    }

    pub fn is_founder(&self, name: &NodeName) -> bool {
        self.founder() == Some(name)
    }

    pub fn is_adopted(&self) -> bool {
        matches!(
            self.stage,
            Stage::Founded {
                is_adopted: true,
                ..
            }
        )
    }

    pub fn is_count_waived(&self) -> bool {
        self.count_waived
    }

    pub fn endpoint(&self) -> Option<&Host> {
        self.endpoint.as_ref()
    }

    /// Whether this CA is another cluster's. Until there is a cluster, any may be the one.
    pub fn is_foreign(&self, ca: Digest) -> bool {
        self.identity()
            .map_or(self.abandoned.contains(&ca), |identity| identity != ca)
    }

    /// Whether a disk had the data of what is, or may turn out to be, this cluster.
    pub fn is_own_cluster(&self, seen: Seen) -> bool {
        matches!(seen, Seen::In(ca) if !self.is_foreign(ca))
    }

    pub fn grant(&mut self, founder: NodeName) {
        self.resume_grant(founder);
        self.granted_before = true;
    }

    /// Takes over the grant of a lost store, which says nothing of the other etcd nodes.
    pub fn resume_grant(&mut self, founder: NodeName) {
        if self.stage == Stage::Unfounded {
            self.stage = Stage::Granted(founder);
        }
    }

    pub fn withdraw_grant(&mut self) {
        if matches!(self.stage, Stage::Granted(_)) {
            self.stage = Stage::Unfounded;
        }
    }

    /// Records the cluster that a server has shown. It is adopted unless that is the founder.
    pub fn confirm(&mut self, server: &NodeName, ca: ClusterCa) {
        let is_adopted = !self.is_founder(server);
        self.record_cluster(ca, is_adopted);
    }

    /// Makes this epoch of the cluster with this CA the one that counts.
    pub fn enter_epoch(&mut self, ca: ClusterCa, epoch: Epoch) {
        if self.identity() != Some(ca.id) {
            self.record_cluster(ca, true);
        }
        self.epoch = epoch;
    }

    fn record_cluster(&mut self, ca: ClusterCa, is_adopted: bool) {
        self.abandoned.remove(&ca.id);
        self.backed_up = None;
        self.count_waived = false;
        self.awaits_restore = false;
        self.stage = Stage::Founded { ca, is_adopted };
    }

    /// The CA of the cluster that there is, or that a restored backup had.
    pub fn expected_identity(&self) -> Option<Digest> {
        self.identity().or(self.backed_up)
    }

    pub fn awaits_restore(&self) -> bool {
        self.awaits_restore
    }

    /// Keeps blank servers from founding a cluster, since a restore is about to begin.
    pub fn await_restore(&mut self) {
        if self.ca().is_none() {
            self.withdraw_grant();
            self.awaits_restore = true;
        }
    }

    /// A server of an adopted cluster has shown that the spec is that cluster's.
    pub fn accept_spec(&mut self) {
        if let Stage::Founded { is_adopted, .. } = &mut self.stage {
            *is_adopted = false;
        }
    }

    pub fn set_count_waived(&mut self, is_waived: bool) {
        self.count_waived = is_waived && self.ca().is_none();
        if is_waived {
            self.awaits_restore = false;
        }
    }

    pub fn fix_endpoint(&mut self, endpoint: Option<Host>) {
        self.endpoint = endpoint;
    }

    /// Gives these clusters up, so that a new one may be founded.
    pub fn abandon(&mut self, clusters: Vec<Digest>) {
        let mut abandoned = std::mem::take(&mut self.abandoned);
        abandoned.extend(clusters);
        *self = Self {
            abandoned,
            ..Self::default()
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> NodeName {
        text.parse().unwrap()
    }

    fn ca(text: &str) -> ClusterCa {
        ClusterCa {
            id: Digest::of(text),
            pem: text.to_owned(),
        }
    }

    #[test]
    fn a_cluster_is_adopted_unless_its_founder_confirms_it_and_each_stage_is_stored() {
        for (server, is_adopted) in [("founder", false), ("other", true)] {
            let mut formation = Formation::default();
            let expect_stored = |formation: &Formation| {
                let mut record = ClusterRecord::default();
                formation.save(&mut record);
                assert_eq!(Formation::load(&record), *formation);
            };
            formation.grant(name("founder"));
            expect_stored(&formation);
            formation.confirm(&name(server), ca("one"));
            expect_stored(&formation);
            assert_eq!(formation.is_adopted(), is_adopted);
        }
    }

    #[test]
    fn only_giving_a_cluster_up_lets_anyone_found_again_and_its_data_is_foreign_then() {
        let old = Seen::In(ca("one").id);
        let mut formation = Formation::default();
        assert!(formation.is_own_cluster(old));
        formation.confirm(&name("a"), ca("one"));
        formation.withdraw_grant();
        formation.grant(name("b"));
        assert!(formation.founder().is_none() && formation.is_foreign(ca("two").id));

        formation.abandon(vec![ca("one").id]);
        formation.grant(name("b"));
        assert!(formation.is_founder(&name("b")) && !formation.is_own_cluster(old));
    }
}

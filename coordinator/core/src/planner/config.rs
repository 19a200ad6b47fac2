//! What operators have applied: the spec, its inputs and its stamp.

use std::sync::Arc;

use crate::distro::{self, Distro, Lifecycle};
use crate::model::{
    Applied, ClusterRecord, Inputs, JoinSecrets, PackIndex, Provenance, Revision, Stamp, Time,
};
use crate::spec::Spec;

#[derive(Clone)]
pub(crate) struct Config {
    applied: Applied,
    packs: Arc<PackIndex>,
    secrets: JoinSecrets,
    stamp: Option<Stamp>,
    /// The number of the spec in the backup that this store began with.
    restored_generation: u64,
    /// An operator has agreed that every node gets the corrections up to this revision.
    consented_revision: Revision,
}

impl Config {
    pub fn load(mut applied: Applied, secrets: JoinSecrets, record: &ClusterRecord) -> Self {
        if applied.generation == 0 {
            applied.history = record.restored_specs.clone();
        }
        Self {
            packs: Arc::new(applied.inputs.pack_index()),
            applied,
            secrets,
            stamp: record.stamp,
            restored_generation: record.restored_generation,
            consented_revision: record.consented_revision,
        }
    }

    pub fn save(&self, record: &mut ClusterRecord) {
        record.stamp = self.stamp;
        record.restored_generation = self.restored_generation;
        record.consented_revision = self.consented_revision;
        if self.applied.generation == 0 {
            record.restored_specs = self.applied.history.clone();
        }
    }

    pub fn applied(&self) -> &Applied {
        &self.applied
    }

    pub fn spec(&self) -> &Spec {
        &self.applied.spec
    }

    pub fn inputs(&self) -> &Inputs {
        &self.applied.inputs
    }

    pub fn packs(&self) -> &Arc<PackIndex> {
        &self.packs
    }

    /// The number of the spec. It is 0 until the first `apply`.
    pub fn generation(&self) -> u64 {
        self.applied.generation
    }

    /// The spec's secrets and the join passwords.
    pub fn lasting_secrets(&self) -> impl Iterator<Item = &muster_proto::Secret> {
        let of_spec = self.inputs().secrets.values().map(|value| &value.0);
        of_spec.chain([&self.secrets().server_token, &self.secrets().agent_token])
    }

    pub fn secrets(&self) -> &JoinSecrets {
        &self.secrets
    }

    pub fn stamp(&self) -> Option<Stamp> {
        self.stamp
    }

    pub fn consented_revision(&self) -> Revision {
        self.consented_revision
    }

    pub fn distro(&self) -> &'static dyn Distro {
        distro::of(self.spec())
    }

    /// Returns `None` unless muster itself runs this cluster's Kubernetes.
    pub fn lifecycle(&self) -> Option<&'static dyn Lifecycle> {
        if self.spec().kubernetes.start {
            self.distro().lifecycle()
        } else {
            None
        }
    }

    /// Whether the nodes are workers of a cluster that was built elsewhere.
    pub fn is_workers_only(&self) -> bool {
        self.spec().kubernetes.join.is_some()
    }

    /// Whether an operator starts the founder, which must then be told apart by its config.
    pub fn founds_by_hand(&self) -> bool {
        self.distro().founds_by_config() && self.lifecycle().is_none()
    }

    /// Takes a new spec, whose number follows both the last one and that of a restored backup.
    pub fn replace_spec(&mut self, spec: Spec, inputs: Inputs, provenance: Provenance) {
        let generation = self.applied.generation.max(self.restored_generation) + 1;
        let history = self.applied.history_with_itself().without_files_of(&inputs);
        self.packs = Arc::new(inputs.pack_index());
        self.applied = Applied {
            spec,
            inputs,
            generation,
            provenance,
            history,
        };
    }

    pub fn replace_set_keys(&mut self, set_keys: Vec<String>) {
        self.applied.provenance.set_keys = set_keys;
    }

    pub fn renew_stamp(&mut self, now: Time) {
        self.stamp = Some(self.stamp.map_or(Stamp::first(now), |last| last.next(now)));
    }

    /// Makes a stamp that no node is ahead of, for a store that has gone back in time.
    pub fn overtake_stamps(&mut self, now: Time) {
        self.stamp = Some(
            self.stamp
                .map_or(Stamp::first(now), |last| last.of_new_lineage(now)),
        );
    }

    pub fn consent_to_corrections(&mut self) {
        self.consented_revision = Revision::LATEST;
    }

    /// Drops what belonged to a cluster that is given up.
    pub fn forget_cluster(&mut self) {
        self.restored_generation = 0;
        self.consented_revision = Revision::default();
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::Secret;

    use super::*;

    fn config(kubernetes: &str, record: &ClusterRecord) -> Config {
        let text = format!(
            "version: 1\nname: test\nkubernetes: {{{kubernetes}}}\n\
             pools: {{heads: {{roles: [control-plane, etcd]}}}}"
        );
        let spec = crate::check("spec", &text, &[]).unwrap().spec;
        let secrets = JoinSecrets {
            server_token: Secret::new("a"),
            agent_token: Secret::new("b"),
        };
        Config::load(Applied::placeholder(spec), secrets, record)
    }

    #[test]
    fn specs_are_numbered_on_from_a_restored_backup() {
        let record = ClusterRecord {
            restored_generation: 7,
            ..ClusterRecord::default()
        };
        let mut config = config("distro: kubeadm, version: v1.34.3", &record);
        for expected in [8, 9] {
            config.replace_spec(
                config.spec().clone(),
                Inputs::default(),
                Provenance::default(),
            );
            assert_eq!(config.generation(), expected);
        }
    }

    #[test]
    fn an_rke2_that_muster_does_not_start_is_founded_by_hand() {
        let rke2 = "distro: rke2, version: v1.35.7+rke2r1";
        assert!(!config(rke2, &ClusterRecord::default()).founds_by_hand());
        let unstarted = config(&format!("{rke2}, start: false"), &ClusterRecord::default());
        assert!(unstarted.founds_by_hand() && unstarted.lifecycle().is_none());
    }
}

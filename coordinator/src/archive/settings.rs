//! What the archive needs to know of the cluster, at one moment.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_core::model::{Inputs, Snapshot, Time};
use muster_core::spec::Spec;
use muster_proto::Digest;
use muster_proto::name::ClusterName;

use crate::control::{Control, Stopped};
use crate::secrets::Secrets;
use crate::snapshots::BucketAccess;

#[derive(Clone)]
pub struct Settings {
    pub secrets: Arc<Secrets>,
    pub(super) cluster: ClusterName,
    /// The hash of the cluster's CA. `None` until the coordinator has seen a cluster.
    pub(super) ca: Option<Digest>,
    /// `None` if the spec has no `snapshots`. Nothing is deleted then.
    pub(super) keep: Option<u32>,
    pub(super) bucket: Option<BucketAccess>,
    /// The snapshots that must stay, however old they are.
    pub spared: BTreeSet<String>,
    pub(super) now: Time,
}

impl Settings {
    pub fn new(
        secrets: Secrets,
        spec: &Spec,
        inputs: &Inputs,
        ca: Option<Digest>,
        now: Time,
    ) -> Self {
        Self {
            secrets: secrets.into(),
            cluster: spec.name.clone(),
            ca,
            keep: spec.snapshots.as_ref().map(|snapshots| snapshots.keep),
            bucket: BucketAccess::of(spec, inputs),
            spared: BTreeSet::new(),
            now,
        }
    }

    /// `None` while the coordinator has no spec.
    pub async fn read(control: &Control) -> Result<Option<Self>, Stopped> {
        let keys = control.keys.clone();
        control
            .read(move |state| {
                let planner = state.planner()?;
                let secrets = keys.borrow().as_ref()?.secrets.clone();
                let (spec, inputs) = planner.applied_spec();
                let ca = planner.cluster_identity();
                let mut settings = Self::new(secrets, spec, inputs, ca, state.now());
                settings
                    .spared
                    .extend(planner.snapshot_in_use().map(str::to_owned));
                Some(settings)
            })
            .await
    }

    pub fn has_bucket(&self) -> bool {
        self.bucket.is_some()
    }

    /// A cluster that was founded anew has the name of the lost one, but not its CA.
    pub(super) fn owns(&self, snapshot: &Snapshot) -> bool {
        snapshot.cluster == self.cluster && Some(snapshot.ca.id) == self.ca
    }
}

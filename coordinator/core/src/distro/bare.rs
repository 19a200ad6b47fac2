//! `distro: none`: machines that muster prepares without any Kubernetes of its own.

use muster_proto::v1::{Probe, Step};

use super::{Distro, Lifecycle, Target, Watch, config_layers};
use crate::model::{Membership, Probes};
use crate::render::haproxy::{self, Listener};
use crate::spec::{Problem, Spec};

pub struct Bare;

impl Distro for Bare {
    fn check(&self, spec: &Spec) -> Vec<Problem> {
        let used = config_layers(spec).filter(|(.., settings)| !settings.is_empty());
        used.map(|(path, ..)| {
            Problem::error(&path, "`distro: none` has no settings; remove them or name a distro")
        })
        .collect()
    }

    fn listeners(&self) -> &'static [Listener] {
        &[haproxy::API]
    }

    fn prepare(&self, _: &Target) -> Vec<Step> {
        Vec::new()
    }

    fn probes(&self, _: &Watch) -> Vec<Probe> {
        Vec::new()
    }

    fn membership(&self, _: Probes) -> Result<Membership, String> {
        Ok(Membership::Blank)
    }

    fn etcd_is_healthy(&self, _: Probes) -> bool {
        false
    }

    fn admin_kubeconfig(&self) -> Option<String> {
        None
    }

    fn lifecycle(&self) -> Option<&dyn Lifecycle> {
        None
    }
}

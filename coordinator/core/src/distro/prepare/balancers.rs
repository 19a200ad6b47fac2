//! The programs for `endpoint.floating` and `endpoint.local`.
//!
//! Installing them disturbs nothing, so these steps are not held from a running node. They could not
//! be: the node's plan waits for the programs, and no rollout begins on a node that is waiting.

use std::collections::BTreeMap;

use muster_proto::v1::Step;

use super::SCRIPT_SECONDS;
use crate::distro::Place;
use crate::model::Reason;
use crate::render::packages;
use crate::render::step::{self, StepExt};
use crate::render::templates::Scope;
use crate::spec::Role;

pub(super) fn steps(place: Place, scope: &Scope) -> Result<Vec<Step>, Reason> {
    let endpoint = &place.spec.endpoint;
    // Each is a package, and the program that makes it needless.
    let install = |name, wanted: &[&str]| packages::install(scope, name, &BTreeMap::new(), wanted);
    if place.pool.has(Role::LoadBalancer) {
        if endpoint.floating.is_some() {
            return install("floating-packages", &["keepalived keepalived", "curl curl"]);
        }
    } else if endpoint.local && place.pool.is_in_cluster() {
        let mut steps = install("local-balancer-packages", &["haproxy haproxy"])?;
        let script = include_str!("../../../scripts/haproxy-selinux.sh");
        let selinux = step::script("local-balancer-selinux", script, &[], SCRIPT_SECONDS);
        steps.push(selinux.on_change_of(&[]));
        return Ok(steps);
    }
    Ok(Vec::new())
}

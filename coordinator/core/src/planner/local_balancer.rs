//! `endpoint.local`: which nodes run a balancer for their own kubelet, and its backends.
//!
//! The balancer disturbs nothing, so it starts at once and follows the servers without consent, and
//! without an API. The kubelet moves to it, or away from it, only when the node joins or restarts.

use muster_proto::v1::Step;

use super::balancer;
use super::context::{Context, EnrolledNode};
use super::observed::FileState;
use crate::model::Reason;
use crate::render::local_balancer;
use crate::spec::Role;

/// What the plan of a node that is no load balancer has to follow.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Following {
    /// The node has no balancer.
    #[default]
    Nothing,
    /// The backends in the view.
    View,
    /// Its balancer also has a backend that the view lacks, which stays until more is known of
    /// that server.
    Servers,
}

/// Whether the node has a balancer of its own, or is to get one.
pub(super) fn concerns(cx: &Context, node: EnrolledNode) -> bool {
    node.pool.is_in_cluster()
        && !node.pool.has(Role::LoadBalancer)
        && (cx.spec().endpoint.local || node.journal_has(local_balancer::CONFIG_STEP))
}

pub(super) fn following(cx: &Context, node: EnrolledNode) -> Following {
    if !concerns(cx, node) {
        return Following::Nothing;
    }
    let present = node.observed().backends.present();
    let mut names = present.into_iter().flat_map(|backends| backends.keys());
    if names.all(|name| cx.view().backends.contains_key(name)) {
        Following::View
    } else {
        Following::Servers
    }
}

/// For a node that this [`concerns`].
pub(super) fn steps(cx: &Context, node: EnrolledNode) -> Result<Vec<Step>, Reason> {
    if !cx.spec().endpoint.local && !kubelet_may_use_it(cx, node) {
        return Ok(local_balancer::stop());
    }
    local_balancer::steps(
        &balancer::backends_of(cx, node)?,
        balancer::history_of(cx, node),
    )
    .map_err(|error| Reason::Unfit(format!("its HAProxy config cannot be made: {error}")))
}

fn kubelet_may_use_it(cx: &Context, node: EnrolledNode) -> bool {
    if cx.jobs.of_node(node.name).is_some() || node.is_running_a_task() {
        return true;
    }
    match &node.observed().running {
        // After a restart that has failed, the kubelet may have either address.
        FileState::Present(running) => running.local_balancer || running.settings.is_none(),
        FileState::Absent => node.has_joined(),
        FileState::Unknown | FileState::Damaged => true,
    }
}

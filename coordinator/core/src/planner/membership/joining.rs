//! The next move of a node that is on its way into the cluster.

use muster_proto::NodeName;

use super::credentials::Joiner;
use super::etcd;
use super::quorum::display_name;
use crate::model::{Credential, Intent, KubeNode, Kubelet, Membership, Reason, Time};
use crate::planner::admission::NAME_GRACE;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::observed::health;
use crate::planner::operations::versions;
use crate::planner::restoration;
use crate::planner::standing::Move;
use crate::spec::Role;

pub(crate) fn next_move(cx: &Context, node: EnrolledNode, now: Time) -> Result<Move, Reason> {
    restoration::check_none_under_way(cx)?;
    let by_password = cx
        .lifecycle()
        .is_some_and(|distro| distro.joins_by_password());
    let is_server = node.pool.is_server();
    // With split roles there is no API until a server without etcd has joined.
    let brings_first_api =
        by_password && is_server && cx.identity().is_some() && cx.view().observer.is_none();
    let listed = match health::listed_nodes(cx, now) {
        Ok(nodes) => nodes.get(node.name),
        Err(_) if brings_first_api => None,
        Err(reason) => return Err(reason),
    };

    let resume = node.membership() != Membership::Blank;
    if node.record.on_certificate && !node.record.approved && !resume {
        return Err(Reason::NotAdopted(node.name.clone()));
    }
    // A cleanup needs an API. So after a restore of split roles, one server takes its old Node over.
    let takes_node_over =
        brings_first_api && !node.pool.has(Role::Etcd) && cx.restorations.has_begun_epoch();
    if cx.cleanups.is_scheduled(node.name) && !takes_node_over {
        return Err(Reason::EvictionOfNamesake);
    }
    if !resume && let Some(predecessor) = dead_predecessor(cx, node, listed, now)? {
        return Ok(Move::CleanUp(predecessor));
    }
    // Only a Ready Node keeps a kubelet from being set up again.
    let registered = listed.is_some_and(|listed| listed.kubelet == Kubelet::Ready);
    if registered && !matches!(node.membership(), Membership::Joining { kubelet: true, .. }) {
        return Err(Reason::Predecessor(node.name.to_string()));
    }

    // A server brings its own API, so for it one other that has gone ahead is enough.
    let mut members = cx
        .with_role(Role::ControlPlane)
        .filter(|server| cx.is_member(*server));
    let may_go_ahead =
        is_server && (resume || members.any(|server| versions::is_current(cx, server)));
    if !may_go_ahead {
        versions::check_servers_are_current(cx)?;
    }
    if is_server {
        etcd::check_join(cx, node, now)?;
    }

    let joiner = if is_server {
        Joiner::Server
    } else {
        Joiner::Worker
    };
    let credential = match cx.credentials.usable(joiner, now) {
        _ if by_password => Credential::default(),
        Some(credential) => credential.clone(),
        None => return Ok(Move::Mint(joiner)),
    };
    Ok(Move::Run(Intent::Join {
        credential,
        resume,
        registered,
    }))
}

/// What the cluster still has under a blank node's name or address, once that is known to be dead.
/// The store may not know of it. `listed` is the Node of that name.
fn dead_predecessor(
    cx: &Context,
    node: EnrolledNode,
    listed: Option<&KubeNode>,
    now: Time,
) -> Result<Option<NodeName>, Reason> {
    let runs_etcd = node.pool.has(Role::Etcd);
    let members = if listed.is_some() || runs_etcd {
        etcd::view(cx, now)?.members
    } else {
        &[]
    };
    let member = members
        .iter()
        .find(|member| etcd::peer(node).owns(member) || member.address == node.record.address);
    let name = match member.map(display_name) {
        Some(name) => name.parse().map_err(|_| Reason::Predecessor(name))?,
        None if listed.is_some() => node.name.clone(),
        None => return Ok(None),
    };

    if cx.cleanups.is_scheduled(&name) {
        return Err(Reason::EvictionOf(name));
    }
    if cx.cleanups.has_just_finished(&name, now) {
        return Err(Reason::Lingering(name));
    }
    // Only a machine with an etcd pool's token may cause a member's removal.
    let is_entitled = member.is_none() || runs_etcd;
    let is_alive = name != *node.name && cx.fleet.is_connected(&name);
    if is_entitled && !is_alive && cx.node_list.has_lost(&name, NAME_GRACE, now) {
        Ok(Some(name))
    } else {
        Err(Reason::Predecessor(name.to_string()))
    }
}

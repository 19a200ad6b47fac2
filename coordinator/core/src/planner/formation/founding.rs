//! Decides who may found the cluster, on what evidence, and when it counts as founded.
//!
//! The store may have been lost, so an empty store proves nothing. Evidence comes from the nodes.

use std::time::Duration;

use muster_proto::{Digest, NodeName};

use super::rules;
use crate::model::{ClusterCa, Membership, Reason, Seen, Time};
use crate::planner::actions::Action;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::jobs::Owner;
use crate::planner::observed::health;
use crate::planner::standing::readiness;
use crate::planner::{Declined, Notice};
use crate::render::API_PORT;
use crate::spec::Role;

/// How long an unconfirmed founder may be away before it loses its grant.
const FOUNDER_SILENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Outcome {
    pub actions: Vec<Action>,
    /// Why nobody may found the cluster, while there is none.
    pub obstacle: Option<Reason>,
}

/// Confirms the cluster, or gives or withdraws the grant to found it.
pub(crate) fn decide(cx: &Context, now: Time) -> Outcome {
    let mut outcome = Outcome::default();
    let needs_founder = cx.lifecycle().is_some() || cx.config.founds_by_hand();
    if cx.identity().is_some() || cx.config.is_workers_only() || !needs_founder {
        return outcome;
    }
    if let Some((server, ca)) = find_confirmed(cx, now) {
        let notice = if cx.formation.is_founder(server) {
            Notice::Founded(ca.id)
        } else {
            Notice::Adopted(ca.id)
        };
        outcome
            .actions
            .push(Action::ConfirmCluster(server.clone(), ca));
        outcome.actions.push(Action::Announce(notice));
        return outcome;
    }

    if let Some(founder) = cx.formation.founder() {
        if !loses_grant(cx, founder, now) {
            return outcome;
        }
        outcome
            .actions
            .push(Action::EndJob(Owner::Node(founder.clone())));
        outcome
            .actions
            .push(Action::SetFailure(Owner::Node(founder.clone()), None));
        outcome.actions.push(Action::WithdrawFounding);
    } else if let Some(founder) = told_to_found_by_lost_store(cx) {
        outcome.actions.push(Action::ResumeFounding(founder));
        return outcome;
    }
    match choose_founder(cx) {
        Ok(founder) => outcome.actions.push(Action::GrantFounding(founder)),
        Err(reason) => outcome.obstacle = Some(reason),
    }
    outcome
}

/// Finds a server with a CA and a healthy etcd: a member of a cluster that was confirmed before,
/// or else the founder once it has finished.
fn find_confirmed(cx: &Context, now: Time) -> Option<(&NodeName, ClusterCa)> {
    let healthy = || {
        cx.with_role(Role::Etcd)
            .filter(|node| health::etcd_is_healthy(cx, *node, now))
    };
    let is_member = |node: &EnrolledNode| match node.membership() {
        Membership::Member { ca } => !cx.formation.is_foreign(ca),
        _ => false,
    };
    let has_founded = |node: &EnrolledNode| {
        cx.formation.is_founder(node.name)
            && matches!(
                node.membership(),
                Membership::Founding { finished: true, .. }
            )
            && check_no_cluster_among(cx, cx.nodes()).is_ok()
    };
    let server = healthy()
        .find(is_member)
        .or_else(|| healthy().find(has_founded))?;
    Some((server.name, server.observed().server().ca.clone()?))
}

/// A founder that is told by its config keeps the grant, since the config stays on its disk.
fn loses_grant(cx: &Context, founder: &NodeName, now: Time) -> bool {
    !cx.config.founds_by_hand()
        && candidates(cx).count() >= rules::majority(etcd_nodes(cx))
        && cx
            .node(founder)
            .is_some_and(|node| node.has_been_offline(FOUNDER_SILENCE, now))
}

/// Someone may be starting this node by hand right now, so the grant of a lost store stands.
fn told_to_found_by_lost_store(cx: &Context) -> Option<NodeName> {
    if !cx.config.founds_by_hand() {
        return None;
    }
    let mut servers = cx.with_role(Role::Etcd);
    let told = servers.find(|node| matches!(node.membership(), Membership::Founding { .. }))?;
    check_no_cluster_among(cx, cx.nodes()).ok()?;
    Some(told.name.clone())
}

fn etcd_nodes(cx: &Context) -> usize {
    cx.with_role(Role::Etcd)
        .count()
        .max(cx.spec().expected(Role::Etcd) as usize)
}

/// The etcd nodes that are known to be in no confirmed cluster, and to be making none.
fn candidates(cx: &Context) -> impl Iterator<Item = EnrolledNode<'_>> {
    cx.with_role(Role::Etcd)
        .filter(|node| {
            matches!(
                node.membership(),
                Membership::Blank | Membership::Founding { .. }
            )
        })
        .filter(|node| cx.jobs.of_node(node.name).is_none() && !node.is_running_a_task())
}

fn choose_founder(cx: &Context) -> Result<NodeName, Reason> {
    if cx.formation.awaits_restore {
        return Err(Reason::AwaitsRestore);
    }
    check_no_cluster_among(cx, cx.infrastructure())?;
    // The backup may be from just before its founder learnt that it was confirmed.
    let fits_backup = |node: &EnrolledNode| match (cx.formation.backed_up, node.membership()) {
        (None, _) => true,
        (Some(backed_up), Membership::Founding { ca, .. }) => ca == Some(backed_up),
        (Some(_), _) => false,
    };
    if cx.formation.backed_up.is_some() && !candidates(cx).any(|node| fits_backup(&node)) {
        return Err(Reason::ClusterInBackup);
    }
    check_enough_candidates(cx)?;
    check_no_cluster_among(cx, cx.nodes())?;
    if cx.nodes().any(|node| node.is_unheard()) {
        return Err(Reason::Inspecting);
    }
    if cx.spec().expected(Role::LoadBalancer) > 0 {
        first_prepared(cx, cx.with_role(Role::LoadBalancer))
            .unwrap_or(Err(Reason::NoEndpoint(Role::LoadBalancer)))?;
    }

    // One that has begun goes on. It may be what answers at the endpoint, so that is not asked.
    let begun = candidates(cx).filter(|node| node.membership() != Membership::Blank);
    if let Some(founder) = first_prepared(cx, begun.filter(fits_backup)) {
        return founder.map(|founder| founder.name.clone());
    }
    // Where an operator starts the founder, the first by name is the least surprising.
    let eligible = if cx.config.founds_by_hand() {
        1
    } else {
        usize::MAX
    };
    let founder =
        first_prepared(cx, candidates(cx).take(eligible)).unwrap_or(Err(Reason::Inspecting))?;
    check_endpoint_is_free(cx, founder)?;
    Ok(founder.name.clone())
}

pub(crate) fn check_no_cluster_among<'a>(
    cx: &Context,
    mut nodes: impl Iterator<Item = EnrolledNode<'a>>,
) -> Result<(), Reason> {
    let is_in_cluster = |node: &EnrolledNode| {
        cx.formation.is_own_cluster(node.record.seen)
            || matches!(node.membership(), Membership::Joining { ca: None, .. })
    };
    match nodes.find(is_in_cluster) {
        Some(node) => Err(Reason::ClusterExists(node.name.clone())),
        None => Ok(()),
    }
}

fn check_enough_candidates(cx: &Context) -> Result<(), Reason> {
    let needed = rules::candidates_needed(&cx.formation, etcd_nodes(cx));
    let present: Vec<_> = candidates(cx).map(|node| node.name).collect();
    if present.len() >= needed {
        return Ok(());
    }
    let absent: Vec<_> = cx
        .with_role(Role::Etcd)
        .filter(|node| !present.contains(&node.name))
        .map(|node| node.name.as_str())
        .collect();
    let missing = if absent.is_empty() {
        String::new()
    } else {
        format!(" (not {})", absent.join(", "))
    };
    Err(Reason::TooFewToFound {
        present: present.len(),
        needed,
        missing,
    })
}

/// Returns the first node that has applied its plan, or else why the very first has not. Returns
/// `None` if there are no nodes.
fn first_prepared<'a>(
    cx: &Context,
    nodes: impl Iterator<Item = EnrolledNode<'a>>,
) -> Option<Result<EnrolledNode<'a>, Reason>> {
    let mut first_obstacle = None;
    for node in nodes {
        match readiness::check(cx, node) {
            Ok(()) => return Some(Ok(node)),
            Err(halt) => first_obstacle.get_or_insert(halt.reason.behind(node.name)),
        };
    }
    first_obstacle.map(Err)
}

fn check_endpoint_is_free(cx: &Context, founder: EnrolledNode) -> Result<(), Reason> {
    let answers = |node: EnrolledNode| node.observed().server().endpoint_answers;
    if candidates(cx).any(|node| answers(node) == Some(true)) {
        let endpoint = cx
            .view()
            .endpoint
            .as_ref()
            .map(|host| host.with_port(API_PORT));
        return Err(Reason::EndpointTaken(endpoint.unwrap_or_default()));
    }
    if answers(founder) == Some(false) {
        Ok(())
    } else {
        Err(Reason::Inspecting)
    }
}

/// Whether a member's plan is whole and holds nothing back, so that the spec is its cluster's.
pub(crate) fn a_server_agrees_with_spec(cx: &Context) -> bool {
    cx.with_role(Role::Etcd)
        .filter(|node| cx.is_member(*node))
        .any(|node| {
            node.planned()
                .is_some_and(|planned| planned.obstacle.is_none() && planned.held.is_empty())
        })
}

/// The clusters that `cluster refound` gives up. It is refused while a server has their data.
pub(crate) fn lost_clusters(cx: &Context) -> Result<Vec<Digest>, Declined> {
    let mut servers = cx.with_role(Role::Etcd);
    if let Some(server) = servers.find(|node| node.is_connected() && cx.has_cluster_data(*node)) {
        return Err(Declined(format!(
            "{} still has the cluster's data; see `muster cluster recover`, or shut it down first",
            server.name
        )));
    }
    let on_disks = cx.nodes().filter_map(|node| match node.record.seen {
        Seen::In(ca) if !cx.formation.is_foreign(ca) => Some(ca),
        _ => None,
    });
    let lost: Vec<_> = on_disks
        .chain(cx.identity())
        .chain(cx.formation.backed_up)
        .collect();
    if lost.is_empty() {
        let why = "there is no cluster to give up; `muster status` says what founding waits for";
        return Err(Declined(why.to_owned()));
    }
    Ok(lost)
}

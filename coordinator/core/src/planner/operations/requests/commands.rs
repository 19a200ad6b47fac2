//! `muster node reboot`, `restart`, `drain` and `resume`, and `muster rollout cancel`.

use std::collections::BTreeSet;

use muster_proto::{NodeName, PoolName};

use super::can_drain;
use crate::distro::services;
use crate::model::{Operation, Purpose, Request, RolloutStage, Time};
use crate::planner::actions::Action;
use crate::planner::assignment::target;
use crate::planner::commands::Answer;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::operations::{consent, rollout};
use crate::planner::{Declined, disruption, hardware, jobs, restoration};
use crate::spec::Role;

/// The nodes that a command is for.
pub enum Selection {
    Nodes(BTreeSet<NodeName>),
    Pool(PoolName),
}

pub(crate) fn select<'a>(
    cx: &'a Context,
    selection: &Selection,
) -> Result<Vec<EnrolledNode<'a>>, Declined> {
    let nodes: Vec<_> = match selection {
        Selection::Nodes(names) => {
            let find = |name| cx.node(name).ok_or_else(|| Declined::unknown_node(name));
            names.iter().map(find).collect::<Result<_, _>>()?
        }
        Selection::Pool(pool) => cx
            .nodes()
            .filter(|node| node.record.pool == *pool)
            .collect(),
    };
    match selection {
        _ if !nodes.is_empty() => Ok(nodes),
        Selection::Pool(pool) => Err(Declined(format!(
            "no node is in a pool named {pool}; `muster status` lists the pools"
        ))),
        Selection::Nodes(_) => Err(Declined("name a node, or a pool with --pool".to_owned())),
    }
}

/// The name of one node, or the number of several.
pub(crate) fn subject(nodes: &[EnrolledNode]) -> String {
    match nodes {
        [only] => only.name.to_string(),
        _ => format!("{} nodes", nodes.len()),
    }
}

/// Nothing is asked of any node unless all of them can do it.
pub(crate) fn request(
    cx: &Context,
    selection: &Selection,
    request: Request,
    now: Time,
) -> Result<Answer, Declined> {
    let is_drain = request.operation == Operation::Drain;
    // A reboot that waited for an absent machine could come long after anyone expects it.
    let is_left_out = |node: &EnrolledNode| {
        let is_being_repaired =
            matches!(selection, Selection::Pool(_)) && cx.operations.is_in_maintenance(node.name);
        !is_drain && (!node.is_connected() || is_being_repaired)
    };
    let (left_out, nodes): (Vec<_>, Vec<_>) =
        select(cx, selection)?.into_iter().partition(is_left_out);
    if nodes.is_empty() {
        return Err(Declined(format!(
            "nothing is done to {}, whose agent is not connected or which is in maintenance; `muster status` says which",
            subject(&left_out)
        )));
    }
    if is_drain {
        check_one_server_at_most(cx, &nodes)?;
    }

    let mut actions = Vec::new();
    for node in &nodes {
        check(cx, *node, request, now)?;
        actions.extend(ask(cx, *node, request));
    }
    let mut message = announce(&nodes, request.operation);
    if !left_out.is_empty() {
        message += &format!(
            " Left out, since not connected or in maintenance: {}.",
            subject(&left_out)
        );
    }
    if is_drain && !can_drain(cx) && nodes.iter().any(|node| node.pool.is_in_cluster()) {
        message += " muster runs no server of this cluster, so it evicts no pod and guards no quorum. Do both yourself.";
    }
    if nodes.iter().any(|node| is_only_way_to_api(cx, *node)) {
        message +=
            " The cluster has too few machines of that role, so its API is down while this one is.";
    }
    Ok(Answer::new(message, actions))
}

/// A silent server may still vote, so the cluster can spare only one for maintenance in any case.
fn check_one_server_at_most(cx: &Context, nodes: &[EnrolledNode]) -> Result<(), Declined> {
    let is_going = |server: &EnrolledNode| {
        cx.operations.awaits_drain(server.name)
            || cx.operations.is_in_maintenance(server.name)
            || nodes.iter().any(|node| node.name == server.name)
    };
    let going = Vec::from_iter(
        cx.servers()
            .filter(is_going)
            .map(|server| server.name.as_str()),
    );
    if going.len() > 1 && nodes.iter().any(|node| node.pool.is_server()) {
        return Err(Declined(format!(
            "{} would be in maintenance together, and the cluster can spare one server; take them one after another",
            going.join(" and ")
        )));
    }
    Ok(())
}

fn check(cx: &Context, node: EnrolledNode, request: Request, now: Time) -> Result<(), Declined> {
    let refuse = |why: &str| Err(Declined(format!("{} {why}", node.name)));
    let purpose = cx.operations.step_of(node.name).map(|step| step.purpose);
    if matches!(purpose, Some(Purpose::Remove | Purpose::Reset)) {
        return refuse("is leaving the cluster; ask again after `muster wait`");
    }
    if purpose == Some(Purpose::Change) && disruption::has_failed(cx, node, now) {
        return refuse(
            "has failed in the rollout; apply the earlier spec, or mend it with `muster exec` and run `muster node retry`",
        );
    }
    if restoration::is_superseded(cx, node) {
        return refuse(
            "has data from before the cluster was restored; `muster explain` says what to do with it",
        );
    }
    let earlier = cx.operations.request_of(node.name).map(|it| it.operation);
    if earlier.is_some_and(|earlier| earlier != request.operation) {
        return refuse(
            "waits for another operation; ask again after `muster wait`, or after `muster rollout cancel`",
        );
    }
    let has_pods = node.pool.is_in_cluster() && node.has_joined();
    match request.operation {
        Operation::Drain => Ok(()),
        _ if node.is_sandboxed() => {
            refuse("runs under --root, where nothing is started or rebooted")
        }
        _ if request.evicts_pods && node.pool.rollout.drain && has_pods && !can_drain(cx) => {
            refuse(
                "cannot be drained, since muster runs no server of its cluster; drain it yourself, and add --no-drain",
            )
        }
        Operation::Restart if node.pool.is_in_cluster() && !has_pods => refuse(
            "has not joined, so it has no Kubernetes to restart; `muster node retry` tries its join again",
        ),
        Operation::Restart if services::names(target::place(cx, node)).is_empty() => {
            refuse("runs no service of muster's; restart your own with `muster exec`")
        }
        Operation::Reboot | Operation::Restart => Ok(()),
    }
}

fn ask(cx: &Context, node: EnrolledNode, request: Request) -> Vec<Action> {
    let name = node.name;
    let is_drain = request.operation == Operation::Drain;
    let purpose = cx.operations.step_of(name).map(|step| step.purpose);
    let is_under_way = purpose == Some(Purpose::Requested(request.operation))
        && cx.jobs.failure_of_node(name).is_none();
    let is_draining = matches!(
        cx.operations.stage_of(name),
        Some(RolloutStage::Draining(_))
    );
    if is_under_way && is_draining && !request.evicts_pods {
        let without_drain = Action::SetRequest(name.clone(), Some(request));
        return vec![Action::SetRolloutStep(name.clone(), None), without_drain];
    }
    if is_under_way || (is_drain && cx.operations.is_in_maintenance(name)) {
        return Vec::new();
    }
    let request = Request {
        evicts_pods: is_drain || (request.evicts_pods && node.pool.rollout.drain),
        ..request
    };
    let mut actions = vec![Action::SetRequest(name.clone(), Some(request))];
    // An earlier request that has left the node unhealthy makes way for this one.
    if matches!(purpose, Some(Purpose::Requested(_)))
        && cx.operations.stage_of(name) == Some(&RolloutStage::Settling)
    {
        actions.push(Action::SetRolloutStep(name.clone(), None));
    }
    // A machine that is off already is drained when it comes back.
    if is_drain && !node.is_connected() {
        actions.push(Action::BeginMaintenance(name.clone()));
    }
    actions
}

fn announce(nodes: &[EnrolledNode], operation: Operation) -> String {
    let subject = subject(nodes);
    let order = if nodes.len() > 1 { ", in turn" } else { "" };
    match operation {
        Operation::Reboot => {
            format!("{subject} will be rebooted{order}; `muster wait` follows that.")
        }
        Operation::Restart => {
            format!(
                "the services of {subject} will be restarted{order}; `muster wait` follows that."
            )
        }
        Operation::Drain => format!(
            "{subject} will be drained{order} for maintenance; switch a machine off once `muster wait` has returned."
        ),
    }
}

fn is_only_way_to_api(cx: &Context, node: EnrolledNode) -> bool {
    // Two etcd members have no quorum without either.
    let needed = [
        (Role::LoadBalancer, 2),
        (Role::ControlPlane, 2),
        (Role::Etcd, 3),
    ];
    needed
        .into_iter()
        .any(|(role, count)| node.pool.has(role) && cx.with_role(role).count() < count)
}

/// Ends maintenance, also where its drain has not finished, and clears hardware faults.
pub(crate) fn resume(cx: &Context, selection: &Selection) -> Result<Answer, Declined> {
    let mut resumed = Vec::new();
    let mut cleared = Vec::new();
    let mut actions = Vec::new();
    for node in select(cx, selection)? {
        let name = node.name;
        let before = actions.len();
        if cx
            .operations
            .request_of(name)
            .is_some_and(|it| it.operation == Operation::Drain)
        {
            actions.push(Action::SetRequest(name.clone(), None));
        }
        if cx
            .operations
            .step_of(name)
            .is_some_and(|it| it.purpose == Purpose::Requested(Operation::Drain))
        {
            actions.push(Action::SetRolloutStep(name.clone(), None));
        }
        if cx.operations.is_in_maintenance(name) {
            actions.push(Action::EndMaintenance(name.clone()));
        }
        if actions.len() > before {
            resumed.push(node);
        }
        let clearing = hardware::response::resume(cx, node);
        if !clearing.is_empty() {
            cleared.push(node);
            actions.extend(clearing);
        }
    }
    let mut done = Vec::new();
    if !resumed.is_empty() {
        done.push(format!(
            "the maintenance of {} has ended",
            subject(&resumed)
        ));
    }
    if !cleared.is_empty() {
        done.push(format!(
            "the hardware of {} is taken to be sound, until a check finds a fault again",
            subject(&cleared)
        ));
    }
    let message = if done.is_empty() {
        "none of these nodes is in maintenance, or has a hardware fault".to_owned()
    } else {
        format!(
            "{}; `muster wait` follows the way back into service",
            done.join(", and ")
        )
    };
    Ok(Answer::new(message, actions))
}

/// Withdraws all consent and every request. A node that is being changed or rebooted goes on, since
/// half a change is worse than a whole one.
pub(crate) fn cancel(cx: &Context, now: Time) -> Answer {
    let mut actions = consent::withdraw_all(cx);
    let mut spared = Vec::new();
    let mut unfinished = Vec::new();
    for node in cx.nodes() {
        let name = node.name;
        // A node that was away when its maintenance began is still to be drained.
        if cx.operations.is_in_maintenance(name) && cx.operations.awaits_drain(name) {
            continue;
        }
        let has_request = cx.operations.request_of(name).is_some();
        if has_request {
            actions.push(Action::SetRequest(name.clone(), None));
        }
        let has_begun = cx.operations.is_changing(name);
        match cx.operations.step_of(name).map(|step| step.purpose) {
            None if has_request || rollout::awaits_step(cx, node) => spared.push(node),
            None
            | Some(Purpose::Remove | Purpose::Reset | Purpose::Renew | Purpose::Quarantine) => {}
            Some(Purpose::Requested(_)) if !has_begun || disruption::has_failed(cx, node, now) => {
                actions.push(jobs::node::clear_failure(name));
                actions.push(Action::SetRolloutStep(name.clone(), None));
                spared.push(node);
            }
            // Without its consent, such a step ends by itself.
            Some(Purpose::Change) if !has_begun => spared.push(node),
            Some(Purpose::Change | Purpose::Requested(_)) => unfinished.push(node),
        }
    }

    let mut message = if spared.is_empty() {
        "no node waits for its turn.".to_owned()
    } else {
        format!(
            "the rollout is cancelled for {}. Changes stay held until `muster apply --yes`.",
            subject(&spared)
        )
    };
    if !unfinished.is_empty() {
        message += &format!(
            " It has gone too far to be called off on {}.",
            subject(&unfinished)
        );
    }
    Answer::new(message, actions)
}

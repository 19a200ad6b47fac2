//! `node approve`: lets a pending machine in, or lets a node keep a place that it is about to lose.

use std::net::IpAddr;

use muster_proto::{Digest, NodeName, PoolName};

use super::{PendingMachine, revocations};
use crate::model::{Reason, Revocation, Time};
use crate::planner::actions::Action;
use crate::planner::commands::Answer;
use crate::planner::context::Context;
use crate::planner::fleet::Enrolment;
use crate::planner::membership::cleanups;
use crate::planner::operations::removal;
use crate::planner::{Declined, Notice};

pub(crate) fn approve(
    cx: &Context,
    name: &NodeName,
    address: Option<IpAddr>,
    now: Time,
) -> Result<Answer, Declined> {
    let pending = cx.admissions.find_pending(name, address)?;
    if let Some(removal) = cx
        .cleanups
        .removal_meant_by(name, pending.map(|(key, _)| key))
    {
        check_pool_exists(cx, &removal.record.pool)?;
        let message = format!("the removal of {name} is undone");
        return Ok(Answer::new(message, [Action::UndoRemoval(name.clone())]));
    }
    match pending {
        Some((key, machine)) => let_in(cx, key, machine),
        None => keep_enrolled(cx, name, now),
    }
}

fn check_pool_exists(cx: &Context, pool: &PoolName) -> Result<(), Declined> {
    if cx.spec().pools.contains_key(pool) {
        Ok(())
    } else {
        Err(Declined(Reason::NoSuchPool(pool.clone()).to_string()))
    }
}

fn let_in(cx: &Context, key: Digest, machine: &PendingMachine) -> Result<Answer, Declined> {
    let PendingMachine { name, pool, .. } = machine;
    check_pool_exists(cx, pool)?;
    let mut actions = Vec::new();
    if let Some(holder) = cx.node(name) {
        // These reasons come only after the holder of the name has been found dead.
        let waits_for_approval_alone = matches!(
            machine.reason,
            Reason::NeedsApproval(_) | Reason::OutsideAllowed { .. }
        );
        if !waits_for_approval_alone || holder.is_connected() {
            return Err(Declined(format!(
                "the name belongs to the machine at {}; run `muster node remove {name}` first",
                holder.address_text()
            )));
        }
        actions.extend(cleanups::revoke_and_clean_up(
            cx,
            holder,
            Revocation::Deliberate,
        ));
    }
    let enrolment = Enrolment {
        approved: true,
        returning: machine.returning,
        machine_ids: machine.machine_ids.clone(),
        ..Enrolment::new(key, pool.clone())
    };
    actions.push(Action::Enrol(name.clone(), Box::new(enrolment)));
    actions.push(Action::Announce(Notice::Admitted(
        name.clone(),
        pool.clone(),
    )));
    Ok(Answer::new(
        format!("{name} is admitted to pool {pool}"),
        actions,
    ))
}

/// For a node that has a place, and is about to lose it or may not use it.
fn keep_enrolled(cx: &Context, name: &NodeName, now: Time) -> Result<Answer, Declined> {
    if let Some(node) = cx.node(name) {
        if let Some(answer) = removal::call_off(cx, node, now) {
            return answer;
        }
        let is_unadopted = node.record.on_certificate && !node.record.approved;
        if is_unadopted || revocations::may_have_been_removed(cx, node) {
            let message = format!("{name} keeps its place");
            return Ok(Answer::new(message, [Action::Approve(name.clone())]));
        }
    }
    Err(Declined(format!(
        "no machine named {name} is pending; see `muster status`"
    )))
}

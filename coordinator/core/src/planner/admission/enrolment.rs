//! Answers a machine that asks for a place, by giving the policy the facts that it needs.

use std::net::IpAddr;
use std::time::Duration;

use muster_proto::token::Claims;
use muster_proto::{NodeName, PoolName};

use super::policy::{self, Evidence, NameHolder, Request};
use super::{Admission, Application, Issuer, NAME_GRACE, PendingMachine, Refusal};
use crate::model::{Reason, Revocation, Time};
use crate::planner::actions::Action;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::fleet::{Enrolment, REBOOT_PATIENCE};
use crate::planner::membership::cleanups;
use crate::planner::restoration;
use crate::spec::Naming;

/// How long a node must be dead before a machine with another name, which may be a spare, takes
/// its place.
const PLACE_GRACE: Duration = REBOOT_PATIENCE;

pub(crate) fn decide(
    cx: &Context,
    application: Application,
    issuer: Issuer,
    now: Time,
) -> Result<(Admission, Vec<Action>), Refusal> {
    let key = application.key;
    cx.admissions.check_not_revoked(key)?;
    if let Some(known) = cx.fleet.name_of(key).and_then(|name| cx.node(name)) {
        let admission = Admission::Admitted {
            pool: known.record.pool.clone(),
            name: known.name.clone(),
        };
        return Ok((admission, Vec::new()));
    }

    let (pool, name, place) = choose_place(cx, &application, issuer, now)?;
    let returning = application.previous.is_some();
    let predecessor = match place {
        Ok(predecessor) => predecessor,
        Err(reason) => {
            let machine = PendingMachine {
                name,
                pool,
                address: application.address.unwrap_or(application.source),
                machine_ids: application.machine_ids,
                returning,
                reason: reason.clone(),
                first_call: now,
                last_call: now,
            };
            return Ok((Admission::Pending(reason), vec![Action::Hold(key, machine)]));
        }
    };

    let mut actions = Vec::new();
    if let Some(dead) = predecessor.and_then(|name| cx.node(&name)) {
        actions.extend(cleanups::revoke_and_clean_up(cx, dead, Revocation::Routine));
    }
    let enrolment = Enrolment {
        returning,
        on_certificate: needs_certificate(cx, &application, now),
        machine_ids: application.machine_ids,
        ..Enrolment::new(key, pool.clone())
    };
    actions.push(Action::Enrol(name.clone(), Box::new(enrolment)));
    Ok((Admission::Admitted { pool, name }, actions))
}

/// The dead node that a machine replaces, if any, or why the machine must wait.
type Place = Result<Option<NodeName>, Reason>;

fn choose_place(
    cx: &Context,
    application: &Application,
    issuer: Issuer,
    now: Time,
) -> Result<(PoolName, NodeName, Place), Refusal> {
    let source = application.source;
    if let Some((pool, name)) = cx.cleanups.place_before_removal(application.key) {
        return Ok((pool, name.clone(), Err(Reason::RemovalPending(name))));
    }
    if let Some((pool, name)) = application.previous.clone() {
        let name = restoration::name_of_returning(cx, &pool, name, application.key, now);
        let place = evidence_of_returning(cx, application, issuer, &pool, &name, now)
            .and_then(|evidence| find_place(cx, &pool, &name, source, evidence, now));
        return Ok((pool, name, place));
    }

    let claims = application.token.clone().map_err(Refusal::Token)?;
    let wants_fqdn = cx
        .spec()
        .pools
        .get(&claims.pool)
        .is_some_and(|pool| pool.names == Naming::Fqdn);
    let name = match &application.full_name {
        Some(full_name) if wants_fqdn => full_name.clone(),
        _ => application.name.clone(),
    };
    let pool = pool_of_token(cx, claims, &name, now)?;
    let place = if wants_fqdn && application.full_name.is_none() {
        Err(Reason::NoFqdn)
    } else {
        find_place(cx, &pool, &name, source, Evidence::Credential, now)
    };
    Ok((pool, name, place))
}

/// A certificate shows only that the machine once had a place, however long ago. One from a CA that
/// is being replaced may be forged, with any Node's name in it, and so shows nothing.
fn evidence_of_returning(
    cx: &Context,
    application: &Application,
    issuer: Issuer,
    pool: &PoolName,
    name: &NodeName,
    now: Time,
) -> Result<Evidence, Reason> {
    if cx.admissions.absent_keys.get(&application.key) == Some(pool) {
        return Ok(Evidence::EarlierPlace);
    }
    let nodes = cx.node_list.fresh(now);
    match issuer {
        Issuer::Trusted if nodes.is_some_and(|nodes| nodes.contains_key(name)) => {
            Ok(Evidence::EarlierPlace)
        }
        Issuer::Trusted => Ok(Evidence::Credential),
        Issuer::Outgoing if has_token_for(cx, application, pool, name, now) => {
            Ok(Evidence::Credential)
        }
        Issuer::Outgoing => Err(Reason::OutgoingCertificate(name.clone())),
    }
}

fn has_token_for(
    cx: &Context,
    application: &Application,
    pool: &PoolName,
    name: &NodeName,
    now: Time,
) -> bool {
    let claims = application.token.clone();
    claims.is_ok_and(|claims| pool_of_token(cx, claims, name, now).as_ref() == Ok(pool))
}

/// Whether only a lost store's certificate lets the machine in, so that its token would not.
fn needs_certificate(cx: &Context, application: &Application, now: Time) -> bool {
    let Some((pool, name)) = &application.previous else {
        return false;
    };
    !has_token_for(cx, application, pool, name, now)
        || find_place(
            cx,
            pool,
            name,
            application.source,
            Evidence::Credential,
            now,
        )
        .is_err()
}

fn pool_of_token(
    cx: &Context,
    claims: Claims,
    name: &NodeName,
    now: Time,
) -> Result<PoolName, Refusal> {
    let oldest = cx
        .spec()
        .pools
        .get(&claims.pool)
        .map_or(0, |pool| pool.token_generation);
    policy::check_token(claims, oldest, name, now)
}

fn find_place(
    cx: &Context,
    pool: &PoolName,
    name: &NodeName,
    source: IpAddr,
    evidence: Evidence,
    now: Time,
) -> Place {
    let settings = cx
        .spec()
        .pools
        .get(pool)
        .ok_or_else(|| Reason::NoSuchPool(pool.clone()))?;
    let name_holder = cx.node(name).map(|holder| {
        let address = holder.address_text();
        if holder.record.pool != *pool {
            NameHolder::InOtherPool(holder.record.pool.clone())
        } else if holder.is_connected() {
            NameHolder::Connected { address }
        } else if is_dead(cx, holder, NAME_GRACE, now) {
            NameHolder::Dead
        } else {
            NameHolder::Silent { address }
        }
    });
    let find_dead = || {
        let mut offline = cx.offline().filter(|node| node.record.pool == *pool);
        offline
            .find(|node| is_dead(cx, *node, PLACE_GRACE, now))
            .map(|node| node.name.clone())
    };
    let pool_size = cx.fleet.pool_size(pool) - restoration::count_without_place(cx, pool);
    policy::find_place(
        settings,
        Request {
            name,
            source,
            evidence,
            name_holder,
            pool_size,
        },
        find_dead,
    )
}

/// A silent agent alone proves nothing about a node that the cluster may know.
pub(crate) fn is_dead(cx: &Context, node: EnrolledNode, grace: Duration, now: Time) -> bool {
    node.has_been_offline(grace, now)
        && node.reboot_under_way(now).is_none()
        && (!cx.cluster_may_know(node) || cx.node_list.has_lost(node.name, grace, now))
}

//! `muster certs renew` and `muster certs cancel`.

use muster_proto::NodeName;

use super::{can_reach, has_work, is_under_way, step, timing_of};
use crate::model::{Intent, PastRenewal, Time};
use crate::planner::actions::Action;
use crate::planner::commands::Answer;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::{Declined, disruption};
use crate::spec::Renew;

fn counted(nodes: usize) -> String {
    match nodes {
        1 => "1 node".to_owned(),
        _ => format!("{nodes} nodes"),
    }
}

/// Asks for the renewal of these nodes, or of all if there are no `names`.
pub(crate) fn renew(cx: &Context, names: &[NodeName], now: Time) -> Result<Answer, Declined> {
    if cx.lifecycle().is_none() {
        let why = "muster did not start this cluster's Kubernetes, so it cannot renew its \
                   certificates; use the distro's own commands";
        return Err(Declined(why.to_owned()));
    }
    disruption::renewal::check_cas(cx, now).map_err(|why| Declined(why.to_string()))?;

    let mut members = Vec::new();
    for name in names {
        let node = cx.node(name).ok_or_else(|| Declined::unknown_node(name))?;
        if !is_or_was_member(cx, node) {
            return Err(Declined(format!(
                "{name} is no member of the cluster, so it has no certificates to renew"
            )));
        }
        members.push(node);
    }
    if names.is_empty() {
        members.extend(cx.nodes().filter(|node| is_or_was_member(cx, *node)));
    }
    if members.is_empty() {
        let why = "no node is in a cluster yet, so there are no certificates to renew";
        return Err(Declined(why.to_owned()));
    }
    members.sort_by_key(|node| node.name);
    members.dedup_by_key(|node| node.name);

    let (chosen, sound): (Vec<EnrolledNode>, Vec<_>) = members
        .into_iter()
        .partition(|node| timing_of(*node, now).is_none_or(|timing| has_work(timing, now)));
    let away = chosen.iter().filter(|node| !node.is_connected()).count();

    let mut message = match chosen.len() - away {
        0 => "no certificate is being renewed now.".to_owned(),
        present => format!(
            "the certificates of {} are being renewed, and no pod is evicted; `muster wait` follows that.",
            counted(present)
        ),
    };
    if away > 0 {
        message += &format!(" The request is kept for {} not connected.", counted(away));
    }
    if !sound.is_empty() {
        message += &format!(
            " Kubelets renew their own, so nothing is done on {}.",
            counted(sound.len())
        );
    }
    let requests = chosen
        .iter()
        .map(|node| Action::RequestRenewal(node.name.clone()));
    Ok(Answer::new(message, Vec::from_iter(requests)))
}

fn is_or_was_member(cx: &Context, node: EnrolledNode) -> bool {
    if node.report().is_some() {
        can_reach(cx, node)
    } else {
        node.record.running.is_some() || cx.has_cluster_data(node)
    }
}

/// Withdraws every request, and gives up the renewals that are under way.
pub(crate) fn cancel(cx: &Context, now: Time) -> Answer {
    let mut actions = Vec::new();
    let mut nodes = 0;
    for node in cx.nodes() {
        let name = node.name;
        if !node.record.renewal.requested && !is_under_way(cx, name) {
            continue;
        }
        nodes += 1;
        actions.push(Action::WithdrawRenewal(name.clone()));
        if !is_under_way(cx, name) {
            continue;
        }
        let has_failed = cx.jobs.failure_of_node(name).is_some();
        if has_failed || matches!(cx.jobs.intent_of_node(name), Some(Intent::Renew(_))) {
            // Without this, the node's disk would have the renewal finished at once.
            let past = PastRenewal {
                at: now,
                replaced: None,
                failure: Some("an operator cancelled it".to_owned()),
            };
            actions.push(Action::NoteRenewal(name.clone(), past));
        }
        actions.extend(step::end(name));
    }
    let mut message = match nodes {
        0 => "no renewal is under way".to_owned(),
        _ => format!("the renewal of {} is cancelled", counted(nodes)),
    };
    if cx.spec().certificates.renew == Renew::Automatic {
        message += "; those that are due go on until the spec says `certificates.renew: manual`";
    }
    Answer::new(message, actions)
}

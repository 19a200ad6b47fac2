//! Puts what a test has found into its nodes' records.

use muster_proto::NodeName;

use super::run::Run;
use super::tournament::Judgement;
use crate::model::{FabricRecord, PortResult, PortVerdict, Time, Untested};
use crate::planner::Notice;
use crate::planner::actions::Action;
use crate::planner::context::Context;
use crate::render::fabric;

pub(super) fn note_untested(cx: &Context, name: NodeName, why: Untested, now: Time) -> Action {
    let before = cx.fabric_tests.record_of(&name);
    let record = FabricRecord {
        untested: Some(why),
        request: None,
        tried: now,
        failures: before.failures.saturating_add(1),
        ..before.clone()
    };
    Action::SetFabric(name, Box::new(record))
}

pub(super) fn of_run(cx: &Context, run: &Run, now: Time) -> Vec<Action> {
    let mut judgements = run.tournament.judgements();
    let mut actions = Vec::new();
    for (name, participant) in &run.participants {
        let mut record = cx.fabric_tests.record_of(name).clone();
        let mut own = judgements.remove(name).unwrap_or_default();
        for judgement in own.values_mut() {
            if participant.has_work && judgement.verdict == PortVerdict::Slow {
                judgement.verdict = PortVerdict::Undecided;
                judgement.detail = "the node's work shares the link".to_owned();
            }
        }
        // A partner that has met only bad ports has shown nothing about itself.
        own.retain(|_, it| participant.is_subject || is_settled(it.verdict));
        let is_whole = own.len() == participant.ports.len();
        let is_news = !own.is_empty();
        for (rail, judgement) in own {
            if let Some(port) = participant.ports.get(&rail) {
                keep(
                    &mut record,
                    result(fabric::name_of(port), rail, judgement, now),
                );
            }
        }
        if is_news {
            record.untested = None;
        }
        if participant.is_subject {
            let failed =
                Vec::from_iter(record.ports.iter().filter(|it| !it.verdict.lets_node_in()));
            let is_proven = is_whole && failed.is_empty();
            let summary = match &failed[..] {
                [] if is_whole => "its ports have passed".to_owned(),
                [] => "it was cut short".to_owned(),
                failed => Vec::from_iter(failed.iter().map(ToString::to_string)).join(", and "),
            };
            actions.push(Action::Announce(Notice::FabricTested(
                name.clone(),
                summary,
            )));
            if !is_whole {
                record.untested = Some(Untested::CutShort);
            }
            record.is_waived &= !is_news;
            record.request = None;
            record.tried = now;
            record.failures = if is_proven {
                0
            } else {
                record.failures.saturating_add(1)
            };
        }
        actions.push(Action::SetFabric(name.clone(), Box::new(record)));
    }
    actions
}

fn is_settled(verdict: PortVerdict) -> bool {
    verdict == PortVerdict::Passed || verdict.condemns()
}

fn result(name: String, rail: u32, judgement: Judgement, at: Time) -> PortResult {
    PortResult {
        name,
        rail,
        verdict: judgement.verdict,
        best: judgement.best,
        median_mbps: judgement.median_mbps,
        mark_mbps: judgement.mark_mbps,
        detail: judgement.detail,
        at,
    }
}

/// A port that is known to be bad stays so until it has passed. One that has failed in any way is
/// not let in for lack of a partner.
fn keep(record: &mut FabricRecord, result: PortResult) {
    let is_same = |other: &PortResult| other.name == result.name || other.rail == result.rail;
    let knows_better = |earlier: &PortResult| {
        result.verdict == PortVerdict::Untested
            || (earlier.verdict.condemns() && !is_settled(result.verdict))
    };
    if record
        .ports
        .iter()
        .any(|it| it.name == result.name && knows_better(it))
    {
        return;
    }
    record.ports.retain(|earlier| !is_same(earlier));
    record.ports.push(result);
    record.ports.sort_by_key(|port| port.rail);
}

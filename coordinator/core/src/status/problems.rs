//! Groups the nodes that need attention by their causes, with the root causes first.

use std::collections::HashMap;

use muster_proto::NodeName;
use muster_proto::v1::{Phase, PoolStatus, Problem, WatchRequest};

use super::chain::Chain;
use super::is_asked;
use super::rows::Row;
use crate::model::{Cause, Reason, Time};
use crate::planner::{Context, addons};

const NAMES_IN_A_PROBLEM: usize = 20;
/// Nodes write their reasons, so there can be as many groups as nodes.
const MOST_GROUPS: usize = 100;

/// Nodes with the same trouble. The first of them speaks for all.
struct Group<'a> {
    first: &'a Row<'a>,
    chain: Chain,
    names: Vec<&'a NodeName>,
}

/// `rows` come in the order in which causes lie.
pub(super) fn find(
    cx: &Context,
    request: &WatchRequest,
    pools: &[PoolStatus],
    rows: &[Row],
    now: Time,
) -> Vec<Problem> {
    let troubled = rows
        .iter()
        .filter(|row| is_asked(request, &row.status.pool) && has_problem(row));
    let groups = merge_consequences(group(cx, troubled, now));

    let mut problems: Vec<_> = groups
        .into_iter()
        .map(|group| (cause_of(group.first), problem_of(group)))
        .collect();
    for pool in pools.iter().filter(|pool| is_asked(request, &pool.name)) {
        problems.extend(absentees(cx, pool).map(|problem| (Some(Cause::NeverCalled), problem)));
    }
    problems.extend(failed_addon(cx).map(|problem| (Some(Cause::AddOn), problem)));

    problems.sort_by_key(|(cause, problem)| {
        (
            problem.consequence,
            urgency(problem.phase()),
            *cause != Some(Cause::NeverCalled),
        )
    });
    problems.into_iter().map(|(_, problem)| problem).collect()
}

fn urgency(phase: Phase) -> u8 {
    match phase {
        Phase::Failed => 0,
        Phase::Pending => 1,
        Phase::Waiting => 2,
        _ => 3,
    }
}

fn cause_of(row: &Row) -> Option<Cause> {
    row.reason.as_ref().map(Reason::kind)
}

/// Work in progress is no problem. A remark on a ready node is one.
fn has_problem(row: &Row) -> bool {
    match cause_of(row) {
        None | Some(Cause::NotStarted) => !row.status.done && !row.status.changing,
        Some(Cause::Maintenance) => false,
        Some(Cause::Working) => row.status.phase() == Phase::Waiting,
        Some(_) => true,
    }
}

/// Nodes in one phase for one cause are shown as one line, unless their lines read differently.
fn group<'a>(cx: &Context, rows: impl Iterator<Item = &'a Row<'a>>, now: Time) -> Vec<Group<'a>> {
    let mut groups: Vec<Group> = Vec::new();
    let mut positions = HashMap::new();
    for row in rows {
        let line = if groups.len() < MOST_GROUPS {
            without_particulars(&row.status.summary, row.name)
        } else {
            String::new()
        };
        let position = *positions
            .entry((row.status.phase, cause_of(row), line))
            .or_insert_with(|| {
                groups.push(Group {
                    first: row,
                    chain: Chain::of(cx, row, now),
                    names: Vec::new(),
                });
                groups.len() - 1
            });
        groups[position].names.push(row.name);
    }
    groups
}

/// Nodes quote their own programs, whose output differs in the node's name and in the digits of
/// ports, addresses and times. A number by itself, such as a count, matters.
fn without_particulars(summary: &str, name: &NodeName) -> String {
    let mut line = String::new();
    for word in summary.replace(name.as_str(), "").split(' ') {
        let is_number = word
            .trim_matches(|c: char| c.is_ascii_punctuation())
            .parse::<u32>()
            .is_ok();
        line.extend(word.chars().filter(|c| is_number || !c.is_ascii_digit()));
    }
    line
}

/// Nodes that wait for the same thing are one problem, whatever their own reasons are.
fn merge_consequences(groups: Vec<Group>) -> Vec<Group> {
    let mut merged: Vec<Group> = Vec::new();
    for group in groups {
        let is_alike = |other: &&mut Group| {
            other.first.status.phase == group.first.status.phase
                && other.chain.waits_like(&group.chain)
        };
        match merged.iter_mut().find(is_alike) {
            Some(alike) => alike.names.extend(group.names),
            None => merged.push(group),
        }
    }
    merged
}

fn problem_of(
    Group {
        first,
        chain,
        names,
    }: Group,
) -> Problem {
    Problem {
        phase: first.status.phase,
        cause: first.status.cause.clone(),
        consequence: chain.is_consequence(),
        summary: chain.clauses().join(", "),
        command: chain.command.unwrap_or_default(),
        count: u32::try_from(names.len()).unwrap_or(u32::MAX),
        nodes: names
            .iter()
            .take(NAMES_IN_A_PROBLEM)
            .map(ToString::to_string)
            .collect(),
    }
}

/// The machines that a pool expects, and that have never called.
fn absentees(cx: &Context, pool: &PoolStatus) -> Option<Problem> {
    let pending = cx
        .admissions
        .pending_machines()
        .filter(|it| it.pool.as_str() == pool.name);
    let heard = pool.enrolled + u32::try_from(pending.count()).ok()?;
    let count = pool
        .expected
        .checked_sub(heard)
        .filter(|count| *count > 0)?;

    let named = cx
        .spec()
        .nodes
        .keys()
        .filter(|name| cx.fleet.get(name).is_none());
    let named: Vec<_> = named
        .take(NAMES_IN_A_PROBLEM)
        .map(NodeName::as_str)
        .collect();
    let hint = if named.is_empty() {
        String::new()
    } else {
        format!(
            " (in one pool or another, the spec names {})",
            named.join(", ")
        )
    };
    Some(Problem {
        phase: Phase::Waiting.into(),
        cause: Cause::NeverCalled.as_str().to_owned(),
        summary: format!(
            "pool {} expects {}, and has not heard from {count}{hint}; \
             check that each has booted with its user-data, and can reach the coordinator",
            pool.name, pool.expected
        ),
        count,
        ..Problem::default()
    })
}

fn failed_addon(cx: &Context) -> Option<Problem> {
    if !addons::has_failed(cx) {
        return None;
    }
    let halt = addons::halt(cx)?;
    let command = cx
        .view()
        .observer
        .as_ref()
        .map(|server| format!("muster logs {server}"));
    Some(Problem {
        phase: halt.phase.into(),
        cause: Cause::AddOn.as_str().to_owned(),
        summary: halt.reason.summary(),
        command: command.unwrap_or_default(),
        ..Problem::default()
    })
}

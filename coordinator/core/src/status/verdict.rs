//! Whether `muster wait` is satisfied, and if not, the one cause that matters most.

use std::collections::HashMap;

use muster_proto::NodeName;
use muster_proto::v1::{Machine, NodeStatus, Phase, PoolStatus, WatchRequest};

use super::is_asked;
use super::rows::{Row, shown};
use crate::planner::observed::health;
use crate::planner::{Context, addons};
use crate::spec::Role;

pub(super) struct Verdict {
    pub phase: Phase,
    pub reason: String,
    /// The node that the reason is about, if it is about one.
    pub node: Option<NodeName>,
}

/// What a request still waits for.
#[derive(Default)]
struct Shortfall<'a> {
    /// The nodes that are asked for, and are not done.
    awaited: Vec<&'a Row<'a>>,
    /// Describes the first machine or pool that has not even enrolled.
    missing: Option<String>,
}

impl Verdict {
    fn new(phase: Phase, reason: String) -> Self {
        Self {
            phase,
            reason,
            node: None,
        }
    }

    fn about(row: &Row, phase: Phase, words: &str) -> Self {
        Self {
            phase,
            reason: format!("{}: {words}", row.name),
            node: Some(row.name.clone()),
        }
    }
}

impl<'a> Shortfall<'a> {
    fn first_in(&self, phase: Phase) -> Option<&'a Row<'a>> {
        self.awaited
            .iter()
            .copied()
            .find(|row| row.status.phase() == phase)
    }
}

pub(super) fn decide(
    cx: &Context,
    request: &WatchRequest,
    pools: &[PoolStatus],
    rows: &[Row],
) -> Verdict {
    if !pools.iter().any(|pool| is_asked(request, &pool.name)) && !request.pool.is_empty() {
        return Verdict::new(
            Phase::Failed,
            format!("the spec has no pool {:?}", request.pool),
        );
    }
    let shortfall = if request.machines.is_empty() {
        shortfall_of_pools(request, pools, rows)
    } else {
        shortfall_of_machines(&request.machines, rows)
    };
    if let Some(failed) = shortfall
        .first_in(Phase::Failed)
        .or(halting_rollout(&shortfall, rows))
    {
        return Verdict::about(failed, Phase::Failed, &failed.status.reason);
    }

    // Nodes may be waiting for an add-on, such as the network plugin, so its failure comes first.
    let is_short = shortfall.missing.is_some() || !shortfall.awaited.is_empty();
    let addons_matter = if is_short {
        addons::has_failed(cx)
    } else {
        request.pool.is_empty()
    };
    if addons_matter && let Some(halt) = addons::halt(cx) {
        return Verdict::new(halt.phase, shown(&halt.reason));
    }
    if is_short {
        return still_waiting(shortfall);
    }
    if !cx.spec().starts_kubernetes() {
        return Verdict::new(
            Phase::Configured,
            "this spec starts no Kubernetes".to_owned(),
        );
    }
    // Whichever nodes are awaited, they are of no use while the API takes no writes.
    match health::check_writes(cx) {
        Ok(()) => ready(request, rows),
        Err(reason) => Verdict::new(Phase::Waiting, shown(&reason)),
    }
}

/// A fault that keeps no node from its work is still told.
fn ready(request: &WatchRequest, rows: &[Row]) -> Verdict {
    let asked = rows
        .iter()
        .filter(|row| is_asked(request, &row.status.pool));
    let mut faults = asked.filter_map(|row| Some((row, row.status.hardware_faults.first()?)));
    match faults.next() {
        Some((row, fault)) => Verdict::about(row, Phase::Ready, &fault.text),
        None => Verdict::new(Phase::Ready, String::new()),
    }
}

/// A node that has failed in the rollout holds up every other node's step, whichever are awaited.
fn halting_rollout<'a>(shortfall: &Shortfall, rows: &'a [Row]) -> Option<&'a Row<'a>> {
    if !shortfall.awaited.iter().any(|row| row.status.changing) {
        return None;
    }
    rows.iter()
        .find(|row| row.status.changing && row.status.phase() == Phase::Failed)
}

fn still_waiting(shortfall: Shortfall) -> Verdict {
    if let Some(pending) = shortfall.first_in(Phase::Pending) {
        return Verdict::about(pending, Phase::Waiting, &pending.status.reason);
    }
    if let Some(missing) = shortfall.missing {
        return Verdict::new(Phase::Waiting, missing);
    }
    // A node that is at work comes first. A load balancer without backends is only a consequence.
    let most_telling = shortfall.awaited.into_iter().min_by_key(|row| {
        let phase = row.status.phase();
        let is_balancer = row
            .node
            .is_some_and(|node| node.pool.roles.iter().eq(&[Role::LoadBalancer]));
        [
            phase == Phase::Ready,
            !row.status.changing,
            phase != Phase::Applying,
            is_balancer,
        ]
    });
    match most_telling {
        Some(row) => Verdict::about(row, Phase::Waiting, &row.status.summary),
        None => Verdict::new(Phase::Waiting, String::new()),
    }
}

fn shortfall_of_pools<'a>(
    request: &WatchRequest,
    pools: &[PoolStatus],
    rows: &'a [Row],
) -> Shortfall<'a> {
    let asked = pools.iter().filter(|pool| is_asked(request, &pool.name));
    let short: Vec<_> = asked.filter(|pool| pool.ready < pool.expected).collect();
    let missing = short
        .iter()
        .find(|pool| pool.enrolled < pool.expected)
        .map(|pool| {
            format!(
                "pool {} has {} of {} machines enrolled; \
             start the others, or run `muster-agent status` on them",
                pool.name, pool.enrolled, pool.expected
            )
        });
    let is_awaited = |node: &NodeStatus| {
        short.iter().any(|pool| pool.name == node.pool)
            || (node.changing && is_asked(request, &node.pool))
    };
    let awaited = rows
        .iter()
        .filter(|row| !row.status.done && is_awaited(&row.status))
        .collect();
    Shortfall { awaited, missing }
}

fn shortfall_of_machines<'a>(machines: &[Machine], rows: &'a [Row]) -> Shortfall<'a> {
    let mut shortfall = Shortfall::default();
    for (machine, positions) in machines.iter().zip(identify(machines, rows)) {
        let matching = positions.into_iter().map(|position| &rows[position]);
        let staying = matching.filter(|row| row.status.phase() != Phase::Removing);
        // A successor that is pending speaks for the name.
        match staying.max_by_key(|row| row.status.phase() == Phase::Pending && row.status.online) {
            Some(row) if row.status.done => {}
            Some(row) => shortfall.awaited.push(row),
            None => {
                shortfall
                    .missing
                    .get_or_insert_with(|| not_enrolled(machine, rows));
            }
        }
    }
    shortfall
}

fn not_enrolled(Machine { name, id }: &Machine, rows: &[Row]) -> String {
    let hint = match rows
        .iter()
        .find(|row| row.status.name == *name && row.status.online)
    {
        Some(row) => {
            format!(
                "the one of that name has the ids {}",
                row.status.machine_ids.join(", ")
            )
        }
        None => "start it, or run `muster-agent status` on it".to_owned(),
    };
    format!(
        "the machine {} has not enrolled; {hint}",
        format!("{name} {id}").trim()
    )
}

/// For each machine, the positions of the rows that it may be. An id is compared without regard to
/// case, and only with a node that knows any of its own.
pub(super) fn identify(machines: &[Machine], rows: &[Row]) -> Vec<Vec<usize>> {
    let mut by_name: HashMap<&str, Vec<usize>> = HashMap::new();
    let mut by_id: HashMap<String, Vec<usize>> = HashMap::new();
    for (position, row) in rows.iter().enumerate() {
        by_name.entry(row.name.as_str()).or_default().push(position);
        for id in &row.status.machine_ids {
            by_id
                .entry(id.to_ascii_lowercase())
                .or_default()
                .push(position);
        }
    }
    let positions_of = |Machine { name, id }: &Machine| {
        if name.is_empty() {
            return by_id
                .get(&id.to_ascii_lowercase())
                .cloned()
                .unwrap_or_default();
        }
        let mut positions = by_name.get(name.as_str()).cloned().unwrap_or_default();
        positions.retain(|position| {
            let ids = &rows[*position].status.machine_ids;
            id.is_empty() || ids.is_empty() || ids.iter().any(|own| own.eq_ignore_ascii_case(id))
        });
        positions
    };
    machines.iter().map(positions_of).collect()
}

//! The status on one screen: the verdict, the pools, problems by cause, and the nodes that fit.

use std::collections::BTreeMap;

use muster_proto::v1::{
    ClusterStatus, NodeStatus, Phase, PoolStatus, Problem, RefusedMachine, Status,
};

use super::{Cell, Screen, age, bold, coloured, counted, dim, plain};

const PROBLEMS_SHOWN: usize = 5;
const NAMES_SHOWN: usize = 4;
/// A gap, the heading, two nodes, and the count of the rest.
const LINES_FOR_NODES: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    OneScreen,
    /// Every problem, node and column, with no line cut.
    Everything,
}

/// How much is shown of each problem.
#[derive(Clone, Copy, PartialEq)]
enum Detail {
    /// The whole reason, and the command that would help.
    Full,
    OneLine,
}

pub fn render(mut screen: Screen, status: &Status, extent: Extent) -> String {
    if extent == Extent::Everything {
        screen.width = None;
    }
    let cluster = status.cluster.clone().unwrap_or_default();
    if cluster.name.is_empty() {
        screen.paragraph(0, plain(cluster.reason));
    } else {
        verdict(&mut screen, &cluster, status);
        screen.gap();
        pools(&mut screen, status);
    }
    let mut screen = match extent {
        Extent::Everything => with_problems(screen, status, usize::MAX, Detail::Full),
        Extent::OneScreen => with_problems_that_fit(screen, status),
    };
    if !status.nodes.is_empty() {
        screen.gap();
        nodes(&mut screen, status, extent);
    }
    screen.finish()
}

/// Shows the problems in full if that leaves room for nodes, and else as many as fit in one line each.
fn with_problems_that_fit(screen: Screen, status: &Status) -> Screen {
    let in_full = [(PROBLEMS_SHOWN, Detail::Full)];
    let shortened = (1..=PROBLEMS_SHOWN * 2)
        .rev()
        .map(|limit| (limit, Detail::OneLine));
    for (limit, detail) in in_full.into_iter().chain(shortened) {
        let attempt = with_problems(screen.clone(), status, limit, detail);
        if attempt.lines_left() >= LINES_FOR_NODES {
            return attempt;
        }
    }
    with_problems(screen, status, 1, Detail::OneLine)
}

/// How many of the expected nodes are at their goal.
pub fn tally(pools: &[PoolStatus]) -> (u64, u64) {
    pools.iter().fold((0, 0), |(done, expected), pool| {
        (
            done + u64::from(pool.ready.min(pool.expected)),
            expected + u64::from(pool.expected),
        )
    })
}

fn verdict(screen: &mut Screen, cluster: &ClusterStatus, status: &Status) {
    let ClusterStatus {
        name,
        reason,
        distro,
        version,
        endpoint,
        ..
    } = cluster;
    let phase = cluster.phase();
    let (done, expected) = tally(&status.pools);
    let verb = if phase == Phase::Failed { "has" } else { "is" };
    screen.line(&[
        bold(format!("{name} {verb} ")),
        coloured(phase.to_string(), phase),
        plain(format!(": {done} of {expected} nodes done")),
    ]);
    if !reason.is_empty() && status.problems.is_empty() {
        screen.paragraph(0, plain(reason));
    }
    let mut facts = vec![
        format!("distro {distro} {version}").trim().to_owned(),
        format!("spec {}", cluster.generation),
    ];
    if !endpoint.is_empty() {
        facts.push(format!("endpoint {endpoint}"));
    }
    facts.extend(floating_address(cluster));
    screen.paragraph(0, dim(facts.join(", ")));
    if let Some(line) = super::certificates::summary(&status.certificates, status.now_ms) {
        screen.paragraph(0, dim(line));
    }
    if let Some(snapshots) = &cluster.snapshots {
        super::snapshots::show(screen, snapshots, status.now_ms);
    }
    if let Some(upgrade) = &status.agent_upgrade {
        super::agents::show(screen, upgrade);
    }
    if let Some(rotation) = &status.rotation {
        super::rotation::show(screen, rotation);
    }
}

fn floating_address(cluster: &ClusterStatus) -> Option<String> {
    let address = &cluster.floating_address;
    if address.is_empty() {
        return None;
    }
    let holders = match &cluster.floating_holders[..] {
        [] => "no connected load balancer".to_owned(),
        names => names.join(" and "),
    };
    Some(format!("floating address {address} on {holders}"))
}

fn pools(screen: &mut Screen, status: &Status) {
    let row = |pool: &PoolStatus| {
        let mut others = BTreeMap::<_, usize>::new();
        for node in status
            .nodes
            .iter()
            .filter(|node| node.pool == pool.name && !node.done)
        {
            let state = if node.changing && node.phase() == Phase::Ready {
                "to change".to_owned()
            } else {
                node.phase().to_string()
            };
            *others.entry(state).or_default() += 1;
        }
        let absent = (pool.expected as usize)
            .saturating_sub(pool.ready as usize + others.values().sum::<usize>());
        if absent > 0 {
            others.insert("never called".to_owned(), absent);
        }
        let others = Vec::from_iter(
            others
                .iter()
                .map(|(state, count)| format!("{count} {state}")),
        );
        let phase = if pool.ready < pool.expected {
            Phase::Waiting
        } else {
            Phase::Ready
        };
        vec![
            plain(&pool.name),
            coloured(format!("{}/{}", pool.ready, pool.expected), phase),
            plain(pool.roles.join(",")),
            plain(others.join(", ")),
        ]
    };
    screen.table(&["POOL", "DONE", "ROLES", ""], status.pools.iter().map(row));
}

/// One problem, or the machines that are refused for one reason.
struct Entry<'a> {
    title: Cell,
    who: String,
    why: &'a str,
    command: Option<&'a str>,
}

fn with_problems(mut screen: Screen, status: &Status, limit: usize, detail: Detail) -> Screen {
    let entries = entries(status);
    for (
        index,
        Entry {
            title,
            who,
            why,
            command,
        },
    ) in entries.iter().take(limit).enumerate()
    {
        if detail == Detail::Full || index == 0 {
            screen.gap();
        }
        screen.line(&[title.clone(), plain(": "), bold(who)]);
        match detail {
            Detail::OneLine => screen.line(&[plain(format!("  {why}"))]),
            Detail::Full => {
                screen.paragraph(2, plain(*why));
                if let Some(command) = command {
                    screen.paragraph(2, dim(format!("$ {command}")));
                }
            }
        }
    }
    if entries.len() > limit {
        let hidden = counted(entries.len() - limit, "more problem");
        screen.line(&[dim(format!("and {hidden}; `-o wide` shows all"))]);
    }
    screen
}

/// Root causes come first, then refused machines, and then the problems that follow from others.
fn entries(status: &Status) -> Vec<Entry<'_>> {
    let mut refused_by_reason = BTreeMap::<_, Vec<_>>::new();
    for machine in &status.refused {
        refused_by_reason
            .entry(&machine.reason)
            .or_default()
            .push(machine);
    }
    let causes = status
        .problems
        .iter()
        .filter(|it| !it.consequence)
        .map(problem);
    let refusals = refused_by_reason
        .iter()
        .map(|(reason, machines)| refusal(reason, machines));
    let consequences = status
        .problems
        .iter()
        .filter(|it| it.consequence)
        .map(problem);
    causes.chain(refusals).chain(consequences).collect()
}

pub(super) fn first_of(names: impl Iterator<Item = String>, count: usize) -> String {
    let names = Vec::from_iter(names.take(NAMES_SHOWN));
    match count.saturating_sub(names.len()) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}

fn problem(problem: &Problem) -> Entry<'_> {
    let count = problem.count as usize;
    let phase = problem.phase();
    let (title, phase, who) = match problem.cause.as_str() {
        "never-called" => ("never called".to_owned(), phase, counted(count, "machine")),
        _ if count == 0 => (phase.to_string(), phase, problem.cause.clone()),
        _ if matches!(phase, Phase::Ready | Phase::Configured) => (
            format!("{phase}, but"),
            Phase::Waiting,
            first_of(problem.nodes.iter().cloned(), count),
        ),
        _ => (
            phase.to_string(),
            phase,
            first_of(problem.nodes.iter().cloned(), count),
        ),
    };
    // A consequence has its cause's command, and a summary may hold its own.
    let bare = problem.command.split("  #").next().unwrap_or_default();
    let is_repeated = problem.consequence || problem.summary.contains(bare);
    let command = (!is_repeated).then_some(problem.command.as_str());
    Entry {
        title: coloured(title, phase),
        who,
        why: &problem.summary,
        command,
    }
}

fn refusal<'a>(why: &'a str, machines: &[&RefusedMachine]) -> Entry<'a> {
    let named = |machine: &&RefusedMachine| match machine.name.as_str() {
        "" => machine.address.clone(),
        name => format!("{name} at {}", machine.address),
    };
    let who = first_of(machines.iter().map(named), machines.len());
    Entry {
        title: coloured("refused", Phase::Failed),
        who,
        why,
        command: None,
    }
}

fn nodes(screen: &mut Screen, status: &Status, extent: Extent) {
    let mut nodes = Vec::from_iter(&status.nodes);
    // gpu-2 before gpu-10.
    for pool in nodes.chunk_by_mut(|one, other| one.pool == other.pool) {
        pool.sort_by_key(|node| node.name.len());
    }
    let room = match screen.lines_left() {
        left if extent == Extent::Everything || nodes.len() < left => usize::MAX,
        left => left.saturating_sub(2).max(1),
    };
    if nodes.len() > room {
        let urgency = [
            Phase::Failed,
            Phase::Pending,
            Phase::Waiting,
            Phase::Applying,
            Phase::Removing,
        ];
        nodes.sort_by_key(|node| {
            (
                urgency
                    .iter()
                    .take_while(|phase| **phase != node.phase())
                    .count(),
                node.done,
                node.reason.is_empty(),
            )
        });
    }
    let hidden = nodes.split_off(room.min(nodes.len()));

    type Column<'a> = (&'a str, usize, &'a dyn Fn(&NodeStatus) -> Cell);
    const WIDE: usize = usize::MAX;
    let or_dash = |text: &str| plain(if text.is_empty() { "-" } else { text });
    let reason = |node: &NodeStatus| match extent {
        Extent::Everything => plain(&node.reason),
        Extent::OneScreen => plain(node.summary.split("; ").next().unwrap_or_default()),
    };
    // With the width from which each is shown.
    let columns: [Column; 9] = [
        ("NODE", 0, &|node| plain(&node.name)),
        ("POOL", 70, &|node| plain(&node.pool)),
        ("ADDRESS", 90, &|node| or_dash(&node.address)),
        ("ONLINE", WIDE, &|node| {
            plain(if node.online { "yes" } else { "no" })
        }),
        ("VERSION", WIDE, &|node| or_dash(&node.version)),
        ("AGENT", WIDE, &|node| or_dash(&node.agent_version)),
        ("PHASE", 0, &|node| {
            coloured(node.phase().to_string(), node.phase())
        }),
        ("FOR", 50, &|node| {
            or_dash(&age(node.since_ms, status.now_ms))
        }),
        ("REASON", 0, &reason),
    ];
    let width = if extent == Extent::Everything {
        WIDE
    } else {
        screen.width.unwrap_or(WIDE - 1)
    };
    let columns = Vec::from_iter(columns.iter().filter(|(_, from, _)| width >= *from));
    let row = |node: &NodeStatus| columns.iter().map(|(.., cell)| cell(node)).collect();
    screen.table(
        &Vec::from_iter(columns.iter().map(|(title, ..)| *title)),
        nodes.into_iter().map(row),
    );
    if !hidden.is_empty() {
        let done = hidden.iter().filter(|node| node.done).count();
        screen.line(&[dim(format!(
            "and {} more, of which {done} are done; `-o wide` shows all",
            hidden.len()
        ))]);
    }
}

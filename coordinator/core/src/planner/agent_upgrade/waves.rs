//! Ends the nodes' upgrades as they succeed or fail, and chooses the nodes that go next.

use std::time::Duration;

use muster_proto::NodeName;
use muster_proto::text::{excerpt, printable};
use muster_proto::v1::progress::State;

use super::state::{self, AgentState, Exemption};
use super::{install_task_id, is_newcomer, state_of_plan};
use crate::model::{FleetAgent, NodeUpgrade, Time, UpgradeFailure, UpgradeGroup};
use crate::planner::actions::Action;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::{Notice, Planner, restoration};

/// Each wave is twice as large as all before it together, up to this.
const LARGEST_WAVE: u32 = 50;
/// New machines are upgraded beside the waves, until this many nodes are under way.
const MOST_UNDER_WAY: usize = 200;
/// The nodes get this long to say what they run, or a server that is quick to answer would go first.
const ANSWER_TIME: Duration = Duration::from_secs(5);
/// An agent may take 15 minutes to finish its step before it stops.
const TIME_LIMIT: Duration = Duration::from_secs(20 * 60);
const DOWNLOAD_PAUSE: Duration = Duration::from_secs(10);
const MAX_DETAIL_CHARS: usize = 500;

/// What has become of a node's upgrade.
enum Outcome {
    /// The node is of this architecture.
    Upgraded(String),
    Failed(String),
    CalledOff,
    DownloadAgain,
}

impl Planner {
    /// Call this once a tick.
    pub(in crate::planner) fn tend_agent_upgrade(&mut self, now: Time) {
        let names = std::mem::take(&mut self.context.agent_upgrade.candidates);
        let cx = &self.context;
        let Some(before) = &cx.agent_upgrade.fleet_agent else {
            return;
        };
        let mut fleet_agent = before.clone();
        let mut actions = follow_upgrades(cx, &mut fleet_agent, now);
        let mut candidates = Vec::new();
        for node in names.iter().filter_map(|name| cx.node(name)) {
            match state::of(cx, before, node) {
                AgentState::Outdated(_) | AgentState::Kept(Exemption::Maintenance) => {
                    candidates.push(node);
                }
                // A launcher also gives up a confirmed agent that keeps stopping.
                AgentState::RolledBack(why) if fleet_agent.failure.is_none() => {
                    actions.push(halt(&mut fleet_agent, node.name, &rolled_back(why)));
                }
                _ => {}
            }
        }
        let names = candidates.iter().map(|node| node.name.clone()).collect();
        begin_upgrades(cx, &mut fleet_agent, candidates, now);
        if fleet_agent != *before {
            actions.push(Action::SetFleetAgent(Some(Box::new(fleet_agent))));
        }
        self.context.agent_upgrade.candidates = names;
        self.execute(actions, now);
    }

    pub(in crate::planner) fn set_fleet_agent(&mut self, new: Option<FleetAgent>) {
        let cx = &mut self.context;
        let old = std::mem::replace(&mut cx.agent_upgrade.fleet_agent, new);
        let new = &cx.agent_upgrade.fleet_agent;
        let course = |it: &FleetAgent| (it.requested, it.failure.is_some());
        if old.as_ref().map(course) == new.as_ref().map(course) {
            for name in old.iter().chain(new).flat_map(|it| it.under_way.keys()) {
                cx.fleet.invalidate(name.clone());
            }
        } else {
            cx.fleet.invalidate_all();
            cx.agent_upgrade.candidates = cx.fleet.names().cloned().collect();
        }
    }
}

fn rolled_back(why: &str) -> String {
    format!("an earlier agent is back, since {why}")
}

fn halt(fleet_agent: &mut FleetAgent, name: &NodeName, detail: &str) -> Action {
    let detail = excerpt(&printable(detail), MAX_DETAIL_CHARS);
    fleet_agent.failure.get_or_insert(UpgradeFailure {
        node: name.clone(),
        detail: detail.clone(),
    });
    Action::Announce(Notice::AgentUpgradeFailed(name.clone(), detail))
}

fn follow_upgrades(cx: &Context, fleet_agent: &mut FleetAgent, now: Time) -> Vec<Action> {
    let mut actions = Vec::new();
    for (name, upgrade) in fleet_agent.under_way.clone() {
        let Some(outcome) = outcome(cx, fleet_agent, &name, upgrade, now) else {
            continue;
        };
        fleet_agent.under_way.remove(&name);
        match outcome {
            Outcome::Upgraded(architecture) => {
                *fleet_agent.upgraded.entry(architecture).or_default() += 1;
                let version = fleet_agent.release.version.to_string();
                actions.push(Action::Announce(Notice::AgentUpgraded(name, version)));
            }
            Outcome::Failed(detail) => actions.push(halt(fleet_agent, &name, &detail)),
            Outcome::CalledOff => {}
            Outcome::DownloadAgain => {
                let retries = upgrade.retries + 1;
                fleet_agent
                    .under_way
                    .insert(name, NodeUpgrade { retries, ..upgrade });
            }
        }
    }
    actions
}

/// A new agent may say anything of itself, so nothing that only it says calls its upgrade off.
fn outcome(
    cx: &Context,
    fleet_agent: &FleetAgent,
    name: &NodeName,
    upgrade: NodeUpgrade,
    now: Time,
) -> Option<Outcome> {
    let Some(node) = cx.node(name) else {
        return Some(Outcome::CalledOff);
    };
    let id = install_task_id(fleet_agent, upgrade);
    let installation = node.report().and_then(|it| it.tasks.get(&id)?.outcome());
    let is_overdue = now.since(upgrade.since.max(cx.started)) >= TIME_LIMIT;
    match (state::of(cx, fleet_agent, node), installation) {
        (AgentState::Current, _) => Some(Outcome::Upgraded(node.facts()?.architecture.clone())),
        (AgentState::RolledBack(why), _) => Some(Outcome::Failed(rolled_back(why))),
        (AgentState::Kept(Exemption::Maintenance | Exemption::OldCoordinator), _) => {
            Some(Outcome::CalledOff)
        }
        (AgentState::Outdated(_), _) if fleet_agent.failure.is_some() && is_idle(cx, node) => {
            Some(Outcome::CalledOff)
        }
        (_, Some(Err(failure))) if failure.step.starts_with("fetch:") && !is_overdue => {
            let has_paused = now.since(upgrade.since) >= DOWNLOAD_PAUSE * (upgrade.retries + 1);
            has_paused.then_some(Outcome::DownloadAgain)
        }
        (AgentState::Outdated(_), Some(Err(failure))) => Some(Outcome::Failed(format!(
            "it keeps its agent, since the installation has failed: {}",
            failure.detail
        ))),
        _ if !is_overdue => None,
        // New machines come and go, as spot instances do.
        _ if upgrade.group == UpgradeGroup::Newcomer && !node.is_connected() => {
            Some(Outcome::CalledOff)
        }
        _ => Some(Outcome::Failed(format!(
            "it has not reported the new agent within {} minutes",
            TIME_LIMIT.as_secs() / 60
        ))),
    }
}

fn plan_state(node: EnrolledNode) -> Option<State> {
    let planned = node.planned().filter(|it| !it.is_plan_withheld)?;
    state_of_plan(node, &planned.digest)
}

/// Whether a restart of the agent would cut nothing short.
fn is_idle(cx: &Context, node: EnrolledNode) -> bool {
    let has_work = cx.jobs.of_node(node.name).is_some() || cx.operations.has_step(node.name);
    // That work waits for the upgrade, if the agent is too old for it.
    let is_held = node.planned().is_some_and(|it| it.is_plan_withheld);
    let is_at_rest = plan_state(node).is_some_and(|state| state != State::Running);
    (is_held || is_at_rest) && node.running_tasks().next().is_none() && (is_held || !has_work)
}

/// Workers go first, and a wave has at most one server or load balancer.
fn begin_upgrades(
    cx: &Context,
    fleet_agent: &mut FleetAgent,
    mut candidates: Vec<EnrolledNode>,
    now: Time,
) {
    if fleet_agent.failure.is_some() || fleet_agent.requested.is_within(ANSWER_TIME, now) {
        return;
    }
    candidates.retain(|node| {
        matches!(state::of(cx, fleet_agent, *node), AgentState::Outdated(_))
            && !fleet_agent.under_way.contains_key(node.name)
            && is_idle(cx, *node)
            && (is_newcomer(*node) || restoration::check_none_under_way(cx).is_ok())
    });
    // A new machine has no plan yet, and so shows less of the agent than a member does.
    candidates.sort_by_key(|node| (node.pool.is_infrastructure(), is_newcomer(*node)));

    let mut groups = fleet_agent.under_way.values().map(|it| it.group);
    let is_between_waves = groups.all(|group| group == UpgradeGroup::Newcomer);
    let wave_size = (2 * fleet_agent.upgraded.values().sum::<u32>()).min(LARGEST_WAVE);
    let mut places = if is_between_waves { wave_size } else { 0 };
    let mut may_go_first = is_between_waves;
    for node in candidates {
        let is_proven = node
            .facts()
            .is_some_and(|facts| fleet_agent.upgraded.contains_key(&facts.architecture));
        let group = if !is_proven && may_go_first {
            may_go_first = false;
            places = 0;
            UpgradeGroup::First
        } else if is_proven && is_newcomer(node) && fleet_agent.under_way.len() < MOST_UNDER_WAY {
            UpgradeGroup::Newcomer
        } else if is_proven && places > 0 {
            may_go_first = false;
            places = if node.pool.is_infrastructure() {
                0
            } else {
                places - 1
            };
            UpgradeGroup::Wave
        } else {
            continue;
        };
        let upgrade = NodeUpgrade {
            since: now,
            group,
            had_applied_plan: plan_state(node) == Some(State::Done),
            retries: 0,
        };
        fleet_agent.under_way.insert(node.name.clone(), upgrade);
    }
}

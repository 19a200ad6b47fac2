//! Brings every node's agent to the fleet's release.
//!
//! A node is told to install the program and restart. Its launcher then runs it on trial, and puts the
//! earlier one back unless a task from here confirms it. What a node runs is always read from its probe.

pub(crate) mod commands;
pub(crate) mod state;
mod waves;

use std::collections::BTreeSet;

use muster_proto::NodeName;
use muster_proto::v1::progress::State;
use muster_proto::v1::{Assignment, Phase, Plan, Task};

use super::Planner;
use super::context::{Context, EnrolledNode};
use super::standing::Halt;
use crate::model::{FleetAgent, NodeUpgrade, Reason, UpgradeGroup};
use crate::render::agent;
use state::AgentState;

/// A new agent must last this long to be confirmed.
const STEADY_SECONDS: u32 = 10;

#[derive(Clone, Default)]
pub(crate) struct AgentUpgrade {
    pub fleet_agent: Option<FleetAgent>,
    /// The nodes whose agents may have to be replaced. A fleet that is up to date has none.
    candidates: BTreeSet<NodeName>,
}

impl AgentUpgrade {
    pub fn load(fleet_agent: Option<FleetAgent>) -> Self {
        Self {
            fleet_agent,
            candidates: BTreeSet::new(),
        }
    }

    pub fn is_under_way_on(&self, name: &NodeName) -> bool {
        let fleet_agent = self.fleet_agent.as_ref();
        fleet_agent.is_some_and(|it| it.under_way.contains_key(name))
    }
}

impl Planner {
    /// Call this when the node has reported.
    pub(super) fn consider_agent(&mut self, name: &NodeName) {
        let cx = &mut self.context;
        if cx.agent_upgrade.fleet_agent.is_some() {
            cx.agent_upgrade.candidates.insert(name.clone());
        }
        // Its confirmation depends on how far it is with its plan.
        if cx.agent_upgrade.is_under_way_on(name) {
            cx.fleet.invalidate(name.clone());
        }
    }
}

/// Whether the machine has applied nothing yet.
fn is_newcomer(node: EnrolledNode) -> bool {
    node.report().is_some_and(|it| it.journal.is_empty())
}

/// Whether the node gets no plan until its agent is the fleet's. A failed upgrade strands nobody.
fn goes_first(cx: &Context, node: EnrolledNode) -> bool {
    let Some(fleet_agent) = &cx.agent_upgrade.fleet_agent else {
        return false;
    };
    let is_settled = matches!(
        state::of(cx, fleet_agent, node),
        AgentState::Current | AgentState::Kept(_) | AgentState::RolledBack(_)
    );
    let is_under_way = fleet_agent.under_way.contains_key(node.name);
    is_newcomer(node) && (is_under_way || (fleet_agent.failure.is_none() && !is_settled))
}

/// How far the node is with the plan of this digest. Until it has read its disk, it has only a part.
fn state_of_plan(node: EnrolledNode, digest: &str) -> Option<State> {
    let plan = node.report()?.plan.as_ref()?;
    let is_whole_plan = plan.digest == digest && node.has_read_its_disk();
    is_whole_plan.then_some(plan.progress.as_ref()?.state())
}

pub(crate) fn check_not_upgrading(cx: &Context, node: EnrolledNode) -> Result<(), Halt> {
    if cx.agent_upgrade.is_under_way_on(node.name) {
        return Err(Halt::new(Phase::Applying, Reason::AgentUpgrading));
    }
    if goes_first(cx, node) {
        return Err(Halt::new(Phase::Applying, Reason::AwaitsAgentUpgrade));
    }
    Ok(())
}

fn install_task_id(fleet_agent: &FleetAgent, upgrade: NodeUpgrade) -> String {
    format!(
        "agent-install-{}-{}",
        upgrade.retries, fleet_agent.requested.0
    )
}

/// After a failure there are none, so the trials that are under way are rolled back too.
fn task(
    cx: &Context,
    fleet_agent: &FleetAgent,
    node: EnrolledNode,
    plan: Option<&Plan>,
) -> Option<Task> {
    let FleetAgent {
        release, requested, ..
    } = fleet_agent;
    let upgrade = *fleet_agent.under_way.get(node.name)?;
    if fleet_agent.failure.is_some() {
        return None;
    }
    let has_applied_plan = plan.and_then(|it| state_of_plan(node, &it.digest)) == Some(State::Done);
    let (id, steps) = match state::of(cx, fleet_agent, node) {
        AgentState::Outdated(program) => (
            install_task_id(fleet_agent, upgrade),
            agent::install(program, &release.version, *requested),
        ),
        AgentState::OnTrial(program) if has_applied_plan || !upgrade.had_applied_plan => {
            let seconds = match upgrade.group {
                UpgradeGroup::Newcomer => 0,
                UpgradeGroup::First | UpgradeGroup::Wave => STEADY_SECONDS,
            };
            let id = format!("agent-confirm-{}", requested.0);
            (id, agent::confirm(program, seconds))
        }
        _ => return None,
    };
    Some(Task {
        id,
        steps,
        ..Task::default()
    })
}

/// Adds the upgrade to a node's assignment. An agent that could not follow all of that gets the parts
/// that it understands and no plan, and what it lacks is returned.
pub(super) fn add_to(
    cx: &Context,
    node: EnrolledNode,
    assignment: &mut Assignment,
) -> Option<&'static str> {
    let fleet_agent = cx.agent_upgrade.fleet_agent.as_ref()?;
    let lack = |part: &Assignment| {
        let has_all = node.connection.as_ref()?.agent.lacks.is_empty();
        if has_all {
            return None;
        }
        part.needs().into_iter().find(|need| node.agent_lacks(need))
    };
    let lacking = lack(assignment);
    if lacking.is_some() {
        assignment.probes.retain(|probe| {
            let probes = vec![probe.clone()];
            lack(&Assignment {
                probes,
                ..Assignment::default()
            })
            .is_none()
        });
        assignment.tasks.retain(|task| {
            let tasks = vec![task.clone()];
            lack(&Assignment {
                tasks,
                ..Assignment::default()
            })
            .is_none()
        });
    }
    if lacking.is_some() || goes_first(cx, node) {
        assignment.plan = None;
    }
    assignment.probes.push(agent::probe());
    let task = task(cx, fleet_agent, node, assignment.plan.as_ref());
    assignment.tasks.extend(task);
    lacking
}

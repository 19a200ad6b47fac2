//! Brings every node's agent to the fleet's release.
//!
//! A node is told to install the program and restart. Its launcher then runs it on trial, and puts the
//! earlier one back unless a task from here confirms it. What a node runs is always read from its probe.

pub(crate) mod commands;
pub(crate) mod state;
mod waves;

use std::collections::BTreeSet;

use muster_proto::NodeName;
use muster_proto::v1::{Assignment, Task};

use super::context::{Context, EnrolledNode};
use super::standing::Halt;
use crate::model::{FleetAgent, Reason, UpgradeGroup};
use crate::render::agent;
use muster_proto::v1::Phase;
use state::AgentState;

/// An agent must last this long to be confirmed, so that one which fails at its plan is rolled back.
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

    /// Call this when the node has reported.
    pub fn consider(&mut self, name: &NodeName) {
        if self.fleet_agent.is_some() {
            self.candidates.insert(name.clone());
        }
    }

    pub fn is_under_way_on(&self, name: &NodeName) -> bool {
        let fleet_agent = self.fleet_agent.as_ref();
        fleet_agent.is_some_and(|it| it.under_way.contains_key(name))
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
    is_newcomer(node) && fleet_agent.failure.is_none() && !is_settled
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

fn install_task_id(fleet_agent: &FleetAgent) -> String {
    format!("agent-install-{}", fleet_agent.requested.0)
}

fn task(cx: &Context, fleet_agent: &FleetAgent, node: EnrolledNode) -> Option<Task> {
    let FleetAgent {
        release, requested, ..
    } = fleet_agent;
    let group = fleet_agent.under_way.get(node.name).map(|it| it.group);
    let (id, steps) = match state::of(cx, fleet_agent, node) {
        AgentState::Outdated(program) if group.is_some() && fleet_agent.failure.is_none() => (
            install_task_id(fleet_agent),
            agent::install(program, &release.version, *requested),
        ),
        AgentState::OnTrial(program) => {
            let seconds = match group {
                Some(UpgradeGroup::Newcomer) => 0,
                Some(UpgradeGroup::First | UpgradeGroup::Wave) | None => STEADY_SECONDS,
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
    assignment.tasks.extend(task(cx, fleet_agent, node));
    lacking
}

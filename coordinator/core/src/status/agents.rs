//! How far the nodes are with the fleet's agent.

use muster_proto::v1::{AgentUpgradeStatus, KeptAgent};

use crate::model::Time;
use crate::planner::Context;
use crate::planner::agent_upgrade::state::{self, AgentState};

pub(super) fn of(cx: &Context, now: Time) -> Option<AgentUpgradeStatus> {
    let fleet_agent = cx.agent_upgrade.fleet_agent.as_ref()?;
    let mut status = AgentUpgradeStatus {
        version: fleet_agent.release.version.to_string(),
        ..AgentUpgradeStatus::default()
    };
    if let Some(failure) = &fleet_agent.failure {
        status.failed_node = failure.node.to_string();
        status.failure = failure.detail.clone();
    }
    for node in cx.nodes() {
        let name = node.name.to_string();
        let kept = |reason: String| KeptAgent {
            node: name.clone(),
            reason,
        };
        match state::of(cx, fleet_agent, node) {
            _ if fleet_agent.under_way.contains_key(node.name) => status.upgrading.push(name),
            AgentState::Current => status.current += 1,
            AgentState::OnTrial(_) => status.upgrading.push(name),
            AgentState::Unknown if !node.is_connected() && !cx.has_just_started(now) => {
                status.offline.push(name)
            }
            AgentState::Unknown | AgentState::Outdated(_) => status.waiting.push(name),
            AgentState::RolledBack(_) => status
                .kept
                .push(kept("its upgrade was rolled back".to_owned())),
            AgentState::Kept(why) => status.kept.push(kept(why.to_string())),
        }
    }
    Some(status)
}

//! `muster agent upgrade` and `muster agent cancel`.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::NodeName;

use super::state;
use crate::model::{AgentRelease, FleetAgent, Time};
use crate::planner::Declined;
use crate::planner::actions::Action;
use crate::planner::commands::Answer;
use crate::planner::context::Context;

pub(crate) fn upgrade(
    cx: &Context,
    release: AgentRelease,
    skipped: BTreeSet<NodeName>,
    now: Time,
) -> Result<Answer, Declined> {
    let version = &release.version;
    if state::is_newer_than_coordinator(version) {
        return Err(Declined(format!(
            "the agent {version} is newer than this coordinator, which is {}; upgrade the coordinator first",
            env!("CARGO_PKG_VERSION")
        )));
    }
    if let Some(unknown) = skipped.iter().find(|name| cx.node(name).is_none()) {
        return Err(Declined::unknown_node(unknown));
    }
    let before = cx.agent_upgrade.fleet_agent.as_ref();
    let message = format!("The fleet's agent is {version}, also for machines that come later.");
    if let Some(before) = before {
        if before.release == release && before.skipped == skipped && before.failure.is_none() {
            return Ok(Answer::new(message, []));
        }
        if let Some(node) = before.under_way.keys().next() {
            return Err(Declined(format!(
                "the agent of {node} is being upgraded; wait for that, or run `muster agent cancel`"
            )));
        }
    }
    let fleet_agent = FleetAgent {
        release,
        // The nodes tell upgrades apart by this.
        requested: before.map_or(now, |it| now.max(Time(it.requested.0 + 1))),
        skipped,
        under_way: BTreeMap::new(),
        upgraded: BTreeMap::new(),
        failure: None,
    };
    let actions = vec![Action::SetFleetAgent(Some(Box::new(fleet_agent)))];
    Ok(Answer::new(message, actions))
}

pub(crate) fn cancel() -> Answer {
    let message = "No further agent is upgraded. Each node keeps the last one that was confirmed.";
    Answer::new(message.to_owned(), [Action::SetFleetAgent(None)])
}

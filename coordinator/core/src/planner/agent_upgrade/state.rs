//! Compares the agent that a node runs with the fleet's.

use muster_proto::Digest;
use semver::Version;

use crate::model::FleetAgent;
use crate::planner::context::{Context, EnrolledNode};
use crate::render::agent::{self, Launched};

pub(crate) enum AgentState<'a> {
    /// The node is offline, has not answered yet, is about to restart its agent, or has
    /// another program on trial.
    Unknown,
    Current,
    /// It is to get this program.
    Outdated(Digest),
    /// It runs this program, which is the fleet's and is not confirmed yet.
    OnTrial(Digest),
    /// Its launcher has put the earlier agent back, for this reason.
    RolledBack(&'a str),
    Kept(Exemption),
}

/// Why a node keeps an agent that is not the fleet's.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Exemption {
    #[error("it was named with --skip")]
    Skipped,
    #[error("it is in maintenance, and is upgraded after that")]
    Maintenance,
    #[error("no folder had an agent for its architecture")]
    NoProgram,
    #[error("the agent of its image or package is newer")]
    Newer,
    #[error("its agent runs under --root")]
    Sandboxed,
    #[error("it cannot tell which agent it runs; it needs sh and sha256sum")]
    CannotTell,
    #[error("this coordinator is older than the fleet's agent")]
    OldCoordinator,
}

/// An agent may have been made for any earlier coordinator, but must not rely on a later one.
pub(super) fn is_newer_than_coordinator(version: &Version) -> bool {
    Version::parse(env!("CARGO_PKG_VERSION")).is_ok_and(|own| *version > own)
}

pub(crate) fn of<'a>(
    cx: &Context,
    fleet_agent: &FleetAgent,
    node: EnrolledNode<'a>,
) -> AgentState<'a> {
    let Some(facts) = node.state.facts() else {
        return AgentState::Unknown;
    };
    if facts.sandboxed {
        return AgentState::Kept(Exemption::Sandboxed);
    }
    let Some(&program) = fleet_agent.release.programs.get(&facts.architecture) else {
        return AgentState::Kept(Exemption::NoProgram);
    };
    let probes = node.state.probes();
    if !probes.0.contains_key(agent::PROBE) {
        return AgentState::Unknown;
    }
    let Some(launched) = probes.found(agent::PROBE).and_then(Launched::parse) else {
        return AgentState::Kept(Exemption::CannotTell);
    };
    let is_wanted = launched.running == program;
    if launched.is_on_trial && is_wanted {
        return AgentState::OnTrial(program);
    }
    if launched.is_on_trial || launched.installed == Some(fleet_agent.requested) {
        return AgentState::Unknown;
    }
    match launched.rolled_back {
        Some((upgrade, why)) if upgrade == fleet_agent.requested => AgentState::RolledBack(why),
        _ if is_wanted => AgentState::Current,
        _ => exemption(cx, fleet_agent, node, &launched)
            .map_or(AgentState::Outdated(program), AgentState::Kept),
    }
}

fn exemption(
    cx: &Context,
    fleet_agent: &FleetAgent,
    node: EnrolledNode,
    launched: &Launched,
) -> Option<Exemption> {
    let wanted = &fleet_agent.release.version;
    let own = Version::parse(&node.connection.as_ref()?.agent.version);
    if fleet_agent.skipped.contains(node.name) {
        Some(Exemption::Skipped)
    } else if !launched.is_from_upgrade && own.is_ok_and(|own| own > *wanted) {
        Some(Exemption::Newer)
    } else if is_newer_than_coordinator(wanted) {
        Some(Exemption::OldCoordinator)
    } else if cx.operations.is_in_maintenance(node.name) {
        Some(Exemption::Maintenance)
    } else {
        None
    }
}

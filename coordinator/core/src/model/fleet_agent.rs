//! The agent that every node is to run, and how far its upgrade has come.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::{Digest, NodeName};
use semver::Version;
use serde::{Deserialize, Serialize};

use super::Time;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct AgentRelease {
    pub version: Version,
    /// By architecture, as agents report it.
    pub programs: BTreeMap<String, Digest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct FleetAgent {
    pub release: AgentRelease,
    /// When an operator asked for it. This is the upgrade's id on the nodes.
    pub requested: Time,
    /// These nodes keep the agent that they have.
    pub skipped: BTreeSet<NodeName>,
    /// The nodes that are being upgraded now.
    pub under_way: BTreeMap<NodeName, NodeUpgrade>,
    /// How many nodes have been upgraded, by architecture.
    pub upgraded: BTreeMap<String, u32>,
    /// While there is one, no further node is upgraded.
    pub failure: Option<UpgradeFailure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct NodeUpgrade {
    pub since: Time,
    pub group: UpgradeGroup,
    /// Its earlier agent had applied its plan, so the new one must do that too.
    pub had_applied_plan: bool,
    /// How often its download has failed.
    pub retries: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UpgradeGroup {
    /// No node of its architecture has the agent yet, so it goes alone.
    First,
    Wave,
    /// It has applied nothing yet, so it waits for no wave.
    Newcomer,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct UpgradeFailure {
    pub node: NodeName,
    pub detail: String,
}

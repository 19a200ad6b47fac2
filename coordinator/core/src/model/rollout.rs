//! A running node's step in a rollout, a removal or a reset, and what its disk says that it runs with.

use std::collections::BTreeSet;

use muster_proto::{Digest, Host};
use serde::{Deserialize, Serialize};

use super::{HardwareCondition, Time};
use crate::spec::Version;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct RolloutStep {
    pub purpose: Purpose,
    pub stage: RolloutStage,
    /// When it came to this stage.
    pub since: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    /// It gets the changes that were held from it.
    Change,
    Remove,
    /// It leaves, loses its data, and joins again.
    Reset,
    /// It gets new certificates, and nothing that is held from it.
    Renew,
    /// It undergoes what an operator has asked for, and gets nothing that is held from it.
    Requested(Operation),
    /// It is drained for a hardware fault.
    Quarantine,
}

/// What an operator can ask of a running node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    Reboot,
    /// Its services are restarted.
    Restart,
    /// It is drained, and then stays in maintenance.
    Drain,
}

/// An operation that waits for the node's turn.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Request {
    pub operation: Operation,
    pub evicts_pods: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RolloutStage {
    /// The observer's job of this id evicts the node's pods.
    Draining(String),
    /// It waits for etcd to be able to spare it, and for load balancers to have dropped it.
    Drained,
    /// It is given the changes that were held from it, and is restarted.
    Released,
    /// Load balancers have dropped it, and its certificates are being renewed.
    Renewing,
    /// Load balancers have dropped it, and it reboots or restarts its services on request.
    Restarting,
    /// It has been restarted, is a backend again, and must stay healthy for a while.
    Settling,
    /// Its services are being stopped.
    Leaving,
}

/// Written to a node whenever its Kubernetes is started. So a restart that is due is not lost with
/// the store, and a cluster's version is known without one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Running {
    /// The digest of the steps that take a restart. It is `None` from the beginning of a restart to its success.
    pub settings: Option<Digest>,
    pub version: Version,
    pub endpoint: Host,
    /// The digest of what can never change: see [`crate::spec::Spec::foundation`].
    pub foundation: Digest,
    /// It was started under `endpoint.local`, so its kubelet may depend on the node's own balancer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub local_balancer: bool,
}

/// A node's labels as KEY=VALUE, its taints as KEY=VALUE:EFFECT, and muster's condition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Marks {
    pub labels: BTreeSet<String>,
    pub taints: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub condition: Option<HardwareCondition>,
}

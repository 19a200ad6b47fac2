//! What muster does about a node with a hardware fault, and the pool's own checks.

use muster_proto::name::is_dns_label;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Pool, Share, Span, Spec, is_default};

const MOST_CHECKS: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Health {
    /// How far muster goes with a node that has a fault. Each value includes those before it.
    pub on_fault: OnFault,
    /// On how many of the pool's nodes muster acts at once: a number, or a share.
    #[schemars(with = "serde_json::Value")]
    pub max_out: Share,
    /// Commands that fail on a sick node. All are run after a reboot for a fault.
    #[serde(skip_serializing_if = "is_default")]
    pub checks: Vec<HealthCheck>,
}

impl Default for Health {
    fn default() -> Self {
        Self {
            on_fault: OnFault::Label,
            max_out: Share::Percent(10),
            checks: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum OnFault {
    /// The Node's label `muster/hardware` becomes `degraded`.
    Label,
    /// It also gets a taint, so no new pod comes to it.
    Taint,
    /// Its pods are also evicted.
    Drain,
    /// It is also rebooted and tested again, and returns if it passes.
    Reboot,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct HealthCheck {
    /// What the status calls it.
    pub name: String,
    /// The program and its arguments. Any exit code but 0 is a fault.
    pub command: Vec<String>,
    /// To take longer is a fault too. Default: 10m.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub timeout: Option<Span>,
    /// Also runs it at this interval on nodes that are at work. Default: never.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Option<String>")]
    pub every: Option<Span>,
    /// Also runs it on a new node, which joins only once it has passed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub before_join: bool,
}

impl Pool {
    /// Whether its machines' GPUs and ports are watched.
    pub(crate) fn has_hardware(&self) -> bool {
        self.gpus.is_some()
            || self.infiniband.is_some()
            || self.health.is_some()
            || self.topology_labels.is_some()
    }
}

impl Health {
    /// Returns what is wrong, each with the key that it is about.
    pub(super) fn faults(&self, spec: &Spec, pool: &Pool) -> Vec<(&'static str, String)> {
        let mut faults = Vec::new();
        let has_nodes =
            spec.has_kubernetes() && spec.kubernetes.join.is_none() && pool.is_in_cluster();
        if self.on_fault > OnFault::Label && !has_nodes {
            let message = "muster can taint and drain only the Nodes of a cluster whose servers it runs; take this out";
            faults.push(("on-fault", message.to_owned()));
        }
        if self.checks.len() > MOST_CHECKS {
            let message = format!("there can be {MOST_CHECKS} at most; put some in one script");
            return vec![("checks", message)];
        }
        for (index, check) in self.checks.iter().enumerate() {
            let name = &check.name;
            let message = if !is_dns_label(name) {
                format!("write the name {name:?} with up to 63 lower-case letters, digits and '-'")
            } else if self.checks[..index].iter().any(|it| it.name == *name) {
                format!("there is another check named `{name}`; rename one")
            } else if check.command.first().is_none_or(String::is_empty) {
                format!("give `{name}` a command, such as [dcgmi, diag, -r, \"2\"]")
            } else {
                continue;
            };
            faults.push(("checks", message));
        }
        faults
    }
}

//! What is stored of a node's hardware faults and of its place in the network, and how a fault is told.

use std::collections::BTreeSet;
use std::fmt;

use muster_proto::NodeName;
use serde::{Deserialize, Serialize};

use super::Time;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HardwareFault {
    pub kind: FaultKind,
    /// A PCI address, a port or the name of a check. A node has one fault of a kind for each.
    pub device: String,
    /// It names the device too.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FaultKind {
    Xid,
    Sxid,
    /// The kernel has logged that an adapter is too hot or lacks power.
    Adapter,
    PortErrors,
    Pcie,
    /// nvidia-smi shows a GPU's memory or state to be bad.
    Gpu,
    Nvlink,
    /// nvidia-smi itself hangs, or finds too few GPUs.
    NvidiaSmi,
    /// A port has failed the fabric test.
    Fabric,
    /// One of the pool's own checks has failed.
    Check,
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct HealthRecord {
    pub faults: Vec<HardwareFault>,
    /// When the first of them was found.
    pub found: Time,
    /// What muster has done about them. A node that has this counts against its pool's `max-out`.
    pub response: Option<Response>,
    /// How often the node has been rebooted for a fault, and when that was last begun.
    pub reboots: u32,
    pub rebooted: Time,
    /// NVIDIA's driver was loaded when a fault was found, so a retest waits for it.
    pub had_driver: bool,
    /// The kernel's records up to here have been dealt with.
    pub dismissed: Option<LogPosition>,
    /// How often its faults have been cleared.
    pub clearings: u32,
    /// The pool's check that runs now, before the node's join or in its retest.
    pub running_check: Option<String>,
    pub passed_checks: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct LogPosition {
    pub boot_id: String,
    pub sequence: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Response {
    /// The Node gets its label, and its taint if the pool asks for that.
    Marked(Time),
    /// Its drain has begun or finished, and it stays cordoned.
    Drained,
    /// It is drained and rebooted. This is the id of the boot that is to end.
    Rebooting(String),
    /// It has come back at this time, and is being checked.
    Retesting(Time),
    /// Reboots have not helped, or it has not come back from one.
    GivenUp,
}

/// The values of a node's topology labels. Each stays while it cannot be found out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Location {
    pub spine: Option<String>,
    pub leaf: Option<String>,
    pub nvlink_domain: Option<String>,
}

/// The Node condition `HardwareFault`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HardwareCondition {
    Healthy,
    Faulty { message: String, since: Time },
}

/// Where a node that has a fault stands. It follows the fault's own words.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum FaultStanding {
    #[error("its work is left alone, since its pool has no `health`")]
    Reported,
    #[error("muster runs no Node for it; once it is mended, run `muster node resume {0}`")]
    Remembered(NodeName),
    #[error("it does not join until that is mended")]
    KeptFromJoining,
    #[error("its work is left alone for now, since its pool's `health.max-out` is reached")]
    OverLimit,
    #[error("it is labelled as degraded; once it is mended, run `muster node resume {0}`")]
    Labelled(NodeName),
    #[error("it takes no new pods; once it is mended, run `muster node resume {0}`")]
    Tainted(NodeName),
    #[error("it is drained; once it is mended, run `muster node resume {0}`")]
    Drained(NodeName),
    #[error("it takes no new pods, and is about to be drained")]
    AwaitsDrain,
    #[error("it takes no new pods, and its drain waits: {0}")]
    DrainWaits(String),
    #[error("it has been rebooted, and is being tested again")]
    Retesting,
    #[error(
        "muster has given up rebooting it; have the machine repaired, then run `muster node resume {0}`"
    )]
    GivenUp(NodeName),
}

/// The first few faults, in words.
pub(crate) fn describe_faults(faults: &[HardwareFault]) -> String {
    const MOST_NAMED: usize = 3;
    let named = faults.iter().take(MOST_NAMED).map(|it| it.text.as_str());
    let mut text = Vec::from_iter(named).join(", and ");
    if faults.len() > MOST_NAMED {
        text += &format!(", and {} more", faults.len() - MOST_NAMED);
    }
    text
}

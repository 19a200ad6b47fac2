//! What is stored of the tests of a node's RDMA ports.

use std::fmt;

use muster_proto::NodeName;
use serde::{Deserialize, Serialize};

use super::Time;

/// What one port was able to send to another.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Throughput {
    Mbps(u32),
    /// The two ends have met, and nothing got through.
    NoTraffic,
    /// The sender could not reach the receiver's program over TCP.
    Unreachable,
    /// The sender's program has failed before that, with these words.
    NotRun(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct FabricRecord {
    /// The latest result of each port that has one.
    pub ports: Vec<PortResult>,
    /// Why the node's last test did not happen.
    pub untested: Option<Untested>,
    /// An operator has let the node in whatever its results. The next test ends that.
    pub is_waived: bool,
    /// A test has been asked for, and has not ended.
    pub request: Option<TestRequest>,
    /// When it was last tested, or was to be.
    pub tried: Time,
    /// How many tries in a row have left a port unproven.
    pub failures: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TestRequest {
    IfIdle,
    /// The node and its partners may have work.
    DespiteWork,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "kebab-case")]
pub enum Untested {
    #[error("no other node of its pool was idle")]
    NoPartner,
    #[error("it was not known to be idle")]
    HasWork,
    #[error("it was not connected, had no usable port, or was being changed")]
    Unavailable,
    #[error("its last test was cut short")]
    CutShort,
    #[error("its agent is too old for the test")]
    OldAgent,
    #[error("its agent runs under --root")]
    Sandboxed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct PortResult {
    /// Such as "mlx5_0/1".
    pub name: String,
    pub rail: u32,
    pub verdict: PortVerdict,
    /// Its best test, if any has given a figure in both directions.
    pub best: Option<Measurement>,
    pub median_mbps: u32,
    /// What it had to reach.
    pub mark_mbps: u32,
    /// What went wrong, if no test has given a figure.
    pub detail: String,
    pub at: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Measurement {
    pub partner: NodeName,
    pub sent_mbps: u32,
    pub received_mbps: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PortVerdict {
    Passed,
    /// This and the next two were found against a partner that has passed.
    Slow,
    NoTraffic,
    CouldNotRun,
    /// It has failed, and the fault may be its partners'.
    Undecided,
    /// No port of its rail has passed.
    Fabric,
    /// No other node has a port on its rail.
    Untested,
}

impl fmt::Display for PortVerdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl PortVerdict {
    pub(crate) fn lets_node_in(self) -> bool {
        matches!(self, Self::Passed | Self::Untested)
    }

    /// Whether the port itself is known to be bad.
    pub(crate) fn condemns(self) -> bool {
        matches!(self, Self::Slow | Self::NoTraffic)
    }
}

impl Measurement {
    /// A port is as good as its worse direction.
    pub(crate) fn mbps(&self) -> u32 {
        self.sent_mbps.min(self.received_mbps)
    }
}

/// To three digits or so.
fn gigabits(mbps: u32) -> String {
    let decimals = if mbps < 10_000 { 3 } else { 0 };
    format!("{:.decimals$} Gb/s", f64::from(mbps) / 1000.0)
}

impl fmt::Display for PortResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, detail, .. } = self;
        let mark = gigabits(self.mark_mbps);
        let figure = self.best.as_ref().map(|best| gigabits(best.mbps()));
        let finding = match &figure {
            Some(figure) => format!("{figure}, where {mark} is needed"),
            None => detail.clone(),
        };
        match self.verdict {
            PortVerdict::Passed => write!(f, "{name} has passed"),
            PortVerdict::Slow => {
                let median = gigabits(self.median_mbps);
                write!(
                    f,
                    "{name} is slow ({finding}; its rail's median is {median})"
                )
            }
            PortVerdict::NoTraffic => {
                write!(
                    f,
                    "{name} carries no RDMA traffic, though its partners' ports do"
                )
            }
            PortVerdict::CouldNotRun => write!(f, "the test of {name} could not run ({detail})"),
            PortVerdict::Undecided if figure.is_some() && !detail.is_empty() => {
                write!(f, "{name} is undecided ({finding}), since {detail}")
            }
            PortVerdict::Undecided => write!(
                f,
                "{name} is undecided ({finding}), since too few partners have passed to tell which end is at fault"
            ),
            PortVerdict::Fabric => write!(
                f,
                "the whole rail of {name} fails ({finding}), so the fault is the fabric's and not the node's"
            ),
            PortVerdict::Untested => write!(f, "no other node has a port on the rail of {name}"),
        }
    }
}

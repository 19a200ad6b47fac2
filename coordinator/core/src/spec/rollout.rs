//! How disruptive changes go through a pool.

use std::{fmt, str::FromStr, time::Duration};

use muster_proto::serde_as_string;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Span;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Rollout {
    /// How many workers may be disturbed at once: a number, or a share such as 10%.
    #[schemars(with = "serde_json::Value")]
    pub max_unavailable: Share,
    /// If true, nodes that are down already do not count against `max-unavailable`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ignore_down: bool,
    /// False restarts a node's Kubernetes under its running pods.
    pub drain: bool,
    /// No further node is disturbed. Harmless changes still arrive.
    pub paused: bool,
    /// How long a node may take to be healthy again after a restart or a reboot. Default: 10m.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub timeout: Option<Span>,
}

impl Rollout {
    pub(crate) fn time_limit(&self) -> Duration {
        Duration::from_secs(self.timeout.unwrap_or_default().seconds.into())
    }
}

impl Default for Rollout {
    fn default() -> Self {
        Self {
            max_unavailable: Share::Count(1),
            ignore_down: false,
            drain: true,
            paused: false,
            timeout: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    Count(u32),
    Percent(u32),
}

impl Share {
    /// Rounded down, but never to none.
    pub fn of(self, nodes: u32) -> u32 {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => (nodes.saturating_mul(percent) / 100).max(1),
        }
    }
}

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (
            text.trim().trim_end_matches('%').trim().parse(),
            text.contains('%'),
        ) {
            (Ok(count @ 1..), false) => Ok(Self::Count(count)),
            (Ok(percent @ 1..=100), true) => Ok(Self::Percent(percent)),
            _ => Err(format!(
                "{text:?} is not a number from 1, or a share such as 10%; to stop a rollout, set `paused`"
            )),
        }
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => count.fmt(f),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

serde_as_string!(Share);

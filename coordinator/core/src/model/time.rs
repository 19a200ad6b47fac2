//! Time by the coordinator's clock. Nodes' clocks are never used.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// Milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    /// False for a time in the future, which a stored one can be after the clock was set back.
    pub fn is_within(self, span: Duration, now: Self) -> bool {
        self <= now && now.since(self) < span
    }

    /// For a message, to the second.
    pub(crate) fn in_utc(self) -> impl std::fmt::Display {
        const END_OF_9999_MS: u64 = 253_402_300_799_000;
        let since_1970 = Duration::from_millis(self.0.min(END_OF_9999_MS));
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since_1970)
    }
}

impl std::ops::Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(
            self.0
                .saturating_add(u64::try_from(span.as_millis()).unwrap_or(u64::MAX)),
        )
    }
}

//! Tells a cluster's histories apart. A restore keeps the CA, so the CA alone cannot.

use std::{fmt, num::ParseIntError, str::FromStr};

use serde::{Deserialize, Serialize};

use super::Time;

/// Rises with each restore or recovery. Only the servers of the highest epoch are the cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch(u64);

impl Epoch {
    /// The epoch of a cluster that has never been restored or recovered.
    pub const FIRST: Self = Self(0);

    pub fn is_first(&self) -> bool {
        *self == Self::FIRST
    }

    /// It follows the clock, so that it is also above the epochs that only a lost store knew.
    pub(crate) fn next(self, now: Time) -> Self {
        Self(now.0.max(self.0.saturating_add(1)))
    }

    pub(crate) fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Epoch {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.parse().map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_epoch_is_above_the_last_even_if_the_clock_was_set_back() {
        let last = Epoch::FIRST.next(Time(5000));
        assert!(last.next(Time(1000)) > last);
        assert!(Epoch::FIRST.next(Time(6000)) > last);
    }
}

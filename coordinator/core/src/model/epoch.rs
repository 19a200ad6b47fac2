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
        const HOUR_MS: u64 = 60 * 60 * 1000;
        if now.0 > self.0 {
            Self(now.0)
        } else {
            Self(self.0.saturating_add(HOUR_MS))
        }
    }

    /// What to add to etcd's revision when data of the epoch `from` begins this one.
    ///
    /// Clients must never see a revision twice, however often and from whichever snapshot the
    /// cluster is restored. A fixed number would fail at the second restore from one snapshot. So
    /// revisions follow the epochs, which follow the clock, and faster than any etcd can write.
    pub(crate) fn revision_bump(self, from: Self) -> u64 {
        const REVISIONS_PER_MS: u64 = 100;
        self.0
            .saturating_sub(from.0)
            .saturating_mul(REVISIONS_PER_MS)
    }

    fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}

/// What a node's stage file says of its epoch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DiskEpoch {
    /// The node has joined the cluster in this epoch, or is joining it.
    In(Epoch),
    /// The server has begun this epoch from a snapshot or from its own data, and has not finished.
    Restoring(Epoch),
    /// The server has been stopped, since its data is from before this epoch.
    SupersededBy(Epoch),
}

impl DiskEpoch {
    /// The latest epoch that the node's data can be of.
    pub fn of_data(self) -> Epoch {
        match self {
            Self::In(epoch) | Self::Restoring(epoch) => epoch,
            Self::SupersededBy(epoch) => epoch.previous(),
        }
    }

    /// The latest epoch that the node has heard of.
    pub fn latest(self) -> Epoch {
        let (Self::In(epoch) | Self::Restoring(epoch) | Self::SupersededBy(epoch)) = self;
        epoch
    }
}

impl From<Epoch> for u64 {
    fn from(epoch: Epoch) -> Self {
        epoch.0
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

    #[test]
    fn each_restore_begins_above_the_revisions_of_the_one_before_whatever_its_snapshot() {
        let first = Epoch::FIRST.next(Time(1_000_000));
        let second = first.next(Time(1_060_000));
        let of_snapshot = 500;
        let in_first = of_snapshot + first.revision_bump(Epoch::FIRST);
        let a_busy_minute = 600_000;

        let from_same_snapshot = of_snapshot + second.revision_bump(Epoch::FIRST);
        let from_later_snapshot = in_first + second.revision_bump(first);
        assert!(from_same_snapshot > in_first + a_busy_minute);
        assert_eq!(from_later_snapshot, from_same_snapshot);
    }
}

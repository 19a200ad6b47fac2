//! A reboot that a step asked for. It is owed from the moment that the step is recorded as done,
//! and no further step runs in that boot.

use std::time::Duration;

use super::Executor;
use crate::facts;

/// Far longer than a shutdown takes.
const LIMIT: Duration = Duration::from_secs(10 * 60);

impl Executor {
    pub(super) async fn owes_reboot(&self) -> bool {
        let this_boot = facts::boot_id(&self.host);
        self.journal.read(|entries| entries.reboot_from.as_ref() == Some(&this_boot)).await
    }

    /// Returns only if the machine did not go down, and says why.
    pub(super) async fn reboot(&self) -> String {
        if let Err(error) = self.host.reboot().await {
            return format!(
                "cannot reboot: {}",
                crate::steps::StepError::from(error).describe(&[])
            );
        }
        tokio::time::sleep(LIMIT).await;
        "the machine was told to reboot, and has not".to_owned()
    }
}

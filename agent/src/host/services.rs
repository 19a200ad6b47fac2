//! Drives the init system.

use std::time::Duration;

use muster_proto::v1::service_step::Verb;

use super::{Host, ProcessError};

/// Twice systemd's default time-out for a start or stop.
const LIMIT: Duration = Duration::from_secs(180);

impl Host {
    pub async fn control_service(&self, name: &str, verb: Verb) -> Result<(), ProcessError> {
        let verb = match verb {
            Verb::Unspecified => return Ok(()),
            // Enabling reloads the whole manager, which is worth a look first.
            Verb::Enable if self.systemctl("is-enabled", name).await.is_ok() => return Ok(()),
            Verb::Enable => "enable",
            Verb::Start => "start",
            Verb::Stop => "stop",
            Verb::Reload => "reload-or-restart",
        };
        self.systemctl(verb, name).await
    }

    pub async fn reboot(&self) -> Result<(), ProcessError> {
        self.run(&["systemctl", "reboot"], LIMIT).await.map(drop)
    }

    async fn systemctl(&self, verb: &str, name: &str) -> Result<(), ProcessError> {
        self.run(&["systemctl", verb, "--", name], LIMIT).await.map(drop)
    }
}

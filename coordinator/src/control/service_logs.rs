//! Asks a node for its services' logs, and passes the answer on to the operators who wait for it.

use std::time::Duration;

use muster_core::planner::Planner;
use muster_proto::text::{excerpt, with_their_lines};
use muster_proto::v1::coordinator_message::Kind as Message;
use muster_proto::v1::{ServiceLog, ServiceLogsRequest, Text};
use muster_proto::{NodeName, capability};
use tokio::sync::oneshot;

use super::{LinkId, State};

const SERVICE_LOG_LINES: usize = 30;
pub const SERVICE_LOG_LIMIT: Duration = Duration::from_secs(3);

impl State {
    /// `None` if the node has no service worth asking about, and `Err` if it cannot be asked.
    pub fn ask_for_service_logs(
        &mut self,
        name: &NodeName,
    ) -> Result<Option<oneshot::Receiver<Vec<ServiceLog>>>, &'static str> {
        let services = self
            .planner
            .iter()
            .flat_map(|planner| planner.services_of(name));
        let services = Vec::from_iter(services.map(str::to_owned));
        if services.is_empty() {
            return Ok(None);
        }
        let link = self
            .links
            .get_mut(name)
            .ok_or("its agent is not connected")?;
        if self
            .planner
            .iter()
            .any(|planner| planner.agent_lacks(name, capability::SERVICE_LOGS))
        {
            return Err("its agent is too old to send them");
        }
        let options = self
            .planner
            .as_ref()
            .and_then(|planner| planner.log_options_of(name));
        link.outbox.put(Message::ServiceLogs(ServiceLogsRequest {
            services,
            options,
        }));
        let (waiter, answer) = oneshot::channel();
        link.log_waiters.retain(|waiter| !waiter.is_closed());
        link.log_waiters.push(waiter);
        Ok(Some(answer))
    }

    /// Passes a node's answer on to those who asked, cut to size and with secrets masked.
    pub fn take_service_logs(&mut self, id: &LinkId, logs: &[ServiceLog]) {
        let Some(link) = self
            .links
            .get_mut(&id.name)
            .filter(|link| link.serial == id.serial)
        else {
            return;
        };
        // The agent masks secrets too, but one that has just restarted does not know them yet.
        let secrets = with_their_lines(
            self.planner
                .iter()
                .flat_map(Planner::lasting_secrets)
                .cloned()
                .collect(),
        );
        let secrets = Vec::from_iter(&secrets);
        let masked = |line: &String| {
            excerpt(
                &Text::marking(&excerpt(line, 2000), &secrets).masked(),
                1001,
            )
        };
        let bounded = |log: &ServiceLog| ServiceLog {
            service: excerpt(&log.service, 64),
            lines: log
                .lines
                .iter()
                .take(SERVICE_LOG_LINES)
                .map(masked)
                .collect(),
        };
        for waiter in link.log_waiters.drain(..) {
            let _ = waiter.send(logs.iter().take(4).map(bounded).collect());
        }
    }
}

//! Follows the orders of `muster exec`. They share nothing with the plan and the tasks, so neither
//! waits for the other, and nothing of them is stored, so none can run again.

mod lines;
mod run;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use muster_proto::exec::START_LIMIT;
use muster_proto::v1::agent_message::Kind;
use muster_proto::v1::{ExecCommand, ExecOrders, ExecProgress, ExecResult};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tokio_stream::wrappers::ReceiverStream;

use crate::host::Host;
use crate::transcript::Transcript;

/// The commands of one connection. They go on when this is dropped, because a repair may well cut
/// the network, and must not be left half done.
pub struct Commands {
    host: Host,
    transcript: Transcript,
    messages: mpsc::Sender<Kind>,
    orders: BTreeMap<u64, Order>,
}

enum Order {
    /// The agent has said at this time that it is ready for the command.
    Ready(Instant),
    /// The command has been taken. A message on this channel kills it.
    Taken(oneshot::Sender<()>),
}

impl Commands {
    pub fn new(host: Host, transcript: Transcript) -> (Self, ReceiverStream<Kind>) {
        let (messages, stream) = mpsc::channel(1);
        let commands = Self {
            host,
            transcript,
            messages,
            orders: BTreeMap::new(),
        };
        (commands, stream.into())
    }

    pub fn follow(&mut self, wanted: ExecOrders) {
        let mut earlier = std::mem::take(&mut self.orders);
        for order in wanted.orders {
            let state = match (earlier.remove(&order.id), order.command) {
                (None, _) => {
                    self.send(order.id, None);
                    Order::Ready(Instant::now())
                }
                (Some(Order::Ready(since)), Some(command)) => self.take(order.id, command, since),
                (Some(unchanged), _) => unchanged,
            };
            self.orders.insert(order.id, state);
        }
        for withdrawn in earlier.into_values() {
            if let Order::Taken(cancel) = withdrawn {
                // This fails if the command has ended already.
                let _ = cancel.send(());
            }
        }
    }

    fn take(&self, id: u64, command: ExecCommand, ready_since: Instant) -> Order {
        let (cancel, cancelled) = oneshot::channel();
        if self.host.is_sandboxed() {
            let why = "its agent was started with --root, and so runs no commands";
            self.send(id, Some(ExecResult::not_run(why)));
        } else if ready_since.elapsed() > START_LIMIT {
            let why = "the command took too long to reach its agent; try again";
            self.send(id, Some(ExecResult::not_run(why)));
        } else {
            let run = run::Run {
                host: self.host.clone(),
                transcript: self.transcript.clone(),
                id,
                command,
            };
            tokio::spawn(run.run(cancelled, self.messages.clone()));
        }
        Order::Taken(cancel)
    }

    /// Sends in the background, so that the link never waits for it.
    fn send(&self, id: u64, result: Option<ExecResult>) {
        let messages = self.messages.clone();
        let progress = ExecProgress {
            id,
            result,
            ..ExecProgress::default()
        };
        tokio::spawn(async move {
            let _ = messages.send(Kind::Exec(progress)).await;
        });
    }
}

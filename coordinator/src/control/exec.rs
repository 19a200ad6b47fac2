//! The commands of `muster exec` on one node's stream. They belong to that stream and to no store,
//! so neither a later stream nor a later coordinator can send one again.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use muster_proto::exec::{OutputLimit, START_LIMIT};
use muster_proto::v1::coordinator_message::Kind;
use muster_proto::v1::{ExecCommand, ExecOrder, ExecOrders, ExecProgress, ExecResult};
use tokio::sync::watch;
use tokio::time::Instant;

use super::Outbox;

/// Their output must leave room for reports among the messages that a node may send in a second.
const MAX_COMMANDS: usize = 16;
/// How long after its time limit a command's result may arrive.
const RESULT_DELAY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct ExecChannel(Arc<Mutex<Orders>>);

struct Orders {
    /// `None` once the stream has ended.
    outbox: Option<Outbox>,
    last_id: u64,
    open: BTreeMap<u64, Order>,
}

struct Order {
    /// Set once the agent is ready.
    command: Option<ExecCommand>,
    stdout_limit: OutputLimit,
    stderr_limit: OutputLimit,
    /// What the agent has sent and the operator's call has not taken yet. It gathers here, so an
    /// operator who does not read never holds up the node's reports.
    unread: Arc<Mutex<ExecProgress>>,
    /// Signals each of the agent's messages.
    heard: watch::Sender<()>,
}

/// A command that has been sent. Dropping this withdraws it, and the agent then kills it.
pub struct Execution {
    channel: ExecChannel,
    id: u64,
    unread: Arc<Mutex<ExecProgress>>,
    heard: watch::Receiver<()>,
    deadline: Instant,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Orders {
    fn publish(&self) {
        let orders = self.open.iter().map(|(id, order)| ExecOrder {
            id: *id,
            command: order.command.clone(),
        });
        if let Some(outbox) = &self.outbox {
            outbox.put(Kind::Exec(ExecOrders {
                orders: orders.collect(),
            }));
        }
    }
}

impl ExecChannel {
    pub fn new(outbox: Outbox) -> Self {
        Self(Arc::new(Mutex::new(Orders {
            outbox: Some(outbox),
            last_id: 0,
            open: BTreeMap::new(),
        })))
    }

    /// Sends the command once the agent has shown that it is listening. An error says why the
    /// command was not sent.
    pub async fn start(&self, command: ExecCommand) -> Result<Execution, &'static str> {
        let mut execution = self.offer(command.output_bytes as usize)?;
        let answer = tokio::time::timeout(START_LIMIT, execution.heard.changed()).await;
        if answer.is_err() {
            return Err("its agent does not answer");
        }
        let timeout = Duration::from_millis(command.timeout_ms);
        execution.deadline = Instant::now() + timeout + RESULT_DELAY;
        let mut orders = lock(&self.0);
        let order = orders.open.get_mut(&execution.id);
        order.ok_or("its agent's connection has ended")?.command = Some(command);
        orders.publish();
        Ok(execution)
    }

    fn offer(&self, output_bytes: usize) -> Result<Execution, &'static str> {
        let mut orders = lock(&self.0);
        if orders.outbox.is_none() {
            return Err("its agent's connection has ended");
        }
        if orders.open.len() >= MAX_COMMANDS {
            return Err("it runs too many other commands; try again when one has ended");
        }
        orders.last_id += 1;
        let id = orders.last_id;
        let order = Order {
            command: None,
            stdout_limit: OutputLimit::new(output_bytes),
            stderr_limit: OutputLimit::new(output_bytes),
            unread: Arc::default(),
            heard: watch::Sender::new(()),
        };
        let execution = Execution {
            channel: self.clone(),
            id,
            unread: order.unread.clone(),
            heard: order.heard.subscribe(),
            deadline: Instant::now(),
        };
        orders.open.insert(id, order);
        orders.publish();
        Ok(execution)
    }

    /// Takes a message from the agent, which is not trusted to keep to the limit.
    pub fn receive(&self, progress: ExecProgress) {
        let mut orders = lock(&self.0);
        let Some(order) = orders.open.get_mut(&progress.id) else {
            return;
        };
        let mut unread = lock(&order.unread);
        unread.stdout += order.stdout_limit.admit(&progress.stdout);
        unread.stderr += order.stderr_limit.admit(&progress.stderr);
        if let Some(mut result) = progress.result {
            let dropped = order.stdout_limit.dropped() + order.stderr_limit.dropped();
            result.dropped_bytes = result.dropped_bytes.saturating_add(dropped);
            unread.result = Some(result);
        }
        order.heard.send_replace(());
    }

    /// Tells the operators' calls that the node's stream has ended.
    pub fn close(&self) {
        let mut orders = lock(&self.0);
        orders.outbox = None;
        orders.open.clear();
    }
}

impl Execution {
    /// Waits for more output. The last answer has a result.
    pub async fn next(&mut self) -> ExecProgress {
        let mut why_unknown = None;
        loop {
            let mut progress = std::mem::take(&mut *lock(&self.unread));
            if progress.result.is_none() {
                progress.result = why_unknown.map(ExecResult::unknown);
            }
            if progress != ExecProgress::default() {
                return progress;
            }
            why_unknown = tokio::select! {
                biased;
                () = tokio::time::sleep_until(self.deadline) => {
                    Some("its agent has sent none, though the time limit has passed")
                }
                heard = self.heard.changed() => heard.is_err().then_some(
                    "its agent's connection ended; the command may go on until its time limit, and is not run again",
                ),
            };
        }
    }
}

impl Drop for Execution {
    fn drop(&mut self) {
        let mut orders = lock(&self.channel.0);
        orders.open.remove(&self.id);
        orders.publish();
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::exec_result;
    use tokio_stream::StreamExt;

    use super::*;

    fn command() -> ExecCommand {
        ExecCommand {
            argv: vec!["true".into()],
            timeout_ms: 1000,
            output_bytes: 8,
        }
    }

    async fn orders(outbox: &mut Outbox) -> Vec<ExecOrder> {
        match outbox.next().await.unwrap().unwrap().kind {
            Some(Kind::Exec(list)) => list.orders,
            other => panic!("{other:?}"),
        }
    }

    fn progress(id: u64, stdout: &str, result: Option<ExecResult>) -> ExecProgress {
        ExecProgress {
            id,
            stdout: stdout.into(),
            result,
            ..ExecProgress::default()
        }
    }

    async fn started() -> (ExecChannel, Execution) {
        let mut outbox = Outbox::default();
        let channel = ExecChannel::new(outbox.clone());
        let agent = async { channel.receive(progress(orders(&mut outbox).await[0].id, "", None)) };
        let (execution, ()) = tokio::join!(channel.start(command()), agent);
        (channel, execution.unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn an_agent_that_does_not_answer_is_never_sent_the_command() {
        let mut outbox = Outbox::default();
        let channel = ExecChannel::new(outbox.clone());
        let (refusal, offered) = tokio::join!(channel.start(command()), orders(&mut outbox));
        assert_eq!(refusal.err(), Some("its agent does not answer"));
        assert_eq!(offered[0].command, None);
        channel.receive(progress(offered[0].id, "", None));
        assert_eq!(orders(&mut outbox).await, []);
    }

    #[tokio::test(start_paused = true)]
    async fn an_agent_that_sends_no_result_is_given_up_after_the_time_limit() {
        let (_channel, mut execution) = started().await;
        let result = execution.next().await.result.unwrap();
        assert!(result.detail.contains("the time limit has passed"));
    }

    #[tokio::test]
    async fn unread_output_is_bounded_and_outlives_the_stream_with_its_result() {
        let (channel, mut execution) = started().await;
        for _ in 0..100 {
            channel.receive(progress(execution.id, "abc\n", None));
        }
        let exited = ExecResult::new(exec_result::Kind::Exited, 0);
        channel.receive(progress(execution.id, "", Some(exited)));
        channel.close();
        let progress = execution.next().await;
        assert_eq!(progress.stdout, "abc\nabc\n");
        let result = progress.result.unwrap();
        assert!(result.is_success() && result.dropped_bytes == 98 * 4);
        assert!(channel.start(command()).await.is_err());
    }

    #[test]
    fn a_node_runs_only_so_many_commands_at_once() {
        let channel = ExecChannel::new(Outbox::default());
        let mut running = Vec::from_iter((0..MAX_COMMANDS).map(|_| channel.offer(0).unwrap()));
        assert!(channel.offer(0).is_err());
        running.pop();
        assert!(channel.offer(0).is_ok());
    }
}

//! Runs one command of `muster exec`, and sends its output and its result.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use muster_proto::v1::exec_result::Kind;
use muster_proto::v1::{ExecCommand, ExecProgress, ExecResult, agent_message};
use tokio::sync::{mpsc, oneshot, watch};

use super::lines::Lines;
use crate::host::{DRAIN_TIME, Host, ProcessTree};
use crate::transcript::Transcript;

/// Gathers a burst of output into one message.
const PAUSE: Duration = Duration::from_millis(100);

/// What has not been sent yet. Output gathers here, so a slow link never holds up the command.
type Unsent = watch::Sender<ExecProgress>;

pub struct Run {
    pub host: Host,
    pub transcript: Transcript,
    pub id: u64,
    pub command: ExecCommand,
}

impl Run {
    pub async fn run(
        self,
        cancelled: oneshot::Receiver<()>,
        messages: mpsc::Sender<agent_message::Kind>,
    ) {
        let unsent = Unsent::default();
        let running = async {
            // The command line is left out, since it may hold a secret that this agent does not know.
            tracing::info!("running an operator's command; `muster events` shows it");
            let result = self.execute(cancelled, &unsent).await;
            unsent.send_modify(|unsent| unsent.result = Some(result));
        };
        tokio::join!(running, self.send(&unsent, messages));
    }

    async fn execute(&self, cancelled: oneshot::Receiver<()>, unsent: &Unsent) -> ExecResult {
        let mut process = match self.host.start_process_tree(&self.command.argv) {
            Ok(process) => process,
            Err(error) => return ExecResult::not_run(error.to_string()),
        };
        let limit = self.command.output_bytes as usize;
        let mut stdout = Lines::new(&self.transcript, limit, |lines: &str| {
            unsent.send_modify(|unsent| unsent.stdout.push_str(lines));
        });
        let mut stderr = Lines::new(&self.transcript, limit, |lines: &str| {
            unsent.send_modify(|unsent| unsent.stderr.push_str(lines));
        });
        let (out, err) = process.take_output();
        let timeout = Duration::from_millis(self.command.timeout_ms);
        let result = {
            let mut reading =
                std::pin::pin!(async { tokio::join!(stdout.read(out), stderr.read(err)) });
            let mut waiting = std::pin::pin!(wait_or_kill(process, timeout, cancelled));
            tokio::select! {
                _ = &mut reading => waiting.await,
                result = &mut waiting => {
                    let _ = tokio::time::timeout(DRAIN_TIME, reading).await;
                    result
                }
            }
        };
        ExecResult {
            dropped_bytes: stdout.finish() + stderr.finish(),
            ..result
        }
    }

    /// Ends with the result, or with the connection.
    async fn send(&self, unsent: &Unsent, messages: mpsc::Sender<agent_message::Kind>) {
        let mut changes = unsent.subscribe();
        let has_news = |unsent: &ExecProgress| *unsent != ExecProgress::default();
        while changes.wait_for(has_news).await.is_ok() {
            let progress = ExecProgress {
                id: self.id,
                ..unsent.send_replace(ExecProgress::default())
            };
            let is_last = progress.result.is_some();
            let sent = messages.send(agent_message::Kind::Exec(progress)).await;
            if is_last || sent.is_err() {
                return;
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}

/// Drops the process at the end, which kills it if it still runs.
async fn wait_or_kill(
    mut process: ProcessTree,
    timeout: Duration,
    cancelled: oneshot::Receiver<()>,
) -> ExecResult {
    tokio::select! {
        biased;
        ended = process.wait() => match ended {
            Ok(status) => result_of(status),
            Err(cause) => ExecResult::unknown(format!("its agent cannot wait for it: {cause}")),
        },
        () = tokio::time::sleep(timeout) => ExecResult::new(Kind::TimedOut, 0),
        // The channel closes without a message when the connection is lost, which kills nothing.
        Ok(()) = cancelled => ExecResult::new(Kind::Signalled, nix::libc::SIGKILL),
    }
}

fn result_of(status: ExitStatus) -> ExecResult {
    match status.code() {
        Some(code) => ExecResult::new(Kind::Exited, code),
        None => ExecResult::new(Kind::Signalled, status.signal().unwrap_or_default()),
    }
}

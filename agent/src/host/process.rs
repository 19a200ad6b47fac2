//! Runs programs: no shell, a deadline, bounded output, and nothing left running after a time-out.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::Host;

/// Searched after the agent's own PATH, which under some init systems is nearly empty.
const STANDARD_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin";
/// How much of each stream is kept. It is enough for a list of tens of thousands of nodes.
const MAX_OUTPUT_BYTES: usize = 4 << 20;
/// How much of one line is passed on. It is far more than is ever shown, so that secrets are
/// masked before the line is cut.
const MAX_LINE_BYTES: usize = 64 << 10;
/// How long output is read after a command has ended. A daemon that it started can hold its pipes
/// open for ever.
pub const DRAIN_TIME: Duration = Duration::from_millis(500);

/// Variables for a program, beyond the agent's own.
pub type Environment = std::collections::BTreeMap<String, muster_proto::v1::Text>;

pub type Print<'a> = &'a (dyn Fn(&str) + Sync);

pub struct Output {
    pub stdout: String,
    pub stderr: String,
    /// The beginning of `stdout` was dropped.
    pub truncated: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ProcessError {
    #[error("{0} is not installed, or not on the PATH")]
    Missing(String),
    #[error("cannot run {program}: {cause}")]
    Start {
        program: String,
        cause: std::io::Error,
    },
    #[error("{program} ended with {status}")]
    Failed {
        program: String,
        status: ExitStatus,
        output: Box<Output>,
    },
    #[error("{program} was stopped after {} s", limit.as_secs())]
    TimedOut {
        program: String,
        limit: Duration,
        output: Box<Output>,
    },
}

impl ProcessError {
    /// What the program said. It may hold secrets.
    pub fn output(&self) -> Option<&Output> {
        match self {
            Self::Failed { output, .. } | Self::TimedOut { output, .. } => Some(output),
            Self::Missing(_) | Self::Start { .. } => None,
        }
    }
}

/// Shows nothing, since output may hold secrets.
impl std::fmt::Debug for Output {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Output").finish_non_exhaustive()
    }
}

/// Kills a command's whole process group when dropped, unless it ended by itself.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            // It fails only if the group has already gone.
            let _ = killpg(group, Signal::SIGKILL);
        }
    }
}

fn search_path() -> String {
    std::env::var("PATH").map_or_else(
        |_| STANDARD_PATH.to_owned(),
        |own| format!("{own}:{STANDARD_PATH}"),
    )
}

impl Host {
    /// Looks on the live system, also under `--root`, since that is where programs run.
    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        let executable = |path: &PathBuf| {
            path.metadata()
                .is_ok_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0)
        };
        std::env::split_paths(&search_path())
            .filter(|dir| dir.is_absolute())
            .map(|dir| dir.join(name))
            .find(executable)
    }

    pub async fn run(
        &self,
        argv: &[impl AsRef<str>],
        limit: Duration,
    ) -> Result<Output, ProcessError> {
        self.run_with(argv, &Environment::new(), limit).await
    }

    pub async fn run_with(
        &self,
        argv: &[impl AsRef<str>],
        environment: &Environment,
        limit: Duration,
    ) -> Result<Output, ProcessError> {
        self.run_streaming(argv, environment, limit, &|_| ()).await
    }

    #[deprecated(note = "use `run_streaming`")]
    pub async fn run_aloud(
        &self,
        argv: &[impl AsRef<str>],
        environment: &Environment,
        limit: Duration,
        print: Print<'_>,
    ) -> Result<Output, ProcessError> {
        self.run_streaming(argv, environment, limit, print).await
    }

    /// Starts a program in a process group of its own, with its output in pipes.
    pub(super) fn spawn(
        &self,
        argv: &[impl AsRef<str>],
        environment: &Environment,
    ) -> Result<tokio::process::Child, ProcessError> {
        let program = argv.first().map_or("", AsRef::as_ref).to_owned();
        let path = self
            .find_program(&program)
            .ok_or_else(|| ProcessError::Missing(program.clone()))?;
        let mut command = tokio::process::Command::new(path);
        command
            .args(argv.iter().skip(1).map(AsRef::as_ref))
            .current_dir("/")
            .process_group(0);
        command
            .env("PATH", search_path())
            .env_remove("NOTIFY_SOCKET");
        // OpenRC's tools would take these for those of the service that they are asked about.
        command
            .env_remove("RC_SVCNAME")
            .env_remove("SVCNAME")
            .env_remove("RC_SERVICE");
        command.envs(
            environment
                .iter()
                .map(|(name, value)| (name, value.expose())),
        );
        if std::env::var_os("HOME").is_none() {
            command.env("HOME", "/root");
        }
        let spawned = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        spawned.map_err(|cause| ProcessError::Start { program, cause })
    }

    /// Passes on each line of either stream as soon as it is whole.
    pub async fn run_streaming(
        &self,
        argv: &[impl AsRef<str>],
        environment: &Environment,
        limit: Duration,
        print: Print<'_>,
    ) -> Result<Output, ProcessError> {
        let program = argv.first().map_or("", AsRef::as_ref).to_owned();
        let mut child = self.spawn(argv, environment)?;
        let mut group = Group(
            child
                .id()
                .and_then(|id| i32::try_from(id).ok())
                .map(Pid::from_raw),
        );
        let _mark = group.0.and_then(|group| self.mark(group));

        let mut stdout = Tail::default();
        let mut stderr = Tail::default();
        let ended = {
            let out = stdout.fill(child.stdout.take(), print);
            let err = stderr.fill(child.stderr.take(), print);
            let mut reading = std::pin::pin!(async { tokio::join!(out, err) });
            let mut waiting = std::pin::pin!(tokio::time::timeout(limit, child.wait()));
            tokio::select! {
                _ = &mut reading => waiting.await,
                ended = &mut waiting => {
                    let _ = tokio::time::timeout(DRAIN_TIME, reading).await;
                    ended
                }
            }
        };
        stdout.end_line(print);
        stderr.end_line(print);
        let output = Output {
            truncated: stdout.truncated,
            stdout: stdout.text(),
            stderr: stderr.text(),
        };
        let Ok(ended) = ended else {
            return Err(ProcessError::TimedOut {
                program,
                limit,
                output: output.into(),
            });
        };
        group.0 = None;
        match ended {
            Ok(status) if status.success() => Ok(output),
            Ok(status) => Err(ProcessError::Failed {
                program,
                status,
                output: output.into(),
            }),
            Err(cause) => Err(ProcessError::Start { program, cause }),
        }
    }
}

/// The end of a stream.
#[derive(Default)]
struct Tail {
    bytes: Vec<u8>,
    truncated: bool,
    /// The line that has begun.
    line: Vec<u8>,
}

impl Tail {
    async fn fill(&mut self, stream: Option<impl AsyncRead + Unpin>, print: Print<'_>) {
        let Some(mut stream) = stream else { return };
        while let Ok(read @ 1..) = stream.read_buf(&mut self.bytes).await {
            for index in self.bytes.len() - read..self.bytes.len() {
                match self.bytes[index] {
                    b'\n' | b'\r' => self.end_line(print),
                    byte if self.line.len() < MAX_LINE_BYTES => self.line.push(byte),
                    _ => {}
                }
            }
            if self.bytes.len() > MAX_OUTPUT_BYTES {
                self.bytes.drain(..MAX_OUTPUT_BYTES / 2);
                self.truncated = true;
            }
        }
    }

    fn end_line(&mut self, print: Print) {
        if !self.line.is_empty() {
            print(&String::from_utf8_lossy(&self.line));
            self.line.clear();
        }
    }

    fn text(self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::testing::sandbox;

    #[tokio::test]
    async fn a_command_that_overruns_is_stopped_and_its_output_kept() {
        let (_dir, host) = sandbox(&[]);
        let error = host
            .run(
                &["sh", "-c", "echo begun; sleep 60"],
                Duration::from_secs(2),
            )
            .await
            .unwrap_err();
        assert!(matches!(error, ProcessError::TimedOut { .. }), "{error}");
        assert_eq!(error.output().unwrap().stdout, "begun\n");
    }

    #[tokio::test]
    async fn endless_output_is_cut_to_its_end() {
        let (_dir, host) = sandbox(&[]);
        let script = "head -c 9000000 /dev/zero; echo end";
        let output = host
            .run(&["sh", "-c", script], Duration::from_secs(60))
            .await
            .unwrap();
        assert!(
            output.truncated
                && output.stdout.len() <= MAX_OUTPUT_BYTES
                && output.stdout.ends_with("end\n")
        );
    }
}

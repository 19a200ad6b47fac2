//! Finds and runs `muster` and `muster-agent`.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// From `MUSTER_BIN_DIR`, else freshly built: cargo does not build another package's programs for a test.
pub fn path(program: &str) -> PathBuf {
    static DIR: LazyLock<PathBuf> = LazyLock::new(|| {
        std::env::var_os("MUSTER_BIN_DIR")
            .map(PathBuf::from)
            .unwrap_or_else(|| {
                let mut cargo = Command::new(env!("CARGO"));
                // Cargo sets these for a test, and ring would be built again because they differ.
                for (name, _) in std::env::vars().filter(|(name, _)| {
                    name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
                }) {
                    cargo.env_remove(name);
                }
                let build = cargo
                    // With a test among the targets, the dependencies are those that `cargo test` has built already.
                    .args([
                        "build",
                        "--workspace",
                        "--bins",
                        "--test=e2e",
                        "--message-format=json",
                    ])
                    .current_dir(repository())
                    .output();
                let messages = Ran::from(build.unwrap()).ok();
                let executable = |line| {
                    let built = serde_json::from_str::<serde_json::Value>(line).ok()?;
                    Some(PathBuf::from(
                        built["executable"]
                            .as_str()
                            .filter(|_| built["target"]["name"] == "muster")?,
                    ))
                };
                messages
                    .lines()
                    .find_map(executable)
                    .unwrap()
                    .parent()
                    .unwrap()
                    .to_owned()
            })
    });
    DIR.join(program)
}

/// A command that the developer's own `MUSTER_*` settings do not reach.
pub fn command(program: impl AsRef<std::ffi::OsStr>, dir: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .current_dir(dir)
        .env_remove("MUSTER_COORDINATOR")
        .env_remove("MUSTER_SECRETS")
        .env_remove("MUSTER_DATABASE")
        .env_remove("COLUMNS")
        .env("XDG_STATE_HOME", dir.join("operator-state"))
        .stdin(Stdio::null());
    command
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<std::process::Output> for Ran {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn ok(self) -> String {
        self.result().unwrap_or_else(|failure| panic!("{failure}"))
    }

    pub fn result(self) -> Result<String, String> {
        if self.code == Some(0) {
            Ok(self.stdout)
        } else {
            Err(format!(
                "exit {:?}\n{}{}",
                self.code, self.stdout, self.stderr
            ))
        }
    }

    #[track_caller]
    pub fn fails(&self, code: i32, words: &str) {
        assert!(
            self.code == Some(code) && self.stderr.contains(words),
            "expected exit {code} with {words:?}: {self:#?}"
        );
    }
}

/// A process that is killed when this is dropped, with its standard error in a file.
pub struct Background {
    child: Child,
    log: PathBuf,
}

impl Background {
    pub fn start(command: &mut Command, log: PathBuf) -> Self {
        Self {
            child: command
                .stderr(std::fs::File::create(&log).unwrap())
                .spawn()
                .unwrap(),
            log,
        }
    }

    /// With its standard error on a device that is always full.
    pub fn without_a_log(command: &mut Command) -> Self {
        let full = std::fs::File::create("/dev/full").unwrap();
        Self {
            child: command.stderr(full).spawn().unwrap(),
            log: "/dev/null".into(),
        }
    }

    /// With its standard error on this socket.
    pub fn logging_to(command: &mut Command, log: std::os::unix::net::UnixStream) -> Self {
        let log = std::os::fd::OwnedFd::from(log);
        Self {
            child: command.stderr(log).spawn().unwrap(),
            log: "/dev/null".into(),
        }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    pub fn signal(&self, name: &str) {
        Ran::of(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())])).ok();
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// All that it has written so far, to files and to sockets.
    pub fn written_bytes(&self) -> u64 {
        let counts = std::fs::read_to_string(format!("/proc/{}/io", self.child.id())).unwrap();
        let line = counts.lines().find_map(|it| it.strip_prefix("wchar: "));
        line.unwrap().parse().unwrap()
    }

    pub fn peak_memory_kib(&self) -> u64 {
        self.memory_kib("VmHWM:")
    }

    /// By its label in `/proc/PID/status`.
    pub fn memory_kib(&self, label: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status
            .lines()
            .find_map(|line| {
                line.strip_prefix(label)?
                    .split_whitespace()
                    .next()?
                    .parse()
                    .ok()
            })
            .unwrap()
    }

    /// Waits for a line with these words, and returns it.
    pub fn says(&self, words: &str) -> String {
        crate::until(crate::loopback::LIMIT, || {
            let log = self.log();
            log.lines()
                .find(|line| line.contains(words))
                .map(str::to_owned)
                .ok_or_else(|| format!("no {words:?} in:\n{log}"))
        })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

//! Starts an operator's command, and kills it with all its children if it is cut off.

use std::io;
use std::process::ExitStatus;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tokio::process::{Child, ChildStderr, ChildStdout};

use super::orphans::Mark;
use super::process::Environment;
use super::{Host, ProcessError};

/// Dropping this kills the command and its children, unless it has ended by itself.
pub struct ProcessTree {
    child: Child,
    _mark: Option<Mark>,
}

impl Host {
    pub(crate) fn start_process_tree(&self, argv: &[String]) -> Result<ProcessTree, ProcessError> {
        let child = self.spawn(argv, &Environment::new())?;
        Ok(ProcessTree {
            _mark: group_of(&child).and_then(|group| self.mark(group)),
            child,
        })
    }
}

impl ProcessTree {
    pub fn take_output(&mut self) -> (Option<ChildStdout>, Option<ChildStderr>) {
        (self.child.stdout.take(), self.child.stderr.take())
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }
}

impl Drop for ProcessTree {
    /// A signal fails only if its process has already gone.
    fn drop(&mut self) {
        let Some(group) = group_of(&self.child) else {
            return;
        };
        // While the group is stopped it starts no more children, and those it has keep their parents.
        let _ = killpg(group, Signal::SIGSTOP);
        for process in members_and_descendants(group) {
            let _ = kill(process, Signal::SIGKILL);
        }
        let _ = killpg(group, Signal::SIGKILL);
    }
}

/// Returns `None` once the command has been waited for, after which its id may be another's.
fn group_of(child: &Child) -> Option<Pid> {
    child.id()?.try_into().ok().map(Pid::from_raw)
}

struct Process {
    id: Pid,
    parent: Pid,
    group: Pid,
}

impl Process {
    fn read(entry: io::Result<std::fs::DirEntry>) -> Option<Self> {
        let id = entry.ok()?.file_name().to_str()?.parse().ok()?;
        let stat = std::fs::read(format!("/proc/{id}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // After the name come the state, the parent and the group.
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(1);
        Some(Self {
            id: Pid::from_raw(id),
            parent: Pid::from_raw(fields.next()?.parse().ok()?),
            group: Pid::from_raw(fields.next()?.parse().ok()?),
        })
    }
}

/// Programs such as `timeout` and `sudo` leave the group, and are found by their parents.
fn members_and_descendants(group: Pid) -> Vec<Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten();
    let mut others = Vec::from_iter(entries.filter_map(Process::read));
    let members = others.extract_if(.., |process| process.group == group || process.id == group);
    let mut found = Vec::from_iter(members.map(|process| process.id));
    let mut searched = 0;
    while let Some(parent) = found.get(searched).copied() {
        let children = others.extract_if(.., |process| process.parent == parent);
        found.extend(children.map(|process| process.id));
        searched += 1;
    }
    found
}

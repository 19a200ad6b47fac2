//! What has been done on this machine, durably, so that a crash neither repeats nor forgets work.

mod log;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use muster_proto::Digest;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::host::{FileError, Host};
use crate::report::SharedReport;
use crate::state_file::{self, StateError};
use log::Log;
pub use log::Note;

const FILE: &str = "journal.json";
/// How many tasks the journal keeps. That is far more than are ever assigned at once.
const REMEMBERED_TASKS: usize = 32;
/// A journal with fewer steps is written whole at each change.
const LARGE_STEPS: usize = 100;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entries {
    /// The key that this history belongs to. A cloned machine gets a new key and starts afresh.
    node: Digest,
    /// Step name to the fingerprint that it last succeeded with.
    pub done: BTreeMap<String, String>,
    /// Once-steps that were started and have not succeeded.
    pub attempts: BTreeMap<String, Attempt>,
    tasks: VecDeque<(String, TaskOutcome)>,
    /// The files that were not there before a plan wrote them. Only these are ever removed.
    #[serde(default)]
    pub created: BTreeSet<String>,
    /// The boot in which a step asked for a reboot.
    #[serde(default)]
    pub reboot_from: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// The plan's `retry` at the time.
    pub retry: u64,
    /// `None` if the agent never saw it end.
    pub error: Option<String>,
    #[serde(default)]
    pub fingerprint: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TaskOutcome {
    Started,
    Done,
    Failed { step: String, error: String },
}

impl Entries {
    pub fn task(&self, id: &str) -> Option<TaskOutcome> {
        self.tasks
            .iter()
            .find(|(known, _)| known == id)
            .map(|(_, outcome)| outcome.clone())
    }

    pub fn set_task(&mut self, id: &str, outcome: TaskOutcome) {
        self.tasks.retain(|(known, _)| known != id);
        self.tasks.push_front((id.to_owned(), outcome));
        self.tasks.truncate(REMEMBERED_TASKS);
    }
}

/// The content of [`FILE`].
#[derive(Serialize, Deserialize)]
struct Saved<E> {
    #[serde(flatten)]
    entries: E,
    /// The id of the log that goes on from here. An agent that knows no log drops this key, so a
    /// log is never applied to a file that such an agent has written since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    log: Option<String>,
}

/// The files that plans have created, even under another key. A journal that cannot be read has none.
pub fn created_files(host: &Host) -> BTreeSet<String> {
    let entries = load(host).ok().flatten();
    entries.map(|entries| entries.created).unwrap_or_default()
}

fn load(host: &Host) -> Result<Option<Entries>, StateError> {
    let saved = state_file::load(host, FILE).map_err(|error| match error {
        StateError::Damaged(path) => StateError::DamagedJournal(path),
        other => other,
    })?;
    let Some(Saved { mut entries, log }) = saved else {
        return Ok(None);
    };
    if let Some(id) = log {
        for note in log::read(host, &id)? {
            note.apply_to(&mut entries);
        }
    }
    Ok(Some(entries))
}

/// Fails if the journal would keep the agent from starting.
pub fn check(host: &Host) -> Result<(), StateError> {
    load(host)?;
    Ok(())
}

#[derive(Clone)]
pub struct Journal {
    host: Host,
    report: SharedReport,
    state: Arc<Mutex<State>>,
}

struct State {
    entries: Entries,
    /// `None` unless the file on disk names a log that can take more notes.
    log: Option<Log>,
    /// Whether [`FILE`] by itself may be wrong about which files plans have created.
    has_created_in_log: bool,
}

impl Journal {
    pub fn open(host: &Host, report: &SharedReport, node: Digest) -> Result<Self, StateError> {
        let entries = load(host)?
            .filter(|entries| entries.node == node)
            .unwrap_or(Entries {
                node,
                done: BTreeMap::new(),
                attempts: BTreeMap::new(),
                tasks: VecDeque::new(),
                created: BTreeSet::new(),
                reboot_from: None,
            });
        for (step, fingerprint) in &entries.done {
            report.set_journal_entry(step, Some(fingerprint));
        }
        Ok(Self {
            host: host.clone(),
            report: report.clone(),
            state: Arc::new(Mutex::new(State {
                has_created_in_log: entries.done.len() >= LARGE_STEPS,
                entries,
                log: None,
            })),
        })
    }

    pub async fn read<T>(&self, look: impl FnOnce(&Entries) -> T) -> T {
        look(&self.state.lock().await.entries)
    }

    /// The change is on disk when this returns `Ok`, and has not happened otherwise.
    pub async fn record(&self, change: impl FnOnce(&mut Entries)) -> Result<(), FileError> {
        let mut state = self.state.lock().await;
        let mut changed = state.entries.clone();
        change(&mut changed);
        if changed == state.entries {
            return Ok(());
        }
        state.log = None;
        self.save(&changed, None).await?;
        state.has_created_in_log = false;
        let before = &state.entries.done;
        for step in before.keys().chain(changed.done.keys()) {
            let fingerprint = changed.done.get(step);
            if fingerprint != before.get(step) {
                self.report
                    .set_journal_entry(step, fingerprint.map(String::as_str));
            }
        }
        state.entries = changed;
        Ok(())
    }

    /// The same for a change that a plan makes once for each of its files. Its cost does not grow
    /// with the journal.
    pub async fn note(&self, note: Note) -> Result<(), FileError> {
        let mut state = self.state.lock().await;
        if !note.changes(&state.entries) {
            return Ok(());
        }
        let steps = state.entries.done.len();
        if steps < LARGE_STEPS {
            drop(state);
            return self.record(|entries| note.apply_to(entries)).await;
        }
        // The log is left out of the state meanwhile, so that none goes on after a torn line.
        let mut log = match state.log.take() {
            Some(log) if log.length() < steps => log,
            _ => {
                let id = log::new_id();
                self.save(&state.entries, Some(id.clone())).await?;
                Log::begin(&self.host, &id).await?
            }
        };
        state.has_created_in_log |= !matches!(note, Note::Done { .. });
        log.append(&note).await?;
        state.log = Some(log);
        note.apply_to(&mut state.entries);
        if let Some(step) = note.step() {
            let fingerprint = state.entries.done.get(step).map(String::as_str);
            self.report.set_journal_entry(step, fingerprint);
        }
        Ok(())
    }

    /// Writes the journal whole if files have come or gone. An older agent ignores the log, and
    /// would delete the wrong files.
    pub async fn save_created(&self) -> Result<(), FileError> {
        let mut state = self.state.lock().await;
        if state.has_created_in_log {
            state.log = None;
            self.save(&state.entries, None).await?;
            state.has_created_in_log = false;
        }
        Ok(())
    }

    async fn save(&self, entries: &Entries, log: Option<String>) -> Result<(), FileError> {
        state_file::save(&self.host, FILE, &Saved { entries, log }).await
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::Facts;

    use super::*;
    use crate::host::testing::{put, sandbox};

    const WHOLE: &str = "/var/lib/muster-agent/journal.json";
    const LOG: &str = "/var/lib/muster-agent/journal.log";

    fn open(host: &Host) -> Journal {
        let report = SharedReport::new(Facts::default());
        Journal::open(host, &report, Digest::of("key")).unwrap()
    }

    fn done(number: usize) -> Note {
        Note::Done {
            step: format!("place:/{number}"),
            fingerprint: "1".into(),
        }
    }

    async fn with_steps(host: &Host, count: usize) -> Journal {
        let journal = open(host);
        for number in 0..count {
            journal.note(done(number)).await.unwrap();
        }
        journal
    }

    async fn steps_after_a_restart(host: &Host) -> usize {
        open(host).read(|entries| entries.done.len()).await
    }

    #[tokio::test]
    async fn a_note_in_a_large_journal_writes_one_line_and_outlasts_a_torn_one() {
        let (_dir, host) = sandbox(&[]);
        let journal = with_steps(&host, LARGE_STEPS + 10).await;
        let whole = host.read(WHOLE).unwrap();
        journal.note(done(5000)).await.unwrap();
        assert_eq!(host.read(WHOLE).unwrap(), whole);

        let log = host.read(LOG).unwrap().unwrap();
        put(&host, LOG, &format!("{log}{{\"done\":{{\"st"));
        assert_eq!(steps_after_a_restart(&host).await, LARGE_STEPS + 11);
        open(&host).note(done(5001)).await.unwrap();
        assert_eq!(steps_after_a_restart(&host).await, LARGE_STEPS + 12);
    }

    #[tokio::test]
    async fn a_log_does_not_undo_what_was_written_whole_after_it() {
        let (_dir, host) = sandbox(&[]);
        let journal = with_steps(&host, LARGE_STEPS + 10).await;
        journal.record(|it| it.done.clear()).await.unwrap();
        assert_eq!(steps_after_a_restart(&host).await, 0);
        assert!(journal.report.watch().borrow().journal.is_empty());
    }
}

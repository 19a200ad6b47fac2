//! What has happened: events, nodes' output and timelines. No decision depends on it, so it has a
//! file and a thread of its own, and a coordinator whose history fails goes on without.

mod events;
mod output;
mod timelines;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use muster_core::model::Time;
use muster_core::planner::Transition;
use muster_proto::NodeName;
use muster_proto::v1::{Event, EventList, LogLines, Output, OverviewResponse, Timeline};
use prost::Message;
use rusqlite::Connection;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};

pub use events::{Author, Kind, describe};

const VERSION: u32 = 1;
/// Output past this much is dropped, and the log says so, rather than let it hold up reports.
const QUEUED_OUTPUT_BYTES: usize = 32 << 20;
/// The limits for one message of output. An agent's own are lower.
const MAX_LINES: usize = 2000;
const MAX_BYTES: u32 = 512 << 10;
/// The memory that a line takes beyond its text.
const LINE_BYTES: usize = 96;
/// How long the writer waits after a write has come, so that one transaction serves a burst.
const GATHERING: Duration = Duration::from_millis(10);
/// After a transaction of so many writes, the next waits longer: most of its pages are the same.
const BUSY_WRITES: usize = 16;
const BUSY_GATHERING: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "the history in {file} cannot be used: {cause}; if the disk has room, move that file away and restart the coordinator"
)]
pub struct HistoryError {
    file: String,
    cause: String,
}

/// Where a reader has come to.
#[derive(Clone, Copy)]
pub enum Position {
    /// Before the last entries, of which this is the number.
    Tail(u32),
    /// After the entry with this id.
    After(i64),
}

impl Position {
    pub const START: Self = Self::After(0);

    /// Returns this position and the table's last id. A position beyond that belongs to a history
    /// that has been lost, so the reader starts over.
    fn within(self, database: &Connection, table: &str) -> rusqlite::Result<(Self, i64)> {
        let end = database.query_row(
            &format!("SELECT coalesce(max(id), 0) FROM {table}"),
            [],
            |row| row.get(0),
        )?;
        Ok((
            if matches!(self, Self::After(id) if id > end) {
                Self::START
            } else {
                self
            },
            end,
        ))
    }
}

/// `more` says that there may be more right now.
pub struct Page<T> {
    pub content: T,
    pub is_empty: bool,
    pub next: Position,
    pub more: bool,
}

enum Request {
    Write(Write),
    Read(Read),
}

/// A query. It is given the database, or the reason why that could not be opened.
type Read = Box<dyn FnOnce(Result<&Connection, &str>) + Send>;

enum Write {
    Event(Kind, Event),
    Transitions(Vec<Transition>),
    Removal(NodeName, Time),
    Output(
        NodeName,
        Time,
        Output,
        #[expect(dead_code, reason = "held")] OwnedSemaphorePermit,
    ),
}

#[derive(Clone)]
pub struct History {
    file: Arc<str>,
    requests: mpsc::Sender<Request>,
    room: Arc<Semaphore>,
    /// Changes when something has been written.
    pub written: watch::Receiver<()>,
}

impl History {
    pub fn open(dir: &Path) -> Self {
        let path = dir.join("history.db");
        let (requests, queue) = mpsc::channel();
        let (wrote, written) = watch::channel(());
        let history = Self {
            file: path.display().to_string().into(),
            requests,
            room: Semaphore::new(QUEUED_OUTPUT_BYTES).into(),
            written,
        };
        let writer = Writer::open(&path).map_err(|cause| cause.to_string());
        if let Err(cause) = &writer {
            tracing::error!("{}", history.error(cause));
        }
        std::thread::spawn(move || serve(writer, &queue, &wrote));
        history
    }

    pub fn event(&self, at: Time, author: Author, kind: Kind, node: Option<&NodeName>, text: &str) {
        self.send(Request::Write(Write::Event(
            kind,
            events::new(at, author, kind, node, text),
        )));
    }

    pub fn transitions(&self, transitions: Vec<Transition>) {
        if !transitions.is_empty() {
            self.send(Request::Write(Write::Transitions(transitions)));
        }
    }

    /// Stops the node's timeline, if it has not reached its goal.
    pub fn removal(&self, node: &NodeName, at: Time) {
        self.send(Request::Write(Write::Removal(node.clone(), at)));
    }

    pub fn output(&self, node: &NodeName, at: Time, mut output: Output) {
        output.lines.truncate(MAX_LINES);
        output.lines.shrink_to_fit();
        let size = u32::try_from(output.encoded_len() + (output.lines.len() + 2) * LINE_BYTES)
            .unwrap_or(u32::MAX);
        if size <= MAX_BYTES
            && let Ok(room) = self.room.clone().try_acquire_many_owned(size)
        {
            self.send(Request::Write(Write::Output(
                node.clone(),
                at,
                output,
                room,
            )));
        }
    }

    /// Returns once all that came before is in the file, or has failed.
    pub async fn flush(&self) {
        let _ = self.read(|_| Ok(())).await;
    }

    pub async fn events(
        &self,
        node: Option<NodeName>,
        from: Position,
    ) -> Result<Page<EventList>, HistoryError> {
        self.read(move |database| events::read(database, node.as_ref(), from))
            .await
    }

    pub async fn lines(
        &self,
        node: NodeName,
        from: Position,
    ) -> Result<Page<LogLines>, HistoryError> {
        self.read(move |database| output::read(database, &node, from))
            .await
    }

    pub async fn add_timelines(
        &self,
        overview: OverviewResponse,
    ) -> Result<OverviewResponse, HistoryError> {
        self.read(move |database| timelines::read(database, overview))
            .await
    }

    pub async fn timeline(&self, node: NodeName) -> Result<Option<Timeline>, HistoryError> {
        self.read(move |database| timelines::of_node(database, node.as_str()))
            .await
    }

    async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, HistoryError> {
        let (reply, answer) = oneshot::channel();
        self.send(Request::Read(Box::new(|database| {
            let result = match database {
                Ok(database) => query(database).map_err(|cause| cause.to_string()),
                Err(cause) => Err(cause.to_owned()),
            };
            // The reader may have stopped waiting.
            let _ = reply.send(result);
        })));
        answer
            .await
            .map_err(|_| self.error("its thread has ended"))?
            .map_err(|cause| self.error(&cause))
    }

    fn send(&self, request: Request) {
        // A reader hears of a thread that has ended.
        let _ = self.requests.send(request);
    }

    fn error(&self, cause: &str) -> HistoryError {
        HistoryError {
            file: self.file.to_string(),
            cause: cause.to_owned(),
        }
    }
}

struct Writer {
    database: Connection,
    events: events::Counts,
    output: output::Sizes,
    timelines: timelines::Unfinished,
}

impl Writer {
    fn open(path: &Path) -> anyhow::Result<Self> {
        File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(path)?;
        let database = Connection::open(path)?;
        let version: u32 = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
        anyhow::ensure!(
            version <= VERSION,
            "its version {version} is newer than this muster"
        );
        database.pragma_update(None, "journal_mode", "WAL")?;
        database.pragma_update(None, "synchronous", "NORMAL")?;
        if version == 0 {
            let schema = [events::SCHEMA, output::SCHEMA, timelines::SCHEMA].concat();
            database.execute_batch(&format!(
                "BEGIN; {schema} PRAGMA user_version = {VERSION}; COMMIT;"
            ))?;
        }
        Ok(Self {
            events: events::Counts::of(&database)?,
            output: output::Sizes::of(&database)?,
            timelines: timelines::Unfinished::of(&database)?,
            database,
        })
    }

    fn write(&mut self, writes: Vec<Write>) -> rusqlite::Result<()> {
        let transaction = self.database.transaction()?;
        let mut timelines = self.timelines.edit();
        for write in writes {
            match write {
                Write::Event(kind, event) => {
                    if kind == Kind::Enrol {
                        timelines.begin(&event.node);
                    }
                    self.events.add(&transaction, kind, &event)?;
                }
                Write::Transitions(transitions) => {
                    for transition in &transitions {
                        let arrived = timelines.add(&transaction, transition)?;
                        if let Some((kind, event)) = events::of_transition(transition, arrived) {
                            self.events.add(&transaction, kind, &event)?;
                        }
                    }
                }
                Write::Removal(node, at) => timelines.stop(&transaction, &node, at)?,
                Write::Output(node, at, output, _) => {
                    self.output.add(&transaction, &node, at, output)?
                }
            }
        }
        timelines.save(&transaction)?;
        transaction.commit()
    }

    /// After a transaction that failed, what was counted for it is not in the file.
    fn count_again(&mut self) -> rusqlite::Result<()> {
        self.events = events::Counts::of(&self.database)?;
        self.output = output::Sizes::of(&self.database)?;
        self.timelines = timelines::Unfinished::of(&self.database)?;
        Ok(())
    }
}

fn serve(
    mut writer: Result<Writer, String>,
    queue: &mpsc::Receiver<Request>,
    wrote: &watch::Sender<()>,
) {
    let mut failing = false;
    let mut busy_until = Instant::now();
    while let Ok(first) = queue.recv() {
        if matches!(first, Request::Write(_)) {
            std::thread::sleep(GATHERING.max(busy_until.saturating_duration_since(Instant::now())));
        }
        let mut writes = Vec::new();
        let mut reads = Vec::new();
        for request in std::iter::once(first).chain(queue.try_iter().take(10_000)) {
            match request {
                Request::Write(write) => writes.push(write),
                Request::Read(read) => reads.push(read),
            }
        }
        if let Ok(writer) = writer.as_mut()
            && !writes.is_empty()
        {
            if writes.len() >= BUSY_WRITES {
                busy_until = Instant::now() + BUSY_GATHERING;
            }
            let written = writer.write(writes);
            if let Err(cause) = &written {
                let _ = writer.count_again();
                if !failing {
                    tracing::error!("events and logs are being lost: {cause}");
                }
            }
            failing = written.is_err();
            wrote.send_replace(());
        }
        let database = writer
            .as_ref()
            .map(|writer| &writer.database)
            .map_err(String::as_str);
        for read in reads {
            read(database);
        }
    }
}

#[cfg(test)]
mod tests;

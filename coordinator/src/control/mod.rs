//! The one loop that owns the state: batch events, decide, commit, publish.

mod audit;
mod clock;
mod delivery;
mod early;
mod exec;
mod heartbeat;
mod keys;
mod outbox;
mod refusals;
mod rotation;
mod service_logs;
mod specs;
mod state;
mod views;
mod waiters;

use std::sync::Arc;
use std::time::Duration;

use muster_core::model::PackIndex;
use muster_core::planner::{Planner, TICK};
use muster_proto::NodeName;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::block_in_place;

pub use audit::Action;
pub use exec::{ExecChannel, Execution};
pub use heartbeat::{Heartbeat, STUCK_AFTER};
pub use keys::Keys;
pub use outbox::Outbox;
pub use service_logs::SERVICE_LOG_LIMIT;
pub use state::{ApplyOptions, LinkEnd, LinkId, State};

use crate::history::{Author, History, Kind};
use crate::operators::Operators;
use crate::store::{Backend, Record, StoreError};
use audit::PendingEvent;
use clock::Clock;

pub const NO_SPEC: &str = "the coordinator has no spec yet; run `muster apply`";

/// One commit serves a whole batch. The queue's bound makes agents wait when the loop falls behind.
const MAX_BATCH: usize = 1024;
/// After a batch of one of these sizes the loop pauses, so that more events gather. Each round costs
/// a commit and a survey of the servers, however small it is. A few nodes alone never cause a pause.
const BUSY_BATCH_SIZES: std::ops::Range<usize> = 6..MAX_BATCH / 2;
const GATHERING_PAUSE: Duration = Duration::from_millis(15);

/// Called once the change that made it is durable.
type Reply = Box<dyn FnOnce() + Send>;

enum Event {
    Change(Box<dyn FnOnce(&mut State) -> Reply + Send>),
    /// Runs after the batch is decided, so it never sees a report without its consequences.
    Read(Box<dyn FnOnce(&State) + Send>),
    Export(oneshot::Sender<Result<Vec<Record>, StoreError>>),
}

/// The loop has ended, and the process is about to.
#[derive(Debug, thiserror::Error)]
#[error("the coordinator is stopping")]
pub struct Stopped;

/// A handle through which other tasks read and change the state that the loop owns.
#[derive(Clone)]
pub struct Control {
    events: mpsc::Sender<Event>,
    /// Changes when an operator has done something that may let a pending machine in.
    pub keys: watch::Receiver<Option<Arc<Keys>>>,
    /// Changes whenever the status may have.
    pub rounds: watch::Receiver<()>,
    pub operators: watch::Receiver<Operators>,
    /// Where the applied spec's pushed files are.
    pub packs: watch::Receiver<Arc<PackIndex>>,
    pub history: History,
    pub clock: Clock,
    pub heartbeat: Heartbeat,
}

impl Control {
    /// The returned future is the loop. It ends only if the store fails, since the state in memory
    /// is then ahead of the store; nothing of that decision has been published.
    pub fn new(
        state: State,
        store: Backend,
        heartbeat: Heartbeat,
    ) -> (Self, impl Future<Output = Result<(), StoreError>>) {
        let (events, queue) = mpsc::channel(MAX_BATCH);
        let (round, rounds) = watch::channel(());
        let control = Self {
            events,
            keys: state.watch_keys(),
            rounds,
            operators: state.watch_operators(),
            packs: state.watch_packs(),
            history: state.history.clone(),
            clock: state.clock,
            heartbeat: heartbeat.clone(),
        };
        (control, run(state, store, queue, round, heartbeat))
    }

    /// Returns once the event is in the history's file.
    pub async fn audit(&self, author: Author, kind: Kind, node: Option<&NodeName>, text: &str) {
        self.history
            .event(self.clock.now(), author, kind, node, text);
        self.history.flush().await;
    }

    /// Makes an operator's change, and records it in the audit trail. `change` returns its result and
    /// the event's text. The event is written even if the caller hangs up or the store does not answer.
    pub async fn act<T: Send + 'static>(
        &self,
        action: Action,
        change: impl FnOnce(&mut State) -> Result<(T, String), tonic::Status> + Send + 'static,
    ) -> Result<T, tonic::Status> {
        let (reply, answer) = oneshot::channel();
        let event = Event::Change(Box::new(move |state| {
            let (result, text) = match change(state) {
                Ok(done) => done,
                Err(refusal) => return Box::new(|| respond(reply, Err(refusal))),
            };
            let event = PendingEvent {
                history: state.history.clone(),
                clock: state.clock,
                action,
                text,
                is_confirmed: false,
            };
            Box::new(|| {
                event.confirm();
                respond(reply, Ok(result));
            })
        }));
        self.send(event).await?;
        let result = answer.await.map_err(|_| Stopped)??;
        self.history.flush().await;
        Ok(result)
    }

    /// Returns once the change is durable.
    pub async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut State) -> T + Send + 'static,
    ) -> Result<T, Stopped> {
        let (reply, answer) = oneshot::channel();
        self.send(Event::Change(Box::new(|state| {
            let result = change(state);
            Box::new(|| respond(reply, result))
        })))
        .await?;
        answer.await.map_err(|_| Stopped)
    }

    /// Returns once the change is queued.
    pub async fn tell(
        &self,
        change: impl FnOnce(&mut State) + Send + 'static,
    ) -> Result<(), Stopped> {
        self.send(Event::Change(Box::new(|state| {
            change(state);
            Box::new(|| ())
        })))
        .await
    }

    pub async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&State) -> T + Send + 'static,
    ) -> Result<T, Stopped> {
        let (reply, answer) = oneshot::channel();
        self.send(Event::Read(Box::new(|state| respond(reply, look(state)))))
            .await?;
        answer.await.map_err(|_| Stopped)
    }

    /// The store as it is between two commits.
    pub async fn export(&self) -> Result<Result<Vec<Record>, StoreError>, Stopped> {
        let (reply, answer) = oneshot::channel();
        self.send(Event::Export(reply)).await?;
        answer.await.map_err(|_| Stopped)
    }

    async fn send(&self, event: Event) -> Result<(), Stopped> {
        self.events.send(event).await.map_err(|_| Stopped)
    }
}

/// The caller may have stopped waiting, which is no error.
fn respond<T>(reply: oneshot::Sender<T>, answer: T) {
    let _ = reply.send(answer);
}

async fn run(
    mut state: State,
    mut store: Backend,
    mut queue: mpsc::Receiver<Event>,
    round: watch::Sender<()>,
    heartbeat: Heartbeat,
) -> Result<(), StoreError> {
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut batch = Vec::new();
    loop {
        let has_work_left = state.planner().is_some_and(Planner::has_deferred_nodes);
        let ticked = tokio::select! {
            _ = ticks.tick() => true,
            1.. = queue.recv_many(&mut batch, MAX_BATCH) => false,
            () = tokio::task::yield_now(), if has_work_left => false,
        };
        heartbeat.beat();
        if ticked {
            // The watchdog is fed from here, so that systemd notices a loop that is stuck.
            let _ = sd_notify::notify(&[sd_notify::NotifyState::Watchdog]);
        }
        let batch_size = batch.len();
        let mut replies = Vec::new();
        let mut reads = Vec::new();
        for event in batch.drain(..) {
            match event {
                Event::Change(change) => replies.push(change(&mut state)),
                Event::Read(look) => reads.push(look),
                Event::Export(reply) => respond(reply, store.export().await),
            }
        }
        if ticked || has_work_left || !replies.is_empty() {
            decide_and_publish(&mut state, &mut store).await?;
            round.send_replace(());
        }
        for reply in replies {
            reply();
        }
        for look in reads {
            look(&state);
        }
        let is_busy = BUSY_BATCH_SIZES.contains(&batch_size) && queue.len() < BUSY_BATCH_SIZES.end;
        if is_busy && !has_work_left {
            tokio::time::sleep(GATHERING_PAUSE).await;
        }
    }
}

/// Nothing is published before the store has it.
async fn decide_and_publish(state: &mut State, store: &mut Backend) -> Result<(), StoreError> {
    // Other tasks, the health checks among them, must go on however long this takes.
    let (trust, decision) = block_in_place(|| state.decide());
    let has_writes =
        trust.secrets.is_some() || trust.operators.is_some() || !decision.changes.is_empty();
    let has_messages = !decision.assignments.is_empty() || !decision.kubeconfigs.is_empty();
    if has_writes {
        store.commit(&trust, &decision.changes).await?;
    } else if has_messages {
        // An agent that has heard from a successor must never hear from this coordinator again.
        store.confirm().await?;
    }
    state.publish(trust, decision);
    Ok(())
}

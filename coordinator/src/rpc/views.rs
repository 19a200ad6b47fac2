//! The calls that only look: status, explanations, logs, events and the overview.

use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_proto::NodeName;
use muster_proto::v1::{
    self, EventList, Explanation, HistoryRequest, LogLines, OverviewResponse, WatchRequest,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::access::Access;
use super::{NO_SPEC, invalid};
use crate::control::{Control, SERVICE_LOG_LIMIT, State};
use crate::history::{History, HistoryError, Page, Position};

/// A watcher gets a status at most this often, and never more than a tenth of the loop's time.
const WATCH_PAUSE: Duration = Duration::from_millis(50);
/// This is less than a tick, so that each tick of an idle coordinator brings a heartbeat.
const HEARTBEAT_PAUSE: Duration = Duration::from_millis(500);
const FOLLOW_PAUSE: Duration = Duration::from_millis(100);
const EXPLAINED_LINES: u32 = 12;

pub type Stream<T> = ReceiverStream<Result<T, Status>>;
pub type Sender<T> = mpsc::Sender<Result<T, Status>>;

/// Ends when `fill` does, when the caller hangs up, or when the caller is revoked.
pub fn stream<T: Send + 'static, F>(access: Access, fill: impl FnOnce(Sender<T>) -> F) -> Stream<T>
where
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (sender, stream) = mpsc::channel(1);
    let filled = fill(sender.clone());
    tokio::spawn(async move {
        let ending = tokio::select! {
            biased;
            refusal = access.revoked() => Err(refusal),
            () = sender.closed() => Ok(()),
            ending = filled => ending,
        };
        if let Err(status) = ending {
            let _ = sender.send(Err(status)).await;
        }
    });
    stream.into()
}

pub fn watch(mut control: Control, access: Access, request: WatchRequest) -> Stream<v1::Status> {
    let wants_heartbeats = request.heartbeats;
    let request = Arc::new(request);
    stream(access, async move |sender| {
        let mut last = None;
        let mut last_sent = Instant::now();
        loop {
            control.rounds.mark_unchanged();
            let request = request.clone();
            let timed_status = move |state: &State| {
                let began = Instant::now();
                let status = state.status(&request);
                (status, began.elapsed())
            };
            let (current, cost) = control.read(timed_status).await?;
            if last.as_ref() != Some(&current) {
                let status = v1::Status {
                    now_ms: control.clock.now().0,
                    ..current.clone()
                };
                last = Some(current);
                let _ = sender.send(Ok(status)).await;
                last_sent = Instant::now();
            } else if wants_heartbeats && last_sent.elapsed() >= HEARTBEAT_PAUSE {
                let heartbeat = v1::Status {
                    now_ms: control.clock.now().0,
                    ..v1::Status::default()
                };
                let _ = sender.send(Ok(heartbeat)).await;
                last_sent = Instant::now();
            }
            tokio::time::sleep(WATCH_PAUSE.max(cost * 10)).await;
            control
                .rounds
                .changed()
                .await
                .map_err(|_| crate::control::Stopped)?;
        }
    })
}

fn follow<T: Send + 'static, F>(
    history: &History,
    access: Access,
    request: &HistoryRequest,
    read: impl Fn(History, Position) -> F + Send + 'static,
) -> Stream<T>
where
    F: Future<Output = Result<Page<T>, HistoryError>> + Send,
{
    let mut position = match (request.after, request.tail) {
        (Some(cursor), _) => Position::After(cursor),
        (None, Some(count)) => Position::Tail(count),
        (None, None) => Position::START,
    };
    let mut history = history.clone();
    let follows = request.follow;
    stream(access, move |sender| async move {
        // The first page is sent even if it is empty, since the caller needs its cursor.
        let mut is_first = true;
        loop {
            history.written.mark_unchanged();
            let Page {
                content,
                is_empty,
                next,
                more,
            } = read(history.clone(), position).await?;
            position = next;
            if is_first || !is_empty {
                let _ = sender.send(Ok(content)).await;
            }
            is_first = false;
            if !more {
                if !follows || history.written.changed().await.is_err() {
                    return Ok(());
                }
                tokio::time::sleep(FOLLOW_PAUSE).await;
            }
        }
    })
}

pub async fn logs(
    control: &Control,
    access: Access,
    request: HistoryRequest,
) -> Result<Stream<LogLines>, Status> {
    let name: NodeName = request.node.parse().map_err(invalid)?;
    if !request.follow && !is_or_was_known(control, &name).await? {
        return Err(unknown(&name));
    }
    Ok(follow(
        &control.history,
        access,
        &request,
        move |history, from| {
            let name = name.clone();
            async move { history.lines(name, from).await }
        },
    ))
}

async fn is_or_was_known(control: &Control, name: &NodeName) -> Result<bool, Status> {
    let history = &control.history;
    let last = Position::Tail(1);
    let asked = name.clone();
    Ok(!history.lines(name.clone(), last).await?.is_empty
        || control
            .read(move |state| state.explain(&asked).is_some())
            .await?
        || !history.events(Some(name.clone()), last).await?.is_empty)
}

pub async fn events(
    control: &Control,
    access: Access,
    request: &HistoryRequest,
) -> Result<Stream<EventList>, Status> {
    let name: Option<NodeName> = match request.node.as_str() {
        "" => None,
        text => Some(text.parse().map_err(invalid)?),
    };
    if !request.follow
        && let Some(name) = &name
        && !is_or_was_known(control, name).await?
    {
        return Err(unknown(name));
    }
    Ok(follow(
        &control.history,
        access,
        request,
        move |history, from| {
            let name = name.clone();
            async move { history.events(name, from).await }
        },
    ))
}

pub async fn explain(control: &Control, name: &str) -> Result<Explanation, Status> {
    let name: NodeName = name.parse().map_err(invalid)?;
    let asked = name.clone();
    let Some(mut explanation) = control.read(move |state| state.explain(&asked)).await? else {
        return Err(if is_or_was_known(control, &name).await? {
            Status::not_found(format!(
                "{name} is no longer a node; `muster events --node {name}` and `muster logs {name}` tell what became of it"
            ))
        } else {
            unknown(&name)
        });
    };
    let Ok(root) = explanation.root.parse::<NodeName>() else {
        return Ok(explanation);
    };
    let asked = root.clone();
    match control
        .change(move |state| state.ask_for_service_logs(&asked))
        .await?
    {
        Ok(None) => {}
        Ok(Some(answer)) => match tokio::time::timeout(SERVICE_LOG_LIMIT, answer).await {
            Ok(Ok(logs)) => explanation.services = logs,
            _ => "its agent did not answer".clone_into(&mut explanation.services_missing),
        },
        Err(why) => why.clone_into(&mut explanation.services_missing),
    }
    // The cause is worth having without the output.
    let output = control
        .history
        .lines(root, Position::Tail(EXPLAINED_LINES))
        .await;
    explanation.output = output.map(|page| page.content.lines).unwrap_or_default();
    Ok(explanation)
}

pub async fn overview(control: &Control) -> Result<OverviewResponse, Status> {
    let overview = control
        .read(|state| state.planner().map(|planner| planner.overview()))
        .await?;
    let overview = overview.ok_or_else(|| Status::failed_precondition(NO_SPEC))?;
    Ok(control
        .history
        .add_timelines(OverviewResponse {
            now_ms: control.clock.now().0,
            ..overview
        })
        .await?)
}

pub async fn overview_of(control: &Control, name: &str) -> Result<OverviewResponse, Status> {
    let name: NodeName = name.parse().map_err(invalid)?;
    let asked = name.clone();
    let overview = control
        .read(move |state| Some(state.planner()?.overview_of(&asked, state.now())))
        .await?;
    // The facts are worth having without the history.
    let timeline = control.history.timeline(name).await.ok().flatten();
    let timeline = timeline.filter(|timeline| !timeline.spans.is_empty());
    Ok(OverviewResponse {
        timeline_count: timeline.is_some().into(),
        timelines: Vec::from_iter(timeline),
        now_ms: control.clock.now().0,
        ..overview.unwrap_or_default()
    })
}

fn unknown(name: &NodeName) -> Status {
    Status::not_found(format!(
        "no machine has called as {name}; `muster status` lists the nodes, and `muster-agent status` on a machine says why it cannot call"
    ))
}

impl From<HistoryError> for Status {
    fn from(error: HistoryError) -> Self {
        Self::data_loss(error.to_string())
    }
}

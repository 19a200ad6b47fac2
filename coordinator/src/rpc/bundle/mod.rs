//! Gathers the files of `muster bundle`. The coordinator does this, and not the command line,
//! because only it knows every secret that must be masked.

mod selection;
mod writer;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use muster_proto::NodeName;
use muster_proto::v1::{self, BundlePart, Event, LogLine, WatchRequest};
use prost::Message;
use serde_json::json;
use tokio::task::JoinSet;
use tonic::Status;

use super::access::Access;
use super::masking::Masker;
use super::views::{self, Stream};
use crate::archive::Archive;
use crate::control::{Control, NO_SPEC, State, Stopped};
use crate::history::{HistoryError, Position};
use selection::MAX_NODES;
use writer::Writer;

const EVENTS: u32 = 20_000;
/// How many of the last lines of a node's output are taken, if it has a problem and if it has none.
const LINES_IF_UNWELL: u32 = 2000;
const LINES_IF_WELL: u32 = 200;
const NODES_AT_ONCE: usize = 32;
const SERVICE_LOG_LIMIT: Duration = Duration::from_secs(10);
/// Facts are copied in the control loop, which must not be held up by a whole fleet's at once.
const FACTS_AT_ONCE: usize = 100;
/// Far more than a real machine reports.
const MAX_FACTS_BYTES: usize = 256 << 10;

pub async fn bundle(
    control: &Control,
    archive: &Archive,
    access: Access,
) -> Result<Stream<BundlePart>, Status> {
    let masker = Masker::of(control).await?;
    let control = control.clone();
    let snapshots = archive.known();
    Ok(views::stream(access, move |parts| {
        let bundle = Arc::new(Bundle {
            control,
            writer: Writer::new(masker, parts),
        });
        bundle.gather(snapshots)
    }))
}

struct Bundle {
    control: Control,
    writer: Writer,
}

impl Bundle {
    /// The most useful files come first, in case the bundle fills up or the call is cut.
    async fn gather(self: Arc<Self>, snapshots: v1::SnapshotList) -> Result<(), Status> {
        let writer = &self.writer;
        let read_status = |state: &State| v1::Status {
            now_ms: state.now().0,
            ..state.status(&WatchRequest::default())
        };
        let status = self.control.read(read_status).await?;
        let about = json!({"version": env!("CARGO_PKG_VERSION"), "time": timestamp(status.now_ms)});
        writer.json("coordinator.json", &about).await;
        writer.json("status.json", &status).await;
        writer.json("snapshots.json", &snapshots).await;
        self.add_certificates().await?;
        match views::overview(&self.control).await {
            Ok(overview) => writer.json("overview.json", &overview).await,
            Err(refusal) => {
                let why = refusal.message();
                writer.missing(&format!("overview.json: {why}")).await;
            }
        }
        if let Err(cause) = self.add_events().await {
            writer.missing(&format!("events.json: {cause}")).await;
        }
        self.add_nodes(&status).await?;
        self.add_facts().await?;
        writer.finish().await;
        Ok(())
    }

    async fn add_certificates(&self) -> Result<(), Stopped> {
        let read = |state: &State| Some(state.planner()?.certificates(state.now()));
        match self.control.read(read).await? {
            Some(list) => self.writer.json("certificates.json", &list).await,
            None => {
                let text = format!("certificates.json: {NO_SPEC}");
                self.writer.missing(&text).await;
            }
        }
        Ok(())
    }

    async fn add_events(&self) -> Result<(), HistoryError> {
        let mut events: Vec<Event> = Vec::new();
        let mut position = Position::Tail(EVENTS);
        while events.len() < EVENTS as usize {
            let page = self.control.history.events(None, position).await?;
            events.extend(page.content.events);
            position = page.next;
            if !page.more {
                break;
            }
        }
        self.writer.json("events.json", &events).await;
        if events.len() >= EVENTS as usize {
            let text = format!("events before the last {EVENTS}: `muster events` prints them all");
            self.writer.missing(&text).await;
        }
        Ok(())
    }

    async fn add_nodes(self: &Arc<Self>, status: &v1::Status) -> Result<(), Status> {
        let chosen = selection::select(status);
        let mut waiting = chosen.unwell.into_iter();
        let mut running = JoinSet::new();
        loop {
            for name in waiting.by_ref().take(NODES_AT_ONCE - running.len()) {
                let bundle = self.clone();
                running.spawn(async move { bundle.add_unwell_node(&name).await });
            }
            let Some(ended) = running.join_next().await else {
                break;
            };
            ended.map_err(|lost| Status::internal(lost.to_string()))??;
        }
        for name in &chosen.well {
            self.add_output(name, LINES_IF_WELL).await;
        }
        for (count, which) in [
            (chosen.unwell_left_out, "with a problem"),
            (chosen.well_left_out, "without a problem"),
        ] {
            if count > 0 {
                let text = format!(
                    "the logs of {count} more nodes {which}: a bundle has those of {MAX_NODES}; use `muster explain` and `muster logs` for the others"
                );
                self.writer.missing(&text).await;
            }
        }
        Ok(())
    }

    async fn add_unwell_node(&self, name: &NodeName) -> Result<(), Stopped> {
        let asked = name.clone();
        let path = format!("nodes/{name}/explanation.json");
        match self
            .control
            .read(move |state| state.explain(&asked))
            .await?
        {
            Some(explanation) => self.writer.json(&path, &explanation).await,
            None => {
                let text = format!("{path}: it is no longer a node");
                self.writer.missing(&text).await;
            }
        }
        self.add_output(name, LINES_IF_UNWELL).await;
        self.add_service_logs(name).await
    }

    async fn add_output(&self, name: &NodeName, count: u32) {
        let path = format!("nodes/{name}/muster.log");
        let history = &self.control.history;
        match history.lines(name.clone(), Position::Tail(count)).await {
            Ok(page) => {
                let describe = |LogLine { at_ms, step, text }: &LogLine| {
                    format!("{} {step}: {text}", timestamp(*at_ms))
                };
                let lines = Vec::from_iter(page.content.lines.iter().map(describe));
                self.writer.lines(&path, &lines).await;
            }
            Err(cause) => self.writer.missing(&format!("{path}: {cause}")).await,
        }
    }

    async fn add_service_logs(&self, name: &NodeName) -> Result<(), Stopped> {
        let asked = name.clone();
        let ask = move |state: &mut State| state.ask_for_service_logs(&asked);
        let logs = match self.control.change(ask).await? {
            Ok(None) => return Ok(()),
            Ok(Some(answer)) => match tokio::time::timeout(SERVICE_LOG_LIMIT, answer).await {
                Ok(Ok(logs)) => Ok(logs),
                _ => Err("its agent did not answer"),
            },
            Err(why) => Err(why),
        };
        let path = format!("nodes/{name}/services.log");
        match logs {
            Ok(logs) => {
                let mut lines = Vec::new();
                for log in logs {
                    lines.push(format!("{}:", log.service));
                    lines.extend(log.lines.iter().map(|line| format!("  {line}")));
                }
                self.writer.lines(&path, &lines).await;
            }
            Err(why) => self.writer.missing(&format!("{path}: {why}")).await,
        }
        Ok(())
    }

    async fn add_facts(&self) -> Result<(), Stopped> {
        let names = self.control.read(|state| {
            let nodes = state.planner().into_iter().flat_map(|it| it.enrolled());
            Vec::from_iter(nodes.map(|(name, _)| name.clone()))
        });
        for batch in names.await?.chunks(FACTS_AT_ONCE) {
            let asked = batch.to_vec();
            let read =
                move |state: &State| Vec::from_iter(asked.iter().map(|name| facts_of(state, name)));
            for (name, facts) in batch.iter().zip(self.control.read(read).await?) {
                let path = format!("nodes/{name}/facts.json");
                match facts {
                    Ok(facts) => self.writer.json(&path, &facts).await,
                    Err(why) => self.writer.missing(&format!("{path}: {why}")).await,
                }
            }
        }
        Ok(())
    }
}

fn facts_of(state: &State, name: &NodeName) -> Result<v1::Facts, &'static str> {
    match state.planner().and_then(|planner| planner.facts_of(name)) {
        None => Err("its agent is not connected"),
        Some(facts) if facts.encoded_len() > MAX_FACTS_BYTES => Err("they are too large"),
        Some(facts) => Ok(facts.clone()),
    }
}

/// In UTC, to the second.
fn timestamp(at_ms: u64) -> String {
    const END_OF_9999_MS: u64 = 253_402_300_799_000;
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(at_ms.min(END_OF_9999_MS));
    humantime::format_rfc3339_seconds(time).to_string()
}

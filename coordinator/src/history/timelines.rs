//! Where each node's time went, from its enrolment until it first reached its goal.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use muster_core::model::Time;
use muster_core::planner::Transition;
use muster_proto::NodeName;
use muster_proto::v1::{OverviewResponse, Phase, Span, TimeSpent, Timeline};
use prost::Message;
use rusqlite::{Connection, OptionalExtension, params};

pub const SCHEMA: &str = "
    CREATE TABLE timelines (id INTEGER PRIMARY KEY AUTOINCREMENT, node TEXT NOT NULL UNIQUE, body BLOB NOT NULL);";
const KEPT: i64 = 20_000;
const MAX_SPANS: usize = 200;
/// A shorter span is merged into the one that follows.
const SHORTEST_SPAN_MS: u64 = 20;
const FIRST_SHOWN: usize = 24;
const SLOWEST_SHOWN: usize = 24;
const LABELS_SHOWN: usize = 12;
const REMOVED: &str = "removed";

/// The nodes that have not reached their goal yet. The transitions of all others cost no query.
pub struct Unfinished(HashSet<String>);

impl Unfinished {
    pub fn of(database: &Connection) -> rusqlite::Result<Self> {
        let open = all(database)?
            .into_iter()
            .filter(|timeline| timeline.done_ms == 0);
        Ok(Self(open.map(|timeline| timeline.node).collect()))
    }

    pub fn edit(&mut self) -> Edits<'_> {
        Edits {
            open: &mut self.0,
            changed: HashMap::new(),
        }
    }
}

/// The timelines that one transaction changes.
pub struct Edits<'a> {
    open: &'a mut HashSet<String>,
    changed: HashMap<String, Timeline>,
}

impl Edits<'_> {
    /// Starts the timeline anew, since a new machine has this name.
    pub fn begin(&mut self, node: &str) {
        self.open.insert(node.to_owned());
        self.changed.insert(
            node.to_owned(),
            Timeline {
                node: node.to_owned(),
                ..Timeline::default()
            },
        );
    }

    /// Returns whether the transition ends the timeline.
    pub fn add(
        &mut self,
        database: &Connection,
        transition: &Transition,
    ) -> rusqlite::Result<bool> {
        let Some(timeline) = self.unfinished(database, &transition.node)? else {
            return Ok(false);
        };
        if transition.done {
            timeline.done_ms = transition.at.0;
            self.open.remove(transition.node.as_str());
            return Ok(true);
        }
        let is_full = timeline.spans.len() >= MAX_SPANS;
        let fleeting = timeline
            .spans
            .pop_if(|last| is_full || transition.at.0 < last.at_ms + SHORTEST_SPAN_MS);
        let span = Span {
            at_ms: fleeting.map_or(transition.at.0, |last| last.at_ms),
            phase: transition.phase.into(),
            label: transition.label.clone(),
        };
        if timeline
            .spans
            .last()
            .is_none_or(|last| (last.phase, &last.label) != (span.phase, &span.label))
        {
            timeline.spans.push(span);
        }
        Ok(false)
    }

    /// Notes that the node has been removed. The timeline stays open, since a removal can be undone.
    pub fn stop(
        &mut self,
        database: &Connection,
        node: &NodeName,
        at: Time,
    ) -> rusqlite::Result<()> {
        let Some(timeline) = self.unfinished(database, node)? else {
            return Ok(());
        };
        // The time of a machine that was away has stopped already.
        let stopped = timeline.spans.pop_if(|last| takes_no_time(last));
        timeline.spans.push(Span {
            at_ms: stopped.map_or(at.0, |last| last.at_ms),
            phase: Phase::Removing.into(),
            label: REMOVED.to_owned(),
        });
        Ok(())
    }

    /// Returns the node's timeline for a change, unless the node has reached its goal.
    fn unfinished(
        &mut self,
        database: &Connection,
        node: &NodeName,
    ) -> rusqlite::Result<Option<&mut Timeline>> {
        if !self.open.contains(node.as_str()) {
            return Ok(None);
        }
        Ok(match self.changed.entry(node.to_string()) {
            Entry::Occupied(known) => Some(known.into_mut()),
            Entry::Vacant(place) => {
                of_node(database, node.as_str())?.map(|stored| place.insert(stored))
            }
        })
    }

    pub fn save(self, database: &Connection) -> rusqlite::Result<()> {
        let mut newest = 0;
        for (node, timeline) in self.changed {
            let body = timeline.encode_to_vec();
            let updated_rows = database
                .prepare_cached("UPDATE timelines SET body = ? WHERE node = ?")?
                .execute(params![body, node])?;
            if updated_rows == 0 {
                database
                    .prepare_cached("INSERT INTO timelines VALUES (NULL, ?, ?)")?
                    .execute(params![node, body])?;
                newest = database.last_insert_rowid();
            }
        }
        if newest > KEPT {
            let mut trim =
                database.prepare_cached("DELETE FROM timelines WHERE id <= ? RETURNING node")?;
            for node in trim.query_map([newest - KEPT], |row| row.get::<_, String>(0))? {
                self.open.remove(&node?);
            }
        }
        Ok(())
    }
}

fn decode(row: &rusqlite::Row) -> rusqlite::Result<Timeline> {
    Ok(Timeline::decode(row.get_ref(0)?.as_blob()?).unwrap_or_default())
}

/// Whether a timeline that ends with this span has stopped, since its machine has gone.
fn takes_no_time(last: &Span) -> bool {
    last.label == "offline" || last.label == REMOVED
}

pub fn of_node(database: &Connection, node: &str) -> rusqlite::Result<Option<Timeline>> {
    database
        .prepare_cached("SELECT body FROM timelines WHERE node = ?")?
        .query_row([node], decode)
        .optional()
}

fn all(database: &Connection) -> rusqlite::Result<Vec<Timeline>> {
    database
        .prepare_cached("SELECT body FROM timelines")?
        .query_map([], decode)?
        .collect()
}

pub fn read(
    database: &Connection,
    mut overview: OverviewResponse,
) -> rusqlite::Result<OverviewResponse> {
    let mut timelines = all(database)?;
    timelines.retain(|timeline| !timeline.spans.is_empty());
    let start = |timeline: &Timeline| timeline.spans[0].at_ms;
    let end = |timeline: &Timeline| match timeline.spans.last() {
        Some(last) if timeline.done_ms == 0 && takes_no_time(last) => last.at_ms,
        _ if timeline.done_ms == 0 => overview.now_ms,
        _ => timeline.done_ms,
    };

    let mut totals: HashMap<(i32, &str), Vec<u64>> = HashMap::new();
    for timeline in &timelines {
        let mut own: HashMap<_, u64> = HashMap::new();
        let ends = timeline
            .spans
            .iter()
            .skip(1)
            .map(|next| next.at_ms)
            .chain([end(timeline)]);
        for (span, end) in timeline.spans.iter().zip(ends) {
            *own.entry((span.phase, span.label.as_str())).or_default() +=
                end.saturating_sub(span.at_ms);
        }
        for (key, ms) in own {
            totals.entry(key).or_default().push(ms);
        }
    }
    let mut spent = Vec::from_iter(totals.into_iter().map(|((phase, label), times)| TimeSpent {
        phase,
        label: label.to_owned(),
        nodes: times.len() as u32,
        mean_ms: times.iter().sum::<u64>() / times.len() as u64,
        longest_ms: times.into_iter().max().unwrap_or(0),
    }));
    spent.sort_by_key(|spent| Reverse(spent.longest_ms));
    spent.truncate(LABELS_SHOWN);

    let timeline_count = timelines.len() as u32;
    timelines.sort_by_key(start);
    let mut later = timelines.split_off(FIRST_SHOWN.min(timelines.len()));
    later.sort_by_key(|timeline| Reverse(end(timeline).saturating_sub(start(timeline))));
    timelines.extend(later.into_iter().take(SLOWEST_SHOWN));
    overview.timelines = timelines;
    overview.timeline_count = timeline_count;
    overview.spent = spent;
    Ok(overview)
}

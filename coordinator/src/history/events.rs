//! The audit trail. Each class of event has its own limit, so that a flood of one pushes out no other.

use std::net::IpAddr;

use muster_core::model::Time;
use muster_core::planner::{Notice, Transition};
use muster_proto::text::{excerpt, printable};
use muster_proto::v1::{Event, EventList, Phase};
use muster_proto::{Digest, NodeName};
use rusqlite::{Connection, params};

use super::{Page, Position};

pub const SCHEMA: &str = "
    CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, class INTEGER NOT NULL, at INTEGER NOT NULL,
        actor TEXT NOT NULL, address TEXT NOT NULL, kind TEXT NOT NULL, node TEXT NOT NULL, text TEXT NOT NULL);
    CREATE INDEX events_by_class ON events (class);";
/// How many events of each [`Class`] are kept.
pub const KEPT: [i64; 4] = [20_000, 50_000, 50_000, 2_000];
const TEXT_CHARS: usize = 600;
const PAGE: i64 = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Apply,
    Approve,
    Remove,
    Retry,
    Reset,
    /// An operator has asked for reboots, restarts or maintenance, or has cancelled the rollout.
    Operate,
    Refound,
    Certs,
    ClusterRestore,
    Kubeconfig,
    Operator,
    Rotate,
    Backup,
    Exec,
    /// How a command of `muster exec` has ended on one node.
    ExecResult,
    /// An operator has asked for a snapshot, fetched one or pushed one.
    SnapshotCommand,
    Snapshot,
    Enrol,
    Revoke,
    Found,
    Evict,
    Delete,
    Drain,
    Uncordon,
    Restart,
    Renew,
    Reboot,
    Drift,
    Hardware,
    Fabric,
    /// An operator has asked for a fabric test, or has cancelled one.
    FabricCommand,
    /// A node's agent has been upgraded, or has failed to be.
    Agent,
    /// An operator has chosen the fleet's agent, or has cancelled that.
    AgentCommand,
    Done,
    Fail,
    Disconnect,
    Reconnect,
    Refuse,
}

/// The numbers are stored with each event.
#[derive(Clone, Copy)]
enum Class {
    Operator = 0,
    Membership = 1,
    Node = 2,
    Refusal = 3,
}

impl Kind {
    fn word_and_class(self) -> (&'static str, Class) {
        match self {
            Self::Apply => ("apply", Class::Operator),
            Self::Approve => ("approve", Class::Operator),
            Self::Remove => ("remove", Class::Operator),
            Self::Retry => ("retry", Class::Operator),
            Self::Reset => ("reset", Class::Operator),
            Self::Operate => ("operate", Class::Operator),
            Self::Refound => ("refound", Class::Operator),
            Self::Certs => ("certs", Class::Operator),
            Self::ClusterRestore => ("cluster-restore", Class::Operator),
            Self::Kubeconfig => ("kubeconfig", Class::Operator),
            Self::Operator => ("operator", Class::Operator),
            Self::Backup => ("backup", Class::Operator),
            Self::Exec => ("exec", Class::Operator),
            Self::ExecResult => ("exec", Class::Node),
            Self::SnapshotCommand => ("snapshot", Class::Operator),
            Self::Snapshot => ("snapshot", Class::Membership),
            Self::Enrol => ("enrol", Class::Membership),
            Self::Revoke => ("revoke", Class::Membership),
            Self::Found => ("found", Class::Membership),
            Self::Evict => ("evict", Class::Membership),
            Self::Delete => ("delete", Class::Membership),
            Self::Drain => ("drain", Class::Node),
            Self::Uncordon => ("uncordon", Class::Node),
            Self::Restart => ("restart", Class::Node),
            Self::Renew => ("renew", Class::Node),
            Self::Reboot => ("reboot", Class::Node),
            Self::Drift => ("drift", Class::Node),
            Self::Hardware => ("hardware", Class::Node),
            Self::Fabric => ("fabric", Class::Node),
            Self::FabricCommand => ("fabric", Class::Operator),
            Self::Agent => ("agent", Class::Node),
            Self::Rotate => ("rotate", Class::Operator),
            Self::AgentCommand => ("agent", Class::Operator),
            Self::Done => ("done", Class::Node),
            Self::Fail => ("fail", Class::Node),
            Self::Disconnect => ("disconnect", Class::Node),
            Self::Reconnect => ("reconnect", Class::Node),
            Self::Refuse => ("refuse", Class::Refusal),
        }
    }
}

#[derive(Clone)]
pub enum Author {
    Muster,
    Machine(IpAddr),
    Operator(String, IpAddr),
}

/// Makes an event, and writes it to the coordinator's log.
pub fn new(at: Time, author: Author, kind: Kind, node: Option<&NodeName>, text: &str) -> Event {
    let (actor, address) = match author {
        Author::Muster => Default::default(),
        Author::Machine(address) => (String::new(), address.to_string()),
        Author::Operator(name, address) => (name, address.to_string()),
    };
    let event = Event {
        at_ms: at.0,
        actor,
        address,
        kind: kind.word_and_class().0.to_owned(),
        node: node.map(ToString::to_string).unwrap_or_default(),
        text: excerpt(&printable(text), TEXT_CHARS),
    };
    let [event_kind, node, actor, address] =
        [&event.kind, &event.node, &event.actor, &event.address]
            .map(|text| (!text.is_empty()).then_some(tracing::field::display(text)));
    if matches!(kind, Kind::Fail | Kind::Refuse) {
        tracing::warn!(event = event_kind, node, actor, address, "{}", event.text);
    } else {
        tracing::info!(event = event_kind, node, actor, address, "{}", event.text);
    }
    event
}

/// `arrived` says that the node is at its goal for the first time.
pub fn of_transition(transition: &Transition, arrived: bool) -> Option<(Kind, Event)> {
    let (kind, text) = match transition {
        _ if arrived => (Kind::Done, format!("it is {}", transition.phase)),
        Transition {
            phase: Phase::Failed,
            summary,
            ..
        } => (Kind::Fail, summary.clone()),
        Transition {
            cause: "drift",
            summary,
            ..
        } => (Kind::Drift, summary.clone()),
        Transition {
            cause: "offline", ..
        } => (Kind::Disconnect, "its agent's connection ended".to_owned()),
        _ => return None,
    };
    Some((
        kind,
        new(
            transition.at,
            Author::Muster,
            kind,
            Some(&transition.node),
            &text,
        ),
    ))
}

/// The kind, the node and the text of a notice's event.
pub fn describe(notice: &Notice) -> (Kind, Option<&NodeName>, String) {
    let of_cluster = |verb: &str, ca: &Digest| {
        (
            Kind::Found,
            None,
            format!("the cluster is {verb}, with the CA {}", ca.short()),
        )
    };
    match notice {
        Notice::Founded(ca) => of_cluster("founded", ca),
        Notice::Adopted(ca) => of_cluster("adopted", ca),
        Notice::Admitted(node, pool) => (
            Kind::Enrol,
            Some(node),
            format!("it enrolled in pool {pool}, with an operator's approval"),
        ),
        Notice::Restored(node) => (
            Kind::ClusterRestore,
            Some(node),
            "it has brought the cluster back".to_owned(),
        ),
        Notice::Superseded(node) => (
            Kind::ClusterRestore,
            Some(node),
            "it is stopped, since its data is from before a restore or recovery".to_owned(),
        ),
        Notice::DrainBegun(node) => (Kind::Drain, Some(node), "it is being drained".to_owned()),
        Notice::Drained(node) => (Kind::Drain, Some(node), "it is drained".to_owned()),
        Notice::DrainCalledOff(node) => {
            let text = "its drain has ended unfinished";
            (Kind::Drain, Some(node), text.to_owned())
        }
        Notice::FaultFound(node, fault) => (Kind::Hardware, Some(node), fault.clone()),
        Notice::FaultsCleared(node) => {
            let text = "its hardware faults are cleared";
            (Kind::Hardware, Some(node), text.to_owned())
        }
        Notice::RepairGivenUp(node) => {
            let text = "it stays out of work, and is not rebooted again";
            (Kind::Hardware, Some(node), text.to_owned())
        }
        Notice::FabricTested(node, result) => {
            let text = format!("its fabric test has ended: {result}");
            (Kind::Fabric, Some(node), text)
        }
        Notice::AgentUpgraded(node, version) => {
            let text = format!("its agent has been upgraded to {version}");
            (Kind::Agent, Some(node), text)
        }
        Notice::AgentUpgradeFailed(node, why) => {
            let text = format!("its upgrade has failed: {why}");
            (Kind::Agent, Some(node), text)
        }
        Notice::Uncordoned(node) => (Kind::Uncordon, Some(node), "it takes pods again".to_owned()),
        Notice::Reconnected(node) => {
            let text = "its agent is connected again";
            (Kind::Reconnect, Some(node), text.to_owned())
        }
        Notice::Rebooted(node) => {
            let text = "it has rebooted, and its agent is connected again";
            (Kind::Reboot, Some(node), text.to_owned())
        }
        Notice::NodeDeleted(node) => {
            let text = "its Node has been deleted from Kubernetes";
            (Kind::Delete, Some(node), text.to_owned())
        }
        Notice::RestartBegun(node) => (
            Kind::Restart,
            Some(node),
            "its Kubernetes is being restarted".to_owned(),
        ),
        Notice::RenewalBegun(node) => (
            Kind::Renew,
            Some(node),
            "its certificates are being renewed".to_owned(),
        ),
        Notice::RebootBegun(node, step) => (
            Kind::Reboot,
            Some(node),
            format!("it is rebooting for {step}"),
        ),
        Notice::Evicted(node) => (
            Kind::Evict,
            Some(node),
            "what the cluster had under this name is deleted".to_owned(),
        ),
        Notice::SnapshotSaved(node, name) => (
            Kind::Snapshot,
            Some(node),
            format!("it has saved the snapshot {name}"),
        ),
        Notice::SnapshotFailed(node, why) => (Kind::Fail, Some(node), why.clone()),
        Notice::SnapshotSkipped(node) => {
            let text = "its etcd member is removed without a snapshot, since none could be saved";
            (Kind::Snapshot, Some(node), text.to_owned())
        }
        Notice::EvictionDropped(node) => {
            let text = "a working member has this name now, so the cluster keeps it";
            (Kind::Evict, Some(node), text.to_owned())
        }
    }
}

pub struct Counts([i64; KEPT.len()]);

impl Counts {
    pub fn of(database: &Connection) -> rusqlite::Result<Self> {
        let mut counts = [0; KEPT.len()];
        for (count, class) in counts.iter_mut().zip(0..) {
            *count = database.query_row(
                "SELECT count(*) FROM events WHERE class = ?",
                [class],
                |row| row.get(0),
            )?;
        }
        Ok(Self(counts))
    }

    pub fn add(
        &mut self,
        database: &Connection,
        kind: Kind,
        event: &Event,
    ) -> rusqlite::Result<()> {
        let class = kind.word_and_class().1 as usize;
        let Event {
            at_ms,
            actor,
            address,
            kind,
            node,
            text,
        } = event;
        let mut insert =
            database.prepare_cached("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)")?;
        insert.execute(params![
            class as i64,
            at_ms.cast_signed(),
            actor,
            address,
            kind,
            node,
            text
        ])?;
        if self.0[class] < KEPT[class] {
            self.0[class] += 1;
            return Ok(());
        }
        let mut trim = database.prepare_cached(
            "DELETE FROM events WHERE id = (SELECT min(id) FROM events WHERE class = ?)",
        )?;
        trim.execute([class as i64])?;
        Ok(())
    }
}

pub fn read(
    database: &Connection,
    node: Option<&NodeName>,
    from: Position,
) -> rusqlite::Result<Page<EventList>> {
    let node = node.map(NodeName::as_str);
    let (from, end) = from.within(database, "events")?;
    let mut last = match from {
        Position::After(id) => id,
        Position::Tail(count) => database.query_row(
            "SELECT coalesce((SELECT id FROM events WHERE ?1 IS NULL OR node = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2), 0)",
            params![node, count],
            |row| row.get(0),
        )?,
    };
    let mut query = database.prepare_cached(
        "SELECT id, at, actor, address, kind, node, text FROM events WHERE id > ?2 AND (?1 IS NULL OR node = ?1) ORDER BY id LIMIT ?3",
    )?;
    let after = last;
    let events = query.query_map(params![node, after, PAGE], |row| {
        last = row.get(0)?;
        Ok(Event {
            at_ms: row.get::<_, i64>(1)?.cast_unsigned(),
            actor: row.get(2)?,
            address: row.get(3)?,
            kind: row.get(4)?,
            node: row.get(5)?,
            text: row.get(6)?,
        })
    })?;
    let events: Vec<_> = events.collect::<Result<_, _>>()?;
    let more = events.len() as i64 == PAGE;
    let cursor = if more { last } else { end };
    Ok(Page {
        more,
        is_empty: events.is_empty(),
        content: EventList { events, cursor },
        next: Position::After(cursor),
    })
}

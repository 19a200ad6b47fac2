//! What a snapshot is needed for, and how long an upgrade or a removal waits for it.

use std::time::Duration;

use muster_proto::NodeName;

use super::{History, Update, saving};
use crate::model::{Cleanup, Purpose, Reason, RolloutStage, SnapshotOccasion, Time};
use crate::planner::Notice;
use crate::planner::actions::Action;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::jobs::{Owner, TRIES};
use crate::planner::membership::{cleanups, etcd};
use crate::planner::operations::rollout;

/// A cluster that has just been founded or restored gets this long for its servers to join.
const FIRST_DELAY: Duration = Duration::from_secs(60);
/// A dead member brings etcd nearer to losing its quorum, so its removal waits no longer than this.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(15 * 60);

/// One snapshot can meet several needs. The first of them in this order is its occasion.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    /// An operator has asked for a snapshot, which will have this name.
    Request(String),
    Upgrade,
    /// This node's etcd member is about to be removed.
    MemberRemoval(NodeName),
    Schedule,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wait {
    Pending {
        since: Time,
        /// How many tries have failed since then.
        failures: u32,
    },
    /// The upgrade or the removal may go ahead.
    Over,
}

impl Need {
    pub(super) fn occasion(&self) -> SnapshotOccasion {
        match self {
            Self::Request(_) => SnapshotOccasion::Request,
            Self::Upgrade => SnapshotOccasion::Upgrade,
            Self::MemberRemoval(_) => SnapshotOccasion::MemberRemoval,
            Self::Schedule => SnapshotOccasion::Schedule,
        }
    }
}

impl Wait {
    pub(super) fn new(since: Time) -> Self {
        Self::Pending { since, failures: 0 }
    }
}

/// Returns `None` unless there is a cluster whose servers muster runs.
pub(super) fn present_history(cx: &Context) -> Option<History> {
    cx.lifecycle()?;
    if cx.config.is_workers_only() {
        return None;
    }
    Some((cx.identity()?, cx.formation.epoch()))
}

/// Notes the needs that have arisen, and drops those that have passed.
pub(super) fn update(cx: &Context, now: Time) -> Vec<Action> {
    let mut actions = Vec::new();
    if let Some(history) = present_history(cx)
        && cx.snapshots.history.map(|(known, _)| known) != Some(history)
    {
        actions.push(Update::NoteHistory(history, now).into());
    }
    let is_configured = cx.spec().snapshots.is_some();
    for (need, wait) in &cx.snapshots.needs {
        let lasts = match need {
            Need::Request(_) => true,
            Need::Upgrade => is_configured && is_upgrade_ahead(cx),
            Need::MemberRemoval(name) => is_configured && is_leaving(cx, name),
            Need::Schedule => is_scheduled(cx, now),
        };
        if !lasts {
            actions.push(Update::SetWait(need.clone(), None).into());
        } else if let Need::MemberRemoval(name) = need
            && has_waited_enough(cx, *wait, now)
        {
            actions.push(Update::SetWait(need.clone(), Some(Wait::Over)).into());
            actions.push(Action::Announce(Notice::SnapshotSkipped(name.clone())));
        }
    }
    if is_configured {
        for need in arising(cx, now) {
            if !cx.snapshots.needs.contains_key(&need) {
                actions.push(Update::SetWait(need, Some(Wait::new(now))).into());
            }
        }
    }
    actions
}

fn arising(cx: &Context, now: Time) -> Vec<Need> {
    let mut needs = Vec::new();
    if is_scheduled(cx, now) {
        needs.push(Need::Schedule);
    }
    if is_upgrade_ahead(cx) {
        needs.push(Need::Upgrade);
    }
    // A removal can wait for days for other reasons, so its snapshot is the last thing before it.
    let mut add_removal = |name: &NodeName, cleanup: &Cleanup| {
        if cleanup.etcd && matches!(etcd::check_removal(cx, name, cleanup, now), Ok(Some(_))) {
            needs.push(Need::MemberRemoval(name.clone()));
        }
    };
    for (name, cleanup) in cx.cleanups.iter() {
        add_removal(name, cleanup);
    }
    for server in cx.servers() {
        if is_drained_to_leave(cx, server.name) {
            add_removal(server.name, &cleanups::of_node(server));
        }
    }
    needs
}

fn is_scheduled(cx: &Context, now: Time) -> bool {
    let snapshots = &cx.snapshots;
    let (Some(settings), Some((history, since))) = (&cx.spec().snapshots, snapshots.history) else {
        return false;
    };
    if present_history(cx) != Some(history) || snapshots.archive.is_none() {
        return false;
    }
    let every = Duration::from_secs(settings.every.seconds.into());
    let (ca, epoch) = history;
    let has_recent_one = snapshots
        .all_of(ca)
        .any(|snapshot| snapshot.epoch == epoch && snapshot.taken.is_within(every, now));
    !has_recent_one && !since.is_within(FIRST_DELAY.min(every), now)
}

/// Whether the cluster's next step may be the first one to another version.
fn is_upgrade_ahead(cx: &Context) -> bool {
    let is_next =
        |server: EnrolledNode| rollout::awaits_step(cx, server) && !server.pool.rollout.paused;
    cx.servers()
        .any(|server| is_next(server) && begins_upgrade(cx, server))
}

/// Whether this server would be the first to get the spec's version.
fn begins_upgrade(cx: &Context, server: EnrolledNode) -> bool {
    let wanted = cx.spec().kubernetes.version.as_ref();
    let has_version = |server: EnrolledNode| {
        let running = server.record.running.as_ref()?;
        cx.has_cluster_data(server)
            .then(|| Some(&running.version) == wanted)
    };
    let has_begun = cx
        .servers()
        .any(|other| has_version(other) == Some(true) || cx.operations.is_changing(other.name));
    has_version(server) == Some(false) && !has_begun
}

fn is_drained_to_leave(cx: &Context, name: &NodeName) -> bool {
    cx.operations.step_of(name).is_some_and(|step| {
        matches!(step.purpose, Purpose::Remove | Purpose::Reset)
            && step.stage == RolloutStage::Drained
    })
}

fn is_leaving(cx: &Context, name: &NodeName) -> bool {
    cx.cleanups.is_scheduled(name) || is_drained_to_leave(cx, name)
}

/// Whether a removal goes ahead without its snapshot. It never costs the quorum, and it may be the
/// cure for whatever makes the snapshots fail.
fn has_waited_enough(cx: &Context, wait: Wait, now: Time) -> bool {
    let Wait::Pending { since, failures } = wait else {
        return false;
    };
    failures >= TRIES
        || !since.is_within(REMOVAL_PATIENCE, now)
        || saving::choose_server(cx, now) == Err(saving::NoServer::AgentsTooOld)
}

/// An upgrade cannot be undone but by a restore, so it waits for as long as it takes.
pub(crate) fn check_upgrade(cx: &Context, server: EnrolledNode, now: Time) -> Result<(), Reason> {
    if !begins_upgrade(cx, server) {
        return Ok(());
    }
    check(cx, &Need::Upgrade, now).map_err(Reason::SnapshotBeforeUpgrade)
}

pub(crate) fn check_member_removal(cx: &Context, name: &NodeName, now: Time) -> Result<(), Reason> {
    check(cx, &Need::MemberRemoval(name.clone()), now).map_err(Reason::SnapshotBeforeRemoval)
}

/// `Err` says how far the snapshot has come.
fn check(cx: &Context, need: &Need, now: Time) -> Result<(), String> {
    if cx.spec().snapshots.is_none() || cx.snapshots.needs.get(need) == Some(&Wait::Over) {
        return Ok(());
    }
    if let Some((_, attempt)) = saving::under_way(cx) {
        return Err(format!("{} is saving it", attempt.snapshot.node));
    }
    if let Err(why) = saving::choose_server(cx, now) {
        return Err(why.to_string());
    }
    Err(match cx.jobs.failure(&Owner::Snapshot) {
        Some(failure) => saving::describe(failure),
        None => "it is about to begin".to_owned(),
    })
}

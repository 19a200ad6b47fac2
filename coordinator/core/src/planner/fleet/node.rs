//! One node: what is stored about it, and its connection.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use muster_proto::v1::progress::State;
use muster_proto::v1::{Facts, ProbeValue, Progress, Report};
use muster_proto::{Digest, PoolName};

use super::{Connection, Planned};
use crate::model::{
    Epoch, LaterFields, Marks, Membership, Probes, Reason, RenewalRecord, Running, Seen, Time,
    TrustRecord,
};
use crate::planner::fabric_tests;
use crate::planner::observed::Observed;
use crate::planner::standing::activity::Activity;

/// Longer than a GPU machine's reboot.
pub(crate) const REBOOT_PATIENCE: Duration = Duration::from_secs(15 * 60);
/// What an agent calls its step while it has the machine reboot.
const REBOOT_STEP: &str = "reboot";

static NO_PROBES: BTreeMap<String, ProbeValue> = BTreeMap::new();
static NOTHING_OBSERVED: Observed = Observed::UNKNOWN;

#[derive(Clone)]
pub(crate) struct Node {
    pub record: Enrolment,
    /// Everything in it is dropped with the connection, so nothing stale can pass for fresh.
    pub connection: Option<Connection>,
    pub offline_since: Time,
    /// The step for which the machine was rebooting when its connection ended.
    pub reboots_for: Option<String>,
    /// What its agent said when it last connected to this coordinator.
    pub last_boot_id: Option<String>,
    /// The node has enrolled, and has not connected yet.
    pub is_newcomer: bool,
    /// What the node was last seen to begin, and when.
    pub activity: Option<(Activity, Time)>,
}

/// The fleet's part of a [`crate::model::NodeRecord`], which describes each field. The node's job
/// belongs to the jobs, and its consent and rollout step belong to the operations.
#[derive(Clone, PartialEq)]
pub(crate) struct Enrolment {
    pub key: Digest,
    pub pool: PoolName,
    pub approved: bool,
    pub on_certificate: bool,
    pub returning: bool,
    pub address: Option<IpAddr>,
    pub seen: Seen,
    pub epoch: Epoch,
    pub was_ready: bool,
    pub machine_ids: Vec<String>,
    pub running: Option<Running>,
    pub marks: Marks,
    pub renewal: RenewalRecord,
    pub trust: TrustRecord,
    pub retried: Time,
    pub later_fields: LaterFields,
}

impl Enrolment {
    pub fn new(key: Digest, pool: PoolName) -> Self {
        Self {
            key,
            pool,
            approved: false,
            on_certificate: false,
            returning: false,
            address: None,
            seen: Seen::Never,
            epoch: Epoch::FIRST,
            was_ready: false,
            machine_ids: Vec::new(),
            running: None,
            marks: Marks::default(),
            renewal: RenewalRecord::default(),
            trust: TrustRecord::default(),
            retried: Time::default(),
            later_fields: LaterFields::default(),
        }
    }
}

impl Node {
    pub fn new(record: Enrolment, now: Time) -> Self {
        Self {
            record,
            connection: None,
            offline_since: now,
            reboots_for: None,
            last_boot_id: None,
            is_newcomer: false,
            activity: None,
        }
    }

    pub fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    pub fn report(&self) -> Option<&Report> {
        self.connection.as_ref()?.report.as_deref()
    }

    pub fn planned(&self) -> Option<&Planned> {
        self.connection
            .as_ref()
            .map(|connection| &connection.planned)
    }

    /// Everything in it is unknown for a node that is not connected.
    pub fn observed(&self) -> &Observed {
        self.connection
            .as_ref()
            .map_or(&NOTHING_OBSERVED, |connection| &connection.observed)
    }

    pub fn facts(&self) -> Option<&Facts> {
        self.report()?.facts.as_ref()
    }

    /// The raw values, for distros and for quoting. The planner's rules go by [`Self::observed`].
    pub fn probes(&self) -> Probes<'_> {
        Probes(self.report().map_or(&NO_PROBES, |report| &report.probes))
    }

    pub fn journal_has(&self, step: &str) -> bool {
        let connection = self.connection.as_ref();
        connection.is_some_and(|connection| connection.journal_has(step))
    }

    pub fn agent_lacks(&self, capability: &str) -> bool {
        let connection = self.connection.as_ref();
        connection.is_some_and(|connection| connection.agent.lacks.contains(&capability))
    }

    /// Whether the agent runs under `--root`.
    pub fn is_sandboxed(&self) -> bool {
        self.facts().is_some_and(|facts| facts.sandboxed)
    }

    /// Whether the node has joined, and its ports or GPUs have fallen short since.
    pub fn is_degraded(&self) -> bool {
        self.planned()
            .is_some_and(|planned| matches!(planned.remark, Some(Reason::Degraded(_))))
    }

    /// Whether anything waits that would disrupt the node.
    pub fn has_changes(&self) -> bool {
        self.planned()
            .is_some_and(|planned| planned.needs_restart || !planned.held.is_empty())
    }

    pub fn membership(&self) -> Membership {
        self.observed()
            .membership
            .as_ref()
            .copied()
            .unwrap_or(Membership::Unknown)
    }

    /// Whether it has said on this connection what is on its disk, or that it cannot tell.
    pub fn has_read_its_disk(&self) -> bool {
        self.report().is_some() && self.observed().membership != Ok(Membership::Unknown)
    }

    /// Whether the node is a member of any cluster, which need not be this one.
    pub fn has_joined(&self) -> bool {
        matches!(self.membership(), Membership::Member { .. })
    }

    /// Whether the node had a place under a lost store, and is about to say what is on its disk.
    pub fn is_unheard(&self) -> bool {
        self.record.returning
            && self.record.seen == Seen::Never
            && self.is_connected()
            && self.observed().membership == Ok(Membership::Unknown)
    }

    pub fn has_been_offline(&self, span: Duration, now: Time) -> bool {
        !self.is_connected() && now.since(self.offline_since) >= span
    }

    /// Whether its plan has come to a reboot, which may have failed.
    pub fn is_at_reboot(&self) -> bool {
        let plan = self.report().and_then(|report| report.plan.as_ref());
        plan.and_then(|plan| plan.progress.as_ref())
            .is_some_and(|it| it.step == REBOOT_STEP)
    }

    /// The step for which the agent has just said that it reboots the machine.
    pub(super) fn announced_reboot(&self) -> Option<String> {
        let progress = self.report()?.plan.as_ref()?.progress.as_ref()?;
        if progress.state() != State::Running || progress.step != REBOOT_STEP {
            return None;
        }
        Some(match &self.planned()?.rebooting[..] {
            [only] => only.clone(),
            _ => "a step of its plan".to_owned(),
        })
    }

    /// The tasks that the agent is running, with their ids. Some may be from a store that was lost.
    pub fn running_tasks(&self) -> impl Iterator<Item = (&String, &Progress)> {
        self.report().into_iter().flat_map(running_tasks)
    }

    pub fn is_running_a_task(&self) -> bool {
        self.running_tasks().next().is_some()
    }

    pub fn address_text(&self) -> String {
        self.record
            .address
            .map(|address| address.to_string())
            .unwrap_or_default()
    }
}

/// A test of its ports changes nothing on a node, and so does not count.
pub(crate) fn running_tasks(report: &Report) -> impl Iterator<Item = (&String, &Progress)> {
    let tasks = report
        .tasks
        .iter()
        .filter(|(id, _)| !id.starts_with(fabric_tests::TASK_PREFIX))
        .filter_map(|(id, task)| Some((id, task.progress.as_ref()?)));
    tasks.filter(|(_, progress)| matches!(progress.state(), State::Running | State::Waiting))
}

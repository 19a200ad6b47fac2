//! The one table of the work that nodes have been given. An agent runs a job as a task.
//!
//! Each job has an [`Owner`], which starts it and gets its result. The table keeps the jobs and
//! their failures, says when one may be tried again, and finds the owner of a result.

pub(crate) mod cluster;
pub(super) mod kubeconfig;
pub(super) mod node;
pub(super) mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_proto::{Digest, NodeName};

use super::Random;
use super::snapshots::saving::Attempt;
use crate::model::{
    AddonRun, ClusterJob, ClusterRecord, Failure, Intent, SigningRequest, TaskRecord, Time,
};

/// A job is tried this often before it counts as failed.
pub(crate) const TRIES: u32 = 3;

/// `Err` holds what the node said of the failure.
pub(crate) type JobResult = Result<(), String>;

/// Each owner has at most one job. A node's tasks are sent in the order of these variants.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owner {
    /// The node's own way into the cluster or out of it, or its restart.
    Node(NodeName),
    /// Work through the API for other nodes, such as making a join token.
    Cluster,
    Addons,
    /// The rollout step of this node, while it is being drained.
    Drain(NodeName),
    /// An operator's request for the kubeconfig, by its id. It is not stored.
    Kubeconfig(String),
    /// The snapshot that is being saved. It is not stored.
    Snapshot,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Runner {
    Node(NodeName),
    /// Any server can go on with the job, so it is simply the present observer's.
    Observer,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Work {
    /// The distro turns an intent into steps.
    Intent {
        intent: Intent,
        issued: Time,
    },
    Addon {
        name: String,
        digest: Digest,
    },
    Drain,
    ReadKubeconfig {
        asked: Time,
        /// For one person's kubeconfig. Without it, the admin's is read.
        request: Option<SigningRequest>,
    },
    Snapshot(Box<Attempt>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Job {
    pub id: String,
    pub runner: Runner,
    pub work: Work,
}

#[derive(Clone, Default)]
pub(crate) struct Jobs {
    table: BTreeMap<Owner, Job>,
    /// How each owner's last job failed, until one succeeds.
    failures: BTreeMap<Owner, Failure>,
    changes: Changes,
}

#[derive(Clone, Default)]
pub(crate) struct Changes {
    /// The nodes whose own job or failure has changed. Both are part of a node's record.
    pub owners: BTreeSet<NodeName>,
    /// The nodes that have gained or lost a task.
    pub runners: BTreeSet<NodeName>,
    /// Set when a drain may have to be sent to the observer, or be taken from it.
    pub drains: bool,
}

/// Ids are random, not counted, so that a new store cannot repeat one that an agent remembers.
pub(crate) fn new_job_id(random: Random) -> String {
    let mut id = [0; 8];
    random(&mut id);
    hex::encode(id)
}

impl Owner {
    /// How long to wait after this many failures in a row.
    pub fn retry_pause(&self, failures: u32) -> Duration {
        const PAUSE: Duration = Duration::from_secs(5);
        match self {
            Self::Node(_) => PAUSE * failures,
            Self::Addons => (PAUSE * failures).min(Duration::from_secs(60)),
            Self::Cluster => cluster::RETRY_PAUSE,
            Self::Drain(_) | Self::Kubeconfig(_) => PAUSE,
            // Each try reads all of etcd, so the pause grows quickly.
            Self::Snapshot => (PAUSE * failures.saturating_pow(2)).min(Duration::from_secs(600)),
        }
    }
}

impl Job {
    pub fn of_intent(runner: NodeName, TaskRecord { id, intent, issued }: TaskRecord) -> Self {
        Self {
            id,
            runner: Runner::Node(runner),
            work: Work::Intent { intent, issued },
        }
    }

    pub fn drain(id: String) -> Self {
        Self {
            id,
            runner: Runner::Observer,
            work: Work::Drain,
        }
    }

    /// The node that runs the job, unless that is whichever is the observer.
    pub fn node(&self) -> Option<&NodeName> {
        match &self.runner {
            Runner::Node(name) => Some(name),
            Runner::Observer => None,
        }
    }

    pub fn intent(&self) -> Option<&Intent> {
        match &self.work {
            Work::Intent { intent, .. } => Some(intent),
            Work::Addon { .. } | Work::Drain | Work::ReadKubeconfig { .. } | Work::Snapshot(_) => {
                None
            }
        }
    }

    pub fn task_record(&self) -> Option<TaskRecord> {
        let Work::Intent { intent, issued } = self.work.clone() else {
            return None;
        };
        Some(TaskRecord {
            id: self.id.clone(),
            intent,
            issued,
        })
    }
}

impl Jobs {
    /// Loads the jobs that are in the cluster's record. The others are in their nodes' records.
    pub fn load(record: &ClusterRecord) -> Self {
        let mut jobs = Self::default();
        if let Some(ClusterJob { node, task }) = record.chore.clone() {
            jobs.load_job(Owner::Cluster, Job::of_intent(node, task));
        }
        if let Some(AddonRun {
            node,
            id,
            name,
            digest,
        }) = record.addon_run.clone()
        {
            let job = Job {
                id,
                runner: Runner::Node(node),
                work: Work::Addon { name, digest },
            };
            jobs.load_job(Owner::Addons, job);
        }
        jobs
    }

    pub fn load_job(&mut self, owner: Owner, job: Job) {
        self.table.insert(owner, job);
    }

    pub fn load_failure(&mut self, owner: Owner, failure: Failure) {
        self.failures.insert(owner, failure);
    }

    pub fn save(&self, record: &mut ClusterRecord) {
        record.chore = self.get(&Owner::Cluster).and_then(|job| {
            Some(ClusterJob {
                node: job.node()?.clone(),
                task: job.task_record()?,
            })
        });
        record.addon_run = self.get(&Owner::Addons).and_then(|job| {
            let Work::Addon { name, digest } = job.work.clone() else {
                return None;
            };
            Some(AddonRun {
                node: job.node()?.clone(),
                id: job.id.clone(),
                name,
                digest,
            })
        });
    }

    pub fn get(&self, owner: &Owner) -> Option<&Job> {
        self.table.get(owner)
    }

    pub fn of_node(&self, name: &NodeName) -> Option<&Job> {
        self.get(&Owner::Node(name.clone()))
    }

    /// When the node's own job began.
    pub fn issued_to(&self, name: &NodeName) -> Option<Time> {
        match self.of_node(name)?.work {
            Work::Intent { issued, .. } => Some(issued),
            _ => None,
        }
    }

    pub fn intent_of_node(&self, name: &NodeName) -> Option<&Intent> {
        self.of_node(name)?.intent()
    }

    pub fn cluster_intent(&self) -> Option<&Intent> {
        self.get(&Owner::Cluster)?.intent()
    }

    /// The jobs that servers run for others. There are few, however large the fleet is.
    fn for_others(&self) -> impl Iterator<Item = (&Owner, &Job)> {
        self.table.range(Owner::Cluster..)
    }

    pub fn is_for_others(&self, id: &str) -> bool {
        self.for_others().any(|(_, job)| job.id == id)
    }

    /// The jobs that are this node's to run, while `observer` is the observer.
    pub fn run_by<'a>(
        &'a self,
        name: &'a NodeName,
        observer: Option<&'a NodeName>,
    ) -> impl Iterator<Item = (&'a Owner, &'a Job)> {
        let own = self.table.get_key_value(&Owner::Node(name.clone()));
        let others = self
            .for_others()
            .filter(move |(_, job)| job.node().or(observer) == Some(name));
        own.into_iter().chain(others)
    }

    pub fn failure(&self, owner: &Owner) -> Option<&Failure> {
        self.failures.get(owner)
    }

    pub fn failure_of_node(&self, name: &NodeName) -> Option<&Failure> {
        self.failure(&Owner::Node(name.clone()))
    }

    /// Whether the owner's last job has failed too recently for another to be started.
    pub fn is_pausing(&self, owner: &Owner, now: Time) -> bool {
        let failure = self.failure(owner);
        failure.is_some_and(|it| it.at.is_within(owner.retry_pause(it.in_a_row), now))
    }

    /// What the owner's failure becomes with this result. A success clears it.
    pub fn failure_after(
        &self,
        owner: &Owner,
        activity: &str,
        result: JobResult,
        now: Time,
    ) -> Option<Failure> {
        let detail = result.err()?;
        let in_a_row = self.failure(owner).map_or(0, |failure| failure.in_a_row) + 1;
        Some(Failure {
            in_a_row,
            at: now,
            activity: activity.to_owned(),
            detail,
        })
    }

    pub fn start(&mut self, owner: Owner, job: Job) {
        self.end(&owner);
        self.note_change(&owner, job.node());
        self.table.insert(owner, job);
    }

    pub fn end(&mut self, owner: &Owner) {
        if let Some(job) = self.table.remove(owner) {
            self.note_change(owner, job.node());
        }
    }

    pub fn set_failure(&mut self, owner: Owner, failure: Option<Failure>) {
        if self.failure(&owner) != failure.as_ref() {
            self.note_change(&owner, None);
        }
        match failure {
            Some(failure) => self.failures.insert(owner, failure),
            None => self.failures.remove(&owner),
        };
    }

    /// A job that the node was running for others stays, until its owner gives it to another.
    pub fn forget_node(&mut self, name: &NodeName) {
        let owner = Owner::Node(name.clone());
        self.table.remove(&owner);
        self.failures.remove(&owner);
    }

    fn note_change(&mut self, owner: &Owner, runner: Option<&NodeName>) {
        match owner {
            Owner::Node(name) => {
                self.changes.owners.insert(name.clone());
            }
            // A drain waits for a cluster job that uncordons its node.
            Owner::Drain(_) | Owner::Cluster => self.changes.drains = true,
            Owner::Addons | Owner::Kubeconfig(_) | Owner::Snapshot => {}
        }
        self.changes.runners.extend(runner.cloned());
    }

    pub fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> NodeName {
        text.parse().unwrap()
    }

    fn job(id: &str, runner: &str) -> Job {
        let task = TaskRecord {
            id: id.to_owned(),
            intent: Intent::Confirm,
            issued: Time(0),
        };
        Job::of_intent(name(runner), task)
    }

    #[test]
    fn a_node_runs_its_own_job_first_and_drains_follow_the_observer() {
        let mut jobs = Jobs::default();
        jobs.start(Owner::Drain(name("worker")), Job::drain("drain".to_owned()));
        jobs.start(Owner::Cluster, job("token", "a"));
        jobs.start(Owner::Node(name("a")), job("own", "a"));
        jobs.start(Owner::Node(name("z")), job("another's", "z"));
        let ids = |node, observer| -> Vec<String> {
            jobs.run_by(&name(node), Some(&name(observer)))
                .map(|(_, job)| job.id.clone())
                .collect()
        };
        assert_eq!(ids("a", "a"), ["own", "token", "drain"]);
        assert_eq!(ids("a", "b"), ["own", "token"]);
        assert_eq!(ids("b", "b"), ["drain"]);
        assert!(jobs.is_for_others("token") && !jobs.is_for_others("another's"));
    }

    #[test]
    fn a_job_that_moves_is_taken_from_one_runner_given_to_the_other_and_stored() {
        let mut jobs = Jobs::default();
        jobs.load_job(Owner::Cluster, job("first", "a"));
        jobs.start(Owner::Cluster, job("second", "b"));
        assert_eq!(jobs.take_changes().runners, [name("a"), name("b")].into());

        let mut record = ClusterRecord::default();
        jobs.save(&mut record);
        assert_eq!(Jobs::load(&record).table, jobs.table);
    }

    #[test]
    fn the_pause_grows_with_each_failure_in_a_row_and_ends_with_a_success() {
        let owner = Owner::Node(name("a"));
        let mut jobs = Jobs::default();
        let mut pauses_at_seven_seconds = |result: JobResult| {
            jobs.set_failure(
                owner.clone(),
                jobs.failure_after(&owner, "joining", result, Time(0)),
            );
            jobs.is_pausing(&owner, Time(7000))
        };
        assert!(!pauses_at_seven_seconds(Err(String::new())));
        assert!(pauses_at_seven_seconds(Err(String::new())));
        assert!(!pauses_at_seven_seconds(Ok(())));
    }
}

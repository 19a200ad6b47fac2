//! What is known of a node only while it is connected.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_proto::text::printable;
use muster_proto::v1::progress::State;
use muster_proto::v1::{Hello, Report};
use muster_proto::{Digest, capability};

use super::journal::SharedEntries;
use crate::distro::checks::Findings;
use crate::distro::{ETCD_PROBE, NODES_PROBE};
use crate::model::Reason;
use crate::planner::local_balancer::Following;
use crate::planner::observed::Observed;
use crate::planner::observed::symptoms::CLOCK_PROBE;
use crate::render::file_set::FileSet;

const MAX_VERSION_CHARS: usize = 64;

#[derive(Clone)]
pub(crate) struct Connection {
    /// This and the report are shared with the copies of the planner that previews work on.
    pub agent: Arc<Agent>,
    pub report: Option<Arc<Report>>,
    /// The rest of the report's journal. [`Self::journal_has`] looks in both.
    pub shared_entries: SharedEntries,
    /// What the report says, in the planner's terms.
    pub observed: Observed,
    pub planned: Planned,
}

/// What an agent says of itself when it connects.
pub(crate) struct Agent {
    pub version: String,
    pub boot_id: String,
    /// The capabilities of this release that it does not have. Most agents lack none.
    pub lacks: Vec<&'static str>,
}

/// What became of the last attempt to make the node's assignment.
#[derive(Clone, Default)]
pub(crate) struct Planned {
    /// The digest of the plan that was released to the node.
    pub digest: String,
    /// The digest of the whole assignment that was last sent.
    pub sent: Option<Digest>,
    /// Why the plan is incomplete, or the node may not join.
    pub obstacle: Option<Reason>,
    /// The assignment has no plan, since the node's agent is to be upgraded first.
    pub is_plan_withheld: bool,
    /// The plan's steps for `host.files`.
    pub files: Option<FileSet>,
    /// The plan has only the marker that stands for those.
    pub shares_files: bool,
    /// What has gone wrong on a node that is left running.
    pub remark: Option<Reason>,
    /// More steps follow once these have run.
    pub is_partial: bool,
    /// What the checks of the machine have found.
    pub findings: Findings,
    /// The steps whose changes are kept from the node.
    pub held: Vec<String>,
    /// The steps whose fingerprints in the journal decide what the plan has: those that could be
    /// held, and the distro's own.
    pub decisive: Vec<String>,
    /// The steps that may reboot the machine.
    pub rebooting: Vec<String>,
    /// The files of the plan that the distro itself rewrites.
    pub rewritten: Vec<String>,
    /// The node's Kubernetes was started with other settings than those released to it.
    pub needs_restart: bool,
    /// What the backends of the node's own balancer depend on.
    pub following: Following,
}

impl Connection {
    pub fn new(hello: Hello) -> Self {
        let mut lacks = capability::SUPPORTED.to_vec();
        lacks.retain(|name| hello.capabilities.iter().all(|has| has != name));
        lacks.shrink_to_fit();
        let version = printable(&hello.agent_version)
            .chars()
            .take(MAX_VERSION_CHARS)
            .collect();
        Self {
            agent: Arc::new(Agent {
                version,
                boot_id: hello.boot_id,
                lacks,
            }),
            report: None,
            shared_entries: SharedEntries::default(),
            observed: Observed::default(),
            planned: Planned::default(),
        }
    }

    /// Keeps a report, whose journal has only the entries that may have changed.
    pub(super) fn take_report(&mut self, mut new: Report, removed: &[String]) -> Change {
        let Some(last) = self.report.take() else {
            self.report = Some(Arc::new(new));
            return Change::OfAssignment;
        };
        let mut last = Arc::unwrap_or_clone(last);
        let mut change = if !has_same_inputs(&last, &new) {
            Change::OfAssignment
        } else if last.plan != new.plan {
            Change::OfProgress
        } else {
            Change::None
        };
        if removed.iter().any(|step| self.shared_entries.has(step)) {
            self.shared_entries.put_back(&mut last.journal);
        }
        for step in removed {
            if last.journal.remove(step).is_some() {
                change = Change::OfAssignment;
            }
        }
        for (step, fingerprint) in std::mem::take(&mut new.journal) {
            if self.shared_entries.has(&step) {
                continue;
            }
            change = change.max(self.planned.change_by(&last.journal, &step, &fingerprint));
            last.journal.insert(step, fingerprint);
        }
        new.journal = last.journal;
        self.report = Some(Arc::new(new));
        self.share_entries();
        change
    }

    pub(super) fn set_planned(&mut self, planned: Planned) {
        self.planned = planned;
        self.share_entries();
    }

    /// A node that has finished its plan has an entry for each of the plan's files.
    fn share_entries(&mut self) {
        let (Some(report), Some(files)) = (&mut self.report, &self.planned.files) else {
            return;
        };
        let has_finished = report.plan.as_ref().is_some_and(|plan| {
            let state = plan.progress.as_ref().map(|progress| progress.state());
            plan.digest == self.planned.digest && state == Some(State::Done)
        });
        if has_finished && !self.shared_entries.are(files.shared_names()) {
            let journal = &mut Arc::make_mut(report).journal;
            self.shared_entries.take_from(journal, files.shared_names());
        }
    }

    /// The name of each step in the node's journal.
    pub fn journal_names(&self) -> impl Iterator<Item = &String> {
        let own = self.report.iter().flat_map(|report| report.journal.keys());
        own.chain(self.shared_entries.names())
    }

    pub fn journal_has(&self, step: &str) -> bool {
        let is_own = |report: &Arc<Report>| report.journal.contains_key(step);
        self.report.as_ref().is_some_and(is_own) || self.shared_entries.has(step)
    }
}

/// What a new report brings, least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    None,
    /// The node is at another point of its plan.
    OfProgress,
    /// Something that the assignment depends on has changed.
    OfAssignment,
}

impl Planned {
    /// Of the journal, an assignment depends on the fingerprints of the decisive steps, and on
    /// which steps there are apart from the files that it asks for anyway.
    fn change_by(
        &self,
        journal: &BTreeMap<String, String>,
        step: &str,
        fingerprint: &str,
    ) -> Change {
        let is_wanted_file = || self.files.as_ref().is_some_and(|it| it.has_file_step(step));
        match journal.get(step) {
            Some(known) if known == fingerprint => Change::None,
            Some(_) if self.decisive.iter().any(|name| name == step) => Change::OfAssignment,
            None if journal.is_empty() || !is_wanted_file() => Change::OfAssignment,
            _ => Change::OfProgress,
        }
    }
}

/// Whether all that an assignment depends on is the same in both, the journal aside.
fn has_same_inputs(last: &Report, new: &Report) -> bool {
    let Report {
        facts,
        plan: _,
        journal: _,
        tasks,
        probes,
    } = new;
    // The lists of etcd's members and of the Nodes, and the time, differ with every sample.
    let is_steady =
        |(name, _): &(&String, _)| ![ETCD_PROBE, NODES_PROBE, CLOCK_PROBE].contains(&name.as_str());
    let probes = probes.iter().filter(is_steady);
    *facts == last.facts && *tasks == last.tasks && probes.eq(last.probes.iter().filter(is_steady))
}

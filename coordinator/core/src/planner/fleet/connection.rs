//! What is known of a node only while it is connected.

use std::sync::Arc;

use muster_proto::text::printable;
use muster_proto::v1::{Hello, Report};
use muster_proto::{Digest, capability};

use crate::distro::checks::Findings;
use crate::distro::{ETCD_PROBE, NODES_PROBE};
use crate::model::Reason;
use crate::planner::local_balancer::Following;
use crate::planner::observed::Observed;
use crate::planner::observed::symptoms::CLOCK_PROBE;

const MAX_VERSION_CHARS: usize = 64;

#[derive(Clone)]
pub(crate) struct Connection {
    /// This and the report are shared with the copies of the planner that previews work on.
    pub agent: Arc<Agent>,
    pub report: Option<Arc<Report>>,
    /// What that report says, in the planner's terms.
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
            observed: Observed::default(),
            planned: Planned::default(),
        }
    }

    /// Whether a new report brings nothing that the assignment depends on, as most do. Of the
    /// journal, it depends on which steps there are and on the fingerprints of the decisive ones.
    pub(super) fn keeps_assignment(&self, new: &Report) -> bool {
        let Some(last) = self.report.as_deref() else {
            return false;
        };
        let Report {
            facts,
            plan: _,
            journal,
            tasks,
            probes,
        } = new;
        let is_unchanged = |step: &String| journal.get(step) == last.journal.get(step);
        // The lists of etcd's members and of the Nodes, and the time, differ with every sample.
        let is_steady = |(name, _): &(&String, _)| {
            ![ETCD_PROBE, NODES_PROBE, CLOCK_PROBE].contains(&name.as_str())
        };
        *facts == last.facts
            && *tasks == last.tasks
            && journal.keys().eq(last.journal.keys())
            && self.planned.decisive.iter().all(is_unchanged)
            && probes
                .iter()
                .filter(is_steady)
                .eq(last.probes.iter().filter(is_steady))
    }

    /// Whether a new report shows the node at another point of its plan.
    pub(super) fn has_progressed(&self, new: &Report) -> bool {
        self.report
            .as_ref()
            .is_none_or(|last| last.plan != new.plan || last.journal != new.journal)
    }
}

//! Takes in what machines say: enrolments, connections and reports.

use std::collections::BTreeMap;

use muster_proto::v1::{Hello, Report, ReportChange};
use muster_proto::{Digest, NodeName};

use super::admission::{enrolment, revocations};
use super::context::Context;
use super::fleet::running_tasks;
use super::observed::{FileState, Observed, Parser};
use super::standing::condition;
use super::{Admission, Application, Issuer, Notice, Planner, Refusal, jobs, notices};
use crate::distro::NODES_PROBE;
use crate::model::{KubeNode, Membership, Probes, Seen, Time};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum AttachError {
    #[error("this coordinator does not know the node's key")]
    Unknown,
    #[error(transparent)]
    Refused(Refusal),
    #[error(
        "another running machine holds this node's key; \
         if this disk is a copy, delete /var/lib/muster-agent on it"
    )]
    Twin,
}

/// A report, parsed.
struct News {
    observed: Observed,
    is_first_of_connection: bool,
    has_new_revoked_keys: bool,
    /// A new list of the Nodes, if the report is the observer's.
    nodes: Option<BTreeMap<NodeName, KubeNode>>,
}

impl Planner {
    pub fn enrol(&mut self, application: Application, now: Time) -> Result<Admission, Refusal> {
        self.enrol_with(application, Issuer::Trusted, now)
    }

    /// `issuer` is that of the machine's earlier certificate, if it has one.
    pub fn enrol_with(
        &mut self,
        application: Application,
        issuer: Issuer,
        now: Time,
    ) -> Result<Admission, Refusal> {
        let (admission, actions) = enrolment::decide(&self.context, application, issuer, now)?;
        self.execute(actions, now);
        Ok(admission)
    }

    /// A new connection replaces the node's old one. Nothing is sent to it before its first report.
    pub fn attach(&mut self, key: Digest, hello: Hello) -> Result<NodeName, AttachError> {
        let cx = &mut self.context;
        cx.admissions
            .check_not_revoked(key)
            .map_err(AttachError::Refused)?;
        let name = cx.fleet.name_of(key).ok_or(AttachError::Unknown)?.clone();
        // After a reboot this holds only until the old connection has timed out.
        let old = cx
            .fleet
            .get(&name)
            .and_then(|node| node.connection.as_ref());
        if old.is_some_and(|old| old.agent.boot_id != hello.boot_id) {
            return Err(AttachError::Twin);
        }
        if let Some(node) = cx.fleet.get(&name) {
            let notice = notices::of_connection(&name, node, &hello.boot_id);
            self.decision.notices.extend(notice);
        }
        cx.fleet.connect(&name, hello);
        self.decision.withdraw_assignment(&name);
        Ok(name)
    }

    pub fn detach(&mut self, name: &NodeName, now: Time) {
        self.context.fleet.disconnect(name, now);
        let Some(node) = self.context.node(name) else {
            return;
        };
        if let Some(step) = node.reboots_for.clone() {
            self.decision
                .notices
                .push(Notice::RebootBegun(name.clone(), step));
        }
        let absence = condition::absence(&self.context, node, now);
        self.note_activity(name, &absence.into(), now);
    }

    pub fn report(&mut self, name: &NodeName, report: Report, now: Time) {
        let node = self.context.fleet.get(name);
        let connection = node.and_then(|node| node.connection.as_ref());
        let known = connection.into_iter().flat_map(|it| it.journal_names());
        let removed = known.filter(|step| !report.journal.contains_key(*step));
        let removed = Vec::from_iter(removed.cloned());
        self.take_report(name, report, &removed, now);
    }

    /// The same for a report that is told as a change. It is ignored unless a whole one came before.
    pub fn report_change(&mut self, name: &NodeName, change: ReportChange, now: Time) {
        let last = self.context.fleet.get(name).and_then(|node| node.report());
        if let (Some(_), Some(report)) = (last, change.report) {
            self.take_report(name, report, &change.removed, now);
        }
    }

    /// The report's journal need have only the entries that have changed.
    fn take_report(&mut self, name: &NodeName, report: Report, removed: &[String], now: Time) {
        let Some(news) = parse(&self.context, name, &report, now) else {
            return;
        };
        if news.has_new_revoked_keys
            && let Some(list) = news.observed.server().revoked.present()
        {
            self.run(|cx, now| revocations::learn(cx, list, now), now);
        }
        // Its own key may have been on that list.
        if self.context.fleet.get(name).is_none() {
            return;
        }
        if let Some(nodes) = news.nodes {
            self.take_node_list(nodes, now);
        }
        if news.is_first_of_connection {
            self.take_first_report(name, &report, now);
        }
        for (id, state) in &report.tasks {
            let Some(node) = self.context.node(name) else {
                return;
            };
            let actions = jobs::tasks::on_report(&self.context, node, id, state, now);
            self.execute(actions, now);
        }
        self.remember_disk(name, &report, &news.observed);
        self.context
            .fleet
            .set_report(name, report, removed, news.observed);
        self.take_fabric_result(name, now);
        self.examine_hardware(name, now);
        self.consider_agent(name);
    }

    fn take_node_list(&mut self, nodes: BTreeMap<NodeName, KubeNode>, now: Time) {
        let cx = &mut self.context;
        let deletions = notices::of_node_list(&cx.node_list, &nodes);
        self.decision.notices.extend(deletions);
        let Some(changed) = cx.node_list.update(nodes, now) else {
            return;
        };
        for name in changed {
            cx.fleet.block(name);
        }
        cx.fleet.wake_blocked();
        cx.fleet.invalidate_infrastructure();
        cx.survey.note_activity(now);
    }

    fn take_first_report(&mut self, name: &NodeName, report: &Report, now: Time) {
        self.context.survey.note_activity(now);
        self.execute(
            jobs::node::drop_if_stale(&self.context, name, report, now),
            now,
        );
        if let Some(instance) = report
            .facts
            .as_ref()
            .and_then(|facts| facts.instance.as_ref())
        {
            self.context
                .fleet
                .edit(name, |record| record.machine_ids = instance.ids());
        }
    }

    /// Stores what still counts of a node's disk while the node is away.
    fn remember_disk(&mut self, name: &NodeName, report: &Report, observed: &Observed) {
        let cx = &mut self.context;
        if let Some(seen) = seen_on_disk(cx.identity(), report, observed) {
            cx.fleet.edit(name, |record| record.seen = seen);
        }
        if let Some(disk) = observed.epoch
            && cx.node(name).is_some_and(|node| node.pool.is_server())
        {
            cx.fleet.edit(name, |record| record.epoch = disk.of_data());
        }
        // The guards on versions and ranges go by this note. So a file that is damaged or missing
        // does not take away what the store knows of a member.
        match &observed.running {
            FileState::Present(running) => {
                cx.fleet
                    .edit(name, |record| record.running = Some((**running).clone()));
            }
            FileState::Absent | FileState::Damaged
                if observed.membership == Ok(Membership::Blank) =>
            {
                cx.fleet.edit(name, |record| record.running = None);
            }
            FileState::Absent | FileState::Damaged | FileState::Unknown => {}
        }
    }
}

/// Returns `None` unless the node is enrolled and connected.
fn parse(cx: &Context, name: &NodeName, report: &Report, now: Time) -> Option<News> {
    let node = cx.node(name).filter(|node| node.is_connected())?;
    let probes = Probes(&report.probes);
    let parser = Parser {
        distro: cx.config.distro(),
        lifecycle: cx.lifecycle(),
        pool: node.pool,
        last_probes: node.probes(),
        last: node.observed(),
    };
    let has_new_list = cx.is_observer(name) && parser.is_new(probes, NODES_PROBE);
    Some(News {
        observed: parser.parse(probes, now),
        is_first_of_connection: node.report().is_none(),
        has_new_revoked_keys: parser.is_new(probes, revocations::PROBE),
        nodes: if has_new_list {
            cx.lifecycle().and_then(|it| it.nodes(probes))
        } else {
            None
        },
    })
}

/// Returns `None` if the report does not settle which cluster the disk is in.
fn seen_on_disk(identity: Option<Digest>, report: &Report, observed: &Observed) -> Option<Seen> {
    match *observed.membership.as_ref().ok()? {
        Membership::Member { ca } | Membership::Joining { ca: Some(ca), .. } => Some(Seen::In(ca)),
        Membership::Founding { ca: Some(ca), .. } if identity == Some(ca) => Some(Seen::In(ca)),
        // It may be joining on a lost store's word, and go on with that after it is cut off.
        Membership::Blank if running_tasks(report).next().is_some() => None,
        Membership::Blank | Membership::Founding { .. } => Some(Seen::Outside),
        Membership::Unknown | Membership::Joining { ca: None, .. } => None,
    }
}

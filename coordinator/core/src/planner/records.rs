//! Converts between the components and the store's records, whose format does not follow them.

use muster_proto::NodeName;

use super::addons::Addons;
use super::admission::Admissions;
use super::agent_upgrade::AgentUpgrade;
use super::config::Config;
use super::diagnosis::Examinations;
use super::fabric_tests::FabricTests;
use super::fleet::{Enrolment, Fleet, Node};
use super::formation::Formation;
use super::hardware::Hardware;
use super::hooks::ClusterHooks;
use super::jobs::cluster::ClusterJobs;
use super::jobs::{Job, Jobs, Owner};
use super::membership::cleanups::Cleanups;
use super::membership::credentials::JoinCredentials;
use super::observed::NodeList;
use super::operations::Operations;
use super::operations::renewal::Renewals;
use super::restoration::Restorations;
use super::rosters::PoolRosters;
use super::snapshots::Snapshots;
use super::view::Survey;
use super::{Context, Decision, Planner};
use crate::model::{
    Applied, Change, ClusterRecord, JoinSecrets, NodeRecord, RolloutStage, Stored, Time,
};

impl Planner {
    pub(super) fn load(applied: Applied, stored: Stored, secrets: JoinSecrets, now: Time) -> Self {
        let cluster = stored.cluster;
        let context = Context {
            rosters: PoolRosters::new(&applied),
            config: Config::load(applied, secrets, &cluster),
            fleet: Fleet::default(),
            admissions: Admissions::load(&cluster, stored.retired, now),
            node_list: NodeList::default(),
            survey: Survey::new(now),
            formation: Formation::load(&cluster),
            credentials: JoinCredentials::load(&cluster),
            cleanups: Cleanups::load(&cluster),
            jobs: Jobs::load(&cluster),
            cluster_jobs: ClusterJobs::default(),
            operations: Operations::default(),
            renewals: Renewals::default(),
            restorations: Restorations::load(&cluster),
            addons: Addons::load(&cluster),
            hooks: ClusterHooks::load(&cluster),
            snapshots: Snapshots::default(),
            examinations: Examinations::default(),
            hardware: Hardware::default(),
            fabric_tests: FabricTests::default(),
            agent_upgrade: AgentUpgrade::load(cluster.agent.clone()),
            started: now,
        };
        let mut planner = Self {
            context,
            decision: Decision::default(),
            saved_cluster: cluster,
            last_tick: now,
        };
        for (name, record) in stored.nodes {
            planner.load_node(name, record, now);
        }
        planner
    }

    /// Gives each component its part of a node's record. That does not count as a change.
    pub(super) fn load_node(&mut self, name: NodeName, record: NodeRecord, now: Time) {
        let NodeRecord {
            key,
            pool,
            approved,
            on_certificate,
            returning,
            address,
            seen,
            epoch,
            task,
            failure,
            was_ready,
            machine_ids,
            running,
            may_disrupt,
            turn: step,
            request,
            in_maintenance,
            marks,
            renewal,
            health,
            fabric,
            location,
            trust,
            retried,
            later_fields,
        } = record;
        let cx = &mut self.context;
        if let Some(task) = task {
            cx.jobs.load_job(
                Owner::Node(name.clone()),
                Job::of_intent(name.clone(), task),
            );
        }
        if let Some(failure) = failure {
            cx.jobs.load_failure(Owner::Node(name.clone()), failure);
        }
        if let Some(RolloutStage::Draining(id)) = step.as_ref().map(|step| &step.stage) {
            cx.jobs
                .load_job(Owner::Drain(name.clone()), Job::drain(id.clone()));
        }
        cx.operations.load_node(&name, step, may_disrupt);
        cx.operations.load_requests(&name, request, in_maintenance);
        cx.hardware.set_health(name.clone(), health);
        cx.hardware.set_location(name.clone(), location);
        cx.fabric_tests.set_record(name.clone(), fabric);
        let enrolment = Enrolment {
            key,
            pool,
            approved,
            on_certificate,
            returning,
            address,
            seen,
            epoch,
            was_ready,
            machine_ids,
            running,
            marks,
            renewal,
            trust,
            retried,
            later_fields,
        };
        cx.fleet
            .insert(name, Node::new(enrolment, now), cx.config.spec());
    }

    /// Adds the records that have changed to the decision.
    pub(super) fn save(&mut self) {
        self.collect_changes();
        let cluster = self.cluster_record();
        if cluster != self.saved_cluster {
            self.decision
                .changes
                .push(Change::Cluster(cluster.clone().into()));
            self.saved_cluster = cluster;
        }
        for name in self.context.fleet.take_unsaved() {
            let record = node_record(&self.context, &name).map(Box::new);
            self.decision.changes.push(Change::Node(name, record));
        }
    }

    fn cluster_record(&self) -> ClusterRecord {
        let cx = &self.context;
        let later_fields = self.saved_cluster.later_fields.clone();
        let mut record = ClusterRecord {
            later_fields,
            agent: cx.agent_upgrade.fleet_agent.clone(),
            ..ClusterRecord::default()
        };
        cx.config.save(&mut record);
        cx.admissions.save(&mut record);
        cx.formation.save(&mut record);
        cx.credentials.save(&mut record);
        cx.cleanups.save(&mut record);
        cx.restorations.save(&mut record);
        cx.jobs.save(&mut record);
        cx.addons.save(&mut record);
        cx.hooks.save(&mut record);
        record
    }
}

/// Gathers a node's record from the components that hold its parts.
pub(super) fn node_record(cx: &Context, name: &NodeName) -> Option<NodeRecord> {
    let Enrolment {
        key,
        pool,
        approved,
        on_certificate,
        returning,
        address,
        seen,
        epoch,
        was_ready,
        machine_ids,
        running,
        marks,
        renewal,
        trust,
        retried,
        later_fields,
    } = cx.fleet.get(name)?.record.clone();
    Some(NodeRecord {
        key,
        pool,
        approved,
        on_certificate,
        returning,
        address,
        seen,
        epoch,
        task: cx.jobs.of_node(name).and_then(Job::task_record),
        failure: cx.jobs.failure_of_node(name).cloned(),
        was_ready,
        machine_ids,
        running,
        may_disrupt: cx.operations.has_consent(name),
        turn: cx.operations.step_of(name).cloned(),
        request: cx.operations.request_of(name),
        in_maintenance: cx.operations.is_in_maintenance(name),
        health: cx.hardware.health_of(name).clone(),
        fabric: cx.fabric_tests.record_of(name).clone(),
        location: cx.hardware.location_of(name),
        marks,
        renewal,
        trust,
        retried,
        later_fields,
    })
}

//! What rules decide, and the one place where that is carried out.

use muster_proto::{Digest, Host, NodeName, Secret};

use super::admission::PendingMachine;
use super::fleet::{Enrolment, Node};
use super::jobs::{Job, Owner};
use super::records::node_record;
use super::{Context, Declined, Notice, Planner, notices, snapshots};
use crate::model::{
    Adoption, Change, Cleanup, ClusterCa, ClusterHook, Credential, Epoch, FabricRecord, Failure,
    FleetAgent, HealthRecord, Location, Marks, NodeRecord, PastRenewal, PendingRemoval, Reason,
    Request, Restoration, RestorationStage, Revocation, RevokedKey, RolloutStage, RolloutStep,
    Seen, Time,
};

pub(crate) enum Action {
    // Admission.
    /// Gives a machine its place.
    Enrol(NodeName, Box<Enrolment>),
    /// Remembers a machine, by its key, that waits for a place.
    Hold(Digest, PendingMachine),
    /// Lets an enrolled node keep its place, whatever its pool's limits.
    Approve(NodeName),
    /// Takes a node's place from it, and leaves its key valid. It is let in if it returns.
    Unenrol(NodeName),
    /// Takes a node's place from it, and ends its key for good. The cluster stays as it is.
    Revoke(NodeName, Revocation),
    RevokeKey(Digest, RevokedKey),
    /// No further revoked key can be learnt from the servers.
    TrustRevocations,
    /// The nodes of a lost store have stopped returning.
    EndAdoption,

    // The fleet.
    /// The node has reached its goal for the first time.
    NoteReady(NodeName),
    /// The node's Node has been given these labels and taints.
    NoteMarks(NodeName, Marks),

    // Formation.
    /// Lets this node found the cluster, on the evidence of all etcd nodes.
    GrantFounding(NodeName),
    /// Lets the node go on that a lost store had told to found the cluster.
    ResumeFounding(NodeName),
    WithdrawFounding,
    /// This node has shown that the cluster with this CA is the one.
    ConfirmCluster(NodeName, ClusterCa),

    // Membership.
    /// Later joins may use this credential.
    KeepCredential(Credential),
    DiscardCredential(Credential),
    /// Has a node taken out of Kubernetes and etcd.
    ScheduleCleanup(NodeName, Cleanup),
    FinishCleanup(NodeName),
    CancelCleanup(NodeName),
    /// Shuts a node out, and keeps what is needed to let it back in until its cleanup begins.
    DeferRemoval(NodeName, Cleanup, Revocation),
    /// Revokes the key of a node whose removal was deferred, if there is one of this name.
    FinishRemoval(NodeName),
    UndoRemoval(NodeName),
    /// Notes the id of the etcd learner that nothing works on, if there is one.
    WatchLearner(Option<u64>),
    /// A live server's removal from etcd has been asked for, and may take a moment to show.
    NoteMemberRemoval,

    // Jobs.
    StartJob(Owner, Job),
    /// Drops a job, whether it has ended or is withdrawn.
    EndJob(Owner),
    SetFailure(Owner, Option<Failure>),
    /// Says why the last cluster job did not do what it was for.
    ExplainClusterJob(Reason),

    // Operations.
    /// Begins, advances or, with `None`, ends a node's step in a rollout, removal or reset.
    SetRolloutStep(NodeName, Option<RolloutStep>),
    /// Notes since when a node that has been restarted is healthy.
    SetHealthySince(NodeName, Option<Time>),
    GiveConsent(NodeName),
    WithdrawConsent(NodeName),
    /// The node waits for its rollout step.
    Enqueue(NodeName),
    Dequeue(NodeName),
    /// Notes or, with `None`, withdraws what an operator has asked of the node.
    SetRequest(NodeName, Option<Request>),
    BeginMaintenance(NodeName),
    EndMaintenance(NodeName),
    /// An operator wants the node's certificates renewed.
    RequestRenewal(NodeName),
    WithdrawRenewal(NodeName),
    /// The node's renewal has ended, and with it any request for one.
    NoteRenewal(NodeName, PastRenewal),

    // Hardware.
    SetHealth(NodeName, Box<HealthRecord>),
    /// The node's error counters count from their next values.
    ForgetCounters(NodeName),
    SetLocation(NodeName, Location),
    SetFabric(NodeName, Box<FabricRecord>),
    AbortFabricTests,

    // Upgrades of the agents.
    SetFleetAgent(Option<Box<FleetAgent>>),

    // Restores and recoveries.
    /// Makes this epoch of the cluster with this CA the one that counts. It has a restoration
    /// unless it began under another store.
    EnterEpoch(ClusterCa, Epoch, Option<Restoration>),
    SetRestorationStage(RestorationStage),
    FixEndpoint(Host),

    // Add-ons and hooks.
    /// Notes the digest that an add-on has in the cluster, or that it is unknown.
    SetAddon(String, Option<Digest>),
    /// Gives the cluster hook of this name to a node.
    AssignHook(String, NodeName, ClusterHook),

    // Snapshots.
    UpdateSnapshots(snapshots::Update),
    AnswerSnapshot(String, Result<(), Declined>),

    // The planner itself.
    /// Has the cluster watched closely for a while.
    WatchClosely,
    /// Has the nodes that wait for the cluster looked at again.
    WakeBlocked,
    Announce(Notice),
    AnswerKubeconfig(String, Result<Secret, Declined>),
}

impl Planner {
    /// Runs a rule, and carries out what it decides.
    pub(super) fn run(&mut self, rule: impl FnOnce(&Context, Time) -> Vec<Action>, now: Time) {
        let actions = rule(&self.context, now);
        self.execute(actions, now);
    }

    pub(super) fn execute(&mut self, actions: impl IntoIterator<Item = Action>, now: Time) {
        for action in actions {
            self.execute_one(action, now);
        }
    }

    fn execute_one(&mut self, action: Action, now: Time) {
        let cx = &mut self.context;
        match action {
            Action::Enrol(name, enrolment) => self.admit(name, *enrolment, now),
            Action::Hold(key, machine) => cx.admissions.hold(key, machine),
            Action::Approve(name) => cx.fleet.edit(&name, |record| record.approved = true),
            Action::Unenrol(name) => {
                if let Some(record) = self.unenrol(&name, now) {
                    self.context
                        .admissions
                        .expect_return(record.key, record.pool);
                }
            }
            Action::Revoke(name, kind) => {
                if let Some(record) = self.unenrol(&name, now) {
                    self.revoke_key(record.key, RevokedKey::new(name, now, kind));
                }
            }
            Action::RevokeKey(key, revoked) => self.revoke_key(key, revoked),
            Action::TrustRevocations => {
                cx.admissions.trust_revocations();
                cx.fleet.invalidate_where(|node| node.record.returning);
            }
            Action::EndAdoption => {
                let has_returned = |key| cx.fleet.name_of(key).is_some();
                cx.admissions.end_adoption(has_returned);
                cx.rosters.invalidate();
                // Even with the same rosters, the nodes' reasons change.
                cx.fleet.invalidate_all();
            }

            Action::NoteReady(name) => cx.fleet.edit(&name, |record| record.was_ready = true),
            Action::NoteMarks(name, marks) => cx.fleet.edit(&name, |record| record.marks = marks),

            Action::GrantFounding(name) => {
                cx.formation.grant(name);
                cx.credentials.clear();
            }
            Action::ResumeFounding(name) => cx.formation.resume_grant(name),
            Action::WithdrawFounding => cx.formation.withdraw_grant(),
            Action::ConfirmCluster(name, ca) => {
                cx.fleet.edit(&name, |record| record.seen = Seen::In(ca.id));
                cx.formation.confirm(&name, ca);
            }

            Action::KeepCredential(credential) => cx.credentials.keep(credential),
            Action::DiscardCredential(credential) => cx.credentials.discard(&credential),
            Action::ScheduleCleanup(name, cleanup) => cx.cleanups.schedule(name, cleanup),
            Action::FinishCleanup(name) => cx.cleanups.finish(name, now),
            Action::CancelCleanup(name) => {
                cx.cleanups.cancel(&name);
            }
            Action::DeferRemoval(name, cleanup, kind) => {
                self.defer_removal(name, cleanup, kind, now);
            }
            Action::FinishRemoval(name) => self.finish_removal(&name, now),
            Action::UndoRemoval(name) => self.undo_removal(name, now),
            Action::WatchLearner(id) => cx.cleanups.watch_learner(id, now),
            Action::NoteMemberRemoval => cx.cluster_jobs.note_member_removal(now),

            Action::StartJob(owner, job) => cx.jobs.start(owner, job),
            Action::EndJob(owner) => cx.jobs.end(&owner),
            Action::SetFailure(owner, failure) => cx.jobs.set_failure(owner, failure),
            Action::ExplainClusterJob(reason) => cx.cluster_jobs.explain(reason),

            Action::SetRolloutStep(name, step) => self.set_rollout_step(&name, step, now),
            Action::SetHealthySince(name, since) => cx.operations.set_healthy_since(name, since),
            Action::GiveConsent(name) => cx.operations.give_consent(name),
            Action::WithdrawConsent(name) => cx.operations.withdraw_consent(name),
            Action::Enqueue(name) => cx.operations.enqueue(name),
            Action::Dequeue(name) => cx.operations.dequeue(&name),
            Action::SetRequest(name, request) => cx.operations.set_request(name, request),
            Action::BeginMaintenance(name) => {
                cx.operations.begin_maintenance(name);
                cx.fleet.invalidate_infrastructure();
            }
            Action::EndMaintenance(name) => {
                cx.operations.end_maintenance(name);
                cx.fleet.invalidate_infrastructure();
                cx.survey.note_activity(now);
            }
            Action::RequestRenewal(name) => {
                cx.fleet
                    .edit(&name, |record| record.renewal.requested = true);
                cx.renewals.wake();
            }
            Action::WithdrawRenewal(name) => {
                cx.fleet
                    .edit(&name, |record| record.renewal.requested = false);
            }
            Action::NoteRenewal(name, past) => cx.fleet.edit(&name, |record| {
                record.renewal.requested = false;
                record.renewal.last = Some(past);
            }),

            Action::SetHealth(name, record) => {
                cx.hardware.set_health(name.clone(), *record);
                cx.fleet.note_change_of_record(name);
            }
            Action::ForgetCounters(name) => cx.hardware.forget_counters(&name),
            Action::SetLocation(name, location) => {
                cx.hardware.set_location(name.clone(), location);
                cx.fleet.note_change_of_record(name);
            }
            Action::SetFabric(name, record) => {
                cx.fabric_tests.set_record(name.clone(), *record);
                cx.fleet.note_change_of_record(name);
            }
            Action::AbortFabricTests => {
                for name in cx.fabric_tests.abort_runs() {
                    cx.fleet.invalidate(name);
                }
            }

            Action::EnterEpoch(ca, epoch, restoration) => {
                cx.formation.enter_epoch(ca, epoch);
                cx.restorations.replace(restoration);
                // What was known of the cluster's objects belongs to the epoch before.
                cx.credentials.clear();
                cx.node_list.forget();
                cx.addons.forget_cluster();
                cx.fleet.invalidate_all();
            }
            Action::SetRestorationStage(stage) => {
                cx.restorations.set_stage(stage);
                cx.fleet.invalidate_infrastructure();
                cx.fleet.wake_blocked();
            }
            Action::FixEndpoint(host) => cx.formation.fix_endpoint(Some(host)),

            Action::SetAddon(name, digest) => cx.addons.set_applied(name, digest),
            Action::AssignHook(hook, name, run) => {
                cx.hooks.assign(hook, run);
                cx.fleet.invalidate(name);
                cx.fleet.wake_blocked();
            }

            Action::SetFleetAgent(fleet_agent) => self.set_fleet_agent(fleet_agent.map(|it| *it)),

            Action::UpdateSnapshots(update) => cx.snapshots.update(update),
            Action::AnswerSnapshot(name, answer) => self.decision.snapshots.push((name, answer)),

            Action::WatchClosely => cx.survey.note_activity(now),
            Action::WakeBlocked => cx.fleet.wake_blocked(),
            Action::Announce(notice) => self.decision.notices.push(notice),
            Action::AnswerKubeconfig(id, answer) => self.decision.kubeconfigs.push((id, answer)),
        }
    }

    fn admit(&mut self, name: NodeName, enrolment: Enrolment, now: Time) {
        self.finish_removal(&name, now);
        let cx = &mut self.context;
        cx.admissions.release(enrolment.key);
        if enrolment.returning {
            if cx.admissions.adoption() == Adoption::NotBegun {
                cx.rosters.invalidate();
            }
            cx.admissions.note_return(now);
        }
        let node = Node {
            is_newcomer: true,
            ..Node::new(enrolment, now)
        };
        cx.fleet.insert(name.clone(), node, cx.config.spec());
        cx.fleet.mark_unsaved(name);
    }

    /// Has every component forget a node, and returns its last record.
    fn unenrol(&mut self, name: &NodeName, now: Time) -> Option<NodeRecord> {
        let record = node_record(&self.context, name)?;
        if record.turn.is_some() {
            self.set_rollout_step(name, None, now);
        }
        let cx = &mut self.context;
        if cx.formation.is_founder(name) {
            cx.formation.withdraw_grant();
        }
        cx.operations.forget_node(name);
        cx.jobs.forget_node(name);
        cx.hardware.forget_node(name);
        cx.fabric_tests.forget_node(name, now);
        cx.fleet.remove(name);
        cx.rosters.invalidate();
        self.decision.withdraw_assignment(name);
        Some(record)
    }

    fn revoke_key(&mut self, key: Digest, revoked: RevokedKey) {
        self.context.admissions.revoke(key, revoked.clone());
        // The servers keep a copy of the revoked keys.
        self.context.fleet.invalidate_infrastructure();
        self.decision.dismissed.push((revoked.name.clone(), key));
        self.decision.changes.push(Change::Retired(key, revoked));
    }

    fn defer_removal(&mut self, name: NodeName, cleanup: Cleanup, kind: Revocation, now: Time) {
        let Some(record) = self.unenrol(&name, now) else {
            return;
        };
        let record = NodeRecord {
            turn: None,
            task: None,
            may_disrupt: false,
            request: None,
            ..record
        };
        let pending = Some(Box::new(PendingRemoval {
            record,
            at: now,
            kind,
        }));
        self.context
            .cleanups
            .schedule(name, Cleanup { pending, ..cleanup });
    }

    fn finish_removal(&mut self, name: &NodeName, now: Time) {
        if let Some(removal) = self.context.cleanups.take_pending_removal(name) {
            self.revoke_key(
                removal.record.key,
                RevokedKey::new(name.clone(), now, removal.kind),
            );
        }
    }

    fn undo_removal(&mut self, name: NodeName, now: Time) {
        let Some(removal) = self.context.cleanups.take_pending_removal(&name) else {
            return;
        };
        self.context.cleanups.cancel(&name);
        self.context.admissions.release(removal.record.key);
        self.load_node(name.clone(), removal.record, now);
        self.context.fleet.mark_unsaved(name);
        self.context.rosters.invalidate();
    }

    /// A step in the stage of draining always has its job, and no other step has one.
    fn set_rollout_step(&mut self, name: &NodeName, step: Option<RolloutStep>, now: Time) {
        let cx = &mut self.context;
        let drain = Owner::Drain(name.clone());
        match step.as_ref().map(|step| &step.stage) {
            Some(RolloutStage::Draining(id)) => {
                cx.jobs.start(drain.clone(), Job::drain(id.clone()))
            }
            _ => cx.jobs.end(&drain),
        }
        cx.jobs.set_failure(drain, None);
        let stage = step.as_ref().map(|step| &step.stage);
        let notice = notices::of_stage(name, cx.operations.stage_of(name), stage);
        self.decision.notices.extend(notice);
        cx.operations.set_step(name, step);

        // The backends change with it, and so may the answer that every other step waits for.
        cx.fleet.invalidate_infrastructure();
        for other in cx.operations.nodes_in_steps() {
            cx.fleet.invalidate(other.clone());
        }
        cx.fleet.wake_blocked();
        cx.survey.note_activity(now);
    }
}

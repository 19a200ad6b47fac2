//! What the control loop owns: the planner, and the open streams that its decisions go to.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use muster_core::Checked;
use muster_core::model::{Change, PackIndex, Provenance, Stored, Time};
use muster_core::planner::{
    Admission, Application, AttachError, Decision, Declined, Issuer, Planner, Refusal,
};
use muster_proto::text::excerpt;
use muster_proto::trust::Bundle;
use muster_proto::v1::coordinator_message::Kind as Message;
use muster_proto::v1::{ApplyResponse, Hello, Report, ReportChange, ServiceLog, TrustBundle};
use muster_proto::{Digest, NodeName, refusal};
use tokio::sync::{oneshot, watch};

use super::clock::Clock;
use super::early::EarlyCallers;
use super::exec::ExecChannel;
use super::keys::Keys;
use super::outbox::Outbox;
use super::refusals::Refusals;
use super::waiters::Waiters;
use crate::history::{self, Author, History, Kind};
use crate::keyring::Keyring;
use crate::operators::Operators;
use crate::random::fill_random;
use crate::store::Trust;

/// Ready once the stream has been dismissed or replaced.
pub type LinkEnd = oneshot::Receiver<Infallible>;

/// How a spec is to be applied; see `ApplyRequest`.
#[derive(Clone, Default)]
pub struct ApplyOptions {
    pub found: bool,
    pub disrupt: bool,
    pub generation: Option<u64>,
    /// The nodes that the consent is limited to.
    pub shown: Option<BTreeSet<NodeName>>,
    pub for_restore: bool,
    pub provenance: Provenance,
}

/// One stream of one node, so that what a replaced stream still says is ignored.
#[derive(Clone, PartialEq)]
pub struct LinkId {
    pub(super) name: NodeName,
    pub(super) serial: u64,
}

pub(super) struct Link {
    pub serial: u64,
    key: Digest,
    pub outbox: Outbox,
    exec: ExecChannel,
    /// Dropping this completes the [`LinkEnd`].
    _end: oneshot::Sender<Infallible>,
    pub log_waiters: Vec<oneshot::Sender<Vec<ServiceLog>>>,
}

pub struct State {
    /// `None` until the first `apply`.
    pub(super) planner: Option<Planner>,
    /// The records of a restored backup, which the first `apply` gives to the new planner.
    pub(super) restored: Stored,
    /// The writes for those records that have not been committed yet.
    unsaved_restored: Vec<Change>,
    keys: watch::Sender<Option<Arc<Keys>>>,
    /// The keys that the next commit stores.
    unsaved_keys: Option<Arc<Keys>>,
    keyring: Keyring,
    packs: watch::Sender<Arc<PackIndex>>,
    operators: watch::Sender<Operators>,
    unsaved: Trust,
    pub(super) links: HashMap<NodeName, Link>,
    next_serial: u64,
    pub(super) waiters: Waiters,
    pub(super) refusals: Refusals,
    pub(super) early: EarlyCallers,
    pub(super) history: History,
    pub(super) clock: Clock,
}

impl State {
    pub fn new(
        keys: Option<Keys>,
        keyring: Keyring,
        operators: Operators,
        stored: Stored,
        history: History,
    ) -> Self {
        let clock = Clock::start();
        Self {
            restored: if stored.applied.is_none() {
                stored.clone()
            } else {
                Stored::default()
            },
            unsaved_restored: Vec::new(),
            planner: keys
                .as_ref()
                .and_then(|keys| Planner::restore(stored, keys.secrets.join.clone(), clock.now())),
            keys: watch::Sender::new(keys.map(Arc::new)),
            unsaved_keys: None,
            keyring,
            packs: watch::Sender::default(),
            operators: watch::Sender::new(operators),
            unsaved: Trust::default(),
            links: HashMap::new(),
            next_serial: 0,
            waiters: Waiters::default(),
            refusals: Refusals::default(),
            early: EarlyCallers::default(),
            history,
            clock,
        }
    }

    pub fn now(&self) -> Time {
        self.clock.now()
    }

    pub fn watch_operators(&self) -> watch::Receiver<Operators> {
        self.operators.subscribe()
    }

    /// The edit takes effect once it has been committed.
    pub fn edit_operators<T>(&mut self, edit: impl FnOnce(&mut Operators) -> T) -> T {
        edit(
            self.unsaved
                .operators
                .get_or_insert_with(|| self.operators.borrow().clone()),
        )
    }

    pub fn watch_keys(&self) -> watch::Receiver<Option<Arc<Keys>>> {
        self.keys.subscribe()
    }

    pub fn watch_packs(&self) -> watch::Receiver<Arc<PackIndex>> {
        self.packs.subscribe()
    }

    /// The keys as they are after the next commit.
    pub fn latest_keys(&self) -> Option<Arc<Keys>> {
        let unsaved = self.unsaved_keys.clone();
        unsaved.or_else(|| self.keys.borrow().clone())
    }

    /// No connection and no node goes by them before they have been committed.
    pub(super) fn replace_keys(&mut self, keys: Arc<Keys>) {
        self.unsaved.secrets = Some(keys.secrets.clone());
        self.unsaved_keys = Some(keys);
    }

    pub fn planner(&self) -> Option<&Planner> {
        self.planner.as_ref()
    }

    pub fn with_planner<T>(&mut self, act: impl FnOnce(&mut Planner, Time) -> T) -> Option<T> {
        let now = self.now();
        self.planner.as_mut().map(|planner| act(planner, now))
    }

    /// Makes the machines that are waiting for a place ask again.
    pub fn wake_pending_machines(&self) {
        self.keys.send_modify(|_| ());
    }

    /// `keys` are the coordinator's own, or the operator's if it has none.
    pub fn apply(
        &mut self,
        Checked { spec, inputs, .. }: Checked,
        keys: Arc<Keys>,
        options: ApplyOptions,
    ) -> Result<ApplyResponse, Declined> {
        let now = self.now();
        // A store that is empty has nothing that could be overwritten.
        let expected_generation = if self.planner.is_some() {
            options.generation
        } else {
            None
        };
        let keys = self.keys.borrow().clone().unwrap_or(keys);
        if self.planner.is_none() {
            self.replace_keys(keys.clone());
        }
        let planner = self.planner.get_or_insert_with(|| {
            Planner::new(spec.clone(), keys.secrets.join.clone(), now).with_restored(&self.restored)
        });
        self.keys.send_replace(Some(keys));
        if let Some(generation) = expected_generation {
            planner.expect_generation(generation, &spec, &inputs)?;
        }
        if !options.disrupt {
            planner.refuse_risks(&spec)?;
        }
        if options.for_restore {
            planner.await_restore();
        }
        let applied = planner.apply_with(spec, inputs, options.provenance, options.found, now)?;
        // The planner has the backup's specs now.
        self.restored.cluster.restored_specs = Default::default();
        if options.disrupt {
            match &options.shown {
                Some(shown) => planner.allow_disruption_of(shown),
                None => planner.allow_disruption(),
            }
        }
        Ok(applied)
    }

    /// Returns false, and changes nothing, if there is a spec already.
    pub fn restore(
        &mut self,
        keys: Arc<Keys>,
        backup: Stored,
        operators: Option<Operators>,
    ) -> bool {
        if self.planner.is_some() {
            return false;
        }
        let mut restored = backup.lasting();
        restored.retired.append(&mut self.restored.retired);
        self.unsaved_restored = restored.lasting_changes();
        self.restored = restored;
        self.replace_keys(keys.clone());
        self.keys.send_replace(Some(keys));
        self.edit_operators(|known| known.extend(operators.into_iter().flatten()));
        true
    }

    /// `None` while there is no spec.
    pub fn enrol(
        &mut self,
        application: Application,
        issuer: Issuer,
    ) -> Option<Result<Admission, Refusal>> {
        let now = self.now();
        let planner = self.planner.as_mut()?;
        let source = application.source;
        let requested_name = application.name.clone();
        let known = planner.knows(application.key);
        let admission = planner.enrol_with(application, issuer, now);
        match &admission {
            Err(refusal) => self.refuse(source, Some(requested_name), &refusal.to_string()),
            Ok(_) => self.refusals.forget(source, &requested_name),
        }
        if let Ok(Admission::Admitted { pool, name }) = &admission
            && !known
        {
            let text = format!("it enrolled in pool {pool}");
            self.history
                .event(now, Author::Machine(source), Kind::Enrol, Some(name), &text);
        }
        Some(admission)
    }

    pub fn note_early(&mut self, name: NodeName, address: IpAddr) {
        self.early.add(name, address, self.clock.now());
    }

    pub fn refuse(&mut self, address: IpAddr, name: Option<NodeName>, reason: &str) {
        let reason = excerpt(reason, 400);
        if self
            .refusals
            .add(address, name.clone(), &reason, self.now())
        {
            self.history.event(
                self.now(),
                Author::Machine(address),
                Kind::Refuse,
                name.as_ref(),
                &reason,
            );
        }
    }

    pub fn attach(
        &mut self,
        key: Digest,
        address: IpAddr,
        shown_ca: Digest,
        hello: Hello,
        outbox: Outbox,
        exec: ExecChannel,
    ) -> Result<(LinkId, LinkEnd), AttachError> {
        let claimed = hello.name.parse().ok();
        let attached = self
            .planner
            .as_mut()
            .ok_or(AttachError::Unknown)?
            .attach(key, hello);
        if let Err(refusal @ (AttachError::Refused(_) | AttachError::Twin)) = &attached {
            self.refuse(address, claimed, &refusal.to_string());
        }
        let name = attached?;
        self.refusals.forget(address, &name);
        if let Some(bundle) = self.bundle_for_nodes() {
            self.with_planner(|planner, _| planner.note_handshake(&name, shown_ca));
            outbox.put(Message::Trust(bundle));
        }
        self.next_serial += 1;
        let serial = self.next_serial;
        let (end_sender, end) = oneshot::channel();
        let link = Link {
            serial,
            key,
            outbox,
            exec,
            _end: end_sender,
            log_waiters: Vec::new(),
        };
        if let Some(older) = self.links.insert(name.clone(), link) {
            let words = "a newer connection with this node's key has taken its place";
            older.outbox.close(Some(tonic::Status::aborted(words)));
        }
        Ok((LinkId { name, serial }, end))
    }

    /// There is none before the cluster's first rotation, since a node's token then says it all.
    fn bundle_for_nodes(&self) -> Option<TrustBundle> {
        let keys = self.keys.borrow();
        let rotated = keys.as_ref().filter(|keys| keys.secrets.is_rotated());
        rotated.map(|keys| keys.bundle.to_message())
    }

    pub fn note_stored_bundle(&mut self, id: &LinkId, bundle: &TrustBundle) {
        // No node can make the store keep more CAs than a rotation has.
        let bundle = Bundle::from_message(bundle).filter(|bundle| bundle.cas.len() <= 2);
        if let Some(bundle) = bundle
            && self.is_current(id)
        {
            self.with_planner(|planner, _| planner.note_stored_bundle(&id.name, &bundle));
        }
    }

    /// Within one batch a name can pass to a new key before the old stream is dismissed.
    fn is_current(&self, id: &LinkId) -> bool {
        let holds_name = |link: &Link| {
            self.planner
                .as_ref()
                .is_some_and(|planner| planner.knows(link.key))
        };
        self.links
            .get(&id.name)
            .is_some_and(|link| link.serial == id.serial && holds_name(link))
    }

    pub fn report(&mut self, id: &LinkId, report: Report) {
        if self.is_current(id) {
            self.with_planner(|planner, now| planner.report(&id.name, report, now));
        }
    }

    pub fn report_change(&mut self, id: &LinkId, change: ReportChange) {
        if self.is_current(id) {
            self.with_planner(|planner, now| planner.report_change(&id.name, change, now));
        }
    }

    pub fn detach(&mut self, id: &LinkId) {
        if self.is_current(id) {
            self.links.remove(&id.name);
            self.with_planner(|planner, now| planner.detach(&id.name, now));
        }
    }

    /// `None` if the node is not connected.
    pub fn exec_channel(&self, name: &NodeName) -> Option<ExecChannel> {
        self.links.get(name).map(|link| link.exec.clone())
    }

    pub(super) fn decide(&mut self) -> (Trust, Decision) {
        let decision = self.with_planner(|planner, now| planner.decide(now, &mut fill_random));
        let mut decision = decision.unwrap_or_default();
        decision
            .changes
            .splice(..0, std::mem::take(&mut self.unsaved_restored));
        (std::mem::take(&mut self.unsaved), decision)
    }

    pub(super) fn publish(&mut self, trust: Trust, mut decision: Decision) {
        if let Some(planner) = &self.planner {
            self.packs.send_replace(planner.packs().clone());
        }
        if let Some(keys) = self.unsaved_keys.take() {
            self.publish_keys(keys);
        }
        if let Some(operators) = trust.operators {
            self.operators.send_replace(operators);
        }
        for change in &decision.changes {
            self.record_change(change);
        }
        for notice in &decision.notices {
            let (kind, node, text) = history::describe(notice);
            self.history
                .event(self.clock.now(), Author::Muster, kind, node, &text);
        }
        self.history.transitions(decision.transitions);
        // This follows the transitions, since one of them would start the node's time again.
        for change in &decision.changes {
            if let Change::Node(name, None) = change {
                self.history.removal(name, self.clock.now());
            }
        }
        for (name, key) in decision.dismissed {
            if self.links.get(&name).is_some_and(|link| link.key == key)
                && let Some(link) = self.links.remove(&name)
            {
                let words = Refusal::Retired(name).to_string();
                link.outbox
                    .close(Some(refusal::status(refusal::Kind::Removed, words)));
            }
        }
        for (name, assignment) in decision.assignments {
            if let Some(link) = self.links.get(&name) {
                link.outbox
                    .put_assignment(assignment, decision.files.remove(&name));
            }
        }
        self.waiters.answer_snapshots(decision.snapshots);
        self.waiters.answer_kubeconfigs(decision.kubeconfigs);
    }

    fn publish_keys(&self, keys: Arc<Keys>) {
        let identities = keys.identities.clone();
        // The nodes' streams wait for the keyring, and then sign with these keys.
        self.keys.send_replace(Some(keys));
        self.keyring.set(identities);
        if let Some(bundle) = self.bundle_for_nodes() {
            for link in self.links.values() {
                link.outbox.put(Message::Trust(bundle.clone()));
            }
        }
    }

    fn record_change(&mut self, change: &Change) {
        let event = |kind, node, text: &str| {
            self.history
                .event(self.clock.now(), Author::Muster, kind, node, text)
        };
        match change {
            Change::Retired(_, retired) => {
                event(Kind::Revoke, Some(&retired.name), "its key is revoked")
            }
            Change::Node(name, Some(node)) => match (&node.task, &node.failure) {
                (Some(task), _) => tracing::info!("{name} is {}", task.intent.activity()),
                (None, Some(failure)) => {
                    tracing::warn!("{name}: {} failed: {}", failure.activity, failure.detail)
                }
                (None, None) => {}
            },
            Change::Node(_, None) | Change::Applied(_) | Change::Cluster(_) => {}
        }
    }
}

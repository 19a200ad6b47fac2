//! The operators who wait for a server to supply a kubeconfig, or to save a snapshot.

use std::collections::HashMap;

use muster_core::model::SigningRequest;
use muster_core::planner::Declined;
use muster_proto::Secret;
use tokio::sync::oneshot;

use super::State;
use crate::random::fill_random;

/// Ready once a snapshot has been stored, or has failed.
type SnapshotAnswer = oneshot::Receiver<Result<(), Declined>>;

/// Ready once a server has supplied a kubeconfig, or has failed to.
type KubeconfigAnswer = oneshot::Receiver<Result<Secret, Declined>>;

/// An operator may have given up waiting, so an answer that nobody takes is no error.
#[derive(Default)]
pub(super) struct Waiters {
    kubeconfigs: HashMap<String, oneshot::Sender<Result<Secret, Declined>>>,
    /// By the names of the snapshots that operators have asked for.
    snapshots: HashMap<String, Vec<oneshot::Sender<Result<(), Declined>>>>,
}

impl Waiters {
    pub fn answer_kubeconfigs(&mut self, answers: Vec<(String, Result<Secret, Declined>)>) {
        for (id, kubeconfig) in answers {
            if let Some(waiter) = self.kubeconfigs.remove(&id) {
                let _ = waiter.send(kubeconfig);
            }
        }
    }

    pub fn answer_snapshots(&mut self, answers: Vec<(String, Result<(), Declined>)>) {
        for (name, outcome) in answers {
            for waiter in self.snapshots.remove(&name).unwrap_or_default() {
                let _ = waiter.send(outcome.clone());
            }
        }
    }
}

impl State {
    pub fn fetch_kubeconfig(&mut self) -> Option<Result<KubeconfigAnswer, Declined>> {
        let id =
            self.with_planner(|planner, now| planner.fetch_kubeconfig(now, &mut fill_random))?;
        Some(id.map(|id| self.await_kubeconfig(id)))
    }

    pub fn issue_kubeconfig(
        &mut self,
        request: SigningRequest,
    ) -> Option<Result<KubeconfigAnswer, Declined>> {
        let id = self.with_planner(|planner, now| {
            planner.issue_kubeconfig(request, now, &mut fill_random)
        })?;
        Some(id.map(|id| self.await_kubeconfig(id)))
    }

    fn await_kubeconfig(&mut self, id: String) -> KubeconfigAnswer {
        let (sender, receiver) = oneshot::channel();
        self.waiters.kubeconfigs.insert(id, sender);
        receiver
    }

    /// Returns the name that the snapshot will have. `None` while there is no spec.
    pub fn save_snapshot(&mut self) -> Option<Result<(String, SnapshotAnswer), Declined>> {
        let name =
            self.with_planner(|planner, now| planner.save_snapshot(now, &mut fill_random))?;
        Some(name.map(|name| {
            let (waiter, answer) = oneshot::channel();
            let waiters = self.waiters.snapshots.entry(name.clone()).or_default();
            waiters.push(waiter);
            (name, answer)
        }))
    }
}

//! Applies the plan step by step, by each step's rule and the journal.

use std::sync::Arc;
use std::time::Duration;

use muster_proto::Secret;
use muster_proto::v1::progress::State;
use muster_proto::v1::{
    ContentReference, FileStep, Plan, PlanState, Progress, Rule, Step, Text, step::Action,
};
use tokio::sync::watch;

use super::{Executor, progress, reboot};
use crate::backoff::Backoff;
use crate::facts;
use crate::host::FileError;
use crate::journal::{Attempt, Entries, Note};
use crate::report::Urgency;
use crate::steps::{self, FetchedAhead, Performed, SMALL_FILE_BYTES, StepError, StepObserver};

const RETRIES: Backoff = Backoff {
    first: Duration::from_secs(1),
    factor: 2.0,
    longest: Duration::from_secs(60),
};
/// One call to the coordinator may fetch this many further files.
const STEPS_AHEAD: usize = muster_proto::changes::MAX_MORE_CONTENTS;
const BUSY_PAUSE: Duration = Duration::from_secs(1);
const OUTCOME_LOST: &str = "the agent stopped while this step ran, so its outcome is unknown";

/// Why a step is not done.
enum Stall {
    /// It waits for something else, and is tried again without counting as a failure.
    Busy(String),
    /// It has failed, and is tried again after a pause.
    Failed(String),
    /// It has failed, and stays so until an operator asks for it again. Once-steps do this.
    FailedForGood(String),
}

impl Executor {
    pub(super) async fn follow_plans(&self, mut plans: watch::Receiver<Option<Arc<Plan>>>) {
        loop {
            let plan = plans.borrow_and_update().clone();
            if let Some(plan) = &plan {
                let run = PlanRun {
                    executor: self,
                    plan,
                    watchers: Vec::from_iter(plan.steps.iter().filter(|it| is_watcher(it))),
                    secrets: &self.secrets(&[]),
                    newer: plans.clone(),
                    skipped: Vec::new(),
                    fetched_ahead: FetchedAhead::new(),
                    position: 0,
                    is_retrying: false,
                };
                run.apply().await;
            }
            if plans.changed().await.is_err() {
                return;
            }
        }
    }
}

/// One pass through one plan.
struct PlanRun<'a> {
    executor: &'a Executor,
    plan: &'a Plan,
    /// The steps that the change of another can make due.
    watchers: Vec<&'a Step>,
    secrets: &'a [Secret],
    newer: watch::Receiver<Option<Arc<Plan>>>,
    skipped: Vec<String>,
    fetched_ahead: FetchedAhead,
    position: usize,
    /// The present step has been tried before.
    is_retrying: bool,
}

impl<'a> PlanRun<'a> {
    /// Returns when a newer plan has come, or a step has failed for good.
    async fn apply(mut self) {
        let mut newer = self.newer.clone();
        let mut failures = 0;
        loop {
            if self.executor.owes_reboot().await {
                self.publish(progress(State::Running, reboot::STEP, String::new()));
                let detail = self.executor.reboot(self.plan.retry).await;
                self.publish(progress(State::Failed, reboot::STEP, detail));
                return;
            }
            let Some(step) = self.plan.steps.get(self.position) else {
                break;
            };
            if newer.has_changed().unwrap_or(true) {
                return;
            }
            let attempt = tokio::select! {
                attempt = self.attempt(step) => attempt,
                () = until_abandoned(step, newer.clone()) => return,
            };
            if attempt.is_err() {
                self.save_created().await;
            }
            let pause = match attempt {
                Ok(()) => {
                    self.position += 1;
                    self.is_retrying = false;
                    failures = 0;
                    continue;
                }
                Err(Stall::Busy(reason)) => {
                    failures = 0;
                    self.publish(progress(State::Waiting, &step.name, reason));
                    BUSY_PAUSE
                }
                Err(Stall::Failed(detail)) => {
                    failures += 1;
                    let failed = progress(State::Failed, &step.name, detail);
                    self.publish(Progress {
                        failures,
                        retrying: true,
                        ..failed
                    });
                    RETRIES.pause(failures)
                }
                Err(Stall::FailedForGood(detail)) => {
                    let failed = progress(State::Failed, &step.name, detail);
                    self.publish(Progress {
                        failures: failures + 1,
                        ..failed
                    });
                    return;
                }
            };
            self.is_retrying = true;
            if tokio::time::timeout(pause, newer.changed()).await.is_ok() {
                return;
            }
        }
        self.fetched_ahead = FetchedAhead::new();
        self.save_created().await;
        self.publish(progress(State::Done, "", String::new()));
        tokio::select! {
            () = self.executor.watch_for_drift(self.plan) => {}
            _ = newer.changed() => {}
        }
    }

    /// The log still has it all if this fails.
    async fn save_created(&self) {
        if let Err(error) = self.executor.journal.save_created().await {
            tracing::warn!("{error}");
        }
    }

    async fn attempt(&mut self, step: &'a Step) -> Result<(), Stall> {
        let executor = self.executor;
        if !self.is_due(step).await? {
            return Ok(());
        }
        if executor
            .has_nothing_to_do(step)
            .map_err(|error| self.stall(error))?
        {
            return Ok(());
        }
        let is_command = matches!(step.action, Some(Action::Command(_)));
        let _hold = if is_command {
            Some(executor.stop_gate.hold().await)
        } else {
            None
        };
        let is_once = matches!(step.rule(), Rule::Once | Rule::OncePerChange);
        if is_once {
            self.record_attempt(step, None)
                .await
                .map_err(|error| self.stall(error))?;
        }
        // While a step is being retried, its last error is more use to an operator than "running".
        if !self.is_retrying {
            let running = progress(State::Running, &step.name, String::new());
            self.publish_with(urgency_of_start(step), running);
        }

        let log = executor
            .transcript
            .step_log(&step.name, self.secrets.to_vec());
        match steps::perform(&executor.host, &executor.route, step, self, &log).await {
            Ok(performed) => self
                .record_success(step, performed)
                .await
                .map_err(|error| self.stall(error)),
            Err(error) if is_once => {
                let detail = error.describe(&Vec::from_iter(self.secrets));
                // If this is lost too, the attempt still stands as one with an unknown outcome.
                let _ = self.record_attempt(step, Some(detail.clone())).await;
                Err(Stall::FailedForGood(detail))
            }
            Err(error) => Err(self.stall(error)),
        }
    }

    /// For an error after which the step is tried again.
    fn stall(&self, error: impl Into<StepError>) -> Stall {
        let error = error.into();
        let detail = error.describe(&Vec::from_iter(self.secrets));
        match error {
            StepError::Busy(_) => Stall::Busy(detail),
            _ => Stall::Failed(detail),
        }
    }

    /// Notes that a once-step has begun or, with `error`, that it has failed.
    async fn record_attempt(&self, step: &Step, error: Option<String>) -> Result<(), FileError> {
        let attempt = Attempt {
            retry: self.plan.retry,
            error,
            fingerprint: step.fingerprint.clone(),
        };
        let note = |entries: &mut Entries| {
            entries.attempts.insert(step.name.clone(), attempt);
        };
        self.executor.journal.record(note).await
    }

    async fn record_success(&mut self, step: &Step, performed: Performed) -> Result<(), FileError> {
        let Executor {
            host,
            journal,
            probes,
            ..
        } = self.executor;
        if let Some(Action::File(file)) = &step.action {
            probes.refresh_file(&file.path).await;
        }
        let was_skipped = matches!(performed, Performed::Skipped);
        if was_skipped {
            self.skipped.push(step.name.clone());
        }
        // A skipped step is still due, should this folder ever boot as a machine.
        let counts_as_done = !was_skipped && !matches!(step.action, Some(Action::Wait(_)));
        let outcome = match &step.action {
            Some(Action::Remove(remove)) => Some(Note::Removed {
                step: step.name.clone(),
                path: remove.path.clone(),
            }),
            _ if counts_as_done => Some(Note::Done {
                step: step.name.clone(),
                fingerprint: step.fingerprint.clone(),
            }),
            _ => None,
        };
        let wants_reboot = matches!(performed, Performed::WantsReboot);
        let has_attempt = |entries: &Entries| entries.attempts.contains_key(&step.name);
        if step.rule() == Rule::Ensure && !wants_reboot && !journal.read(has_attempt).await {
            return match outcome {
                Some(outcome) => journal.note(outcome).await,
                None => Ok(()),
            };
        }
        let note = |entries: &mut Entries| {
            entries.attempts.remove(&step.name);
            if let Some(outcome) = outcome {
                outcome.apply_to(entries);
            }
            if wants_reboot {
                entries.reboot_from = Some(facts::boot_id(host));
            }
        };
        journal.record(note).await
    }

    /// Whether the step's rule and the journal ask for it to run now.
    async fn is_due(&self, step: &Step) -> Result<bool, Stall> {
        if matches!(step.action, Some(Action::Keep(_))) {
            return Ok(false);
        }
        let journal = &self.executor.journal;
        let done = journal
            .read(|entries| entries.done.get(&step.name).cloned())
            .await;
        let attempt = journal
            .read(|entries| entries.attempts.get(&step.name).cloned())
            .await;
        let has_changed = done.as_ref() != Some(&step.fingerprint);
        match step.rule() {
            Rule::Ensure => Ok(true),
            Rule::OnChange => Ok(has_changed),
            Rule::Once => {
                self.check_earlier_attempt(step, attempt.as_ref())?;
                Ok(done.is_none())
            }
            Rule::OncePerChange => {
                self.check_earlier_attempt(step, attempt.as_ref())?;
                Ok(attempt.is_some() || has_changed)
            }
        }
    }

    /// A once-step that has failed runs again when it has changed or an operator asks for that.
    /// One whose outcome was lost always needs the operator.
    fn check_earlier_attempt(&self, step: &Step, attempt: Option<&Attempt>) -> Result<(), Stall> {
        let Some(attempt) = attempt else {
            return Ok(());
        };
        if self.plan.retry > attempt.retry {
            return Ok(());
        }
        match &attempt.error {
            None => Err(Stall::FailedForGood(OUTCOME_LOST.to_owned())),
            Some(error) if attempt.fingerprint == step.fingerprint => {
                Err(Stall::FailedForGood(error.clone()))
            }
            Some(_) => Ok(()),
        }
    }

    fn publish(&self, progress: Progress) {
        self.publish_with(Urgency::Urgent, progress);
    }

    fn publish_with(&self, urgency: Urgency, progress: Progress) {
        let state = PlanState {
            digest: self.plan.digest.clone(),
            progress: Some(progress),
            skipped: self.skipped.clone(),
            drifted: Vec::new(),
        };
        self.executor
            .report
            .update_with(urgency, |report| report.plan = Some(state));
    }
}

fn is_watcher(step: &Step) -> bool {
    step.rule() == Rule::OnChange && !step.watches.is_empty()
}

/// A plan may have thousands of files, and most take no time.
fn urgency_of_start(step: &Step) -> Urgency {
    match step.action {
        Some(Action::File(_) | Action::Folder(_) | Action::Remove(_)) => Urgency::Routine,
        _ => Urgency::Urgent,
    }
}

/// Returns when a running step is to be dropped: a wait at any newer plan, and a transfer at a plan
/// that lacks it. Every other step is left to finish.
async fn until_abandoned(step: &Step, mut plans: watch::Receiver<Option<Arc<Plan>>>) {
    match step.action {
        Some(Action::Wait(_)) => {
            let _ = plans.changed().await;
        }
        Some(
            Action::Fetch(_)
            | Action::File(FileStep {
                reference:
                    Some(ContentReference {
                        size: SMALL_FILE_BYTES..,
                        ..
                    }),
                ..
            }),
        ) => {
            let lacks_step = |plan: &Option<Arc<Plan>>| {
                plan.as_ref().is_none_or(|plan| !plan.steps.contains(step))
            };
            let _ = plans.wait_for(lacks_step).await;
        }
        _ => std::future::pending().await,
    }
}

impl StepObserver for PlanRun<'_> {
    /// Makes the steps that watch this one due first, so that a crash cannot lose the reload that follows.
    async fn before_change(&mut self, created: Option<&str>) -> Result<(), FileError> {
        let changing = &self.plan.steps[self.position].name;
        let mut watchers = self.watchers.clone();
        watchers.retain(|step| step.watches.contains(changing));
        if watchers.is_empty() {
            let Some(path) = created else { return Ok(()) };
            let path = path.to_owned();
            return self.executor.journal.note(Note::Created { path }).await;
        }
        let note = |entries: &mut Entries| {
            for watcher in watchers {
                entries.done.remove(&watcher.name);
            }
            entries.created.extend(created.map(str::to_owned));
        };
        self.executor.journal.record(note).await
    }

    async fn has_created(&self, path: &str) -> bool {
        self.executor
            .journal
            .read(|entries| entries.created.contains(path))
            .await
    }

    async fn upcoming_references(&self) -> Vec<ContentReference> {
        let next_steps = self.plan.steps[self.position + 1..]
            .iter()
            .take(STEPS_AHEAD);
        let of_changed_files = |entries: &Entries| {
            let changed =
                next_steps.filter(|it| entries.done.get(&it.name) != Some(&it.fingerprint));
            let references = changed.filter_map(|step| match &step.action {
                Some(Action::File(file)) => file.reference.clone(),
                _ => None,
            });
            references.collect()
        };
        self.executor.journal.read(of_changed_files).await
    }

    fn fetched_ahead(&mut self) -> Option<&mut FetchedAhead> {
        Some(&mut self.fetched_ahead)
    }

    fn report_progress(&mut self, state: State, detail: &str) {
        let detail = Text::marking(detail, &Vec::from_iter(self.secrets)).masked();
        self.publish(progress(
            state,
            &self.plan.steps[self.position].name,
            detail,
        ));
    }
}

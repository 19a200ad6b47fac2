//! Runs each task once per id, however often it is sent and whenever the agent restarts.

use std::collections::BTreeSet;

use muster_proto::task::{Cause, Failure, Outputs};
use muster_proto::v1::progress::State;
use muster_proto::v1::step::Action;
use muster_proto::v1::{
    Interruption, Progress, Step, StepOutput, Task, TaskResult, TaskState, Text,
};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::{Executor, progress};
use crate::host::FileError;
use crate::journal::TaskOutcome;
use crate::steps::{self, Performed, StepError, StepObserver};

const OUTCOME_LOST: &str = "the agent stopped while this task ran";

/// The ids of the tasks in the latest assignment.
type Assigned = watch::Receiver<BTreeSet<String>>;

pub(super) struct Tasks {
    executor: Executor,
    running: JoinSet<()>,
    assigned: watch::Sender<BTreeSet<String>>,
}

impl Tasks {
    pub fn new(executor: Executor) -> Self {
        Self {
            executor,
            running: JoinSet::new(),
            assigned: watch::Sender::default(),
        }
    }

    /// Starts the tasks that are new, and forgets those that have ended and are no longer assigned.
    pub fn assign(&mut self, tasks: Vec<Task>) {
        let assigned: BTreeSet<_> = tasks.iter().map(|task| task.id.clone()).collect();
        self.assigned.send_replace(assigned.clone());
        self.executor.report.update(|report| {
            report
                .tasks
                .retain(|id, state| assigned.contains(id) || state.result.is_none());
            for task in tasks {
                if report.tasks.contains_key(&task.id) {
                    continue;
                }
                let first_step = task.steps.first().map_or("", |step| &step.name);
                let state = unfinished(progress(State::Running, first_step, String::new()));
                report.tasks.insert(task.id.clone(), state);
                let run = TaskRun {
                    executor: self.executor.clone(),
                    task,
                    assigned: self.assigned.subscribe(),
                    outputs: Vec::new(),
                };
                self.running.spawn(run.run());
            }
        });
    }

    /// Returns when a task has ended, and never while none runs.
    pub async fn one_ended(&mut self) {
        if self.running.join_next().await.is_none() {
            std::future::pending().await
        }
    }
}

fn unfinished(progress: Progress) -> TaskState {
    TaskState {
        progress: Some(progress),
        output: None,
        result: None,
    }
}

fn finished(ended: Result<(), Failure>, outputs: Vec<StepOutput>) -> TaskState {
    let output = Outputs::from(outputs.clone()).last_file().cloned();
    let failure = ended.as_ref().err().map(|failure| failure.cause.into());
    let progress = match ended {
        Ok(()) => progress(State::Done, "", String::new()),
        Err(failure) => progress(State::Failed, &failure.step, failure.detail),
    };
    TaskState {
        progress: Some(progress),
        output,
        result: Some(TaskResult { outputs, failure }),
    }
}

/// How a task ended before the agent's last start. The journal keeps no outputs and no causes.
fn recalled(outcome: TaskOutcome) -> Result<(), Failure> {
    match outcome {
        TaskOutcome::Done => Ok(()),
        TaskOutcome::Failed { step, error } => Err(Failure {
            cause: Cause::Other,
            step,
            detail: error,
        }),
        TaskOutcome::Started => Err(Failure {
            cause: Cause::OutcomeLost,
            step: "task".to_owned(),
            detail: OUTCOME_LOST.to_owned(),
        }),
    }
}

/// One task, from its start to its result.
struct TaskRun {
    executor: Executor,
    task: Task,
    assigned: Assigned,
    outputs: Vec<StepOutput>,
}

impl TaskRun {
    async fn run(mut self) {
        let known = self
            .executor
            .journal
            .read(|entries| entries.task(&self.task.id))
            .await;
        let ended = match known {
            Some(outcome) => recalled(outcome),
            None => self.run_for_the_first_time().await,
        };
        self.remove_transient_files().await;
        self.executor.probes.refresh().await;
        let state = finished(ended, self.outputs);
        self.executor.report.update(|report| {
            report.tasks.insert(self.task.id, state);
        });
    }

    async fn run_for_the_first_time(&mut self) -> Result<(), Failure> {
        let stop_gate = self.executor.stop_gate.clone();
        let _hold = match self.task.effective_interruption() {
            Interruption::FinishTask => Some(stop_gate.hold().await),
            _ => None,
        };
        // A task without a once-step is safe to repeat, so it is not journalled.
        if !self.task.is_journalled() {
            return self.run_steps().await;
        }

        if let Err(error) = self.record(TaskOutcome::Started).await {
            let detail = error.to_string();
            return Err(Failure {
                cause: Cause::Other,
                step: "journal".to_owned(),
                detail,
            });
        }
        let ended = self.run_steps().await;
        let outcome = match ended.clone() {
            Ok(()) => TaskOutcome::Done,
            Err(failure) => TaskOutcome::Failed {
                step: failure.step,
                error: failure.detail,
            },
        };
        if let Err(error) = self.record(outcome).await {
            tracing::warn!("{error}");
        }
        ended
    }

    async fn record(&self, outcome: TaskOutcome) -> Result<(), FileError> {
        self.executor
            .journal
            .record(|entries| entries.set_task(&self.task.id, outcome))
            .await
    }

    async fn run_steps(&mut self) -> Result<(), Failure> {
        for step in &self.task.steps {
            match self.run_unless_interrupted(step).await {
                Ok(Performed::Output(kind)) => {
                    self.outputs.push(StepOutput {
                        step: step.name.clone(),
                        kind: Some(kind),
                    });
                }
                Ok(Performed::Done | Performed::Skipped | Performed::WantsReboot) => {}
                Err(error) => {
                    let secrets = self.executor.secrets(&self.task.steps);
                    let detail = error.describe(&Vec::from_iter(&secrets));
                    return Err(Failure {
                        cause: error.cause(),
                        step: step.name.clone(),
                        detail,
                    });
                }
            }
        }
        Ok(())
    }

    /// Applies the task's rule for interruptions to one step.
    async fn run_unless_interrupted(&self, step: &Step) -> Result<Performed, StepError> {
        let rule = self.task.effective_interruption();
        let is_command = matches!(step.action, Some(Action::Command(_)));
        let _hold = if is_command && rule == Interruption::FinishStep {
            Some(self.executor.stop_gate.hold().await)
        } else {
            None
        };

        let is_withdrawn = |assigned: &BTreeSet<String>| !assigned.contains(&self.task.id);
        if rule != Interruption::FinishTask && is_withdrawn(&self.assigned.borrow()) {
            return Err(StepError::Withdrawn);
        }
        let only_waits = matches!(
            step.action,
            Some(Action::Wait(_) | Action::Fetch(_) | Action::Upload(_))
        );
        if !only_waits && rule != Interruption::Abort {
            return self.run_step(step).await;
        }
        let mut assigned = self.assigned.clone();
        let withdrawn = async {
            let _ = assigned.wait_for(is_withdrawn).await;
        };
        tokio::select! {
            performed = self.run_step(step) => performed,
            () = withdrawn => Err(StepError::Withdrawn),
        }
    }

    async fn run_step(&self, step: &Step) -> Result<Performed, StepError> {
        let executor = &self.executor;
        if executor.has_nothing_to_do(step)? {
            return Ok(Performed::Done);
        }
        let mut observer = TaskStep {
            executor,
            task: &self.task,
            step,
        };
        observer.publish(progress(State::Running, &step.name, String::new()));
        let log = executor
            .transcript
            .step_log(&step.name, executor.secrets(&self.task.steps));
        steps::perform(&executor.host, &executor.route, step, &mut observer, &log).await
    }

    async fn remove_transient_files(&self) {
        for step in &self.task.steps {
            if let Some(Action::File(file)) = &step.action
                && file.transient
                && let Err(error) = self.executor.host.remove_file(&file.path).await
            {
                tracing::warn!("{error}");
            }
        }
    }
}

/// Reports the progress of one step. The journal keeps nothing of the files that a task writes.
struct TaskStep<'a> {
    executor: &'a Executor,
    task: &'a Task,
    step: &'a Step,
}

impl TaskStep<'_> {
    fn publish(&self, progress: Progress) {
        self.executor.report.update(|report| {
            report
                .tasks
                .insert(self.task.id.clone(), unfinished(progress));
        });
    }
}

impl StepObserver for TaskStep<'_> {
    async fn before_change(&mut self, _: Option<&str>) -> Result<(), FileError> {
        Ok(())
    }

    async fn has_created(&self, _: &str) -> bool {
        false
    }

    fn report_progress(&mut self, state: State, detail: &str) {
        let secrets = self.executor.secrets(&self.task.steps);
        let detail = Text::marking(detail, &Vec::from_iter(&secrets)).masked();
        self.publish(progress(state, &self.step.name, detail));
    }
}

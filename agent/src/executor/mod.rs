//! Follows the latest assignment: one plan, its probes, and any tasks, all at the same time.

mod drift;
mod plan;
mod reboot;
mod stop;
mod task;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use muster_proto::Secret;
use muster_proto::v1::progress::State;
use muster_proto::v1::{Assignment, Plan, Progress, Step};
use tokio::sync::watch;

use crate::host::{FileError, Host};
use crate::journal::Journal;
use crate::link::Route;
use crate::probes::Probes;
use crate::report::SharedReport;
use crate::steps;
use crate::transcript::Transcript;
pub use stop::StopGate;

/// What plans and tasks work with.
#[derive(Clone)]
struct Executor {
    host: Host,
    report: SharedReport,
    journal: Journal,
    probes: Probes,
    route: Route,
    stop_gate: StopGate,
    transcript: Transcript,
}

impl Executor {
    /// What must be masked in the output of a plan, or of a task with these steps.
    fn secrets(&self, task: &[Step]) -> Vec<Secret> {
        self.transcript
            .secrets()
            .into_iter()
            .chain(steps::secrets(task).into_iter().cloned())
            .collect()
    }

    fn has_nothing_to_do(&self, step: &Step) -> Result<bool, FileError> {
        let has_program = !step.unless_program.is_empty()
            && self.host.find_program(&step.unless_program).is_some();
        Ok(has_program
            || (!step.unless_exists.is_empty() && self.host.exists(&step.unless_exists)?))
    }
}

/// Work goes on while the link is down; only a new assignment changes it.
pub async fn run(
    host: Host,
    report: SharedReport,
    journal: Journal,
    route: Route,
    stop_gate: StopGate,
    transcript: Transcript,
    mut assignments: watch::Receiver<Option<Assignment>>,
) {
    let executor = Executor {
        probes: Probes::new(host.clone(), report.clone()),
        host,
        report,
        journal,
        route,
        stop_gate,
        transcript,
    };
    let (plans, planned) = watch::channel(None::<Arc<Plan>>);
    let mut tasks = task::Tasks::new(executor.clone());
    let follow = async {
        loop {
            let assignment = assignments.borrow_and_update().clone().unwrap_or_default();
            executor.transcript.hide(
                assignment
                    .plan
                    .iter()
                    .flat_map(|plan| steps::secrets(&plan.steps)),
                assignment
                    .tasks
                    .iter()
                    .flat_map(|task| steps::secrets(&task.steps)),
            );
            executor.probes.assign(&assignment.probes);
            tasks.assign(assignment.tasks);
            if plans.borrow().as_deref() != assignment.plan.as_ref() {
                plans.send_replace(assignment.plan.map(Arc::new));
            }
            tokio::select! {
                changed = assignments.changed() => if changed.is_err() { return },
                () = tasks.one_ended() => {}
            }
        }
    };
    tokio::select! {
        () = follow => {}
        () = executor.follow_plans(planned) => {}
    }
}

fn progress(state: State, step: &str, detail: String) -> Progress {
    Progress {
        state: state.into(),
        step: step.to_owned(),
        detail,
        ..Progress::default()
    }
}

//! Follows the latest assignment: one plan, its probes, and any tasks, all at the same time.

mod plan;
mod reboot;
mod task;
#[cfg(test)]
mod tests;

use muster_proto::v1::progress::State;
use muster_proto::v1::{Assignment, Progress};
use tokio::sync::watch;

use crate::board::Board;
use crate::host::Host;
use crate::journal::Journal;
use crate::probes::Probes;

/// What plans and tasks work with.
#[derive(Clone)]
struct Executor {
    host: Host,
    board: Board,
    journal: Journal,
    probes: Probes,
}

/// Work goes on while the link is down; only a new assignment changes it.
pub async fn run(
    host: Host,
    board: Board,
    journal: Journal,
    mut assignments: watch::Receiver<Option<Assignment>>,
) {
    let executor =
        Executor { probes: Probes::new(host.clone(), board.clone()), host, board, journal };
    let (plans, planned) = watch::channel(None);
    let mut tasks = task::Tasks::new(executor.clone());
    let follow = async {
        loop {
            let assignment = assignments.borrow_and_update().clone().unwrap_or_default();
            executor.probes.assign(&assignment.probes);
            tasks.assign(assignment.tasks);
            plans.send_if_modified(|plan| std::mem::replace(plan, assignment.plan) != *plan);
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
    Progress { state: state.into(), step: step.to_owned(), detail, ..Progress::default() }
}

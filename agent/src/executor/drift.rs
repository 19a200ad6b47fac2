//! Notices when the files of a plan that is done are changed on the machine. It only reports:
//! putting them back is for the next plan.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use muster_proto::v1::step::Action;
use muster_proto::v1::{FileStep, FolderStep, Plan, Rule, Text};

use super::Executor;
use crate::host::{FileError, Host};

const CHECK_INTERVAL: Duration = Duration::from_secs(20);
/// The list travels in every report.
const MOST_PATHS: usize = 50;

impl Executor {
    /// Call this when the plan has just been done. It never returns.
    pub(super) async fn watch_for_drift(&self, plan: &Plan) {
        // A file that differs already was changed by the plan's own hooks, which is no drift.
        let changed_by_plan = self.differences(plan).await;
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let differences = self.differences(plan).await;
            let drifted = differences
                .difference(&changed_by_plan)
                .take(MOST_PATHS)
                .cloned()
                .collect();
            self.report.update(|report| {
                if let Some(state) = &mut report.plan {
                    state.drifted = drifted;
                }
            });
        }
    }

    /// The paths that going through the plan again would change.
    async fn differences(&self, plan: &Plan) -> BTreeSet<String> {
        let mut paths = BTreeSet::new();
        for step in plan.steps.iter().filter(|step| step.rule() == Rule::Ensure) {
            if self.has_nothing_to_do(step).unwrap_or(false) {
                continue;
            }
            match &step.action {
                Some(Action::File(file)) => {
                    let is_in_place = is_in_place(&self.host, file).await.unwrap_or(false);
                    if !is_in_place {
                        paths.insert(file.path.clone());
                    }
                }
                Some(Action::Folder(folder)) if folder.exclusive => {
                    paths.extend(strays(&self.host, folder));
                }
                _ => {}
            }
        }
        paths
    }
}

async fn is_in_place(host: &Host, file: &FileStep) -> Result<bool, FileError> {
    if let Some(reference) = &file.reference {
        return host.holds_referenced(file, reference).await;
    }
    let text = file.content.as_ref().map(Text::expose).unwrap_or_default();
    if file.section {
        // The file's other lines are not muster's.
        return Ok(host.read(&file.path)?.unwrap_or_default().contains(&text));
    }
    let content = if file.binary.is_empty() {
        text.as_bytes()
    } else {
        &file.binary
    };
    host.holds(&file.path, content, file.mode, host.owner(&file.owner)?)
}

/// The paths in an exclusive folder that its step does not list.
fn strays(host: &Host, folder: &FolderStep) -> Vec<String> {
    let top = Path::new(&folder.path);
    let files = BTreeSet::from_iter(folder.files.iter().map(Path::new));
    let mut subfolders = BTreeSet::from([Path::new("")]);
    subfolders.extend(files.iter().flat_map(|file| file.ancestors().skip(1)));
    let mut strays = Vec::new();
    for subfolder in &subfolders {
        for name in host.list(top.join(subfolder)) {
            let inside = subfolder.join(name);
            if !files.contains(inside.as_path()) && !subfolders.contains(inside.as_path()) {
                strays.push(top.join(inside).display().to_string());
            }
        }
    }
    strays
}

//! What the agent is doing, for its log, `systemctl status` and `muster-agent status`.

use anyhow::Context;
use muster_proto::text::printable;
use muster_proto::v1::{Progress, Report, progress::State};
use sd_notify::NotifyState;
use serde::Serialize;
use tokio::sync::watch;

use crate::host::Host;
use crate::report::SharedReport;
use crate::{journal, state_file};

const STATUS_FILE: &str = "/run/muster-agent/status";
const JSON_FILE: &str = "/run/muster-agent/status.json";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone, PartialEq)]
pub enum LinkState {
    /// Not connected. The text gives the cause and its remedy.
    Down(String),
    /// Connected as the node of this name.
    Up(String),
}

/// The JSON form. Its fields and states are promised to scripts.
#[derive(PartialEq, Serialize)]
struct Status {
    state: Activity,
    /// The node's name, while the agent is connected.
    node: Option<String>,
    /// The step that runs, waits or has failed.
    step: Option<String>,
    /// The text form, which is one line.
    message: String,
    version: &'static str,
}

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Activity {
    Disconnected,
    NoPlan,
    Running,
    Waiting,
    Failed,
    Applied,
}

pub async fn publish(host: Host, report: SharedReport, mut link: watch::Receiver<LinkState>) {
    let mut reports = report.watch();
    let mut last: Option<Status> = None;
    loop {
        let status = describe(&link.borrow_and_update(), &reports.borrow_and_update());
        if last.as_ref() != Some(&status) {
            let line = &status.message;
            if last.is_none_or(|last| last.message != *line) {
                tracing::info!("{line}");
            }
            // The log has the line already; these copies are conveniences.
            let _ = sd_notify::notify(&[NotifyState::Status(line)]);
            let json = serde_json::to_vec_pretty(&status).unwrap_or_default();
            for (path, content) in [(JSON_FILE, json), (STATUS_FILE, line.clone().into_bytes())] {
                if let Ok(file) = host.stage(path, content, 0o600).await {
                    let _ = file.commit().await;
                }
            }
            last = Some(status);
        }
        tokio::select! {
            Ok(()) = link.changed() => {}
            Ok(()) = reports.changed() => {}
            else => return,
        }
    }
}

fn describe(link: &LinkState, report: &Report) -> Status {
    let version = env!("CARGO_PKG_VERSION");
    let name = match link {
        LinkState::Up(name) => name,
        LinkState::Down(cause) => {
            return Status {
                state: Activity::Disconnected,
                node: None,
                step: None,
                message: printable(cause),
                version,
            };
        }
    };
    let plan = report.plan.iter().filter_map(|plan| plan.progress.as_ref());
    let tasks = report
        .tasks
        .values()
        .filter_map(|task| task.progress.as_ref());
    let unfinished = tasks
        .chain(plan)
        .find(|progress| progress.state() != State::Done);
    let (state, words) = match unfinished {
        Some(progress @ Progress { step, detail, .. }) => match progress.state() {
            State::Failed => (Activity::Failed, format!("{step} failed: {detail}")),
            State::Waiting => (Activity::Waiting, format!("waiting: {detail}")),
            State::Running | State::Done => (Activity::Running, format!("running {step}")),
        },
        None if report.plan.is_some() => (Activity::Applied, "the plan is applied".to_owned()),
        None => (
            Activity::NoPlan,
            "no plan yet; see `muster status`".to_owned(),
        ),
    };
    Status {
        state,
        node: Some(printable(name)),
        step: unfinished.map(|progress| printable(&progress.step)),
        message: printable(&format!("connected as {name}; {words}")),
        version,
    }
}

pub fn read(host: &Host, format: Format) -> anyhow::Result<String> {
    if !state_file::is_locked(host).context("run this as root")? {
        journal::check(host).context("the agent cannot start")?;
        anyhow::bail!("the agent is not running; start the muster-agent service");
    }
    let line = host
        .read(STATUS_FILE)?
        .context("the agent is starting; ask again")?;
    match format {
        Format::Text => Ok(line),
        Format::Json => host
            .read(JSON_FILE)?
            .context("the running agent is of a release with no JSON status; restart it"),
    }
}

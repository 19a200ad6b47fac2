//! Carries out one step's action. Whether and when it runs is the executor's business.

use std::time::Duration;

use muster_proto::Secret;
use muster_proto::v1::probe_value::Outcome;
use muster_proto::v1::{CommandStep, FileStep, HttpRequest, Step, Text, WaitStep, step::Action};

use crate::host::{FileError, Host, ProcessError};
use crate::probes::{check, http};
use crate::section::with_section;

const COMMAND_RETRY_PAUSE: Duration = Duration::from_secs(2);
const VALIDATION_LIMIT: Duration = Duration::from_secs(60);
/// A wait looks often at first, since most end at once, and then settles to the longer pause.
const FIRST_WAIT_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_WAIT_PAUSE: Duration = Duration::from_secs(1);
/// How much of a failed command's output goes into a report.
const TAIL_LINES: usize = 12;
const TAIL_LINE_CHARS: usize = 400;

pub enum Performed {
    Done,
    /// Left out under `--root`.
    Skipped,
    Output(Secret),
    /// Done, and the machine must reboot before anything else is.
    WantsReboot,
}

#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Process(#[from] ProcessError),
    #[error("the new content was refused and the old file kept: {0}")]
    Invalid(ProcessError),
    #[error(transparent)]
    Http(#[from] http::HttpError),
    #[error("{url} answered {status}: {body}")]
    HttpStatus { url: String, status: u16, body: String },
    #[error("{0} does not exist")]
    Missing(String),
    #[error("gave up after {seconds} s: {reason}")]
    WaitedOut { seconds: u32, reason: String },
    #[error("the coordinator no longer wants it")]
    Withdrawn,
    #[error("this agent is too old for it; put a newer muster-agent in the image")]
    Unknown,
}

impl StepError {
    /// The message and the last lines of output, with the given secrets masked.
    pub fn describe(&self, secrets: &[&Secret]) -> String {
        let mask = |text: &str| Text::marking(text, secrets).masked();
        let output = match self {
            Self::Process(error) | Self::Invalid(error) => error.output(),
            _ => None,
        };
        // Masked before it is cut, so that no half of a secret gets through.
        let streams = output
            .into_iter()
            .flat_map(|output| [&output.stdout, &output.stderr])
            .map(|stream| mask(stream));
        let said = streams.collect::<Vec<_>>().join("\n");
        let lines: Vec<_> = said.lines().filter(|line| !line.trim().is_empty()).collect();
        let tail = lines[lines.len().saturating_sub(TAIL_LINES)..].iter();
        let tail = tail.map(|line| line.chars().take(TAIL_LINE_CHARS).collect::<String>());
        std::iter::once(mask(&self.to_string())).chain(tail).collect::<Vec<_>>().join("\n")
    }
}

/// How a step tells the executor what is about to happen.
pub trait Watcher {
    /// Called before a file is written, with its path if it is new; an error stops the writing.
    async fn changing(&mut self, created: Option<&str>) -> Result<(), FileError>;
    async fn has_created(&self, path: &str) -> bool;
    fn waiting(&mut self, reason: String);
}

pub async fn perform(
    host: &Host,
    step: &Step,
    watcher: &mut impl Watcher,
) -> Result<Performed, StepError> {
    match step.action.as_ref().ok_or(StepError::Unknown)? {
        Action::Keep(_) => {}
        Action::File(file) => write(host, file, watcher).await?,
        Action::Move(rename) => host.rename(&rename.from, &rename.to).await?,
        Action::Folder(folder) => {
            host.lay_folder(
                &folder.path,
                &folder.files,
                host.owner(&folder.owner)?,
                folder.exclusive,
            )
            .await?
        }
        Action::Remove(remove) if watcher.has_created(&remove.path).await => {
            host.remove_file(&remove.path).await?
        }
        Action::Remove(_) => {}
        Action::Read(read) => {
            let content =
                host.read(&read.path)?.ok_or_else(|| StepError::Missing(read.path.clone()))?;
            return Ok(Performed::Output(Secret::new(content)));
        }
        Action::Command(_) | Action::Service(_) | Action::Wait(_) | Action::Http(_)
            if host.is_sandboxed() =>
        {
            return Ok(Performed::Skipped);
        }
        Action::Command(command) => return run(host, command).await,
        Action::Service(service) => host.control_service(&service.name, service.verb()).await?,
        Action::Wait(wait) => wait_for(host, wait, watcher).await?,
        Action::Http(request) => call(host, request).await?,
    }
    Ok(Performed::Done)
}

async fn run(host: &Host, command: &CommandStep) -> Result<Performed, StepError> {
    let asks_for_reboot = |code: i32| code.try_into() == Ok(command.reboot_exit_code);
    let mut retries = command.retries;
    loop {
        match host.run(&command.argv, Duration::from_secs(command.timeout_seconds.into())).await {
            Ok(_) => return Ok(Performed::Done),
            Err(ProcessError::Failed { status, .. })
                if status.code().is_some_and(asks_for_reboot) =>
            {
                return Ok(Performed::WantsReboot);
            }
            Err(error) if retries == 0 => return Err(error.into()),
            Err(_) => retries -= 1,
        }
        tokio::time::sleep(COMMAND_RETRY_PAUSE).await;
    }
}

async fn write(host: &Host, file: &FileStep, watcher: &mut impl Watcher) -> Result<(), StepError> {
    let text = file.content.as_ref().map(Text::expose).unwrap_or_default();
    let text = if file.section {
        with_section(&host.read(&file.path)?.unwrap_or_default(), &text)
    } else {
        text
    };
    let content = if file.binary.is_empty() { text.into_bytes() } else { file.binary.clone() };
    let owner = host.owner(&file.owner)?;
    if host.holds(&file.path, &content, file.mode, owner)? {
        return Ok(());
    }
    let staged = host.stage(&file.path, content, file.mode).await?;
    owner.map(|owner| staged.give_to(owner)).transpose()?;
    if !file.validate.is_empty() {
        let argv = [&file.validate[..], &[staged.path().to_string_lossy().into_owned()]].concat();
        match host.run(&argv, VALIDATION_LIMIT).await {
            // A validator only reads, so under --root it runs where it happens to be installed.
            Err(ProcessError::Missing(_)) if host.is_sandboxed() => {}
            validated => drop(validated.map_err(StepError::Invalid)?),
        }
    }
    watcher.changing((!host.exists(&file.path)?).then_some(&file.path)).await?;
    Ok(staged.commit().await?)
}

async fn wait_for(
    host: &Host,
    wait: &WaitStep,
    watcher: &mut impl Watcher,
) -> Result<(), StepError> {
    let started = tokio::time::Instant::now();
    let mut pause = FIRST_WAIT_PAUSE;
    loop {
        let value = check::ask(host, wait.check.as_ref()).await;
        if value.outcome() == Outcome::Found {
            return Ok(());
        }
        let reason = if value.text.is_empty() {
            wait.reason.clone()
        } else {
            format!("{} ({})", wait.reason, value.text)
        };
        if wait.timeout_seconds > 0 && started.elapsed().as_secs() >= wait.timeout_seconds.into() {
            return Err(StepError::WaitedOut { seconds: wait.timeout_seconds, reason });
        }
        watcher.waiting(reason);
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(LONGEST_WAIT_PAUSE);
    }
}

async fn call(host: &Host, request: &HttpRequest) -> Result<(), StepError> {
    match http::send(host, request).await? {
        http::Answer { status: 200..300, .. } => Ok(()),
        http::Answer { status, body } => Err(StepError::HttpStatus {
            url: request.url.clone(),
            status,
            body: body.chars().take(TAIL_LINE_CHARS).collect(),
        }),
    }
}

/// Every secret that these steps put on the machine, and that a command could therefore print.
pub fn secrets(steps: &[Step]) -> Vec<&Secret> {
    let files = steps.iter().filter_map(|step| match &step.action {
        Some(Action::File(file)) => file.content.as_ref(),
        _ => None,
    });
    files.flat_map(Text::secrets).collect()
}

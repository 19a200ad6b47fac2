//! Carries out one step's action. Whether and when it runs is the executor's business.

mod error;
mod fetch;
mod upload;
mod wait;

use std::time::{Duration, Instant};

use muster_proto::Secret;
use muster_proto::v1::progress::State;
use muster_proto::v1::{
    CommandOutput, CommandStep, ContentReference, FetchStep, FileStep, HttpRequest, Rule, Step,
    Text, step::Action, step_output,
};

pub use error::StepError;
pub use fetch::{FetchedAhead, SMALL_FILE_BYTES};

use crate::host::{FileError, Host, Output, ProcessError, Unlisted};
use crate::link::Route;
use crate::probes::http;
use crate::section::{with_section, with_section_at_end};
use crate::transcript::StepLog;

const COMMAND_RETRY_PAUSE: Duration = Duration::from_secs(2);
const VALIDATION_LIMIT: Duration = Duration::from_secs(60);
/// A kept output travels in every report until its task leaves the assignment.
const KEPT_OUTPUT_BYTES: usize = 64 << 10;

pub enum Performed {
    Done,
    /// Left out under `--root`.
    Skipped,
    /// Done, with something for the task's result.
    Output(step_output::Kind),
    /// Done, and the machine must reboot before anything else is.
    WantsReboot,
}

/// How a step tells the executor what is about to happen.
pub trait StepObserver {
    /// Called before a file is written, with its path if it is new; an error stops the writing.
    async fn before_change(&mut self, created: Option<&str>) -> Result<(), FileError>;
    async fn has_created(&self, path: &str) -> bool;
    /// Says how far the step has come, or what it waits for. `detail` may hold secrets.
    fn report_progress(&mut self, state: State, detail: &str);
    /// The contents that the next steps will probably have to fetch.
    async fn upcoming_references(&self) -> Vec<ContentReference> {
        Vec::new()
    }
    /// Where those are kept until their steps run.
    fn fetched_ahead(&mut self) -> Option<&mut FetchedAhead> {
        None
    }
}

/// Runs the step, and writes what it prints and how it ends to `log`. A step that finds nothing to
/// do leaves no line.
pub async fn perform(
    host: &Host,
    route: &Route,
    step: &Step,
    observer: &mut impl StepObserver,
    log: &StepLog,
) -> Result<Performed, StepError> {
    let started = Instant::now();
    let performed = act(host, route, step, observer, log).await;
    let seconds = started.elapsed().as_secs_f64();
    let is_notable = seconds >= 1.0
        || matches!(step.action, Some(Action::Command(_)))
        || (matches!(step.action, Some(Action::Service(_))) && step.rule() != Rule::Ensure);
    match &performed {
        Ok(Performed::Done | Performed::Output(step_output::Kind::Command(_))) if is_notable => {
            log.write(&format!("done in {seconds:.1} s"))
        }
        Ok(Performed::WantsReboot) => log.write("done, and asks for a reboot"),
        // Its output has been passed on already.
        Err(StepError::Process(error)) if matches!(step.action, Some(Action::Command(_))) => {
            log.write(&format!("failed: {error}"))
        }
        Ok(_) | Err(StepError::Busy(_)) => {}
        Err(error) => log.write(&format!("failed: {}", error.describe(&log.secrets()))),
    }
    performed
}

async fn act(
    host: &Host,
    route: &Route,
    step: &Step,
    observer: &mut impl StepObserver,
    log: &StepLog,
) -> Result<Performed, StepError> {
    match step.action.as_ref().ok_or(StepError::Unknown)? {
        Action::Keep(_) => {}
        Action::File(file) => match &file.reference {
            Some(reference) => {
                fetch::write_referenced(host, route, file, reference, observer, log).await?
            }
            None => write(host, file, observer, log).await?,
        },
        Action::Move(rename) => host.rename(&rename.from, &rename.to).await?,
        Action::Folder(folder) => {
            let owner = host.owner(&folder.owner)?;
            let unlisted = if folder.exclusive {
                Unlisted::Delete
            } else {
                Unlisted::Keep
            };
            host.make_folders(&folder.path, &folder.files, owner, unlisted)
                .await?;
        }
        Action::Remove(remove) if observer.has_created(&remove.path).await => {
            host.remove_file(&remove.path).await?
        }
        Action::Remove(_) => {}
        Action::Read(read) => {
            let content = host
                .read(&read.path)?
                .ok_or_else(|| StepError::Missing(read.path.clone()))?;
            return Ok(Performed::Output(step_output::Kind::File(Secret::new(
                content,
            ))));
        }
        Action::Fetch(file) if host.is_sandboxed() && fetch::leaves_machine(file) => {
            return Ok(Performed::Skipped);
        }
        Action::Fetch(file) => fetch::fetch(host, route, file, observer).await?,
        Action::Upload(files) => upload::upload(host, route, files, observer).await?,
        // The archive is missing because its transfer was skipped.
        Action::Unpack(unpack) if host.is_sandboxed() && !host.exists(&unpack.archive)? => {
            return Ok(Performed::Skipped);
        }
        Action::Unpack(unpack) => {
            let files = host.unpack(unpack.clone()).await?;
            observer.before_change(None).await?;
            for file in files {
                file.commit().await?;
            }
        }
        Action::Command(_) | Action::Service(_) | Action::Wait(_) | Action::Http(_)
            if host.is_sandboxed() =>
        {
            return Ok(Performed::Skipped);
        }
        Action::Command(command) => return run(host, step, command, log).await,
        Action::Service(service) => host.control_service(&service.name, service.verb()).await?,
        Action::Wait(wait) => wait::wait_for(host, wait, observer).await?,
        Action::Http(request) => call(host, request).await?,
    }
    Ok(Performed::Done)
}

async fn run(
    host: &Host,
    step: &Step,
    command: &CommandStep,
    log: &StepLog,
) -> Result<Performed, StepError> {
    let asks_for_reboot = |code: i32| code.try_into() == Ok(command.reboot_exit_code);
    let limit = Duration::from_secs(command.timeout_seconds.into());
    let print = |line: &str| log.write(line);
    let mut retries = command.retries;
    loop {
        match host
            .run_streaming(&command.argv, &command.environment, limit, &print)
            .await
        {
            Ok(output) if step.keeps_output => {
                let kept = kept_output(&output, &log.secrets());
                return Ok(Performed::Output(step_output::Kind::Command(kept)));
            }
            Ok(_) => return Ok(Performed::Done),
            Err(ProcessError::Failed { status, .. })
                if status.code().is_some_and(asks_for_reboot) =>
            {
                return Ok(Performed::WantsReboot);
            }
            Err(ref error) if let Some(line) = busy_line(command, error) => {
                return Err(StepError::Busy(format!(
                    "it goes on when another program has finished ({line})"
                )));
            }
            Err(error) if retries == 0 => return Err(error.into()),
            Err(error) => {
                log.write(&format!("{error}; trying again"));
                retries -= 1;
            }
        }
        tokio::time::sleep(COMMAND_RETRY_PAUSE).await;
    }
}

/// The output is masked before it is cut, so that no half of a secret gets through.
fn kept_output(output: &Output, secrets: &[&Secret]) -> CommandOutput {
    let masked = Text::marking(&output.stdout, secrets).masked();
    let start = masked.ceil_char_boundary(masked.len().saturating_sub(KEPT_OUTPUT_BYTES));
    CommandOutput {
        stdout: masked[start..].to_owned(),
        truncated: output.truncated || start > 0,
    }
}

async fn write(
    host: &Host,
    file: &FileStep,
    observer: &mut impl StepObserver,
    log: &StepLog,
) -> Result<(), StepError> {
    let content = content_of(host, file)?;
    let owner = host.owner(&file.owner)?;
    if host.holds(&file.path, &content, file.mode, owner)? {
        return Ok(());
    }
    replace_file(host, file, content, observer, log).await
}

async fn replace_file(
    host: &Host,
    file: &FileStep,
    content: Vec<u8>,
    observer: &mut impl StepObserver,
    log: &StepLog,
) -> Result<(), StepError> {
    let owner = host.owner(&file.owner)?;
    let staged = host.stage(&file.path, content, file.mode).await?;
    if let Some(owner) = owner {
        staged.give_to(owner)?;
    }
    if !file.validate.is_empty() {
        let mut argv = file.validate.clone();
        argv.push(staged.path().to_string_lossy().into_owned());
        match host.run(&argv, VALIDATION_LIMIT).await {
            Ok(_) => {}
            // A validator only reads, so under --root it runs where it happens to be installed.
            Err(ProcessError::Missing(_)) if host.is_sandboxed() => {}
            Err(error) => return Err(StepError::Invalid(error)),
        }
    }
    host.make_way_for_file(&file.path).await?;
    let created = if host.exists(&file.path)? {
        None
    } else {
        Some(file.path.as_str())
    };
    observer.before_change(created).await?;
    staged.commit().await?;
    if !file.transient {
        log.write("written");
    }
    Ok(())
}

/// The whole file as the step wants it, which for a section includes other people's lines.
pub fn content_of(host: &Host, file: &FileStep) -> Result<Vec<u8>, FileError> {
    if !file.binary.is_empty() {
        return Ok(file.binary.clone());
    }
    let text = file.content.as_ref().map(Text::expose).unwrap_or_default();
    if !file.section {
        return Ok(text.into_bytes());
    }
    let current = host.read_bytes(&file.path)?.unwrap_or_default();
    if file.section_at_end {
        Ok(with_section_at_end(&current, &text))
    } else {
        Ok(with_section(&current, &text))
    }
}

fn busy_line<'a>(command: &CommandStep, error: &'a ProcessError) -> Option<&'a str> {
    let output = error.output()?;
    let mut lines = output.stderr.lines().chain(output.stdout.lines());
    lines
        .find(|line| command.busy_when.iter().any(|words| line.contains(words)))
        .map(str::trim)
}

async fn call(host: &Host, request: &HttpRequest) -> Result<(), StepError> {
    match http::send(host, request).await? {
        http::Answer {
            status: 200..300, ..
        } => Ok(()),
        http::Answer { status, body } => Err(StepError::HttpStatus {
            url: request.url.clone(),
            status,
            body,
        }),
    }
}

/// Every secret that these steps put on the machine, and that a command could therefore print.
pub fn secrets(steps: &[Step]) -> Vec<&Secret> {
    let texts = steps.iter().flat_map(|step| match &step.action {
        Some(Action::File(file)) => Vec::from_iter(&file.content),
        Some(
            Action::Command(CommandStep { environment, .. })
            | Action::Fetch(FetchStep { environment, .. }),
        ) => environment.values().collect(),
        _ => Vec::new(),
    });
    texts
        .flat_map(|text| text.secrets().chain(&text.derived))
        .collect()
}

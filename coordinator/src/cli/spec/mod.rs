//! `muster spec`: the applied spec and the earlier ones, which need no file on this machine.

mod yaml;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use console::Term;
use muster_core::model::{Inputs, SecretValue};
use muster_proto::text::{excerpt, printable, printable_line};
use muster_proto::v1::{ApplyRequest, GetSpecRequest, ListSpecsRequest, SpecEntry, StoredSpec};
use muster_proto::{Digest, Secret};
use serde_json::Value;

use super::apply::{self, Consent};
use super::args::Global;
use super::progress::Progress;
use super::screen::{Screen, plain, timestamp};
use super::{Usage, push};
use crate::client::{Client, ClientError};
use crate::text_file;

/// A longer list of keys is cut. The JSON has them all.
const KEYS_CHARS: usize = 160;

#[derive(clap::Subcommand)]
pub enum SpecCommand {
    /// Print the applied spec, or an earlier one; it has no secret's value
    Show {
        /// The spec's number [default: the applied one]
        #[arg(value_name = "N")]
        number: Option<u64>,
    },
    /// List the specs that the coordinator keeps, with who applied them and what they changed
    History,
    /// Apply an earlier spec again, with its own files and the present values of its secrets
    Rollback(RollbackArgs),
}

#[derive(clap::Args)]
pub struct RollbackArgs {
    /// The spec's number, as `history` shows it
    #[arg(value_name = "N")]
    number: u64,
    /// Only show what it would change, restart, drain and reboot
    #[arg(long, conflicts_with = "yes")]
    plan: bool,
    /// Drain, restart and reboot running nodes where the spec takes that, without asking
    #[arg(long)]
    yes: bool,
    /// Refuse unless the applied spec still has this number
    #[arg(long, value_name = "N")]
    generation: Option<u64>,
    /// A file with a secret's value, which is needed if the applied spec lacks that secret
    #[arg(long = "secret", value_name = "NAME=FILE", value_parser = secret_file)]
    secret_files: Vec<(String, PathBuf)>,
    /// A folder with the spec's release files, if the coordinator no longer has them
    #[arg(long, value_name = "DIR")]
    release_files: Option<PathBuf>,
    /// How long to wait for the coordinator
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

fn secret_file(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, file) = text.split_once('=').ok_or("write NAME=FILE")?;
    Ok((name.to_owned(), file.into()))
}

pub async fn spec(global: &Global, command: SpecCommand) -> anyhow::Result<()> {
    match command {
        SpecCommand::Show { number } => show(global, number).await,
        SpecCommand::History => history(global).await,
        SpecCommand::Rollback(args) => rollback(global, args).await,
    }
}

async fn get(client: &Client, generation: Option<u64>) -> Result<StoredSpec, ClientError> {
    let mut coordinator = client.connect_with_notice().await?;
    let answer = coordinator.get_spec(GetSpecRequest { generation }).await;
    Ok(answer
        .map_err(|status| ClientError::of_new_call(status, "spec"))?
        .into_inner())
}

fn parse(stored: &StoredSpec) -> anyhow::Result<Value> {
    serde_json::from_str(&stored.spec).context("the coordinator's answer is not JSON")
}

async fn show(global: &Global, number: Option<u64>) -> anyhow::Result<()> {
    let stored = get(&global.viewer()?, number).await?;
    let spec = parse(&stored)?;
    if stored.masked {
        tell!(
            "warning: a secret's value is written in this spec, and is masked; mend that before \
             you apply this text"
        );
    }
    let mut text = format!("# Spec {}\n{}", stored.generation, yaml::of(&spec));
    // A file gets the exact text, so that it can be applied.
    if std::io::stdout().is_terminal() {
        text = Vec::from_iter(text.lines().map(printable_line)).join("\n");
    }
    global.answer(&spec, &text)
}

async fn history(global: &Global) -> anyhow::Result<()> {
    let mut coordinator = global.viewer()?.connect_with_notice().await?;
    let answer = coordinator.list_specs(ListSpecsRequest {}).await;
    let list = answer
        .map_err(|status| ClientError::of_new_call(status, "spec"))?
        .into_inner();
    let row = |entry: &SpecEntry| {
        let mark = if entry.current { " (current)" } else { "" };
        let (time, operator) = match entry.applied_ms {
            0 => ("-".to_owned(), "-"),
            at_ms => (timestamp(at_ms), entry.applied_by.as_str()),
        };
        vec![
            plain(format!("{}{mark}", entry.generation)),
            plain(time),
            plain(operator),
            plain(changes(entry)),
        ]
    };
    let mut screen = Screen::of(&Term::stdout());
    screen.table(
        &["SPEC", "APPLIED", "BY", "CHANGES"],
        list.specs.iter().map(row),
    );
    global.answer(&list, &screen.finish())
}

fn changes(entry: &SpecEntry) -> String {
    let listed = |keys: &[String]| excerpt(&keys.join(", "), KEYS_CHARS);
    let mut parts = Vec::from_iter(entry.rollback_to.map(|it| format!("back to spec {it}")));
    if !entry.changed_keys.is_empty() {
        parts.push(listed(&entry.changed_keys));
    }
    if !entry.set_keys.is_empty() {
        parts.push(format!("with --set {}", listed(&entry.set_keys)));
    }
    if parts.is_empty() {
        return "-".to_owned();
    }
    parts.join("; ")
}

/// The errors leave the file's name out, in case the value was given in its place.
fn read_secrets(files: &[(String, PathBuf)]) -> Result<Inputs, Usage> {
    let mut inputs = Inputs::default();
    for (name, file) in files {
        let text = text_file::read(file)
            .map_err(|error| Usage(format!("cannot read the file of --secret {name}: {error}")))?;
        let value = text.trim_end_matches(['\r', '\n']);
        if value.is_empty() {
            return Err(Usage(format!("the file of --secret {name} is empty")));
        }
        inputs
            .secrets
            .insert(name.clone(), SecretValue(Secret::new(value)));
    }
    Ok(inputs)
}

async fn rollback(global: &Global, args: RollbackArgs) -> anyhow::Result<()> {
    let secrets = read_secrets(&args.secret_files)?;
    let client = global.client()?;
    let mut progress = Progress::new();
    let stored = apply::retry_until(args.timeout, &mut progress, async || {
        get(&client, Some(args.number)).await
    })
    .await?;
    progress.clear();
    let spec = parse(&stored)?;
    if spec["secrets"].is_object() {
        tell!(
            "Secrets are not rolled back: each keeps its present value, unless --secret gives one."
        );
    }
    let request = ApplyRequest {
        rollback_to: Some(args.number),
        inputs: Some(Secret::new(serde_json::to_string(&secrets)?)),
        ..ApplyRequest::default()
    };
    if args.plan {
        return apply::print_plan(global, &client, request).await;
    }

    let release_files = release_files(&stored, args.release_files.as_deref())?;
    let consent = Consent {
        yes: args.yes,
        generation: args.generation,
    };
    let request = apply::with_consent(&client, request, consent, args.timeout).await?;
    let applied = apply::send(&client, &request.agreed, args.timeout, &mut progress).await?;
    if let Some(folder) = &args.release_files {
        push::push(
            &client,
            folder,
            &release_files,
            push::AFTER_APPLY,
            args.timeout,
            &mut progress,
        )
        .await?;
    }
    progress.clear();
    let name = printable(spec["name"].as_str().unwrap_or_default());
    global.answer(&applied, &apply::outcome(&applied, &name))
}

/// The spec's release files. Fails if nodes would wait for one that nobody can push.
fn release_files(
    stored: &StoredSpec,
    folder: Option<&Path>,
) -> anyhow::Result<BTreeMap<String, Digest>> {
    let is_at_hand = |name: &&String| {
        let is_plain_name = Path::new(name).file_name() == Some(name.as_ref());
        is_plain_name && folder.is_some_and(|folder| folder.join(name).is_file())
    };
    let missing = stored.missing_release_files.iter();
    let lacking = Vec::from_iter(missing.filter(|name| !is_at_hand(name)).cloned());
    if !lacking.is_empty() {
        return Err(Usage(format!(
            "spec {} needs release files that the coordinator no longer has ({}); name a folder \
             that has them with --release-files",
            stored.generation,
            printable(&lacking.join(", "))
        ))
        .into());
    }
    let mut files = BTreeMap::new();
    for (name, sha256) in &stored.release_files {
        files.insert(name.clone(), sha256.parse()?);
    }
    Ok(files)
}

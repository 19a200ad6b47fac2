//! The command line: picks the command, and turns its outcome into an exit code.

/// Like `eprintln!`, but without a panic when standard error is full or closed.
macro_rules! tell {
    ($($argument:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), $($argument)*);
    }};
}

mod agent;
mod apply;
mod args;
mod backups;
mod bundle;
mod certs;
mod connection;
mod demo;
mod exec;
mod fabric;
mod history;
mod inputs;
mod kubeconfig;
mod leaks;
mod offline;
mod operating;
mod operators;
mod own_user_data;
mod progress;
mod push;
mod remote;
mod restoring;
mod rotate;
mod screen;
mod serve;
mod snapshots;
mod spec;
mod status;
mod ui;
mod wait;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches};
use muster_core::spec::{Problems, Spec};
use muster_proto::log;

use crate::client::ClientError;
use args::{Cli, ClusterCommand, Command, Global, NodeCommand, Output};

/// A mistake in how the command was called, as opposed to something that went wrong.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

pub fn main() -> ExitCode {
    let matches = ignoring_empty_variables(Cli::command()).get_matches();
    let mut cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    // The operator's own way in, set in the environment, must not change the coordinator's user-data.
    if matches!(&cli.command, Command::UserData(args) if args.serve)
        && matches.value_source("coordinator") == Some(ValueSource::EnvVariable)
    {
        cli.global.coordinator.clear();
    }
    let outcome = execute(cli);
    let code = outcome.map_or_else(|error| fail(&error), |()| ExitCode::SUCCESS);
    log::flush();
    code
}

/// Makes an empty environment variable count as unset. The database's is the exception, since a
/// coordinator that had lost its URL would start a store of its own beside the active one.
fn ignoring_empty_variables(command: clap::Command) -> clap::Command {
    let command = command.mut_args(|argument| {
        let value = argument.get_env().and_then(std::env::var_os);
        let is_empty = value.is_some_and(|value| value.is_empty());
        if is_empty && argument.get_id() != "database" {
            argument.env(None)
        } else {
            argument
        }
    });
    command.mut_subcommands(ignoring_empty_variables)
}

/// Prints the error, and returns its exit code.
fn fail(error: &anyhow::Error) -> ExitCode {
    // The reader of a pipe has seen enough.
    if error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
    {
        return ExitCode::FAILURE;
    }
    match error.downcast_ref::<Problems>() {
        Some(problems) => tell!("{problems}"),
        // A log that has stalled must not keep a failed coordinator from exiting.
        None if log::has_started() => log::write_line(&format!("error: {error:#}")),
        None => tell!("error: {error:#}"),
    }
    let misuse = error.is::<Usage>()
        || error.is::<Problems>()
        || matches!(error.downcast_ref(), Some(ClientError::Invalid(_)));
    ExitCode::from(if misuse { 2 } else { 1 })
}

fn execute(Cli { global, command }: Cli) -> anyhow::Result<()> {
    match command {
        Command::Init { distro } => offline::init(&global, distro),
        Command::Check(source) => offline::check(&global, &source),
        Command::Digest(source) => offline::digest(&global, &source),
        Command::Identity => offline::identity(&global),
        Command::Schema => print_json(&Spec::json_schema()),
        Command::Token { pool, scope } => offline::token(&global, pool, scope),
        Command::UserData(args) => offline::user_data(&global, args),
        Command::Serve(args) => block_on(serve::serve(&global, args)),
        Command::Plan(args) => block_on(apply::plan(&global, args)),
        Command::Apply(args) => block_on(apply::apply(&global, args)),
        Command::Spec(command) => block_on(spec::spec(&global, command)),
        Command::Status(args) => block_on(status::status(&global, args)),
        Command::Explain { node } => block_on(status::explain(&global, node)),
        Command::Logs { node, following } => {
            block_on(history::logs(&global, node.to_string(), following))
        }
        Command::Events { node, following } => block_on(history::events(
            &global,
            node.map(|node| node.to_string()).unwrap_or_default(),
            following,
        )),
        Command::Exec(args) => block_on(exec::exec(&global, args)),
        Command::Bundle { file } => block_on(bundle::bundle(&global, &file)),
        Command::Ui { port } => block_on(ui::ui(&global, port)),
        Command::Operator(command) => block_on(operators::operator(&global, command)),
        Command::Wait(args) => block_on(wait::wait(&global, args)),
        Command::Kubeconfig(args) => block_on(kubeconfig::kubeconfig(&global, args)),
        Command::Certs { command } => block_on(certs::certs(&global, command)),
        Command::Node(NodeCommand::Membership(command)) => block_on(remote::node(&global, command)),
        Command::Node(NodeCommand::Operating(command)) => {
            block_on(operating::operate(&global, command))
        }
        Command::Agent(command) => block_on(agent::agent(&global, command)),
        Command::Rotate(command) => block_on(rotate::rotate(&global, command)),
        Command::Fabric(command) => block_on(fabric::fabric(&global, command)),
        Command::Rollout(command) => block_on(operating::rollout(&global, command)),
        Command::Cluster(ClusterCommand::Restore(args)) => {
            block_on(restoring::restore(&global, args))
        }
        Command::Cluster(ClusterCommand::Recover(args)) => {
            block_on(restoring::recover(&global, args))
        }
        Command::Cluster(ClusterCommand::Refound { yes }) => {
            if !yes {
                confirm(
                    "this gives up the cluster and every object in it, and founds an empty one",
                    "Give up the cluster and every object in it?",
                )?;
            }
            block_on(remote::refound(&global))
        }
        Command::Snapshot(command) => block_on(snapshots::snapshot(&global, command)),
        Command::Backup { file } => block_on(backups::backup(&global, &file)),
        Command::Restore(args) => block_on(backups::restore(&global, args)),
        Command::Demo { dir, keep } => block_on(demo::demo(dir, keep)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "muster", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
        Command::Man { dir } => std::fs::create_dir_all(&dir)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &dir))
            .with_context(|| format!("cannot write to {}", dir.display())),
    }
}

fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(command);
    // A name lookup cannot be cancelled, and must not outlast a time-out.
    runtime.shutdown_background();
    outcome
}

/// Asks the operator, who has not given `--yes`. Without a terminal this fails.
fn confirm(what: &str, question: &str) -> anyhow::Result<()> {
    if !std::io::stdin().is_terminal() {
        return Err(Usage(format!("{what}; add --yes if you mean that")).into());
    }
    write!(std::io::stderr(), "{question} Type yes: ")?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    anyhow::ensure!(answer.trim() == "yes", "nothing was changed");
    Ok(())
}

/// Unlike `print!`, this does not panic when the pipe is closed.
fn print(text: &str) -> anyhow::Result<()> {
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
}

impl Global {
    /// Prints a result in the form that was asked for.
    fn answer(&self, json: &impl serde::Serialize, text: &str) -> anyhow::Result<()> {
        match self.output {
            Output::Json => print_json(json),
            Output::Text | Output::Wide => print(&format!("{}\n", text.trim_end())),
        }
    }
}

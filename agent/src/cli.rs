//! The command line.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::config::Overrides;
use crate::host::Host;
use crate::{facts, run, status};

/// Enrols this machine with a muster coordinator and applies its plan.
#[derive(Parser)]
#[command(name = "muster-agent", version)]
struct Cli {
    /// Read facts from and write files under DIR, and skip whatever would touch the live system
    #[arg(long, global = true, value_name = "DIR")]
    root: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run until stopped; the flags override /etc/muster/agent.yaml
    Run(Overrides),
    /// Print what the agent would report about this machine, as JSON
    Facts,
    /// Say what the running agent is doing, or why it cannot enrol
    Status,
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    match execute(cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute(cli: Cli) -> anyhow::Result<()> {
    let host = Host::new(cli.root)?;
    let text = match cli.command {
        Command::Run(overrides) => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let outcome = runtime.block_on(run::run(host, overrides));
            // A sysfs read can hang in a driver, and must not keep the process from ending.
            runtime.shutdown_timeout(std::time::Duration::from_secs(2));
            return outcome;
        }
        Command::Facts => serde_json::to_string_pretty(&facts::gather(&host))?,
        Command::Status => status::read(&host)?,
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

//! The command line.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use muster_proto::log;

use crate::config::Overrides;
use crate::host::{Host, Init};
use crate::{baking, facts, run, status};

/// Enrols this machine with a muster coordinator and applies its plan.
#[derive(Parser)]
#[command(name = "muster-agent", version)]
struct Cli {
    /// Read facts from and write files under DIR, and skip whatever would touch the live system
    #[arg(long, global = true, value_name = "DIR")]
    root: Option<PathBuf>,
    /// How `run` writes its log
    #[arg(
        long,
        global = true,
        env = "MUSTER_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    log_format: LogFormat,
    #[command(subcommand)]
    command: Command,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    // An empty MUSTER_LOG_FORMAT counts as unset.
    #[value(alias = "")]
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Run until stopped; the flags override /etc/muster/agent.yaml
    Run(Overrides),
    /// Print what the agent would report about this machine, as JSON
    Facts,
    /// Say what the running agent is doing, or why it cannot enrol
    Status {
        /// How to print it
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: status::Format,
    },
    /// Copy this program into place and enable its service, for an image; starts nothing
    Install {
        /// The image's init system [default: the one that runs, or else is installed]
        #[arg(long)]
        init: Option<Init>,
    },
    /// Stop the agent, and delete its identity, token and state, before a snapshot
    Clean,
    /// Print a shell's completions
    Completions {
        /// The shell that they are for
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a folder
    Man {
        /// The folder, which is made if it is missing
        dir: PathBuf,
    },
}

pub fn main() -> ExitCode {
    // `muster agent upgrade` looks for this in the program's file, so the linker must keep it.
    std::hint::black_box(concat!(
        "@(#)muster-agent ",
        env!("CARGO_PKG_VERSION"),
        "\0"
    ));
    let cli = Cli::parse();
    let format = match cli.log_format {
        LogFormat::Text => log::Format::Text,
        LogFormat::Json => log::Format::Json,
    };
    if let Err(cause) = log::start(format) {
        // If this cannot be written either, the exit code still tells.
        let _ = writeln!(std::io::stderr(), "error: cannot start the log: {cause}");
        return ExitCode::FAILURE;
    }
    let code = match execute(cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::write_line(&format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    };
    log::flush();
    code
}

fn execute(cli: Cli) -> anyhow::Result<()> {
    let host = Host::new(cli.root)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let text = match cli.command {
        Command::Run(overrides) => {
            let outcome = runtime.block_on(run::run(host, overrides));
            // A sysfs read can hang in a driver, and must not keep the process from ending.
            runtime.shutdown_timeout(std::time::Duration::from_secs(2));
            return outcome;
        }
        Command::Facts => serde_json::to_string_pretty(&facts::gather(&host))?,
        Command::Status { output } => status::read(&host, output)?,
        Command::Install { init } => runtime.block_on(baking::install(&host, init))?,
        Command::Clean => runtime.block_on(baking::clean(&host))?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "muster-agent", &mut script);
            String::from_utf8(script)?
        }
        Command::Man { dir } => {
            return std::fs::create_dir_all(&dir)
                .and_then(|()| clap_mangen::generate_to(Cli::command(), &dir))
                .with_context(|| format!("cannot write to {}", dir.display()));
        }
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

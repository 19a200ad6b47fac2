//! `muster exec`: sends the request once, and shows what comes back. It never asks again.

mod groups;
mod outputs;

use std::io::Write;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use muster_proto::v1::{ExecRequest, ExecResponse};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, MissedTickBehavior};
use tonic::Streaming;

use super::args::{ExecArgs, Global, Output};
use super::screen::counted;
use super::{Usage, print, print_json};
use crate::client::ClientError;
use groups::Groups;
use outputs::{NodeOutput, Outputs, Printout};

/// Output waits for one or two of these, so that other nodes can print the same.
const GROUPING_PERIOD: Duration = Duration::from_secs(1);
/// How long the output so far may take to be printed after Ctrl-C.
const LAST_OUTPUT_LIMIT: Duration = Duration::from_secs(3);

/// The form of the output. It follows from the arguments, and not from how many nodes a pool has.
enum Form {
    /// One node was named, and its two streams are passed on as they come.
    Bare,
    Grouped(Groups),
    Json,
}

pub async fn exec(global: &Global, args: ExecArgs) -> anyhow::Result<()> {
    if args.nodes.is_empty() && args.pool.is_none() && !args.all {
        let hint = "say where to run it: name the nodes, or give --pool or --all";
        return Err(Usage(hint.into()).into());
    }
    let mut form = match global.output {
        Output::Json => Form::Json,
        Output::Text | Output::Wide if args.nodes.len() == 1 => Form::Bare,
        Output::Text | Output::Wide => Form::Grouped(Groups::new(global.output)),
    };
    let request = ExecRequest {
        nodes: args.nodes.iter().map(ToString::to_string).collect(),
        pool: args.pool.map(|pool| pool.to_string()).unwrap_or_default(),
        all: args.all,
        argv: args.command,
        timeout_ms: args.timeout.as_millis().try_into().unwrap_or(u64::MAX),
        concurrency: args.concurrency,
    };
    let mut coordinator = global.client()?.connect_with_notice().await?;
    let responses = coordinator.exec(request).await;
    let responses = responses.map_err(|status| ClientError::of_new_call(status, "exec"))?;

    let mut outputs = Outputs::default();
    let followed = follow(responses.into_inner(), &mut outputs, &mut form).await;
    match &mut form {
        Form::Bare => {}
        Form::Grouped(groups) => write(&groups.take_rest(&mut outputs))?,
        Form::Json => print_json(&outputs.to_json())?,
    }
    let verdict = match form {
        Form::Bare => conclude_for_one(&outputs),
        Form::Grouped(groups) => {
            tell!("{}", groups.results(&outputs));
            conclude(&outputs)
        }
        Form::Json => conclude(&outputs),
    };
    followed.and(verdict)
}

/// Drops the stream at the end, which has the commands that still run killed.
async fn follow(
    mut responses: Streaming<ExecResponse>,
    outputs: &mut Outputs,
    form: &mut Form,
) -> anyhow::Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    exit_soon_after_interrupt()?;
    let mut ticks = tokio::time::interval_at(Instant::now() + GROUPING_PERIOD, GROUPING_PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            response = responses.message() => {
                let response = response.map_err(|status| {
                    anyhow!("{}; the command is not run again", ClientError::from(status))
                })?;
                let Some(response) = response else {
                    return Ok(());
                };
                outputs.add(response);
                if matches!(form, Form::Bare) {
                    for output in outputs.nodes.values_mut() {
                        write(&output.take_unshown())?;
                    }
                }
            }
            _ = ticks.tick() => {
                if let Form::Grouped(groups) = form {
                    write(&groups.take_due(outputs))?;
                }
            }
            _ = interrupt.recv() => {
                return Err(anyhow!("interrupted; the command is killed on the nodes where it still runs"));
            }
        }
    }
}

/// Ctrl-C must end the call, and with it the command, even while a write to a full pipe blocks.
fn exit_soon_after_interrupt() -> std::io::Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::spawn(async move {
        if interrupt.recv().await.is_some() {
            tokio::time::sleep(LAST_OUTPUT_LIMIT).await;
            std::process::exit(1);
        }
    });
    Ok(())
}

fn write(printout: &Printout) -> anyhow::Result<()> {
    print(&printout.stdout)?;
    std::io::stdout().flush()?;
    // A closed standard error is no reason to kill the command.
    let _ = std::io::stderr().write_all(printout.stderr.as_bytes());
    Ok(())
}

fn conclude_for_one(outputs: &Outputs) -> anyhow::Result<()> {
    for (name, output) in &outputs.nodes {
        ensure!(output.is_success(), "{name}: {}", output.summary());
        if output.dropped_bytes() > 0 {
            tell!("warning: {name}: {}", output.summary());
        }
    }
    conclude(outputs)
}

fn conclude(outputs: &Outputs) -> anyhow::Result<()> {
    let all = outputs.nodes.len();
    ensure!(all > 0, ClientError::stream_ended());
    let successes = outputs.nodes.values().map(NodeOutput::is_success);
    let failed = successes.filter(|is_success| !is_success).count();
    ensure!(
        failed == 0,
        "the command did not succeed on {failed} of {}",
        counted(all, "node")
    );
    Ok(())
}

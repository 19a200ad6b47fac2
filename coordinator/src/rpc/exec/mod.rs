//! `muster exec`: runs a command on a few nodes at a time, for as long as the operator's call lasts.
//!
//! The planner is not asked, so a command runs whatever its node is doing.

mod audit;
mod request;

use std::sync::Arc;

use muster_core::planner::Planner;
use muster_proto::NodeName;
use muster_proto::exec::MAX_OUTPUT_BYTES;
use muster_proto::text::{excerpt, printable};
use muster_proto::v1::{ExecCommand, ExecRequest, ExecResponse, ExecResult};
use tokio::task::JoinSet;
use tonic::Status;

use super::access::Access;
use super::masking::Masker;
use super::views::{self, Sender, Stream};
use crate::control::{Control, Execution};
use audit::Audit;
use request::{Request, TURNED_OFF, Target};

/// The nodes share this much of each stream, since the command line keeps it all to compare it.
const SHARED_OUTPUT_BYTES: usize = 64 << 20;
const DETAIL_CHARS: usize = 400;

pub async fn exec(
    control: &Control,
    access: Access,
    request: ExecRequest,
) -> Result<Stream<ExecResponse>, Status> {
    let request = Request::check(request)?;
    let selection = request.selection.clone();
    let targets = control
        .read(move |state| selection.targets(state))
        .await??;
    let masker = Masker::of(control).await?;
    let audit = Audit::begin(control, access.author(), &masker, &request, &targets).await;
    let command = ExecCommand {
        argv: request.argv,
        timeout_ms: request.timeout_ms,
        output_bytes: MAX_OUTPUT_BYTES.min(SHARED_OUTPUT_BYTES / targets.len()) as u32,
    };
    let control = control.clone();
    Ok(views::stream(access, move |responses| {
        let run = Arc::new(Run {
            control,
            masker,
            command,
            responses,
        });
        run.on_all(targets, request.concurrency, audit)
    }))
}

struct Run {
    control: Control,
    masker: Masker,
    command: ExecCommand,
    responses: Sender<ExecResponse>,
}

impl Run {
    /// This is dropped when the operator hangs up or is revoked, which withdraws every command.
    async fn on_all(
        self: Arc<Self>,
        targets: Vec<Target>,
        concurrency: usize,
        mut audit: Audit,
    ) -> Result<(), Status> {
        self.respond(ExecResponse {
            nodes: targets.iter().map(|it| it.name.to_string()).collect(),
            ..ExecResponse::default()
        })
        .await;
        let mut waiting = targets.into_iter();
        let mut running = JoinSet::new();
        loop {
            for target in waiting.by_ref().take(concurrency - running.len()) {
                let run = self.clone();
                running.spawn(async move {
                    let result = run.on_node(&target).await;
                    (target.name, result)
                });
            }
            let Some(ended) = running.join_next().await else {
                return Ok(());
            };
            let (name, mut result) = ended.map_err(|lost| Status::internal(lost.to_string()))?;
            result.detail = excerpt(&printable(&self.masker.mask(&result.detail)), DETAIL_CHARS);
            audit.record(&name, &result);
            self.respond(ExecResponse {
                node: name.to_string(),
                result: Some(result),
                ..ExecResponse::default()
            })
            .await;
        }
    }

    async fn on_node(&self, target: &Target) -> ExecResult {
        match self.start(target).await {
            Ok(execution) => self.follow(&target.name, execution).await,
            Err(why) => ExecResult::not_run(why),
        }
    }

    async fn start(&self, target: &Target) -> Result<Execution, &'static str> {
        let channel = target.channel.clone()?;
        // The spec may have changed while this node waited for its turn.
        let is_allowed = self
            .control
            .read(|state| state.planner().is_some_and(Planner::allows_exec));
        match is_allowed.await {
            Ok(true) => channel.start(self.command.clone()).await,
            Ok(false) => Err(TURNED_OFF),
            Err(_) => Err("the coordinator is stopping"),
        }
    }

    async fn follow(&self, name: &NodeName, mut execution: Execution) -> ExecResult {
        loop {
            let progress = execution.next().await;
            if !progress.stdout.is_empty() || !progress.stderr.is_empty() {
                self.respond(ExecResponse {
                    node: name.to_string(),
                    stdout: self.masker.mask(&progress.stdout),
                    stderr: self.masker.mask(&progress.stderr),
                    ..ExecResponse::default()
                })
                .await;
            }
            if let Some(result) = progress.result {
                return result;
            }
        }
    }

    async fn respond(&self, response: ExecResponse) {
        // If the operator has hung up, the whole run is about to be dropped.
        let _ = self.responses.send(Ok(response)).await;
    }
}

//! Runs one of several coordinators that share a database. It stands by until it gets the lease, is
//! active for a term, and stands by again.
//!
//! Each term starts from the store alone, as a restart does.

mod election;
mod mirror;
mod runtime;
mod snapshot_mirror;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use muster_core::planner::TICK;
use sd_notify::NotifyState;
use tokio::sync::watch;

use crate::control::{Control, Heartbeat, STUCK_AFTER};
use crate::lease::{Fence, Inactive};
use crate::server::Server;
use crate::store::postgres::{Postgres, Term};
use crate::store::{Backend, StoreError};
use crate::{metrics, rpc};
use election::{Election, LeaseLoss, keep_lease};
use runtime::run_isolated;

/// How long a coordinator that is exiting tries to free its lease.
const RESIGNATION_LIMIT: Duration = Duration::from_secs(2);

/// What the coordinator does after a term.
enum AfterTerm {
    StandBy { reason: String },
    Exit(anyhow::Result<()>),
}

pub async fn run(
    server: Server,
    database: Postgres,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let server = Arc::new(server);
    let database = Arc::new(database);
    let mut stop = std::pin::pin!(stop);
    let hostname = nix::unistd::gethostname().context("cannot read the hostname")?;
    let name = format!("{}, port {}", hostname.display(), server.address()?.port());
    let inactive = watch::Sender::new(Inactive::Starting);
    let mut election = Election::new(database.clone(), name, inactive.clone());
    loop {
        let standing_by = stand_by(server.clone(), database.clone(), inactive.subscribe());
        let (term, fence) = tokio::select! {
            won = election.win() => won?,
            ended = run_isolated(standing_by) => return ended,
            () = &mut stop => return Ok(()),
        };
        let next = tokio::select! {
            next = run_term(&server, &term, &fence) => next,
            () = &mut stop => AfterTerm::Exit(Ok(())),
        };
        fence.close();
        match next {
            AfterTerm::StandBy { reason } => election.note_lost_term(reason),
            AfterTerm::Exit(result) => {
                let _ = tokio::time::timeout(RESIGNATION_LIMIT, term.resign()).await;
                return result;
            }
        }
    }
}

/// Serves as the active coordinator for as long as the lease can be renewed.
async fn run_term(server: &Arc<Server>, term: &Term, fence: &Fence) -> AfterTerm {
    let heartbeat = Heartbeat::new(STUCK_AFTER);
    let serving = serve(
        server.clone(),
        term.clone(),
        fence.clone(),
        heartbeat.clone(),
    );
    tokio::select! {
        loss = keep_lease(fence, &heartbeat, || term.renew()) => match loss {
            LeaseLoss::NotRenewed(reason) => AfterTerm::StandBy { reason },
            // Only the end of the process stops a thread that is stuck.
            LeaseLoss::LoopStuck => AfterTerm::Exit(Err(anyhow!(
                "the control loop is stuck, so this coordinator has given up its lease; start it again"
            ))),
        },
        ended = run_isolated(serving) => match ended {
            Err(error) if error.downcast_ref().is_some_and(StoreError::may_pass) => {
                AfterTerm::StandBy { reason: error.to_string() }
            }
            ended => AfterTerm::Exit(ended),
        },
    }
}

async fn serve(
    server: Arc<Server>,
    term: Term,
    fence: Fence,
    heartbeat: Heartbeat,
) -> anyhow::Result<()> {
    let (trust, stored) = term.load().await?;
    let state = server.load_state(trust, stored)?;
    tracing::info!("active, in term {}", term.number);
    let _ = sd_notify::notify(&[NotifyState::Status("active")]);
    let (control, control_loop) = Control::new(state, Backend::Shared(term), heartbeat);
    server.serve(control, control_loop, Some(fence)).await
}

/// Tells callers that this coordinator is not active, and keeps its release files and snapshots up to date.
async fn stand_by(
    server: Arc<Server>,
    database: Arc<Postgres>,
    inactive: watch::Receiver<Inactive>,
) -> anyhow::Result<()> {
    let listeners = server.listeners()?;
    let metrics = async {
        match listeners.metrics {
            Some(listener) => metrics::stand_by(listener, inactive.clone()).await,
            None => std::future::pending().await,
        }
    };
    let watchdog = async {
        loop {
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
            tokio::time::sleep(TICK).await;
        }
    };
    tokio::select! {
        ended = rpc::stand_by(listeners.rpc, server.keyring.clone(), inactive.clone()) => ended,
        ended = metrics => Ok(ended?),
        () = mirror::keep_in_sync(&database, &server.artifacts, inactive.clone()) => Ok(()),
        () = snapshot_mirror::keep_in_sync(&database, &server.archive, inactive.clone()) => Ok(()),
        () = watchdog => Ok(()),
    }
}

//! Starts the agent's parts and runs them until a signal arrives.

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::board::Board;
use crate::config::Overrides;
use crate::host::Host;
use crate::identity::NodeKey;
use crate::journal::Journal;
use crate::link::Link;
use crate::{executor, facts, state_file, status};

pub async fn run(host: Host, overrides: Overrides) -> anyhow::Result<()> {
    let _lock = state_file::lock(&host)?;
    let key = NodeKey::load(&host).await?;
    let board = Board::new(facts::gather(&host));
    let journal = Journal::open(&host, &board, key.id())?;
    let (assignments, assigned) = watch::channel(None);
    let (link_state, link_watcher) = watch::channel(status::LinkState::Down("starting".into()));
    let link = Link {
        host: host.clone(),
        overrides,
        key,
        board: board.clone(),
        assignments,
        state: link_state,
    };

    let mut terminate = signal(SignalKind::terminate()).context("cannot handle SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot handle SIGINT")?;
    tokio::select! {
        () = link.run() => {}
        () = executor::run(host.clone(), board.clone(), journal, assigned) => {}
        () = facts::keep_fresh(host.clone(), board.clone()) => {}
        () = status::publish(host, board, link_watcher) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(())
}

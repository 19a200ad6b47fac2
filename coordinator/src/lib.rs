//! The coordinator and the operator's command line.
//!
//! The server's modules are layers, and each imports only those below it:
//!
//! 1. `serve` puts a coordinator together, and `standby` runs one of several that share a database.
//! 2. `server` holds the ports and folders, and answers on them while the coordinator is active.
//! 3. `rpc` and `metrics` check who is calling, and hand events to `control`.
//! 4. `archive` keeps the snapshots, and tells `control` of them.
//! 5. `control` has the one loop that feeds the planner, commits its decisions, and only then
//!    publishes them.
//! 6. `store`, `history`, `artifacts`, `keyring` and `lease` keep state.
//!
//! `cli` and `web` are clients. They reach a coordinator through `client`, over gRPC.

#![warn(
    clippy::print_stdout,
    clippy::print_stderr,
    reason = "they panic on a full disk"
)]

pub mod backup;
pub mod cli;
pub mod client;
pub mod credential;
pub mod operators;
pub mod pki;
pub mod secrets;
pub mod serve;
pub mod store;

mod archive;
mod artifacts;
mod control;
mod file_chunks;
mod history;
mod keyring;
mod lease;
mod metrics;
mod private_file;
mod random;
mod rpc;
mod sealing;
mod server;
mod snapshots;
mod standby;
mod text_file;
mod user_data;
mod web;

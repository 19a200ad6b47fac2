//! The agent: it enrols a machine, runs the steps that it is given, and reports what it sees.
//!
//! It is baked into images and outlives coordinator releases, so it knows no distro and no program
//! by name. `link` hands assignments to `executor`; everything that is learnt goes into the
//! shared `report`, which `link` sends back.

#![warn(
    clippy::print_stdout,
    clippy::print_stderr,
    reason = "they panic on a full disk"
)]

pub mod cli;

pub use config::Overrides;
pub use host::{Host, Unlisted};
pub use node::Node;
pub use status::LinkState;

mod backoff;
mod baking;
mod config;
mod exec;
mod executor;
mod facts;
mod host;
mod identity;
mod journal;
mod link;
mod node;
mod probes;
mod report;
mod run;
mod section;
mod state_file;
mod status;
mod steps;
mod transcript;

//! The planner and the real distros, driven by simulated machines.

#![allow(clippy::unwrap_used, reason = "a panic is the failure")]

mod large_fabric;
mod random;
mod rendering;
mod scenarios;

use muster_sim as sim;

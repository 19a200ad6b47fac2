//! What a spec may say, and what the planner asks of machines for it. How the planner copes with
//! faults is tested in the simulator, `tests/sim`.

#![allow(clippy::unwrap_used, reason = "a panic is the failure")]

mod checks;
mod endpoint;
mod faultless;
mod frozen;
mod large;
mod pasted;
mod preparing;
mod rancher;
mod released;
mod spec;

//! A seeded simulator: the real planner and store against machines that carry out their steps in a
//! model of etcd, Kubernetes and one distro. The invariants are checked against that model, never
//! against the planner.
//!
//! [`Sim`] connects the planner to a [`World`] of [`Machine`]s, and moves both on in ticks. A
//! scenario drives it by hand, and [`history`] drives it with random faults.

#![allow(clippy::unwrap_used, reason = "a panic is the failure")]

mod agent;
mod archive;
mod balancers;
mod certificates;
mod cluster;
mod command;
mod disk;
mod distro;
mod etcd;
mod fault;
mod freshness;
pub mod hardware;
pub mod history;
mod invariants;
mod kubeadm;
mod kubernetes;
mod launcher;
mod machine;
mod operator;
mod rancher;
mod rotation;
mod sim;
mod specs;
mod work;

pub use certificates::Issuer;
pub use cluster::{World, Writes};
pub use machine::Machine;
pub use sim::{STEP, Sim, application, join_secrets};
pub use specs::{set_max_pods, spec, standard_spec, standard_spec_for, versions};

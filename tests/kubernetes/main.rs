//! Real Kubernetes, formed from user-data on the lab's machines. Run these with `make lab`.

#![allow(clippy::unwrap_used, reason = "a panic is the failure")]

mod addons;
mod agent_upgrade;
mod airgap;
mod alpine;
mod balancing;
mod certificates;
mod crusoe;
mod day_two;
mod diagnosis;
mod disasters;
mod endpoint;
mod expect;
mod faults;
mod formation;
mod gpu_faults;
mod hetzner;
mod k3s;
mod no_shell;
mod operations;
mod packages;
mod page;
mod preparation;
mod rancher_disasters;
mod recovery;
mod released;
mod resizing;
mod rke2;
mod rotation;
mod salt;
mod standby;
mod stock;

use muster_tests::lab::{COORDINATOR, Machine};

const fn machine(name: &'static str, pool: &'static str, address: &'static str) -> Machine {
    Machine {
        name,
        pool,
        address,
        init: "systemd",
    }
}

const LB: Machine = machine("lb", "lb", COORDINATOR);
const HEADS: [Machine; 3] = [
    machine("head-0", "heads", "10.77.0.20"),
    machine("head-1", "heads", "10.77.0.21"),
    machine("head-2", "heads", "10.77.0.22"),
];
const WORKERS: [Machine; 2] = [
    machine("worker-0", "workers", "10.77.0.30"),
    machine("worker-1", "workers", "10.77.0.31"),
];

fn nodes() -> Vec<Machine> {
    [&HEADS[..], &WORKERS].concat()
}

fn everything() -> Vec<Machine> {
    [vec![LB], nodes()].concat()
}

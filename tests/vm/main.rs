//! Stock Debian on real kernels becomes a cluster that runs workloads. Run this with `make vm`.
//!
//! Virtual machines are slow without KVM, so one cluster goes through every stage in turn. The
//! fabric test and the scratch array have machines of their own.

#![allow(clippy::unwrap_used, reason = "a panic is the failure")]

mod cluster;
mod emulation;
#[allow(
    dead_code,
    reason = "the other checks serve the machines in namespaces"
)]
#[path = "../kubernetes/expect.rs"]
mod expect;
mod fabric;
mod forming;
mod kernel;
mod power;
mod scratch;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use muster_tests::lab::{COORDINATOR, Machine};

use crate::cluster::Cluster;

/// For anything that involves installing or starting Kubernetes on an emulated and busy processor.
const LIMIT: Duration = Duration::from_secs(1800);

const LB: Machine = Machine {
    name: "lb",
    pool: "lb",
    address: COORDINATOR,
    init: "debian-13",
};
const HEAD: Machine = Machine {
    name: "head",
    pool: "heads",
    address: "10.77.0.20",
    init: "debian-12",
};
const WORKER: Machine = Machine {
    name: "worker",
    pool: "workers",
    address: "10.77.0.30",
    init: "debian-13",
};
const NODES: [Machine; 2] = [HEAD, WORKER];
const MACHINES: [Machine; 3] = [LB, HEAD, WORKER];

/// A stage panics if what it shows is not so.
type Stage = fn(&Cluster);

const STAGES: [(&str, Stage); 8] = [
    ("stock machines boot", forming::stock_machines_boot),
    (
        "an unprepared server says why",
        forming::an_unprepared_server_says_what_is_wrong,
    ),
    (
        "the starter spec forms a cluster",
        forming::the_starter_spec_forms_a_cluster,
    ),
    ("a Service answers", forming::a_service_answers),
    (
        "modules and disks",
        kernel::modules_are_loaded_and_root_disks_grown,
    ),
    (
        "locked memory",
        kernel::only_the_infiniband_pool_has_unlimited_locked_memory,
    ),
    (
        "a reboot",
        power::the_cluster_works_after_every_machine_reboots,
    ),
    (
        "a power cut",
        power::a_power_cut_loses_unsynced_writes_and_none_of_musters,
    ),
];

#[test]
fn stock_debian_becomes_a_cluster_that_runs_workloads() {
    let cluster = Cluster::new();
    for (name, stage) in STAGES {
        println!("=== {name}");
        let started = Instant::now();
        if let Err(failure) = catch_unwind(AssertUnwindSafe(|| stage(&cluster))) {
            cluster.pause_if_asked();
            resume_unwind(failure);
        }
        println!("=== {name}: passed in {} s", started.elapsed().as_secs());
    }
}

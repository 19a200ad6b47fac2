//! The memory that a 2 GB snapshot adds to the agent and the coordinator, beside a small one's.

use std::time::{Duration, Instant};

use muster_tests::etcd_server::{EtcdServer, PAGE_BYTES, SPEC, save, write_database};
use muster_tests::loopback::Site;
use muster_tests::programs::Background;
use muster_tests::s3::{S3, write_keys};
use muster_tests::until;

use crate::figures::{Samples, Target, alone};
use crate::interleave;

const LARGE_BYTES: usize = 2_000_000_000;
const SMALL_BYTES: usize = 2_000_000;
const LIMIT: Duration = Duration::from_secs(30 * 60);

#[derive(Default)]
struct Figures {
    agent_mib: Samples,
    coordinator_mib: Samples,
    seconds: Samples,
}

/// The snapshot goes from the agent to the coordinator's disk and on to the bucket. Then the disk's
/// copy is lost, and `snapshot get` has the coordinator bring it back. Each round has new processes.
fn run(bytes: usize, figures: &Figures) {
    let s3 = S3::on_loopback();
    let mut site = Site::offline(&format!("{SPEC}{}", s3.spec_lines(1)));
    write_keys(&site);
    site.serve(&[]);
    // With no schedule yet, no other snapshot begins while the database is written.
    site.muster(&["apply", "--set", "snapshots=null"]).ok();
    let server = EtcdServer::found(&site, "head-0");
    write_database(&server.database(), bytes / PAGE_BYTES);
    let agent_before = server.agent.memory_kib("VmRSS:");
    let coordinator_before = site.coordinator().memory_kib("VmRSS:");

    let started = Instant::now();
    let name = save(&site);
    figures.seconds.add(started.elapsed().as_secs_f64());
    site.muster(&["apply"]).ok();
    until(LIMIT, || {
        let keys = s3.keys();
        (keys.len() == 1).then_some(()).ok_or(format!("{keys:?}"))
    });
    std::fs::remove_file(site.path(format!("state/snapshots/{name}.snapshot"))).unwrap();
    site.muster(&["snapshot", "get", &name, "copy"]).ok();
    assert!(site.path("copy").metadata().unwrap().len() > bytes as u64);

    let added_mib =
        |process: &Background, before: u64| (process.peak_memory_kib() - before) as f64 / 1024.0;
    figures
        .agent_mib
        .add(added_mib(&server.agent, agent_before));
    figures
        .coordinator_mib
        .add(added_mib(site.coordinator(), coordinator_before));
}

pub fn measure() {
    let large = Figures::default();
    let small = Figures::default();
    interleave([&mut || run(LARGE_BYTES, &large), &mut || {
        run(SMALL_BYTES, &small)
    }]);
    let target = Target::Under(64.0);
    alone(
        "Memory that a 2 GB snapshot adds to the agent, beside 2 MB",
        " MiB",
        &large.agent_mib,
        Some(&small.agent_mib),
        target,
    );
    alone(
        "Memory that it adds to the coordinator",
        " MiB",
        &large.coordinator_mib,
        Some(&small.coordinator_mib),
        target,
    );
    alone(
        "Time of `snapshot save`, without etcd's part",
        " s",
        &large.seconds,
        Some(&small.seconds),
        Target::None,
    );
}

//! A fleet against the real coordinator, and against the bare server.

use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use muster_proto::dial::KEEPALIVE_INTERVAL;
use muster_tests::loopback::Site;
use muster_tests::programs::Background;

use crate::figures::{Samples, Target, alone, beside};
use crate::fleet::{FILE, Fleet, PORT, content};
use crate::usage::{cpu, cpu_at_rest};
use crate::{bare, interleave, setting};

/// One small fleet is over too soon to be compared on a noisy machine.
const SMALL_RUNS: usize = 5;

#[derive(Default)]
struct Costs {
    cpu: Samples,
    seconds: Samples,
    memory: Samples,
    change_cpu: Samples,
    change_seconds: Samples,
}

fn spec(size: usize, edition: u8) -> String {
    format!(
        "version: 1\nname: fleet\nkubernetes: {{distro: none}}\npools: {{nodes: {{count: {size}, host: {{files: {{{FILE}: {{content: {}}}}}}}}}}}\n",
        content(edition)
    )
}

impl Costs {
    fn enrol(&self, site: &Site, server: &Background, size: usize) -> Fleet {
        let mut fleet = Fleet::new(size, &site.token("nodes"));
        let (before, started) = (cpu(server), Instant::now());
        fleet.start();
        fleet.await_plan(0);
        self.seconds.add(started.elapsed().as_secs_f64());
        self.cpu.add(cpu_at_rest(server) - before);
        self.memory.add(server.peak_memory_kib() as f64 / 1024.0);
        fleet
    }

    fn change(&self, fleet: &mut Fleet, server: &Background, change: impl FnOnce()) {
        let (before, started) = (cpu(server), Instant::now());
        change();
        fleet.await_plan(1);
        self.change_seconds.add(started.elapsed().as_secs_f64());
        self.change_cpu.add(cpu_at_rest(server) - before);
    }
}

/// Listens on every address of the benchmarks' own loopback.
fn start_coordinator(site: &mut Site) -> Background {
    let (server, address) = site.start_coordinator("state", &format!("0.0.0.0:{PORT}"), &[]);
    site.address = address.replace("0.0.0.0", "127.0.0.1");
    server
}

fn coordinator(size: usize) -> (Site, Background) {
    let mut site = Site::offline(&spec(size, 0));
    let server = start_coordinator(&mut site);
    site.muster(&["apply"]).ok();
    (site, server)
}

fn last_writes(site: &Site) -> Vec<(i64, i64)> {
    let files = site
        .path("state")
        .read_dir()
        .unwrap()
        .map(|file| file.unwrap().metadata().unwrap());
    files
        .map(|file| (file.mtime(), file.mtime_nsec()))
        .collect()
}

pub fn measure() {
    let size = setting("MUSTER_FLEET", 10_000);
    let [own, baseline] = std::array::from_fn(|_| Costs::default());
    let [tenth, status, idle, writes, back, stirred] = std::array::from_fn(|_| Samples::default());
    let mut whole_fleet = || {
        let (mut site, server) = coordinator(size);
        let mut fleet = own.enrol(&site, &server, size);
        site.wait();

        let started = Instant::now();
        assert!(
            site.muster(&["status"])
                .ok()
                .contains(&format!("{size}/{size}"))
        );
        status.add(started.elapsed().as_secs_f64());

        let (before, written) = (cpu_at_rest(&server), last_writes(&site));
        std::thread::sleep(KEEPALIVE_INTERVAL);
        idle.add(100.0 * (cpu(&server) - before) / KEEPALIVE_INTERVAL.as_secs_f64());
        writes.add(
            last_writes(&site)
                .iter()
                .filter(|write| !written.contains(write))
                .count() as f64,
        );

        site.write("cluster.yaml", &spec(size, 1));
        own.change(&mut fleet, &server, || drop(site.muster(&["apply"]).ok()));

        let enrolments = |server: &Background| server.log().matches("it enrolled in pool").count();
        assert_eq!(enrolments(&server), size);
        let started = Instant::now();
        let server = fleet.await_return(|| {
            drop(server);
            start_coordinator(&mut site)
        });
        site.wait();
        back.add(started.elapsed().as_secs_f64());
        cpu_at_rest(&server);
        assert_eq!(
            enrolments(&server),
            0,
            "the store has lost nodes to `kill -9`"
        );
        stirred.add(fleet.stirred() as f64);
    };
    let mut bare_server = || {
        let site = Site::offline(&spec(size, 0));
        let mut command = site.command_at(std::env::current_exe().unwrap());
        let server = Background::start(command.arg(bare::ROLE), site.path("bare.log"));
        server.says("listening");
        let mut fleet = baseline.enrol(&site, &server, size);
        baseline.change(&mut fleet, &server, || server.signal("USR1"));
    };
    let mut small_fleet = || {
        let runs = Costs::default();
        for _ in 0..SMALL_RUNS {
            let (site, server) = coordinator(size / 10);
            runs.enrol(&site, &server, size / 10);
        }
        tenth.add(runs.cpu.mean());
    };
    interleave([&mut whole_fleet, &mut bare_server, &mut small_fleet]);

    beside(
        &format!("{size} agents enrol and apply a plan: CPU"),
        " s",
        &own.cpu,
        &baseline.cpu,
        Target::AtMost(1.5),
    );
    beside(
        "The same: peak memory",
        " MiB",
        &own.memory,
        &baseline.memory,
        Target::AtMost(1.5),
    );
    beside(
        "The same: time",
        " s",
        &own.seconds,
        &baseline.seconds,
        Target::None,
    );
    beside(
        &format!("The same CPU, against that for {}", size / 10),
        " s",
        &own.cpu,
        &tenth,
        Target::AtMost(12.0),
    );
    beside(
        "All are back after a restart, against their enrolment",
        " s",
        &back,
        &own.seconds,
        Target::Under(1.0),
    );
    alone(
        "Agents that then run a step again",
        "",
        &stirred,
        None,
        Target::AtMost(0.0),
    );
    beside(
        "A changed file reaches all: CPU",
        " s",
        &own.change_cpu,
        &baseline.change_cpu,
        Target::AtMost(2.0),
    );
    beside(
        "The same: time",
        " s",
        &own.change_seconds,
        &baseline.change_seconds,
        Target::None,
    );
    alone(
        "All idle: share of a core",
        "%",
        &idle,
        None,
        Target::Under(5.0),
    );
    alone(
        "All idle: files of the store written",
        "",
        &writes,
        None,
        Target::AtMost(0.0),
    );
    alone("`muster status`", " s", &status, None, Target::Under(0.3));
}

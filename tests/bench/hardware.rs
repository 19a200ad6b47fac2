//! What the checks of GPUs and ports cost an agent, beside an agent that has none.

use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};

use muster_tests::hardware::{active_ports, gpus};
use muster_tests::loopback::Site;
use muster_tests::programs::Background;

use crate::figures::{Samples, Target, alone};
use crate::interleave;

const SPEC: &str = "version: 1\nname: gpu\nkubernetes: {distro: none}\n\
    pools: {plain: {count: 0}, gpu: {count: 0, gpus: 8, infiniband: {ports: 8, test: {}}, health: {}, topology-labels: {}}}\n";
/// The slowest check runs once in this time.
const WATCHED: Duration = Duration::from_secs(60);
const OTHER_PCI_FUNCTIONS: u32 = 300;

/// Eight GPUs and eight adapters among many other PCI functions, and a kernel log of 500 lines.
fn build_machine(site: &Site, root: &str) {
    gpus(site, root, 8);
    active_ports(site, root, 8);
    for number in 0..OTHER_PCI_FUNCTIONS {
        for (file, value) in [
            ("vendor", "0x8086"),
            ("class", "0x060400"),
            ("current_link_width", "16"),
        ] {
            site.write(
                &format!("{root}/sys/bus/pci/devices/0001:{number:03x}:00.0/{file}"),
                value,
            );
        }
    }
    for index in 0..8 {
        let adapter = format!("{root}/sys/class/infiniband/mlx5_{index}");
        let function = format!("../../../bus/pci/devices/0001:{index:03x}:00.0");
        symlink(function, site.path(format!("{adapter}/device"))).unwrap();
        for file in ["counters/link_downed", "counters/symbol_error", "pkeys/0"] {
            site.write(&format!("{adapter}/ports/1/{file}"), "0");
        }
    }
    let log: String = (0..500)
        .map(|number| format!("6,{number},1,-;eth0: link becomes ready\n"))
        .collect();
    site.write(&format!("{root}/dev/kmsg"), &log);
}

/// By all its threads, those that have ended too.
fn seconds_on_a_core(agent: &Background) -> f64 {
    const TICKS_IN_A_SECOND: f64 = 100.0;
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", agent.id())).unwrap();
    let user_and_system = stat
        .rsplit(')')
        .next()
        .unwrap()
        .split_whitespace()
        .skip(11)
        .take(2);
    user_and_system
        .map(|ticks| ticks.parse::<f64>().unwrap())
        .sum::<f64>()
        / TICKS_IN_A_SECOND
}

fn run(pool: &str, percent: &Samples, mib: &Samples) {
    let site = Site::serving(SPEC);
    if pool == "gpu" {
        build_machine(&site, "node");
    }
    let agent = site.agent("node", pool, 1);
    site.node("node", "configured", "");
    let before = seconds_on_a_core(&agent);
    let started = Instant::now();
    std::thread::sleep(WATCHED);
    percent.add(100.0 * (seconds_on_a_core(&agent) - before) / started.elapsed().as_secs_f64());
    mib.add(agent.memory_kib("VmRSS:") as f64 / 1024.0);
}

pub fn measure() {
    let [percent, mib, plain_percent, plain_mib] = std::array::from_fn(|_| Samples::default());
    interleave([&mut || run("gpu", &percent, &mib), &mut || {
        run("plain", &plain_percent, &plain_mib)
    }]);
    let what = "Share of a core for an agent with all hardware checks, beside one without hardware";
    alone(
        what,
        "%",
        &percent,
        Some(&plain_percent),
        Target::Under(0.5),
    );
    alone(
        "Its memory",
        " MiB",
        &mib,
        Some(&plain_mib),
        Target::AtMost(8.0),
    );
}

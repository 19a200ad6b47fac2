//! Measures each of muster's targets beside its baseline. Run it with `make bench`.

#![allow(clippy::unwrap_used, reason = "a panic is the failure")]

mod bare;
mod figures;
mod files;
mod fleet;
mod formation;
mod hardware;
mod joining;
mod scale;
mod simulated;
mod snapshot;
mod sources;
mod start;
mod transfer;
mod upgrade;
mod usage;
mod workers;

use std::path::PathBuf;

const PARTS: [(&str, fn()); 11] = [
    ("start", start::measure),
    ("hardware", hardware::measure),
    ("transfer", transfer::measure),
    ("snapshot", snapshot::measure),
    ("fleet", scale::measure),
    ("files", files::measure),
    ("sources", sources::measure),
    ("workers", workers::measure),
    ("join", joining::measure),
    ("cluster", formation::measure),
    ("upgrade", upgrade::measure),
];

fn main() {
    let words = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    if words == [bare::ROLE] {
        return bare::serve();
    }
    if words == [simulated::ROLE] {
        return simulated::serve();
    }
    let names = PARTS.map(|(name, _)| name);
    assert!(
        words.iter().all(|word| names.contains(&word.as_str())),
        "the parts are {names:?}"
    );
    println!("| what | muster | baseline | ratio | target | result |\n|---|---|---|---|---|---|");
    for (_, measure) in PARTS
        .iter()
        .filter(|(name, _)| words.is_empty() || words.iter().any(|word| word == name))
    {
        measure();
    }
}

fn setting(variable: &str, usual: usize) -> usize {
    std::env::var(variable).map_or(usual, |text| text.parse().expect(variable))
}

/// What `tests/bench/tools` has installed.
fn tool(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("MUSTER_BENCH_TOOLS").expect("run this with `make bench`"))
        .join(path)
}

/// Runs each contender once a round, and another of them first each time.
fn interleave<const N: usize>(mut contenders: [&mut dyn FnMut(); N]) {
    for round in 0..setting("MUSTER_BENCH_ROUNDS", 5) {
        (0..N).for_each(|turn| contenders[(round + turn) % N]());
    }
}

/// A program that takes all that it has started with it when it is killed.
fn contained(site: &muster_tests::loopback::Site, program: PathBuf) -> std::process::Command {
    let mut command = site.command_at("setpriv");
    command
        .args([
            "--pdeathsig",
            "KILL",
            "unshare",
            "--pid",
            "--kill-child",
            "--mount-proc",
        ])
        .arg(program);
    command
}

/// Finer than `until`, for what takes milliseconds. Returns the seconds since `started`.
fn time_until(started: std::time::Instant, condition: impl Fn() -> bool) -> f64 {
    while !condition() {
        assert!(
            started.elapsed() < muster_tests::loopback::LIMIT,
            "it did not happen in time"
        );
        std::thread::sleep(started.elapsed() / 200);
    }
    started.elapsed().as_secs_f64()
}

//! Seeded random histories. `MUSTER_SIM_SEEDS=1000..2000` runs other seeds.

use std::ops::Range;
use std::sync::Mutex;

use crate::sim::history::{self, Severity};

const DEFAULT_SEEDS: Range<u64> = 0..100;
/// No further history is begun once this many have failed.
const MOST_FAILURES: usize = 5;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("MUSTER_SIM_SEEDS") else {
        return DEFAULT_SEEDS;
    };
    let (from, to) = text
        .split_once("..")
        .expect("MUSTER_SIM_SEEDS must be FROM..TO");
    from.parse().unwrap()..to.parse().unwrap()
}

#[test]
fn every_invariant_holds_under_faults_and_the_cluster_forms_once_they_stop() {
    run_histories(seeds(), Severity::Ordinary);
}

/// These histories are longer, so only the first quarter of the seeds is run.
#[test]
fn one_history_is_left_after_any_restores_and_recoveries_under_faults() {
    let Range { start, end } = seeds();
    run_histories(
        start..start + (end - start).div_ceil(4),
        Severity::Disastrous,
    );
}

/// The first half of the seeds is run.
#[test]
fn rotations_under_faults_lock_out_no_node_that_was_not_named() {
    let Range { start, end } = seeds();
    run_histories(start..start + (end - start).div_ceil(2), Severity::Rotating);
}

fn run_histories(seeds: Range<u64>, severity: Severity) {
    let seeds = Mutex::new(seeds);
    let failed = Mutex::new(Vec::new());
    let work = || {
        while failed.lock().unwrap().len() < MOST_FAILURES {
            let Some(seed) = seeds.lock().unwrap().next() else {
                break;
            };
            if let Err(account) = history::run(seed, severity) {
                eprintln!("\n{account}\n");
                failed.lock().unwrap().push(seed);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let failed = failed.into_inner().unwrap();
    assert!(
        failed.is_empty(),
        "these seeds failed: {failed:?}; run one with MUSTER_SIM_SEEDS=N..N+1"
    );
}

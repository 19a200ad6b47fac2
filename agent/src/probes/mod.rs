//! Keeps each assigned probe sampled, and its latest value in the report.

pub mod check;
mod connect;
mod cue;
pub mod http;
mod kernel_log;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use muster_proto::v1::{Probe, check::Kind, probe_value::Outcome};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::Instant;

use crate::host::Host;
use crate::report::SharedReport;
use kernel_log::KernelLog;

/// Whatever the coordinator asks for, a probe must not become a busy loop.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// A command rests this many times as long as it ran, up to a limit.
const REST_FACTOR: u32 = 19;
const LONGEST_REST: Duration = Duration::from_secs(30);

/// On a slow or busy machine, the checks would otherwise take the processor from the Kubernetes
/// that they watch. A heartbeat keeps its pace, since the coordinator judges it by its age.
fn pause_after(probe: &Probe, took: Duration) -> Duration {
    let interval = Duration::from_millis(probe.interval_ms.into()).max(MIN_INTERVAL);
    let kind = probe.check.as_ref().and_then(|check| check.kind.as_ref());
    if probe.heartbeat || !matches!(kind, Some(Kind::Command(_))) {
        return interval;
    }
    interval.max((took * REST_FACTOR).min(LONGEST_REST))
}

#[derive(Clone)]
pub struct Probes {
    host: Host,
    report: SharedReport,
    running: Arc<Mutex<BTreeMap<String, Running>>>,
    samples: Arc<AtomicU64>,
}

struct Running {
    sampler: Arc<Sampler>,
    /// The task that repeats the probe.
    task: AbortHandle,
}

struct Sampler {
    probe: Probe,
    /// Held while sampling, so that an older answer never overwrites a newer one. Only a check of
    /// the kernel's log has anything to keep in it.
    sampling: tokio::sync::Mutex<KernelLog>,
}

impl Probes {
    pub fn new(host: Host, report: SharedReport) -> Self {
        Self {
            host,
            report,
            running: Arc::default(),
            samples: Arc::default(),
        }
    }

    fn running(&self) -> MutexGuard<'_, BTreeMap<String, Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn assign(&self, wanted: &[Probe]) {
        let mut running = self.running();
        running.retain(|name, Running { sampler, task }| {
            let now = wanted.iter().find(|probe| probe.name == *name);
            // A value stays true when only the pace changes.
            if now.is_none_or(|probe| probe.check != sampler.probe.check) {
                self.report.update(|report| {
                    report.probes.remove(name);
                });
            }
            let is_unchanged = now == Some(&sampler.probe);
            if !is_unchanged {
                task.abort();
            }
            is_unchanged
        });
        for probe in wanted {
            running
                .entry(probe.name.clone())
                .or_insert_with(|| self.start(probe));
        }
    }

    fn start(&self, probe: &Probe) -> Running {
        let sampling = tokio::sync::Mutex::default();
        let sampler = Arc::new(Sampler {
            probe: probe.clone(),
            sampling,
        });
        let task = tokio::spawn(self.clone().repeat(sampler.clone())).abort_handle();
        Running { sampler, task }
    }

    /// When this returns, every value in the report was sampled after it was called. A task's
    /// result is published only then, so no report pairs it with a view from before it.
    ///
    /// Tests of connections are left out. No decision depends on them, and one to a dead machine
    /// would hold up every task's result. So are the probes that ask for that.
    pub async fn refresh(&self) {
        self.refresh_those(|probe| {
            let kind = probe.check.as_ref().and_then(|check| check.kind.as_ref());
            !probe.independent_of_tasks && !matches!(kind, Some(Kind::Connect(_)))
        })
        .await;
    }

    /// Refreshes only the probes of one file. A plan can be made from a file's content, so a value
    /// from before the file was replaced could undo the change.
    pub async fn refresh_file(&self, path: &str) {
        let reads = |kind: &Kind| matches!(kind, Kind::Read(probed) | Kind::Exists(probed) if probed == path);
        self.refresh_those(|probe| {
            probe
                .check
                .iter()
                .filter_map(|check| check.kind.as_ref())
                .any(reads)
        })
        .await;
    }

    async fn refresh_those(&self, wanted: impl Fn(&Probe) -> bool) {
        let mut sampled: Vec<Arc<Sampler>> = Vec::new();
        loop {
            let mut round = JoinSet::new();
            // Probes that were assigned during one round are caught by the next.
            for Running { sampler, .. } in self.running().values() {
                if wanted(&sampler.probe) && !sampled.iter().any(|done| Arc::ptr_eq(done, sampler))
                {
                    sampled.push(sampler.clone());
                    let probes = self.clone();
                    let sampler = sampler.clone();
                    round.spawn(async move { probes.sample(&sampler).await });
                }
            }
            if round.join_all().await.is_empty() {
                return;
            }
        }
    }

    async fn repeat(self, sampler: Arc<Sampler>) {
        loop {
            let started = Instant::now();
            self.sample(&sampler).await;
            let pause = pause_after(&sampler.probe, started.elapsed());
            if let Some(cue) = &sampler.probe.cue
                && !self.host.is_sandboxed()
            {
                let question = CuedProbe {
                    probes: &self,
                    sampler: &sampler,
                };
                cue::follow(&self.host, cue, &question).await;
            }
            tokio::time::sleep(pause).await;
        }
    }

    async fn sample(&self, sampler: &Arc<Sampler>) {
        let mut log = sampler.sampling.lock().await;
        let probe = &sampler.probe;
        let mut value = check::ask_again(&self.host, probe.check.as_ref(), &mut log).await;
        if probe.heartbeat {
            value.sample = self.samples.fetch_add(1, Ordering::Relaxed) + 1;
        }
        let running = self.running();
        if running
            .get(&probe.name)
            .is_some_and(|current| Arc::ptr_eq(&current.sampler, sampler))
        {
            self.report.update(|report| {
                report.probes.insert(probe.name.clone(), value);
            });
        }
    }
}

/// A probe whose cue says when to sample it.
struct CuedProbe<'a> {
    probes: &'a Probes,
    sampler: &'a Arc<Sampler>,
}

impl cue::Question for CuedProbe<'_> {
    async fn ask(&self) {
        self.probes.sample(self.sampler).await;
    }

    fn answer(&self) -> Option<String> {
        let reports = self.probes.report.watch();
        let report = reports.borrow();
        let value = report.probes.get(&self.sampler.probe.name)?;
        (value.outcome() == Outcome::Found).then(|| value.text.clone())
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{Check, CommandStep};

    use super::*;

    #[test]
    fn a_slow_command_is_asked_less_often_unless_it_is_a_heartbeat() {
        let check = Check {
            kind: Some(Kind::Command(CommandStep::default())),
        };
        let command = Probe {
            check: Some(check),
            interval_ms: 3000,
            ..Probe::default()
        };
        let pause = |probe, took_ms| pause_after(probe, Duration::from_millis(took_ms)).as_secs();
        assert_eq!(
            [50, 1000, 20_000].map(|took| pause(&command, took)),
            [3, 19, 30]
        );
        let heartbeat = Probe {
            heartbeat: true,
            ..command.clone()
        };
        assert_eq!(pause(&heartbeat, 20_000), 3);
    }
}

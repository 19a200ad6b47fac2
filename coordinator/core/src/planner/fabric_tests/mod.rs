//! Tests RDMA ports against each other: those of new nodes, of repaired ones, and on request.
//!
//! Only the results and the requests are stored. After a restart of the coordinator, a test that was
//! under way begins again.

pub(crate) mod commands;
mod participants;
mod results;
mod run;
pub(crate) mod standing;
mod tournament;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use muster_proto::v1::{Probe, Task};
use muster_proto::{NodeName, PoolName};

use super::assignment::target;
use super::context::{Context, EnrolledNode};
use super::jobs::new_job_id;
use super::{Planner, Random};
use crate::model::{FabricRecord, Time};
use crate::render::fabric::perftest;
use crate::render::probe;
use crate::spec::{FabricTest, Pool};
use participants::{Gathering, Readiness, Work};
use run::Run;
pub(crate) use standing::is_awaited;

/// The id of each of these tasks begins with this.
pub(super) const TASK_PREFIX: &str = "fabric-";
const WORK_PROBE: &str = "nodes-with-work";
const WORK_INTERVAL_MS: u32 = 5000;

static NO_RECORD: LazyLock<FabricRecord> = LazyLock::new(FabricRecord::default);

#[derive(Clone, Default)]
pub(crate) struct FabricTests {
    records: BTreeMap<NodeName, Arc<FabricRecord>>,
    /// A pool has one at a time. A preview's copy of the planner shares them.
    runs: BTreeMap<PoolName, Arc<Run>>,
    gatherings: BTreeMap<PoolName, Gathering>,
    /// The observer lists the Nodes that have work only while a test depends on that.
    asks_for_work: bool,
}

impl FabricTests {
    pub fn record_of(&self, name: &NodeName) -> &FabricRecord {
        self.records.get(name).map_or(&NO_RECORD, |record| record)
    }

    pub fn set_record(&mut self, name: NodeName, record: FabricRecord) {
        if record == *NO_RECORD {
            self.records.remove(&name);
        } else {
            self.records.insert(name, Arc::new(record));
        }
    }

    pub fn pools_under_test(&self) -> impl Iterator<Item = &PoolName> {
        self.runs.keys()
    }

    fn run_of(&self, node: EnrolledNode) -> Option<&Run> {
        let run = self.runs.get(&node.record.pool)?;
        run.has(node.name).then_some(run)
    }

    /// Returns the nodes that were in the runs.
    pub fn abort_runs(&mut self) -> Vec<NodeName> {
        let runs = std::mem::take(&mut self.runs).into_values();
        runs.flat_map(|run| Vec::from_iter(run.participants.keys().cloned()))
            .collect()
    }

    /// A later machine of this name must not inherit the node's results.
    pub fn forget_node(&mut self, name: &NodeName, now: Time) {
        self.records.remove(name);
        for run in self
            .runs
            .values_mut()
            .filter(|run| run.participants.contains_key(name))
        {
            let run = Arc::make_mut(run);
            run.withdraw(name, now);
            run.participants.remove(name);
        }
    }

    /// The nodes that have gained or lost a task.
    pub fn take_changed(&mut self) -> BTreeSet<NodeName> {
        let changed = self.runs.values_mut().filter(|run| run.has_changed());
        changed
            .flat_map(|run| Arc::make_mut(run).take_changed())
            .collect()
    }
}

pub(crate) fn settings(pool: &Pool) -> Option<&FabricTest> {
    pool.infiniband.as_ref()?.test.as_ref()
}

pub(super) fn task(cx: &Context, node: EnrolledNode) -> Option<Task> {
    cx.fabric_tests
        .run_of(node)?
        .task_of(node.name, &node.pool.fabric()?)
}

pub(super) fn work_probe(cx: &Context, node: EnrolledNode) -> Option<Probe> {
    if !cx.fabric_tests.asks_for_work || !cx.is_observer(node.name) {
        return None;
    }
    let api = cx.lifecycle()?.api(&target::of(cx, node).ok()?);
    Some(Probe {
        independent_of_tasks: true,
        ..probe::new(WORK_PROBE, api.nodes_with_work(), WORK_INTERVAL_MS)
    })
}

impl Planner {
    /// Call this when the node has reported.
    pub(super) fn take_fabric_result(&mut self, name: &NodeName, now: Time) -> Option<()> {
        let cx = &mut self.context;
        let node = cx.node(name)?;
        let task = cx.fabric_tests.run_of(node)?.task_id_of(name)?;
        let sent = match node.report()?.tasks.get(task)?.outcome()? {
            Ok(outputs) => perftest::sent(&outputs),
            Err(failure) => perftest::not_run(&failure.detail),
        };
        let pool = node.record.pool.clone();
        let run = Arc::make_mut(cx.fabric_tests.runs.get_mut(&pool)?);
        run.take_result(name, sent, now);
        Some(())
    }

    /// Call this once a tick.
    pub(super) fn tend_fabric_tests(&mut self, now: Time, random: Random) {
        let cx = &self.context;
        let tested = cx
            .spec()
            .pools
            .iter()
            .filter(|(_, pool)| settings(pool).is_some());
        let pools = BTreeSet::from_iter(
            tested
                .map(|(name, _)| name)
                .chain(cx.fabric_tests.runs.keys())
                .cloned(),
        );
        let work = Work::of(cx, WORK_PROBE);
        let mut asks_for_work = false;
        for pool in pools {
            if self.context.fabric_tests.runs.contains_key(&pool) {
                self.tend_run(&pool, &work, now);
            } else {
                self.consider_run(&pool, &work, now, random);
            }
            let cx = &self.context;
            let is_busy = cx.fabric_tests.runs.contains_key(&pool)
                || cx.fabric_tests.gatherings.contains_key(&pool);
            asks_for_work |= is_busy && participants::has_members(cx, &pool);
        }
        let cx = &mut self.context;
        if cx.fabric_tests.asks_for_work != asks_for_work {
            cx.fabric_tests.asks_for_work = asks_for_work;
            cx.fleet.invalidate_infrastructure();
        }
    }

    fn consider_run(&mut self, pool: &PoolName, work: &Work, now: Time, random: Random) {
        let cx = &self.context;
        let last = cx.fabric_tests.gatherings.get(pool);
        let readiness = participants::gather(cx, pool, last, work, now);
        let tests = &mut self.context.fabric_tests;
        tests.gatherings.remove(pool);
        match readiness {
            Readiness::NobodyIsDue => {}
            Readiness::Gathering(gathering) => {
                tests.gatherings.insert(pool.clone(), gathering);
            }
            Readiness::Ready(lineup) => {
                if !lineup.participants.is_empty() {
                    let run = Run::begin(
                        new_job_id(random),
                        lineup.tournament,
                        lineup.participants,
                        now,
                    );
                    tests.runs.insert(pool.clone(), Arc::new(run));
                }
                let left_out = lineup.left_out.into_iter();
                let notes = left_out
                    .map(|(name, why)| results::note_untested(&self.context, name, why, now));
                self.execute(Vec::from_iter(notes), now);
            }
        }
    }

    fn tend_run(&mut self, pool: &PoolName, work: &Work, now: Time) {
        let leaving = match self.context.fabric_tests.runs.get(pool) {
            Some(run) => participants::leaving(&self.context, run, work, now),
            None => return,
        };
        let cx = &mut self.context;
        let Some(run) = cx.fabric_tests.runs.get_mut(pool) else {
            return;
        };
        for name in leaving {
            Arc::make_mut(run).withdraw(&name, now);
        }
        if !run.is_over {
            return;
        }
        let run = Arc::clone(run);
        cx.fabric_tests.runs.remove(pool);
        self.run(|cx, now| results::of_run(cx, &run, now), now);
        for name in run.participants.keys() {
            self.context.fleet.invalidate(name.clone());
            self.examine_hardware(name, now);
        }
    }
}

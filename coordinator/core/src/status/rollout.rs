//! How far the rollout has come in each pool.

use muster_proto::v1::{Phase, PoolStatus, Rollout, RolloutPool};

use super::rows::Row;
use crate::model::Purpose;
use crate::planner::Context;
use crate::planner::operations::rollout;

/// Returns `None` while there is nothing to roll out.
pub(super) fn of(cx: &Context, pools: &[PoolStatus], rows: &[Row]) -> Option<Rollout> {
    let is_idle = |pool: &RolloutPool| {
        pool.active.is_empty() && pool.failed.is_empty() && pool.queued + pool.held == 0
    };
    let mut pools = Vec::from_iter(pools.iter().map(|pool| of_pool(cx, pool, rows)));
    pools.retain(|pool| !is_idle(pool));
    (!pools.is_empty()).then_some(Rollout { pools })
}

fn of_pool(cx: &Context, pool: &PoolStatus, rows: &[Row]) -> RolloutPool {
    let mut progress = RolloutPool {
        pool: pool.name.clone(),
        total: pool.enrolled,
        ..RolloutPool::default()
    };
    for row in rows.iter().filter(|row| row.status.pool == pool.name) {
        let Some(node) = row.node else { continue };
        progress.paused = node.pool.rollout.paused;
        match cx.operations.step_of(node.name).map(|step| step.purpose) {
            Some(Purpose::Remove | Purpose::Reset) => {}
            Some(_) if row.status.phase() == Phase::Failed => {
                progress.failed.push(node.name.to_string())
            }
            Some(_) => progress.active.push(node.name.to_string()),
            None if cx.operations.request_of(node.name).is_some()
                || rollout::awaits_step(cx, node) =>
            {
                progress.queued += 1
            }
            None if node.has_changes() => progress.held += 1,
            None => {}
        }
    }
    progress
}

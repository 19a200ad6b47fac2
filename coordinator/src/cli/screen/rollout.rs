//! How far the rollout has come, and what its nodes are doing or waiting for.

use muster_proto::v1::{RolloutPool, Status};

use super::{Screen, age, coloured, plain};

pub fn render(mut screen: Screen, status: &Status) -> String {
    let Some(rollout) = &status.rollout else {
        screen.paragraph(
            0,
            plain("Nothing is being rolled out, and no change is held."),
        );
        return screen.finish();
    };
    let heading = ["POOL", "NODES", "ACTIVE", "QUEUED", "HELD", "FAILED", ""];
    screen.table(
        &heading,
        rollout
            .pools
            .iter()
            .map(|pool| cells(pool).map(plain).to_vec()),
    );
    screen.gap();

    let is_in_step = |name: &String| {
        let mut pools = rollout.pools.iter();
        pools.any(|pool| pool.active.contains(name) || pool.failed.contains(name))
    };
    for node in status.nodes.iter().filter(|node| is_in_step(&node.name)) {
        let line = format!(
            "{}, for {}: {}",
            node.name,
            age(node.since_ms, status.now_ms),
            node.summary
        );
        screen.paragraph(0, coloured(line, node.phase()));
    }
    for problem in &status.problems {
        if ["rollout", "held", "snapshot"].contains(&problem.cause.as_str()) {
            screen.paragraph(0, plain(&problem.summary));
        }
    }
    screen.finish()
}

fn cells(pool: &RolloutPool) -> [String; 7] {
    [
        pool.pool.clone(),
        pool.total.to_string(),
        pool.active.len().to_string(),
        pool.queued.to_string(),
        pool.held.to_string(),
        pool.failed.len().to_string(),
        if pool.paused { "paused" } else { "" }.to_owned(),
    ]
}

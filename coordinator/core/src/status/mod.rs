//! What operators see. It is read from the same standings that drive execution, and since it has
//! only a shared reference to the planner, it can change nothing.

mod agents;
mod certificates;
mod chain;
mod explanation;
mod fabric;
mod inventory;
mod overview;
mod preview;
mod problems;
mod rollout;
mod rows;
mod snapshots;
mod verdict;

use muster_proto::v1::{ClusterStatus, PoolStatus, Status, WatchRequest};

use crate::model::Time;
use crate::planner::{Context, Planner};
use crate::render::API_PORT;
use rows::Row;
use verdict::Verdict;

impl Planner {
    pub fn status(&self, now: Time) -> Status {
        self.status_of(&WatchRequest::default(), now)
    }

    pub fn status_of(&self, request: &WatchRequest, now: Time) -> Status {
        let cx = self.context();
        let mut rows: Vec<_> = cx
            .nodes()
            .map(|node| rows::of_node(cx, node, now))
            .collect();
        mark_unlisted(&mut rows, request);
        rows.extend(rows::of_unenrolled(cx, now));

        let pools = pool_statuses(cx, &rows);
        rows.sort_by_cached_key(|row| {
            pools
                .iter()
                .position(|pool| pool.name == row.status.pool)
                .unwrap_or(usize::MAX)
        });
        let problems = problems::find(cx, request, &pools, &rows, now);
        let verdict = verdict::decide(cx, request, &pools, &rows);
        Status {
            cluster: Some(cluster_status(cx, verdict, now)),
            rollout: rollout::of(cx, &pools, &rows),
            pools,
            nodes: rows.into_iter().map(|row| row.status).collect(),
            problems,
            certificates: certificates::first_to_end(cx, now),
            agent_upgrade: agents::of(cx, now),
            ..Status::default()
        }
    }
}

/// Whether a request is about this pool.
fn is_asked(request: &WatchRequest, pool: &str) -> bool {
    request.pool.is_empty() || request.pool == pool
}

/// Marks the nodes that a request's list of machines lacks. An autoscaler's are on nobody's list.
fn mark_unlisted(rows: &mut [Row], request: &WatchRequest) {
    if request.machines.is_empty() {
        return;
    }
    for row in rows.iter_mut() {
        row.status.unlisted = row
            .node
            .is_some_and(|node| node.pool.remove_after.is_none());
    }
    for listed in verdict::identify(&request.machines, rows)
        .into_iter()
        .flatten()
    {
        rows[listed].status.unlisted = false;
    }
}

/// Load balancers come first, then servers, then the rest. That is the order in which causes lie.
fn pool_statuses(cx: &Context, rows: &[Row]) -> Vec<PoolStatus> {
    let mut pools: Vec<_> = cx.spec().pools.iter().collect();
    pools.sort_by_key(|(_, pool)| (pool.roles.is_empty(), pool.roles.first().copied()));
    let mut statuses = Vec::new();
    for (name, pool) in pools {
        let ready = rows
            .iter()
            .filter(|row| row.status.pool == name.as_str() && row.status.done);
        statuses.push(PoolStatus {
            name: name.to_string(),
            roles: pool.roles.iter().map(ToString::to_string).collect(),
            expected: pool.count,
            enrolled: cx.fleet.pool_size(name),
            ready: u32::try_from(ready.count()).unwrap_or(u32::MAX),
        });
    }
    statuses
}

fn cluster_status(
    cx: &Context,
    Verdict {
        phase,
        reason,
        node,
    }: Verdict,
    now: Time,
) -> ClusterStatus {
    let kubernetes = &cx.spec().kubernetes;
    let endpoint = cx
        .view()
        .endpoint
        .as_ref()
        .map(|host| host.with_port(API_PORT));
    let floating = cx.spec().endpoint.floating;
    let holders = cx.view().floating.holders.iter();
    ClusterStatus {
        name: cx.spec().name.to_string(),
        phase: phase.into(),
        reason,
        node: node.as_ref().map(ToString::to_string).unwrap_or_default(),
        distro: kubernetes.distro.to_string(),
        version: kubernetes
            .version
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default(),
        endpoint: endpoint.unwrap_or_default(),
        identity: cx.identity().map(|ca| ca.to_string()).unwrap_or_default(),
        epoch: cx.formation.epoch().into(),
        floating_address: floating.map(|it| it.to_string()).unwrap_or_default(),
        floating_holders: holders.map(ToString::to_string).collect(),
        generation: cx.config.generation(),
        snapshots: snapshots::of(cx, now),
        founder: cx
            .formation
            .founder()
            .map(ToString::to_string)
            .unwrap_or_default(),
    }
}

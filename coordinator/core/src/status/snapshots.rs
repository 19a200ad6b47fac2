//! How well the cluster is covered by snapshots.

use muster_proto::v1::SnapshotStatus;

use crate::model::Time;
use crate::planner::Context;
use crate::planner::jobs::Owner;
use crate::planner::snapshots::saving::{self, NoServer};

/// Returns `None` unless there is a cluster whose servers muster runs.
pub(super) fn of(cx: &Context, now: Time) -> Option<SnapshotStatus> {
    let obstacle = saving::choose_server(cx, now).err();
    if obstacle == Some(NoServer::NoCluster) {
        return None;
    }
    let ca = cx.identity()?;
    let settings = cx.spec().snapshots.as_ref();
    let latest = cx.snapshots.latest_of(ca);
    // Servers that are down have reasons of their own, which say more.
    let failure = match (obstacle, cx.jobs.failure(&Owner::Snapshot)) {
        (Some(why @ NoServer::AgentsTooOld), _) if settings.is_some() => why.to_string(),
        (_, Some(failure)) => saving::describe(failure),
        (_, None) => String::new(),
    };
    let has_bucket = settings.is_some_and(|settings| settings.s3.is_some());
    let copy_failure = cx.snapshots.copy_failure().filter(|_| has_bucket);
    Some(SnapshotStatus {
        every_seconds: settings.map_or(0, |settings| settings.every.seconds),
        count: u32::try_from(cx.snapshots.all_of(ca).count()).unwrap_or(u32::MAX),
        last: latest.map(|it| it.name.clone()).unwrap_or_default(),
        last_ms: latest.map_or(0, |snapshot| snapshot.taken.0),
        saving_on: saving::under_way(cx)
            .map(|(_, attempt)| attempt.snapshot.node.to_string())
            .unwrap_or_default(),
        failure,
        copy_failure: copy_failure.unwrap_or_default().to_owned(),
    })
}

//! The lines of the status that say how well the cluster is covered by snapshots.

use muster_proto::v1::{Phase, SnapshotStatus};

use super::{Screen, age, coloured, dim};

pub(super) fn show(screen: &mut Screen, snapshots: &SnapshotStatus, now_ms: u64) {
    let SnapshotStatus {
        every_seconds,
        count,
        last,
        last_ms,
        saving_on,
        failure,
        copy_failure,
    } = snapshots;
    let mut line = if last.is_empty() {
        "no snapshot".to_owned()
    } else {
        format!("last snapshot {} ago, {count} kept", age(*last_ms, now_ms))
    };
    if !saving_on.is_empty() {
        line += &format!("; {saving_on} is saving one");
    } else if *every_seconds == 0 {
        line += "; add `snapshots` to the spec for a schedule";
    }
    if last.is_empty() {
        screen.paragraph(0, coloured(line, Phase::Waiting));
    } else {
        screen.paragraph(0, dim(line));
    }

    if !failure.is_empty() {
        screen.paragraph(0, coloured(failure, Phase::Failed));
    }
    if !copy_failure.is_empty() {
        let line = format!("the copy to the bucket failed: {copy_failure}");
        screen.paragraph(0, coloured(line, Phase::Failed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(snapshots: &SnapshotStatus) -> String {
        let mut screen = Screen::new(None, 60, false);
        show(&mut screen, snapshots, 7_500_000);
        screen.finish()
    }

    #[test]
    fn the_status_has_the_age_of_the_last_snapshot_and_any_failure_or_says_that_there_is_none() {
        assert_eq!(
            shown(&SnapshotStatus::default()),
            "no snapshot; add `snapshots` to the spec for a schedule\n"
        );
        let troubled = SnapshotStatus {
            every_seconds: 3600,
            count: 4,
            last: "prod-1".into(),
            last_ms: 60_000,
            saving_on: "heads-1".into(),
            failure: "saving a snapshot on heads-0 failed: no room".into(),
            copy_failure: "access denied".into(),
        };
        assert_eq!(
            shown(&troubled),
            "last snapshot 2h 4m ago, 4 kept; heads-1 is saving one\n\
             saving a snapshot on heads-0 failed: no room\n\
             the copy to the bucket failed: access denied\n"
        );
    }
}

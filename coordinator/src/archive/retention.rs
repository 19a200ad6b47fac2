//! Decides which snapshots go. The folder and the bucket each count their own usable ones.

use std::cmp::Reverse;

use muster_core::model::Snapshot;

use super::Settings;

/// The running cluster's snapshots. One that is dated in the future is left out, since after a
/// clock was set back it would push out all that are really newer.
pub fn own_newest_first<'a>(snapshots: &'a [Snapshot], settings: &Settings) -> Vec<&'a Snapshot> {
    let counts = |snapshot: &&Snapshot| settings.owns(snapshot) && snapshot.taken <= settings.now;
    let mut own = Vec::from_iter(snapshots.iter().filter(counts));
    own.sort_by_key(|snapshot| Reverse(snapshot.taken));
    own
}

/// The names of the running cluster's snapshots that are beyond `keep`. The newest never is.
pub fn surplus(snapshots: &[Snapshot], settings: &Settings) -> Vec<String> {
    let Some(keep) = settings.keep else {
        return Vec::new();
    };
    own_newest_first(snapshots, settings)
        .into_iter()
        .skip(keep.max(1) as usize)
        .map(|snapshot| snapshot.name.clone())
        .collect()
}

pub fn deletable(snapshots: &[Snapshot], settings: &Settings) -> Vec<String> {
    let mut names = surplus(snapshots, settings);
    names.retain(|name| !settings.spared.contains(name));
    names
}

#[cfg(test)]
mod tests {
    use muster_core::model::Time;
    use muster_proto::Digest;

    use super::*;
    use crate::secrets::Secrets;
    use crate::snapshots::testing::snapshot;

    fn settings(keep: u32) -> Settings {
        let example = snapshot("example", 0);
        Settings {
            secrets: Secrets::generate().unwrap().into(),
            cluster: example.cluster,
            ca: Some(example.ca.id),
            keep: Some(keep),
            bucket: None,
            spared: Default::default(),
            now: Time(100),
        }
    }

    fn three() -> Vec<Snapshot> {
        vec![snapshot("b", 2), snapshot("c", 3), snapshot("a", 1)]
    }

    #[test]
    fn the_oldest_go_and_the_newest_never_does() {
        assert_eq!(deletable(&three(), &settings(3)), [""; 0]);
        assert_eq!(deletable(&three(), &settings(2)), ["a"]);
        assert_eq!(deletable(&three(), &settings(0)), ["b", "a"]);
    }

    #[test]
    fn one_that_a_restore_uses_stays() {
        let mut settings = settings(1);
        settings.spared.insert("a".into());
        assert_eq!(deletable(&three(), &settings), ["b"]);
    }

    #[test]
    fn another_clusters_snapshots_neither_go_nor_count() {
        let mut snapshots = three();
        for (name, taken) in [("lost", 0), ("later", 9)] {
            let mut other = snapshot(name, taken);
            other.ca.id = Digest::of("another CA");
            snapshots.push(other);
        }
        let mut renamed = snapshot("renamed", 0);
        renamed.cluster = "other".parse().unwrap();
        snapshots.push(renamed);
        assert_eq!(deletable(&snapshots, &settings(1)), ["b", "a"]);
    }

    #[test]
    fn nothing_goes_while_the_cluster_is_unknown_or_the_spec_has_no_snapshots() {
        let unknown = Settings {
            ca: None,
            ..settings(1)
        };
        let unconfigured = Settings {
            keep: None,
            ..settings(1)
        };
        assert_eq!(deletable(&three(), &unknown), [""; 0]);
        assert_eq!(deletable(&three(), &unconfigured), [""; 0]);
    }

    #[test]
    fn one_from_a_clock_that_ran_ahead_does_not_push_out_the_last_real_one() {
        let mut snapshots = three();
        snapshots.push(snapshot("future", 1000));
        assert_eq!(deletable(&snapshots, &settings(1)), ["b", "a"]);
    }
}

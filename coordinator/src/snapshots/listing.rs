//! Turns what a folder and a bucket hold into the list that operators see.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_core::model::{Snapshot, SnapshotOccasion};
use muster_proto::v1::{SnapshotEntry, SnapshotList, UnusableSnapshot};

use super::format::SnapshotError;

/// What is known of a file, or of an object in a bucket, that has a snapshot's name.
pub type Found = Result<Snapshot, Arc<SnapshotError>>;

/// Whether another look at the same bytes would find the same.
pub fn is_lasting(found: &Found) -> bool {
    let problem = found.as_ref().err();
    !problem.is_some_and(|problem| matches!(**problem, SnapshotError::Read(_)))
}

/// The entry says of no place that it has the snapshot.
pub fn describe(snapshot: &Snapshot) -> SnapshotEntry {
    let occasion = match snapshot.occasion {
        SnapshotOccasion::Schedule => "schedule",
        SnapshotOccasion::Request => "request",
        SnapshotOccasion::Upgrade => "upgrade",
        SnapshotOccasion::MemberRemoval => "member-removal",
    };
    SnapshotEntry {
        name: snapshot.name.clone(),
        taken_ms: snapshot.taken.0,
        size: snapshot.files.values().map(|file| file.size).sum(),
        version: snapshot.version.to_string(),
        occasion: occasion.to_owned(),
        node: snapshot.node.to_string(),
        ca: snapshot.ca.id.to_string(),
        on_disk: false,
        in_bucket: false,
    }
}

/// Both maps are by the snapshots' names.
pub fn list(disk: &BTreeMap<String, Found>, bucket: &BTreeMap<String, Found>) -> SnapshotList {
    let mut list = SnapshotList::default();
    for name in BTreeSet::from_iter(disk.keys().chain(bucket.keys())) {
        let mut usable = |place: &str, found: Option<&Found>| match found? {
            Ok(snapshot) => Some(describe(snapshot)),
            Err(problem) => {
                list.unusable.push(UnusableSnapshot {
                    name: name.clone(),
                    place: place.to_owned(),
                    problem: format!("it {problem}"),
                });
                None
            }
        };
        let from_disk = usable("disk", disk.get(name));
        let from_bucket = usable("bucket", bucket.get(name));
        let on_disk = from_disk.is_some();
        let in_bucket = from_bucket.is_some();
        if let Some(entry) = from_disk.or(from_bucket) {
            list.snapshots.push(SnapshotEntry {
                on_disk,
                in_bucket,
                ..entry
            });
        }
    }
    list.snapshots.sort_by_key(|entry| entry.taken_ms);
    list
}

//! The invariant of one history: after a restore or a recovery, the members from before never
//! count, are in no load balancer, and are stopped as soon as their agents can be told.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_core::model::{ClusterRecord, RestorationStage, Snapshot, Time};
use muster_core::render::haproxy::Backends;
use muster_proto::v1::{Phase, Status};

use crate::cluster::{Cluster, World};
use crate::machine::{Machine, Role};

/// This is enough for a report, a decision, and a task of a few steps, on the slowest connection.
const REACTION_TIME: Duration = Duration::from_secs(45);

/// Called for each cluster that has a quorum.
pub fn check_serving(world: &World, id: &str) {
    let cluster = &world.clusters[id];
    let is_rival = |(other_id, other): (&String, &Cluster)| {
        other_id != id
            && other.ca == cluster.ca
            && other.epoch == cluster.epoch
            && other.last_served.is_some()
    };
    assert!(
        !world.clusters.iter().any(is_rival),
        "one history: two histories of one epoch have taken writes"
    );
}

/// Called when HAProxy is reloaded. It must not begin to send to two histories.
pub fn check_backends(world: &World, new: &Backends) {
    let is_mixed = |backends: &Backends| {
        let is_backend = |it: &&Machine| backends.values().any(|address| *address == it.address);
        let members = world.machines.iter().filter(is_backend);
        let mut epochs = members
            .filter(|it| it.is_marked_as_member())
            .filter_map(|it| world.epoch_of(it));
        let first = epochs.next();
        epochs.any(|epoch| Some(epoch) != first)
    };
    assert!(
        !is_mixed(new) || is_mixed(&world.backends),
        "one history: the load balancer was given servers of two histories, {new:?}"
    );
}

/// Called when a snapshot has reached the archive. `saved` is what its database holds.
pub fn check_snapshot(snapshot: &Snapshot, saved: &Cluster) {
    assert_eq!(
        (snapshot.ca.pem.as_str(), u64::from(snapshot.epoch)),
        (saved.ca.as_str(), saved.epoch),
        "one history: a snapshot holds another history than it says"
    );
}

pub fn check_status(status: &Status, world: &World, connected: &[&Machine]) {
    let epoch = status.cluster.as_ref().unwrap().epoch;
    for machine in connected {
        if world.epoch_of(machine).is_some_and(|own| own < epoch) {
            let mut rows = status.nodes.iter();
            assert!(
                !rows.any(|it| it.name == machine.enrolled_as.as_str() && it.phase() == Phase::Ready),
                "one history: {} is ready with data from before the restore",
                machine.name
            );
        }
    }
}

/// What muster must put right once it can know of it, and since when each has been so.
#[derive(Default)]
pub struct Lapses(BTreeMap<String, Time>);

impl Lapses {
    /// `connected` are the machines that the coordinator hears now.
    pub fn check(
        &mut self,
        world: &World,
        record: &ClusterRecord,
        connected: &[&Machine],
        now: Time,
    ) {
        let present = find_lapses(world, record, connected);
        self.0.retain(|lapse, _| present.contains(lapse));
        for lapse in present {
            let since = *self.0.entry(lapse.clone()).or_insert(now);
            assert!(now.since(since) < REACTION_TIME, "one history: {lapse}");
        }
    }
}

fn find_lapses(world: &World, record: &ClusterRecord, connected: &[&Machine]) -> Vec<String> {
    let mut lapses = Vec::new();
    if world.latest_epoch == 0 || record.ca.is_none() {
        return lapses;
    }
    let known = u64::from(record.epoch);
    // A new store gives a returning machine no plan until it knows which machines were removed.
    let hears_balancer =
        record.knows_revocations && connected.iter().any(|it| it.role == Role::LoadBalancer);
    for machine in &world.machines {
        let name = &machine.name;
        let is_connected = connected.iter().any(|it| it.key == machine.key);
        let Some(epoch) = world.epoch_of(machine) else {
            continue;
        };
        // A task that must not be interrupted can hold up the next one for minutes.
        let is_free = is_connected && !machine.has_uninterruptible_task();
        if epoch > known && is_free && machine.is_marked_as_member() {
            lapses.push(format!("the store has not learnt the epoch from {name}"));
        }
        // A recovery's survivor has its former data until it has made the new.
        let is_survivor = record.restoration.as_ref().is_some_and(|restoration| {
            restoration.stage == RestorationStage::On(machine.enrolled_as.clone())
        });
        if epoch >= known || is_survivor {
            continue;
        }
        if is_free && world.runs_control_plane(machine) {
            lapses.push(format!(
                "{name} still runs etcd with data from before the restore"
            ));
        }
        if hears_balancer && world.backends.values().any(|it| *it == machine.address) {
            lapses.push(format!(
                "{name} is still a backend with data from before the restore"
            ));
        }
    }
    lapses
}

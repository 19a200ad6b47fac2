//! The commands with which RKE2 or k3s saves a snapshot, and makes a server etcd's only member.

use super::Rancher;
use super::config::Config;
use crate::cluster::World;
use crate::etcd::COPY_TICKS;
use crate::invariants;
use crate::work::{StepState, Tick};

pub fn save_etcd(
    world: &mut World,
    index: usize,
    [file, token_file]: [&str; 2],
    ticks: u32,
) -> StepState {
    // The command only asks the running server.
    if !world.machines[index].service.is_running() {
        return StepState::Failed("the server does not answer".into());
    }
    let machine = &mut world.machines[index];
    let password = format!("{}\n", machine.service.config.token.password);
    machine.disk.insert(token_file.to_owned(), password);
    world.save_etcd(index, file, ticks)
}

/// Every simulated server has an etcdutl, so the revision is bumped.
pub fn prepare_snapshot(
    world: &mut World,
    index: usize,
    [source, target]: [&str; 2],
    bump: u64,
) -> StepState {
    let Some(mut copy) = world.read_database(index, source) else {
        return StepState::Failed(format!("{source} is no database"));
    };
    copy.data.revision += bump;
    world.write_snapshot(index, target, copy);
    StepState::Done
}

/// `--cluster-reset`, with the server's own data unless it is given a snapshot. The members from
/// before know nothing of it, which is the worst that they can do.
pub fn reset_cluster(
    distro: Rancher,
    world: &mut World,
    index: usize,
    snapshot: Option<&str>,
    tick: Tick,
) -> StepState {
    let machine = &world.machines[index];
    invariants::check_stopped(machine);
    if tick.count < COPY_TICKS {
        return StepState::Busy;
    }
    let source = snapshot.unwrap_or(&machine.layout.etcd);
    let Some(copy) = world.read_database(index, source) else {
        return StepState::Failed(format!("{source} is no database"));
    };
    let config = Config::read(distro, machine).expect("a reset was run without its program");
    if config.token.password != copy.passwords.of_servers {
        return StepState::Failed("the token does not unlock the cluster's keys".into());
    }
    world.begin_history(index, copy, tick.rng);
    StepState::Done
}

//! kubeadm's part in a rollout: new static pods, and a kubelet with new settings.

use super::{API_VERSION, installed_version, read_config};
use crate::cluster::World;
use crate::invariants;
use crate::machine::{KubeletSettings, Machine};
use crate::work::StepState;

const KUBELET_PATCH: &str = "/etc/kubernetes/muster/patches/kubeletconfiguration+merge.yaml";
/// How long a server's etcd and API are down.
const RESTART_TICKS: u32 = 6;

pub fn restart_static_pods(world: &mut World, index: usize, ticks: u32) -> StepState {
    if world.machines[index].member_id().is_none() {
        return StepState::Done;
    }
    let is_down = ticks < RESTART_TICKS;
    if is_down {
        invariants::check_control_plane_restart(world, index);
    }
    let machine = &mut world.machines[index];
    machine.restarting = is_down;
    machine
        .disk
        .insert(API_VERSION.into(), installed_version(machine).to_owned());
    if is_down {
        StepState::Busy
    } else {
        StepState::Done
    }
}

pub fn restart_kubelet(world: &mut World, index: usize) -> StepState {
    let machine = &world.machines[index];
    if machine.is_marked_as_member() {
        invariants::check_drained(world, index);
        world.restarted.push(machine.name.clone());
    }
    start_kubelet(&mut world.machines[index]);
    invariants::check_skew(world, index);
    StepState::Done
}

/// The kubelet takes the program and the settings that are on the disk now.
pub fn start_kubelet(machine: &mut Machine) {
    let max_pods = read_config(machine, KUBELET_PATCH)["maxPods"].as_i64();
    machine.kubelet_service.is_stopped = false;
    machine.registered_in = None;
    machine.kubelet = KubeletSettings {
        version: installed_version(machine).to_owned(),
        max_pods,
    };
}

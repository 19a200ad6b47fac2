//! The kubelet's service and its static pods, and etcdutl, which a restore runs as one of them.

use muster_proto::v1::service_step::Verb;
use serde_json::Value;

use crate::cluster::World;
use crate::etcd::COPY_TICKS;
use crate::machine::Machine;
use crate::work::{StepState, Tick};

/// Stands for all the manifests of the control plane.
pub const MANIFEST: &str = "/etc/kubernetes/manifests/etcd.yaml";
const EPOCH_OF_DATA: &str = "/var/lib/etcd/member/muster-epoch";
const WORK_FOLDER: &str = "/var/lib/etcd/muster-restore";

/// Pods outlive the kubelet, and only a kubelet that runs starts them.
#[derive(Default)]
pub struct KubeletService {
    is_disabled: bool,
    pub(super) is_stopped: bool,
    pub(super) control_plane_is_down: bool,
}

impl Machine {
    pub(crate) fn stop_kubelet_by_power_cut(&mut self) {
        let service = &mut self.kubelet_service;
        service.is_stopped = service.is_disabled;
        service.control_plane_is_down |= service.is_disabled;
    }
}

pub fn control(machine: &mut Machine, verb: Verb) {
    let service = &mut machine.kubelet_service;
    match verb {
        Verb::Enable => service.is_disabled = false,
        Verb::Disable => service.is_disabled = true,
        Verb::Stop => service.is_stopped = true,
        Verb::Start if !service.is_stopped => {}
        Verb::TryRestart if service.is_stopped => {}
        Verb::Start | Verb::Restart | Verb::TryRestart => {
            service.is_stopped = false;
            machine.registered_in = None;
        }
        other => panic!("the simulator does not know {other:?} for the kubelet"),
    }
}

pub fn start_static_pods(machine: &mut Machine) {
    let service = &mut machine.kubelet_service;
    if service.control_plane_is_down && !service.is_stopped && machine.disk.contains_key(MANIFEST) {
        service.control_plane_is_down = false;
    }
}

pub fn stop_control_plane(machine: &mut Machine) {
    machine.disk.remove(MANIFEST);
    machine.kubelet_service.control_plane_is_down = true;
    machine.restarting = false;
}

/// `pod_file` has etcdutl's command line. The former data goes to the folder `aside`.
pub fn run_etcdutl(
    world: &mut World,
    index: usize,
    [pod_file, epoch, aside]: [&str; 3],
    tick: Tick,
) -> StepState {
    let machine = &world.machines[index];
    if machine
        .disk
        .get(EPOCH_OF_DATA)
        .is_some_and(|it| it == epoch)
    {
        return StepState::Done;
    }
    assert!(
        machine.member_id().is_none() || machine.kubelet_service.control_plane_is_down,
        "the data of {} was replaced while etcd ran",
        machine.name
    );
    if machine.kubelet_service.is_stopped || tick.count < COPY_TICKS {
        return StepState::Busy;
    }

    let pod: Value = serde_json::from_str(&machine.disk[pod_file]).unwrap();
    let command = pod["spec"]["initContainers"][0]["command"]
        .as_array()
        .unwrap();
    let mut words = command.iter().map(|word| word.as_str().unwrap());
    let source = words.find(|word| word.starts_with('/')).unwrap();
    let bump = words.find_map(|word| word.strip_prefix("--bump-revision="));
    let Some(mut copy) = world.read_database(index, source) else {
        return StepState::Failed(format!("{source} is no database"));
    };
    copy.data.revision += bump.map_or(0, |bump| bump.parse().unwrap());

    let machine = &mut world.machines[index];
    let data = machine.layout.etcd.clone();
    machine.move_files(&data, &format!("{aside}/etcd"));
    machine.delete_folder(WORK_FOLDER);
    machine.disk.insert(EPOCH_OF_DATA.into(), epoch.to_owned());
    machine.kubelet_service.control_plane_is_down = true;
    world.begin_history(index, copy, tick.rng);
    StepState::Done
}

//! A model of kubeadm. It reads the real config files, and its commands take several ticks, so that
//! they can be cut short.

mod joining;
mod restarts;
mod restoring;

use muster_proto::v1::service_step::Verb;
use serde_json::{Value, json};

pub use restoring::KubeletService;

use crate::cluster::{Member, World, Writes};
use crate::command::{Command, KubeadmCommand, Script};
use crate::distro::{DistroModel, Layout, Response};
use crate::machine::{Machine, Role};
use crate::work::{Request, StepState, Tick};

/// Holds the release of kubeadm and the kubelet, once the image's have been replaced.
const PROGRAMS: &str = "/usr/bin/kubeadm";
const IMAGE_VERSION: &str = "v1.34.3";
/// Holds the release of the static pods.
const API_VERSION: &str = "/etc/kubernetes/manifests/version";

/// Under /etc/kubernetes/pki.
const KEYS: [&str; 7] = [
    "ca.key",
    "front-proxy-ca.crt",
    "front-proxy-ca.key",
    "etcd/ca.crt",
    "etcd/ca.key",
    "sa.key",
    "sa.pub",
];

pub struct Kubeadm;

fn installed_version(machine: &Machine) -> &str {
    machine
        .disk
        .get(PROGRAMS)
        .map_or(IMAGE_VERSION, String::as_str)
}

fn write_manifests(machine: &mut Machine) {
    machine
        .disk
        .insert(restoring::MANIFEST.into(), String::new());
}

/// The first document of a YAML file.
fn read_config(machine: &Machine, path: &str) -> Value {
    serde_saphyr::from_str(machine.disk[path].split("---\n").next().unwrap()).unwrap()
}

fn run_kubeadm(world: &mut World, index: usize, command: &KubeadmCommand, tick: Tick) -> StepState {
    match command {
        KubeadmCommand::Init { config } => joining::init(world, index, config, tick),
        KubeadmCommand::Register { config } => joining::register(world, index, config, tick.now),
        KubeadmCommand::Join { config } => joining::join(world, index, config, tick),
        KubeadmCommand::Upgrade => restarts::restart_static_pods(world, index, tick.count),
        KubeadmCommand::StartKubelet => restarts::restart_kubelet(world, index),
        KubeadmCommand::MakeKubeconfigs => joining::make_kubeconfigs(&mut world.machines[index]),
        KubeadmCommand::WriteManifests => {
            write_manifests(&mut world.machines[index]);
            StepState::Done
        }
        KubeadmCommand::Reset => {
            let machine = &mut world.machines[index];
            machine.disk.remove(&machine.layout.kubelet);
            machine.disk.remove(API_VERSION);
            machine.disk.remove(restoring::MANIFEST);
            StepState::Done
        }
        KubeadmCommand::Version => StepState::Done,
    }
}

fn member_list(world: &World, history: &str) -> String {
    let describe = |member: &Member| {
        // A learner that never started has no name.
        let has_started = !member.learner || world.is_alive(history, member);
        json!({
            "ID": member.id.to_string(),
            "name": if has_started { member.name.as_str() } else { "" },
            "peerURLs": [member.peer_url()],
            "isLearner": member.learner,
        })
    };
    json!({"members": Vec::from_iter(world.clusters[history].members.iter().map(describe))})
        .to_string()
}

impl DistroModel for Kubeadm {
    fn layout(&self, _: Role) -> Layout {
        Layout {
            ca: "/etc/kubernetes/pki/ca.crt".into(),
            etcd: "/var/lib/etcd/member".into(),
            kubelet: "/etc/kubernetes/kubelet.conf".into(),
            keys: KEYS
                .map(|name| format!("/etc/kubernetes/pki/{name}"))
                .into(),
            stage: "/etc/kubernetes/muster/stage".into(),
        }
    }

    fn run(&self, world: &mut World, index: usize, command: &Command, tick: Tick) -> StepState {
        let machine = &mut world.machines[index];
        match command {
            Command::Kubeadm(command) => return run_kubeadm(world, index, command, tick),
            Command::Script(Script::InstallKubeadm { version }) => {
                machine.disk.insert(PROGRAMS.into(), version.clone());
            }
            Command::Script(Script::PointKubeconfigs { has_own_balancer }) => {
                machine.kubelet_uses_own_balancer = *has_own_balancer;
            }
            Command::Script(Script::StopStaticPods) if machine.role != Role::Server => {}
            // The data stays on a real machine, where nothing starts from it again.
            Command::Script(Script::StopStaticPods) => {
                machine.disk.remove(&machine.layout.kubelet);
                machine.disk.remove(&machine.layout.etcd);
            }
            Command::Script(Script::SaveEtcd { file, .. }) => {
                return world.save_etcd(index, file, tick.count);
            }
            Command::Script(Script::StopEtcd) => restoring::stop_control_plane(machine),
            Command::Script(Script::RunEtcdutl {
                pod_file,
                epoch,
                aside,
            }) => {
                return restoring::run_etcdutl(world, index, [pod_file, epoch, aside], tick);
            }
            _ => panic!("a kubeadm node was given another distro's command"),
        }
        StepState::Done
    }

    fn output(&self, machine: &Machine, command: &Command) -> Option<String> {
        match command {
            Command::Kubeadm(KubeadmCommand::Version) => Some(installed_version(machine).into()),
            _ => panic!("a kubeadm node was given another distro's check"),
        }
    }

    fn respond(&self, world: &World, index: usize, request: Request) -> Option<Response> {
        let machine = &world.machines[index];
        let body = match request {
            Request::EtcdHealth => {
                let alarm = if world.writes == Writes::LackSpace {
                    "ALARM NOSPACE"
                } else {
                    ""
                };
                Some(json!({"reason": alarm}).to_string())
            }
            Request::EtcdMembers => world
                .served_by(machine)
                .map(|history| member_list(world, history)),
            Request::KubeletHealth => machine.has_valid_kubelet_settings().then(String::new),
            Request::Api(address) => world.answering_at(address.ip()).map(|_| "ok".to_owned()),
            Request::AsKubelet => self.kubelet_reports_to(world, index).map(|_| String::new()),
            Request::Ping(_) | Request::EtcdMetrics => None,
        };
        body.map(Response::ok)
    }

    fn control(&self, world: &mut World, index: usize, verb: Verb) -> StepState {
        restoring::control(&mut world.machines[index], verb);
        StepState::Done
    }

    fn run_in_background(&self, world: &mut World, index: usize, _: Tick) {
        restoring::start_static_pods(&mut world.machines[index]);
    }

    fn runs_control_plane(&self, machine: &Machine) -> bool {
        !machine.restarting && !machine.kubelet_service.control_plane_is_down
    }

    fn is_restarting(&self, machine: &Machine) -> bool {
        machine.restarting
    }

    fn api_version<'a>(&self, machine: &'a Machine) -> &'a str {
        machine
            .disk
            .get(API_VERSION)
            .map_or(installed_version(machine), String::as_str)
    }

    fn kubelet_reports_to<'a>(&self, world: &'a World, index: usize) -> Option<&'a str> {
        let machine = &world.machines[index];
        if !machine.has_kubelet_credentials() || machine.kubelet_service.is_stopped {
            return None;
        }
        if !world.has_valid_kubelet(machine) {
            return None;
        }
        world.reached_by_kubelet_of(machine)
    }
}

//! A model of RKE2 and k3s, whose service founds, joins and upgrades by itself.
//!
//! k3s runs etcd and the API server inside its service. RKE2 runs them as static pods, which outlive
//! the service. Servers with etcd alone, or without it, are not modelled.

mod config;
mod restoring;
mod service;
mod starting;

use muster_proto::NodeName;
use muster_proto::v1::service_step::Verb;
use serde_json::json;

pub use service::Service;
pub use starting::Passwords;

use crate::cluster::{Member, World, Writes};
use crate::command::{Command, Script};
use crate::distro::{DistroModel, Layout, Response};
use crate::invariants;
use crate::machine::{Machine, Role};
use crate::work::{Request, StepState, Tick};
use service::State;

#[derive(Clone, Copy, PartialEq)]
pub enum Rancher {
    Rke2,
    K3s,
}

impl Rancher {
    fn name(self) -> &'static str {
        match self {
            Self::Rke2 => "rke2",
            Self::K3s => "k3s",
        }
    }
}

fn member_list(world: &World, history: &str) -> String {
    let describe = |member: &Member| {
        // A learner that never started has no name. The others' end in eight hex digits.
        let has_started = !member.learner || world.is_alive(history, member);
        let name = format!("{}-{:08x}", member.name, member.id >> 32);
        json!({
            "ID": member.id,
            "name": if has_started { name.as_str() } else { "" },
            "peerURLs": [member.peer_url()],
            "isLearner": member.learner,
        })
    };
    json!({"members": Vec::from_iter(world.clusters[history].members.iter().map(describe))})
        .to_string()
}

fn etcd_health(world: &World, machine: &Machine) -> Response {
    let reason = match world.served_by(machine) {
        _ if world.writes == Writes::LackSpace => "ALARM NOSPACE",
        None => "RAFT NO LEADER",
        Some(_) => return Response::ok(r#"{"health":"true","reason":""}"#),
    };
    Response {
        status: 503,
        body: json!({"health": "false", "reason": reason}).to_string(),
    }
}

/// The cluster whose API this machine reaches. A server asks its own. A worker knows all the
/// servers of the cluster that it last reached, and needs the endpoint only if none of them serves.
fn reached_by<'a>(world: &'a World, machine: &Machine) -> Option<&'a str> {
    if machine.role == Role::Server {
        return world
            .history_of(machine)
            .filter(|history| world.has_quorum(history));
    }
    let known = machine.service.known_cluster.as_ref();
    let known = known.and_then(|history| world.clusters.get_key_value(history));
    match known {
        Some((history, cluster))
            if machine.ca() == Some(&cluster.ca) && world.has_quorum(history) =>
        {
            Some(history)
        }
        _ => world.reached_by(machine),
    }
}

impl DistroModel for Rancher {
    fn layout(&self, role: Role) -> Layout {
        let data = format!("/var/lib/rancher/{}", self.name());
        let folder_of_ca = if role == Role::Server {
            "server/tls"
        } else {
            "agent"
        };
        Layout {
            ca: format!("{data}/{folder_of_ca}/server-ca.crt"),
            etcd: format!("{data}/server/db/etcd/member"),
            kubelet: format!("{data}/agent/client-kubelet.crt"),
            keys: vec![format!("{data}/server/tls/server-ca.key")],
            stage: format!("/etc/rancher/{}/muster-stage", self.name()),
        }
    }

    fn run(&self, world: &mut World, index: usize, command: &Command, tick: Tick) -> StepState {
        let machine = &mut world.machines[index];
        match command {
            Command::Script(Script::CheckVersion { program, version }) => {
                if config::release_of(machine, program).as_ref() != Some(version) {
                    return StepState::Failed(format!("{program} is not {version}"));
                }
            }
            Command::Script(Script::StopPods) => service::stop_control_plane(world, index),
            Command::Script(Script::SetAside { data, aside }) => {
                invariants::check_stopped(machine);
                machine.move_files(data, aside);
            }
            Command::Script(Script::SaveEtcd {
                file,
                token_file: Some(token_file),
            }) => {
                return restoring::save_etcd(world, index, [file, token_file], tick.count);
            }
            Command::Script(Script::StopEtcd) => service::stop_control_plane(world, index),
            Command::Script(Script::KeepEtcd { copy }) => {
                let Some(member) = machine.member_id() else {
                    return StepState::Failed("it holds no data of a member".into());
                };
                machine.disk.insert(copy.clone(), member.to_string());
            }
            Command::Script(Script::PrepareSnapshot {
                source,
                target,
                revision_bump,
            }) => {
                return restoring::prepare_snapshot(world, index, [source, target], *revision_bump);
            }
            Command::Script(Script::ResetCluster { snapshot }) => {
                return restoring::reset_cluster(*self, world, index, snapshot.as_deref(), tick);
            }
            _ => panic!(
                "a node of {} was given another distro's command",
                self.name()
            ),
        }
        StepState::Done
    }

    fn output(&self, machine: &Machine, command: &Command) -> Option<String> {
        let service = &machine.service;
        let is_ready = service.state == State::Ready;
        let succeeds = match command {
            Command::IsActive => is_ready,
            Command::Script(Script::IsUpgraded { version }) => {
                is_ready || (service.runs_control_plane && service.api_version == *version)
            }
            _ => panic!("a node of {} was given another distro's check", self.name()),
        };
        succeeds.then(String::new)
    }

    fn respond(&self, world: &World, index: usize, request: Request) -> Option<Response> {
        let machine = &world.machines[index];
        let service = &machine.service;
        match request {
            Request::EtcdHealth => service
                .runs_control_plane
                .then(|| etcd_health(world, machine)),
            Request::EtcdMetrics => None,
            Request::EtcdMembers if !service.is_running() => None,
            Request::EtcdMembers => Some(match world.served_by(machine) {
                Some(history) => Response::ok(member_list(world, history)),
                None => Response {
                    status: 500,
                    body: "etcd does not answer".into(),
                },
            }),
            Request::KubeletHealth => {
                let is_healthy =
                    service.state == State::Ready && machine.has_valid_kubelet_settings();
                is_healthy.then(|| Response::ok("ok"))
            }
            // Anonymous access is off, so this shows only that an API server listens.
            Request::Api(address) => {
                let servers = world.behind(address.ip());
                let listens = servers
                    .iter()
                    .any(|server| server.service.runs_control_plane);
                listens.then(|| Response {
                    status: 401,
                    body: "Unauthorized".into(),
                })
            }
            Request::AsKubelet => None,
            Request::Ping(address) => {
                let servers = world.behind(address.ip());
                let listens = servers.iter().any(|server| server.service.is_running());
                listens.then(|| Response::ok("pong"))
            }
        }
    }

    fn control(&self, world: &mut World, index: usize, verb: Verb) -> StepState {
        service::control(*self, world, index, verb)
    }

    fn run_in_background(&self, world: &mut World, index: usize, tick: Tick) {
        service::run(*self, world, index, tick.rng);
        if let Some(history) = self.kubelet_reports_to(world, index) {
            world.machines[index].service.known_cluster = Some(history.to_owned());
        }
    }

    fn runs_control_plane(&self, machine: &Machine) -> bool {
        machine.service.runs_control_plane
    }

    fn is_restarting(&self, machine: &Machine) -> bool {
        machine.service.is_restarting()
    }

    fn api_version<'a>(&self, machine: &'a Machine) -> &'a str {
        &machine.service.api_version
    }

    fn kubelet_reports_to<'a>(&self, world: &'a World, index: usize) -> Option<&'a str> {
        let machine = &world.machines[index];
        let is_running = machine.service.state == State::Ready;
        reached_by(world, machine).filter(|_| is_running && world.has_valid_kubelet(machine))
    }

    fn finalize_node(&self, world: &mut World, history: &str, node: &NodeName) {
        let cluster = world.cluster_mut(history);
        let Some(member) = cluster.nodes.get(node).map(|node| node.member) else {
            return;
        };
        cluster.passwords.of_nodes.remove(node);
        if let Some(id) = member {
            world.remove_member(history, id);
        }
    }

    fn request_member_removal(
        &self,
        world: &mut World,
        history: &str,
        node: &NodeName,
        word: &str,
    ) {
        let Some(id) = world.clusters[history].nodes[node].member else {
            return;
        };
        // At the lower-case word an RKE2 server stops its own etcd, and may win the race with the
        // controller that removes its member.
        if *self == Self::Rke2 && word == "true" {
            for machine in world
                .machines
                .iter_mut()
                .filter(|it| it.member_id() == Some(id))
            {
                machine.service.runs_control_plane = false;
            }
        }
        if word.eq_ignore_ascii_case("true") && world.has_quorum(history) {
            world.remove_member(history, id);
        }
    }
}

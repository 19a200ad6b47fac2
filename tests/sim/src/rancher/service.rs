//! The service of RKE2 or k3s as systemd runs it: started at boot if it is enabled, and started
//! again whenever it exits.

use muster_proto::v1::service_step::Verb;

use super::Rancher;
use super::config::Config;
use super::starting::{self, Start};
use crate::cluster::World;
use crate::invariants;
use crate::work::StepState;

/// The units have `RestartSec=5s`.
const PAUSE_TICKS: u32 = 10;
/// How long a start takes before it does anything, and how long new static pods take.
const WARM_UP_TICKS: u32 = 4;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum State {
    #[default]
    Stopped,
    /// It takes its next step after this many ticks.
    Starting(u32),
    /// It has told systemd so, and its kubelet runs.
    Ready,
    /// It has exited, and systemd starts it again after this many ticks.
    Exited(u32),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum StartedBy {
    Muster,
    #[default]
    Systemd,
}

#[derive(Default)]
pub struct Service {
    pub(super) is_enabled: bool,
    has_booted: bool,
    pub(super) state: State,
    pub(super) started_by: StartedBy,
    /// As it was read at the last start.
    pub(super) config: Config,
    /// How often it has exited since muster last started it.
    pub exits: u32,
    pub runs_control_plane: bool,
    /// muster has stopped a member's control plane, which has not come back yet.
    pub(super) is_interrupted: bool,
    /// The release of the API server that it last started.
    pub(super) api_version: String,
    /// The cluster whose servers a worker has in its own load balancer.
    pub(super) known_cluster: Option<String>,
}

impl Service {
    pub fn lose_power(&mut self) {
        self.has_booted = false;
        self.state = State::Stopped;
        self.runs_control_plane = false;
        self.is_interrupted = false;
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Starting(_) | State::Ready)
    }

    pub(super) fn is_restarting(&self) -> bool {
        self.is_interrupted && self.is_running()
    }
}

pub fn control(distro: Rancher, world: &mut World, index: usize, verb: Verb) -> StepState {
    let service = &mut world.machines[index].service;
    match verb {
        Verb::Enable => service.is_enabled = true,
        Verb::Disable => service.is_enabled = false,
        Verb::Stop => stop(distro, world, index),
        // Unlike a restart, a start blocks until the service is ready.
        Verb::Start => {
            match service.state {
                State::Ready => return StepState::Done,
                State::Stopped => start(distro, world, index, StartedBy::Muster),
                State::Starting(_) => {}
                State::Exited(_) => return StepState::Failed("the service has exited".into()),
            }
            return StepState::Busy;
        }
        Verb::Restart => {
            let machine = &world.machines[index];
            if machine.is_marked_as_member() && !machine.is_marked_as_renewing() {
                invariants::check_drained(world, index);
                world.restarted.push(machine.name.clone());
            }
            stop(distro, world, index);
            start(distro, world, index, StartedBy::Muster);
        }
        other => panic!(
            "the simulator does not know {other:?} for {}",
            distro.name()
        ),
    }
    StepState::Done
}

fn stop(distro: Rancher, world: &mut World, index: usize) {
    world.machines[index].service.state = State::Stopped;
    if distro == Rancher::K3s {
        stop_control_plane(world, index);
    }
}

/// Stops etcd and the API server because of something that muster has asked for.
pub fn stop_control_plane(world: &mut World, index: usize) {
    let machine = &world.machines[index];
    let interrupts_a_member = machine.service.runs_control_plane
        && machine.is_marked_as_member()
        && world.member_of(machine).is_some()
        && !world.is_superseded(machine);
    if interrupts_a_member {
        invariants::check_control_plane_restart(world, index);
    }
    let service = &mut world.machines[index].service;
    service.is_interrupted |= interrupts_a_member;
    service.runs_control_plane = false;
}

fn start(distro: Rancher, world: &mut World, index: usize, started_by: StartedBy) {
    if world.renews_leaves_at_start(index) {
        stop_control_plane(world, index);
        world.start_with_new_leaves(index);
    }
    let machine = &mut world.machines[index];
    let config = Config::read(distro, machine).expect("a service was started without its program");
    machine.registered_in = None;
    let service = &mut machine.service;
    service.config = config;
    service.state = State::Starting(WARM_UP_TICKS);
    service.started_by = started_by;
    if started_by == StartedBy::Muster {
        service.exits = 0;
    }
}

/// One tick of the service of a machine that is on.
pub fn run(distro: Rancher, world: &mut World, index: usize, rng: &mut fastrand::Rng) {
    let machine = &mut world.machines[index];
    if !machine.service.has_booted {
        machine.service.has_booted = true;
        machine.delete_folder("/run/");
        if machine.service.is_enabled {
            start(distro, world, index, StartedBy::Systemd);
        }
    }
    // An etcd that finds that its member has been removed stops.
    let machine = &world.machines[index];
    if machine.service.runs_control_plane && world.member_of(machine).is_none() {
        world.machines[index].service.runs_control_plane = false;
    }
    let next = match world.machines[index].service.state {
        State::Stopped | State::Ready => return,
        State::Exited(0) => return start(distro, world, index, StartedBy::Systemd),
        State::Exited(ticks) => State::Exited(ticks - 1),
        State::Starting(0) => match starting::take_step(distro, world, index, rng) {
            Start::GoesOn => State::Starting(0),
            Start::ReplacesPods => State::Starting(WARM_UP_TICKS),
            Start::IsReady => State::Ready,
            Start::Exits => {
                let service = &mut world.machines[index].service;
                service.exits += 1;
                service.runs_control_plane &= distro == Rancher::Rke2;
                State::Exited(PAUSE_TICKS)
            }
        },
        State::Starting(ticks) => State::Starting(ticks - 1),
    };
    world.machines[index].service.state = next;
}

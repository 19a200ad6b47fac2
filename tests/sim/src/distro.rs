//! What differs between the distros. A model does what it is told, however unwise that is.

use muster_core::spec::DistroName;
use muster_proto::NodeName;
use muster_proto::v1::service_step::Verb;

use crate::cluster::World;
use crate::command::Command;
use crate::kubeadm::Kubeadm;
use crate::machine::{Machine, Role};
use crate::rancher::Rancher;
use crate::work::{Request, StepState, Tick};

/// Where a machine keeps what makes it part of a cluster.
#[derive(Clone)]
pub struct Layout {
    pub ca: String,
    /// Holds the id of the machine's etcd member.
    pub etcd: String,
    /// The kubelet's credentials.
    pub kubelet: String,
    /// What a server has beside the CA's certificate, and a snapshot must keep.
    pub keys: Vec<String>,
    /// muster's own word on how far the machine has come.
    pub stage: String,
}

pub struct Response {
    pub status: u32,
    pub body: String,
}

impl Response {
    pub fn ok(body: impl Into<String>) -> Self {
        Self {
            status: 200,
            body: body.into(),
        }
    }
}

/// In each method, `index` picks one of the world's machines, and `history` one of its clusters.
pub trait DistroModel {
    fn layout(&self, role: Role) -> Layout;

    /// Runs one of the distro's own commands as a step.
    fn run(&self, world: &mut World, index: usize, command: &Command, tick: Tick) -> StepState;

    /// The output of one of the distro's own commands that a check runs, or `None` if it fails.
    fn output(&self, machine: &Machine, command: &Command) -> Option<String>;

    /// `None` if nothing answers.
    fn respond(&self, world: &World, index: usize, request: Request) -> Option<Response>;

    /// Acts on the distro's service.
    fn control(&self, world: &mut World, index: usize, verb: Verb) -> StepState;

    /// Does what a machine that is on does by itself, with or without its agent.
    fn run_in_background(&self, _world: &mut World, _index: usize, _tick: Tick) {}

    /// Whether etcd and the API server run, on a server that is on and has their data.
    fn runs_control_plane(&self, machine: &Machine) -> bool;

    /// Whether muster has them down for a restart.
    fn is_restarting(&self, machine: &Machine) -> bool;

    /// The release of a server's API.
    fn api_version<'a>(&self, machine: &'a Machine) -> &'a str;

    /// The cluster that the kubelet of a machine that is on reaches, if it runs.
    fn kubelet_reports_to<'a>(&self, world: &'a World, index: usize) -> Option<&'a str>;

    /// Called just before a Node is deleted.
    fn finalize_node(&self, _world: &mut World, _history: &str, _node: &NodeName) {}

    /// Called when a Node is annotated for the removal of its etcd member.
    fn request_member_removal(
        &self,
        _world: &mut World,
        _history: &str,
        _node: &NodeName,
        _word: &str,
    ) {
    }
}

pub fn model_of(distro: DistroName) -> &'static dyn DistroModel {
    match distro {
        DistroName::Kubeadm => &Kubeadm,
        DistroName::Rke2 => &Rancher::Rke2,
        DistroName::K3s => &Rancher::K3s,
        DistroName::None => panic!("a spec without Kubernetes cannot be simulated"),
    }
}

//! The steps for each intent. The service does the founding and joining itself, and goes on from
//! whatever an earlier start left, so each task can simply be run again.

use muster_proto::NodeName;
use muster_proto::v1::service_step::Verb;
use muster_proto::v1::step::Action;
use muster_proto::v1::{HttpRequest, Interruption, Step, check::Kind};

use super::observe::{self, FOUNDED_FILE, STAGE_FILE};
use super::restore::NewEpoch;
use super::{Rancher, certificates, config, install, leftovers};
use crate::distro::{
    Lifecycle, Place, Target, api, delete_aside, kubelet_is_healthy, loopback, point_of_no_return,
    stage,
};
use crate::model::{Epoch, Intent, TaskRecord};
use crate::render::step::{self, StepExt};
use crate::spec::Role;

/// This is enough to pull or import the images over a slow line.
const START_SECONDS: u32 = 15 * 60;
pub const DISK_SECONDS: u32 = 15 * 60;
/// A cloud's load balancer can take minutes to find a server healthy.
const ENDPOINT_SECONDS: u32 = 5 * 60;

pub fn steps(distro: Rancher, target: &Target, task: &TaskRecord) -> Vec<Step> {
    let mut steps = steps_of_intent(distro, target, task);
    for step in &mut steps {
        if let Some(Action::Wait(wait)) = &mut step.action
            && !wait.service.is_empty()
        {
            wait.log_options = Some(observe::log_options(distro, target.place));
        }
    }
    steps
}

pub fn interruption(intent: &Intent) -> Interruption {
    match intent {
        // A node with half of a cluster's data can neither run nor join.
        Intent::SetAside | Intent::Reset => Interruption::FinishTask,
        // It must not end between the stop of the service and its start.
        Intent::Renew(_) => Interruption::FinishTask,
        // The service founds and joins by itself, whether or not the task still watches it.
        Intent::Found(_)
        | Intent::Confirm
        | Intent::Join { .. }
        | Intent::Mint(_)
        | Intent::Evict { .. }
        | Intent::Dismiss { .. }
        | Intent::Restart { .. }
        | Intent::Stop
        | Intent::Supersede(_)
        | Intent::Restore { .. }
        | Intent::Recover { .. }
        | Intent::Reconnect { .. }
        | Intent::Label { .. }
        | Intent::Uncordon(_) => Interruption::FinishStep,
    }
}

fn steps_of_intent(distro: Rancher, target: &Target, task: &TaskRecord) -> Vec<Step> {
    let place = target.place;
    let service = |verb| step::service(distro.service(place.pool), verb);
    let mark = |stage: &str| mark(distro, stage);
    let founded = |word: &str| step::file(FOUNDED_FILE, format!("{word}\n"), 0o644);
    let sync = sync(distro, place);
    let new_epoch = |epoch: &Epoch, revision_bump: &u64| NewEpoch {
        distro,
        target,
        epoch: *epoch,
        revision_bump: *revision_bump,
    };
    let stop = || {
        [
            vec![service(Verb::Disable), service(Verb::Stop)],
            leftovers::stop_pods(distro, place),
        ]
        .concat()
    };
    let set_aside = || {
        [
            stop(),
            leftovers::set_aside(distro, place, &task.id),
            vec![founded(""), mark("")],
        ]
        .concat()
    };
    match &task.intent {
        Intent::Found(_) => {
            let founding = format!(
                "{} {}",
                stage::FOUNDING,
                config::founding_digest(distro, target)
            );
            let begin = vec![
                founded(""),
                mark(&founding),
                service(Verb::Disable),
                service(Verb::Restart),
            ];
            [
                begin,
                come_up(distro, target),
                vec![sync, founded(stage::FOUNDED)],
            ]
            .concat()
        }
        Intent::Confirm => vec![
            service(Verb::Enable),
            service(Verb::Start),
            mark(stage::MEMBER),
        ],
        // Enabled first: once it is in etcd, the others may need it back after a power cut.
        Intent::Join { resume, .. } => {
            let mut begin = Vec::new();
            // One that resumes may be in etcd already, and the endpoint may then depend on it.
            if !resume && place.pool.is_server() && !config::has_split_roles(place.spec) {
                begin.push(endpoint_answers(distro, target));
            }
            begin.extend([
                mark(&stage::in_epoch(stage::JOINING, target.epoch)),
                service(Verb::Enable),
                service(Verb::Restart),
            ]);
            [
                begin,
                come_up(distro, target),
                vec![sync, mark(&stage::in_epoch(stage::MEMBER, target.epoch))],
            ]
            .concat()
        }
        Intent::SetAside => set_aside(),
        Intent::Reset => [set_aside(), vec![delete_aside(&task.id)]].concat(),
        Intent::Mint(_) => Vec::new(),
        // The distro takes the etcd member out when its Node goes. The password stays if there never was a Node.
        Intent::Evict { node, .. } => vec![
            distro.api(target).delete_node(node),
            delete_node_password(distro, target, node),
        ],
        Intent::Dismiss { node, .. } => {
            // The controller that removes the member takes `true` in any case. At the lower-case
            // word, an RKE2 server also stops its own etcd at once. If that comes first, the other
            // of two members has no quorum for the removal.
            let word = if distro == Rancher::Rke2 {
                "True"
            } else {
                "true"
            };
            let remove = format!("etcd.{}.cattle.io/remove={word}", distro.name());
            vec![distro.api(target).step(
                "remove-etcd-member",
                &["annotate", "--overwrite", "node", node.as_str(), &remove],
            )]
        }
        Intent::Restart { .. } => restart(distro, target),
        Intent::Renew(_) => certificates::renew(distro, target),
        // Left running, a server that was taken out of etcd would join again.
        Intent::Stop => stop(),
        Intent::Supersede(epoch) => [
            stop(),
            vec![mark(&stage::in_epoch(stage::SUPERSEDED, *epoch))],
        ]
        .concat(),
        Intent::Restore {
            epoch,
            snapshot,
            revision_bump,
        } => new_epoch(epoch, revision_bump).restore(snapshot, &task.id),
        Intent::Recover {
            epoch,
            revision_bump,
        } => new_epoch(epoch, revision_bump).recover(),
        Intent::Reconnect { epoch, .. } => reconnect(distro, target, *epoch),
        Intent::Label { .. } | Intent::Uncordon(_) => distro.api(target).cluster_job(&task.intent),
    }
}

pub fn mark(distro: Rancher, stage: &str) -> Step {
    step::file(&distro.etc(STAGE_FILE), format!("{stage}\n"), 0o644)
}

/// The stage must never be ahead of the data on disk.
pub fn sync(distro: Rancher, place: Place) -> Step {
    step::command("sync", &["sync", "-f", &distro.data(place)], DISK_SECONDS)
}

/// Lets another machine use the name.
fn delete_node_password(distro: Rancher, target: &Target, node: &NodeName) -> Step {
    let secret = format!("{node}.node-password.{}", distro.name());
    let delete = [
        "delete",
        "secret",
        "--namespace=kube-system",
        &secret,
        "--ignore-not-found",
    ];
    distro.api(target).step("delete-node-password", &delete)
}

/// etcd's revision may have gone back, and only a restart makes the kubelet list everything again.
/// It also registers a Node that the cluster lacks. The pods outlive the service.
fn reconnect(distro: Rancher, target: &Target, epoch: Epoch) -> Vec<Step> {
    let service = distro.service(target.place.pool);
    let mut steps = vec![
        step::service(service, Verb::Stop),
        step::service(service, Verb::Restart),
    ];
    steps.extend(come_up(distro, target));
    let loopback = loopback(target.addresses.first().copied());
    steps.push(kubelet_is_healthy(
        service,
        &loopback,
        start_seconds(target),
    ));
    steps.push(mark(distro, &stage::in_epoch(stage::MEMBER, epoch)));
    steps
}

/// A blank server exits while the endpoint does not answer, which would count as a failed join.
fn endpoint_answers(distro: Rancher, target: &Target) -> Step {
    let endpoint = target.endpoint.with_port(distro.supervisor_port());
    let ping = HttpRequest {
        url: format!("https://{endpoint}/ping"),
        timeout_ms: 5000,
        ..HttpRequest::default()
    };
    let reason = format!("waiting for a server to answer at the endpoint, {endpoint}");
    step::wait("endpoint", Kind::Http(ping), reason, ENDPOINT_SECONDS)
}

fn restart(distro: Rancher, target: &Target) -> Vec<Step> {
    let service = distro.service(target.place.pool);
    let mut steps = vec![
        step::service(service, Verb::Stop),
        step::service(service, Verb::Restart),
    ];
    steps.extend(come_up(distro, target));
    // RKE2's static pods outlive its service, so the old release may have answered those waits.
    match distro {
        Rancher::Rke2 if target.place.pool.has(Role::ControlPlane) => {
            steps.push(api_is_upgraded(target));
            steps.push(point_of_no_return());
            steps.push(service_is_ready(service, target));
        }
        Rancher::Rke2 => {
            steps.push(service_is_ready(service, target));
            steps.push(point_of_no_return());
        }
        Rancher::K3s => {
            steps.push(point_of_no_return());
            if !target.scope.runs_openrc() {
                steps.push(service_is_ready(service, target));
            }
        }
    }
    let loopback = loopback(target.addresses.first().copied());
    steps.push(kubelet_is_healthy(
        service,
        &loopback,
        start_seconds(target),
    ));
    steps
}

/// A worker's Node and kubelet can both outlast a service that fails to start.
pub(super) fn service_is_ready(service: &str, target: &Target) -> Step {
    let is_active = step::argv(&["systemctl", "--quiet", "is-active", service], 30);
    let reason = format!("waiting for {service} to be ready");
    step::wait(
        "service",
        Kind::Command(is_active),
        reason,
        start_seconds(target),
    )
    .of_service(service)
}

/// A new API server may have written to etcd, even if the rest of RKE2 never becomes ready.
fn api_is_upgraded(target: &Target) -> Step {
    let service = Rancher::Rke2.service(target.place.pool);
    let release = install::version(target.place.spec);
    let script = include_str!("../../../scripts/rke2-is-upgraded.sh");
    let kubectl = Rancher::Rke2
        .api(target)
        .call(&["--request-timeout=5s"], 30);
    let check = api::through_script("is-upgraded", script, &[service, &release], kubectl);
    let reason = format!("waiting for {service} to run the API server of {release}");
    step::wait(
        "api-version",
        Kind::Command(check),
        reason,
        start_seconds(target),
    )
    .of_service(service)
}

pub(super) fn start_seconds(target: &Target) -> u32 {
    target
        .place
        .spec
        .kubernetes
        .start_timeout
        .map_or(START_SECONDS, |span| span.seconds)
}

/// Waits for what the service should bring about. A start that waited for the service itself
/// would have no time limit.
pub(super) fn come_up(distro: Rancher, target: &Target) -> Vec<Step> {
    let place = target.place;
    let service = distro.service(place.pool);
    let wait = |name: &str, goal: &str, check: Kind| {
        let reason = format!("waiting for {service} to {goal}");
        step::wait(name, check, reason, start_seconds(target)).of_service(service)
    };
    let mut steps = Vec::new();
    if place.pool.has(Role::Etcd) {
        let members = observe::member_list(distro, place.spec);
        steps.push(wait("etcd", "be a voting member of etcd", members));
    }
    if place.pool.has(Role::ControlPlane) {
        let readyz = distro
            .api(target)
            .call(&["--request-timeout=5s", "get", "--raw=/readyz"], 30);
        steps.push(wait("api", "serve the API", Kind::Command(readyz)));
    }
    if !place.pool.is_server() {
        let own_node = distro.api_of(place, None).node(place.name);
        steps.push(wait("node", "register its Node", own_node));
    }
    steps
}

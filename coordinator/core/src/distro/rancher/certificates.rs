//! Where the certificates of RKE2 and k3s are, and the steps that renew them.

use muster_proto::v1::Step;
use muster_proto::v1::service_step::Verb;

use super::{Rancher, install, tasks};
use crate::distro::api::CALL_SECONDS;
use crate::distro::certificates::{CertificateFile, marked_as_renewal};
use crate::distro::{Target, kubelet_is_healthy, loopback};
use crate::model::CertificateKind::{Ca, Leaf};
use crate::render::step::{self, StepExt};
use crate::spec::Pool;

/// The other certificates of a worker are issued together with these.
const OF_WORKER: &[CertificateFile] = &[
    ("agent/client-kubelet.crt", Leaf),
    ("agent/serving-kubelet.crt", Leaf),
];
const OF_SERVER: &[CertificateFile] = &[
    ("server/tls/server-ca.crt", Ca),
    ("server/tls/client-ca.crt", Ca),
    ("server/tls/request-header-ca.crt", Ca),
    ("server/tls/etcd/server-ca.crt", Ca),
    ("server/tls/etcd/peer-ca.crt", Ca),
    ("server/tls/serving-kube-apiserver.crt", Leaf),
    ("server/tls/client-kube-apiserver.crt", Leaf),
    ("server/tls/client-admin.crt", Leaf),
    ("server/tls/client-supervisor.crt", Leaf),
    ("server/tls/client-controller.crt", Leaf),
    ("server/tls/client-scheduler.crt", Leaf),
    ("server/tls/client-auth-proxy.crt", Leaf),
    ("server/tls/etcd/client.crt", Leaf),
    ("server/tls/etcd/server-client.crt", Leaf),
    ("server/tls/etcd/peer-server-client.crt", Leaf),
    ("agent/client-kubelet.crt", Leaf),
    ("agent/serving-kubelet.crt", Leaf),
];

pub fn files(pool: &Pool) -> &'static [CertificateFile] {
    if pool.is_server() {
        OF_SERVER
    } else {
        OF_WORKER
    }
}

/// A worker gets new certificates at every start. A server keeps those that have more than 120 days
/// left, unless `certificate rotate` has taken them away. Pods outlive the service's restart.
pub fn renew(distro: Rancher, target: &Target) -> Vec<Step> {
    let place = target.place;
    let service = distro.service(place.pool);
    let mut steps = Vec::new();
    // This comes before the stop, so that its failure leaves the server running.
    if place.pool.is_server() {
        let program = install::program(distro, place);
        let data_dir = format!("--data-dir={}", distro.data(place));
        let words = [&program, "certificate", "rotate", &data_dir];
        steps.push(step::command("rotate-certificates", &words, CALL_SECONDS));
    }
    // With a step that runs once, no agent of any release ends the task between these two.
    steps.push(step::service(service, Verb::Stop).once());
    steps.push(step::service(service, Verb::Restart));
    steps.extend(tasks::come_up(distro, target));
    if !target.scope.runs_openrc() {
        steps.push(tasks::service_is_ready(service, target));
    }
    let loopback = loopback(target.addresses.first().copied());
    let seconds = tasks::start_seconds(target);
    steps.push(kubelet_is_healthy(service, &loopback, seconds));
    marked_as_renewal(steps)
}

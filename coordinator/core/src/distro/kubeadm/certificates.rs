//! Where kubeadm's certificates are, and the steps that renew them.
//!
//! The steps go by the settings on the node's disk and not by the spec, whose changes may be held.

use muster_proto::v1::service_step::Verb;
use muster_proto::v1::{HttpRequest, Step, Text, check::Kind};

use super::{CA_FILE, SETTINGS_FILE, api_of, tasks};
use crate::distro::api::CALL_SECONDS;
use crate::distro::certificates::{CertificateFile, marked_as_renewal};
use crate::distro::{Target, kubelet_is_healthy, loopback, scratch_path};
use crate::model::CertificateKind::{Ca, Leaf, SelfRenewing};
use crate::model::{Credential, RenewalMethod};
use crate::render::API_PORT;
use crate::render::step::{self, StepExt};
use crate::spec::Pool;

pub const FOLDER: &str = "/etc/kubernetes";
/// It holds the kubelet's key too.
const KUBELET_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
/// The kubelet's service names this file, and uses it when its own credentials are not valid.
const BOOTSTRAP_KUBECONFIG: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
/// The kubelet pauses for up to five minutes before it starts a program again.
const START_SECONDS: u32 = 8 * 60;

const OF_WORKER: &[CertificateFile] = &[(KUBELET_CERTIFICATE, SelfRenewing)];
const OF_SERVER: &[CertificateFile] = &[
    ("pki/ca.crt", Ca),
    ("pki/etcd/ca.crt", Ca),
    ("pki/front-proxy-ca.crt", Ca),
    ("pki/apiserver.crt", Leaf),
    ("pki/apiserver-etcd-client.crt", Leaf),
    ("pki/apiserver-kubelet-client.crt", Leaf),
    ("pki/front-proxy-client.crt", Leaf),
    ("pki/etcd/server.crt", Leaf),
    ("pki/etcd/peer.crt", Leaf),
    ("pki/etcd/healthcheck-client.crt", Leaf),
    ("admin.conf", Leaf),
    ("super-admin.conf", Leaf),
    ("controller-manager.conf", Leaf),
    ("scheduler.conf", Leaf),
    // This has a certificate only on a founder whose kubelet had not stored its own in time.
    ("kubelet.conf", SelfRenewing),
    (KUBELET_CERTIFICATE, SelfRenewing),
];

pub fn files(pool: &Pool) -> &'static [CertificateFile] {
    if pool.is_server() {
        OF_SERVER
    } else {
        OF_WORKER
    }
}

/// Every step can be repeated.
pub fn renew(target: &Target, id: &str, method: &RenewalMethod) -> Vec<Step> {
    marked_as_renewal(match method {
        RenewalMethod::InTime => renew_server(target, Vec::new()),
        RenewalMethod::AfterExpiry => renew_server(target, sign_for_kubelet(target)),
        RenewalMethod::Bootstrap(credential) => bootstrap_kubelet(target, id, credential),
    })
}

fn renew_server(target: &Target, for_kubelet: Vec<Step>) -> Vec<Step> {
    let renew = include_str!("../../../scripts/kubeadm-renew.sh");
    let restart = include_str!("../../../scripts/kubeadm-restart-control-plane.sh");
    let readyz = api_of(target.address).call(&["--request-timeout=5s", "get", "--raw=/readyz"], 30);
    let reason = "waiting for the API server to be ready with its new certificates".to_owned();

    let mut steps = vec![step::script(
        "renew-certificates",
        renew,
        &[SETTINGS_FILE],
        CALL_SECONDS,
    )];
    steps.extend(for_kubelet);
    steps.extend([
        // Only a kubelet that works starts the programs again.
        kubelet_is_healthy("kubelet", &loopback(None), CALL_SECONDS),
        step::script("restart-control-plane", restart, &[], START_SECONDS),
        step::wait("api", Kind::Command(readyz), reason, START_SECONDS),
    ]);
    steps
}

/// The restart also makes the kubelet forget its pauses for the programs that kept failing.
fn sign_for_kubelet(target: &Target) -> Vec<Step> {
    let script = include_str!("../../../scripts/kubeadm-sign-kubelet.sh");
    let arguments = [SETTINGS_FILE, target.place.name.as_str()];
    vec![
        step::script("sign-kubelet", script, &arguments, CALL_SECONDS),
        step::service("kubelet", Verb::Restart),
    ]
}

fn bootstrap_kubelet(target: &Target, id: &str, credential: &Credential) -> Vec<Step> {
    let token_file = scratch_path(id, "token");
    let token = Text::marking(&tasks::token(credential), &credential.secrets());
    let script = include_str!("../../../scripts/kubeadm-bootstrap-kubelet.sh");
    let arguments = [token_file.as_str(), BOOTSTRAP_KUBECONFIG];
    // The API shows this path only to a caller whose certificate it accepts.
    let as_kubelet = HttpRequest {
        url: format!("https://{}/api", target.endpoint.with_port(API_PORT)),
        ca_file: CA_FILE.to_owned(),
        certificate_file: KUBELET_CERTIFICATE.to_owned(),
        key_file: KUBELET_CERTIFICATE.to_owned(),
        timeout_ms: 5000,
        ..HttpRequest::default()
    };
    let reason = "waiting for the kubelet to get a new certificate; see `kubectl get csr`";
    vec![
        step::file(&token_file, token, 0o600).transient(),
        step::script("bootstrap-kubelet", script, &arguments, CALL_SECONDS),
        step::service("kubelet", Verb::Restart),
        step::wait(
            "certificate",
            Kind::Http(as_kubelet),
            reason.to_owned(),
            START_SECONDS,
        )
        .of_service("kubelet"),
        step::command(
            "end-bootstrap",
            &["rm", "-f", BOOTSTRAP_KUBECONFIG],
            CALL_SECONDS,
        ),
    ]
}

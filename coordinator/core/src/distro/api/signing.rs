//! Has the cluster sign a client certificate, through the CertificateSigningRequest API.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use muster_proto::v1::Step;
use serde_json::json;

use super::{Api, through_script};
use crate::distro::scratch_path;
use crate::model::SigningRequest;
use crate::render::step::{self, StepExt};

/// Long enough for the controller managers to elect another leader.
pub(crate) const SIGNING_SECONDS: u32 = 50;

impl Api {
    /// The task's output has two lines of Base64: the API's CA, and the new certificate. It goes
    /// through a file, since agents of the first release return no command's output.
    pub(crate) fn sign_certificate(&self, task: &str, request: &SigningRequest) -> Vec<Step> {
        let name = format!("muster-{task}");
        let pem = pem::Pem::new("CERTIFICATE REQUEST", request.pkcs10.clone());
        let manifest = json!({
            "apiVersion": "certificates.k8s.io/v1",
            "kind": "CertificateSigningRequest",
            "metadata": {"name": name},
            "spec": {
                "request": BASE64_STANDARD.encode(pem::encode(&pem)),
                "signerName": "kubernetes.io/kube-apiserver-client",
                "expirationSeconds": request.person.ttl().as_secs(),
                "usages": ["digital signature", "client auth"],
            },
        });
        let manifest_path = scratch_path(task, "request.json");
        let result_path = scratch_path(task, "signed");
        let sign = through_script(
            "sign-certificate",
            include_str!("../../../scripts/sign-certificate.sh"),
            &[&name, &manifest_path, &result_path],
            self.call(&["--request-timeout=10s"], SIGNING_SECONDS),
        );
        vec![
            step::file(&manifest_path, manifest.to_string(), 0o600).transient(),
            // The script fills this in. As a step's file, it is removed when the task ends.
            step::file(&result_path, String::new(), 0o600).transient(),
            step::run("sign-certificate", sign),
            step::read(&result_path),
        ]
    }
}

//! Kubeconfigs for single people. The lab has a real cluster sign them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use muster_tests::etcd_server::{EtcdServer, SPEC};
use muster_tests::loopback::Site;
use muster_tests::programs::Ran;
use rcgen::PublicKeyData;
use serde_json::Value;

use crate::{bare_spec, mode};

fn decoded(data: &Value) -> String {
    String::from_utf8(BASE64_STANDARD.decode(data.as_str().unwrap()).unwrap()).unwrap()
}

#[test]
fn a_person_gets_a_certificate_for_a_key_that_only_they_have() {
    let site = Site::serving(SPEC);
    let _server = EtcdServer::found(&site, "head-0");
    let words = "kubeconfig --user ada --group dev --group ops --ttl 2h --merge";
    let mut muster = site.command("muster");
    muster
        .env_remove("KUBECONFIG")
        .env("HOME", site.path("home"));
    let said = Ran::of(muster.args(words.split(' '))).ok();
    assert!(said.contains("Wrote the context ada@test"), "{said}");
    assert_eq!(mode(&site.path("home/.kube/config")), 0o600);

    let config: Value = serde_saphyr::from_str(&site.read("home/.kube/config")).unwrap();
    assert_eq!(config["current-context"], "ada@test");
    let cluster = &config["clusters"][0]["cluster"];
    assert_eq!(cluster["server"], "https://127.0.0.20:6443");
    assert_eq!(
        decoded(&cluster["certificate-authority-data"]),
        site.read("head-0/etc/kubernetes/pki/ca.crt")
    );
    let user = &config["users"][0]["user"];
    let key = rcgen::KeyPair::from_pem(&decoded(&user["client-key-data"])).unwrap();
    let certificate = pem::parse(decoded(&user["client-certificate-data"])).unwrap();
    let public_key = hex::encode(key.subject_public_key_info());
    assert!(hex::encode(certificate.contents()).contains(&public_key));
    site.shows(
        &["events"],
        &["asked for a kubeconfig that lasts 2h, for the user ada in the groups dev, ops"],
    );

    let mut muster = site.command("muster");
    muster.env("KUBECONFIG", "elsewhere");
    Ran::of(muster.args(["kubeconfig", "--user", "bob", "--merge"])).ok();
    assert!(site.read("elsewhere").contains("bob@test"));
}

#[test]
fn a_request_that_kubernetes_would_refuse_or_misread_is_refused_at_once() {
    let site = Site::offline(&bare_spec("{}"));
    for (words, complaint) in [
        ("--user ada --ttl 599s", "between 10m"),
        ("--user ada --ttl 366d", "between 10m"),
        ("--user ada --group system:masters", "keeps for itself"),
        ("--user system:node:a", "keeps for itself"),
        ("--user a\nb", "control character"),
        ("--user=", "it is empty"),
        (&format!("--user {}", "a".repeat(400)), "400 characters"),
        ("--group dev", "--user"),
        ("--ttl 1h", "--user"),
    ] {
        let words = Vec::from_iter(["kubeconfig"].into_iter().chain(words.split(' ')));
        site.muster(&words).fails(2, complaint);
    }
}

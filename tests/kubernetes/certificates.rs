//! Certificates of a few minutes are renewed in time, and then too late: on real kubeadm, and the
//! same on the stand-ins for RKE2 and k3s.

use std::time::{Duration, Instant};

use muster_tests::calls;
use muster_tests::lab::{LIMIT, Lab, Machine};
use muster_tests::release::Release;
use muster_tests::web::Web;
use muster_tests::{example, until};
use serde_json::{Value, json};

use crate::{HEADS, LB, WORKERS, expect};

const WORKER: Machine = WORKERS[0];
const NODES: [Machine; 4] = [HEADS[0], HEADS[1], HEADS[2], WORKER];
const LIFETIME: Duration = Duration::from_secs(4 * 60);
const RENEWALS: usize = 3;

fn certificates(lab: &Lab) -> Result<Value, String> {
    let listed = lab.muster(&["certs", "-o", "json"]).result()?;
    Ok(serde_json::from_str(&listed).unwrap())
}

/// The ends of a node's certificates, other than its CAs.
fn ends_on(list: &Value, node: Machine) -> Vec<u64> {
    let all = list["certificates"].as_array().unwrap().iter();
    let own = all.filter(|it| it["node"] == node.name && it["kind"] != "ca");
    own.map(|it| it["ends_ms"].as_u64().unwrap()).collect()
}

/// The kubeconfig that muster hands out expires with the rest, so the client gets a token.
fn use_a_service_account(lab: &Lab) {
    let kubectl = |words: &str| lab.kubectl(&Vec::from_iter(words.split(' '))).ok();
    kubectl("create serviceaccount client");
    kubectl(
        "create clusterrolebinding client --clusterrole=cluster-admin --serviceaccount=default:client",
    );
    let token = kubectl("create token client --duration=2h");
    kubectl(&format!(
        "config set-credentials client --token={}",
        token.trim()
    ));
    kubectl("config set-context --current --user=client");
}

/// This changes if the pod is evicted, or its container is restarted.
fn pod_state(lab: &Lab) -> (Value, Value) {
    let pod = expect::get(lab, &["pod", "witness"]);
    let container = &pod["status"]["containerStatuses"][0]["containerID"];
    assert!(container.is_string(), "{pod}");
    (pod["metadata"]["uid"].clone(), container.clone())
}

/// Returns once every node's certificates have been replaced often enough, and none has expired.
fn outlive_renewals(lab: &Lab, first: &Value) {
    let mut ends = NODES.map(|node| Vec::from_iter(ends_on(first, node).into_iter().min()));
    let started = Instant::now();
    while ends.iter().any(|of_node| of_node.len() <= RENEWALS) {
        assert!(
            started.elapsed() < LIFETIME * 4,
            "{ends:?}\n{}",
            lab.muster(&["status"]).ok()
        );
        std::thread::sleep(Duration::from_secs(5));
        let list = certificates(lab).unwrap();
        for (node, seen) in NODES.iter().zip(&mut ends) {
            let Some(end) = ends_on(&list, *node).into_iter().min() else {
                continue;
            };
            assert!(
                end > list["now_ms"].as_u64().unwrap(),
                "{} has an expired certificate\n{}{}",
                node.name,
                lab.muster(&["status"]).ok(),
                lab.muster(&["events"]).ok()
            );
            // A renewal moves the end by about half a lifetime. A kubelet's own may move it by less.
            let is_renewal = |last: &u64| end > last + LIFETIME.as_secs() * 1000 / 3;
            if seen.last().is_none_or(is_renewal) {
                seen.push(end);
            }
        }
    }
}

/// The worker is off meanwhile, since kubeadm's kubelet would renew its own certificate.
fn expire(lab: &Lab) {
    let worker_ends = ends_on(&certificates(lab).unwrap(), WORKER);
    lab.power("power-cut", WORKER);
    until(LIFETIME * 2, || {
        std::thread::sleep(Duration::from_secs(3));
        let list = certificates(lab)?;
        let is_past = |end: &u64| *end < list["now_ms"].as_u64().unwrap();
        let has_expired = |head: &Machine| ends_on(&list, *head).iter().any(is_past);
        let is_over = HEADS.iter().all(has_expired) && worker_ends.iter().all(is_past);
        is_over.then_some(()).ok_or(list.to_string())
    });
    lab.power("power-on", WORKER);
    // This one has to start from nothing but expired certificates.
    lab.power("power-cut", HEADS[2]);
    lab.power("power-on", HEADS[2]);
    for node in NODES {
        lab.node(node, "waiting", "expired at");
    }
    let call = lab.kubectl(&["--request-timeout=5s", "get", "nodes"]);
    assert!(
        call.result().is_err(),
        "the API has outlived its certificates"
    );
    println!("{}", lab.muster(&["status"]).ok());
}

fn live(lab: &Lab, distro: &str, mut spec: Value) {
    spec["certificates"] = json!({"renew": "automatic"});
    spec["pools"]["workers"] = json!({"roles": ["worker"]});
    lab.boot(&[&NODES[..], &[LB]].concat(), "cloud-config");
    example::apply(lab, &spec);
    for node in NODES {
        until(LIMIT * 2, || {
            let list = certificates(lab)?;
            ends_on(&list, node).pop().ok_or(list.to_string())
        });
    }
    let first = certificates(lab).unwrap();
    println!("{}", lab.muster(&["certs"]).ok());
    // `muster wait` would also wait for a pause between the renewals.
    lab.write(
        "kubeconfig",
        until(LIMIT, || lab.muster(&["kubeconfig"]).result()),
    );
    use_a_service_account(lab);

    let started = Instant::now();
    let failed = calls::count_failed(lab, &format!("{distro}, {RENEWALS} renewals"), || {
        expect::a_pod_runs(lab, "witness");
        let pod = pod_state(lab);
        outlive_renewals(lab, &first);
        spec["certificates"]["renew"] = json!("manual");
        example::apply(lab, &spec);
        lab.muster(&["wait", "--timeout", "3m"]).ok();
        assert_eq!(pod_state(lab), pod);
    });
    let events = lab.muster(&["events"]).ok();
    println!(
        "{events}{distro}: the renewals took {:.0?}",
        started.elapsed()
    );
    assert!(!events.contains("drained"));

    expire(lab);
    let started = Instant::now();
    println!("{}", lab.muster(&["certs", "renew"]).ok());
    lab.wait_for(LIMIT);
    println!("{distro}: revived in {:.0?}", started.elapsed());
    println!("{}", lab.muster(&["certs", "-o", "wide"]).ok());
    expect::ready_nodes(lab, &NODES);
    expect::a_pod_runs(lab, "after-the-revival");
    assert_eq!(failed, 0, "calls failed during the renewals");
}

#[test]
fn kubeadm_short_certificates_outlive_three_renewals_and_are_revived_after_they_expire() {
    let lab = Lab::start();
    let mut spec = example::of_the_lab(&lab);
    let lifetime = format!("{}s", LIFETIME.as_secs());
    let cluster = &mut spec["kubernetes"]["config"]["ClusterConfiguration"];
    cluster["certificateValidityPeriod"] = json!(lifetime);
    // RSA keys would take a small machine most of a renewal's time.
    cluster["encryptionAlgorithm"] = json!("ECDSA-P256");
    let of_kubelets = json!({"name": "cluster-signing-duration", "value": lifetime});
    cluster["controllerManager"] = json!({"extraArgs": [of_kubelets]});
    live(&lab, "kubeadm", spec);
}

fn live_on_the_stand_in(distro: &'static str) {
    let lab = Lab::start();
    let web = Web::start(&lab);
    lab.bake(
        "/etc/standin-certificate-seconds",
        &LIFETIME.as_secs().to_string(),
    );
    let mut spec = example::of_the_lab(&lab);
    spec["kubernetes"] = json!({"config": {}, "start-timeout": "3m"});
    Release::stand_in(&lab, distro, 1).mirror(&web, &mut spec);
    live(&lab, distro, spec);
}

#[test]
fn rke2_short_certificates_outlive_three_renewals_and_are_revived_after_they_expire() {
    live_on_the_stand_in("rke2");
}

#[test]
fn k3s_short_certificates_outlive_three_renewals_and_are_revived_after_they_expire() {
    live_on_the_stand_in("k3s");
}

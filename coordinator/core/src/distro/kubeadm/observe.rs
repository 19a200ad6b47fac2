//! The probes for a kubeadm node, and what their values mean.

use muster_proto::v1::{HttpRequest, Probe, check::Kind};
use serde::Deserialize;

use super::{CA_FILE, ETCD_DATA, KUBELET_KUBECONFIG, STAGE_FILE, api_of, programs};
use crate::distro::{CA_PROBE, ETCD_HEALTH_PROBE, ETCD_PROBE, Watch, peer_address, stage};
use crate::model::{EtcdMember, Membership, Probes};
use crate::render::{probe, step};
use crate::spec::{Spec, Version};

const ETCD_DATA_PROBE: &str = "etcd-data";
const KUBELET_PROBE: &str = "kubelet-kubeconfig";
const VERSION_PROBE: &str = "kubeadm-version";
const VERSION_INTERVAL_MS: u32 = 3000;
const ALARM_INTERVAL_MS: u32 = 5000;

/// A call to the local etcd's JSON gateway, which spares the image an `etcdctl`.
pub fn etcd_request(call: &str, body: String) -> HttpRequest {
    HttpRequest {
        body,
        ..local_etcd(&format!("v3/cluster/member/{call}"))
    }
}

fn local_etcd(path: &str) -> HttpRequest {
    HttpRequest {
        url: format!("https://127.0.0.1:2379/{path}"),
        body: String::new(),
        ca_file: "/etc/kubernetes/pki/etcd/ca.crt".into(),
        certificate_file: "/etc/kubernetes/pki/etcd/healthcheck-client.crt".into(),
        key_file: "/etc/kubernetes/pki/etcd/healthcheck-client.key".into(),
        timeout_ms: 5000,
        line_prefix: String::new(),
    }
}

pub fn probes(watch: &Watch) -> Vec<Probe> {
    let mut probes = vec![
        probe::read(CA_PROBE, CA_FILE),
        probe::read(stage::PROBE, STAGE_FILE),
        probe::exists(ETCD_DATA_PROBE, ETCD_DATA),
        probe::exists(KUBELET_PROBE, KUBELET_KUBECONFIG),
    ];
    let interval = watch.pace.interval_ms();
    if watch.place.spec.kubernetes.start && (watch.outdated || !watch.place.member) {
        probes.push(probe::new(
            VERSION_PROBE,
            Kind::Command(step::argv(&["kubeadm", "version", "-o", "short"], 30)),
            VERSION_INTERVAL_MS,
        ));
    }
    if watch.place.pool.is_server() {
        let list = etcd_request("list", r#"{"linearizable":true}"#.to_owned());
        probes.push(Probe {
            heartbeat: true,
            ..probe::new(ETCD_PROBE, Kind::Http(list), interval)
        });
    }
    if watch.place.pool.is_server() && watch.place.member {
        // The member list comes through an alarm, and the API's readiness does too.
        let health = local_etcd("health?serializable=true");
        probes.push(probe::new(
            ETCD_HEALTH_PROBE,
            Kind::Http(health),
            ALARM_INTERVAL_MS,
        ));
    }
    probes.extend(watch.observer.map(|own| api_of(own).nodes_probe(watch)));
    probes
}

pub fn membership(probes: Probes) -> Result<Membership, String> {
    let names = [CA_PROBE, stage::PROBE, ETCD_DATA_PROBE, KUBELET_PROBE];
    if let Some(error) = probes.first_error(&names) {
        return Err(error.to_owned());
    }
    let [Some(ca), Some(stage), Some(etcd), Some(kubelet)] = names.map(|name| probes.known(name))
    else {
        return Ok(Membership::Unknown);
    };
    if ca.is_none() && etcd.is_none() && kubelet.is_none() {
        return Ok(Membership::Blank);
    }
    stage::check(stage)?;
    stage::membership(stage, ca, kubelet.is_some()).ok_or_else(|| {
        format!(
            "it has Kubernetes data but no CA in {CA_FILE}; `muster node reset` deletes the data"
        )
    })
}

/// How much of two versions must be equal.
#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    Minor,
    Patch,
}

/// Whether the node's kubeadm, and so its kubelet, is of the spec's version. `None` while that is
/// not known.
pub fn has_programs(spec: &Spec, probes: Probes, precision: Precision) -> Option<bool> {
    let printed = probes.found(VERSION_PROBE)?;
    // A vendor's build may number itself in its own way, and then counts as right.
    let Ok(found) = printed.trim().parse::<Version>() else {
        return Some(true);
    };
    let Some(wanted) = &spec.kubernetes.version else {
        return Some(true);
    };
    let has_same_minor = found.major == wanted.major && found.minor == wanted.minor;
    Some(has_same_minor && (precision == Precision::Minor || found.patch == wanted.patch))
}

/// kubeadm deploys only its own minor version.
pub fn is_fit(spec: &Spec, probes: Probes) -> Result<bool, String> {
    if let Some(error) = probes.first_error(&[VERSION_PROBE]) {
        return Err(error.to_owned());
    }
    match has_programs(spec, probes, Precision::Minor) {
        Some(false) if !programs::may_download(spec) => Err(format!(
            "the image has kubeadm {}, and its minor version must match the spec's",
            probes.complaint(VERSION_PROBE).trim()
        )),
        Some(true) => Ok(true),
        Some(false) | None => Ok(false),
    }
}

pub fn etcd_members(probes: Probes) -> Option<Vec<EtcdMember>> {
    #[derive(Deserialize)]
    struct List {
        members: Vec<Member>,
    }
    #[derive(Deserialize)]
    struct Member {
        #[serde(rename = "ID")]
        id: String,
        #[serde(default)]
        name: String,
        #[serde(default, rename = "peerURLs")]
        peer_urls: Vec<String>,
        #[serde(default, rename = "isLearner")]
        learner: bool,
    }
    let list: List = serde_json::from_str(probes.found(ETCD_PROBE)?).ok()?;
    let read = |Member {
                    id,
                    name,
                    peer_urls,
                    learner,
                }| {
        Some(EtcdMember {
            id: id.parse().ok()?,
            name,
            address: peer_address(&peer_urls),
            learner,
        })
    };
    list.members.into_iter().map(read).collect()
}

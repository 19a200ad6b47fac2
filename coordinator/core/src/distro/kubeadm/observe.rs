//! The probes for a kubeadm node, and what their values mean.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use muster_proto::NodeName;
use muster_proto::v1::{CommandStep, HttpRequest, Probe, check::Kind};
use serde::Deserialize;

use super::{
    ADMIN_KUBECONFIG, CA_FILE, ETCD_DATA, KUBELET_KUBECONFIG, LABELS_ANNOTATION, STAGE_FILE, stage,
};
use crate::distro::{CA_PROBE, ETCD_PROBE, NODES_PROBE, Watch, ca_in};
use crate::model::{EtcdMember, KubeNode, Kubelet, Membership, Probes};
use crate::render::{API_PORT, probe, step};
use crate::spec::{Spec, Version};

const STAGE_PROBE: &str = "stage";
const ETCD_DATA_PROBE: &str = "etcd-data";
const KUBELET_PROBE: &str = "kubelet-kubeconfig";
const VERSION_PROBE: &str = "kubeadm-version";
const VERSION_INTERVAL_MS: u32 = 3000;
/// One line a node: name, labels' digest, Ready status and message. A kubelet writes the last
/// three, so they are quoted: a line break in one must not forge a line for another node.
const NODE_ROWS: &str = concat!(
    r#"{{range .items}}{{.metadata.name}}{{"\t"}}"#,
    r#"{{with .metadata.annotations}}{{with index . "ANNOTATION"}}{{printf "%.20q" .}}{{end}}{{end}}{{"\t"}}"#,
    r#"{{range .status.conditions}}{{if eq .type "Ready"}}{{printf "%.20q\t%.300q" .status (or .message "")}}{{end}}{{end}}"#,
    r#"{{"\n"}}{{end}}"#,
);

/// A call to the local etcd's JSON gateway, which spares the image an `etcdctl`.
pub fn etcd_request(call: &str, body: String) -> HttpRequest {
    HttpRequest {
        url: format!("https://127.0.0.1:2379/v3/cluster/member/{call}"),
        body,
        ca_file: "/etc/kubernetes/pki/etcd/ca.crt".into(),
        certificate_file: "/etc/kubernetes/pki/etcd/healthcheck-client.crt".into(),
        key_file: "/etc/kubernetes/pki/etcd/healthcheck-client.key".into(),
        timeout_ms: 5000,
    }
}

/// Asks the server's own API, so that the cluster is still seen when its load balancer is down.
pub fn kubectl(server: IpAddr, words: &[&str], timeout_seconds: u32) -> CommandStep {
    let server = format!("--server=https://{}", SocketAddr::new(server, API_PORT));
    step::argv(
        &[&["kubectl", "--kubeconfig", ADMIN_KUBECONFIG, &server], words].concat(),
        timeout_seconds,
    )
}

pub fn probes(watch: &Watch) -> Vec<Probe> {
    let mut probes = vec![
        probe::read(CA_PROBE, CA_FILE),
        probe::read(STAGE_PROBE, STAGE_FILE),
        probe::exists(ETCD_DATA_PROBE, ETCD_DATA),
        probe::exists(KUBELET_PROBE, KUBELET_KUBECONFIG),
    ];
    let interval = watch.pace.interval_ms();
    if watch.spec.kubernetes.start && !matches!(watch.membership, Membership::Member { .. }) {
        probes.push(probe::new(
            VERSION_PROBE,
            Kind::Command(step::argv(&["kubeadm", "version", "-o", "short"], 30)),
            VERSION_INTERVAL_MS,
        ));
    }
    if watch.pool.is_server() {
        let list = etcd_request("list", r#"{"linearizable":true}"#.to_owned());
        probes
            .push(Probe { heartbeat: true, ..probe::new(ETCD_PROBE, Kind::Http(list), interval) });
    }
    if let Some(address) = watch.observer {
        let output =
            format!("--output=go-template={}", NODE_ROWS.replace("ANNOTATION", LABELS_ANNOTATION));
        let list = kubectl(address, &["--request-timeout=20s", "get", "nodes", &output], 30);
        probes.push(Probe {
            heartbeat: true,
            ..probe::new(NODES_PROBE, Kind::Command(list), 2 * interval)
        });
    }
    probes
}

pub fn membership(probes: Probes) -> Result<Membership, String> {
    let names = [CA_PROBE, STAGE_PROBE, ETCD_DATA_PROBE, KUBELET_PROBE];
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
    let mut words = stage.unwrap_or_default().split_whitespace();
    Ok(match (words.next(), ca_in(ca)) {
        (Some(word @ (stage::FOUNDING | stage::FOUNDED)), ca) => {
            let settings = words.next().and_then(|digest| digest.parse().ok());
            Membership::Founding { ca, finished: word == stage::FOUNDED, settings }
        }
        (Some(stage::JOINING), ca) => Membership::Joining { ca, kubelet: kubelet.is_some() },
        (_, Some(ca)) => Membership::Member { ca },
        (_, None) => {
            return Err(format!(
                "it has Kubernetes data but no CA in {CA_FILE}; `muster node reset` deletes the data"
            ));
        }
    })
}

/// kubeadm deploys only its own minor version, and the kubelet comes in the same image.
pub fn is_fit(spec: &Spec, probes: Probes) -> Result<bool, String> {
    let Some(found) = probes.found(VERSION_PROBE) else {
        return probes
            .first_error(&[VERSION_PROBE])
            .map_or(Ok(false), |error| Err(error.to_owned()));
    };
    let minor = |version: &Version| (version.major, version.minor);
    match (found.trim().parse::<Version>(), &spec.kubernetes.version) {
        (Ok(found), Some(wanted)) if minor(&found) != minor(wanted) => Err(format!(
            "the image has kubeadm {found} and the spec asks for {wanted}, but their minor versions must match"
        )),
        // A vendor's build may number itself in its own way, and kubeadm has checks of its own.
        _ => Ok(true),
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
    let address =
        |url: &String| Some(url.strip_prefix("https://")?.parse::<SocketAddr>().ok()?.ip());
    let read = |Member { id, name, peer_urls, learner }| {
        Some(EtcdMember {
            id: id.parse().ok()?,
            name,
            address: peer_urls.iter().find_map(address),
            learner,
        })
    };
    list.members.into_iter().map(read).collect()
}

pub fn nodes(probes: Probes) -> Option<BTreeMap<NodeName, KubeNode>> {
    let read = |line: &str| {
        let mut columns = line.split('\t').map(|column| column.trim_matches('"'));
        let [name, labelled, status, message] =
            std::array::from_fn(|_| columns.next().unwrap_or_default());
        let kubelet = match status {
            "True" => Kubelet::Ready,
            "Unknown" => Kubelet::Silent,
            _ => Kubelet::NotReady(message.to_owned()),
        };
        Some((name.parse().ok()?, KubeNode { kubelet, labelled: labelled.to_owned() }))
    };
    Some(probes.found(NODES_PROBE)?.lines().filter_map(read).collect())
}

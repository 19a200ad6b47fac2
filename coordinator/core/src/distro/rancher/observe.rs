//! The probes for an RKE2 or k3s node, and what their values mean.

use muster_proto::v1::{HttpRequest, LogOptions, Probe, check::Kind};
use serde::Deserialize;

use super::{Rancher, install, token};
use crate::distro::{
    CA_PROBE, ETCD_HEALTH_PROBE, ETCD_PROBE, Place, Target, Watch, api, ca_in, loopback,
    peer_address, stage,
};
use crate::model::{EtcdMember, Kubelet, Membership, Probes, Reason};
use crate::render::probe;
use crate::spec::{Role, Spec};

/// A file in the distro's config folder. Where muster starts nothing, it says whether the node was
/// made the founder, for a coordinator that has lost its store.
pub const PART_FILE: &str = "muster-part";
pub const STAGE_FILE: &str = "muster-stage";
pub const FOUNDER: &str = "founder\n";
/// Holds [`stage::FOUNDED`] once the founder is up. A reboot forgets that, as it does the service.
pub const FOUNDED_FILE: &str = "/run/muster-founded";

const PART_PROBE: &str = "part";
const FOUNDED_PROBE: &str = "founded";
const ETCD_DATA_PROBE: &str = "etcd-data";
const KUBELET_PROBE: &str = "kubelet-certificate";
const OWN_NODE_PROBE: &str = "own-node";
/// In workers-only mode each worker reads its own Node, so a ready one does that seldom.
const READY_NODE_INTERVAL_MS: u32 = 30_000;
const UNREADY_NODE_INTERVAL_MS: u32 = 2000;

/// The supervisor and its etcd client log these for each request for the member list that fails.
const CAUSED_BY_MEMBER_LIST: [&str; 3] = [
    " 500 response to 127.0.0.1:",
    " 500 response to [::1]:",
    "retrying of unary invoker failed",
];

pub fn log_options(distro: Rancher, place: Place) -> LogOptions {
    let mut options = LogOptions::default();
    if place.pool.has(Role::Etcd) {
        options.ignored = CAUSED_BY_MEMBER_LIST.map(str::to_owned).into();
    }
    // k3s's kubelet is part of its service. RKE2's own log says only that its kubelet has exited.
    if distro == Rancher::Rke2 {
        options
            .files
            .push(format!("{}/agent/logs/kubelet.log", distro.data(place)));
    }
    options
}

pub fn has_lost_etcd_data(probes: Probes) -> bool {
    probes.known(ETCD_DATA_PROBE) == Some(None)
}

fn local(spec: &Spec, scheme: &str, port: u16, path: &str) -> Kind {
    let loopback = loopback(
        spec.kubernetes
            .service_cidrs
            .first()
            .map(|range| range.addr()),
    );
    Kind::Http(HttpRequest {
        url: format!("{scheme}://{}{path}", loopback.with_port(port)),
        timeout_ms: 5000,
        ..HttpRequest::default()
    })
}

/// The supervisor reads the list through the quorum, and a learner cannot give it.
pub fn member_list(distro: Rancher, spec: &Spec) -> Kind {
    local(spec, "https", distro.supervisor_port(), "/db/info")
}

pub fn probes(distro: Rancher, watch: &Watch) -> Vec<Probe> {
    let place = watch.place;
    let interval = watch.pace.interval_ms();
    let data = distro.data(place);
    let starts = place.spec.kubernetes.start;
    let ca = if place.pool.is_server() {
        "server/tls/server-ca.crt"
    } else {
        "agent/server-ca.crt"
    };
    let mut probes = vec![
        probe::read(CA_PROBE, &format!("{data}/{ca}")),
        probe::read(stage::PROBE, &distro.etc(STAGE_FILE)),
        probe::read(FOUNDED_PROBE, FOUNDED_FILE),
        probe::exists(ETCD_DATA_PROBE, &format!("{data}/server/db/etcd/member")),
        probe::exists(KUBELET_PROBE, &format!("{data}/agent/client-kubelet.crt")),
    ];
    probes.extend(install::probes(distro));
    if !starts {
        probes.push(probe::read(PART_PROBE, &distro.etc(PART_FILE)));
    }
    if place.pool.has(Role::Etcd) {
        probes.push(probe::new(
            ETCD_HEALTH_PROBE,
            local(place.spec, "http", 2381, "/health"),
            interval,
        ));
        if starts {
            let members = probe::new(ETCD_PROBE, member_list(distro, place.spec), interval);
            probes.push(Probe {
                heartbeat: true,
                ..members
            });
        }
    }
    probes.extend(
        watch
            .observer
            .map(|own| distro.api_of(place, Some(own)).nodes_probe(watch)),
    );
    if place.spec.kubernetes.join.is_some() && matches!(watch.membership, Membership::Member { .. })
    {
        let interval = match own_kubelet(place.probes) {
            Some(Kubelet::Ready) => READY_NODE_INTERVAL_MS,
            _ => UNREADY_NODE_INTERVAL_MS,
        };
        let own_node = distro.api_of(place, None).node(place.name);
        probes.push(probe::new(OWN_NODE_PROBE, own_node, interval));
    }
    probes
}

pub fn membership(probes: Probes) -> Result<Membership, String> {
    let names = [
        CA_PROBE,
        stage::PROBE,
        FOUNDED_PROBE,
        ETCD_DATA_PROBE,
        KUBELET_PROBE,
    ];
    if let Some(error) = probes.first_error(&[&names[..], &[PART_PROBE]].concat()) {
        return Err(error.to_owned());
    }
    let [
        Some(ca),
        Some(stage),
        Some(founded),
        Some(etcd),
        Some(kubelet),
    ] = names.map(|name| probes.known(name))
    else {
        return Ok(Membership::Unknown);
    };
    // Setting a node's data aside leaves an empty line, which says the same as no file.
    let stage = stage.filter(|text| *text != "\n");
    stage::check(stage)?;
    let has_data = ca.is_some() || etcd.is_some() || kubelet.is_some();
    Ok(match stage::membership(stage, ca, kubelet.is_some()) {
        // Even without data: its service may be making some right now.
        Some(Membership::Founding { ca, settings, .. }) => Membership::Founding {
            ca,
            settings,
            finished: ca.is_some() && founded.map(str::trim) == Some(stage::FOUNDED),
        },
        // The same goes for a join, which its service goes on with when the task has ended.
        Some(joining @ Membership::Joining { .. }) => joining,
        Some(membership) if has_data => membership,
        // Someone is starting it by hand, or its CA has been taken away.
        _ if has_data => Membership::Joining {
            ca: None,
            kubelet: false,
        },
        _ if probes.found(PART_PROBE) == Some(FOUNDER) => Membership::Founding {
            ca: None,
            finished: false,
            settings: None,
        },
        _ => Membership::Blank,
    })
}

pub fn etcd_is_healthy(probes: Probes) -> bool {
    probes
        .0
        .get(ETCD_HEALTH_PROBE)
        .is_some_and(|value| value.http_status == 200)
}

pub fn etcd_members(probes: Probes) -> Option<Vec<EtcdMember>> {
    #[derive(Deserialize)]
    struct List {
        members: Vec<Member>,
    }
    /// Old releases make up a list without ids when etcd does not answer, which is refused here.
    #[derive(Deserialize)]
    struct Member {
        #[serde(rename = "ID")]
        id: u64,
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
        // A member's name is its node's, and a random suffix.
        let name = name
            .rsplit_once('-')
            .map_or(&*name, |(node, _)| node)
            .to_owned();
        EtcdMember {
            id,
            name,
            address: peer_address(&peer_urls),
            learner,
        }
    };
    Some(list.members.into_iter().map(read).collect())
}

fn own_kubelet(probes: Probes) -> Option<Kubelet> {
    let nodes = api::parse_nodes(probes.found(OWN_NODE_PROBE)?).ok()?;
    nodes.into_values().next().map(|node| node.kubelet)
}

/// In workers-only mode, what the cluster that the spec's token pins says of this worker.
pub fn kubelet_in_joined_cluster(target: &Target) -> Result<Kubelet, Reason> {
    let probes = target.place.probes;
    let token = token::given(
        target.scope.inputs,
        target.place.spec.kubernetes.token.as_ref(),
    );
    if let Some(pinned) = token.and_then(token::pinned)
        && let Some(ca) = probes.found(CA_PROBE)
        && pinned != token::ca_hash(ca)
    {
        return Err(Reason::Foreign {
            node: target.place.name.clone(),
            ca: ca_in(Some(ca)).map(|ca| ca.short()).unwrap_or_default(),
        });
    }
    own_kubelet(probes).ok_or_else(|| Reason::NodeUnread(probes.complaint(OWN_NODE_PROBE)))
}

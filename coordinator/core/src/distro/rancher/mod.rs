//! RKE2 and k3s, which share one config format. muster writes their config files.

mod keys;

use muster_proto::Host;
use muster_proto::v1::{HttpRequest, Impact, Probe, Step, Text, check::Kind};
use serde_json::{Value, json};

use super::{
    CA_PROBE, Distro, ETCD_PROBE, Lifecycle, Target, Watch, ca_in, comma_separated, labels,
};
use crate::model::{Membership, Probes};
use crate::render::haproxy::{self, Listener};
use crate::render::step::{self, StepExt};
use crate::render::{API_PORT, probe, settings};
use crate::spec::{Problem, Role, Spec};

const ETCD_DATA_PROBE: &str = "etcd-data";
const PART_PROBE: &str = "part";
const FOUNDER: &str = "founder\n";
const RKE2_SUPERVISOR_PORT: u16 = 9345;

pub struct Rancher {
    name: &'static str,
    first_build: &'static str,
    join_port: u16,
    listeners: &'static [Listener],
    /// Without `cluster-init`, a first k3s server uses SQLite and can take no other.
    needs_cluster_init: bool,
    workers_take_api_port: bool,
}

pub static RKE2: Rancher = Rancher {
    name: "rke2",
    first_build: "rke2r1",
    join_port: RKE2_SUPERVISOR_PORT,
    listeners: &[
        haproxy::API,
        Listener { name: "rke2-supervisor", port: RKE2_SUPERVISOR_PORT, health: "/ping" },
    ],
    needs_cluster_init: false,
    workers_take_api_port: true,
};

pub static K3S: Rancher = Rancher {
    name: "k3s",
    first_build: "k3s1",
    join_port: API_PORT,
    listeners: &[haproxy::API],
    needs_cluster_init: true,
    workers_take_api_port: false,
};

impl Rancher {
    /// Says whether the node was made the founder, for a coordinator that has lost its store.
    fn part_file(&self) -> String {
        format!("/etc/rancher/{}/muster-part", self.name)
    }

    fn node_config(&self, target: &Target) -> Value {
        let Target { spec, pool, .. } = target;
        let mut config = json!({"node-name": target.name, "node-ip": target.address});
        for (key, items) in
            [("node-label", json!(labels(pool, true))), ("node-taint", json!(pool.taints))]
        {
            if items != json!([]) {
                config[key] = items;
            }
        }
        if pool.is_server() {
            config["advertise-address"] = json!(target.address);
            config["tls-san"] = json!(target.certificate_names());
            config["cluster-cidr"] = json!(comma_separated(&spec.kubernetes.pod_cidrs));
            config["service-cidr"] = json!(comma_separated(&spec.kubernetes.service_cidrs));
            let control_plane =
                ["disable-apiserver", "disable-controller-manager", "disable-scheduler"];
            for (role, switches) in
                [(Role::Etcd, &["disable-etcd"][..]), (Role::ControlPlane, &control_plane)]
            {
                switches
                    .iter()
                    .filter(|_| !pool.has(role))
                    .for_each(|switch| config[switch] = json!(true));
            }
        }
        let mut own = spec.kubernetes.config.clone();
        own.retain(|key, value| {
            !value.is_null() && (pool.is_server() || !keys::is_for_servers(key))
        });
        settings::merge(&mut config, &Value::Object(own));
        settings::merge(&mut config, &json!(pool.config));
        config
    }

    /// A server without `server:` founds a cluster when it starts, so only the grant's holder gets
    /// such a file, and only until it is confirmed.
    fn join_config(&self, target: &Target) -> Text {
        let (server_token, agent_token) =
            (&target.secrets.server_token, &target.secrets.agent_token);
        let mut config = if target.pool.is_server() {
            json!({"token": server_token.expose(), "agent-token": agent_token.expose()})
        } else {
            json!({"token": agent_token.expose()})
        };
        // The endpoint leads to control-plane nodes, so one without etcd cannot start from it.
        let peer = target
            .etcd_peer
            .filter(|_| target.pool.is_server() && !target.pool.has(Role::Etcd))
            .map(Host::Ip);
        if !target.founder {
            config["server"] = json!(format!(
                "https://{}",
                peer.as_ref().unwrap_or(target.endpoint).with_port(self.join_port)
            ));
        } else if self.needs_cluster_init {
            config["cluster-init"] = json!(true);
        }
        Text::marking(&settings::yaml(&config), &[server_token, agent_token])
    }
}

impl Distro for Rancher {
    fn check(&self, spec: &Spec) -> Vec<Problem> {
        keys::check(self, spec)
    }

    fn listeners(&self) -> &'static [Listener] {
        self.listeners
    }

    /// The join file precedes the settings: a server that had only the other would found a cluster. It is read
    /// only by a node without data, so changing it disrupts nothing.
    fn prepare(&self, target: &Target) -> Vec<Step> {
        let dir = format!("/etc/rancher/{}/config.yaml.d", self.name);
        vec![
            step::file(
                &self.part_file(),
                if target.founder { FOUNDER } else { "joiner\n" }.to_owned(),
                0o644,
            ),
            step::file(&format!("{dir}/40-muster-join.yaml"), self.join_config(target), 0o600),
            step::file(
                &format!("{dir}/50-muster.yaml"),
                settings::yaml(&self.node_config(target)),
                0o600,
            )
            .impact(Impact::Restart),
        ]
    }

    fn probes(&self, watch: &Watch) -> Vec<Probe> {
        let own = [&watch.pool.config, &watch.spec.kubernetes.config]
            .into_iter()
            .find_map(|config| config.get("data-dir")?.as_str());
        let data = own.map_or_else(|| format!("/var/lib/rancher/{}", self.name), str::to_owned);
        let ca =
            if watch.pool.is_server() { "server/tls/server-ca.crt" } else { "agent/server-ca.crt" };
        let mut probes = vec![
            probe::read(CA_PROBE, &format!("{data}/{ca}")),
            probe::read(PART_PROBE, &self.part_file()),
            probe::exists(ETCD_DATA_PROBE, &format!("{data}/server/db/etcd/member")),
        ];
        if watch.pool.has(Role::Etcd) && matches!(watch.membership, Membership::Member { .. }) {
            let health = HttpRequest {
                url: "http://127.0.0.1:2381/health".into(),
                timeout_ms: 3000,
                ..HttpRequest::default()
            };
            probes.push(probe::new(ETCD_PROBE, Kind::Http(health), watch.pace.interval_ms()));
        }
        probes
    }

    fn membership(&self, probes: Probes) -> Result<Membership, String> {
        let names = [CA_PROBE, ETCD_DATA_PROBE, PART_PROBE];
        if let Some(error) = probes.first_error(&names) {
            return Err(error.to_owned());
        }
        let [Some(ca), Some(etcd), Some(part)] = names.map(|name| probes.known(name)) else {
            return Ok(Membership::Unknown);
        };
        Ok(match (ca, etcd, part) {
            (None, None, Some(FOUNDER)) => {
                Membership::Founding { ca: None, finished: false, settings: None }
            }
            (None, None, _) => Membership::Blank,
            _ => ca_in(ca).map_or(Membership::Joining { ca: None, kubelet: false }, |ca| {
                Membership::Member { ca }
            }),
        })
    }

    fn etcd_is_healthy(&self, probes: Probes) -> bool {
        probes.0.get(ETCD_PROBE).is_some_and(|value| value.http_status == 200)
    }

    fn admin_kubeconfig(&self) -> Option<String> {
        Some(format!("/etc/rancher/{0}/{0}.yaml", self.name))
    }

    fn founds_by_config(&self) -> bool {
        true
    }

    fn lifecycle(&self) -> Option<&dyn Lifecycle> {
        None
    }
}

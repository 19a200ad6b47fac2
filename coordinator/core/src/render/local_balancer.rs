//! The HAProxy that `endpoint.local` gives a node, through which its kubelet reaches the servers.
//!
//! It is the machine's packaged HAProxy service with its usual config file, so the system's own
//! service definition and its SELinux or AppArmor policy apply.

use std::net::SocketAddr;

use muster_proto::v1::service_step::Verb;
use muster_proto::v1::step::Action;
use muster_proto::v1::{RemoveStep, Step};
use serde_json::json;

use super::haproxy::{self, Backends, History};
use super::{API_PORT, step};
use crate::spec::{Pool, Role};

/// A server has its own API on [`API_PORT`].
const PORT: u16 = 6444;
const TEMPLATE: &str = include_str!("../../templates/haproxy-local.cfg");
/// In the journal of a node from its first config until its balancer is taken out of service.
pub const CONFIG_STEP: &str = "local-balancer:/etc/haproxy/haproxy.cfg";

/// The URL for the kubelets of this pool. A load balancer's kubelet uses the HAProxy that it has.
pub fn url(pool: &Pool) -> String {
    let port = if pool.has(Role::LoadBalancer) {
        API_PORT
    } else {
        PORT
    };
    format!("https://127.0.0.1:{port}")
}

pub(crate) fn steps(
    backends: &Backends,
    history: Option<History>,
) -> Result<Vec<Step>, minijinja::Error> {
    let servers = backends
        .iter()
        .map(|(name, ip)| json!({"name": name, "address": SocketAddr::new(*ip, API_PORT)}));
    let values = json!({
        "port": PORT,
        "health": haproxy::API.health,
        "servers": Vec::from_iter(servers),
    });
    let config = haproxy::with_history(super::template(TEMPLATE, &values)?, history);
    let file = Step {
        name: CONFIG_STEP.to_owned(),
        ..haproxy::config_file(config)
    };
    let mut steps = vec![step::wait_for_preparable("haproxy")];
    steps.extend(haproxy::put_into_service(file));
    Ok(steps)
}

/// The last of these takes [`CONFIG_STEP`] out of the journal.
pub fn stop() -> Vec<Step> {
    let remove = RemoveStep {
        path: haproxy::CONFIG_FILE.to_owned(),
    };
    vec![
        step::service("haproxy", Verb::Disable),
        step::service("haproxy", Verb::Stop),
        step::named(CONFIG_STEP.to_owned(), Action::Remove(remove)),
    ]
}

//! The variables that send a program through the HTTP proxy, and the cluster's own traffic past it.

use std::collections::BTreeSet;

use muster_proto::Host;
use muster_proto::v1::Text;

use super::step::Environment;
use super::templates::Scope;
use crate::model::Reason;

const ALWAYS: [&str; 6] = [
    "localhost",
    "127.0.0.1",
    "127.0.0.0/8",
    "::1",
    ".svc",
    ".cluster.local",
];
/// Stand for the nodes where the spec does not say which range they are in.
const PRIVATE_RANGES: [&str; 4] = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"];

/// Empty without a proxy. Programs differ in which case they read, so each name comes in both.
pub fn environment(scope: &Scope) -> Result<Environment, Reason> {
    let Some(proxy) = &scope.spec.network.proxy else {
        return Ok(Environment::new());
    };
    let mut variables = Environment::from([(
        "no_proxy".to_owned(),
        Text::from(bypassed(scope, &proxy.no_proxy)),
    )]);
    for (name, template) in [
        ("http_proxy", proxy.http.as_ref()),
        ("https_proxy", proxy.https.as_ref().or(proxy.http.as_ref())),
    ] {
        let Some(template) = template else { continue };
        let url = scope.render_word("the proxy's URL", template)?;
        if !["http://", "https://"]
            .iter()
            .any(|scheme| url.expose().starts_with(scheme))
        {
            return Err(Reason::Template {
                what: "the proxy's URL".into(),
                fault: "it must begin with http:// or https://".into(),
            });
        }
        variables.insert(name.to_owned(), url);
    }
    Ok(variables
        .into_iter()
        .flat_map(|(name, value)| [(name.to_uppercase(), value.clone()), (name, value)])
        .collect())
}

/// The value of `no_proxy`. It names no other node, so that it does not change as the cluster does.
fn bypassed(scope: &Scope, own: &[String]) -> String {
    let spec = scope.spec;
    let mut entries = BTreeSet::from(ALWAYS.map(str::to_owned));
    if spec.network.node_cidrs.is_empty() {
        entries.extend(PRIVATE_RANGES.map(str::to_owned));
    }
    for ranges in [
        &spec.network.node_cidrs,
        &spec.kubernetes.pod_cidrs,
        &spec.kubernetes.service_cidrs,
    ] {
        entries.extend(ranges.iter().map(ToString::to_string));
    }
    if let Some(endpoint) = &spec.endpoint.internal {
        entries.insert(endpoint.to_string());
    }
    entries.extend(spec.endpoint.floating.map(|address| address.to_string()));
    if let Some(join) = &spec.kubernetes.join {
        entries.insert(join.host.to_string());
    }
    if let Some(node) = &scope.node {
        entries.insert(node.name.to_string());
        if let Ok(address) = &node.address {
            entries.insert(address.to_string());
        }
        let coordinators = node
            .facts
            .coordinators
            .iter()
            .filter_map(|host| host.parse::<Host>().ok());
        entries.extend(coordinators.map(|host| host.to_string()));
    }
    for list in own {
        entries.extend(list.split(',').map(|entry| entry.trim().to_owned()));
    }
    Vec::from_iter(entries).join(",")
}

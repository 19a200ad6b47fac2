//! Which config keys are whose: muster's, the servers', or any node's.

use serde_json::Value;

use super::Rancher;
use crate::distro::{comma_separated, config_layers};
use crate::spec::{Problem, Role, Spec};

/// Keys that muster sets, and what to use instead.
const OWNED: [(&str, &str); 14] = [
    ("server", "set `endpoint.internal`"),
    ("token", "it comes from the secrets file"),
    ("token-file", "the token comes from the secrets file"),
    ("agent-token", "it comes from the secrets file"),
    ("agent-token-file", "the token comes from the secrets file"),
    ("cluster-init", "muster chooses the founder"),
    ("cluster-reset", "it is a one-off command, and would reset etcd at every start"),
    ("cluster-cidr", "set `kubernetes.pod-cidrs`"),
    ("service-cidr", "set `kubernetes.service-cidrs`"),
    ("node-name", "use `muster user-data --name`"),
    ("with-node-id", "a node has one name, here and in Kubernetes"),
    ("node-ip", "set `network.node-cidrs`"),
    ("disable-etcd", "set the pool's `roles`"),
    ("disable-apiserver", "set the pool's `roles`"),
];

/// Servers that differ in these refuse to join, or silently build different networks.
const CLUSTER_WIDE: [&str; 19] = [
    "cluster-dns",
    "cluster-domain",
    "cni",
    "disable",
    "disable-cloud-controller",
    "disable-helm-controller",
    "disable-kube-proxy",
    "disable-network-policy",
    "egress-selector-mode",
    "embedded-registry",
    "enable-servicelb",
    "flannel-backend",
    "flannel-external-ip",
    "flannel-ipv6-masq",
    "ingress-controller",
    "secrets-encryption",
    "secrets-encryption-provider",
    "supervisor-metrics",
    "system-default-registry",
];

/// Further keys that only a server takes, by how they begin. A k3s agent exits if it meets one.
const SERVER_PREFIXES: [&str; 27] = [
    "advertise-",
    "apiserver-",
    "cluster-",
    "datastore-",
    "default-local-storage-path",
    "disable-agent",
    "disable-controller-manager",
    "disable-scheduler",
    "etcd-arg",
    "etcd-disable-",
    "etcd-expose-",
    "etcd-s3",
    "etcd-snapshot-",
    "helm-",
    "https-listen-port",
    "kine-",
    "kube-apiserver-arg",
    "kube-cloud-controller-",
    "kube-controller-arg",
    "kube-controller-manager-arg",
    "kube-scheduler-arg",
    "prime",
    "service-node-port-range",
    "servicelb-",
    "supervisor-",
    "tls-san",
    "write-kubeconfig",
];

/// `key+` appends to `key`.
fn plain(key: &str) -> &str {
    key.trim_end_matches('+')
}

pub fn is_for_servers(key: &str) -> bool {
    CLUSTER_WIDE.contains(&plain(key))
        || SERVER_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
}

pub fn check(distro: &Rancher, spec: &Spec) -> Vec<Problem> {
    let name = distro.name;
    let mut problems = Vec::new();
    if let Some(version) = &spec.kubernetes.version
        && !version.build.as_ref().is_some_and(|build| build.starts_with(name))
    {
        let message = format!(
            "{version} is not a release of {name}; those look like v1.35.7+{}",
            distro.first_build
        );
        problems.push(Problem::error(&["kubernetes", "version"], message));
    }
    if spec.kubernetes.start {
        let message = format!(
            "this muster writes {name}'s config but does not install or start it, so no node turns ready; set `start: false`"
        );
        problems.push(Problem::warning(&["kubernetes", "start"], message));
    }
    for (pool_name, _) in spec
        .pools_with(Role::LoadBalancer)
        .filter(|(_, pool)| distro.workers_take_api_port && pool.has(Role::Worker))
    {
        let message = format!(
            "a worker of {name} listens on port 6443 too; give the load balancer its own pool"
        );
        problems.push(Problem::error(&["pools", pool_name.as_str(), "roles"], message));
    }
    for (pool_name, pool) in &spec.pools {
        for key in pool.labels.keys().filter(|key| !key.kubelet_may_set()).map(ToString::to_string)
        {
            let message =
                "a kubelet may not set this label, so it is left out; set it with kubectl";
            problems
                .push(Problem::warning(&["pools", pool_name.as_str(), "labels", &key], message));
        }
    }
    for (path, pool, settings) in config_layers(spec) {
        for (key, value) in settings {
            let cluster_value = spec.kubernetes.config.get(plain(key));
            let nested = |value: &Value| value.is_object() || value.is_array();
            let message = if let Some((_, instead)) =
                OWNED.iter().find(|(owned, _)| *owned == plain(key))
            {
                let ranges = [
                    ("cluster-cidr", &spec.kubernetes.pod_cidrs),
                    ("service-cidr", &spec.kubernetes.service_cidrs),
                ];
                match ranges.into_iter().find(|(owned, _)| *owned == plain(key)) {
                    Some((_, ranges)) => format!(
                        "this is {value} and the cluster has {}: {instead}",
                        comma_separated(ranges)
                    ),
                    None => format!("muster sets or forbids this key: {instead}"),
                }
            } else if value.is_object()
                || value.as_array().is_some_and(|items| items.iter().any(nested))
            {
                format!("{name} takes only a value or a list of values, such as [\"name=value\"]")
            } else if pool.is_some_and(|pool| !pool.is_server()) && is_for_servers(key) {
                "only servers take this key; move it to a server pool or to `kubernetes.config`"
                    .to_owned()
            } else if pool.is_some()
                && CLUSTER_WIDE.contains(&plain(key))
                && cluster_value != Some(value)
            {
                let theirs = cluster_value.map_or("the default".to_owned(), Value::to_string);
                format!(
                    "all servers must agree, but this is {value} and the cluster has {theirs}; set it in `kubernetes.config` only"
                )
            } else {
                continue;
            };
            problems.push(Problem::error(&[&path[..], &[key]].concat(), message));
        }
    }
    problems
}

//! The rules that hold whatever the distro.

use ipnet::IpNet;
use muster_proto::Host;

use super::{Endpoint, Infiniband, Pool, Problem, Proxy, Role, Share, Spec};

pub fn validate(spec: &Spec) -> Vec<Problem> {
    let mut problems = Vec::new();
    if spec.pools.is_empty() {
        problems.push(Problem::error(
            &["pools"],
            "there must be at least one pool",
        ));
    }
    for (name, pool) in &spec.pools {
        check_pool(name.as_str(), pool, &mut problems);
        check_hardware(spec, name.as_str(), pool, &mut problems);
    }
    super::validate_host::validate(spec, &mut problems);
    super::addons::validate(spec, &mut problems);
    super::snapshots::validate_storage(spec, &mut problems);
    super::endpoint::validate(spec, &mut problems);
    problems.extend(spec.artifacts.problems());
    if let Some(proxy) = &spec.network.proxy {
        check_proxy(proxy, &mut problems);
    }
    if spec.has_kubernetes() {
        if spec.kubernetes.version.is_none() {
            problems.push(Problem::error(
                &["kubernetes"],
                "`version` is missing; name an exact release",
            ));
        }
        if spec.kubernetes.join.is_some() {
            check_workers_only(spec, &mut problems);
        } else {
            check_servers(spec, &mut problems);
        }
        check_ranges(spec, &mut problems);
        check_address_space(spec, &mut problems);
    }
    problems
}

fn check_pool(name: &str, pool: &Pool, problems: &mut Vec<Problem>) {
    let mut refuse = |keys: &[&str], message: String| {
        problems.push(Problem::error(&[&["pools", name], keys].concat(), message))
    };
    if let Some(max) = pool.max.filter(|max| *max < pool.count) {
        refuse(
            &["max"],
            format!(
                "this admits {max}, but `count` waits for {}; raise `max`",
                pool.count
            ),
        );
    }
    if pool.has(Role::LoadBalancer) && pool.is_server() {
        refuse(
            &["roles"],
            "a load balancer and a server both need port 6443; give the load balancer its own pool"
                .into(),
        );
    }
    if pool.remove_after.is_some() && pool.is_infrastructure() {
        let message = "this is only for pools without servers or load balancers; those have \
            successors, or `muster node remove`";
        refuse(&["remove-after"], message.into());
    }
    if pool.is_infrastructure() && pool.rollout.max_unavailable != Share::Count(1) {
        refuse(
            &["rollout", "max-unavailable"],
            "servers and load balancers always go one at a time; take this out".into(),
        );
    }
    for (index, taint) in pool.taints.iter().enumerate() {
        if pool.taints[..index]
            .iter()
            .any(|earlier| (&earlier.key, earlier.effect) == (&taint.key, taint.effect))
        {
            refuse(
                &["taints"],
                format!(
                    "`{}` is given twice with {}; keep one",
                    taint.key, taint.effect
                ),
            );
        }
    }
}

fn check_hardware(spec: &Spec, name: &str, pool: &Pool, problems: &mut Vec<Problem>) {
    let mut refuse = |keys: &[&str], message: String| {
        problems.push(Problem::error(&[&["pools", name], keys].concat(), message))
    };
    for (keys, message) in pool.infiniband.iter().flat_map(Infiniband::faults) {
        refuse(&[&["infiniband"], &keys[..]].concat(), message);
    }
    for (key, message) in pool.health.iter().flat_map(|it| it.faults(spec, pool)) {
        refuse(&["health", key], message);
    }
    for (key, message) in pool.scratch.iter().flat_map(|it| it.faults(spec, pool)) {
        refuse(&["scratch", key], message);
    }
    if let Some(labels) = &pool.topology_labels
        && !labels.has_distinct_keys()
    {
        let message = "two levels have the same key; give each its own";
        refuse(&["topology-labels"], message.to_owned());
    }
}

fn check_proxy(proxy: &Proxy, problems: &mut Vec<Problem>) {
    if proxy.http.is_none() && proxy.https.is_none() {
        problems.push(Problem::error(
            &["network", "proxy"],
            "give the proxy's URL as `http`",
        ));
    }
    let is_entry = |entry: &str| {
        !entry.is_empty()
            && entry
                .bytes()
                .all(|b| b.is_ascii_alphanumeric() || b"-_.:/*".contains(&b))
    };
    for entry in proxy
        .no_proxy
        .iter()
        .flat_map(|list| list.split(','))
        .filter(|entry| !is_entry(entry.trim()))
    {
        problems.push(Problem::error(
            &["network", "proxy", "no-proxy"],
            format!("{entry:?} is not a name, an address or a range"),
        ));
    }
}

/// For the workers of a cluster that was built elsewhere.
fn check_workers_only(spec: &Spec, problems: &mut Vec<Problem>) {
    if spec.kubernetes.token.is_none() || spec.kubernetes.agent_token.is_some() {
        let message = "give that cluster's token for workers as a secret, and name it in \
            `kubernetes.token` alone";
        problems.push(Problem::error(&["kubernetes", "join"], message));
    }
    for (name, _) in spec
        .pools
        .iter()
        .filter(|(_, pool)| pool.is_infrastructure())
    {
        problems.push(Problem::error(
            &["pools", name.as_str(), "roles"],
            "muster adds only workers to a cluster that it did not build",
        ));
    }
    if spec.endpoint != Endpoint::default() {
        problems.push(Problem::error(
            &["endpoint"],
            "`kubernetes.join` is the endpoint; take this out",
        ));
    }
}

fn check_servers(spec: &Spec, problems: &mut Vec<Problem>) {
    for role in [Role::ControlPlane, Role::Etcd] {
        if spec.expected(role) == 0 {
            problems.push(Problem::error(
                &["pools"],
                format!(
                    "no node has the role `{role}`; add it to a pool with a `count` of 1 or more"
                ),
            ));
        }
    }
    let members = spec.expected(Role::Etcd);
    if members > 0
        && members.is_multiple_of(2)
        && let Some((name, _)) = spec.pools_with(Role::Etcd).next()
    {
        let message = format!(
            "{members} etcd members survive no more failures than {}; use an odd number",
            members - 1
        );
        problems.push(Problem::warning(
            &["pools", name.as_str(), "count"],
            message,
        ));
    }
    let message = match spec.endpoint_role().filter(|role| spec.admitted(*role) > 1) {
        Some(Role::LoadBalancer) => {
            "several load balancers need one name or address in front of them; set it here, or set `endpoint.floating`"
        }
        Some(_) => {
            "several control-plane nodes need one address: set your load balancer's here, or add a pool with the role `load-balancer`"
        }
        None => return,
    };
    problems.push(Problem::error(&["endpoint", "internal"], message));
}

fn check_ranges(spec: &Spec, problems: &mut Vec<Problem>) {
    let families = |ranges: &[IpNet]| {
        ranges
            .iter()
            .map(|range| range.addr().is_ipv6())
            .collect::<Vec<_>>()
    };
    let pods = &spec.kubernetes.pod_cidrs;
    let services = &spec.kubernetes.service_cidrs;
    let mut refuse =
        |key: &str, message: String| problems.push(Problem::error(&["kubernetes", key], message));
    for (key, ranges) in [("pod-cidrs", pods), ("service-cidrs", services)] {
        if !matches!(families(ranges)[..], [_] | [false, true] | [true, false]) {
            refuse(key, "give one range, or one IPv4 and one IPv6 range".into());
        }
        for range in ranges {
            if *range != range.trunc() {
                refuse(
                    key,
                    format!(
                        "{range} is not the start of a network; did you mean {}?",
                        range.trunc()
                    ),
                );
            }
            if let Some(nodes) = overlap(range, &spec.network.node_cidrs) {
                refuse(
                    key,
                    format!("{range} overlaps the nodes' range {nodes}; choose another"),
                );
            }
        }
    }
    if families(pods) != families(services) {
        refuse(
            "service-cidrs",
            "must have the same address families as `pod-cidrs`, in the same order".into(),
        );
    }
    for range in services {
        if let Some(pods) = overlap(range, pods) {
            refuse(
                "service-cidrs",
                format!("{range} overlaps the pods' range {pods}; choose another"),
            );
        }
    }
}

fn check_address_space(spec: &Spec, problems: &mut Vec<Problem>) {
    let mut ranges = spec
        .kubernetes
        .pod_cidrs
        .iter()
        .chain(&spec.kubernetes.service_cidrs);
    if let Some(Host::Ip(endpoint)) = &spec.endpoint.internal
        && let Some(range) = ranges.find(|range| range.contains(endpoint))
    {
        problems.push(Problem::error(
            &["endpoint", "internal"],
            format!("{endpoint} is inside the cluster's own range {range}; move that range"),
        ));
    }
    let nodes: u64 = spec
        .pools
        .values()
        .filter(|pool| pool.is_in_cluster())
        .map(|pool| u64::from(pool.count))
        .sum();
    for range in spec
        .kubernetes
        .pod_cidrs
        .iter()
        .filter(|range| range.addr().is_ipv4())
    {
        let room = (1_u64 << 24) >> range.prefix_len();
        if room < nodes {
            let message = format!(
                "at the usual /24 a node, {range} has room for {room} of the {nodes} nodes; widen it, unless you set another mask"
            );
            problems.push(Problem::warning(&["kubernetes", "pod-cidrs"], message));
        }
    }
}

fn overlap<'a>(range: &IpNet, others: &'a [IpNet]) -> Option<&'a IpNet> {
    others
        .iter()
        .find(|other| other.contains(range) || range.contains(*other))
}

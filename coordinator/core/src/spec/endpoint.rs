//! What `endpoint.floating` and `endpoint.local` need of the rest of a spec.

use std::net::IpAddr;

use muster_proto::Host;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::{DistroName, Endpoint, Problem, Role, Spec};

impl Endpoint {
    /// Where nodes reach the API, if the spec says so.
    pub(crate) fn named(&self) -> Option<Host> {
        self.internal.clone().or(self.floating.map(Host::Ip))
    }
}

pub(super) fn read_floating<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<IpAddr>, D::Error> {
    let Some(text) = Option::<String>::deserialize(deserializer)? else {
        return Ok(None);
    };
    text.parse().map(Some).map_err(|_| {
        D::Error::custom(format!(
            "{text:?} is not an IP address; give one without a prefix length or a port, and put \
             a name for it in `endpoint.internal`"
        ))
    })
}

pub(super) fn validate(spec: &Spec, problems: &mut Vec<Problem>) {
    // Such a spec may have no `endpoint` at all, which is said elsewhere.
    if spec.kubernetes.join.is_some() {
        return;
    }
    if let Some(floating) = spec.endpoint.floating {
        let path = ["endpoint", "floating"];
        if let Some(fault) = fault_of_floating(spec, floating) {
            problems.push(Problem::error(&path, fault));
        } else if spec.expected(Role::LoadBalancer) == 1 {
            let message = "with one load balancer the address has nowhere to go; \
                           raise that pool's `count` to 2";
            problems.push(Problem::warning(&path, message));
        }
    }
    if spec.endpoint.local
        && let Some(fault) = fault_of_local(spec)
    {
        problems.push(Problem::error(&["endpoint", "local"], fault));
    }
}

fn fault_of_floating(spec: &Spec, floating: IpAddr) -> Option<String> {
    if spec.expected(Role::LoadBalancer) == 0 {
        return Some(
            "only muster's load balancers can hold this address; add a pool with the role \
             `load-balancer`, or put the address of your own load balancer in `endpoint.internal`"
                .to_owned(),
        );
    }
    if !is_for_one_machine(floating) {
        return Some(format!(
            "{floating} cannot be a machine's address; choose a free one in the load balancers' network"
        ));
    }
    let kubernetes = &spec.kubernetes;
    let mut own_ranges = kubernetes.pod_cidrs.iter().chain(&kubernetes.service_cidrs);
    if spec.has_kubernetes()
        && let Some(range) = own_ranges.find(|range| range.contains(&floating))
    {
        return Some(format!(
            "{floating} is inside the cluster's own range {range}; move that range"
        ));
    }
    let node_ranges = &spec.network.node_cidrs;
    if !node_ranges.is_empty() && !node_ranges.iter().any(|range| range.contains(&floating)) {
        return Some(format!(
            "{floating} is outside `network.node-cidrs`, and it goes on the interface that those \
             pick; choose a free address inside them"
        ));
    }
    None
}

fn is_for_one_machine(address: IpAddr) -> bool {
    let is_special = match address {
        IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast(),
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.to_ipv4_mapped().is_some(),
    };
    !(is_special || address.is_unspecified() || address.is_loopback() || address.is_multicast())
}

fn fault_of_local(spec: &Spec) -> Option<&'static str> {
    match spec.kubernetes.distro {
        DistroName::Rke2 | DistroName::K3s => {
            Some("RKE2 and k3s give each node a balancer of their own already; take this out")
        }
        DistroName::None => Some("this is for kubeadm's kubelets; take it out"),
        DistroName::Kubeadm if !spec.kubernetes.start => Some(
            "muster sets a kubelet up only where it starts Kubernetes; take this or `start: false` out",
        ),
        DistroName::Kubeadm => None,
    }
}

//! Picks the RDMA ports that a node is to use, and says what speaks against the others.

use std::collections::BTreeMap;

use muster_proto::text::excerpt;
use muster_proto::v1::{FabricPort, RdmaPort};

use super::Fabric;
use crate::model::Revision;
use crate::spec::{Infiniband, Link, PartitionKey};

/// No machine has more, and a node must not be able to swell what the coordinator keeps.
const MOST_PORTS: usize = 64;

fn is_named(device: &str, port: &RdmaPort) -> bool {
    device == port.device || device == format!("{}:{}", port.device, port.port)
}

/// The kernel has no link layer for EFA, whose devices go by one of two kinds of name.
fn link_of(port: &RdmaPort) -> Option<Link> {
    let has_name_of_efa = port.device.starts_with("rdmap") || port.device.starts_with("efa");
    match port.link_layer.to_ascii_lowercase().as_str() {
        "infiniband" => Some(Link::Infiniband),
        "ethernet" => Some(Link::Roce),
        _ => has_name_of_efa.then_some(Link::Efa),
    }
}

/// Such as "mlx5_0/1".
pub(crate) fn name_of(port: &RdmaPort) -> String {
    excerpt(&format!("{}/{}", port.device, port.port), 64)
}

/// The kind of a port that counts only if `devices` names it. `None` for an ordinary port.
fn why_left_out(wanted: &Infiniband, port: &RdmaPort) -> Option<&'static str> {
    let link = link_of(port);
    if link != Some(wanted.link()) {
        Some(match link {
            Some(Link::Infiniband) => "InfiniBand",
            Some(Link::Roce) => "Ethernet (RoCE)",
            Some(Link::Efa) => "EFA",
            None => "of an unknown kind",
        })
    } else if port.switch_management {
        Some("NVSwitch management")
    } else if port.virtual_function {
        Some("SR-IOV virtual function")
    } else {
        None
    }
}

/// Explains why a machine has too few ports, though none of them has a fault.
fn what_else_it_has(wanted: &Infiniband, found: &[RdmaPort]) -> String {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for kind in found.iter().filter_map(|port| why_left_out(wanted, port)) {
        *counts.entry(kind).or_default() += 1;
    }
    if counts.is_empty() || !wanted.devices.is_empty() {
        return "the machine shows no others, so check its driver".to_owned();
    }
    let kinds = Vec::from_iter(counts.iter().map(|(kind, count)| format!("{count} {kind}")));
    format!(
        "its other ports ({}) count only if `devices` names them",
        kinds.join(", ")
    )
}

/// The ports that might be used. They are chosen by their kind, since device names differ from image to image.
fn candidates<'a>(wanted: &Infiniband, found: &'a [RdmaPort]) -> Vec<&'a RdmaPort> {
    let is_wanted = |port: &&RdmaPort| match &wanted.devices[..] {
        [] => why_left_out(wanted, port).is_none(),
        devices => devices.iter().any(|device| is_named(device, port)),
    };
    // A name goes into a list in a config file, so it must not be able to end the entry or the line.
    let is_plain = |name: &str| {
        !name.is_empty()
            && name
                .bytes()
                .all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b))
    };
    let mut ports: Vec<_> = found
        .iter()
        .filter(is_wanted)
        .filter(|port| is_plain(&port.device))
        .collect();
    ports.sort_by_key(|port| (port.device.len(), &port.device, port.port));
    ports
}

/// Every port that might be used, with what speaks against it.
pub fn port_map(wanted: &Infiniband, found: &[RdmaPort]) -> Vec<FabricPort> {
    let shown = |port: &RdmaPort| FabricPort {
        name: name_of(port),
        rate_gbps: port.rate_mbps / 1000,
        fault: excerpt(&fault(wanted, port).unwrap_or_default(), 200),
    };
    candidates(wanted, found)
        .into_iter()
        .take(MOST_PORTS)
        .map(shown)
        .collect()
}

/// The usable ports, each with its rail. That is its position among the ports that might be used, so
/// a port that is down does not shift the others.
pub(crate) fn usable_ports<'a>(
    wanted: &Infiniband,
    found: &'a [RdmaPort],
) -> BTreeMap<u32, &'a RdmaPort> {
    let numbered = (0..).zip(candidates(wanted, found)).take(MOST_PORTS);
    numbered
        .filter(|(_, port)| fault(wanted, port).is_none())
        .collect()
}

/// The usable ports, and those that are down and may come back.
pub(crate) fn watched_ports<'a>(wanted: &Infiniband, found: &'a [RdmaPort]) -> Vec<&'a RdmaPort> {
    let mut ports = candidates(wanted, found);
    ports.retain(|port| port.state != "ACTIVE" || fault(wanted, port).is_none());
    ports.truncate(MOST_PORTS);
    ports
}

/// The ports as this revision sees them. The first took virtual functions for ports of their own.
pub(crate) fn ports_at(revision: Revision, found: &[RdmaPort]) -> Vec<RdmaPort> {
    let knows_functions = revision >= Revision::SECOND;
    let seen = |port: &RdmaPort| RdmaPort {
        virtual_function: port.virtual_function && knows_functions,
        ..port.clone()
    };
    found.iter().map(seen).collect()
}

/// How many usable ports a node must have.
pub(crate) fn ports_needed(wanted: &Infiniband) -> usize {
    wanted
        .ports
        .map_or(wanted.devices.len().max(1), |ports| ports as usize)
}

/// The usable ports, or what the node lacks.
pub fn choose<'a>(wanted: &Infiniband, found: &'a [RdmaPort]) -> Result<Fabric<'a>, String> {
    let mut ports = candidates(wanted, found);
    let absent = wanted
        .devices
        .iter()
        .filter(|device| !ports.iter().any(|port| is_named(device, port)));
    let faulty = ports.iter().filter_map(|port| {
        Some(format!(
            "{}/{} {}",
            port.device,
            port.port,
            fault(wanted, port)?
        ))
    });
    let faults: Vec<_> = faulty
        .chain(absent.map(|device| format!("{device} is missing")))
        .collect();
    ports.retain(|port| fault(wanted, port).is_none());

    let needed = ports_needed(wanted);
    // Without `ports`, one card's second port cannot stand in for another card.
    let usable_devices = wanted
        .devices
        .iter()
        .filter(|device| ports.iter().any(|port| is_named(device, port)));
    let active = if wanted.ports.is_none() && !wanted.devices.is_empty() {
        usable_devices.count()
    } else {
        ports.len()
    };
    if active >= needed {
        return Ok(Fabric {
            partition: partition(wanted, &ports)?,
            ports,
        });
    }
    let why = if faults.is_empty() {
        what_else_it_has(wanted, found)
    } else {
        faults.join(", ")
    };
    let link = match wanted.link() {
        Link::Infiniband => "InfiniBand",
        Link::Roce => "RoCE",
        Link::Efa => "EFA",
    };
    Err(format!(
        "{link} has {active} of {needed} ports active: {why}"
    ))
}

fn fault(wanted: &Infiniband, port: &RdmaPort) -> Option<String> {
    let rate = wanted.rate.unwrap_or(0);
    match port.state.as_str() {
        "ACTIVE" if port.rate_mbps / 1000 < rate => Some(format!(
            "runs at {} Gb/s, not {rate}",
            f64::from(port.rate_mbps) / 1000.0
        )),
        "ACTIVE" if wanted.link() == Link::Roce && lacks_roce_address(port) => {
            Some("has no RoCE v2 address (give its interface an IP address)".to_owned())
        }
        "ACTIVE" => match wanted.pkey {
            Some(key) if partition_entry(wanted, port).is_none() => {
                let member = if key.is_full_member() {
                    "a full member of"
                } else {
                    "in"
                };
                Some(format!("is not {member} partition {key}"))
            }
            _ => None,
        },
        "INIT" => {
            Some("is INIT (the link is up, but no subnet manager has configured it)".to_owned())
        }
        "" => Some("cannot be read".to_owned()),
        state => Some(format!("is {state} ({})", port.physical_state)),
    }
}

/// An agent that is too old to tell is given the benefit of the doubt.
fn lacks_roce_address(port: &RdmaPort) -> bool {
    port.details.as_ref().is_some_and(|it| it.roce.is_none())
}

/// The port's entry for the spec's partition; without one, its first as a full member, as UCX chooses.
pub(crate) fn partition_entry(
    wanted: &Infiniband,
    port: &RdmaPort,
) -> Option<(usize, PartitionKey)> {
    let fits = |key: &PartitionKey| match wanted.pkey {
        Some(asked) => {
            key.partition() == asked.partition()
                && (key.is_full_member() || !asked.is_full_member())
        }
        None => key.is_full_member(),
    };
    let keys = port
        .partition_keys
        .iter()
        .map(|bits| PartitionKey(*bits))
        .enumerate();
    keys.filter(|(_, key)| fits(key))
        .min_by_key(|(_, key)| !key.is_full_member())
}

/// The partition's index and key, which must be the same on all ports: NCCL takes only one index.
fn partition(
    wanted: &Infiniband,
    ports: &[&RdmaPort],
) -> Result<Option<(usize, PartitionKey)>, String> {
    let place = |port: &RdmaPort| {
        partition_entry(wanted, port).map(|(index, key)| (index, key.partition()))
    };
    let Some(first) = ports.first() else {
        return Ok(None);
    };
    match (
        ports.iter().find(|port| place(port) != place(first)),
        wanted.pkey,
    ) {
        (None, asked) => {
            Ok(partition_entry(wanted, first).filter(|(index, _)| *index > 0 || asked.is_some()))
        }
        (Some(other), Some(key)) => Err(format!(
            "partition {key} has different indexes on {} and {}, and NCCL takes only one",
            first.device, other.device
        )),
        (Some(_), None) => Ok(None),
    }
}

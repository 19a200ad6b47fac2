//! The ports under `/sys/class/infiniband`, whatever their link layer.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::sync::{Mutex, PoisonError};

use muster_proto::v1::{RdmaDetails, RdmaPort, RoceAddress};

use crate::host::Host;

const CLASS: &str = "/sys/class/infiniband";
/// In the product data of some functions of an adapter that manages NVSwitches.
const SWITCH_MANAGEMENT_MARK: &str = "SMDL=SW_MNG";

/// Which devices carry the mark. Reading product data goes to the firmware, so it is done once.
#[derive(Default)]
pub struct Bridges(Mutex<BTreeMap<String, bool>>);

impl Bridges {
    fn is_marked(&self, host: &Host, device: &str) -> bool {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *known.entry(device.to_owned()).or_insert_with(|| {
            host.read_value(format!("{CLASS}/{device}/device/vpd"))
                .is_some_and(|vpd| vpd.contains(SWITCH_MANAGEMENT_MARK))
        })
    }
}

pub fn ports(host: &Host, bridges: &Bridges) -> Vec<RdmaPort> {
    let devices = host.list(CLASS);
    let marked: Vec<_> = devices
        .iter()
        .filter(|device| bridges.is_marked(host, device))
        .map(|device| slot(host, device))
        .collect();
    let mut ports = Vec::new();
    for device in &devices {
        let switch_management = !marked.is_empty() && marked.contains(&slot(host, device));
        // In a virtual machine a function that was passed through has no such link.
        let virtual_function = host
            .exists(&format!("{CLASS}/{device}/device/physfn"))
            .unwrap_or(false);
        let pci_address = pci_address(host, device).unwrap_or_default();
        let guid = host.read_value(format!("{CLASS}/{device}/node_guid"));
        let guid = guid.unwrap_or_default().replace(':', "");
        for port in host
            .list(format!("{CLASS}/{device}/ports"))
            .iter()
            .filter_map(|port| port.parse().ok())
        {
            let value = |name| {
                host.read_value(format!("{CLASS}/{device}/ports/{port}/{name}"))
                    .unwrap_or_default()
            };
            let link_layer = value("link_layer");
            let roce = if link_layer == "Ethernet" {
                roce_address(host, &format!("{CLASS}/{device}/ports/{port}"))
            } else {
                None
            };
            ports.push(RdmaPort {
                details: Some(RdmaDetails {
                    pci_address: pci_address.clone(),
                    guid: guid.clone(),
                    may_discover: value("has_smi") == "1",
                    roce,
                }),
                device: device.clone(),
                port,
                link_layer,
                state: without_number(&value("state")),
                physical_state: without_number(&value("phys_state")),
                rate_mbps: megabits(&value("rate")).unwrap_or(0),
                switch_management,
                virtual_function,
                partition_keys: partition_keys(
                    host,
                    &format!("{CLASS}/{device}/ports/{port}/pkeys"),
                ),
            });
        }
    }
    ports
}

/// Each entry is a question to the firmware, and subnet managers fill a table from its top, so
/// reading stops at a run of empty ones.
fn partition_keys(host: &Host, table: &str) -> Vec<u32> {
    const EMPTY_RUN: [u32; 4] = [0; 4];
    let mut keys = Vec::new();
    while !keys.ends_with(&EMPTY_RUN)
        && let Some(text) = host.read_value(format!("{table}/{}", keys.len()))
    {
        keys.push(u32::from_str_radix(text.trim_start_matches("0x"), 16).unwrap_or(0));
    }
    keys.truncate(
        keys.iter()
            .rposition(|key| key & 0x7fff != 0)
            .map_or(0, |last| last + 1),
    );
    keys
}

/// The best of a port's RoCE v2 addresses. The kernel fills the table from its top, so reading stops
/// at a run of empty entries.
fn roce_address(host: &Host, port: &str) -> Option<RoceAddress> {
    const LONGEST_EMPTY_RUN: u32 = 8;
    let mut of_ipv6 = None;
    let mut empty_run = 0;
    for gid_index in 0.. {
        let value = |table| host.read_value(format!("{port}/{table}/{gid_index}"));
        let gid = value("gids").and_then(|text| text.parse::<Ipv6Addr>().ok());
        let Some(gid) = gid.filter(|gid| !gid.is_unspecified()) else {
            empty_run += 1;
            if empty_run == LONGEST_EMPTY_RUN {
                break;
            }
            continue;
        };
        empty_run = 0;
        if gid.is_unicast_link_local() || value("gid_attrs/types").as_deref() != Some("RoCE v2") {
            continue;
        }
        let address = gid.to_canonical();
        let found = RoceAddress {
            gid_index,
            address: address.to_string(),
            interface: value("gid_attrs/ndevs").unwrap_or_default(),
        };
        if address.is_ipv4() {
            return Some(found);
        }
        of_ipv6.get_or_insert(found);
    }
    of_ipv6
}

/// A device in software has no link to a PCI function.
fn pci_address(host: &Host, device: &str) -> Option<String> {
    let function = host.path(format!("{CLASS}/{device}/device")).ok()?;
    let name = function.file_name()?.to_str()?;
    name.contains(':').then(|| name.to_owned())
}

/// The PCI function's path without its function number, which all functions of an adapter share.
fn slot(host: &Host, device: &str) -> Option<std::path::PathBuf> {
    host.path(format!("{CLASS}/{device}/device"))
        .ok()
        .map(|function| function.with_extension(""))
}

/// "4: ACTIVE" gives "ACTIVE".
fn without_number(value: &str) -> String {
    value
        .split_once(": ")
        .map_or(value, |(_, name)| name)
        .to_owned()
}

/// "2.5 Gb/sec (1X SDR)" gives 2500.
fn megabits(rate: &str) -> Option<u32> {
    let gigabits: f64 = rate.split_whitespace().next()?.parse().ok()?;
    Some((gigabits * 1000.0) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::testing::{put, sandbox};

    #[test]
    fn a_function_with_a_parent_is_virtual() {
        let (_dir, host) = sandbox(&[]);
        for device in ["a", "b"] {
            put(
                &host,
                &format!("{CLASS}/{device}/ports/1/state"),
                "4: ACTIVE\n",
            );
            put(
                &host,
                &format!("{CLASS}/{device}/device/vendor"),
                "0x15b3\n",
            );
        }
        let link = host
            .path(format!("{CLASS}/b/device"))
            .unwrap()
            .join("physfn");
        std::os::unix::fs::symlink("../../a/device", link).unwrap();
        let found = ports(&host, &Bridges::default());
        assert_eq!(
            Vec::from_iter(found.iter().map(|port| port.virtual_function)),
            [false, true]
        );
    }

    /// The table is made up, after the layout that NVIDIA documents.
    #[test]
    fn the_roce_address_is_of_version_2_and_not_link_local_and_ipv4_is_preferred() {
        let (_dir, host) = sandbox(&[]);
        let add = |index: u32, gid: &str, kind: &str| {
            put(&host, &format!("/port/gids/{index}"), gid);
            put(&host, &format!("/port/gid_attrs/types/{index}"), kind);
            put(&host, &format!("/port/gid_attrs/ndevs/{index}"), "eth2");
            roce_address(&host, "/port").map(|it| (it.gid_index, it.address))
        };
        let ipv4 = "0000:0000:0000:0000:0000:ffff:0a00:0105";
        assert_eq!(
            add(1, "fe80:0000:0000:0000:0000:0000:0000:0001", "RoCE v2"),
            None
        );
        assert_eq!(add(2, ipv4, "IB/RoCE v1"), None);
        assert_eq!(add(3, "fd00::5", "RoCE v2"), Some((3, "fd00::5".into())));
        assert_eq!(add(7, ipv4, "RoCE v2"), Some((7, "10.0.1.5".into())));
    }

    #[test]
    fn every_function_of_a_marked_adapter_is_a_switch_bridge() {
        let (_dir, host) = sandbox(&[(
            "/sys/devices/0000:05:00.0/vpd",
            "\u{0}\u{90}SMDL=SW_MNG\u{0}",
        )]);
        for (device, function) in [
            ("a", "0000:05:00.0"),
            ("b", "0000:05:00.1"),
            ("c", "0000:18:00.0"),
        ] {
            put(
                &host,
                &format!("{CLASS}/{device}/ports/1/rate"),
                "2.5 Gb/sec (1X SDR)\n",
            );
            put(
                &host,
                &format!("{CLASS}/{device}/ports/1/state"),
                "2: INIT\n",
            );
            let link = host
                .path(format!("{CLASS}/{device}"))
                .unwrap()
                .join("device");
            std::os::unix::fs::symlink(format!("../../../devices/{function}"), link).unwrap();
        }
        let found = ports(&host, &Bridges::default());
        assert_eq!(
            found
                .iter()
                .map(|port| port.switch_management)
                .collect::<Vec<_>>(),
            [true, true, false]
        );
        assert_eq!(
            (
                found[2].rate_mbps,
                found[2].state.as_str(),
                found[2].link_layer.as_str()
            ),
            (2500, "INIT", "")
        );
    }
}

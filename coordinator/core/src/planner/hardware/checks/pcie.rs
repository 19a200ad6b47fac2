//! The PCIe links of GPUs and RDMA adapters, and of the switches above them.
//!
//! Many sound machines run a link below its maximum. So a link has a fault only if the same link of
//! another GPU or adapter of the machine does better, and both of its own ends could.

use std::collections::BTreeSet;

use muster_proto::v1::Facts;

use super::{Files, Findings, Numbers};
use crate::model::FaultKind;
use crate::render::fabric;
use crate::spec::Infiniband;

const INTERVAL_MS: u32 = 30_000;
const MOST_GPUS: usize = 64;
/// A device that has no link, or does not answer, reads as 0 or as more than this.
const MOST_LANES: f64 = 32.0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum DeviceKind {
    Gpu,
    Adapter,
}

pub(super) type Devices<'a> = BTreeSet<(DeviceKind, &'a str)>;

/// The link between a device and the port above it, or that between its switch and the port above that.
#[derive(Clone, Copy, PartialEq)]
enum Level {
    Own,
    Switch,
}

#[derive(Clone, Copy, PartialEq)]
enum Quantity {
    Width,
    Speed,
}

impl DeviceKind {
    /// An idle GPU lowers its link's speed.
    fn quantities(self) -> &'static [Quantity] {
        match self {
            Self::Gpu => &[Quantity::Width],
            Self::Adapter => &[Quantity::Width, Quantity::Speed],
        }
    }
}

pub(super) fn devices<'a>(wanted: Option<&Infiniband>, facts: &'a Facts) -> Devices<'a> {
    let gpus = facts.gpu_devices.iter().take(MOST_GPUS);
    let mut devices = Devices::from_iter(gpus.map(|gpu| (DeviceKind::Gpu, &*gpu.pci_address)));
    if let Some(wanted) = wanted {
        let ports = fabric::usable_ports(wanted, &facts.rdma_ports).into_values();
        let details = ports.filter_map(|port| port.details.as_ref());
        devices.extend(details.map(|it| (DeviceKind::Adapter, &*it.pci_address)));
    }
    let is_plain = |c: char| c.is_ascii_hexdigit() || c == ':' || c == '.';
    devices.retain(|(_, address)| address.contains(':') && address.chars().all(is_plain));
    devices
}

/// The files with the link's present value, and with the most that each of its ends can do.
fn paths(address: &str, level: Level, quantity: Quantity) -> [String; 3] {
    let up = if level == Level::Own { "" } else { "/../.." };
    let folder = format!("/sys/bus/pci/devices/{address}{up}");
    let word = if quantity == Quantity::Width {
        "width"
    } else {
        "speed"
    };
    [
        format!("{folder}/current_link_{word}"),
        format!("{folder}/max_link_{word}"),
        format!("{folder}/../max_link_{word}"),
    ]
}

fn links<'a>(devices: &Devices<'a>) -> Vec<(DeviceKind, &'a str, Level, Quantity)> {
    let mut links = Vec::new();
    for (kind, address) in devices {
        for level in [Level::Own, Level::Switch] {
            let quantities = kind.quantities().iter();
            links.extend(quantities.map(|quantity| (*kind, *address, level, *quantity)));
        }
    }
    links
}

pub(super) fn files(devices: &Devices) -> Files {
    let links = links(devices).into_iter();
    let paths = links.flat_map(|(_, address, level, quantity)| paths(address, level, quantity));
    Files {
        purpose: "pcie",
        paths: paths.collect(),
        interval_ms: INTERVAL_MS,
    }
}

pub(super) fn judge(devices: &Devices, numbers: &Numbers, findings: &mut Findings) {
    let read = |address, level, quantity| {
        let is_sane =
            |value: &f64| *value > 0.0 && (quantity == Quantity::Speed || *value <= MOST_LANES);
        paths(address, level, quantity).map(|path| numbers.get(&path).copied().filter(is_sane))
    };
    let links = Vec::from_iter(links(devices).into_iter().map(
        |(kind, address, level, quantity)| {
            (
                (kind, level, quantity),
                address,
                read(address, level, quantity),
            )
        },
    ));
    for (sort, address, [current, own_most, other_most]) in &links {
        let Some(current) = *current else { continue };
        let (kind, level, quantity) = *sort;
        // Switches of different kinds are not alike, so there the maxima must be known.
        if level == Level::Switch && (own_most.is_none() || other_most.is_none()) {
            continue;
        }
        let alike = links.iter().filter(|(other, ..)| other == sort);
        let best = alike
            .filter_map(|(_, _, [current, ..])| *current)
            .fold(current, f64::max);
        let expected = [own_most, other_most]
            .into_iter()
            .flatten()
            .fold(best, |a, b| a.min(*b));
        if current >= expected {
            continue;
        }
        let device = if kind == DeviceKind::Gpu {
            "GPU"
        } else {
            "adapter"
        };
        let link = if level == Level::Own {
            "of"
        } else {
            "of the switch above"
        };
        let figures = match quantity {
            Quantity::Width => format!("has {current} lanes, where others have {expected}"),
            Quantity::Speed => format!("runs at {current} GT/s, where others run at {expected}"),
        };
        let text = format!("the PCIe link {link} the {device} at {address} {figures}");
        findings.fault(FaultKind::Pcie, address, &text);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of the two devices has the link's present value and the maxima of its ends.
    fn faults(kind: DeviceKind, level: Level, quantity: Quantity, links: [[f64; 3]; 2]) -> usize {
        let addresses = ["0000:01:00.0", "0000:02:00.0"];
        let mut numbers = Numbers::new();
        for (address, values) in addresses.into_iter().zip(links) {
            numbers.extend(paths(address, level, quantity).into_iter().zip(values));
        }
        let mut findings = Findings::default();
        judge(
            &addresses.map(|it| (kind, it)).into(),
            &numbers,
            &mut findings,
        );
        assert!(findings.faults.iter().all(|it| it.device == addresses[0]));
        findings.faults.len()
    }

    #[test]
    fn a_link_has_a_fault_only_if_its_like_does_better_and_both_its_ends_could() {
        use {DeviceKind::*, Level::*, Quantity::*};
        let whole = [16.0; 3];
        let halved = [8.0, 16.0, 16.0];
        assert_eq!(faults(Gpu, Own, Width, [halved, whole]), 1);
        assert_eq!(faults(Gpu, Switch, Width, [halved, whole]), 1);
        assert_eq!(faults(Adapter, Own, Speed, [halved, whole]), 1);
        assert_eq!(faults(Gpu, Own, Speed, [halved, whole]), 0);
        assert_eq!(faults(Gpu, Own, Width, [halved, halved]), 0);
        assert_eq!(faults(Gpu, Own, Width, [[8.0, 16.0, 8.0], whole]), 0);
        assert_eq!(faults(Gpu, Own, Width, [[0.0, 255.0, 255.0], whole]), 0);
        assert_eq!(faults(Gpu, Own, Width, [whole, [63.0, 63.0, 63.0]]), 0);
    }
}

//! The GPUs on the PCI bus. They are found by their ids, so no driver is needed.

use std::collections::BTreeMap;

use muster_proto::v1::Gpu;

use crate::host::Host;

const DEVICES: &str = "/sys/bus/pci/devices";

/// The vendor of each PCI function that is a GPU, and `None` for the others. A large machine has
/// hundreds, so each is read only once.
#[derive(Default)]
pub struct KnownFunctions(BTreeMap<String, Option<&'static str>>);

pub fn find(host: &Host, known: &mut KnownFunctions) -> Vec<Gpu> {
    let present = host.list(DEVICES);
    known
        .0
        .retain(|address, _| present.binary_search(address).is_ok());
    for address in present {
        if known.0.contains_key(&address) {
            continue;
        }
        let value = |name| host.read_value(format!("{DEVICES}/{address}/{name}"));
        if let (Some(vendor), Some(class)) = (value("vendor"), value("class")) {
            known.0.insert(address, gpu_vendor(&vendor, &class));
        }
    }
    let as_gpu = |(address, vendor): (&String, &Option<&str>)| {
        Some(Gpu {
            pci_address: address.clone(),
            vendor: (*vendor)?.to_owned(),
        })
    };
    known.0.iter().filter_map(as_gpu).collect()
}

fn gpu_vendor(vendor: &str, class: &str) -> Option<&'static str> {
    match (vendor, class) {
        // These are 3D and VGA controllers. NVSwitches share the vendor, but are bridges.
        ("0x10de", "0x030200" | "0x030000") => Some("nvidia"),
        // These are accelerators, and display controllers other than VGA. AMD's VGA controllers are
        // left out, since many servers have one for their console.
        ("0x1002", "0x120000" | "0x038000" | "0x030200") => Some("amd"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::testing::{put, sandbox};

    #[test]
    fn nvswitches_and_consoles_are_not_gpus_and_a_gpu_can_leave_the_bus() {
        let (_dir, host) = sandbox(&[]);
        for (slot, vendor, class) in [
            (1, "0x10de", "0x030200"),
            (2, "0x10de", "0x068000"),
            (3, "0x1a03", "0x030000"),
            (4, "0x1002", "0x120000"),
            (5, "0x1002", "0x030000"),
        ] {
            put(&host, &format!("{DEVICES}/{slot}/vendor"), vendor);
            put(&host, &format!("{DEVICES}/{slot}/class"), class);
        }
        let mut known = KnownFunctions::default();
        let mut found = || {
            let gpus = find(&host, &mut known).into_iter();
            Vec::from_iter(gpus.map(|gpu| format!("{} {}", gpu.pci_address, gpu.vendor)))
        };
        assert_eq!(found(), ["1 nvidia", "4 amd"]);
        std::fs::remove_dir_all(host.path(format!("{DEVICES}/1")).unwrap()).unwrap();
        assert_eq!(found(), ["4 amd"]);
    }
}

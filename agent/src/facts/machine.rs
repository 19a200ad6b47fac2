//! Which machine this is, and which GPUs it has.

use serde::{Deserialize, Serialize};

use crate::host::Host;

const NVIDIA: &str = "0x10de";
/// 3D and VGA controllers. NVSwitches share the vendor, but are bridges.
const GPU_CLASSES: [&str; 2] = ["0x030200", "0x030000"];
/// What cloud-init reports when its data source has no id.
const PLACEHOLDER_INSTANCE_ID: &str = "iid-datasource";

/// The ids that tell a machine from a clone of its disk.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct MachineIds {
    instance_id: Option<String>,
    dmi_uuid: Option<String>,
}

impl MachineIds {
    pub fn read(host: &Host) -> Self {
        let instance_id = host
            .read_value("/run/cloud-init/instance-data.json")
            .and_then(|json| serde_json::from_str::<serde_json::Value>(&json).ok())
            .and_then(|data| data["v1"]["instance_id"].as_str().map(str::to_owned))
            .filter(|id| id != PLACEHOLDER_INSTANCE_ID);
        let dmi_uuid =
            host.read_value("/sys/class/dmi/id/product_uuid").map(|uuid| uuid.to_lowercase());
        Self { instance_id, dmi_uuid }
    }

    /// An id that only one side has proves nothing. The instance id decides where both have it,
    /// since a cloud may move an instance to new virtual hardware.
    pub fn is_other_than(&self, now: &Self) -> bool {
        let differ = |a: &Option<String>, b: &Option<String>| Some(a.as_ref()? != b.as_ref()?);
        differ(&self.instance_id, &now.instance_id)
            .or(differ(&self.dmi_uuid, &now.dmi_uuid))
            .unwrap_or(false)
    }

    /// Takes on the ids that the same machine shows now; true if any is new.
    pub fn learn(&mut self, now: Self) -> bool {
        let known = Self {
            instance_id: now.instance_id.or(self.instance_id.clone()),
            dmi_uuid: now.dmi_uuid.or(self.dmi_uuid.clone()),
        };
        std::mem::replace(self, known) != *self
    }
}

pub fn boot_id(host: &Host) -> String {
    host.read_value("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

pub fn hostname(host: &Host) -> String {
    let in_root = host.is_sandboxed().then(|| host.read_value("/etc/hostname")).flatten();
    in_root.or_else(|| nix::unistd::gethostname().ok()?.into_string().ok()).unwrap_or_default()
}

/// By PCI id, so that it works before any driver is installed.
pub fn count_gpus(host: &Host) -> u32 {
    let is_gpu = |device: &String| {
        let value = |name| {
            host.read_value(format!("/sys/bus/pci/devices/{device}/{name}")).unwrap_or_default()
        };
        value("vendor") == NVIDIA && GPU_CLASSES.contains(&value("class").as_str())
    };
    host.list("/sys/bus/pci/devices").into_iter().filter(is_gpu).map(|_| 1).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::testing::{put, sandbox};

    #[test]
    fn nvswitches_and_other_vendors_are_not_gpus() {
        let (_dir, host) = sandbox(&[]);
        for (slot, vendor, class) in
            [(1, NVIDIA, "0x030200"), (2, NVIDIA, "0x068000"), (3, "0x1a03", "0x030000")]
        {
            put(&host, &format!("/sys/bus/pci/devices/{slot}/vendor"), vendor);
            put(&host, &format!("/sys/bus/pci/devices/{slot}/class"), class);
        }
        assert_eq!(count_gpus(&host), 1);
    }

    #[test]
    fn a_missing_id_is_not_a_different_machine() {
        let ids = |instance: Option<&str>, uuid: Option<&str>| MachineIds {
            instance_id: instance.map(Into::into),
            dmi_uuid: uuid.map(Into::into),
        };
        let stored = ids(Some("i-1"), Some("u1"));
        assert!(!stored.is_other_than(&ids(None, None)));
        assert!(!stored.is_other_than(&ids(Some("i-1"), Some("u2"))));
        assert!(stored.is_other_than(&ids(None, Some("u2"))));
        assert!(stored.is_other_than(&ids(Some("i-2"), Some("u1"))));
    }
}

//! Which machine this is, and what it runs.

use std::collections::BTreeSet;

use muster_proto::v1::OperatingSystem;
use serde::{Deserialize, Serialize};

use crate::host::Host;

/// The ids that tell a machine from a clone of its disk.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct MachineIds {
    instance_id: Option<String>,
    dmi_uuid: Option<String>,
    /// The burnt-in ones, for a machine that has neither of those.
    #[serde(default)]
    mac_addresses: BTreeSet<String>,
}

impl MachineIds {
    pub fn read(host: &Host) -> Self {
        let instance = super::instance::read(host);
        let known = |id: String| Some(id).filter(|id| !id.is_empty());
        let mac_address = |interface: String| {
            let value = |name| host.read_value(format!("/sys/class/net/{interface}/{name}"));
            value("address").filter(|address| {
                value("addr_assign_type").as_deref() == Some("0")
                    && address.contains(|c| !"0:".contains(c))
            })
        };
        let mac_addresses = host
            .list("/sys/class/net")
            .into_iter()
            .filter_map(mac_address)
            .collect();
        Self {
            instance_id: known(instance.id),
            dmi_uuid: known(instance.dmi_uuid),
            mac_addresses,
        }
    }

    /// An id that only one side has proves nothing. The instance id decides where both have it,
    /// since a cloud may move an instance to new virtual hardware.
    pub fn is_other_than(&self, now: &Self) -> bool {
        let differ = |a: &Option<String>, b: &Option<String>| Some(a.as_ref()? != b.as_ref()?);
        differ(&self.instance_id, &now.instance_id)
            .or(differ(&self.dmi_uuid, &now.dmi_uuid))
            .unwrap_or(
                self.mac_addresses.is_disjoint(&now.mac_addresses)
                    && !self.mac_addresses.is_empty()
                    && !now.mac_addresses.is_empty(),
            )
    }

    /// Takes on the ids that the same machine shows now; true if any is new.
    pub fn learn(&mut self, now: Self) -> bool {
        let known = Self {
            instance_id: now.instance_id.or(self.instance_id.clone()),
            dmi_uuid: now.dmi_uuid.or(self.dmi_uuid.clone()),
            mac_addresses: if now.mac_addresses.is_empty() {
                self.mac_addresses.clone()
            } else {
                now.mac_addresses
            },
        };
        std::mem::replace(self, known) != *self
    }
}

pub fn boot_id(host: &Host) -> String {
    host.read_value("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
}

pub fn hostname(host: &Host) -> String {
    if host.is_sandboxed()
        && let Some(name) = host.read_value("/etc/hostname")
    {
        return name;
    }
    let name = nix::unistd::gethostname().unwrap_or_default();
    name.into_string().unwrap_or_default()
}

pub fn operating_system(host: &Host) -> OperatingSystem {
    let release = host
        .read_value("/etc/os-release")
        .or_else(|| host.read_value("/usr/lib/os-release"))
        .unwrap_or_default();
    let value = |key: &str| {
        let written = release
            .lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
        written
            .unwrap_or_default()
            .trim()
            .trim_matches(['"', '\''])
            .to_owned()
    };
    OperatingSystem {
        id: value("ID"),
        like: value("ID_LIKE")
            .split_whitespace()
            .map(str::to_owned)
            .collect(),
        version: value("VERSION_ID"),
        init: host
            .running_init()
            .map(|init| init.name().to_owned())
            .unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_id_is_not_a_different_machine() {
        let ids = |instance: Option<&str>, uuid: Option<&str>| MachineIds {
            instance_id: instance.map(Into::into),
            dmi_uuid: uuid.map(Into::into),
            mac_addresses: BTreeSet::new(),
        };
        let stored = ids(Some("i-1"), Some("u1"));
        assert!(!stored.is_other_than(&ids(None, None)));
        assert!(!stored.is_other_than(&ids(Some("i-1"), Some("u2"))));
        assert!(stored.is_other_than(&ids(None, Some("u2"))));
        assert!(stored.is_other_than(&ids(Some("i-2"), Some("u1"))));
        let bare = |macs: &[&str]| MachineIds {
            mac_addresses: macs.iter().map(ToString::to_string).collect(),
            ..ids(None, None)
        };
        assert_eq!(
            [&["b", "c"][..], &[], &["c"]].map(|macs| bare(&["a", "b"]).is_other_than(&bare(macs))),
            [false, false, true]
        );
    }
}

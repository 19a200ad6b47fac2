//! What a pool expects of its InfiniBand ports, and the profiles of known machine types.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::{fmt, str::FromStr};

use muster_proto::serde_as_string;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::tree::{self, Origin};
use super::validate_host::{is_plain_path, is_word};
use super::{Pool, is_default, suggest};

/// NCCL cuts longer keys and values short without a word.
const NCCL_MAX_BYTES: usize = 1023;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Infiniband {
    /// A machine type, such as crusoe-h100, that gives the other keys and `gpus` their defaults.
    #[serde(skip_serializing_if = "is_default")]
    pub profile: Option<String>,
    /// The kind of network that the ports are on. Default: `infiniband`.
    #[serde(skip_serializing_if = "is_default")]
    pub link: Option<Link>,
    /// Has new nodes' ports tested in pairs before they take work.
    #[serde(skip_serializing_if = "is_default")]
    pub test: Option<FabricTest>,
    /// For RoCE: the traffic class of NCCL and of the test, which is four times the DSCP plus the ECN bits.
    #[serde(skip_serializing_if = "is_default")]
    pub traffic_class: Option<u8>,
    /// A node with fewer usable ports waits and does not join. Default: all of `devices`, or 1.
    pub ports: Option<u32>,
    /// Ports slower than this, in Gb/s, are left out.
    pub rate: Option<u32>,
    /// Only these are used. Each as DEVICE or DEVICE:PORT.
    #[serde(skip_serializing_if = "is_default")]
    pub devices: Vec<String>,
    /// The partition that the ports must be in, such as 0x8012.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Option<serde_json::Value>")]
    pub pkey: Option<PartitionKey>,
    /// NCCL's PCI topology file.
    #[serde(skip_serializing_if = "is_default")]
    pub topology: Option<Topology>,
    /// Whether all network namespaces see an RDMA device, or only one. Default: as the image has it.
    #[serde(skip_serializing_if = "is_default")]
    pub netns_mode: Option<NetnsMode>,
    /// Further lines for /etc/nccl.conf.
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    pub nccl: BTreeMap<String, String>,
}

/// The kind of network that the ports are on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Link {
    #[default]
    Infiniband,
    /// RoCE v2.
    Roce,
    /// Amazon's Elastic Fabric Adapter.
    Efa,
}

/// Has new nodes' ports tested in pairs before they take work.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct FabricTest {
    /// A port must also reach this, from the host's memory. Default: only its rail's median counts.
    pub min_gbps: Option<u32>,
}

/// NCCL's PCI topology file. With neither key there is none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Topology {
    /// The file's path on a machine whose image has it.
    pub path: Option<String>,
    /// A file beside the spec.
    pub source: Option<String>,
}

/// Whether all network namespaces see an RDMA device, or only one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum NetnsMode {
    Shared,
    Exclusive,
}

/// The top bit says that a port is a full member, and the rest name the partition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PartitionKey(pub u32);

impl PartitionKey {
    pub fn partition(self) -> u32 {
        self.0 & 0x7fff
    }

    pub fn is_full_member(self) -> bool {
        self.0 & 0x8000 != 0 && self.partition() != 0
    }
}

impl FromStr for PartitionKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bits = text
            .to_lowercase()
            .strip_prefix("0x")
            .and_then(|hex| u16::from_str_radix(hex, 16).ok());
        bits.map(|bits| Self(bits.into()))
            .filter(|key| key.partition() != 0)
            .ok_or_else(|| {
                format!("{text:?} is not a partition key: write it in hexadecimal, like 0x8012")
            })
    }
}

impl fmt::Display for PartitionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#06x}", self.0)
    }
}

serde_as_string!(PartitionKey);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Profile {
    gpus: u32,
    infiniband: Infiniband,
    /// The variables of `infiniband.nccl` that the first release's profile lacked.
    #[serde(default, rename = "added-nccl")]
    added_nccl: Vec<String>,
}

static PROFILES: LazyLock<BTreeMap<String, Profile>> = LazyLock::new(|| {
    let tree = tree::parse(
        include_str!("../../data/infiniband-profiles.yaml"),
        &Origin::Line,
    )
    .ok();
    tree.and_then(|tree| Deserialize::deserialize(&tree).ok())
        .unwrap_or_default()
});

impl Pool {
    fn profile(&self) -> Option<&'static Profile> {
        PROFILES.get(self.infiniband.as_ref()?.profile.as_ref()?)
    }

    pub fn expected_gpus(&self) -> Option<u32> {
        self.gpus.or(self.profile().map(|profile| profile.gpus))
    }

    /// `infiniband`, laid over its profile.
    pub fn fabric(&self) -> Option<Infiniband> {
        let own = self.infiniband.clone()?;
        let Some(Profile {
            infiniband: base, ..
        }) = self.profile()
        else {
            return Some(own);
        };
        // A list of devices says by itself how many ports there must be.
        let default_ports = if own.devices.is_empty() {
            base.ports
        } else {
            None
        };
        Some(Infiniband {
            link: own.link.or(base.link),
            ports: own.ports.or(default_ports),
            rate: own.rate.or(base.rate),
            topology: own.topology.or(base.topology.clone()),
            nccl: base.nccl.clone().into_iter().chain(own.nccl).collect(),
            ..own
        })
    }

    /// What [`Self::fabric`] gave in the first release, whose profiles had fewer NCCL variables.
    pub(crate) fn first_fabric(&self) -> Option<Infiniband> {
        let mut fabric = self.fabric()?;
        let own = &self.infiniband.as_ref()?.nccl;
        for added in self
            .profile()
            .iter()
            .flat_map(|profile| &profile.added_nccl)
        {
            if !own.contains_key(added) {
                fabric.nccl.remove(added);
            }
        }
        Some(fabric)
    }
}

impl Infiniband {
    pub(crate) fn link(&self) -> Link {
        self.link.unwrap_or_default()
    }

    /// Returns what is wrong, each with the keys that lead to it.
    pub(super) fn faults(&self) -> Vec<(Vec<&str>, String)> {
        let mut faults = Vec::new();
        if let Some(name) = self
            .profile
            .as_ref()
            .filter(|name| !PROFILES.contains_key(*name))
        {
            let known = Vec::from_iter(PROFILES.keys().map(String::as_str));
            faults.push((
                vec!["profile"],
                format!("there is no such profile; {}", suggest(name, &known)),
            ));
        }
        let of_profile = self.profile.as_ref().and_then(|name| PROFILES.get(name));
        let link = self.link.or(of_profile.and_then(|it| it.infiniband.link));
        if self.pkey.is_some() && link.is_some_and(|link| link != Link::Infiniband) {
            let message = "only InfiniBand has partitions; take this out";
            faults.push((vec!["pkey"], message.into()));
        }
        if self.traffic_class.is_some() && link != Some(Link::Roce) {
            let message = "this is only for `link: roce`; set that, or take this out";
            faults.push((vec!["traffic-class"], message.into()));
        }
        if self.ports == Some(0) {
            faults.push((
                vec!["ports"],
                "must be at least 1; for a pool without InfiniBand leave `infiniband` out".into(),
            ));
        }
        for device in &self.devices {
            let (name, port) = device.split_once(':').unwrap_or((device, "1"));
            if !is_word(name, "_-.") || port.parse::<u8>().is_err() {
                faults.push((
                    vec!["devices"],
                    format!("write {device:?} as DEVICE or DEVICE:PORT, like mlx5_0:1"),
                ));
            }
        }
        if let Some(Topology {
            path: Some(path),
            source,
        }) = &self.topology
            && (!is_plain_path(path) || source.is_some())
        {
            faults.push((
                vec!["topology"],
                "give either an absolute `path` on the node, or a `source`".into(),
            ));
        }
        for (key, value) in &self.nccl {
            if key.is_empty()
                || !key
                    .bytes()
                    .all(|b| b.is_ascii_uppercase() || b.is_ascii_digit() || b == b'_')
            {
                faults.push((
                    vec!["nccl", key],
                    "a variable's name has only capital letters, digits and '_'".into(),
                ));
            }
            if value.contains(char::is_control) || key.len().max(value.len()) > NCCL_MAX_BYTES {
                faults.push((
                    vec!["nccl", key],
                    format!("NCCL reads one line of at most {NCCL_MAX_BYTES} bytes"),
                ));
            }
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_profile_is_read_and_valid() {
        assert_eq!(
            Vec::from_iter(PROFILES.keys()),
            [
                "aws-p5",
                "aws-p5en",
                "azure-a100",
                "azure-h100",
                "azure-h200",
                "azure-mi300x",
                "crusoe-a100",
                "crusoe-b200",
                "crusoe-b300",
                "crusoe-gb200",
                "crusoe-h100",
                "crusoe-h200"
            ]
        );
        assert!(
            PROFILES
                .values()
                .all(|profile| profile.infiniband.faults().is_empty())
        );
    }
}

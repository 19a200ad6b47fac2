//! Picks a node's InfiniBand compute ports, and writes the settings of NCCL, UCX and the kernel for them.

use std::collections::BTreeMap;

use muster_proto::text::excerpt;
use muster_proto::v1::step::Action;
use muster_proto::v1::{FabricPort, Impact, RdmaPort, Step, check::Kind};

use super::files;
use super::step::{self, StepExt};
use crate::model::{Inputs, Reason, Revision};
use crate::spec::{Infiniband, NetnsMode, PartitionKey};

const NCCL_FILE: &str = "/etc/nccl.conf";
const UCX_FILE: &str = "/etc/ucx/ucx.conf";
const TOPOLOGY_FILE: &str = "/etc/nccl-topology.xml";
/// The driver, and the three whose device nodes the RDMA device plugins insist on.
const MODULES: [&str; 4] = ["mlx5_ib", "ib_uverbs", "ib_umad", "rdma_ucm"];

/// The ports that a node is to use.
#[derive(Debug)]
pub struct Fabric<'a> {
    /// In natural order.
    ports: Vec<&'a RdmaPort>,
    /// The key's index, which is the same on all ports, unless the defaults of NCCL and UCX are right.
    partition: Option<(usize, PartitionKey)>,
}

/// The steps that load the drivers. They come before the ports are judged, since the ports only
/// appear with the drivers.
pub fn kernel(wanted: &Infiniband) -> Vec<Step> {
    let mode = wanted.netns_mode.map(|mode| {
        if mode == NetnsMode::Shared {
            ("shared", 1)
        } else {
            ("exclusive", 0)
        }
    });
    let mut steps = vec![files::placed(
        "/etc/modules-load.d/muster-rdma.conf",
        MODULES.join("\n") + "\n",
        0o644,
    )];
    steps.extend(mode.map(|(_, value)| {
        files::placed(
            "/etc/modprobe.d/muster-rdma.conf",
            format!("options ib_core netns_mode={value}\n"),
            0o644,
        )
    }));
    let arguments = [&[mode.map_or("", |(word, _)| word)], &MODULES[..]].concat();
    let load = step::script(
        "rdma",
        include_str!("../../scripts/rdma.sh"),
        &arguments,
        120,
    )
    .on_change_of(&Vec::from_iter(&steps));
    steps.push(load.impact(if mode.is_some() {
        Impact::Reboot
    } else {
        Impact::None
    }));
    steps
}

/// Writes the spec's topology file, or waits for the image's: without it NCCL is silently slow.
pub fn topology(wanted: &Infiniband, inputs: &Inputs) -> Result<Option<Step>, Reason> {
    let Some(topology) = &wanted.topology else {
        return Ok(None);
    };
    if let Some(source) = &topology.source {
        let not_a_file = || Reason::Template {
            what: "the topology".into(),
            fault: "its source is a folder".into(),
        };
        return Ok(Some(files::placed_bytes(
            TOPOLOGY_FILE,
            inputs.file(source).ok_or_else(not_a_file)?,
        )));
    }
    Ok(topology.path.as_ref().map(|path| {
        let reason = format!(
            "the topology file {path} is missing; put it in the image, or set `infiniband.topology`"
        );
        step::wait("topology", Kind::Exists(path.clone()), reason, 0)
    }))
}

fn is_named(device: &str, port: &RdmaPort) -> bool {
    device == port.device || device == format!("{}:{}", port.device, port.port)
}

/// The kind of a port that counts only if `devices` names it. `None` for an ordinary port.
fn why_left_out(port: &RdmaPort) -> Option<&'static str> {
    if !port.link_layer.eq_ignore_ascii_case("InfiniBand") {
        Some("Ethernet (RoCE)")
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
    for kind in found.iter().filter_map(why_left_out) {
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
        [] => why_left_out(port).is_none(),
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
        name: excerpt(&format!("{}/{}", port.device, port.port), 64),
        rate_gbps: port.rate_mbps / 1000,
        fault: excerpt(&fault(wanted, port).unwrap_or_default(), 200),
    };
    candidates(wanted, found)
        .into_iter()
        .take(64)
        .map(shown)
        .collect()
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
    Err(format!(
        "InfiniBand has {active} of {needed} ports active: {why}"
    ))
}

fn fault(wanted: &Infiniband, port: &RdmaPort) -> Option<String> {
    let rate = wanted.rate.unwrap_or(0);
    match port.state.as_str() {
        "ACTIVE" if port.rate_mbps / 1000 < rate => Some(format!(
            "runs at {} Gb/s, not {rate}",
            f64::from(port.rate_mbps) / 1000.0
        )),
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

/// The port's entry for the spec's partition; without one, its first as a full member, as UCX chooses.
fn partition_entry(wanted: &Infiniband, port: &RdmaPort) -> Option<(usize, PartitionKey)> {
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

impl Fabric<'_> {
    /// NCCL takes the first setting of a variable and UCX the last, so muster's go where they win.
    pub fn steps(&self, wanted: &Infiniband) -> [Step; 2] {
        self.steps_at(Revision::LATEST, wanted)
    }

    pub(crate) fn steps_at(&self, revision: Revision, wanted: &Infiniband) -> [Step; 2] {
        let lines = self.ucx_lines();
        let at_end = revision >= Revision::SECOND && !lines.is_empty();
        let mut ucx = step::section(UCX_FILE, lines);
        if let Some(Action::File(file)) = &mut ucx.action {
            file.section_at_end = at_end;
        }
        [step::section(NCCL_FILE, self.nccl_lines(wanted)), ucx]
    }

    fn adapters(&self) -> String {
        Vec::from_iter(
            self.ports
                .iter()
                .map(|port| format!("{}:{}", port.device, port.port)),
        )
        .join(",")
    }

    fn nccl_lines(&self, wanted: &Infiniband) -> String {
        let topology = wanted.topology.as_ref().and_then(|it| {
            it.path
                .as_deref()
                .or(it.source.as_ref().map(|_| TOPOLOGY_FILE))
        });
        // The leading '=' asks for exact names; without it mlx5_1 also matches mlx5_10.
        let mut variables = BTreeMap::from([("NCCL_IB_HCA", format!("={}", self.adapters()))]);
        variables.extend(
            self.partition
                .map(|(index, _)| ("NCCL_IB_PKEY", index.to_string())),
        );
        variables.extend(topology.map(|path| ("NCCL_TOPO_FILE", path.to_owned())));
        variables.extend(
            wanted
                .nccl
                .iter()
                .map(|(key, value)| (key.as_str(), value.clone())),
        );
        variables
            .iter()
            .map(|(key, value)| format!("{key}={value}\n"))
            .collect()
    }

    /// UCX takes the key's value, and refuses its membership bit.
    fn ucx_lines(&self) -> String {
        self.partition
            .map(|(_, key)| format!("UCX_IB_PKEY={:#x}\n", key.partition()))
            .unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(device: &str, link_layer: &str, state: &str, gigabits: u32) -> RdmaPort {
        RdmaPort {
            device: device.into(),
            port: 1,
            link_layer: link_layer.into(),
            state: state.into(),
            physical_state: "Polling".into(),
            rate_mbps: gigabits * 1000,
            ..RdmaPort::default()
        }
    }

    fn wanted(ports: u32) -> Infiniband {
        Infiniband {
            ports: Some(ports),
            rate: Some(400),
            nccl: [("NCCL_IB_SL".to_owned(), "1".to_owned())].into(),
            ..Infiniband::default()
        }
    }

    #[test]
    fn only_fast_active_infiniband_ports_are_named() {
        let found = [
            port("mlx5_10", "InfiniBand", "ACTIVE", 400),
            port("mlx5_9", "Infiniband", "ACTIVE", 400),
            port("mlx5_0", "Ethernet", "ACTIVE", 400),
            port("mlx5_1", "InfiniBand", "ACTIVE", 100),
            port("x\nLD_PRELOAD=y", "InfiniBand", "ACTIVE", 400),
            RdmaPort {
                switch_management: true,
                ..port("mlx5_2", "InfiniBand", "ACTIVE", 400)
            },
        ];
        let ports = choose(&wanted(2), &found).unwrap();
        assert_eq!(
            ports.nccl_lines(&wanted(2)),
            "NCCL_IB_HCA==mlx5_9:1,mlx5_10:1\nNCCL_IB_SL=1\n"
        );
    }

    #[test]
    fn a_shortfall_names_each_port_and_tells_init_from_down() {
        let found = [
            port("a", "InfiniBand", "ACTIVE", 400),
            port("b", "InfiniBand", "DOWN", 10),
            port("c", "InfiniBand", "INIT", 400),
        ];
        let shortfall = choose(&wanted(3), &found).unwrap_err();
        assert!(
            shortfall.contains("1 of 3 ports active: b/1 is DOWN (Polling), c/1 is INIT"),
            "{shortfall}"
        );
        assert!(choose(&Infiniband::default(), &[]).is_err());
    }

    #[test]
    fn nccl_gets_the_partitions_index_and_ucx_its_value() {
        let with_keys = |device, keys: &[u32]| RdmaPort {
            partition_keys: keys.to_vec(),
            ..port(device, "InfiniBand", "ACTIVE", 400)
        };
        let asking = |key| Infiniband {
            pkey: Some(PartitionKey(key)),
            ..wanted(2)
        };
        let found = [
            with_keys("a", &[0x7fff, 0x8012, 0x0013]),
            with_keys("b", &[0x7fff, 0x8012, 0, 0x0013]),
        ];
        for wanted in [wanted(2), asking(0x8012), asking(0x12)] {
            let fabric = choose(&wanted, &found).unwrap();
            assert!(fabric.nccl_lines(&wanted).contains("NCCL_IB_PKEY=1\n"));
            assert_eq!(fabric.ucx_lines(), "UCX_IB_PKEY=0x12\n");
        }
        assert!(
            choose(&asking(0x8013), &found)
                .unwrap_err()
                .contains("a/1 is not a full member of partition 0x8013")
        );
        assert!(
            choose(&asking(0x13), &found)
                .unwrap_err()
                .contains("different indexes on a and b")
        );
        assert_eq!(
            choose(&wanted(1), &[with_keys("a", &[0xffff, 0x8012])])
                .unwrap()
                .ucx_lines(),
            ""
        );
    }

    #[test]
    fn a_second_port_stands_in_for_no_named_card() {
        let active = port("a", "InfiniBand", "ACTIVE", 400);
        let found = [
            active.clone(),
            RdmaPort { port: 2, ..active },
            port("b", "InfiniBand", "DOWN", 400),
        ];
        let both = Infiniband {
            devices: vec!["a".into(), "b".into()],
            ..Infiniband::default()
        };
        assert!(
            choose(&both, &found)
                .unwrap_err()
                .contains("1 of 2 ports active: b/1 is DOWN")
        );
        assert!(
            choose(
                &Infiniband {
                    ports: Some(2),
                    ..both
                },
                &found
            )
            .is_ok()
        );
    }

    #[test]
    fn ports_that_do_not_count_are_named_for_what_they_are() {
        let found = [
            port("a", "InfiniBand", "ACTIVE", 400),
            RdmaPort {
                virtual_function: true,
                ..port("b", "InfiniBand", "ACTIVE", 400)
            },
            port("c", "Ethernet", "ACTIVE", 400),
        ];
        let lack = choose(&wanted(2), &found).unwrap_err();
        assert!(
            lack.contains("(1 Ethernet (RoCE), 1 SR-IOV virtual function)"),
            "{lack}"
        );
        assert!(choose(&wanted(2), &ports_at(Revision::FIRST, &found)).is_ok());
    }

    #[test]
    fn an_explicit_list_takes_just_those_ports_and_needs_them_all() {
        let found = [
            port("a", "Ethernet", "ACTIVE", 400),
            port("b", "InfiniBand", "ACTIVE", 400),
        ];
        let listing = |devices: &[&str]| Infiniband {
            devices: devices.iter().map(ToString::to_string).collect(),
            ..Infiniband::default()
        };
        assert_eq!(
            choose(&listing(&["a:1"]), &found).unwrap().adapters(),
            "a:1"
        );
        assert!(
            choose(&listing(&["b", "c"]), &found)
                .unwrap_err()
                .contains("1 of 2 ports active: c is missing")
        );
    }
}

//! Writes the settings of NCCL, UCX and the kernel for a node's RDMA ports.

pub(crate) mod perftest;
mod ports;

use std::collections::BTreeMap;

use muster_proto::v1::step::Action;
use muster_proto::v1::{Impact, RdmaPort, Step, check::Kind};

pub use ports::{choose, port_map};
pub(crate) use ports::{name_of, ports_at, ports_needed, usable_ports, watched_ports};

use super::files;
use super::step::{self, StepExt};
use crate::model::{Inputs, Reason, Revision};
use crate::spec::{Infiniband, Link, NetnsMode, PartitionKey};

const NCCL_FILE: &str = "/etc/nccl.conf";
const UCX_FILE: &str = "/etc/ucx/ucx.conf";
const TOPOLOGY_FILE: &str = "/etc/nccl-topology.xml";
/// The driver, and the three whose device nodes the RDMA device plugins insist on.
const MODULES: [&str; 4] = ["mlx5_ib", "ib_uverbs", "ib_umad", "rdma_ucm"];
const EFA_MODULES: [&str; 2] = ["efa", "ib_uverbs"];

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
    let modules: &[&str] = match wanted.link() {
        Link::Infiniband | Link::Roce => &MODULES,
        Link::Efa => &EFA_MODULES,
    };
    let mut steps = vec![files::placed(
        "/etc/modules-load.d/muster-rdma.conf",
        modules.join("\n") + "\n",
        0o644,
    )];
    steps.extend(mode.map(|(_, value)| {
        files::placed(
            "/etc/modprobe.d/muster-rdma.conf",
            format!("options ib_core netns_mode={value}\n"),
            0o644,
        )
    }));
    let arguments = [&[mode.map_or("", |(word, _)| word)], modules].concat();
    let load = step::script(
        "rdma",
        include_str!("../../../scripts/rdma.sh"),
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
        let mut variables = BTreeMap::new();
        // NCCL reaches EFA through libfabric, which needs no settings.
        if wanted.link() != Link::Efa {
            // The leading '=' asks for exact names; without it mlx5_1 also matches mlx5_10.
            variables.insert("NCCL_IB_HCA", format!("={}", self.adapters()));
        }
        if wanted.link() == Link::Roce {
            variables.extend(self.roce_variables(wanted));
        }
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

    /// NCCL chooses each port's GID by these. An index would be wrong as soon as an address is added.
    fn roce_variables(&self, wanted: &Infiniband) -> Vec<(&'static str, String)> {
        let mut addresses = self
            .ports
            .iter()
            .filter_map(|port| port.details.as_ref()?.roce.as_ref());
        let family = if addresses.any(|roce| roce.address.contains(':')) {
            "AF_INET6"
        } else {
            "AF_INET"
        };
        let mut variables = vec![
            ("NCCL_IB_ROCE_VERSION_NUM", "2".to_owned()),
            ("NCCL_IB_ADDR_FAMILY", family.to_owned()),
        ];
        let class = wanted.traffic_class;
        variables.extend(class.map(|class| ("NCCL_IB_TC", class.to_string())));
        variables
    }

    /// UCX takes the key's value, and refuses its membership bit.
    fn ucx_lines(&self) -> String {
        self.partition
            .map(|(_, key)| format!("UCX_IB_PKEY={:#x}\n", key.partition()))
            .unwrap_or_default()
    }
}

#[cfg(test)]
mod tests;

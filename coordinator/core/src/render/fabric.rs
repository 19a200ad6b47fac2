//! Picks a node's InfiniBand compute ports, and writes `/etc/nccl.conf` for them.

use muster_proto::v1::{RdmaPort, Step};

use super::step;
use crate::spec::Infiniband;

const NCCL_FILE: &str = "/etc/nccl.conf";

/// The usable ports in natural order, or what the node lacks. They are chosen by what they are,
/// since device names differ from image to image.
pub fn compute_ports<'a>(
    wanted: &Infiniband,
    found: &'a [RdmaPort],
) -> Result<Vec<&'a RdmaPort>, String> {
    // A name goes into a list in a config file, so it must not be able to end the entry or the line.
    let plain = |name: &str| {
        !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b))
    };
    let mut fabric: Vec<_> = found
        .iter()
        .filter(|port| {
            port.link_layer.eq_ignore_ascii_case("InfiniBand")
                && !port.switch_management
                && plain(&port.device)
        })
        .collect();
    fabric.sort_by_key(|port| (port.device.len(), &port.device, port.port));
    let rate = wanted.rate.unwrap_or(0);
    let fault = |port: &RdmaPort| match port.state.as_str() {
        "ACTIVE" if port.rate_mbps / 1000 >= rate => None,
        "ACTIVE" => {
            Some(format!("runs at {} Gb/s, not {rate}", f64::from(port.rate_mbps) / 1000.0))
        }
        "INIT" => {
            Some("is INIT (the link is up, but no subnet manager has configured it)".to_owned())
        }
        "" => Some("cannot be read".to_owned()),
        state => Some(format!("is {state} ({})", port.physical_state)),
    };
    let faults: Vec<_> = fabric
        .iter()
        .filter_map(|port| Some(format!("{}/{} {}", port.device, port.port, fault(port)?)))
        .collect();
    fabric.retain(|port| fault(port).is_none());
    let needed = wanted.ports.unwrap_or(1) as usize;
    if fabric.len() >= needed {
        return Ok(fabric);
    }
    let why = if faults.is_empty() {
        "the machine shows no others, so check its driver".to_owned()
    } else {
        faults.join(", ")
    };
    Err(format!("InfiniBand has {} of {needed} ports active: {why}", fabric.len()))
}

/// NCCL takes the first setting of a variable, so these win over whatever else the file has.
pub fn step(wanted: &Infiniband, ports: &[&RdmaPort]) -> Step {
    step::section(NCCL_FILE, nccl_lines(wanted, ports))
}

fn nccl_lines(wanted: &Infiniband, ports: &[&RdmaPort]) -> String {
    let mut variables = wanted.nccl.clone();
    let adapters: Vec<_> =
        ports.iter().map(|port| format!("{}:{}", port.device, port.port)).collect();
    // The leading '=' asks for exact names; without it mlx5_1 also matches mlx5_10.
    variables.entry("NCCL_IB_HCA".to_owned()).or_insert(format!("={}", adapters.join(",")));
    variables.iter().map(|(key, value)| format!("{key}={value}\n")).collect()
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
            switch_management: false,
        }
    }

    fn wanted(ports: u32) -> Infiniband {
        Infiniband {
            ports: Some(ports),
            rate: Some(400),
            nccl: [("NCCL_IB_SL".to_owned(), "1".to_owned())].into(),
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
            RdmaPort { switch_management: true, ..port("mlx5_2", "InfiniBand", "ACTIVE", 400) },
        ];
        let ports = compute_ports(&wanted(2), &found).unwrap();
        assert_eq!(
            nccl_lines(&wanted(2), &ports),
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
        let shortfall = compute_ports(&wanted(3), &found).unwrap_err();
        assert!(
            shortfall.contains("1 of 3 ports active: b/1 is DOWN (Polling), c/1 is INIT"),
            "{shortfall}"
        );
        assert!(compute_ports(&Infiniband::default(), &[]).is_err());
    }
}

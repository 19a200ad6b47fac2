//! The sysfs of GPUs and InfiniBand ports, under an agent's `--root`.

use crate::loopback::Site;

/// `state` is such as "4: ACTIVE", and `physical` such as "5: LinkUp".
pub fn set_port(site: &Site, root: &str, index: u32, state: &str, physical: &str) {
    let values = [
        ("link_layer", "InfiniBand"),
        ("rate", "400 Gb/sec (4X NDR)"),
        ("phys_state", physical),
        ("state", state),
    ];
    for (file, value) in values {
        site.write(
            &format!("{root}/sys/class/infiniband/mlx5_{index}/ports/1/{file}"),
            value,
        );
    }
}

pub fn active_ports(site: &Site, root: &str, count: u32) {
    (0..count).for_each(|index| set_port(site, root, index, "4: ACTIVE", "5: LinkUp"));
}

/// NVIDIA's, at 0000:01:00.0 and on, each with all its lanes.
pub fn gpus(site: &Site, root: &str, count: u32) {
    let values = [
        ("vendor", "0x10de"),
        ("class", "0x030200"),
        ("current_link_width", "16"),
        ("max_link_width", "16"),
    ];
    for bus in 1..=count {
        for (file, value) in values {
            site.write(
                &format!("{root}/sys/bus/pci/devices/0000:{bus:02x}:00.0/{file}"),
                value,
            );
        }
    }
}

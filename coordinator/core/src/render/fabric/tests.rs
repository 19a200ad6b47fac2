//! Which ports are chosen, and which settings they get.

use muster_proto::v1::{RdmaDetails, RoceAddress};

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

#[test]
fn a_roce_port_needs_an_address_unless_its_agent_cannot_tell() {
    let roce = Infiniband {
        link: Some(Link::Roce),
        traffic_class: Some(106),
        ..wanted(2)
    };
    let with = |device, address: Option<&str>| RdmaPort {
        details: Some(RdmaDetails {
            roce: address.map(|address| RoceAddress {
                address: address.to_owned(),
                ..RoceAddress::default()
            }),
            ..RdmaDetails::default()
        }),
        ..port(device, "Ethernet", "ACTIVE", 400)
    };
    let lack = choose(&roce, &[with("a", Some("10.0.1.5")), with("b", None)]).unwrap_err();
    assert!(
        lack.contains("RoCE has 1 of 2 ports active: b/1 has no RoCE v2 address"),
        "{lack}"
    );

    let found = [
        with("a", Some("fd00::5")),
        port("b", "Ethernet", "ACTIVE", 400),
        port("c", "InfiniBand", "ACTIVE", 400),
    ];
    assert_eq!(
        choose(&roce, &found).unwrap().nccl_lines(&roce),
        "NCCL_IB_ADDR_FAMILY=AF_INET6\nNCCL_IB_HCA==a:1,b:1\nNCCL_IB_ROCE_VERSION_NUM=2\n\
         NCCL_IB_SL=1\nNCCL_IB_TC=106\n"
    );
}

#[test]
fn efa_devices_are_counted_and_get_none_of_infinibands_settings() {
    let efa = Infiniband {
        link: Some(Link::Efa),
        ports: Some(2),
        ..Infiniband::default()
    };
    let found = ["rdmap16s27", "efa_0", "usnic_0"].map(|name| port(name, "Unknown", "ACTIVE", 100));
    assert_eq!(choose(&efa, &found).unwrap().nccl_lines(&efa), "");
    let lack = choose(&efa, &found[1..]).unwrap_err();
    assert!(lack.contains("EFA has 1 of 2 ports active"), "{lack}");
}

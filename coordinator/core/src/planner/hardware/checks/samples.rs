//! The verdicts on output that was captured from real machines. It is not in this repository;
//! docs/internals/testing.md says where each file is from.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::RdmaPort;

use super::pcie::{self, DeviceKind, Devices};
use super::{Findings, Numbers, counters, kernel_log, nvidia_smi};
use crate::model::Throughput;
use crate::planner::hardware::topology::groups::{Map, name_groups};
use crate::render::fabric::{self, perftest};
use crate::spec::Infiniband;

fn sample(file: &str) -> String {
    let folder = std::env::var("MUSTER_GPU_SAMPLES").unwrap();
    std::fs::read_to_string(format!("{folder}/{file}")).unwrap()
}

/// The kind and the device of each fault. There must be no warning.
fn verdict(judge: impl FnOnce(&mut Findings)) -> Vec<String> {
    let mut findings = Findings::default();
    judge(&mut findings);
    assert_eq!(findings.warnings, [""; 0]);
    assert_eq!(findings.nvlink_domain, None);
    let faults = findings.faults.iter().chain(&findings.suspicions);
    faults
        .map(|it| format!("{} {}", it.kind, it.device))
        .collect()
}

#[test]
#[ignore = "needs MUSTER_GPU_SAMPLES"]
fn only_the_kernel_log_with_an_xid_has_a_fault() {
    let of_log = |file: &str, before_text: &str| {
        let log = sample(file);
        let texts = log
            .lines()
            .filter_map(|line| Some(line.split_once(before_text)?.1));
        verdict(|it| kernel_log::judge(&kernel_log::as_reported(texts), None, it))
    };
    assert_eq!(
        of_log("kernel/dmesg-xid-119.log", "] "),
        ["xid 0000:9b:00.0"]
    );
    assert!(of_log("kernel/kmsg-nvswitch.log", ";").is_empty());
    assert!(of_log("kernel/kmsg-peermem.log", ";").is_empty());
}

#[test]
#[ignore = "needs MUSTER_GPU_SAMPLES"]
fn six_losses_of_a_link_are_a_fault() {
    let losses = sample("kernel/syslog-ib-6-flaps.log")
        .matches("lost carrier")
        .count();
    let faults = counters::faults_after("link_downed", &[("a", 0, 0), ("a", 1, losses as u64)]);
    assert_eq!(
        faults,
        ["mlx5_6/1 has had 6 losses of its link within 1day"]
    );
}

#[test]
#[ignore = "needs MUSTER_GPU_SAMPLES"]
fn of_two_dgx_a100_only_the_one_with_a_slow_adapter_has_a_fault() {
    let slots: serde_json::Value =
        serde_json::from_str(&sample("pci/expected-dgx-a100.json")).unwrap();
    let mut devices = Devices::new();
    for (address, slot) in slots["pci"].as_object().unwrap() {
        match slot["type"].as_str().unwrap() {
            "gpu" => devices.insert((DeviceKind::Gpu, address)),
            "ib" => devices.insert((DeviceKind::Adapter, address)),
            _ => false,
        };
    }
    assert_eq!(devices.len(), 16);
    let of_machine = |file: &str| {
        let sysfs: BTreeMap<String, String> = serde_json::from_str(&sample(file)).unwrap();
        // The capture has these files under another of their names.
        let number = |(path, text): (String, String)| {
            let (_, file) = path
                .strip_prefix("/sys/class/pci_bus/")?
                .split_once("/device/")?;
            let number = text.split_whitespace().next()?.parse().ok()?;
            Some((format!("/sys/bus/pci/devices/{file}"), number))
        };
        let numbers: Numbers = sysfs.into_iter().filter_map(number).collect();
        assert!(numbers.len() > 200);
        verdict(|it| pcie::judge(&devices, &numbers, it))
    };
    assert!(of_machine("pci/sysfs-a100-good.json").is_empty());
    assert_eq!(
        of_machine("pci/sysfs-a100-link-downgraded.json"),
        ["pcie 0000:8d:00.0"]
    );
}

#[test]
#[ignore = "needs MUSTER_GPU_SAMPLES"]
fn an_h100_host_with_downgraded_links_elsewhere_has_no_fault() {
    let listing = sample("pci/lspci-vvv-h100-links.txt");
    let mut functions: BTreeMap<String, String> = BTreeMap::new();
    let mut address = String::new();
    for line in listing.lines() {
        if !line.starts_with('\t') {
            address = format!("0000:{}", &line[..7]);
        }
        *functions.entry(address.clone()).or_default() += &format!("{line}\n");
    }
    let bridge_above = |address: &String| {
        let bus = format!("secondary={}", &address[5..7]);
        functions
            .iter()
            .find(|(_, text)| text.contains(&bus))
            .map(|(address, _)| address)
    };

    let mut devices = Devices::new();
    let mut numbers = Numbers::new();
    for (address, text) in &functions {
        if text.contains("3D controller") {
            devices.insert((DeviceKind::Gpu, address));
        } else if text.contains("Mellanox") {
            devices.insert((DeviceKind::Adapter, address));
        }
        let chain = std::iter::successors(Some(address), |it| bridge_above(it));
        for (level, function) in chain.enumerate() {
            let folder = format!("/sys/bus/pci/devices/{address}{}", "/..".repeat(level));
            for (heading, file) in [("LnkCap:", "max"), ("LnkSta:", "current")] {
                let line = functions[function].lines().find(|it| it.contains(heading));
                for (before, quantity) in [("Speed ", "speed"), ("Width x", "width")] {
                    let after = line.and_then(|it| it.split_once(before)).map(|(_, it)| it);
                    let digits = after.and_then(|it| it.split(['G', ',', ' ']).next());
                    let number = digits.and_then(|it| it.parse().ok());
                    numbers
                        .extend(number.map(|it| (format!("{folder}/{file}_link_{quantity}"), it)));
                }
            }
        }
    }
    assert!(devices.len() >= 16);
    assert!(verdict(|it| pcie::judge(&devices, &numbers, it)).is_empty());

    numbers.insert(
        "/sys/bus/pci/devices/0000:3b:00.0/../../current_link_width".into(),
        8.0,
    );
    assert_eq!(
        verdict(|it| pcie::judge(&devices, &numbers, it)),
        ["pcie 0000:3b:00.0"]
    );
}

#[test]
#[ignore = "needs MUSTER_GPU_SAMPLES"]
fn an_h100_and_an_l40s_are_sound_when_idle_and_under_load() {
    for file in [
        "nvidia-smi/h100-590.48.01.txt",
        "nvidia-smi/l40s-595.80.txt",
    ] {
        let capture = sample(file);
        let outputs = |command: &str| {
            let after_commands = capture.split(command).skip(1);
            Vec::from_iter(
                after_commands.filter_map(|it| it.split("####\n").nth(1)?.split("\n####").next()),
            )
        };
        let links = outputs("# $ nvidia-smi nvlink -s")[0];
        let queries = outputs("# $ nvidia-smi --query-gpu=");
        assert!(queries.len() >= 2 && links.starts_with("GPU 0"));
        for query in queries {
            let mut has_driver = false;
            let faults = verdict(|it| {
                nvidia_smi::judge_output(&format!("{query}\n{links}\nexit 0\n"), 1, it);
                has_driver = it.has_driver;
            });
            assert!(has_driver && faults.is_empty(), "{file}: {faults:?}");
        }
    }
}

#[test]
#[ignore = "needs MUSTER_GPU_SAMPLES"]
fn an_a100_whose_nvlinks_are_all_inactive_has_a_fault() {
    let rows: String = (0..8)
        .map(|gpu| format!("00000000:0{gpu}:00.0, {gpu}\n"))
        .collect();
    let of_links = |file| {
        let output = format!("pci.bus_id, index\n{rows}{}\nexit 0\n", sample(file));
        verdict(|it| nvidia_smi::judge_output(&output, 8, it))
    };
    assert!(of_links("nvidia-smi/nvlink-status-a100.txt").is_empty());
    assert_eq!(
        of_links("nvidia-smi/nvlink-all-inactive.txt"),
        ["nvlink 0000:06:00.0"]
    );
}

#[test]
#[ignore = "needs MUSTER_GPU_SAMPLES"]
fn perftests_megabytes_are_mebibytes() {
    let figure = |file| perftest::parse(&sample(file));
    assert_eq!(
        figure("perftest/ib_write_bw-8M.log"),
        Throughput::Mbps(201_802)
    );
    assert!(matches!(
        figure("perftest/ib_write_bw-all-sizes.log"),
        Throughput::Mbps(190_000..210_000)
    ));
}

#[test]
#[ignore = "needs MUSTER_GPU_SAMPLES"]
fn the_dgx_hosts_of_a_real_fabric_fall_into_their_eight_groups() {
    let output = sample("topology/ibnetdiscover-ndr.out");
    let map = Map::parse(&output);
    let mut adapters: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    // One of them has not been given its name.
    let is_dgx = |line: &str| line.contains("-dgx-") || line.contains("localhost HCA");
    for line in output
        .lines()
        .filter(|it| it.starts_with("Ca") && is_dgx(it))
    {
        let quoted = Vec::from_iter(line.split('"'));
        let host = quoted[3].split(' ').next().unwrap();
        adapters.entry(host).or_default().push(&quoted[1][2..]);
    }
    assert_eq!(adapters.len(), 120);
    let leaves = BTreeMap::from_iter(
        adapters
            .iter()
            .map(|(host, it)| (*host, map.leaves_of(it.iter().copied()))),
    );
    let names = name_groups(&leaves, |_| None);
    // A host's name begins with its rack's.
    let named = names.iter().filter(|(host, _)| **host != "localhost");
    let racks = BTreeSet::from_iter(named.map(|(host, name)| (&host[..3], name)));
    assert_eq!(
        (
            names.len(),
            racks.len(),
            BTreeSet::from_iter(names.values()).len()
        ),
        (120, 8, 8)
    );

    let spines = BTreeMap::from_iter(leaves.iter().map(|(host, it)| (*host, map.spines_of(it))));
    assert_eq!(
        BTreeSet::from_iter(name_groups(&spines, |_| None).into_values()).len(),
        1
    );

    let lone = Map::parse(&sample("topology/ibnetdiscover-bad.out"));
    assert!(lone.leaves_of(["b8e92403009ca838"].into_iter()).is_empty());
}

#[test]
#[ignore = "needs MUSTER_GPU_SAMPLES"]
fn a_dgx_a100_whose_ports_run_at_half_their_rate_falls_short() {
    let choose = |file: &str| {
        let sysfs: BTreeMap<String, String> = serde_json::from_str(&sample(file)).unwrap();
        let port = |(path, rate): (&String, &String)| {
            let device = path.strip_suffix("/ports/1/rate")?;
            let value = |name| sysfs[&format!("{device}/ports/1/{name}")].trim();
            Some(RdmaPort {
                device: device.rsplit('/').next()?.to_owned(),
                port: 1,
                link_layer: value("link_layer").to_owned(),
                state: value("state")[3..].to_owned(),
                rate_mbps: rate.split(' ').next()?.parse::<u32>().ok()? * 1000,
                ..RdmaPort::default()
            })
        };
        let wanted = Infiniband {
            ports: Some(8),
            rate: Some(200),
            ..Infiniband::default()
        };
        fabric::choose(&wanted, &Vec::from_iter(sysfs.iter().filter_map(port))).map(drop)
    };
    assert_eq!(choose("pci/sysfs-a100-good.json"), Ok(()));
    let lack = choose("pci/sysfs-a100-ib-bad-rate.json").unwrap_err();
    assert!(
        lack.contains("0 of 8 ports") && lack.contains("runs at 100 Gb/s, not 200"),
        "{lack}"
    );
}

//! A machine with emulated NVMe disks makes its scratch array, and runs containerd on it.

use std::os::unix::fs::FileExt;

use muster_tests::lab::{COORDINATOR, Machine};
use muster_tests::{example, find_node, until};
use serde_json::json;

use crate::LIMIT;
use crate::cluster::Cluster;

const NODE: Machine = Machine {
    name: "node",
    pool: "nodes",
    address: "10.77.0.30",
    init: "debian-12",
};
const DISK_BYTES: u64 = 1 << 30;
const DATA: &[u8] = b"someone's data, with no signature";
const BLANK: [&str; 2] = ["lab/node.nvme-0", "lab/node.nvme-2"];
const WITH_DATA: &str = "lab/node.nvme-1";
const WITH_FILE_SYSTEM: &str = "lab/node.nvme-3";

fn make_blank(cluster: &Cluster, disk: &str) -> std::fs::File {
    let file = std::fs::File::create(cluster.lab.file(disk)).unwrap();
    file.set_len(DISK_BYTES).unwrap();
    file
}

/// The first and the last 8 MiB of the disks that are not muster's.
fn foreign_bytes(cluster: &Cluster) -> Vec<u8> {
    let mut all = Vec::new();
    for disk in [WITH_DATA, WITH_FILE_SYSTEM] {
        let file = std::fs::File::open(cluster.lab.file(disk)).unwrap();
        for offset in [0, DISK_BYTES - (8 << 20)] {
            let mut bytes = vec![0; 8 << 20];
            file.read_exact_at(&mut bytes, offset).unwrap();
            all.extend(bytes);
        }
    }
    all
}

/// Returns the array's UUID once containerd runs.
fn array_in_use(cluster: &Cluster) -> String {
    cluster.await_success(NODE, "systemctl is-active --quiet containerd");
    let source = |folder| {
        cluster.ask(
            NODE,
            &format!("findmnt --noheadings --output UUID {folder}"),
        )
    };
    let [array, containerd, kubelet] =
        ["/scratch", "/var/lib/containerd", "/var/lib/kubelet"].map(source);
    assert!(!array.is_empty() && array == containerd && array == kubelet);
    assert_eq!(
        cluster.ask(
            NODE,
            "cat /sys/block/md*/md/level /sys/block/md*/md/raid_disks"
        ),
        "raid0\n2"
    );
    array
}

#[test]
fn scratch_is_built_outlasts_a_reboot_returns_on_blank_disks_and_leaves_data_alone() {
    let cluster = Cluster::new();
    let lab = &cluster.lab;
    for disk in [BLANK[0], BLANK[1], WITH_FILE_SYSTEM] {
        make_blank(&cluster, disk);
    }
    make_blank(&cluster, WITH_DATA)
        .write_all_at(DATA, 70_000)
        .unwrap();
    let mut mkfs = std::process::Command::new("mkfs.ext4");
    muster_tests::programs::Ran::of(mkfs.arg("-q").arg(lab.file(WITH_FILE_SYSTEM))).ok();
    let foreign = foreign_bytes(&cluster);

    let coordinator = Machine {
        name: "coordinator",
        pool: "",
        address: COORDINATOR,
        init: "systemd",
    };
    lab.boot_with(coordinator, &lab.muster(&["user-data", "--serve"]).ok());
    // The server never comes, so the worker is prepared and goes no further.
    let mut spec = cluster.spec.clone();
    spec["kubernetes"]["prepare"] = json!(false);
    spec["pools"] = json!({
        "heads": {"roles": ["control-plane", "etcd"]},
        "nodes": {
            "roles": ["worker"],
            "host": {"packages": ["containerd"], "files": {"/var/lib/containerd/preloaded": {"content": "image"}}},
            "scratch": {"model": "QEMU NVMe Ctrl", "for": ["containerd", "kubelet"]},
        },
    });
    lab.write("cluster.yaml", spec.to_string());
    example::apply(lab, &spec);
    lab.write("lab/node.cores", "1");
    lab.boot(&[NODE], "cloud-config");
    let log = until(LIMIT, || {
        let log = lab.muster(&["logs", NODE.name]).result()?;
        assert!(
            find_node(&lab.status()?, NODE.name, "failed", "").is_err(),
            "{log}"
        );
        let is_attached = log
            .lines()
            .any(|it| it.contains("scratch-attach") && it.contains("done"));
        if is_attached { Ok(log) } else { Err(log) }
    });
    assert!(log.contains("is left alone, since it holds data"), "{log}");
    assert!(
        log.contains("is left alone, since it has a file system"),
        "{log}"
    );
    let first = array_in_use(&cluster);
    assert_eq!(
        cluster.ask(NODE, "cat /scratch/containerd/preloaded"),
        "image"
    );

    // These stand for what a join writes.
    let join = "mkdir -p /etc/kubernetes /var/lib/kubelet/pki && touch /etc/kubernetes/kubelet.conf && echo key >/var/lib/kubelet/pki/key && sh /usr/local/sbin/muster-scratch identity";
    cluster.ask(NODE, &format!("{join} && echo kept >/scratch/file && sync"));
    let volume = "mkdir /var/lib/kubelet/volume && mount -t tmpfs none /var/lib/kubelet/volume";
    cluster.ask(
        NODE,
        &format!("{volume} && ! mountpoint -q /scratch/kubelet/volume"),
    );
    let restart = |while_off: &dyn Fn()| {
        lab.power("power-cut", NODE);
        while_off();
        lab.power("power-on", NODE);
        array_in_use(&cluster)
    };
    assert_eq!(restart(&|| {}), first);
    assert_eq!(cluster.ask(NODE, "cat /scratch/file"), "kept");

    // An array that lacks a link gets it, and one that leads nowhere goes.
    let links = "cd /var/lib/kubelet && rm pki && ln -s /var/lib/muster-scratch/kubelet/config.yaml . \
                 && sh /usr/local/sbin/muster-scratch identity && test ! -L config.yaml && cat pki/key && sync";
    assert_eq!(cluster.ask(NODE, links), "key");

    let second = restart(&|| drop(BLANK.map(|disk| make_blank(&cluster, disk))));
    assert_ne!(second, first);
    assert_eq!(
        cluster.ask(
            NODE,
            "test ! -e /scratch/file && cat /var/lib/kubelet/pki/key"
        ),
        "key"
    );

    cluster.ask(NODE, "sync");
    assert_ne!(restart(&|| drop(make_blank(&cluster, BLANK[1]))), second);
    assert!(foreign_bytes(&cluster) == foreign);
}

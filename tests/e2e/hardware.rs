//! A real agent watches a sysfs and a kernel log under its `--root`.

use muster_tests::hardware::{active_ports, gpus};
use muster_tests::loopback::Site;

use crate::bare_spec;

#[test]
fn a_fatal_xid_and_a_narrow_link_show_with_their_addresses_until_they_are_cleared() {
    let site = Site::serving(&bare_spec("{gpus: 2, infiniband: {ports: 2}, health: {}}"));
    active_ports(&site, "n1", 2);
    gpus(&site, "n1", 2);
    site.write("n1/dev/kmsg", "6,1,10,-;NVRM: loading the driver\n");
    let agent = site.agent("n1", "nodes", 1);
    site.wait();
    assert_eq!(site.status()["problems"], serde_json::json!([]));

    let forged = "12,2,20,-;NVRM: Xid (PCI:0000:01:00): 48, written by a user\n";
    let real = "4,3,30,-;NVRM: Xid (PCI:0000:02:00): 119, pid=1, name=<b>, Timeout\n";
    site.write("n1/dev/kmsg", &format!("{forged}{real}"));
    let node = site.node(
        "n1",
        "configured",
        "the GPU at 0000:02:00.0 has had Xid 119",
    );
    assert_eq!(node["hardware_faults"].as_array().unwrap().len(), 1);
    site.shows(&["events"], &["hardware", "0000:02:00.0"]);

    drop(agent);
    site.write(
        "n1/sys/bus/pci/devices/0000:01:00.0/current_link_width",
        "8\n",
    );
    let _agent = site.agent("n1", "nodes", 1);
    site.node(
        "n1",
        "configured",
        "the GPU at 0000:01:00.0 has 8 lanes, where others have 16",
    );
    site.muster(&["node", "resume", "n1"]).ok();
    site.shows(&["events"], &["its hardware faults are cleared"]);
    assert!(!site.muster(&["explain", "n1"]).ok().contains("Xid"));
}

#[test]
fn a_node_that_cannot_run_the_fabric_test_is_shown_as_untested() {
    let site = Site::serving(&bare_spec(
        "{infiniband: {ports: 2, test: {min-gbps: 100}}}",
    ));
    active_ports(&site, "n1", 2);
    let _agents = [site.agent("n1", "nodes", 1), site.agent("n2", "other", 2)];
    site.node("n2", "configured", "");
    site.muster(&["fabric", "test", "n2"])
        .fails(1, "add `test: {}` there");
    site.node(
        "n1",
        "configured",
        "its ports are untested, since its agent runs under --root",
    );
    site.shows(&["fabric", "report"], &["mlx5_1/1", "2 ports: 2 untested"]);
}

#[test]
fn bad_hardware_settings_are_refused_with_a_remedy() {
    for (pool, words) in [
        (
            "{health: {on-fault: drain}}",
            "only the Nodes of a cluster whose servers it runs",
        ),
        (
            "{health: {checks: [{name: a, command: []}]}}",
            "give `a` a command",
        ),
        (
            "{infiniband: {profile: aws-p5, pkey: '0x8012'}}",
            "only InfiniBand has partitions",
        ),
        (
            "{infiniband: {traffic-class: 106}}",
            "only for `link: roce`",
        ),
        ("{scratch: {model: ' '}}", "lsblk"),
        (
            "{scratch: {model: m, mount: /var}}",
            "would hide what the machine needs",
        ),
        ("{scratch: {model: m, mount: '/a b'}}", "like /scratch"),
        ("{scratch: {model: m, for: [kubelet]}}", "run no Kubernetes"),
        (
            "{topology-labels: {leaf: muster/spine}}",
            "give each its own",
        ),
    ] {
        let site = Site::offline(&bare_spec("{}"));
        site.write("cluster.yaml", &bare_spec(pool));
        site.muster(&["check"]).fails(2, words);
    }
}

/// The capture is from leptonai/gpud (Apache-2.0). Some of its error counters are above zero.
#[test]
#[ignore = "needs MUSTER_H100_CAPTURE, the path of a .tar.gz that is not part of this repository"]
fn a_real_h100_machines_counters_are_a_fault_only_once_one_rises() {
    let site = Site::serving(&bare_spec(
        "{infiniband: {ports: 8, rate: 400}, health: {}}",
    ));
    std::fs::create_dir(site.path("n1")).unwrap();
    let capture =
        muster_tests::programs::repository().join(std::env::var_os("MUSTER_H100_CAPTURE").unwrap());
    let mut tar = site.command_at("tar");
    muster_tests::programs::Ran::of(tar.args(["-C", "n1", "-xzf"]).arg(capture)).ok();
    let _agent = site.agent("n1", "nodes", 1);
    site.wait();
    assert_eq!(site.status()["problems"], serde_json::json!([]));
    site.write(
        "n1/sys/class/infiniband/mlx5_4/ports/1/counters/symbol_error",
        "9999\n",
    );
    site.node("n1", "configured", "mlx5_4/1 has had 9999 symbol errors");
}

//! Hardware faults on a real cluster. The GPUs, the kernel's log and `ib_write_bw` are stand-ins.

use muster_tests::lab::{LIMIT, Lab, Machine};
use muster_tests::{example, until};
use serde_json::{Value, json};

use crate::{HEADS, LB, expect, machine};

const GPUS: [Machine; 4] = [
    machine("gpu-0", "workers", "10.77.0.30"),
    machine("gpu-1", "workers", "10.77.0.31"),
    machine("gpu-2", "workers", "10.77.0.32"),
    machine("gpu-3", "workers", "10.77.0.33"),
];
const SICK: Machine = GPUS[1];
const PERFTEST: &str = "#!/bin/sh
echo ran >>/var/log/ib_write_bw
echo ' #bytes #iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps]'
echo ' 65536 1000 0.00 390.00 0.7'
";
/// A lab machine's kernel log is /dev/null. This one lasts until the machine reboots.
const LOG_XID: &str = "echo '4,1,1,-;NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.' >/run/kmsg \
                       && ln -sf /run/kmsg /dev/kmsg";

fn bake_hardware(lab: &Lab) {
    for (file, value) in [
        ("class/infiniband/mlx5_0/ports/1/link_layer", "InfiniBand"),
        ("class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE"),
        ("bus/pci/devices/0000:01:00.0/vendor", "0x10de"),
        ("bus/pci/devices/0000:01:00.0/class", "0x030200"),
    ] {
        lab.bake(&format!("/opt/sys/{file}"), value);
    }
    lab.bake(
        "/etc/systemd/system/muster-agent.service.d/sysfs.conf",
        "[Service]\nBindPaths=/opt/sys/class:/sys/class /opt/sys/bus:/sys/bus\n",
    );
    lab.bake("/usr/local/bin/ib_write_bw", PERFTEST);
}

/// The Node's label, whether it has the taint and a cordon, and its condition.
fn state_of(lab: &Lab, machine: Machine) -> Value {
    let node = expect::get(lab, &["node", machine.name]);
    let mut conditions = node["status"]["conditions"].as_array().unwrap().iter();
    let condition = conditions.find(|it| it["type"] == "HardwareFault");
    json!([
        node["metadata"]["labels"]["muster/hardware"],
        node["spec"]["taints"]
            .to_string()
            .contains("muster/hardware"),
        node["spec"]["unschedulable"] == true,
        condition.map(|it| &it["status"]),
    ])
}

fn comes_to(lab: &Lab, machine: Machine, expected: &Value) {
    until(LIMIT, || {
        let state = state_of(lab, machine);
        (state == *expected).then_some(()).ok_or(state.to_string())
    });
}

fn run_pod_on(lab: &Lab, machine: Machine) {
    let container =
        json!({"name": "job", "image": "registry.k8s.io/pause:3.10.1", "imagePullPolicy": "Never"});
    let job = json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": machine.name},
        "spec": {"backoffLimit": 0, "template": {"spec": {
            "nodeName": machine.name,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
        }}},
    });
    lab.write("job.json", job.to_string());
    lab.kubectl(&["apply", "-f", "job.json"]).ok();
    until(LIMIT, || {
        let nodes = nodes_with_pods(lab);
        nodes.contains(machine.name).then_some(()).ok_or(nodes)
    });
}

fn nodes_with_pods(lab: &Lab) -> String {
    let nodes = "jsonpath={.items[*].spec.nodeName}";
    lab.kubectl(&["get", "pods", "-o", nodes]).ok()
}

#[test]
fn a_fatal_xid_takes_a_node_through_drain_reboot_and_retest_and_a_storm_stops_at_max_out() {
    let lab = Lab::start();
    bake_hardware(&lab);
    lab.write("lab/auto-reboot", "");
    let mut spec = example::of_the_lab(&lab);
    spec["pools"]["heads"]["count"] = json!(1);
    let check = json!({"name": "diag", "command": ["touch", "/var/log/checked"]});
    spec["pools"]["workers"] = json!({
        "roles": ["worker"],
        "count": GPUS.len(),
        "gpus": 1,
        "infiniband": {"test": {}},
        "health": {"on-fault": "reboot", "max-out": 2, "checks": [check]},
    });
    lab.boot(&[&[LB, HEADS[0]], &GPUS[..]].concat(), "cloud-config");
    example::apply(&lab, &spec);
    lab.wait();
    let sound = json!(["ok", false, false, "False"]);
    let out = json!(["degraded", true, true, "True"]);
    assert_eq!(
        GPUS.map(|machine| state_of(&lab, machine)),
        [(); 4].map(|()| sound.clone())
    );

    let busy = GPUS[0];
    run_pod_on(&lab, busy);
    run_pod_on(&lab, SICK);
    let boot_of = |machine| lab.on(machine, "cat /proc/sys/kernel/random/boot_id").ok();
    let tests_of = |machine| lab.on(machine, "wc -l </var/log/ib_write_bw").ok();
    let boot = boot_of(SICK);
    let tests = [busy, SICK].map(tests_of);
    let started = std::time::Instant::now();
    lab.on(SICK, LOG_XID).ok();
    comes_to(&lab, SICK, &out);
    println!("tainted and cordoned after {:.0?}", started.elapsed());
    let described = lab.kubectl(&["describe", "node", SICK.name]).ok();
    assert!(
        described.contains("the GPU at 0000:01:00.0 has had Xid 79"),
        "{described}"
    );
    comes_to(&lab, SICK, &sound);
    println!("back at work after {:.0?}", started.elapsed());
    assert_ne!(boot_of(SICK), boot);
    assert_eq!(nodes_with_pods(&lab), busy.name);
    assert!(tests_of(busy) == tests[0] && tests_of(SICK) != tests[1]);
    lab.on(SICK, "test -e /var/log/checked").ok();
    println!("{}", lab.muster(&["events", "--node", SICK.name]).ok());

    spec["pools"]["workers"]["health"]["on-fault"] = json!("drain");
    example::apply(&lab, &spec);
    for machine in GPUS {
        lab.on(machine, LOG_XID).ok();
    }
    let left_at_work = json!(["ok", false, false, "True"]);
    until(LIMIT, || {
        let states = GPUS.map(|machine| state_of(&lab, machine));
        let count = |state: &Value| states.iter().filter(|it| *it == state).count();
        assert!(states.iter().filter(|it| it[0] == "degraded").count() <= 2);
        (count(&out) == 2 && count(&left_at_work) == 2)
            .then_some(())
            .ok_or(format!("{states:?}"))
    });
    println!("{}", lab.muster(&["status"]).ok());

    lab.muster(&["node", "resume", "--pool", "workers"]).ok();
    for machine in GPUS {
        comes_to(&lab, machine, &sound);
    }
    lab.wait();
}

//! `examples/crusoe-rke2`, from startup scripts. The agents see a made-up sysfs of an H100 machine.

use muster_tests::example;
use muster_tests::lab::{LIMIT, Lab, Machine};
use muster_tests::release::Release;
use muster_tests::until;
use muster_tests::web::{SITE, Web};
use serde_json::json;

use crate::{HEADS, LB, expect, machine};

const GPUS: [Machine; 2] = [
    machine("gpu-0", "gpu", "10.77.0.30"),
    machine("gpu-1", "gpu", "10.77.0.31"),
];
const PORT: &str = "/opt/sys/class/infiniband/mlx5_4/ports/1";

/// One Ethernet port, and eight for InfiniBand of which one is down.
fn bake_hardware(lab: &Lab) {
    for index in 0..=8 {
        let (link_layer, state) = (
            if index == 0 { "Ethernet" } else { "InfiniBand" },
            if index == 4 { "1: DOWN" } else { "4: ACTIVE" },
        );
        let port = [
            ("link_layer", link_layer),
            ("state", state),
            ("phys_state", "2: Polling"),
            ("rate", "400 Gb/sec (4X NDR)"),
            ("pkeys/0", "0x7fff"),
            ("pkeys/1", "0x8012"),
        ];
        port.iter().for_each(|(name, value)| {
            lab.bake(
                &format!("/opt/sys/class/infiniband/mlx5_{index}/ports/1/{name}"),
                value,
            )
        });
    }
    for (bus, (name, value)) in (1..=8)
        .flat_map(|bus| [("vendor", "0x10de"), ("class", "0x030200")].map(|file| (bus, file)))
    {
        lab.bake(
            &format!("/opt/sys/bus/pci/devices/0000:0{bus}:00.0/{name}"),
            value,
        );
    }
    lab.bake(
        "/etc/systemd/system/muster-agent.service.d/sysfs.conf",
        "[Service]\nBindPaths=/opt/sys/class:/sys/class /opt/sys/bus:/sys/bus\n",
    );
    lab.bake(
        "/etc/crusoe/nccl_topo/h100-80gb-sxm-ib-cloud-hypervisor.xml",
        "<system/>",
    );
    lab.bake("/etc/nccl.conf", "NCCL_SOCKET_IFNAME=eth0\n");
}

/// Plays one of NVIDIA's operators: once the cluster waits for its policy, it reports that ready.
fn report_ready(lab: &Lab, policy: &str) {
    until(LIMIT, || {
        let reason = lab.status()?["cluster"]["reason"].to_string();
        if reason.contains(&format!("waiting for {policy}")) {
            Ok(())
        } else {
            Err(reason)
        }
    });
    lab.write("kubeconfig", lab.muster(&["kubeconfig"]).ok());
    let ready = json!({"status": {"state": "ready"}}).to_string();
    until(LIMIT, || {
        lab.kubectl(&["patch", policy, "--type=merge", "--patch", &ready])
            .result()
    });
}

#[test]
fn the_crusoe_example_admits_a_gpu_node_only_with_its_whole_fabric() {
    let lab = Lab::start();
    let (web, release) = (Web::start(&lab), Release::of(&lab, "rke2"));
    bake_hardware(&lab);
    lab.bake_kernel_tools();
    let mut spec = example::named(&lab, "crusoe-rke2");
    release.mirror(&web, &mut spec);
    web.serve_charts(&lab, &mut spec);
    spec["pools"]["gpu"]["host"] = json!({"repositories": {"nvidia": {"url": format!("{SITE}/repositories/apt"), "suite": "/", "key": "apt.asc"}}, "packages": ["lab-hello"]});
    let nodes = [&GPUS[..], &HEADS].concat();
    lab.boot(&[&nodes[..], &[LB]].concat(), "shell");
    let set_port = |machine, state: &str| {
        lab.on(machine, &format!("echo '{state}' >{PORT}/state"))
            .ok()
    };
    set_port(GPUS[0], "4: ACTIVE");
    example::apply(&lab, &spec);

    lab.node(GPUS[0], "ready", "");
    lab.node(
        GPUS[1],
        "waiting",
        "7 of 8 ports active: mlx5_4/1 is DOWN (Polling)",
    );
    lab.on(
        GPUS[1],
        "rke2 --version && ! systemctl is-active rke2-agent",
    )
    .ok();
    set_port(GPUS[1], "4: ACTIVE");
    report_ready(&lab, "nicclusterpolicies.mellanox.com/nic-cluster-policy");
    report_ready(&lab, "clusterpolicies.nvidia.com/cluster-policy");
    lab.wait();
    expect::ready_nodes(&lab, &nodes);
    expect::orderly_joins(&lab, "rke2", &HEADS, &nodes);
    expect::a_personal_kubeconfig_works(&lab);
    assert_eq!(
        expect::chart_values(&lab, "gpu-operator", "gpu-operator")["driver"]["rdma"],
        json!({"enabled": true, "useHostMofed": true})
    );
    lab.kubectl(&[
        "apply",
        "--dry-run=client",
        "-f",
        concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../examples/crusoe-rke2/nccl-pod.yaml"
        ),
    ])
    .ok();
    for head in HEADS {
        assert_eq!(lab.on(head, "stat -c %a /etc/rancher/rke2/rke2.yaml; systemctl is-enabled rke2-server; grep -c ^server: /etc/rancher/rke2/config.yaml.d/40-*").ok(), "600\nenabled\n1\n");
    }
    let server_token = lab
        .on(HEADS[0], "sed 's/.*://' /var/lib/rancher/rke2/server/token")
        .ok();
    assert_eq!(
        lab.on(
            GPUS[0],
            &format!(
                "grep -rl {} /etc /var/lib/muster-agent /var/lib/rancher",
                server_token.trim()
            )
        )
        .stdout,
        ""
    );
    expect::never_shown(&lab, &[&nodes[..], &[LB]].concat(), server_token.trim());

    let settings = || {
        lab.on(GPUS[1], "cat /etc/nccl.conf /etc/ucx/ucx.conf; systemctl show -p LimitMEMLOCK -p MainPID rke2-agent").ok()
    };
    let before = settings();
    let adapters = format!(
        "NCCL_IB_HCA=={}",
        Vec::from_iter((1..=8).map(|index| format!("mlx5_{index}:1"))).join(",")
    );
    for line in [
        &adapters,
        "NCCL_IB_PKEY=1",
        "NCCL_IB_QPS_PER_CONNECTION=2",
        "NCCL_SOCKET_IFNAME=eth0",
        "UCX_IB_PKEY=0x12",
        "LimitMEMLOCK=infinity",
    ] {
        assert!(
            before.lines().any(|found| found == line),
            "no {line} in {before}"
        );
    }

    let labelled = |state: &str| {
        until(LIMIT, || {
            lab.kubectl(&[
                "get",
                "nodes",
                "-o",
                "name",
                "-l",
                &format!("node-role.kubernetes.io/gpu,muster/hardware={state}"),
            ])
            .result()
            .and_then(|names| {
                if names.contains(GPUS[1].name) {
                    Ok(())
                } else {
                    Err(names)
                }
            })
        })
    };
    set_port(GPUS[1], "2: INIT");
    labelled("degraded");
    lab.node(GPUS[1], "ready", "mlx5_4/1 is INIT");
    assert_eq!(settings(), before);
    set_port(GPUS[1], "4: ACTIVE");
    labelled("ok");
}

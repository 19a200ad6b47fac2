//! The real programs on loopback, with other people's: Chromium, promtool, grpcurl, PostgreSQL and
//! SeaweedFS. Run these with `make interop`.

#![allow(clippy::unwrap_used, reason = "a panic is the failure")]

mod monitoring;
mod page;
mod snapshots;
mod standby;

use muster_tests::hardware::{active_ports, set_port};
use muster_tests::loopback::Site;
use muster_tests::programs::Background;

const SPEC: &str = "version: 1\nname: training\nkubernetes: {distro: rke2, version: v1.35.7+rke2r1, start: false}\n\
                    pools: {lb: {roles: [load-balancer]}, heads: {roles: [control-plane, etcd]}, gpu: {roles: [worker], count: 3, infiniband: {ports: 8}}}\n";
const MARKUP: &str = "<img src=x onerror=document.title=1><b id=injected>";

/// One GPU node is sound, one has a port down and markup in all that it says, and one never calls.
fn troubled_cluster(serve: &[&str]) -> (Site, Vec<Background>) {
    let mut site = Site::offline(SPEC);
    site.serve(serve);
    site.muster(&["apply"]).ok();
    active_ports(&site, "gpu-0", 8);
    active_ports(&site, "gpu-1", 8);
    set_port(&site, "gpu-1", 4, "1: DOWN", &format!("2: {MARKUP}"));
    site.write("gpu-1/var/log/rke2-agent.log", &format!("</pre>{MARKUP}\n"));
    let machines = [
        ("lb", "lb", 10),
        ("head-0", "heads", 20),
        ("gpu-0", "gpu", 30),
        ("gpu-1", "gpu", 31),
    ];
    let agents = machines
        .map(|(name, pool, host)| site.agent(name, pool, host))
        .into();
    for name in ["lb", "head-0", "gpu-0"] {
        site.node(name, "configured", "");
    }
    site.node("gpu-1", "waiting", "is DOWN");
    (site, agents)
}

//! The kernel settings that Kubernetes needs on every node.

use muster_proto::v1::Step;

use crate::render::step::{self, StepExt};

const MODULES_FILE: &str = "/etc/modules-load.d/muster-kubernetes.conf";
/// Sorts before the file of `host.sysctls`, which therefore wins.
const SYSCTL_FILE: &str = "/etc/sysctl.d/80-muster-kubernetes.conf";
const SYSCTLS: &str = "net.ipv4.ip_forward = 1\nnet.bridge.bridge-nf-call-iptables = 1\nnet.bridge.bridge-nf-call-ip6tables = 1\n";
/// A kernel may have the modules built in, or lack them, which is for kubeadm's preflight to judge.
const LOAD: &str = r#"modprobe -a overlay br_netfilter; exec sysctl -e -p "$0""#;

pub fn steps() -> [Step; 3] {
    let modules = step::file(MODULES_FILE, "overlay\nbr_netfilter\n".to_owned(), 0o644);
    let sysctls = step::file(SYSCTL_FILE, SYSCTLS.to_owned(), 0o644);
    let load = step::command("kernel-for-kubernetes", &["sh", "-c", LOAD, SYSCTL_FILE], 120)
        .on_change_of(&[&modules, &sysctls]);
    [modules, sysctls, load]
}

//! Which folders `replace` may empty.

use std::path::Path;

use super::{Layer, Problem, Spec};

/// A machine or its cluster needs everything in these, at any depth.
const VITAL_THROUGHOUT: &str = "
    /bin /boot /dev /etc/kubernetes /etc/rancher /etc/ssh /etc/systemd /lib /proc /run /sbin /sys
    /usr/bin /usr/lib /usr/lib64 /usr/local/bin /usr/sbin /usr/share/zoneinfo /var/lib/containerd
    /var/lib/dpkg /var/lib/etcd /var/lib/kubelet /var/lib/muster-set-aside /var/lib/rancher
    /var/lib/rpm";
/// These are vital too, but a user may have a folder of their own inside one.
const VITAL: &str = "
    /etc/alternatives /etc/apk /etc/apt /etc/init.d /etc/pam.d /etc/pki /etc/runlevels /etc/security
    /etc/selinux /etc/ssl /usr/libexec /var/lib/cloud /var/lib/cni /var/lib/systemd";
/// Packages, cloud-init or muster write into these, and some users manage one whole.
const SHARED: &str = "
    /etc/NetworkManager /etc/apt/keyrings /etc/apt/sources.list.d /etc/apt/trusted.gpg.d /etc/cloud
    /etc/cni/net.d /etc/conf.d /etc/containerd /etc/default /etc/dnf /etc/haproxy /etc/modprobe.d
    /etc/modules-load.d /etc/netplan /etc/network /etc/ssl/certs /etc/sudoers.d /etc/sysconfig
    /etc/sysctl.d /etc/udev /etc/yum.repos.d /etc/zypp /opt/cni/bin /opt/rke2 /root/.ssh
    /usr/local/lib/systemd /usr/local/sbin /var/cache /var/lib/docker /var/lib/haproxy /var/log
    /var/spool";

#[derive(PartialEq)]
pub(super) enum Harm {
    Certain,
    Possible,
    Unknown,
}

fn holds_any(folder: &str, list: &str) -> bool {
    list.split_whitespace()
        .any(|it| Path::new(it).starts_with(folder))
}

/// Whether a machine is known to need what is in this folder.
pub(super) fn is_vital(folder: &str) -> bool {
    let mut throughout = VITAL_THROUGHOUT.split_whitespace();
    throughout.any(|it| Path::new(folder).starts_with(it))
        || holds_any(folder, VITAL_THROUGHOUT)
        || holds_any(folder, VITAL)
}

pub(super) fn harm(folder: &str) -> Harm {
    let is_top_level = folder.matches('/').count() < 2;
    if is_top_level || is_vital(folder) {
        Harm::Certain
    } else if holds_any(folder, SHARED) {
        Harm::Possible
    } else {
        Harm::Unknown
    }
}

pub(super) fn warnings(layer: &Layer) -> Vec<Problem> {
    let message = "the system has files of its own here, and `replace` deletes those; list them in the source, or take `replace` out";
    let replaced = layer
        .host
        .files
        .iter()
        .filter(|(_, placement)| placement.replace);
    replaced
        .filter(|(path, _)| harm(path) == Harm::Possible)
        .map(|(path, _)| {
            Problem::warning(
                &[&layer.path[..], &["host", "files", path]].concat(),
                message,
            )
        })
        .collect()
}

impl Spec {
    /// The folders that `replace` empties though the system writes into them, each with the keys
    /// of the layer that asks for it.
    pub(crate) fn replaced_system_folders(&self) -> Vec<(Vec<&str>, &str)> {
        let mut folders = Vec::new();
        for layer in self.layers() {
            for (path, placement) in &layer.host.files {
                if placement.replace && harm(path) == Harm::Possible {
                    folders.push((layer.path.clone(), path.as_str()));
                }
            }
        }
        folders
    }
}

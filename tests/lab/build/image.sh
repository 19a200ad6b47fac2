#!/usr/bin/env bash
# Builds a machine's root filesystem in FOLDER/root: Debian, Kubernetes, etcd and the files in
# ../image, and OpenRC's layer in FOLDER/openrc. Usage: image.sh FOLDER KUBERNETES_VERSION PREVIOUS_VERSION
set -euo pipefail
umask 022

here=$(dirname "${BASH_SOURCE[0]}")
image=$1 version=$2 previous=$3
root=$image/root scratch=$image/scratch

packages=(
    systemd systemd-sysv dbus cloud-init procps iproute2 iptables conntrack curl ca-certificates
    containerd runc containernetworking-plugins haproxy keepalived busybox-static
    zypper dnf rpm createrepo-c gpg gpg-agent apt-utils openssl
)
# Downloaded but not installed: they go into a layer of their own.
openrc_packages=(openrc librc1 libeinfo1 sysvinit-core)
# These would act on the host's hardware, on the address that the lab gives, or on the internet.
masked_units=(
    apt-daily.timer apt-daily-upgrade.timer e2scrub_all.timer e2scrub_reap.service fstrim.timer
    networking.service systemd-networkd.service systemd-networkd-wait-online.service
    systemd-binfmt.service systemd-modules-load.service systemd-pstore.service
    console-getty.service
)
control_plane=(kube-apiserver kube-controller-manager kube-scheduler)

mkdir -p "$scratch"/{bin,openrc}

echo "lab: fetching Kubernetes $version, CoreDNS and helm"
"$here/kubernetes.sh" "$version" "$scratch"
"$here/coredns.sh" "$scratch"
"$here/helm.sh" "$scratch"

echo "lab: fetching etcd"
# Bookworm's etcd is 3.4, too old for kubeadm. Trixie's runs on bookworm.
mmdebstrap --quiet --variant=extract --include=etcd-server,etcd-client trixie "$scratch/etcd"
install "$scratch"/etcd/usr/bin/{etcd,etcdctl,etcdutl} "$scratch/bin"

echo "lab: installing Debian"
download_openrc="cd ${scratch@Q}/openrc && APT_CONFIG=\$MMDEBSTRAP_APT_CONFIG"
download_openrc+=" apt-get -qq -o APT::Sandbox::User=root download ${openrc_packages[*]}"
mmdebstrap --quiet --variant=minbase --include="${packages[*]}" \
    --customize-hook="$download_openrc" \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/locale/*' bookworm "$root"
install "$scratch"/bin/{kubeadm,kubelet,kubectl,etcdctl} "$root/usr/bin"
# Off the PATH, so that a test decides whether a machine has helm.
install -D "$scratch/bin/helm" "$root/opt/lab/bin/helm"
cp -r "$here/../image/." "$root"
mkdir -p "$root"/{etc/kubernetes/manifests,etc/cni/net.d,var/lib/kubelet,var/log/journal}
mkdir -p "$root"/etc/{yum.repos.d,zypp/repos.d}
# Network plugins expect this folder, and Debian's package uses another.
mkdir -p "$root/opt/cni"
cp -al "$root/usr/lib/cni" "$root/opt/cni/bin"
# mmdebstrap copies the host's resolver and names Debian's mirrors, which no machine can reach.
: >"$root/etc/resolv.conf"
: >"$root/etc/apt/sources.list"
rm -f "$root/var/lib/dbus/machine-id"
systemctl --quiet --root="$root" disable haproxy.service keepalived.service
systemctl --quiet --root="$root" enable containerd.service lab-kernel.service
systemctl --quiet --root="$root" mask "${masked_units[@]}"

echo "lab: making package repositories"
unshare --net --pid --kill-child --root="$root" \
    env -i PATH=/usr/local/sbin:/usr/sbin:/usr/bin lab-repositories /opt/lab/repositories

echo "lab: making the OpenRC layer"
"$here/openrc.sh" "$image" "$scratch/openrc"

echo "lab: fetching Kubernetes $previous, to upgrade from"
mkdir -p "$scratch/previous/bin" "$root/opt/lab/previous"
MUSTER_LAB_KUBERNETES_DIR=${MUSTER_LAB_PREVIOUS_DIR:-} "$here/kubernetes.sh" "$previous" "$scratch/previous"
"$here/archives.sh" "$root" "$scratch/previous" "$previous" "${control_plane[@]}"
mv "$scratch"/previous/{bin/kube{adm,let,ctl},archives/kube-*.tar} "$root/opt/lab/previous"
echo "v$previous" >"$root/opt/lab/previous/version"

echo "lab: importing container images"
"$here/archives.sh" "$root" "$scratch" "$version" "${control_plane[@]}" \
    etcd kube-proxy coredns pause busybox
unshare --mount --net --pid --kill-child "$here/import.sh" "$image" "$scratch/archives"

rm -rf --one-file-system "$scratch"

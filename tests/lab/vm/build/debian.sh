#!/usr/bin/env bash
# Installs a Debian release in FOLDER/SYSTEM/root, with a kernel and the files in ../image, and puts
# the packages that a node may install later in FOLDER/mirrors/SYSTEM. Usage: debian.sh FOLDER SYSTEM SUITE
set -euo pipefail

here=$(dirname "${BASH_SOURCE[0]}")
folder=$1 system=$2 suite=$3
root=$folder/$system/root mirror=$folder/mirrors/$system

# What any cloud image has.
installed=(
    linux-image-amd64 systemd systemd-sysv udev dbus kmod iproute2 procps ca-certificates
    cloud-init cloud-guest-utils fdisk e2fsprogs
)
# The mirror has these and their dependencies, without what they only recommend.
mirrored=(
    containerd containernetworking-plugins iptables conntrack ethtool socat apparmor haproxy curl
    perftest ibverbs-providers mdadm
)

mkdir -p "$mirror/partial" "$folder/$system"
# An initrd with only the drivers for the disk is quick to build and to boot.
small_initrd="mkdir -p \$1/etc/initramfs-tools/conf.d && cp ${here@Q}/initramfs.conf \$1/etc/initramfs-tools/conf.d/lab"
small_initrd+=" && mkdir -p \$1/usr/share/initramfs-tools/modules.d"
small_initrd+=" && printf 'virtio_pci\\nvirtio_blk\\next4\\n' >\$1/usr/share/initramfs-tools/modules.d/lab"
download="APT_CONFIG=\$MMDEBSTRAP_APT_CONFIG apt-get -qq -o APT::Sandbox::User=root"
download+=" -o Dir::Cache::Archives=${mirror@Q} install --download-only ${mirrored[*]}"
mmdebstrap --quiet --variant=minbase --include="${installed[*]}" \
    --essential-hook="$small_initrd" --customize-hook="$download" \
    --dpkgopt=force-unsafe-io "$suite" "$root"
# That option was to speed up the build. The machines' own dpkg must sync as usual.
rm "$root/etc/dpkg/dpkg.cfg.d/99mmdebstrap"

rm -r "$mirror"/{partial,lock}
(
    cd "$mirror"
    apt-ftparchive packages . >Packages
    release=$(apt-ftparchive release .)
    echo "$release" >Release
)

cp -r "$here/../image/." "$root"
echo "deb [trusted=yes] http://10.77.0.1/$system ./" >"$root/etc/apt/sources.list"
cp "$folder/ca.crt" "$root/usr/local/share/ca-certificates/lab.crt"
chroot "$root" update-ca-certificates >/dev/null
# Each machine makes an id of its own at its first boot.
: >"$root/etc/machine-id"
rm -f "$root/var/lib/dbus/machine-id"
systemctl --quiet --root="$root" enable systemd-networkd.service lab-exec.socket
cp "$root"/boot/vmlinuz-* "$folder/$system/kernel"
cp "$root"/boot/initrd.img-* "$folder/$system/initrd"

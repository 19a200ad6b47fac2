#!/usr/bin/env bash
# Imports container images with the image's own containerd, so that no machine has to. Runs as
# PID 1 of throwaway namespaces. Usage: import.sh IMAGE_FOLDER ARCHIVE_FOLDER
set -euo pipefail

image=$1 archives=$2
root=$image/root
snapshotter=$root/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs

mkdir -p "$snapshotter"
mount -t tmpfs -o mode=700 snapshotter "$snapshotter"
mount -t tmpfs run "$root/run"
mount -t proc proc "$root/proc"

# It would report the CNI configuration, which each machine gets later, as an error.
chroot "$root" containerd --log-level=fatal &
containerd=$!
for archive in "$archives"/*.tar; do
    # ctr waits for the socket only once it exists.
    until [[ -S $root/run/containerd/containerd.sock ]]; do
        kill -0 "$containerd"
        sleep 0.1
    done
    chroot "$root" ctr --namespace=k8s.io images import - <"$archive" >/dev/null
done
kill "$containerd"
wait "$containerd"

# The snapshotter cannot write to an overlay, so each machine gets a real copy of its folder. That
# copy is tiny, because the unpacked layers are links into one folder that all machines share.
mkdir "$image/layers"
for snapshot in "$snapshotter"/snapshots/*; do
    mv "$snapshot/fs" "$image/layers/${snapshot##*/}"
    ln -s "/var/lib/lab/layers/${snapshot##*/}" "$snapshot/fs"
done
cp -a "$snapshotter" "$image/snapshotter"

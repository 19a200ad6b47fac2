#!/bin/sh
# Stops the static pods, and moves their manifests to the folder $1. If $2 is `server`, it fails
# unless kubeadm's control plane has ended. So it does for `at-once`, which is for a stopped kubelet
# and leaves other static pods alone.
set -eu
aside=$1 role=$2

# They are known by their credentials, since a pod or a service of the user's may run an etcd too.
control_plane() {
    grep -lsxE 'etcd|kube-(apiserver|controller|scheduler)' /proc/[0-9]*/comm | while read -r name_file; do
        process=${name_file%/comm}
        if tr '\0' '\n' <"$process/cmdline" | grep -qxF \
            -e --peer-cert-file=/etc/kubernetes/pki/etcd/peer.crt \
            -e --kubeconfig=/etc/kubernetes/controller-manager.conf \
            -e --kubeconfig=/etc/kubernetes/scheduler.conf \
            -e --kubelet-client-certificate=/etc/kubernetes/pki/apiserver-kubelet-client.crt; then
            echo "${process##*/}"
        fi
    done
}

# Usage: exit_once_ended SECONDS
exit_once_ended() {
    for _ in $(seq "$1"); do
        [ -n "$(control_plane)" ] || exit 0
        sleep 1
    done
}

mkdir -p "$aside"
for manifest in /etc/kubernetes/manifests/*.yaml; do
    case $role/${manifest##*/} in
    */etcd.yaml | */kube-apiserver.yaml | */kube-controller-manager.yaml | */kube-scheduler.yaml) ;;
    at-once/*) continue ;;
    esac
    [ ! -e "$manifest" ] || mv "$manifest" "$aside"
done
[ "$role" != worker ] || exit 0

[ "$role" = at-once ] || exit_once_ended 40
# The kubelet has not stopped them, so it may be down. Without manifests, nothing starts them again.
for signal in TERM KILL; do
    for id in $(control_plane); do
        kill -s "$signal" "$id" || true
    done
    exit_once_ended 10
done
echo "etcd or the API server still runs and cannot be killed; reboot the machine" >&2
exit 1

#!/bin/sh
# Has the kubelet run etcdutl as a static pod, and puts the data that it makes in the place of etcd's.
# etcd must be stopped. Its former data goes to the folder ASIDE. The script may be cut short at any
# point, and be run again.
# Usage: POD_FILE POD_NAME OUTPUT_FOLDER EPOCH ASIDE
set -eu
umask 077
pod_file=$1 pod_name=$2 output=$3 epoch=$4 aside=$5
data=/var/lib/etcd/member
work=${output%/*}
manifest=/etc/kubernetes/manifests/muster-restore.json
trap 'rm -f "$manifest"' EXIT

run_etcdutl() {
    image=$(kubeadm config images list --config /etc/kubernetes/muster/kubeadm.yaml | grep -E '/etcd[:@]')
    logs=$(sed -n 's/^podLogsDir: *//p' /var/lib/kubelet/config.yaml)
    pod_logs=${logs:-/var/log/pods}/kube-system_$pod_name

    # The kubelet ignores a file whose name begins with a dot, so it never reads half of this one.
    mkdir -p "$work" "${manifest%/*}"
    kubectl set image --local --filename="$pod_file" "*=$image" --output=json >"${manifest%/*}/.muster-restore"
    mv "${manifest%/*}/.muster-restore" "$manifest"

    echo "waiting for the kubelet to run etcdutl from $image, in the static pod $pod_name"
    until ls "$pod_logs"*/done/*.log >/dev/null 2>&1; do
        if grep -hsE ' (Error|panic):|[[:space:]](fatal|panic)[[:space:]]' "$pod_logs"*/restore/*.log >&2; then
            echo "etcdutl has failed, and etcd's data is as it was" >&2
            exit 1
        fi
        sleep 1
    done
}

set_former_data_aside() {
    [ -d "$work/former" ] || return 0
    mkdir -p "$aside"
    mv "$work/former" "$(mktemp -d "$aside/etcd-XXXXXX")/member"
    sync
}

# An earlier try was cut short between its two moves.
if [ ! -d "$data" ] && [ -d "$work/former" ]; then
    mv "$work/former" "$data"
fi
set_former_data_aside

# Data that has this epoch already may have taken writes since.
if [ "$(cat "$data/muster-epoch" 2>/dev/null)" != "$epoch" ]; then
    run_etcdutl
    echo "$epoch" >"$output/member/muster-epoch"
    sync
    [ ! -d "$data" ] || mv "$data" "$work/former"
    mv "$output/member" "$data"
    sync
    set_former_data_aside
fi
rm -rf "$work"

#!/bin/sh
# Saves this server's etcd to the file $1. $2 is the file with the API server's keys for encryption
# at rest, or is empty. The host has no etcdctl, so this runs the one in the image of its etcd.
# shellcheck disable=SC3013 # Every shell that muster supports has `test -ef`.
set -eu
file=$1 encryption_config=$2
database=/var/lib/etcd/member/snap/db
pki=/etc/kubernetes/pki/etcd

fail() {
    echo "$1" >&2
    exit 1
}

# Prints the root folder of etcd's container. Any pod can give a process etcd's name and flags, so
# etcd is known by having the cluster's database open.
root_of_etcd() {
    grep -lsx etcd /proc/[0-9]*/comm | while read -r name_file; do
        process=${name_file%/comm}
        for open_file in "$process"/fd/*; do
            if [ "$open_file" -ef "$database" ]; then
                echo "$process/root"
                exit 0
            fi
        done
    done
}

if grep -qse --encryption-provider-config= /etc/kubernetes/manifests/kube-apiserver.yaml &&
    [ ! -f "$encryption_config" ]; then
    fail "the API server encrypts at rest, and a snapshot cannot be restored without its keys; name their file in the spec, by encryption-provider-config in apiServer.extraArgs"
fi

# A power cut or a killed agent leaves its file behind.
folder=${file%/*}
for leftover in "$folder"/*; do
    [ "$leftover" = "$file" ] || rm -f "$leftover"
done

root=$(root_of_etcd)
[ -n "$root" ] || fail "cannot find a running etcd that has $database open"
etcdctl=
for program in "$root"/bin/etcdctl "$root"/usr/bin/etcdctl "$root"/usr/local/bin/etcdctl; do
    [ ! -x "$program" ] || etcdctl=$program
done
[ -n "$etcdctl" ] || fail "cannot find etcdctl in the image of etcd; use an image that has it"

# etcd may be on the same disk, and must not run out of space.
needed_kib=$(du -k "$database" | awk '{ print $1 * 2 }')
free_kib=$(df -Pk "$folder" | awk 'NR == 2 { print $4 }')
if [ "$free_kib" -lt "$needed_kib" ]; then
    fail "cannot save etcd: $folder has $free_kib KiB free, and needs $needed_kib KiB, which is twice the database"
fi

exec "$etcdctl" --endpoints=https://127.0.0.1:2379 --cacert="$pki/ca.crt" \
    --cert="$pki/healthcheck-client.crt" --key="$pki/healthcheck-client.key" snapshot save "$file"

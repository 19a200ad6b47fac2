#!/bin/sh
# Copies the stopped etcd's data from the RKE2 or k3s data folder $1 to the new folder $2, which
# appears only when it is whole.
set -eu
umask 077
etcd=$1/server/db/etcd copy=$2

# A reset takes either for a server without data, and would found an empty cluster.
if [ ! -d "$etcd/member/wal" ] || [ -e "$etcd/tombstone" ]; then
    echo "$etcd holds no data of a member; recover from another server, or restore a snapshot" >&2
    exit 1
fi

mkdir -p "${copy%/*}"
rm -rf "$copy.part"
trap 'rm -rf "$copy.part"' EXIT
cp -a "$etcd" "$copy.part"
sync
mv "$copy.part" "$copy"
sync

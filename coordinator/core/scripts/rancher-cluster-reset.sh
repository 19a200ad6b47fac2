#!/bin/sh
# Has the RKE2 or k3s program $1, with the data folder $2, make this server etcd's only member. That
# member gets the data of the snapshot $3, if one is given.
set -eu
program=$1 data=$2 snapshot=${3-}
etcd=$data/server/db/etcd

# The config names a server, which a reset refuses. It may also name S3, and a file for the log.
set -- --cluster-reset --server= --etcd-s3=false --log=
if [ -n "$snapshot" ]; then
    # The program reads the data that is there before it replaces it, and half of it may not open.
    if [ -e "$snapshot.tried" ] && [ -e "$etcd" ]; then
        mv "$etcd" "$(mktemp -d "$etcd-unfinished-XXXXXX")/"
    fi
    touch "$snapshot.tried"
    sync
    set -- "$@" --cluster-reset-restore-path="$snapshot"
elif [ -d "$etcd/member/wal" ]; then
    # A try that was cut short leaves this file, which forbids another.
    rm -f "$data/server/db/reset-flag"
else
    echo "$etcd holds no data, so a reset would found an empty cluster" >&2
    exit 1
fi

log=$(mktemp)
trap 'rm -f "$log"' EXIT
# The status says nothing: the program also ends with 0 when it is asked to stop half-way.
"$program" server "$@" 2>&1 | tee "$log"
if ! grep -q 'restart without --cluster-reset' "$log"; then
    echo "${program##*/} did not finish the reset: $(grep -E 'level=(fatal|error)' "$log" | tail -n 1)" >&2
    exit 1
fi

#!/bin/sh
# Ends the etcd of the RKE2 or k3s data folder $1, and no other pod. RKE2's etcd outlives both its
# service and a reset that was cut short. The service must have been stopped.
# shellcheck disable=SC3013 # Every shell that muster supports has `test -ef`.
set -eu
database=$1/server/db/etcd/member/snap/db

# Any pod can give a process etcd's name, so etcd is known by having the database open.
etcd_processes() {
    grep -lsx etcd /proc/[0-9]*/comm | while read -r name_file; do
        process=${name_file%/comm}
        for open_file in "$process"/fd/*; do
            if [ "$open_file" -ef "$database" ]; then
                echo "${process##*/}"
                break
            fi
        done
    done
}

# Sends the signal $1, and waits for up to 30 s. It fails if etcd still runs then.
end_by() {
    for id in $(etcd_processes); do
        kill -s "$1" "$id" || true
    done
    for _ in $(seq 30); do
        [ -n "$(etcd_processes)" ] || return 0
        sleep 1
    done
    return 1
}

# Given the time, etcd writes all that it has applied to its database.
if ! end_by TERM && ! end_by KILL; then
    echo "etcd still has $database open; stop whatever starts it, or reboot the node" >&2
    exit 1
fi

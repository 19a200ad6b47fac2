#!/bin/sh
# Ends the API server, the controller manager and the scheduler, and waits until the kubelet has
# started them again. etcd goes on running, since it reads its certificates for each connection.
set -eu

# Prints the ids of the processes that have the flag $1. A pod of the user's may run the same
# programs, but not with kubeadm's files.
processes_with() {
    grep -lsE '^kube-(apiserver|controller|scheduler)' /proc/[0-9]*/comm | while read -r name_file; do
        process=${name_file%/comm}
        if tr '\0' '\n' <"$process/cmdline" | grep -qxF -e "$1"; then
            echo "${process##*/}"
        fi
    done
}

# Usage: has_ended ID SECONDS
has_ended() {
    for _ in $(seq "$2"); do
        [ -e "/proc/$1" ] || return 0
        sleep 1
    done
    return 1
}

running='' old=''
for flag in \
    --kubeconfig=/etc/kubernetes/scheduler.conf \
    --kubeconfig=/etc/kubernetes/controller-manager.conf \
    --kubelet-client-certificate=/etc/kubernetes/pki/apiserver-kubelet-client.crt; do
    for id in $(processes_with "$flag"); do
        running="$running $flag" old="$old $id"
        kill -s TERM "$id" || true
    done
done

# The API server finishes its requests within moments, and would then wait a minute for its watches.
for id in $old; do
    has_ended "$id" 5 || kill -s KILL "$id" || true
    if ! has_ended "$id" 30; then
        echo "process $id of the control plane cannot be killed; reboot the machine" >&2
        exit 1
    fi
done

restart_kubelet() {
    if [ -d /run/systemd/system ]; then
        systemctl try-restart kubelet
    else
        rc-service --ifstarted kubelet restart
    fi
}

# The kubelet pauses for up to five minutes before it starts a program that has ended often. It
# forgets those pauses when it is restarted.
tries=0
for flag in $running; do
    while [ -z "$(processes_with "$flag")" ]; do
        tries=$((tries + 1))
        [ "$tries" != 15 ] || restart_kubelet
        if [ "$tries" -gt 330 ]; then
            echo "the program with $flag has not been started again; check the kubelet" >&2
            exit 1
        fi
        sleep 1
    done
done

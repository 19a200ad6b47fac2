#!/bin/sh
# Prints a line for each thing that is wrong on this machine, and nothing on a healthy one. It changes
# nothing. A line has the kind of fault, its subject and its details, with tabs between them.
#
# $1 has the services that should run, $2 the folders that need space, and $3 the static pods that
# should run. The kubelet writes to the log file $4, or else to the log of the last service.
set -u
export LC_ALL=C
services=$1 folders=$2 pods=$3 kubelet_log=$4

say() {
    printf '%s\t%s\t%s\t%s\n' "$1" "$2" "${3:-}" "${4:-}"
}

# Usage: log_of SERVICE LINES
log_of() {
    if [ -d /run/systemd/system ]; then
        journalctl --boot --quiet --output=cat --lines="$2" "_SYSTEMD_UNIT=$1.service"
    else
        tail -q -n "$2" "/var/log/$1.log" "/var/log/$1/$1.log"
    fi 2>/dev/null
}

# Of the lines that it reads, this prints the last that complains, or else the last. It leaves out
# the time at the line's beginning, which differs with each try.
last_complaint() {
    tr '\t' ' ' | awk '
        NF { last = $0 }
        tolower($0) ~ /error|fatal|failed|panic|cannot|unable|invalid|alert/ && !/^[[:space:]]/ { complaint = $0 }
        END { print complaint == "" ? last : complaint }' |
        sed -E 's/^[0-9T:.+-]+Z? std(out|err) [FP] //; s/^[IWEF][0-9]{4} [^]]*\] //; s/^time="[^"]*" //'
}

# Prints `stopped` or `exiting`, or nothing for a service that runs, starts or is not installed.
state_of() {
    if [ -d /run/systemd/system ]; then
        state=$(systemctl show --property=LoadState,SubState -- "$1")
        case $state in
        *LoadState=not-found*) ;;
        *SubState=auto-restart* | *SubState=failed*) echo exiting ;;
        *SubState=dead*) echo stopped ;;
        esac
    else
        case $(rc-service "$1" status 2>&1) in
        *crashed* | *failed* | *unsupervised*) echo exiting ;;
        *stopped*) echo stopped ;;
        esac
    fi
}

is_running() {
    # The kernel keeps only 15 characters of a program's name.
    grep -qsx "$(printf %.15s "$1")" /proc/[0-9]*/comm
}

recent_kubelet_log() {
    if [ -n "$kubelet_log" ]; then
        tail -n 500 "$kubelet_log" 2>/dev/null
    else
        log_of "${services##* }" 500
    fi
}

set --
for folder in $folders; do
    [ ! -d "$folder" ] || set -- "$@" "$folder"
done
if [ $# -gt 0 ]; then
    # df prints a line for each argument. A file system that has no inodes to count shows zero for both.
    { df -Pk "$@" && df -Pi "$@"; } 2>/dev/null | awk -v folders="$*" '
        BEGIN { split(folders, folder, " ") }
        $1 == "Filesystem" { table++; row = 0; next }
        { row++ }
        $2 > 0 && $4 < (table == 1 ? 10240 : 16) { printf "full\t%s\t\t\n", folder[row]; exit }'
fi

for service in $services; do
    # Until kubeadm has written its config, the kubelet exits at every start.
    [ "$service" != kubelet ] || [ -e /var/lib/kubelet/config.yaml ] || continue
    case $(state_of "$service") in
    stopped) say stopped "$service" ;;
    exiting) say exiting "$service" "$(log_of "$service" 400 | last_complaint)" ;;
    esac
done

# RKE2 keeps running, and starts its kubelet again and again.
if [ -n "$kubelet_log" ] && ! is_running kubelet && log_of "${services##* }" 20 | grep -qi 'kubelet exited'; then
    say exiting kubelet "$(recent_kubelet_log | last_complaint)"
fi

for pod in $pods; do
    ! is_running "$pod" || continue
    # The kubelet repeats this line for as long as the pod does not start.
    line=$(recent_kubelet_log | grep -F 'Error syncing pod' | grep -F "pod=\"kube-system/$pod-" | tail -n 1)
    [ -n "$line" ] || continue
    reason=$(printf '%s\n' "$line" | tr '\t' ' ' | sed -E 's/^.* for [^ ]+ with //; s/^.* err=//; s/ pod=.*//')
    # shellcheck disable=SC2012 # The kubelet chooses these names, and they have no spaces.
    log=$(ls -t "/var/log/pods/kube-system_$pod-"*"/$pod/"*.log 2>/dev/null | head -n 1)
    case $reason in
    CrashLoopBackOff*) say pod "$pod" "CrashLoopBackOff: $(tail -n 400 "$log" 2>/dev/null | last_complaint)" "$log" ;;
    *) say pod "$pod" "$reason" "$log" ;;
    esac
done

#!/bin/sh
# Runs one end of ib_write_bw on the device $1, with the options $3... It sends to the address $2, or
# receives if that is empty. It prints the program's output and then "exit CODE", and does not fail.
set -u
device=$1 peer=$2
shift 2
set -- ib_write_bw --ib-dev="$device" "$@" ${peer:+"$peer"}

# Memory that is far from the adapter would make a good port look slow.
cpus=$(cat "/sys/class/infiniband/$device/device/local_cpulist" 2>/dev/null)
if [ -n "$cpus" ] && taskset -c "$cpus" true 2>/dev/null; then
    set -- taskset -c "$cpus" "$@"
fi
# Otherwise a program that is ended for taking too long would lose all that it has printed.
if stdbuf -oL true 2>/dev/null; then
    set -- stdbuf -oL "$@"
fi
# shellcheck disable=SC3045 # dash, bash and BusyBox all have -l.
ulimit -l unlimited 2>/dev/null

# The sender may be there first, and tries again for half a minute. timeout must stay in this
# process group, or the agent could not end it, and so it is in the foreground where it has that flag.
limit="timeout"
! timeout --foreground 1 true 2>/dev/null || limit="timeout --foreground"
tries=60
while :; do
    output=$($limit 60 "$@" 2>&1)
    code=$?
    tries=$((tries - 1))
    [ "$tries" -gt 0 ] || break
    case $output in
    *"Couldn't connect to"*) sleep 0.5 ;;
    *) break ;;
    esac
done
printf '%s\nexit %s\n' "$output" "$code"

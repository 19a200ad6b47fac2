#!/bin/sh
# Written by muster. The agent's service runs this as: launch PROGRAM ARGUMENT...
# PROGRAM is the agent of the image or the package, which runs unless an upgrade has brought another.
#
# The files next, trial, current and failed each hold a program's SHA-256 and the upgrade's id. A
# program goes from one to the other by a rename, so its confirmation and its rollback never both happen.
# An error must never keep every agent from starting, so this script goes on after one.
folder=/opt/muster-agent
trial_seconds=90
# These last until the machine stops.
starts=/run/muster-agent-starts
commands=/run/muster-agent-commands
own=$1
shift

checksum() {
    sha256sum "$1" 2>/dev/null | cut -d' ' -f1
}

# Usage: program_of FILE
# Prints the path of the program that the file names, if that program is whole.
program_of() {
    [ -f "$folder/$1" ] || return 1
    read -r digest _ <"$folder/$1"
    [ -n "$digest" ] && [ "$(checksum "$folder/$digest/muster-agent")" = "$digest" ] || return 1
    echo "$folder/$digest/muster-agent"
}

# Usage: roll_back FILE WHY
roll_back() {
    mv "$folder/$1" "$folder/failed" || return 1
    echo "$2" >"$folder/why"
    sync "$folder"
    echo "muster: an earlier agent is put back, since $2" >&2
}

# Usage: is_running PROGRAM
is_running() {
    [ "$(readlink "/proc/$$/exe")" = "$(readlink -f "$1")" ]
}

# Notes this start, and says whether it is the tenth in ten minutes.
keeps_stopping() {
    cut -d. -f1 /proc/uptime >>"$starts"
    tail -n 10 "$starts" | awk 'NR == 1 { first = $1 } END { exit !(NR == 10 && $1 - first < 600) }'
}

# Usage: watch_trial PROGRAM
watch_trial() {
    entry=$(cat "$folder/trial")
    sleep "$trial_seconds"
    [ "$(cat "$folder/trial" 2>/dev/null)" = "$entry" ] || return
    roll_back trial "the new agent has not reported to the coordinator within $trial_seconds s" || return
    is_running "$1" || return
    kill -TERM $$
    # An agent that still works finishes its command first, which may take 15 minutes.
    for _ in $(seq 180); do
        sleep 5
        is_running "$1" || return
        [ -n "$(ls "$commands" 2>/dev/null)" ] || break
    done
    kill -KILL $$
}

if [ -e "$folder/trial" ]; then
    roll_back trial "the new agent or its machine has stopped before the upgrade was confirmed"
fi

# A package that has been upgraded may have a newer agent, and only the coordinator can tell.
if [ -x "$own" ] && [ "$(checksum "$own")" != "$(cat "$folder/own-checksum" 2>/dev/null)" ]; then
    rm -f "$folder/current"
fi

if mv "$folder/next" "$folder/trial" 2>/dev/null; then
    sync "$folder"
    rm -f "$starts"
    if program=$(program_of trial); then
        watch_trial "$program" </dev/null &
        exec "$program" "$@"
    fi
    roll_back trial "the new agent's file is damaged"
fi
if [ -e "$folder/current" ] && keeps_stopping; then
    roll_back current "the new agent has been started ten times in ten minutes"
fi
if program=$(program_of current); then
    exec "$program" "$@"
fi
exec "$own" "$@"

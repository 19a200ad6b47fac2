#!/bin/sh
# Written by muster. The agent's service runs this as: launch PROGRAM ARGUMENT...
# PROGRAM is the agent of the image or the package, which runs unless an upgrade has brought another.
#
# The files next, trial, current and failed each hold a program's SHA-256 and the upgrade's id. A
# program goes from one to the other by a rename, so its confirmation and its rollback never both happen.
# An error must never keep every agent from starting, so this script goes on after one.
folder=/opt/muster-agent
trial_seconds=90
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

roll_back() {
    mv "$folder/trial" "$folder/failed" || return 1
    echo "$1" >"$folder/why"
    sync "$folder"
    echo "muster: the earlier agent is put back, since $1" >&2
}

# Usage: watch_trial PROGRAM
watch_trial() {
    entry=$(cat "$folder/trial")
    sleep "$trial_seconds"
    [ "$(cat "$folder/trial" 2>/dev/null)" = "$entry" ] || return
    roll_back "the new agent has not reported to the coordinator within $trial_seconds s" || return
    [ "$(readlink "/proc/$$/exe")" != "$(readlink -f "$1")" ] || kill -KILL $$
}

if [ -e "$folder/trial" ]; then
    roll_back "the new agent or its machine has stopped before the upgrade was confirmed"
fi

# A package upgrade has the last word.
if [ -x "$own" ] && [ "$(checksum "$own")" != "$(cat "$folder/own-checksum" 2>/dev/null)" ]; then
    rm -f "$folder/current"
fi

if mv "$folder/next" "$folder/trial" 2>/dev/null; then
    sync "$folder"
    if program=$(program_of trial); then
        watch_trial "$program" </dev/null &
        exec "$program" "$@"
    fi
    roll_back "the new agent's file is damaged"
fi
if program=$(program_of current); then
    exec "$program" "$@"
fi
exec "$own" "$@"

#!/bin/sh
# Runs the command $1... It prints nothing if that succeeds, and otherwise its exit code and its last lines.
output=$("$@" 2>&1)
code=$?
[ "$code" -eq 0 ] || printf '%s\n%s\n' "$code" "$(printf '%s\n' "$output" | tail -n 5 | cut -c 1-200)"

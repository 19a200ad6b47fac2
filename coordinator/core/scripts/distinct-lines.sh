#!/bin/sh
# Runs the command $1..., and prints each line of its output once. It fails if the command does.
set -eu
output=$("$@")
printf '%s\n' "$output" | sort -u

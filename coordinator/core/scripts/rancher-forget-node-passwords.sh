#!/bin/sh
# Deletes the Secrets that hold the nodes' passwords. The arguments are a kubectl command.
set -eu
secrets=$("$@" get secrets --output=name)
printf '%s\n' "$secrets" | sed -n '/\.node-password\./p' | xargs -r "$@" delete --ignore-not-found --wait=false

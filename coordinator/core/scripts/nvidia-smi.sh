#!/bin/sh
# Prints those of the fields $1... that this nvidia-smi knows, then the state of each NVLink, and then
# "exit CODE". It prints nothing on a machine that has no driver loaded.
set -u
[ -e /proc/driver/nvidia/version ] || exit 0
if command -v nvidia-smi >/dev/null; then
    smi() { nvidia-smi "$@"; }
elif [ -x /run/nvidia/driver/usr/bin/nvidia-smi ]; then
    # The GPU Operator runs the driver in a container, and mounts that here.
    smi() { chroot /run/nvidia/driver nvidia-smi "$@"; }
else
    exit 0
fi

# One that hangs in the driver cannot be killed. It keeps this lock, so no others pile up behind it.
exec 9>/run/muster-nvidia-smi.lock
flock 9

# A single unknown field would fail the whole query.
known=$(smi --help-query-gpu 2>&1)
fields=pci.bus_id
for field; do
    case $known in
    *"\"$field\""*) fields=$fields,$field ;;
    esac
done
smi --query-gpu="$fields" --format=csv 2>&1
code=$?
smi nvlink --status 2>&1
echo "exit $code"

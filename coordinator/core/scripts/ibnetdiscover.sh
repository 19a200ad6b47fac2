#!/bin/sh
# Prints the switches, adapters and cables of the fabric behind port $2 of the device $1, without comments.
set -eu
fabric=$(ibnetdiscover -C "$1" -P "$2")
printf '%s\n' "$fabric" | sed -e 's/[[:space:]]*#.*//' -e '/=/d' -e '/^$/d'

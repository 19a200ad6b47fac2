#!/bin/sh
# Ends the trial of the agent that runs this, if it is still there after $2 seconds. $1 is its SHA-256.
set -eu
cd /opt/muster-agent
sleep "$2"
[ "$(readlink "/proc/$PPID/exe")" = "$(pwd -P)/$1/muster-agent" ]
grep -q "^$1 " trial
earlier=$(cut -d' ' -f1 current 2>/dev/null || true)
mv trial current
sync .
rm -f failed why
for program in */muster-agent; do
    digest=${program%/*}
    [ "$digest" = "$1" ] || [ "$digest" = "$earlier" ] || rm -rf "$digest"
done

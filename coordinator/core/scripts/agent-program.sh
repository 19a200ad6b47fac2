#!/bin/sh
# Prints the SHA-256 of the agent that runs this, and what its launcher has noted of an upgrade.
set -eu
sum=$(sha256sum <"/proc/$PPID/exe")
echo "running ${sum%% *}"
files='next failed why'
case $(readlink "/proc/$PPID/exe") in
*/muster-agent/"${sum%% *}"/muster-agent)
    echo "origin upgrade"
    files="trial $files"
    ;;
esac
for file in $files; do
    if text=$(cat "/opt/muster-agent/$file" 2>/dev/null); then
        echo "$file $text"
    fi
done

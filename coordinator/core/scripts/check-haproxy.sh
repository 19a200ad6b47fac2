#!/bin/sh
# keepalived runs this every second, and gives up the floating address while it fails. It succeeds
# if HAProxy answers on the loopback port $1.
set -u
port=$1
unset http_proxy all_proxy ALL_PROXY

# A machine that was removed while it was away no longer hears of the cluster's servers.
if grep -qs '"removed": *"' /var/lib/muster-agent/identity.json; then
    exit 1
fi

if command -v curl >/dev/null; then
    exec curl --fail --silent --max-time 3 --output /dev/null "http://127.0.0.1:$port/"
elif command -v wget >/dev/null; then
    exec wget -q -T 3 -O /dev/null "http://127.0.0.1:$port/"
fi
# Without either, only a listening socket can be seen, and an HAProxy that hangs passes.
exec grep -q ":$(printf %04X "$port") 00000000:0000 0A " /proc/net/tcp

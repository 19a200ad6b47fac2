#!/bin/sh
# Made by `muster user-data`. It is safe to run on every boot.
set -eu
set +x
umask 077
mkdir -p /etc/muster
put() { cat >"$1.new" && mv -f "$1.new" "$1"; }
{% for file in files %}
put {{ file.path }} <<'MUSTER_END'
{{ file.content }}MUSTER_END
{% endfor %}
{{ start | join(" ") }}

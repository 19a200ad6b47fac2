#!/bin/sh
# Has the agent's service restart with a program that has been fetched: install SHA256 VERSION ID
# The agent is this script's parent. Its own file stays as it is, since a package may own it.
set -eu
digest=$1 version=$2 id=$3
folder=/opt/muster-agent
launcher=/etc/muster-agent/launch
program=$folder/$digest/muster-agent

fail() {
    echo "$*" >&2
    exit 1
}

# Usage: put MODE FILE, with the content on standard input. The file is whole after a power cut.
put() {
    mkdir -p "${2%/*}"
    cat >"$2.partial"
    chmod "$1" "$2.partial"
    sync "$2.partial"
    mv "$2.partial" "$2"
    sync "${2%/*}"
}

said=$("$program" --version 2>&1) || fail "the new agent does not run here: $said"
[ "$said" = "muster-agent $version" ] || fail "the new agent is not of version $version: $said"

command_line=$(tr '\0' ' ' <"/proc/$PPID/cmdline")
own=${command_line% run }
case $own in
"$folder"/*) own=$(cat "$folder/own") ;;
[!/]* | *[!A-Za-z0-9/._-]*) fail "the agent must be started as /PATH/muster-agent run, with its settings in its config file" ;;
# What an earlier upgrade has left must not take this agent's place in a rollback.
*) rm -f "$folder/current" "$folder/trial" ;;
esac

if [ -d /run/systemd/system ]; then
    [ "$(systemctl show --property=MainPID muster-agent)" = "MainPID=$PPID" ] || fail "the agent does not run as the service muster-agent"
else
    tr '\0' '\n' <"/proc/$PPID/environ" | grep -qx RC_SVCNAME=muster-agent ||
        fail "the agent does not run as the service muster-agent"
fi

echo "$own" | put 644 "$folder/own"
sha256sum "$own" | cut -d' ' -f1 | put 644 "$folder/own-checksum"
trap '[ $? -eq 0 ] || rm -f "$folder/next"' EXIT
echo "$digest $id" | put 644 "$folder/next"

# The restart is not waited for, since the agent first waits for this script.
if [ -d /run/systemd/system ]; then
    put 644 /etc/systemd/system/muster-agent.service.d/upgrade.conf <<EOF
# Written by muster. Without this file, the agent of the image or the package runs.
[Service]
ExecStart=
ExecStart=/bin/sh $launcher $own run
SyslogIdentifier=muster-agent
EOF
    systemctl daemon-reload
    systemctl restart --no-block muster-agent
else
    service=/etc/init.d/muster-agent
    if ! grep -qF "$launcher" "$service"; then
        text=$(cat "$service")
        put 755 "$service" <<EOF
$text

# Written by muster. Without these lines, the agent of the image or the package runs.
command=/bin/sh
command_args="$launcher $own run"
# The restart for an upgrade runs in this service's cgroup.
rc_cgroup_cleanup=NO
EOF
    fi
    restart='rc-service muster-agent restart || until rc-service muster-agent start; do sleep 5; done'
    setsid env -i PATH="$PATH" sh -c "$restart" </dev/null >/dev/null 2>&1 &
    # It must have left this script's process group before the agent ends that.
    sleep 1
fi

# Makes a lab, keeps it while its owner lives, and takes it down.
# shellcheck disable=SC2154 # lab_source and cgroup_lock come from the files sourced before this.

hold_lab() {
    local max_seconds=${MUSTER_LAB_MAX_SECONDS:-1800} image dir_lock keeper reader ended
    [[ $max_seconds =~ ^[1-9][0-9]*$ ]] ||
        die "MUSTER_LAB_MAX_SECONDS is '$max_seconds'; give a number of seconds, such as 1800"
    require_programs systemd-nspawn:systemd-container ip:iproute2
    image=$(built_image_folder)
    dir=$(realpath -m "$1")
    [[ ! $dir$image =~ [,:\\] ]] ||
        die "mount options cannot name $dir or $image; use paths without commas, colons or \\"
    [[ $dir != /run/* && $image != /run/* ]] ||
        die "a lab has a /run of its own; keep $dir and $image outside it"

    mkdir -p "$dir"
    exec {dir_lock}<"$dir"
    flock --nonblock "$dir_lock" || die "a lab is already held in $dir; use another folder"

    cgroup=muster-lab.$$.$SRANDOM
    trap take_down EXIT
    trap 'exit 0' INT TERM HUP PIPE
    claim_lab_cgroup "$cgroup"
    create_cgroup "$cgroup/keeper"
    create_cgroup "$cgroup/operator"

    # Both children die with this shell, even on SIGKILL. The keeper's death ends the PID
    # namespace, and the kernel then frees every machine, mount and disk.
    (
        exec {dir_lock}<&- {cgroup_lock}<&-
        join_cgroup "$cgroup/keeper"
        printf '%s\n' "$BASHPID" "$cgroup" "$image" >"$dir/held"
        exec setpriv --pdeathsig KILL unshare --net --mount --pid --kill-child --mount-proc \
            "$lab_source/run/init.sh" "$max_seconds"
    ) &
    keeper=$!
    (
        exec {dir_lock}<&- {cgroup_lock}<&- >/dev/null
        join_cgroup "$cgroup/keeper"
        exec setpriv --pdeathsig KILL cat
    ) <&0 &
    reader=$!

    wait -n -p ended "$keeper" "$reader" || true
    if [[ ${ended:-} == "$keeper" ]]; then
        ((SECONDS >= max_seconds)) || die "the lab in $dir stopped early; any cause is above"
        die "the lab in $dir ended after $max_seconds s; raise MUSTER_LAB_MAX_SECONDS for longer"
    fi
}

take_down() {
    trap '' INT TERM HUP PIPE
    # Otherwise bash reports each child as killed.
    disown -a
    rm -f "$dir/held"
    remove_cgroup "$cgroup"
}

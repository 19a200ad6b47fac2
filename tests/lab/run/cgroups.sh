# Gives labs and machines their cgroups, which let systemd boot and let one write kill everything
# inside. A cgroup is named by its path below the root. Controller hierarchies are not touched.

if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
    hierarchies=(/sys/fs/cgroup)
else
    hierarchies=(/sys/fs/cgroup/unified /sys/fs/cgroup/systemd)
fi
unified=${hierarchies[0]}

create_cgroup() {
    local hierarchy
    for hierarchy in "${hierarchies[@]}"; do
        if [[ ! -e $hierarchy/cgroup.procs ]] || ! mkdir -p "$hierarchy/$1"; then
            die "cannot make a cgroup in $hierarchy; use a host with writable v2 or hybrid cgroups"
        fi
    done
    [[ -e $unified/$1/cgroup.kill ]] || die "the kernel lacks cgroup.kill; use Linux 5.14 or later"
}

# Moves the calling shell or subshell.
join_cgroup() {
    local hierarchy
    for hierarchy in "${hierarchies[@]}"; do
        echo 0 >"$hierarchy/$1/cgroup.procs"
    done
}

cgroup_has_processes() {
    grep -qs '^populated 1' "$unified/$1/cgroup.events"
}

# Kills every process in the cgroup and below it, and returns once all are gone.
remove_cgroup() {
    local hierarchy deadline=$((SECONDS + 30))
    for hierarchy in "${hierarchies[@]}"; do
        while [[ -d $hierarchy/$1 ]]; do
            ((SECONDS < deadline)) || die "$hierarchy/$1 is still in use 30 s after SIGKILL"
            { echo 1 >"$unified/$1/cgroup.kill"; } 2>/dev/null || true
            find "$hierarchy/$1" -depth -type d -delete 2>/dev/null || sleep 0.02
        done
    done
}

# Removes what killed labs left, and makes a new lab's cgroup. A live lab is told by the lock that
# its holder keeps on the cgroup's folder; the descriptor is left in cgroup_lock.
claim_lab_cgroup() {
    local turn folder
    exec {turn}</sys/fs/cgroup
    flock "$turn"
    for folder in "$unified"/muster-lab.*; do
        if [[ -d $folder ]] && flock --nonblock "$folder" true 2>/dev/null; then
            remove_cgroup "${folder##*/}"
        fi
    done
    create_cgroup "$1"
    exec {cgroup_lock}<"$unified/$1"
    flock "$cgroup_lock"
    exec {turn}<&-
}

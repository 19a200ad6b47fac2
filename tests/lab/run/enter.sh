# Enters the namespaces of a lab that another process holds.
# shellcheck disable=SC2154 # lab_source comes from the entry point.

# Sets lab_keeper, lab_cgroup and lab_image. The cgroup proves that the process id is not reused.
find_lab() {
    lab_keeper='' lab_cgroup='' lab_image=''
    if [[ -s $1/held ]]; then
        { read -r lab_keeper && read -r lab_cgroup && read -r lab_image; } <"$1/held"
    fi
    if [[ -z $lab_keeper ]] || ! grep -qsF "/$lab_cgroup/" "/proc/$lab_keeper/cgroup"; then
        die "no lab is held in $1; start one with: lab hold $1"
    fi
}

# The command replaces this shell, so signals reach it. The cgroup ends it with the lab.
as_operator() {
    find_lab "$1"
    join_cgroup "$lab_cgroup/operator"
    exec nsenter --net="/proc/$lab_keeper/ns/net" -- "${@:2}"
}

# Usage: on_machine ACTION DIR NAME [ARGUMENT...]
on_machine() {
    find_lab "$2"
    local namespaces=/proc/$lab_keeper/ns
    exec nsenter --net="$namespaces/net" --mount="$namespaces/mnt" \
        --pid="$namespaces/pid_for_children" -- \
        "$lab_source/run/machine.sh" "$(realpath "$2")" "$lab_cgroup" "$lab_image" "$1" "${@:3}"
}

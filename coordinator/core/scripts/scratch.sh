#!/bin/sh
# Written by muster. It makes or finds a RAID 0 of local NVMe disks, and mounts it.
#   array    does only that
#   boot     also puts the programs' folders on it
#   attach   does the same while the machine runs, and exits with 194 if that takes a reboot
#   identity only moves what a join has written for the kubelet to the root disk
# All is decided from the disks, since they may come back blank while the root disk stays.
set -eu
export LC_ALL=C
name=muster-scratch
model='' mount='' containerd='' kubelet='' services=''
# shellcheck source=/dev/null
. /etc/default/muster-scratch
# The kubelet's own folder on the root disk stays in reach here.
on_root_disk=/var/lib/muster-scratch/kubelet
kubelet_identity='pki config.yaml instance-config.yaml kubeadm-flags.env'

fail() {
    echo "$*" >&2
    exit 1
}

is_mount_point() {
    awk -v folder="$1" '$2 == folder { found = 1 } END { exit !found }' /proc/mounts
}

# Usage: detail DISK KEY
detail() {
    mdadm --examine --export "$1" 2>/dev/null | sed -n "s/^$2=//p"
}

# Usage: has_only_zeros DISK FIRST_SECTOR
has_only_zeros() {
    zeros=$(dd if="$1" bs=512 skip="$2" count=8192 2>/dev/null | tr -cd '\000' | wc -c)
    [ "$zeros" -eq 4194304 ]
}

# Prints why the disk of this name is not blank, if it is not.
why_taken() {
    if ls "/sys/block/$1/$1"p* >/dev/null 2>&1; then
        echo "it has partitions"
    elif grep -qs "^/dev/$1 " /proc/mounts /proc/swaps || [ -n "$(ls "/sys/block/$1/holders")" ]; then
        echo "it is in use"
    elif blkid -p "/dev/$1" 2>/dev/null | grep -q TYPE=; then
        echo "it has a file system, a partition table or another array"
    elif ! has_only_zeros "/dev/$1" 0 || ! has_only_zeros "/dev/$1" $(($(cat "/sys/block/$1/size") - 8192)); then
        echo "it holds data"
    fi
}

# Sorts the disks of the model into own, blank and refused.
look_at_disks() {
    own='' blank='' refused=''
    for folder in /sys/block/nvme*; do
        disk=${folder##*/}
        [ -b "/dev/$disk" ] || continue
        read -r found <"$folder/device/model"
        [ "$found" = "$model" ] || continue
        array_name=$(detail "/dev/$disk" MD_NAME)
        if [ "${array_name#*:}" = "$name" ]; then
            own="$own /dev/$disk"
        elif why=$(why_taken "$disk") && [ -z "$why" ]; then
            blank="$blank /dev/$disk"
        else
            refused="$refused/dev/$disk is left alone, since $why. "
        fi
    done
}

count() {
    echo $#
}

# The array that the kernel has made of our disks, whatever name it has got.
present_array() {
    for disk in $own; do
        for holder in "/sys/block/${disk#/dev/}/holders/"md*; do
            [ ! -e "$holder" ] || { echo "/dev/${holder##*/}" && return; }
        done
    done
}

# shellcheck disable=SC2086 # The lists of disks are paths with spaces between them.
find_or_make_array() {
    # A disk that is slow to appear must not be taken for one that is lost.
    for _ in 1 2 3 4 5 6; do
        udevadm settle 2>/dev/null || true
        look_at_disks
        set -- $own
        members=0
        [ $# -eq 0 ] || members=$(detail "$1" MD_DEVICES)
        [ -z "$own$blank" ] || [ "$#" -lt "$members" ] || break
        sleep 5
    done
    [ -z "$refused" ] || echo "$refused"
    [ -n "$own$blank" ] || fail "no NVMe disk of the model '$model' is blank. ${refused}Correct scratch.model, or wipe the disks with blkdiscard"
    [ "$(count $own $blank)" -ge "$members" ] || fail "the array has lost one of its $members disks, and no blank one has come. To do without it, stop the array and wipe$own with blkdiscard"

    array=$(present_array)
    arrays=$(for disk in $own; do detail "$disk" MD_UUID; done | sort -u)
    [ "$(count $arrays)" -le 1 ] || fail "the disks$own are of several arrays; wipe those that are not needed with blkdiscard"
    if [ -n "$own" ] && [ "$(count $own)" -eq "$members" ]; then
        if [ -z "$array" ] || grep -qx inactive "/sys/block/${array#/dev/}/md/array_state"; then
            [ -z "$array" ] || mdadm --stop "$array"
            mdadm --assemble "/dev/md/$name" $own
        fi
    else
        # A RAID 0 that has had a disk replaced has lost all its data.
        [ -z "$array" ] || mdadm --stop "$array"
        own=$own$blank
        mdadm --create "/dev/md/$name" --run --force --level=0 --metadata=1.2 --homehost=any \
            --name="$name" --raid-devices="$(count $own)" $own
        udevadm settle 2>/dev/null || true
        make_file_system "$(present_array)"
    fi
    array=$(present_array)
}

make_file_system() {
    mkfs.ext4 -qF -m 0 -L "$name" -E nodiscard,lazy_itable_init=1,lazy_journal_init=1 "$1"
}

mount_array() {
    if is_mount_point "$mount"; then
        array=$(awk -v folder="$mount" '$2 == folder { device = $1 } END { print device }' /proc/mounts)
        blkid "$array" | grep -q "LABEL=\"$name\"" || fail "something else is mounted at $mount; choose another scratch.mount"
        return
    fi
    [ -z "$(ls -A "$mount" 2>/dev/null)" ] || fail "the array would hide the files in $mount; move them, or choose another scratch.mount"
    modprobe raid0 2>/dev/null || true
    find_or_make_array
    case $(blkid -p "$array" 2>/dev/null || true) in
    *"LABEL=\"$name\""*) ;;
    *TYPE=*) fail "$array has a file system that muster has not made; mount it yourself, and take scratch out of the spec" ;;
    # The machine stopped between making the array and its file system.
    *) make_file_system "$array" ;;
    esac
    mkdir -p "$mount"
    mount -t ext4 -o noatime "$array" "$mount"
}

# Usage: is_on_array FOLDER
is_on_array() {
    is_mount_point "$1" && [ "$(stat -c %d "$1")" = "$(stat -c %d "$mount")" ]
}

# Usage: bind SOURCE FOLDER
# What is mounted below FOLDER later, such as a pod's persistent volume, must not appear below SOURCE.
bind() {
    mount --bind "$1" "$2"
    mount --make-private "$2"
    mount --make-shared "$2"
}

# The image's preloaded container images come along.
move_containerd() {
    mkdir -p "$containerd"
    if [ ! -d "$mount/containerd" ]; then
        rm -rf "$mount/containerd.partial"
        cp -a "$containerd" "$mount/containerd.partial"
        sync
        mv "$mount/containerd.partial" "$mount/containerd"
    fi
    bind "$mount/containerd" "$containerd"
}

move_kubelet() {
    mkdir -p "$kubelet" "$on_root_disk"
    is_mount_point "$on_root_disk" || mount --bind "$kubelet" "$on_root_disk"
    mount --make-private "$on_root_disk"
    mkdir -p "$mount/kubelet"
    bind "$mount/kubelet" "$kubelet"
    keep_kubelet_identity
}

# A reset leaves the root disk's copy of the identity behind, and the next join must not find it.
has_joined() {
    [ -e /etc/kubernetes/kubelet.conf ] || [ -e /etc/kubernetes/bootstrap-kubelet.conf ]
}

# kubeadm's kubelet could never start again without these files, so they live on the root disk.
keep_kubelet_identity() {
    for file in $kubelet_identity; do
        if [ -L "$kubelet/$file" ]; then
            # The array may have outlived the root disk.
            [ -e "$kubelet/$file" ] || rm "$kubelet/$file"
        elif [ -e "$kubelet/$file" ]; then
            rm -rf "${on_root_disk:?}/$file"
            cp -a "$kubelet/$file" "$on_root_disk/$file"
            sync
            rm -rf "${kubelet:?}/$file"
            ln -s "$on_root_disk/$file" "$kubelet/$file"
        elif has_joined && [ -e "$on_root_disk/$file" ]; then
            ln -s "$on_root_disk/$file" "$kubelet/$file"
        fi
    done
}

has_folders_to_move() {
    for folder in $containerd $kubelet; do
        is_on_array "$folder" || return 0
    done
    return 1
}

move_folders() {
    if [ -n "$containerd" ] && ! is_on_array "$containerd"; then move_containerd; fi
    if [ -n "$kubelet" ] && ! is_on_array "$kubelet"; then move_kubelet; fi
}

# Usage: control VERB SERVICE
control() {
    if [ -d /run/systemd/system ]; then
        systemctl --quiet "$1" "$2"
    else
        rc-service --quiet "$2" "$(echo "$1" | sed s/is-active/status/)"
    fi
}

attach() {
    # Containers outlive their runtime, and their mounts cannot be moved.
    ! grep -qs '^containerd-shim' /proc/[0-9]*/comm || exit 194
    ! grep -q ' /var/lib/kubelet/pods/' /proc/mounts || exit 194
    stopped=''
    for service in $services; do
        if control is-active "$service" 2>/dev/null; then
            control stop "$service"
            stopped="$service $stopped"
        fi
    done
    move_folders
    for service in $stopped; do
        control start "$service"
    done
}

[ "$1" = identity ] || mount_array
case $1 in
boot) move_folders ;;
attach) if has_folders_to_move; then attach; fi ;;
esac
if [ -n "$kubelet" ] && is_on_array "$kubelet" && is_mount_point "$on_root_disk"; then
    keep_kubelet_identity
fi

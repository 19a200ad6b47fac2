# Turns a virtual machine on and off: its network cable, and the QEMU that runs its disk.
# shellcheck disable=SC2154 # machine.sh says which machine.

# The second line saves an emulated processor work. For example, with fixed addresses QEMU can reuse
# the code that it has translated for an earlier process.
kernel_arguments=(
    root=LABEL=root console=ttyS0 quiet net.ifnames=0
    mitigations=off norandmaps init_on_alloc=0 nowatchdog tsc=reliable systemd.condition-needs-update=0
)

# Some hosts have /dev/kvm and cannot run a guest with it, so this boots the kernel to find out.
# Without a root filesystem that kernel panics at once, and QEMU exits.
kvm_works() {
    local console
    [[ -w /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo || return
    console=$(timeout 20 qemu-system-x86_64 -accel kvm -cpu host -machine q35 -m 512 -nodefaults \
        -display none -serial stdio -no-reboot -kernel "$vm_folder/$init/kernel" \
        -append 'console=ttyS0 panic=-1' </dev/null 2>&1) || return
    [[ $console == *'Unable to mount root fs'* ]]
}

plug_in() {
    ip tuntap add "tap$octet" mode tap
    ip link set "tap$octet" master lab up
    # The lab routes each machine's pods, as a cloud's route table would. The range is in ../network.yaml.
    ip route replace "10.42.$octet.0/24" via "10.77.0.$octet"
}

power_on() {
    # The features that are turned off are slow to emulate. With ERMS, for one, memory is copied
    # a byte at a time.
    local processor=(-accel 'tcg,thread=multi' -cpu 'max,la57=off,erms=off,fsrm=off,smap=off,pku=off')
    # kubeadm wants two cores on a server.
    local cores=2
    ! cgroup_has_processes "$cgroup" || die "machine $name is already on"
    require_programs qemu-system-x86_64:qemu-system-x86
    if kvm_works; then
        processor=(-accel kvm -cpu host)
    fi
    if [[ -e $dir/$name.cores ]]; then
        cores=$(<"$dir/$name.cores")
    fi
    # Each file NAME.nvme-N in the lab's folder is a further disk.
    local disk disks=()
    for disk in "$dir/$name".nvme-*; do
        [[ -e $disk ]] || continue
        disks+=(-drive "file=$disk,format=raw,if=none,cache=unsafe,id=${disk##*.}" -device "nvme,drive=${disk##*.},serial=${disk##*.}")
    done
    # A machine that shut itself down has left its cable and cgroup.
    power_cut
    plug_in
    create_cgroup "$cgroup"
    (
        join_cgroup "$cgroup"
        # With cache=unsafe a guest's sync reaches the host's page cache, which outlives QEMU, and
        # does not wait for the host's disk.
        exec setsid --fork qemu-system-x86_64 -name "$name" "${processor[@]}" -smp "$cores" \
            -machine q35,sata=off,smbus=off -m 3072 -nodefaults -display none -serial stdio \
            -kernel "$vm_folder/$init/kernel" -initrd "$vm_folder/$init/initrd" \
            -append "${kernel_arguments[*]}" \
            -drive "file=$dir/$name.disk,format=raw,if=virtio,cache=unsafe" \
            -netdev "tap,id=lab,ifname=tap$octet,script=no,downscript=no" \
            -device "virtio-net-pci,netdev=lab,romfile=,mac=$(printf '02:00:0a:4d:00:%02x' "$octet")" \
            -device virtio-rng-pci "${disks[@]}"
    ) </dev/null >>"$dir/$name.console" 2>&1 9>&-
}

# Killing QEMU loses the guest's memory, and with it every write that the guest had not synced.
power_cut() {
    remove_cgroup "$cgroup"
    ip link delete "tap$octet" 2>/dev/null || true
}

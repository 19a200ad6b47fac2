//! The scripts around NVIDIA's tools, perftest and a pool's checks, and the scratch array's refusals.

use super::{FAILS, Folder, RECORDS, SUCCEEDS};

/// Runs its command with no limit.
const TIMEOUT: &str = "#!/bin/sh\n[ \"$1\" != --foreground ] || shift\nshift\nexec \"$@\"\n";

#[test]
fn nvidia_smi_is_asked_only_with_a_driver_and_only_for_fields_that_it_knows() {
    let smi = "#!/bin/sh\n[ \"$1\" = --help-query-gpu ] && echo '\"new\" or \"alias\"' && exit\necho \"$1\"\nexit 15\n";
    let folder = Folder::with(&[("bin/nvidia-smi", smi), ("bin/flock", SUCCEEDS)]);
    assert_eq!(folder.run("nvidia-smi.sh", &["new"]).ok(), "");
    folder.write("proc/driver/nvidia/version", "");
    assert_eq!(
        folder.run("nvidia-smi.sh", &["unknown", "new"]).ok(),
        "--query-gpu=pci.bus_id,new\nnvlink\nexit 15\n"
    );
}

#[test]
fn a_sender_that_comes_first_tries_again_and_a_failure_is_only_printed() {
    let perftest = "#!/bin/sh\n[ -e tried ] || { touch tried; echo \"Couldn't connect to x\"; exit 1; }\necho \"$*\"\nexit 3\n";
    let folder = Folder::with(&[("bin/ib_write_bw", perftest), ("bin/timeout", TIMEOUT)]);
    let run = |peer| {
        folder
            .run("ib-write-bw.sh", &["mlx5_0", peer, "--port=1"])
            .ok()
    };
    assert_eq!(
        run("10.0.0.2"),
        "--ib-dev=mlx5_0 --port=1 10.0.0.2\nexit 3\n"
    );
    assert_eq!(run(""), "--ib-dev=mlx5_0 --port=1\nexit 3\n");
}

#[test]
fn a_check_prints_only_when_it_fails_and_its_arguments_stay_arguments() {
    let check = "#!/bin/sh\necho \"$1\"\nexit \"$2\"\n";
    let folder = Folder::with(&[("bin/check", check), ("bin/cut", "#!/bin/sh\ncat\n")]);
    let run = |words: &[&str]| folder.run("health-check.sh", words).ok();
    assert_eq!(run(&["check", "fine", "0"]), "");
    assert_eq!(run(&["check", "a; $(b)", "226"]), "226\na; $(b)\n");
    assert!(run(&["absent"]).starts_with("127\n"));
}

#[test]
fn a_list_that_has_failed_does_not_pass_for_an_empty_one() {
    let list = "#!/bin/sh\nprintf 'b\\na\\nb\\n'\n";
    let map = "#!/bin/sh\nprintf '# Topology\\nvendid=0x2c9\\n\\nCa 1 \"H-01\" # \"host\"\\n'\n";
    let folder = Folder::with(&[
        ("bin/list", list),
        ("bin/fails", FAILS),
        ("bin/ibnetdiscover", map),
    ]);
    assert_eq!(folder.run("distinct-lines.sh", &["list"]).ok(), "a\nb\n");
    assert_ne!(folder.run("distinct-lines.sh", &["fails"]).code, Some(0));
    assert_eq!(
        folder.run("ibnetdiscover.sh", &["mlx5_0", "1"]).ok(),
        "Ca 1 \"H-01\"\n"
    );
    folder.write("bin/ibnetdiscover", FAILS);
    assert_ne!(
        folder.run("ibnetdiscover.sh", &["mlx5_0", "1"]).code,
        Some(0)
    );
}

/// All that it does with disks is tested in a virtual machine.
#[test]
fn the_scratch_array_is_not_mounted_over_files_or_over_another_mount() {
    let folder = Folder::with(&[
        ("etc/default/muster-scratch", "model=m mount=/var/scratch\n"),
        ("proc/mounts", ""),
        ("var/scratch/precious", ""),
        ("bin/blkid", "#!/bin/sh\necho 'LABEL=\"theirs\"'\n"),
        ("bin/mdadm", RECORDS),
    ]);
    folder
        .run("scratch.sh", &["array"])
        .fails(1, "would hide the files in /var/scratch");
    folder.write("proc/mounts", "device /var/scratch ext4 rw 0 0\n");
    folder
        .run("scratch.sh", &["array"])
        .fails(1, "something else is mounted at /var/scratch");
    assert_eq!(folder.read("calls"), "");
}

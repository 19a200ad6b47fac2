//! The scripts that save, restore and recover the etcd of RKE2 and k3s.

use std::os::unix::fs::symlink;

use muster_proto::Digest;
use muster_tests::programs::Ran;

use super::{FAILS, Folder, SUCCEEDS};

const DATABASE: &str = "data/server/db/etcd/member/snap/db";
const WAL: &str = "data/server/db/etcd/member/wal/0.wal";
const RESET_FLAG: &str = "data/server/db/reset-flag";

/// A server with 100 KiB of data, whose program runs `saving` in the folder that it is given.
fn saving_server(saving: &str, free_kib: u32) -> Folder {
    let program = format!("#!/bin/sh\necho \"$*\" >calls\ncd \"${{4#*=}}\"\n{saving}\n");
    let token = format!("K10{}::server:pass:word\n", Digest::of("ca"));
    Folder::with(&[
        ("k3s", &program),
        ("bin/du", "#!/bin/sh\necho 100 db\n"),
        (
            "bin/df",
            &format!("#!/bin/sh\necho head\necho disk 1 1 {free_kib}\n"),
        ),
        ("data/server/token", &token),
        ("out/new.db", ""),
        ("out/new.token", ""),
        ("out/old.db", "of a killed task"),
        ("out/saving/on-demand-a-1.part", "of a killed task"),
    ])
}

const SAVE: [&str; 4] = ["./k3s", "data", "out/new.db", "out/new.token"];

#[test]
fn a_snapshot_stays_local_and_uncompressed_and_only_it_and_the_password_remain() {
    let folder = saving_server("echo etcd >on-demand-a-2; mkdir ../.metadata", 200);
    folder.run("rancher-snapshot.sh", &SAVE).ok();
    assert_eq!(
        folder.listing("out"),
        ["new.db=etcd\n", "new.token=pass:word\n"]
    );
    assert!(
        folder
            .read("calls")
            .ends_with("--etcd-snapshot-compress=false --etcd-s3=false\n")
    );
}

#[test]
fn a_snapshot_fails_without_room_or_without_a_whole_file_whatever_the_program_says() {
    for (saving, free_kib, complaint) in [
        ("echo etcd >on-demand-a-2", 199, "needs 200 KiB"),
        ("", 200, "k3s saved no snapshot"),
        ("echo half >on-demand-a-2.part", 200, "saved no snapshot"),
    ] {
        let folder = saving_server(saving, free_kib);
        folder.run("rancher-snapshot.sh", &SAVE).fails(1, complaint);
        assert_eq!(folder.listing("out"), ["new.db=", "new.token="]);
    }
}

#[test]
fn only_the_etcd_that_has_the_database_open_is_stopped_and_is_killed_if_it_must_be() {
    let stopped_by = |signal: &str| {
        let kill = format!("#!/bin/sh\necho \"$*\" >>calls\n[ $2 != {signal} ] || rm -r proc/$3\n");
        let folder = Folder::with(&[("bin/stand-in-kill", &kill), (DATABASE, ""), ("other", "")]);
        for (id, open_file) in [(10, DATABASE), (11, "other")] {
            folder.add_process(id, 1, &["etcd"]);
            let descriptors = folder.path(&format!("proc/{id}/fd"));
            std::fs::create_dir(&descriptors).unwrap();
            symlink(folder.path(open_file), descriptors.join("7")).unwrap();
        }
        let ran = folder.run("rancher-stop-etcd.sh", &["data"]);
        (ran.code, folder.read("calls"))
    };
    let both = "-s TERM 10\n-s KILL 10\n".to_owned();
    assert_eq!(stopped_by("TERM"), (Some(0), "-s TERM 10\n".to_owned()));
    assert_eq!(stopped_by("KILL"), (Some(0), both.clone()));
    assert_eq!(stopped_by("nothing"), (Some(1), both));
}

#[test]
fn a_members_data_is_kept_whole_or_not_at_all() {
    let keep = |folder: &Folder| folder.run("rancher-keep-etcd.sh", &["data", "aside/etcd"]);
    let member = Folder::with(&[(WAL, "log"), ("aside/etcd.part/half", "")]);
    keep(&member).ok();
    assert_eq!(member.listing("aside"), ["etcd="]);
    assert_eq!(member.listing("aside/etcd"), ["member="]);
    assert_eq!(member.read("aside/etcd/member/wal/0.wal"), "log");
    assert_eq!(member.read(WAL), "log");

    let full_disk = Folder::with(&[(WAL, ""), ("bin/cp", "#!/bin/sh\nmkdir $3; exit 1\n")]);
    keep(&full_disk).fails(1, "");
    assert_eq!(full_disk.listing("aside"), [""; 0]);

    let removed = Folder::with(&[(WAL, ""), ("data/server/db/etcd/tombstone", "")]);
    for folder in [removed, Folder::with(&[])] {
        keep(&folder).fails(1, "holds no data of a member");
    }
}

fn prepare(folder: &Folder) -> Ran {
    folder.run("rancher-prepare-snapshot.sh", &["db", "out/db", "900"])
}

fn hash_of(text: &str) -> Vec<u8> {
    hex::decode(Digest::of(text).to_string()).unwrap()
}

fn expect_snapshot_of(folder: &Folder, database: &str) {
    assert_eq!(
        std::fs::read(folder.path("out/db")).unwrap(),
        [database.as_bytes(), &hash_of(database)].concat()
    );
    assert_eq!(folder.listing("out").len(), 1);
}

#[test]
fn with_etcdutl_a_snapshot_or_a_database_is_bumped_and_then_ends_with_its_hash() {
    // The hash of this database has a zero byte, which a shell easily loses.
    let bumped = (0..1000)
        .map(|number| format!("bumped {number}"))
        .find(|text| hash_of(text).contains(&0))
        .unwrap();
    let etcdutl = format!(
        "#!/bin/sh\necho \"$*\" >calls\nsnap=${{4#*=}}/member/snap\nmkdir -p $snap\nprintf '{bumped}' >$snap/db\n"
    );
    for (size, last_flag) in [(512, "--skip-hash-check"), (544, "--mark-compacted")] {
        let folder = Folder::with(&[("bin/etcdutl", &etcdutl), ("db", &"x".repeat(size))]);
        prepare(&folder).ok();
        let calls = folder.read("calls");
        assert!(calls.contains("--bump-revision=900 --mark-compacted"));
        assert!(calls.trim_end().ends_with(last_flag), "{calls}");
        expect_snapshot_of(&folder, &bumped);
    }

    let too_old = Folder::with(&[("bin/etcdutl", FAILS), ("db", "")]);
    prepare(&too_old).fails(1, "could not bump");
    assert_eq!(too_old.listing("out"), [""; 0]);
}

#[test]
fn without_etcdutl_a_snapshot_stays_as_it_is_and_a_database_gets_its_hash_once() {
    let snapshot = Folder::with(&[("db", &"x".repeat(544))]);
    assert!(prepare(&snapshot).ok().contains("not bumped"));
    assert_eq!(snapshot.read("out/db"), snapshot.read("db"));

    let pages = "x".repeat(512);
    let database = Folder::with(&[("db", &pages)]);
    prepare(&database).ok();
    database.write("db", "half of a restore");
    prepare(&database).ok();
    expect_snapshot_of(&database, &pages);
}

const RESETS: &str = "#!/bin/sh\necho \"$*\" >calls\n\
    echo 'membership has been reset, restart without --cluster-reset flag now' >&2\n";

#[test]
fn a_reset_can_be_repeated_and_never_runs_without_data_or_a_snapshot() {
    let reset = |folder: &Folder, snapshot: &[&str]| {
        let arguments = [&["./rke2", "data"], snapshot].concat();
        folder.run("rancher-cluster-reset.sh", &arguments)
    };
    let flags = "server --cluster-reset --server= --etcd-s3=false --log=";

    let survivor = Folder::with(&[("rke2", RESETS), (WAL, ""), (RESET_FLAG, "")]);
    reset(&survivor, &[]).ok();
    assert_eq!(survivor.read("calls"), format!("{flags}\n"));
    assert!(!survivor.path(RESET_FLAG).exists());

    let blank = Folder::with(&[("rke2", RESETS), ("saved.db", "")]);
    reset(&blank, &[]).fails(1, "would found an empty cluster");
    assert_eq!(blank.read("calls"), "");
    reset(&blank, &["saved.db"]).ok();
    assert_eq!(
        blank.read("calls"),
        format!("{flags} --cluster-reset-restore-path=saved.db\n")
    );

    // What a first restore left is moved out of the way of a second.
    blank.write(WAL, "half");
    reset(&blank, &["saved.db"]).ok();
    let [moved] = &blank.listing("data/server/db")[..] else {
        panic!("etcd's folder was copied or deleted");
    };
    assert!(moved.starts_with("etcd-unfinished-"), "{moved}");
}

#[test]
fn a_reset_has_failed_unless_the_program_says_that_it_is_done() {
    let complains = "#!/bin/sh\necho 'level=fatal msg=different token'; echo closing\n";
    for (program, complaint) in [
        (SUCCEEDS, "rke2 did not finish the reset"),
        (complains, "the reset: level=fatal msg=different token"),
    ] {
        Folder::with(&[("rke2", program), (WAL, "")])
            .run("rancher-cluster-reset.sh", &["./rke2", "data"])
            .fails(1, complaint);
    }
}

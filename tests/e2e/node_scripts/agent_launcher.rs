//! Which agent the launcher starts. The lab has its trials, which need a real init system.

use muster_proto::Digest;

use super::Folder;

const OWN: &str = "#!/bin/sh\necho own \"$@\"\n";
const UPGRADED: &str = "#!/bin/sh\necho upgraded \"$@\"\n";

fn path_of_upgraded() -> String {
    format!("opt/muster-agent/{}/muster-agent", Digest::of(UPGRADED))
}

/// This file of the launcher's names the upgraded program.
fn machine(file: &str) -> Folder {
    Folder::with(&[
        ("usr/bin/muster-agent", OWN),
        ("proc/uptime", "100.00 1.00\n"),
        (&path_of_upgraded(), UPGRADED),
        (
            "opt/muster-agent/own-checksum",
            &Digest::of(OWN).to_string(),
        ),
        (
            &format!("opt/muster-agent/{file}"),
            &format!("{} 1\n", Digest::of(UPGRADED)),
        ),
    ])
}

fn launch(folder: &Folder) -> String {
    folder
        .run("agent-launch.sh", &["/usr/bin/muster-agent", "run"])
        .ok()
}

#[test]
fn a_confirmed_agent_runs_unless_it_is_damaged_or_the_package_has_been_upgraded() {
    let folder = machine("current");
    assert_eq!(launch(&folder), "upgraded run\n");
    folder.write(&path_of_upgraded(), "#!/bin/sh\n");
    assert_eq!(launch(&folder), "own run\n");

    let folder = machine("current");
    folder.write("usr/bin/muster-agent", "#!/bin/sh\necho packaged\n");
    assert_eq!(launch(&folder), "packaged\n");

    let folder = machine("current");
    std::fs::remove_dir_all(folder.path("opt")).unwrap();
    assert_eq!(launch(&folder), "own run\n");
}

#[test]
fn a_trial_that_was_cut_short_or_whose_program_is_damaged_is_rolled_back() {
    let damaged = machine("next");
    damaged.write(&path_of_upgraded(), "");
    for folder in [machine("trial"), damaged] {
        assert_eq!(launch(&folder), "own run\n");
        assert!(folder.path("opt/muster-agent/failed").exists());
        assert_eq!(launch(&folder), "own run\n");
    }
}

#[test]
fn a_confirmed_agent_is_given_up_only_if_it_keeps_stopping() {
    let folder = machine("current");
    let launch_at = |seconds: u32| {
        folder.write("proc/uptime", &format!("{seconds}.00 1.00\n"));
        launch(&folder)
    };
    for start in 0..12 {
        assert_eq!(launch_at(start * 1000), "upgraded run\n");
    }
    for start in 0..9 {
        assert_eq!(launch_at(20_000 + start * 20), "upgraded run\n");
    }
    assert_eq!(launch_at(20_200), "own run\n");
}

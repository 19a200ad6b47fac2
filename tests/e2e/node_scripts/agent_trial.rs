//! How a new agent is installed, named and confirmed. Each script looks at its parent, which is
//! the agent on a node and this process here.

use std::os::unix::fs::symlink;

use muster_proto::Digest;

use super::Folder;

const OWN: &str = "#!/bin/sh\necho muster-agent 0.1.0\n";
const NEW: &str = "#!/bin/sh\necho muster-agent 0.2.0\n";
const DROP_IN: &str = "etc/systemd/system/muster-agent.service.d/upgrade.conf";

fn new_digest() -> String {
    Digest::of(NEW).to_string()
}

fn path_of_new() -> String {
    format!("opt/muster-agent/{}/muster-agent", new_digest())
}

/// A machine under systemd, whose agent runs from this file and has this process id.
fn machine(running: &str, main_process: u32) -> Folder {
    let systemctl = format!(
        "#!/bin/sh\nif [ \"$1\" = show ]; then echo MainPID={main_process}; else echo \"$*\" >>calls; fi\n"
    );
    let folder = Folder::with(&[
        ("usr/bin/muster-agent", OWN),
        (&path_of_new(), NEW),
        ("run/systemd/system/present", ""),
        ("bin/systemctl", &systemctl),
    ]);
    let agent = std::process::id();
    folder.add_process(agent, 1, &[&format!("/{running}"), "run"]);
    symlink(
        folder.path(running),
        folder.path(&format!("proc/{agent}/exe")),
    )
    .unwrap();
    folder
}

#[test]
fn an_install_names_the_next_program_and_restarts_the_service_through_the_launcher() {
    let folder = machine("usr/bin/muster-agent", std::process::id());
    folder.write("opt/muster-agent/current", "left by an earlier upgrade");
    folder
        .run("agent-install.sh", &[&new_digest(), "0.2.0", "7"])
        .ok();
    assert_eq!(
        folder.read("opt/muster-agent/next"),
        format!("{} 7\n", new_digest())
    );
    assert!(!folder.path("opt/muster-agent/current").exists());
    let start = "ExecStart=/bin/sh /etc/muster-agent/launch /usr/bin/muster-agent run";
    assert!(folder.read(DROP_IN).contains(start));
    assert_eq!(
        folder.read("calls"),
        "daemon-reload\nrestart --no-block muster-agent\n"
    );
}

#[test]
fn an_install_changes_nothing_for_a_wrong_program_or_an_agent_outside_its_service() {
    for (version, main_process, complaint) in [
        ("0.3.0", std::process::id(), "not of version 0.3.0"),
        ("0.2.0", 0, "does not run as the service"),
    ] {
        let folder = machine("usr/bin/muster-agent", main_process);
        folder
            .run("agent-install.sh", &[&new_digest(), version, "7"])
            .fails(1, complaint);
        assert!(!folder.path("opt/muster-agent/next").exists() && !folder.path(DROP_IN).exists());
    }
}

#[test]
fn only_the_program_on_trial_can_confirm_it_and_only_the_one_before_it_is_kept() {
    let trial = format!("{} 7\n", new_digest());
    for (running, is_new) in [("usr/bin/muster-agent", false), (&*path_of_new(), true)] {
        let folder = machine(running, 0);
        folder.write("opt/muster-agent/trial", &trial);
        folder.write("opt/muster-agent/current", "earlier 6\n");
        for digest in ["earlier", "oldest"] {
            folder.write(&format!("opt/muster-agent/{digest}/muster-agent"), OWN);
        }
        let said = folder.run("agent-program.sh", &[]).ok();
        let expected = if is_new {
            format!("running {}\norigin upgrade\ntrial {trial}", new_digest())
        } else {
            format!("running {}\n", Digest::of(OWN))
        };
        assert_eq!(said, expected);

        let confirmed = folder.run("agent-confirm.sh", &[&new_digest(), "0"]);
        assert_eq!(confirmed.result().is_ok(), is_new);
        assert_eq!(folder.read("opt/muster-agent/current") == trial, is_new);
        assert_eq!(folder.path("opt/muster-agent/oldest").exists(), !is_new);
        assert!(folder.path("opt/muster-agent/earlier").exists());
    }
}

//! What `muster agent upgrade` takes and refuses. The lab has the upgrades themselves.

use muster_tests::loopback::Site;
use muster_tests::{programs, release};

use crate::bare_spec;

const X86_64: u8 = 62;
const AARCH64: u8 = 183;
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The folder's agent has only the parts that the command looks at.
fn folder(site: &Site, name: &str, machine: u8, text: &str) {
    let mut bytes = b"\x7fELF".to_vec();
    bytes.resize(18, 0);
    bytes.extend([machine, 0]);
    bytes.extend(text.bytes());
    std::fs::write(site.path("program"), bytes).unwrap();
    release::agent_folder(&site.path(name), &site.path("program"));
}

fn mark(version: &str) -> String {
    format!("@(#)muster-agent {version}\0")
}

#[test]
fn a_folder_that_is_not_a_whole_release_of_this_version_or_before_is_refused() {
    let site = Site::serving(&bare_spec("{}"));
    folder(&site, "sound", X86_64, &mark(VERSION));
    folder(&site, "earlier", AARCH64, &mark("0.0.1"));
    folder(&site, "later", X86_64, &mark("999.0.0"));
    folder(&site, "unmarked", X86_64, "");
    folder(&site, "foreign", 3, &mark(VERSION));
    folder(&site, "damaged", X86_64, &mark(VERSION));
    site.write("damaged/muster-agent", "cut short");
    site.write("unlisted/SHA256SUMS", "");
    for (arguments, words) in [
        (&["missing"][..], "cannot read missing/SHA256SUMS"),
        (&["unlisted"], "does not list muster-agent"),
        (&["damaged"], "does not have the checksum"),
        (&["foreign"], "not a Linux program for x86_64 or aarch64"),
        (&["unmarked"], "is from before `agent upgrade`"),
        (&["later"], "upgrade the coordinator first"),
        (&["sound", "earlier"], "give folders of one release"),
        (&["sound", "sound"], "one folder for each architecture"),
        (&["sound", "--skip", "nobody"], "there is no node nobody"),
    ] {
        site.muster(&[&["agent", "upgrade"], arguments].concat())
            .fails(1, words);
    }
    site.shows(&["agent", "status"], &["No agent is chosen"]);
}

#[test]
fn the_fleets_agent_and_its_files_outlast_an_apply_and_a_restart_until_it_is_cancelled() {
    let mut site = Site::serving(&bare_spec("{}"));
    let _agent = site.agent("n1", "nodes", 1);
    site.wait();
    release::agent_folder(&site.path("dist"), &programs::path("muster-agent"));
    folder(&site, "arm", AARCH64, &mark(VERSION));
    // The list was saved on Windows.
    let list = site
        .read("arm/SHA256SUMS")
        .replace("  ", " *")
        .replace('\n', "\r\n");
    site.write("arm/SHA256SUMS", &format!("\u{feff}{list}"));
    let kept = "n1 keeps its agent: its agent runs under --root";
    site.shows(&["agent", "upgrade", "dist", "arm"], &[kept]);

    site.muster(&["apply"]).ok();
    site.stop();
    site.serve(&[]);
    site.shows(&["status"], &[&format!("agent {VERSION} on 0 of 1 nodes")]);
    let files = std::fs::read_dir(site.path("state/artifacts")).unwrap();
    assert_eq!(files.count(), 2);
    site.muster(&["agent", "cancel"]).ok();
    assert!(site.status()["agent_upgrade"].is_null());
}

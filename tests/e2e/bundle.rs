//! `muster bundle`.

use muster_tests::loopback::Site;
use muster_tests::programs::Ran;
use serde_json::Value;

use crate::{bare_spec, mode};

const SPEC: &str = "
version: 1
name: test
kubernetes: {distro: rke2, version: v1.34.3+rke2r1, install: preinstalled, start: false}
endpoint: {internal: 127.0.0.10}
pools:
  heads: {roles: [control-plane, etcd], count: 3}
host: {files: {/etc/app/config: {content: x}}}
secrets: {key: {file: key}}
";

/// Unpacks the archive with the system's tar, and returns the content of all its files.
fn unpack(site: &Site, file: &str) -> String {
    Ran::of(site.command_at("tar").args(["-xzf", file])).ok();
    Ran::of(site.command_at("tar").args(["-xzOf", file])).ok()
}

#[test]
fn a_bundle_has_the_cause_of_a_failure_says_what_it_lacks_and_holds_no_secret() {
    let mut site = Site::offline(SPEC);
    site.write("key", "canary \"one\"\ncanary\\two\n");
    site.serve(&[]);
    site.muster(&["apply"]).ok();
    let file: Value = serde_json::from_str(&site.read("muster.secrets")).unwrap();
    let token = site.token("heads");
    let mut secrets = vec![token.trim(), "abcdef.0123456789abcdef"];
    for place in [
        "/ca/key",
        "/coordinator/key",
        "/token-key",
        "/join/server-token",
        "/join/agent-token",
    ] {
        let lines = file.pointer(place).unwrap().as_str().unwrap().lines();
        secrets.extend(lines.filter(|line| !line.starts_with("-----")));
    }

    let gone = site.agent("gone", "heads", 21);
    site.node("gone", "waiting", "");
    drop(gone);
    site.node("gone", "waiting", "not connected");
    // The secrets get into a service's log, a fact and the events.
    let log = format!(
        "fatal \x1b[2J\n{}\n{}",
        secrets.join("\n"),
        site.read("key")
    );
    site.write("sick/var/log/rke2-server.log", &log);
    site.write("sick/sys/class/dmi/id/product_name", "canary \"one\"");
    site.write("sick/etc/app", "a file where a folder belongs");
    let _sick = site.agent("sick", "heads", 20);
    site.shows(&["logs", "sick"], &["must be a folder"]);
    site.muster(&[&["exec", "gone", "--", "echo"][..], &secrets].concat())
        .fails(1, "not connected");

    // A viewer has no secrets file to mask with.
    site.muster(&["operator", "add", "vera", "--role", "viewer"])
        .ok();
    let said = site
        .muster(&["bundle", "support.tar.gz", "--secrets", "vera.operator"])
        .ok();
    let everything = unpack(&site, "support.tar.gz");
    for secret in secrets.iter().chain(&["canary", "\x1b"]) {
        assert!(!everything.contains(secret), "{secret} in {everything}");
    }
    for (path, words) in [
        ("status.json", "\"name\": \"sick\""),
        ("certificates.json", "\"certificates\""),
        ("events.json", "ran on gone: echo <secret>"),
        ("nodes/sick/explanation.json", "must be a folder"),
        ("nodes/sick/muster.log", "must be a folder"),
        ("nodes/sick/services.log", "fatal \u{fffd}[2J\n  <secret>"),
        ("nodes/sick/facts.json", "\"dmi_product\": \"<secret>\""),
        ("missing.txt", "gone/facts.json: its agent is not connected"),
    ] {
        let content = site.read(&format!("muster-bundle/{path}"));
        assert!(content.contains(words), "{path}: {content}");
    }
    let lacks = "nodes/gone/services.log: its agent is not connected";
    assert!(said.contains(lacks), "{said}");
    assert_eq!(mode(&site.path("support.tar.gz")), 0o600);
}

#[test]
fn a_bundle_needs_no_spec_overwrites_nothing_and_leaves_nothing_when_it_fails() {
    let mut site = Site::offline(&bare_spec("{}"));
    site.serve(&[]);
    let said = site.muster(&["bundle", "early", "-o", "json"]).ok();
    assert!(said.contains("certificates.json: the coordinator has no spec"));
    assert!(unpack(&site, "early").contains("\"version\""));

    site.write("mine", "keep");
    site.muster(&["bundle", "mine"])
        .fails(1, "mine exists and is never overwritten");
    assert_eq!(site.read("mine"), "keep");
    site.muster(&["bundle", "no/such/folder"])
        .fails(1, "cannot write no/such/folder");
    site.stop();
    site.muster(&["bundle", "late"]).fails(1, "cannot connect");
    assert!(!site.path("late").exists());
}

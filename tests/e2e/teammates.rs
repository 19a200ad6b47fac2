//! Operators other than the holder of the secrets file.

use muster_tests::loopback::Site;
use muster_tests::programs::Ran;
use serde_json::Value;

use crate::{bare_spec, mode};

/// In a folder of their own, with the credential, the spec and no settings.
fn desk(site: &Site, name: &str, role: &str) -> Site {
    site.muster(&["operator", "add", name, "--role", role]).ok();
    let (desk, file) = (
        Site::offline(&site.read("cluster.yaml")),
        format!("{name}.operator"),
    );
    std::fs::remove_file(desk.path("muster.secrets")).unwrap();
    // As it arrives by mail.
    desk.write(
        &file,
        &format!("\u{feff}{}", site.read(&file).replace('\n', " \r\n")),
    );
    desk
}

#[test]
fn a_viewer_sees_all_but_secrets_and_changes_nothing() {
    let site = Site::serving(&bare_spec("{}"));
    let _agent = site.agent("n1", "nodes", 1);
    site.wait();
    let viewer = desk(&site, "vera", "viewer");
    let secrets: Value = serde_json::from_str(&site.read("muster.secrets")).unwrap();
    assert!(
        !site.read("vera.operator").contains(
            secrets["ca"]["key"]
                .as_str()
                .unwrap()
                .lines()
                .nth(1)
                .unwrap()
        )
    );
    assert_eq!(mode(&site.path("vera.operator")), 0o600);

    for words in [
        "status",
        "wait",
        "explain n1",
        "logs n1",
        "events",
        "spec history",
    ] {
        viewer.muster(&Vec::from_iter(words.split(' '))).ok();
    }
    let changes = "apply,plan,backup -,kubeconfig,node retry n1,node remove n1,node reset n1,node approve n1,cluster refound --yes,\
                   spec show,spec rollback 1,kubeconfig --user vera,\
                   operator add mallory --role admin,operator revoke vera,operator list";
    for words in changes.split(',') {
        viewer
            .muster(&Vec::from_iter(words.split(' ')))
            .fails(1, "vera is a viewer, and this needs an admin");
    }
    viewer.muster(&["token", "nodes"]).fails(
        2,
        "is a teammate's credential, and this command needs the cluster's secrets",
    );
}

#[test]
fn an_admin_acts_under_their_name_until_revoked_and_no_later_list_lets_that_credential_in() {
    let mut site = Site::serving(&bare_spec("{}"));
    let admin = desk(&site, "ada", "admin");
    site.muster(&["operator", "add", "ada", "--role", "viewer"])
        .fails(1, "ada.operator exists");
    site.muster(&[
        "operator", "add", "ada", "--role", "viewer", "--file", "other",
    ])
    .fails(1, "an operator already");
    site.serve(&[]);
    admin
        .muster(&["apply", "--set", "pools.nodes.count=2"])
        .ok();
    site.shows(
        &["events"],
        &["apply      ada from 127.0.0.1: applied spec 2, changing pools.nodes.count"],
    );
    site.shows(&["operator", "list"], &["ada       admin"]);

    let follower = admin.follow("followed", &["events", "-f"]);
    admin.holds("followed", "added ada as admin");
    site.muster(&["operator", "revoke", "ada"]).ok();
    follower.says("was revoked");
    site.muster(&[
        "operator", "add", "ada", "--role", "admin", "--file", "second",
    ])
    .ok();
    admin.muster(&["status"]).fails(1, "was revoked");
    site.muster(&["--secrets", "second", "status"]).ok();
    site.lose_store(&[]);
    admin.muster(&["status"]).fails(1, "was revoked");
}

#[test]
fn the_coordinators_address_is_remembered_once_it_has_answered() {
    let mut site = Site::offline(&bare_spec("{}"));
    let plain = |site: &Site, words: &[&str]| {
        Ran::of(
            site.command("muster")
                .env_remove("MUSTER_COORDINATOR")
                .args(words),
        )
    };
    site.serve(&[]);
    plain(&site, &["status"]).fails(2, "say where the coordinator is");
    site.muster(&["apply"]).ok();
    plain(&site, &["status", "--coordinator", "127.0.0.1:1"]).fails(1, "cannot connect");
    assert!(
        plain(&site, &["status"])
            .ok()
            .starts_with("test is waiting")
    );
    assert!(
        plain(&site, &["apply"])
            .stderr
            .contains(&format!("using the coordinator at {}", site.address))
    );
    // User-data must not depend on where one operator last was.
    plain(&site, &["user-data", "nodes"]).fails(2, "--coordinator");
}

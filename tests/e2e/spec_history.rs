//! Earlier specs, and the values that a `--set` gave to them.

use muster_tests::loopback::Site;
use serde_json::{Value, json};

use crate::bare_spec;

const WITH_INPUTS: &str = "secrets: {key: {file: key}}\n\
    vars: {port: '0123', nothing: null, none: []}\n\
    host: {files: {/etc/app: {source: app}, \
                   /etc/key: {template: true, mode: '0600', content: \"is\\n{{ secrets.key }}\\n\"}}}\n";

/// An admin who has nothing but a credential.
fn laptop(site: &Site) -> Site {
    site.muster(&["operator", "add", "ada", "--role", "admin"])
        .ok();
    let laptop = Site::offline("");
    for file in ["muster.secrets", "cluster.yaml"] {
        std::fs::remove_file(laptop.path(file)).unwrap();
    }
    laptop.write("ada.operator", &site.read("ada.operator"));
    laptop
}

/// Spec 2 has a folder and a secret.
fn with_inputs() -> Site {
    let site = Site::serving(&bare_spec("{}"));
    site.write("app/settings", "first settings");
    site.write("key", "canary-one");
    site.write("cluster.yaml", &(bare_spec("{}") + WITH_INPUTS));
    site.muster(&["apply"]).ok();
    site
}

fn history(site: &Site) -> Vec<Value> {
    let list = site.muster(&["spec", "history", "-o", "json"]).ok();
    let list: Value = serde_json::from_str(&list).unwrap();
    list["specs"].as_array().unwrap().clone()
}

fn numbers(site: &Site) -> Vec<u64> {
    let number = |entry: &Value| entry["generation"].as_u64().unwrap();
    history(site).iter().map(number).collect()
}

#[test]
fn an_admin_with_no_files_brings_back_a_spec_with_its_files_and_the_present_secret() {
    let mut site = with_inputs();
    let _agent = site.agent("n1", "nodes", 1);
    site.write("app/settings", "second settings");
    site.write("key", "canary-two");
    site.muster(&["apply"]).ok();
    site.muster(&["apply", "--set", "host=null"]).ok();
    site.serve(&[]);
    site.wait();

    let laptop = laptop(&site);
    let planned = laptop.muster(&["spec", "rollback", "2", "--plan"]).ok();
    assert!(
        planned.contains("+first settings") && !planned.contains("canary"),
        "{planned}"
    );
    assert_eq!(numbers(&laptop), [1, 2, 3, 4]);

    let applied = laptop.muster(&["spec", "rollback", "2"]).ok();
    assert!(applied.contains("Spec 5 of test is applied"), "{applied}");
    site.wait();
    assert_eq!(site.read("n1/etc/app/settings"), "first settings");
    assert_eq!(site.read("n1/etc/key"), "is\ncanary-two\n");
    let last = history(&laptop).pop().unwrap();
    assert_eq!(
        json!([last["applied_by"], last["rollback_to"], last["current"]]),
        json!(["ada", 2, true])
    );
    site.shows(
        &["spec", "history"],
        &["5 (current)", "back to spec 2; host"],
    );
    site.shows(&["events"], &["applied spec 5, as a rollback to spec 2"]);
    laptop
        .muster(&["spec", "rollback", "9"])
        .fails(1, "does not have spec 9");
}

#[test]
fn a_spec_is_shown_as_text_that_applies_unchanged_and_never_with_a_secret() {
    let site = with_inputs();
    let shown = laptop(&site).muster(&["spec", "show"]).ok();
    assert!(
        shown.starts_with("# Spec 2\nversion: 1\nname: test\n"),
        "{shown}"
    );
    assert!(!shown.contains("canary") && !shown.contains("first settings"));
    site.write("shown.yaml", &shown);
    let applied = site.muster(&["apply", "shown.yaml"]).ok();
    assert!(applied.contains("Spec 2 of test was applied already"));

    site.muster(&["apply", "--set", "vars.pasted=x-canary-one"])
        .ok();
    site.muster(&["apply"]).ok();
    for format in ["text", "json"] {
        let shown = site.muster(&["spec", "show", "3", "-o", format]);
        assert!(shown.stderr.contains("is masked"), "{shown:?}");
        assert!(shown.ok().contains("x-<secret>"));
    }
}

#[test]
fn a_rollback_asks_for_a_secret_that_has_left_the_spec() {
    let site = with_inputs();
    let _agent = site.agent("n1", "nodes", 1);
    site.muster(&["spec", "rollback", "1"]).ok();
    let rollback = |words: &[&str]| site.muster(&[&["spec", "rollback", "2"], words].concat());
    rollback(&[]).fails(2, "add --secret key=FILE");
    rollback(&["--secret", "other=key"]).fails(2, "has no secret `other`");
    rollback(&["--secret", "key=missing"]).fails(2, "cannot read the file of --secret key");
    assert_eq!(numbers(&site), [1, 2, 3]);

    site.write("given", "canary-three\n");
    rollback(&["--secret", "key=given"]).ok();
    site.wait();
    assert_eq!(site.read("n1/etc/key"), "is\ncanary-three\n");
}

#[test]
fn a_rollback_needs_the_consent_that_an_apply_would() {
    let site = Site::serving(&bare_spec("{}"));
    site.muster(&["apply", "--set", "pools.nodes.token-generation=2"])
        .ok();
    site.muster(&["spec", "rollback", "1"])
        .fails(2, "revoked tokens would work again");
    site.muster(&["spec", "rollback", "1", "--yes", "--generation", "1"])
        .fails(1, "someone has applied spec 2");
    assert_eq!(numbers(&site), [1, 2]);
    site.muster(&["spec", "rollback", "1", "--yes"]).ok();

    site.muster(&["apply", "--set", "pools.new={}"]).ok();
    let _agent = site.agent("n1", "new", 1);
    site.node("n1", "configured", "");
    site.muster(&["spec", "rollback", "3", "--yes"])
        .fails(2, "pool `new` has 1 enrolled");
}

#[test]
fn a_restored_backup_has_its_specs_and_numbers_go_on_from_them() {
    let mut site = with_inputs();
    site.muster(&["backup", "monday"]).ok();
    site.delete_store();
    site.serve(&[]);
    site.muster(&["restore", "monday"]).ok();
    site.serve(&[]);
    assert_eq!(numbers(&site), [1, 2]);
    site.muster(&["spec", "show"]).fails(1, "no spec yet");

    site.muster(&["spec", "rollback", "2", "--secret", "key=key"])
        .ok();
    site.serve(&[]);
    assert_eq!(numbers(&site), [1, 2, 3]);
    let applied = site.muster(&["apply"]).ok();
    assert!(applied.contains("Spec 3 of test was applied already"));
}

#[test]
fn plan_and_apply_say_when_the_value_of_an_earlier_set_is_dropped() {
    const WARNING: &str = r"drops the value that `--set vars.a\.b` gave to spec 2";
    let mut site = Site::serving(&bare_spec("{}"));
    site.muster(&["apply", "--set", r"vars.a\.b=canary", "--set", "name=test"])
        .ok();
    site.serve(&[]);
    let planned = site.muster(&["plan"]).ok();
    assert!(planned.contains(WARNING), "{planned}");
    assert!(!planned.contains("--set name") && !planned.contains("canary"));
    for set_again in [r"vars.a\.b=other", "vars={c: d}"] {
        let planned = site.muster(&["plan", "--set", set_again]).ok();
        assert!(!planned.contains("drops"), "{planned}");
    }
    let applied = site.muster(&["apply"]);
    assert!(
        applied.code == Some(0) && applied.stderr.contains(WARNING),
        "{applied:?}"
    );

    // Once the value is in the file, it is the file's to change.
    site.muster(&["spec", "rollback", "2"]).ok();
    assert!(site.muster(&["plan"]).ok().contains("gave to spec 4"));
    site.write("moved.yaml", &(bare_spec("{}") + "vars: {a.b: canary}\n"));
    site.muster(&["apply", "moved.yaml"]).ok();
    assert!(!site.muster(&["plan"]).ok().contains("drops"));
}

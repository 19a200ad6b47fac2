//! A stale spec, or another cluster's, is not applied in silence.

use muster_tests::loopback::Site;

use crate::bare_spec;

#[test]
fn lowering_a_token_generation_needs_consent() {
    let site = Site::serving(&bare_spec("{token-generation: 2}"));
    assert!(
        site.muster(&["token", "nodes"])
            .stderr
            .contains("add --generation 2")
    );

    site.write("cluster.yaml", &bare_spec("{}"));
    assert!(
        site.muster(&["plan"])
            .ok()
            .contains("goes down from 2 to 1")
    );
    site.muster(&["apply"])
        .fails(2, "revoked tokens would work again");
    assert_eq!(site.status()["cluster"]["generation"], 1);
    site.muster(&["apply", "--yes"]).ok();
    assert_eq!(site.status()["cluster"]["generation"], 2);
}

#[test]
fn a_spec_with_another_name_needs_consent_once_there_are_nodes() {
    let site = Site::serving(&bare_spec("{}"));
    site.muster(&["apply", "--set", "name=prod"]).ok();
    let _agent = site.agent("n1", "nodes", 1);
    site.wait();
    site.muster(&["apply", "--set", "name=staging"])
        .fails(2, "the nodes belong to `prod`");
    site.muster(&["apply", "--set", "name=staging", "--yes"])
        .ok();
}

#[test]
fn consent_waits_for_the_agents_of_a_coordinator_that_has_just_started() {
    let mut site = Site::serving(&bare_spec("{}"));
    let agent = site.agent("n1", "nodes", 1);
    site.wait();
    agent.signal("STOP");
    site.serve(&[]);
    site.muster(&["apply", "--yes", "--timeout", "2s"])
        .fails(1, "once its nodes have reported");
    agent.signal("CONT");
    site.muster(&["apply", "--yes"]).ok();

    // One that has reported and left again is not waited for.
    drop(agent);
    site.shows(&["status"], &["not connected"]);
    site.muster(&["apply", "--yes", "--timeout", "2s"]).ok();
}

#[test]
fn emptying_a_folder_that_the_system_writes_into_needs_consent_once_there_are_nodes() {
    let site = Site::serving(&bare_spec("{}"));
    let _agent = site.agent("n1", "nodes", 1);
    site.wait();
    site.write("n1/etc/netplan/50-cloud-init.yaml", "the machine's network");
    site.write("netplan/60-ours.yaml", "ours");
    let replace = "host={files: {/etc/netplan: {source: netplan, replace: true}}}";
    site.muster(&["apply", "--set", replace])
        .fails(2, "deletes everything in /etc/netplan");
    site.muster(&["apply", "--set", replace, "--yes"]).ok();
    site.wait();
    assert!(!site.path("n1/etc/netplan/50-cloud-init.yaml").exists());
    site.muster(&["apply", "--set", replace]).ok();
}

#[test]
fn applying_the_same_spec_again_puts_back_what_was_changed_by_hand() {
    let site = Site::serving(&bare_spec("{host: {files: {/etc/a: {content: ours}}}}"));
    let _agent = site.agent("n1", "nodes", 1);
    site.wait();
    site.write("n1/etc/a", "theirs");
    site.muster(&["apply"]).ok();
    site.wait();
    assert_eq!(site.read("n1/etc/a"), "ours");
}

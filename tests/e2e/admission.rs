//! Limits, names and removal, and what survives the coordinator.

use muster_tests::loopback::Site;

use crate::bare_spec;

#[test]
fn a_machine_past_a_limit_is_pending_and_gets_nothing_until_it_is_approved() {
    let limits = [
        ("{max: 0, count: 0}", "full at 0"),
        ("{approval: manual}", "needs approval"),
        ("{allow-from: [10.0.0.0/8]}", "calls from 127.0.0.1"),
    ];
    for (pool, words) in limits {
        let site = Site::serving(&bare_spec(pool));
        let agent = site.agent("n1", "nodes", 7);
        assert_eq!(site.node("n1", "pending", words)["address"], "127.0.0.7");
        agent.says(words);
        assert!(
            site.read("n1/var/lib/muster-agent/identity.json")
                .contains("\"enrolment\": null")
        );
        site.muster(&["node", "approve", "n1"]).ok();
        site.node("n1", "configured", "");
    }
}

#[test]
fn a_second_machine_with_a_name_is_held_and_both_addresses_are_shown() {
    let site = Site::serving(&bare_spec("{}"));
    let first = site.agent("n1", "nodes", 1);
    site.wait();
    let _twin = site.agent_in("twin", "n1", &site.token("nodes"), 2);
    let _intruder = site.agent_in("intruder", "n1", &site.token("other"), 3);
    assert_eq!(
        site.node("n1", "pending", "live machine at 127.0.0.1")["address"],
        "127.0.0.2"
    );
    assert_eq!(
        site.node("n1", "pending", "node of pool `nodes`")["address"],
        "127.0.0.3"
    );
    site.muster(&["node", "approve", "n1"])
        .fails(1, "pick one with --address");
    site.muster(&["node", "approve", "n1", "--address", "127.0.0.2"])
        .fails(1, "muster node remove n1");

    site.muster(&["node", "remove", "n1", "--address", "127.0.0.3"])
        .ok();
    site.muster(&["node", "remove", "n1"])
        .fails(1, "pick one with --address");
    site.muster(&["node", "remove", "n1", "--address", "127.0.0.1"])
        .ok();
    first.says("was removed or replaced");
    assert_eq!(site.node("n1", "configured", "")["address"], "127.0.0.2");
}

#[test]
fn a_removed_machine_stays_out_whichever_end_forgets() {
    let mut site = Site::serving(&bare_spec("{}"));
    let agent = site.agent("n1", "nodes", 1);
    site.wait();
    site.muster(&["node", "remove", "n1"]).ok();
    agent.says("was removed or replaced");
    drop(agent);
    site.serve(&[]);
    // The coordinator remembers, should the machine not.
    let identity = "n1/var/lib/muster-agent/identity.json";
    let mut forgetful: serde_json::Value = serde_json::from_str(&site.read(identity)).unwrap();
    forgetful["removed"].take().as_str().unwrap();
    site.write(identity, &forgetful.to_string());
    site.agent("n1", "nodes", 1).says("was removed or replaced");

    // And the machine remembers, should the coordinator not.
    site.lose_store(&[]);
    site.agent("n1", "nodes", 1).says("was removed or replaced");
    site.muster(&["node", "retry", "n1"])
        .fails(1, "there is no node n1");
}

#[test]
fn a_copy_of_a_running_machines_disk_does_not_take_its_place() {
    let site = Site::serving(&bare_spec("{}"));
    site.write("n1/proc/sys/kernel/random/boot_id", "one");
    let _agent = site.agent("n1", "nodes", 1);
    site.wait();
    site.write(
        "copy/var/lib/muster-agent/identity.json",
        &site.read("n1/var/lib/muster-agent/identity.json"),
    );
    site.write("copy/proc/sys/kernel/random/boot_id", "two");
    site.agent_in("copy", "n1", "", 2)
        .says("another running machine holds this node's key");
    assert_eq!(site.node("n1", "configured", "")["address"], "127.0.0.1");
}

#[test]
fn a_coordinator_with_only_its_identity_waits_for_apply_and_then_needs_no_operator() {
    let mut site = Site::offline(&bare_spec("{approval: manual}"));
    let user_data: serde_json::Value =
        serde_saphyr::from_str(&site.muster(&["user-data", "--serve"]).ok()).unwrap();
    site.write(
        "coordinator.pem",
        user_data["write_files"][0]["content"].as_str().unwrap(),
    );
    let serve = ["--identity", "coordinator.pem", "--secrets", "nowhere"];
    site.serve(&serve);
    let agent = site.agent("n1", "nodes", 1);
    agent.says("no spec yet");
    site.shows(&["explain", "n1"], &["n1: pending", "muster apply"]);
    site.muster(&["apply"]).ok();
    site.node("n1", "pending", "approval");
    site.muster(&["node", "approve", "n1"]).ok();
    site.wait();

    site.serve(&serve);
    site.wait();
    assert!(site.muster(&["apply"]).ok().contains("was applied already"));

    // A backup shows a new store that the node had been approved, and its certificate alone does not.
    site.muster(&["backup", "last.backup"]).ok();
    site.delete_store();
    site.serve(&serve);
    site.muster(&["restore", "last.backup", "--apply"]).ok();
    site.wait();
    site.lose_store(&serve);
    site.node("n1", "pending", "approval");
}

#[test]
fn a_store_is_refused_with_another_clusters_secrets() {
    let (mut site, mut stranger) = (
        Site::serving(&bare_spec("{}")),
        Site::offline(&bare_spec("{}")),
    );
    site.stop();
    stranger.database.clone_from(&site.database);
    let state = site.path("state");
    stranger
        .muster(&[
            "serve",
            "--listen",
            "127.0.0.1:0",
            "--state",
            state.to_str().unwrap(),
        ])
        .fails(1, "belongs to a cluster with other secrets");
}

#[test]
fn the_spec_moves_agents_to_another_address_and_a_wrong_one_strands_nobody() {
    let mut site = Site::serving(&bare_spec("{host: {files: {/note: {content: first}}}}"));
    let agent = site.agent("n1", "nodes", 1);
    let (old, new) = (
        site.address.clone(),
        site.address.replace("127.0.0.1", "127.0.0.78"),
    );
    site.muster(&["apply", "--set", &format!("coordinators={new}")])
        .ok();
    site.wait();
    site.serve(&[]);
    site.wait();

    // Its config goes on naming the old address.
    drop(agent);
    site.address.clone_from(&new);
    site.serve(&[]);
    site.address = old;
    let _agent = site.agent("n1", "nodes", 1);
    site.address = new;
    site.wait();
    assert!(
        site.read("n1/var/lib/muster-agent/coordinators.json")
            .contains("\"untried\": []")
    );
}

//! What the events and the agent itself say of an agent's connection.

use muster_tests::loopback::{LIMIT, Site};
use muster_tests::programs::Ran;
use muster_tests::until;
use serde_json::Value;

use crate::bare_spec;

#[test]
fn events_tell_a_reconnect_from_a_reboot() {
    let site = Site::serving(&bare_spec("{}"));
    for boot_id in ["first", "first", "second"] {
        site.write("n1/proc/sys/kernel/random/boot_id", boot_id);
        let agent = site.agent("n1", "nodes", 1);
        site.node("n1", "configured", "");
        drop(agent);
        site.node("n1", "waiting", "not connected");
    }
    until(LIMIT, || {
        let events = site.muster(&["events", "--node", "n1"]).ok();
        let kinds = events.lines().filter_map(|line| line.split(' ').nth(1));
        let expected = "enrol done disconnect reconnect disconnect reboot disconnect";
        kinds.eq(expected.split(' ')).then_some(()).ok_or(events)
    });
}

#[test]
fn the_agents_status_has_a_json_form() {
    let mut site = Site::serving(&bare_spec("{}"));
    let _agent = site.agent("n1", "nodes", 1);
    let status_in = |site: &Site, state: &str| {
        until(LIMIT, || {
            let mut agent = site.command("muster-agent");
            let json = Ran::of(agent.args(["status", "--root=n1", "-o", "json"])).result()?;
            let status: Value = serde_json::from_str(&json).unwrap();
            (status["state"] == state).then_some(status).ok_or(json)
        })
    };
    let applied = status_in(&site, "applied");
    assert_eq!(applied["node"], "n1");
    assert_eq!(applied["message"], "connected as n1; the plan is applied");

    site.write("n1/etc/in-the-way", "a file, where a folder is needed");
    let file = "host.files={/etc/in-the-way/file: {content: a}}";
    site.muster(&["apply", "--set", file]).ok();
    let failed = status_in(&site, "failed");
    assert!(failed["step"].as_str().unwrap().contains("/etc/in-the-way"));

    site.stop();
    assert!(status_in(&site, "disconnected")["node"].is_null());
}

//! `muster ui` in Chromium, over a real cluster.

use std::process::Command;

use muster_tests::browser::Browser;
use muster_tests::lab::{COORDINATOR, LIMIT, Lab};
use muster_tests::programs::{self, Background};
use muster_tests::relay::Relay;
use muster_tests::until;

use crate::HEADS;

/// The browser and `muster ui` run outside the lab's network, so they need a way in.
fn relay_to_coordinator(lab: &Lab) -> Relay {
    let operator = lab.command("operator");
    Relay::through(move || {
        let mut command = Command::new(operator.get_program());
        command.args(operator.get_args());
        command.args(["busybox", "nc", COORDINATOR, "7443"]);
        command
    })
}

/// For a ready kubeadm cluster of six machines. It changes nothing.
pub fn the_page_shows_the_cluster_and_all_of_a_server(lab: &Lab) {
    let relay = relay_to_coordinator(lab);
    let mut ui = programs::command(programs::path("muster"), &lab.file(""));
    ui.args(["ui", "--coordinator", &relay.address.to_string()])
        .env("XDG_STATE_HOME", lab.file("ui-state"))
        .stdout(std::fs::File::create(lab.file("ui-url")).unwrap());
    let ui = Background::start(&mut ui, lab.file("ui.log"));
    let url = until(LIMIT, || {
        let url = std::fs::read_to_string(lab.file("ui-url")).unwrap();
        url.ends_with('\n').then_some(url).ok_or_else(|| ui.log())
    });

    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let browser = Browser::open(url.trim(), false).await;
        browser
            .shows("#verdict", &["is ready: 6 of 6 nodes done"])
            .await;
        browser
            .shows("#balancers", &[HEADS[2].address, "API answers"])
            .await;
        let server = HEADS[1];
        browser
            .click(&format!("#fleet a[href='#{}']", server.name))
            .await;
        browser
            .shows("#node-state", &["ready", server.address, "v1."])
            .await;
        browser.shows("#node-timeline", &["joining"]).await;
        browser
            .shows("#node-events", &["enrolled in pool heads", "is ready"])
            .await;
        browser
            .shows("#node-certificates", &["apiserver", "leaf"])
            .await;
        browser
            .shows("#node-facts", &["systemd", server.address])
            .await;
        browser
            .shows("#node-output", &["command:kubeadm-join"])
            .await;
        browser.until("!document.querySelector('.stale')").await;
        browser.photograph("cluster").await;
    });
}

//! What the page says of nodes, their history and a rollout.

use fantoccini::actions::{InputSource, KeyAction, KeyActions};
use fantoccini::key::Key;
use muster_tests::browser::Browser;
use muster_tests::hardware::active_ports;
use muster_tests::loopback::Site;
use serde_json::json;

use super::{open_node, ui};
use crate::{SPEC, troubled_cluster};

/// Returns the clipboard's text, by way of the page's one text box.
async fn paste(browser: &Browser) -> serde_json::Value {
    browser.click("#find").await;
    let (control, v) = (char::from(Key::Control), 'v');
    let keys = KeyActions::new("keyboard".into())
        .then(KeyAction::Down { value: control })
        .then(KeyAction::Down { value: v })
        .then(KeyAction::Up { value: v })
        .then(KeyAction::Up { value: control });
    browser.page.perform_actions(keys).await.unwrap();
    let take = "((box) => { const text = box.value; box.value = ''; box.dispatchEvent(new Event('input')); return text })";
    browser
        .value(&format!("{take}(document.getElementById('find'))"))
        .await
}

#[tokio::test]
async fn a_machine_that_lacks_a_card_is_followed_from_its_approval_to_its_removal() {
    let site = Site::serving(&SPEC.replace("count: 3", "count: 3, approval: manual"));
    active_ports(&site, "gpu-2", 8);
    active_ports(&site, "gpu-10", 8);
    active_ports(&site, "gpu-7", 7);
    let machines = [
        ("lb", "lb", 10),
        ("head-0", "heads", 20),
        ("gpu-2", "gpu", 32),
        ("gpu-10", "gpu", 40),
        ("gpu-7", "gpu", 37),
    ];
    let _agents = machines.map(|(name, pool, host)| site.agent(name, pool, host));
    for name in ["gpu-2", "gpu-10"] {
        site.node(name, "pending", "approval");
        site.muster(&["node", "approve", name]).ok();
    }
    let (_ui, url) = ui(&site, &[]);
    let browser = Browser::open(&url, false).await;
    browser
        .shows(
            "#events",
            &["gpu-2 enrolled in pool gpu", "gpu-2 is configured"],
        )
        .await;
    open_node(&browser, "gpu-2").await;
    browser
        .shows("#node-timeline", &["It was first done after"])
        .await;

    browser
        .shows("#problems", &["run muster node approve gpu-7"])
        .await;
    browser.click("#problems button.command").await;
    browser.shows("#note", &["Copied"]).await;
    let command = paste(&browser).await;
    assert_eq!(command, "muster node approve gpu-7");
    site.muster(&Vec::from_iter(
        command.as_str().unwrap().split(' ').skip(1),
    ))
    .ok();

    browser
        .shows("#fabric", &["gpu-10", "missing", "7/8"])
        .await;
    let order = "[...document.querySelectorAll('#fabric a')].map((it) => it.text)";
    assert_eq!(
        browser.value(order).await,
        json!(["gpu-7", "gpu-2", "gpu-10"])
    );
    open_node(&browser, "gpu-7").await;
    browser
        .shows("#node-why", &["7 of 8 ports", "check its driver"])
        .await;
    browser
        .shows("#node-ports", &["missing", "7/8 usable, at 400 Gb/s"])
        .await;
    browser
        .shows("#node-timeline", &["waiting for its hardware"])
        .await;
    browser
        .shows(
            "#node-events",
            &["owner: gpu-7 is admitted", "gpu-7 enrolled"],
        )
        .await;
    browser
        .shows("#node-facts", &[std::env::consts::ARCH, "--root"])
        .await;
    browser.photograph("panel").await;

    site.muster(&["node", "remove", "gpu-7"]).ok();
    browser
        .shows("#node-state", &["gpu-7 is no longer a node"])
        .await;
    browser
        .shows("#node-timeline", &["waiting for its hardware", ", removed"])
        .await;
    let spent = "fetch('api/overview').then((it) => it.json()).then(({overview}) => \
        [overview.now_ms, overview.spent.find((it) => it.label === 'machine').longest_ms])";
    let first = browser.value(spent).await;
    browser
        .until(&format!("{spent}.then(([now]) => now > {})", first[0]))
        .await;
    assert_eq!(browser.value(spent).await[1], first[1]);
}

#[tokio::test]
async fn the_page_explains_what_is_absent_and_shows_a_rollouts_progress() {
    let (site, _agents) = troubled_cluster(&[]);
    let (_ui, url) = ui(&site, &[]);
    let browser = Browser::open(&url, false).await;
    browser.shows("#legend", &["1 never called"]).await;
    browser
        .shows("#balancers", &["not started", "kubernetes.start: false"])
        .await;
    browser
        .until(
            r"/^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d/.test(document.getElementById('events').innerText)",
        )
        .await;
    assert_eq!(
        browser.value("document.body.innerText.includes('`')").await,
        false
    );
    assert_eq!(
        browser
            .value("document.getElementById('rollout').parentElement.hidden")
            .await,
        true
    );

    // No rollout runs on loopback, and how long its nodes take is chance, so both are put into the answers.
    let rollout = json!({"pools": [{"pool": "gpu", "total": 40, "active": ["gpu-0"], "queued": 20, "held": 3, "failed": ["gpu-1"], "paused": true}]});
    let timeline = |index: u64| {
        let done_ms = if index < 2 { 60_000 } else { 1100 };
        json!({"node": format!("n-{index}"), "done_ms": done_ms, "spans": [{"at_ms": 1000, "phase": "waiting", "label": "api"}]})
    };
    let timelines = json!(Vec::from_iter((0..32).map(timeline)));
    let edit_answers = format!(
        "void (window.fetch = ((real) => async (path) => {{
            const answer = await (await real(path.replace(/status.*/, 'status/0'))).json();
            if (answer.status) answer.status.rollout = {rollout};
            if (path === 'api/overview') answer.overview.timelines = {timelines};
            return Response.json(answer);
        }})(fetch))"
    );
    browser.value(&edit_answers).await;
    let progress = [
        "15/40",
        "paused",
        "1 in progress",
        "20 queued",
        "3 held for consent",
        "Stopped at:",
        "muster plan",
    ];
    browser.shows("#rollout", &progress).await;
    browser.click("#rollout button.command").await;
    browser.shows("#note", &["Copied"]).await;
    assert_eq!(paste(&browser).await, "muster plan");

    let rows = "document.querySelectorAll('#timeline a').length";
    browser.shows("#timeline", &["Show all 32"]).await;
    assert_eq!(browser.value(rows).await, 2);
    browser.photograph("rollout").await;
    browser.click("#all-timelines").await;
    assert_eq!(browser.value(rows).await, 32);
    browser.click("#rollout a[href='#gpu-1']").await;
    browser.shows("#node-ports", &["7/8"]).await;
}

/// No perftest runs under `--root`, so the figures are put into the coordinator's answer.
#[tokio::test]
async fn the_heat_map_has_a_cell_for_each_rail_and_names_a_bad_port_in_words() {
    let site = Site::serving(&SPEC.replace(
        "count: 3, infiniband: {ports: 8}",
        "infiniband: {ports: 2, test: {}}",
    ));
    active_ports(&site, "gpu-0", 2);
    let _agent = site.agent("gpu-0", "gpu", 30);
    let (_ui, url) = ui(&site, &[]);
    let browser = Browser::open(&url, false).await;
    browser
        .shows("#heat-map", &["Pool gpu", "Rail 1", "gpu-0", "untested"])
        .await;

    let with_figures = "window.fetch = ((real) => async (path, options) => {
        const answer = await real(path, options);
        if (!String(path).includes('overview')) return answer;
        const body = await answer.json();
        const [good, bad] = body.overview.fabric_results[0].ports;
        Object.assign(good, {verdict: 'passed', sent_gbps: 391.2, received_gbps: 388.4, rail_median_gbps: 390});
        Object.assign(bad, {verdict: 'slow', sent_gbps: 95, received_gbps: 380, rail_median_gbps: 390});
        return Response.json(body);
    })(window.fetch)";
    browser.value(&format!("Boolean({with_figures})")).await;
    browser.shows("#heat-map td.shade-0", &["388"]).await;
    browser.shows("#heat-map td.failed", &["95 slow"]).await;
}

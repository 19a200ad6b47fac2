//! The page never looks current when it is not.

use muster_tests::browser::Browser;
use muster_tests::hardware::active_ports;
use muster_tests::relay::Relay;

use super::{open_node, ui};
use crate::troubled_cluster;

const LOOKS_CURRENT: &str = "!document.querySelector('.stale, .trouble:not([hidden])')";

async fn expect_out_of_date(browser: &Browser, reason: &str) {
    browser
        .shows("#trouble", &["out of date", "the state at 20", reason])
        .await;
    let look = "[document.title, getComputedStyle(document.getElementById('content')).filter]";
    assert_eq!(
        browser.value(look).await,
        serde_json::json!(["Out of date: training", "grayscale(1)"])
    );
}

#[tokio::test]
async fn a_coordinator_that_goes_silent_or_stops_is_named_and_no_panel_shows_another_node() {
    let (mut site, _agents) = troubled_cluster(&[]);
    let relay = Relay::to(&site.address);
    let (_ui, url) = ui(&site, &["--coordinator", &relay.address.to_string()]);
    let browser = Browser::open(&url, false).await;
    open_node(&browser, "gpu-0").await;
    browser.until(LOOKS_CURRENT).await;

    // While nothing changes, heartbeats confirm the status, which is not sent again.
    let is_confirmed_later = "fetch('api/status/0').then((it) => it.json())\
        .then((it) => it.confirmation.now_ms > it.status.now_ms)";
    browser.until(is_confirmed_later).await;

    relay.set_silent(true);
    browser.click("#fleet a[href='#lb']").await;
    let panel = browser
        .value("document.getElementById('node').innerText")
        .await;
    let panel = panel.as_str().unwrap();
    assert!(
        panel.starts_with("lb") && panel.contains("Loading") && !panel.contains("gpu"),
        "{panel}"
    );
    active_ports(&site, "gpu-1", 8);
    expect_out_of_date(&browser, "coordinator").await;
    browser.shows("#verdict", &["3 of 5"]).await;
    browser.shows("#node-trouble", &["has no data yet"]).await;

    relay.set_silent(false);
    browser.shows("#verdict", &["4 of 5"]).await;
    browser.shows("#node-state", &["pool lb"]).await;
    browser.until(LOOKS_CURRENT).await;

    site.stop();
    expect_out_of_date(&browser, "coordinator").await;
    browser.shows("#node-trouble", &["out of date"]).await;
    browser.shows("#node-state", &["pool lb"]).await;
    browser.photograph("stale").await;
}

#[tokio::test]
async fn a_tunnel_that_goes_silent_is_noticed_and_the_page_recovers_with_it() {
    let (site, _agents) = troubled_cluster(&[]);
    let (_ui, url) = ui(&site, &[]);
    let address = url.split('/').nth(2).unwrap();
    let tunnel = Relay::to(address);
    let browser = Browser::open(&url.replace(address, &tunnel.address.to_string()), false).await;
    browser.shows("#verdict", &["3 of 5"]).await;

    tunnel.set_silent(true);
    active_ports(&site, "gpu-1", 8);
    expect_out_of_date(&browser, "connection to it may be cut").await;

    tunnel.set_silent(false);
    browser.shows("#verdict", &["4 of 5"]).await;
    browser.until(LOOKS_CURRENT).await;

    // The status is not the only part that can fail.
    let failing_overview = "void (window.fetch = ((real) => (path, options) => path === 'api/overview'\
        ? Promise.resolve(new Response('the history cannot be used', {status: 502})) : real(path, options))(fetch))";
    browser.value(failing_overview).await;
    browser
        .shows(
            "#overview-trouble",
            &["out of date", "history cannot be used"],
        )
        .await;
    browser.shows("#overview.stale", &["8/8"]).await;
}

#[tokio::test]
async fn more_tabs_than_a_browser_has_connections_all_stay_current() {
    let (site, _agents) = troubled_cluster(&[]);
    let (_ui, url) = ui(&site, &[]);
    let browser = Browser::open(&url, false).await;
    let first = browser.page.window().await.unwrap();
    for _ in 0..6 {
        browser.shows("#verdict", &["3 of 5"]).await;
        let tab = browser.page.new_window(true).await.unwrap().handle;
        browser.page.switch_to_window(tab).await.unwrap();
        browser.page.goto(&url).await.unwrap();
    }
    open_node(&browser, "gpu-1").await;
    active_ports(&site, "gpu-1", 8);
    browser.shows("#node-ports", &["8/8"]).await;

    browser.page.switch_to_window(first).await.unwrap();
    browser.shows("#verdict", &["4 of 5"]).await;
    open_node(&browser, "head-0").await;
    browser.until(LOOKS_CURRENT).await;
}

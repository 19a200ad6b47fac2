//! The page by keyboard and on a phone.

use fantoccini::key::Key;
use muster_tests::browser::Browser;
use serde_json::json;

use super::{open_node, ui};
use crate::troubled_cluster;

const PANEL_IS_CLOSED: &str = "document.getElementById('node').hidden";

async fn press(browser: &Browser, key: Key) {
    browser.press(&char::from(key).to_string()).await;
}

/// Presses Tab until the focus is on such an element.
async fn tab_to(browser: &Browser, selector: &str) {
    let is_there = format!("document.activeElement.matches(\"{selector}\")");
    for _ in 0..100 {
        press(browser, Key::Tab).await;
        if browser.value(&is_there).await == true {
            return;
        }
    }
    panic!("the Tab key does not reach {selector}");
}

#[tokio::test]
async fn the_keyboard_reaches_every_part_and_keeps_its_place_while_the_page_changes() {
    let (site, _agents) = troubled_cluster(&[]);
    let (_ui, url) = ui(&site, &[]);
    let browser = Browser::open(&url, false).await;
    browser.shows("#timeline", &["gpu-1"]).await;
    for part in [
        "#problems a",
        "#find",
        "#fleet a",
        "#fabric a",
        "#balancers a",
        "#events a",
    ] {
        tab_to(&browser, part).await;
    }
    tab_to(&browser, "#timeline a[href='#gpu-1']").await;

    // This node's time runs on, so its row changes with each update.
    let row = "document.querySelector('#timeline [data-key=gpu-1]').innerHTML";
    browser
        .value(&format!(
            "void (window.before = [document.activeElement, {row}])"
        ))
        .await;
    browser.until(&format!("{row} !== before[1]")).await;
    let has_kept_focus = "document.activeElement === before[0]";
    assert_eq!(browser.value(has_kept_focus).await, true);

    press(&browser, Key::Enter).await;
    browser.shows("#node-ports", &["7/8"]).await;
    assert_eq!(
        browser.value("document.activeElement.id").await,
        "node-name"
    );
    tab_to(&browser, "#node pre").await;
    press(&browser, Key::Escape).await;
    browser.until(PANEL_IS_CLOSED).await;
    assert_eq!(browser.value(has_kept_focus).await, true);
}

#[tokio::test]
async fn find_prefers_names_to_addresses_narrows_the_lists_and_says_when_nothing_matches() {
    let (site, _agents) = troubled_cluster(&[]);
    let (_ui, url) = ui(&site, &[]);
    // Nobody should have to type the last slash.
    let browser = Browser::open(url.trim_end_matches('/'), false).await;
    browser.shows("#fabric", &["gpu-0", "gpu-1"]).await;

    // Every node's address has this digit.
    browser.press("/1").await;
    press(&browser, Key::Enter).await;
    browser.shows("#node-name", &["gpu-1"]).await;
    let listed =
        "[...document.querySelectorAll('#found a, #fabric a, #timeline a')].map((it) => it.text)";
    assert_eq!(
        browser.value(listed).await,
        json!(["gpu-1", "gpu-1", "gpu-1"])
    );

    browser.press("/27.0.0.20").await;
    browser.shows("#found", &["head-0"]).await;
    browser.press("x").await;
    browser
        .shows("#found", &["No node has \"127.0.0.20x\""])
        .await;
}

#[tokio::test]
async fn on_a_phone_a_panel_fills_the_screen_and_the_page_keeps_its_place() {
    let (site, _agents) = troubled_cluster(&[]);
    let (_ui, url) = ui(&site, &[]);
    let browser = Browser::on_a_phone(&url).await;
    browser.shows("#timeline", &["gpu-1"]).await;
    browser.photograph("phone").await;
    let least = |selector: &str, side: &str| {
        format!(
            "Math.min(...[...document.querySelectorAll('{selector}')].map((it) => it.offset{side}))"
        )
    };
    assert!(
        browser
            .value(&least(".track", "Width"))
            .await
            .as_u64()
            .unwrap()
            > 300
    );
    assert!(
        browser
            .value(&least("main a, main button, input", "Height"))
            .await
            .as_u64()
            .unwrap()
            >= 36
    );
    assert_eq!(
        browser.value("document.documentElement.scrollWidth").await,
        390
    );

    let link = "#timeline a[href='#gpu-1']";
    browser
        .value(&format!(
            "document.querySelector(\"{link}\").scrollIntoView({{block: 'center'}})"
        ))
        .await;
    let place = browser.value("scrollY").await.as_f64().unwrap();
    assert!(place > 500.0, "{place}");
    // A new problem or event may move the page by some lines.
    let is_in_place = format!("Math.abs(scrollY - {place}) < 200");
    browser.click(link).await;
    browser.shows("#node-ports", &["7/8"]).await;
    browser.photograph("phone-panel").await;
    let frame = "(({x, y, width, height}) => [x, y, width, height])(document.getElementById('node').getBoundingClientRect())";
    assert_eq!(browser.value(frame).await, json!([0, 0, 390, 844]));

    browser.click("#node-close").await;
    browser.until(PANEL_IS_CLOSED).await;
    assert_eq!(browser.value(&is_in_place).await, true);
    browser.photograph("phone-end").await;
    browser.page.refresh().await.unwrap();
    browser.until(&is_in_place).await;

    browser.value("scrollTo(0, 0)").await;
    open_node(&browser, "lb").await;
    browser.page.back().await.unwrap();
    browser.until(PANEL_IS_CLOSED).await;
}

//! `muster ui`, in a browser.

mod content;
mod freshness;
mod input;

use fantoccini::Locator;
use fantoccini::actions::{InputSource, MOUSE_BUTTON_LEFT, MouseActions, PointerAction};
use fantoccini::key::Key;
use muster::secrets::Secrets;
use muster_proto::v1::EnrolRequest;
use muster_proto::v1::agent_client::AgentClient;
use muster_proto::{Secret, dial, tls};
use muster_tests::browser::Browser;
use muster_tests::hardware::active_ports;
use muster_tests::loopback::Site;
use muster_tests::programs::{Background, Ran};

use crate::{MARKUP, troubled_cluster};

const FLEET: u32 = 10_000;

fn ui(site: &Site, options: &[&str]) -> (Background, String) {
    let ui = site.follow("url", &[options, &["ui"]].concat());
    site.holds("url", "/\n");
    (ui, site.read("url").trim().to_owned())
}

/// Clicks the node's tile, and waits for its panel.
async fn open_node(browser: &Browser, name: &str) {
    let tile = format!("#fleet a[href='#{name}']");
    browser.shows("#fleet", &[name]).await;
    browser.click(&tile).await;
    browser.shows("#node-name", &[name]).await;
    browser.shows("#node-state", &["pool "]).await;
}

#[tokio::test]
async fn the_page_shows_each_part_follows_changes_and_takes_a_nodes_markup_for_text() {
    let (site, _agents) = troubled_cluster(&[]);
    site.muster(&["operator", "add", "vera", "--role", "viewer"])
        .ok();
    let (_ui, url) = ui(&site, &["--secrets", "vera.operator"]);
    let browser = Browser::open(&url, false).await;
    browser
        .shows("#verdict", &["training is waiting: 3 of 5 nodes done"])
        .await;
    browser
        .shows("#problems", &["never called", "mlx5_4/1 is DOWN", MARKUP])
        .await;
    browser
        .shows("#fabric", &["gpu-1", "✕ 4", "7/8", "8/8"])
        .await;
    browser.shows("#balancers", &["head-0", "127.0.0.20"]).await;
    browser
        .shows("#timeline", &["gpu-1", "waiting for its hardware"])
        .await;
    browser
        .shows("#events", &["owner added vera as viewer"])
        .await;
    browser
        .page
        .find(Locator::Css("#find"))
        .await
        .unwrap()
        .send_keys("gpu-1\n")
        .await
        .unwrap();
    browser
        .shows(
            "#node",
            &["7 of 8 ports", "Log of rke2-agent on gpu-1", "</pre><img"],
        )
        .await;
    browser.photograph("light").await;
    assert_eq!(
        browser
            .value("document.querySelectorAll('img, #injected').length")
            .await,
        0
    );
    let elsewhere = format!(
        "performance.getEntriesByType('resource').filter((it) => !it.name.startsWith('{url}')).length"
    );
    assert_eq!(browser.value(&elsewhere).await, 0);

    active_ports(&site, "gpu-1", 8);
    browser.shows("#verdict", &["4 of 5"]).await;
    browser
        .shows("#node", &["file:/etc/nccl.conf", "written"])
        .await;
    site.muster(&["operator", "revoke", "vera"]).ok();
    browser
        .shows("#trouble", &["out of date", "was revoked"])
        .await;
}

#[tokio::test]
async fn the_page_is_light_or_dark_as_the_browser_is_and_answers_only_under_its_own_path() {
    let (site, _agents) = troubled_cluster(&[]);
    let (_ui, url) = ui(&site, &[]);
    for (dark, background) in [(false, "rgb(245, 246, 248)"), (true, "rgb(16, 19, 23)")] {
        let browser = Browser::open(&url, dark).await;
        browser.shows("#timeline", &["gpu-1"]).await;
        assert_eq!(
            browser
                .value("getComputedStyle(document.body).backgroundColor")
                .await,
            background
        );
        browser.photograph("dark").await;
    }
    let code = |words: &[&str]| {
        Ran::of(
            site.command_at("curl")
                .args([
                    "-s",
                    "--noproxy",
                    "*",
                    "-o",
                    "/dev/null",
                    "-w",
                    "%{http_code}",
                ])
                .args(words),
        )
        .ok()
    };
    let (origin, overview) = (
        url.rsplitn(3, '/').last().unwrap(),
        format!("{url}api/overview"),
    );
    assert_eq!(
        [
            code(&[&overview]),
            code(&["-X", "POST", &overview]),
            code(&[&format!("{origin}/api/overview")])
        ],
        ["200", "405", "404"]
    );
}

/// They never connect again, so each has a reason.
async fn enrol_a_fleet(site: &Site) {
    let ca = Secrets::read(&site.path("muster.secrets"))
        .unwrap()
        .authority()
        .unwrap()
        .fingerprint();
    let (token, mut callers) = (
        Secret::new(site.token("gpu").trim()),
        tokio::task::JoinSet::new(),
    );
    for first in 0..100 {
        let connection = dial::dial(
            &[site.address.parse().unwrap()],
            &tls::client_config(ca, None).unwrap(),
        )
        .await
        .unwrap();
        let (mut client, token) = (AgentClient::new(connection.channel), token.clone());
        callers.spawn(async move {
            for index in (first..FLEET).step_by(100) {
                let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
                let certificate_request = rcgen::CertificateParams::default()
                    .serialize_request(&key)
                    .unwrap()
                    .der()
                    .to_vec();
                let request = EnrolRequest {
                    token: Some(token.clone()),
                    name: format!("n-{index}"),
                    certificate_request,
                    ..EnrolRequest::default()
                };
                client.enrol(request).await.unwrap();
            }
        });
    }
    callers.join_all().await;
}

#[tokio::test]
async fn ten_thousand_nodes_fit_one_screen_cost_no_elements_and_each_can_be_chosen() {
    let site = Site::serving(&format!(
        "version: 1\nname: fleet\nkubernetes: {{distro: none}}\npools: {{gpu: {{count: {FLEET}}}}}\n"
    ));
    enrol_a_fleet(&site).await;
    let status = site.muster(&["status"]).ok();
    assert!(
        status.lines().count() <= 60 && status.contains(" and 9996 more\n"),
        "{status}"
    );

    let (_ui, url) = ui(&site, &[]);
    let browser = Browser::open(&url, true).await;
    browser.shows("#legend", &["10000 waiting"]).await;
    assert!(
        browser
            .value("document.querySelectorAll('*').length")
            .await
            .as_u64()
            .unwrap()
            < 500
    );
    let redraw = "(() => { const began = performance.now(); document.getElementById('find').dispatchEvent(new Event('input')); return performance.now() - began })()";
    println!(
        "drawing {FLEET} nodes took {} ms",
        browser.value(redraw).await
    );

    let corner = browser
        .value("(({x, y}) => [x, y])(document.querySelector('canvas').getBoundingClientRect())")
        .await;
    let (x, y) = (
        corner[0].as_f64().unwrap() + 7.0 * 5.5,
        corner[1].as_f64().unwrap() + 3.0,
    );
    let click = MouseActions::new("mouse".into())
        .then(PointerAction::MoveTo {
            duration: None,
            x,
            y,
        })
        .then(PointerAction::Down {
            button: MOUSE_BUTTON_LEFT,
        })
        .then(PointerAction::Up {
            button: MOUSE_BUTTON_LEFT,
        });
    browser.page.perform_actions(click).await.unwrap();
    browser
        .shows("#node", &["n-5: its agent is not connected"])
        .await;
    browser.photograph("fleet").await;

    let keys = [Key::Escape, Key::Right, Key::Enter].map(char::from);
    browser.press(&String::from_iter(keys)).await;
    browser
        .shows("#node", &["n-6: its agent is not connected"])
        .await;
}

//! Headless Chromium, by way of ChromeDriver.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use fantoccini::actions::{InputSource, KeyAction, KeyActions};
use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use serde_json::{Value, json};

use crate::loopback::LIMIT;

pub struct Browser {
    pub page: Client,
    driver: Child,
    _profile: tempfile::TempDir,
}

impl Browser {
    /// No name resolves in it, so it reaches nothing but loopback.
    pub async fn open(url: &str, dark: bool) -> Self {
        Self::with_options(url, dark, json!({})).await
    }

    /// With a touch screen of 390 by 844 pixels.
    pub async fn on_a_phone(url: &str) -> Self {
        let screen = json!({"width": 390, "height": 844, "pixelRatio": 1});
        Self::with_options(
            url,
            false,
            json!({"mobileEmulation": {"deviceMetrics": screen}}),
        )
        .await
    }

    async fn with_options(url: &str, dark: bool, mut options: Value) -> Self {
        let profile = tempfile::tempdir().unwrap();
        let log = profile.path().join("driver.log");
        let mut driver = Command::new("chromedriver");
        driver
            .arg("--port=0")
            .env("TMPDIR", profile.path())
            .process_group(0)
            .stderr(Stdio::null());
        let driver = driver
            .stdout(std::fs::File::create(&log).unwrap())
            .spawn()
            .expect("install chromium and chromium-driver");
        let port = crate::until(LIMIT, || {
            let said = std::fs::read_to_string(&log).unwrap();
            said.split_once("successfully on port ")
                .and_then(|(_, rest)| Some(rest.split_once('.')?.0.to_owned()))
                .ok_or(said)
        });
        let args = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--window-size=1400,1100",
            &format!("--blink-settings=preferredColorScheme={}", u8::from(!dark)),
        ];
        options["args"] = json!(args);
        let capabilities = json!({"goog:chromeOptions": options});
        let mut builder = ClientBuilder::new(HttpConnector::new());
        let page = builder
            .capabilities(capabilities.as_object().unwrap().clone())
            .connect(&format!("http://127.0.0.1:{port}"))
            .await;
        let browser = Self {
            page: page.unwrap(),
            driver,
            _profile: profile,
        };
        browser.page.goto(url).await.unwrap();
        browser
    }

    pub async fn value(&self, expression: &str) -> Value {
        self.page
            .execute(&format!("return {expression}"), Vec::new())
            .await
            .unwrap()
    }

    /// Waits until the element shows all these words.
    pub async fn shows(&self, selector: &str, words: &[&str]) {
        let started = Instant::now();
        loop {
            let text = self
                .value(&format!(
                    "document.querySelector('{selector}:not([hidden])')?.innerText"
                ))
                .await;
            if words
                .iter()
                .all(|words| text.as_str().is_some_and(|text| text.contains(words)))
            {
                return;
            }
            assert!(
                started.elapsed() < LIMIT,
                "{selector} lacks {words:?}: {text}"
            );
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Waits until the expression is true.
    pub async fn until(&self, expression: &str) {
        let started = Instant::now();
        while self.value(expression).await != true {
            assert!(
                started.elapsed() < LIMIT,
                "{expression} is not true of:\n{}",
                self.value("document.body.innerText").await
            );
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    pub async fn click(&self, selector: &str) {
        let element = self.page.find(Locator::Css(selector)).await.unwrap();
        element.click().await.unwrap();
    }

    /// Presses each of these keys, wherever the focus is.
    pub async fn press(&self, keys: &str) {
        let mut actions = KeyActions::new("keyboard".into());
        for value in keys.chars() {
            actions = actions
                .then(KeyAction::Down { value })
                .then(KeyAction::Up { value });
        }
        self.page.perform_actions(actions).await.unwrap();
    }

    /// Saves a picture, if `MUSTER_SCREENSHOTS` names a folder.
    pub async fn photograph(&self, name: &str) {
        if let Some(folder) = std::env::var_os("MUSTER_SCREENSHOTS") {
            std::fs::write(
                std::path::Path::new(&folder).join(format!("{name}.png")),
                self.page.screenshot().await.unwrap(),
            )
            .unwrap();
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = Command::new("sh")
            .args(["-c", &format!("kill -9 -{}", self.driver.id())])
            .status();
        let _ = self.driver.wait();
    }
}

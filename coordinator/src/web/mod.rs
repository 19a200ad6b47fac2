//! `muster ui`: a read-only page on the operator's own loopback, fed through the operator's credential.

mod api;
mod feed;

use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{Redirect, Response};
use axum::routing::get;
use tokio::net::TcpListener;

use crate::client::Client;
use crate::random::fill_random;
use feed::Feed;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! asset {
    ($file:literal, $kind:literal) => {
        get(async || {
            (
                [(header::CONTENT_TYPE, concat!($kind, "; charset=utf-8"))],
                include_str!(concat!("../../page/", $file)),
            )
        })
    };
}

pub struct Page {
    listener: TcpListener,
    /// Other users of this machine and other sites in the browser can reach a loopback port too, so
    /// everything is under a path that they cannot guess.
    path: String,
}

impl Page {
    /// Port 0 stands for any free one.
    pub async fn listen(port: u16) -> std::io::Result<Self> {
        let mut key = [0; 16];
        fill_random(&mut key);
        Ok(Self {
            listener: TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?,
            path: format!("/{}/", hex::encode(key)),
        })
    }

    pub fn url(&self) -> std::io::Result<String> {
        Ok(format!(
            "http://{}{}",
            self.listener.local_addr()?,
            self.path
        ))
    }

    pub async fn serve(self, client: Client) -> std::io::Result<()> {
        let feed = Arc::new(Feed::default());
        let router = router(&self.path).with_state(feed.clone());
        tokio::select! {
            ended = axum::serve(self.listener, router) => ended,
            never = feed.follow(&client) => match never {},
        }
    }
}

fn router(path: &str) -> Router<Arc<Feed>> {
    let routes = [
        ("", asset!("index.html", "text/html")),
        ("style.css", asset!("style.css", "text/css")),
        ("app.js", asset!("app.js", "text/javascript")),
        ("commands.js", asset!("commands.js", "text/javascript")),
        ("dom.js", asset!("dom.js", "text/javascript")),
        ("events.js", asset!("events.js", "text/javascript")),
        ("find.js", asset!("find.js", "text/javascript")),
        ("fleet.js", asset!("fleet.js", "text/javascript")),
        ("freshness.js", asset!("freshness.js", "text/javascript")),
        ("heatmap.js", asset!("heatmap.js", "text/javascript")),
        ("navigation.js", asset!("navigation.js", "text/javascript")),
        ("node.js", asset!("node.js", "text/javascript")),
        ("overview.js", asset!("overview.js", "text/javascript")),
        ("rollout.js", asset!("rollout.js", "text/javascript")),
        ("summary.js", asset!("summary.js", "text/javascript")),
        ("timeline.js", asset!("timeline.js", "text/javascript")),
        ("words.js", asset!("words.js", "text/javascript")),
        ("api/status/{seen}", get(api::status)),
        ("api/overview", get(api::overview)),
        ("api/nodes/{name}", get(api::node)),
    ];
    let mut router = Router::new();
    for (name, route) in routes {
        router = router.route(&format!("{path}{name}"), route);
    }
    let to_page = Redirect::temporary(path);
    let elsewhere = async || {
        (
            StatusCode::NOT_FOUND,
            "Open the whole address that `muster ui` printed.\n",
        )
    };
    router
        .route(
            path.trim_end_matches('/'),
            get(move || std::future::ready(to_page)),
        )
        .fallback(elsewhere)
        .layer(middleware::from_fn(add_security_headers))
}

async fn add_security_headers(request: Request, next: Next) -> Response {
    let mut response = next.run(request).await;
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
    }
    response
}

//! `muster ui`.

use anyhow::Context;
use muster_proto::v1::WatchRequest;
use serde_json::json;

use super::args::Global;
use crate::client::ClientError;
use crate::web::Page;

pub async fn ui(global: &Global, port: u16) -> anyhow::Result<()> {
    let client = global.viewer()?;
    // A coordinator that is away may come; a credential that it refuses will not get better.
    let tried = async {
        Ok::<_, ClientError>(
            client
                .connect_with_notice()
                .await?
                .watch(WatchRequest::default())
                .await?,
        )
    };
    if let Err(error) = tried.await
        && !error.is_transient()
    {
        return Err(error.into());
    }
    let page = Page::listen(port)
        .await
        .with_context(|| format!("cannot listen on port {port}; choose another with --port"))?;
    let url = page.url()?;
    global.answer(&json!({"url": url}), &url)?;
    tell!("Open that address in a browser. Ctrl-C ends it.");
    Ok(page.serve(client).await?)
}

//! `muster cluster restore` and `muster cluster recover`.

use std::path::Path;
use std::time::Duration;

use anyhow::bail;
use muster_proto::text::printable;
use muster_proto::v1::restore_cluster_request::Source;
use muster_proto::v1::{RestoreClusterRequest, RestoreClusterResponse};

use super::args::{ClusterRecoverArgs, ClusterRestoreArgs, Global};
use super::progress::Progress;
use super::{apply, confirm, snapshots};
use crate::client::{Client, ClientError, Holder};

/// One of the two commands, with what both have in common.
struct Restoration<'a> {
    global: &'a Global,
    client: Client,
    is_confirmed: bool,
    timeout: Duration,
    progress: Progress,
}

pub async fn restore(global: &Global, args: ClusterRestoreArgs) -> anyhow::Result<()> {
    let mut restoration = Restoration::new(global, args.yes, args.timeout)?;
    let path = Path::new(&args.snapshot);
    let is_file = args.snapshot.contains('/') || path.is_file();
    // A teammate has no key for it, and relies on the coordinator's own check.
    if is_file && let Holder::Owner(secrets) = &restoration.client.holder {
        snapshots::verify_file(path, secrets).await?;
    }

    let answer = restoration.ask(RestoreClusterRequest::default()).await?;
    let replaced = answer.replaceable_spec;
    if answer.needs_spec || (replaced > 0 && args.source.spec.exists()) {
        apply::for_restore(
            global,
            &restoration.client,
            &args.source,
            replaced,
            args.timeout,
        )
        .await?;
        tell!(
            "{} is applied for the restore. No new cluster is founded.",
            args.source.spec.display()
        );
    }
    let name = if is_file {
        snapshots::push_file(&restoration.client, path).await?
    } else {
        args.snapshot
    };
    restoration.run(Source::Snapshot(name)).await
}

pub async fn recover(global: &Global, args: ClusterRecoverArgs) -> anyhow::Result<()> {
    let restoration = Restoration::new(global, args.yes, args.timeout)?;
    restoration
        .run(Source::Survivor(args.from.to_string()))
        .await
}

impl<'a> Restoration<'a> {
    fn new(global: &'a Global, is_confirmed: bool, timeout: Duration) -> anyhow::Result<Self> {
        Ok(Self {
            global,
            client: global.client()?,
            is_confirmed,
            timeout,
            progress: Progress::new(),
        })
    }

    /// Says what would be lost, has the operator confirm that, and begins.
    async fn run(mut self, source: Source) -> anyhow::Result<()> {
        let mut request = RestoreClusterRequest {
            source: Some(source),
            confirmation: String::new(),
        };
        let preview = self.ask(request.clone()).await?;
        for sentence in &preview.consequences {
            tell!("{}", printable(sentence));
        }
        if !self.is_confirmed {
            confirm("this loses data", "Go ahead?")?;
        }

        // This call is not repeated: once it has taken effect, its confirmation is out of date.
        request.confirmation = preview.confirmation;
        let mut coordinator = self.client.connect_with_notice().await?;
        let begun = match coordinator
            .restore_cluster(request)
            .await
            .map_err(ClientError::from)
        {
            Ok(begun) => begun.into_inner(),
            Err(error) if error.is_transient() => {
                bail!("{error}; `muster status` shows whether it has begun")
            }
            Err(error) => return Err(error.into()),
        };
        let json =
            serde_json::json!({"message": begun.message, "consequences": preview.consequences});
        self.global.answer(&json, &printable(&begun.message))
    }

    /// For a request that changes nothing.
    async fn ask(
        &mut self,
        request: RestoreClusterRequest,
    ) -> anyhow::Result<RestoreClusterResponse> {
        let call = async || match self
            .client
            .connect()
            .await?
            .restore_cluster(request.clone())
            .await
        {
            Err(status) if status.code() == tonic::Code::Unimplemented => {
                Err(ClientError::Refused(
                    "this coordinator is too old to bring a cluster back; upgrade it".to_owned(),
                ))
            }
            answer => Ok(answer?.into_inner()),
        };
        let answer = apply::retry_until(self.timeout, &mut self.progress, call).await;
        self.progress.clear();
        answer
    }
}

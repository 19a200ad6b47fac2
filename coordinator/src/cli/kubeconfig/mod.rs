//! `muster kubeconfig`: the admin's credential, or a short-lived one for one person.

mod entries;
mod merging;

use std::time::Duration;

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use muster_core::model::Person;
use muster_core::render::settings;
use muster_proto::Secret;
use muster_proto::text::printable;
use muster_proto::v1::{IssueKubeconfigRequest, KubeconfigRequest};
use serde_json::{Value, json};

use super::Usage;
use super::args::Global;
use super::screen::timestamp;
use crate::client::ClientError;
use crate::pki::kubernetes;

#[derive(clap::Args)]
pub struct KubeconfigArgs {
    /// Make a short-lived credential for this user of Kubernetes, in place of the admin's
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// A group that the user is in; give it once for each
    #[arg(long = "group", value_name = "NAME", requires = "user")]
    groups: Vec<String>,
    /// How long the user's credential lasts, from 10m to 365d
    #[arg(long, default_value = "8h", requires = "user", value_parser = humantime::parse_duration)]
    ttl: Duration,
    /// Add it to your own kubeconfig, which KUBECONFIG names, or else ~/.kube/config
    #[arg(long)]
    merge: bool,
}

pub async fn kubeconfig(global: &Global, args: KubeconfigArgs) -> anyhow::Result<()> {
    let person = args
        .user
        .map(|user| Person::new(user, args.groups, args.ttl))
        .transpose()
        .map_err(|bad| Usage(bad.to_string()))?;
    // No credential is made for files that cannot take it.
    let files = args.merge.then(merging::Files::find).transpose()?;
    let kubeconfig = match &person {
        Some(person) => issue(global, person).await?,
        None => fetch_admin(global).await?,
    };
    let expires = expiry(&kubeconfig).map(timestamp);
    if let (Some(person), Some(expires)) = (&person, &expires) {
        tell!(
            "The credential of {} lasts until {expires}, and cannot be revoked.",
            person.user()
        );
    }
    let Some(files) = files else {
        return global.answer(&kubeconfig, &settings::yaml(&kubeconfig));
    };

    let merged = files.merge(&kubeconfig)?;
    let context = printable(&merged.context);
    let usage = if merged.is_current {
        "It is your current context."
    } else {
        "Choose it with `kubectl config use-context`, or with `--context`."
    };
    global.answer(
        &json!({"file": merged.file, "context": merged.context, "expires": expires}),
        &format!(
            "Wrote the context {context} to {}. {usage}",
            merged.file.display()
        ),
    )
}

async fn fetch_admin(global: &Global) -> anyhow::Result<Value> {
    let mut coordinator = global.client()?.connect_with_notice().await?;
    let answer = coordinator.kubeconfig(KubeconfigRequest {}).await;
    parse(answer.map_err(ClientError::from)?.into_inner().kubeconfig)
}

/// The key is made here, and is added to the coordinator's answer.
async fn issue(global: &Global, person: &Person) -> anyhow::Result<Value> {
    let (key, certificate_request) = kubernetes::new_request(person)?;
    let request = IssueKubeconfigRequest {
        certificate_request,
        ttl_seconds: person.ttl().as_secs(),
    };
    let mut coordinator = global.client()?.connect_with_notice().await?;
    let answer = coordinator.issue_kubeconfig(request).await;
    let answer = answer
        .map_err(|status| ClientError::of_new_call(status, "kubeconfig --user"))?
        .into_inner();
    let mut kubeconfig = parse(answer.kubeconfig)?;
    let user = kubeconfig
        .pointer_mut("/users/0/user")
        .and_then(Value::as_object_mut)
        .context("the coordinator's answer has no user")?;
    let key_data = BASE64_STANDARD.encode(key.serialize_pem());
    user.insert("client-key-data".to_owned(), key_data.into());
    Ok(kubeconfig)
}

fn parse(answer: Option<Secret>) -> anyhow::Result<Value> {
    serde_saphyr::from_str(answer.unwrap_or_default().expose())
        .ok()
        .context("the coordinator's answer is not YAML")
}

/// When the certificate ends, in milliseconds. The cluster may have granted less than was asked.
fn expiry(kubeconfig: &Value) -> Option<u64> {
    let data = kubeconfig["users"][0]["user"]["client-certificate-data"].as_str()?;
    let pem = pem::parse(BASE64_STANDARD.decode(data).ok()?).ok()?;
    let (_, certificate) = x509_parser::parse_x509_certificate(pem.contents()).ok()?;
    let seconds = u64::try_from(certificate.validity().not_after.timestamp()).ok()?;
    seconds.checked_mul(1000)
}

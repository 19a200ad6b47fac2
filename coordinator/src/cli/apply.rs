//! `muster plan` and `muster apply`, which is a plan, an operator's consent where that is needed, and the change.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::bail;
use muster_core::Checked;
use muster_core::model::Packs;
use muster_core::spec::Override;
use muster_proto::Secret;
use muster_proto::text::{printable, printable_line};
use muster_proto::v1::{ApplyRequest, ApplyResponse, ChangeGroup, Impact, NodeNames, PlanResponse};

use super::args::{ApplyArgs, Global, PlanArgs, SpecArgs};
use super::inputs::{self, Purpose};
use super::progress::Progress;
use super::{confirm, offline, push};
use crate::client::{Client, ClientError, Holder};

const NAMES_SHOWN: usize = 6;

/// The request leaves out the secrets file, which holds the CA's key.
fn request(checked: &Checked, client: &Client) -> anyhow::Result<ApplyRequest> {
    Ok(ApplyRequest {
        spec: serde_json::to_string(&checked.spec)?,
        inputs: Some(Secret::new(serde_json::to_string(&checked.inputs)?)),
        secrets_sha256: match &client.holder {
            Holder::Owner(secrets) => secrets.active_digest()?.to_string(),
            Holder::Teammate(_) => String::new(),
        },
        ..ApplyRequest::default()
    })
}

/// The request for a coordinator that has no spec. It has the secrets file, which that may lack too.
pub fn first_request(checked: &Checked, client: &Client) -> anyhow::Result<ApplyRequest> {
    let secrets = match &client.holder {
        Holder::Owner(secrets) => Some(secrets.to_text()?),
        Holder::Teammate(_) => None,
    };
    Ok(ApplyRequest {
        secrets,
        ..request(checked, client)?
    })
}

/// Repeats a call while its errors are transient, for up to `limit`. The call must be safe to repeat.
pub async fn retry_until<T>(
    limit: Duration,
    progress: &mut Progress,
    call: impl AsyncFn() -> Result<T, ClientError>,
) -> anyhow::Result<T> {
    let tries = async {
        loop {
            match call().await {
                Ok(answer) => return Ok(answer),
                Err(error) => progress.wait_if_transient(error).await?,
            }
        }
    };
    match tokio::time::timeout(limit, tries).await {
        Ok(answer) => answer,
        Err(_) => {
            bail!(
                "timed out after {}: {}",
                humantime::format_duration(limit),
                progress.last()
            )
        }
    }
}

pub async fn send(
    client: &Client,
    request: &ApplyRequest,
    limit: Duration,
    progress: &mut Progress,
) -> anyhow::Result<ApplyResponse> {
    retry_until(limit, progress, async || {
        Ok(client
            .connect()
            .await?
            .apply(request.clone())
            .await?
            .into_inner())
    })
    .await
}

/// The packs go first, so that an interruption leaves no node with a part of its new files.
async fn send_with_packs(
    client: &Client,
    request: &ApplyRequest,
    packs: Packs,
    limit: Duration,
    progress: &mut Progress,
) -> anyhow::Result<ApplyResponse> {
    let packs = push::PackFolder::write(packs)?;
    packs
        .push(client, push::BEFORE_APPLY, limit, progress)
        .await?;
    let applied = send(client, request, limit, progress).await?;
    // Another operator's command may have had them deleted in between.
    packs
        .push(client, push::AFTER_APPLY, limit, progress)
        .await?;
    Ok(applied)
}

/// A coordinator of the first release cannot read a spec that has packs, and says only this.
fn explain_refusal(error: anyhow::Error, checked: &Checked) -> anyhow::Error {
    let is_unread = error
        .to_string()
        .contains("sources and secrets are malformed");
    if is_unread && !checked.inputs.packs.is_empty() {
        anyhow::anyhow!(
            "the coordinator is too old for more than 2 MiB of sources; upgrade it first"
        )
    } else {
        error
    }
}

fn set_keys(source: &SpecArgs) -> Vec<String> {
    let keys = BTreeSet::from_iter(source.overrides.iter().map(Override::key));
    keys.into_iter().collect()
}

pub async fn plan(global: &Global, args: PlanArgs) -> anyhow::Result<()> {
    let checked = offline::read_spec(global, &args.source, Purpose::Applying)?;
    let client = global.client()?;
    let request = ApplyRequest {
        set_keys: set_keys(&args.source),
        ..request(&checked, &client)?
    };
    let printed = print_plan(global, &client, request).await;
    printed.map_err(|error| explain_refusal(error, &checked))
}

pub async fn print_plan(
    global: &Global,
    client: &Client,
    request: ApplyRequest,
) -> anyhow::Result<()> {
    let planned = client.connect_with_notice().await?.plan(request).await;
    let planned = planned.map_err(ClientError::from)?.into_inner();
    global.answer(&planned, &render(&planned))
}

/// What the operator has said on the command line.
pub struct Consent {
    pub yes: bool,
    /// The number that the applied spec must have.
    pub generation: Option<u64>,
}

pub struct PlannedRequest {
    pub agreed: ApplyRequest,
    /// The coordinator has no spec yet.
    is_first: bool,
}

/// Has the request planned, and asks the operator if it needs a consent that they have not given.
pub async fn with_consent(
    client: &Client,
    request: ApplyRequest,
    consent: Consent,
    limit: Duration,
) -> anyhow::Result<PlannedRequest> {
    let mut progress = Progress::new();
    let planned = retry_until(limit, &mut progress, async || {
        plan_if_disruptive(client, &request).await
    })
    .await?;
    progress.clear();
    let disruptive = planned.groups.iter().any(|group| group.disruptive);
    let needs_consent = disruptive || !planned.risks.is_empty();
    if needs_consent {
        tell!("{}", render(&planned));
        let what = if disruptive {
            "this disrupts running nodes"
        } else {
            "this needs your consent"
        };
        if !consent.yes {
            confirm(what, "Go ahead?")?;
        }
    } else {
        for warning in &planned.warnings {
            tell!("{}", printable(warning));
        }
    }
    let agreed = ApplyRequest {
        disrupt: consent.yes || needs_consent,
        // A node may connect while the operator reads. With --yes nobody reads.
        shown: (!consent.yes).then(|| shown_nodes(&planned)),
        generation: consent.generation.or(Some(planned.generation)),
        ..request
    };
    Ok(PlannedRequest {
        agreed,
        is_first: planned.generation == 0,
    })
}

pub async fn apply(global: &Global, args: ApplyArgs) -> anyhow::Result<()> {
    let (checked, packs) = offline::read_spec_and_packs(global, &args.source, Purpose::Applying)?;
    let client = global.client()?;
    let request = ApplyRequest {
        found: args.found,
        set_keys: set_keys(&args.source),
        ..request(&checked, &client)?
    };
    let consent = Consent {
        yes: args.yes,
        generation: args.generation,
    };
    let planned = with_consent(&client, request, consent, args.timeout).await;
    let planned = planned.map_err(|error| explain_refusal(error, &checked))?;
    let mut request = planned.agreed;
    if planned.is_first {
        request.secrets = first_request(&checked, &client)?.secrets;
    }
    let mut progress = Progress::new();
    let applied = send_with_packs(&client, &request, packs, args.timeout, &mut progress).await?;
    // The release files go after the spec, so that the nodes prepare themselves meanwhile.
    push_release_files(&client, &args.source, &checked, args.timeout, &mut progress).await?;
    global.answer(&applied, &outcome(&applied, checked.spec.name.as_str()))
}

pub fn outcome(applied: &ApplyResponse, cluster: &str) -> String {
    let keys = printable(&applied.changed_keys.join(", "));
    let keys = if keys.is_empty() {
        keys
    } else {
        format!(" It changes {keys}.")
    };
    let verb = if applied.changed {
        "is applied"
    } else {
        "was applied already"
    };
    format!(
        "Spec {} of {cluster} {verb}.{keys} `muster wait` follows the nodes.",
        applied.generation
    )
}

/// Gives a new coordinator its first spec, in such a way that blank servers found no cluster.
/// `replaced` is the number of the spec that an earlier try has given it, or else zero.
pub async fn for_restore(
    global: &Global,
    client: &Client,
    source: &SpecArgs,
    replaced: u64,
    limit: Duration,
) -> anyhow::Result<()> {
    let (checked, packs) = offline::read_spec_and_packs(global, source, Purpose::Applying)?;
    let request = ApplyRequest {
        for_restore: true,
        generation: Some(replaced),
        set_keys: set_keys(source),
        ..first_request(&checked, client)?
    };
    let mut progress = Progress::new();
    send_with_packs(client, &request, packs, limit, &mut progress).await?;
    push_release_files(client, source, &checked, limit, &mut progress).await
}

async fn push_release_files(
    client: &Client,
    source: &SpecArgs,
    checked: &Checked,
    limit: Duration,
    progress: &mut Progress,
) -> anyhow::Result<()> {
    let folder = inputs::folder_of(&source.spec)
        .join(checked.spec.artifacts.folder.as_deref().unwrap_or_default());
    push::push(
        client,
        &folder,
        &checked.inputs.artifacts,
        push::AFTER_APPLY,
        limit,
        progress,
    )
    .await?;
    progress.clear();
    Ok(())
}

async fn plan_if_disruptive(
    client: &Client,
    request: &ApplyRequest,
) -> Result<PlanResponse, ClientError> {
    let request = ApplyRequest {
        only_if_disruptive: true,
        ..request.clone()
    };
    match client.connect().await?.plan(request).await {
        // A coordinator that cannot plan holds every disruptive change.
        Err(status) if status.code() == tonic::Code::Unimplemented => Ok(PlanResponse::default()),
        planned => Ok(planned?.into_inner()),
    }
}

fn shown_nodes(plan: &PlanResponse) -> NodeNames {
    NodeNames {
        names: plan
            .groups
            .iter()
            .flat_map(|group| group.nodes.clone())
            .collect(),
    }
}

fn render(plan: &PlanResponse) -> String {
    let mut lines = vec![match (plan.generation, plan.changed) {
        (0, _) => "The coordinator has no spec yet, and this would be its first.".to_owned(),
        (generation, false) => format!("This is spec {generation}, which is applied already."),
        (generation, true) => format!(
            "Compared with spec {generation}, this changes {}.",
            plan.changed_keys.join(", ")
        ),
    }];
    for group in &plan.groups {
        lines.extend([String::new(), heading(group)]);
        for change in &group.changes {
            let impact = if change.impact() == Impact::None {
                String::new()
            } else {
                format!(" ({})", change.impact())
            };
            lines.push(format!("  {} {}{impact}", change.step, change.verb));
            lines.extend(change.diff.lines().map(|line| format!("    {line}")));
        }
    }
    let disrupted: usize = plan
        .groups
        .iter()
        .filter(|group| group.disruptive)
        .map(|group| group.nodes.len())
        .sum();
    let verdict = match (
        disrupted,
        plan.groups.iter().any(|group| !group.effect.is_empty()),
    ) {
        (0, false) => "Nothing is restarted.".to_owned(),
        (0, true) if !plan.risks.is_empty() => "Its restarts have consent already.".to_owned(),
        (0, true) => "It needs no further consent.".to_owned(),
        (1, _) => "It disrupts 1 running node.".to_owned(),
        (nodes, _) => format!("It disrupts {nodes} running nodes."),
    };
    lines.push(String::new());
    lines.extend(plan.notes.iter().cloned());
    lines.extend(plan.warnings.iter().cloned());
    lines.extend(
        plan.risks
            .iter()
            .map(|risk| format!("{risk} That needs consent.")),
    );
    lines.push(verdict);
    Vec::from_iter(lines.iter().map(|line| printable_line(line))).join("\n")
}

fn heading(
    ChangeGroup {
        pool,
        nodes,
        effect,
        ..
    }: &ChangeGroup,
) -> String {
    let more = if nodes.len() > NAMES_SHOWN {
        format!(" and {} more", nodes.len() - NAMES_SHOWN)
    } else {
        String::new()
    };
    format!(
        "Pool {pool} ({}{more}): {}",
        nodes[..nodes.len().min(NAMES_SHOWN)].join(", "),
        if effect.is_empty() { "at once" } else { effect }
    )
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::secrets::Secrets;

    #[test]
    fn only_the_first_request_has_any_of_the_secrets_file() {
        let spec = "version: 1\nname: a\nkubernetes: {distro: none}\npools: {a: {}}";
        let checked = muster_core::check("spec", spec, &[]).unwrap();
        let secrets = Secrets::generate().unwrap();
        let traces = secrets.traces();
        let client = Client {
            addresses: Vec::new(),
            holder: Holder::Owner(secrets.into()),
            memory: None,
        };
        let traces_in = |request: ApplyRequest| {
            let sent = String::from_utf8_lossy(&request.encode_to_vec()).into_owned();
            traces
                .iter()
                .filter(|trace| sent.contains(trace.expose()))
                .count()
        };
        assert_eq!(traces_in(request(&checked, &client).unwrap()), 0);
        assert_eq!(traces_in(first_request(&checked, &client).unwrap()), 5);
    }
}

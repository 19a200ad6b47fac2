//! Shows a stored spec, and finds the spec that a request to plan or apply is about.

use std::collections::BTreeMap;

use muster_core::model::{Content, Inputs, Provenance, RecalledSpec};
use muster_core::planner::Planner;
use muster_core::spec::{SecretSource, Spec};
use muster_core::{Checked, Reader};
use muster_proto::v1::{ApplyRequest, StoredSpec, Text};
use muster_proto::{Digest, Secret};
use serde_json::Value;
use tonic::Status;

use super::access::Access;
use super::{abandonable, invalid};
use crate::artifacts::Artifacts;
use crate::control::Control;

/// The inputs that came with a request, for as long as its caller waits.
struct Received<'a> {
    inputs: Inputs,
    is_abandoned: &'a dyn Fn() -> bool,
}

impl Reader for Received<'_> {
    fn source(&mut self, written: &str) -> Result<Content, String> {
        self.inputs.source(written)
    }

    fn secret(&mut self, name: &str, source: &SecretSource) -> Result<Secret, String> {
        self.inputs.secret(name, source)
    }

    fn checksums(&mut self, folder: &str) -> Result<Option<BTreeMap<String, Digest>>, String> {
        self.inputs.checksums(folder)
    }

    fn pack(&mut self, spec: &Spec, inputs: &mut Inputs) {
        self.inputs.pack(spec, inputs);
    }

    fn is_abandoned(&self) -> bool {
        (self.is_abandoned)()
    }
}

/// Checks the spec again, since the command line or the history may be of another release.
pub async fn requested(
    control: &Control,
    artifacts: &Artifacts,
    access: &Access,
    request: &ApplyRequest,
) -> Result<(Checked, Provenance), Status> {
    let mut provenance = Provenance {
        by: access.name(),
        set_keys: request.set_keys.clone(),
        rollback_to: request.rollback_to,
        ..Provenance::default()
    };
    let sent: Inputs = match &request.inputs {
        Some(json) => serde_json::from_str(json.expose())
            .map_err(|_| invalid("the spec's sources and secrets are malformed"))?,
        None => Inputs::default(),
    };
    let (name, text, inputs) = if let Some(number) = request.rollback_to {
        let recall = control.read(move |state| state.recall_spec(Some(number)));
        let mut earlier = recall.await??;
        add_secrets(&mut earlier, sent)?;
        check_packs_are_kept(artifacts, &earlier).await?;
        provenance.set_keys = earlier.provenance.set_keys;
        (format!("spec {number}"), earlier.spec, earlier.inputs)
    } else {
        ("spec".to_owned(), request.spec.clone(), sent)
    };
    let checked = abandonable::run(move |is_abandoned| {
        let mut received = Received {
            inputs,
            is_abandoned,
        };
        muster_core::check_with(&name, &text, &[], &mut received)
    });
    Ok((checked.await?.map_err(invalid)?, provenance))
}

/// Nodes would wait for a pack that nobody can push.
async fn check_packs_are_kept(artifacts: &Artifacts, earlier: &RecalledSpec) -> Result<(), Status> {
    for pack in earlier.inputs.packs.keys() {
        if artifacts.missing(*pack).await.is_some() {
            return Err(invalid(format_args!(
                "spec {} has large sources that the coordinator no longer keeps; run `muster apply` \
                 with that spec's own files",
                earlier.generation
            )));
        }
    }
    Ok(())
}

/// Gives an earlier spec the secrets that the operator has sent. Fails if it still lacks one.
fn add_secrets(earlier: &mut RecalledSpec, sent: Inputs) -> Result<(), Status> {
    let number = earlier.generation;
    for (name, value) in sent.secrets {
        let was_missing = earlier.missing_secrets.remove(&name);
        if !was_missing && !earlier.inputs.secrets.contains_key(&name) {
            return Err(invalid(format_args!(
                "spec {number} has no secret `{name}`; `muster spec show {number}` lists its secrets"
            )));
        }
        earlier.inputs.secrets.insert(name, value);
    }
    if earlier.missing_secrets.is_empty() {
        return Ok(());
    }
    let flags = earlier
        .missing_secrets
        .iter()
        .map(|name| format!("--secret {name}=FILE"));
    Err(invalid(format_args!(
        "spec {number} needs secrets that the coordinator no longer has; add {}",
        Vec::from_iter(flags).join(" ")
    )))
}

pub async fn get(
    control: &Control,
    artifacts: &Artifacts,
    generation: Option<u64>,
) -> Result<StoredSpec, Status> {
    let read = control.read(move |state| {
        let secrets = state
            .planner()
            .into_iter()
            .flat_map(Planner::lasting_secrets);
        (
            state.recall_spec(generation),
            Vec::from_iter(secrets.cloned()),
        )
    });
    let (recalled, secrets) = read.await?;
    let recalled = recalled?;
    let spec: Value = serde_json::from_str(&recalled.spec)
        .map_err(|_| Status::data_loss("that spec is damaged in the store"))?;
    let mut shown = spec.clone();
    mask(&mut shown, &Vec::from_iter(&secrets));

    let mut stored = StoredSpec {
        generation: recalled.generation,
        spec: shown.to_string(),
        masked: shown != spec,
        ..StoredSpec::default()
    };
    for (name, digest) in recalled.inputs.artifacts {
        if artifacts.missing(digest).await.is_some() {
            stored.missing_release_files.push(name.clone());
        }
        stored.release_files.insert(name, digest.to_string());
    }
    Ok(stored)
}

fn mask(value: &mut Value, secrets: &[&Secret]) {
    match value {
        Value::String(text) => *text = Text::marking(text, secrets).masked(),
        Value::Array(items) => items.iter_mut().for_each(|item| mask(item, secrets)),
        Value::Object(map) => map.values_mut().for_each(|item| mask(item, secrets)),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

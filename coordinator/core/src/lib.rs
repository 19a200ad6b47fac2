//! Everything that muster decides, with no I/O: time and randomness are passed in.
//!
//! Modules depend one way: `status → planner → distro → render → model → spec`.

pub mod distro;
pub mod model;
pub mod planner;
pub mod render;
pub mod spec;
mod status;

use std::collections::BTreeMap;

use model::{Content, Inputs, SecretValue};
use muster_proto::{Digest, Secret};
use render::artifacts::Architecture;
use spec::{Override, Problem, Problems, SecretSource, Source, Spec};

/// A spec that nothing offline speaks against, with what it refers to.
#[derive(Debug)]
pub struct Checked {
    pub spec: Spec,
    pub inputs: Inputs,
    pub warnings: Problems,
}

/// Fetches what a spec refers to. `Err` is shown at the place that refers to it.
pub trait Reader {
    fn source(&mut self, written: &str) -> Result<Content, String>;
    fn secret(&mut self, name: &str, source: &SecretSource) -> Result<Secret, String>;
    /// What the lists of checksums in a folder say, by file name; `None` if they need not be read now.
    fn checksums(&mut self, _folder: &str) -> Result<Option<BTreeMap<String, Digest>>, String> {
        Ok(None)
    }
    /// Whether a file that those lists name is in the folder too.
    fn has_release_file(&self, _folder: &str, _name: &str) -> bool {
        true
    }
    /// Called once all sources are in `inputs`, to settle which of them are pushed.
    fn pack(&mut self, _spec: &Spec, _inputs: &mut Inputs) {}
    /// Whether nobody waits for the result any more. The check then ends early, with a problem.
    fn is_abandoned(&self) -> bool {
        false
    }
}

/// For inputs that were read elsewhere.
impl Reader for Inputs {
    fn source(&mut self, written: &str) -> Result<Content, String> {
        self.sources
            .remove(written)
            .ok_or_else(|| "it was not sent with the spec".to_owned())
    }

    fn secret(&mut self, name: &str, _: &SecretSource) -> Result<Secret, String> {
        self.secrets
            .remove(name)
            .map(|value| value.0)
            .ok_or_else(|| "it was not sent with the spec".to_owned())
    }

    fn checksums(&mut self, _: &str) -> Result<Option<BTreeMap<String, Digest>>, String> {
        Ok(Some(std::mem::take(&mut self.artifacts)))
    }

    fn pack(&mut self, _: &Spec, inputs: &mut Inputs) {
        inputs.packs = std::mem::take(&mut self.packs);
    }
}

/// Reads a spec that refers to no source and no secret.
pub fn check(file: &str, text: &str, overrides: &[Override]) -> Result<Checked, Problems> {
    check_with(file, text, overrides, &mut Inputs::default())
}

/// Reads a spec as a person wrote it. `file` is used in messages only.
pub fn check_with(
    file: &str,
    text: &str,
    overrides: &[Override],
    reader: &mut dyn Reader,
) -> Result<Checked, Problems> {
    let source = Source::read(file, text, overrides)?;
    let spec = source.spec()?;
    let mut problems = spec::validate(&spec);
    problems.extend(distro::of(&spec).check(&spec));
    problems.extend(source.spelling_warnings());
    let refused = |problems: &[Problem]| problems.iter().any(Problem::is_error);
    let inputs = if refused(&problems) {
        Inputs::default()
    } else {
        read_inputs(&spec, reader, &mut problems)
    };
    if !refused(&problems) {
        let is_abandoned = || reader.is_abandoned();
        problems.extend(render::rehearsal::rehearse_until(
            &spec,
            &inputs,
            &is_abandoned,
        ));
        problems.extend(distro::of(&spec).check_inputs(&spec, &inputs));
        problems.extend(check_bucket_keys(&spec, &inputs));
    }
    if refused(&problems) {
        Err(source.locate(problems))
    } else {
        Ok(Checked {
            spec,
            inputs,
            warnings: source.locate(problems),
        })
    }
}

/// The access key goes into a header of each request, and a stray blank would spoil a signature.
fn check_bucket_keys(spec: &Spec, inputs: &Inputs) -> Vec<Problem> {
    let buckets = spec.snapshots.iter().flat_map(|snapshots| &snapshots.s3);
    let mut problems = Vec::new();
    for (key, name) in buckets.flat_map(spec::Bucket::keys) {
        let value = inputs.secrets.get(name).map(|value| value.0.expose());
        if value.is_some_and(|value| value.trim() != value || value.contains(char::is_control)) {
            problems.push(Problem::error(
                &["snapshots", "s3", key],
                "this secret has a line break, or a blank at one end; give it the key alone",
            ));
        }
    }
    problems
}

fn read_inputs(spec: &Spec, reader: &mut dyn Reader, problems: &mut Vec<Problem>) -> Inputs {
    let mut inputs = Inputs::default();
    for (keys, written) in spec.sources() {
        if !inputs.sources.contains_key(written) {
            match reader.source(written) {
                Ok(content) => drop(inputs.sources.insert(written.to_owned(), content)),
                Err(why) => problems.push(Problem::error(
                    &Vec::from_iter(keys.iter().map(String::as_str)),
                    why,
                )),
            }
        }
    }
    reader.pack(spec, &mut inputs);
    problems.extend(inputs.check_packs(spec));
    for (name, source) in &spec.secrets {
        match reader.secret(name, source) {
            Ok(value) => drop(inputs.secrets.insert(name.clone(), SecretValue(value))),
            Err(why) => problems.push(Problem::error(&["secrets", name], why)),
        }
    }
    if let Some(folder) = &spec.artifacts.folder {
        let wanted = |architecture| distro::of(spec).artifacts(spec, architecture);
        let checksums = reader.checksums(folder);
        let choose = |listed: BTreeMap<String, Digest>| {
            let mut chosen = render::artifacts::to_push(spec, &wanted, &listed)?;
            let optional = [Architecture::Amd64, Architecture::Arm64]
                .map(|architecture| distro::of(spec).optional_artifacts(spec, architecture))
                .concat();
            chosen.extend(listed.into_iter().filter(|(name, _)| {
                optional.contains(name) && reader.has_release_file(folder, name)
            }));
            Ok(chosen)
        };
        match checksums.and_then(|listed| listed.map(choose).transpose()) {
            Ok(artifacts) => inputs.artifacts = artifacts.unwrap_or_default(),
            Err(why) => problems.push(Problem::error(&["artifacts", "folder"], why)),
        }
    }
    inputs
}

//! The steps for `host.files`, and for removing the files that have left the spec.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::step::Action;
use muster_proto::v1::{FileStep, RemoveStep, Step, Text};

use super::layout::Layout;
use super::step;
use super::templates::Scope;
use crate::model::{Content, Inputs, Pushed, Reason, SourceFile};
use crate::spec::Placement;

/// Begins the name of each step whose file is to leave the node when it leaves the spec.
const PLACED: &str = "place:";

/// Text that stays on the node only for as long as the spec asks for it.
pub fn placed(path: &str, content: impl Into<Text>, mode: u32) -> Step {
    Step {
        name: step_name(path),
        ..step::file(path, content, mode)
    }
}

/// The same for bytes that need not be text.
pub fn placed_bytes(path: &str, bytes: &[u8]) -> Step {
    let file = FileStep {
        path: path.to_owned(),
        binary: bytes.to_vec(),
        mode: 0o644,
        ..FileStep::default()
    };
    step::named(step_name(path), Action::File(file))
}

pub fn step_name(path: &str) -> String {
    format!("{PLACED}{path}")
}

/// Makes the files among these steps stay on the node whatever later plans say.
pub fn kept(mut steps: Vec<Step>) -> Vec<Step> {
    for name in steps
        .iter_mut()
        .flat_map(|step| step.watches.iter_mut().chain([&mut step.name]))
    {
        if let Some(path) = name.strip_prefix(PLACED) {
            *name = format!("file:{path}");
        }
    }
    steps
}

pub fn path_of(step: &Step) -> Option<String> {
    path_in(&step.name).map(str::to_owned)
}

pub(super) fn path_in(step_name: &str) -> Option<&str> {
    step_name.strip_prefix(PLACED)
}

/// The steps that remove each placed file that is in the node's journal and is no longer `wanted`.
pub fn removals(journal: &BTreeMap<String, String>, wanted: &BTreeSet<String>) -> Vec<Step> {
    removals_among(journal.keys(), wanted, std::iter::empty())
}

/// The same for the steps of these names, which are in order. The paths in `sorted` are wanted too.
pub(crate) fn removals_among<'a>(
    step_names: impl Iterator<Item = &'a String>,
    wanted: &BTreeSet<String>,
    sorted: impl Iterator<Item = &'a str>,
) -> Vec<Step> {
    let mut sorted = sorted.peekable();
    let mut is_in_sorted = |path: &str| {
        while sorted.next_if(|next| *next < path).is_some() {}
        sorted.next_if(|next| *next == path).is_some()
    };
    let mut steps = Vec::new();
    for name in step_names {
        if let Some(path) = name.strip_prefix(PLACED)
            && !is_in_sorted(path)
            && !wanted.contains(path)
        {
            let remove = RemoveStep {
                path: path.to_owned(),
            };
            steps.push(step::named(name.clone(), Action::Remove(remove)));
        }
    }
    steps
}

/// What one entry of `host.files` comes to.
pub enum Resolved<'a> {
    File(Body<'a>),
    /// By path inside it.
    Folder(BTreeMap<&'a str, Body<'a>>),
}

#[derive(Clone, Copy)]
pub struct Body<'a> {
    /// Empty for a file that is pushed.
    pub bytes: &'a [u8],
    pub(super) executable: bool,
    pub(super) pushed: Option<Pushed>,
}

impl<'a> From<&'a SourceFile> for Body<'a> {
    fn from(file: &'a SourceFile) -> Self {
        Self {
            bytes: &file.bytes,
            executable: file.executable,
            pushed: file.pushed,
        }
    }
}

pub fn resolve<'a>(
    placement: &'a Placement,
    inputs: &'a Inputs,
) -> Result<Resolved<'a>, &'static str> {
    let sources: Vec<_> = placement
        .source
        .iter()
        .map(|source| inputs.sources.get(source))
        .collect::<Option<_>>()
        .ok_or("a source was not read")?;
    let file = match (&placement.content, &sources[..]) {
        (Some(text), _) => Body {
            bytes: text.as_bytes(),
            executable: false,
            pushed: None,
        },
        (None, [Content::File(file)]) => file.into(),
        (None, folders) => {
            let mut files = BTreeMap::new();
            for folder in folders {
                let Content::Folder(inside) = folder else {
                    return Err("several sources must all be folders");
                };
                files.extend(
                    inside
                        .iter()
                        .map(|(path, file)| (path.as_str(), file.into())),
                );
            }
            return Ok(Resolved::Folder(files));
        }
    };
    if placement.replace {
        Err("`replace` is for folders, and this is a file")
    } else {
        Ok(Resolved::File(file))
    }
}

impl<'a> Resolved<'a> {
    /// Each file with its path on the node.
    pub fn files(&self, path: &str) -> Vec<(String, Body<'a>)> {
        match self {
            Self::File(body) => vec![(path.to_owned(), *body)],
            Self::Folder(files) => files
                .iter()
                .map(|(inside, body)| (format!("{path}/{inside}"), *body))
                .collect(),
        }
    }
}

/// The path of each of a node's files, whether or not it can be rendered yet.
pub fn paths(scope: &Scope) -> BTreeSet<String> {
    Layout::of(scope).paths().map(str::to_owned).collect()
}

/// Each step has a copy of its content. The planner shares them, as a [`super::file_set::FileSet`].
pub fn steps(scope: &Scope) -> Result<Vec<Step>, Reason> {
    let files = Layout::of(scope).render(scope)?;
    Ok(files.steps().map(|step| step.whole()).collect())
}

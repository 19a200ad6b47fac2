//! A spec's text with its `--set`s applied, which can tell where any key came from.

use std::str::FromStr;

use serde::Deserialize;

use super::tree::{self, Kind, Node, Origin};
use super::{FORMAT_VERSION, Problem, Problems, Spec};

/// One `--set a.b=v`. A dot inside a key is written `\.`; the value is YAML, and
/// `null` drops the key.
#[derive(Clone, Debug)]
pub struct Override {
    path: Vec<String>,
    value: String,
}

impl Override {
    /// The part before the `=`.
    pub fn key(&self) -> String {
        Vec::from_iter(self.path.iter().map(|key| key.replace('.', "\\."))).join(".")
    }

    /// Splits such a key at the dots that are not escaped.
    pub(crate) fn path_of(key: &str) -> Vec<String> {
        key.replace("\\.", "\0")
            .split('.')
            .map(|key| key.replace('\0', "."))
            .collect()
    }
}

impl FromStr for Override {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const USAGE: &str = "write KEY.KEY=VALUE, such as endpoint.external=203.0.113.10";
        let (keys, value) = text.split_once('=').ok_or(USAGE)?;
        if value.trim().is_empty() {
            return Err(
                "the value is empty, as from an unset variable; write null to drop the key, or '' for empty text",
            );
        }
        let path = Self::path_of(keys);
        if path.iter().any(String::is_empty) {
            Err(USAGE)
        } else {
            Ok(Self {
                path,
                value: value.to_owned(),
            })
        }
    }
}

pub struct Source<'a> {
    file: &'a str,
    overrides: &'a [Override],
    root: Node,
}

impl<'a> Source<'a> {
    pub fn read(file: &'a str, text: &str, overrides: &'a [Override]) -> Result<Self, Problems> {
        let refuse = |place, message: String| Problems(vec![(place, Problem::error(&[], message))]);
        let root = tree::parse(text, &Origin::Line)
            .map_err(|error| refuse(format!("{file}:{}", error.line), error.message))?;
        if matches!(root.kind, Kind::Null) {
            return Err(refuse(
                file.to_owned(),
                "the spec is empty; `muster init` writes one to start from".into(),
            ));
        }
        let mut source = Self {
            file,
            overrides,
            root,
        };
        for (index, Override { path, value }) in overrides.iter().enumerate() {
            let origin = Origin::Override(index);
            if let [pools, pool, _, ..] = &path[..]
                && pools == "pools"
                && source
                    .root
                    .child(pools)
                    .and_then(|pools| pools.child(pool))
                    .is_none()
            {
                let message =
                    format!("there is no pool `{pool}`; to add one, set all of `pools.{pool}`");
                return Err(refuse(source.place(origin), message));
            }
            tree::parse(value, &|_| origin)
                .map_err(|error| {
                    format!(
                        "{}; the value is YAML, so text may need quotes",
                        error.message
                    )
                })
                .and_then(|value| set(&mut source.root, path, value))
                .map_err(|message| refuse(source.place(origin), message))?;
        }
        Ok(source)
    }

    pub fn spec(&self) -> Result<Spec, Problems> {
        // First, since a newer format's keys would otherwise be reported as typing errors.
        let version = self
            .root
            .child("version")
            .and_then(|version| u32::deserialize(version).ok());
        if let Some(version) = version.filter(|version| *version != FORMAT_VERSION) {
            let message = format!(
                "this muster reads format {FORMAT_VERSION}, not {version}; correct it, or upgrade muster"
            );
            return Err(self.locate(vec![Problem::error(&["version"], message)]));
        }
        Spec::deserialize(&self.root).map_err(|error| {
            let path: Vec<_> = error.path.iter().map(String::as_str).collect();
            // `--set labels.example.com/a=b` makes a map under `example`, where text belongs.
            let reaches_below =
                |set: &Override| set.path.len() > path.len() && set.path.starts_with(&error.path);
            let hint = if error.is_unexpected_map && self.overrides.iter().any(reaches_below) {
                "; write a dot inside a key as `\\.`"
            } else {
                ""
            };
            self.locate(vec![Problem::error(
                &path,
                format!("{}{hint}", error.message),
            )])
        })
    }

    /// Warnings that depend on how a value was written, which the spec no longer knows.
    pub(crate) fn spelling_warnings(&self) -> Vec<Problem> {
        super::helm_values::warnings(&self.root)
    }

    /// A key that was left to its default is placed at the nearest one that was written.
    pub fn locate(&self, problems: Vec<Problem>) -> Problems {
        let place = |problem: &Problem| {
            let mut node = &self.root;
            for key in &problem.path {
                let Some(child) = node.child(key) else { break };
                node = child;
            }
            self.place(node.origin)
        };
        Problems(
            problems
                .into_iter()
                .map(|problem| (place(&problem), problem))
                .collect(),
        )
    }

    fn place(&self, origin: Origin) -> String {
        match origin {
            Origin::Line(line) => format!("{}:{line}", self.file),
            Origin::Override(index) => format!("--set {}", self.overrides[index].path.join(".")),
        }
    }
}

fn set(node: &mut Node, path: &[String], value: Node) -> Result<(), String> {
    let Some((key, rest)) = path.split_first() else {
        *node = value;
        return Ok(());
    };
    if matches!(node.kind, Kind::Null) {
        node.kind = Kind::Map(Vec::new());
    }
    let Kind::Map(entries) = &mut node.kind else {
        return Err(format!(
            "`{key}` is not inside a map; set the whole value, such as a list as [a, b]"
        ));
    };
    if rest.is_empty() && matches!(value.kind, Kind::Null) {
        entries.retain(|(name, _)| name != key);
        return Ok(());
    }
    let index = entries
        .iter()
        .position(|(name, _)| name == key)
        .unwrap_or_else(|| {
            entries.push((
                key.clone(),
                Node {
                    origin: value.origin,
                    kind: Kind::Null,
                },
            ));
            entries.len() - 1
        });
    set(&mut entries[index].1, rest, value)
}

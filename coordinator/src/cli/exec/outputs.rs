//! What each node has printed, as text that a terminal will show and not obey, and how it has ended.

use std::collections::{BTreeMap, HashMap};

use muster_proto::text::printable_line;
use muster_proto::v1::exec_result::Kind;
use muster_proto::v1::{ExecResponse, ExecResult};
use serde::Serialize;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Printout {
    pub stdout: String,
    pub stderr: String,
}

/// The coordinator bounds how much this can be.
#[derive(Default)]
pub struct Outputs {
    pub nodes: BTreeMap<String, NodeOutput>,
}

#[derive(Default)]
pub struct NodeOutput {
    pub unshown: Printout,
    /// Set once some of its output has been shown.
    pub has_shown: bool,
    pub result: Option<ExecResult>,
}

#[derive(Serialize)]
pub struct Json<'a> {
    nodes: Vec<NodeJson<'a>>,
    /// The names of the nodes that have printed the same and ended alike.
    groups: Vec<Vec<&'a str>>,
}

#[derive(Serialize)]
struct NodeJson<'a> {
    name: &'a str,
    result: &'static str,
    exit_code: Option<i32>,
    summary: String,
    stdout: &'a str,
    stderr: &'a str,
    dropped_bytes: u64,
}

impl Printout {
    pub fn is_empty(&self) -> bool {
        self.stdout.is_empty() && self.stderr.is_empty()
    }
}

impl Outputs {
    pub fn add(&mut self, response: ExecResponse) {
        for name in response.nodes {
            self.nodes.entry(printable_line(&name)).or_default();
        }
        if let Some(output) = self.nodes.get_mut(&response.node) {
            output.unshown.stdout += &printable_text(&response.stdout);
            output.unshown.stderr += &printable_text(&response.stderr);
            if response.result.is_some() {
                output.result = response.result;
            }
        }
    }

    /// Groups the nodes that have the same key, in the order of each group's first name.
    pub fn group_by<'a, K: Eq + std::hash::Hash + Clone>(
        &'a self,
        key_of: impl Fn(&'a NodeOutput) -> Option<K>,
    ) -> Vec<(K, Vec<&'a str>)> {
        let mut places = HashMap::new();
        let mut groups = Vec::new();
        for (name, output) in &self.nodes {
            let Some(key) = key_of(output) else { continue };
            let place = *places.entry(key.clone()).or_insert(groups.len());
            if place == groups.len() {
                groups.push((key, Vec::new()));
            }
            groups[place].1.push(name.as_str());
        }
        groups
    }

    pub fn to_json(&self) -> Json<'_> {
        let groups = self.group_by(|output| Some((&output.unshown, output.summary())));
        let nodes = self.nodes.iter().map(|(name, output)| output.to_json(name));
        Json {
            nodes: nodes.collect(),
            groups: groups.into_iter().map(|(_, names)| names).collect(),
        }
    }
}

impl NodeOutput {
    pub fn take_unshown(&mut self) -> Printout {
        self.has_shown |= !self.unshown.is_empty();
        std::mem::take(&mut self.unshown)
    }

    pub fn is_success(&self) -> bool {
        self.result.as_ref().is_some_and(ExecResult::is_success)
    }

    pub fn dropped_bytes(&self) -> u64 {
        self.result.as_ref().map_or(0, |it| it.dropped_bytes)
    }

    pub fn summary(&self) -> String {
        let Some(result) = &self.result else {
            return "no result".to_owned();
        };
        let mut summary = printable_line(&result.to_string());
        if result.dropped_bytes > 0 {
            summary += "; the end of its output was beyond the limit, and is missing";
        }
        summary
    }

    fn to_json<'a>(&'a self, name: &'a str) -> NodeJson<'a> {
        let result = self.result.clone().unwrap_or_default();
        NodeJson {
            name,
            result: match result.kind() {
                Kind::Exited => "exited",
                Kind::Signalled => "signalled",
                Kind::TimedOut => "timed-out",
                Kind::NotRun => "not-run",
                Kind::Unknown => "unknown",
            },
            exit_code: (result.kind() == Kind::Exited).then_some(result.code),
            summary: self.summary(),
            stdout: &self.unshown.stdout,
            stderr: &self.unshown.stderr,
            dropped_bytes: result.dropped_bytes,
        }
    }
}

/// Keeps line breaks and tabs, and replaces every other control character.
fn printable_text(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for piece in text.replace("\r\n", "\n").split_inclusive(['\n', '\t']) {
        let words = piece.trim_end_matches(['\n', '\t']);
        shown += &printable_line(words);
        shown += &piece[words.len()..];
    }
    shown
}

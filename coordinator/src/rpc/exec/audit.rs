//! Records in the events who has run which command where, and how it ended.

use muster_proto::NodeName;
use muster_proto::text::excerpt;
use muster_proto::v1::ExecResult;

use super::request::{Request, Selection, Target};
use crate::control::Control;
use crate::history::{Author, Kind};
use crate::rpc::masking::Masker;

/// An event's text is cut not far beyond this, so a longer one is spread over several events.
const PART_CHARS: usize = 560;
/// How much of the command is repeated with its results.
const REMINDER_CHARS: usize = 100;
/// With more nodes only the totals are recorded, so that the nodes' other events are not pushed out.
const MAX_RECORDED_RESULTS: usize = 100;

/// Writes the totals when it is dropped, which also happens when the operator hangs up.
pub struct Audit {
    control: Control,
    author: Author,
    reminder: String,
    /// Set if the command is for just one node.
    only_node: Option<NodeName>,
    nodes: usize,
    succeeded: usize,
    failed: usize,
}

impl Audit {
    /// Returns once the request is in the history's file, which must be before any node gets it.
    pub async fn begin(
        control: &Control,
        author: Author,
        masker: &Masker,
        request: &Request,
        targets: &[Target],
    ) -> Self {
        let command = command_line(&request.argv, masker);
        let audit = Self {
            control: control.clone(),
            author,
            reminder: excerpt(&command, REMINDER_CHARS),
            only_node: match targets {
                [only] => Some(only.name.clone()),
                _ => None,
            },
            nodes: targets.len(),
            succeeded: 0,
            failed: 0,
        };
        let place = match &request.selection {
            Selection::Nodes(names) => {
                Vec::from_iter(names.iter().map(NodeName::as_str)).join(", ")
            }
            Selection::Pool(pool) => format!("pool {pool}"),
            Selection::All => "every node".to_owned(),
        };
        let text = Vec::from_iter(format!("ran on {place}: {command}").chars());
        for (index, part) in text.chunks(PART_CHARS).enumerate() {
            let lead = if index == 0 { "" } else { "continued: " };
            let text = format!("{lead}{}", String::from_iter(part));
            audit.write(Kind::Exec, audit.only_node.as_ref(), &text);
        }
        control.history.flush().await;
        audit
    }

    pub fn record(&mut self, node: &NodeName, result: &ExecResult) {
        if result.is_success() {
            self.succeeded += 1;
        } else {
            self.failed += 1;
        }
        if self.nodes <= MAX_RECORDED_RESULTS {
            let text = format!("on {node}, `{}`: {result}", self.reminder);
            self.write(Kind::ExecResult, Some(node), &text);
        }
    }

    fn write(&self, kind: Kind, node: Option<&NodeName>, text: &str) {
        let Control { history, clock, .. } = &self.control;
        history.event(clock.now(), self.author.clone(), kind, node, text);
    }
}

impl Drop for Audit {
    fn drop(&mut self) {
        let unfinished = self.nodes - self.succeeded - self.failed;
        if unfinished == 0 && self.only_node.is_some() {
            return;
        }
        let mut text = format!(
            "`{}` succeeded on {} of {} nodes",
            self.reminder, self.succeeded, self.nodes
        );
        if unfinished > 0 {
            text += &format!(", and was interrupted with {unfinished} unfinished");
        }
        self.write(Kind::Exec, self.only_node.as_ref(), &text);
    }
}

/// Quotes an argument unless it is a plain word, so that the reader sees where each one ends.
fn command_line(argv: &[String], masker: &Masker) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:=,@%+".contains(c);
    let words = argv.iter().map(|argument| {
        // Masking comes first, since quoting would change how a secret is spelt.
        let masked = masker.mask(argument);
        if !argument.is_empty() && argument.chars().all(is_plain) {
            masked
        } else {
            format!("{masked:?}")
        }
    });
    // A secret with blanks may have been given as several arguments.
    masker.mask(&Vec::from_iter(words).join(" "))
}

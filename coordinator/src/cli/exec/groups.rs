//! Shows the output of several nodes as it comes, and only once for those that print the same.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::outputs::{Outputs, Printout};
use crate::cli::args::Output;

/// How many names a heading has, unless the output is wide.
const LISTED_NAMES: usize = 10;

pub struct Groups {
    listed_names: usize,
    /// The nodes whose output was already waiting at the last look.
    due: BTreeSet<String>,
    /// The whole outputs that have been shown, each with the first node that it was shown for.
    shown: HashMap<Printout, String>,
    /// By those first nodes: the nodes that ended later with the same output.
    repeats: BTreeMap<String, BTreeSet<String>>,
}

impl Groups {
    pub fn new(output: Output) -> Self {
        Self {
            listed_names: match output {
                Output::Wide => usize::MAX,
                Output::Text | Output::Json => LISTED_NAMES,
            },
            due: BTreeSet::new(),
            shown: HashMap::new(),
            repeats: BTreeMap::new(),
        }
    }

    /// Returns the output that has waited since the last call, for all nodes that have it by now.
    pub fn take_due(&mut self, outputs: &mut Outputs) -> Printout {
        self.set_repeats_aside(outputs);
        let mut text = Printout::default();
        for names in waiting_groups(outputs) {
            if names.iter().any(|name| self.due.contains(name)) {
                self.show(&names, outputs, &mut text);
            }
        }
        self.due = waiting_groups(outputs).into_iter().flatten().collect();
        text
    }

    pub fn take_rest(&mut self, outputs: &mut Outputs) -> Printout {
        self.due = outputs.nodes.keys().cloned().collect();
        let mut text = self.take_due(outputs);
        for (first, names) in &self.repeats {
            let names = self.list(&Vec::from_iter(names));
            text.stdout += &format!("{names}: the same output as {first}\n");
        }
        text
    }

    /// One line for each way in which the command has ended.
    pub fn results(&self, outputs: &Outputs) -> String {
        let groups = outputs.group_by(|output| Some(output.summary()));
        let lines = groups
            .iter()
            .map(|(summary, names)| format!("{}: {summary}", self.list(names)));
        Vec::from_iter(lines).join("\n")
    }

    fn set_repeats_aside(&mut self, outputs: &mut Outputs) {
        for (name, output) in &mut outputs.nodes {
            if output.result.is_some()
                && !output.has_shown
                && let Some(first) = self.shown.get(&output.unshown)
            {
                output.take_unshown();
                let repeats = self.repeats.entry(first.clone()).or_default();
                repeats.insert(name.clone());
            }
        }
    }

    fn show(&mut self, names: &[String], outputs: &mut Outputs, text: &mut Printout) {
        let mut printout = Printout::default();
        for name in names {
            let Some(output) = outputs.nodes.get_mut(name) else {
                continue;
            };
            let is_whole = output.result.is_some() && !output.has_shown;
            printout = output.take_unshown();
            if is_whole && !self.shown.contains_key(&printout) {
                self.shown.insert(printout.clone(), name.clone());
            }
        }
        let names = self.list(names);
        text.stdout += &block(&names, &printout.stdout);
        text.stderr += &block(&format!("{names} (standard error)"), &printout.stderr);
    }

    fn list(&self, names: &[impl AsRef<str>]) -> String {
        let listed = names.iter().take(self.listed_names).map(AsRef::as_ref);
        let listed = Vec::from_iter(listed).join(", ");
        match names.len().saturating_sub(self.listed_names) {
            0 => listed,
            more => format!("{listed} and {more} more"),
        }
    }
}

/// The nodes that have output waiting, grouped by that output.
fn waiting_groups(outputs: &Outputs) -> Vec<Vec<String>> {
    let groups = outputs.group_by(|output| Some(&output.unshown).filter(|it| !it.is_empty()));
    let owned = |names: Vec<&str>| names.into_iter().map(str::to_owned).collect();
    groups.into_iter().map(|(_, names)| owned(names)).collect()
}

/// The lines are indented, so that no node can print what looks like a heading.
fn block(heading: &str, lines: &str) -> String {
    if lines.is_empty() {
        return String::new();
    }
    let mut block = format!("{heading}:\n");
    for line in lines.lines() {
        block += &format!("  {line}\n");
    }
    block
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::exec_result::Kind;
    use muster_proto::v1::{ExecResponse, ExecResult};

    use super::*;

    fn fleet(count: usize) -> Outputs {
        let mut outputs = Outputs::default();
        outputs.add(ExecResponse {
            nodes: (0..count).map(|number| format!("n{number:04}")).collect(),
            ..ExecResponse::default()
        });
        outputs
    }

    fn say(outputs: &mut Outputs, number: usize, stdout: &str, code: Option<i32>) {
        outputs.add(ExecResponse {
            node: format!("n{number:04}"),
            stdout: stdout.into(),
            result: code.map(|code| ExecResult::new(Kind::Exited, code)),
            ..ExecResponse::default()
        });
    }

    #[test]
    fn a_command_that_goes_on_is_shown_after_one_period_with_the_nodes_that_have_caught_up() {
        let mut outputs = fleet(3);
        let mut groups = Groups::new(Output::Text);
        say(&mut outputs, 0, "a\n", None);
        assert_eq!(groups.take_due(&mut outputs).stdout, "");
        say(&mut outputs, 1, "a\n", None);
        say(&mut outputs, 2, "b\n", None);
        assert_eq!(groups.take_due(&mut outputs).stdout, "n0000, n0001:\n  a\n");
        assert_eq!(groups.take_rest(&mut outputs).stdout, "n0002:\n  b\n");
    }

    #[test]
    fn five_thousand_nodes_that_end_in_turns_show_each_output_once_and_the_odd_one_by_name() {
        let mut outputs = fleet(5000);
        let mut groups = Groups::new(Output::Text);
        let mut text = String::new();
        for number in 0..5000 {
            match number {
                4321 => say(&mut outputs, number, "odd\n", Some(3)),
                _ => say(&mut outputs, number, "usual\n", Some(0)),
            }
            if number % 500 == 0 {
                text += &groups.take_due(&mut outputs).stdout;
            }
        }
        text += &groups.take_rest(&mut outputs).stdout;
        assert_eq!(text.lines().count(), 5, "{text}");
        assert!(text.contains("n0009 and 491 more:\n  usual\nn4321:\n  odd\n"));
        assert!(text.ends_with("and 4488 more: the same output as n0000\n"));
        let results = groups.results(&outputs);
        assert!(results.ends_with("and 4989 more: exit code 0\nn4321: exit code 3"));
    }
}

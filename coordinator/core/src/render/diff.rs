//! The difference between two plans, for people. Secrets are masked before anything is compared.

use std::collections::{BTreeMap, HashMap};

use muster_proto::text::MASK;
use muster_proto::v1::step::Action;
use muster_proto::v1::{FileStep, Impact, Step, StepChange};
use similar::TextDiff;

use super::files;
use crate::model::Marks;

const MAX_DIFF_LINES: usize = 200;
/// The search for the shortest difference takes time with the square of the lines that differ.
const MAX_SEARCHED_LINES: usize = 2000;
const CONTEXT_LINES: usize = 2;

/// What there is to show of a step, with a stand-in for each of the node's `own` words.
fn text(step: Option<&Step>, own: &[(String, &str)]) -> String {
    let mut shown = step.map(describe).unwrap_or_default();
    for (word, stand_in) in own.iter().filter(|(word, _)| !word.is_empty()) {
        shown = replace_word(&shown, word, stand_in);
    }
    shown
}

fn describe(step: &Step) -> String {
    match &step.action {
        Some(Action::File(file)) => describe_file(step, file),
        Some(Action::Folder(folder)) if folder.exclusive => {
            "(everything in it that the spec lacks is deleted)\n".to_owned()
        }
        Some(Action::Fetch(fetch)) => {
            format!(
                "{}\n",
                if fetch.url.is_empty() {
                    &fetch.sha256
                } else {
                    &fetch.url
                }
            )
        }
        Some(Action::Command(command)) => {
            // An argument of several lines is the text of one of muster's scripts.
            let words = command
                .argv
                .iter()
                .map(String::as_str)
                .filter(|word| !word.contains('\n'));
            Vec::from_iter(words).join(" ") + "\n"
        }
        _ => String::new(),
    }
}

fn describe_file(step: &Step, file: &FileStep) -> String {
    if let Some(reference) = &file.reference {
        return format!("({} bytes, mode {:04o})\n", reference.size, file.mode);
    }
    if !file.binary.is_empty() {
        return format!("({} bytes, mode {:04o})\n", file.binary.len(), file.mode);
    }
    // A user's private file in which nothing is marked as secret may be a key. A hook's script is
    // private only because it is the agent's, and is shown.
    let is_private = file.mode & 0o177 == 0;
    let has_marked_secret = file
        .content
        .iter()
        .any(|text| text.secrets().next().is_some());
    if is_private && !has_marked_secret && files::path_of(step).is_some() {
        return "(a private file)\n".to_owned();
    }
    let owner = if file.owner.is_empty() {
        String::new()
    } else {
        format!(", owner {}", file.owner)
    };
    let mut shown = format!("(mode {:04o}{owner})\n", file.mode);
    if let Some(content) = &file.content {
        shown.extend(content.masked().lines().map(without_password));
    }
    shown
}

/// Masks a password that was written into the spec itself, and so is not marked as a secret.
fn without_password(line: &str) -> String {
    const ENDINGS: [&str; 6] = [
        "secret",
        "secret-key",
        "access-key",
        "token",
        "password",
        "auth",
    ];
    let is_private = |key: &str| {
        ENDINGS.iter().any(|ending| {
            key.to_lowercase()
                .replace('_', "-")
                .trim_end_matches(['\'', '"', ' '])
                .ends_with(ending)
        })
    };
    match line.find([':', '=']).map(|end| line.split_at(end + 1)) {
        Some((key, value))
            if is_private(&key[..key.len() - 1])
                && !value.trim().is_empty()
                && !value.contains(MASK) =>
        {
            format!("{key} {MASK}\n")
        }
        _ => format!("{line}\n"),
    }
}

/// Replaces only whole words, so that 10.0.0.1 is not found in 10.0.0.12, nor `gpu` in `nvidia.com/gpu`.
fn replace_word(text: &str, word: &str, stand_in: &str) -> String {
    let continues = |c: char| c.is_alphanumeric() || "-._".contains(c);
    let mut replaced = String::new();
    let mut rest = 0;
    for (start, _) in text.match_indices(word) {
        let before = &text[..start];
        let after = &text[start + word.len()..];
        if !before.ends_with(|c| continues(c) || c == '/') && !after.starts_with(continues) {
            replaced.extend([&text[rest..start], stand_in]);
            rest = start + word.len();
        }
    }
    replaced + &text[rest..]
}

/// The number of lines in both texts, from the first that differs to the last.
fn lines_in_doubt(old: &str, new: &str) -> usize {
    let old = Vec::from_iter(old.lines());
    let new = Vec::from_iter(new.lines());
    let is_same = |(old, new): &(&&str, &&str)| old == new;
    let first = old.iter().zip(&new).take_while(is_same).count();
    let backwards = old[first..].iter().rev().zip(new[first..].iter().rev());
    let last = backwards.take_while(is_same).count();
    old.len() + new.len() - 2 * (first + last)
}

/// The lines of `text` that `other` has less often, each after `sign`.
fn surplus_lines(sign: char, text: &str, other: &str) -> String {
    let mut counts: HashMap<&str, usize> = HashMap::new();
    for line in other.lines() {
        *counts.entry(line).or_default() += 1;
    }
    let mut surplus = String::new();
    for line in text.lines() {
        match counts.get_mut(line) {
            Some(count @ 1..) => *count -= 1,
            _ => surplus += &format!("{sign}{line}\n"),
        }
    }
    surplus
}

/// In the form of a unified diff. It takes linear time, and does not show what has only moved.
fn without_order(old: &str, new: &str) -> String {
    let removed = surplus_lines('-', old, new);
    let added = surplus_lines('+', new, old);
    format!("@@\n (a long text: lines that have only moved are not shown)\n{removed}{added}")
}

fn unified(old: &str, new: &str) -> String {
    let is_long = !old.is_empty() && lines_in_doubt(old, new) > MAX_SEARCHED_LINES;
    let diff = if is_long {
        without_order(old, new)
    } else {
        TextDiff::from_lines(old, new)
            .unified_diff()
            .context_radius(CONTEXT_LINES)
            .missing_newline_hint(false)
            .to_string()
    };
    // Line numbers would keep like nodes apart.
    let mut lines = Vec::from_iter(
        diff.lines()
            .skip(1)
            .map(|line| if line.starts_with("@@") { " ..." } else { line }),
    );
    let more = format!(
        " ... and {} more lines",
        lines.len().saturating_sub(MAX_DIFF_LINES)
    );
    if lines.len() > MAX_DIFF_LINES {
        lines.splice(MAX_DIFF_LINES.., [&*more]);
    }
    lines.join("\n")
}

/// `own` has the node's name and address with what is to stand for each, so that like nodes compare equal.
pub fn between(old: &[Step], new: &[Step], own: &[(String, &str)]) -> Vec<StepChange> {
    let old: BTreeMap<_, _> = old.iter().map(|step| (&step.name, step)).collect();
    let change = |step: &Step| {
        let before = old.get(&step.name).copied();
        if before.is_some_and(|before| {
            (&before.action, &before.fingerprint) == (&step.action, &step.fingerprint)
        }) {
            return None;
        }
        let removes = matches!(step.action, Some(Action::Remove(_)));
        let diff = if removes {
            String::new()
        } else {
            unified(&text(before, own), &text(Some(step), own))
        };
        let verb = match (&step.action, before) {
            _ if removes => "is removed, if muster made it",
            (Some(Action::Wait(_)), _) => return None,
            // Whether it has anything to do is the node's to see.
            (Some(Action::Command(_)), _) if !step.unless_exists.is_empty() => return None,
            (Some(Action::Command(_) | Action::Service(_) | Action::Unpack(_)), _) => "runs",
            (_, None) => "is new",
            (_, Some(before)) if diff.is_empty() && before.action != step.action => {
                "changes in what is not shown"
            }
            _ => "changes",
        };
        Some(StepChange {
            step: step.name.clone(),
            verb: verb.to_owned(),
            impact: step.impact,
            diff,
        })
    };
    new.iter().filter_map(change).collect()
}

pub fn of_marks(old: &Marks, new: &Marks, evicts: bool) -> StepChange {
    let lines = |marks: &Marks| {
        marks
            .labels
            .iter()
            .chain(&marks.taints)
            .map(|mark| format!("{mark}\n"))
            .collect::<String>()
    };
    let (verb, impact) = if evicts {
        ("change, which evicts pods at once", Impact::Drain)
    } else {
        ("change", Impact::None)
    };
    StepChange {
        step: "labels and taints".into(),
        verb: verb.into(),
        impact: impact.into(),
        diff: unified(&lines(old), &lines(new)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_in_another_order_shows_only_the_lines_that_come_and_go() {
        let lines =
            |numbers: Vec<u32>| String::from_iter(numbers.iter().map(|it| format!("{it}\n")));
        let old = lines((0..5000).collect());
        let diff = unified(&old, &lines((1..=5000).rev().collect()));
        assert_eq!(Vec::from_iter(diff.lines().skip(1)), ["-0", "+5000"]);

        let diff = unified(&old, &old.replace("\n700\n", "\nnew\n"));
        assert_eq!(diff, " 698\n 699\n-700\n+new\n 701\n 702");
    }
}

//! Lays text out for a terminal of some size, or for a pipe. All text goes in through [`Screen`],
//! which shows escape codes and does not obey them.

pub mod agents;
pub mod certificates;
pub mod explanation;
pub mod fabric;
pub mod rollout;
pub mod rotation;
mod snapshots;
pub mod status;
#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

use console::{Style, Term, measure_text_width, truncate_str};
use muster_proto::text::printable_line;
use muster_proto::v1::Phase;

/// How long a screen is that goes to a pipe or a file.
const UNSEEN_HEIGHT: usize = 60;
const NARROWEST: usize = 20;
const GAP: usize = 2;

#[derive(Clone)]
pub struct Screen {
    /// `None` leaves every line whole.
    pub width: Option<usize>,
    pub height: usize,
    pub colour: bool,
    lines: Vec<String>,
}

/// A piece of text, and how it looks.
pub type Cell = (String, Style);

pub fn plain(text: impl Into<String>) -> Cell {
    (text.into(), Style::new())
}

pub fn bold(text: impl Into<String>) -> Cell {
    (text.into(), Style::new().bold())
}

pub fn dim(text: impl Into<String>) -> Cell {
    (text.into(), Style::new().dim())
}

pub fn coloured(text: impl Into<String>, phase: Phase) -> Cell {
    let style = match phase {
        Phase::Ready | Phase::Configured => Style::new().green(),
        Phase::Failed => Style::new().red().bold(),
        Phase::Waiting | Phase::Pending => Style::new().yellow(),
        Phase::Applying | Phase::Removing => Style::new().cyan(),
    };
    (text.into(), style)
}

impl Screen {
    pub fn new(width: Option<usize>, height: usize, colour: bool) -> Self {
        Self {
            width: width.map(|width| width.max(NARROWEST)),
            height,
            colour,
            lines: Vec::new(),
        }
    }

    pub fn of(term: &Term) -> Self {
        let set = |variable| {
            std::env::var(variable)
                .ok()
                .filter(|value| !value.is_empty())
        };
        let size = if term.is_term() {
            term.size_checked()
        } else {
            None
        };
        let width = set("COLUMNS")
            .and_then(|columns| columns.parse().ok())
            .or(size.map(|(_, columns)| columns.into()));
        let colour = term.is_term()
            && set("NO_COLOR").is_none()
            && set("TERM").is_some_and(|kind| kind != "dumb");
        Self::new(
            width,
            size.map_or(UNSEEN_HEIGHT, |(rows, _)| {
                usize::from(rows).saturating_sub(1)
            }),
            colour,
        )
    }

    fn paint(&self, (text, style): &Cell) -> String {
        style
            .clone()
            .force_styling(self.colour)
            .apply_to(printable_line(text))
            .to_string()
    }

    /// Adds a line, which is cut at the right edge.
    pub fn line(&mut self, cells: &[Cell]) {
        let line: String = cells.iter().map(|cell| self.paint(cell)).collect();
        let cut = self
            .width
            .filter(|width| measure_text_width(&line) > *width)
            .map(|width| truncate_str(&line, width, "…").into_owned());
        self.lines.push(cut.unwrap_or(line));
    }

    /// Adds text that is wrapped, so that nothing is lost.
    pub fn paragraph(&mut self, indent: usize, (text, style): Cell) {
        let margin = " ".repeat(indent);
        let text = printable_line(&text);
        let options =
            textwrap::Options::new(self.width.unwrap_or(usize::MAX / 2).saturating_sub(indent))
                .word_splitter(textwrap::WordSplitter::NoHyphenation);
        for line in textwrap::wrap(&text, options) {
            self.line(&[plain(&margin), (line.into_owned(), style.clone())]);
        }
    }

    /// Adds an empty line, except at the top or after another.
    pub fn gap(&mut self) {
        if self.lines.last().is_some_and(|last| !last.is_empty()) {
            self.lines.push(String::new());
        }
    }

    pub fn table(&mut self, heading: &[&str], rows: impl Iterator<Item = Vec<Cell>>) {
        let rows = Vec::from_iter(
            std::iter::once(Vec::from_iter(heading.iter().map(|title| dim(*title)))).chain(rows),
        );
        let width = |(text, _): &Cell| measure_text_width(&printable_line(text));
        let widths = Vec::from_iter((0..heading.len()).map(|column| {
            rows.iter()
                .map(|row| width(&row[column]))
                .max()
                .unwrap_or(0)
        }));
        for row in rows {
            let filled = row
                .iter()
                .rposition(|(text, _)| !text.is_empty())
                .map_or(0, |last| last + 1);
            let padded = row
                .into_iter()
                .take(filled)
                .zip(&widths)
                .flat_map(|(cell, full)| {
                    let padding = plain(" ".repeat(full - width(&cell) + GAP));
                    [cell, padding]
                });
            self.line(&Vec::from_iter(padded.take((filled * 2).saturating_sub(1))));
        }
    }

    /// As much of a finished text as a redraw has room for.
    pub fn crop(&self, text: &str) -> Vec<String> {
        let width = self.width.unwrap_or(usize::MAX);
        let cut = |line| {
            if measure_text_width(line) > width {
                truncate_str(line, width, "…").into_owned()
            } else {
                line.to_owned()
            }
        };
        let mut lines = Vec::from_iter(text.lines().map(cut));
        if lines.len() > self.height {
            lines.splice(self.height.saturating_sub(1).., ["…".to_owned()]);
        }
        lines
    }

    pub fn lines_left(&self) -> usize {
        self.height.saturating_sub(self.lines.len())
    }

    pub fn finish(self) -> String {
        self.lines.join("\n").trim_end().to_owned() + "\n"
    }
}

/// Such as "4m 12s"; empty if the beginning is not known.
pub fn age(since_ms: u64, now_ms: u64) -> String {
    match now_ms.saturating_sub(since_ms) / 1000 {
        _ if since_ms == 0 => String::new(),
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h {}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d {}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// In UTC, to the second.
pub fn timestamp(at_ms: u64) -> String {
    const END_OF_9999_MS: u64 = 253_402_300_799_000;
    humantime::format_rfc3339_seconds(
        SystemTime::UNIX_EPOCH + Duration::from_millis(at_ms.min(END_OF_9999_MS)),
    )
    .to_string()
}

pub fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

//! What both ends of `muster exec` agree on: its limits, and the words for its results.

use std::time::Duration;

use crate::v1::ExecResult;
use crate::v1::exec_result::Kind;

/// How long either end waits for the other before a command begins. After that it never does.
pub const START_LIMIT: Duration = Duration::from_secs(15);
/// The most that is passed on of each of a command's two streams.
pub const MAX_OUTPUT_BYTES: usize = 4 << 20;

/// Lets the beginning of a stream through, in whole lines, and counts the rest.
pub struct OutputLimit {
    left: usize,
    dropped: u64,
}

impl OutputLimit {
    pub fn new(bytes: usize) -> Self {
        Self {
            left: bytes.min(MAX_OUTPUT_BYTES),
            dropped: 0,
        }
    }

    /// Returns the lines that still fit. No line is cut, since half a secret could not be masked.
    pub fn admit<'a>(&mut self, lines: &'a str) -> &'a str {
        if lines.len() <= self.left {
            self.left -= lines.len();
            return lines;
        }
        let fitting = &lines.as_bytes()[..self.left];
        let last_break = fitting.iter().rposition(|byte| *byte == b'\n');
        let end = last_break.map_or(0, |index| index + 1);
        self.discard(lines.len() - end);
        &lines[..end]
    }

    /// Counts bytes that are not passed on. Nothing is admitted after them, so output has no gaps.
    pub fn discard(&mut self, bytes: usize) {
        self.left = 0;
        self.dropped = self.dropped.saturating_add(bytes as u64);
    }

    pub fn left(&self) -> usize {
        self.left
    }

    pub fn dropped(&self) -> u64 {
        self.dropped
    }
}

impl ExecResult {
    pub fn new(kind: Kind, code: i32) -> Self {
        Self {
            kind: kind.into(),
            code,
            ..Self::default()
        }
    }

    pub fn not_run(why: impl Into<String>) -> Self {
        Self {
            detail: why.into(),
            ..Self::new(Kind::NotRun, 0)
        }
    }

    pub fn unknown(why: impl Into<String>) -> Self {
        Self {
            detail: why.into(),
            ..Self::new(Kind::Unknown, 0)
        }
    }

    pub fn is_success(&self) -> bool {
        self.kind() == Kind::Exited && self.code == 0
    }
}

impl std::fmt::Display for ExecResult {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.kind() {
            Kind::Exited => write!(f, "exit code {}", self.code),
            Kind::Signalled => write!(f, "ended by signal {}", self.code),
            Kind::TimedOut => f.write_str("killed at its time limit, which --timeout sets"),
            Kind::NotRun => write!(f, "not run: {}", self.detail),
            Kind::Unknown => write!(f, "no result: {}", self.detail),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_cut_between_two_lines_and_nothing_follows_the_cut() {
        let mut limit = OutputLimit::new(10);
        assert_eq!(limit.admit("one\n"), "one\n");
        assert_eq!(limit.admit("two\néé\n"), "two\n");
        assert_eq!(limit.admit("\n"), "");
        assert_eq!(limit.dropped(), 6);
    }
}

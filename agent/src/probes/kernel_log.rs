//! Follows `/dev/kmsg`, and keeps the last records that a check asks for.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;

use muster_proto::text::excerpt;
use muster_proto::v1::KernelLogCheck;

use crate::host::{FileError, Host};

const DEVICE: &str = "/dev/kmsg";
/// The device gives one whole record for each read, and refuses a buffer that is too small for it.
const BUFFER_BYTES: usize = 8192;
const MOST_KEPT: usize = 32;
const MAX_RECORD_CHARS: usize = 300;
/// A log that is written faster than it is read must not keep the agent busy.
const MOST_READ_AT_ONCE: usize = 100_000;
/// A record's first number is eight times its facility, plus its level. Only the kernel has facility 0.
const FIRST_PRIORITY_OF_USERS: u32 = 8;

#[derive(Default)]
pub struct KernelLog {
    /// It stays open, so that each record is read once.
    reader: Option<BufReader<File>>,
    kept: VecDeque<String>,
}

impl KernelLog {
    /// Reads what is new, and returns the matching records, one on each line.
    pub fn read(&mut self, host: &Host, check: &KernelLogCheck) -> Result<String, FileError> {
        let path = host.path(DEVICE)?;
        let failed = |cause| FileError::new("read", &path, cause);
        let mut reader = match self.reader.take() {
            Some(reader) => reader,
            None => {
                self.kept.clear();
                let mut options = File::options();
                options.read(true).custom_flags(nix::libc::O_NONBLOCK);
                BufReader::with_capacity(BUFFER_BYTES, options.open(&path).map_err(failed)?)
            }
        };
        let mut record = Vec::new();
        for _ in 0..MOST_READ_AT_ONCE {
            record.clear();
            match reader.read_until(b'\n', &mut record) {
                // The kernel's device never ends. Anything else in its place is opened afresh each time.
                Ok(0) => return Ok(self.lines()),
                Ok(_) => self.keep_if_wanted(&String::from_utf8_lossy(&record), check),
                // Some records were overwritten, and the next read gives the oldest that is left.
                Err(cause) if cause.kind() == ErrorKind::BrokenPipe => {}
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => break,
                Err(cause) => return Err(failed(cause)),
            }
        }
        self.reader = Some(reader);
        Ok(self.lines())
    }

    fn keep_if_wanted(&mut self, record: &str, check: &KernelLogCheck) {
        let Some((sequence, text)) = of_kernel(record) else {
            return;
        };
        let holds_any = |parts: &[String]| parts.iter().any(|part| text.contains(part));
        if !holds_any(&check.wanted) || holds_any(&check.ignored) {
            return;
        }
        if self.kept.len() == MOST_KEPT {
            self.kept.pop_front();
        }
        let text = excerpt(text, MAX_RECORD_CHARS);
        self.kept.push_back(format!("{sequence};{text}\n"));
    }

    fn lines(&self) -> String {
        self.kept.iter().map(String::as_str).collect()
    }
}

/// The sequence number and the text of a record, if the kernel itself has written it.
fn of_kernel(record: &str) -> Option<(u64, &str)> {
    let (heading, text) = record.split_once(';')?;
    let mut fields = heading.split(',');
    let priority: u32 = fields.next()?.parse().ok()?;
    let sequence = fields.next()?.parse().ok()?;
    (priority < FIRST_PRIORITY_OF_USERS).then(|| (sequence, text.trim_end()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::testing::{put, sandbox};

    fn check() -> KernelLogCheck {
        KernelLogCheck {
            wanted: vec!["Xid".into()],
            ignored: vec!["Non-fatal".into()],
        }
    }

    #[test]
    fn only_the_kernels_own_matching_records_are_kept() {
        let log = "4,7,100,-;Xid 79\n SUBSYSTEM=Xid;x\n12,8,101,-;Xid from a user\n\
                   4,9,102,-;SXid Non-fatal\n6,10,103,-;other\n3,11,104,c,more;Xid; 48\n";
        let (_dir, host) = sandbox(&[(DEVICE, log)]);
        let mut reader = KernelLog::default();
        for _ in 0..2 {
            assert_eq!(
                reader.read(&host, &check()).unwrap(),
                "7;Xid 79\n11;Xid; 48\n"
            );
        }
    }

    #[test]
    fn a_flood_leaves_the_last_records_and_a_missing_log_is_an_error() {
        let (_dir, host) = sandbox(&[]);
        assert!(KernelLog::default().read(&host, &check()).is_err());
        let flood: String = (0..1000).map(|n| format!("4,{n},0,-;Xid\n")).collect();
        put(&host, DEVICE, &flood);
        let kept = KernelLog::default().read(&host, &check()).unwrap();
        assert_eq!(kept.lines().count(), MOST_KEPT);
        assert!(kept.ends_with("999;Xid\n"));
    }
}

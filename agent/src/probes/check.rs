//! Asks one question of the machine.

use std::time::Duration;

use muster_proto::text::excerpt;
use muster_proto::v1::probe_value::Outcome;
use muster_proto::v1::{Check, ProbeValue, check::Kind};

use super::connect::connect;
use super::http::{self, HttpError};
use super::kernel_log::KernelLog;
use crate::host::{Host, ProcessError};
use crate::steps::StepError;

/// Probes are for small files; the value travels in every report.
const MAX_FILE_BYTES: usize = 256 << 10;
const MAX_VALUE_CHARS: usize = 100;

pub async fn ask(host: &Host, check: Option<&Check>) -> ProbeValue {
    ask_again(host, check, &mut KernelLog::default()).await
}

/// The same for a check that is repeated. `log` is where the last answer has left the kernel's log.
pub(super) async fn ask_again(
    host: &Host,
    check: Option<&Check>,
    log: &mut KernelLog,
) -> ProbeValue {
    let value = |outcome: Outcome, text: String| ProbeValue {
        outcome: outcome.into(),
        text,
        ..ProbeValue::default()
    };
    let found_if = |found| {
        value(
            if found {
                Outcome::Found
            } else {
                Outcome::Absent
            },
            String::new(),
        )
    };
    let error = |error: &dyn std::fmt::Display| value(Outcome::Error, error.to_string());
    let Some(kind) = check.and_then(|check| check.kind.as_ref()) else {
        return error(&StepError::Unknown);
    };
    match kind {
        Kind::Exists(path) => host
            .exists(path)
            .map_or_else(|cause| error(&cause), found_if),
        Kind::Writable(dir) => host
            .is_writable(dir)
            .map_or_else(|cause| error(&cause), found_if),
        Kind::Read(path) => match host.read(path) {
            Ok(Some(text)) if text.len() > MAX_FILE_BYTES => {
                error(&format_args!("{path} is too large to report"))
            }
            Ok(Some(text)) => value(Outcome::Found, text),
            Ok(None) => found_if(false),
            Err(cause) => error(&cause),
        },
        Kind::Values(check) => {
            let host = host.clone();
            let paths = check.paths.clone();
            // Some of these files are questions to an adapter's firmware, which can take seconds.
            match tokio::task::spawn_blocking(move || read_values(&host, &paths)).await {
                Ok(text) => value(Outcome::Found, text),
                Err(cause) => error(&cause),
            }
        }
        Kind::KernelLog(check) => match log.read(host, check) {
            Ok(text) => value(Outcome::Found, text),
            Err(cause) => error(&cause),
        },
        Kind::Program(_) | Kind::Command(_) | Kind::Http(_) | Kind::Connect(_)
            if host.is_sandboxed() =>
        {
            value(Outcome::Skipped, String::new())
        }
        Kind::Program(name) => found_if(host.find_program(name).is_some()),
        Kind::Command(command) => {
            match host
                .run_with(
                    &command.argv,
                    &command.environment,
                    Duration::from_secs(command.timeout_seconds.into()),
                )
                .await
            {
                Ok(output) if output.truncated => error(&"the output is too large to report"),
                Ok(output) => value(Outcome::Found, output.stdout),
                Err(cause) => ProbeValue {
                    timed_out: matches!(cause, ProcessError::TimedOut { .. }),
                    ..error(&StepError::from(cause).describe(&[]))
                },
            }
        }
        Kind::Connect(check) => match connect(host, check).await {
            Ok(()) => found_if(true),
            Err(failure) => ProbeValue {
                connect_failure: failure.into(),
                ..found_if(false)
            },
        },
        Kind::Http(request) => match http::send(host, request).await {
            Ok(answer) => ProbeValue {
                http_status: answer.status.into(),
                ..value(Outcome::Found, answer.body)
            },
            Err(cause @ HttpError::Unanswered { .. }) => value(Outcome::Absent, cause.to_string()),
            Err(cause) => error(&cause),
        },
    }
}

fn read_values(host: &Host, paths: &[String]) -> String {
    let mut text = String::new();
    for path in paths {
        let value = host.read_value(path).unwrap_or_default();
        text += &excerpt(value.lines().next().unwrap_or_default(), MAX_VALUE_CHARS);
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::testing::sandbox;

    #[test]
    fn each_path_gets_one_line_and_dots_lead_to_the_parent_of_a_links_target() {
        let (_dir, host) = sandbox(&[
            ("/sys/devices/bridge/width", "8\n"),
            ("/sys/devices/bridge/gpu/width", "16\nmore\n"),
            ("/sys/bus/width", "wrong\n"),
        ]);
        let link = host.path("/sys/bus").unwrap().join("gpu");
        std::os::unix::fs::symlink("../devices/bridge/gpu", link).unwrap();
        let paths = ["/sys/bus/gpu/width", "/sys/absent", "/sys/bus/gpu/../width"];
        assert_eq!(read_values(&host, &paths.map(str::to_owned)), "16\n\n8\n");
    }
}

//! Builds steps, and seals them into a plan.

use std::collections::BTreeMap;

use muster_proto::Digest;
use muster_proto::v1::service_step::Verb;
use muster_proto::v1::step::Action;
use muster_proto::v1::{
    Check, CommandStep, FetchStep, FileStep, HttpRequest, Impact, KeepStep, MoveStep, Plan,
    ReadStep, Rule, ServiceStep, Step, Text, UploadFile, UploadStep, WaitStep, check,
};
use prost::Message;

pub use super::fingerprint::fingerprint;
use crate::model::Snapshot;

pub type Environment = BTreeMap<String, Text>;

pub fn named(name: String, action: Action) -> Step {
    Step {
        name,
        action: Some(action),
        ..Step::default()
    }
}

pub fn file(path: &str, content: impl Into<Text>, mode: u32) -> Step {
    let file = FileStep {
        path: path.to_owned(),
        content: Some(content.into()),
        mode,
        ..FileStep::default()
    };
    named(format!("file:{path}"), Action::File(file))
}

/// muster's lines at the top of a file whose other lines stay.
pub fn section(path: &str, lines: impl Into<Text>) -> Step {
    let file = FileStep {
        path: path.to_owned(),
        content: Some(lines.into()),
        mode: 0o644,
        section: true,
        ..FileStep::default()
    };
    named(format!("file:{path}"), Action::File(file))
}

pub fn rename(from: &str, to: &str) -> Step {
    named(
        format!("move:{from}"),
        Action::Move(MoveStep {
            from: from.to_owned(),
            to: to.to_owned(),
        }),
    )
}

/// Brings one file of a snapshot from the coordinator. Returns `None` if the snapshot lacks it.
pub(crate) fn fetch_from_snapshot(snapshot: &Snapshot, name: &str, path: &str) -> Option<Step> {
    let sha256 = snapshot.files.get(name)?.sha256;
    let what = format!("{name} of the snapshot {}", snapshot.name);
    Some(fetch_from_coordinator(
        path,
        0o600,
        &what,
        &sha256.to_string(),
    ))
}

/// `what` names the file in messages.
pub(crate) fn fetch_from_coordinator(path: &str, mode: u32, what: &str, sha256: &str) -> Step {
    let file = FetchStep {
        path: path.to_owned(),
        mode,
        name: what.to_owned(),
        sha256: sha256.to_owned(),
        ..FetchStep::default()
    };
    named(format!("fetch:{path}"), Action::Fetch(file))
}

pub fn read(path: &str) -> Step {
    named(
        format!("read:{path}"),
        Action::Read(ReadStep {
            path: path.to_owned(),
        }),
    )
}

/// Sends files to the coordinator, which takes them only with a ticket that it expects.
pub fn upload(ticket: &str, files: Vec<UploadFile>) -> Step {
    let upload = UploadStep {
        ticket: ticket.to_owned(),
        files,
    };
    named("upload".to_owned(), Action::Upload(upload))
}

pub fn argv(words: &[&str], timeout_seconds: u32) -> CommandStep {
    CommandStep {
        argv: words.iter().map(ToString::to_string).collect(),
        timeout_seconds,
        ..CommandStep::default()
    }
}

pub fn command(name: &str, words: &[&str], timeout_seconds: u32) -> Step {
    run(name, argv(words, timeout_seconds))
}

/// Runs one of the scripts in `scripts/`. It is never a file, so `noexec` disks do not matter. Its
/// text is no part of its fingerprint: it runs again only when its arguments change.
pub fn script(name: &str, source: &str, arguments: &[&str], timeout_seconds: u32) -> Step {
    command(
        name,
        &[&["sh", "-c", source, name], arguments].concat(),
        timeout_seconds,
    )
}

pub fn run(name: &str, command: CommandStep) -> Step {
    named(format!("command:{name}"), Action::Command(command))
}

pub fn http(name: &str, request: HttpRequest) -> Step {
    named(format!("http:{name}"), Action::Http(request))
}

pub fn rescan() -> Step {
    named(
        "rescan-services".to_owned(),
        Action::Service(ServiceStep {
            name: String::new(),
            verb: Verb::Rescan.into(),
        }),
    )
}

pub fn service(name: &str, verb: Verb) -> Step {
    let word = verb
        .as_str_name()
        .trim_start_matches("VERB_")
        .to_lowercase();
    named(
        format!("{word}:{name}"),
        Action::Service(ServiceStep {
            name: name.to_owned(),
            verb: verb.into(),
        }),
    )
}

/// A `timeout_seconds` of zero waits for ever.
pub fn wait(name: &str, kind: check::Kind, reason: String, timeout_seconds: u32) -> Step {
    named(
        format!("wait:{name}"),
        Action::Wait(WaitStep {
            check: Some(Check { kind: Some(kind) }),
            reason,
            timeout_seconds,
            ..WaitStep::default()
        }),
    )
}

/// Waits and does not fail, since the user's own cloud-config may be installing the program.
pub fn wait_for_program(name: &str) -> Step {
    let reason = format!(
        "{name} is not installed; put it in the image, and the node goes on when it appears"
    );
    wait(name, check::Kind::Program(name.to_owned()), reason, 0)
}

/// The same for a program that `kubernetes.prepare` can install.
pub(crate) fn wait_for_preparable(name: &str) -> Step {
    let reason = format!(
        "{name} is not installed; put it in the image or have `kubernetes.prepare: true` install it, \
         and the node goes on when it appears"
    );
    wait(name, check::Kind::Program(name.to_owned()), reason, 0)
}

pub trait StepExt {
    fn impact(self, impact: Impact) -> Self;
    fn once(self) -> Self;
    /// Runs when it, or one of these earlier steps, has changed.
    fn on_change_of(self, watched: &[&Step]) -> Self;
    fn unless_exists(self, path: &str) -> Self;
    /// For a file: checked by this command before it replaces the old one.
    fn validated_by(self, words: &[&str]) -> Self;
    /// For a file: removed when its task ends.
    fn transient(self) -> Self;
    /// Counts as changed when this text does, whatever its action.
    fn judged_by(self, text: &str) -> Self;
    /// For a wait: what is to bring it about. An HTTP check must then also succeed.
    fn of_service(self, service: &str) -> Self;
    /// For a command: how often it is tried again before it has failed.
    fn retried(self, times: u32) -> Self;
    /// For a command or a download.
    fn with_environment(self, variables: &Environment) -> Self;
}

impl StepExt for Step {
    fn impact(self, impact: Impact) -> Self {
        Self {
            impact: impact.into(),
            ..self
        }
    }

    fn once(self) -> Self {
        Self {
            rule: Rule::Once.into(),
            ..self
        }
    }

    fn on_change_of(self, watched: &[&Step]) -> Self {
        Self {
            rule: Rule::OnChange.into(),
            watches: watched.iter().map(|step| step.name.clone()).collect(),
            ..self
        }
    }

    fn unless_exists(self, path: &str) -> Self {
        Self {
            unless_exists: path.to_owned(),
            ..self
        }
    }

    fn validated_by(mut self, words: &[&str]) -> Self {
        if let Some(Action::File(file)) = &mut self.action {
            file.validate = words.iter().map(ToString::to_string).collect();
        }
        self
    }

    fn retried(mut self, times: u32) -> Self {
        if let Some(Action::Command(command)) = &mut self.action {
            command.retries = times;
        }
        self
    }

    fn judged_by(self, text: &str) -> Self {
        Self {
            fingerprint: Digest::of(text).short(),
            ..self
        }
    }

    fn of_service(mut self, service: &str) -> Self {
        if let Some(Action::Wait(wait)) = &mut self.action {
            wait.needs_success = matches!(
                wait.check,
                Some(Check {
                    kind: Some(check::Kind::Http(_))
                })
            );
            wait.service = service.to_owned();
        }
        self
    }

    fn with_environment(mut self, variables: &Environment) -> Self {
        if let Some(
            Action::Command(CommandStep { environment, .. })
            | Action::Fetch(FetchStep { environment, .. }),
        ) = &mut self.action
        {
            environment.extend(variables.clone());
        }
        self
    }

    fn transient(mut self) -> Self {
        if let Some(Action::File(file)) = &mut self.action {
            file.transient = true;
        }
        self
    }
}

/// What takes a step's place while its change is held back.
pub fn keep(held: &Step) -> Step {
    named(held.name.clone(), Action::Keep(KeepStep {}))
}

pub fn seal(steps: Vec<Step>, retry: u64) -> Plan {
    let plan = Plan {
        digest: String::new(),
        steps,
        retry,
    };
    Plan {
        digest: Digest::of(plan.encode_to_vec()).short(),
        ..plan
    }
}

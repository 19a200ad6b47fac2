//! The names by which an agent says what it understands.
//!
//! An old agent silently drops fields that it does not know. So every new step, check, verb or
//! field that changes behaviour gets a new name here, and the coordinator sends an assignment only
//! to an agent that has named all that it needs. A field whose loss costs only time, such as a
//! probe's cue, needs none.
//!
//! The functions below name every field of every message in an assignment, with no `..`. A new
//! field therefore does not compile until someone has decided which capability it needs.

use std::collections::BTreeSet;

use crate::v1::service_step::Verb;
use crate::v1::step::Action;
use crate::v1::{
    Assignment, Check, CommandStep, ConnectCheck, ContentReference, Cue, FetchStep, FileStep,
    FolderStep, HttpRequest, Interruption, KeepStep, KernelLogCheck, LogOptions, MoveStep, Plan,
    Probe, ReadStep, RemoveStep, Rule, ServiceStep, Step, Task, Text, TextPart, UnpackStep,
    UploadFile, UploadStep, ValuesCheck, WaitStep, check, text_part,
};

/// The agent answers a `ServiceLogsRequest`.
pub const SERVICE_LOGS: &str = "service-logs";

/// The agent reports the files of its plan that were changed on the machine.
pub const DRIFT: &str = "drift";

/// The agent follows `ExecOrders`.
pub const EXEC: &str = "exec";

/// The agent runs an `UploadStep`.
pub const UPLOAD: &str = "step.upload";

/// The agent answers a `ConnectCheck`.
pub const CONNECT: &str = "check.connect";

/// The agent answers a `ValuesCheck`.
pub const VALUES: &str = "check.values";

/// The agent answers a `KernelLogCheck`.
pub const KERNEL_LOG: &str = "check.kernel-log";

/// The agent reports what a command in a task has printed.
pub const KEEPS_OUTPUT: &str = "step.keeps-output";

/// The agent keeps a `TrustBundle`, and so follows a rotation of keys.
pub const TRUST: &str = "trust";

/// The agent takes an `AssignmentChange`.
pub const CHANGES: &str = "changes";

/// The agent writes a file whose step has a `ContentReference`.
pub const REFERENCE: &str = "step.file.reference";

/// What this release's agent understands.
pub const SUPPORTED: &[&str] = &[
    CHANGES,
    "check.command",
    CONNECT,
    "check.exists",
    "check.http",
    KERNEL_LOG,
    "check.program",
    "check.read",
    VALUES,
    "check.writable",
    DRIFT,
    EXEC,
    "rule.once-per-change",
    SERVICE_LOGS,
    "step.command",
    "step.command.busy",
    "step.command.environment",
    "step.command.reboot",
    "step.command.retries",
    "step.fetch",
    "step.file",
    "step.file.binary",
    "step.file.owner",
    REFERENCE,
    "step.file.section",
    "step.folder",
    "step.http",
    "step.keep",
    KEEPS_OUTPUT,
    "step.move",
    "step.read",
    "step.remove",
    "step.service",
    "step.service.restart",
    "step.unless-program",
    "step.unpack",
    UPLOAD,
    "step.wait",
    "step.wait.service",
    "task.interruption",
    TRUST,
];

/// Stands for a step or check that this build could not decode. No agent supports it.
const UNKNOWN: &str = "a step or check of a newer release";

impl Assignment {
    /// The capabilities without which an agent would not do what this assignment says.
    pub fn needs(&self) -> BTreeSet<&'static str> {
        let Self {
            plan,
            probes,
            tasks,
            coordinators: _,
        } = self;
        let mut needs = Needs::default();
        if let Some(Plan {
            digest: _,
            steps,
            retry: _,
        }) = plan
        {
            for step in steps {
                needs.of_step(step);
            }
        }
        for probe in probes {
            needs.of_probe(probe);
        }
        for task in tasks {
            needs.of_task(task);
        }
        needs.0
    }
}

/// Collects capabilities. A field that is matched with `_` is covered by its message's capability,
/// unless a comment says why it needs none.
#[derive(Default)]
struct Needs(BTreeSet<&'static str>);

impl Needs {
    fn add(&mut self, capability: &'static str) {
        self.0.insert(capability);
    }

    fn of_task(&mut self, task: &Task) {
        let Task {
            id: _,
            steps,
            interruption,
        } = task;
        for step in steps {
            self.of_step(step);
        }
        // An agent that drops the field follows the implied rule, so naming that one costs nothing.
        if Interruption::try_from(*interruption).is_err() {
            self.add(UNKNOWN);
        } else if task.effective_interruption() != task.implied_interruption() {
            self.add("task.interruption");
        }
    }

    fn of_probe(&mut self, probe: &Probe) {
        let Probe {
            name: _,
            check,
            interval_ms: _,
            heartbeat: _,
            cue,
            // An agent that drops this only reports the results of tasks later.
            independent_of_tasks: _,
        } = probe;
        self.of_check(check.as_ref());
        // Without its cue, a probe is only slower.
        let (None
        | Some(Cue {
            command: _,
            quiet_ms: _,
        })) = cue;
    }

    fn of_step(&mut self, step: &Step) {
        let Step {
            name: _,
            rule,
            impact: _,
            fingerprint: _,
            watches: _,
            unless_exists: _,
            unless_program,
            keeps_output,
            action,
        } = step;
        match Rule::try_from(*rule) {
            Ok(Rule::Ensure | Rule::OnChange | Rule::Once) => {}
            Ok(Rule::OncePerChange) => self.add("rule.once-per-change"),
            Err(_) => self.add(UNKNOWN),
        }
        if !unless_program.is_empty() {
            self.add("step.unless-program");
        }
        if *keeps_output {
            self.add(KEEPS_OUTPUT);
        }
        match action {
            Some(action) => self.of_action(action),
            None => self.add(UNKNOWN),
        }
    }

    fn of_action(&mut self, action: &Action) {
        match action {
            Action::Keep(KeepStep {}) => self.add("step.keep"),
            Action::File(file) => self.of_file(file),
            Action::Folder(FolderStep {
                path: _,
                owner: _,
                files: _,
                exclusive: _,
            }) => {
                self.add("step.folder");
            }
            Action::Remove(RemoveStep { path: _ }) => self.add("step.remove"),
            Action::Move(MoveStep { from: _, to: _ }) => self.add("step.move"),
            Action::Read(ReadStep { path: _ }) => self.add("step.read"),
            Action::Command(command) => self.of_command("step.command", command),
            Action::Service(service) => self.of_service(service),
            Action::Wait(wait) => self.of_wait(wait),
            Action::Fetch(fetch) => self.of_fetch(fetch),
            Action::Unpack(UnpackStep {
                archive: _,
                into: _,
                folder: _,
                only: _,
            }) => {
                self.add("step.unpack");
            }
            Action::Http(request) => self.of_request("step.http", request),
            Action::Upload(upload) => self.of_upload(upload),
        }
    }

    fn of_file(&mut self, file: &FileStep) {
        let FileStep {
            path: _,
            content,
            mode: _,
            validate: _,
            transient: _,
            binary,
            owner,
            section,
            // An agent that drops this writes the same lines at the top of the file.
            section_at_end: _,
            reference,
        } = file;
        self.add("step.file");
        if let Some(ContentReference { sha256: _, size: _ }) = reference {
            self.add(REFERENCE);
        }
        if let Some(content) = content {
            self.of_text(content);
        }
        if !binary.is_empty() {
            self.add("step.file.binary");
        }
        if !owner.is_empty() {
            self.add("step.file.owner");
        }
        if *section {
            self.add("step.file.section");
        }
    }

    /// `base` is the capability of the step or the check that holds the command.
    fn of_command(&mut self, base: &'static str, command: &CommandStep) {
        let CommandStep {
            argv: _,
            timeout_seconds: _,
            retries,
            reboot_exit_code,
            environment,
            busy_when,
        } = command;
        self.add(base);
        if *retries > 0 {
            self.add("step.command.retries");
        }
        if *reboot_exit_code > 0 {
            self.add("step.command.reboot");
        }
        for value in environment.values() {
            self.add("step.command.environment");
            self.of_text(value);
        }
        if !busy_when.is_empty() {
            self.add("step.command.busy");
        }
    }

    fn of_service(&mut self, service: &ServiceStep) {
        let ServiceStep { name: _, verb } = service;
        self.add(match Verb::try_from(*verb) {
            Ok(Verb::Unspecified | Verb::Enable | Verb::Start | Verb::Stop | Verb::Reload) => {
                "step.service"
            }
            Ok(Verb::Restart | Verb::TryRestart | Verb::Disable | Verb::Rescan) => {
                "step.service.restart"
            }
            Err(_) => UNKNOWN,
        });
    }

    fn of_wait(&mut self, wait: &WaitStep) {
        let WaitStep {
            check,
            reason: _,
            timeout_seconds: _,
            service,
            needs_success,
            log_options,
        } = wait;
        self.add("step.wait");
        self.of_check(check.as_ref());
        if !service.is_empty() || *needs_success {
            self.add("step.wait.service");
        }
        // Without these, the log is quoted as it is.
        let (None
        | Some(LogOptions {
            ignored: _,
            files: _,
        })) = log_options;
    }

    fn of_fetch(&mut self, fetch: &FetchStep) {
        let FetchStep {
            path: _,
            mode: _,
            name: _,
            url: _,
            sha256: _,
            checksums_url: _,
            environment,
        } = fetch;
        self.add("step.fetch");
        for value in environment.values() {
            self.of_text(value);
        }
    }

    fn of_upload(&mut self, upload: &UploadStep) {
        let UploadStep { ticket: _, files } = upload;
        self.add(UPLOAD);
        for file in files {
            let UploadFile {
                name: _,
                path: _,
                optional: _,
            } = file;
        }
    }

    /// `base` is the capability of the step or the check that holds the request.
    fn of_request(&mut self, base: &'static str, request: &HttpRequest) {
        let HttpRequest {
            url: _,
            body: _,
            ca_file: _,
            certificate_file: _,
            key_file: _,
            timeout_ms: _,
            // An agent that drops this only reports more lines.
            line_prefix: _,
        } = request;
        self.add(base);
    }

    fn of_check(&mut self, check: Option<&Check>) {
        let Some(Check { kind: Some(kind) }) = check else {
            return self.add(UNKNOWN);
        };
        match kind {
            check::Kind::Exists(_) => self.add("check.exists"),
            check::Kind::Read(_) => self.add("check.read"),
            check::Kind::Program(_) => self.add("check.program"),
            check::Kind::Command(command) => self.of_command("check.command", command),
            check::Kind::Http(request) => self.of_request("check.http", request),
            check::Kind::Writable(_) => self.add("check.writable"),
            check::Kind::Connect(ConnectCheck {
                host: _,
                port: _,
                timeout_ms: _,
                handshake: _,
            }) => self.add(CONNECT),
            check::Kind::Values(ValuesCheck { paths: _ }) => self.add(VALUES),
            check::Kind::KernelLog(KernelLogCheck {
                wanted: _,
                ignored: _,
            }) => self.add(KERNEL_LOG),
        }
    }

    fn of_text(&mut self, text: &Text) {
        // An agent that drops the derived secrets writes the same text.
        let Text { parts, derived: _ } = text;
        for TextPart { kind } in parts {
            match kind {
                Some(text_part::Kind::Plain(_) | text_part::Kind::Secret(_)) => {}
                None => self.add(UNKNOWN),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn needs_of_task(step: Step, interruption: i32) -> Vec<&'static str> {
        let step = Step {
            action: Some(Action::Command(CommandStep::default())),
            ..step
        };
        let task = Task {
            id: "t".into(),
            steps: vec![step],
            interruption,
        };
        let mut needs = Assignment {
            tasks: vec![task],
            ..Assignment::default()
        }
        .needs();
        assert!(needs.remove("step.command"));
        needs.into_iter().collect()
    }

    #[test]
    fn only_a_rule_that_a_released_agent_would_not_follow_needs_a_capability() {
        let none: &[&str] = &[];
        for (rule, interruption, needs) in [
            (Rule::Ensure, Interruption::Unspecified, none),
            (Rule::Ensure, Interruption::FinishStep, none),
            (Rule::Once, Interruption::FinishTask, none),
            (Rule::Ensure, Interruption::Abort, &["task.interruption"]),
            (
                Rule::Ensure,
                Interruption::FinishTask,
                &["task.interruption"],
            ),
            (Rule::Once, Interruption::FinishStep, &["task.interruption"]),
        ] {
            let step = Step {
                rule: rule.into(),
                ..Step::default()
            };
            assert_eq!(
                needs_of_task(step, interruption.into()),
                needs,
                "{rule:?} {interruption:?}"
            );
        }
        assert_eq!(needs_of_task(Step::default(), 99), [UNKNOWN]);
    }

    #[test]
    fn keeping_a_commands_output_needs_a_capability() {
        let step = Step {
            keeps_output: true,
            ..Step::default()
        };
        assert_eq!(needs_of_task(step, 0), ["step.keeps-output"]);
    }
}

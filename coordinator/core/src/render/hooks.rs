//! The steps for a hook: each script is written to the agent's own folder, and then run.

use muster_proto::encoding;
use muster_proto::v1::{CommandStep, Impact, Rule, Step, Text, step::Action};

use super::files::placed;
use super::proxy;
use super::step::{self, StepExt};
use super::templates::Scope;
use crate::model::{Content, Inputs, Reason};
use crate::spec::{Hook, When};

const HOOK_DIR: &str = "/var/lib/muster-agent/hooks";
/// The code that AWS Systems Manager uses for the same request, and no common program for an error.
pub(crate) const REBOOT_EXIT_CODE: u32 = 194;

pub struct Script<'a> {
    /// `HOOK`, or `HOOK/FILE` for a folder's.
    label: String,
    pub bytes: &'a [u8],
}

impl Script<'_> {
    pub fn path(&self) -> String {
        let file = if self.label.contains('/') {
            ""
        } else {
            ".script"
        };
        format!("{HOOK_DIR}/{}{file}", self.label)
    }

    /// In the journal once the script has succeeded.
    pub fn step_name(&self) -> String {
        format!("hook:{}", self.label)
    }
}

/// In name order. A folder's hidden files, editors' backups and subfolders are not scripts.
pub fn scripts<'a>(hook: &'a Hook, inputs: &'a Inputs) -> Vec<Script<'a>> {
    let only = |bytes| {
        vec![Script {
            label: hook.name.clone(),
            bytes,
        }]
    };
    match hook
        .source
        .as_ref()
        .and_then(|source| inputs.sources.get(source))
    {
        None => hook
            .script
            .as_ref()
            .map(|text| only(text.as_bytes()))
            .unwrap_or_default(),
        Some(Content::File(file)) => only(&file.bytes),
        Some(Content::Folder(files)) => {
            let scripts = files.iter().filter(|(name, _)| {
                !name.contains('/') && !name.starts_with('.') && !name.ends_with('~')
            });
            scripts
                .map(|(name, file)| Script {
                    label: format!("{}/{name}", hook.name),
                    bytes: &file.bytes,
                })
                .collect()
        }
    }
}

pub fn steps(scope: &Scope, hook: &Hook) -> Result<Vec<Step>, Reason> {
    let mut steps = Vec::new();
    for script in scripts(hook, scope.inputs) {
        let what = format!("the hook {}", script.label);
        let text = encoding::decode(script.bytes).map_err(|bad| Reason::Template {
            what: what.clone(),
            fault: bad.to_string(),
        })?;
        // Few interpreters take a carriage return.
        let text = text.replace("\r\n", "\n");
        let content = if hook.template {
            scope.render(&what, &text)?
        } else {
            text.into()
        };
        let path = script.path();
        // What is derived from a secret may be so short that it also occurs in the first line.
        let without_secrets = Text {
            derived: Vec::new(),
            ..content.clone()
        }
        .masked();
        let argv = [interpreter(&without_secrets), vec![path.clone()]].concat();
        let file = placed(&path, content, 0o700);
        let reboot_exit_code = if hook.reboot { REBOOT_EXIT_CODE } else { 0 };
        let command = CommandStep {
            argv,
            timeout_seconds: hook.timeout.seconds,
            retries: hook.retries,
            reboot_exit_code,
            environment: proxy::environment(scope)?,
            busy_when: Vec::new(),
        };
        let rule = if hook.when == When::Once {
            Rule::Once
        } else {
            Rule::OncePerChange
        };
        let run = step::named(script.step_name(), Action::Command(command)).on_change_of(&[&file]);
        let run = Step {
            rule: rule.into(),
            ..run
        }
        .impact(if hook.reboot {
            Impact::Reboot
        } else {
            Impact::None
        });
        steps.extend([file, run]);
    }
    Ok(steps)
}

/// What the kernel would make of the first line. Naming it lets a script run from a `noexec` disk.
fn interpreter(script: &str) -> Vec<String> {
    let line = script
        .lines()
        .next()
        .and_then(|first| first.strip_prefix("#!"))
        .map_or("/bin/sh -e", str::trim);
    line.splitn(2, [' ', '\t'])
        .map(|word| word.trim().to_owned())
        .collect()
}

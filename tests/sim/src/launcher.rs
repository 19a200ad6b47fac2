//! Which program a machine's agent is, as its launcher decides.

use muster_proto::Digest;

use crate::machine::Machine;

/// 90 s.
const TRIAL_TICKS: u32 = 180;

#[derive(Default)]
pub struct Launcher {
    /// The program that an upgrade has brought, once that is confirmed.
    pub current: Option<Digest>,
    /// How often it has started a program on trial.
    pub trials: u32,
    /// On this machine, a new agent runs but never connects.
    pub new_agent_is_mute: bool,
    /// A new agent connects, and cannot run the command that says which agent it is.
    pub new_agent_runs_nothing: bool,
    pub new_agent_fails_its_plan: bool,
    /// This many more downloads of an agent are cut off.
    pub failing_downloads: u32,
    /// This and `trial` have the upgrade's id too.
    next: Option<(Digest, u64)>,
    trial: Option<(Digest, u64)>,
    ticks_on_trial: u32,
    failed: Option<(Digest, u64)>,
}

impl Launcher {
    pub fn is_on_trial(&self) -> bool {
        self.trial.is_some()
    }

    pub(crate) fn upgraded_program(&self) -> Option<Digest> {
        self.trial.map(|(program, _)| program).or(self.current)
    }

    pub(crate) fn is_mute(&self) -> bool {
        self.is_on_trial() && self.new_agent_is_mute
    }

    pub(crate) fn install(&mut self, program: Digest, upgrade: u64) {
        self.next = Some((program, upgrade));
    }

    pub(crate) fn confirm(&mut self) {
        if let Some((program, _)) = self.trial.take() {
            self.current = Some(program);
            self.failed = None;
        }
    }

    /// It does this to a confirmed agent that keeps stopping.
    pub fn give_up_current(&mut self, upgrade: u64) {
        self.failed = self.current.take().map(|program| (program, upgrade));
    }

    /// Call this whenever the agent starts.
    pub(crate) fn launch(&mut self) {
        self.failed = self.trial.or(self.failed);
        self.trial = self.next.take();
        self.ticks_on_trial = 0;
        self.trials += u32::from(self.is_on_trial());
    }

    pub(crate) fn describe(&self) -> String {
        if self.is_on_trial() && self.new_agent_runs_nothing {
            return String::new();
        }
        let running = self
            .upgraded_program()
            .unwrap_or(Digest::of("the image's agent"));
        let mut text = format!("running {running}\n");
        for (file, entry) in [
            ("next", self.next),
            ("trial", self.trial),
            ("failed", self.failed),
        ] {
            text.extend(entry.map(|(program, upgrade)| format!("{file} {program} {upgrade}\n")));
        }
        text
    }
}

impl Machine {
    pub(crate) fn run_launcher(&mut self) {
        let launcher = &mut self.launcher;
        launcher.ticks_on_trial += u32::from(launcher.is_on_trial());
        let is_overdue = launcher.is_on_trial() && launcher.ticks_on_trial > TRIAL_TICKS;
        if launcher.next.is_some() || is_overdue {
            self.crash_agent();
        }
    }

    /// A capability that the agent which runs now is too old for.
    pub(crate) fn agent_lacks(&self) -> Option<&'static str> {
        match self.launcher.upgraded_program() {
            Some(_) => None,
            None => self.lacks,
        }
    }
}

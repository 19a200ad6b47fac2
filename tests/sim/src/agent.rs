//! An agent that works through plans, tasks and probes as the real one does.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use muster_core::model::Time;
use muster_proto::Secret;
use muster_proto::v1::probe_value::Outcome;
use muster_proto::v1::progress::State;
use muster_proto::v1::step::Action;
use muster_proto::v1::{
    Assignment, ConnectFailure, Impact, Interruption, Plan, PlanState, Probe, ProbeValue, Progress,
    Rule, Step, Task, TaskState, WaitStep,
};

use crate::archive::{Answer, Transfer};
use crate::cluster::World;
use crate::command::{CertificateCommand, Command};
use crate::distro::Response;
use crate::hardware::{self, TEST_TICKS};
use crate::invariants;
use crate::machine::Machine;
use crate::work::{Query, Request, StepState, Tick, Work};

const TICK_MS: u32 = 500;
const DRIFT_INTERVAL_MS: u64 = 20_000;
/// A wait fails once the service that it watches has exited this often.
const MOST_EXITS: u32 = 4;

/// What is lost when the agent stops.
#[derive(Default)]
pub struct Agent {
    pub(crate) connected: bool,
    assignment: Assignment,
    pub(crate) plan: Option<PlanState>,
    /// The files that this plan has written or found right, by path.
    placed: BTreeMap<String, String>,
    /// The latest value of each probe, by its name.
    pub probes: BTreeMap<String, ProbeValue>,
    /// What each of the assignment's probes asks, in the same order.
    queries: Vec<Query>,
    /// Each probe as it was when it was last sampled.
    sampled: BTreeMap<String, Probe>,
    pub(crate) tasks: BTreeMap<String, TaskState>,
    running: Vec<Run>,
    /// What it has asked of the coordinator, with the answer once that has come.
    pub(crate) transfers: BTreeMap<Transfer, Option<Answer>>,
}

/// A task that is under way.
struct Run {
    id: String,
    steps: Vec<(Step, Work)>,
    interruption: Interruption,
    position: usize,
    /// How many ticks the present step has had.
    ticks: u32,
}

fn progress(state: State, step: &str, detail: &str) -> Progress {
    Progress {
        state: state.into(),
        step: step.to_owned(),
        detail: detail.to_owned(),
        ..Progress::default()
    }
}

fn task_state(progress: Progress) -> TaskState {
    TaskState {
        progress: Some(progress),
        ..TaskState::default()
    }
}

impl Agent {
    fn is_assigned(&self, id: &str) -> bool {
        self.assignment.tasks.iter().any(|task| task.id == id)
    }

    /// Makes the probes that read this file due.
    fn forget_readings_of(&mut self, file: &str) {
        for (probe, query) in self.assignment.probes.iter().zip(&self.queries) {
            if matches!(query, Query::Read(path) if path == file) {
                self.probes.remove(&probe.name);
            }
        }
    }
}

impl Machine {
    /// Its agent says that a step has asked for a reboot.
    pub fn announce_reboot(&mut self) {
        self.agent.plan.as_mut().unwrap().progress = Some(progress(State::Running, "reboot", ""));
    }

    /// The names of the steps in its journal.
    pub fn steps_done(&self) -> impl Iterator<Item = &String> {
        self.journal.keys()
    }

    /// Whether one of its tasks is at the step of this name.
    pub fn is_running(&self, step: &str) -> bool {
        let mut current = self
            .agent
            .running
            .iter()
            .filter_map(|run| run.steps.get(run.position));
        current.any(|(current, _)| current.name == step)
    }

    /// The position and the name of the step that each of its tasks is at. Another try of the same
    /// task gives the same words.
    pub fn running_steps(&self) -> impl Iterator<Item = String> {
        self.agent.running.iter().filter_map(|run| {
            let (step, _) = run.steps.get(run.position)?;
            Some(format!(
                "{} {}",
                run.position,
                step.name.replace(&run.id, "ID")
            ))
        })
    }

    pub(crate) fn has_uninterruptible_task(&self) -> bool {
        let mut runs = self.agent.running.iter();
        runs.any(|run| run.interruption == Interruption::FinishTask)
    }

    fn delete_transient_files(&mut self, run: &Run) {
        for (step, _) in &run.steps {
            if let Some(Action::File(file)) = &step.action
                && file.transient
            {
                self.disk.remove(&file.path);
            }
        }
    }

    pub(crate) fn assign(&mut self, assignment: Assignment) {
        let probes = &assignment.probes;
        self.agent
            .probes
            .retain(|name, _| probes.iter().any(|probe| probe.name == *name));
        let parse = |probe: &Probe| Query::parse(probe.check.as_ref().unwrap());
        self.agent.queries = probes.iter().map(parse).collect();
        for task in &assignment.tasks {
            if !self.agent.tasks.contains_key(&task.id) {
                let progress = self.begin(task);
                self.agent
                    .tasks
                    .insert(task.id.clone(), task_state(progress));
            }
        }
        self.agent.assignment = assignment;
    }

    fn begin(&mut self, task: &Task) -> Progress {
        if let Some(result) = self.started.get(&task.id) {
            let interrupted = || progress(State::Failed, "task", "the agent stopped");
            return result.clone().unwrap_or_else(interrupted);
        }
        if task.steps.iter().any(|step| step.rule() == Rule::Once) {
            self.started.insert(task.id.clone(), None);
        }
        let steps = task
            .steps
            .iter()
            .map(|step| (step.clone(), Work::parse(step)))
            .collect();
        self.agent.running.push(Run {
            id: task.id.clone(),
            steps,
            interruption: task.effective_interruption(),
            position: 0,
            ticks: 0,
        });
        progress(State::Running, "", "")
    }

    /// Reports the files of a plan that is done which are no longer as that plan left them.
    fn look_for_drift(&mut self) {
        let Some(state) = &mut self.agent.plan else {
            return;
        };
        let differs = |(path, content): &(&String, &String)| self.disk.get(*path) != Some(*content);
        state.drifted = self
            .agent
            .placed
            .iter()
            .filter(differs)
            .map(|it| it.0.clone())
            .collect();
    }

    /// A file that is about to change makes the steps that watch it due.
    fn prepare_to_write(&mut self, plan: &Plan, step: &Step, path: &str, content: &String) {
        if self.disk.get(path) != Some(content) {
            for watcher in plan
                .steps
                .iter()
                .filter(|it| it.watches.contains(&step.name))
            {
                self.journal.remove(&watcher.name);
            }
        }
        self.agent.placed.insert(path.to_owned(), content.clone());
        self.agent.forget_readings_of(path);
    }

    fn is_broken_for(&self, step: &Step) -> bool {
        let Some(Action::Command(command)) = &step.action else {
            return false;
        };
        self.broken
            .is_some_and(|broken| command.argv.iter().any(|word| word == broken))
    }
}

impl World {
    /// One tick of one machine.
    pub(crate) fn run(&mut self, index: usize, now: Time, rng: &mut fastrand::Rng) {
        if !self.machines[index].on {
            return;
        }
        self.distro
            .run_in_background(self, index, Tick { count: 0, now, rng });
        self.machines[index].run_launcher();
        self.tend_certificates(index);
        self.run_keepalived(index);
        self.apply_plan(index, now, rng);
        if now.0.is_multiple_of(DRIFT_INTERVAL_MS) {
            self.machines[index].look_for_drift();
        }
        let running_before = self.machines[index].agent.running.len();
        self.run_tasks(index, now, rng);
        let agent = &mut self.machines[index].agent;
        // Every probe is sampled again when a task has ended.
        if agent.running.len() < running_before {
            agent.sampled.clear();
        }
        self.sample_probes(index, now);
    }

    fn apply_plan(&mut self, index: usize, now: Time, rng: &mut fastrand::Rng) {
        let agent = &mut self.machines[index].agent;
        let Some(plan) = &agent.assignment.plan else {
            return;
        };
        if agent
            .plan
            .as_ref()
            .is_some_and(|state| state.digest == plan.digest)
        {
            return;
        }
        let plan = plan.clone();
        agent.placed.clear();
        let mut outcome = progress(State::Done, "", "");
        for step in &plan.steps {
            let machine = &mut self.machines[index];
            if machine.launcher.is_on_trial() && machine.launcher.new_agent_fails_its_plan {
                outcome = progress(State::Failed, &step.name, "the agent is broken");
                break;
            }
            let is_spent = step.rule() == Rule::OnChange
                && machine.journal.get(&step.name) == Some(&step.fingerprint);
            if is_spent || matches!(step.action, Some(Action::Keep(_))) {
                continue;
            }
            let work = Work::parse(step);
            if let Work::Write { path, content } = &work {
                machine.prepare_to_write(&plan, step, path, content);
            }
            let tick = Tick { count: 0, now, rng };
            if let StepState::Failed(detail) = self.perform(index, step, &work, tick) {
                outcome = progress(State::Failed, &step.name, &detail);
                break;
            }
            let machine = &mut self.machines[index];
            if matches!(work, Work::Remove(_)) {
                machine.journal.remove(&step.name);
                continue;
            }
            machine
                .journal
                .insert(step.name.clone(), step.fingerprint.clone());
            if step.impact() >= Impact::Restart && step.rule() == Rule::OnChange {
                machine.disruptions += 1;
            }
            if step.name == "requested:command:reboot" {
                return self.reboot(index);
            }
        }
        self.machines[index].agent.plan = Some(PlanState {
            digest: plan.digest,
            progress: Some(outcome),
            ..PlanState::default()
        });
    }

    fn run_tasks(&mut self, index: usize, now: Time, rng: &mut fastrand::Rng) {
        for mut run in std::mem::take(&mut self.machines[index].agent.running) {
            let state = self.advance(index, &mut run, now, rng);
            let progress = state.progress.clone().unwrap();
            let machine = &mut self.machines[index];
            machine.agent.tasks.insert(run.id.clone(), state);
            if matches!(progress.state(), State::Running | State::Waiting) {
                machine.agent.running.push(run);
                continue;
            }
            machine.delete_transient_files(&run);
            if let Some(result) = machine.started.get_mut(&run.id) {
                *result = Some(progress);
            }
        }
        let Agent {
            tasks,
            assignment,
            running,
            ..
        } = &mut self.machines[index].agent;
        tasks.retain(|id, _| {
            assignment.tasks.iter().any(|task| task.id == *id)
                || running.iter().any(|run| run.id == *id)
        });
    }

    /// Takes a random number of steps, so that a crash can fall between any two.
    fn advance(
        &mut self,
        index: usize,
        run: &mut Run,
        now: Time,
        rng: &mut fastrand::Rng,
    ) -> TaskState {
        while let Some((step, work)) = run.steps.get(run.position) {
            let machine = &self.machines[index];
            let at_step = |state, detail: &str| task_state(progress(state, &step.name, detail));
            if let Work::Read(path) = work {
                let mut state = task_state(progress(State::Done, "", ""));
                state.output = machine.disk.get(path).map(Secret::new);
                return state;
            }
            // A task that has left the assignment stops at a wait or a transfer, whatever its rule.
            let may_stop = matches!(
                work,
                Work::Wait(..) | Work::Drain(_) | Work::Download { .. }
            ) || run.interruption == Interruption::Abort
                || (run.ticks == 0 && run.interruption == Interruption::FinishStep);
            if may_stop && !machine.agent.is_assigned(&run.id) {
                return at_step(State::Failed, "withdrawn");
            }
            let dawdles = !self.is_steady && rng.u8(..4) == 0;
            if dawdles && !matches!(work, Work::Drain(_)) {
                return at_step(State::Running, "");
            }
            match self.perform(
                index,
                step,
                work,
                Tick {
                    count: run.ticks,
                    now,
                    rng,
                },
            ) {
                StepState::Done => {
                    run.position += 1;
                    run.ticks = 0;
                    if self.takes_single_steps && run.position < run.steps.len() {
                        return at_step(State::Running, "");
                    }
                }
                StepState::Busy => {
                    run.ticks += 1;
                    return at_step(State::Running, "");
                }
                StepState::Waiting(why) => return at_step(State::Waiting, &why),
                StepState::Failed(detail) => return at_step(State::Failed, &detail),
            }
        }
        let mut state = task_state(progress(State::Done, "", ""));
        for (step, work) in &run.steps {
            if let Work::Run(Command::SendOverRdma { rail, peer }) = work {
                let stdout = self.send_over_rdma(index, *rail, *peer);
                state.result = Some(hardware::result_with_output(&step.name, stdout));
            }
        }
        state
    }

    fn perform(&mut self, index: usize, step: &Step, work: &Work, tick: Tick) -> StepState {
        let machine = &mut self.machines[index];
        if machine.disk.contains_key(&step.unless_exists) {
            return StepState::Done;
        }
        if machine.is_broken_for(step) {
            return StepState::Failed("exit status 1\nit is broken".into());
        }
        match work {
            Work::Write { path, content } => {
                machine.disk.insert(path.clone(), content.clone());
            }
            Work::Move { from, to } => machine.move_files(from, to),
            // A download's content is its URL, from which a program's release can be told.
            Work::Fetch { url, path } => {
                machine.disk.insert(path.clone(), url.clone());
            }
            Work::Download { digest, path } => return machine.download(*digest, path, tick.count),
            Work::DownloadAgent => {
                if machine.launcher.failing_downloads > 0 {
                    machine.launcher.failing_downloads -= 1;
                    return StepState::Failed("the connection was lost".into());
                }
            }
            Work::Upload(upload) => return machine.upload(upload, tick.count),
            Work::Unpack { archive, program } => {
                machine
                    .disk
                    .insert(program.clone(), machine.disk[archive].clone());
            }
            Work::Run(Command::DeleteFolder(folder)) => {
                machine.delete_folder(folder);
                machine.resets += u32::from(folder.starts_with("/var/lib/muster-set-aside/"));
            }
            Work::Run(Command::SendOverRdma { .. }) if tick.count < TEST_TICKS => {
                return StepState::Busy;
            }
            Work::Run(Command::InstallAgent(program, upgrade)) => {
                machine.launcher.install(*program, *upgrade);
            }
            Work::Run(Command::ConfirmAgent { after_seconds }) => {
                if tick.count * TICK_MS < after_seconds * 1000 {
                    return StepState::Busy;
                }
                machine.launcher.confirm();
            }
            Work::Run(Command::Inert | Command::SendOverRdma { .. })
            | Work::Read(_)
            | Work::Nothing => {}
            Work::Run(Command::Kubectl(_, request)) => return self.write_to_api(index, request),
            Work::Run(Command::Certificates(command)) => {
                return self.run_certificate_command(index, command, tick.count);
            }
            Work::Run(command) => return self.distro.run(self, index, command, tick),
            Work::Service(verb) => return self.distro.control(self, index, *verb),
            Work::Remove(path) => drop(machine.disk.remove(path)),
            Work::StopHaproxy => machine.stop_haproxy(),
            Work::Keepalived(verb) => machine.control_keepalived(*verb),
            Work::ReloadHaproxy => self.reload_haproxy(index),
            Work::RemoveMember(id) => return self.remove_member_through(index, *id),
            Work::Drain(node) => return self.drain(index, node),
            Work::Wait(query, wait) => return self.wait(index, query, wait, tick.count),
        }
        StepState::Done
    }

    fn wait(&self, index: usize, query: &Query, wait: &WaitStep, ticks: u32) -> StepState {
        let value = self.check(index, query);
        if value.outcome() == Outcome::Found && (!wait.needs_success || value.http_status == 200) {
            return StepState::Done;
        }
        let service = &self.machines[index].service;
        if !wait.service.is_empty() && service.exits >= MOST_EXITS {
            return StepState::Failed(format!("{} keeps exiting", wait.service));
        }
        if ticks * TICK_MS > wait.timeout_seconds * 1000 {
            return StepState::Failed(wait.reason.clone());
        }
        StepState::Busy
    }

    /// Each probe is sampled at its own pace or on its cue, and at once when it is changed.
    fn sample_probes(&mut self, index: usize, now: Time) {
        // The machines do not all sample in the same tick.
        let tick = now.0 / u64::from(TICK_MS) + index as u64;
        let has_passed = |interval_ms: u32| tick.is_multiple_of(u64::from(interval_ms / TICK_MS));
        for position in 0..self.machines[index].agent.queries.len() {
            let agent = &self.machines[index].agent;
            let probe = &agent.assignment.probes[position];
            let query = &agent.queries[position];
            let is_changed = agent.sampled.get(&probe.name) != Some(probe);
            let is_due = match (agent.probes.get(&probe.name), &probe.cue) {
                (None, _) => true,
                (Some(last), Some(cue)) if last.outcome() == Outcome::Found => {
                    has_passed(cue.quiet_ms) || self.check(index, query).text != last.text
                }
                (Some(_), _) => has_passed(probe.interval_ms),
            };
            if !is_changed && !is_due {
                continue;
            }
            let mut value = self.check(index, query);
            if probe.heartbeat {
                value.sample = now.0;
            }
            let Agent {
                assignment,
                probes,
                sampled,
                ..
            } = &mut self.machines[index].agent;
            let probe = &assignment.probes[position];
            probes.insert(probe.name.clone(), value);
            if is_changed {
                sampled.insert(probe.name.clone(), probe.clone());
            }
        }
    }

    /// etcd gives these with or without a quorum.
    fn etcd_metrics(&self, machine: &Machine) -> Option<Response> {
        let revision = self.applied_by(machine)?.revision;
        let metric = format!("etcd_debugging_mvcc_current_revision {revision}\n");
        self.runs_control_plane(machine)
            .then(|| Response::ok(metric))
    }

    fn lets_connect(&self, from: &Machine, to: SocketAddr) -> bool {
        let lets_pass =
            |machine: &Machine| machine.on && !machine.dropped_ports.contains(&to.port());
        let has_address =
            |it: &&Machine| it.address == to.ip() || it.floating_address() == Some(to.ip());
        lets_pass(from) && self.machines.iter().filter(has_address).any(lets_pass)
    }

    /// The machine goes down and comes up again at once.
    fn reboot(&mut self, index: usize) {
        if self.served_by(&self.machines[index]).is_some() {
            invariants::check_control_plane_restart(self, index);
        }
        let machine = &mut self.machines[index];
        machine.cut_power();
        machine.on = true;
    }

    fn check(&self, index: usize, query: &Query) -> ProbeValue {
        let machine = &self.machines[index];
        let mut value = ProbeValue::default();
        let text = match query {
            Query::Exists(path) => machine.disk.contains_key(path).then(String::new),
            Query::Read(path) => machine.disk.get(path).cloned(),
            Query::AlwaysFound | Query::Run(Command::Inert) => Some(String::new()),
            Query::Run(Command::Kubectl(credentials, request)) => {
                self.ask_api(index, *credentials, request)
            }
            Query::Run(Command::Certificates(CertificateCommand::List { marker, files })) => {
                Some(self.list_certificates(machine, marker, files))
            }
            Query::Run(Command::SayIfKeepalivedIsStopped) => match machine.keepalived.config {
                Some(_) => Some(String::new()),
                None => Some("stopped\n".to_owned()),
            },
            Query::KernelLog => Some(machine.read_kernel_log()),
            Query::Run(Command::HealthCheck) => Some(machine.hardware.check_output.clone()),
            Query::Run(Command::DiscoverFabric) => Some(machine.hardware.fabric_map.clone()),
            Query::Run(Command::DescribeAgent) => Some(machine.launcher.describe()),
            Query::Run(Command::Diagnose) => Some(machine.faults.clone()),
            Query::Run(Command::TellTime) => {
                Some((self.issuer.now.0 / 1000 + machine.clock_offset).to_string())
            }
            Query::Run(command) => self.distro.output(machine, command),
            Query::Connect(address) => {
                let is_open = self.lets_connect(machine, *address);
                if !is_open {
                    value.set_connect_failure(ConnectFailure::TimedOut);
                }
                is_open.then(String::new)
            }
            Query::Http(request) => {
                let response = match request {
                    Request::EtcdMetrics => self.etcd_metrics(machine),
                    _ => self.distro.respond(self, index, *request),
                };
                value.http_status = response.as_ref().map_or(0, |response| response.status);
                response.map(|response| response.body)
            }
        };
        value.set_outcome(match (&text, query) {
            (Some(_), _) => Outcome::Found,
            (None, Query::Run(_)) => Outcome::Error,
            (None, _) => Outcome::Absent,
        });
        value.text = text.unwrap_or_default();
        value
    }
}

//! An operator's commands, and an operator who runs whatever `explain` suggests.

use muster_core::model::{Operation, Request, Snapshot};
use muster_core::planner::{Declined, RestoreSource, Selection};
use muster_proto::NodeName;

use crate::Sim;

impl Sim {
    /// `muster apply`, with [`Self::spec`].
    pub(crate) fn apply(&mut self) -> Result<(), Declined> {
        self.operate(|planner, spec, now| planner.apply(spec, Default::default(), false, now))?;
        Ok(())
    }

    /// What `--yes` adds to `muster apply`.
    pub(crate) fn consent(&mut self) {
        self.operate(|planner, _, _| planner.allow_disruption());
    }

    /// `muster snapshot save`, which returns the snapshot's name before it has been saved.
    pub fn request_snapshot(&mut self) -> Result<String, Declined> {
        let mut rng = self.rng.fork();
        self.operate(|planner, _, now| planner.save_snapshot(now, &mut |bytes| rng.fill(bytes)))
    }

    /// The same, and waits for it.
    pub fn save_snapshot(&mut self) -> Result<Snapshot, Declined> {
        let name = self.request_snapshot()?;
        self.run_until(120, |sim| sim.snapshot_answers.contains_key(&name));
        self.snapshot_answers.remove(&name).unwrap()?;
        let mut snapshots = self.archive.snapshots.iter();
        Ok(snapshots.find(|it| it.name == name).unwrap().clone())
    }

    /// Whether `cluster restore` and `cluster recover` would still wait for the servers' reports.
    pub(crate) fn awaits_servers(&self) -> bool {
        self.planner.as_ref().unwrap().awaits_servers(self.clock())
    }

    /// `muster cluster restore` or `muster cluster recover`, confirmed. Returns what the operator
    /// was told would be lost.
    pub fn bring_back(&mut self, source: &RestoreSource) -> Result<String, Declined> {
        if self.awaits_servers() {
            self.run_until(60, |sim| !sim.awaits_servers());
        }
        self.operate(|planner, _, now| {
            let preview = planner.preview_restore(source, now)?;
            planner.restore_cluster(source, preview.confirmation, now)?;
            Ok(preview.consequences.join(" "))
        })
    }

    /// `muster node reboot`, `restart` or `drain`.
    pub fn request(
        &mut self,
        operation: Operation,
        selection: &Selection,
    ) -> Result<String, Declined> {
        let request = Request {
            operation,
            evicts_pods: true,
        };
        self.operate(|planner, _, now| planner.request(selection, request, now))
    }

    /// `muster node resume`.
    pub fn resume(&mut self, selection: &Selection) -> Result<String, Declined> {
        self.operate(|planner, _, now| planner.resume(selection, now))
    }

    /// Each command that is suggested for any node, without its comment.
    pub fn advice(&self) -> Vec<String> {
        let Some(planner) = &self.planner else {
            return Vec::new();
        };
        let mut commands = Vec::new();
        for node in self.status().nodes {
            let explanation = planner
                .explain(&node.name.parse().unwrap(), self.clock())
                .unwrap();
            let command = explanation
                .command
                .split('#')
                .next()
                .unwrap()
                .trim()
                .to_owned();
            if !command.is_empty() && !commands.contains(&command) {
                commands.push(command);
            }
        }
        commands
    }

    /// A command may be declined. Where the refusal says how to insist, the operator does.
    /// Returns the commands that were run.
    pub fn follow_advice(&mut self) -> Vec<String> {
        let commands = self.advice();
        for command in &commands {
            let words = Vec::from_iter(command.split(' '));
            let name = |word: &str| word.parse::<NodeName>().unwrap();
            let mut rng = self.rng.fork();
            let mut random = |bytes: &mut [u8]| rng.fill(bytes);
            let _declined = self.operate(|planner, spec, now| match words[1..] {
                ["node", "approve", node] => planner.approve(&name(node), None, now).err(),
                ["node", "retry", node] => planner.retry(&name(node), now).err(),
                ["node", "reset", node] => planner.reset(&name(node), true, now, &mut random).err(),
                ["node", "remove", node] => planner
                    .remove(&name(node), None, false, now, &mut random)
                    .err(),
                ["certs", "renew", ref nodes @ ..] => {
                    let names = Vec::from_iter(nodes.iter().copied().map(name));
                    planner.renew_certificates(&names, now).err()
                }
                ["cluster", "refound"] => planner.refound().err(),
                ["apply", ref flags @ ..] => planner
                    .apply(spec, Default::default(), flags == ["--found"], now)
                    .err(),
                ["node", "restart", node] => {
                    let request = Request {
                        operation: Operation::Restart,
                        evicts_pods: true,
                    };
                    planner
                        .request(&Selection::Nodes([name(node)].into()), request, now)
                        .err()
                }
                ["plan" | "wait"] | ["logs" | "exec" | "explain", ..] => None,
                _ => panic!("the operator does not know `{command}`"),
            });
        }
        commands
    }
}

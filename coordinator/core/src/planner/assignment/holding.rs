//! Keeps every change that would disrupt a running node from it. The node's own journal says what
//! was last released to it, so this also holds after the loss of the store.

use std::collections::BTreeMap;

use muster_proto::Digest;
use muster_proto::v1::{Impact, Rule, Step};

use crate::model::{DiskEpoch, Membership};
use crate::planner::context::{Context, EnrolledNode};
use crate::render::{haproxy, step};
use crate::spec::Role;

/// Each step's fingerprint when it last ran, by the step's name.
type Journal = BTreeMap<String, String>;

/// Whether a restart or a reboot of the node would cost the cluster anything.
pub(crate) fn is_running(cx: &Context, node: EnrolledNode) -> bool {
    // A load balancer is in no cluster, and yet in its data path.
    let was_serving = node.record.returning && node.journal_has(haproxy::RELOAD);
    let is_serving = node.pool.has(Role::LoadBalancer) && (node.record.was_ready || was_serving);
    let is_restoring = matches!(node.membership(), Membership::Joining { .. })
        && matches!(node.observed().epoch, Some(DiskEpoch::Restoring(_)));
    is_serving || is_restoring || cx.jobs.of_node(node.name).is_some() || node.has_joined()
}

fn is_disruptive(step: &Step) -> bool {
    step.impact() >= Impact::Restart
}

/// The names of the disruptive steps that the agent would run.
pub(super) fn to_hold(steps: &[Step], journal: &Journal) -> Vec<String> {
    let is_due = |step: &&Step| match journal.get(&step.name) {
        Some(done) => *done != step.fingerprint && step.rule() != Rule::Once,
        None => true,
    };
    let disruptive = steps.iter().filter(|step| is_disruptive(step));
    disruptive
        .filter(is_due)
        .map(|step| step.name.clone())
        .collect()
}

pub(super) fn hold(steps: &mut [Step], held: &[String]) {
    for step in steps.iter_mut().filter(|step| is_disruptive(step)) {
        // Writing a file again that was changed by hand must not set off a restart that watches it.
        step.watches.clear();
        if held.contains(&step.name) {
            *step = step::keep(step);
        }
    }
}

/// The digest of the disruptive steps as the node has them: a held one counts as it last ran.
pub(super) fn released_settings(steps: &[Step], held: &[String], journal: &Journal) -> Digest {
    let mut fingerprints = String::new();
    for step in steps.iter().filter(|step| is_disruptive(step)) {
        let released = if held.contains(&step.name) {
            journal.get(&step.name)
        } else {
            Some(&step.fingerprint)
        };
        fingerprints.extend(released.map(String::as_str));
    }
    Digest::of(fingerprints)
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::step::Action;

    use super::*;

    fn steps(fingerprint: &str) -> Vec<Step> {
        let step = |name: &str, impact: Impact, rule: Rule| Step {
            name: name.to_owned(),
            fingerprint: fingerprint.to_owned(),
            impact: impact.into(),
            rule: rule.into(),
            ..Step::default()
        };
        vec![
            step("harmless", Impact::None, Rule::OnChange),
            step("restart", Impact::Restart, Rule::OnChange),
            step("reboot once", Impact::Reboot, Rule::Once),
        ]
    }

    #[test]
    fn only_a_disruptive_step_that_would_run_is_held_and_the_settings_stay_as_they_were() {
        let journal = steps("old")
            .into_iter()
            .map(|step| (step.name, step.fingerprint))
            .collect();
        assert!(to_hold(&steps("old"), &journal).is_empty());

        let mut new = steps("new");
        let held = to_hold(&new, &journal);
        assert_eq!(held, ["restart"]);
        assert_eq!(
            released_settings(&new[..2], &held, &journal),
            released_settings(&steps("old")[..2], &[], &journal)
        );
        hold(&mut new, &held);
        assert!(matches!(new[1].action, Some(Action::Keep(_))));
    }
}

//! Takes a new spec, unless it asks for what cannot be done to the cluster as it stands.

mod differences;
pub(super) mod frozen;
mod guards;
mod overrides;
pub(crate) mod risks;

use muster_proto::v1::ApplyResponse;

use super::actions::Action;
use super::assignment::stamps;
use super::jobs::{self, Owner};
use super::operations::consent::{self, Consented};
use super::{Context, Declined, Planner};
use crate::model::{Change, Inputs, Intent, Provenance, Time};
use crate::spec::Spec;

impl Planner {
    /// `spec` must have passed [`crate::check_with`]. `found` waives the count of etcd nodes.
    pub fn apply(
        &mut self,
        spec: Spec,
        inputs: Inputs,
        found: bool,
        now: Time,
    ) -> Result<ApplyResponse, Declined> {
        self.apply_with(spec, inputs, Provenance::default(), found, now)
    }

    /// The same, with what the history is to say of the spec. Its time and changed keys are
    /// filled in here.
    pub fn apply_with(
        &mut self,
        spec: Spec,
        inputs: Inputs,
        provenance: Provenance,
        found: bool,
        now: Time,
    ) -> Result<ApplyResponse, Declined> {
        let cx = &mut self.context;
        guards::check_pools(cx, &spec)?;
        guards::check_floating_is_free(cx, &spec)?;
        // Whoever rebuilt a coordinator with the wrong spec must be able to correct it.
        let may_be_wrong_spec = cx.formation.is_adopted() || cx.identity().is_none();
        // Before a restore, it is the snapshot that the spec must agree with.
        if cx.formation.awaits_restore() || (may_be_wrong_spec && servers_differ_from_spec(cx)) {
            cx.formation.fix_endpoint(None);
        } else {
            guards::check_cluster(cx, &spec, &inputs)?;
        }
        cx.formation.set_count_waived(found);

        let changed_keys = differences::changed_keys(cx.config.applied(), &spec, &inputs);
        let changed =
            spec != *cx.spec() || inputs != *cx.config.inputs() || cx.config.generation() == 0;
        self.renew_stamp(now);
        if changed {
            let provenance = Provenance {
                at: now,
                changed_keys: changed_keys.clone(),
                ..provenance
            };
            self.take_spec(spec, inputs, provenance, now);
        } else if provenance.rollback_to.is_none() {
            self.take_set_keys(provenance.set_keys);
        }
        Ok(ApplyResponse {
            generation: self.context.config.generation(),
            changed,
            changed_keys,
        })
    }

    /// Each `apply` gets a stamp, whether or not it changes the spec.
    fn renew_stamp(&mut self, now: Time) {
        if stamps::store_is_behind(&self.context) {
            // What an operator agreed to before the store went back may have been spent since.
            self.run(|cx, _| consent::withdraw_all(cx), now);
            self.context.config.overtake_stamps(now);
        } else {
            self.context.config.renew_stamp(now);
        }
        self.context.fleet.invalidate_all();
    }

    /// The spec is the same when an operator has moved a value from a `--set` into the file.
    fn take_set_keys(&mut self, set_keys: Vec<String>) {
        let config = &mut self.context.config;
        if config.applied().provenance.set_keys != set_keys {
            config.replace_set_keys(set_keys);
            let applied = Box::new(config.applied().clone());
            self.decision.changes.push(Change::Applied(applied));
        }
    }

    fn take_spec(&mut self, spec: Spec, inputs: Inputs, provenance: Provenance, now: Time) {
        let cx = &mut self.context;
        let consented = Consented::of(cx);
        if spec.endpoint_role() != cx.spec().endpoint_role() {
            cx.formation.fix_endpoint(None);
        }
        let old = &cx.spec().kubernetes;
        if spec.kubernetes.distro != old.distro || spec.kubernetes.start != old.start {
            cx.formation.withdraw_grant();
        }
        cx.config.replace_spec(spec, inputs, provenance);
        cx.rosters.follow_spec(cx.config.applied());
        self.decision
            .changes
            .push(Change::Applied(Box::new(cx.config.applied().clone())));
        self.run(|cx, _| give_another_chance(cx), now);

        // No plan may be made from the new spec and the old view. It could look as if nothing were
        // due.
        self.update_view(now);
        self.update_rosters();
        self.run(|cx, _| consented.withdraw_outdated(cx), now);
    }

    /// Refuses a spec that was written against another than the one that is applied now.
    pub fn expect_generation(
        &self,
        generation: u64,
        spec: &Spec,
        inputs: &Inputs,
    ) -> Result<(), Declined> {
        let config = &self.context.config;
        if generation == config.generation() || (spec == config.spec() && inputs == config.inputs())
        {
            return Ok(());
        }
        Err(Declined(format!(
            "someone has applied spec {} since spec {generation}, which this was compared with; \
             look at `muster plan` again",
            config.generation()
        )))
    }

    /// Refuses a spec that needs consent though it restarts nothing. This is for an `apply` that
    /// comes without consent.
    pub fn refuse_risks(&self, new: &Spec) -> Result<(), Declined> {
        let risks = risks::of(&self.context, new);
        if risks.is_empty() {
            return Ok(());
        }
        Err(Declined(format!(
            "{} Add --yes if you mean that.",
            risks.join(" ")
        )))
    }
}

/// A new spec is the usual way to mend a failure, so it clears them all.
fn give_another_chance(cx: &Context) -> Vec<Action> {
    let mut actions = vec![
        Action::WatchClosely,
        Action::SetFailure(Owner::Addons, None),
    ];
    for name in cx.fleet.names() {
        actions.push(jobs::node::clear_failure(name));
        // A restart may be waiting for what the old spec will never bring about.
        if matches!(cx.jobs.intent_of_node(name), Some(Intent::Restart { .. })) {
            actions.push(Action::EndJob(Owner::Node(name.clone())));
        }
    }
    actions
}

/// Whether a change is held from a server that is in a cluster.
pub(super) fn servers_differ_from_spec(cx: &Context) -> bool {
    let mut members = cx.infrastructure().filter(|node| node.has_joined());
    members.any(|node| {
        node.planned()
            .is_some_and(|planned| !planned.held.is_empty())
    })
}

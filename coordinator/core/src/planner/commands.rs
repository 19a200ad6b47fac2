//! The operators' commands, other than `apply`. Each is decided by a rule, and carried out here.

use std::collections::BTreeSet;
use std::net::IpAddr;

use muster_proto::NodeName;
use muster_proto::v1::NodeStatus;

use super::actions::Action;
use super::admission::approval;
use super::context::EnrolledNode;
use super::formation::founding;
use super::jobs::{self, Owner};
use super::membership::cleanups::Cleanups;
use super::operations::consent;
use super::operations::removal::{self, Confirmation};
use super::operations::steps::Drain;
use super::operations::unreachable::{self, Certainty};
use super::operations::{renewal, requests};
use super::{Declined, Planner, Random, Selection, agent_upgrade, fabric_tests};
use crate::model::AgentRelease;
use crate::model::{Request, Revision, Revocation, SigningRequest, TestRequest, Time};

/// What a command does, and what the operator is told.
pub(crate) struct Answer {
    pub message: String,
    actions: Vec<Action>,
}

impl Answer {
    pub fn new(message: String, actions: impl Into<Vec<Action>>) -> Self {
        Self {
            message,
            actions: actions.into(),
        }
    }
}

impl Planner {
    fn carry_out(&mut self, answer: Answer, now: Time) -> String {
        self.execute(answer.actions, now);
        answer.message
    }

    fn known_node(&self, name: &NodeName) -> Result<EnrolledNode<'_>, Declined> {
        self.context
            .node(name)
            .ok_or_else(|| Declined::unknown_node(name))
    }

    /// Lets a pending machine in, whatever its pool's limits, or undoes a removal that has not
    /// happened yet. `address` picks among machines of one name.
    pub fn approve(
        &mut self,
        name: &NodeName,
        address: Option<IpAddr>,
        now: Time,
    ) -> Result<String, Declined> {
        let answer = approval::approve(&self.context, name, address, now)?;
        Ok(self.carry_out(answer, now))
    }

    /// A working member is drained and stopped first. Any other node is revoked at once.
    pub fn remove(
        &mut self,
        name: &NodeName,
        address: Option<IpAddr>,
        drain: bool,
        now: Time,
        random: Random,
    ) -> Result<String, Declined> {
        let drain = if drain { Drain::First } else { Drain::Skip };
        let answer = removal::remove(&self.context, name, address, drain, now, random)?;
        Ok(self.carry_out(answer, now))
    }

    /// A silent agent is not a dead machine, unless the operator is `sure`.
    pub fn remove_if_offline(
        &mut self,
        name: &NodeName,
        sure: bool,
        now: Time,
    ) -> Result<String, Declined> {
        let certainty = if sure {
            Certainty::Gone
        } else {
            Certainty::Unsure
        };
        let node = self.known_node(name)?;
        let answer =
            unreachable::remove(&self.context, node, certainty, Revocation::Deliberate, now)?;
        Ok(self.carry_out(answer, now))
    }

    /// Removes a dead node, unless it is another machine than the one that the caller has `seen`.
    pub fn prune(
        &mut self,
        name: &NodeName,
        seen: Option<&NodeStatus>,
        now: Time,
    ) -> Result<String, Declined> {
        let answer = unreachable::prune(&self.context, self.known_node(name)?, seen, now)?;
        Ok(self.carry_out(answer, now))
    }

    /// Deletes a node's Kubernetes data, after which it joins afresh. For a working member that
    /// must be `confirmed`, and it leaves first.
    pub fn reset(
        &mut self,
        name: &NodeName,
        confirmed: bool,
        now: Time,
        random: Random,
    ) -> Result<String, Declined> {
        let confirmation = if confirmed {
            Confirmation::Given
        } else {
            Confirmation::Missing
        };
        let answer = removal::reset(
            &self.context,
            self.known_node(name)?,
            confirmation,
            now,
            random,
        )?;
        Ok(self.carry_out(answer, now))
    }

    pub fn retry(&mut self, name: &NodeName, now: Time) -> Result<String, Declined> {
        // The time is part of the plan, which must differ even if the clock has not advanced.
        let retried = now.max(Time(self.known_node(name)?.record.retried.0 + 1));
        self.context
            .fleet
            .edit(name, |record| record.retried = retried);
        self.execute([jobs::node::clear_failure(name)], now);
        Ok(format!(
            "whatever has failed on {name} is tried again, and its files are put right"
        ))
    }

    /// Has nodes rebooted, restarted or drained, each in its turn.
    pub fn request(
        &mut self,
        selection: &Selection,
        request: Request,
        now: Time,
    ) -> Result<String, Declined> {
        let answer = requests::commands::request(&self.context, selection, request, now)?;
        Ok(self.carry_out(answer, now))
    }

    /// Ends the maintenance of nodes, and clears their hardware faults.
    pub fn resume(&mut self, selection: &Selection, now: Time) -> Result<String, Declined> {
        let answer = requests::commands::resume(&self.context, selection)?;
        Ok(self.carry_out(answer, now))
    }

    /// Has the RDMA ports of these nodes tested, or those of all pools that have a test.
    pub fn test_fabric(
        &mut self,
        selection: Option<&Selection>,
        request: TestRequest,
        now: Time,
    ) -> Result<String, Declined> {
        let answer = fabric_tests::commands::test(&self.context, selection, request)?;
        Ok(self.carry_out(answer, now))
    }

    pub fn cancel_fabric_tests(&mut self, now: Time) -> String {
        let answer = fabric_tests::commands::cancel(&self.context);
        self.carry_out(answer, now)
    }

    /// Makes this the agent of every node but the skipped ones, now and later.
    pub fn upgrade_agents(
        &mut self,
        release: AgentRelease,
        skipped: BTreeSet<NodeName>,
        now: Time,
    ) -> Result<String, Declined> {
        let answer = agent_upgrade::commands::upgrade(&self.context, release, skipped, now)?;
        Ok(self.carry_out(answer, now))
    }

    pub fn cancel_agent_upgrade(&mut self, now: Time) -> String {
        self.carry_out(agent_upgrade::commands::cancel(), now)
    }

    pub fn cancel_rollout(&mut self, now: Time) -> String {
        let answer = requests::commands::cancel(&self.context, now);
        self.carry_out(answer, now)
    }

    /// Has the certificates of these nodes renewed, or those of all if there are no `names`.
    pub fn renew_certificates(
        &mut self,
        names: &[NodeName],
        now: Time,
    ) -> Result<String, Declined> {
        let answer = renewal::commands::renew(&self.context, names, now)?;
        Ok(self.carry_out(answer, now))
    }

    pub fn cancel_renewals(&mut self, now: Time) -> String {
        let answer = renewal::commands::cancel(&self.context, now);
        self.carry_out(answer, now)
    }

    /// Gives consent to the disruption that the spec just applied takes on every connected node,
    /// and to this release's corrections of rendered files.
    pub fn allow_disruption(&mut self) {
        let everyone = self.context.fleet.names().cloned().collect();
        self.allow_disruption_of(&everyone);
    }

    /// The same for an operator who was shown only these nodes.
    pub fn allow_disruption_of(&mut self, shown: &BTreeSet<NodeName>) {
        let cx = &mut self.context;
        if cx.config.consented_revision() < Revision::LATEST {
            cx.config.consent_to_corrections();
            cx.fleet.invalidate_all();
        }
        self.run(|cx, _| consent::give(cx, shown.iter()), self.last_tick);
    }

    /// Asks a server for the admin kubeconfig. It comes in a later decision, under the returned id.
    pub fn fetch_kubeconfig(&mut self, now: Time, random: Random) -> Result<String, Declined> {
        self.ask_for_kubeconfig(None, now, random)
    }

    /// The same for one person's kubeconfig, which comes without its private key.
    pub fn issue_kubeconfig(
        &mut self,
        request: SigningRequest,
        now: Time,
        random: Random,
    ) -> Result<String, Declined> {
        self.ask_for_kubeconfig(Some(request), now, random)
    }

    fn ask_for_kubeconfig(
        &mut self,
        request: Option<SigningRequest>,
        now: Time,
        random: Random,
    ) -> Result<String, Declined> {
        let job = jobs::kubeconfig::new_job(&self.context, request, now, random)?;
        let id = job.id.clone();
        self.execute([Action::StartJob(Owner::Kubeconfig(id.clone()), job)], now);
        Ok(id)
    }

    /// Gives up a cluster whose servers are all lost, so that a new one may be founded.
    pub fn refound(&mut self) -> Result<String, Declined> {
        let cx = &self.context;
        let lost = founding::lost_clusters(cx)?;

        let mut actions = vec![
            Action::EndJob(Owner::Cluster),
            Action::EndJob(Owner::Addons),
        ];
        actions.extend(
            cx.cleanups
                .iter()
                .map(|(name, _)| Action::FinishRemoval(name.clone())),
        );
        for name in cx.fleet.names() {
            actions.push(Action::EndJob(Owner::Node(name.clone())));
            actions.push(jobs::node::clear_failure(name));
        }
        let in_steps = cx.operations.nodes_in_steps();
        actions.extend(in_steps.map(|name| Action::SetRolloutStep(name.clone(), None)));
        self.execute(actions, self.last_tick);

        let cx = &mut self.context;
        cx.formation.abandon(lost);
        cx.restorations.replace(None);
        cx.config.forget_cluster();
        cx.addons.forget_cluster();
        cx.credentials.clear();
        cx.cleanups = Cleanups::default();
        cx.node_list.forget();
        cx.fleet.invalidate_all();
        cx.fleet.wake_blocked();
        Ok("the old cluster is given up; nodes that still hold its data wait for `muster node reset`"
            .to_owned())
    }
}

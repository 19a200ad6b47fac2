//! Makes the moves that are due: each node's own at once, and the observer's one at a time.

use std::collections::BTreeSet;

use muster_proto::NodeName;

use super::actions::Action;
use super::context::{Context, EnrolledNode};
use super::jobs::cluster::Requests;
use super::membership::cleanups;
use super::operations::{removal, steps};
use super::standing::{self, Halt, Move, Standing, condition};
use super::{Planner, Random, hooks, jobs};
use crate::model::{Credential, Intent, Reason, Revocation, Time};
use crate::spec::Role;

impl Planner {
    /// Looks at the nodes that have news, and at the few whose moves depend on one another. A move
    /// is carried out before the next node is looked at, so that no two servers get the same leave.
    pub(super) fn dispatch(&mut self, mut names: BTreeSet<NodeName>, now: Time, random: Random) {
        names.append(&mut self.context.fleet.take_woken());
        names.extend(self.context.fleet.infrastructure().cloned());
        names.extend(self.context.operations.nodes_in_steps().cloned());

        let mut requests = Requests::default();
        for name in names {
            let cx = &self.context;
            let Some(node) = cx.node(&name).filter(|node| node.is_connected()) else {
                continue;
            };
            let standing = standing::of(cx, node, now);
            let condition = condition::of_standing(cx, node, &standing, now);
            let is_blocked = waits_for_cluster(&standing);
            let actions = match standing {
                Standing::Due(next) => make_move(cx, node, next, &mut requests, now, random),
                _ if has_reached_goal(&standing) && !cx.operations.is_in_maintenance(&name) => {
                    hooks::note_ready(cx, node).into_iter().collect()
                }
                Standing::Ready | Standing::Halted(_) => Vec::new(),
            };
            self.note_activity(&name, &condition, now);
            self.execute(actions, now);
            if is_blocked {
                self.context.fleet.block(name);
            }
        }
        self.run(
            |cx, now| jobs::cluster::decide(cx, requests, now, random),
            now,
        );
    }
}

/// A node that waits only for a cluster hook has done all of its own part.
fn has_reached_goal(standing: &Standing) -> bool {
    standing.is_at_goal()
        || matches!(
            standing,
            Standing::Halted(Halt {
                reason: Reason::HookAwaits { .. },
                ..
            })
        )
}

/// Whether the node can get a move without any news of its own.
fn waits_for_cluster(standing: &Standing) -> bool {
    match standing {
        // Only its own report or a new plan can move it on, and each brings it back here.
        Standing::Halted(Halt {
            reason: Reason::Step(_) | Reason::StepWaits(_),
            ..
        }) => false,
        _ => !standing.is_at_goal(),
    }
}

/// Returns the actions of a move that needs no server, and adds any other to `requests`.
fn make_move(
    cx: &Context,
    node: EnrolledNode,
    next: Move,
    requests: &mut Requests,
    now: Time,
    random: Random,
) -> Vec<Action> {
    let name = node.name.clone();
    let mut actions = Vec::new();
    match next {
        Move::Found => {
            let has_more_servers = cx.spec().expected(Role::ControlPlane) > 1;
            let credential = Credential::new(has_more_servers, now, random);
            actions = jobs::node::start(node, Intent::Found(credential), now, random);
        }
        Move::Run(intent) => actions = jobs::node::start(node, intent, now, random),
        Move::Advance(advance) => actions = steps::advance(cx, &name, advance, now, random),
        Move::FinishRemoval => actions = removal::finish(cx, node),
        Move::CleanUp(dead) => {
            if dead != name {
                actions.push(Action::Revoke(dead.clone(), Revocation::Routine));
            }
            actions.push(Action::ScheduleCleanup(dead, cleanups::of_node(node)));
        }
        Move::Mint(joiner) => requests.credential = requests.credential.max(Some(joiner)),
        Move::LeaveEtcd(member) => requests.member_removal = Some((name, member)),
        Move::Uncordon => requests.uncordon.push(name),
        Move::Label => requests.label.push(name),
    }
    actions
}

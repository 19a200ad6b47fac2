//! One test of a pool: it takes the tournament's rounds through the nodes, one pairing at a time on each.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use muster_proto::NodeName;
use muster_proto::v1::{Interruption, RdmaPort, Task};

use super::TASK_PREFIX;
use super::tournament::{Pairing, Tournament};
use crate::model::{TestRequest, Throughput, Time};
use crate::render::fabric::perftest::{self, Order};
use crate::spec::Infiniband;

/// An agent ends each of the two steps by itself. One that has not answered by then never got them.
const PATIENCE: Duration = Duration::from_secs(2 * perftest::STEP_SECONDS as u64 + 60);

#[derive(Clone)]
pub(super) struct Participant {
    pub address: IpAddr,
    /// By rail.
    pub ports: BTreeMap<u32, RdmaPort>,
    /// False for a node that is only there as a partner.
    pub is_subject: bool,
    pub has_work: bool,
    pub consent: TestRequest,
}

#[derive(Clone)]
pub(super) struct Run {
    id: String,
    pub tournament: Tournament,
    pub participants: BTreeMap<NodeName, Participant>,
    withdrawn: BTreeSet<NodeName>,
    /// The pairings of this round that have not begun, under each of their two nodes.
    waiting: BTreeMap<NodeName, Vec<Pairing>>,
    active: BTreeMap<NodeName, End>,
    pairings_begun: u32,
    /// The nodes that have gained or lost a task.
    changed: BTreeSet<NodeName>,
    pub is_over: bool,
}

/// One node's part in a pairing that has begun.
#[derive(Clone)]
struct End {
    task: String,
    pairing: Pairing,
    began: Time,
    sent: Option<Throughput>,
}

fn partner_in<'a>(pairing: &'a Pairing, node: &NodeName) -> &'a NodeName {
    let [first, second] = &pairing.nodes;
    if first == node { second } else { first }
}

impl Run {
    pub fn begin(
        id: String,
        mut tournament: Tournament,
        participants: BTreeMap<NodeName, Participant>,
        now: Time,
    ) -> Self {
        for (name, participant) in &participants {
            for (rail, port) in &participant.ports {
                tournament.add_port(*rail, name.clone(), port.rate_mbps);
            }
        }
        let mut run = Self {
            id,
            tournament,
            changed: participants.keys().cloned().collect(),
            participants,
            withdrawn: BTreeSet::new(),
            waiting: BTreeMap::new(),
            active: BTreeMap::new(),
            pairings_begun: 0,
            is_over: false,
        };
        run.go_on(&[], now);
        run
    }

    pub fn has(&self, name: &NodeName) -> bool {
        self.participants.contains_key(name) && !self.withdrawn.contains(name)
    }

    pub fn task_id_of(&self, name: &NodeName) -> Option<&String> {
        Some(&self.active.get(name)?.task)
    }

    pub fn task_of(&self, name: &NodeName, wanted: &Infiniband) -> Option<Task> {
        let End { task, pairing, .. } = self.active.get(name)?;
        let port = self.participants.get(name)?.ports.get(&pairing.rail)?;
        let peer = self.participants.get(partner_in(pairing, name))?.address;
        let order = if pairing.nodes[0] == *name {
            Order::SendFirst
        } else {
            Order::ReceiveFirst
        };
        Some(Task {
            id: task.clone(),
            steps: perftest::steps(wanted, port, peer, order),
            interruption: Interruption::Abort.into(),
        })
    }

    pub fn is_overdue(&self, name: &NodeName, now: Time) -> bool {
        let end = self.active.get(name);
        end.is_some_and(|it| it.sent.is_none() && !it.began.is_within(PATIENCE, now))
    }

    /// A pairing counts only once both of its nodes have answered. So a node that dies during one
    /// does not make its partner look bad.
    pub fn take_result(&mut self, name: &NodeName, sent: Throughput, now: Time) {
        let Some(end) = self.active.get_mut(name) else {
            return;
        };
        end.sent = Some(sent);
        let pairing = end.pairing.clone();
        let answer_of = |node: &NodeName| self.active.get(node)?.sent.clone();
        let [Some(first), Some(second)] = pairing.nodes.each_ref().map(answer_of) else {
            return;
        };
        self.tournament.record(&pairing, [first, second]);
        self.end(&pairing, now);
    }

    /// The node gets no further tests, and the one that it is in is dropped.
    pub fn withdraw(&mut self, name: &NodeName, now: Time) {
        self.withdrawn.insert(name.clone());
        self.tournament.withdraw(name.clone());
        for pairing in self.waiting.get(name).cloned().unwrap_or_default() {
            self.stop_waiting_for(&pairing);
        }
        match self.active.get(name).map(|end| end.pairing.clone()) {
            Some(pairing) => self.end(&pairing, now),
            None => self.go_on(&[], now),
        }
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn take_changed(&mut self) -> BTreeSet<NodeName> {
        std::mem::take(&mut self.changed)
    }

    fn end(&mut self, pairing: &Pairing, now: Time) {
        for node in &pairing.nodes {
            self.active.remove(node);
            self.changed.insert(node.clone());
        }
        self.go_on(&pairing.nodes, now);
    }

    /// Only a node that has become free can let a waiting pairing begin.
    fn go_on(&mut self, freed: &[NodeName], now: Time) {
        for node in freed {
            self.begin_next_of(node, now);
        }
        if !self.active.is_empty() || self.is_over {
            return;
        }
        for pairing in self.tournament.next_round() {
            for node in &pairing.nodes {
                self.waiting
                    .entry(node.clone())
                    .or_default()
                    .push(pairing.clone());
            }
        }
        for node in Vec::from_iter(self.waiting.keys().cloned()) {
            self.begin_next_of(&node, now);
        }
        self.is_over = self.active.is_empty();
    }

    fn begin_next_of(&mut self, node: &NodeName, now: Time) {
        let is_free =
            |pairing: &&Pairing| pairing.nodes.iter().all(|it| !self.active.contains_key(it));
        let mut waiting = self.waiting.get(node).into_iter().flatten();
        let Some(pairing) = waiting.find(is_free).cloned() else {
            return;
        };
        self.stop_waiting_for(&pairing);
        self.pairings_begun += 1;
        for node in &pairing.nodes {
            let end = End {
                task: format!("{TASK_PREFIX}{}-{}", self.id, self.pairings_begun),
                pairing: pairing.clone(),
                began: now,
                sent: None,
            };
            self.active.insert(node.clone(), end);
            self.changed.insert(node.clone());
        }
    }

    fn stop_waiting_for(&mut self, pairing: &Pairing) {
        for node in &pairing.nodes {
            if let Some(waiting) = self.waiting.get_mut(node) {
                waiting.retain(|other| other != pairing);
            }
        }
    }
}

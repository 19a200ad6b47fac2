//! Rotations of muster's CA. The secrets files, the nodes' bundles and the planner's rules are the
//! real ones, and a handshake is reduced to whether both ends have a CA in common.

use std::collections::BTreeSet;

use muster::secrets::{Secrets, Stage, Subject};
use muster_core::planner::{Application, Issuer};
use muster_proto::trust::Bundle;
use muster_proto::{Digest, NodeName, capability};

use crate::machine::Machine;
use crate::sim::Sim;

/// The secrets, which the operator gives to any new store too.
pub struct Keys {
    pub secrets: Secrets,
    pub(crate) bundle: Bundle,
    active_ca: Digest,
    /// The keys of the machines that the operator was told might be locked out.
    named: BTreeSet<Digest>,
}

/// What a machine has of muster's CAs.
#[derive(Default)]
pub struct MachineTrust {
    /// The CA in its token. It gets the present one when it first calls.
    token_ca: Option<Digest>,
    stored: Option<Bundle>,
    certificate_ca: Option<Digest>,
}

impl Keys {
    fn new(secrets: Secrets, named: BTreeSet<Digest>) -> Self {
        Self {
            bundle: secrets.bundle().unwrap(),
            active_ca: secrets.authority().unwrap().fingerprint(),
            secrets,
            named,
        }
    }

    /// The CA that the machine is shown and accepts, if there is one.
    pub(crate) fn handshake(&self, machine: &Machine) -> Option<Digest> {
        let accepted = machine.bundle(self.active_ca).cas;
        let offered = [self.active_ca].into_iter().chain(self.bundle.cas.clone());
        offered.into_iter().find(|ca| accepted.contains(ca))
    }

    pub(crate) fn certify(&self, machine: &mut Machine) {
        machine.trust.token_ca.get_or_insert(self.active_ca);
        machine.trust.certificate_ca = Some(self.active_ca);
    }

    /// Takes from an application what rests on a CA that has been dropped.
    pub(crate) fn verify(&self, machine: &Machine, application: &mut Application) -> Issuer {
        let is_dropped = |ca: Option<Digest>| ca.is_some_and(|ca| !self.bundle.cas.contains(&ca));
        if is_dropped(machine.trust.token_ca) {
            application.token = Err("the pool token is from before a rotation".to_owned());
        }
        if is_dropped(machine.trust.certificate_ca) {
            application.previous = None;
        }
        if machine.trust.certificate_ca == Some(self.secrets.new_ca().unwrap()) {
            Issuer::Trusted
        } else {
            Issuer::Outgoing
        }
    }
}

impl Machine {
    /// Whom its agent accepts.
    fn bundle(&self, default_ca: Digest) -> Bundle {
        let stored = self.trust.stored.as_ref().filter(|_| self.keeps_bundles());
        Bundle::choose(stored, self.trust.token_ca.unwrap_or(default_ca))
    }

    pub(crate) fn keeps_bundles(&self) -> bool {
        self.agent_lacks() != Some(capability::TRUST)
    }

    pub(crate) fn store_bundle(&mut self, sent: Bundle) {
        let own = self.bundle(self.trust.token_ca.unwrap());
        self.trust.stored = Some(own.followed_by(sent));
    }
}

impl Sim {
    /// From now on, handshakes are modelled. Every machine gets user-data from these secrets.
    pub fn make_keys(&mut self) {
        self.keys = Some(Keys::new(Secrets::generate().unwrap(), BTreeSet::new()));
        for index in 0..self.world.machines.len() {
            self.give_user_data(index, Stage::TrustBoth);
        }
    }

    /// The machine's token is from the secrets file as it is at that stage.
    pub fn give_user_data(&mut self, index: usize, stage: Stage) {
        let keys = self.keys.as_ref().unwrap();
        let authority = keys.secrets.at_stage(stage).authority().unwrap();
        self.world.machines[index].trust.token_ca = Some(authority.fingerprint());
    }

    pub fn is_locked_out(&self, machine: &Machine) -> bool {
        let keys = self.keys.as_ref();
        keys.is_some_and(|keys| keys.handshake(machine).is_none())
    }

    /// Goes one stage on, and returns the nodes that the operator was warned of.
    pub fn advance_rotation(&mut self) -> BTreeSet<NodeName> {
        let secrets = &self.keys.as_ref().unwrap().secrets;
        let next = match secrets.rotation() {
            None => secrets.begin_rotation(Subject::Ca).unwrap(),
            Some((_, Stage::TrustBoth)) => secrets.at_stage(Stage::UseNew),
            Some((_, Stage::UseNew)) => secrets.end_rotation().unwrap(),
        };
        self.rotate_to(next)
    }

    /// The same for one stage back.
    pub fn reverse_rotation(&mut self) -> BTreeSet<NodeName> {
        let secrets = &self.keys.as_ref().unwrap().secrets;
        let next = match secrets.rotation() {
            Some((_, Stage::UseNew)) => secrets.at_stage(Stage::TrustBoth),
            _ => secrets.end_rotation().unwrap(),
        };
        self.rotate_to(next)
    }

    fn rotate_to(&mut self, next: Secrets) -> BTreeSet<NodeName> {
        let own = self.keys.take().unwrap();
        assert!(own.secrets.may_become(&next).unwrap());
        let mut next = Keys::new(next, own.named);
        let drops_a_ca = !own.bundle.cas.is_subset(&next.bundle.cas);
        let warned = self.operate(|planner, _, _| {
            if own.secrets.rotation().is_none() && next.secrets.rotation().is_some() {
                planner.note_sole_ca(own.active_ca);
            }
            if !drops_a_ca {
                return BTreeSet::new();
            }
            let mut warned = planner.locked_out_by_keeping(&own.bundle, next.active_ca);
            warned.extend(planner.pending_machines().cloned());
            warned
        });
        let machines = self.world.machines.iter();
        let named = machines.filter(|machine| warned.contains(&machine.enrolled_as));
        next.named.extend(named.map(|machine| machine.key));
        self.keys = Some(next);
        if drops_a_ca {
            self.close_connections();
        } else {
            self.send_bundles();
        }
        warned
    }

    pub(crate) fn check_that_only_named_nodes_are_locked_out(&mut self) {
        let Some(keys) = &mut self.keys else {
            return;
        };
        for machine in &self.world.machines {
            let record = self.store.nodes.get(&machine.enrolled_as);
            if record.is_none_or(|record| record.key != machine.key) {
                continue;
            }
            if keys.handshake(machine).is_none() {
                let name = &machine.name;
                let is_named = keys.named.contains(&machine.key);
                assert!(is_named, "{name} is locked out, and was never named");
            } else if keys.secrets.rotation().is_none() {
                // A warning counts for one rotation only.
                keys.named.remove(&machine.key);
            }
        }
    }
}

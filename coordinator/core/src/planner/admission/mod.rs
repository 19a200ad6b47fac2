//! Who gets a place in a pool, who waits for one, and whose key is revoked.

pub(crate) mod adoption;
pub(super) mod approval;
pub(super) mod enrolment;
mod policy;
pub(super) mod revocations;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use muster_proto::token::Claims;
use muster_proto::{Digest, NodeName, PoolName};

use super::Declined;
use crate::model::{Adoption, ClusterRecord, Reason, RevokedKey, Time};

/// How long a node must be dead before a machine with its name takes over. Two machines never
/// share a name on purpose, so this need only outlast a hiccup.
pub(super) const NAME_GRACE: Duration = Duration::from_secs(60);
/// A pending machine calls every few seconds, and is forgotten after this long without a call.
const PENDING_LIFE: Duration = Duration::from_secs(60);
/// Bounds what a leaked token can make the coordinator remember.
const MAX_PENDING: usize = 10_000;

/// An enrolment whose cryptography has been checked.
#[derive(Clone, Debug)]
pub struct Application {
    pub key: Digest,
    pub name: NodeName,
    /// The name that the machine asks for in a pool that names nodes by FQDN.
    pub full_name: Option<NodeName>,
    /// The machine's address as the coordinator sees it.
    pub source: IpAddr,
    /// The address that the machine claims. It is for display only.
    pub address: Option<IpAddr>,
    pub machine_ids: Vec<String>,
    /// `Err` says what is wrong with the pool token.
    pub token: Result<Claims, String>,
    /// What an earlier certificate for this key says.
    pub previous: Option<(PoolName, NodeName)>,
}

/// The CA that has signed a machine's earlier certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Issuer {
    Trusted,
    /// It is being replaced, perhaps because a thief can sign with it.
    Outgoing,
}

#[derive(Debug, PartialEq)]
pub enum Admission {
    Admitted { pool: PoolName, name: NodeName },
    Pending(Reason),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Token(String),
    #[error("the pool token has expired; make a new one with `muster token {0}`")]
    Expired(PoolName),
    #[error(
        "pool `{pool}` takes tokens of generation {needed} or later; \
         make one with `muster token {pool} --generation {needed}`"
    )]
    Generation { pool: PoolName, needed: u32 },
    #[error("the pool token is only for the node `{0}`; use that name, or another token")]
    OtherNode(NodeName),
    #[error(
        "this machine was removed or replaced as `{0}`; to enrol it as a new one, \
         stop its agent and delete its state, /var/lib/muster-agent"
    )]
    Retired(NodeName),
}

/// A machine that has asked for a place and has none yet. It is not stored.
#[derive(Clone)]
pub(crate) struct PendingMachine {
    pub name: NodeName,
    pub pool: PoolName,
    pub address: IpAddr,
    pub machine_ids: Vec<String>,
    /// It came with a certificate from a store that has been lost.
    pub returning: bool,
    pub reason: Reason,
    pub first_call: Time,
    pub last_call: Time,
}

#[derive(Clone)]
pub(crate) struct Admissions {
    pending: BTreeMap<Digest, PendingMachine>,
    revoked: BTreeMap<Digest, RevokedKey>,
    /// A server that can be believed has said which keys were revoked before this store began.
    knows_revocations: bool,
    absent_keys: Arc<BTreeMap<Digest, PoolName>>,
    adoption: Adoption,
    /// When a node of a lost store last came back, or else when the planner started.
    last_return: Time,
}

impl Admissions {
    pub fn load(record: &ClusterRecord, revoked: BTreeMap<Digest, RevokedKey>, now: Time) -> Self {
        Self {
            pending: BTreeMap::new(),
            revoked,
            knows_revocations: record.knows_revocations,
            absent_keys: record.absent_keys.clone(),
            adoption: record.adoption,
            last_return: now,
        }
    }

    pub fn save(&self, record: &mut ClusterRecord) {
        record.knows_revocations = self.knows_revocations;
        record.absent_keys = self.absent_keys.clone();
        record.adoption = self.adoption;
    }

    pub fn pending_machines(&self) -> impl Iterator<Item = &PendingMachine> {
        self.pending.values()
    }

    pub fn is_pending(&self, key: Digest) -> bool {
        self.pending.contains_key(&key)
    }

    /// The pending machine that an operator means. `address` picks among several of one name.
    pub fn find_pending(
        &self,
        name: &NodeName,
        address: Option<IpAddr>,
    ) -> Result<Option<(Digest, &PendingMachine)>, Declined> {
        let is_meant = |machine: &PendingMachine| {
            machine.name == *name && address.is_none_or(|address| address == machine.address)
        };
        let matching: Vec<_> = self
            .pending
            .iter()
            .filter(|(_, machine)| is_meant(machine))
            .collect();
        match matching[..] {
            [] => Ok(None),
            [(key, machine)] => Ok(Some((*key, machine))),
            _ => {
                let addresses: Vec<_> = matching
                    .iter()
                    .map(|(_, machine)| machine.address.to_string())
                    .collect();
                Err(Declined(format!(
                    "several machines named {name} are pending, at {}; pick one with --address",
                    addresses.join(", ")
                )))
            }
        }
    }

    pub fn hold(&mut self, key: Digest, mut machine: PendingMachine) {
        match self.pending.get(&key) {
            Some(known) => machine.first_call = known.first_call,
            None if self.pending.len() >= MAX_PENDING => return,
            None => {}
        }
        self.pending.insert(key, machine);
    }

    /// The machine with this key is no longer pending.
    pub fn release(&mut self, key: Digest) {
        self.pending.remove(&key);
    }

    pub fn forget_silent_machines(&mut self, now: Time) {
        self.pending
            .retain(|_, machine| machine.last_call.is_within(PENDING_LIFE, now));
    }

    pub fn revoked_keys(&self) -> impl Iterator<Item = (&Digest, &RevokedKey)> {
        self.revoked.iter()
    }

    pub fn check_not_revoked(&self, key: Digest) -> Result<(), Refusal> {
        self.revoked.get(&key).map_or(Ok(()), |revoked| {
            Err(Refusal::Retired(revoked.name.clone()))
        })
    }

    pub fn revoke(&mut self, key: Digest, revoked: RevokedKey) {
        self.release(key);
        self.revoked.insert(key, revoked);
    }

    pub fn trust_revocations(&mut self) {
        self.knows_revocations = true;
    }

    pub fn adoption(&self) -> Adoption {
        self.adoption
    }

    /// Call this when a machine is admitted with a lost store's certificate.
    pub fn note_return(&mut self, now: Time) {
        self.last_return = now;
        if self.adoption == Adoption::NotBegun {
            self.adoption = Adoption::UnderWay;
        }
    }

    /// The machine with this key gets past its pool's rules when it returns.
    pub fn expect_return(&mut self, key: Digest, pool: PoolName) {
        Arc::make_mut(&mut self.absent_keys).insert(key, pool);
    }

    /// These keys are still needed only for the machines that have not returned.
    pub fn end_adoption(&mut self, has_returned: impl Fn(Digest) -> bool) {
        self.adoption = Adoption::Over;
        Arc::make_mut(&mut self.absent_keys).retain(|key, _| !has_returned(*key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Revocation;

    fn calling(host: u8, at: Time) -> PendingMachine {
        PendingMachine {
            name: "twin".parse().unwrap(),
            pool: "workers".parse().unwrap(),
            address: [10, 0, 0, host].into(),
            machine_ids: Vec::new(),
            returning: false,
            reason: Reason::NoFqdn,
            first_call: at,
            last_call: at,
        }
    }

    fn empty() -> Admissions {
        Admissions::load(&ClusterRecord::default(), BTreeMap::new(), Time(0))
    }

    #[test]
    fn a_pending_machine_keeps_its_first_call_and_is_forgotten_once_it_stops_calling() {
        let mut admissions = empty();
        admissions.hold(Digest::of("key"), calling(1, Time(0)));
        admissions.hold(Digest::of("key"), calling(1, Time(50_000)));
        admissions.forget_silent_machines(Time(100_000));
        assert_eq!(
            admissions.pending_machines().next().unwrap().first_call,
            Time(0)
        );
        admissions.forget_silent_machines(Time(110_000));
        assert!(!admissions.is_pending(Digest::of("key")));
    }

    #[test]
    fn two_machines_of_one_name_are_told_apart_by_address_and_a_revoked_one_is_refused() {
        let name: NodeName = "twin".parse().unwrap();
        let mut admissions = empty();
        admissions.hold(Digest::of("first"), calling(1, Time(0)));
        admissions.hold(Digest::of("second"), calling(2, Time(0)));
        assert!(admissions.find_pending(&name, None).is_err());

        let (key, _) = admissions
            .find_pending(&name, Some([10, 0, 0, 2].into()))
            .unwrap()
            .unwrap();
        admissions.revoke(
            key,
            RevokedKey::new(name.clone(), Time(0), Revocation::Deliberate),
        );
        assert_eq!(
            admissions.check_not_revoked(Digest::of("second")),
            Err(Refusal::Retired(name))
        );
        assert!(!admissions.is_pending(key) && admissions.is_pending(Digest::of("first")));
    }
}

//! Chooses which CA's certificate a client is shown, while the coordinator has two.
//!
//! A client of this release names the CAs that it accepts. One of the first release accepts only
//! the CA in its token and does not say which that is, and no certificate can satisfy both kinds.
//! So it is shown the old one, and after it has rejected one, the other.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use muster_proto::Digest;

use crate::pki::{Identities, Served};

/// Bounds the memory. Forgetting an address costs its machine one more try.
const MAX_ADDRESSES: usize = 100_000;
/// Machines behind one address change each other's guesses, so a few rejections mean nothing.
const REJECTIONS_WORTH_REPORTING: u32 = 3;

#[derive(Default)]
pub struct CaChoice(Mutex<HashMap<IpAddr, Guess>>);

struct Guess {
    ca: Digest,
    rejections_in_a_row: u32,
}

impl CaChoice {
    pub fn choose<'a>(
        &self,
        identities: &'a Identities,
        address: IpAddr,
        named: &[Digest],
    ) -> &'a Served {
        let chosen = if named.is_empty() {
            let guessed = self.guesses().get(&address).map(|guess| guess.ca);
            let guessed = guessed.and_then(|ca| identities.under(ca));
            guessed.or_else(|| identities.under(identities.old_ca))
        } else {
            identities.iter().find(|it| named.contains(&it.ca))
        };
        chosen.unwrap_or(&identities.active)
    }

    /// A client that named no CA has rejected this one. Returns whether it may yet accept the other.
    pub fn note_rejection(&self, identities: &Identities, address: IpAddr, ca: Digest) -> bool {
        let Some(other) = identities.other_ca_than(ca) else {
            return false;
        };
        let mut guesses = self.guesses();
        if guesses.len() >= MAX_ADDRESSES {
            guesses.clear();
        }
        let before = guesses.get(&address).map_or(0, |it| it.rejections_in_a_row);
        let rejections_in_a_row = before.saturating_add(1);
        let guess = Guess {
            ca: other,
            rejections_in_a_row,
        };
        guesses.insert(address, guess);
        rejections_in_a_row < REJECTIONS_WORTH_REPORTING
    }

    pub fn note_acceptance(&self, address: IpAddr) {
        if let Some(guess) = self.guesses().get_mut(&address) {
            guess.rejections_in_a_row = 0;
        }
    }

    fn guesses(&self) -> MutexGuard<'_, HashMap<IpAddr, Guess>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::secrets::{Secrets, Stage, Subject};

    #[test]
    fn a_client_that_names_no_ca_is_shown_the_other_after_a_rejection() {
        let begun = Secrets::generate().unwrap().begin_rotation(Subject::Ca);
        let secrets = begun.unwrap().at_stage(Stage::UseNew);
        let [old, new] = [secrets.old_ca(), secrets.new_ca()].map(Result::unwrap);
        let identities = secrets.identities().unwrap();
        let [here, there] = [1, 2].map(|host| IpAddr::from([10, 0, 0, host]));
        let choice = CaChoice::default();
        let shown = |address, named: &[Digest]| choice.choose(&identities, address, named).ca;

        assert_eq!(shown(here, &[]), old);
        assert!(choice.note_rejection(&identities, here, old));
        assert_eq!([shown(here, &[]), shown(there, &[])], [new, old]);
        assert_eq!([shown(here, &[old]), shown(there, &[old, new])], [old, new]);

        // A machine of another cluster rejects both, and is then reported.
        assert!(choice.note_rejection(&identities, here, new));
        assert!(!choice.note_rejection(&identities, here, old));
    }
}

//! The rules of admission, as pure functions of a pool's settings and a few facts.

use std::net::IpAddr;

use muster_proto::token::Claims;
use muster_proto::{NodeName, PoolName};

use super::Refusal;
use crate::model::{Reason, Time};
use crate::spec::{Approval, Pool};

/// What a machine has to show for its place.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Evidence {
    /// A pool token, or a certificate that nothing else bears out. The pool's rules apply.
    Credential,
    /// A backup or Kubernetes shows that the machine had a place under a lost store. It keeps
    /// that, whoever has come since.
    EarlierPlace,
}

/// The enrolled node that has the name which a machine asks for.
pub(super) enum NameHolder {
    InOtherPool(PoolName),
    Connected { address: String },
    Silent { address: String },
    Dead,
}

pub(super) struct Request<'a> {
    pub name: &'a NodeName,
    pub source: IpAddr,
    pub evidence: Evidence,
    pub name_holder: Option<NameHolder>,
    /// How many nodes the pool has enrolled.
    pub pool_size: u32,
}

/// Returns the pool that a token is good for. That pool takes tokens from generation `oldest` on.
pub(super) fn check_token(
    claims: Claims,
    oldest: u32,
    name: &NodeName,
    now: Time,
) -> Result<PoolName, Refusal> {
    let Claims {
        pool,
        generation,
        expires,
        node,
        ca: _,
    } = claims;
    if expires.is_some_and(|seconds| seconds <= now.0 / 1000) {
        return Err(Refusal::Expired(pool));
    }
    if let Some(only) = node.filter(|only| only != name) {
        return Err(Refusal::OtherNode(only));
    }
    if generation < oldest {
        return Err(Refusal::Generation {
            pool,
            needed: oldest,
        });
    }
    Ok(pool)
}

/// `Ok` holds the dead node whose name or place the machine takes, if there is one. `find_dead`
/// looks for a node of the pool that has been dead for long enough to lose its place.
pub(super) fn find_place(
    pool: &Pool,
    request: Request,
    find_dead: impl FnOnce() -> Option<NodeName>,
) -> Result<Option<NodeName>, Reason> {
    let node = request.name.clone();
    let predecessor = match request.name_holder {
        Some(NameHolder::InOtherPool(other)) => return Err(Reason::NameInOtherPool(other)),
        Some(NameHolder::Connected { address }) => return Err(Reason::NameInUse(address)),
        Some(NameHolder::Silent { address }) => {
            return Err(Reason::NameOfSilent { node, at: address });
        }
        Some(NameHolder::Dead) => Some(node.clone()),
        None => None,
    };
    if request.evidence == Evidence::EarlierPlace {
        return Ok(predecessor);
    }

    let is_allowed = pool.allow_from.is_empty()
        || pool
            .allow_from
            .iter()
            .any(|range| range.contains(&request.source));
    if !is_allowed {
        return Err(Reason::OutsideAllowed {
            node,
            from: request.source,
        });
    }
    if pool.approval == Approval::Manual {
        return Err(Reason::NeedsApproval(node));
    }

    let Some(max) = pool.limit() else {
        return Ok(predecessor);
    };
    if request.pool_size < max || predecessor.is_some() {
        return Ok(predecessor);
    }
    // A pool that is over its limit shrinks by its dead, and gives their places to nobody.
    if request.pool_size == max
        && let Some(dead) = find_dead()
    {
        return Ok(Some(dead));
    }
    Err(Reason::PoolFull { node, max })
}

#[cfg(test)]
mod tests {
    use muster_proto::Digest;
    use serde_json::json;

    use super::*;

    fn name(text: &str) -> NodeName {
        text.parse().unwrap()
    }

    /// Asks for a place for the machine `new` at 10.0.0.1, in a pool where `old` is dead.
    fn ask(
        settings: serde_json::Value,
        evidence: Evidence,
        name_holder: Option<NameHolder>,
        pool_size: u32,
    ) -> Result<Option<NodeName>, Reason> {
        let source = [10, 0, 0, 1].into();
        let request = Request {
            name: &name("new"),
            source,
            evidence,
            name_holder,
            pool_size,
        };
        find_place(&serde_json::from_value(settings).unwrap(), request, || {
            Some(name("old"))
        })
    }

    #[test]
    fn a_token_is_good_until_it_expires_for_its_node_and_from_the_pools_generation_on() {
        let pool: PoolName = "workers".parse().unwrap();
        let check = |oldest, node, now| {
            let claims = Claims {
                pool: pool.clone(),
                generation: 2,
                expires: Some(10),
                node: Some(name("a")),
                ca: Digest::of("ca"),
            };
            check_token(claims, oldest, &name(node), Time(now))
        };
        assert_eq!(check(2, "a", 9999), Ok(pool.clone()));
        assert_eq!(check(2, "a", 10_000), Err(Refusal::Expired(pool.clone())));
        assert_eq!(check(2, "b", 0), Err(Refusal::OtherNode(name("a"))));
        assert_eq!(
            check(3, "a", 0),
            Err(Refusal::Generation {
                pool: pool.clone(),
                needed: 3
            })
        );
    }

    #[test]
    fn a_name_passes_only_from_a_dead_node_whatever_the_evidence() {
        for evidence in [Evidence::Credential, Evidence::EarlierPlace] {
            let with = |holder| ask(json!({"max": 1}), evidence, Some(holder), 1);
            let address = String::new;
            assert!(with(NameHolder::InOtherPool("other".parse().unwrap())).is_err());
            assert!(with(NameHolder::Connected { address: address() }).is_err());
            assert!(with(NameHolder::Silent { address: address() }).is_err());
            assert_eq!(with(NameHolder::Dead), Ok(Some(name("new"))));
        }
    }

    #[test]
    fn a_pools_own_rules_hold_a_new_machine_and_not_one_that_had_a_place() {
        let node = name("new");
        let from = [10, 0, 0, 1].into();
        for (settings, reason) in [
            (
                json!({"allow-from": ["10.1.0.0/16"]}),
                Reason::OutsideAllowed { node, from },
            ),
            (
                json!({"approval": "manual"}),
                Reason::NeedsApproval(name("new")),
            ),
            (
                json!({"max": 2}),
                Reason::PoolFull {
                    node: name("new"),
                    max: 2,
                },
            ),
        ] {
            assert_eq!(
                ask(settings.clone(), Evidence::Credential, None, 3),
                Err(reason)
            );
            assert_eq!(ask(settings, Evidence::EarlierPlace, None, 3), Ok(None));
        }
        let inside = json!({"allow-from": ["10.0.0.0/16"], "max": 9});
        assert_eq!(ask(inside, Evidence::Credential, None, 3), Ok(None));
    }

    #[test]
    fn a_dead_node_loses_its_place_only_when_the_pool_is_full() {
        let with_size = |size| ask(json!({"max": 2}), Evidence::Credential, None, size);
        assert_eq!(with_size(1), Ok(None));
        assert_eq!(with_size(2), Ok(Some(name("old"))));
    }
}

//! What a machine's packet filter would do with the first packet of a connection.
//!
//! A match that is not understood may go either way, so "blocked" is said only when it is certain.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

/// The kernel refuses chains that nest deeper than 16.
const MAX_DEPTH: usize = 32;

pub(super) const VRRP: &str = "vrrp";
/// A machine without `/etc/protocols` prints this in place of that name.
const VRRP_NUMBER: &str = "112";

pub(super) struct Packet<'a> {
    /// `tcp`, `udp` or [`VRRP`], which has no ports.
    pub protocol: &'a str,
    pub port: u16,
    /// `None` for any source.
    pub source: Option<IpAddr>,
    pub destination: IpAddr,
    pub interface: Option<&'a str>,
}

/// Each list matches if any of its items does.
#[derive(Clone)]
pub(super) enum Match {
    /// The same for every packet that is asked about.
    Always(bool),
    Unknown,
    Not(Box<Match>),
    Ipv6(bool),
    Protocol(Vec<String>),
    Port(Vec<RangeInclusive<u16>>),
    Source(Vec<IpNet>),
    Destination(Vec<IpNet>),
    /// A name that ends in `*` or `+` stands for all that begin so.
    Interface(Vec<String>),
}

#[derive(Clone)]
pub(super) enum Target {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
    /// It only counts or logs.
    Continue,
    Unknown,
}

pub(super) struct Rule {
    pub matches: Vec<Match>,
    pub target: Target,
}

#[derive(Default)]
pub(super) struct Table {
    pub name: String,
    pub chains: BTreeMap<String, Vec<Rule>>,
    /// The chains that see packets for this machine, each with whether its policy is to drop.
    pub inputs: Vec<(String, bool)>,
}

/// What may become of a packet in a chain, other than being dropped.
#[derive(Clone, Copy, Default)]
struct Escapes {
    is_accepted: bool,
    returns: bool,
}

const ANY_ESCAPE: Escapes = Escapes {
    is_accepted: true,
    returns: true,
};

impl Match {
    /// `None` if it cannot be told.
    fn holds_for(&self, packet: &Packet) -> Option<bool> {
        let within = |ranges: &[IpNet], address| ranges.iter().any(|it| it.contains(&address));
        Some(match self {
            Self::Always(holds) => *holds,
            Self::Unknown => return None,
            Self::Not(inner) => !inner.holds_for(packet)?,
            Self::Ipv6(ipv6) => packet.destination.is_ipv6() == *ipv6,
            Self::Protocol(names) => names.iter().any(|name| {
                name == packet.protocol || (name == VRRP_NUMBER && packet.protocol == VRRP)
            }),
            Self::Port(ranges) => ranges.iter().any(|range| range.contains(&packet.port)),
            // No other machine sends from a loopback address.
            Self::Source(ranges) if ranges.iter().all(|it| it.addr().is_loopback()) => false,
            Self::Source(ranges) => within(ranges, packet.source?),
            Self::Destination(ranges) => within(ranges, packet.destination),
            Self::Interface(names) if *names == ["lo"] => false,
            Self::Interface(names) => {
                let own = packet.interface?;
                names
                    .iter()
                    .any(|name| match name.strip_suffix(['*', '+']) {
                        Some(prefix) => own.starts_with(prefix),
                        None => own == name,
                    })
            }
        })
    }
}

impl Table {
    pub fn blocks(&self, packet: &Packet) -> bool {
        let mut known = BTreeMap::new();
        self.inputs.iter().any(|(chain, drops_by_policy)| {
            let escapes = self.follow(chain, packet, &mut known, 0);
            !escapes.is_accepted && (*drops_by_policy || !escapes.returns)
        })
    }

    /// `known` has the chains that were followed before, so that each is followed once.
    fn follow<'a>(
        &'a self,
        chain: &'a str,
        packet: &Packet,
        known: &mut BTreeMap<&'a str, Escapes>,
        depth: usize,
    ) -> Escapes {
        if let Some(escapes) = known.get(chain) {
            return *escapes;
        }
        if depth >= MAX_DEPTH {
            return ANY_ESCAPE;
        }
        let Some(rules) = self.chains.get(chain) else {
            return ANY_ESCAPE;
        };
        known.insert(chain, ANY_ESCAPE);
        let mut escapes = Escapes::default();
        let mut reaches_end = true;
        for rule in rules {
            let answers = Vec::from_iter(rule.matches.iter().map(|it| it.holds_for(packet)));
            if answers.contains(&Some(false)) {
                continue;
            }
            let mut goes_on = answers.contains(&None);
            match &rule.target {
                Target::Accept | Target::Unknown => escapes.is_accepted = true,
                Target::Drop => {}
                Target::Return => escapes.returns = true,
                Target::Continue => goes_on = true,
                Target::Jump(other) => {
                    let inner = self.follow(other, packet, known, depth + 1);
                    escapes.is_accepted |= inner.is_accepted;
                    goes_on |= inner.returns;
                }
                Target::Goto(other) => {
                    let inner = self.follow(other, packet, known, depth + 1);
                    escapes.is_accepted |= inner.is_accepted;
                    escapes.returns |= inner.returns;
                }
            }
            if !goes_on {
                reaches_end = false;
                break;
            }
        }
        escapes.returns |= reaches_end;
        known.insert(chain, escapes);
        escapes
    }
}

/// An address, or a range in CIDR notation.
pub(super) fn range(text: &str) -> Option<IpNet> {
    text.parse()
        .ok()
        .or_else(|| Some(text.parse::<IpAddr>().ok()?.into()))
}

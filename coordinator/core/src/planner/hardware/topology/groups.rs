//! Reads the output of `ibnetdiscover`, and groups the hosts that hang from the same switches.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// Switches, by their GUIDs.
pub(crate) type Switches = BTreeSet<u64>;

/// The switches that each adapter and each switch is cabled to, by GUID.
#[derive(Default)]
pub(crate) struct Map {
    of_adapter: BTreeMap<u64, Switches>,
    of_switch: BTreeMap<u64, Switches>,
}

impl Map {
    /// A line that begins with "Ca" or "Switch" names a device, and those after it name its neighbours.
    pub fn parse(output: &str) -> Self {
        let mut map = Self::default();
        let mut neighbours = None;
        for line in output.lines() {
            let Some((kind, guid)) = device_in(line) else {
                continue;
            };
            if line.starts_with("Ca") {
                neighbours = Some(map.of_adapter.entry(guid).or_default());
            } else if line.starts_with("Switch") {
                neighbours = Some(map.of_switch.entry(guid).or_default());
            } else if !line.starts_with('[') {
                neighbours = None;
            } else if let Some(neighbours) = &mut neighbours
                && kind == "S"
            {
                neighbours.insert(guid);
            }
        }
        map
    }

    /// A host has a leaf for each rail.
    pub fn leaves_of<'a>(&self, adapters: impl Iterator<Item = &'a str>) -> Switches {
        let guids = adapters.filter_map(|guid| u64::from_str_radix(guid, 16).ok());
        let leaves = guids.filter_map(|guid| self.of_adapter.get(&guid));
        leaves.flatten().copied().collect()
    }

    pub fn spines_of(&self, leaves: &Switches) -> Switches {
        let above = leaves.iter().filter_map(|leaf| self.of_switch.get(leaf));
        above.flatten().copied().collect()
    }
}

/// The first name in quotes is such as "S-2c5eab0300b87b40".
fn device_in(line: &str) -> Option<(&str, u64)> {
    let (kind, guid) = line.split('"').nth(1)?.split_once('-')?;
    Some((kind, u64::from_str_radix(guid, 16).ok()?))
}

/// Gives hosts the same name if most of their switches are the same, so that a port that is down or
/// in the wrong socket changes nothing. A group keeps a name that its hosts have, and is otherwise
/// named after its first switch.
pub(crate) fn name_groups<Host: Ord + Copy>(
    hosts: &BTreeMap<Host, Switches>,
    present_name: impl Fn(Host) -> Option<String>,
) -> BTreeMap<Host, String> {
    let mut alike: BTreeMap<&Switches, Vec<Host>> = BTreeMap::new();
    for (host, switches) in hosts.iter().filter(|(_, it)| !it.is_empty()) {
        alike.entry(switches).or_default().push(*host);
    }
    let mut alike = Vec::from_iter(alike);
    alike.sort_by_key(|(switches, hosts)| Reverse((hosts.len(), switches.len())));

    let mut groups: Vec<(&Switches, Vec<Host>)> = Vec::new();
    for (switches, hosts) in alike {
        let shares_most = |(usual, _): &&mut (&Switches, Vec<Host>)| {
            2 * usual.intersection(switches).count() > switches.len().min(usual.len())
        };
        match groups.iter_mut().find(shares_most) {
            Some((_, members)) => members.extend(hosts),
            None => groups.push((switches, hosts)),
        }
    }

    let mut names = BTreeMap::new();
    let mut taken = BTreeSet::new();
    for (switches, members) in groups {
        let mut votes: BTreeMap<String, usize> = BTreeMap::new();
        for name in members.iter().filter_map(|host| present_name(*host)) {
            *votes.entry(name).or_default() += 1;
        }
        let mut kept = Vec::from_iter(votes);
        kept.sort_by_key(|(_, votes)| Reverse(*votes));
        let kept = kept.into_iter().map(|(name, _)| name);
        let mut choices = kept.chain(switches.iter().map(|guid| format!("{guid:016x}")));
        if let Some(name) = choices.find(|name| !taken.contains(name)) {
            names.extend(members.into_iter().map(|host| (host, name.clone())));
            taken.insert(name);
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_is_down_or_miswired_and_a_leaf_that_is_off_change_no_name() {
        let hosts = |sets: [&[u64]; 5]| {
            BTreeMap::from_iter((0..).zip(sets.map(|it| Switches::from_iter(it.iter().copied()))))
        };
        let (left, right) = (&[1, 2, 3, 4][..], &[5, 6, 7, 8][..]);
        let first = name_groups(&hosts([left, left, left, right, right]), |_: u8| None);
        assert_eq!(BTreeSet::from_iter(first.values()).len(), 2);
        assert_eq!(first[&0], "0000000000000001");

        let damaged = hosts([&[2, 3, 4], &[2, 3], &[2, 3, 4, 5], right, right]);
        assert_eq!(
            name_groups(&damaged, |host| first.get(&host).cloned()),
            first
        );
    }
}

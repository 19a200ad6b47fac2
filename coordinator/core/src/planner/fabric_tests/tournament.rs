//! Decides which ports are tested against which, and what the results say of each port.
//!
//! A failed test blames two ports. So the first round pairs everyone, and the second pairs each
//! suspect with a port that has passed. A third does that again for what is still open.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::NodeName;

use crate::model::{Measurement, PortVerdict, Throughput};

const MOST_ROUNDS: usize = 3;
/// A port must reach this share of its rail's median. Figures vary by some percent, and a link that
/// has lost lanes or a generation has half its speed at most.
const PERCENT_OF_RAIL: u64 = 70;
/// It must also reach this share of the median of the rails that have its rate.
const PERCENT_OF_OTHER_RAILS: u64 = 60;
/// With fewer ports, the failure of all may be one port's.
const PORTS_OF_A_WHOLE_RAIL: usize = 3;
/// A good port meets its suspects one after another. With more for each, the rail itself is in doubt.
const MOST_SUSPECTS_EACH: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Pairing {
    pub rail: u32,
    pub nodes: [NodeName; 2],
}

#[derive(Clone, Default)]
pub(super) struct Tournament {
    rails: BTreeMap<u32, Rail>,
    /// The spec's `min-gbps`.
    least_mbps: u32,
    rounds_begun: usize,
    /// These nodes get no further tests. Those that they have finished still count.
    withdrawn: BTreeSet<NodeName>,
}

#[derive(Clone, Default)]
struct Rail {
    rate_mbps: u32,
    /// What ports that are not being tested have reached when they last passed.
    earlier_mbps: Vec<u32>,
    trials: BTreeMap<NodeName, Vec<Trial>>,
}

/// One test, as one of its two ports has seen it.
#[derive(Clone)]
struct Trial {
    partner: NodeName,
    sent: Throughput,
    received: Throughput,
}

/// What the tests say of one port.
pub(super) struct Judgement {
    pub verdict: PortVerdict,
    pub best: Option<Measurement>,
    pub median_mbps: u32,
    pub mark_mbps: u32,
    pub detail: String,
}

impl Trial {
    fn measurement(&self) -> Option<Measurement> {
        let (Throughput::Mbps(sent), Throughput::Mbps(received)) = (&self.sent, &self.received)
        else {
            return None;
        };
        Some(Measurement {
            partner: self.partner.clone(),
            sent_mbps: *sent,
            received_mbps: *received,
        })
    }

    /// Whether it has shown anything of the link.
    fn has_run(&self) -> bool {
        self.measurement().is_some()
            || [&self.sent, &self.received].contains(&&Throughput::NoTraffic)
    }

    fn complaint(&self) -> String {
        let partner = &self.partner;
        match (&self.sent, &self.received) {
            _ if self.has_run() => format!("no traffic gets through to {partner}"),
            (Throughput::NotRun(words), _) => words.clone(),
            (_, Throughput::NotRun(words)) => format!("on {partner}: {words}"),
            _ => {
                format!("it and {partner} cannot reach each other at the TCP ports 18515 and 18516")
            }
        }
    }
}

fn best_of(trials: &[Trial]) -> Option<Measurement> {
    let measurements = trials.iter().filter_map(Trial::measurement);
    measurements.max_by_key(Measurement::mbps)
}

/// The upper one of an even number, since a bad port drags its partner's figure down with its own.
fn median(mut figures: Vec<u32>) -> u32 {
    figures.sort_unstable();
    figures.get(figures.len() / 2).copied().unwrap_or(0)
}

fn percent(mbps: u32, percent: u64) -> u32 {
    u32::try_from(u64::from(mbps) * percent / 100).unwrap_or(u32::MAX)
}

impl Rail {
    /// Ports that are tested again are mostly bad ones, so their median alone would let them pass.
    fn median(&self) -> u32 {
        let bests = self.trials.values().filter_map(|trials| best_of(trials));
        median(bests.map(|it| it.mbps()).collect()).max(median(self.earlier_mbps.clone()))
    }

    fn passed(&self, mark: u32) -> BTreeSet<&NodeName> {
        let has_passed = |trials: &[Trial]| best_of(trials).is_some_and(|it| it.mbps() >= mark);
        let ports = self.trials.iter().filter(|(_, trials)| has_passed(trials));
        ports.map(|(name, _)| name).collect()
    }
}

/// One failure may be chance, and a failure against a port that has not passed may be that port's.
fn is_to_blame(trials: &[Trial], passed: &BTreeSet<&NodeName>) -> bool {
    trials.len() >= 2 && trials.iter().any(|trial| passed.contains(&trial.partner))
}

/// Pairs each with its neighbour. The last of an odd number meets both of the pair before it.
fn pair_neighbours(nodes: &[&NodeName]) -> Vec<[NodeName; 2]> {
    let pair = |one: &NodeName, other: &NodeName| [one.clone(), other.clone()];
    let mut pairs = Vec::from_iter(nodes.chunks_exact(2).map(|it| pair(it[0], it[1])));
    if let [.., first, second, last] = nodes
        && nodes.len() % 2 == 1
    {
        pairs.extend([pair(last, first), pair(last, second)]);
    }
    pairs
}

impl Tournament {
    pub fn new(least_mbps: u32) -> Self {
        Self {
            least_mbps,
            ..Self::default()
        }
    }

    pub fn add_port(&mut self, rail: u32, node: NodeName, rate_mbps: u32) {
        let rail = self.rails.entry(rail).or_default();
        rail.rate_mbps = rail.rate_mbps.max(rate_mbps);
        rail.trials.insert(node, Vec::new());
    }

    pub fn add_earlier_figure(&mut self, rail: u32, mbps: u32) {
        self.rails.entry(rail).or_default().earlier_mbps.push(mbps);
    }

    pub fn withdraw(&mut self, node: NodeName) {
        self.withdrawn.insert(node);
    }

    /// `sent` is what each of the two nodes was able to send.
    pub fn record(&mut self, Pairing { rail, nodes }: &Pairing, sent: [Throughput; 2]) {
        let Some(rail) = self.rails.get_mut(rail) else {
            return;
        };
        for (own, other) in [(0, 1), (1, 0)] {
            rail.trials
                .entry(nodes[own].clone())
                .or_default()
                .push(Trial {
                    partner: nodes[other].clone(),
                    sent: sent[own].clone(),
                    received: sent[other].clone(),
                });
        }
    }

    /// Each rail's median, and what a port of it must reach.
    fn marks(&self) -> BTreeMap<u32, (u32, u32)> {
        let medians = Vec::from_iter(
            self.rails
                .values()
                .map(|rail| (rail.rate_mbps, rail.median())),
        );
        let mut marks = BTreeMap::new();
        for (number, (rate, own)) in self.rails.keys().zip(&medians) {
            let alike = medians
                .iter()
                .filter(|(other, median)| other == rate && *median > 0);
            let of_rails = median(alike.map(|(_, median)| *median).collect());
            let mark = percent(*own, PERCENT_OF_RAIL)
                .max(percent(of_rails, PERCENT_OF_OTHER_RAILS))
                .max(self.least_mbps);
            marks.insert(*number, (*own, mark));
        }
        marks
    }

    /// Call this when all tests of the round before have ended. There are none when all is settled.
    pub fn next_round(&mut self) -> Vec<Pairing> {
        let mut pairings = Vec::new();
        for (number, (_, mark)) in self.marks() {
            let pairs = self.pairs_on(&self.rails[&number], mark);
            pairings.extend(pairs.into_iter().map(|nodes| Pairing {
                rail: number,
                nodes,
            }));
        }
        self.rounds_begun += 1;
        pairings
    }

    fn pairs_on(&self, rail: &Rail, mark: u32) -> Vec<[NodeName; 2]> {
        let passed = rail.passed(mark);
        let present = rail
            .trials
            .iter()
            .filter(|(name, _)| !self.withdrawn.contains(*name));
        let (good, mut suspects): (Vec<_>, Vec<_>) =
            present.partition(|(name, _)| passed.contains(name));
        // A test that a partner's death has cut short is made up for in a further round.
        let has_had_its_rounds =
            |trials: &[Trial]| self.rounds_begun.min(trials.len()) >= MOST_ROUNDS;
        suspects.retain(|(_, trials)| !is_to_blame(trials, &passed) && !has_had_its_rounds(trials));
        if suspects.len() > good.len() * MOST_SUSPECTS_EACH {
            let mut names = Vec::from_iter(suspects.iter().map(|(name, _)| *name));
            // All but the first move on by one place in each round, and so meet another partner.
            if let [_, others @ ..] = &mut names[..]
                && !others.is_empty()
            {
                others.rotate_left(self.rounds_begun % others.len());
            }
            return pair_neighbours(&names);
        }
        // The good port that follows a suspect is likely to be near it, and to have no other suspect.
        let mut pairs = Vec::new();
        let mut next = 0;
        for (suspect, trials) in suspects {
            next = next.max(good.partition_point(|(name, _)| *name < suspect));
            let in_turn = (next..next + good.len()).map(|place| good[place % good.len()].0);
            let mut strangers = in_turn.filter(|name| trials.iter().all(|it| it.partner != **name));
            let partner = strangers.next().unwrap_or(good[next % good.len()].0);
            pairs.push([suspect.clone(), partner.clone()]);
            next += 1;
        }
        pairs
    }

    /// By node and rail. A port that has had partners, and has finished no test, is left out.
    pub fn judgements(&self) -> BTreeMap<NodeName, BTreeMap<u32, Judgement>> {
        let mut judgements: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
        for (number, (median_mbps, mark_mbps)) in self.marks() {
            let rail = &self.rails[&number];
            let passed = rail.passed(mark_mbps);
            let have_run = rail
                .trials
                .values()
                .filter(|it| it.iter().any(Trial::has_run));
            let failed = have_run.count() - passed.len();
            let is_rail_down =
                failed >= PORTS_OF_A_WHOLE_RAIL && failed > passed.len() * MOST_SUSPECTS_EACH;
            for (name, trials) in &rail.trials {
                let verdict = if rail.trials.len() == 1 {
                    PortVerdict::Untested
                } else if trials.is_empty() {
                    continue;
                } else if passed.contains(name) {
                    PortVerdict::Passed
                } else {
                    verdict_of_failure(trials, &passed, is_rail_down)
                };
                let best = best_of(trials);
                let unmeasured = trials.last().filter(|_| best.is_none());
                let judgement = Judgement {
                    verdict,
                    detail: unmeasured.map(Trial::complaint).unwrap_or_default(),
                    best,
                    median_mbps,
                    mark_mbps,
                };
                judgements
                    .entry(name.clone())
                    .or_default()
                    .insert(number, judgement);
            }
        }
        judgements
    }
}

fn verdict_of_failure(
    trials: &[Trial],
    passed: &BTreeSet<&NodeName>,
    is_rail_down: bool,
) -> PortVerdict {
    let telling = Vec::from_iter(
        trials
            .iter()
            .filter(|it| it.has_run() && passed.contains(&it.partner)),
    );
    if !trials.iter().any(Trial::has_run) {
        PortVerdict::CouldNotRun
    } else if is_rail_down {
        PortVerdict::Fabric
    } else if telling.is_empty() || !is_to_blame(trials, passed) {
        PortVerdict::Undecided
    } else if telling.iter().any(|trial| trial.measurement().is_some()) {
        PortVerdict::Slow
    } else {
        PortVerdict::NoTraffic
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use PortVerdict::*;

    /// Each node has its ports' speeds by rail. One of 0 carries nothing, and at `None` the program
    /// does not start. Returns the verdicts on the first rail, and how many rounds had tests.
    fn play(mut tournament: Tournament, nodes: &[&[Option<u32>]]) -> (Vec<PortVerdict>, usize) {
        let name = |index: usize| format!("n{index:03}").parse::<NodeName>().unwrap();
        let speeds = BTreeMap::from_iter(
            nodes
                .iter()
                .enumerate()
                .map(|(index, it)| (name(index), *it)),
        );
        for (node, ports) in &speeds {
            for rail in 0..ports.len() {
                tournament.add_port(rail as u32, node.clone(), 400_000);
            }
        }
        let mut rounds = 0;
        loop {
            let pairings = tournament.next_round();
            if pairings.is_empty() {
                break;
            }
            rounds += 1;
            for pairing in pairings {
                let [one, other] = pairing
                    .nodes
                    .each_ref()
                    .map(|it| speeds[it][pairing.rail as usize]);
                let sent = match one.min(other) {
                    None => Throughput::NotRun("no device".into()),
                    Some(0) => Throughput::NoTraffic,
                    Some(mbps) => Throughput::Mbps(mbps),
                };
                tournament.record(&pairing, [sent.clone(), sent]);
            }
        }
        let judgements = tournament.judgements();
        (
            judgements.values().map(|it| it[&0].verdict).collect(),
            rounds,
        )
    }

    fn of_one_rail(speeds: &[u32]) -> (Vec<PortVerdict>, usize) {
        let ports = Vec::from_iter(speeds.iter().map(|it| [Some(*it)]));
        play(
            Tournament::new(0),
            &Vec::from_iter(ports.iter().map(|it| &it[..])),
        )
    }

    #[test]
    fn a_sound_fleet_takes_one_round_and_a_bad_port_is_named_in_two() {
        assert_eq!(of_one_rail(&[100, 95, 105, 100]), (vec![Passed; 4], 1));
        assert_eq!(
            of_one_rail(&[100, 50, 100, 100]),
            (vec![Passed, Slow, Passed, Passed], 2)
        );
        assert_eq!(
            of_one_rail(&[100, 100, 100, 0]),
            (vec![Passed, Passed, Passed, NoTraffic], 2)
        );
        assert_eq!(
            of_one_rail(&[50, 100, 100]),
            (vec![Slow, Passed, Passed], 1)
        );

        let mut large = [100; 500];
        large[123] = 50;
        let (verdicts, rounds) = of_one_rail(&large);
        assert_eq!((verdicts[123], rounds), (Slow, 2));
        assert_eq!(verdicts.iter().filter(|it| **it == Passed).count(), 499);
    }

    #[test]
    fn dead_ports_in_every_first_pair_are_still_found() {
        assert_eq!(
            of_one_rail(&[0, 100, 0, 100]).0,
            [NoTraffic, Passed, NoTraffic, Passed]
        );
    }

    #[test]
    fn two_ports_are_undecided_and_a_whole_rail_is_the_fabrics_fault() {
        assert_eq!(of_one_rail(&[0, 100]).0, [Undecided; 2]);
        assert_eq!(of_one_rail(&[0; 4]).0, [Fabric; 4]);
        let half_as_fast: &[_] = &[Some(50), Some(100), Some(100)];
        assert_eq!(play(Tournament::new(0), &[half_as_fast; 4]).0, [Fabric; 4]);
        assert_eq!(
            play(Tournament::new(101), &[&[Some(100)][..]; 4]).0,
            [Fabric; 4]
        );
    }

    #[test]
    fn a_few_ports_that_pass_do_not_condemn_all_others() {
        let mut nodes = [&[Some(90)][..]; 100];
        nodes[..2].fill(&[Some(110)]);
        let (verdicts, _) = play(Tournament::new(100), &nodes);
        assert_eq!(verdicts[..2], [Passed; 2]);
        assert_eq!(verdicts[2..], [Fabric; 98]);
    }

    #[test]
    fn a_program_that_does_not_start_condemns_nobody() {
        let (good, broken): (&[_], &[_]) = (&[Some(100)], &[None]);
        let verdicts = |nodes: [&[Option<u32>]; 4]| play(Tournament::new(0), &nodes).0;
        assert_eq!(
            verdicts([broken, good, good, good]),
            [CouldNotRun, Passed, Passed, Passed]
        );
        assert_eq!(verdicts([broken; 4]), [CouldNotRun; 4]);
    }

    #[test]
    fn slow_ports_that_are_tested_among_themselves_do_not_pass() {
        let mut tournament = Tournament::new(0);
        tournament.add_earlier_figure(0, 100);
        assert_eq!(play(tournament, &[&[Some(50)][..]; 2]).0, [Undecided; 2]);
    }
}

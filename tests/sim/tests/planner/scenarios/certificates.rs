//! Certificates that are watched, renewed in time, and renewed too late.

use std::time::Duration;

use muster_core::model::{Purpose, Time};
use muster_core::planner::Notice;
use muster_core::spec::{DistroName, Renew};
use muster_proto::v1::Phase;

use super::{apply, name, restarted};
use crate::sim::{self, Sim};

const DISTROS: [DistroName; 3] = [DistroName::Kubeadm, DistroName::Rke2, DistroName::K3s];
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const YEAR: Duration = DAY.saturating_mul(365);
const SHORT: Duration = Duration::from_secs(5 * 60);
const HEADS: [&str; 3] = ["heads-0", "heads-1", "heads-2"];

fn booted(distro: DistroName, renew: Renew, lifetime: Duration) -> Sim {
    let mut spec = sim::standard_spec_for(distro, 3, 2);
    spec.certificates.renew = renew;
    let mut sim = Sim::new(1, spec);
    sim.world.issuer.lifetime = lifetime;
    sim.boot_all();
    sim
}

fn formed(distro: DistroName, renew: Renew, lifetime: Duration) -> Sim {
    let mut sim = booted(distro, renew, lifetime);
    sim.run_until_ready();
    sim.run_for(2);
    sim
}

/// Nothing happens for a long time, after which the planner has heard from everyone again.
fn skip(sim: &mut Sim, span: Duration) {
    sim.stop_coordinator();
    sim.now = sim.now + span;
    sim.run_for(65);
    sim.start_coordinator();
    sim.run_for(35);
}

fn renew(sim: &mut Sim, nodes: &[&str]) -> Result<String, String> {
    let names = Vec::from_iter(nodes.iter().copied().map(name));
    sim.operate(|planner, _, now| planner.renew_certificates(&names, now))
        .map_err(|declined| declined.to_string())
}

/// The nodes on which a renewal's job was started, in order.
fn renewed(sim: &Sim) -> Vec<&str> {
    let begun = sim.notices.iter().filter_map(|notice| match notice {
        Notice::RenewalBegun(node) => Some(node.as_str()),
        _ => None,
    });
    begun.collect()
}

fn is_renewing(sim: &Sim) -> bool {
    let mut steps = sim.store.nodes.values().flat_map(|node| &node.turn);
    steps.any(|step| step.purpose == Purpose::Renew)
}

/// The end of the first certificate that any program uses.
fn first_end(sim: &Sim) -> Time {
    let machines = sim.world.machines.iter();
    machines
        .filter_map(|it| it.certificates_end())
        .min()
        .unwrap()
}

#[test]
fn short_certificates_outlive_three_renewals_with_no_failed_call_and_no_drain() {
    for distro in DISTROS {
        let mut sim = formed(distro, Renew::Automatic, SHORT);
        for _ in 0..SHORT.as_secs() * 5 {
            sim.step();
            assert!(sim.now < first_end(&sim), "{distro}");
            assert!(!sim.world.may_fail_a_call(), "{distro}");
            assert_eq!(sim.world.cordoned(), [""; 0]);
        }
        let times = |node| renewed(&sim).iter().filter(|it| **it == node).count();
        for head in HEADS {
            assert!(
                (3..=6).contains(&times(head)),
                "{distro}: {:?}",
                renewed(&sim)
            );
        }
        assert_eq!(times("workers-0") >= 3, distro != DistroName::Kubeadm);
    }
}

#[test]
fn manual_certificates_are_warned_of_from_90_days_before_and_renewed_on_request() {
    for distro in DISTROS {
        let mut sim = formed(distro, Renew::Manual, YEAR);
        let kinds = Vec::from_iter(sim.status().certificates.into_iter().map(|it| it.kind));
        assert_eq!(kinds[..2], ["ca", "leaf"]);
        skip(&mut sim, DAY * 274);
        assert_eq!(sim.status().problems, []);
        skip(&mut sim, DAY * 2);
        sim.expect("heads-0", Phase::Ready, "ends at 2028-01-15T08:00");
        assert_eq!(renewed(&sim), [""; 0]);

        assert_eq!(sim.follow_advice(), ["muster certs renew"]);
        assert_eq!(sim.status().cluster.unwrap().phase(), Phase::Waiting);
        sim.run_until_ready();
        assert!(first_end(&sim) > sim.now + DAY * 360);
        assert_eq!(sim.status().problems, []);
    }
}

#[test]
fn a_request_renews_a_server_that_is_far_from_its_end_and_releases_no_held_change() {
    for distro in DISTROS {
        let mut sim = formed(distro, Renew::Manual, YEAR);
        apply(&mut sim, |spec| sim::set_max_pods(spec, 50)).unwrap();
        skip(&mut sim, DAY);
        renew(&mut sim, &["heads-1"]).unwrap();
        sim.run_until_ready();

        assert_eq!(renewed(&sim), ["heads-1"]);
        let list = sim.planner.as_ref().unwrap().certificates(sim.now);
        let mut leaves = list
            .certificates
            .iter()
            .filter(|it| it.node == "heads-1" && it.kind == "leaf");
        assert!(leaves.all(|it| it.ends_ms > (sim.now + YEAR).0 - 600_000));
        sim.expect("heads-1", Phase::Ready, "is held");
        assert_eq!(restarted(&sim), [""; 0]);
        let mut files = sim.machine("heads-1").disk.values();
        assert!(!files.any(|text| text.contains("maxPods") || text.contains("max-pods")));
    }
}

#[test]
fn a_cluster_whose_certificates_have_expired_says_so_and_is_revived() {
    for distro in DISTROS {
        let mut sim = formed(distro, Renew::Manual, YEAR);
        skip(&mut sim, DAY * 400);
        for node in ["heads-0", "workers-0"] {
            sim.expect(node, Phase::Waiting, "expired at");
        }
        assert_eq!(sim.follow_advice(), ["muster certs renew"]);
        sim.run_until_ready();
        assert!(first_end(&sim) > sim.now + DAY * 360, "{distro}");
        assert_eq!(renewed(&sim).len(), 5, "{distro}: {:?}", renewed(&sim));
    }
}

#[test]
fn a_worker_that_was_off_until_its_certificate_expired_comes_back() {
    for distro in DISTROS {
        let mut sim = formed(distro, Renew::Automatic, SHORT);
        sim.machine("workers-0").cut_power();
        sim.run_for(SHORT.as_secs() + 60);
        let list = sim.planner.as_ref().unwrap().certificates(sim.now);
        assert_eq!(list.unknown, ["workers-0"]);
        // The dead worker has not kept the other from its renewals.
        assert!(sim.machine("workers-1").certificates_end() > Some(sim.now));

        sim.machine("workers-0").on = true;
        sim.run_until(120, |sim| first_end(sim) > sim.now);
    }
}

#[test]
fn a_renewal_that_does_not_help_is_not_repeated() {
    let mut sim = formed(DistroName::Kubeadm, Renew::Automatic, YEAR);
    sim.world.issuer.has_ca_key = false;
    for days in [250, 100] {
        skip(&mut sim, DAY * days);
        sim.run_for(120);
        assert_eq!(renewed(&sim).len(), 3);
        sim.expect("heads-0", Phase::Ready, "does not try again by itself");
    }
}

#[test]
fn a_clock_that_is_a_year_ahead_causes_one_orderly_renewal() {
    let mut sim = formed(DistroName::K3s, Renew::Automatic, YEAR);
    sim.skew = 400 * 86_400_000;
    sim.start_coordinator();
    for _ in 0..600 {
        sim.step();
        assert!(!sim.world.may_fail_a_call());
    }
    assert_eq!(renewed(&sim).len(), 5);
    sim.expect("heads-0", Phase::Ready, "check the clocks");
}

#[test]
fn a_ca_that_ends_is_warned_of_and_causes_no_renewal() {
    let mut sim = booted(DistroName::Kubeadm, Renew::Automatic, YEAR);
    sim.world.issuer.ca_lifetime = DAY * 80;
    sim.run_until_ready();
    sim.run_for(20);
    sim.expect("heads-0", Phase::Ready, "muster cannot renew a CA");
    skip(&mut sim, DAY * 300);
    let refusal = renew(&mut sim, &[]).unwrap_err();
    assert!(refusal.contains("no renewal can help"), "{refusal}");
    assert_eq!(renewed(&sim), [""; 0]);
}

#[test]
fn with_a_server_dead_only_a_renewal_that_leaves_etcd_running_goes_on() {
    for distro in [DistroName::Kubeadm, DistroName::Rke2] {
        let mut sim = formed(distro, Renew::Manual, YEAR);
        sim.machine("heads-2").cut_power();
        sim.run_for(90);
        renew(&mut sim, &HEADS).unwrap();
        sim.run_for(90);
        if distro == DistroName::Kubeadm {
            assert_eq!(renewed(&sim).len(), 2);
        } else {
            sim.expect("heads-0", Phase::Ready, "etcd cannot spare it");
        }
        sim.machine("heads-2").on = true;
        sim.run_until(300, |sim| renewed(sim).len() == 3);
    }
}

#[test]
fn a_renewal_is_finished_after_a_kill_at_any_moment() {
    let kills: [fn(&mut Sim); 3] = [
        Sim::start_coordinator,
        |sim| sim.machine("heads-0").crash_agent(),
        Sim::lose_store,
    ];
    for distro in DISTROS {
        let mut sim = formed(distro, Renew::Manual, YEAR);
        for (kill, ticks) in kills
            .iter()
            .flat_map(|kill| [1, 3, 7].map(|ticks| (kill, ticks)))
        {
            let before = renewed(&sim).len();
            renew(&mut sim, &["heads-0"]).unwrap();
            sim.run_until(90, |sim| renewed(sim).len() > before);
            let begun = sim.now;
            (0..ticks + 2).for_each(|_| sim.step());
            kill(&mut sim);
            sim.run_for(10);
            sim.run_until(120, |sim| {
                let mut machines = sim.world.machines.iter();
                !machines.any(sim::Machine::is_marked_as_renewing) && sim.is_ready()
            });

            let list = sim.planner.as_ref().unwrap().certificates(sim.now);
            let leaf = list
                .certificates
                .iter()
                .find(|it| it.node == "heads-0" && it.kind == "leaf");
            assert!(
                leaf.unwrap().ends_ms + 1000 > (begun + YEAR).0,
                "{distro} {ticks}"
            );
        }
    }
}

#[test]
fn a_renewal_that_keeps_failing_is_given_up_and_holds_no_other_server_up() {
    let mut sim = formed(DistroName::Kubeadm, Renew::Automatic, YEAR);
    sim.machine("heads-0").broken = Some("renew-certificates");
    skip(&mut sim, DAY * 250);
    sim.run_for(180);
    sim.expect("heads-0", Phase::Ready, "was given up: exit status 1");
    let mut tried = renewed(&sim);
    tried.sort_unstable();
    assert_eq!(
        tried,
        ["heads-0", "heads-0", "heads-0", "heads-1", "heads-2"]
    );

    sim.machine("heads-0").broken = None;
    assert_eq!(sim.follow_advice(), ["muster certs renew heads-0"]);
    sim.run_until_ready();
    assert_eq!(sim.status().problems, []);
}

#[test]
fn a_cancelled_renewal_leaves_the_server_running_and_the_others_untouched() {
    let mut sim = formed(DistroName::K3s, Renew::Manual, YEAR);
    let refusal = renew(&mut sim, &["lb-0"]).unwrap_err();
    assert!(refusal.contains("no member"), "{refusal}");
    renew(&mut sim, &[]).unwrap();
    sim.run_until(60, |sim| {
        let mut servers = sim.world.machines.iter();
        servers.any(|it| it.is_running("wait:etcd"))
    });
    let begun = renewed(&sim).len();
    sim.operate(|planner, _, now| planner.cancel_renewals(now));
    sim.run_for(60);
    sim.run_until_ready();
    assert!(!is_renewing(&sim));
    assert_eq!(renewed(&sim).len(), begun);
    assert_eq!(sim.world.backends.len(), 3);
}

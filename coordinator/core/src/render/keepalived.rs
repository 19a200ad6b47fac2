//! A load balancer's keepalived config for `endpoint.floating`, and the steps that put it into
//! service and take it out again.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use muster_proto::NodeName;
use muster_proto::v1::check::Kind;
use muster_proto::v1::service_step::Verb;
use muster_proto::v1::step::Action;
use muster_proto::v1::{Impact, Probe, RemoveStep, Step};
use serde_json::json;

use super::haproxy;
use super::probe::{self, Pace};
use super::step::{self, StepExt};

pub const SERVICE: &str = "keepalived";
pub const CONFIG_FILE: &str = "/etc/keepalived/keepalived.conf";
/// In the journal of a load balancer from its first config until keepalived is taken out of service.
pub const CONFIG_STEP: &str = "file:/etc/keepalived/keepalived.conf";
/// SELinux's policy lets keepalived run the scripts in this folder unconfined.
const HEALTH_SCRIPT: &str = "/usr/libexec/keepalived/muster-check-haproxy";
const TEMPLATE: &str = include_str!("../../templates/keepalived.conf");
/// The config that the load balancer has now.
pub const CURRENT: &str = "keepalived-config";
/// Its output is empty while keepalived runs.
pub const STOPPED: &str = "keepalived-stopped";
const SAY_IF_STOPPED: &str = "grep -qsx keepalived /proc/[0-9]*/comm || echo stopped";
const PROBE_SECONDS: u32 = 10;

const HIGHEST_PRIORITY: usize = 250;
/// A lower priority waits longer before it takes over. This step comes to about 80 ms, in which the
/// one before has made itself heard.
const PRIORITY_STEP: usize = 40;

/// The addresses of load balancers, by their names.
pub type Peers = BTreeMap<NodeName, IpAddr>;

/// What a load balancer shares, and with whom.
#[derive(Clone, Debug, PartialEq)]
pub struct Sharing {
    pub floating: IpAddr,
    /// The other load balancers.
    pub peers: Peers,
}

/// The load balancer that a config is for.
pub struct Member<'a> {
    pub name: &'a NodeName,
    pub address: IpAddr,
    /// The one that has `address`. A machine under `--root` has none.
    pub interface: Option<&'a str>,
}

pub fn config(member: &Member, sharing: &Sharing) -> Result<String, minijinja::Error> {
    let ahead = sharing.peers.keys().filter(|peer| *peer < member.name);
    let priority = HIGHEST_PRIORITY.saturating_sub(PRIORITY_STEP * ahead.count());
    let values = json!({
        "name": member.name,
        "own": member.address,
        "interface": member.interface,
        "floating": IpNet::from(sharing.floating),
        "router_id": router_id(sharing.floating),
        "priority": priority.max(1),
        "peers": sharing.peers,
        "health_script": HEALTH_SCRIPT,
        "health_port": haproxy::HEALTH_PORT,
    });
    super::template(TEMPLATE, &values)
}

/// VRRP tells the groups of a network apart by a number from 1 to 255. The address's last byte
/// gives two clusters in one /24 different numbers.
fn router_id(floating: IpAddr) -> u8 {
    let last_byte = match floating {
        IpAddr::V4(address) => address.octets()[3],
        IpAddr::V6(address) => address.octets()[15],
    };
    if last_byte == 0 { u8::MAX } else { last_byte }
}

/// Reads a config that muster wrote. Returns `None` for any other.
pub fn sharing_in(config: &str) -> Option<Sharing> {
    if !config.starts_with("# Written by muster") {
        return None;
    }
    let mut floating = None;
    let mut peers = Peers::new();
    for line in config.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [address, "#", "floating"] => floating = Some(address.parse::<IpNet>().ok()?.addr()),
            [address, "#", "peer", name] => {
                peers.insert(name.parse().ok()?, address.parse().ok()?);
            }
            _ => {}
        }
    }
    Some(Sharing {
        floating: floating?,
        peers,
    })
}

pub fn probes(pace: Pace) -> [Probe; 2] {
    let ask = step::argv(&["sh", "-c", SAY_IF_STOPPED, STOPPED], PROBE_SECONDS);
    [
        probe::read(CURRENT, CONFIG_FILE),
        probe::new(STOPPED, Kind::Command(ask), pace.interval_ms()),
    ]
}

/// `impact` is what the new config costs. A reload leaves the address where it is.
pub fn steps(member: &Member, config: String, impact: Impact) -> Vec<Step> {
    let script = include_str!("../../scripts/check-haproxy.sh");
    let mut file = step::file(CONFIG_FILE, config, 0o644).impact(impact);
    // keepalived looks for the interface and the script, which under `--root` it would not find.
    if member.interface.is_some() {
        file = file.validated_by(&["keepalived", "--config-test", "--use-file"]);
    }
    let reload = step::service(SERVICE, Verb::Reload)
        .on_change_of(&[&file])
        .impact(Impact::Reload);
    vec![
        step::wait_for_preparable(SERVICE),
        step::file(HEALTH_SCRIPT, script.to_owned(), 0o755),
        file,
        reload,
        step::service(SERVICE, Verb::Enable),
        step::service(SERVICE, Verb::Start),
    ]
}

/// Runs once for each `occasion`. A keepalived that stops tells its peers to take over at once, and
/// one that starts leaves the address with them. So the load balancer can still step in afterwards.
pub fn hand_over(occasion: &str) -> Step {
    let restart = Step {
        name: "hand-over-floating-address".to_owned(),
        ..step::service(SERVICE, Verb::TryRestart)
    };
    restart.on_change_of(&[]).judged_by(occasion)
}

pub fn stop() -> [Step; 2] {
    [Verb::Disable, Verb::Stop].map(|verb| step::service(SERVICE, verb))
}

/// Comes after [`stop`], and takes [`CONFIG_STEP`] out of the journal.
pub fn remove_config() -> Step {
    let remove = RemoveStep {
        path: CONFIG_FILE.to_owned(),
    };
    step::named(CONFIG_STEP.to_owned(), Action::Remove(remove))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(floating: &str, own: &str, peers: &[(&str, &str)]) -> (String, Sharing) {
        let peer =
            |(name, address): &(&str, &str)| (name.parse().unwrap(), address.parse().unwrap());
        let sharing = Sharing {
            floating: floating.parse().unwrap(),
            peers: peers.iter().map(peer).collect(),
        };
        let member = Member {
            name: &"lb-1".parse().unwrap(),
            address: own.parse().unwrap(),
            interface: Some("eth0"),
        };
        (config(&member, &sharing).unwrap(), sharing)
    }

    #[test]
    fn the_address_and_the_peers_are_read_back_from_musters_config_and_from_no_other() {
        for (config, sharing) in [
            rendered("10.0.0.5", "10.0.0.2", &[("lb-0", "10.0.0.1")]),
            rendered("fd00::5", "fd00::2", &[("a", "fd00::1"), ("z", "fd00::3")]),
            rendered("10.0.0.5", "10.0.0.2", &[]),
        ] {
            assert_eq!(sharing_in(&config), Some(sharing));
            assert_eq!(sharing_in(config.split_once('\n').unwrap().1), None);
        }
    }

    #[test]
    fn the_router_id_and_the_priority_stay_within_what_vrrp_allows() {
        let names = ["a", "b", "c", "d", "e", "f", "g"];
        let (config, _) = rendered("fd00::100", "fd00::2", &names.map(|name| (name, "fd00::1")));
        assert!(config.contains(" virtual_router_id 255\n"), "{config}");
        assert!(config.contains(" priority 1\n"), "{config}");
    }
}

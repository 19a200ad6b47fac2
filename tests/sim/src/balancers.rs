//! Models of keepalived on the load balancers, and of a node's own balancer. Both go by the real
//! config files.

use std::net::IpAddr;

use muster_proto::v1::InterfaceAddress;
use muster_proto::v1::service_step::Verb;

use crate::cluster::World;
use crate::machine::Machine;

const CONFIG_FILE: &str = "/etc/keepalived/keepalived.conf";
/// How long a keepalived that has just started waits for HAProxy's health and for an advertisement.
const STARTING_TICKS: u32 = 6;

#[derive(Default)]
pub struct Keepalived {
    is_enabled: bool,
    /// The config that it runs with. It is `None` while keepalived is stopped.
    pub config: Option<Config>,
    pub holds_address: bool,
    /// How often it has been started.
    pub starts: u32,
    /// The machine's firewall drops the advertisements of its peers.
    pub is_deaf: bool,
    ticks_to_wait: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub floating: IpAddr,
    pub peers: Vec<IpAddr>,
    priority: u8,
}

impl Config {
    fn parse(text: &str) -> Self {
        let first_words_in = |block: &str| {
            let lines = text.lines().map(str::trim);
            let inside = lines.skip_while(|line| !line.starts_with(block)).skip(1);
            let entries = inside.take_while(|line| *line != "}");
            Vec::from_iter(
                entries.map(|line| line.split([' ', '/']).next().unwrap().parse().unwrap()),
            )
        };
        let priority = text
            .lines()
            .find_map(|line| line.trim().strip_prefix("priority "));
        Self {
            floating: first_words_in("virtual_ipaddress")[0],
            peers: first_words_in("unicast_peer"),
            priority: priority.unwrap().parse().unwrap(),
        }
    }
}

impl Machine {
    pub fn control_keepalived(&mut self, verb: Verb) {
        let running = self.keepalived.config.clone();
        match (verb, running) {
            (Verb::Enable, _) => self.keepalived.is_enabled = true,
            (Verb::Disable, _) => self.keepalived.is_enabled = false,
            (Verb::Stop, _) => self.stop_keepalived(),
            (Verb::Start | Verb::Reload, None) | (Verb::TryRestart, Some(_)) => {
                self.start_keepalived()
            }
            (Verb::Reload, Some(old)) => {
                let new = Config::parse(&self.disk[CONFIG_FILE]);
                // Without peers it uses multicast, which makes it another instance.
                if new.floating != old.floating || new.peers.is_empty() != old.peers.is_empty() {
                    self.release_address();
                }
                self.keepalived.config = Some(new);
            }
            (Verb::Start, Some(_)) | (Verb::TryRestart, None) => {}
            _ => panic!("the simulator does not know {verb:?} for keepalived"),
        }
    }

    /// It is as it will be when the machine is on again.
    pub(crate) fn keepalived_loses_power(&mut self) {
        self.stop_keepalived();
        if self.keepalived.is_enabled {
            self.start_keepalived();
        }
    }

    fn start_keepalived(&mut self) {
        self.release_address();
        self.keepalived.config = Some(Config::parse(&self.disk[CONFIG_FILE]));
        self.keepalived.starts += 1;
        self.keepalived.ticks_to_wait = STARTING_TICKS;
    }

    fn stop_keepalived(&mut self) {
        self.release_address();
        self.keepalived.config = None;
    }

    /// The address goes to the front of the list, where the kernel puts a new one of IPv6.
    fn take_address(&mut self, floating: IpAddr) {
        self.keepalived.holds_address = true;
        let entry = InterfaceAddress {
            address: floating.to_string(),
            ..self.facts.addresses[0].clone()
        };
        self.facts.addresses.insert(0, entry);
    }

    fn release_address(&mut self) {
        if std::mem::take(&mut self.keepalived.holds_address) {
            self.facts.addresses.remove(0);
        }
    }

    /// The floating address that it has now.
    pub(crate) fn floating_address(&self) -> Option<IpAddr> {
        let config = self.keepalived.config.as_ref()?;
        (self.on && self.keepalived.holds_address).then_some(config.floating)
    }

    pub(crate) fn stop_haproxy(&mut self) {
        assert!(
            !self.kubelet_uses_own_balancer,
            "{} stopped the balancer that its kubelet uses",
            self.name
        );
        self.backends.clear();
    }
}

impl World {
    /// One tick of one machine's keepalived.
    pub(crate) fn run_keepalived(&mut self, index: usize) {
        let machine = &self.machines[index];
        let Some(own) = machine.keepalived.config.clone() else {
            return;
        };
        let loudest = self
            .machines
            .iter()
            .filter(|other| other.floating_address() == Some(own.floating))
            .filter_map(|other| other.keepalived.config.as_ref())
            .filter(|other| other.peers.contains(&machine.address) && !machine.keepalived.is_deaf)
            .map(|other| other.priority)
            .max();

        let machine = &mut self.machines[index];
        if machine.keepalived.ticks_to_wait > 0 {
            machine.keepalived.ticks_to_wait -= 1;
        } else if loudest.is_none() && !machine.keepalived.holds_address {
            machine.take_address(own.floating);
        } else if loudest > Some(own.priority) {
            machine.release_address();
        }
    }

    /// The names of the machines that have a floating address.
    pub fn holders(&self) -> Vec<&str> {
        let holders = self.machines.iter();
        let holders = holders.filter(|machine| machine.floating_address().is_some());
        holders.map(|machine| machine.name.as_str()).collect()
    }

    /// The cluster that answers through this machine's HAProxy.
    pub(crate) fn answering_through(&self, machine: &Machine) -> Option<&str> {
        let mut backends = machine.backends.values();
        backends.find_map(|address| self.answering_at(*address))
    }
}

//! Checks that the machine's own firewall lets the other machines reach the ports that it serves.
//!
//! muster never changes a firewall, and cannot see a cloud's.

mod iptables;
mod nftables;
mod rules;

use std::net::IpAddr;

use super::{Finding, Inspection, Severity};
use crate::distro::{self, Place, pod_network};
use crate::render::API_PORT;
use crate::spec::Role;
use rules::{Packet, Table};

const ETCD_PORTS: [u16; 2] = [2379, 2380];
const KUBELET_PORT: u16 = 10250;
const VXLAN_PORT: u16 = 8472;

struct Need {
    port: u16,
    protocol: &'static str,
    /// No cluster can form without it. Otherwise only some of it does not work.
    is_vital: bool,
}

fn needs(place: Place) -> Vec<Need> {
    let Place { spec, pool, .. } = place;
    let tcp = |port| Need {
        port,
        protocol: "tcp",
        is_vital: true,
    };
    let machines: u64 = spec
        .pools
        .values()
        .filter(|it| !it.roles.is_empty())
        .map(|it| u64::from(it.count))
        .sum();
    let has_peers = machines > 1 || spec.kubernetes.join.is_some();

    let mut needs = Vec::new();
    if pool.is_infrastructure() {
        for listener in distro::of(spec).listeners() {
            // A server with etcd alone is asked only by its peers, at the port for joining.
            let serves = listener.port != API_PORT
                || pool.has(Role::ControlPlane)
                || pool.has(Role::LoadBalancer);
            if serves {
                needs.push(Need {
                    is_vital: has_peers,
                    ..tcp(listener.port)
                });
            }
        }
    }
    let is_split = spec
        .pools_with(Role::ControlPlane)
        .any(|(_, it)| !it.has(Role::Etcd));
    if pool.has(Role::Etcd) && spec.expected(Role::Etcd) > 1 {
        needs.extend(ETCD_PORTS.map(tcp));
    } else if pool.has(Role::Etcd) && is_split {
        needs.push(tcp(ETCD_PORTS[0]));
    }
    if pool.is_in_cluster() && has_peers {
        needs.push(Need {
            is_vital: false,
            ..tcp(KUBELET_PORT)
        });
        if pod_network::uses_flannel_vxlan(spec) {
            needs.push(Need {
                port: VXLAN_PORT,
                protocol: "udp",
                is_vital: false,
            });
        }
    }
    needs
}

pub(super) fn check(it: &mut Inspection, address: IpAddr) {
    let needs = needs(it.place);
    if needs.is_empty() {
        return;
    }
    let interface = pod_network::interface_of(it.scope, address);
    let Place { spec, pool, .. } = it.place;
    let needs_vrrp = pool.has(Role::LoadBalancer)
        && spec.endpoint.floating.is_some()
        && spec.expected(Role::LoadBalancer) > 1;
    let script = include_str!("../../../../scripts/check-firewall.sh");
    let program = if address.is_ipv6() {
        "ip6tables-save"
    } else {
        "iptables-save"
    };
    it.ask("firewall", script, &[program], |output| {
        let mut findings = Vec::new();
        for table in &tables(output, address) {
            findings.extend(judge(table, &needs, address, interface));
            if needs_vrrp {
                findings.extend(judge_vrrp(table, address, interface));
            }
        }
        findings
    });
}

fn tables(output: &str, address: IpAddr) -> Vec<Table> {
    let lines = output.lines().filter(|line| line.starts_with('{'));
    let tables = lines.filter_map(|line| nftables::table(line, address));
    tables.chain(iptables::table(output)).collect()
}

fn judge(
    table: &Table,
    needs: &[Need],
    address: IpAddr,
    interface: Option<&str>,
) -> Option<Finding> {
    let blocks = |need: &Need, source| {
        let Need { port, protocol, .. } = *need;
        table.blocks(&Packet {
            protocol,
            port,
            source,
            destination: address,
            interface,
        })
    };
    // The machine's own address stands for those of its neighbours.
    let blocked = Vec::from_iter(needs.iter().filter(|need| blocks(need, Some(address))));
    if blocked.is_empty() {
        return None;
    }
    let is_certain = blocked
        .iter()
        .any(|need| need.is_vital && blocks(need, None));
    let ports = Vec::from_iter(
        blocked
            .iter()
            .map(|it| format!("{}/{}", it.port, it.protocol)),
    );
    let text = format!(
        "its firewall blocks {}, which other machines of the cluster must reach; {}",
        ports.join(", "),
        remedy(table, &ports)
    );
    Some(Finding::new(
        if is_certain {
            Severity::Holds
        } else {
            Severity::Warning
        },
        text,
    ))
}

/// A load balancer that hears no advertisements takes the floating address though another has it.
fn judge_vrrp(table: &Table, address: IpAddr, interface: Option<&str>) -> Option<Finding> {
    let blocks = |source| {
        table.blocks(&Packet {
            protocol: rules::VRRP,
            port: 0,
            source,
            destination: address,
            interface,
        })
    };
    // Rules for VRRP usually name each peer, so the machine's own address cannot stand for them.
    if !blocks(None) {
        return None;
    }
    let remedy = if is_firewalld(table) {
        "run `firewall-cmd --permanent --add-protocol=vrrp && firewall-cmd --reload`, as a hook can"
            .to_owned()
    } else if is_ufw(table) {
        "run `ufw allow from ADDRESS` for each of them, as a hook can".to_owned()
    } else {
        accept_in(table)
    };
    let text = format!(
        "its firewall blocks VRRP (IP protocol 112), which the other load balancers send to share \
         the floating address; {remedy}"
    );
    Some(Finding::new(Severity::Holds, text))
}

fn is_firewalld(table: &Table) -> bool {
    table.name.ends_with(" firewalld") || table.chains.contains_key("INPUT_ZONES")
}

fn is_ufw(table: &Table) -> bool {
    table.chains.keys().any(|chain| chain.starts_with("ufw"))
}

fn remedy(table: &Table, ports: &[String]) -> String {
    if is_firewalld(table) {
        let options: String = ports
            .iter()
            .map(|port| format!(" --add-port={port}"))
            .collect();
        format!("run `firewall-cmd --permanent{options} && firewall-cmd --reload`, as a hook can")
    } else if is_ufw(table) {
        let commands = Vec::from_iter(ports.iter().map(|port| format!("ufw allow {port}")));
        format!("run `{}`, as a hook can", commands.join(" && "))
    } else {
        accept_in(table)
    }
}

fn accept_in(table: &Table) -> String {
    if table.name == "iptables" {
        "accept that in iptables's INPUT chain".to_owned()
    } else {
        format!("accept that in the nftables table `{}`", table.name)
    }
}

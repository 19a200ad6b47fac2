//! `endpoint.floating` and `endpoint.local`: what a spec may say, and the files that machines get.

use muster_proto::v1::Phase;
use muster_proto::v1::step::Action;

use crate::faultless::{Fleet, Machine};

const HAPROXY: &str = "/etc/haproxy/haproxy.cfg";
const KEEPALIVED: &str = "/etc/keepalived/keepalived.conf";
const SPEC: &str = "\
version: 1
name: shared
kubernetes: {distro: kubeadm, version: v1.34.3}
endpoint: {floating: 10.0.0.5, local: true}
pools:
  lb: {roles: [load-balancer], count: 2}
  heads: {roles: [control-plane, etcd]}
  workers: {roles: [worker]}
";

fn settled(spec: &str, first_balancer: Machine) -> Fleet {
    let mut fleet = Fleet::new(spec);
    fleet.boot("lb-0", first_balancer);
    fleet.boot("lb-1", Machine::debian("lb", "10.0.0.11"));
    fleet.boot("head", Machine::debian("heads", "10.0.0.20"));
    fleet.boot("worker", Machine::debian("workers", "10.0.0.30"));
    fleet.settle();
    fleet
}

fn balancer() -> Machine {
    Machine::debian("lb", "10.0.0.10")
}

#[test]
fn each_misuse_of_the_two_keys_is_named_with_its_remedy() {
    let mistakes = [
        &["endpoint.floating=api.example.com"][..],
        &["endpoint.floating=10.0.0.5/24"],
        &["endpoint.floating=224.0.0.18"],
        &["endpoint.floating=10.42.0.5"],
        &["network.node-cidrs=[10.1.0.0/16]"],
        &["pools.lb.count=0"],
        &["kubernetes={distro: k3s, version: v1.34.3+k3s1}"],
        &["kubernetes={distro: none}"],
        &["kubernetes.start=false"],
        &[
            "host.files={/etc/haproxy/haproxy.cfg: {content: a}, /etc/keepalived/keepalived.conf: {content: b}}",
        ],
    ];
    let mut said = String::new();
    for sets in mistakes {
        let sets = Vec::from_iter(sets.iter().map(|set| set.parse().unwrap()));
        let checked = muster_core::check("cluster.yaml", SPEC, &sets);
        said += &format!("{}\n", checked.err().unwrap());
    }
    insta::assert_snapshot!(said);
}

#[test]
fn a_spec_without_the_two_keys_is_written_without_them() {
    let text = SPEC.replace("floating: 10.0.0.5, local: true", "internal: api.example");
    let spec = muster_core::check("spec", &text, &[]).unwrap().spec;
    assert_eq!(
        serde_json::to_string(&spec.endpoint).unwrap(),
        r#"{"internal":"api.example","external":null,"sans":[]}"#
    );
}

#[test]
fn the_configs_of_keepalived_and_of_a_nodes_own_balancer() {
    let mut fleet = settled(SPEC, balancer());
    insta::assert_snapshot!("keepalived", fleet.machine("lb-1").files[KEEPALIVED]);
    insta::assert_snapshot!("local_balancer", fleet.machine("worker").files[HAPROXY]);
    assert!(fleet.machine("lb-1").files[HAPROXY].contains("bind 127.0.0.1:6445\n"));
}

#[test]
fn the_floating_address_is_certified_though_another_name_is_the_endpoint() {
    let mut fleet = settled(
        &SPEC.replace("local: true", "internal: api.example"),
        balancer(),
    );
    let settings = &fleet.machine("head").files["/etc/kubernetes/muster/kubeadm.yaml"];
    assert!(settings.contains("api.example:6443"), "{settings}");
    assert!(settings.contains("10.0.0.5"), "{settings}");
}

#[test]
fn a_load_balancer_goes_by_an_address_of_the_floating_ones_family_or_says_that_it_has_none() {
    let spec =
        SPEC.replace("10.0.0.5", "'fd00::5'") + "network: {node-cidrs: [10.0.0.0/24, 'fd00::/64']}";
    let mut both = balancer();
    both.addresses
        .extend(["fd00::5", "fd00::10"].map(String::from));
    let mut fleet = settled(&spec, both);
    assert_eq!(fleet.node("lb-0").address, "fd00::10");
    assert!(fleet.machine("lb-0").files[KEEPALIVED].contains(" interface eth2\n"));
    fleet.expect("lb-1", Phase::Waiting, "is not of the same family");
}

#[test]
fn prepare_installs_the_programs_on_running_nodes_without_consent() {
    let prepared = SPEC.replace("v1.34.3", "v1.34.3, prepare: true");
    let before = prepared.replace("floating: 10.0.0.5, local: true", "internal: api.example");
    let containerd = include_str!("machines/containerd-2-default.txt");
    let mut fleet = Fleet::new(&before);
    fleet.boot("lb-0", balancer());
    let mut head = Machine::debian("heads", "10.0.0.20");
    head.answers
        .insert("check-containerd".into(), Ok(containerd.into()));
    fleet.boot("head", head);
    fleet.settle();
    fleet.expect("head", Phase::Ready, "");

    fleet.apply(&prepared.replace("local: true", "local: true, internal: api.example"));
    fleet.settle();
    for (node, package) in [
        ("lb-0", "keepalived keepalived"),
        ("head", "haproxy haproxy"),
    ] {
        let installs = fleet.machine(node).acted.iter().any(|step| {
            matches!(&step.action, Some(Action::Command(it)) if it.argv.contains(&package.into()))
        });
        assert!(installs, "{node} got no {package}");
    }
}

#[test]
fn a_firewall_that_drops_vrrp_holds_a_load_balancer() {
    let with_firewall = |rules: &str| {
        let mut machine = balancer();
        machine
            .answers
            .insert("check-firewall".into(), Ok(rules.to_owned()));
        settled(SPEC, machine).node("lb-0").reason
    };
    let iptables = |rule: &str| {
        format!(
            "*filter\n:INPUT DROP\n-A INPUT -p tcp -m tcp --dport 6443 -j ACCEPT\n{rule}COMMIT\n"
        )
    };
    for (rules, remedy) in [
        (iptables("").as_str(), "iptables's INPUT chain"),
        (
            include_str!("machines/firewalld-open.txt"),
            "--add-protocol=vrrp",
        ),
        (include_str!("machines/ufw-open.txt"), "ufw allow from"),
    ] {
        let reason = with_firewall(rules);
        assert!(
            reason.contains("blocks VRRP") && reason.contains(remedy),
            "{reason}"
        );
    }
    for rule in ["-p vrrp", "-p 112", "-s 10.0.0.11/32"] {
        let reason = with_firewall(&iptables(&format!("-A INPUT {rule} -j ACCEPT\n")));
        assert!(!reason.contains("VRRP"), "{reason}");
    }
}

//! Troubles of a running cluster that Kubernetes itself does not report.

use muster_tests::lab::{LIMIT, Lab};
use muster_tests::{find_node, until};

use crate::{HEADS, LB, WORKERS, expect};

const SMALL_POOLS: &str = "pools={lb: {roles: [load-balancer]}, heads: {roles: [control-plane, etcd]}, workers: {roles: [worker]}}";
const ETCD_PKI: &str = "/etc/kubernetes/pki/etcd";

pub fn etcdctl() -> String {
    let credentials =
        format!("--cacert {ETCD_PKI}/ca.crt --cert {ETCD_PKI}/peer.crt --key {ETCD_PKI}/peer.key");
    format!("etcdctl {credentials} --endpoints https://127.0.0.1:2379")
}

#[test]
fn an_etcd_alarm_is_named_and_a_deleted_node_blocks_no_removal() {
    let (head, worker) = (HEADS[0], WORKERS[0]);
    let lab = Lab::start();
    lab.boot(&[LB, head, worker], "cloud-config");
    lab.muster(&["apply", "--set", SMALL_POOLS]).ok();
    lab.wait();

    raise_nospace_alarm(&lab);
    lab.kubectl(&["create", "configmap", "refused"])
        .fails(1, "database space exceeded");
    until(LIMIT, || {
        find_node(&lab.status()?, head.name, "waiting", "NOSPACE")
    });
    lab.muster(&["wait", "--timeout", "3s"]).fails(1, "NOSPACE");
    lab.on(head, &format!("{} alarm disarm", etcdctl())).ok();
    lab.wait();

    a_failing_write_is_named(&lab);
    an_edited_haproxy_config_is_named_and_put_back(&lab);

    lab.kubectl(&["delete", "node", worker.name]).ok();
    until(LIMIT, || {
        find_node(
            &lab.status()?,
            worker.name,
            "waiting",
            "no Node of this name",
        )
    });
    lab.muster(&["node", "remove", worker.name]).ok();
    until(LIMIT, || {
        let status = lab.status()?;
        let nodes = status["nodes"].as_array().unwrap();
        if nodes.iter().any(|node| node["name"] == worker.name) {
            Err(status.to_string())
        } else {
            Ok(())
        }
    });
}

/// Raises it on the first server, as etcd does when its database is full.
pub fn raise_nospace_alarm(lab: &Lab) {
    let pki = ETCD_PKI;
    let id = u64::from_str_radix(etcd_member_ids(lab).lines().next().unwrap(), 16).unwrap();
    let raise = format!(
        r#"python3 -c 'import ssl, urllib.request as web
tls = ssl.create_default_context(cafile="{pki}/ca.crt")
tls.load_cert_chain("{pki}/peer.crt", "{pki}/peer.key")
body = b"""{{"action": "ACTIVATE", "alarm": "NOSPACE", "memberID": "{id}"}}"""
web.urlopen("https://127.0.0.1:2379/v3/maintenance/alarm", body, context=tls)'"#
    );
    lab.on(HEADS[0], &raise).ok();
}

/// An admission webhook that cannot be reached fails writes, and leaves etcd and `/readyz` healthy.
fn a_failing_write_is_named(lab: &Lab) {
    let webhook = serde_json::json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "absent"},
        "webhooks": [{
            "name": "absent.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": "https://127.0.0.1:1/"},
            "rules": [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": ["*"]}],
            // The control plane would exit without its own Leases.
            "matchConditions": [{"name": "not-its-own", "expression": "!request.userInfo.username.startsWith('system:')"}],
        }],
    });
    lab.write("webhook.json", webhook.to_string());
    lab.kubectl(&["create", "-f", lab.file("webhook.json").to_str().unwrap()])
        .ok();
    lab.node(HEADS[0], "waiting", "does not take writes");
    lab.muster(&["wait", "--pool", "workers", "--timeout", "3s"])
        .fails(1, "failed calling webhook");
    lab.kubectl(&["delete", "validatingwebhookconfiguration", "absent"])
        .ok();
    lab.wait();
}

fn an_edited_haproxy_config_is_named_and_put_back(lab: &Lab) {
    let config = lab.on(LB, "cat /etc/haproxy/haproxy.cfg").ok();
    lab.on(LB, "sed -i '/server head-0/d' /etc/haproxy/haproxy.cfg")
        .ok();
    lab.node(
        LB,
        "waiting",
        "/etc/haproxy/haproxy.cfg was changed on the node",
    );
    assert!(
        lab.muster(&["plan", "--set", SMALL_POOLS])
            .ok()
            .contains("is put back")
    );
    lab.muster(&["apply", "--set", SMALL_POOLS]).ok();
    lab.wait();
    assert_eq!(lab.on(LB, "cat /etc/haproxy/haproxy.cfg").ok(), config);
}

fn etcd_member_ids(lab: &Lab) -> String {
    lab.on(
        HEADS[0],
        &format!("{} member list | cut -d, -f1", etcdctl()),
    )
    .ok()
}

#[test]
fn an_outage_of_servers_costs_etcd_no_member_whatever_is_removed_during_it() {
    let lab = Lab::start();
    lab.boot(&[&[LB], &HEADS[..]].concat(), "cloud-config");
    lab.muster(&["apply", "--set", "pools.workers.count=0"])
        .ok();
    lab.wait();
    let members = etcd_member_ids(&lab);

    for head in &HEADS[1..] {
        lab.power("power-cut", *head);
    }
    lab.node(
        HEADS[0],
        "waiting",
        "lost its quorum, and head-1, head-2 are not connected",
    );
    lab.node(LB, "waiting", "lost its quorum");
    assert!(
        !lab.muster(&["explain", HEADS[0].name])
            .ok()
            .contains("node remove")
    );
    lab.muster(&["node", "remove", "--no-drain", HEADS[1].name])
        .fails(1, "cannot restore a quorum");

    // With no server left, muster takes the operator's word.
    lab.power("power-cut", HEADS[0]);
    lab.node(HEADS[0], "waiting", "its agent is not connected");
    for head in HEADS {
        assert!(
            lab.muster(&["node", "remove", "--no-drain", head.name])
                .ok()
                .contains("undoes")
        );
    }
    for head in HEADS {
        lab.power("power-on", head);
    }
    for head in HEADS {
        lab.node(head, "pending", "undoes the removal");
    }
    // Two enrol as new machines with their old data, and the third's removal is undone.
    for head in &HEADS[1..] {
        let forget = "systemctl stop muster-agent && rm -r /var/lib/muster-agent && systemctl start muster-agent";
        lab.on(*head, forget).ok();
    }
    lab.muster(&["node", "approve", HEADS[0].name]).ok();
    lab.wait();
    expect::ready_nodes(&lab, &HEADS);
    expect::backends(&lab, LB, &HEADS);
    assert_eq!(etcd_member_ids(&lab), members);
}

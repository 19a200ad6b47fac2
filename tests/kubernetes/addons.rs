//! Add-ons and autoscaled pools on a running cluster.

use muster_tests::lab::{self, COORDINATOR, LIMIT, Lab, Machine};
use muster_tests::programs::{self, Ran};
use muster_tests::{find_node, until};

use crate::{WORKERS, expect, machine};

const SOLO: Machine = machine("solo", "heads", COORDINATOR);
const POOLS: &str = "pools={heads: {roles: [control-plane, etcd]}, workers: {roles: [worker], count: 0, remove-after: 5s}}";

const ADDONS: &str = r#"
vars: {colour: red}
secrets: {token: {env: TOKEN}}
addons:
  - name: crd
    source: crd.yaml
    ready: [{resource: crd/widgets.example.com, for: condition=Established}]
  - name: widget
    template: true
    manifest: |
      {apiVersion: example.com/v1, kind: Widget, metadata: {name: one}, spec: {colour: "{{ vars.colour }}", pods: "{{ cluster.pod_cidrs[0] }}"}}
    ready: [{resource: node/worker-0, for: condition=Ready}]
  - name: large
    source: large.yaml
  - name: chart
    template: true
    chart: {source: chart, values-files: [first.yaml, second.yaml], values: {c: spec}}
  - name: secret
    template: true
    manifest: |
      {apiVersion: v1, kind: Secret, metadata: {name: cloud}, stringData: {token: "{{ secrets.token }}"}}
"#;

const CRD: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Cluster
  names: {plural: widgets, kind: Widget}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]
";

fn apply(lab: &Lab, set: &str) {
    Ran::of(
        lab.operator(&programs::path("muster"))
            .args(["apply", "--set", POOLS, "--set", set])
            .env("TOKEN", "hunter2hunter2"),
    )
    .ok();
}

/// A manifest and a chart that are too large to be sent with the spec, files of values, and Helm.
fn write_large_sources(lab: &Lab) {
    let config_map = |number| {
        let text = "x".repeat(900_000);
        format!(
            "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: large-{number}}}, data: {{a: {text}}}}}\n"
        )
    };
    lab.write("large.yaml", String::from_iter((0..5).map(config_map)));
    lab.write(
        "chart/Chart.yaml",
        "{apiVersion: v2, name: chart, version: 1.0.0}",
    );
    lab.write("chart/README.md", "words\n".repeat(500_000));
    lab.write(
        "chart/templates/values.yaml",
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: values}, data: {{ toJson .Values }} }",
    );
    lab.write("first.yaml", "{a: first, b: first, c: first}");
    lab.write("second.yaml", "{b: '{{ cluster.name }}', c: second}");
    std::fs::copy(lab::tool("helm"), lab.file("lab/baked/usr/local/bin/helm")).unwrap();
}

#[test]
fn addons_apply_in_order_and_when_they_change_and_a_vanished_worker_is_removed() {
    let lab = Lab::start();
    std::fs::write(
        lab.file("cluster.yaml"),
        std::fs::read_to_string(lab.file("cluster.yaml")).unwrap() + ADDONS,
    )
    .unwrap();
    std::fs::write(lab.file("crd.yaml"), CRD).unwrap();
    write_large_sources(&lab);
    lab.boot(&[SOLO], "cloud-config");
    lab.on(
        SOLO,
        "cloud-init status --wait && sysctl -w net.ipv4.ip_forward=0",
    )
    .ok();
    apply(&lab, "vars.colour=red");

    let reason = || {
        lab.status()
            .map(|status| status["cluster"]["reason"].to_string())
    };
    until(LIMIT, || {
        reason().and_then(|said| {
            said.contains("add-on widget: waiting for node/worker-0")
                .then_some(())
                .ok_or(said)
        })
    });
    std::fs::write(lab.file("kubeconfig"), lab.muster(&["kubeconfig"]).ok()).unwrap();
    lab.kubectl(&["get", "secret", "cloud"])
        .fails(1, "NotFound");
    lab.boot(&[WORKERS[0]], "cloud-config");
    lab.wait();
    assert_eq!(
        expect::get(&lab, &["widget", "one"])["spec"],
        serde_json::json!({"colour": "red", "pods": "10.244.0.0/16"})
    );
    assert_eq!(
        expect::get(&lab, &["secret", "cloud"])["data"]["token"],
        "aHVudGVyMmh1bnRlcjI="
    );
    assert_eq!(
        lab.on(
            SOLO,
            "grep -rl hunter2 /run/muster-agent /var/lib/muster-agent /etc"
        )
        .stdout,
        ""
    );

    let large = expect::get(&lab, &["configmap", "large-4"]);
    assert_eq!(large["data"]["a"].as_str().unwrap().len(), 900_000);
    assert_eq!(
        expect::get(&lab, &["configmap", "values"])["data"],
        serde_json::json!({"a": "first", "b": "lab", "c": "spec"})
    );

    apply(&lab, "vars.colour=blue");
    lab.wait();
    assert_eq!(
        expect::get(&lab, &["widget", "one"])["spec"]["colour"],
        "blue"
    );

    until(LIMIT, || {
        find_node(&lab.status()?, WORKERS[0].name, "ready", "")
    });
    lab.power("destroy", WORKERS[0]);
    apply(
        &lab,
        "addons=[{name: broken, manifest: '{apiVersion: v1, kind: Nonsense, metadata: {name: a}}'}]",
    );
    lab.muster(&["wait", "--timeout", "120s"])
        .fails(1, "no matches for kind \"Nonsense\"");
    until(LIMIT, || {
        lab.status().and_then(|status| {
            (status["nodes"].as_array().unwrap().len() == 1)
                .then_some(())
                .ok_or(status.to_string())
        })
    });
    expect::ready_nodes(&lab, &[SOLO]);
}

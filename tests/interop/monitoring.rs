//! Metrics, alerts, health and reflection, as the usual tools see them.

use muster_tests::programs::{Ran, repository};

use crate::troubled_cluster;

#[test]
fn the_metrics_pass_promtool_and_the_alerts_use_only_those_and_fire() {
    let (site, _agents) = troubled_cluster(&["--metrics", "127.0.0.1:0"]);
    let announced = site.coordinator().says("metrics are at");
    let metrics = Ran::of(site.command_at("curl").args([
        "-fsS",
        "--noproxy",
        "*",
        announced.rsplit(' ').next().unwrap(),
    ]))
    .ok();
    for sample in [
        "muster_cluster_ready 0",
        r#"muster_certificate_expiry_timestamp_seconds{kind="leaf"} NaN"#,
        "muster_snapshots 0",
        "muster_snapshot_age_seconds inf",
        r#"muster_pool_expected_nodes{pool="gpu"} 3"#,
        r#"muster_nodes{phase="waiting",pool="gpu"} 1"#,
        r#"muster_nodes_with_cause{cause="machine",pool="gpu"} 1"#,
    ] {
        assert!(
            metrics.lines().any(|line| line == sample),
            "no {sample} in {metrics}"
        );
    }
    site.write("metrics", &metrics);
    let input = std::fs::File::open(site.path("metrics")).unwrap();
    Ran::of(
        site.command_at("promtool")
            .args(["check", "metrics"])
            .stdin(input),
    )
    .ok();

    let alerts =
        std::fs::read_to_string(repository().join("packaging/prometheus/alerts.yaml")).unwrap();
    let names = alerts
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("muster_"));
    names.for_each(|name| {
        assert!(
            metrics.contains(&format!("# TYPE {name} ")),
            "there is no {name}"
        )
    });
    Ran::of(
        site.command_at("promtool")
            .args(["test", "rules"])
            .arg(repository().join("tests/interop/alerts.yaml")),
    )
    .ok();
}

#[test]
fn grpcurl_works_with_an_operators_credential_and_only_health_without_one() {
    let (site, _agents) = troubled_cluster(&[]);
    site.muster(&["operator", "add", "vera", "--role", "viewer"])
        .ok();
    let grpcurl = |options: &str, words: &str| {
        let line = format!(
            "-cacert vera.operator -authority coordinator.muster.invalid {options} {} {words}",
            site.address
        );
        Ran::of(site.command_at("grpcurl").args(line.split_whitespace()))
    };
    let vera = "-cert vera.operator -key vera.operator";
    assert!(grpcurl(vera, "list").ok().contains("muster.v1.Operator"));
    assert!(
        grpcurl(vera, "grpc.health.v1.Health/Check")
            .ok()
            .contains("SERVING")
    );
    assert!(
        grpcurl(
            &format!(r#"{vera} -d {{"name":"gpu-1"}}"#),
            "muster.v1.Operator/Explain"
        )
        .ok()
        .contains("7 of 8 ports")
    );
    assert!(
        grpcurl(vera, "muster.v1.Operator/Kubeconfig")
            .stderr
            .contains("vera is a viewer")
    );

    grpcurl("", "list").fails(1, "needs a client certificate");
    grpcurl(
        &format!("{vera} -protoset-out health"),
        "describe grpc.health.v1.Health",
    )
    .ok();
    assert!(
        grpcurl("-protoset health", "grpc.health.v1.Health/Check")
            .ok()
            .contains("SERVING")
    );
}

//! Prometheus metrics, made from the status at each scrape. Only those of hardware faults name a
//! node, and their number is bounded, so there are as many series for ten thousand nodes as for six.

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use muster_core::model::CertificateKind;
use muster_proto::v1::{Phase, SnapshotStatus, Status, WatchRequest};
use prometheus::{GaugeVec, IntCounter, Opts, Registry, TextEncoder};
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::control::Control;
use crate::lease::Inactive;

const ACTIVE_HELP: &str = "1 on the active coordinator. The others have no other metric.";

const MOST_FAULT_SERIES: usize = 200;

const STUCK: (StatusCode, &str) = (
    StatusCode::SERVICE_UNAVAILABLE,
    "its control loop is stuck\n",
);

const PHASES: [Phase; 7] = [
    Phase::Pending,
    Phase::Waiting,
    Phase::Applying,
    Phase::Configured,
    Phase::Ready,
    Phase::Failed,
    Phase::Removing,
];

/// `/health` is for load balancers that cannot ask gRPC's health service.
pub async fn serve(listener: TcpListener, control: Control) -> std::io::Result<()> {
    let routes = axum::Router::new()
        .route("/metrics", get(scrape))
        .route("/health", get(health));
    axum::serve(listener, routes.with_state(control)).await
}

/// Answers on the same paths while this coordinator is not the active one.
pub async fn stand_by(
    listener: TcpListener,
    inactive: watch::Receiver<Inactive>,
) -> std::io::Result<()> {
    let metrics = format!(
        "# HELP muster_active {ACTIVE_HELP}\n# TYPE muster_active gauge\nmuster_active 0\n"
    );
    let health = move || {
        let body = format!("not active: {}\n", inactive.borrow().summary());
        std::future::ready((StatusCode::SERVICE_UNAVAILABLE, body))
    };
    let routes = axum::Router::new()
        .route(
            "/metrics",
            get(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics)),
        )
        .route("/health", get(health));
    axum::serve(listener, routes).await
}

async fn health(State(control): State<Control>) -> (StatusCode, &'static str) {
    if control.heartbeat.is_stuck() {
        STUCK
    } else {
        (StatusCode::OK, "active\n")
    }
}

async fn scrape(State(control): State<Control>) -> Response {
    if control.heartbeat.is_stuck() {
        return STUCK.into_response();
    }
    let read = control.read(|state| {
        (
            state.status(&WatchRequest::default()),
            state.refused_calls(),
        )
    });
    let Ok((status, refused_calls)) = read.await else {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    };
    match render(
        &Status {
            now_ms: control.clock.now().0,
            ..status
        },
        refused_calls,
    ) {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

/// The name, the help and the value of each.
fn snapshot_gauges(
    snapshots: &SnapshotStatus,
    now_ms: u64,
) -> [(&'static str, &'static str, f64); 5] {
    let age = if snapshots.last.is_empty() {
        f64::INFINITY
    } else {
        now_ms.saturating_sub(snapshots.last_ms) as f64 / 1000.0
    };
    [
        (
            "snapshots",
            "Good snapshots of this cluster that the coordinator has.",
            snapshots.count.into(),
        ),
        (
            "snapshot_age_seconds",
            "The age of the last good snapshot; infinite if there is none.",
            age,
        ),
        (
            "snapshot_interval_seconds",
            "The time between two snapshots; 0 without a schedule or a cluster.",
            snapshots.every_seconds.into(),
        ),
        (
            "snapshot_failing",
            "1 from a failed snapshot until the next good one.",
            (!snapshots.failure.is_empty()).into(),
        ),
        (
            "snapshot_copy_failing",
            "1 from a failed copy to the bucket until the next good one.",
            (!snapshots.copy_failure.is_empty()).into(),
        ),
    ]
}

fn render(status: &Status, refused_calls: u64) -> prometheus::Result<String> {
    let registry = Registry::new_custom(Some("muster".to_owned()), None)?;
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let single = |name, help, value: f64| {
        gauge(name, help, &[]).map(|gauge| gauge.with_label_values(&[""; 0]).set(value))
    };
    let cluster = status.cluster.clone().unwrap_or_default();

    let labels = [
        env!("CARGO_PKG_VERSION"),
        &cluster.name,
        &cluster.distro,
        &cluster.version,
    ];
    gauge(
        "info",
        "Always 1.",
        &["version", "cluster", "distro", "kubernetes_version"],
    )?
    .with_label_values(&labels)
    .set(1.0);
    single("active", ACTIVE_HELP, 1.0)?;
    let is_done = matches!(cluster.phase(), Phase::Ready | Phase::Configured);
    single(
        "cluster_ready",
        "1 when `muster wait` would succeed.",
        is_done.into(),
    )?;
    single(
        "cluster_failed",
        "1 when `muster wait` would fail at once.",
        (cluster.phase() == Phase::Failed).into(),
    )?;
    single(
        "spec_generation",
        "The number of the applied spec; 0 if there is none.",
        cluster.generation as f64,
    )?;
    single(
        "refused_machines",
        "Machines that were refused in the last ten minutes.",
        status.refused.len() as f64,
    )?;
    for (name, help, value) in
        snapshot_gauges(&cluster.snapshots.unwrap_or_default(), status.now_ms)
    {
        single(name, help, value)?;
    }
    let calls = IntCounter::new(
        "refused_calls_total",
        "Calls of machines that were refused.",
    )?;
    calls.inc_by(refused_calls);
    registry.register(Box::new(calls))?;

    let expiry = gauge(
        "certificate_expiry_timestamp_seconds",
        "When the first certificate of Kubernetes or etcd of this kind ends; NaN if none is known.",
        &["kind"],
    )?;
    for kind in CertificateKind::ALL.map(CertificateKind::as_str) {
        let first = status.certificates.iter().find(|it| it.kind == kind);
        let seconds = first.map_or(f64::NAN, |it| it.ends_ms as f64 / 1000.0);
        expiry.with_label_values(&[kind]).set(seconds);
    }

    let expected = gauge(
        "pool_expected_nodes",
        "The pool's count in the spec.",
        &["pool"],
    )?;
    let done = gauge(
        "pool_ready_nodes",
        "Nodes that have reached their goal.",
        &["pool"],
    )?;
    let offline = gauge(
        "pool_offline_nodes",
        "Nodes whose agent is not connected.",
        &["pool"],
    )?;
    let longest = gauge(
        "pool_longest_wait_seconds",
        "The longest that a node short of its goal has been at its present step or wait.",
        &["pool"],
    )?;
    let nodes = gauge("nodes", "Nodes by phase.", &["pool", "phase"])?;
    let causes = gauge(
        "nodes_with_cause",
        "Nodes by the kind of reason that they have.",
        &["pool", "cause"],
    )?;
    let faulty = gauge(
        "pool_faulty_nodes",
        "Nodes that have a hardware fault.",
        &["pool"],
    )?;
    let faults = gauge(
        "hardware_fault",
        "1 for each of the first 200 hardware faults.",
        &["pool", "node", "kind", "device"],
    )?;
    let of_nodes = status.nodes.iter();
    let all_faults =
        of_nodes.flat_map(|node| node.hardware_faults.iter().map(move |it| (node, it)));
    for (node, fault) in all_faults.take(MOST_FAULT_SERIES) {
        let labels = [&node.pool, &node.name, &fault.kind, &fault.device];
        faults.with_label_values(&labels).set(1.0);
    }
    for pool in &status.pools {
        let name = pool.name.as_str();
        let own = Vec::from_iter(status.nodes.iter().filter(|node| node.pool == name));
        expected
            .with_label_values(&[name])
            .set(pool.expected.into());
        done.with_label_values(&[name]).set(pool.ready.into());
        let offline_nodes = own.iter().filter(|node| node.cause == "offline").count();
        offline.with_label_values(&[name]).set(offline_nodes as f64);
        let faulty_nodes = own.iter().filter(|node| !node.hardware_faults.is_empty());
        faulty
            .with_label_values(&[name])
            .set(faulty_nodes.count() as f64);
        let unfinished = own.iter().filter(|node| !node.done && node.since_ms > 0);
        let longest_ms = unfinished
            .map(|node| status.now_ms.saturating_sub(node.since_ms))
            .max();
        longest
            .with_label_values(&[name])
            .set(longest_ms.unwrap_or(0) as f64 / 1000.0);
        for phase in PHASES {
            nodes
                .with_label_values(&[name, &phase.to_string()])
                .set(own.iter().filter(|node| node.phase() == phase).count() as f64);
        }
        for node in own.iter().filter(|node| !node.cause.is_empty()) {
            causes.with_label_values(&[name, &node.cause]).inc();
        }
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}

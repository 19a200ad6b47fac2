//! Generates the protocol's Rust types, with no need for `protoc`.

/// The messages that commands print as JSON.
const PRINTED: &str = "
    Status ClusterStatus SnapshotStatus PoolStatus NodeStatus Problem RefusedMachine
    ApplyResponse Outcome PlanResponse ChangeGroup StepChange OperatorList OperatorEntry
    SnapshotList SnapshotEntry UnusableSnapshot
    Certificate CertificateList Rollout RolloutPool
    SpecList SpecEntry
    Explanation LogLine ServiceLog Event
    OverviewResponse Balancer Backend NodeFabric FabricPort Timeline Span TimeSpent
    AgentUpgradeStatus KeptAgent
    RotationSummary Rotation LaggingNode RotationPool TeammateCredentials
    HardwareFault FabricReport NodeFabricResult PortResult
    Facts InterfaceAddress Gpu RdmaPort RdmaDetails RoceAddress OperatingSystem Instance";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=muster");
    let descriptors =
        protox::compile(["muster/v1/agent.proto", "muster/v1/operator.proto"], ["."])?;
    let transport = std::env::var_os("CARGO_FEATURE_TRANSPORT").is_some();
    let mut builder = tonic_prost_build::configure()
        .build_client(transport)
        .build_server(transport)
        .build_transport(false)
        .btree_map(".")
        .bytes(".muster.v1.Chunk.data")
        .bytes(".muster.v1.PushRequest.data")
        .bytes(".muster.v1.UploadRequest.data")
        .extern_path(".muster.v1.Secret", "crate::Secret");
    for message in PRINTED.split_whitespace() {
        builder = builder.message_attribute(
            format!(".muster.v1.{message}"),
            "#[derive(serde::Serialize)]",
        );
    }
    for message in [
        "ClusterStatus",
        "NodeStatus",
        "Problem",
        "Span",
        "TimeSpent",
    ] {
        builder = builder.field_attribute(
            format!(".muster.v1.{message}.phase"),
            "#[serde(serialize_with = \"crate::phase::serialize\")]",
        );
    }
    builder = builder.field_attribute(
        ".muster.v1.StepChange.impact",
        "#[serde(serialize_with = \"crate::phase::serialize_impact\")]",
    );
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(
        out.join("descriptors.bin"),
        prost::Message::encode_to_vec(&descriptors),
    )?;
    builder.compile_fds(descriptors)?;
    Ok(())
}

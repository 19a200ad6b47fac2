//! Shell scripts of the examples and the release workflow, each run on files in a scratch folder.

use std::path::Path;

use muster_tests::programs::{self, Ran, repository};

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap()
}

#[test]
fn the_airgap_example_makes_localhost_a_name_of_the_ipv6_loopback_once() {
    let hook = read(repository().join("examples/aws-rke2-airgap/hooks/before-start.sh"))
        .replace("/etc/hosts", "hosts")
        .replace("/run/reboot-required", "reboot-required");
    for (hosts, added) in [
        ("::1 ip6-localhost ip6-loopback\n", "::1 localhost\n"),
        ("::1 localhost6 # not localhost\n", "::1 localhost\n"),
        ("::1\tlocalhost ip6-localhost\n", ""),
        ("::1 ip6-loopback localhost\n", ""),
    ] {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("hosts"), hosts).unwrap();
        for _ in 0..2 {
            Ran::of(programs::command("sh", dir.path()).args(["-c", &hook])).ok();
        }
        assert_eq!(read(dir.path().join("hosts")), format!("{hosts}{added}"));
    }
}

/// Runs the commands that publish a release on one package. Returns the arguments that `gh` was given,
/// after checking that `SHA256SUMS` matches the files.
fn publish(tag: &str, package: &str) -> String {
    let workflow: serde_json::Value =
        serde_saphyr::from_str(&read(repository().join(".github/workflows/release.yml"))).unwrap();
    let steps = workflow["jobs"]["publish"]["steps"].as_array().unwrap();
    let commands = Vec::from_iter(steps.iter().filter_map(|step| step["run"].as_str()));
    let script = format!("gh() {{ echo \"$*\"; }}\n{}", commands.join("\n"));

    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join(package), "package").unwrap();
    let mut bash = programs::command("bash", dir.path());
    let arguments = Ran::of(bash.args(["-ec", &script]).env("GITHUB_REF_NAME", tag)).ok();
    Ran::of(programs::command("sha256sum", dir.path()).args(["--check", "SHA256SUMS"])).ok();
    arguments
}

#[test]
fn a_release_candidate_is_a_pre_release_with_file_names_that_github_keeps() {
    assert_eq!(
        publish("v1.0.0-rc1", "muster_1.0.0~rc1_amd64.deb"),
        "release create v1.0.0-rc1 --verify-tag --generate-notes --prerelease muster_1.0.0.rc1_amd64.deb SHA256SUMS\n"
    );
    assert_eq!(
        publish("v1.0.0", "muster_1.0.0_amd64.deb"),
        "release create v1.0.0 --verify-tag --generate-notes muster_1.0.0_amd64.deb SHA256SUMS\n"
    );
}

//! The release files of RKE2 or k3s: the stand-in's, or official ones from `MUSTER_LAB_RKE2_DIR` or `MUSTER_LAB_K3S_DIR`.
//! Also the programs that kubeadm and the agent are upgraded with.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::lab::Lab;
use crate::programs::{Ran, repository};
use crate::web::{SITE, Web};

pub struct Release {
    distro: &'static str,
    pub dir: PathBuf,
    pub version: String,
    official: bool,
}

/// Writes the stand-in's files for a version such as v1.34.3+rke2r1.
pub fn stand_in(dir: &Path, version: &str) {
    Ran::of(
        Command::new(repository().join("tests/standin/release"))
            .arg(dir)
            .arg(version),
    )
    .ok();
}

impl Release {
    pub fn of(lab: &Lab, distro: &'static str) -> Self {
        let Some(dir) = std::env::var_os(format!("MUSTER_LAB_{}_DIR", distro.to_uppercase()))
            .map(PathBuf::from)
        else {
            return Self::stand_in(lab, distro, 1);
        };
        let unpacked = lab.file("unpacked");
        std::fs::create_dir_all(unpacked.join("bin")).unwrap();
        let mut unpack = Command::new(if distro == "rke2" { "tar" } else { "install" });
        unpack.args(if distro == "rke2" {
            &["-xzf", "rke2.linux-amd64.tar.gz", "-C"][..]
        } else {
            &["k3s", "-t"]
        });
        Ran::of(
            unpack
                .arg(unpacked.join(if distro == "rke2" { "" } else { "bin" }))
                .current_dir(&dir),
        )
        .ok();
        let said = Ran::of(Command::new(unpacked.join("bin").join(distro)).arg("--version")).ok();
        Self {
            distro,
            dir,
            version: said.split_whitespace().nth(2).unwrap().to_owned(),
            official: true,
        }
    }

    pub fn stand_in(lab: &Lab, distro: &'static str, build: u32) -> Self {
        let version = format!(
            "v1.34.3+{}{build}",
            if distro == "rke2" { "rke2r" } else { "k3s" }
        );
        stand_in(&lab.file(&version), &version);
        Self {
            distro,
            dir: lab.file(&version),
            version,
            official: false,
        }
    }

    /// Makes the spec install this release, from its folder by way of the coordinator.
    pub fn push(&self, spec: &mut Value) {
        self.choose(spec);
        spec["artifacts"]["folder"] = json!(self.dir);
    }

    /// The same from a mirror.
    pub fn mirror(&self, web: &Web, spec: &mut Value) {
        self.choose(spec);
        std::os::unix::fs::symlink(&self.dir, web.dir.join(&self.version)).unwrap();
        let images = if self.distro == "rke2" {
            "rke2-images.linux-ARCH.tar.zst"
        } else {
            "k3s-airgap-images-ARCH.tar.zst"
        };
        spec["artifacts"]["mirror"] = json!(SITE);
        spec["artifacts"]["images"] = json!([images]);
    }

    fn choose(&self, spec: &mut Value) {
        let kubernetes = &mut spec["kubernetes"];
        (kubernetes["distro"], kubernetes["version"]) = (json!(self.distro), json!(self.version));
        if self.official {
            // What the stand-in does by itself: the image's containerd, and a kubelet that can share a kernel.
            let kubelet = [
                "cgroup-driver=cgroupfs",
                "cgroups-per-qos=false",
                "enforce-node-allocatable=",
                "feature-gates=KubeletInUserNamespace=true",
            ];
            let own = json!({"kubelet-arg": kubelet, "container-runtime-endpoint": "unix:///run/containerd/containerd.sock", "disable-kube-proxy": true});
            muster_core::render::settings::merge(&mut kubernetes["config"], &own);
        }
    }

    pub fn is_stand_in(&self) -> bool {
        !self.official
    }
}

/// Makes a kubeadm spec of the lab's install the Kubernetes before the image's, and serves both.
/// Returns the image's version.
pub fn go_back_one_version(lab: &Lab, web: &Web, spec: &mut Value) -> String {
    let helm = crate::lab::tool("helm");
    let previous = helm.ancestors().nth(2).unwrap().join("previous");
    let old = std::fs::read_to_string(previous.join("version")).unwrap();
    let next = spec["kubernetes"]["version"].as_str().unwrap().to_owned();
    web.serve_programs(lab, spec);
    web.serve_programs_from(lab, &previous, old.trim());
    spec["kubernetes"]["version"] = json!(old.trim());
    // kubeadm waits for each static pod's mirror, which the kubelet would bring up to date once a minute.
    spec["kubernetes"]["config"]["KubeletConfiguration"]["syncFrequency"] = json!("5s");
    // What a registry would do. The older kubeadm asks for an older pause image.
    let pause = "ctr -n k8s.io images tag registry.k8s.io/pause:3.10.1 registry.k8s.io/pause:3.10";
    let import = format!(
        "until {pause}; do sleep 1; done; for image in /opt/lab/previous/*.tar; do ctr -n k8s.io images import $image; done"
    );
    spec["pools"]["heads"]["hooks"] =
        json!([{"name": "images", "at": "pre-install", "script": import}]);
    next
}

/// Makes a folder with this program as `muster-agent`, and with its checksum, as `make dist` does.
pub fn agent_folder(folder: &std::path::Path, program: &std::path::Path) {
    std::fs::create_dir_all(folder).unwrap();
    std::fs::copy(program, folder.join("muster-agent")).unwrap();
    let digest = muster_proto::Digest::of(std::fs::read(program).unwrap());
    std::fs::write(
        folder.join("SHA256SUMS"),
        format!("{digest}  muster-agent\n"),
    )
    .unwrap();
}

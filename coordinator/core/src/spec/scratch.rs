//! A RAID 0 of a machine's local NVMe disks.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::replace;
use super::validate_host::{is_plain_path, is_word, why_reserved};
use super::{Pool, Spec, is_default};

/// NVMe has no more room for a model's name.
const MAX_MODEL_BYTES: usize = 40;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Scratch {
    /// The blank NVMe disks of exactly this model are used, as `lsblk -o NAME,MODEL` shows it.
    pub model: String,
    /// Where the array is mounted.
    #[serde(default = "default_mount")]
    pub mount: String,
    /// The programs whose data goes there: `containerd`, `kubelet` or both.
    #[serde(default, rename = "for", skip_serializing_if = "is_default")]
    pub programs: BTreeSet<ScratchProgram>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum ScratchProgram {
    Containerd,
    Kubelet,
}

fn default_mount() -> String {
    "/scratch".to_owned()
}

impl Scratch {
    /// Returns what is wrong, each with the key that it is about.
    pub(super) fn faults(&self, spec: &Spec, pool: &Pool) -> Vec<(&'static str, String)> {
        let mut faults = Vec::new();
        let is_printable = |c: char| c == ' ' || c.is_ascii_graphic();
        if self.model.trim().is_empty()
            || self.model.len() > MAX_MODEL_BYTES
            || !self.model.chars().all(is_printable)
        {
            let message = "write the disks' model as `lsblk -o NAME,MODEL` shows it";
            faults.push(("model", message.to_owned()));
        }
        let mount = &self.mount;
        if !is_plain_path(mount) || !is_word(&mount[1..], "/_-.") {
            let message =
                "write an absolute path of letters, digits, '_', '-' and '.', like /scratch";
            faults.push(("mount", message.to_owned()));
        } else if replace::is_vital(mount) || why_reserved(mount).is_some() {
            let message = "the array would hide what the machine needs there; name a folder of \
                your own, and use `for` to move containerd's or the kubelet's data";
            faults.push(("mount", message.to_owned()));
        }
        let runs_kubernetes = spec.has_kubernetes() && pool.is_in_cluster();
        if !self.programs.is_empty() && !runs_kubernetes {
            let message = "the pool's machines run no Kubernetes; take this out";
            faults.push(("for", message.to_owned()));
        }
        faults
    }
}

//! Saves a server's etcd, and uploads it with the keys that a restore needs.

use muster_proto::v1::{Step, UploadFile};
use serde_json::Value;

use super::config;
use crate::distro::Target;
use crate::model::Snapshot;
use crate::render::step::{self, StepExt};

/// It is on a disk, since etcd's database can be too large for a tmpfs.
const FOLDER: &str = "/var/lib/muster-agent/snapshot";
const SAVE_SECONDS: u32 = 15 * 60;

/// The files under /etc/kubernetes that all servers share. kubeadm makes every other one from them.
pub(super) const KEY_FILES: [&str; 8] = [
    "pki/ca.crt",
    "pki/ca.key",
    "pki/front-proxy-ca.crt",
    "pki/front-proxy-ca.key",
    "pki/etcd/ca.crt",
    "pki/etcd/ca.key",
    "pki/sa.key",
    "pki/sa.pub",
];

pub(super) fn steps(target: &Target, ticket: &str) -> Vec<Step> {
    let database = format!("{FOLDER}/{ticket}.db");
    let encryption_config = encryption_config_path(target);

    let required = |name: &str, path: String| UploadFile {
        name: name.to_owned(),
        path,
        optional: false,
    };
    let mut files = vec![required(Snapshot::ETCD_FILE, database.clone())];
    files.extend(KEY_FILES.map(|name| required(name, format!("/etc/kubernetes/{name}"))));
    // The spec can name this file before a rollout has brought it. The script fails if the API
    // server needs it and it is missing.
    files.extend(encryption_config.clone().map(|path| UploadFile {
        name: Snapshot::ENCRYPTION_FILE.to_owned(),
        path,
        optional: true,
    }));

    let script = include_str!("../../../scripts/kubeadm-snapshot.sh");
    let arguments = [&database, encryption_config.as_deref().unwrap_or_default()];
    vec![
        // etcdctl writes the second of these, and renames it to the first. As transient files, they
        // are deleted however the task ends.
        step::file(&database, String::new(), 0o600).transient(),
        step::file(&format!("{database}.part"), String::new(), 0o600).transient(),
        step::script("save-etcd", script, &arguments, SAVE_SECONDS),
        step::upload(ticket, files),
    ]
}

/// Where on the host the API server's keys for encryption at rest are, if the spec gives it any.
pub(super) fn encryption_config_path(target: &Target) -> Option<String> {
    encryption_config_of(&config::cluster(target)["apiServer"])
}

/// The flag holds a path in the API server's container, which one of its volumes may bring there
/// from another path. kubeadm's own volumes have the same path on both sides.
fn encryption_config_of(api_server: &Value) -> Option<String> {
    let flag = api_server["extraArgs"]
        .as_array()?
        .iter()
        .rfind(|flag| flag["name"] == "encryption-provider-config")?;
    let path = flag["value"].as_str().filter(|path| !path.is_empty())?;

    let volumes = api_server["extraVolumes"].as_array().into_iter().flatten();
    let innermost = volumes
        .filter_map(|volume| {
            let mount = volume["mountPath"].as_str()?.trim_end_matches('/');
            let host_path = volume["hostPath"].as_str()?.trim_end_matches('/');
            let rest = path.strip_prefix(mount)?;
            (rest.is_empty() || rest.starts_with('/')).then_some((host_path, rest))
        })
        .min_by_key(|(_, rest)| rest.len());
    Some(match innermost {
        Some((host_path, rest)) => format!("{host_path}{rest}"),
        None => path.to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_encryption_config_is_found_through_the_innermost_volume_that_holds_it() {
        let on_host = |volumes: &[(&str, &str)]| {
            let volume =
                |(host, mount): &(&str, &str)| json!({"hostPath": host, "mountPath": mount});
            encryption_config_of(&json!({
                "extraArgs": [
                    {"name": "encryption-provider-config", "value": "/overridden.yaml"},
                    {"name": "encryption-provider-config", "value": "/etc/keys/rest.yaml"},
                ],
                "extraVolumes": Vec::from_iter(volumes.iter().map(volume)),
            }))
            .unwrap()
        };
        assert_eq!(on_host(&[]), "/etc/keys/rest.yaml");
        assert_eq!(on_host(&[("/srv", "/etc/key")]), "/etc/keys/rest.yaml");
        assert_eq!(on_host(&[("/srv/", "/etc/keys/")]), "/srv/rest.yaml");
        assert_eq!(
            on_host(&[("/one.yaml", "/etc/keys/rest.yaml"), ("/srv", "/etc")]),
            "/one.yaml"
        );
        assert_eq!(encryption_config_of(&json!({"certSANs": []})), None);
    }
}

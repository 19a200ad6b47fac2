//! When snapshots of etcd are taken, and where they are kept.

use muster_proto::CoordinatorAddress;
use muster_proto::name::ClusterName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::validate_host::is_word;
use super::{Problem, Span, Spec, Url};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Snapshots {
    /// The time between two snapshots.
    #[schemars(with = "String")]
    pub every: Span,
    /// How many snapshots are kept. The oldest go first.
    pub keep: u32,
    /// A bucket that gets a copy of each snapshot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub s3: Option<Bucket>,
}

impl Default for Snapshots {
    fn default() -> Self {
        Self {
            every: Span {
                seconds: 6 * 60 * 60,
            },
            keep: 28,
            s3: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Bucket {
    /// The S3 service, such as `https://s3.eu-west-1.amazonaws.com`.
    #[schemars(with = "String")]
    pub url: Url,
    /// The bucket's name. It must exist.
    pub bucket: String,
    /// The region that requests are signed for. Default: the one in an AWS URL, else `us-east-1`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// The folder in the bucket, such as `backups/training`. Default: the cluster's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefix: Option<String>,
    /// The name of a secret: the access key's id.
    pub access_key: String,
    /// The name of a secret: the secret access key.
    pub secret_key: String,
}

impl Bucket {
    /// The folder that has the cluster's snapshots, with no slash at either end.
    pub fn folder(&self, cluster: &ClusterName) -> String {
        match &self.prefix {
            Some(prefix) => prefix.trim_matches('/').to_owned(),
            None => cluster.to_string(),
        }
    }

    pub fn signing_region(&self) -> String {
        let (authority, _) = self.authority_and_path();
        let in_url = authority
            .strip_prefix("s3.")
            .and_then(|rest| rest.strip_suffix(".amazonaws.com"))
            .and_then(|middle| middle.rsplit('.').next());
        let region = self.region.as_deref().or(in_url);
        region.unwrap_or("us-east-1").to_owned()
    }

    fn authority_and_path(&self) -> (String, String) {
        let url = self.url.to_string();
        let rest = url.split_once("://").map_or("", |(_, rest)| rest);
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        (authority.to_owned(), path.to_owned())
    }

    /// Each with its key under `snapshots.s3`.
    fn faults(&self, spec: &Spec) -> Vec<(&'static str, &'static str)> {
        let is_path = |path: &str| path.split('/').all(|part| is_word(part, "-_."));
        let mut faults = Vec::new();
        let (authority, path) = self.authority_and_path();
        if authority.parse::<CoordinatorAddress>().is_err() || !(path.is_empty() || is_path(&path))
        {
            faults.push((
                "url",
                "write the service's address alone, like https://s3.example.com:9000",
            ));
        } else if path == self.bucket || authority.starts_with(&format!("{}.s3.", self.bucket)) {
            faults.push((
                "url",
                "muster adds the bucket's name itself; take it out of this URL",
            ));
        }
        if !is_word(&self.bucket, "-_.") {
            faults.push((
                "bucket",
                "write the bucket's name alone; a folder in it goes into `prefix`",
            ));
        }
        if self.region.iter().any(|region| !is_word(region, "-_")) {
            faults.push(("region", "write a region's name, like eu-west-1"));
        }
        if self.prefix.is_some() && !is_path(&self.folder(&spec.name)) {
            faults.push((
                "prefix",
                "write names of letters, digits, '-', '_' and '.', with '/' between them",
            ));
        }
        for (key, secret) in self.keys() {
            // The value is not quoted, since it may be the key itself.
            if !spec.secrets.contains_key(secret) {
                faults.push((
                    key,
                    "this must be the name of an entry of `secrets`, and not the key",
                ));
            }
        }
        faults
    }

    /// The spec's two keys that name secrets, with those names.
    pub(crate) fn keys(&self) -> [(&'static str, &String); 2] {
        [
            ("access-key", &self.access_key),
            ("secret-key", &self.secret_key),
        ]
    }
}

pub(super) fn validate_storage(spec: &Spec, problems: &mut Vec<Problem>) {
    let Some(snapshots) = &spec.snapshots else {
        return;
    };
    if snapshots.keep == 0 {
        problems.push(Problem::error(
            &["snapshots", "keep"],
            "at least one snapshot is always kept; write 1 or more",
        ));
    }
    for (key, message) in snapshots.s3.iter().flat_map(|bucket| bucket.faults(spec)) {
        problems.push(Problem::error(&["snapshots", "s3", key], message));
    }
}

#[cfg(test)]
mod tests {
    const SPEC: &str = "version: 1\nname: test\nkubernetes: {distro: kubeadm, version: v1.34.3}\n\
        pools: {heads: {roles: [control-plane, etcd]}}\nsecrets: {id: {env: ID}, key: {env: KEY}}\n\
        snapshots: {s3: {url: 'https://s3.example.com', bucket: b, access-key: id, secret-key: key}}\n";

    fn check(overrides: &[&str], key: &str) -> Result<crate::Checked, String> {
        let secret = |value| crate::model::SecretValue(muster_proto::Secret::new(value));
        let mut inputs = crate::model::Inputs::default();
        inputs.secrets.insert("id".into(), secret("an-id"));
        inputs.secrets.insert("key".into(), secret(key));
        let overrides = overrides
            .iter()
            .map(|text| format!("snapshots.{text}").parse().unwrap());
        crate::check_with("spec", SPEC, &Vec::from_iter(overrides), &mut inputs)
            .map_err(|problems| problems.to_string())
    }

    #[test]
    fn the_region_and_the_folder_have_defaults() {
        for (overrides, region, folder) in [
            (&[][..], "us-east-1", "test"),
            (
                &["s3.url=https://s3.eu-west-1.amazonaws.com"],
                "eu-west-1",
                "test",
            ),
            (&["s3.url=https://s3.amazonaws.com"], "us-east-1", "test"),
            (
                &[
                    "s3.url=http://[::1]:9000/s3",
                    "s3.region=auto",
                    "s3.prefix=a/b/",
                ],
                "auto",
                "a/b",
            ),
        ] {
            let spec = check(overrides, "a-key").unwrap().spec;
            let bucket = spec.snapshots.unwrap().s3.unwrap();
            assert_eq!(bucket.signing_region(), region);
            assert_eq!(bucket.folder(&spec.name), folder);
        }
    }

    #[test]
    fn each_mistake_is_refused_with_its_remedy() {
        for (mistake, words) in [
            ("keep=0", "write 1 or more"),
            ("s3.url=https://s3.example.com?x=1", "address alone"),
            ("s3.url=https://s3.example.com/b", "take it out of this URL"),
            (
                "s3.url=https://b.s3.amazonaws.com",
                "take it out of this URL",
            ),
            ("s3.bucket=b/folder", "goes into `prefix`"),
            ("s3.region=eu west", "a region's name"),
            ("s3.prefix=a/../b", "with '/' between them"),
            ("s3.prefix=/", "with '/' between them"),
        ] {
            let refusal = check(&[mistake], "a-key").unwrap_err();
            assert!(refusal.contains(words), "{mistake}: {refusal}");
        }
    }

    #[test]
    fn a_key_that_is_pasted_or_has_two_lines_is_refused_and_not_quoted() {
        let pasted = check(&["s3.secret-key=hunter2"], "a-key").unwrap_err();
        assert!(pasted.contains("an entry of `secrets`"), "{pasted}");
        let two_lines = check(&[], "hunter2\nmore").unwrap_err();
        assert!(two_lines.contains("a line break"), "{two_lines}");
        assert!(!(pasted + &two_lines).contains("hunter2"));
    }
}

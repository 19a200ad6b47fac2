//! Has a server save its etcd, and uploads that with the keys that a restore needs.

use muster_proto::v1::{Step, Text, UploadFile};
use muster_proto::{Digest, Secret};

use super::{Rancher, install, token};
use crate::distro::{Target, scratch_path};
use crate::model::Snapshot;
use crate::render::step::{self, StepExt};

/// The server token's password and a newline. It unlocks the copy of the cluster's CAs and keys
/// that the distro keeps in etcd.
const TOKEN_FILE: &str = "token";
/// The digest of the workers' password. A restore under another leaves a server that cannot start.
const AGENT_TOKEN_FILE: &str = "agent-token.sha256";
/// The CA by which muster knows the cluster, under the server's folder. The key comes first, so that
/// a server that has the certificate has both.
pub const SERVER_CA_FILES: [&str; 2] = ["tls/server-ca.key", "tls/server-ca.crt"];
const SAVE_SECONDS: u32 = 15 * 60;

pub fn steps(distro: Rancher, target: &Target, ticket: &str) -> Vec<Step> {
    let place = target.place;
    let program = install::program(distro, place);
    let data = distro.data(place);
    let database = format!("{data}/muster-snapshot/{ticket}.db");
    let token = format!("{data}/muster-snapshot/{ticket}.token");
    let agent_token = scratch_path(ticket, AGENT_TOKEN_FILE);
    let (_, agent_password) = token::passwords(target);
    let digest = Secret::new(Digest::of(agent_password.expose()).to_string());

    let required = |name: &str, path: &str| UploadFile {
        name: name.to_owned(),
        path: path.to_owned(),
        optional: false,
    };
    let mut files = vec![
        required(Snapshot::ETCD_FILE, &database),
        required(TOKEN_FILE, &token),
        required(AGENT_TOKEN_FILE, &agent_token),
        UploadFile {
            name: Snapshot::ENCRYPTION_FILE.to_owned(),
            path: format!("{data}/server/cred/encryption-config.json"),
            optional: true,
        },
    ];
    files.extend(SERVER_CA_FILES.map(|name| required(name, &format!("{data}/server/{name}"))));

    let script = include_str!("../../../scripts/rancher-snapshot.sh");
    let arguments = [&*program, &data, &database, &token];
    vec![
        // The script fills these. As transient files, they are deleted however the task ends.
        step::file(&database, String::new(), 0o600).transient(),
        step::file(&token, String::new(), 0o600).transient(),
        step::file(
            &agent_token,
            Text::marking(digest.expose(), &[&digest]),
            0o600,
        )
        .transient(),
        step::script("save-etcd", script, &arguments, SAVE_SECONDS),
        step::upload(ticket, files),
    ]
}

/// The distro would find out only after the cluster's servers had been stopped.
pub fn check_token(snapshot: &Snapshot, password: &Secret) -> Result<(), String> {
    let expected = Digest::of(format!("{}\n", password.expose()));
    match snapshot.files.get(TOKEN_FILE) {
        Some(file) if file.sha256 != expected => Err(
            "was made under another server token than the servers would get; \
             have `kubernetes.token` name a secret with the token of that time"
                .to_owned(),
        ),
        Some(_) | None => Ok(()),
    }
}

pub fn check_agent_token(snapshot: &Snapshot, password: &Secret) -> Result<(), String> {
    let expected = Digest::of(Digest::of(password.expose()).to_string());
    match snapshot.files.get(AGENT_TOKEN_FILE) {
        Some(file) if file.sha256 != expected => Err(
            "was made under another token for workers than the servers would get; \
             have `kubernetes.agent-token` name a secret with the token of that time"
                .to_owned(),
        ),
        Some(_) | None => Ok(()),
    }
}

//! `muster rotate`, with real TLS between real programs.

use std::sync::Arc;

use muster::secrets::{Secrets, Stage};
use muster_proto::v1::agent_client::AgentClient;
use muster_proto::v1::enrol_response::Outcome;
use muster_proto::v1::operator_client::OperatorClient;
use muster_proto::v1::{EnrolRequest, RotateRequest, WatchRequest};
use muster_proto::{Identity, dial, tls};
use muster_tests::etcd_server::{self, EtcdServer};
use muster_tests::loopback::Site;
use muster_tests::programs::{Background, Ran};
use serde_json::Value;

use crate::trust::{channel, secrets};
use crate::{bare_spec, mode};

const OLD_IDENTITY: [&str; 2] = ["--identity", "old.pem"];

/// The coordinator has only its identity, as on a machine. `old.secrets` is a copy of the secrets.
fn site(spec: &str) -> Site {
    let mut site = Site::offline(spec);
    site.write("old.secrets", &site.read("muster.secrets"));
    site.write("old.pem", &site.muster(&["identity"]).ok());
    site.serve(&OLD_IDENTITY);
    site.muster(&["apply"]).ok();
    site
}

fn with(site: &Site, secrets: &str, args: &[&str]) -> Ran {
    site.muster(&[&["--secrets", secrets], args].concat())
}

fn rotation(site: &Site) -> Value {
    serde_json::from_str(&site.muster(&["rotate", "status", "-o", "json"]).ok()).unwrap()
}

/// Puts a coordinator with the old identity and an empty store in the real one's place.
fn start_impostor(site: &mut Site) -> Background {
    site.stop();
    let mut command = site.command("muster");
    command.env_remove("MUSTER_DATABASE");
    command.args(["serve", "--state", "impostor", "--listen", &site.address]);
    let impostor = Background::start(command.args(OLD_IDENTITY), site.path("impostor.log"));
    impostor.says("listening on");
    impostor
}

#[test]
fn old_and_new_work_until_the_last_stage_and_then_everything_old_is_refused() {
    let mut site = site(&bare_spec("{}"));
    let old_token = site.token("nodes");
    let first = site.agent_in("n1", "n1", &old_token, 1);
    site.wait();
    site.muster(&["operator", "add", "ada", "--role", "admin"])
        .ok();

    let begun = site.muster(&["rotate", "ca", "--until", "trust-both"]);
    let copy = begun.stderr.split("kept as ").nth(1).unwrap();
    let copy = copy.split(". ").next().unwrap();
    assert_eq!(site.read(copy), site.read("old.secrets"));
    assert_eq!(mode(copy.as_ref()), 0o600);
    assert_eq!(mode(&site.path("muster.secrets")), 0o600);
    assert!(begun.ok().contains("Every node has followed"));
    assert_eq!(site.token("nodes"), old_token);
    site.muster(&["rotate", "finish", "--yes"])
        .fails(1, "nothing uses the new keys yet");
    site.muster(&["rotate", "tokens"])
        .fails(1, "`rotate ca` is under way");

    site.serve(&OLD_IDENTITY);
    let said = site.muster(&["rotate", "ca"]).ok();
    for words in [
        "of each pool: nodes, other",
        "user-data with --serve",
        "muster operator add ada --role admin",
    ] {
        assert!(said.contains(words), "{said}");
    }
    site.shows(&["status"], &["Rotating muster's CA: stage 2 of 3"]);
    let _with_old = site.agent_in("n2", "n2", &old_token, 2);
    let _with_new = site.agent("n3", "nodes", 3);
    site.node("n2", "configured", "");
    site.node("n3", "configured", "");
    let add = ["operator", "add", "ada", "--role", "admin", "--file"];
    for file in ["old.secrets", "ada.operator"] {
        with(&site, file, &[&add[..], &["thief"]].concat())
            .fails(1, "an old credential cannot make a new one");
    }
    site.muster(&[&add[..], &["ada-new"]].concat()).ok();
    site.muster(&[&add[..], &["ada-third"]].concat())
        .fails(1, "an operator already");
    for file in ["old.secrets", "ada.operator", "ada-new"] {
        with(&site, file, &["apply"]).ok();
    }

    site.muster(&["rotate", "finish"]).fails(2, "add --yes");
    site.muster(&["rotate", "finish", "--yes"]).ok();
    assert_eq!(rotation(&site)["lagging"], serde_json::json!([]));
    for file in ["old.secrets", "ada.operator"] {
        with(&site, file, &["status"]).fails(1, "has a different CA");
    }
    with(&site, "ada-new", &["apply"]).ok();
    site.agent_in("late", "late", &old_token, 4)
        .says("has a different CA");
    site.shows(&["events"], &["finished `rotate ca`"]);

    // The old startup scripts run again, on the coordinator's machine and on a node's.
    drop(first);
    site.serve(&OLD_IDENTITY);
    let first = site.agent_in("n1", "n1", &old_token, 1);
    site.wait();

    let _impostor = start_impostor(&mut site);
    first.says("has a different CA");
    site.muster(&["apply"]).fails(1, "has a different CA");
}

#[test]
fn a_node_that_was_off_is_named_and_a_new_token_lets_it_back_in_under_its_name() {
    let site = site(&bare_spec("{approval: manual}"));
    let old_token = site.token("nodes");
    let agent = site.agent_in("n1", "n1", &old_token, 1);
    site.node("n1", "pending", "approval");
    site.muster(&["node", "approve", "n1"]).ok();
    site.wait();
    drop(agent);
    site.shows(&["status"], &["not connected"]);

    assert!(
        site.muster(&["rotate", "ca"])
            .ok()
            .contains("n1 is offline")
    );
    let refused = site.muster(&["rotate", "finish", "--yes"]);
    refused.fails(1, "would be locked out:\n  n1 is offline");
    assert_eq!(rotation(&site)["stage"], "use-new");
    // The coordinator checks that too, since a node may enrol while the operator reads.
    let finished = secrets(&site).end_rotation().unwrap();
    let refusal = send(&site, &secrets(&site), &finished).unwrap_err();
    assert!(refusal.message().contains("lock out n1"), "{refusal}");

    let said = site.muster(&["rotate", "finish", "--yes", "--lock-out"]);
    assert!(said.ok().contains("n1 is locked out"));
    let agent = site.agent_in("n1", "n1", &old_token, 1);
    agent.says("has a different CA");
    site.write("n1/etc/muster/token", &site.token("nodes"));
    site.wait();
    drop(agent);
    let _agent = site.agent_in("n1", "n1", &old_token, 1);
    site.node("n1", "configured", "");
}

/// Makes one call of `muster rotate`, and changes no file.
fn send(site: &Site, caller: &Secrets, next: &Secrets) -> Result<(), tonic::Status> {
    let authority = caller.authority().unwrap();
    let owner = authority.credential(&Identity::Owner).unwrap();
    let tls = tls::client_config(authority.fingerprint(), Some(owner)).unwrap();
    let request = RotateRequest {
        secrets: Some(next.to_text().unwrap()),
        lock_out: Vec::new(),
    };
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let connection = dial::dial(&[site.address.parse().unwrap()], &tls).await;
        let mut client = OperatorClient::new(connection.unwrap().channel);
        client.rotate(request).await.map(drop)
    })
}

#[test]
fn a_command_that_was_cut_off_between_the_file_and_the_coordinator_is_resumed() {
    let site = site(&bare_spec("{}"));
    let old = secrets(&site);
    let begun = old.begin_rotation(muster::secrets::Subject::Ca).unwrap();
    site.write("muster.secrets", begun.to_text().unwrap().expose());
    site.muster(&["apply"]).ok();
    site.muster(&["rotate", "ca"]).ok();
    let second = begun.at_stage(Stage::UseNew);
    assert_eq!(secrets(&site), second);

    // The old file is enough to call, and not to change the rotation.
    assert!(send(&site, &old, &old).is_err());
    with(&site, "old.secrets", &["rotate", "undo", "--yes"]).fails(2, "present one");
    with(&site, "old.secrets", &["rotate", "ca"]).fails(2, "present one");
    assert_eq!(Secrets::read(&site.path("old.secrets")).unwrap(), old);

    let finished = second.end_rotation().unwrap();
    send(&site, &second, &finished).unwrap();
    site.muster(&["apply"]).ok();
    site.muster(&["rotate", "finish"]).ok();
    assert_eq!(secrets(&site), finished);
}

#[test]
fn an_undo_keeps_a_machine_that_came_with_new_user_data_and_refuses_the_next() {
    let site = site(&bare_spec("{}"));
    let old_token = site.token("nodes");
    site.muster(&["rotate", "ca"]).ok();
    let new_token = site.token("nodes");
    let agent = site.agent_in("n1", "n1", &new_token, 1);
    site.wait();
    site.muster(&["backup", "midway.backup"]).ok();

    site.muster(&["rotate", "undo", "--yes"]).ok();
    assert_eq!(site.token("nodes"), old_token);
    with(&site, "old.secrets", &["apply"]).ok();
    drop(agent);
    let _agent = site.agent_in("n1", "n1", &new_token, 1);
    site.agent_in("n2", "n2", &new_token, 2)
        .says("has a different CA");
    site.wait();
    let backup = muster::backup::Backup::open(&site.read("midway.backup"), &secrets(&site));
    assert!(backup.is_ok());
}

#[test]
fn a_teammates_first_credential_outlasts_two_rotations_that_are_undone() {
    let site = site(&bare_spec("{}"));
    let add = |file| {
        site.muster(&["operator", "add", "ada", "--role", "admin", "--file", file])
            .ok()
    };
    add("first");
    for file in ["second", "third"] {
        site.muster(&["rotate", "ca"]).ok();
        add(file);
        with(&site, "first", &["status"]).ok();
        site.muster(&["rotate", "undo", "--yes"]).ok();
    }
    with(&site, "first", &["status"]).ok();
}

#[test]
fn after_a_rotation_of_its_key_the_old_identity_is_refused_though_the_ca_has_signed_it() {
    let mut site = site(&bare_spec("{}"));
    let token = site.token("nodes");
    let agent = site.agent("n1", "nodes", 1);
    site.wait();
    site.muster(&["rotate", "coordinator"]).ok();
    site.muster(&["rotate", "finish", "--yes"]).ok();
    assert_eq!(site.token("nodes"), token);
    site.serve(&OLD_IDENTITY);
    site.wait();

    let _impostor = start_impostor(&mut site);
    agent.says("a key that `muster rotate` has replaced");
    site.muster(&["apply"]).fails(1, "has replaced");
}

#[test]
fn a_token_of_the_old_key_admits_machines_until_the_last_stage() {
    let site = site(&bare_spec("{}"));
    let old_token = site.token("nodes");
    site.muster(&["rotate", "tokens"]).ok();
    assert_ne!(site.token("nodes"), old_token);
    let _early = site.agent_in("n1", "n1", &old_token, 1);
    site.wait();
    site.muster(&["rotate", "finish", "--yes"]).ok();
    site.agent_in("n2", "n2", &old_token, 2)
        .says("a key that `muster rotate` has dropped");
    let _late = site.agent("n3", "nodes", 3);
    site.node("n3", "configured", "");
    site.node("n1", "configured", "");
}

#[test]
fn earlier_backups_and_snapshots_open_with_the_new_file_and_later_ones_not_with_the_old() {
    let mut site = site(&format!("{}snapshots: {{}}\n", etcd_server::SPEC));
    let server = EtcdServer::found(&site, "head-0");
    let snapshot = etcd_server::save(&site);
    drop(server);
    site.muster(&["backup", "early.backup"]).ok();
    for subject in ["ca", "tokens"] {
        site.muster(&["rotate", subject]).ok();
        site.muster(&["rotate", "finish", "--yes", "--lock-out"])
            .ok();
    }
    site.muster(&["backup", "late.backup"]).ok();
    let old = Secrets::read(&site.path("old.secrets")).unwrap();
    assert!(muster::backup::Backup::open(&site.read("late.backup"), &old).is_err());

    site.serve(&OLD_IDENTITY);
    site.muster(&["snapshot", "get", &snapshot, "copy"]).ok();
    site.delete_store();
    site.serve(&[]);
    site.muster(&["restore", "early.backup"]).ok();
}

#[test]
fn a_coordinator_that_is_rebuilt_midway_from_either_user_data_takes_the_rotation_up() {
    let mut site = site(&bare_spec("{}"));
    let _agent = site.agent("n1", "nodes", 1);
    site.wait();
    site.muster(&["rotate", "ca"]).ok();
    site.write("new.pem", &site.muster(&["identity"]).ok());
    for identity in ["old.pem", "new.pem"] {
        site.lose_store(&["--identity", identity]);
        site.wait();
        assert_eq!(rotation(&site)["stage"], "use-new");
    }
    site.muster(&["rotate", "finish", "--yes"]).ok();
    site.lose_store(&["--identity", "new.pem"]);
    site.wait();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_of_the_old_ca_is_closed_at_the_last_stage_and_cannot_be_made_again() {
    let site = site(&bare_spec("{}"));
    let old = secrets(&site).authority().unwrap();
    let owner = || Some(old.credential(&Identity::Owner).unwrap());
    let mut open = OperatorClient::new(channel(&site, owner()).await);
    site.muster(&["rotate", "ca"]).ok();
    open.watch(WatchRequest::default()).await.unwrap();
    site.muster(&["rotate", "finish", "--yes"]).ok();
    open.watch(WatchRequest::default()).await.unwrap_err();

    // A thief need not verify the coordinator, and so accepts its new certificate.
    let tls = tls::client_config(secrets(&site).new_ca().unwrap(), owner()).unwrap();
    if let Ok(connection) = dial::dial(&[site.address.parse().unwrap()], &tls).await {
        let mut client = OperatorClient::new(connection.channel);
        client.watch(WatchRequest::default()).await.unwrap_err();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_certificate_forged_with_the_outgoing_ca_gets_no_new_one() {
    let site = site(&bare_spec("{}"));
    let stolen = secrets(&site).authority().unwrap();
    site.muster(&["rotate", "ca"]).ok();
    let identity = Identity::Node {
        pool: "nodes".parse().unwrap(),
        name: "forged".parse().unwrap(),
    };
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
    let forged = stolen.issue(&key, &identity, muster::pki::NODE_CERTIFICATE_LIFETIME);
    let request = rcgen::CertificateParams::default().serialize_request(&key);
    let request = EnrolRequest {
        name: "forged".to_owned(),
        certificate_request: request.unwrap().der().to_vec(),
        previous_certificate: forged.unwrap().to_vec(),
        ..EnrolRequest::default()
    };
    let mut client = AgentClient::new(channel(&site, None).await);
    let outcome = client.enrol(request).await.unwrap().into_inner().outcome;
    assert!(matches!(outcome, Some(Outcome::Pending(why)) if why.contains("being replaced")));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_names_no_ca_gets_through_with_either_at_its_second_try() {
    let site = site(&bare_spec("{}"));
    site.muster(&["rotate", "ca"]).ok();
    let secrets = secrets(&site);
    let [old, new] = [secrets.old_ca(), secrets.new_ca()].map(Result::unwrap);
    let address = [site.address.parse().unwrap()];
    for (ca, expects_miss) in [(old, false), (new, true), (new, false), (old, true)] {
        let mut tls = Arc::unwrap_or_clone(tls::client_config(ca, None).unwrap());
        tls.alpn_protocols.truncate(2);
        let tls = Arc::new(tls);
        assert_eq!(dial::dial(&address, &tls).await.is_err(), expects_miss);
        // This call also gives the coordinator the time to read the client's alert.
        assert_eq!(site.status()["refused"], serde_json::json!([]));
        dial::dial(&address, &tls).await.unwrap();
    }
}

#[test]
fn a_secrets_file_behind_a_link_or_saved_on_windows_is_rotated_where_it_is() {
    let site = site(&bare_spec("{}"));
    let text = site.read("muster.secrets").replace('\n', "\r\n");
    site.write("vault/real.secrets", &format!("\u{feff}{text}"));
    std::fs::remove_file(site.path("muster.secrets")).unwrap();
    std::os::unix::fs::symlink("vault/real.secrets", site.path("muster.secrets")).unwrap();
    site.muster(&["rotate", "tokens"]).ok();
    assert!(site.path("muster.secrets").is_symlink());
    assert_eq!(site.path("vault").read_dir().unwrap().count(), 2);
    assert!(secrets(&site).rotation().is_some());
    with(&site, "vault", &["rotate", "ca"]).fails(2, "not a regular file");
}

//! What users have stored, and agents that they have baked, work with this release.
//!
//! `tests/fixtures/1` was written by the release that brought version 1 of each format. Never change
//! those files: a new version gets a folder of its own.

use std::collections::BTreeSet;
use std::process::Command;

use muster_core::model::{ClusterRecord, NodeRecord, Running};
use muster_tests::loopback::Site;
use muster_tests::programs::{Ran, repository};
use prost::Message;
use prost_types::{DescriptorProto, EnumDescriptorProto, FileDescriptorSet};
use serde_json::Value;

pub fn fixture(name: &str) -> String {
    std::fs::read_to_string(repository().join("tests/fixtures/1").join(name)).unwrap()
}

/// The operator's folder, the coordinator's state, and the agent `n1`.
fn site_of_the_fixtures() -> Site {
    let site = Site::offline("");
    Ran::of(
        Command::new("cp")
            .arg("-r")
            .arg(repository().join("tests/fixtures/1/."))
            .arg(site.path("")),
    )
    .ok();
    for file in ["identity.json", "journal.json"] {
        site.write(
            &format!("n1/var/lib/muster-agent/{file}"),
            &fixture(&format!("agent/{file}")),
        );
    }
    site
}

#[test]
fn the_store_its_history_the_spec_a_token_a_credential_and_an_agents_state_open_whole() {
    let mut site = site_of_the_fixtures();
    site.on_postgres = false;
    site.serve(&[]);
    site.node("n1", "waiting", "not connected");
    assert!(
        site.muster(&["apply"])
            .ok()
            .contains("Spec 1 of kept was applied already")
    );
    site.shows(
        &["--secrets", "ada.operator", "logs", "n1"],
        &["place:/etc/motd: written"],
    );
    site.shows(&["events"], &["added ada as viewer", "revoke     gone"]);
    assert_eq!(site.token("spare"), fixture("token"));
    let _agents = [
        site.agent_in("n1", "another-name", "", 1),
        site.agent_in("n2", "n2", &fixture("token"), 2),
    ];
    site.node("n1", "configured", "");
    site.node("n2", "configured", "");
    // Only its old journal says that this file is muster's to remove.
    site.muster(&["apply", "--set", "host=null"]).ok();
    muster_tests::until(muster_tests::loopback::LIMIT, || {
        (!site.path("n1/etc/motd").exists())
            .then_some(())
            .ok_or("it stays".into())
    });
    site.muster(&["spec", "rollback", "1"]).ok();
    site.wait();
    assert_eq!(site.read("n1/etc/motd"), fixture("n1/etc/motd"));
}

#[test]
fn a_backup_opens() {
    let mut site = site_of_the_fixtures();
    site.delete_store();
    site.serve(&[]);
    assert!(
        site.muster(&["restore", "backup", "--apply", "--operators"])
            .ok()
            .contains("1 nodes and 1 revoked keys")
    );
    assert!(site.muster(&["apply"]).ok().contains("was applied already"));
    site.muster(&["--secrets", "ada.operator", "status"]).ok();
}

#[test]
fn a_newer_or_damaged_file_is_refused_and_left_as_it_is() {
    let run = ["run", "--root", "n1", "--coordinator", "127.0.0.1:1"];
    let files: [(&str, &str, &[&str]); 5] = [
        ("muster.secrets", "muster", &["token", "spare"]),
        ("cluster.yaml", "muster", &["check"]),
        (
            "ada.operator",
            "muster",
            &["--secrets", "ada.operator", "status"],
        ),
        (
            "n1/var/lib/muster-agent/identity.json",
            "muster-agent",
            &run,
        ),
        ("n1/var/lib/muster-agent/journal.json", "muster-agent", &run),
    ];
    for (file, program, words) in files {
        let site = site_of_the_fixtures();
        let good = site.read(file);
        // A secrets file has version 2 once its keys have been rotated.
        let next_version = if file == "muster.secrets" { 3 } else { 2 };
        let newer = good
            .replace("version\": 1", &format!("version\": {next_version}"))
            .replace("version: 1", "version: 2")
            .replace("version 1", "version 2");
        for (content, complaint) in [
            (newer, ["newer", "upgrade muster"]),
            (
                good[..good.len() / 3].to_owned() + "{",
                ["damaged", "cluster.yaml:"],
            ),
        ] {
            site.write(file, &content);
            let refused = Ran::of(site.command(program).args(words));
            assert!(
                refused.code != Some(0)
                    && complaint.iter().any(|word| refused.stderr.contains(word)),
                "{file}: {refused:?}"
            );
            assert_eq!(site.read(file), content);
        }
    }
}

fn holds(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => old
            .iter()
            .all(|(key, old)| new.get(key).is_some_and(|new| holds(new, old))),
        _ => new == old,
    }
}

/// These are from simulated clusters, caught in every kind of task and turn.
#[test]
fn no_field_of_a_record_is_lost() {
    fn again<T: serde::Serialize + serde::de::DeserializeOwned>(old: &Value) {
        let new = serde_json::to_value(serde_json::from_value::<T>(old.clone()).unwrap()).unwrap();
        assert!(holds(&new, old), "{old} became {new}");
    }
    for line in fixture("records.jsonl").lines() {
        let record: Value = serde_json::from_str(line).unwrap();
        if record["key"].is_string() {
            again::<NodeRecord>(&record)
        } else {
            again::<ClusterRecord>(&record)
        }
    }
    again::<Running>(&serde_json::from_str(&fixture("agent/running.json")).unwrap());
}

fn describe(
    scope: &str,
    messages: &[DescriptorProto],
    enums: &[EnumDescriptorProto],
    lines: &mut BTreeSet<String>,
) {
    for (kind, value) in enums
        .iter()
        .flat_map(|kind| kind.value.iter().map(move |value| (kind, value)))
    {
        lines.insert(format!(
            "{scope}{}.{} = {}",
            kind.name(),
            value.name(),
            value.number()
        ));
    }
    for message in messages {
        let scope = format!("{scope}{}.", message.name());
        for field in &message.field {
            let oneof = field
                .oneof_index
                .map(|index| format!(" in {}", message.oneof_decl[index as usize].name()));
            lines.insert(format!(
                "{scope}{} = {} {:?} {:?}{}{}",
                field.name(),
                field.number(),
                field.label(),
                field.r#type(),
                field.type_name(),
                oneof.unwrap_or_default()
            ));
        }
        describe(&scope, &message.nested_type, &message.enum_type, lines);
    }
}

#[test]
fn the_protocol_has_only_grown() {
    let mut now = BTreeSet::new();
    for file in FileDescriptorSet::decode(muster_proto::v1::DESCRIPTORS)
        .unwrap()
        .file
    {
        describe("", &file.message_type, &file.enum_type, &mut now);
        for (service, call) in file
            .service
            .iter()
            .flat_map(|service| service.method.iter().map(move |call| (service, call)))
        {
            let stream = |streams| if streams { "stream " } else { "" };
            now.insert(format!(
                "{}.{}/{}({}{}) {}{}",
                file.package(),
                service.name(),
                call.name(),
                stream(call.client_streaming()),
                call.input_type(),
                stream(call.server_streaming()),
                call.output_type()
            ));
        }
    }
    now.extend(
        muster_proto::capability::SUPPORTED
            .iter()
            .map(|name| format!("capability {name}")),
    );
    let promised =
        std::fs::read_to_string(repository().join("tests/fixtures/protocol.txt")).unwrap();
    let promised = BTreeSet::from_iter(promised.lines().map(str::to_owned));
    let list =
        |one: &BTreeSet<String>, other| Vec::from_iter(one.difference(other).cloned()).join("\n");
    assert!(
        promised.is_subset(&now),
        "baked agents rely on these, which are gone or changed:\n{}",
        list(&promised, &now)
    );
    assert!(
        now.is_subset(&promised),
        "add these lines to tests/fixtures/protocol.txt:\n{}",
        list(&now, &promised)
    );
}

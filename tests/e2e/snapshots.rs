//! Snapshots, from a server's upload to the coordinator's disk and back out to an operator.

use std::path::{Path, PathBuf};

use muster_proto::Digest;
use muster_proto::Identity;
use muster_proto::v1::operator_client::OperatorClient;
use muster_proto::v1::{Chunk, FetchRequest, UploadRequest};
use muster_tests::etcd_server::{
    DATA_WORDS, EtcdServer, KEY_WORDS, SPEC, lists, save, write_database,
};
use muster_tests::loopback::Site;
use muster_tests::programs::repository;
use tonic::{Code, Status};

use crate::mode;
use crate::trust::{channel, secrets};

/// The sample in `tests/fixtures/1`, which has what a real `etcdctl snapshot save` wrote.
const SAMPLE: &str = "test-20261230-042334-66df";

fn cluster(keep: u32) -> (Site, EtcdServer) {
    let site = Site::serving(&format!("{SPEC}snapshots: {{keep: {keep}}}\n"));
    let server = EtcdServer::found(&site, "head-0");
    (site, server)
}

fn file_of(site: &Site, name: &str) -> PathBuf {
    site.path(format!("state/snapshots/{name}.snapshot"))
}

fn files_in(dir: &Path) -> Vec<PathBuf> {
    Vec::from_iter(dir.read_dir().unwrap().map(|file| file.unwrap().path()))
}

fn change_last_byte(path: &Path) {
    let mut bytes = std::fs::read(path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(path, bytes).unwrap();
}

/// What a restore from a file does first. Returns the snapshot's name.
fn push(site: &Site, bytes: &[u8]) -> Result<String, Status> {
    let owner = secrets(site)
        .authority()
        .unwrap()
        .credential(&Identity::Owner);
    let chunks = Vec::from_iter(bytes.chunks(10_000).map(|data| Chunk {
        size: bytes.len() as u64,
        data: data.to_vec().into(),
    }));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut client = OperatorClient::new(channel(site, Some(owner.unwrap())).await);
        let pushed = client.push_snapshot(tokio_stream::iter(chunks)).await?;
        Ok(pushed.into_inner().name)
    })
}

#[test]
fn a_snapshot_is_sealed_on_the_disk_listed_fetched_and_known_after_a_restart() {
    let (mut site, server) = cluster(5);
    write_database(&server.database(), 300);
    let name = save(&site);
    let stored = std::fs::read(file_of(&site, &name)).unwrap();
    assert_eq!(mode(&file_of(&site, &name)), 0o600);
    let archive = files_in(&site.path("state/snapshots"));
    assert_eq!(archive, [file_of(&site, &name)]);
    let text = String::from_utf8_lossy(&stored);
    assert!(!text.contains(DATA_WORDS) && !text.contains(KEY_WORDS));

    site.serve(&[]);
    site.shows(&["status", "-o", "json"], &[&name]);
    site.shows(
        &["snapshot", "list"],
        &[&name, "1.2 MB", "v1.34.3", "request", "disk"],
    );
    site.muster(&["snapshot", "get", &name, "copy"]).ok();
    assert!(std::fs::read(site.path("copy")).unwrap() == stored);
    assert_eq!(mode(&site.path("copy")), 0o600);
    site.muster(&["snapshot", "get", &name, "copy"])
        .fails(1, "never overwritten");
    for unknown in ["none-such", "../muster.db"] {
        site.muster(&["snapshot", "get", unknown, "other"])
            .fails(1, "there is no snapshot named");
    }
    assert!(!site.path("other").exists());

    site.muster(&["operator", "add", "vera", "--role", "viewer"])
        .ok();
    site.muster(&["operator", "add", "ada", "--role", "admin"])
        .ok();
    let teammate = |who: &str, args: &[&str]| {
        site.muster(&[&["--secrets", &format!("{who}.operator"), "snapshot"], args].concat())
    };
    assert!(teammate("vera", &["list"]).ok().contains(&name));
    teammate("vera", &["save"]).fails(1, "needs an admin");
    teammate("vera", &["get", &name, "veras"]).fails(1, "needs an admin");
    teammate("ada", &["get", &name, "adas"]).ok();
    assert!(std::fs::read(site.path("adas")).unwrap() == stored);
    site.shows(
        &["events"],
        &[
            &format!("asked for the snapshot {name}"),
            &format!("fetched the snapshot {name}"),
        ],
    );
}

#[test]
fn a_database_that_is_cut_short_is_refused_and_pushes_out_no_good_snapshot() {
    let (site, server) = cluster(1);
    let good = save(&site);
    let database = std::fs::read(server.database()).unwrap();
    std::fs::write(server.database(), &database[..database.len() - 4096]).unwrap();
    let _saving = site.follow("saving", &["snapshot", "save"]);
    site.shows(&["events"], &["etcd.db does not end with its own SHA-256"]);
    assert_eq!(
        files_in(&site.path("state/snapshots")),
        [file_of(&site, &good)]
    );
}

#[test]
fn a_server_uploads_only_what_is_expected_and_fetches_nothing_unless_it_restores() {
    let (site, server) = cluster(1);
    save(&site);
    let upload = UploadRequest {
        ticket: "made-up".into(),
        ..UploadRequest::default()
    };
    let refusal = server
        .call(async |mut client| client.upload(tokio_stream::once(upload)).await.unwrap_err());
    assert_eq!(refusal.code(), Code::PermissionDenied, "{refusal:?}");

    let fetch = FetchRequest {
        sha256: Digest::of(std::fs::read(server.database()).unwrap()).to_string(),
        offset: 0,
        more_sha256: Vec::new(),
    };
    let refusal = server.call(async |mut client| client.fetch(fetch).await.unwrap_err());
    assert_eq!(refusal.code(), Code::NotFound, "{refusal:?}");
}

#[test]
fn retention_deletes_the_oldest_but_not_the_last_good_one_nor_one_that_was_pushed() {
    let (site, _server) = cluster(2);
    site.write("state/snapshots/notes.txt", "not muster's");
    site.write("state/snapshots/other.snapshot", "not a snapshot");
    let first = save(&site);
    let first_bytes = std::fs::read(file_of(&site, &first)).unwrap();
    let second = save(&site);
    let third = save(&site);
    lists(&site, &[], "on_disk", &[&second, &third]);

    assert_eq!(push(&site, &first_bytes).unwrap(), first);
    // Its header is still sound, so only a reading of the whole file finds this.
    change_last_byte(&file_of(&site, &third));
    site.muster(&["apply", "--set", "snapshots.keep=1"]).ok();
    lists(&site, &[], "on_disk", &[&first, &second]);
    site.shows(
        &["snapshot", "list"],
        &[
            &format!("Unusable: {third} (disk): it is damaged"),
            "Unusable: other (disk): it is not a file of `muster snapshot`",
        ],
    );
    site.muster(&["snapshot", "get", &third, "copy"])
        .fails(1, "is damaged");

    let fourth = save(&site);
    lists(&site, &[], "on_disk", &[&first, &fourth]);
    assert!(file_of(&site, &third).exists());
    assert_eq!(site.read("state/snapshots/notes.txt"), "not muster's");
    assert_eq!(
        site.read("state/snapshots/other.snapshot"),
        "not a snapshot"
    );
}

#[test]
fn the_sample_of_version_1_opens_and_each_kind_of_bad_file_has_its_own_words() {
    let fixtures = repository().join("tests/fixtures/1");
    let sample = std::fs::read(fixtures.join(format!("{SAMPLE}.snapshot"))).unwrap();
    let refused = |site: &Site, bytes: &[u8], words: &str| {
        let refusal = push(site, bytes).unwrap_err();
        assert!(refusal.message().contains(words), "{refusal:?}");
        assert!(files_in(&site.path("state/snapshots")).is_empty());
    };
    let mut site = Site::serving(SPEC);
    refused(&site, &sample, "was made with another secrets file");

    site.delete_store();
    std::fs::remove_file(site.path("muster.secrets")).unwrap();
    site.write("muster.secrets", &crate::formats::fixture("muster.secrets"));
    site.serve(&[]);
    site.muster(&["snapshot", "list"])
        .fails(1, "or add --from-bucket");
    site.muster(&["apply"]).ok();
    let with_byte = |place: usize, byte: u8| {
        let mut bytes = sample.clone();
        bytes[place] = byte;
        bytes
    };
    refused(&site, &sample[..sample.len() - 1], "is cut short");
    refused(&site, &with_byte(9000, !sample[9000]), "is damaged");
    refused(&site, &with_byte(25, b'2'), "is newer than this muster");
    refused(&site, b"version: 1\n", "is not a file of `muster snapshot`");

    assert_eq!(push(&site, &sample).unwrap(), SAMPLE);
    site.shows(&["snapshot", "list"], &[SAMPLE, "v1.34.3"]);
    site.muster(&["snapshot", "get", SAMPLE, "copy"]).ok();
    assert!(std::fs::read(site.path("copy")).unwrap() == sample);
    site.muster(&["snapshot", "list", "--from-bucket"])
        .fails(2, "names no bucket");
}

#[test]
fn a_restore_refuses_an_unsuitable_file_or_a_missing_confirmation_and_touches_nothing() {
    let (site, _server) = cluster(2);
    let name = save(&site);
    let bytes = std::fs::read(file_of(&site, &name)).unwrap();
    std::fs::write(site.path("cut.snapshot"), &bytes[..bytes.len() - 1]).unwrap();
    std::fs::write(site.path("damaged.snapshot"), &bytes).unwrap();
    change_last_byte(&site.path("damaged.snapshot"));
    let of_another = repository().join(format!("tests/fixtures/1/{SAMPLE}.snapshot"));

    for (snapshot, words) in [
        ("cut.snapshot", "is cut short"),
        ("damaged.snapshot", "is damaged"),
        (
            of_another.to_str().unwrap(),
            "was made with another secrets file",
        ),
        ("none-such", "there is no snapshot named"),
    ] {
        site.muster(&["cluster", "restore", "--yes", snapshot])
            .fails(1, words);
    }
    site.muster(&["cluster", "restore", &name])
        .fails(2, "add --yes");
    site.muster(&["cluster", "recover", "--yes", "--from", "head-0"])
        .fails(1, "nothing to recover");
    assert_eq!(site.status()["cluster"]["epoch"], 0);
    site.node("head-0", "ready", "");
}

#[test]
fn a_restore_that_a_new_coordinator_has_refused_takes_a_corrected_spec() {
    let (mut site, server) = cluster(2);
    let name = save(&site);
    site.muster(&["snapshot", "get", &name, "saved.snapshot"])
        .ok();
    drop(server);
    site.delete_store();
    site.serve(&[]);

    let restore = ["cluster", "restore", "--yes", "saved.snapshot"];
    let other_range = ["--set", "kubernetes.pod-cidrs=[10.99.0.0/16]"];
    site.muster(&[&restore[..], &other_range].concat())
        .fails(1, "other CIDRs");
    assert!(site.muster(&restore).ok().contains("is being restored"));
}

//! Snapshots in a real S3 server, and on standbys.

use std::sync::Arc;

use muster_tests::etcd_server::{EtcdServer, SPEC, lists, save, write_database};
use muster_tests::loopback::{LIMIT, Site};
use muster_tests::postgres::Postgres;
use muster_tests::programs::Ran;
use muster_tests::s3::{ACCESS_KEY, S3, SECRET_KEY, write_keys};
use muster_tests::until;

const FROM_BUCKET: &[&str] = &["--from-bucket"];

fn site_with(s3: &S3, keep: u32) -> Site {
    let mut site = Site::offline(&format!("{SPEC}{}", s3.spec_lines(keep)));
    write_keys(&site);
    site.serve(&[]);
    site.muster(&["apply"]).ok();
    site
}

fn key_of(name: &str) -> String {
    format!("test/{name}.snapshot")
}

fn read(site: &Site, path: &str) -> Vec<u8> {
    std::fs::read(site.path(path)).unwrap()
}

#[test]
fn the_bucket_gets_each_snapshot_and_serves_them_after_the_coordinator_is_lost() {
    let s3 = S3::on_loopback();
    let mut site = site_with(&s3, 2);
    s3.put("test/notes.txt", b"not muster's");
    s3.put("test/other.snapshot", b"not a snapshot");
    let server = EtcdServer::found(&site, "head-0");
    let first = save(&site);
    lists(&site, &[], "in_bucket", &[&first]);
    let small = save(&site);
    // This one goes in three parts.
    write_database(&server.database(), 4500);
    let large = save(&site);
    lists(&site, &[], "in_bucket", &[&small, &large]);
    let stored = read(&site, &format!("state/snapshots/{large}.snapshot"));
    assert!(s3.get(&key_of(&large)) == stored);

    drop(server);
    site.delete_store();
    lists(&site, FROM_BUCKET, "in_bucket", &[&small, &large]);
    site.muster(&["snapshot", "get", "--from-bucket", &large, "direct"])
        .ok();
    assert!(read(&site, "direct") == stored);
    let over_tls = || {
        let mut command = site.command("muster");
        command.args(["snapshot", "list", "--from-bucket", "--set"]);
        command.arg(format!("snapshots.s3.url={}", s3.https_url()));
        command
    };
    Ran::of(&mut over_tls()).fails(1, "certificate");
    let trusting = Ran::of(over_tls().env("SSL_CERT_FILE", s3.ca_file()));
    assert!(trusting.ok().contains(&large));

    site.serve(&[]);
    site.muster(&["apply", "--set", "snapshots.keep=1"]).ok();
    site.muster(&["snapshot", "get", &large, "indirect"]).ok();
    assert!(read(&site, "indirect") == stored);

    // A cluster that is founded anew counts only its own snapshots.
    let _server = EtcdServer::found(&site, "new-head");
    let replaced = save(&site);
    lists(&site, &[], "in_bucket", &[&small, &large, &replaced]);
    let newest = save(&site);
    lists(&site, &[], "in_bucket", &[&small, &large, &newest]);
    assert_eq!(s3.get("test/notes.txt"), b"not muster's");
    assert_eq!(s3.get("test/other.snapshot"), b"not a snapshot");

    // A good copy in either place mends a damaged one in the other.
    let mut damaged = stored.clone();
    damaged[5_000_000] ^= 1;
    let on_disk = site.path(format!("state/snapshots/{large}.snapshot"));
    std::fs::write(&on_disk, &damaged).unwrap();
    site.muster(&["snapshot", "get", &large, "mended"]).ok();
    assert!(std::fs::read(&on_disk).unwrap() == stored);
    let whole = s3.get(&key_of(&newest));
    s3.put(&key_of(&newest), &whole[..whole.len() - 1]);
    site.serve(&[]);
    lists(&site, &[], "in_bucket", &[&small, &large, &newest]);
    assert!(s3.get(&key_of(&newest)) == whole);

    s3.put(&key_of(&large), &damaged);
    site.muster(&["snapshot", "get", "--from-bucket", &large, "bad"])
        .fails(1, "is damaged");
    assert!(!site.path("bad").exists());
}

#[test]
fn the_bucket_catches_up_after_wrong_keys_an_outage_and_a_restart_and_no_key_is_shown() {
    let mut s3 = S3::on_loopback();
    let mut site = site_with(&s3, 5);
    let server = EtcdServer::found(&site, "head-0");
    let status = ["status", "-o", "json"];
    let mut shown = String::new();
    let mut complains = |site: &Site, words: &str| {
        site.shows(&status, &[words]);
        site.shows(&["snapshot", "list"], &["may be out of date", words]);
        let direct = site.muster(&["snapshot", "list", "--from-bucket"]);
        direct.fails(1, words);
        shown += &(site.muster(&status).ok() + &direct.stderr + &site.coordinator().log());
    };

    site.write("s3-key", "a-wrong-secret-key");
    site.muster(&["apply"]).ok();
    let first = save(&site);
    complains(&site, "SignatureDoesNotMatch");
    write_keys(&site);
    site.muster(&["apply", "--set", "snapshots.s3.bucket=missing"])
        .ok();
    site.shows(&status, &["NoSuchBucket"]);

    s3.stop();
    site.muster(&["apply"]).ok();
    let second = save(&site);
    complains(&site, "Connection refused");
    site.serve(&[]);
    site.shows(&status, &["Connection refused"]);
    s3.start();
    lists(&site, FROM_BUCKET, "in_bucket", &[&first, &second]);
    assert_eq!(s3.keys().len(), 2);
    until(LIMIT, || {
        let said = site.muster(&status).ok();
        if said.contains("the bucket") {
            Err(said)
        } else {
            Ok(())
        }
    });

    shown += &(site.muster(&["events"]).ok() + &server.agent.log());
    for key in [ACCESS_KEY, SECRET_KEY, "a-wrong-secret-key"] {
        assert!(!shown.contains(key), "{shown}");
        let on_node = Ran::of(site.command_at("grep").args(["-rF", key, "head-0"]));
        assert_eq!(on_node.code, Some(1), "{on_node:?}");
    }
}

#[test]
fn a_standby_has_the_snapshots_when_it_takes_over() {
    let mut site = Site::offline(&format!("{SPEC}snapshots: {{keep: 1}}\n"));
    site.database = Some(Arc::new(Postgres::on_loopback()));
    let (active, active_address) = site.start_coordinator("a", "127.0.0.1:0", &[]);
    active.says("active, in term");
    let (standby, standby_address) = site.start_coordinator("b", "127.0.0.1:0", &[]);
    site.address = format!("{active_address},{standby_address}");
    let coordinators = format!("coordinators=[{}]", site.address);
    site.muster(&["apply", "--set", &coordinators]).ok();
    let _server = EtcdServer::found(&site, "head-0");
    let old = save(&site);
    standby.says(&format!("copied the snapshot {old}"));
    let new = save(&site);
    standby.says(&format!("deleted the snapshot {old}"));

    active.signal("TERM");
    standby.says("active, in term");
    lists(&site, &[], "on_disk", &[&new]);
    site.muster(&["snapshot", "get", &new, "copy"]).ok();
    assert!(read(&site, "copy") == read(&site, &format!("a/snapshots/{new}.snapshot")));
}

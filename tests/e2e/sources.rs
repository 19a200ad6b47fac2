//! Large sources and many files: how they reach a node, and what a change to one of them costs.

use std::os::unix::fs::MetadataExt;

use muster_proto::Digest;
use muster_proto::v1::FetchRequest;
use muster_proto::v1::agent_client::AgentClient;
use muster_tests::loopback::Site;
use muster_tests::programs::Ran;
use muster_tests::relay::Relay;

use crate::mode;
use crate::trust::{channel, stolen_from_n1};

const FILES: usize = 300;
const SPEC: &str = "version: 1\nname: test\nkubernetes: {distro: none}\n\
    pools:\n  other: {count: 0}\n  nodes:\n    host:\n      files:\n\
    \x20       /srv/tree: {source: tree}\n\
    \x20       /opt/big: {source: big, mode: '0750'}\n\
    \x20       /etc/names: {template: true, content: '{% for _ in range(50000) %}{{ node.name }} {% endfor %}'}\n";

fn text_of(number: usize) -> String {
    format!("line of file {number}\n").repeat(600)
}

/// No stretch of it is like another, so a wrong offset shows.
fn big(first: u64) -> Vec<u8> {
    (first..first + 400_000)
        .flat_map(u64::to_le_bytes)
        .collect()
}

/// The tree alone is too large for the store, so some of its files share packs.
fn site() -> Site {
    let mut site = Site::offline(SPEC);
    for number in 0..FILES {
        site.write(&format!("tree/{}/{number}", number % 7), &text_of(number));
    }
    std::fs::write(site.path("big"), big(0)).unwrap();
    site.serve(&[]);
    site.muster(&["apply"]).ok();
    site
}

fn apply(site: &Site) {
    site.muster(&["apply"]).ok();
    site.wait();
}

#[test]
fn large_sources_arrive_whole_and_only_what_changes_is_written_again() {
    let mut site = site();
    let relay = Relay::to(&site.address);
    let direct = std::mem::replace(&mut site.address, relay.address.to_string());
    let agent = site.agent("n1", "nodes", 1);
    site.address = direct;
    site.wait();
    for number in 0..FILES {
        let path = format!("n1/srv/tree/{}/{number}", number % 7);
        assert!(site.read(&path) == text_of(number), "{path}");
    }
    let placed = site.path("n1/opt/big");
    assert!(std::fs::read(&placed).unwrap() == big(0));
    assert_eq!(mode(&placed), 0o750);
    assert!(site.read("n1/etc/names") == "n1 ".repeat(50_000));

    let inode = placed.metadata().unwrap().ino();
    site.write("tree/3/3", "changed\n");
    std::fs::remove_file(site.path("tree/4/4")).unwrap();
    let plan = site.muster(&["plan"]).ok();
    assert!(
        plan.contains("-line of file 3") && plan.contains("/srv/tree/4/4"),
        "{plan}"
    );
    // Other files are no longer pushed now, which is no change to them.
    assert_eq!(plan.matches("/srv/tree/").count(), 2, "{plan}");
    apply(&site);
    assert_eq!(site.read("n1/srv/tree/3/3"), "changed\n");
    assert!(!site.path("n1/srv/tree/4/4").exists());
    // An older agent reads only this file, and must know which files are muster's to delete.
    let journal: serde_json::Value =
        serde_json::from_str(&site.read("n1/var/lib/muster-agent/journal.json")).unwrap();
    assert_eq!(journal["created"].as_array().unwrap().len(), FILES + 1);

    // The first change after that begins the journal's log anew.
    apply(&site);
    let (before, passed) = (agent.written_bytes(), relay.passed_bytes());
    site.write("tree/3/3", "changed again\n");
    apply(&site);
    let journal = site.read("n1/var/lib/muster-agent/journal.json");
    assert!(agent.written_bytes() - before < journal.len() as u64 / 2);
    assert!(relay.passed_bytes() - passed < 5000);

    // A new connection gets the whole plan, and none of the contents.
    let before = relay.passed_bytes();
    site.serve(&[]);
    apply(&site);
    assert!(relay.passed_bytes() - before < 200_000);
    assert_eq!(placed.metadata().unwrap().ino(), inode);

    // The size is the same, so only the content tells.
    std::fs::write(&placed, big(1)).unwrap();
    apply(&site);
    assert!(std::fs::read(&placed).unwrap() == big(0));
}

#[test]
fn a_rollback_brings_a_large_source_back_or_says_that_it_is_gone() {
    let site = site();
    let _agent = site.agent("n1", "nodes", 1);
    std::fs::write(site.path("big"), big(1)).unwrap();
    Ran::of(
        site.command("muster")
            .arg("apply")
            .env("TMPDIR", site.path("missing")),
    )
    .fails(1, "set TMPDIR");
    assert_eq!(site.status()["cluster"]["generation"], 1);
    apply(&site);
    site.muster(&["spec", "rollback", "1"]).ok();
    site.wait();
    assert!(std::fs::read(site.path("n1/opt/big")).unwrap() == big(0));

    let pack = format!("state/artifacts/{}", Digest::of(big(1)));
    std::fs::remove_file(site.path(pack)).unwrap();
    site.muster(&["spec", "rollback", "2"])
        .fails(2, "large sources that the coordinator no longer keeps");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_gets_no_content_of_another_pools_files() {
    let site = site();
    let _agents = [site.agent("n1", "other", 1), site.agent("n2", "nodes", 2)];
    site.wait();
    site.node("n1", "configured", "");
    let mut client = AgentClient::new(channel(&site, Some(stolen_from_n1(&site))).await);
    // `apply` pushes a spec's packs before the spec itself.
    let early = "a pack of the next spec".to_owned();
    site.write(&format!("state/artifacts/{}", Digest::of(&early)), &early);
    let texts = [text_of(0), text_of(FILES - 1), "n2 ".repeat(50_000), early];
    for content in texts.map(String::into_bytes).into_iter().chain([big(0)]) {
        let request = FetchRequest {
            sha256: Digest::of(content).to_string(),
            offset: 0,
            more_sha256: Vec::new(),
        };
        let refusal = client.fetch(request).await.unwrap_err();
        assert_eq!(refusal.code(), tonic::Code::NotFound);
    }
}

#[test]
fn sources_past_a_limit_are_refused() {
    let site = Site::offline(SPEC);
    site.write("tree/one", "");
    let file = std::fs::File::create(site.path("big")).unwrap();
    file.set_len((256 << 20) + 1).unwrap();
    site.muster(&["check"]).fails(2, "256 MiB or 20000 files");

    file.set_len(1).unwrap();
    for number in 2..20_000 {
        std::fs::hard_link(site.path("tree/one"), site.path(format!("tree/{number}"))).unwrap();
    }
    site.muster(&["check"]).ok();
    site.write("tree/too-many", "");
    site.muster(&["check"]).fails(2, "256 MiB or 20000 files");
}

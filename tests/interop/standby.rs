//! Several coordinators on a real PostgreSQL.

use std::sync::Arc;

use muster_proto::Digest;
use muster_tests::loopback::{LIMIT, Site};
use muster_tests::postgres::{PASSWORD, Postgres};
use muster_tests::programs::{Background, Ran, repository};
use muster_tests::until;

const SPEC: &str = "version: 1\nname: test\nkubernetes: {distro: none}\npools: {nodes: {host: {files: {/note: {content: first-words}}}}}\n";
const ACTIVE: &str = "active, in term";

fn site(spec: &str) -> (Site, Arc<Postgres>) {
    let (mut site, database) = (Site::offline(spec), Arc::new(Postgres::on_loopback()));
    (site.on_postgres, site.database) = (true, Some(database.clone()));
    (site, database)
}

/// An active coordinator with the spec, then a standby. Clients are given both, in that order.
fn pair(site: &mut Site) -> [(Background, String); 2] {
    let start = |state| site.start_coordinator(state, "127.0.0.1:0", &["--metrics", "127.0.0.1:0"]);
    let first = start("a");
    first.0.says(ACTIVE);
    let second = start("b");
    second.0.says("it is a standby for");
    site.address = format!("{},{}", first.1, second.1);
    site.muster(&["apply"]).ok();
    [first, second]
}

fn change_the_note(site: &Site, words: &str) {
    site.muster(&[
        "apply",
        "--set",
        &format!("pools.nodes.host.files./note.content={words}"),
    ])
    .ok();
    site.holds("n1/note", words);
}

fn get(site: &Site, coordinator: &Background, path: &str) -> String {
    let url = coordinator
        .says("metrics are at")
        .rsplit(' ')
        .next()
        .unwrap()
        .replace("/metrics", path);
    Ran::of(
        site.command_at("curl")
            .args(["-s", "--noproxy", "*", "-w", "%{http_code}", &url]),
    )
    .ok()
}

#[test]
fn a_standby_says_what_it_is_and_takes_over_from_one_that_is_killed_or_stopped() {
    let (mut site, database) = site(SPEC);
    let [(first, first_address), (second, second_address)] = pair(&mut site);
    let _agent = site.agent("n1", "nodes", 1);
    site.wait();
    site.muster(&["operator", "add", "ada", "--role", "viewer"])
        .ok();
    site.muster(&["--coordinator", &second_address, "status"])
        .fails(1, "is not active: it is a standby for the one on");
    site.muster(&[
        "--coordinator",
        &format!("{second_address},{first_address}"),
        "status",
    ])
    .ok();
    assert_eq!(get(&site, &first, "/health"), "active\n200");
    assert_eq!(
        get(&site, &second, "/health"),
        "not active: it is a standby\n503"
    );
    assert!(
        get(&site, &first, "/metrics").contains("muster_active 1")
            && get(&site, &second, "/metrics").contains("muster_active 0")
    );

    drop(first);
    change_the_note(&site, "second-words");
    site.muster(&["--secrets", "ada.operator", "wait"]).ok();

    let (first, _) = site.start_coordinator("a", &first_address, &[]);
    first.says("it is a standby for");
    second.signal("TERM");
    first.says("active, in term 3");
    change_the_note(&site, "third-words");
    assert_eq!(
        database.sql("SELECT count(*) FROM muster_records WHERE kind = 'node'"),
        "1"
    );
    site.muster(&["node", "remove", "n1"]).ok();
    until(LIMIT, || {
        Some(database.sql("SELECT key FROM muster_records WHERE kind = 'node'"))
            .filter(|rows| !rows.is_empty())
            .map_or(Ok(()), Err)
    });
}

#[tokio::test]
async fn grpcs_health_check_tells_the_active_coordinator_from_a_standby() {
    use tonic_health::pb::health_check_response::ServingStatus::{NotServing, Serving};
    let (mut site, _database) = site(SPEC);
    let ca = muster::secrets::Secrets::read(&site.path("muster.secrets"))
        .unwrap()
        .authority()
        .unwrap()
        .fingerprint();
    let mut tls = Arc::unwrap_or_clone(muster_proto::tls::client_config(ca, None).unwrap());
    tls.alpn_protocols.truncate(1);
    let tls = Arc::new(tls);
    for ((_, address), expected) in pair(&mut site).iter().zip([Serving, NotServing]) {
        let channel = muster_proto::dial::dial(&[address.parse().unwrap()], &tls)
            .await
            .unwrap()
            .channel;
        let mut health = tonic_health::pb::health_client::HealthClient::new(channel.clone());
        assert_eq!(
            health
                .check(tonic_health::pb::HealthCheckRequest::default())
                .await
                .unwrap()
                .into_inner()
                .status(),
            expected
        );
        let refusal = muster_proto::v1::agent_client::AgentClient::new(channel)
            .enrol(muster_proto::v1::EnrolRequest::default())
            .await
            .unwrap_err();
        assert_eq!(
            refusal.message().contains("it is a standby"),
            expected == NotServing,
            "{refusal}"
        );
    }
}

#[test]
fn a_coordinator_that_was_paused_neither_writes_nor_commands_an_agent() {
    let (mut site, database) = site(SPEC);
    let [(first, first_address), (second, second_address)] = pair(&mut site);
    let _agent = site.agent("n1", "nodes", 1);
    site.wait();
    first.signal("STOP");
    let stale = [
        "--coordinator",
        &first_address,
        "apply",
        "--set",
        "pools.nodes.host.files./stale.content=x",
    ];
    let stale = site.follow("stale", &stale);
    // It dials both before the takeover, and would give up before the paused one's handshake does.
    site.muster(&["apply", "--timeout", "25s"]).ok();
    second.says(ACTIVE);
    site.muster(&[
        "apply",
        "--set",
        "pools.nodes.host.files./note.content=second-words",
    ])
    .ok();
    first.signal("CONT");
    first.says("no longer active");
    stale.says("it is a standby");
    site.holds("n1/note", "second-words");
    assert!(!site.path("n1/stale").exists());
    assert_eq!(site.status()["cluster"]["generation"], 2);
    assert!(
        database
            .sql("SELECT holder FROM muster_lease")
            .ends_with(second_address.rsplit(':').next().unwrap())
    );
}

/// As after a pause that its own clock has not seen: it believes in its lease, and only the database knows better.
#[test]
fn the_database_refuses_a_commit_of_an_old_term_and_no_agent_hears_of_it() {
    let (mut site, database) = site(SPEC);
    site.serve(&[]);
    site.muster(&["apply"]).ok();
    let _agent = site.agent("n1", "nodes", 1);
    site.wait();
    let records = || database.sql("SELECT * FROM muster_records ORDER BY kind, key");
    let before = records();
    // The commit is sent while a takeover holds the lease's row, and is judged once that is through.
    let applying = std::thread::scope(|scope| {
        scope.spawn(|| {
            database
                .sql("UPDATE muster_lease SET ticket = 1, holder = 'another'; SELECT pg_sleep(3)")
        });
        until(LIMIT, || {
            database
                .sql("SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
                .parse::<u32>()
                .map_err(|_| "it has not begun".into())
        });
        site.follow(
            "applying",
            &[
                "apply",
                "--set",
                "pools.nodes.host.files./note.content=stale",
            ],
        )
    });
    site.coordinator().says("no longer active");
    applying.says("a standby for the one on another");
    assert_eq!(
        (records(), site.read("n1/note")),
        (before, "first-words".to_owned())
    );
}

#[test]
fn an_apply_that_lands_after_its_term_has_ended_is_in_the_events() {
    let (mut site, database) = site(SPEC);
    site.serve(&[]);
    site.muster(&["apply"]).ok();
    // The next spec's commit takes longer than the lease lasts.
    database.sql(
        "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM pg_sleep(7); RETURN NULL; END $$;
        CREATE TRIGGER stall AFTER UPDATE ON muster_records FOR EACH ROW
            WHEN (NEW.kind = 'applied') EXECUTE FUNCTION stall()",
    );
    let change = [
        "apply",
        "--set",
        "pools.nodes.host.files./note.content=late",
    ];
    assert!(
        site.muster(&change)
            .ok()
            .contains("Spec 2 of test was applied already")
    );
    let events = site.muster(&["events"]).ok();
    let late = events
        .lines()
        .find(|line| line.contains("applied spec 2, changing pools.nodes"));
    assert!(
        late.is_some_and(|line| line.contains("owner") && line.contains("did not confirm")),
        "{events}"
    );
}

#[test]
fn while_the_database_is_away_nothing_is_decided_and_afterwards_all_goes_on() {
    let (mut site, database) = site(SPEC);
    let [(first, _), _second] = pair(&mut site);
    let _agent = site.agent("n1", "nodes", 1);
    site.wait();
    database.stop();
    first.says("its database is away");
    site.muster(&["status"]).fails(1, "its database is away, and it decides nothing until that is back: the store in PostgreSQL at 127.");
    assert!(get(&site, &first, "/health").ends_with("503"));
    let late = site.agent("n2", "nodes", 2);
    assert!(
        !late.says("its database is away").contains("PostgreSQL"),
        "a stranger is told no more"
    );
    database.start();
    change_the_note(&site, "second-words");
    site.node("n2", "configured", "");
}

#[test]
fn a_coordinator_whose_commits_fail_says_why_and_emptied_tables_are_a_new_store() {
    let (mut site, database) = site(SPEC);
    site.serve(&[]);
    database.sql("ALTER TABLE muster_records ADD CONSTRAINT no_room CHECK (false)");
    let applying = site.follow("applying", &["apply"]);
    applying.says("no_room");
    database.sql("ALTER TABLE muster_records DROP CONSTRAINT no_room");
    site.holds("applying", "is applied");
    database.sql("TRUNCATE muster_lease, muster_records");
    site.shows(&["status"], &["no spec yet"]);
}

#[test]
fn the_database_holds_nothing_readable_and_a_changed_or_newer_store_is_refused_untouched() {
    let (mut site, database) = site(&format!("{SPEC}secrets: {{word: {{file: word}}}}\n"));
    site.write("word", "open-sesame");
    site.serve(&[]);
    site.muster(&["apply"]).ok();
    site.coordinator().signal("TERM");
    until(LIMIT, || {
        Some(database.sql("SELECT holder FROM muster_lease"))
            .filter(|holder| !holder.is_empty())
            .map_or(Ok(()), Err)
    });
    site.stop();
    let dump = database.dump();
    assert!(dump.contains("'secrets'") && dump.contains("'applied'"));
    for plain in ["open-sesame", "PRIVATE KEY", "first-words", "token-key"] {
        assert!(
            !dump.contains(plain) && !dump.contains(&hex::encode(plain)),
            "{plain}"
        );
    }
    for (change, complaint) in [
        (
            "UPDATE muster_records SET key = 'other' WHERE kind = 'applied'",
            "the applied other record is damaged",
        ),
        ("UPDATE muster_lease SET version = 3", "version 3 is newer"),
    ] {
        database.sql(change);
        let before = database.sql("SELECT * FROM muster_records ORDER BY kind");
        site.muster(&["serve", "--state", "state", "--listen", "127.0.0.1:0"])
            .fails(1, complaint);
        assert_eq!(
            database.sql("SELECT * FROM muster_records ORDER BY kind"),
            before
        );
    }
}

#[test]
fn the_connection_is_verified_and_no_password_is_shown_or_taken_from_a_command_line() {
    let ((site, database), other) = (site(SPEC), Postgres::on_loopback());
    let serve = |url: &str, more: &[&str]| {
        site.start_coordinator(
            "state",
            "127.0.0.1:0",
            &[&["--database", url], more].concat(),
        )
        .0
    };
    let foreign_ca = format!("sslrootcert={}", other.file("ca.pem").display());
    serve(&database.url_with(&foreign_ca), &[]).says("invalid peer certificate");
    serve(
        &database.url_with(&format!("sslmode=verify-ca&{foreign_ca}")),
        &[],
    )
    .says("invalid peer certificate");
    serve(&database.url_with("sslmode=disable"), &[]).says("no encryption");
    let misnamed =
        database.url().replace(&database.address, "db.invalid") + "&hostaddr=" + &database.address;
    serve(&misnamed, &[]).says("not valid for name");

    site.write("password", "wrong-words");
    let coordinator = serve(
        &(misnamed + "&sslmode=verify-ca"),
        &["--database-password-file", "password"],
    );
    coordinator.says("password authentication failed");
    site.write("password", &format!("\u{feff}{PASSWORD}\r\n"));
    coordinator.says(ACTIVE);
    assert!(!coordinator.log().contains("wrong-words") && !coordinator.log().contains(PASSWORD));

    let refused = site.muster(&[
        "serve",
        "--state",
        "other",
        "--database",
        &database.url().replace("muster@", "muster:hunter2@"),
    ]);
    refused.fails(2, "password on a command line");
    assert!(!refused.stderr.contains("hunter2"));
}

#[test]
fn a_standby_copies_the_release_files_and_large_sources_and_serves_them_after_a_takeover() {
    let (mut site, _database) = site(
        "version: 1\nname: test\nkubernetes: {distro: k3s, version: v1.35.7+k3s1, start: false}\n\
         artifacts: {folder: release, images: []}\npools: {all: {roles: [control-plane, etcd]}}\n\
         host: {files: {/large: {source: large}}}\n",
    );
    let large = "a large source".repeat(200_000);
    site.write("large", &large);
    let (name, program) = (
        if cfg!(target_arch = "aarch64") {
            "k3s-arm64"
        } else {
            "k3s"
        },
        "program".repeat(200_000),
    );
    site.write(&format!("release/{name}"), &program);
    site.write(
        "release/sha256sum-amd64.txt",
        &format!("{}  {name}\n", Digest::of(&program)),
    );
    let [first, (second, _)] = pair(&mut site);
    second.says("list the addresses under `coordinators`");
    site.muster(&[
        "apply",
        "--set",
        &format!("coordinators=[{}]", site.address),
    ])
    .ok();
    second.says(&format!("copied {name}"));
    second.says("copied a pack");
    let agent = muster_tests::programs::path("muster-agent");
    muster_tests::release::agent_folder(&site.path("dist"), &agent);
    site.muster(&["agent", "upgrade", "dist", "--no-wait"]).ok();
    second.says("copied muster-agent for");
    drop(first);
    let _agent = site.agent("n1", "all", 1);
    site.wait();
    assert!(site.read("n1/usr/local/bin/k3s") == program);
    assert!(site.read("n1/large") == large);
}

#[test]
fn a_backup_moves_a_cluster_to_postgresql_and_back() {
    let mut site = Site::serving(SPEC);
    let _agent = site.agent("n1", "nodes", 1);
    site.muster(&["operator", "add", "ada", "--role", "viewer"])
        .ok();
    site.wait();
    for (on_postgres, file) in [(true, "there"), (false, "back")] {
        site.muster(&["backup", file]).ok();
        site.delete_store();
        (site.on_postgres, site.database) = (on_postgres, None);
        site.serve(&[]);
        site.muster(&["restore", file, "--apply", "--operators"])
            .ok();
        site.muster(&["--secrets", "ada.operator", "wait", "--timeout", "60s"])
            .ok();
        assert!(site.muster(&["apply"]).ok().contains("was applied already"));
        assert_eq!(site.path("state/muster.db").exists(), !on_postgres);
    }
}

#[test]
fn the_first_releases_tables_open_whole() {
    let ((mut site, database), fixtures) = (site(""), repository().join("tests/fixtures/1"));
    let fixture = |name| std::fs::read_to_string(fixtures.join(name)).unwrap();
    ["muster.secrets", "cluster.yaml", "word", "ada.operator"]
        .into_iter()
        .for_each(|name| site.write(name, &fixture(name)));
    database.sql(&fixture("postgres.sql"));
    site.serve(&[]);
    site.node("n1", "waiting", "not connected");
    assert!(
        site.muster(&["apply"])
            .ok()
            .contains("Spec 1 of kept was applied already")
    );
    site.muster(&["--secrets", "ada.operator", "status"]).ok();
}

#[test]
fn standbys_follow_a_rotation_and_the_old_identity_then_opens_nothing() {
    for subject in ["ca", "coordinator"] {
        let (mut site, database) = site(SPEC);
        site.write("old.pem", &site.muster(&["identity"]).ok());
        let start = |site: &Site, state: &str, address: &str, identity: &str| {
            site.start_coordinator(state, address, &["--identity", identity])
        };
        let (first, first_address) = start(&site, "a", "127.0.0.1:0", "old.pem");
        first.says(ACTIVE);
        let (second, second_address) = start(&site, "b", "127.0.0.1:0", "old.pem");
        second.says("it is a standby for");
        site.address = format!("{first_address},{second_address}");
        site.muster(&["apply"]).ok();
        let _agent = site.agent("n1", "nodes", 1);
        site.wait();
        let sealed_spec =
            || database.sql("SELECT md5(body) FROM muster_records WHERE kind = 'applied'");
        let before = sealed_spec();

        site.muster(&["rotate", subject]).ok();
        assert_ne!(sealed_spec(), before);
        second.says("following a rotation");
        site.write("new.pem", &site.muster(&["identity"]).ok());
        for (state, identity) in [("late-old", "old.pem"), ("late-new", "new.pem")] {
            let (late, _) = start(&site, state, "127.0.0.1:0", identity);
            late.says("it is a standby for");
        }

        // The standby is away for the last stage, and its startup script has the old identity.
        drop(second);
        site.muster(&["rotate", "finish", "--yes"]).ok();
        let (second, _) = start(&site, "b", &second_address, "old.pem");
        second.says("it is a standby for");
        first.signal("TERM");
        second.says(ACTIVE);
        change_the_note(&site, "second-words");

        let secrets = database.sql("SELECT count(*) FROM muster_records WHERE kind = 'secrets'");
        assert_eq!(secrets, "1");
        let thief = ["serve", "--listen", "127.0.0.1:0", "--state", "thief"];
        site.muster(&[&thief[..], &["--identity", "old.pem"]].concat())
            .fails(1, "a rotation has dropped this coordinator's identity");
    }
}

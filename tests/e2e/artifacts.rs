//! Release files on their way to a node: from a mirror, and by way of the coordinator.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use muster::client::Client;
use muster_proto::Digest;
use muster_proto::v1::agent_client::AgentClient;
use muster_proto::v1::{FetchRequest, PushRequest};
use muster_tests::loopback::Site;
use muster_tests::programs::Background;
use tokio_stream::StreamExt;

use crate::trust::{channel, secrets, stolen_from_n1};

const INSTALLED: &str = "n1/usr/local/bin/k3s";
const SIZE: u64 = 24 << 20;
const CUT_AFTER: u64 = 9 << 20;

fn spec(artifacts: &str) -> String {
    format!(
        "version: 1\nname: test\nkubernetes: {{distro: k3s, version: v1.35.7+k3s1, start: false}}\n\
         artifacts: {artifacts}\npools: {{all: {{roles: [control-plane, etcd]}}, other: {{count: 0}}}}\n"
    )
}

fn program_name() -> &'static str {
    if cfg!(target_arch = "aarch64") {
        "k3s-arm64"
    } else {
        "k3s"
    }
}

/// No stretch of it is like another, so a wrong offset shows.
fn program() -> Vec<u8> {
    (0..SIZE / 8).flat_map(u64::to_le_bytes).collect()
}

/// A name that begins with the program's comes first, and the file went through Windows.
fn checksums(digest: Digest) -> String {
    format!(
        "\u{feff}{}  {1}-airgap\r\n{digest} *dist/{1}\r\n",
        Digest::of("other"),
        program_name()
    )
}

fn release(site: &Site, content: &[u8], listed: Digest) {
    site.write("release/sha256sum-amd64.txt", &checksums(listed));
    std::fs::write(site.path("release").join(program_name()), content).unwrap();
}

/// Serves each connection on a thread, and returns the address and the count of bytes that `serve` keeps.
fn listen(
    serve: impl Fn(TcpStream, &AtomicU64) + Send + Sync + 'static,
) -> (String, Arc<AtomicU64>) {
    let (listener, count, serve) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        Arc::<AtomicU64>::default(),
        Arc::new(serve),
    );
    let made = (listener.local_addr().unwrap().to_string(), count.clone());
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let (serve, count) = (serve.clone(), count.clone());
            std::thread::spawn(move || serve(client, &count));
        }
    });
    made
}

/// Passes connections on, and cuts each once it has carried `CUT_AFTER` bytes either way.
fn cutting_relay(to: String) -> (String, Arc<AtomicU64>) {
    listen(move |client, count| {
        let server = TcpStream::connect(&to).unwrap();
        let carry = |from: &TcpStream, mut to: &TcpStream| {
            let carried = std::io::copy(&mut from.take(CUT_AFTER), &mut to).unwrap_or(0);
            count.fetch_add(carried, Ordering::Relaxed);
            drop((to.shutdown(Shutdown::Both), from.shutdown(Shutdown::Both)));
        };
        std::thread::scope(|scope| {
            scope.spawn(|| carry(&client, &server));
            carry(&server, &client);
        });
    })
}

/// Redirects as GitHub does, knows ranges, and cuts each answer after `CUT_AFTER` bytes.
fn cutting_mirror(content: Vec<u8>, listed: Digest) -> (String, Arc<AtomicU64>) {
    listen(move |mut client, count| {
        let request: Vec<_> = BufReader::new(&client)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let offset = request.iter().find_map(|line| {
            line.strip_prefix("range: bytes=")?
                .trim_end_matches('-')
                .parse()
                .ok()
        });
        let list = checksums(listed);
        let (status, body) = match request[0]
            .split(' ')
            .nth(1)
            .unwrap()
            .strip_prefix("/v1.35.7%2Bk3s1/")
        {
            Some(name) if name == program_name() => {
                ("302 Found\r\nLocation: /v1.35.7%2Bk3s1/storage", &[][..])
            }
            Some("storage") => (
                if offset.is_some() {
                    "206 Partial Content"
                } else {
                    "200 OK"
                },
                &content[offset.unwrap_or(0)..],
            ),
            Some(name) if name.starts_with("sha256sum-") => ("200 OK", list.as_bytes()),
            _ => ("404 Not Found", &[][..]),
        };
        let _ = write!(
            client,
            "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
            body.len()
        );
        count.fetch_add(
            std::io::copy(&mut body.take(CUT_AFTER), &mut client).unwrap_or(0),
            Ordering::Relaxed,
        );
    })
}

#[test]
fn a_download_goes_on_where_it_was_cut_and_a_wrong_one_replaces_nothing() {
    let listed = Digest::of(program());
    let (corrupt, _) = cutting_mirror(b"corrupt".to_vec(), listed);
    let site = Site::serving(&spec(&format!("{{mirror: 'http://{corrupt}/nowhere'}}")));
    site.write(INSTALLED, "installed");
    let _agent = site.agent("n1", "all", 1);
    site.node("n1", "applying", "404 Not Found");
    site.muster(&[
        "apply",
        "--set",
        &format!("artifacts.mirror=http://{corrupt}"),
    ])
    .ok();
    site.node("n1", "applying", &format!("should be {listed}"));
    assert_eq!(site.read(INSTALLED), "installed");

    let (mirror, sent) = cutting_mirror(program(), listed);
    site.muster(&[
        "apply",
        "--set",
        &format!("artifacts.mirror=http://{mirror}"),
    ])
    .ok();
    site.wait();
    assert!(std::fs::read(site.path(INSTALLED)).unwrap() == program());
    assert_eq!(
        (
            crate::mode(&site.path(INSTALLED)),
            site.path("n1/usr/local/bin").read_dir().unwrap().count()
        ),
        (0o755, 1)
    );
    assert!(sent.load(Ordering::Relaxed) < SIZE + 1000);
}

#[test]
fn a_machine_without_cas_downloads_over_http_and_says_what_https_needs() {
    let (mirror, _) = cutting_mirror(b"program".to_vec(), Digest::of("program"));
    let site = Site::serving(&spec(&format!("{{mirror: 'https://{mirror}'}}")));
    site.write("no-cas/bundle.pem", "");
    let mut command = site.agent_command("n1", "n1", &site.token("all"), 1);
    command.env("SSL_CERT_FILE", site.path("no-cas/bundle.pem"));
    command.env("SSL_CERT_DIR", site.path("no-cas"));
    let _agent = Background::start(&mut command, site.path("n1.log"));
    site.node("n1", "applying", "install the package ca-certificates");

    site.muster(&[
        "apply",
        "--set",
        &format!("artifacts.mirror=http://{mirror}"),
    ])
    .ok();
    site.wait();
    assert_eq!(site.read(INSTALLED), "program");
}

#[test]
fn a_push_and_a_fetch_go_on_where_they_were_cut_and_a_file_is_pushed_once() {
    let mut site = Site::offline(&spec("{folder: release, images: []}"));
    site.serve(&[]);
    let (relay, carried) = cutting_relay(site.address.clone());
    site.address = relay;
    site.muster(&["check"]).ok();
    site.muster(&["apply"]).fails(2, "cannot take release");
    release(&site, b"corrupt", Digest::of(program()));
    site.muster(&["apply", "--set", "artifacts.images=null"])
        .fails(2, "no list of checksums there has k3s-airgap-images-");
    site.muster(&["apply"])
        .fails(1, "so it was thrown away; download it again");
    let _agent = site.agent("n1", "all", 1);
    site.node("n1", "waiting", "the coordinator does not have k3s");

    release(&site, &program(), Digest::of(program()));
    site.muster(&["apply"]).ok();
    site.wait();
    assert!(std::fs::read(site.path(INSTALLED)).unwrap() == program());
    // Starting over would never end. What was in flight at each cut is sent again.
    assert!(carried.load(Ordering::Relaxed) < 4 * SIZE);

    std::fs::remove_file(site.path("release").join(program_name())).unwrap();
    site.muster(&["apply"]).ok();
    site.muster(&["apply", "--set", "artifacts=null"]).ok();
    assert_eq!(site.path("state/artifacts").read_dir().unwrap().count(), 0);
}

/// Passes connections on, and holds each that has brought `CUT_AFTER` bytes for as long as the gate is locked.
fn holding_relay(to: String, gate: Arc<Mutex<()>>) -> String {
    let relay = move |mut client: TcpStream, _: &AtomicU64| {
        let mut server = TcpStream::connect(&to).unwrap();
        let (mut asking, mut asked) = (client.try_clone().unwrap(), server.try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut asking, &mut asked));
        let _ = std::io::copy(&mut (&server).take(CUT_AFTER), &mut client);
        drop(gate.lock());
        let _ = std::io::copy(&mut server, &mut client);
    };
    listen(relay).0
}

/// `MUSTER_ARTIFACT_MB=3000` makes this the measurement in the docs.
#[test]
fn a_file_larger_than_the_memory_allowed_for_it_arrives_while_other_nodes_get_their_plans() {
    const ALLOWED_KIB: u64 = 64 << 10;
    let size = std::env::var("MUSTER_ARTIFACT_MB").map_or(150, |text| text.parse::<u64>().unwrap())
        * 1_000_000;
    let (mut site, gate) = (Site::serving(&spec("{}")), Arc::<Mutex<()>>::default());
    let (closed, direct) = (gate.lock(), site.address.clone());
    site.address = holding_relay(direct.clone(), gate.clone());
    let agent = site.agent("n1", "all", 1);
    site.address = direct;
    let _other = site.agent("n2", "other", 2);
    site.wait();
    let peaks = || {
        [
            agent.peak_memory_kib(),
            site.coordinator().peak_memory_kib(),
        ]
    };
    let before = peaks();

    let mut hasher = muster_proto::digest::Hasher::default();
    (0..size / 1_000_000).for_each(|_| hasher.update(&[0; 1_000_000]));
    release(&site, b"", hasher.finish());
    std::fs::File::create(site.path("release").join(program_name()))
        .unwrap()
        .set_len(size)
        .unwrap();
    site.write("cluster.yaml", &spec("{folder: release, images: []}"));
    site.muster(&["apply"]).ok();
    site.node("n1", "applying", "fetch:k3s");
    site.muster(&[
        "apply",
        "--set",
        "pools.other.host.files./note.content=hello",
    ])
    .ok();
    muster_tests::until(muster_tests::loopback::LIMIT, || {
        std::fs::read(site.path("n2/note")).map_err(|error| error.to_string())
    });
    assert!(!site.path(INSTALLED).exists());
    drop(closed);
    site.muster(&["wait", "--timeout", "10m"]).ok();

    assert_eq!(site.path(INSTALLED).metadata().unwrap().len(), size);
    let added = [peaks()[0] - before[0], peaks()[1] - before[1]];
    println!(
        "{size} bytes added {} KiB to the agent and {} KiB to the coordinator",
        added[0], added[1]
    );
    assert!(added.iter().all(|added| *added < ALLOWED_KIB));
}

#[test]
fn a_file_that_was_damaged_on_the_coordinator_is_pushed_again() {
    let mut site = Site::offline(&spec("{folder: release, images: []}"));
    let digest = Digest::of("program");
    release(&site, b"program", digest);
    site.serve(&[]);
    site.muster(&["apply"]).ok();
    let stored = format!("state/artifacts/{digest}");
    site.write(&stored, "pr0gram");
    site.muster(&["apply"]).ok();
    assert_eq!(site.read(&stored), "program");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_opens_transfers_and_reads_none_keeps_no_other_node_waiting() {
    let mut site = Site::offline(&spec("{folder: release, images: []}"));
    let digest = Digest::of(program());
    release(&site, &program(), digest);
    site.serve(&[]);
    site.muster(&["apply"]).ok();
    let _greedy = site.agent("n1", "other", 1);
    site.node("n1", "configured", "");

    let request = FetchRequest {
        sha256: digest.to_string(),
        offset: 0,
        more_sha256: Vec::new(),
    };
    let mut unread = Vec::new();
    for _ in 0..40 {
        let mut client = AgentClient::new(channel(&site, Some(stolen_from_n1(&site))).await);
        match client.fetch(request.clone()).await {
            Ok(transfer) => unread.push((client, transfer)),
            Err(refusal) => assert_eq!(refusal.code(), tonic::Code::ResourceExhausted),
        }
    }
    assert_eq!(unread.len(), 4);
    let _other = site.agent("n2", "all", 2);
    site.node("n2", "configured", "");

    drop(unread);
    let mut client = AgentClient::new(channel(&site, Some(stolen_from_n1(&site))).await);
    let retrying = async {
        while client.fetch(request.clone()).await.is_err() {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(muster_tests::loopback::LIMIT, retrying)
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_apply_behind_a_stalled_push_says_so_and_keeps_its_timeout() {
    let site = Site::serving(&spec("{}"));
    let client = Client::new(vec![site.address.parse().unwrap()], &secrets(&site)).unwrap();
    let mut coordinator = client.connect().await.unwrap();
    let digest = Digest::of("program");
    let first = PushRequest {
        sha256: digest.to_string(),
        offset: 0,
        size: 7,
        data: "pro".into(),
    };
    let stalled = tokio_stream::once(first).chain(tokio_stream::pending());
    tokio::spawn(async move { coordinator.push(stalled).await });
    muster_tests::until(muster_tests::loopback::LIMIT, || {
        let partial = site.path(format!("state/artifacts/{digest}.partial"));
        partial.metadata().map_err(|error| error.to_string())
    });

    let applied = site.muster(&["apply", "--timeout", "3s"]);
    applied.fails(
        1,
        "waiting: the coordinator is checking its release files, or taking another",
    );
    applied.fails(1, "the spec is applied, but");
}

#[test]
fn a_rollback_is_refused_until_it_has_the_release_files_that_were_deleted_since() {
    let mut site = Site::offline(&spec("{folder: release, images: []}"));
    site.serve(&[]);
    for content in ["old program", "new program"] {
        release(&site, content.as_bytes(), Digest::of(content));
        site.muster(&["apply"]).ok();
    }
    site.muster(&["spec", "rollback", "1"])
        .fails(2, "name a folder that has them with --release-files");
    assert_eq!(site.status()["cluster"]["generation"], 2);

    site.write(&format!("old/{}", program_name()), "old program");
    site.muster(&["spec", "rollback", "1", "--release-files", "old"])
        .ok();
    let stored = format!("state/artifacts/{}", Digest::of("old program"));
    assert_eq!(site.read(&stored), "old program");
}

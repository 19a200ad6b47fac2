//! One large file to four agents, against nginx and curl over TLS. Both write into memory, and check
//! the SHA-256 of what arrives as it arrives.

use std::io::Write;
use std::process::Stdio;
use std::time::Instant;

use muster_proto::Digest;
use muster_proto::digest::Hasher;
use muster_tests::loopback::Site;
use muster_tests::programs::{Background, Ran};

use crate::figures::{Samples, Target, beside};
use crate::{contained, interleave, time_until, tool};

const MEGABYTES: usize = 1000;
const CLIENTS: usize = 4;
const PROGRAM: &str = if cfg!(target_arch = "aarch64") {
    "k3s-arm64"
} else {
    "k3s"
};
const SPEC: &str = "version: 1\nname: transfer\nkubernetes: {distro: k3s, version: v1.35.7+k3s1, start: false}\n\
                    endpoint: {internal: api.invalid}\nartifacts: {folder: release, images: []}\n\
                    pools: {all: {roles: [control-plane, etcd], max: 1000}}\n";
const NGINX: &str = "daemon off; user root; worker_processes auto; pid nginx.pid; events {}
    http { access_log off; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
        server { listen 127.0.0.1:8443 ssl; ssl_protocols TLSv1.3; ssl_certificate nginx.pem; ssl_certificate_key nginx.key; root release; } }";

/// OpenSSL uses the processor's SHA instructions, as the agent does and `sha256sum` may not.
const FETCH: &str =
    r#"curl -fsS --noproxy '*' --cacert nginx.pem "$0" | tee "$1" | openssl dgst -sha256 -r"#;

/// Returns the file's digest.
fn write_release(site: &Site) -> Digest {
    site.write(&format!("release/{PROGRAM}"), "");
    let mut file = std::fs::File::create(site.path("release").join(PROGRAM)).unwrap();
    let (mut hasher, mut megabyte) = (Hasher::default(), vec![0; 1_000_000]);
    for _ in 0..MEGABYTES {
        fastrand::fill(&mut megabyte);
        hasher.update(&megabyte);
        file.write_all(&megabyte).unwrap();
    }
    file.sync_all().unwrap();
    let digest = hasher.finish();
    site.write(
        "release/sha256sum-amd64.txt",
        &format!("{digest}  {PROGRAM}\n"),
    );
    digest
}

fn nginx(site: &Site) -> Background {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    site.write(
        "nginx.pem",
        &rcgen::CertificateParams::new(["127.0.0.1".to_owned()])
            .unwrap()
            .self_signed(&key)
            .unwrap()
            .pem(),
    );
    site.write("nginx.key", &key.serialize_pem());
    site.write("nginx.conf", NGINX);
    let mut command = contained(site, tool("debian/usr/sbin/nginx"));
    let server = Background::start(
        command
            .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
            .arg(site.path("")),
        site.path("nginx.log"),
    );
    time_until(Instant::now(), || {
        std::net::TcpStream::connect("127.0.0.1:8443").is_ok()
    });
    server
}

pub fn measure() {
    let mut site = Site::offline(SPEC);
    let digest = write_release(&site).to_string();
    site.serve(&[]);
    site.muster(&["apply"]).ok();
    let (_nginx, token, [own, baseline]) = (
        nginx(&site),
        site.token("all"),
        std::array::from_fn(|_| Samples::default()),
    );
    let rate = |seconds| (CLIENTS * MEGABYTES) as f64 / seconds;
    let folders =
        || std::array::from_fn::<_, CLIENTS, _>(|_| tempfile::tempdir_in("/dev/shm").unwrap());
    let mut host = 0;
    let mut agents = || {
        let (roots, started) = (folders(), Instant::now());
        let _agents = roots.each_ref().map(|root| {
            host += 1;
            site.agent_in(
                root.path().join("root").to_str().unwrap(),
                &format!("n{host}"),
                &token,
                host,
            )
        });
        rate(time_until(started, || {
            roots
                .iter()
                .all(|root| root.path().join("root/usr/local/bin/k3s").exists())
        }))
    };
    let curls = || {
        let (folders, started) = (folders(), Instant::now());
        let url = format!("https://127.0.0.1:8443/{PROGRAM}");
        let running = folders.each_ref().map(|folder| {
            let mut fetch = site.command_at("sh");
            fetch
                .args(["-c", FETCH, &url])
                .arg(folder.path().join("file"));
            fetch.stdout(Stdio::piped()).spawn().unwrap()
        });
        for fetch in running {
            let found = Ran::from(fetch.wait_with_output().unwrap()).ok();
            assert!(found.starts_with(&digest), "{found}");
        }
        rate(started.elapsed().as_secs_f64())
    };
    // Not counted: a virtual machine is slow to use memory for the first time.
    curls();
    interleave([&mut || own.add(agents()), &mut || baseline.add(curls())]);
    beside(
        "A 1 GB file to four agents, against nginx and curl",
        " MB/s",
        &own,
        &baseline,
        Target::AtLeast(0.9),
    );
}

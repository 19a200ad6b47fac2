//! A SeaweedFS of one test's own on loopback: a real S3 server, which checks every signature.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::loopback::{LIMIT, Site};
use crate::programs::{Background, Ran};
use crate::until;

pub const BUCKET: &str = "snapshots";
pub const ACCESS_KEY: &str = "AKIDOFTHETESTS";
pub const SECRET_KEY: &str = "the/secret+key0of0the0tests";
const PARTS: [&str; 4] = ["s3", "master", "volume", "filer"];

pub struct S3 {
    server: Option<Background>,
    dir: tempfile::TempDir,
    /// S3's port for HTTP. Each part has two ports from here on, and the one for HTTPS follows.
    first_port: u16,
}

/// SeaweedFS cannot be told to choose its ports. These are below those that the kernel hands out.
fn free_ports(count: u16) -> u16 {
    loop {
        let first = 20_000 + 10 * fastrand::u16(..1000);
        if (first..first + count).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok()) {
            return first;
        }
    }
}

impl S3 {
    /// With an empty bucket.
    pub fn on_loopback() -> Self {
        let mut s3 = Self {
            server: None,
            dir: tempfile::tempdir().unwrap(),
            first_port: free_ports(9),
        };
        let identities = json!({"identities": [{
            "name": "muster",
            "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
            "actions": ["Admin", "Read", "Write", "List"],
        }]});
        std::fs::write(s3.dir.path().join("s3.json"), identities.to_string()).unwrap();
        s3.make_certificates();
        s3.launch();
        until(LIMIT, || s3.curl("", &["-X", "PUT"]));
        s3
    }

    fn make_certificates(&self) {
        let new_key = || rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let ca_key = new_key();
        let mut ca = rcgen::CertificateParams::default();
        ca.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        ca.distinguished_name
            .push(rcgen::DnType::CommonName, "the bucket's CA");
        let key = new_key();
        let own = rcgen::CertificateParams::new(["127.0.0.1".to_owned()])
            .unwrap()
            .signed_by(&key, &rcgen::Issuer::from_params(&ca, &ca_key))
            .unwrap();
        for (name, content) in [
            ("ca.pem", ca.self_signed(&ca_key).unwrap().pem()),
            ("server.pem", own.pem()),
            ("server.key", key.serialize_pem()),
        ] {
            std::fs::write(self.dir.path().join(name), content).unwrap();
        }
    }

    fn grpc_ports(&self) -> impl Iterator<Item = (&'static str, u16)> {
        PARTS.into_iter().zip((self.first_port + 1..).step_by(2))
    }

    fn launch(&mut self) {
        let mut weed = Command::new("weed");
        weed.current_dir(self.dir.path()).args([
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.peers=none",
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=100",
            "-volume.minFreeSpace=0",
            "-filer.localSocket=filer.sock",
            "-s3",
            "-s3.config=s3.json",
            "-s3.localSocket=s3.sock",
            "-s3.port.iceberg=0",
            "-s3.cert.file=server.pem",
            "-s3.key.file=server.key",
        ]);
        weed.arg(format!("-s3.port.https={}", self.first_port + 8));
        for (part, port) in self.grpc_ports() {
            weed.arg(format!("-{part}.port={}", port - 1));
            weed.arg(format!("-{part}.port.grpc={port}"));
        }
        self.server = Some(Background::start(&mut weed, self.dir.path().join("log")));
    }

    /// With `kill -9`.
    pub fn stop(&mut self) {
        self.server = None;
        // It has no setting for where these go.
        for (part, port) in self.grpc_ports() {
            let _ = std::fs::remove_file(format!("/tmp/seaweedfs-{part}-grpc-{port}.sock"));
        }
    }

    pub fn start(&mut self) {
        self.launch();
        until(LIMIT, || self.curl("", &[]));
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.first_port)
    }

    pub fn https_url(&self) -> String {
        format!("https://127.0.0.1:{}", self.first_port + 8)
    }

    pub fn ca_file(&self) -> PathBuf {
        self.dir.path().join("ca.pem")
    }

    /// The lines of a spec that keep this many snapshots here. [`write_keys`] writes their secrets.
    pub fn spec_lines(&self, keep: u32) -> String {
        format!(
            "secrets: {{s3-id: {{file: s3-id}}, s3-key: {{file: s3-key}}}}\n\
             snapshots: {{keep: {keep}, s3: {{url: '{}', bucket: {BUCKET}, access-key: s3-id, secret-key: s3-key}}}}\n",
            self.url()
        )
    }

    /// A request by another client than muster's.
    fn curl(&self, key: &str, args: &[&str]) -> Result<String, String> {
        let mut curl = Command::new("curl");
        curl.args([
            "-sS",
            "--fail-with-body",
            "--noproxy",
            "*",
            "--max-time",
            "30",
        ])
        .args(["--aws-sigv4", "aws:amz:us-east-1:s3"])
        .args(["--user", &format!("{ACCESS_KEY}:{SECRET_KEY}")])
        .args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
        .args(args)
        .arg(format!("{}/{BUCKET}{key}", self.url()));
        Ran::of(&mut curl).result()
    }

    /// Of all objects, sorted.
    pub fn keys(&self) -> Vec<String> {
        let listing = self.curl("", &[]).unwrap();
        let keys = listing.split("<Key>").skip(1);
        let mut keys = Vec::from_iter(keys.map(|rest| rest.split_once('<').unwrap().0.to_owned()));
        keys.sort();
        keys
    }

    pub fn get(&self, key: &str) -> Vec<u8> {
        let file = self.dir.path().join("object");
        self.curl(&format!("/{key}"), &["--output", file.to_str().unwrap()])
            .unwrap();
        std::fs::read(file).unwrap()
    }

    pub fn put(&self, key: &str, content: &[u8]) {
        let file = self.dir.path().join("object");
        std::fs::write(&file, content).unwrap();
        self.curl(
            &format!("/{key}"),
            &["--upload-file", file.to_str().unwrap()],
        )
        .unwrap();
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        self.stop();
    }
}

pub fn write_keys(site: &Site) {
    site.write("s3-id", ACCESS_KEY);
    site.write("s3-key", SECRET_KEY);
}

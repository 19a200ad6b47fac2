//! Thousands of simulated kubeadm workers, in a process of their own on the lab's network.
//!
//! Each has a key and a TLS connection, and speaks the real protocol. It takes every command for a
//! success, throws away the files that it receives, and joins by making a Ready Node through the
//! real API server.

mod api;
mod machine;
mod worker;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use muster_tests::lab::Lab;
use muster_tests::programs::Ran;

pub const ROLE: &str = "--simulated-workers";
/// The workers' addresses. The operator's machine has them all.
pub const RANGE: &str = "10.79.0.0/16";
/// Where `kubectl proxy` must serve the API, on the operator's loopback.
pub const PROXY_PORT: u16 = 8001;
/// The workers call from this many addresses, as a fleet has many.
const SOURCES: usize = 40;
const KUBELET_PORT: u16 = 10250;
const LIMIT: Duration = Duration::from_secs(600);

/// What all workers have done so far.
#[derive(Default)]
struct Totals {
    joined: AtomicUsize,
    /// A worker counts once for each `apply` whose plan it has finished.
    applied: AtomicUsize,
    /// The size of the coordinator's messages, without TLS and HTTP/2.
    received_bytes: AtomicU64,
}

/// The handle on that process, which ends when this is dropped.
pub struct Workers {
    process: Child,
    answers: BufReader<ChildStdout>,
    size: usize,
}

impl Workers {
    /// They do not call the coordinator before [`Self::join`].
    pub fn new(lab: &Lab, size: usize) -> Self {
        let script = format!(
            "ip route add local {RANGE} dev lo && for n in $(seq 0 {SOURCES}); do ip address add 127.1.$n.1/32 dev lo; done"
        );
        Ran::of(lab.operator("sh".as_ref()).args(["-c", &script])).ok();
        lab.write("workers.token", lab.muster(&["token", "workers"]).ok());
        let mut command = lab.operator(&std::env::current_exe().unwrap());
        let command = command
            .arg(ROLE)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        Self {
            answers: BufReader::new(process.stdout.take().unwrap()),
            process,
            size,
        }
    }

    /// Returns the megabytes that they have received so far.
    fn ask(&mut self, verb: &str, count: usize) -> f64 {
        writeln!(self.process.stdin.as_ref().unwrap(), "{verb} {count}").unwrap();
        let mut answer = String::new();
        self.answers.read_line(&mut answer).unwrap();
        answer
            .trim()
            .parse::<f64>()
            .expect("the workers have failed")
            / 1e6
    }

    /// Starts them, and returns when each has made its Node.
    pub fn join(&mut self) -> f64 {
        self.ask("join", self.size)
    }

    /// Returns when each has finished the plans of this many `apply` commands.
    pub fn await_plans(&mut self, count: usize) -> f64 {
        self.ask("apply", count * self.size)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A server tests now and then whether it can reach the kubelets.
async fn answer_as_kubelets() {
    let listener = tokio::net::TcpListener::bind(("0.0.0.0", KUBELET_PORT));
    let listener = listener.await.unwrap();
    while listener.accept().await.is_ok() {}
}

/// The process's own side. It answers each line on its standard input, and ends with that.
pub fn serve() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.spawn(answer_as_kubelets());
    let token = std::fs::read_to_string("workers.token").unwrap();
    let totals = Arc::new(Totals::default());
    for line in std::io::stdin().lines().map_while(Result::ok) {
        let (verb, count) = line.split_once(' ').unwrap();
        let count: usize = count.parse().unwrap();
        let counter = if verb == "join" {
            for number in 0..count {
                runtime.spawn(worker::run(
                    number,
                    token.trim().parse().unwrap(),
                    totals.clone(),
                ));
            }
            &totals.joined
        } else {
            &totals.applied
        };
        let started = Instant::now();
        while counter.load(Ordering::Relaxed) < count {
            assert!(
                started.elapsed() < LIMIT,
                "{verb}: only {counter:?} of {count}"
            );
            std::thread::sleep(Duration::from_millis(10));
        }
        println!("{}", totals.received_bytes.load(Ordering::Relaxed));
    }
}

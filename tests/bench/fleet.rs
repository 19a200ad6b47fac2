//! Thousands of real agents in one process: each has its own key, folder, connection and executor.
//! Only the refreshing of facts and the status line are left out.

use std::time::Duration;

use muster_agent::{Host, LinkState, Node, Overrides};
use muster_core::render::{files, step};
use muster_proto::v1::progress::State;
use muster_proto::v1::{Plan, Report};
use tokio::runtime::Runtime;
use tokio::sync::watch;

pub const PORT: u16 = 7443;
pub const FILE: &str = "/etc/note";
const FILE_BYTES: usize = 4096;
/// `tests/bench/isolate` makes each of 127.1.N.1 call from itself, as a fleet has many addresses.
const ADDRESSES: usize = 40;
const LIMIT: Duration = Duration::from_secs(240);

pub fn content(edition: u8) -> String {
    String::from(char::from(b'a' + edition)).repeat(FILE_BYTES)
}

/// What the bare server sends. The coordinator adds two steps that only leave notes in the journal.
pub fn plan(edition: u8) -> Plan {
    let mut steps = vec![files::placed(FILE, content(edition), 0o644)];
    step::fingerprint(&mut steps);
    step::seal(steps, 0)
}

pub struct Fleet {
    runtime: Runtime,
    waiting: Vec<Node>,
    links: Vec<watch::Receiver<LinkState>>,
    reports: Vec<watch::Receiver<Report>>,
    /// The digest of the plan that each had finished when they were last awaited.
    finished: Vec<String>,
    _roots: tempfile::TempDir,
}

impl Fleet {
    /// Their folders are in memory, since each machine would have a disk of its own.
    pub fn new(size: usize, token: &str) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .max_blocking_threads(4)
            .enable_all()
            .build()
            .unwrap();
        let roots = tempfile::tempdir_in("/dev/shm").unwrap();
        let open = |index: usize| {
            let (root, address) = (
                roots.path().join(index.to_string()),
                std::net::Ipv4Addr::from((10 << 24) + 1 + index as u32),
            );
            let config = format!(
                "{{coordinator: '127.1.{}.1:{PORT}', name: node-{index}, address: {address}}}",
                index % ADDRESSES
            );
            std::fs::create_dir_all(root.join("etc/muster")).unwrap();
            std::fs::write(root.join("etc/muster/agent.yaml"), config).unwrap();
            std::fs::write(root.join("etc/muster/token"), token).unwrap();
            runtime
                .block_on(Node::open(
                    Host::new(Some(root)).unwrap(),
                    Overrides::default(),
                ))
                .unwrap()
        };
        let waiting = Vec::from_iter((0..size).map(open));
        let (links, reports) = waiting
            .iter()
            .map(|node| (node.link_state(), node.reports()))
            .unzip();
        Self {
            runtime,
            waiting,
            links,
            reports,
            finished: vec![String::new(); size],
            _roots: roots,
        }
    }

    pub fn start(&mut self) {
        self.waiting
            .drain(..)
            .for_each(|node| drop(self.runtime.spawn(node.run())));
    }

    /// Returns when each has finished a new plan with that very file.
    pub fn await_plan(&mut self, edition: u8) {
        let file = plan(edition).steps.remove(0);
        let finished_plan = |report: &Report| {
            let plan = report.plan.as_ref()?;
            let has_file = report.journal.get(&file.name) == Some(&file.fingerprint);
            let is_done = plan.progress.as_ref()?.state() == State::Done;
            (has_file && is_done).then(|| plan.digest.clone())
        };
        let all = async {
            for (reports, last) in self.reports.iter_mut().zip(&mut self.finished) {
                let is_new = |report: &Report| finished_plan(report).is_some_and(|it| it != *last);
                let report = reports.wait_for(is_new).await.unwrap();
                *last = finished_plan(&report).unwrap();
            }
        };
        self.runtime
            .block_on(async { tokio::time::timeout(LIMIT, all).await })
            .expect("an agent got no plan");
    }

    /// Returns once each has lost its connection to `outage` and has a new one.
    pub fn await_return<T>(&mut self, outage: impl FnOnce() -> T) -> T {
        self.links
            .iter_mut()
            .for_each(watch::Receiver::mark_unchanged);
        self.reports
            .iter_mut()
            .for_each(watch::Receiver::mark_unchanged);
        let server = outage();
        let all = async {
            for link in &mut self.links {
                link.changed().await.unwrap();
                link.wait_for(|state| matches!(state, LinkState::Up(_)))
                    .await
                    .unwrap();
            }
        };
        self.runtime
            .block_on(async { tokio::time::timeout(LIMIT, all).await })
            .expect("an agent did not return");
        server
    }

    /// How many have run a step since the outage.
    pub fn stirred(&self) -> usize {
        self.reports
            .iter()
            .filter(|report| report.has_changed().unwrap())
            .count()
    }
}

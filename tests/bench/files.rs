//! One real agent gets 200, 2,000 or 20,000 files. The last is the most that a spec may have.

use std::time::Instant;

use muster_tests::loopback::Site;

use crate::figures::{Samples, Target, alone, beside};
use crate::usage::cpu;
use crate::{interleave, time_until};

const SPEC: &str = "version: 1\nname: files\nkubernetes: {distro: none}\n\
                    pools: {all: {host: {files: {/srv/salt: {source: tree}}}}}\n";

#[derive(Default)]
struct Costs {
    written: Samples,
    agent_cpu: Samples,
    agent_memory: Samples,
    coordinator_cpu: Samples,
}

impl Costs {
    /// The node's folder is in memory, as in the other parts.
    fn measure(&self, files: usize) {
        let mut site = Site::offline(SPEC);
        let names = Vec::from_iter((0..files).map(|number| format!("state-{number}.sls")));
        for (number, name) in names.iter().enumerate() {
            site.write(
                &format!("tree/{name}"),
                &format!("{number:7}\n").repeat(100),
            );
        }
        site.serve(&[]);
        site.muster(&["apply"]).ok();
        let token = site.token("all");
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let root = folder.path().join("root");

        let before = cpu(site.coordinator());
        let agent = site.agent_in(root.to_str().unwrap(), "node", &token, 1);
        // The agent places the files in the order of their names.
        let last = root.join("srv/salt").join(names.iter().max().unwrap());
        time_until(Instant::now(), || last.exists());
        site.wait();
        assert_eq!(root.join("srv/salt").read_dir().unwrap().count(), files);
        self.written.add(agent.written_bytes() as f64 / 1e6);
        self.agent_cpu.add(cpu(&agent));
        self.agent_memory
            .add(agent.peak_memory_kib() as f64 / 1024.0);
        self.coordinator_cpu.add(cpu(site.coordinator()) - before);
    }
}

fn compare(what: &str, many: &Costs, few: &Costs, target: Target) {
    let writes = format!("{what}: the agent's writes");
    beside(&writes, " MB", &many.written, &few.written, target);
    beside(
        "The same: the agent's CPU",
        " s",
        &many.agent_cpu,
        &few.agent_cpu,
        target,
    );
    beside(
        "The same: the coordinator's CPU",
        " s",
        &many.coordinator_cpu,
        &few.coordinator_cpu,
        target,
    );
    alone(
        "The same: the agent's peak memory",
        " MiB",
        &many.agent_memory,
        Some(&few.agent_memory),
        Target::None,
    );
}

pub fn measure() {
    let [most, many, few] = std::array::from_fn(|_| Costs::default());
    interleave([
        &mut || most.measure(20_000),
        &mut || many.measure(2000),
        &mut || few.measure(200),
    ]);
    compare(
        "2,000 files on one node, against 200",
        &many,
        &few,
        Target::AtMost(12.0),
    );
    // Only the largest tree is pushed in packs, so the coordinator's work is of another kind.
    compare(
        "20,000 files on one node, against 2,000",
        &most,
        &many,
        Target::None,
    );
}

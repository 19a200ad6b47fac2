//! One real agent gets 2,000 files, against one that gets 200.

use std::time::Instant;

use muster_tests::loopback::Site;

use crate::figures::{Samples, Target, beside};
use crate::usage::cpu;
use crate::{interleave, time_until};

const SPEC: &str = "version: 1\nname: files\nkubernetes: {distro: none}\n\
                    pools: {all: {host: {files: {/srv/salt: {source: tree}}}}}\n";

#[derive(Default)]
struct Costs {
    written: Samples,
    agent_cpu: Samples,
    coordinator_cpu: Samples,
}

impl Costs {
    /// The node's folder is in memory, as in the other parts.
    fn measure(&self, files: usize) {
        let mut site = Site::offline(SPEC);
        for number in 0..files {
            site.write(
                &format!("tree/state-{number}.sls"),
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
        // The last in the order of their names.
        let last = root.join(format!(
            "srv/salt/state-{}.sls",
            if files > 999 { 999 } else { 99 }
        ));
        time_until(Instant::now(), || last.exists());
        site.wait();
        assert_eq!(root.join("srv/salt").read_dir().unwrap().count(), files);
        self.written.add(agent.written_bytes() as f64 / 1e6);
        self.agent_cpu.add(cpu(&agent));
        self.coordinator_cpu.add(cpu(site.coordinator()) - before);
    }
}

pub fn measure() {
    let [many, few] = std::array::from_fn(|_| Costs::default());
    interleave([&mut || many.measure(2000), &mut || few.measure(200)]);
    for (what, unit, many, few) in [
        (
            "2,000 files on one node, against 200: the agent's writes",
            " MB",
            &many.written,
            &few.written,
        ),
        (
            "The same: the agent's CPU",
            " s",
            &many.agent_cpu,
            &few.agent_cpu,
        ),
        (
            "The same: the coordinator's CPU",
            " s",
            &many.coordinator_cpu,
            &few.coordinator_cpu,
        ),
    ] {
        beside(what, unit, many, few, Target::AtMost(12.0));
    }
}

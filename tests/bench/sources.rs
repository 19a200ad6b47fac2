//! `muster check` reads as many binary sources as a spec may have, and refuses one file more.

use std::time::Instant;

use muster_tests::loopback::Site;
use muster_tests::programs::Ran;

use crate::figures::{Samples, Target, beside};
use crate::interleave;

const SPEC: &str = "version: 1\nname: sources\nkubernetes: {distro: none}\n\
                    pools: {all: {host: {files: {/srv/tree: {source: tree}}}}}\n";
const ALL_BYTES: usize = 256 << 20;
const SMALL_FILES: usize = 19_999;
const SMALL_FILE_BYTES: usize = 4096;

/// Random bytes are like a package, which is compressed.
fn write_random(site: &Site, name: &str, size: usize) {
    let mut bytes = vec![0; size];
    fastrand::fill(&mut bytes);
    std::fs::write(site.path("tree").join(name), bytes).unwrap();
}

fn time(seconds: &Samples, work: impl FnOnce()) {
    let started = Instant::now();
    work();
    seconds.add(started.elapsed().as_secs_f64());
}

pub fn measure() {
    let site = Site::offline(SPEC);
    std::fs::create_dir(site.path("tree")).unwrap();
    for number in 0..SMALL_FILES {
        write_random(&site, &number.to_string(), SMALL_FILE_BYTES);
    }
    write_random(&site, "large", ALL_BYTES - SMALL_FILES * SMALL_FILE_BYTES);
    site.write("extra", "one file too many");

    let [accepted, refused, baseline] = std::array::from_fn(|_| Samples::default());
    let accept = || drop(site.muster(&["check"]).ok());
    let refuse = || {
        // Its path sorts last, so all the other files are read first.
        let extra = "pools.all.host.files={/srv/tree: {source: tree}, /var/extra: {source: extra}}";
        site.muster(&["check", "--set", extra])
            .fails(2, "the sources pass");
    };
    let hash = || {
        let mut find = site.command_at("find");
        find.args(["tree", "-type", "f", "-exec", "sha256sum", "{}", "+"]);
        Ran::of(&mut find).ok();
    };
    interleave([
        &mut || time(&accepted, accept),
        &mut || time(&refused, refuse),
        &mut || time(&baseline, hash),
    ]);
    let what = "`muster check` of 256 MiB in 20,000 files, against sha256sum";
    beside(what, " s", &accepted, &baseline, Target::None);
    let what = "Its refusal of one file more";
    beside(what, " s", &refused, &baseline, Target::None);
}

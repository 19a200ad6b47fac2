//! The steps of a restore or a recovery, which are built on the distro's `--cluster-reset`.
//!
//! The service stays disabled until the reset has finished, since it would start from half of the
//! data. A file beside etcd's data then records the reset. A later try only starts the service, and
//! so keeps whatever has been written in between.

use muster_proto::v1::Step;
use muster_proto::v1::service_step::Verb;

use super::snapshot::SERVER_CA_FILES;
use super::tasks::{self, DISK_SECONDS};
use super::{Rancher, config, install, leftovers};
use crate::distro::{Lifecycle, Target, api, aside_dir, stage};
use crate::model::{Epoch, Snapshot};
use crate::render::proxy;
use crate::render::step::{self, StepExt};
use crate::spec::Role;

/// Makes the steps by which one server begins an epoch.
pub struct NewEpoch<'a> {
    pub distro: Rancher,
    pub target: &'a Target<'a>,
    pub epoch: Epoch,
    pub revision_bump: u64,
}

impl NewEpoch<'_> {
    /// For a blank server.
    pub fn restore(&self, snapshot: &Snapshot, task: &str) -> Vec<Step> {
        let place = self.target.place;
        let server = format!("{}/server", self.data());
        let fetched = format!("{}/fetched.db", self.work_dir());

        // These find something only after a try that was cut short.
        let mut reset = leftovers::stop_pods(self.distro, place);
        reset.extend(leftovers::set_aside_repeatably(self.distro, place, task));

        // The distro would make a CA of its own, and replace it only at the end of the reset.
        // Until then the server would seem to be in another cluster.
        let make_folders = [
            "mkdir",
            "-p",
            "-m",
            "700",
            &server,
            &format!("{server}/tls"),
        ];
        reset.push(step::command("make-folders", &make_folders, DISK_SECONDS));
        for name in SERVER_CA_FILES {
            let path = format!("{server}/{name}");
            reset.extend(step::fetch_from_snapshot(snapshot, name, &path));
        }

        reset.extend(step::fetch_from_snapshot(
            snapshot,
            Snapshot::ETCD_FILE,
            &fetched,
        ));
        reset.push(self.prepare_snapshot(&fetched));
        reset.extend(self.restore_snapshot());
        reset.push(write_record(&self.record_of_reset()));

        let reset = unless_exists(&self.record_of_reset(), reset);
        let mut steps = [self.begin(), reset, self.start()].concat();
        if place.pool.has(Role::ControlPlane) {
            steps.push(self.forget_node_passwords());
        }
        steps.extend(self.finish());
        steps
    }

    /// For a server that has the cluster's data. Its pods other than the control plane run on, since
    /// they may be all that is left of a workload.
    pub fn recover(&self) -> Vec<Step> {
        let data = self.data();

        let aside = aside_dir(&format!("before-epoch-{}", self.epoch));
        let copy = format!("{aside}/server/db/etcd");
        let script = include_str!("../../../scripts/rancher-keep-etcd.sh");
        let keep = step::script("keep-etcd", script, &[&data, &copy], DISK_SECONDS);

        // This also brings the last writes from etcd's log into its database.
        let mut reset = self.cluster_reset("reset-etcd", &[]);
        reset.push(write_record(&self.record_of_reset()));

        // A reset keeps etcd's cluster id. A lost server that returned would learn that it has been
        // removed, and would join again by itself. A restore of the same data makes a new id.
        let database = format!("{data}/server/db/etcd/member/snap/db");
        let mut restore = vec![self.prepare_snapshot(&database)];
        restore.extend(self.restore_snapshot());

        [
            self.begin(),
            vec![self.stop_etcd("stop-etcd"), keep.unless_exists(&copy)],
            unless_exists(&self.record_of_reset(), reset),
            unless_exists(&self.record_of_restore(), restore),
            self.start(),
            self.finish(),
        ]
        .concat()
    }

    fn data(&self) -> String {
        self.distro.data(self.target.place)
    }

    fn work_dir(&self) -> String {
        format!("{}/muster-restore", self.data())
    }

    fn snapshot_path(&self) -> String {
        format!("{}/{}.db", self.work_dir(), self.epoch)
    }

    fn record_of_reset(&self) -> String {
        format!("{}/server/db/muster-reset-{}", self.data(), self.epoch)
    }

    /// It says that etcd's ids come from a restore on this server, in any epoch. The distro derives
    /// them from the server's address alone. So another restore would make the same ids, and would
    /// forget which members have been removed.
    fn record_of_restore(&self) -> String {
        format!("{}/server/db/muster-restored", self.data())
    }

    fn service(&self, verb: Verb) -> Step {
        step::service(self.distro.service(self.target.place.pool), verb)
    }

    fn begin(&self) -> Vec<Step> {
        vec![
            tasks::mark(self.distro, &stage::in_epoch(stage::RESTORING, self.epoch)),
            self.service(Verb::Disable),
            self.service(Verb::Stop),
        ]
    }

    fn stop_etcd(&self, name: &str) -> Step {
        let script = include_str!("../../../scripts/rancher-stop-etcd.sh");
        step::script(name, script, &[&self.data()], DISK_SECONDS)
    }

    fn prepare_snapshot(&self, source: &str) -> Step {
        let script = include_str!("../../../scripts/rancher-prepare-snapshot.sh");
        let bump = self.revision_bump.to_string();
        let arguments = [source, &self.snapshot_path(), &bump];
        step::script("prepare-snapshot", script, &arguments, DISK_SECONDS)
    }

    fn restore_snapshot(&self) -> Vec<Step> {
        let mut steps = self.cluster_reset("restore-etcd", &[&self.snapshot_path()]);
        steps.push(write_record(&self.record_of_restore()));
        steps
    }

    /// The program reads the token from its config. RKE2 runs etcd as a pod, so it may pull images.
    fn cluster_reset(&self, name: &str, snapshot: &[&str]) -> Vec<Step> {
        let data = self.data();
        let program = install::program(self.distro, self.target.place);
        let script = include_str!("../../../scripts/rancher-cluster-reset.sh");
        let arguments = [&[program.as_str(), &data], snapshot].concat();
        let seconds = tasks::start_seconds(self.target);
        // A proxy that cannot be rendered has stopped the node's plan, which says why.
        let proxy = proxy::environment(&self.target.scope).unwrap_or_default();
        vec![
            step::script(name, script, &arguments, seconds).with_environment(&proxy),
            self.stop_etcd(&format!("stop-after-{name}")),
            step::command(&format!("sync-after-{name}"), &["sync"], DISK_SECONDS),
        ]
    }

    fn start(&self) -> Vec<Step> {
        let delete_work = ["rm", "-rf", "--", &self.work_dir()];
        let mut steps = vec![
            step::command("delete-snapshot", &delete_work, DISK_SECONDS),
            config::join_file_of_first_member(self.distro, self.target),
            self.service(Verb::Enable),
            self.service(Verb::Restart),
        ];
        steps.extend(tasks::come_up(self.distro, self.target));
        steps
    }

    /// A machine that has taken over a name since the snapshot would be refused for its password.
    /// Each node sets its own again when its service starts.
    fn forget_node_passwords(&self) -> Step {
        const NAME: &str = "forget-node-passwords";
        let script = include_str!("../../../scripts/rancher-forget-node-passwords.sh");
        let kubectl = self
            .distro
            .api(self.target)
            .call(&["--namespace=kube-system"], DISK_SECONDS);
        step::run(NAME, api::through_script(NAME, script, &[], kubectl)).retried(2)
    }

    fn finish(&self) -> Vec<Step> {
        let member = stage::in_epoch(stage::MEMBER, self.epoch);
        vec![
            tasks::sync(self.distro, self.target.place),
            tasks::mark(self.distro, &member),
        ]
    }
}

fn write_record(path: &str) -> Step {
    step::file(path, String::new(), 0o600)
}

fn unless_exists(path: &str, steps: Vec<Step>) -> Vec<Step> {
    let guard = |step: Step| step.unless_exists(path);
    steps.into_iter().map(guard).collect()
}

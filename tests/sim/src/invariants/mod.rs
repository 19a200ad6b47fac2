//! The invariants of `docs/architecture.md`, each checked at the moment when it could be broken.

pub mod one_history;

use std::time::Duration;

use muster_core::model::{ClusterRecord, JoinSecrets, RolloutStage, Stored, Time};
use muster_core::render::haproxy::Backends;
use muster_core::spec::DistroName;
use muster_proto::NodeName;
use muster_proto::v1::step::Action;
use muster_proto::v1::{Assignment, Phase, Status, Task};

use crate::cluster::{Cluster, Member, World};
use crate::machine::{Machine, Role};

/// The planner's limit on an observation's age, and the time that it may spend in flight.
pub const RECENTLY: Duration = Duration::from_secs(80);

/// Called when a machine takes a cluster's CA.
pub fn check_settling(world: &mut World, ca: &str) {
    assert_eq!(
        world.settled.get_or_insert_with(|| ca.to_owned()),
        ca,
        "invariant 1: a second cluster was joined"
    );
    let marked = |machine: &Machine| machine.ca() == Some(ca) && machine.is_marked_as_member();
    assert!(
        world.machines.iter().any(marked),
        "invariant 3: an unconfirmed cluster was joined"
    );
}

pub fn check_cluster_record(
    before: &ClusterRecord,
    after: &ClusterRecord,
    connected: &[&NodeName],
    world: &mut World,
) {
    world.latest_epoch = world.latest_epoch.max(after.epoch.into());
    let refounded = after.abandoned.len() > before.abandoned.len();
    if refounded {
        world.settled = None;
        world.latest_epoch = 0;
        world.granted = false;
    }
    assert!(
        refounded || before.ca.is_none() || before.ca == after.ca,
        "invariant 1: the cluster's identity changed"
    );
    let confirmed = world
        .machines
        .iter()
        .find(|machine| machine.is_confirmed_server());
    let existing = confirmed.and_then(Machine::ca).map(str::to_owned);
    if let Some(ca) = &after.ca {
        assert!(
            existing.as_ref().is_none_or(|existing| *existing == ca.pem),
            "invariant 1: a second cluster was confirmed"
        );
        world.settled = existing.clone().or(world.settled.take());
    }
    if after.founder.is_some() && after.founder != before.founder {
        assert!(
            existing.is_none(),
            "invariant 2: a founding was granted beside a cluster"
        );
        let heard = world
            .machines
            .iter()
            .filter(|machine| machine.role == Role::Server)
            .all(|machine| connected.contains(&&machine.name));
        assert!(
            world.granted || after.count_waived || heard,
            "invariant 2: a first founding was granted without every etcd node"
        );
        world.granted = true;
    }
}

/// Called when a learner is about to be added.
pub fn check_etcd_join(world: &World, history: &str, name: &NodeName) {
    let members = &world.clusters[history].members;
    assert!(
        members.iter().all(|member| member.name != *name),
        "invariant 5: {name} joined before its dead predecessor had left"
    );
    assert!(
        members.iter().all(|member| !member.learner),
        "invariant 4: {name} joined before the previous member was promoted"
    );
}

/// Called when a member is about to be taken out of etcd.
pub fn check_member_removal(world: &World, history: &str, leaving: &Member) {
    assert!(
        !world.is_alive(history, leaving) || world.removed.contains(&leaving.name),
        "invariant 5: the live member {} was removed",
        leaving.name
    );
}

/// Called when muster is about to take a server's etcd and API down.
pub fn check_control_plane_restart(world: &World, index: usize) {
    let machine = &world.machines[index];
    // The restart began before the restore, which is about to stop the whole of that cluster.
    if world.is_superseded(machine) {
        return;
    }
    let history = world.history_of(machine).unwrap();
    let members = &world.clusters[history].members;
    let voters = || members.iter().filter(|member| !member.learner);
    let stays_up = |member: &&Member| {
        Some(member.id) != machine.member_id() && world.is_alive(history, member)
    };
    let keeps_quorum = voters().filter(stays_up).count() > voters().count() / 2;
    // One or two members can never spare one.
    let had_a_choice = members.len() >= 3 && world.has_quorum(history) && !world.has_unseen_outage;
    assert!(
        keeps_quorum || !had_a_choice,
        "invariant 5: a restart cost etcd its quorum, on {}",
        machine.name
    );
    for other in world
        .machines
        .iter()
        .filter(|other| other.name != machine.name && !world.is_superseded(other))
    {
        assert!(
            !world.distro.is_restarting(other) || world.is_revival(machine),
            "invariant 5: two servers restart at once, {} and {}",
            other.name,
            machine.name
        );
    }
}

/// Called when muster is about to take a server's API down, and not its etcd.
pub fn check_api_restart(world: &World, index: usize) {
    let machine = &world.machines[index];
    for other in world.machines.iter().filter(|it| it.name != machine.name) {
        assert!(
            !(other.restarts_api || other.restarting) || world.is_revival(machine),
            "invariant 5: two servers restart at once, {} and {}",
            other.name,
            machine.name
        );
    }
}

/// Called when muster is about to restart a member's kubelet.
pub fn check_drained(world: &World, index: usize) {
    let machine = &world.machines[index];
    // A worker that a restore has left without its Node must start again to register one.
    if machine.epoch_of_stage() < world.latest_epoch {
        return;
    }
    let is_its_own = |cluster: &&Cluster| {
        machine.ca() == Some(&cluster.ca) && cluster.epoch == machine.epoch_of_stage()
    };
    let own = world.clusters.values().filter(is_its_own);
    let mut nodes = own.filter_map(|cluster| cluster.nodes.get(&machine.name));
    assert!(
        nodes.any(|node| node.is_unschedulable),
        "{} was restarted without a drain",
        machine.name
    );
}

/// Called when a kubelet has been started.
pub fn check_skew(world: &World, index: usize) {
    let machine = &world.machines[index];
    if machine.role != Role::Worker {
        return;
    }
    // A server that is still joining takes the spec's version as its join goes on.
    for server in world
        .machines
        .iter()
        .filter(|server| server.is_confirmed_server() && !world.is_superseded(server))
    {
        let is_member = server.ca() == machine.ca() && world.member_of(server).is_some();
        assert!(
            !is_member || machine.kubelet.version.as_str() <= world.distro.api_version(server),
            "a kubelet is newer than an API server: that of {}, and that of {}",
            machine.name,
            server.name
        );
    }
}

/// Called when the data of RKE2 or k3s is about to be moved.
pub fn check_stopped(machine: &Machine) {
    assert!(
        !machine.service.is_running() && !machine.service.runs_control_plane,
        "the data of {} was moved while it was in use",
        machine.name
    );
}

/// Called when HAProxy is reloaded.
pub fn check_backends(world: &World, old: &Backends, new: &Backends) {
    let is_in_a_step = |machine: &Machine| {
        world.cordoned().contains(&machine.name.as_str()) || world.issuer.is_renewing(&machine.name)
    };
    for machine in world
        .machines
        .iter()
        .filter(|machine| machine.is_confirmed_server() && !world.is_superseded(machine))
        .filter(|machine| old.get(&machine.name) == Some(&machine.address))
    {
        assert!(
            new.contains_key(&machine.name)
                || !machine.on
                || world.removed.contains(&machine.name)
                || (is_in_a_step(machine) && !new.is_empty()),
            "invariant 6: the live server {} left the backends",
            machine.name
        );
    }
    assert!(
        new.keys().all(|name| name.as_str().starts_with("heads")),
        "invariant 6: a backend is no server"
    );
}

pub fn check_assignment(name: &NodeName, assignment: &Assignment, store: &Stored) {
    let record = &store.nodes[name];
    let chore = store
        .cluster
        .chore
        .iter()
        .filter(|chore| chore.node == *name)
        .map(|chore| &chore.task);
    let stored: Vec<_> = record
        .task
        .iter()
        .chain(chore)
        .map(|task| &task.id)
        .chain(store.cluster.addon_run.iter().map(|run| &run.id))
        .chain(
            store
                .nodes
                .values()
                .filter_map(|node| match &node.turn.as_ref()?.stage {
                    RolloutStage::Draining(id) => Some(id),
                    _ => None,
                }),
        )
        .collect();
    // Kubeconfigs, snapshots and fabric tests change nothing, so a coordinator that restarts may
    // forget them.
    let only_reads = |task: &Task| {
        let mut actions = task.steps.iter().flat_map(|step| &step.action);
        actions.any(|action| matches!(action, Action::Read(_) | Action::Upload(_)))
            || task
                .steps
                .iter()
                .all(|step| step.name.starts_with("command:ib_write_bw-"))
    };
    let upgrade = store.cluster.agent.as_ref().map(|it| it.requested.0);
    let is_of_stored_upgrade = |id: &str| {
        id.starts_with("agent-") && upgrade.is_some_and(|it| id.ends_with(&format!("-{it}")))
    };
    for task in assignment.tasks.iter().filter(|task| !only_reads(task)) {
        assert!(
            stored.contains(&&task.id) || is_of_stored_upgrade(&task.id),
            "a task was sent before it was stored"
        );
    }
    let steps = assignment.tasks.iter().flat_map(|task| &task.steps);
    let secrets: Vec<_> = steps
        .clone()
        .flat_map(secrets_in)
        .filter(|secret| !secret.is_empty())
        .collect();
    let shown = format!("{assignment:?}");
    let JoinSecrets {
        server_token,
        agent_token,
    } = crate::join_secrets();
    let passwords = [server_token.expose(), agent_token.expose()];
    assert!(
        secrets
            .iter()
            .chain(&passwords)
            .all(|secret| !shown.contains(secret)),
        "a secret is unmarked, or on a command line"
    );
    // RKE2 and k3s read their passwords at each start, so those are the only secrets in a plan.
    let plan = assignment.plan.iter().flat_map(|plan| &plan.steps);
    let in_plan = Vec::from_iter(plan.flat_map(secrets_in));
    let is_kubeadm = store.applied.as_ref().unwrap().spec.kubernetes.distro == DistroName::Kubeadm;
    assert!(
        in_plan
            .iter()
            .all(|secret| !is_kubeadm && passwords.contains(secret)),
        "a credential is in a plan"
    );
    if Role::of(&record.pool) != Role::Server {
        // These call no API. One edits whichever kubeconfigs the node has, and the other knows the
        // control plane's processes by the names of theirs.
        let mut shown = shown;
        for script in [
            include_str!("../../../../coordinator/core/scripts/kubeadm-endpoint.sh"),
            include_str!("../../../../coordinator/core/scripts/kubeadm-stop.sh"),
        ] {
            shown = shown.replace(&format!("{script:?}"), "");
        }
        let uses_admin_kubeconfig = shown.matches("--kubeconfig").count()
            > shown.matches("/agent/kubelet.kubeconfig").count();
        let has_server_password = in_plan
            .iter()
            .chain(&secrets)
            .any(|it| *it == server_token.expose());
        assert!(
            !shown.contains("certificateKey") && !uses_admin_kubeconfig && !has_server_password,
            "{name} got a server's secret or work"
        );
    }
}

fn secrets_in(step: &muster_proto::v1::Step) -> Vec<&str> {
    let Some(Action::File(file)) = &step.action else {
        return Vec::new();
    };
    file.content
        .iter()
        .flat_map(|text| text.secrets())
        .map(|secret| secret.expose())
        .collect()
}

pub fn check_status(status: &Status, world: &World, now: Time) {
    let is_ready = status.cluster.as_ref().unwrap().phase() == Phase::Ready;
    assert!(
        !is_ready || now.since(world.last_writable) < RECENTLY,
        "invariant 11: the cluster is ready, and takes no writes"
    );
    for node in &status.nodes {
        if node.phase() != Phase::Ready {
            assert!(
                !node.reason.is_empty(),
                "invariant 9: {} is {} without a reason",
                node.name,
                node.phase()
            );
        } else if node.pool != "lb" {
            let kube = world
                .clusters
                .values()
                .filter_map(|cluster| cluster.nodes.get(&node.name.parse().unwrap()));
            let last_ready = kube.map(|node| node.last_ready).max().unwrap_or_default();
            assert!(
                now.since(last_ready) < RECENTLY,
                "invariant 7: {} is ready without Kubernetes saying so",
                node.name
            );
        }
    }
}

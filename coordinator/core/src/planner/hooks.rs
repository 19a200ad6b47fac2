//! Decides when the late hooks are due, and gives each cluster hook to exactly one node.

use std::collections::BTreeMap;

use muster_proto::v1::Phase;
use muster_proto::{Digest, PoolName};

use super::actions::Action;
use super::context::{Context, EnrolledNode};
use super::rosters::complete_pool;
use super::standing::readiness;
use crate::model::{ClusterHook, ClusterRecord};
use crate::render::{files, hooks};
use crate::spec::{Hook, Role, Stage};

/// Which node runs each cluster hook, by the hook's name. A cluster hook is one without `at`.
#[derive(Clone, Default)]
pub(crate) struct ClusterHooks(BTreeMap<String, ClusterHook>);

impl ClusterHooks {
    pub fn load(record: &ClusterRecord) -> Self {
        Self(record.hooks.clone())
    }

    pub fn save(&self, record: &mut ClusterRecord) {
        record.hooks.clone_from(&self.0);
    }

    /// Whether the hook belongs in the plan of the node with this key, even after it has run.
    pub fn is_run_by(&self, hook: &str, key: Digest) -> bool {
        self.0.get(hook).is_some_and(|run| run.key == key)
    }

    fn is_done(&self, hook: &str) -> bool {
        self.0.get(hook).is_some_and(|run| run.done)
    }

    pub fn assign(&mut self, hook: String, run: ClusterHook) {
        self.0.insert(hook, run);
    }
}

/// Gives each cluster hook to one node when its pools are prepared, and notes when it has run.
pub(super) fn decide(cx: &Context) -> Vec<Action> {
    let mut actions = Vec::new();
    for (pool, settings) in &cx.spec().pools {
        for hook in &settings.hooks {
            if hook.at.is_some() || cx.hooks.is_done(&hook.name) {
                continue;
            }
            let Some(runner) = choose_runner(cx, pool, hook) else {
                continue;
            };
            let scripts = hooks::scripts(hook, cx.config.inputs());
            let done = scripts
                .iter()
                .all(|script| runner.journal_has(&script.step_name()));
            let run = ClusterHook {
                key: runner.record.key,
                done,
            };
            if cx.hooks.0.get(&hook.name) != Some(&run) {
                actions.push(Action::AssignHook(
                    hook.name.clone(),
                    runner.name.clone(),
                    run,
                ));
            }
        }
    }
    actions
}

/// For a node that has reached its goal. Its post-ready hooks then stay in its plan, a load balancer
/// counts as running, and a GPU node is no longer new. Other nodes are spared the write to the store.
pub(super) fn note_ready(cx: &Context, node: EnrolledNode) -> Option<Action> {
    if node.record.was_ready {
        return None;
    }
    let layers = cx.spec().layers_of(&node.record.pool, node.name);
    let mut hooks = layers.iter().flat_map(|layer| layer.hooks);
    let matters = node.pool.has(Role::LoadBalancer)
        || node.pool.has_hardware()
        || hooks.any(|hook| hook.at == Some(Stage::PostReady));
    matters.then(|| Action::NoteReady(node.name.clone()))
}

/// A hook that was moved to another pool has lost its runner.
fn assigned_runner<'a>(cx: &'a Context, pool: &PoolName, hook: &Hook) -> Option<EnrolledNode<'a>> {
    let name = cx.fleet.name_of(cx.hooks.0.get(&hook.name)?.key)?;
    cx.node(name).filter(|node| node.record.pool == *pool)
}

fn choose_runner<'a>(cx: &'a Context, pool: &'a PoolName, hook: &Hook) -> Option<EnrolledNode<'a>> {
    if let Some(runner) = assigned_runner(cx, pool, hook) {
        return Some(runner);
    }
    // After the loss of a store, only the journals of the whole pool tell that it has not run.
    let nodes: Vec<_> = complete_pool(cx, pool)?.collect();
    let scripts = hooks::scripts(hook, cx.config.inputs());
    let has_begun = |node: &&EnrolledNode| {
        scripts
            .iter()
            .any(|script| node.journal_has(&files::step_name(&script.path())))
    };
    if let Some(runner) = nodes.iter().find(has_begun) {
        return Some(*runner);
    }
    let is_due = nodes.iter().all(|node| may_run_hook(cx, *node))
        && hook.after.iter().all(|pool| pool_is_prepared(cx, pool));
    if is_due { nodes.first().copied() } else { None }
}

fn is_prepared(cx: &Context, node: EnrolledNode) -> bool {
    readiness::check(cx, node)
        .err()
        .is_none_or(|halt| halt.phase == Phase::Configured)
}

fn pool_is_prepared(cx: &Context, pool: &PoolName) -> bool {
    let needed = cx.spec().pools.get(pool).map_or(0, |pool| pool.count) as usize;
    complete_pool(cx, pool).is_some_and(|nodes| {
        nodes
            .filter(|node| is_prepared(cx, *node))
            .take(needed)
            .count()
            == needed
    })
}

/// A cluster hook holds up its node's plan, which must not keep that node from founding.
fn may_run_hook(cx: &Context, node: EnrolledNode) -> bool {
    let will_join = cx.lifecycle().is_some() && node.pool.is_in_cluster() && !node.is_sandboxed();
    (!will_join || cx.is_member(node)) && is_prepared(cx, node)
}

/// A cluster hook of this node's pool that has not been given to any node yet.
pub(super) fn awaited_by<'a>(cx: &Context, node: EnrolledNode<'a>) -> Option<&'a Hook> {
    node.pool.hooks.iter().find(|hook| {
        hook.at.is_none()
            && !cx.hooks.is_done(&hook.name)
            && assigned_runner(cx, &node.record.pool, hook).is_none()
    })
}

/// A node because of which the hook that this node awaits is not due.
pub(crate) fn holding_up<'a>(cx: &'a Context, node: EnrolledNode) -> Option<EnrolledNode<'a>> {
    let hook = awaited_by(cx, node)?;
    let unprepared: Vec<_> = hook
        .after
        .iter()
        .filter(|pool| !pool_is_prepared(cx, pool))
        .collect();
    cx.nodes().find(|other| {
        let pool = &other.record.pool;
        (*pool == node.record.pool && !may_run_hook(cx, *other))
            || (unprepared.contains(&pool) && !is_prepared(cx, *other))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hook_stays_with_its_runner_after_it_is_done_and_across_a_restart() {
        let key = Digest::of("runner");
        let mut hooks = ClusterHooks::default();
        hooks.assign("seed".to_owned(), ClusterHook { key, done: true });
        let mut record = ClusterRecord::default();
        hooks.save(&mut record);

        let hooks = ClusterHooks::load(&record);
        assert!(hooks.is_done("seed") && hooks.is_run_by("seed", key));
        assert!(!hooks.is_run_by("seed", Digest::of("another node")));
    }
}

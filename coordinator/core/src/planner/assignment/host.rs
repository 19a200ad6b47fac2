//! Puts a node's files, settings and hooks around its Kubernetes steps.

use std::collections::BTreeSet;

use muster_proto::v1::{Report, Step};

use super::target;
use crate::distro::{prepare, prerequisites, scratch};
use crate::model::Reason;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::hardware;
use crate::render::file_set::FileSet;
use crate::render::layout::Layout;
use crate::render::templates::Scope;
use crate::render::{fabric, files, hooks, packages, system};
use crate::spec::{Hook, Stage};

/// Some steps of a plan, or why they cannot be made yet. After a part that cannot be made nothing
/// may run, since a later script may rely on it.
pub(super) type Part = Result<Vec<Step>, Reason>;

pub(super) struct HostParts {
    pub before_kubernetes: Vec<Part>,
    pub after_kubernetes: Vec<Part>,
    /// One step among the parts stands for these.
    pub files: Option<FileSet>,
}

pub(super) fn parts(cx: &Context, node: EnrolledNode, report: &Report, scope: &Scope) -> HostParts {
    let hooks_at = |stage| hook_parts(scope, |hook| hook.at == Some(stage));

    let mut before_kubernetes = vec![Ok(system::first_boot(scope))];
    before_kubernetes.extend(hooks_at(Stage::PreFiles));
    let layout = Layout::of(scope);
    let files = layout.clone().render(scope);
    before_kubernetes.extend(files_and_packages(cx, node, report, scope, &layout, &files));
    before_kubernetes.extend(hooks_at(Stage::PreInstall));

    let identity = scratch::after_join(target::place(cx, node), &report.journal);
    let mut after_kubernetes = vec![Ok(Vec::from_iter(identity)), Ok(system::services(scope))];
    after_kubernetes.extend(hooks_at(Stage::PreStart));
    if node.record.was_ready {
        after_kubernetes.extend(hooks_at(Stage::PostReady));
    }
    after_kubernetes.extend(hook_parts(scope, |hook| {
        hook.at.is_none() && cx.hooks.is_run_by(&hook.name, node.record.key)
    }));
    HostParts {
        before_kubernetes,
        after_kubernetes,
        files: files.ok(),
    }
}

fn all_hooks<'a>(scope: &'a Scope) -> impl Iterator<Item = &'a Hook> {
    scope.layers.iter().flat_map(|layer| layer.hooks)
}

fn hook_parts(scope: &Scope, is_due: impl Fn(&Hook) -> bool) -> Vec<Part> {
    all_hooks(scope)
        .filter(|hook| is_due(hook))
        .map(|hook| hooks::steps(scope, hook))
        .collect()
}

/// Removes each placed file in the node's journal that is neither `wanted` nor in the layout.
fn removals(
    node: EnrolledNode,
    report: &Report,
    wanted: &BTreeSet<String>,
    layout: &Layout,
) -> Vec<Step> {
    let mut steps = files::removals_among(report.journal.keys(), wanted, layout.paths());
    if let Some(connection) = &node.connection
        && !connection.shared_entries.are(&layout.shared_names)
    {
        let names = connection.shared_entries.names().iter();
        steps.extend(files::removals_among(names, wanted, layout.paths()));
        steps.sort_by(|a, b| a.name.cmp(&b.name));
    }
    steps
}

fn files_and_packages(
    cx: &Context,
    node: EnrolledNode,
    report: &Report,
    scope: &Scope,
    layout: &Layout,
    files: &Result<FileSet, Reason>,
) -> Vec<Part> {
    let wanted_fabric = node.pool.fabric();
    let mut kernel: Vec<_> = wanted_fabric.iter().flat_map(fabric::kernel).collect();
    kernel.extend(system::kernel(scope));
    let topology = wanted_fabric.and_then(|it| fabric::topology(&it, scope.inputs).ok().flatten());
    let packages = packages::steps(scope, &report.journal);
    let scratch = scratch::steps(target::place(cx, node), scope);

    // Waiting never removes a file: all but these two kinds are known without being rendered.
    let removals = match (&packages, &scratch) {
        (Ok(packages), Ok(scratch)) => {
            let generated = kernel
                .iter()
                .chain(&topology)
                .chain(packages)
                .chain(scratch);
            let scripts = all_hooks(scope).flat_map(|hook| hooks::scripts(hook, scope.inputs));
            let mut wanted = BTreeSet::from_iter(scripts.map(|script| script.path()));
            wanted.extend(generated.filter_map(files::path_of));
            removals(node, report, &wanted, layout)
        }
        _ => Vec::new(),
    };

    let mut system_settings = Vec::new();
    if node.pool.is_in_cluster()
        && cx.lifecycle().is_some()
        && let Some(facts) = scope.facts()
    {
        system_settings.extend(prerequisites::steps(scope.spec, facts));
    }
    system_settings.extend(kernel);
    let marker = files.as_ref().map(FileSet::marker);
    vec![
        Ok(removals),
        marker.map(Vec::from_iter).map_err(Reason::clone),
        system::hosts(scope, &report.journal),
        packages,
        prepare::kernel_tools(target::place(cx, node), scope),
        Ok(system_settings),
        hardware::fitness::tools(node.pool, scope),
        scratch,
    ]
}

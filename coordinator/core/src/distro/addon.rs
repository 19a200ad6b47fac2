//! The task by which a server applies one add-on. Its files are on a tmpfs, and go when it ends.
//! Only large ones stay, in the agent's cache.

use muster_proto::v1::step::Action;
use muster_proto::v1::{FetchStep, FolderStep, Step, check::Kind};

use super::api::{Api, CALL_SECONDS};
use super::scratch_path;
use crate::model::{Content, Pushed, Reason, SourceFile};
use crate::render::addons::{self, Rendered};
use crate::render::artifacts::{self, CACHE_DIR};
use crate::render::step::{self, StepExt};
use crate::render::templates::Scope;
use crate::render::{files, proxy};
use crate::spec::{Addon, Chart};

/// `scope` and `api` are those of the server that runs the task.
pub fn steps(scope: &Scope, api: &Api, id: &str, rendered: &Rendered) -> Result<Vec<Step>, Reason> {
    let addon = &rendered.addon;
    // Server-side, since the client's way keeps a copy in an annotation, which a large CRD overflows.
    let apply = |name: &str, path: &str| {
        api.step(
            name,
            &[
                "apply",
                "--server-side",
                "--force-conflicts",
                "--field-manager=muster",
                "--filename",
                path,
            ],
        )
    };
    let mut steps = Vec::new();
    let sources = addons::manifest_files(addon, scope.inputs);
    for (index, manifest) in rendered.manifests.iter().enumerate() {
        let path;
        if let Some(pushed) = sources.get(index).and_then(|file| file.pushed) {
            path = format!("{CACHE_DIR}/addons/{}/manifest-{index}.yaml", addon.name);
            steps.push(fetch(&path, pushed));
        } else {
            path = scratch_path(id, &format!("manifest-{index}.yaml"));
            steps.push(step::file(&path, manifest.clone(), 0o600).transient());
        }
        steps.push(apply(&format!("apply-{index}"), &path));
    }
    if let (Some(url), Some(sha256)) = (&addon.url, addon.sha256) {
        let path = format!("{CACHE_DIR}/addon-{}.yaml", addon.name);
        let fetch = FetchStep {
            path: path.clone(),
            mode: 0o600,
            url: url.to_string(),
            sha256: sha256.to_string(),
            ..FetchStep::default()
        };
        steps.extend([
            step::named("fetch".into(), Action::Fetch(fetch))
                .with_environment(&proxy::environment(scope)?),
            apply("apply", &path),
        ]);
    }
    if let Some(chart) = &addon.chart {
        steps.extend(helm(scope, api, id, rendered, chart)?);
    }
    for condition in &addon.ready {
        let resource = &condition.resource;
        let awaited = format!("--for={}", condition.awaited);
        let namespace = format!(
            "--namespace={}",
            condition.namespace.as_deref().unwrap_or("default")
        );
        // Asked again and again, since `kubectl wait` gives up at once on what does not exist yet.
        let ask = api.call(
            &["wait", resource, &awaited, &namespace, "--timeout=5s"],
            CALL_SECONDS,
        );
        let reason = format!("waiting for {resource} to have {}", condition.awaited);
        steps.push(step::wait(
            resource,
            Kind::Command(ask),
            reason,
            addon.timeout.seconds,
        ));
    }
    Ok(steps)
}

/// Brings a pushed file from the coordinator.
fn fetch(path: &str, pushed: Pushed) -> Step {
    step::fetch_from_coordinator(path, 0o600, path, &pushed.sha256.to_string())
}

/// The steps that put a chart from a `source` on the server, and the path that it then has.
fn place_chart(id: &str, addon: &Addon, source: &Content) -> (Vec<Step>, String) {
    let is_large = source.files().iter().any(|file| file.pushed.is_some());
    let path = if is_large {
        format!("{CACHE_DIR}/addons/{}/chart", addon.name)
    } else {
        scratch_path(id, "chart")
    };
    let place = |path: &str, file: &SourceFile| match file.pushed {
        Some(pushed) => fetch(path, pushed),
        None => files::placed_bytes(path, &file.bytes).transient(),
    };
    match source {
        Content::File(archive) => {
            let path = format!("{path}.tgz");
            (vec![place(&path, archive)], path)
        }
        Content::Folder(inside) => {
            let mut steps = Vec::new();
            if is_large {
                // An earlier version of the chart may have left files there.
                let folder = FolderStep {
                    path: path.clone(),
                    files: inside.keys().cloned().collect(),
                    exclusive: true,
                    ..FolderStep::default()
                };
                steps.push(step::named(
                    format!("folder:{path}"),
                    Action::Folder(folder),
                ));
            }
            for (name, file) in inside {
                steps.push(place(&format!("{path}/{name}"), file));
            }
            (steps, path)
        }
    }
}

fn helm(
    scope: &Scope,
    api: &Api,
    id: &str,
    rendered: &Rendered,
    chart: &Chart,
) -> Result<Vec<Step>, Reason> {
    let mut steps = match artifacts::helm(scope) {
        Ok(install) => install,
        // There is nowhere to get it from, so the image must have it.
        Err(_) => vec![step::wait_for_program("helm")],
    };
    let addon = &rendered.addon;
    let mut options = Vec::new();
    let files = rendered.values_files.iter().enumerate();
    let files = files.map(|(index, values)| (format!("values-{index}.yaml"), values));
    for (name, values) in files.chain([("values.yaml".to_owned(), &rendered.values)]) {
        let path = scratch_path(id, &name);
        steps.push(step::file(&path, values.clone(), 0o600).transient());
        options.push(format!("--values={path}"));
    }
    let name = chart.name.as_ref().unwrap_or(&addon.name);
    let version = format!("--version={}", chart.version.as_deref().unwrap_or_default());
    let origin = match (
        &chart.repository,
        chart
            .source
            .as_ref()
            .and_then(|source| scope.inputs.sources.get(source)),
    ) {
        (Some(registry), _) if registry.starts_with("oci:") => {
            vec![
                format!("{}/{name}", registry.trim_end_matches('/')),
                version,
            ]
        }
        (Some(repository), _) => vec![name.clone(), format!("--repo={repository}"), version],
        (None, Some(source)) => {
            let (placing, path) = place_chart(id, addon, source);
            steps.extend(placing);
            vec![path]
        }
        (None, None) => {
            return Err(Reason::Template {
                what: format!("the add-on {}", addon.name),
                fault: "its chart was not read".to_owned(),
            });
        }
    };

    let namespace = format!(
        "--namespace={}",
        chart.namespace.as_deref().unwrap_or("default")
    );
    // A server that died in the middle has left a record that makes Helm refuse to go on.
    let unfinished = format!(
        "--selector=owner=helm,name={},status in (pending-install,pending-upgrade,pending-rollback)",
        addon.name
    );
    steps.push(api.step(
        "clear-unfinished-release",
        &["delete", "secret", &namespace, &unfinished],
    ));
    options.extend([
        format!("--timeout={}s", addon.timeout.seconds),
        format!("--kubeconfig={}", api.kubeconfig),
    ]);
    let options = origin
        .into_iter()
        .chain(options)
        .chain(api.url().map(|url| format!("--kube-apiserver={url}")))
        .collect::<Vec<_>>();
    let start = [
        "helm",
        "upgrade",
        "--install",
        "--create-namespace",
        "--reset-values",
        &namespace,
        &addon.name,
    ];
    let words = Vec::from_iter(start.into_iter().chain(options.iter().map(String::as_str)));
    // A chart's notes may hold a password that it has made up, and viewers read a step's output.
    steps.push(
        step::script(
            "helm",
            "exec \"$@\" >/dev/null",
            &words,
            addon.timeout.seconds.saturating_add(CALL_SECONDS),
        )
        .with_environment(&proxy::environment(scope)?),
    );
    Ok(steps)
}

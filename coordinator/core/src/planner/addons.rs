//! Has the observer apply the add-ons, one at a time and in order. They do not wait behind the
//! cluster jobs, since an add-on may wait for a node that is waiting for a join token.

use std::collections::BTreeMap;

use muster_proto::Digest;
use muster_proto::v1::progress::State;
use muster_proto::v1::{Phase, Step};

use super::Random;
use super::actions::Action;
use super::admission::adoption;
use super::assignment::target;
use super::context::{Context, EnrolledNode};
use super::jobs::{Job, JobResult, Owner, Runner, TRIES, Work, new_job_id};
use super::standing::{Halt, readiness};
use crate::distro::addon;
use crate::model::{ClusterRecord, Reason, Time};
use crate::render::addons::{self, Rendered};

#[derive(Clone, Default)]
pub(crate) struct Addons {
    /// The spec's add-ons in their order, or why one cannot be rendered yet.
    rendered: Vec<Result<Rendered, Reason>>,
    /// The digest that each add-on was last applied with, by name.
    applied: BTreeMap<String, Digest>,
}

impl Addons {
    pub fn load(record: &ClusterRecord) -> Self {
        Self {
            rendered: Vec::new(),
            applied: record.addons.clone(),
        }
    }

    pub fn save(&self, record: &mut ClusterRecord) {
        record.addons.clone_from(&self.applied);
    }

    fn is_applied(&self, rendered: &Rendered) -> bool {
        self.applied.get(&rendered.addon.name) == Some(&rendered.digest)
    }

    /// The first add-on that is not in the cluster as the spec has it now.
    fn next(&self) -> Option<Result<&Rendered, &Reason>> {
        let mut all = self.rendered.iter().map(Result::as_ref);
        all.find(|addon| !addon.is_ok_and(|rendered| self.is_applied(rendered)))
    }

    /// The names of the add-ons that are rendered, and still to be applied.
    pub fn pending(&self) -> impl Iterator<Item = &String> {
        let rendered = self.rendered.iter().flatten();
        rendered
            .filter(|rendered| !self.is_applied(rendered))
            .map(|rendered| &rendered.addon.name)
    }

    pub fn set_rendered(&mut self, rendered: Vec<Result<Rendered, Reason>>) {
        self.rendered = rendered;
    }

    pub fn set_applied(&mut self, name: String, digest: Option<Digest>) {
        match digest {
            Some(digest) => self.applied.insert(name, digest),
            None => self.applied.remove(&name),
        };
    }

    pub fn forget_cluster(&mut self) {
        self.applied.clear();
    }
}

/// Call this when the spec, the endpoint or a roster has changed.
pub(super) fn render(cx: &Context) -> Vec<Result<Rendered, Reason>> {
    if cx.lifecycle().is_none() {
        return Vec::new();
    }
    let scope = target::cluster_scope(cx);
    cx.spec()
        .addons
        .iter()
        .map(|addon| addons::render(&scope, addon))
        .collect()
}

/// Starts the job for the next add-on, or withdraws a job that is no longer the right one.
pub(super) fn decide(cx: &Context, now: Time, random: Random) -> Vec<Action> {
    let Some(observer) = cx.view().observer.clone() else {
        return Vec::new();
    };
    let next = cx.addons.next().and_then(Result::ok);

    if let Some(job) = cx.jobs.get(&Owner::Addons)
        && let Work::Addon { name, digest } = &job.work
    {
        let is_next = next.is_some_and(|next| next.addon.name == *name && next.digest == *digest);
        if is_next && job.node().is_some_and(|node| cx.fleet.is_connected(node)) {
            return Vec::new();
        }
        // What a job that is given up has put into the cluster is not known.
        return vec![
            Action::EndJob(Owner::Addons),
            Action::SetAddon(name.clone(), None),
        ];
    }

    let Some(next) = next else { return Vec::new() };
    if cx.jobs.is_pausing(&Owner::Addons, now) {
        return Vec::new();
    }
    let name = next.addon.name.clone();
    let job = Job {
        id: new_job_id(random),
        runner: Runner::Node(observer),
        work: Work::Addon {
            name: name.clone(),
            digest: next.digest,
        },
    };
    vec![
        Action::SetAddon(name, None),
        Action::StartJob(Owner::Addons, job),
    ]
}

/// The steps of the job that applies the add-on with this digest.
pub(super) fn steps(
    cx: &Context,
    server: EnrolledNode,
    job_id: &str,
    digest: Digest,
) -> Option<Vec<Step>> {
    let rendered = cx
        .addons
        .rendered
        .iter()
        .flatten()
        .find(|addon| addon.digest == digest)?;
    let target = target::of(cx, server).ok()?;
    addon::steps(
        &target.scope,
        &cx.lifecycle()?.api(&target),
        job_id,
        rendered,
    )
    .ok()
}

pub(super) fn on_result(
    cx: &Context,
    name: &str,
    digest: Digest,
    result: JobResult,
    now: Time,
) -> Vec<Action> {
    let mut actions = vec![Action::WatchClosely, Action::EndJob(Owner::Addons)];
    if result.is_ok() {
        actions.push(Action::SetAddon(name.to_owned(), Some(digest)));
    }
    let failure = cx.jobs.failure_after(&Owner::Addons, name, result, now);
    actions.push(Action::SetFailure(Owner::Addons, failure));
    actions
}

pub(crate) fn has_failed(cx: &Context) -> bool {
    cx.jobs.failure(&Owner::Addons).is_some()
}

/// Why the add-ons are not all in place.
pub(crate) fn halt(cx: &Context) -> Option<Halt> {
    let name = match cx.addons.next()? {
        Ok(rendered) => rendered.addon.name.clone(),
        Err(reason) => return Some(adoption::explain(cx, reason.clone()).into()),
    };
    if let Some(failure) = cx.jobs.failure(&Owner::Addons) {
        let phase = if failure.in_a_row >= TRIES {
            Phase::Failed
        } else {
            Phase::Waiting
        };
        let step = format!("the add-on {}", failure.activity);
        return Some(Halt::new(
            phase,
            Reason::StepRetried {
                step,
                detail: failure.detail.clone(),
            },
        ));
    }
    let detail =
        progress(cx).unwrap_or_else(|| "a server applies it once the API answers".to_owned());
    Some(Reason::Addon { name, detail }.into())
}

/// What the server that applies an add-on is doing.
fn progress(cx: &Context) -> Option<String> {
    let job = cx.jobs.get(&Owner::Addons)?;
    let (_, progress) = cx
        .fleet
        .get(job.node()?)?
        .running_tasks()
        .find(|(id, _)| **id == job.id)?;
    if progress.state() == State::Waiting {
        Some(progress.detail.clone())
    } else {
        Some(readiness::running_step(progress).to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(name: &str) -> Result<Rendered, Reason> {
        let addon = serde_json::json!({"name": name, "manifest": "{}"});
        Ok(Rendered {
            addon: serde_json::from_value(addon).unwrap(),
            manifests: Vec::new(),
            values: Default::default(),
            values_files: Vec::new(),
            digest: Digest::of(name),
        })
    }

    #[test]
    fn add_ons_go_in_order_and_one_that_cannot_be_rendered_holds_up_the_rest() {
        let mut addons = Addons::default();
        addons.set_rendered(vec![
            rendered("cni"),
            Err(Reason::Inspecting),
            rendered("dns"),
        ]);
        addons.set_applied("cni".to_owned(), Some(Digest::of("an older version")));
        assert_eq!(addons.next().unwrap().unwrap().addon.name, "cni");
        addons.set_applied("cni".to_owned(), Some(Digest::of("cni")));
        assert!(addons.next().unwrap().is_err());
    }
}

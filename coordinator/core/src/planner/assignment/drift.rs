//! Files that a plan has placed, and that were changed on the node afterwards.

use muster_proto::text::{excerpt, printable};
use muster_proto::v1::step::Action;
use muster_proto::v1::{FileStep, Step};

use super::draft::Draft;
use crate::model::Reason;
use crate::planner::context::EnrolledNode;
use crate::render::file_set::FileSet;
use crate::spec::{DistroName, Pool, Spec};

/// The list is the node's own word, so it is bounded here too.
const MOST_PATHS: usize = 50;
const PATH_CHARS: usize = 300;

pub(crate) fn paths(node: EnrolledNode) -> Vec<String> {
    let plan = node.report().and_then(|report| report.plan.as_ref());
    let reported = plan
        .into_iter()
        .flat_map(|plan| &plan.drifted)
        .take(MOST_PATHS);
    let is_rewritten = |path| node.planned().is_some_and(|it| it.rewritten.contains(path));
    let drifted = reported.filter(|path| !is_rewritten(*path));
    drifted
        .map(|path| excerpt(&printable(path), PATH_CHARS))
        .collect()
}

pub(crate) fn reason(node: EnrolledNode) -> Option<Reason> {
    let subject = match &paths(node)[..] {
        [] => return None,
        [only] => format!("{only} was"),
        [first, rest @ ..] => format!("{first} and {} more were", rest.len()),
    };
    Some(Reason::Drifted(subject))
}

/// At each start, RKE2 writes the cluster's settings into every HelmChart in its manifests folder.
pub(super) fn rewritten_by_distro(spec: &Spec, pool: &Pool, draft: &Draft) -> Vec<String> {
    if spec.kubernetes.distro != DistroName::Rke2 || !pool.is_server() {
        return Vec::new();
    }
    let is_manifest = |file: &FileStep| file.path.contains("/server/manifests/");
    let placed = draft.files.iter().flat_map(FileSet::steps);
    let placed = placed.filter(|step| step.file().is_some_and(is_manifest));
    let placed = Vec::from_iter(placed.map(|step| step.whole()));
    let rewritten = |step: &Step| {
        let Some(Action::File(file)) = &step.action else {
            return None;
        };
        if !is_manifest(file) {
            return None;
        }
        // Nothing is known of the content of a pushed file.
        if file.reference.is_some() {
            return Some(file.path.clone());
        }
        let content = file.content.as_ref()?.expose();
        let mut words = content.split(|c: char| !c.is_ascii_alphanumeric());
        words
            .any(|word| word == "HelmChart")
            .then(|| file.path.clone())
    };
    draft
        .steps
        .iter()
        .chain(&placed)
        .filter_map(rewritten)
        .collect()
}

//! Gets a kubeconfig from a server when an operator asks: the admin's, or one with a certificate that
//! is signed for one person. Neither is ever stored.

use std::time::Duration;

use muster_proto::v1::Step;
use muster_proto::{NodeName, Secret};

use super::{Job, Owner, Runner, Work, new_job_id};
use crate::distro::api::SIGNING_SECONDS;
use crate::model::{SigningRequest, Time};
use crate::planner::actions::Action;
use crate::planner::assignment::target;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::{Declined, Random, apply};
use crate::render::{kubeconfig, step};
use crate::spec::Role;

const TIMEOUT: Duration = Duration::from_secs(30);
/// The step's own limit comes first, since its error says more.
const SIGNING_TIMEOUT: Duration = Duration::from_secs(SIGNING_SECONDS as u64 + 10);

pub(crate) fn new_job(
    cx: &Context,
    request: Option<SigningRequest>,
    now: Time,
    random: Random,
) -> Result<Job, Declined> {
    let Some(server) = cx
        .with_role(Role::ControlPlane)
        .find(|node| cx.is_member(*node))
    else {
        let remedy = if cx.config.is_workers_only() {
            "ask whoever built the cluster that these nodes joined"
        } else if cx.spec().starts_kubernetes() {
            "run `muster wait` first"
        } else {
            "this spec starts no Kubernetes"
        };
        return Err(Declined(format!(
            "no connected server is in a running cluster; {remedy}"
        )));
    };
    let server = match request {
        None => server,
        Some(_) if cx.lifecycle().is_none() => {
            return Err(Declined(
                "muster signs certificates only in a cluster that it starts; leave out --user \
                 to get the admin kubeconfig"
                    .to_owned(),
            ));
        }
        // Signing takes an API that answers, which the observer's is likeliest to do.
        Some(_) => cx.observer().unwrap_or(server),
    };
    Ok(Job {
        id: new_job_id(random),
        runner: Runner::Node(server.name.clone()),
        work: Work::ReadKubeconfig {
            asked: now,
            request,
        },
    })
}

pub(super) fn steps(
    cx: &Context,
    server: EnrolledNode,
    id: &str,
    request: Option<&SigningRequest>,
) -> Option<Vec<Step>> {
    let Some(request) = request else {
        return Some(vec![step::read(&cx.config.distro().admin_kubeconfig()?)]);
    };
    let api = cx.lifecycle()?.api(&target::of(cx, server).ok()?);
    Some(api.sign_certificate(id, request))
}

/// `result` holds the file that the last of those steps has read.
pub(super) fn on_result(
    cx: &Context,
    server: &NodeName,
    job: &Job,
    result: Result<Secret, String>,
) -> Vec<Action> {
    let Work::ReadKubeconfig { request, .. } = &job.work else {
        return Vec::new();
    };
    let answer = result
        .and_then(|file| for_operator(cx, &file, request.as_ref()))
        .map_err(|why| match request {
            Some(_) => Declined(format!(
                "{server} cannot have the certificate signed: {why}"
            )),
            None => Declined(format!("cannot use the kubeconfig on {server}: {why}")),
        });
    finish(&job.id, answer)
}

fn for_operator(
    cx: &Context,
    file: &Secret,
    request: Option<&SigningRequest>,
) -> Result<Secret, String> {
    let host = cx
        .spec()
        .endpoint
        .external
        .as_ref()
        .or(cx.view().endpoint.as_ref());
    let host = host.ok_or("the API endpoint is not known yet")?;
    // If a change is held, the server's certificate may predate the external endpoint.
    let is_outdated = apply::servers_differ_from_spec(cx);
    let cluster = cx.spec().name.as_str();
    match request {
        Some(request) => {
            kubeconfig::for_person(file, request.person.user(), cluster, host, is_outdated)
                .ok_or_else(|| "its answer lacks the certificate or the CA".to_owned())
        }
        None => kubeconfig::for_operator(file, cluster, host, is_outdated)
            .ok_or_else(|| "it has no embedded admin certificate".to_owned()),
    }
}

pub(crate) fn expire(cx: &Context, now: Time) -> Vec<Action> {
    let mut actions = Vec::new();
    for (_, job) in cx.jobs.for_others() {
        let (Work::ReadKubeconfig { asked, request }, Some(server)) = (&job.work, job.node())
        else {
            continue;
        };
        let timeout = if request.is_some() {
            SIGNING_TIMEOUT
        } else {
            TIMEOUT
        };
        if !asked.is_within(timeout, now) {
            let why = format!("{server} did not answer; see `muster status`, and try again");
            actions.extend(finish(&job.id, Err(Declined(why))));
        }
    }
    actions
}

fn finish(id: &str, answer: Result<Secret, Declined>) -> Vec<Action> {
    vec![
        Action::EndJob(Owner::Kubeconfig(id.to_owned())),
        Action::AnswerKubeconfig(id.to_owned(), answer),
    ]
}
